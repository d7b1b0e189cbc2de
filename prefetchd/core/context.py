"""What all parts of the core share: the settings, the time of this step, and its commands."""

from math import inf
from random import Random

from ..model import Limits
from .commands import Command
from .requests import Setup


class Context:
    def __init__(self, random: Random) -> None:
        self.setup = Setup(Limits(), {})
        self.random = random
        self.now = 0.0
        self.due = inf  # the earliest time that `reached` has said no to
        self.commands: list[Command] = []
        self.changed = False  # whether demands, admission and waits must be worked out again
        self._stamp = 0

    def stamp(self) -> int:
        """A number above all earlier ones. A call's id is one, so it tells what came first."""
        self._stamp += 1
        return self._stamp

    def reached(self, moment: float) -> bool:
        """If not, the core asks to be woken then."""
        if self.now < moment:
            self.due = min(self.due, moment)
        return self.now >= moment

    def emit(self, command: Command) -> None:
        self.commands.append(command)

    def back_off(self, first: float, tries: int, longest: float) -> float:
        """Doubles with each try. Spread out, so that a fleet does not retry in step."""
        return min(first * 2.0 ** min(tries - 1, 32), longest) * self.random.uniform(0.7, 1)

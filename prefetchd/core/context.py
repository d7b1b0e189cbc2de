"""What all parts of the core share: the settings, the time of this step, and its commands."""

from collections.abc import Callable
from math import inf
from random import Random
from typing import Any, NamedTuple

from ..model import Limits
from .commands import Call, Command
from .events import Expected, Fetched, Found, Result
from .requests import Setup

Owner = Callable[[Any], None]  # takes each event that reports on one call


class OpenCall(NamedTuple):
    owner: Owner
    about: str | int | None  # what is stalled if it hangs: a table's path, or a cache's number


class Context:
    def __init__(self, random: Random) -> None:
        self.setup = Setup(Limits(), {})
        self.random = random
        self.now = 0.0
        self.due = inf  # the earliest time that `reached` has said no to
        self.commands: list[Command] = []
        self.calls: dict[int, OpenCall] = {}
        self.changed = False  # whether the core must reconcile again
        self._stamp = 0

    def begin_step(self, now: float) -> None:
        self.now, self.commands = now, []

    def configure(self, setup: Setup) -> None:
        self.setup = setup

    def note_change(self) -> None:
        """Something has happened that may change a demand, a verdict or an answer."""
        self.changed = True

    def take_change(self) -> bool:
        changed, self.changed = self.changed, False
        return changed

    def stamp(self) -> int:
        """A number above all earlier ones. A call's id is one, so it tells what came first."""
        self._stamp += 1
        return self._stamp

    def reached(self, moment: float) -> bool:
        """If not, the core asks to be woken then."""
        if self.now < moment:
            self.due = min(self.due, moment)
        return self.now >= moment

    def forget_due(self) -> None:
        self.due = inf

    def emit(self, command: Command) -> None:
        self.commands.append(command)

    def call(self, command: Call, owner: Owner, about: str | int | None) -> None:
        self.open_call(command, owner, about)
        self.emit(command)

    def open_call(self, command: Call, owner: Owner, about: str | int | None) -> None:
        """For a call that is emitted later."""
        self.calls[command.id] = OpenCall(owner, about)

    def report(self, event: Expected | Found | Result) -> None:
        owner = self.calls[event.call].owner
        if isinstance(event, Result) and (not isinstance(event, Fetched) or event.last):
            del self.calls[event.call]
        owner(event)

    def back_off(self, first: float, tries: int, longest: float) -> float:
        """Doubles with each try. Spread out, so that a fleet does not retry in step."""
        return min(first * 2.0 ** min(tries - 1, 32), longest) * self.random.uniform(0.7, 1)

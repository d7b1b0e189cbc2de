"""A table that only Lance itself can open. The job gets its URL."""

import contextlib

from ..core.requests import Settled
from ..errors import PrefetchError
from ..model import Policy
from ..settings.options import parse_selection
from ..worker.messages import Opened, Query
from ..worker.oneshot import OwnWorker
from .ask import Ask, Json, Progress
from .report import UNCACHED, Account

_ASKING_SECONDS = 60.0


def ask_lance(ask: Ask, is_a_trial: bool = False) -> Settled:
    """Which version it opens. A trial is not retried."""
    url, left = ask.table.strip(), ask.seconds_left()
    subject = Policy(url, url, parse_selection(ask.choice), literal=True)
    variables = {
        **ask.variables,
        **({"OBJECT_STORE_CLIENT_MAX_RETRIES": "0"} if is_a_trial else {}),
    }
    with contextlib.closing(OwnWorker(None, variables)) as worker:
        settled: Settled = worker.ask(
            Query(0, "ask_lance", subject), _ASKING_SECONDS if left is None else left
        )
    return settled


class Uncached:
    is_warming = False

    def __init__(self, ask: Ask, why: str, settled: Settled | None = None) -> None:
        url, selection = ask.table.strip(), parse_selection(ask.choice)
        self.subject, self._warnings = Policy(url, url, selection), [f"running uncached: {why}"]
        self.waited: list[Json] = []
        self.settled = settled or Settled(selection.version or 0, selection.branch, ())
        if not self.settled.version:
            try:
                self.settled = ask_lance(ask)
            except PrefetchError as error:
                if selection.tag:  # the job would get another version than it asked for
                    raise
                self._warnings.append(f"no version is chosen for the job: {error}")

    def open(self, progress: Progress) -> Opened:
        place, mark, query = self.subject.path.partition("?")
        if branch := self.settled.branch:
            place = f"{place.rstrip('/')}/tree/{branch}"
        return Opened(place + mark + query, None, tuple(self._warnings))

    def wait(self, progress: Progress) -> None:
        pass

    def tables(self) -> list[Json]:
        return []

    def tend(self) -> None:
        pass

    def account(self) -> Account:
        return UNCACHED

    def close(self) -> None:
        pass

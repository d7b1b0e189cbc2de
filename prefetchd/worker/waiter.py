"""One caller's wait for one or more tables."""

from collections.abc import Callable, Mapping

from ..errors import NotYetError, PrefetchError, UsageError
from ..model import TableStatus
from .job import Job
from .messages import Answer, Key, Pin, Wait
from .poller import Finder


class Waiter:
    """Outlives reloads: whichever finder and jobs exist at each step are the ones it asks."""

    def __init__(self, request: Wait) -> None:
        self.request = request
        self.keys: list[Key] = []
        self.answered = False
        self._finder: Finder | None = None
        self._ticket = 0
        self._tickets: dict[Job, int] = {}

    def choose(
        self, finder: Finder | None, jobs: Mapping[Key, Job], poke: Callable[[], None]
    ) -> None:
        """Sets `keys` to what is waited for, once the tables have been looked for afresh."""
        if self.answered or finder is None:
            return
        if finder is not self._finder:
            self._finder, self._ticket, self.keys = finder, finder.ask(), []
            poke()
        if finder.answered < self._ticket:
            return
        request, keys = self.request, []
        for path in finder.tables:
            key = Key(request.name, path)
            if request.path not in (None, path):
                continue
            if request.version is not None:
                branch = finder.policy.selection.branch
                if finder.policy.selection.tag:  # the number is one of the tag's branch
                    if key not in jobs or (target := jobs[key].standing.target) is None:
                        return
                    branch = target.branch
                key = key._replace(pin=Pin(request.version, branch))
            keys.append(key)
        self.keys = keys

    def answer(
        self,
        finder: Finder | None,
        jobs: Mapping[Key, Job],
        statuses: Mapping[Key, TableStatus],
        patient: bool,
    ) -> Answer | None:
        """A `patient` caller sits out hung mounts and absent tables."""
        if self.answered:
            return None
        try:
            found = self._outcomes(finder, jobs)
            if found is None and not patient:
                self._give_up_if_hopeless(finder, statuses)
        except PrefetchError as error:
            self.answered = True
            return Answer(self.request.id, error=error)
        self.answered = found is not None
        return Answer(self.request.id, found) if self.answered else None

    def _outcomes(self, finder: Finder | None, jobs: Mapping[Key, Job]) -> list[TableStatus] | None:
        name = self.request.name
        if finder is None:
            raise UsageError(f'"{name}" is no longer in the daemon\'s config')
        if self.request.version is not None and len(self.keys) > 1:
            raise UsageError(f'"{name}" has several tables; with a version, name one by its path')
        waited = [jobs[key] for key in self.keys]
        self._tickets = {job: self._tickets.get(job) or job.ask() for job in waited}
        outcomes = [job.outcome(self._tickets[job]) for job in waited]
        for outcome in outcomes:
            if isinstance(outcome, PrefetchError):
                raise outcome
        found = [outcome for outcome in outcomes if isinstance(outcome, TableStatus)]
        return found if found and len(found) == len(waited) else None

    def _give_up_if_hopeless(
        self, finder: Finder | None, statuses: Mapping[Key, TableStatus]
    ) -> None:
        for status in statuses.values():
            if status.state == "stalled" and status.error:
                raise status.error
        if finder and finder.answered >= self._ticket and not self.keys:
            path = self.request.path or finder.policy.path
            raise finder.error or NotYetError(f"no table matches {path}", path)

"""One caller's wait for one or more tables.

Nothing from before the wait can answer it. It takes a fresh look at the table, then a proof or a
failure for the version found, and then one more look, which shows that the version still exists.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import NotYetError, PrefetchError, UsageError
from ..model import TableStatus
from .context import Context
from .demands import Demand, Version
from .events import Sighting
from .requests import Answer, Key, Pin, Wait
from .retries import Failure
from .status import over_budget, warm_status
from .tables import Discovery
from .targets import Target


class _Outcome(NamedTuple):
    version: Version
    status: TableStatus


class Waiter:
    """Outlives reloads: whichever discovery and demands exist at each step are the ones it asks."""

    def __init__(self, request: Wait, began: int) -> None:
        self.request, self.began = request, began
        self.keys: list[Key] = []
        self.outcomes: dict[Key, _Outcome] = {}  # last beyond the answer, for a hold to take over
        self.answered = False
        self._second_chance = True

    def choose(self, discovery: Discovery | None, demands: Mapping[Key, Demand]) -> None:
        """Sets `keys` to what is waited for, once a glob's tables have been listed afresh."""
        if self.answered or discovery is None:
            return
        request, keys, selection = self.request, [], discovery.policy.selection
        if discovery.policy.is_glob and discovery.listed < self.began:
            discovery.want_listing(after=self.began)
            return
        for path in (
            discovery.paths if request.path is None else {request.path} & {*discovery.paths}
        ):
            key, branch = Key(request.name, path), selection.branch
            if request.version is not None and selection.tag:  # the number is of the tag's branch
                if key not in demands or not isinstance(latest := demands[key].latest, Sighting):
                    return
                branch = latest.snapshot.branch
            pinned = request.version is not None
            keys.append(key._replace(pin=Pin(request.version or 0, branch)) if pinned else key)
        self.keys = keys

    def open_keys(self) -> list[Key]:
        """The demands that it still waits for."""
        return [] if self.answered else [key for key in self.keys if key not in self.outcomes]

    def send(self, context: Context, answer: Answer) -> None:
        self.answered = True
        context.emit(answer)
        context.note_change()

    def answer(
        self, context: Context, discovery: Discovery | None, demands: Mapping[Key, Demand]
    ) -> Answer | None:
        try:
            statuses = self._statuses(context, discovery, demands)
        except PrefetchError as error:
            return Answer(self.request.id, error=error)
        return Answer(self.request.id, statuses) if statuses else None

    def _statuses(
        self, context: Context, discovery: Discovery | None, demands: Mapping[Key, Demand]
    ) -> list[TableStatus]:
        request = self.request
        if discovery is None:
            raise UsageError(f'"{request.name}" is no longer in the daemon\'s config')
        if request.version is not None and len(self.keys) > 1:
            raise UsageError(
                f'"{request.name}" has several tables; with a version, name one by its path'
            )
        if not self.keys and discovery.listed > self.began and context.setup.mode != "follow":
            path = request.path or discovery.policy.path
            raise discovery.error or NotYetError(f"no table matches {path}", path)
        earlier, self.outcomes = self.outcomes, {}
        for key in self.keys:
            known = earlier.get(key)
            if known and (
                known.version.plan.series is not demands[key].series or not known.version.is_done
            ):
                known = None
            if outcome := known or self._outcome(context, demands[key]):
                self.outcomes[key] = outcome
                if not known:
                    context.note_change()
        if len(self.outcomes) < len(self.keys):
            return []
        # The tables that were warm first may have been evicted or replaced while the rest warmed.
        outdated = (
            demands[key].working is not version
            or warm_status(demands[key], version, as_of_now=True) != status
            for key, (version, status) in self.outcomes.items()
            if key in earlier
        )
        if any(outdated) and self._begin_again(context):
            return []
        return [status for _, status in self.outcomes.values()]

    def _begin_again(self, context: Context) -> bool:
        if not self._second_chance:
            return False
        self.began, self.outcomes, self._second_chance = context.stamp(), {}, False
        context.note_change()
        return True

    def _ended(self, target: Target) -> int:
        """The stamp at which it was found warm for this caller, or 0."""
        proof = target.files.proof
        if proof and proof.since >= self.began:
            return proof.ended
        return target.gave_up if target.gave_up > self.began else 0

    def _outcome(self, context: Context, demand: Demand) -> _Outcome | None:
        table, latest, version = demand.table, demand.latest, demand.working
        if table.fresh < self.began:
            return None
        if isinstance(latest, Failure) and latest.final:
            raise latest.error
        if not isinstance(latest, Sighting) or version is None or version.seen < self.began:
            return None
        if demand.verdict.is_refused:
            raise over_budget(demand, version)
        failure = version.failure or version.keep_failure
        if failure and (failure.stamp < self.began or not failure.final):
            return None
        ends = [self._ended(target) for target in version.targets]
        if not failure and not (version.is_done and all(ends)):
            return None
        ended = failure.stamp if failure else max(ends)
        if table.looked < ended:
            table.want_look(after=ended)
            return None
        if demand.is_behind:
            if not isinstance(table.found.get(version.pin), Sighting):
                return None
            # This writer leaves so little history that the version would soon be gone too.
            if demand.outrun > self.began and self._begin_again(context):
                return None
        if failure:
            raise failure.error
        return _Outcome(version, warm_status(demand, version, as_of_now=False))

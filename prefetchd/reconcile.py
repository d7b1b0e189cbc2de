"""One pass over one table: plan a version, subtract what is warm, and fetch the rest."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from .errors import BadFileError, NotCachedError, from_os_error
from .fetch import Pass, Tally, naming
from .io.mounts import Mount, Mounts
from .io.pool import Cancelled, Lane, current_batch
from .io.reader import Reader
from .ledger import Claim, Ledger
from .model import File, FilePlan, Plan, Selection, Snapshot
from .plan import Planner

# A slower audit, unless it is the periodic refresh, may take up a tenth of the time.
_QUICK_AUDIT_SECONDS = 0.2


class Overseer(NamedTuple):
    """What a pass asks of whoever runs it."""

    has_room: Callable[[int], bool]  # are this many more bytes sure to be within the budget?
    admit: Callable[[Plan, Sequence[Claim]], None]  # raises unless these may be fetched
    is_waited_for: Callable[[], bool]
    disclaim: Callable[[], None]  # called if blocks were found lost, and are not all back


class Reconciler(Reader):
    """Runs the passes of one table. It is also its planner's source, so planning warms too."""

    def __init__(
        self, mounts: Mounts, table: str, selection: Selection, lane: Lane, fenced: bool
    ) -> None:
        bases = [base for _, base in selection.map_bases]
        super().__init__(mounts, table, lane, bases if fenced else None)
        self.ledger = Ledger()
        self.tally = Tally()
        self.current: Pass | None = None
        self._planner = Planner(self, table, selection)
        self._overseer: Overseer | None = None
        self._rejected: tuple[int, NotCachedError] | None = None  # what the cache would not keep
        self._audit_at = 0.0
        self._evictions: int | None = None  # the cache's count when all blocks were last found
        self._last: tuple[Snapshot, Plan] | None = None

    def start_afresh(self) -> None:
        self.ledger, self._rejected = Ledger(), None
        self.forget_plans()

    def can_audit(self) -> bool:
        """Whether it is cheap enough now to look again for the blocks of earlier passes."""
        cheap = any(mount.profile.cheap_evidence for mount in self.ledger.mounts)
        return cheap and time.monotonic() >= self._audit_at

    def forget_plans(self) -> None:
        self._planner.forget()
        self._last = None

    def run(self, snapshot: Snapshot, overseer: Overseer, renewing: bool) -> Pass:
        """Returns once `snapshot` is warm."""
        self.forget_places()
        home = self.place(snapshot.root)[1]
        _refuse_if_useless(home)
        self._overseer = overseer

        def outdated(file: File) -> bool:
            """A tag that has moved on can no longer be cached as it was, and need not be."""
            return file in snapshot.pointers and not self._is_unchanged(file)

        def wants_audit() -> bool:
            if not self.can_audit():
                return False
            return overseer.is_waited_for() or _evictions(home) != self._evictions

        self.current = current = Pass(self.ledger, self.lane, self.tally, renewing, outdated)
        try:
            if renewing:
                self._forget_replaced_files()
            plan = self._plan(snapshot)
            current.streaming = False
            claims = self._claims(plan, current)
            overseer.admit(plan, claims)
            self.ledger.keep(claims)
            self._fetch(current, claims, wants_audit, insist=renewing or overseer.is_waited_for())
        except BaseException:
            if current.found_loss:
                overseer.disclaim()
            raise
        finally:
            current.cancel()
            self.current = None
        if (cost := current.audit_seconds) is not None:
            self._audit_at = time.monotonic() + (10 * cost if cost > _QUICK_AUDIT_SECONDS else 0)
            self._evictions = _evictions(home)
        if plan.unreachable:
            raise plan.unreachable
        return current

    def _fetch(
        self, current: Pass, claims: list[Claim], wants_audit: Callable[[], bool], insist: bool
    ) -> None:
        size = sum(claim.cache_bytes for claim in claims)
        if self._rejected and size >= self._rejected[0] and not insist:
            raise self._rejected[1].with_traceback(None)  # or every commit would fetch it all again
        self._rejected = None
        try:
            current.fetch(claims, wants_audit)
        except NotCachedError as error:
            self._rejected = size, error
            raise
        except BadFileError:
            self.forget_plans()  # a file is not what it was when it was planned
            raise

    def _plan(self, snapshot: Snapshot) -> Plan:
        if self._last is not None and self._last[0] == snapshot:
            return self._last[1]
        plan = self._planner.plan(snapshot)
        lasting = plan.complete and plan.valid_seconds is None
        self._last = (snapshot, plan) if lasting else None
        return plan

    def _is_unchanged(self, file: File) -> bool:
        try:
            return self.stat(file.path) == file
        except BadFileError:
            return False

    def _claims(self, plan: Plan, current: Pass) -> list[Claim]:
        known = self.ledger.claims
        new = [
            file_plan
            for file_plan in plan.files
            if (claim := known.get(file_plan.file.path)) is None or claim.plan is not file_plan
        ]
        self.each(partial(self._prepare, current), new, lambda new: new.file.real_path)
        return [known[file_plan.file.path] for file_plan in plan.files]

    def _prepare(self, current: Pass, plan: FilePlan) -> None:
        mount = self.mount_of(plan.file.real_path)
        _refuse_if_useless(mount)
        naming(plan.file, current.prepare, plan, mount)

    def _forget_replaced_files(self) -> None:
        def look(file: File) -> None:
            if not self._is_unchanged(file):
                self.forget_plans()

        files = [claim.file for claim in list(self.ledger.claims.values())]
        self.each(look, files, lambda file: file.path)

    def _pass(self) -> Pass:
        """The pass that this pool thread works for."""
        batch = current_batch()
        if self.current is None or (batch is not None and batch.cancelled):
            raise Cancelled
        return self.current

    def _read(self, mount: Mount, file: File, start: int, stop: int) -> bytes:
        self._pass().fetch_for_planner(file, (start, stop), mount)
        return super()._read(mount, file, start, stop)

    def expect(self, size: int) -> None:
        assert self._overseer is not None
        self._pass().streaming = self._overseer.has_room(size)

    def planned(self, plans: Iterable[FilePlan]) -> None:
        for plan in plans:
            self._prepare(self._pass(), plan)


def _evictions(mount: Mount) -> int | None:
    try:
        return mount.profile.evictions()
    except OSError as error:
        raise from_os_error(error, mount.entry.point) from None


def _refuse_if_useless(mount: Mount) -> None:
    if refusal := mount.profile.refusal():
        raise NotCachedError(refusal, mount.entry.point)

"""Makes the core's plans. What a planner reads comes through the cache, so it is fetched once."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..core.commands import MakePlan
from ..core.events import Event, Expected, Found, Outline, Planned
from ..errors import NotCachedError
from ..formats import Planner
from ..io.mounts import Mount, Mounts
from ..io.pool import Call
from ..io.reader import Reader
from ..model import File, FilePlan, Selection, Want
from ..ranges import Ranges, merge, subtract, total
from .reading import Reading, blaming
from .steps import stepped

_FILES_A_REPORT = 256
_REPORT_SECONDS = 0.002  # files that take longer each are reported one by one


def want_of(mount: Mount, plan: FilePlan, movable: bool = False) -> Want:
    with blaming(plan.path):
        cover = mount.profile.cover(plan.file, plan.ranges)
        footprint = mount.profile.footprint(plan.file, cover)
    return Want(mount.id, plan.file, plan.ranges, cover, footprint, movable)


class _NotYetResident(Exception):
    def __init__(self, wants: Sequence[Want]) -> None:
        self.wants = wants


class PlanMaker(Reader):
    """Plans one selection of one table, a version at a time, and is its planner's source."""

    def __init__(
        self,
        mounts: Mounts,
        reading: Reading,
        post: Callable[[Event], None],
        table: str,
        selection: Selection,
    ) -> None:
        fenced = reading.setup.mode == "follow"
        bases = [to for _, to in selection.map_bases] if fenced else None
        super().__init__(mounts, table, bases, selection.user)
        self._reading, self._post = reading, post
        self._planner = Planner(self, table, selection)
        self._wants: dict[FilePlan, Want] = {}
        self._used: set[Mount] = set()
        # Of the plan under way:
        self._lock = threading.Lock()
        self._resident: Mapping[Want, None] = {}
        self._read_ranges: dict[File, Ranges] = {}
        self._found: list[tuple[Want, Ranges]] = []
        self._read_bytes = 0
        self._missing_bytes: int | None = 0
        self._reported_at = 0.0

    def make(self, call: Call, command: MakePlan) -> Planned:
        self.begin(call)
        if command.anew or not all(mount.alive for mount in self._used):
            self._planner.forget()
            self._wants, self._used = {}, set()
        self._use(self.place(command.snapshot.root)[1])
        self._resident = dict.fromkeys(command.resident)
        try:
            plan = self._planner.plan(command.snapshot)
            wants = self._wants_of(plan.files)
        except _NotYetResident as needed:
            return Planned(call.id, needed.wants, Outline(interim=True))
        finally:
            self._report()
            self._resident, self._read_ranges = {}, {}
        if len(self._wants) > 2 * len(wants) + 64:
            self._wants = dict(zip(plan.files, wants, strict=True))
        outline = Outline(
            plan.warnings, plan.share, plan.complete, plan.unreachable, plan.valid_seconds
        )
        if plan.steps.files:
            wants, ends = stepped(
                plan.steps, lambda own: want_of(self.mount_of(own.file.real_path), own)
            )
            outline = outline._replace(steps=ends, narrow_steps=plan.steps.narrow)
        return Planned(call.id, wants, outline)

    def budget(self, table: str) -> int | None:
        return min((size for _, size in self.place(table)[1].budgets()), default=None)

    def cost(self, plan: FilePlan) -> int:
        self.call.go_on()
        return total(want_of(self.mount_of(plan.file.real_path), plan).footprint)

    def expect(self, size: int) -> None:
        self._post(Expected(self.call.id, size))

    def planned(self, plans: Iterable[FilePlan]) -> None:
        for plan in plans:
            mount = self._use(self.mount_of(plan.file.real_path))
            want = self._wants[plan] = self._wants.get(plan) or want_of(mount, plan)
            with self._lock:
                self._found.append((want, self._read_ranges.pop(plan.file, ())))
        if (
            len(self._found) >= _FILES_A_REPORT
            or time.monotonic() > self._reported_at + _REPORT_SECONDS
        ):
            self._report()

    def require(self, plans: Callable[[], Iterable[FilePlan]]) -> None:
        wants = dict.fromkeys(self._wants_of(list(plans())))
        if not wants.keys() <= self._resident.keys():
            raise _NotYetResident(list({**self._resident, **wants}))

    def _wants_of(self, plans: Sequence[FilePlan]) -> list[Want]:
        known, read = self._wants, self._read_ranges
        new = [plan for plan in plans if plan not in known or plan.file in read]
        self.each(lambda plan: self.planned([plan]), new, lambda plan: plan.file.real_path)
        return [known[plan] for plan in plans]

    def _use(self, mount: Mount) -> Mount:
        if mount not in self._used:
            if refusal := mount.profile.refusal():
                raise NotCachedError(refusal, mount.entry.point)
            self._used.add(mount)
        return mount

    def _read(self, mount: Mount, file: File, start: int, stop: int) -> bytes:
        call, reading = self.call, self._reading
        cover = self._use(mount).profile.cover(file, ((start, stop),))
        if unread := subtract(cover, self._read_ranges.get(file, ())):
            absent, pieces, _ = reading.survey_file(call, mount, file, unread)
            for piece in pieces:
                reading.pay(call, mount, piece.cost)
                reading.fetch_piece(call, mount, file, piece, lambda _: None)
            with self._lock:
                self._read_ranges[file] = merge([*self._read_ranges.get(file, ()), *unread])
                self._read_bytes += total(piece.span for piece in pieces)
                known = self._missing_bytes
                unknown = absent is None or known is None
                self._missing_bytes = None if unknown else (known or 0) + total(absent or ())
        return super()._read(mount, file, start, stop)

    def _report(self) -> None:
        with self._lock:
            self._post(Found(self.call.id, self._found, self._read_bytes, self._missing_bytes))
            self._found, self._read_bytes, self._missing_bytes = [], 0, 0
            self._reported_at = time.monotonic()

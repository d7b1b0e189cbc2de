"""When plans are made, and how they enter the residency."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import BadFileError
from .commands import Cancel, MakePlan
from .context import Context
from .events import Expected, Failed, Found, Planned
from .residency import Cache, FileSet
from .targets import Target

PLANS_AT_ONCE = 5
MOST_PLANS = 8  # with those that go ahead of the others, and those that hang


class Draft(NamedTuple):
    target: Target
    files: FileSet  # the target's own for its first plan, so that reading can start at once
    priority: int


class Planning:
    def __init__(self, context: Context, caches: Mapping[int, Cache]) -> None:
        self._context, self._caches = context, caches
        self.calls: dict[int, Draft] = {}
        self._cancelled: set[int] = set()

    def run(self, targets: Sequence[Target], hung: frozenset[int]) -> None:
        """`targets` are all that have permissions, the most pressing first."""
        context = self._context
        for call, draft in self.calls.items():
            if draft.target.permissions is None and call not in self._cancelled:
                self._cancelled.add(call)
                context.emit(Cancel(call))
        for target in targets:
            permissions, series = target.permissions, target.series
            assert permissions is not None
            context.reached(target.expires_at)
            if not permissions.may_plan or series.planning or not target.needs_plan(context.now):
                continue
            if target.is_halted(context) or (context.setup.paused and not permissions.waited):
                continue
            busy = [draft.priority for call, draft in self.calls.items() if call not in hung]
            crowded = (
                len(busy) >= PLANS_AT_ONCE
                and not permissions.waited
                and permissions.priority <= min(busy)
            )
            if not crowded and len(self.calls) < MOST_PLANS:
                self._start(target, permissions.priority)

    def is_jammed(self, hung: frozenset[int]) -> bool:
        """Whether plans that hang leave no room for any other."""
        return len(self.calls.keys() & hung) >= MOST_PLANS

    def _start(self, target: Target, priority: int) -> None:
        call, series, outline = self._context.stamp(), target.series, target.outline
        target.planning_began()
        self.calls[call] = Draft(target, FileSet() if outline else target.files, priority)
        anew = bool(outline and target.failure and isinstance(target.failure.error, BadFileError))
        interim = outline and outline.interim and target.files.proof
        resident = [item.want for item in target.files.items] if interim else []
        command = MakePlan(
            call,
            series.path,
            series.selection,
            target.snapshot,
            priority=priority,
            anew=anew,
            resident=resident,
        )
        self._context.call(command, self._heard, about=series.path)

    def _heard(self, event: Expected | Found | Planned | Failed) -> None:
        draft = self.calls[event.call]
        if isinstance(event, Planned | Failed):
            self._finish(draft, event)
        elif event.call in self._cancelled or draft.target.permissions is None:
            return
        elif isinstance(event, Expected):
            draft.target.size_announced(self._context, event.size)
        else:
            self._found(draft, event)

    def _found(self, draft: Draft, event: Found) -> None:
        context, files = self._context, draft.files
        caches = len(files.caches)
        for want, read in event.wants:
            if cache := self._caches.get(want.cache):
                files.add(want, cache, context.stamp()).mark_read(read)
        if len(files.caches) != caches:
            context.note_change()
        draft.target.count(context, read=event.read_bytes)
        draft.target.found_missing(event.missing_bytes)

    def _finish(self, draft: Draft, event: Planned | Failed) -> None:
        context, target = self._context, draft.target
        del self.calls[event.call]
        target.planning_ended(context)
        if isinstance(event, Failed):
            if event.error and event.call not in self._cancelled:
                target.failed(context, event.error, event.call)
        elif target.permissions and all(want.cache in self._caches for want in event.wants):
            target.planned(context, event, self._caches)
        self._cancelled.discard(event.call)
        if draft.files is not target.files:
            draft.files.release()

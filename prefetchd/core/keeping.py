"""Tells the caches that can keep blocks what has been admitted, until they have taken it in.

While a `Keep` is under way, nothing is read or checked through its cache. After a failed one,
nobody knows what the cache keeps. So reads go on waiting, since what it was to let go may be the
only room. Checks go ahead, but without trust in the sign, which covers only kept blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ..errors import MountError
from .commands import Keep
from .context import Context
from .demands import Demand
from .events import Failed, Kept
from .requests import Log
from .residency import Cache, FileSet, PlanItem
from .retries import failure_after


@dataclass(slots=True)
class _KeepList:
    """What one cache is to keep."""

    file_sets: frozenset[FileSet] = frozenset()
    items: dict[PlanItem, None] = field(default_factory=dict)
    is_sent: bool = True


class Keeping:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lists: dict[Cache, _KeepList] = {}

    def run(self, demands: Sequence[Demand], caches: Sequence[Cache]) -> None:
        """A one-off warm keeps nothing, since it is about to end."""
        context = self._context
        for cache in caches:
            if cache.keep_failure and not (cache.facts.keeps or cache.is_being_told):
                cache.keep_answered(context, None)  # there is nothing left to tell it
        caches = [cache for cache in caches if cache.facts.keeps and context.setup.mode == "follow"]
        admitted = (
            dict.fromkeys(f for demand in demands for f in demand.admitted()) if caches else {}
        )
        self._lists = {
            cache: self._list(cache, [files for files in admitted if cache in files.caches])
            for cache in caches
        }
        for cache, own in self._lists.items():
            is_due = not own.is_sent
            if failure := cache.keep_failure:  # a new wait does not sit out the delay
                is_waited = any(began > failure.stamp for d in demands for began in d.waits)
                is_due = not cache.is_being_told and (
                    is_waited or context.reached(failure.retry_at)
                )
            if is_due and not cache.is_being_told:
                own.is_sent = True
                cache.keep_sent()
                keep = Keep(context.stamp(), cache.facts.cache, [item.want for item in own.items])
                context.call(keep, partial(self._answered, cache), about=keep.cache)

    def _list(self, cache: Cache, admitted: Sequence[FileSet]) -> _KeepList:
        last = self._lists.get(cache) or _KeepList()
        if last.file_sets == (file_sets := frozenset(admitted)):
            return last
        items = dict.fromkeys(i for files in admitted for i in files.items if i.cache is cache)
        if any(item.checked and item not in last.items for item in items):
            cache.expire_evidence(self._context)  # unkept, it may have gone without a sign
        return _KeepList(file_sets, items, last.is_sent and items.keys() == last.items.keys())

    def _answered(self, cache: Cache, event: Kept | Failed) -> None:
        context, failure = self._context, None
        if isinstance(event, Failed):
            cause = event.error or MountError("the mount has gone")
            error = type(cause)(f"the cache was not told what to keep: {cause}", cause.path)
            failure = failure_after(context, error, cache.keep_failure, lag=0)
            if event.error and not cache.keep_failure:
                context.emit(Log("warning", f"{error}; reads wait until it has been"))
        cache.keep_answered(context, failure)

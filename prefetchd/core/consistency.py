"""Works out again what the core keeps count of, and compares. It is slow, so only tests run it."""

from collections.abc import Collection, Iterable

from ..ranges import intersect, merge, total
from .context import Context
from .planning import Planning
from .registry import Registry
from .residency import Cache, FileSet, PlanItem
from .schedule import Schedule


def check_consistency(
    context: Context,
    caches: Collection[Cache],
    registry: Registry,
    planning: Planning,
    schedule: Schedule,
) -> None:
    """Raises AssertionError. It is true between steps, and not within one."""
    targets = {target for table in registry.tables.values() for target in table.targets.values()}
    live = {files for target in targets for files in (target.files, target.planned_files)}
    drafts = {draft.files for draft in planning.calls.values()}
    for cache in caches:
        _check_cache(cache, live | drafts)
    for files in live:
        _check_file_set(files)
    for demand in registry.demands.values():
        assert registry.tables[demand.key.path] is demand.table, "a demand's table is forgotten"
        for version in demand.versions():
            assert targets.issuperset(version.targets), "a demand's target was dropped"
    ranks = [demand.rank for demand in registry.demands.values()]
    assert ranks == sorted(ranks), "the demands are out of order"
    for target in targets:
        assert target.home in caches, "a target has outlived its mount"
        if target.whole:
            assert target.files.items.keys() < target.whole.items.keys(), "a part is no part"
    looks = {table.looking.id for table in registry.tables.values() if table.looking}
    owned = {*looks, *planning.calls, *schedule.calls}
    assert owned <= context.calls.keys(), "something waits for a call that has ended"
    _check_calls(schedule, (item for files in live for item in files.items))


def _check_cache(cache: Cache, live: Collection[FileSet]) -> None:
    for record in cache.records.values():
        assert record.items, "a record has outlived its plans"
        footprint = merge(span for item in record.items for span in item.want.footprint)
        assert record.wanted_bytes == total(footprint), "a record's size is wrong"
        for item in record.items:
            assert item.file_sets, "an item has outlived its plans"
            assert all(files in live for files in item.file_sets), "a file set was not released"
            assert item.unread_bytes == total(item.unread), "an item's unread bytes are wrong"
            done = total(intersect(item.want.ranges, record.read))
            assert item.done_bytes == done, "an item's done bytes are wrong"
            assert item.stage == item.due_stage, "an item is in the wrong stage"
    wanted = sum(record.wanted_bytes for record in cache.records.values())
    assert cache.wanted_bytes == wanted, "a cache's wanted bytes are wrong"
    overhead = sum(record.overhead_bytes for record in cache.records.values())
    assert cache.overhead_bytes == overhead, "a cache's overhead is wrong"


def _check_file_set(files: FileSet) -> None:
    items = files.items
    assert all(item in files.stages[item.stage] and files in item.file_sets for item in items)
    assert sum(map(len, files.stages.values())) == len(items), "an item is in two stages"
    assert files.done_bytes == sum(item.done_bytes for item in items), "done bytes are wrong"
    assert files.unread_bytes == sum(item.unread_bytes for item in items), "unread bytes are wrong"
    assert not (files.proof and files.unread_bytes), "a proof has outlived a loss"


def _check_calls(schedule: Schedule, items: Iterable[PlanItem]) -> None:
    fetched = [call.items[0] for call in schedule.calls.values() if call.is_fetch]
    for item in items:
        assert item.fetching == fetched.count(item), "an item's fetches are miscounted"
        assert not item.checking or item.checking in schedule.calls, "an item's check has ended"

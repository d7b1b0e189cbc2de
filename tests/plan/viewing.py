"""Builds views by hand, from sparse copies whose holes are garbage, so that a stray read shows."""

import contextlib
import os
import random
from dataclasses import replace
from pathlib import Path

from prefetchd.formats import Planner, TableWatcher, view_planner
from prefetchd.io.mounts import Mounts
from prefetchd.io.pool import Call
from prefetchd.io.reader import Reader
from prefetchd.ranges import subtract
from prefetchd.settings.options import parse_selection

from ..support.comparing import Reading, differences, digests, failures

_MOUNTS = Mounts()
_GARBAGE = random.Random(0).randbytes(1 << 16)


def sparse_copy(source, plan, target):
    data = bytearray((_GARBAGE * (plan.size // len(_GARBAGE) + 1))[: plan.size])
    for start, stop in plan.ranges:
        data[start:stop] = source.read(plan.file, start, stop)
    replace_file(target, data)


def replace_file(target, data):
    target.parent.mkdir(parents=True, exist_ok=True)
    (staged := target.with_name(".staged")).write_bytes(data)
    staged.rename(target)


class View:
    def __init__(self, table, parent, mounted=str, source=None, **options):
        table, self.mounted = str(table), mounted
        self.root = Path(parent, os.path.basename(table))
        self.selection = replace(parse_selection(options), for_view=True)
        if source is None:
            source = Reader(_MOUNTS, table)
            source.begin(Call())
        self.source, self._table = source, table
        self.snapshot = TableWatcher(source, table).find(self.selection.reference)
        self.planner = view_planner(source, table, self.selection, self.snapshot, mounted)
        self.items = self.planner and self.planner.items

    def plan(self, selection=None):
        return Planner(self.source, self._table, selection or self.selection).plan(self.snapshot)

    def lay_out(self, local=None, remote=(), fill=True):
        """Without `fill`, each new name leads to the mount."""
        layout = self.planner.layout(str(self.root), self.items if local is None else local, remote)
        names = {link.name for link in layout.links}
        assert len(names) == len(layout.links)
        assert not any(str(above) in names for name in names for above in Path(name).parents)
        for link in layout.links:
            if not os.path.lexists(name := self.root / link.name):
                name.parent.mkdir(parents=True, exist_ok=True)
                name.symlink_to(self.mounted(link.path))
            if fill:
                self.fill(link)
        for name, data in layout.files.items():
            replace_file(self.root / name, data)
        return layout

    def fill(self, link):
        name = self.root / link.name
        if name.is_symlink() and (contents := self.planner.contents(link)) is not None:
            name.unlink()
            if "" not in contents:
                name.mkdir()
            for inner, plan in contents.items():
                sparse_copy(self.source, plan, name / inner)

    def fill_as_planned(self):
        """As a job does: every name leads to the mount, until the plan has brought its contents.

        Returns the links whose items are left on the mount.
        """
        planned = {plan.path: plan.ranges for plan in self.plan().files}
        left = []
        for link in self.lay_out(fill=False).links:
            contents = self.planner.contents(link)
            if contents is not None and is_within(contents.values(), planned):
                self.fill(link)
            elif link.items:
                left.append(link)
        return left

    def is_planned(self, item, planned):
        return is_within(self.planner.needs(item), planned)

    def reading(self, **options):
        return Reading(str(self.root), **options)


def scattered(view, rng):
    """Each item is local, remote or mounted."""
    places = {item: rng.randrange(3) for item in view.items}
    local, remote = ([item for item in places if places[item] == own] for own in (0, 1))
    return view.lay_out(local, remote)


def is_within(plans, planned):
    return not any(subtract(plan.ranges, planned.get(plan.path, ())) for plan in plans)


def reference_of(case):
    return {key: getattr(case, key) for key in ("version", "tag", "branch")}


def truth(reading):
    expected = digests(reading)
    assert not failures(expected), reading
    return expected


def assert_reads(view, expected, **options):
    assert differences(expected, digests(view.reading(**options))) == {}, view.selection


@contextlib.contextmanager
def gone(directory):
    hidden = f"{directory}.gone"
    os.rename(directory, hidden)
    try:
        yield
    finally:
        os.rename(hidden, directory)

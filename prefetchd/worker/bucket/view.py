"""Keeps a job's view in step with the fill.

With a mount, the manifest lists all that is expected to be cached, and each name leads into the
mount until its file is complete. Without one, a name appears only once its file is complete, and
the manifest is replaced to list it.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from ...cache.views import View
from ...io.cached import CachedBucket
from ...model import FilePlan
from ...plan.parts import Part, merged_files
from ...plan.views import Item, Link, ViewPlanner
from ...ranges import Ranges, intersect, subtract, total
from .guess import guess

_PLAN_PATIENCE_SECONDS = 0.5
# A column of which only slices fit is worth the mount's detour if they are an eighth of the room.
_WORTH_A_MOUNT = 8


def _holds(blocks: Mapping[str, Ranges], plans: Iterable[FilePlan]) -> bool:
    return not any(subtract(plan.ranges, blocks.get(plan.path, ())) for plan in plans)


class OwnView:
    """Thread-safe. Methods raise OSError if the cache's disk fails."""

    def __init__(
        self, planner: ViewPlanner, source: CachedBucket, directory: str, table: str
    ) -> None:
        self._planner, self._source, self._view = planner, source, View(directory)
        self._name = table.rpartition("/")[2]
        self.path = self._view.path(self._name)
        self._has_mount = source.mount_point is not None
        self._lock = threading.Lock()
        self._admitted = threading.Event()
        self._needs: dict[Item, tuple[FilePlan, ...]] = {}  # of all that the fill will complete
        self._shown: tuple[set[Item], set[Item]] | None = None  # as local, and as in the bucket
        self._pending: dict[str, Link] = {}
        self._linked: set[str] = set()

    @property
    def most_bytes(self) -> int:
        """The size of its data files, by the manifest. 0 if that does not tell."""
        sizes = {item.path: item.size for item in self._planner.items if item.column is not None}
        return sum(sizes.values()) * all(sizes.values())

    @property
    def is_complete(self) -> bool:
        """Whether all that was admitted is read from disk."""
        with self._lock:
            listed = self._shown[0] if self._shown else set()
            is_listed = self._needs.keys() <= listed
            return is_listed and not any(map(self._is_due, self._pending.values()))

    def _is_due(self, link: Link) -> bool:
        return bool(link.items) and all(item in self._needs for item in link.items)

    def open(self, room: int, block_size: int) -> None:
        """Writes a first manifest, without waiting long for the plan."""
        items, local, large = self._planner.items, set[Item](), set[Item]()
        if self._has_mount:
            has_columns = any(item.column is not None for item in items)
            if 0 < self.most_bytes <= room or not has_columns:
                local = set(items)
            elif not self._admitted.wait(_PLAN_PATIENCE_SECONDS):
                local = guess(self._planner, self._source, room, block_size)
                cut = min((item.fragment for item in items if item not in local), default=None)
                large = {i for i in items if i.fragment == cut and i.size * _WORTH_A_MOUNT > room}
        with self._lock:
            if self._shown is None:
                self._show(local, set(items) - local - large)

    def admit(
        self, wanted: Sequence[FilePlan], blocks: Mapping[str, Ranges], is_cut: bool
    ) -> Sequence[FilePlan]:
        """Told what fits, as `blocks` too. Returns what is worth fetching of it."""
        planner, needs = self._planner, dict[Item, tuple[FilePlan, ...]]()
        large: dict[Item, tuple[FilePlan, ...]] = {}  # the slices that fit of each
        least = sum(map(total, blocks.values())) // _WORTH_A_MOUNT

        def place(item: Item) -> None:
            if (own := planner.needs(item)) is None:
                return
            parts = [FilePlan(p.file, intersect(p.ranges, blocks.get(p.path, ()))) for p in own]
            if _holds(blocks, own):
                needs[item] = own
            elif self._has_mount and sum(total(p.ranges) for p in parts) > least:
                large[item] = tuple(plan for plan in parts if plan.ranges)

        touched = [item for item in planner.items if item.column is None or item.path in blocks]
        self._source.each(place, touched, attrgetter("path"))
        with self._lock:
            self._needs = needs
            if self._has_mount and is_cut:
                self._show(set(needs), set(planner.items) - needs.keys() - large.keys())
            elif self._has_mount:
                self._show(set(planner.items), set())
        self._admitted.set()
        if not is_cut:
            return wanted
        return merged_files(map(Part, [tuple(wanted[:1]), *needs.values(), *large.values()]))

    def advance(self, held: Mapping[str, Ranges]) -> None:
        """`held` only spares questions: the cache itself decides whether a file may be linked."""
        with self._lock:
            if self._has_mount:
                due = filter(self._is_due, self._pending.values())
                self._link([k for k in due if all(_holds(held, self._needs[i]) for i in k.items)])
            else:
                self._show({item for item, own in self._needs.items() if _holds(held, own)}, set())

    def _link(self, links: Sequence[Link]) -> None:
        def link(own: Link) -> None:
            if (plans := self._planner.contents(own)) is not None:
                contents = {n: (self._source.entry(p.file), p.ranges) for n, p in plans.items()}
                if self._view.link(f"{self._name}/{own.name}", contents):
                    self._linked.add(own.name)
                    self._pending.pop(own.name, None)

        if links:  # together, since each may wait for the disk
            self._source.each(link, links, attrgetter("path"))

    def _show(self, local: set[Item], remote: set[Item]) -> None:
        required = set(self._planner.required)
        shown = local | required, remote - required if self._has_mount else set()
        if shown == self._shown:
            return
        layout = self._planner.layout(self.path, *shown)
        new = [link for link in layout.links if link.name not in self._linked]
        if self._has_mount:
            for link in new:
                self._view.point(f"{self._name}/{link.name}", self._source.for_lance(link.path))
                self._pending[link.name] = link
        elif failed := self._provide(new, required):
            self._show(local - failed, remote)
            return
        for name, data in layout.files.items():
            self._view.write(f"{self._name}/{name}", data)
        self._shown = shown

    def _provide(self, links: Sequence[Link], required: set[Item]) -> set[Item]:
        """Makes these names with no mount to lean on. Returns the items that must do without."""

        def copy(link: Link) -> None:
            for inner, plan in (self._planner.contents(link) or {}).items():
                data = self._source.read(plan.file, 0, plan.size)
                self._view.write(f"{self._name}/{link.name}/{inner}".rstrip("/"), data)
            self._linked.add(link.name)

        self._link(links)
        left = [link for link in links if link.name not in self._linked]
        self._source.each(copy, [k for k in left if set(k.items) & required], attrgetter("path"))
        return {item for link in left if link.name not in self._linked for item in link.items}

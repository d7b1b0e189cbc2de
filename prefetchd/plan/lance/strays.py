"""Which columns some reads of a table's files fell in."""

import contextlib
from collections.abc import Sequence

from ...errors import BadFileError
from ...model import Selection
from ...ranges import Range, Ranges, merge, within
from ...system.source import Reads, Source
from .datafile import plan_file
from .fragments import FragmentReader, Need
from .schema import Projection
from .scope import Version

_PAGE = 4096  # the kernel starts a read at the start of the page
_READ_AHEAD = 512 << 10
_MOST_FILES = 64


def _touches(ranges: Ranges, at: int) -> bool:
    return any(within(ranges, (at, at + 1)))


def _and_after(ranges: Sequence[Range]) -> Ranges:
    return merge((start, stop + _READ_AHEAD) for start, stop in ranges)


def _reads_by_path(version: Version, reads_in: Reads) -> dict[str, Sequence[Range]]:
    locations, found = version.locations, dict[str, Sequence[Range]]()
    bases = [base for base in (None, *version.manifest.bases) if locations.reaches(base)]
    for directory in dict.fromkeys(locations.directory(base, "data") for base in bases):
        found |= {f"{directory}/{name}": own for name, own in reads_in(directory).items()}
    return found


def stray_columns(source: Source, version: Version, reads_in: Reads) -> list[str]:
    """A read that the kernel's read-ahead could have made counts for nothing."""
    if not (reads := _reads_by_path(version, reads_in)):
        return []
    manifest, locations = version.manifest, version.locations
    schema, selected = version.scope.schema, version.scope.matching
    everything = FragmentReader(Projection(schema, schema.columns, (), payloads=False))
    work: list[tuple[Need, Need | None]] = []
    for raw in manifest.fragments:
        if len(work) >= _MOST_FILES:
            break
        own = {need.path: need for need in selected.read(raw, manifest, locations).needs}
        needs = everything.read(raw, manifest, locations).needs
        work += [
            (need, own.get(need.path)) for need in needs if need.columns and need.path in reads
        ]
    blobs = {
        schema.by_id[id_].lineage()[0].id for id_ in schema.inline_blobs | schema.described_blobs
    }
    blobs -= selected.projection.with_payloads
    found = (
        set(blobs)
        if any(path.endswith(".blob") for path in reads) and not selected.projection.with_payloads
        else set()
    )

    def look(pair: tuple[Need, Need | None]) -> None:
        need, own = pair
        with contextlib.suppress(BadFileError):
            owned = plan_file(source, need, locations, Selection(partial=True)).owned
            planned = plan_file(source, own, locations, Selection()).files if own else ()
            excused = _and_after(
                [s for plan in planned if plan.path == need.path for s in plan.ranges]
            )
            hits: list[tuple[int, int | None]] = []
            for start, stop in reads[need.path] if owned else ():
                if not _touches(excused, at := min(start + _PAGE, stop) - 1):
                    owners = [id_ for id_, plan in owned if _touches(plan.ranges, at)]
                    hits += [(at, id_) for id_ in owners or blobs]
            for at, id_ in hits:
                others = {other for _, other in hits} - {id_}
                before = [s for other, plan in owned if other in others for s in plan.ranges]
                if id_ is not None and not _touches(_and_after(before), at):
                    found.add(id_)

    source.each(look, work, lambda pair: pair[0].path)
    return [column.path for column in schema.columns if column.id in found]

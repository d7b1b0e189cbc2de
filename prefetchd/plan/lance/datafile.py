"""Plans one file of a fragment."""

from ...errors import CorruptError
from ...model import File, FilePlan, Selection
from ...ranges import Range, merge, total
from ...system.source import Source
from ..parts import Part, sized_file
from . import blobs
from .footer import Footer
from .fragments import Need
from .locations import Locations
from .schema import FileColumns


def plan_file(source: Source, need: Need, locations: Locations, selection: Selection) -> Part:
    part = _plan_file(source, need, locations, selection.reader_block_size)
    return part if selection.partial else part._replace(owned=())


def _plan_file(source: Source, need: Need, locations: Locations, gap: int) -> Part:
    """`gap` is the reader's block size: it takes that much of the tail, and reads through gaps."""
    file = sized_file(source, need.path, need.size)
    if need.columns is None:
        whole = FilePlan.whole(file)
        return Part((whole,), warning=need.warning, owned=() if need.warning else ((None, whole),))
    try:
        return _plan_columns(source, file, need, need.columns, locations, gap)
    except CorruptError as error:
        plans = [FilePlan.whole(file)]
        if need.columns.described_blobs:
            plans += blobs.plan_undescribed(source, need, locations)
        warning = f"{error}; it is warmed whole"
        return Part(tuple(plans), warning=warning, complete=not need.columns.described_blobs)


def _plan_columns(
    source: Source, file: File, need: Need, wanted: FileColumns, locations: Locations, gap: int
) -> Part:
    footer = Footer(source, file, gap)
    buffers = footer.buffers([index for index, _ in wanted.columns])
    owned: list[tuple[int | None, FilePlan]] = [(None, FilePlan(file, footer.shared))]
    spans: list[Range] = []
    costs = []
    for index, column_id in wanted.columns:
        spans += buffers[index]
        costs.append((column_id, total(buffers[index])))
        owned.append((column_id, FilePlan(file, merge(buffers[index], gap))))
    if wanted.inline_blobs:
        payloads = blobs.inline_payloads(footer)
        spans += payloads
        costs.append((wanted.inline_blobs[0], total(payloads)))
        owned.append((wanted.inline_blobs[0], FilePlan(file, payloads)))
    plan = FilePlan(file, merge([*merge(spans, gap), *footer.shared]))
    if not wanted.described_blobs:
        return Part((plan,), tuple(costs), owned=tuple(owned))
    more = blobs.plan_described(source, file, footer, need, locations, gap)
    owned += [(wanted.described_blobs[0], payloads_plan) for payloads_plan in more.files]
    return more._replace(files=(plan, *more.files), costs=(*costs, *more.costs), owned=tuple(owned))

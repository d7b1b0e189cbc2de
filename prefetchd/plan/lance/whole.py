"""All that one version of a small table refers to, found without reading any footer."""

from ...model import File, Snapshot
from ...system.source import Source
from .fragments import FragmentReader
from .locations import Locations
from .manifest import Manifest
from .schema import Projection, Schema


def files_of(source: Source, snapshot: Snapshot) -> tuple[File, ...]:
    manifest = Manifest(source, snapshot.commit, snapshot.version)
    locations = Locations(source, snapshot.root, manifest, ())
    schema = Schema(manifest.fields, manifest.path)
    leaves = [column for column in schema.by_id.values() if not column.children]
    reader = FragmentReader(Projection(schema, leaves, set(), payloads=False))
    fragments = (reader.read(raw, manifest, locations) for raw in manifest.fragments)
    files = [source.stat(need.path) for fragment in fragments for need in fragment.needs]
    for index in manifest.indices():
        if not index.name.startswith("__"):
            files += source.walk(locations.path(index.base_id, "_indices", index.uuid))
    return snapshot.commit, *files

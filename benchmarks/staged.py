"""A large commit, with and without warming its files while they are staged."""

import statistics
import time

import lance

import prefetchd
from tests.support.commands import daemon
from tests.support.processes import until
from tests.support.sites import stage

from .report import MIB, table, timed
from .warming import LINK, NAME, PROJECTION, Place, fragment, prepared

_FRAGMENTS = 10


def _commit(place: Place, staged: bool) -> tuple[float, float, float]:
    """Bytes in all, bytes after the commit, and seconds from the commit to verified warm."""
    first = lance.write_dataset(fragment(0, rows=1), place.url, mode="overwrite", **place.writing)
    with place.mounted() as mount:
        policy = {"path": mount.path / NAME, "columns": PROJECTION, "staged": staged}
        with daemon({"daemon": {"poll": "1s"}, "tables.t": policy}) as d:
            d.wait()
            began = place.proxy.counters()
            commit = stage(place, map(fragment, range(_FRAGMENTS)))
            until(lambda: not staged or d.status()["staged_bytes"] > _FRAGMENTS * 4000 * 3072)
            time.sleep(2)
            before = place.proxy.counters()
            assert commit().version == first.version + 1
            seconds = timed(lambda: prefetchd.wait("t", socket=d.socket, require_verified=True))
            time.sleep(0.3)
            after = place.proxy.counters()
    return (after - began).bytes_down, (after - before).bytes_down, seconds


def staged(runs: int) -> None:
    rows = []
    for kind in ("juicefs", "bucket"):
        with prepared(kind, fragments=0) as place:
            samples = [[_commit(place, key) for key in (False, True)] for _ in range(runs)]
        plain, early = (
            [*map(statistics.median, zip(*own, strict=True))] for own in zip(*samples, strict=True)
        )
        for name, (size, left, seconds) in (("no", plain), ("yes", early)):
            limit = plain[0] / LINK["total_bps"]
            rows.append([kind, name, size / MIB, 100 * left / plain[0], seconds, seconds / limit])
    heading = [
        "Mount",
        "staged",
        "Origin MiB",
        "% after the commit",
        "To verified warm, s",
        "x limit",
    ]
    table(f"{_FRAGMENTS} fragments staged, then committed", heading, rows)

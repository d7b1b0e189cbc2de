"""Shuffled takes through a cache that holds a share of the table, against the bucket itself."""

import contextlib
import statistics

from tests.support import mounts
from tests.support.commands import daemon
from tests.support.lakes import Lake
from tests.support.sites import write

from .bucket import slowed_lake, takes
from .report import MIB, table
from .warming import NAME, Place, prepared

_FRAGMENTS, _ROWS, _TAKEN = 20, 800, 2000
_PLAN_MIB = _FRAGMENTS * _ROWS * 30_000 / MIB
_SHARES = (0.1, 0.5)
_HEADING = ["Cache / plan", "Origin bytes", "Speed"]
_JUICEFS = ("--prefetch", "0", "--max-readahead", "1", "--cache-eviction", "none")
_RCLONE = ("--buffer-size", "0", "--vfs-read-chunk-size", "128k")


def _epoch(
    place: Place, path: object, seed: int, env: dict[str, str] | None = None
) -> tuple[float, float]:
    """Origin bytes, and rows a second."""
    before = place.proxy.settle(0.3)
    seconds = takes(path, _TAKEN, seed, env)
    return (place.proxy.settle(0.3) - before).bytes_down, _TAKEN / seconds


def _against(
    lake: Lake, place: Place, share: float, options: tuple[str, ...], runs: int
) -> list[float]:
    """Origin bytes and speed, as ratios to the same takes on the bucket just before."""
    size = round(share * _PLAN_MIB)
    sized = {
        "bucket": ("--cache-size", f"{size}MiB"),
        "juicefs": ("--cache-size", size),
        "rclone": ("--vfs-cache-max-size", f"{size}M", "--vfs-cache-poll-interval", "1s"),
    }[place.kind]
    with place.mounted(*sized, *options) as mount:
        policy = {"path": mount.path / NAME, "columns": ["id", "fat"], "partial": True}
        with daemon({"daemon": {"poll": "1s"}, "tables.t": policy}) as d:
            d.wait()
            takes(mount.path / NAME, _TAKEN)  # after which the cache is full, and stays as it is
            samples = []
            for seed in range(1, runs + 1):
                direct = _epoch(lake, lake.url, seed, lake.env)
                mounts.drop_page_cache(mount.path)  # a real table does not fit in memory
                own = _epoch(place, mount.path / NAME, seed)
                samples.append([ours / theirs for ours, theirs in zip(own, direct, strict=True)])
    return list(map(statistics.median, zip(*samples, strict=True)))


def builtin(runs: int) -> None:
    with slowed_lake(_FRAGMENTS, _ROWS) as lake:
        rows = ([s, *_against(lake, lake, s, (), runs)] for s in _SHARES)
        table("The built-in mount, against s3://", _HEADING, rows)


def others(runs: int) -> None:
    with contextlib.ExitStack() as stack:
        lake = stack.enter_context(slowed_lake(_FRAGMENTS, _ROWS))
        for kind, advised in (("juicefs", _JUICEFS), ("rclone", _RCLONE)):
            place = stack.enter_context(prepared(kind, fragments=0))
            write(place.url, _FRAGMENTS, count=_ROWS, fat_bytes=30_000)
            for options in (advised, ()):
                row = [0.5, *_against(lake, place, 0.5, options, 1)]
                table(f"{kind} {' '.join(options)}, against s3://", _HEADING, [row])

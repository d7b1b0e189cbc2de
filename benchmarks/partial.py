"""Shuffled takes through a cache that holds a share of the table, against the bucket itself."""

import contextlib
import statistics

from tests.support import mounts
from tests.support.commands import daemon
from tests.support.proxy import proxy
from tests.support.sites import site, write

from .bucket import slowed_lake, takes
from .objects import object_server
from .report import MIB, table
from .warming import LINK, NAME, Place, rclone_version

_FRAGMENTS, _ROWS, _TAKEN = 20, 800, 4000
_PLAN_MIB = _FRAGMENTS * _ROWS * 30_000 / MIB
_SHARES = (0.1, 0.25, 0.5, 0.75, 1.15)  # the last leaves the default budget room for all
_JUICEFS = ("--prefetch", "0", "--max-readahead", "1", "--cache-eviction", "none")
_RCLONE = ("--buffer-size", "0", "--vfs-read-chunk-size", "128k")


def _epoch(
    place: Place, path: object, seed: int, env: dict[str, str] | None = None
) -> tuple[float, float]:
    """Origin bytes, and rows a second."""
    before = place.proxy.settle(0.3)
    seconds = takes(path, _TAKEN, seed, env)
    return (place.proxy.settle(0.3) - before).bytes_down, _TAKEN / seconds


def _through(place: Place, share: float, options: tuple[str, ...], runs: int) -> list[float]:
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
            takes(mount.path / NAME, _FRAGMENTS * _ROWS if place.kind == "bucket" else _TAKEN)
            samples = []
            for seed in range(1, runs + 1):
                mounts.drop_page_cache(mount.path)  # a real table does not fit in memory
                samples.append(_epoch(place, mount.path / NAME, seed))
    return list(map(statistics.median, zip(*samples, strict=True)))


def partial(runs: int) -> None:
    rows = []
    with contextlib.ExitStack() as stack:
        lake = stack.enter_context(slowed_lake(_FRAGMENTS, _ROWS))
        direct = [_epoch(lake, lake.url, seed, lake.env) for seed in range(1, runs + 1)]
        size, speed = map(statistics.median, zip(*direct, strict=True))
        juicefs, rclone = (stack.enter_context(site(kind)) for kind in ("juicefs", "rclone"))
        juicefs.proxy = stack.enter_context(
            proxy(stack.enter_context(object_server(juicefs.store.directory)))
        )
        for place in (juicefs, rclone):
            write(place.url, _FRAGMENTS, count=_ROWS, fat_bytes=30_000)
            place.proxy.set(**LINK)
        mounted = {
            "Built-in": (lake, (), _SHARES, runs),
            "JuiceFS, as advised": (juicefs, _JUICEFS, _SHARES, 1),
            "JuiceFS, by default": (juicefs, (), (0.5,), 1),
            f"{rclone_version()}, as advised": (rclone, _RCLONE, _SHARES, 1),
            f"{rclone_version()}, by default": (rclone, (), (0.5,), 1),
        }
        for name, (place, options, shares, count) in mounted.items():
            for share in shares:
                own_size, own_speed = _through(place, share, options, count)
                rows.append([name, share, own_size / size, own_speed / speed])
    title = f"Against s3://, which took {speed:.0f} rows a second and {size / _TAKEN:.0f} B a row"
    table(title, ["Mount", "Cache / plan", "Origin bytes", "Speed"], rows)

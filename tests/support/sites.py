"""A store, a place to write to it, and a caching mount that reads it through the proxy."""

import contextlib
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import lance
import numpy as np
import pyarrow as pa

from . import mounts, readers
from .processes import program, until
from .proxy import proxy
from .readers import reading

KINDS = ["juicefs", "rclone", "builtin"]
NARROW = ["id", "label", "score"]
MIB = 1 << 20


def rows(count, start=0, fat_bytes=10_000):
    """Three narrow columns and a fat one that does not compress."""
    rng = np.random.default_rng(start)
    fat = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(fat_bytes), count, [None, pa.py_buffer(rng.bytes(count * fat_bytes))]
    )
    return pa.table(
        {
            "id": np.arange(start, start + count),
            "fat": fat.cast(pa.binary()),
            "label": [f"label {number}" for number in rng.integers(0, 10**6, count)],
            "score": rng.random(count),
        }
    )


def write(path, fragments=1, start=0, count=100, fat_bytes=10_000, **options):
    """Creates or appends to a table. A fragment of 100 rows has 1 MB."""
    options.setdefault("mode", "append" if Path(path, "_versions").exists() else "create")
    data = rows(fragments * count, start, fat_bytes)
    return lance.write_dataset(data, path, max_rows_per_file=count, **options)


def stage(place, tables):
    """Writes fragments for the table at `place.url`. Calling the result commits them."""
    own = [
        f
        for rows in tables
        for f in lance.fragment.write_fragments(rows, place.url, **place.writing)
    ]

    def commit():
        version = lance.dataset(place.url, **place.writing).version
        return lance.LanceDataset.commit(
            place.url, lance.LanceOperation.Append(own), version, **place.writing
        )

    return commit


def start_reader(path, columns=NARROW, reference=None, env=None):
    return readers.start(str(path), columns, reference, env or {})


class CachedBlock(NamedTuple):
    path: Path
    start: int
    size: int

    def punch(self):
        place = ["-o", str(self.start), "-l", str(self.size)]
        subprocess.run([program("fallocate"), "--punch-hole", *place, self.path], check=True)


def data_files(cache):
    """Of prefetchd's own cache. Its directories stay, so only a file can go meanwhile."""
    return sorted(Path(cache).glob(f"objects/??/{'?' * 32}"))


def blocks_in(cache, size=MIB):
    """The blocks of prefetchd's own cache that take room on the disk, whatever its record says."""
    found = []
    for path in data_files(cache):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            start, end = 0, os.fstat(file.fileno()).st_size
            with contextlib.suppress(OSError):  # nothing but a hole follows
                while start < end:
                    start = os.lseek(file.fileno(), start, os.SEEK_DATA) // size * size
                    found.append(CachedBlock(path, start, min(size, end - start)))
                    start += size
    return found


def file_sizes(root):
    """By path, in order. Files and directories may go meanwhile, which `glob` does not survive."""
    sizes = {}
    for directory, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[Path(directory, name)] = os.stat(f"{directory}/{name}").st_size
    return dict(sorted(sizes.items()))


class Site:
    def __init__(self, kind, stack):
        self.kind, self._stack = kind, stack
        self.store = stack.enter_context(mounts.store())
        self.proxy = stack.enter_context(proxy(self.store, latency=0.005))
        self.home = stack.enter_context(mounts.scratch())
        self.origin = self.store.directory  # where writers commit
        if kind == "juicefs":
            self.volume = stack.enter_context(mounts.juicefs_volume(self.store))
            writer = mounts.juicefs_mount(self.volume, self.store, "--cache-size", "0")
            self.origin = stack.enter_context(writer).path
        elif kind == "builtin":
            self.bucket = stack.enter_context(mounts.bucket_mount(self.proxy))
        self.path = self.home / "mnt"
        self.url, self.writing = self.origin / "t.lance", {}  # as a Lake has them
        self.mount = None

    def expected(self, columns=NARROW):
        return reading(start_reader(self.url, columns), 120)

    def mounted(self, *options, **places):
        if self.kind == "juicefs":
            return mounts.juicefs_mount(self.volume, self.proxy, *options, **places)
        if self.kind == "rclone":
            return mounts.rclone_mount(self.proxy, *options, **places)
        return mounts.builtin_mount(self.bucket.path, *options, **places)

    def attach(self, *options, **places):
        """Mounts at `path` until the test ends."""
        self.mount = self._stack.enter_context(self.mounted(*options, at=self.path, **places))
        return self

    def policy(self, name="t", **more):
        """A config's section for the narrow columns of the table NAME.lance."""
        return {f"tables.{name}": {"path": self.path / f"{name}.lance", "columns": NARROW, **more}}

    def shows(self, name):
        """Waits until the mount lists the same versions of a table as the writer does."""

        def versions(root):
            return sorted(path.name for path in (root / name).glob("_versions/*.manifest"))

        until(lambda: versions(self.path) == versions(self.origin), f"the mount to show {name}")
        return self.path / name

    def fetched(self):
        """Bytes that the store has sent, once it has stopped."""
        sent = self.proxy.settle(quiet=0.25).bytes_down
        return self.sent() if self.kind == "builtin" else sent

    def sent(self):
        if self.kind == "builtin":  # the bucket mount under it wastes a request on each open
            return mounts.stats(self.path)["origin_bytes"]
        return self.proxy.counters().bytes_down

    def assert_warm(self, name, columns=NARROW, reference=None):
        """A job gets the writer's rows with the page cache dropped and the store frozen."""
        expected = start_reader(self.origin / name, columns, reference)
        mounts.drop_page_cache(self.path / name)
        with self.proxy.frozen(limit=60):
            reader = start_reader(self.path / name, columns, reference)
            got = reading(reader)
        reader.kill()
        assert got is not None, "the job waited for the store"
        assert got == reading(expected)

    def evict(self, every):
        """Removes every nth of the cache's large blocks, as the cache might. Returns their size."""
        if self.kind == "builtin":
            victims = [block for block in self.cached_blocks() if block.size == MIB][::every]
            for block in victims:
                block.punch()
            return len(victims) * MIB
        victims = [own for own in self._cached_files().items() if own[1] > MIB][::every]
        for path, _ in victims:
            path.unlink(missing_ok=True)
        return sum(size for _, size in victims)

    def cached_blocks(self):
        """The files that hold the cache's data. For the built-in mount, their blocks."""
        if self.kind == "builtin":
            return blocks_in(self.mount.cache_dir)
        return list(self._cached_files())

    def _cached_files(self):
        cache = self.mount.cache_dir
        if self.kind == "rclone":
            return file_sizes(cache / "vfs")
        return {
            path: size
            for path, size in file_sizes(cache).items()
            if path.relative_to(cache).parts[1:3] == ("raw", "chunks") and path.suffix != ".tmp"
        }


@contextlib.contextmanager
def site(kind):
    with contextlib.ExitStack() as stack:
        yield Site(kind, stack)


def table_bytes(path):
    return sum(file_sizes(path).values())

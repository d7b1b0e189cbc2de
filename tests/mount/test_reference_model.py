"""Seeded random operations on the mount agree with the plain directory under it."""

import contextlib
import os
import random
import shutil
import signal

import lance
import pytest

from ..support import corpus, lakes
from ..support.judging import jobs_of
from ..support.mounts import builtin_mount
from ..support.processes import until
from ..support.tracer import Job, trace_all

BLOCK = 16384
NAMES = ["a", "b b", "größe", "d/c", "d/e/f", os.fsdecode(b"d/\xff")]


def outcome(action):
    try:
        return action()
    except (FileNotFoundError, NotADirectoryError):
        return None


class Walk:
    names = NAMES

    def __init__(self, rig, seed, stack):
        self.rig, self.random, self.stack = rig, random.Random(seed), stack
        self.start()

    def start(self):
        # With a bound of 1 s the kernel keeps no names, so each step can be compared at once.
        options = ["--block-size", BLOCK, "--cache-size", 12 * BLOCK, "--revalidate", "1s"]
        self.mount = self.stack.enter_context(self.rig.mounted(*options))

    def same(self, look, name):
        assert outcome(lambda: look(self.rig.point / name)) == outcome(
            lambda: look(self.rig.origin / name)
        )

    def read(self):
        start, size = self.random.randrange(6 * BLOCK), self.random.randrange(3 * BLOCK)
        direct = self.random.random() < 0.5

        def look(path):
            mounted = path.is_relative_to(self.rig.point)
            fd = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct and mounted else 0))
            with open(fd, "rb", buffering=0):
                return os.pread(fd, size, start)

        self.same(look, self.random.choice(self.names))

    def stat(self):
        def look(path):
            found = path.stat()
            return found.st_size, found.st_mtime_ns, found.st_mode, found.st_uid

        self.same(look, self.random.choice(self.names))

    def list(self):
        self.same(lambda path: sorted(os.listdir(path)), self.random.choice(["", "d", "d/e"]))

    def replace(self):
        path = self.rig.origin / self.random.choice(self.names)
        path.parent.mkdir(parents=True, exist_ok=True)
        old = outcome(path.stat)
        sizes = [0, BLOCK, old and old.st_size, self.random.randrange(9 * BLOCK)]
        (size,) = self.random.choices(sizes, [1, 1, 3, 6])
        staged = self.rig.origin / "staged"
        staged.write_bytes(self.random.randbytes(size or 0))
        if old and self.random.random() < 0.5:  # as `cp -p` would leave it
            os.utime(staged, ns=(old.st_atime_ns, old.st_mtime_ns))
        staged.rename(path)

    def delete(self):
        if self.random.random() < 0.2:
            shutil.rmtree(self.rig.origin / "d", ignore_errors=True)
        (self.rig.origin / self.random.choice(self.names)).unlink(missing_ok=True)

    def evict(self):
        files = [own for path in self.rig.files() for own in (path, path.with_suffix(".record"))]
        for block in files[self.random.randrange(2) :: self.random.randint(1, 3)]:
            damage = self.random.choice(["delete", "truncate", "flip"])
            with contextlib.suppress(FileNotFoundError), block.open("r+b") as file:
                at = self.random.randrange(max(os.fstat(file.fileno()).st_size, 1))
                if damage == "delete":
                    block.unlink()
                elif damage == "truncate":
                    file.truncate(at)
                elif old := sum(os.pread(file.fileno(), 1, at)):  # or it would make up a block
                    os.pwrite(file.fileno(), bytes([old ^ 4]), at)

    def damage_all(self):
        """Which files `evict` hits depends on their hashes, and so may all miss."""
        for path in self.rig.files():
            with contextlib.suppress(FileNotFoundError):
                os.truncate(path, 0)
        for name in self.names:
            if (data := outcome((self.rig.origin / name).read_bytes)) is not None:
                assert self.rig.read(name) == data

    def restart(self):
        self.mount.process.send_signal(self.random.choice([signal.SIGTERM, signal.SIGKILL]))
        self.mount.process.wait(10)
        self.start()


class BucketWalk(Walk):
    """Each change goes to a bucket too, which is what is mounted."""

    names = NAMES[:-1]  # a key is UTF-8

    def __init__(self, rig, seed, stack):
        self.lake, self.stored = stack.enter_context(lakes.lake()), {}
        self.lake.proxy.set(latency=0)
        rig.mounted = lambda *options: self.lake.mounted(*options, at=rig.point, cache=rig.cache)
        super().__init__(rig, seed, stack)

    def stat(self):
        self.same(lambda path: path.stat().st_size, self.random.choice(self.names))

    def replace(self):
        super().replace()
        self.mirror()

    def delete(self):
        super().delete()
        self.mirror()

    def mirror(self):
        for name in self.names:
            if (data := outcome((self.rig.origin / name).read_bytes)) != self.stored.get(name):
                self.stored[name], key = data, f"train/{name}"
                self.lake.client.delete(key) if data is None else self.lake.client.put(key, data)
        for name in ("d/e", "d"):  # a prefix goes with its last key
            with contextlib.suppress(OSError):
                (self.rig.origin / name).rmdir()


@pytest.mark.parametrize(("kind", "seed"), [(Walk, 0), (BucketWalk, 3)])
def test_random_operations(rig, stack, kind, seed):
    walk, happened = kind(rig, seed, stack), set()
    weights = {"read": 50, "stat": 8, "list": 8, "replace": 10, "delete": 2, "evict": 6}
    for step in range(1, 901):
        getattr(walk, walk.random.choices(list(weights), list(weights.values()))[0])()
        if step % 100 == 50:
            walk.damage_all()
        if step % 200 == 0:
            walk.restart()
        assert rig.stats()["cached_bytes"] <= 12 * BLOCK
        happened |= {name for name, count in rig.stats().items() if count}
    assert happened >= {"hits", "misses", "evictions", "damaged_blocks"}


def test_pylance_reads_the_same_through_the_mount(rig):
    names = ["nested_2_2", "blob_v1_2_1", "blob_v2_2_2", "deletions"]
    names += ["scalar_index", "vector_index", "text_index"]
    jobs = [job for name in names for job in jobs_of(corpus.build(rig.origin / name, name))]
    through = [
        Job(**{**vars(job), "table": job.table.replace(str(rig.origin), str(rig.point))})
        for job in jobs
    ]
    expected = [(None, trace.digest) for trace in trace_all(jobs, strace=False)]
    with rig.mounted():
        assert [(t.error, t.digest) for t in trace_all(through, strace=False)] == expected


def test_a_moved_tag_shows_with_the_default_bound(rig, maker):
    maker.write(maker.basic(10)).tags.create("prod", 1)
    maker.write(maker.basic(10), mode="append")
    with builtin_mount(maker.home) as mount:
        assert lance.dataset(mount.path / "t.lance", version="prod").version == 1
        lance.dataset(maker.uri).tags.update("prod", 2)
        until(lambda: lance.dataset(mount.path / "t.lance", version="prod").version == 2, limit=10)

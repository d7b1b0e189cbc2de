import os

import pytest

from ..support import mounts, sites


class Rig:
    """A plain directory, and a place to mount a cache over it as often as a test likes."""

    def __init__(self, home):
        self.origin, self.point, self.cache = home / "origin", home / "mnt", home / "cache"
        self.origin.mkdir()

    def mounted(self, *options):
        return mounts.builtin_mount(self.origin, *options, at=self.point, cache=self.cache)

    def stats(self):
        return mounts.stats(self.point)

    def held(self, name, count, question="held"):
        return list(os.getxattr(self.point / name, f"user.prefetchd.{question}.0.{count}"))

    def files(self):
        return sites.data_files(self.cache)

    def put(self, name, size):
        (self.origin / name).write_bytes(data := os.urandom(size))
        return data

    def read(self, name, start=0, size=1 << 24):
        """Past the page cache, so that the server sees it."""
        fd = os.open(self.point / name, os.O_RDONLY | os.O_DIRECT)
        try:
            return os.pread(fd, size, start)
        finally:
            os.close(fd)


@pytest.fixture
def rig(home):
    return Rig(home)

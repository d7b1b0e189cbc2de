"""One of several processes that use a cache at once, as jobs and their mounts do."""

import contextlib
import os
import random

from prefetchd.cache import NoRoom
from prefetchd.cache.eviction import Need
from prefetchd.errors import PrefetchError

from .things import BLOCK, Thing, blocks, open_cache

ROOM = 24
NAMES = "abcdef"


class User:
    def __init__(self, directory, seed):
        self.pick, self.cache = random.Random(seed), open_cache(directory, ROOM)
        self.things = [Thing(self.cache, name) for name in NAMES]
        self.claims, self.links = [], []

    def part(self):
        first = self.pick.randrange(8)
        return self.pick.choice(self.things), blocks(first, self.pick.randint(first + 1, 8))

    def job(self):
        thing, ranges = self.part()
        self.claims.append(claim := self.cache.claim())
        try:
            if claim.admit([[(thing.entry, ranges)]]):
                thing.fill(ranges)
                if thing.entry.link(ranges, path := f"{claim.directory}/f"):
                    self.links.append((os.open(path, os.O_RDONLY), thing, *ranges[0]))
                    return "linked"
        finally:
            while len(self.claims) > self.pick.randrange(2):
                self.claims.pop(0).close()
        return None

    def miss(self):
        thing, ranges = self.part()
        return thing.fill(ranges, need=Need.SEQUENTIAL, for_good=False) and "filled"

    def read(self):
        thing, ((start, stop),) = self.part()
        data = thing.entry.read(start := start + self.pick.randrange(BLOCK), stop)
        assert data in (None, thing.data[start:stop])
        return data and "read"

    def step(self):
        outcome = None
        with contextlib.suppress(NoRoom, FileNotFoundError, FileExistsError):  # while it is cleared
            outcome = self.pick.choice([self.job, self.miss, self.read])()
        for fd, thing, start, stop in self.links:  # which outlive their claims
            assert os.pread(fd, stop - start, start) == thing.data[start:stop]
        if len(self.links) > 12:
            os.close(self.links.pop(0)[0])
        return outcome


def main(directory, seed):
    """Prints what each step came to, until it is killed."""
    user = None
    while user is None:
        with contextlib.suppress(PrefetchError):  # it was cleared just then
            user = User(directory, seed)
    while True:
        print(user.step() or "nothing", flush=True)

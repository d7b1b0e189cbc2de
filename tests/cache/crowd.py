"""One of several processes that use a cache at once, as jobs and their mounts do."""

import contextlib
import os
import random

from prefetchd.cache import NoRoom
from prefetchd.cache.eviction import Need
from prefetchd.errors import PrefetchError

from .things import BLOCK, Thing, blocks, clear, open_cache

ROOM = 24
NAMES = "abcdef"


class User:
    def __init__(self, directory, seed, may_vanish):
        self.may_vanish = may_vanish  # the whole directory, which no claim can prevent
        self.pick, self.cache = random.Random(seed), open_cache(directory, ROOM)
        self.things = [Thing(self.cache, name) for name in NAMES]
        self.claims, self.links, self.filled = [], [], {}

    def part(self):
        first = self.pick.randrange(8)
        return self.pick.choice(self.things), blocks(first, self.pick.randint(first + 1, 8))

    def job(self):
        thing, ranges = self.part()
        self.claims.append(claim := self.cache.claim())
        try:
            if claim.admit([[(thing.entry, ranges)]]):
                thing.fill(ranges)
                self.filled[claim] = thing, *ranges[0]
                if self.pick.randrange(2):  # since a link would guard the blocks by itself
                    return "claimed"
                if thing.entry.link(ranges, path := f"{claim.directory}/f"):
                    self.links.append((os.open(path, os.O_RDONLY), thing, *ranges[0]))
                    return "linked"
        finally:
            while len(self.claims) > self.pick.randrange(2):
                self.check_claims()
                self.filled.pop(self.claims[0], None)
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

    def clear(self):
        with contextlib.suppress(*[PrefetchError, OSError] * self.may_vanish):
            return clear(self.cache.directory).cleared and "cleared"

    def check_claims(self):
        for thing, start, stop in () if self.may_vanish else self.filled.values():
            assert thing.path.exists(), "a claimed file has gone"
            assert thing.path.read_bytes()[start:stop] == thing.data[start:stop], "a claim broke"

    def step(self):
        outcome = None
        with contextlib.suppress(NoRoom, FileNotFoundError, FileExistsError):  # while it is removed
            outcome = self.pick.choice([self.job, self.miss, self.read] * 3 + [self.clear])()
        self.check_claims()
        for fd, thing, start, stop in self.links:  # which outlive their claims
            assert os.pread(fd, stop - start, start) == thing.data[start:stop]
        if len(self.links) > 12:
            os.close(self.links.pop(0)[0])
        return outcome


def main(directory, seed, may_vanish):
    """Prints what each step came to, until it is killed."""
    user = None
    while user is None:
        with contextlib.suppress(PrefetchError):  # it was removed just then
            user = User(directory, seed, bool(may_vanish))
    while True:
        print(user.step() or "nothing", flush=True)

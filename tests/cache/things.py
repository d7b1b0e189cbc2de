"""Made-up objects, whose bytes any process can work out, and caches of small blocks for them."""

import contextlib
import os
import random
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

from prefetchd.cache import Cache, bucket_key
from prefetchd.cache.clearing import Clearing, Outcome
from prefetchd.cache.inventory import items
from prefetchd.cache.visit import visiting

BLOCK = 64 << 10
COST = BLOCK + 4096
ROOT = Path(__file__).parents[2]


def blocks(first, stop):
    return ((first * BLOCK, stop * BLOCK),)


def open_cache(directory, count=1000, **options):
    """With room for `count` blocks, and counted."""
    cache = Cache(directory, count * COST, BLOCK, **options)
    while cache.is_counting:
        time.sleep(0.01)
    return cache


def clear(directory):
    """As `prefetchd cache clear` does."""
    outcome = Outcome()
    with visiting(directory) as visit:
        if visit:
            with contextlib.closing(Clearing(visit)) as clearing:
                for item in items(visit):
                    clearing.clear(item, outcome)
    return outcome


def taken(directory):
    """What the blocks on the disk cost, whatever the ledger and the records say."""
    from ..support.sites import blocks_in  # which takes too long for each process to import

    return sum(-(-own.size // 4096) * 4096 + 4096 for own in blocks_in(directory, BLOCK))


class Thing:
    def __init__(self, cache, name, count=8, more=0):
        self.size = count * BLOCK + more
        self.data = random.Random(name).randbytes(self.size)
        self.key = bucket_key("s3://lake", name, self.size, "etag", BLOCK)
        self.entry = cache and cache.entry(self.key, self.size, f"s3://lake/{name}", "s3://lake")
        self.whole = ((0, self.size),)
        self.path = cache and Path(cache.directory, "objects", self.key[:1].hex(), self.key.hex())
        self.asked = []

    def fetch(self, start, stop):
        self.asked.append((start, stop))
        return (self.data[at : min(at + 50_001, stop)] for at in range(start, stop, 50_001))

    def fill(self, ranges=None, **options):
        return sum(self.entry.fill(span, self.fetch, **options) for span in ranges or self.whole)

    def present(self):
        return sorted(self.entry.present(list(range(self.entry.shape.count))))

    def write_format_1(self, directory):
        """Byte by byte. `tests/released` has what those releases really wrote."""
        (shard := Path(directory, "blocks", self.key[:1].hex())).mkdir(parents=True, exist_ok=True)
        Path(directory, "prefetchd-cache.json").write_text('{"format": 1}')
        for number, at in enumerate(range(0, self.size, BLOCK)):
            name, data = f"{self.key.hex()}-{number}", self.data[at : at + BLOCK]
            seed, parts = zlib.crc32(name.encode()), range(0, len(data), 32768)
            sums = [zlib.crc32(data[a : a + 32768], seed + n) for n, a in enumerate(parts)]
            (shard / name).write_bytes(struct.pack(f"<{len(sums)}I", *sums) + data)


def start(stack, code, *words):
    """Another process, which has these helpers, `words`, and pipes. It is killed at the end."""
    code = f"import os, sys; from tests.cache.things import *; words = sys.argv[1:]\n{code}"
    process = subprocess.Popen(
        [sys.executable, "-c", code, *map(os.fspath, words)],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process

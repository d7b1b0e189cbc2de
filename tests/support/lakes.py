"""A bucket that writers commit to, and that prefetchd reads through the proxy."""

import contextlib

import lance

from . import mounts, s3
from .gateway import gateway
from .processes import clean_environment
from .proxy import proxy
from .sites import NARROW, reading, rows, start_reader

ROOT = f"s3://{s3.BUCKET}/train"


class Lake:
    kind = "bucket"

    def __init__(self, stack, server=s3.server):
        self._stack = stack
        self.server = stack.enter_context(server())
        self.client = self.server.client()
        self.proxy = stack.enter_context(proxy(self.server, latency=0.005))
        self.home = stack.enter_context(mounts.scratch())
        self.env = clean_environment(self.home) | s3.variables(self.proxy)
        self.path, self.url = self.home / "mnt", f"{ROOT}/t.lance"
        self.writing = {"storage_options": s3.storage_options(self.server)}
        self.mount = None

    def another_proxy(self):
        return proxy(self.server, latency=0.005)

    def gated(self):
        """From now on prefetchd reaches the bucket through a gateway, and not the proxy."""
        own = self._stack.enter_context(gateway(self.server))
        self.env |= s3.variables(own)
        return own

    def table(self):
        return lance.dataset(self.url, **self.writing)

    def write(self, fragments=1, start=0, count=100, fat_bytes=10_000, mode="append"):
        data = rows(fragments * count, start, fat_bytes)
        return lance.write_dataset(
            data, self.url, mode=mode, max_rows_per_file=count, **self.writing
        )

    def mounted(self, *options, **places):
        return mounts.builtin_mount(ROOT, *options, env=self.env, **places)

    def attach(self, *options, **places):
        self.mount = self._stack.enter_context(self.mounted(*options, at=self.path, **places))
        return self

    def policy(self, **more):
        return {"tables.t": {"path": self.path / "t.lance", "columns": NARROW, **more}}

    def traffic(self):
        """The counters, once no more data is asked for. A daemon's polls go on."""
        return self.proxy.settle(quiet=0.25)

    def expected(self, columns=NARROW, reference=None):
        """What a job prints that reads the bucket itself."""
        env = self.env | s3.variables(self.server)
        return reading(start_reader(self.url, columns, reference, env))

    def assert_warm(self, columns=NARROW, reference=None):
        mounts.drop_page_cache(self.path / "t.lance")
        with self.proxy.frozen(limit=60):
            reader = start_reader(self.path / "t.lance", columns, reference)
            got = reading(reader)
        reader.kill()
        assert got is not None, "the job waited for the store"
        assert got == self.expected(columns, reference)


@contextlib.contextmanager
def lake(server=s3.server):
    with contextlib.ExitStack() as stack:
        yield Lake(stack, server)

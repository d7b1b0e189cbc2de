"""Kills, evictions and clearing at random moments, under a reader that checks every row."""

import contextlib
import random
import shutil
import signal
import threading

import lance

from ..support import jobs, s3
from ..support.commands import run
from ..support.processes import alive, send, until
from .test_exec import mounts_under


class Checker(threading.Thread):
    """It keeps every dataset that it has opened, even after its job has gone."""

    def __init__(self, lake, seed):
        super().__init__(daemon=True)
        self.truth, self.options = lake.table().to_table(), s3.storage_options(lake.proxy)
        self.random, self.datasets, self.stopped = random.Random(seed), [], threading.Event()
        self.right, self.failed, self.wrong = 0, 0, []

    def open(self, path):
        with contextlib.suppress(OSError, ValueError):
            self.datasets.append(lance.dataset(path, storage_options=self.options))

    def run(self):
        while not self.stopped.wait(0.002):
            if self.datasets:
                self.check(self.random.choice([*self.datasets, *3 * self.datasets[-1:]]))

    def check(self, dataset):
        picked = self.random.sample(range(len(self.truth)), 16)
        try:
            found = dataset.take(picked)
        except BaseException:  # a Rust panic too
            self.failed += 1
        else:
            self.right += 1
            self.wrong += [] if found.equals(self.truth.take(picked)) else [(dataset.uri, picked)]

    def some_more(self):
        target = self.right + self.failed + self.random.randrange(1, 12)
        until(lambda: self.right + self.failed >= target or not self.datasets)


def test_a_reader_may_fail_and_is_never_wrong(lake, way):
    lake.write(fragments=4, count=400)
    other, lake.url = lake.url, lake.url.replace("t.lance", "u.lance")
    lake.write(fragments=4, count=400, start=7000)
    lake.url, other = other, lake.url
    lake.proxy.set(total_bps=30_000_000)
    checker, pick, size = (
        Checker(lake, len(way)),
        random.Random(len(way)),
        ("--cache-size", "20MiB"),
    )
    mishaps = ["worker", "mount", "attendant", "exec", "all", "evict", "clear", "evict", "all"]
    checker.start()
    try:
        for mishap in pick.sample(mishaps, len(mishaps)):
            columns = pick.choice(["fat", "id,label", "id,fat,score"])
            with jobs.job(lake.url, "-c", columns, *size, "--no-wait", env=lake.env) as job:
                checker.open(job.path), checker.some_more()
                helpers = job.helpers()
                if mishap == "evict":
                    run("exec", other, *size, "--wait", "--", "true", env=lake.env, code=None)
                elif mishap == "clear":
                    shutil.rmtree(lake.home / "cache", ignore_errors=True)
                else:
                    send([p for n, p in helpers.items() if mishap in (n, "all")], signal.SIGKILL)
                checker.open(job.path), checker.some_more()
            until(lambda: not any(map(alive, helpers.values())))  # noqa: B023
            checker.some_more()
    finally:
        checker.stopped.set()
        checker.join()
    assert checker.wrong == [] and checker.right > 20 and checker.failed
    with jobs.job(lake.url, *size, "--wait", env=lake.env) as job:  # which also clears up
        assert lance.dataset(job.path, storage_options=checker.options).to_table() == checker.truth
        until(lambda: len(mounts_under(lake.home)) == (way == "fuse"))
    assert list((lake.home / "cache/views").iterdir()) == []

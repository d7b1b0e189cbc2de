"""A job's own mount: what it shows, what it shares with the filler, and how it ends."""

import contextlib
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefetchd.cache import Cache, bucket_key
from prefetchd.system.launch import python_running

from ..support import mounts
from ..support.sites import MIB


@pytest.fixture
def starting(lake, stack):
    def starting(size=0):
        ours, theirs = socket.socketpair()
        words = [lake.path, lake.home / "cache", str(size), lake.url]
        with theirs:
            server = subprocess.Popen(
                [*python_running("prefetchd.mount.job", "main"), *words],
                stdin=theirs,
                stderr=subprocess.PIPE,
                env=lake.env,
                text=True,
            )
        stack.callback(mounts.unmount, lake.path)
        stack.enter_context(server), stack.callback(server.kill), stack.enter_context(ours)
        return server, ours

    mounts.require_fuse()
    lake.path.mkdir()
    return starting


def test_it_asks_nothing_to_start_outlives_signals_and_ends_with_its_socket(lake, starting):
    lake.client.put("elsewhere/f", b"x")
    before = lake.proxy.counters()
    killed, link = starting()
    assert link.recv(1) and (lake.path / "s3.lake/train/t.lance").is_dir()
    assert (lake.proxy.counters() - before).requests == 0
    killed.kill(), killed.wait()
    server, link = starting()
    assert link.recv(1)
    for name in ("INT", "TERM", "HUP", "USR1", "USR2"):
        server.send_signal(signal.Signals[f"SIG{name}"])
    assert "keep_socket" not in mounts.stats(lake.path)
    assert not os.path.exists(lake.path / "s3.another-bucket/f")
    busy = os.open(lake.path / "s3.lake/elsewhere/f", os.O_RDONLY)
    try:
        assert os.read(busy, 9) == b"x" and not os.fstat(busy).st_mode & 0o077
        link.close()
        assert server.wait(60) == 0
    finally:
        with contextlib.suppress(OSError):  # its mount has gone
            os.close(busy)
    assert mounts.mount_line(lake.path) is None and not lake.path.exists()


def test_it_gives_its_reason_for_not_starting_in_one_line(lake, starting):
    (lake.home / "cache").mkdir()
    (lake.home / "cache/thesis.tex").touch()
    server, link = starting()
    assert not link.recv(1) and server.wait(60) == 2
    (line,) = server.stderr.read().splitlines()
    assert "thesis.tex" in line


def test_it_shares_blocks_and_fetches_with_the_filler(lake, starting, stack):
    def fetch(start, stop):
        """The reader asks for this block while we are at it."""
        reads.append(pool.submit(os.pread, fd, 10, start))
        for at in range(start, stop, 256):  # never so still as to seem suspended
            if mounts.stats(lake.path)["misses"]:
                yield data[at:stop]
                return
            yield data[at : at + 256]

    lake.client.put("train/f", data := os.urandom(4 * MIB))
    stack.callback((cache := Cache(lake.home / "cache", 4 * MIB)).close)
    etag = lake.client.head("train/f")["e_tag"].strip('"')
    entry = cache.entry(bucket_key("s3://lake", "train/f", len(data), etag), len(data), "f")
    stack.callback((claim := cache.claim()).close)
    assert claim.admit([[(entry, ((0, 3 * MIB),))]]) and starting(4 * MIB)[1].recv(1)
    stack.callback(os.close, fd := os.open(lake.path / "s3.lake/train/f", os.O_DIRECT))
    pool, reads = stack.enter_context(ThreadPoolExecutor()), []
    entry.fill((0, MIB), lambda start, stop: [data[start:stop]])
    assert os.pread(fd, 10, 5) == data[5:15]
    assert entry.fill((MIB, 2 * MIB), fetch) == MIB
    assert reads[0].result(60) == data[MIB : MIB + 10]
    assert mounts.stats(lake.path)["origin_bytes"] == 0
    assert os.pread(fd, 10, 2 * MIB) == data[2 * MIB :][:10]
    assert os.pread(fd, 10, 3 * MIB) == data[3 * MIB :][:10]
    assert entry.missing(((0, len(data)),)) == ((3 * MIB, 4 * MIB),), "a claimed miss is stored"

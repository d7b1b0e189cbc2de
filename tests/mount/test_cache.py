"""What the cache fetches, keeps and refuses."""

import errno
import hashlib
import json
import os
import shutil
import signal
import struct
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ..support.commands import run, run_json
from ..support.mounts import mount_line, require_fuse, small_disk
from ..support.processes import NOBODY, clean_environment, running, until
from ..support.sites import MIB, NARROW, reading, start_reader, write


def test_a_block_is_fetched_once_however_many_want_it(rig):
    data = rig.put("f", 3 * MIB)
    with rig.mounted("--slow-origin", "300ms", "1GB/s"), ThreadPoolExecutor(24) as pool:
        starts = [MIB + 1000 * number for number in range(24)]
        got = list(pool.map(lambda start: rig.read("f", start, 10), starts))
        assert got == [data[start : start + 10] for start in starts]
        assert rig.stats()["origin_bytes"] == MIB
        assert rig.held("f", 4) == [0, 1, 0, 0]


@pytest.mark.root
def test_a_hit_does_not_queue_behind_many_misses(rig):
    data, small = rig.put("f", 257 * 4096), ("--block-size", "4KiB")
    with rig.mounted(*small):
        rig.read("f", 0, 1)
    with ThreadPoolExecutor(257) as pool, rig.mounted(*small, "--slow-origin", "1h", "1GB/s"):
        until(lambda: rig.stats()["request_limit"] > 12)
        for block in range(1, 257):
            pool.submit(rig.read, "f", block * 4096, 1)
        until(lambda: rig.stats()["cached_blocks"] == 257, "all the misses to be fetching")
        assert pool.submit(rig.read, "f", 0, 9).result(timeout=30) == data[:9]


def test_a_cold_sequential_reader_gets_read_ahead_and_a_warmer_does_not(rig):
    rig.put("warmer", 20 * MIB), rig.put("reader", 20 * MIB)
    with rig.mounted():
        rig.read("warmer", 0, 4 * MIB)
        with (rig.point / "reader").open("rb", buffering=0) as file:
            for _ in range(32):
                file.read(128 << 10)
        until(lambda: sum(rig.held("reader", 20)) >= 8, "read-ahead")
        assert sum(rig.held("warmer", 20)) == 4


@pytest.mark.parametrize("user", ["reader", "warmer"])
def test_the_cache_and_its_order_of_use_survive_a_restart(rig, user):
    def use(block):
        if user == "reader":
            rig.read("f", block * MIB, 1)
        else:
            os.getxattr(rig.point / "f", f"user.prefetchd.fetch.{block}.1")

    data, options = rig.put("f", 5 * MIB), ("--cache-size", "3.5MiB", "--idle-after", "0s")
    with rig.mounted(*options) as mount:
        for block in (0, 1, 2, 0):
            use(block)
        mount.process.terminate()
        assert mount.process.wait(10) == 0
        assert mount_line(rig.point) is None
    with rig.mounted(*options):
        use(3)
        assert rig.held("f", 5) == [1, 0, 1, 1, 0]
        assert rig.read("f", 0, MIB) == data[:MIB]
        assert rig.stats()["origin_bytes"] == MIB
        assert (
            sum(block.stat().st_blocks * 512 for block in rig.cache.glob("objects/*/*"))
            <= 3.5 * MIB
        )


def test_format_1_of_the_cache_still_opens(rig):
    """Built here byte by byte, so that a change of the format cannot go unnoticed."""

    data = rig.put("f", 40_000)
    found = (rig.origin / "f").stat()
    identity = ((str(rig.origin), MIB), (b"f",), 40_000, found.st_mtime_ns, found.st_ctime_ns)
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + "-0"
    seed = zlib.crc32(name.encode())
    sums = struct.pack("<II", zlib.crc32(data[:32768], seed), zlib.crc32(data[32768:], seed + 1))
    (rig.cache / "blocks" / name[:2]).mkdir(parents=True)
    (rig.cache / "blocks" / name[:2] / name).write_bytes(sums + data)
    (rig.cache / "prefetchd-cache.json").write_text('{"format": 1}')
    with rig.mounted():
        assert (rig.read("f"), rig.stats()["origin_bytes"]) == (data, 0)


def test_damaged_or_swapped_blocks_are_neither_claimed_nor_served(rig):
    data = rig.put("f", 5 * MIB)
    with rig.mounted():
        rig.read("f")
        (path,) = rig.files()
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), bytes(MIB) + data[3 * MIB : 4 * MIB], 0)
            os.truncate(path, 4 * MIB + 1000)
            assert rig.held("f", 5) == [0, 0, 1, 1, 0]
            before = path.stat()
            os.pwrite(file.fileno(), data[2 * MIB : 3 * MIB], 3 * MIB)
        os.utime(path, ns=(0, before.st_mtime_ns))  # so that only a read can tell
        assert rig.read("f") == data
        assert rig.stats()["origin_bytes"] == 9 * MIB


def test_only_a_check_finds_a_bit_that_the_disk_has_flipped(rig):
    data = rig.put("f", 3 * MIB)
    with rig.mounted():
        rig.read("f")
        before = (path := rig.files()[0]).stat()
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), bytes([data[2 * MIB - 1] ^ 1]), 2 * MIB - 1)
        os.utime(path, ns=(0, before.st_mtime_ns))
        assert rig.held("f", 4) == [1, 1, 1, 0]
        assert rig.held("f", 4, "checked") == rig.held("f", 4) == [1, 0, 1, 0]
        assert (rig.read("f"), rig.stats()["damaged_blocks"]) == (data, 1)


def test_an_open_file_that_is_replaced_never_reads_as_a_mix(rig):
    old = rig.put("f", 2 * MIB)
    with rig.mounted(), (rig.point / "f").open("rb", buffering=0) as file:
        assert file.read(10) == old[:10]
        new = rig.put("staged", 2 * MIB)
        (rig.origin / "staged").rename(rig.origin / "f")
        with pytest.raises(OSError) as failure:
            os.pread(file.fileno(), 10, MIB + 10)
        assert failure.value.errno in (errno.ESTALE, errno.EIO)
        assert os.pread(file.fileno(), 10, MIB // 2) == old[MIB // 2 :][:10]
        assert (rig.point / "f").read_bytes() == new


@pytest.mark.root
def test_a_full_cache_disk_reads_through_and_is_not_called_warm(rig, stack):
    rig.cache.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", rig.cache], check=True)
    stack.callback(subprocess.run, ["umount", "-l", rig.cache])
    data = rig.put("f", 6 * MIB)
    write(rig.origin / "t", count=400)
    with rig.mounted("--cache-size", "1GiB"):
        assert (rig.point / "f").read_bytes() == data
        assert rig.stats()["origin_bytes"] == 6 * MIB
        assert run_json("warm", rig.point / "t", code=1)["error"]["kind"] == "not_cached"


@pytest.mark.root
def test_an_idle_mount_gives_back_room_when_another_fills_its_disk(rig, stack):
    disk = stack.enter_context(small_disk("20m"))
    rig.cache, data = disk / "cache", rig.put("f", 8 * MIB)
    with rig.mounted("--cache-size", "1GiB"):
        for block in range(8):
            rig.read("f", block * MIB, 1)
        assert rig.stats()["cached_blocks"] == 8
        with open(disk / "checkpoint", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, 11 * MIB)
        until(lambda: not rig.stats()["disk_low"])
        assert shutil.disk_usage(disk).free >= 2 * MIB
        assert rig.stats()["capacity"] == 1 << 30 and rig.stats()["cached_blocks"] >= 6
        assert rig.read("f") == data


def test_a_plain_user_raises_the_request_limit_where_fusectl_is_mounted(rig, home, as_nobody):
    script = """mkdir $0/dev; mount -t tmpfs none $0/dev; mknod -m 666 $0/dev/fuse c 10 229
mount --bind $0/dev/fuse /dev/fuse; at=/sys/fs/fuse/connections
mountpoint -q $at || mount -t fusectl none $at
exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"
"""
    require_fuse()
    for directory in (rig.point, rig.cache):
        directory.mkdir()
        os.chown(directory, NOBODY["user"], -1)
    argv = ["unshare", "--mount", "sh", "-ec", script, home, as_nobody["command"], "mount"]
    argv += [rig.origin, rig.point, "--cache-dir", rig.cache]
    log, env = home / "log", clean_environment(home)
    with running(argv, log, lambda: "mounted" in log.read_text(), env=env) as server:
        lines = Path(f"/proc/{server.pid}/mountinfo").read_text().splitlines()
        (line,) = (own for own in lines if f" {rig.point} " in own)
        assert "user_id=65534" in line
        connection = line.split()[2].partition(":")[2]
        limit = Path(f"/proc/{server.pid}/root/sys/fs/fuse/connections/{connection}/max_background")
        most = int(Path("/sys/module/fuse/parameters/max_user_bgreq").read_text())
        assert int(limit.read_text()) == min(512, most) > 12


def test_a_cache_directory_is_never_shared_or_cleared(rig, home):
    def refusal(cache, code):
        return run("mount", rig.origin, home / "second", "--cache-dir", cache, code=code).stderr

    with rig.mounted():
        assert "in use" in refusal(rig.cache, 5)
        again = run("mount", rig.origin, rig.point, "--cache-dir", home / "other", code=5)
        assert "already mounted" in again.stderr
    (home / "documents").mkdir()
    (home / "documents" / "thesis.tex").write_text("mine")
    assert "thesis.tex" in refusal(home / "documents", 2)
    assert os.listdir(home / "documents") == ["thesis.tex"]
    (rig.cache / "prefetchd-cache.json").write_text(json.dumps({"format": 99}))
    assert "format 99" in refusal(rig.cache, 2)
    assert "outside" in refusal(rig.origin / "cache", 2)


def test_a_warm_fetches_exactly_the_planned_blocks(builtin):
    write(builtin.origin / "t.lance", fragments=3, count=2000)
    words = (builtin.attach().path / "t.lance", "-c", ",".join(NARROW))
    result = run_json("warm", *words)
    expected = 0
    for file in run_json("plan", *words)["files"]:
        blocks = {
            b for low, high in file["ranges"] for b in range(low // MIB, (high - 1) // MIB + 1)
        }
        expected += sum(min(MIB, file["size"] - block * MIB) for block in blocks)
    builtin.assert_warm("t.lance")
    stats = json.loads(os.getxattr(builtin.path, "user.prefetchd.stats"))
    assert stats["origin_bytes"] == expected == result["cache_bytes"]


def test_a_warm_job_goes_on_while_the_origin_hangs(builtin):
    write(builtin.origin / "t.lance", fragments=3, count=300)
    (builtin.origin / "cold").write_bytes(os.urandom(40 * MIB))
    table = builtin.attach().path / "t.lance"
    run("warm", table, "-c", ",".join(NARROW))
    expected = reading(start_reader(builtin.origin / "t.lance"))
    fd = os.open(builtin.path / "cold", os.O_RDONLY | os.O_DIRECT)
    builtin.bucket.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(8) as pool:
        try:
            misses = [pool.submit(os.pread, fd, 1, block * MIB) for block in range(0, 40, 5)]

            def stale_answers():
                return json.loads(os.getxattr(builtin.path, "user.prefetchd.stats"))[
                    "stale_answers"
                ]

            until(lambda: table.stat() and stale_answers(), "the kernel's caches to expire")
            assert reading(start_reader(table)) == expected
            assert not any(miss.done() for miss in misses)
        finally:
            builtin.bucket.send_signal(signal.SIGCONT)
    os.close(fd)
    assert all(len(miss.result()) == 1 for miss in misses)

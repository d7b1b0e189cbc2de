"""A remembered answer keeps a reader going, and settles nothing."""

import errno
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support.commands import daemon, run, run_json
from ..support.processes import until
from ..support.sites import MIB, NARROW, reading, start_reader, write
from ..support.spy import spy_mount


@pytest.fixture
def gate(lake):
    return lake.gated()


def slow(is_slow):
    def rule(request):
        answer = request.forward()
        time.sleep(1.2 * bool(is_slow(request)))
        return answer

    return rule


def test_a_slow_listing_never_gives_the_version_before(lake, gate):
    lake.write()
    table = lake.attach().path / "t.lance"
    show = ("--", "sh", "-c", "echo $PREFETCHD_VERSION")
    with daemon({"daemon": {"poll": "1h"}, **lake.policy()}) as d:
        assert d.wait() == 1
        gate.rule = slow(lambda request: request.is_listing and "_vers" in request.key)
        assert lake.write(count=1).version == d.wait("t", "--require-verified")
        assert lake.write(count=1).version == int(
            run("exec", "t", "--socket", d.socket, *show).stdout
        )
    assert lake.write(count=1).version == int(run("exec", table, *show).stdout)
    lake.write(count=1)
    assert reading(start_reader(table)) == lake.expected()


def test_no_version_or_proof_is_settled_from_memory_while_the_store_is_down(lake):
    lake.write()
    table = lake.attach().path / "t.lance"
    with daemon({"daemon": {"poll": "1h"}, **lake.policy()}) as d:
        assert d.wait() == 1
        lake.proxy.set(mode="reset")
        lake.write(count=1)
        argv = ["ls", table / "_versions"]  # as a running reader gets it, and long before 60 s
        assert subprocess.check_output(argv, timeout=40).count(b".manifest") == 1
        d.run("wait", "t", "--timeout", "2s", code=3)
        run("exec", table, "--timeout", "2s", "--", "true", code=3)
        lake.proxy.set(mode="up")
        assert d.wait() == 2


def test_a_long_listing_hurries_no_other_request_and_answers_for_no_later_one(lake, gate):
    def rule(request):
        answer = request.forward()
        if "delimiter" in request.query and "big" in request.key:
            began.set()
            assert may_end.wait(60)
        elif "new" in request.key:
            time.sleep(1.2)
        return answer

    for key in ("big/first", "d/old"):
        lake.client.put(f"train/{key}", b"x")
    root, began, may_end = lake.attach().path, threading.Event(), threading.Event()
    assert os.listdir(root / "d") == ["old"] and not (root / "d/new").exists()
    assert os.listdir(root / "big") == ["first"]
    gate.rule = rule
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(os.listdir, root / "big")
            assert began.wait(60)
            for key in ("big/second", "d/new", "d/other"):
                lake.client.put(f"train/{key}", b"x")
            later = pool.submit(os.listdir, root / "big")
            until(lambda: sum("ping" in own.key for own in gate.requests) >= 3)
            assert (root / "d/new").read_bytes() == b"x"
            assert sorted(os.listdir(root / "d")) == ["new", "old", "other"]
        finally:
            may_end.set()
    assert sorted(later.result()) == ["first", "second"]


def test_a_fault_of_the_store_is_not_taken_for_an_absence(lake):
    lake.client.put("train/old", b"x")
    root = lake.attach().path
    assert os.listdir(root) == ["old"] and not (root / "new").exists()
    lake.client.put("train/new", b"x")
    lake.proxy.set(mode="400")
    with pytest.raises(OSError) as failure:
        os.stat(root / "new")
    assert failure.value.errno == errno.EIO and (root / "old").exists()


def test_files_that_get_a_new_mode_are_fetched_and_kept_again(rig):
    write(rig.origin / "t.lance", fragments=3)
    policy = {"tables.t": {"path": rig.point / "t.lance", "columns": NARROW}}
    with rig.mounted("--cache-size", "12MiB"), daemon(policy) as d:
        d.wait("t", "--require-verified")
        before = rig.stats()["origin_bytes"]
        for path in (files := list(rig.origin.glob("t.lance/data/*"))):
            path.chmod(0o444)
        size = sum(path.stat().st_size for path in files)
        until(lambda: rig.stats()["origin_bytes"] >= before + size, "them to be fetched again")
        d.reaches(state="warm", verified=True)
        d.run("pause")
        rig.put("other", 24 * MIB)
        os.getxattr(rig.point / "other", "user.prefetchd.fetch.0.24")
        assert [rig.held(path.relative_to(rig.origin), 1) for path in files] == [[1]] * 3


def test_a_wait_sees_a_kept_block_that_was_punched_out(builtin):
    write(builtin.origin / "t.lance", count=400)
    with daemon(builtin.attach().policy(columns="*")) as d:
        d.wait("t", "--require-verified")
        before, block = builtin.sent(), max(builtin.cached_blocks(), key=lambda own: own.size)
        times = block.path.stat()
        block.punch()
        os.utime(block.path, ns=(0, times.st_mtime_ns))
        d.wait("t", "--require-verified")
        assert builtin.sent() == before + MIB


def test_absurd_sizes_and_questions_are_refused(rig):
    words = ("mount", rig.origin, rig.point, "--cache-dir", rig.cache)
    assert "smaller" in run(*words, "--cache-size", "999999999999999999TiB", code=2).stderr
    (rig.origin / "d").mkdir()
    with rig.mounted("--cache-size", "1000000TiB"):
        assert os.statvfs(rig.point).f_blocks * 4096 == 10**6 << 40
        for name in ("held.0.1", "checked.0.1", "fetch.0.1", "key", "look...", "look.a/b"):
            with pytest.raises(OSError) as failure:
                os.getxattr(rig.point / "d", f"user.prefetchd.{name}")
            assert failure.value.errno == errno.ENODATA
        assert rig.stats()["cached_bytes"] == 0


def test_a_mount_of_another_release_is_to_be_restarted(home):
    write(home / "t.lance")
    with spy_mount(home, subtype="prefetchd") as old:
        error = run_json("warm", old.path / "t.lance", code=5)["error"]
    assert "another release" in error["message"] and "restart" in error["message"]

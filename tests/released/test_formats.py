"""What released versions stored, in files that those versions wrote."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from prefetchd.cache import Cache, bucket_key

from ..support import mounts
from ..support.commands import Daemon
from ..support.processes import until
from ..support.sites import write
from ..support.spy import spy_mount

FIRST = Path(__file__).with_name("2f34659")
SECOND = Path(__file__).with_name("076e9db")  # as `exec` kept it, in a directory for the bucket
OBJECTS = {"train/a": b"".join(b"%09d\n" % n for n in range(7000)), "train/b": b"small\n"}
# A block's name holds its origin's path and its file's ctime. Through the spy, that is always 0.
ORIGIN = Path("/tmp/prefetchd-released")


def test_holds_of_the_first_release_apply(home):
    write(home / "t")
    write(home / "t")
    (home / "state").mkdir()
    stored = (FIRST / "holds.json").read_text()
    (home / "state/holds.json").write_text(stored.replace(str(ORIGIN), str(home)))
    d = Daemon(home)
    d.configure({"tables.t": {"path": home / "t"}})
    with d.running():
        until(lambda: d.status()["holds"][0]["state"] == "warm")
        (hold,) = d.status()["holds"]
    assert (hold["id"], hold["version"], hold["expires"][:4]) == ("job 7", 1, "2125")


def test_a_cache_of_the_first_release_is_served_with_nothing_fetched(home, stack):
    shutil.copytree(FIRST / "cache", home / "cache")
    (home / "files").mkdir()
    (home / "files/f").write_bytes(bytes(10_000))  # so that a fetch would show
    os.utime(home / "files/f", ns=(0, 0))
    ORIGIN.mkdir(exist_ok=True)
    stack.callback(ORIGIN.rmdir)
    stack.enter_context(spy_mount(home / "files", at=ORIGIN))
    for _ in range(2):
        with mounts.builtin_mount(ORIGIN, "--block-size", "4KiB", cache=home / "cache") as mount:
            assert (mount.path / "f").read_bytes() == b"".join(b"%09d\n" % n for n in range(1000))
            assert json.loads(os.getxattr(mount.path, "user.prefetchd.stats"))["origin_bytes"] == 0


def test_execs_cache_of_a_bucket_is_linked_with_nothing_fetched(tmp_path):
    shutil.copytree(SECOND, home := tmp_path / "prefetchd")
    (home / "s3-lake/mount-0123abcd").mkdir()
    cache = Cache(home, None)
    claim = cache.claim()
    for name, data in OBJECTS.items():
        key = bucket_key("s3://lake", name, len(data), hashlib.md5(data).hexdigest())
        entry, path = cache.entry(key, len(data), name), Path(claim.directory, name[-1])
        assert entry.missing(((0, len(data)),)) == ()
        assert entry.link(((0, len(data)),), path) and path.read_bytes() == data
    claim.close()
    cache.close()
    Cache(home, None).close()
    assert sorted(os.listdir(home)) == ["objects", "prefetchd-cache.json", "views"]


def test_a_cache_of_the_second_release_is_served_with_nothing_fetched(lake):
    shutil.copytree(SECOND / "s3-lake", cache := lake.home / "cache")
    for name, data in OBJECTS.items():
        lake.client.put(name, data)
    root = lake.attach(cache=cache).path
    assert {name: (root / name[-1]).read_bytes() for name in OBJECTS} == OBJECTS
    assert mounts.stats(root)["origin_bytes"] == 0 and not list(cache.glob("blocks/*/*"))

"""What released versions stored, in files that those versions wrote."""

import json
import os
import shutil
from pathlib import Path

from ..support import mounts
from ..support.commands import Daemon
from ..support.processes import until
from ..support.sites import write
from ..support.spy import spy_mount

FIRST = Path(__file__).with_name("2f34659")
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

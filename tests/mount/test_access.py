"""The mount grants no more than its origin does."""

import errno
import os
import struct
import subprocess
import sys

import pytest

from ..support.processes import NOBODY


def nobody_reads(path):
    return subprocess.run(["cat", path], capture_output=True, **NOBODY).returncode == 0


@pytest.mark.root
def test_other_users_are_kept_out_unless_allowed(rig):
    rig.put("open", 10)
    with rig.mounted():
        assert nobody_reads(rig.origin / "open") and not nobody_reads(rig.point / "open")
        assert not rig.cache.stat().st_mode & 0o077


@pytest.mark.root
def test_modes_owners_and_acls_are_enforced(rig):
    (rig.origin / "closed").mkdir(mode=0o700)
    names = ["open", "private", "theirs", "closed/inside", "denied"]
    for name in names:
        rig.put(name, 10)
    (rig.origin / "private").chmod(0o600)
    (rig.origin / "theirs").chmod(0o600)
    os.chown(rig.origin / "theirs", NOBODY["user"], -1)
    (rig.origin / "link").symlink_to("closed/inside")
    anyone = 0xFFFFFFFF
    entries = [
        (1, 6, anyone),
        (2, 0, NOBODY["user"]),
        (4, 4, anyone),
        (16, 4, anyone),
        (32, 4, anyone),
    ]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(rig.origin / "denied", "system.posix_acl_access", acl)
    with rig.mounted("--allow-other"):
        for name in names:
            rig.read(name)  # cached, so that only the mount's own check stands in the way
        readable = [name for name in [*names, "link"] if nobody_reads(rig.point / name)]
        assert readable == ["open", "theirs"]
        assert rig.files() and not any(nobody_reads(path) for path in rig.files())
        modes = [(rig.cache / name).stat().st_mode & 0o777 for name in ("", "views", "objects")]
        assert modes == [0o711, 0o711, 0o700]


def test_it_is_read_only(rig):
    rig.put("f", 10)
    with rig.mounted():
        for change in (lambda path: path.write_bytes(b""), os.unlink, lambda p: p.chmod(0o777)):
            with pytest.raises(OSError) as failure:
                change(rig.point / "f")
            assert failure.value.errno == errno.EROFS


def test_without_the_extra_the_error_says_what_to_install(rig):
    hide = "import sys; sys.modules['pyfuse3'] = None; from prefetchd.cli import main; exit(main())"
    words = ["mount", rig.origin, rig.point, "--cache-dir", rig.cache]
    done = subprocess.run([sys.executable, "-c", hide, *words], capture_output=True, text=True)
    assert done.returncode == 5 and "prefetchd[mount]" in done.stderr

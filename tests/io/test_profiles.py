"""Recognising mounts, and what each kind lets us claim."""

import re
import subprocess
import sys

import pytest

from prefetchd.io.profiles import profile_for
from prefetchd.model import File, Limits
from prefetchd.system.mountinfo import parse_entry

from ..support import mounts
from ..support.commands import daemon, run, run_json
from ..support.install import CHECKOUT
from ..support.processes import program
from ..support.sites import MIB, write


def test_rclone_without_a_cache_is_never_warm(rclone):
    write(rclone.origin / "t.lance")
    rclone.attach("--vfs-cache-mode", "writes")
    assert "--vfs-cache-mode full" in run("warm", rclone.path / "t.lance", code=1).stderr
    assert "--vfs-cache-mode full" in run("doctor", rclone.path).stdout
    with daemon(rclone.policy()) as d:
        d.run("wait", "t", code=1)
        assert d.status()["state"] == "failed"


def test_rclone_with_an_unreadable_cache_is_warm_but_unverified(rclone, as_nobody):
    write(rclone.origin / "t.lance", count=6000)
    table = rclone.attach("--allow-other", "--umask", "022").path / "t.lance"
    run("warm", table, "-c", "id,label,score", **as_nobody)
    rclone.fetched(), rclone.evict(every=1)
    result = run_json("verify", table, "-c", "id,label,score", **as_nobody)
    assert (result["verified"], result["missing_bytes"]) == (False, None)
    rclone.fetched()
    rclone.assert_warm("t.lance")


def test_doctor_names_a_mount_that_keeps_this_user_out(site, as_nobody):
    site.attach()
    if site.kind == "juicefs":  # root's JuiceFS mount lets others in by default
        site.path.chmod(0o700)
    assert "allow_other" in run("doctor", site.path, **as_nobody).stdout


def test_doctor_tries_the_cache(site):
    write(site.origin / "t.lance", count=500)
    report = run_json("doctor", site.attach().path)
    assert report["kind"] == site.kind.replace("builtin", "prefetchd") and report["caches"]
    assert any("found in the cache" in finding["message"] for finding in report["findings"])


def test_a_local_table_is_warmed_into_the_page_cache(tmp_path):
    write(tmp_path, count=500)
    subprocess.run(["sync", "-f", tmp_path], check=True)
    mounts.drop_page_cache(tmp_path)
    assert run_json("warm", tmp_path)["state"] == "warm"
    (data,) = tmp_path.glob("data/*")
    resident = subprocess.check_output([program("fincore"), "-bno", "RES", data])
    assert int(resident) >= data.stat().st_size


@pytest.mark.parametrize(
    ("tail", "kind", "caches", "whole"),
    [
        ("nfs4 server:/x rw,vers=4.2", "nfs", False, False),
        ("nfs4 server:/x rw,fsc", "nfs", True, False),
        ("fuse mountpoint-s3 rw,user_id=0", "mountpoint-s3", None, False),
        ("fuse.gcsfuse bucket rw,user_id=0", "gcsfuse", None, True),
        ("fuse.s3fs s3fs rw,user_id=0", "s3fs", None, True),
        ("lustre mds:/fs rw", "generic", None, False),
    ],
)
def test_profiles_known_from_documentation(tail, kind, caches, whole):
    entry = parse_entry(f"90 1 0:999 / /mnt/a\\040b rw,nosuid shared:5 - {tail}")
    profile, file = profile_for(entry, Limits()), File("f", 100 * MIB, 0, "f")
    assert (entry.point, profile.kind, profile.caches) == ("/mnt/a b", kind, caches)
    assert profile.cover(file, ((5, 9),)) == ((0, 100 * MIB if whole else MIB),)
    assert bool(profile.refusal()) == (caches is False) and not profile.direct


@pytest.mark.parametrize(("words", "caches"), [(["-o", "ro,use_cache=/c"], True), (["-f"], False)])
def test_a_servers_options_are_read_from_its_command_line(tmp_path, words, caches):
    (tmp_path / "s3fs").symlink_to(sys.executable)
    argv = [tmp_path / "s3fs", "-c", "print(); input()", "bucket", "mnt", *words]
    with subprocess.Popen(
        argv, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        entry = parse_entry(
            f"90 1 0:999 / {tmp_path}/mnt rw - fuse.s3fs s3fs rw,user_id={tmp_path.stat().st_uid}"
        )
        assert profile_for(entry, Limits()).caches is caches
        server.kill()


@pytest.mark.parametrize("kind", ["juicefs", pytest.param("rclone", marks=pytest.mark.root)])
def test_the_mount_command_in_the_manual_gives_a_verified_warm(kind, request):
    site = request.getfixturevalue(kind)
    command = re.search(
        f"^{kind} mount(.*?)```", (CHECKOUT / "docs/mounts.md").read_text(), re.M | re.S
    )
    flags = re.findall(r"(--[a-z-]+)(?: (\w+))?", command[1])
    options = [word for flag in flags if flag[0] != "--cache-dir" for word in flag if word]
    write(site.origin / "t.lance", count=4000)
    run(
        "warm", site.attach(*options).path / "t.lance", "-c", "id,label,score", "--require-verified"
    )
    site.assert_warm("t.lance")
    assert {finding["level"] for finding in run_json("doctor", site.path)["findings"]} == {"note"}

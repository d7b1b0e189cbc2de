"""Damage, hostile names and unknown features, through the installed command."""

import json
import os
import shutil
import struct
from pathlib import Path

import lance
import pytest

from prefetchd.plan.lance.proto import decode

from ..support import corpus, judging
from ..support.commands import run, run_json
from ..support.sites import write
from ..support.tracer import Job


@pytest.fixture
def table(tmp_path):
    write(tmp_path / "t.lance", count=20).tags.create("prod", 1)
    return tmp_path / "t.lance"


def only(table, pattern):
    (path,) = table.glob(pattern)
    return path


def edit_manifest(table, change):
    """Unknown fields survive the round trip, so pylance can still read the result."""
    path = min(table.glob("_versions/*.manifest"))
    data = path.read_bytes()
    (position,) = struct.unpack_from("<Q", data, len(data) - 16)
    manifest = decode("Manifest", data[position + 4 : -16], "")
    fragment = decode("Fragment", manifest.fragments[0], "")
    change(manifest, fragment)
    manifest.fragments[0] = fragment.SerializeToString()
    body = manifest.SerializeToString()
    path.write_bytes(data[:position] + struct.pack("<I", len(body)) + body + data[-16:])
    return path


def replace_with(make):
    def damage(path):
        path.unlink()
        make(path)

    return damage


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "fifo": replace_with(os.mkfifo),
    "device": replace_with(lambda path: path.symlink_to("/dev/zero")),
    "directory": replace_with(Path.mkdir),
    "loop": replace_with(lambda path: path.symlink_to(path)),
    "huge": lambda path: os.truncate(path, 1 << 40),
}


@pytest.mark.parametrize("pattern", ["_versions/*.manifest", "_refs/tags/*", "data/*"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(table, pattern, damage):
    victim = only(table, pattern)
    DAMAGE[damage](victim)
    assert str(victim) in run("plan", table, "--tag", "prod", code=6).stderr


def test_a_missing_data_file_fails_warm_with_json(table):
    (victim := only(table, "data/*")).unlink()
    result = run_json("warm", table, code=6)
    assert (result["state"], result["error"]["kind"]) == ("failed", "file_missing")
    assert result["error"]["path"] == str(victim)


@pytest.mark.parametrize(
    ("at", "value"), [(-4, b"JUNK"), (-8, b"\x09\0"), (-12, b"\xff" * 4), (-32, b"\xff" * 8)]
)
def test_a_file_with_an_unusable_footer_is_warmed_whole(table, at, value):
    victim = only(table, "data/*")
    data = bytearray(victim.read_bytes())
    data[len(data) + at : len(data) + at + len(value)] = value
    victim.write_bytes(data)
    plan = run_json("plan", table, "-c", "id")
    assert plan["files"][-1]["ranges"] == [[0, len(data)]]
    assert str(victim) in plan["warnings"][0]


@pytest.mark.parametrize("name", ["../../outside", "/etc/passwd", "a/../../../outside", "a\0b"])
def test_a_name_cannot_climb_out_of_its_table(table, name):
    shutil.copy(only(table, "data/*"), table.parent / "outside")
    manifest = edit_manifest(table, lambda _, f: setattr(f.files[0], "path", name.encode()))
    assert str(manifest) in run("plan", table, code=6).stderr


def test_a_tag_cannot_climb_out_of_its_table(table):
    only(table, "_refs/tags/*").write_text(json.dumps({"version": 1, "branch": "../.."}))
    assert "prod.json" in run("plan", table, "--tag", "prod", code=6).stderr


def test_unknown_reader_flags_warm_everything_and_are_never_verified(table):
    edit_manifest(table, lambda manifest, _: setattr(manifest, "reader_flags", 1 << 12))
    plan = run_json("plan", table, "-c", "id")
    assert not plan["complete"] and "bit 12" in plan["warnings"][0]
    assert plan["bytes"] == sum(p.stat().st_size for p in table.rglob("*") if p.is_file())
    assert not run_json("warm", table, "-c", "id")["verified"]
    run("warm", table, "--require-verified", code=1)


@pytest.mark.parametrize("version", ["legacy", "2.0"])
def test_an_old_manifest_without_sizes_or_row_counts(maker, version):
    maker.write(data_storage_version=version, max_rows_per_file=10**6)
    lance.dataset(maker.uri).add_columns({"extra": "id * 2"})

    def age(manifest, fragment):
        manifest.ClearField("writer_version")
        fragment.ClearField("physical_rows")
        for file in fragment.files:
            file.ClearField("size")

    edit_manifest(Path(maker.uri), age)
    judging.assert_covered([Job(maker.uri, ["extra"], access) for access in ("scan", "take")])
    on_disk = sum(path.stat().st_size for path in Path(maker.uri).glob("data/*"))
    assert judging.plan(maker.uri, columns="extra").table_bytes > on_disk


def test_a_moved_base_is_reported_until_it_is_mapped(tmp_path):
    table = corpus.build(tmp_path, "multi_base").table
    before = run_json("plan", table)
    old, new = tmp_path / "flat base", tmp_path / "date=1"
    old.rename(new)
    assert not run_json("plan", table, code=6)["complete"]
    result = run_json("warm", table, code=6)
    assert result["state"] == "failed" and result["warm_version"] is None
    assert "--map-base" in result["error"]["message"]
    for spelling in (old, old.as_uri() + "/"):
        mapped = run_json("plan", table, "--map-base", f"{spelling}={new}")
        assert (mapped["bytes"], mapped["complete"]) == (before["bytes"], True)
        assert any(file["path"].startswith(str(new)) for file in mapped["files"])


def test_a_base_in_a_bucket_needs_a_mapping(tmp_path):
    table = Path(corpus.build(tmp_path, "multi_base").table)

    def to_bucket(manifest, _):
        for base in manifest.bases:
            base.path = b"s3://bucket/x/" + base.path.rpartition(b"/")[2]

    edit_manifest(table, to_bucket)
    assert "s3://bucket/x/" in run("warm", table, code=6).stderr
    run("warm", table, "--map-base", f"s3://bucket/={tmp_path}", code=6)
    run("warm", table, "--map-base", f"s3://bucket/x={tmp_path}")

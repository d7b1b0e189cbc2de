"""Listing and clearing a cache that others are using."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from prefetchd.cache import kept
from prefetchd.cache.eviction import Need
from prefetchd.cache.inventory import Reason
from prefetchd.cli import _dispatch
from prefetchd.errors import UsageError
from prefetchd.formats import tables_of
from prefetchd.mount.kept import KeptBlocks
from prefetchd.settings.times import format_time

from ..support import mounts
from .things import BLOCK, COST, Thing, blocks, clear, start, taken


@pytest.fixture
def command(tmp_path, capsys):
    def command(*words, directory=tmp_path / "cache"):
        assert _dispatch(["cache", *words, "--cache-dir", str(directory)]) == 0
        return json.loads(out) if (out := capsys.readouterr().out)[0] == "{" else out

    return command


def stored(cache, name, table="", **options):
    thing = Thing(cache, name, 2)
    thing.entry = cache.entry(thing.key, thing.size, name, table)
    thing.fill(**options)
    return thing


def tree(directory):
    return {
        (path, *(getattr(path.lstat(), f"st_{own}") for own in ("mode", "uid", "gid")))
        for path in (directory, *directory.rglob("*"))
    }


def test_a_files_table_is_told_by_its_name():
    expected = {
        "s3://b/data/t/data/0.lance": "s3://b/data/t",
        "s3://b/data/t/data/0/1.blob": "s3://b/data/t",
        "s3://b/data/t/tree/fix/it/_versions/1.manifest": "s3://b/data/t",
        "s3://b/u.lance/tree/exp/data/0.lance": "s3://b/u.lance",
        "s3://b/tree/v/_indices/id/index.idx": "s3://b/tree/v",
        "s3://b/data/notes.parquet": "s3://b/data",
        "s3://b/readme": "s3://b",
        "/lustre/series/_timeseries_log/CURRENT": "/lustre/series",
        "/lustre/series/days/1.parquet": "/lustre/series",
        "/top": "/",
    }
    assert tables_of(expected, ()) == expected


def test_the_list_is_by_table_and_never_dated_ahead(opening, claiming, command, tmp_path):
    cache, before = opening(), format_time(time.time_ns() - 10**9)
    claimed = stored(cache, "s3://b/t.lance/data/0.lance", "s3://b/t.lance")
    stored(cache, "s3://b/t.lance/tree/exp/data/1.lance")
    stored(cache, "/slow/\x1b[2J/f", need=Need.WARMER)
    claiming(cache, (claimed, blocks(0, 1)))
    found = command("list", "--json")
    assert all(
        before <= own.pop("used_at") <= format_time(time.time_ns()) for own in found["tables"]
    )
    assert found == {
        "schema": 1,
        "directory": cache.directory,
        "bytes": 6 * COST,
        "tables": [
            {"table": "s3://b/t.lance", "bytes": 4 * COST, "in_use": True},
            {"table": "/slow/\x1b[2J", "bytes": 2 * COST, "in_use": False},
        ],
    }
    assert "/slow/\\x1b[2J\n" in command("list") and "\x1b" not in command("clear")


@pytest.mark.parametrize(
    ("url", "gone"),
    [("S3://b//t.lance/", [0]), ("s3://b", [0, 1]), ("file:///b/t.lance", [3]), ("s3://b/t", [])],
)
def test_a_url_is_taken_as_people_write_it(opening, command, url, gone):
    cache, tables = (
        opening(),
        ["s3://b/t.lance", "s3://b/t.lance2", "s3://b2/t.lance", "/b/t.lance"],
    )
    things = [stored(cache, f"{table}/data/0.lance") for table in tables]
    assert ("nothing of s3://b/t is cached" in command("clear", url)) == (not gone)
    assert [number for number, thing in enumerate(things) if not thing.present()] == gone
    assert cache.used == taken(cache.directory)


def test_unused_for_goes_by_a_tables_last_use(opening, command, monkeypatch):
    cache, then = opening(), time.time_ns() - 5 * 3600 * 10**9
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time_ns", lambda: then)
        names = ["old/data/0", "read/data/0", "read/data/1"]
        things = [stored(cache, f"/{name}.lance", need=Need.WARMER) for name in names]
    for thing in things:
        os.utime(thing.path.with_suffix(".record"), ns=(then, then))
    assert things[1].entry.read(0, 1)
    cache.space.uses.save(60)
    assert "has gone unused for 6h" in command("clear", "--unused-for", "6h")
    assert command("clear", "--unused-for", "4h") == "cleared 136.0 KiB of /old\n"
    assert [len(thing.present()) for thing in things] == [0, 2, 2]


def test_claims_and_links_stay_until_their_job_is_dead(opening, stack, command):
    code = """
cache = open_cache(words[0])
a, b, claim = Thing(cache, "a"), Thing(cache, "b"), cache.claim()
claim.admit([[(a.entry, blocks(2, 4)), (b.entry, blocks(0, 1))]]), a.fill(), b.fill()
b.entry.link(blocks(0, 1), claim.directory + "/f"), print(flush=True), input()
"""
    job = start(stack, code, (cache := opening()).directory)
    assert job.stdout.readline()
    assert command("clear").splitlines() == [
        "cleared 408.0 KiB of s3://lake",
        "left 680.0 KiB of s3://lake: a running job uses it",
    ]
    assert Thing(cache, "a").present() == [2, 3] and len(Thing(cache, "b").present()) == 8
    job.kill(), job.wait()
    assert command("clear") == "cleared 680.0 KiB of s3://lake\n"
    assert cache.used == taken(cache.directory) == 0
    assert not os.listdir(f"{cache.directory}/views")


def test_a_process_that_is_stopped_in_a_file_is_not_waited_for(opening, stack):
    code = """
from prefetchd.cache.files import opened
thing = Thing(open_cache(words[0]), "a")
with opened(str(thing.path), thing.entry.shape):
    print(flush=True), input()
"""
    Thing(cache := opening(), "a").fill(), Thing(cache, "b").fill()
    assert start(stack, code, cache.directory).stdout.readline()
    outcome = clear(cache.directory)
    assert (outcome.cleared, outcome.left) == (8 * COST, {Reason.BUSY: 8 * COST})


def test_what_a_mount_keeps_stays_only_while_it_lives(opening, stack, monkeypatch):
    code = """
from prefetchd.cache.kept import KeptWriter
KeptWriter(words[0], BLOCK).write({Thing(None, "a").key: blocks(0, 1)}), print(flush=True), input()
"""
    monkeypatch.setattr(kept, "_LEAST_REWRITTEN_BYTES", 0)
    (thing := Thing(cache := opening(kept=KeptBlocks(BLOCK)), "a")).fill()
    writer, reader = kept.KeptWriter(cache.directory, BLOCK), kept.KeptReader(cache.directory)
    for stop in range(12, 2, -1):  # enough for the list to be written anew
        writer.write({thing.key: blocks(0, stop)}), reader.update()
        assert reader.files == {thing.key: blocks(0, stop)}
    mark = cache.space.ledger.clear_mark()
    assert clear(cache.directory).left == {Reason.DAEMON: 3 * COST}
    assert mark != (mark := cache.space.ledger.clear_mark())
    assert not clear(cache.directory).cleared and mark == cache.space.ledger.clear_mark()
    writer.close(), reader.close()
    mount = start(stack, code, cache.directory)
    assert mount.stdout.readline()
    assert clear(cache.directory).left == {Reason.DAEMON: COST}
    mount.kill(), mount.wait()
    assert clear(cache.directory).cleared == COST and cache.used == 0


@pytest.mark.parametrize("inner", [".", "s3-lake"])
def test_format_1_stays_so_and_is_left_to_an_older_mount(command, tmp_path, inner):
    Thing(None, "a").write_format_1(old := tmp_path / "cache" / inner)
    next(old.glob("blocks/*")).joinpath(f"{'0' * 32}-0.new").touch()
    before = tree(tmp_path / "cache")
    fcntl.flock(mount := os.open(old, os.O_RDONLY), fcntl.LOCK_EX)
    (entry,) = command("list", "--json")["tables"]
    assert (entry["table"], entry["bytes"], entry["in_use"]) == (None, 8 * COST, True)
    assert "older prefetchd" in command("clear") and tree(tmp_path / "cache") == before
    os.close(mount)
    assert "nothing of" in command("clear", "s3://lake")
    assert command("clear") == "cleared 544.0 KiB of an unknown table\n"
    assert tree(tmp_path / "cache") < before and not list(old.glob("blocks/*/*[0-9]"))
    assert json.loads((old / "prefetchd-cache.json").read_text()) == {"format": 1}


@pytest.mark.parametrize("action", ["list", "clear"])
def test_what_is_no_cache_is_left_as_it_is(command, tmp_path, action):
    directory = tmp_path / "cache"
    assert "nothing is cached" in command(action) and not directory.exists()
    directory.mkdir()
    assert "nothing is cached" in command(action) and not os.listdir(directory)
    (directory / "views" / ("0" * 24)).mkdir(parents=True)
    for name, text in (("thesis.tex", "not a prefetchd cache"), ("prefetchd-cache.json", "format")):
        (directory / name).write_text('{"format": 3}')
        before = tree(directory)
        with pytest.raises(UsageError, match=text):
            command(action)
        assert tree(directory) == before
    with pytest.raises(UsageError, match="Not a directory"):
        command(action, directory=directory / "thesis.tex")


def test_an_empty_url_clears_nothing(opening, command):
    thing = stored(opening(), "/t/f")
    with pytest.raises(UsageError, match="empty"):
        command("clear", "")
    assert thing.present()


@pytest.mark.root
def test_root_leaves_a_users_cache_that_users(opening, claiming, command):
    (thing := Thing(cache := opening(), "a")).fill()
    claim = claiming(cache, (thing, blocks(0, 2)))
    link = Path(claim.directory, "f")
    assert thing.entry.link(blocks(0, 2), link)
    link.unlink()  # so what stays has to be copied to a new file
    subprocess.run(["chown", "-R", "65534:65534", cache.directory], check=True)
    inode = thing.path.stat().st_ino
    assert re.match("cleared 408.0 KiB .*\nleft 136.0 KiB", command("clear"))
    assert thing.path.stat().st_ino != inode and os.geteuid() == os.getegid() == 0
    assert {own[2:] for own in tree(Path(cache.directory))} == {(65534, 65534)}


@pytest.mark.root
def test_a_full_disk_can_be_cleared(opening, stack):
    disk = stack.enter_context(mounts.small_disk("2m"))
    Thing(cache := opening(directory=disk / "cache"), "a").fill()
    (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free))
    assert clear(cache.directory).cleared == 8 * COST and cache.used == 0

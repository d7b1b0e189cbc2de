"""A bucket as the origin: its names, its owners, and the whole job on it."""

import datetime
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from obstore.store import from_url

import prefetchd

from ..support import azure, corpus, mounts
from ..support.commands import daemon, run, run_json
from ..support.lakes import ROOT
from ..support.processes import NOBODY, until
from ..support.sites import MIB, NARROW, reading, start_reader, write
from .test_access import nobody_reads


def test_every_kind_of_commit_ends_warm(lake):
    lake.write(fragments=3, count=600)

    def clean_up(table):
        lake.write(start=5000).cleanup_old_versions(datetime.timedelta(0), delete_unverified=True)

    changes = {
        "append": lambda table: lake.write(start=2000),
        "delete": lambda table: table.delete("id % 7 = 0"),
        "update": lambda table: table.update({"score": "1.5"}, where="id % 5 = 0"),
        "add_columns": lambda table: table.add_columns({"extra": "id * 2"}),
        "compaction": lambda table: table.optimize.compact_files(),
        "overwrite": lambda table: lake.write(start=9000, mode="overwrite"),
        "restore": lambda table: table.checkout_version(3).restore(),
        "cleanup": clean_up,
    }
    with daemon(lake.attach().policy(columns=[*NARROW, "extra"])) as d:
        for name, change in changes.items():
            change(lake.table())
            table = lake.table()
            assert d.wait("t", "--require-verified") == table.version, name
            lake.assert_warm([column for column in table.schema.names if column != "fat"])


def test_a_tag_that_moves_to_a_number_of_the_same_length_is_followed(lake):
    lake.write().tags.create("prod", 1)
    lake.write(start=1000, mode="overwrite")
    with daemon(lake.attach().policy(tag="prod")) as d:
        assert d.wait() == 1
        lake.table().tags.update("prod", 2)
        d.reaches(state="warm", warm_version=2)
        lake.assert_warm(reference="prod")


def test_a_warm_fetches_its_blocks_and_no_more(lake):
    lake.write(fragments=3, count=2000)
    before = lake.attach().traffic()
    result = run_json("warm", lake.path / "t.lance", "-c", ",".join(NARROW))
    assert (
        result["cache_bytes"]
        < (lake.traffic() - before).bytes_down
        < 1.05 * result["cache_bytes"] + 50_000
    )
    assert result["cache_bytes"] < 10 * MIB


def test_a_url_is_planned_as_its_mount_is(lake, home):
    for name in ("blob_v2_2_2", "scalar_index", "deletions"):
        case = corpus.build(home / name, name)
        lake.server.upload(case.table, f"train/{name}")
        words = ["--indices", "--where", "id < 3"] if name == "deletions" else ["--indices"]
        local = run_json("plan", case.table, *words)["files"]
        remote = run_json("plan", f"{ROOT}/{name}/", *words, env=lake.env)["files"]
        assert sorted((f["path"].removeprefix(case.table), f["ranges"]) for f in local) == sorted(
            (f["path"].removeprefix(f"{ROOT}/{name}"), f["ranges"]) for f in remote
        )
    assert "nothing lies there" in run("plan", f"{ROOT}/absent", env=lake.env, code=6).stderr


def test_a_branch_is_planned_from_its_url(lake, monkeypatch):
    lake.write().create_branch("trial")
    for name, value in lake.env.items():
        monkeypatch.setenv(name, value)
    plan = prefetchd.plan_table(lake.url, ["id"], branch="trial")
    assert plan.complete and any(file.path.startswith(f"{lake.url}/data/") for file in plan.files)


def test_odd_keys_markers_and_long_listings(lake):
    odd = ["a b", "%41#?[x]+&", "größe", '~^`{|}"<>\\*', " x ", "w%2Fx"]
    many = [f"{number:04}" for number in range(1100)]
    keys = [*(f"odd/{name}" for name in odd), *(f"many/{name}" for name in many), "bad/fine"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: lake.client.put(f"train/{key}", key.encode()), keys))
    lake.client.put("train-other/outside", b"x")
    for key in ("empty/", "odd/", "bad/a\x01b"):
        lake.server.put_exactly(f"train/{key}")
    root = lake.attach().path
    assert {name: (root / "odd" / name).read_text() for name in odd} == {n: f"odd/{n}" for n in odd}
    assert sorted(os.listdir(root)) == ["bad", "empty", "many", "odd"]
    assert sorted(os.listdir(root / "odd")) == sorted(odd)
    assert sorted(os.listdir(root / "many")) == many
    assert os.listdir(root / "empty") == []
    assert not any(os.path.exists(root / name) for name in ("a\x01", os.fsdecode(b"\xff"), "od"))
    with pytest.raises(OSError) as failure:
        os.listdir(root / "bad")
    assert failure.value.errno == errno.EIO and "not a valid path" in lake.mount.log.read_text()
    assert (root / "bad/fine").read_text() == "bad/fine"


def test_an_object_replaced_while_open_never_reads_as_a_mix(lake):
    old, new = os.urandom(2 * MIB), os.urandom(2 * MIB)
    lake.client.put("train/f", old)
    with (lake.attach().path / "f").open("rb", buffering=0) as file:
        assert file.read(10) == old[:10]
        lake.client.put("train/f", new)
        with pytest.raises(OSError) as failure:
            os.pread(file.fileno(), 10, MIB + 10)
        assert failure.value.errno in (errno.ESTALE, errno.EIO)
        assert (lake.path / "f").read_bytes() == new


def test_one_listing_vouches_for_many_files_and_changes_still_show(lake):
    names = [f"{number:03}" for number in range(300)]
    for name in names:
        lake.client.put(f"train/d/{name}", b"old")
    directory = lake.attach("--revalidate", "1m").path / "d"
    before = lake.traffic()
    for name in names:
        assert (directory / name).stat().st_size == 3
    assert (lake.traffic() - before).requests < 30
    assert not (directory / "new").exists()
    lake.client.put("train/d/new", b"new")
    assert (directory / "new").read_text() == "new"
    with lake.mounted() as mount:

        def sizes():
            return {
                (mount.path / "d" / name).stat().st_size for name in names[:-1] if name != "007"
            }

        until(lambda: sizes() and (mount.path / "d/007").exists())
        lake.client.put("train/d/005", b"longer")
        lake.client.delete("train/d/007")
        until(lambda: sizes() == {3, 6} and not (mount.path / "d/007").exists(), limit=10)
        lake.proxy.settle(quiet=1.5, polls=True)  # once nobody looks, the listings stop


@pytest.mark.root
@pytest.mark.parametrize(
    ("options", "readable"),
    [
        ([], False),
        (["--umask", "022"], True),
        (["--gid", NOBODY["group"]], False),
        (["--gid", NOBODY["group"], "--umask", "027"], True),
        (["--uid", "nobody"], True),
    ],
)
def test_who_may_read_is_the_admins_choice(lake, options, readable):
    lake.client.put("train/d/f", b"x")
    assert (lake.attach("--allow-other", *options).path / "d/f").read_bytes() == b"x"
    assert nobody_reads(lake.path / "d/f") == readable


def test_azure_tables_and_a_key_that_is_also_a_prefix(home):
    write(home / "t.lance", fragments=2, count=300)
    with azure.azurite() as env:
        settings = {name.lower(): value for name, value in env.items() if "HTTP" not in name}
        client = from_url(
            f"az://{azure.CONTAINER}", config=settings, client_options={"allow_http": True}
        )
        for path in filter(os.path.isfile, (home / "t.lance").rglob("*")):
            client.put(f"p/{path.relative_to(home)}", path)
        for key in ("both", "both/inner", "f"):
            client.put(f"p/{key}", key.encode())
        url = f"az://{azure.CONTAINER}/p"
        assert run_json("plan", f"{url}/t.lance", env=env)["version"] == 1
        with mounts.builtin_mount(url, env=env) as mount:
            assert (mount.path / "both").is_dir()
            assert sorted(os.listdir(mount.path)) == ["both", "f", "t.lance"]
            assert (mount.path / "both/inner").read_text() == "both/inner"
            run("warm", mount.path / "t.lance", "--require-verified")
            fetched = mounts.stats(mount.path)["origin_bytes"]
            assert reading(start_reader(mount.path / "t.lance")) == reading(
                start_reader(home / "t.lance")
            )
            assert mounts.stats(mount.path)["origin_bytes"] == fetched
            assert (mount.path / "f").read_text() == "f"
            client.put("p/f", b"g")
            until(lambda: (mount.path / "f").read_text() == "g", limit=10)


def test_doctor_suggests_the_url_over_uncached_rclone(builtin, home):
    assert "s3://" in run("doctor", builtin.attach().path).stdout
    with mounts.builtin_mount(home) as mount:
        assert "s3://" not in run("doctor", mount.path).stdout

"""Configs as people write them, and what is said about wrong ones."""

import pytest

from prefetchd.errors import ConfigError
from prefetchd.settings.config import load_config

from ..support.commands import daemon, run, run_json
from ..support.sites import write

CLEAN = """\
[daemon]
poll = "2s"
[mounts.m]
path = "/home/me/mnt"
budget = "4GiB"
rate = "400MiB/s"
[tables.t]
path = "/home/me/mnt/t.lance"
columns = ["a", "b"]
exclude_columns = ["c"]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")

    def load(content):
        (tmp_path / "c.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(str(tmp_path / "c.toml"))

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[daemon]", "\ufeff[Daemon]"),
        ("\n", "\r\n"),
        ("4GiB", " 4 gib"),
        ('"4GiB"', "4294967296"),
        ("400MiB/s", "400 MiB / s"),
        ('"2s"', '"2000 MS"'),
        ('mnt"', 'mnt//"'),
        ("/home/me/", "~/"),
        ('["a", "b"]', '"a, b"'),
        ('["c"]', '"c"'),
        ("exclude_columns", "Exclude-Columns"),
    ],
)
def test_other_spellings_mean_the_same(load, old, new):
    clean = load(CLEAN)
    assert clean.mounts["/home/me/mnt"].budget == 4 << 30 and clean.daemon.poll == 2
    assert load(CLEAN.replace(old, new)) == clean


def test_utf_16_is_read(load):
    assert load(CLEAN.encode("utf-16")) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget", "budjet", 'mounts.m.budjet: unknown key; did you mean "budget"'),
        ("[tables.t]", "[table.t]", 'did you mean "tables"'),
        ("[tables.t]", "[[tables]]", r"\[tables.NAME\]"),
        ("4GiB", "4G", 'mounts.m.budget: .* write "4GiB" or "4GB"'),
        ("4GiB", "1,5GiB", "is not a size"),
        ("400MiB/s", "400Mbit/s", "mounts.m.rate"),
        ('"2s"', '"2 weeks"', "daemon.poll: .* ms, s, m, h, d"),
        ('"2s"', "2s", "line 2.* in 'poll = 2s'.* straight quotes"),
        (' "2s"', '\xa0"2s"', r"in 'poll =.xa0"),
        ('"/home/me/mnt/t.lance"', '"s3://b/t"', "is a URL"),
        ('"/home/me/mnt/t.lance"', '"t.lance"', "is relative"),
        ('path = "/home/me/mnt/t.lance"', "", "tables.t: no path"),
        ('["a", "b"]', "[]", "the list is empty"),
        ('["c"]', '["c"]\ntag = "x"\nversion = 3', "drop tables.t.version"),
        ('["c"]', '["c"]\nblobs = "no"', "true or false"),
        ("[daemon]", "#" * (5 << 20), "limit of 4 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_its_place_and_the_fix(load, old, new, message):
    with pytest.raises(ConfigError, match=f"c.toml: .*{message}"):
        load(CLEAN.replace(old, new))


def test_drop_ins_add_tables_and_override_settings(load, tmp_path):
    (drop_ins := tmp_path / "conf.d").mkdir()
    (drop_ins / "a.toml").write_text('[daemon]\npoll = "5s"\n[tables.u]\npath = "/u"\n')
    (drop_ins / "a.toml.bak").write_text("not read")
    config = load(CLEAN)
    assert ([policy.name for policy in config.policies], config.daemon.poll) == (["t", "u"], 5)
    (drop_ins / "b.toml").write_text('[tables.u]\npath = "/v"\n')
    with pytest.raises(ConfigError, match=r"b.toml: \[tables.u\] is also in .*a.toml"):
        load(CLEAN)


def test_check_lists_matches_and_refuses_a_wrong_column(tmp_path):
    write(tmp_path / "a.lance", count=1)
    config = tmp_path / "c.toml"
    text = f'[tables.t]\npath = "{tmp_path}/*.lance"\ncolumns = ["id", "l*"]\n'
    config.write_text(text + '[tables.later]\npath = "/no/such/mount/t"\n')
    found, later = run("check", "--config", config).stdout.splitlines()
    assert found.endswith("a.lance: version 1: id, label") and "waiting" in later
    assert run_json("warm", "--config", config, "t")["path"] == str(tmp_path / "a.lance")
    config.write_text(text.replace("l*", "lable"))
    error = run("check", "--config", config, code=2).stderr
    assert 'tables.t.columns: no column "lable"' in error and 'did you mean "label"' in error


def test_a_symlinked_path_belongs_to_the_mount_that_it_leads_to(builtin, home):
    write(builtin.origin / "t.lance")
    (home / "data").symlink_to(builtin.attach().path)
    sections = {"mounts.m": {"path": builtin.path, "budget": "1kB"}}
    with daemon(sections | {"tables.t": {"path": home / "data/t.lance"}}) as d:
        d.run("wait", builtin.path / "t.lance", code=4)


@pytest.mark.parametrize(
    "words",
    [
        ["wram"],
        ["warm"],
        ["warm", "/x", "--rate", "fast"],
        ["warm", "/x", "--timeout", "1y"],
        ["warm", "/x", "--epoch", "1"],
        ["warm", "/x", "-c", ""],
        ["warm", "ftp://b/t"],
        ["run", "--config", "/no/file"],
        ["warm", "/x", "--concurrency", "0", "--best-effort"],
    ],
    ids=" ".join,
)
def test_bad_usage_is_exit_2(words):
    assert run(*words, code=2).stderr


def test_a_missing_table_is_exit_6_unless_best_effort(tmp_path):
    assert "is not a table" in run("warm", tmp_path, code=6).stderr
    assert "warning" in run("warm", tmp_path / "absent", "--best-effort").stderr

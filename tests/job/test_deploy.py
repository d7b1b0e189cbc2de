"""The image and the Slurm recipe, and an install beside an old pylance on the oldest Python."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ..support import corpus, jobs, mounts, slurm
from ..support.commands import run
from ..support.comparing import Reading, differences, digests_in_child
from ..support.install import CHECKOUT
from ..support.lakes import ROOT
from ..support.processes import require
from ..support.sites import write
from .test_exec import JOB, mounts_under

DEPLOY = CHECKOUT / "deploy"
_IMPORT = """import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != "pyfuse3":  # an extra
            raise
"""


def test_what_the_containerfile_copies_builds_a_wheel(tmp_path):
    copies = re.findall(
        r"^COPY (?!--)(.+) /source/(\S*)$", (DEPLOY / "Containerfile").read_text(), re.M
    )
    for sources, target in copies:
        subprocess.run(["cp", "-r", *sources.split(), tmp_path / target], cwd=CHECKOUT, check=True)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True
    )
    assert list(tmp_path.glob("dist/prefetchd-*.whl"))


@pytest.mark.root
def test_the_slurm_recipe_gives_every_task_one_version(lake):
    lake.write()
    lake.write(start=100)
    with slurm.cluster(
        lake.env | dict.fromkeys(["XDG_CACHE_HOME", "XDG_RUNTIME_DIR"], str(lake.home))
    ) as env:
        argv = [
            "sbatch",
            "--wait",
            "--ntasks-per-node=2",
            "--output",
            output := lake.home / "output",
        ]
        argv += [
            DEPLOY / "slurm/train.sbatch",
            lake.url,
            "id,score",
            sys.executable,
            "-c",
            JOB,
            "id",
        ]
        done = subprocess.run(argv, env=env, cwd="/", timeout=120, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + output.read_text()
    lines = output.read_text().splitlines()
    assert (
        lines.count(f"2 {sum(range(0, 200, 3))}")
        == sum("came from the store" in x for x in lines)
        == 2
    )
    assert mounts_under(lake.home) == []


@pytest.fixture
def old():
    """The Python that has pylance 0.38."""
    python = Path(sys.prefix, "oldest/bin/python")
    require(python.exists(), "scripts/setup --test installs the oldest pylance")
    return python


def test_every_module_imports_on_python_3_10(old):
    version = subprocess.check_output([old, "--version"], text=True)
    require(version.startswith("Python 3.10."), "only micromamba supplies Python 3.10")
    paths = [path.relative_to(CHECKOUT) for path in CHECKOUT.glob("prefetchd/**/[!_]*.py")]
    names = [".".join(path.with_suffix("").parts) for path in paths]
    subprocess.run([old, "-Bc", _IMPORT, *names], cwd=CHECKOUT, check=True)


def test_it_runs_beside_pylance_0_38(home, wheel, lake, old):
    (built,) = wheel.parents[2].glob("*.whl")
    pip = [old, "-m", "pip", "install", "--no-index", "--prefix", home / "prefix", built]
    subprocess.run(pip, check=True, capture_output=True)  # so all that it needs is there already
    (packages,) = home.glob("prefix/lib/*/site-packages")
    options = {"command": home / "prefix/bin/prefetchd", "env": {"PYTHONPATH": str(packages)}}
    write(home / "origin/t", fragments=2, count=1000, data_storage_version="2.0")
    (home / "c.toml").write_text(f'[tables.t]\npath = "{home}/origin/t"\n')
    run("check", "--config", home / "c.toml", **options)
    assert (
        "does not apply"
        in run("plan", home / "origin/t", "--since", "2026-01-31T12:00Z", code=2, **options).stderr
    )
    assert (
        "this is 0.38"
        in run("plan", home / "origin/t", "--where", "id < 5", code=2, **options).stderr
    )
    with mounts.builtin_mount(home / "origin") as mount:
        words = [
            "exec",
            mount.path / "t",
            "-c",
            "id,score",
            "--wait",
            "--",
            old,
            "-c",
            JOB,
            "id",
            "score",
        ]
        assert "the warm ended after" in run(*words, **options).stderr

    # With no extra installed, a bucket is read from disk all the same.
    lake.server.upload(home / "origin/t", "train/t.lance")
    words[1:5] = [lake.url, "-c", "id,score", "--cache-dir", home / "cache"]
    options["env"] |= lake.env
    for is_cached in (False, True):
        before, done = lake.traffic(), run(*words, **options)
        assert done.stdout == f"1 {sum(range(0, 2000, 3))}\n" and "warning" not in done.stderr
        assert ((lake.traffic() - before).gets == 0) == is_cached

    # That release finds neither an index nor a blob that a view has left in the bucket.
    for name, column in (("scalar_index", "id"), ("blob_v1_2_0", "id")):
        case = corpus.build(home / name, name)
        lake.server.upload(case.table, f"train/{name}")
        with jobs.job(f"{ROOT}/{name}", "-c", column, *words[4:6], **options) as job:
            assert jobs.is_view(job.path) == (name == "scalar_index")
            readings = [
                Reading(str(own), queries=case.queries) for own in (f"{ROOT}/{name}", job.path)
            ]
            assert differences(*digests_in_child(readings, old, env=lake.env)) == {}

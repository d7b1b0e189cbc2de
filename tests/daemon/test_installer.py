"""Real runs of systemd/install.sh from the checkout, with a DESTDIR and a PATH of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.install import CHECKOUT, local_index
from ..support.processes import program, require

PYTHON = os.path.realpath(sys.executable)
VERSION = "{}.{}".format(*sys.version_info)
_TOOLS = "bash dirname id install ln mkdir mv realpath rm rmdir sed touch uname"
OLD = "sys.version_info = (3, 9, 18)"
NO_ENSUREPIP = "sys.modules['ensurepip'] = None"


class Node:
    def __init__(self, home):
        self.home, self.bin, self.venv = home, home / "bin", home / "root/opt/prefetchd"
        self.bin.mkdir()
        self.add(*_TOOLS.split())
        self.env = {"PATH": self.bin, "DESTDIR": home / "root", "HOME": home / "user"}
        self.env |= {"PIP_CONFIG_FILE": home / "pip.conf", "PIP_NO_INDEX": "1"}

    def add(self, *programs):
        for name in programs:
            (self.bin / name).symlink_to(program(name))

    def python(self, path, change):
        """The real Python, which looks otherwise to the code that it is given with -c."""
        (path := self.bin / path).parent.mkdir(exist_ok=True)
        path.write_text(
            f"#!{PYTHON} -I\nimport sys, sysconfig\nsys.executable = __file__\n{change}\n"
            "exec(sys.argv[sys.argv.index('-c') + 1])\n"
        )
        path.chmod(0o755)
        return path

    def install(self, *words, code=0, **env):
        argv = [CHECKOUT / "systemd/install.sh", *words]
        done = subprocess.run(argv, env=self.env | env, capture_output=True, text=True, cwd="/")
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def assert_installed(self, python=PYTHON):
        command = self.home / "root/usr/local/bin/prefetchd"
        assert "0." in subprocess.check_output([command, "--version"], text=True)
        assert os.path.realpath(self.venv / "bin/python") == python
        assert not list(self.venv.glob(".[pd]*")) and not (self.venv / "lib/.unfinished").exists()


@pytest.fixture
def node(home):
    require(PYTHON.startswith("/usr/"), "needs /usr's Python")
    return Node(home)


def test_without_a_fit_python_it_says_why_of_each_and_what_to_install(node):
    assert "apt install python3-venv" in node.install(code=2)
    node.python("python3", OLD)
    node.python("python3.11", NO_ENSUREPIP)
    (node.bin / "python3.12").symlink_to(node.python(node.home / "user/python", ""))
    (node.bin / "python3.13").symlink_to(node.python(node.home / "closed/python", ""))
    (node.home / "closed").chmod(0o750)
    (node.bin / "python3.14").symlink_to(program("false"))
    said = node.install(code=2)
    assert "python3 is Python 3.9, which is too old" in said
    assert f"lacks venv or ensurepip, which Debian and Ubuntu have in python{VERSION}-venv" in said
    assert f"python3.12 is in a home, {node.home}/user," in said
    assert f"python3.13 needs {node.home}/closed, which is closed to other users" in said
    assert "python3.14 does not run as a Python" in said
    assert "dnf install python3.11" in said
    assert not (node.home / "root").exists()


def test_a_named_python_wins_and_is_checked(node):
    (node.bin / "python3").symlink_to(PYTHON)
    for python, why in [
        (node.python("old", OLD), "is Python 3.9"),
        (node.python("bare", NO_ENSUREPIP), "lacks venv or ensurepip"),
        (node.python(node.home / "user/python", ""), "is in a home"),
        ("absent", "does not run"),
    ]:
        assert f"PYTHON={python} {why}" in node.install(code=2, PYTHON=python)
    assert not (node.home / "root").exists()


def test_for_the_mount_it_names_just_the_packages_that_are_lacking(node):
    python = node.python("python3", "sysconfig.get_config_vars()['INCLUDEPY'] = '/absent'")
    said = node.install("--mount", code=2)
    assert f"apt install fuse3 pkg-config libfuse3-dev gcc python{VERSION}-dev\n" in said
    assert f"dnf install fuse3 pkgconf-pkg-config fuse3-devel gcc python{VERSION}-devel\n" in said
    python.unlink()
    python.symlink_to(PYTHON)
    node.add("fusermount3", "pkg-config", "gcc")
    said = node.install("--mount", code=2, CC="gcc -O0", PKG_CONFIG_LIBDIR="/absent")
    assert "apt install libfuse3-dev\n" in said
    assert not (node.home / "root").exists()


def test_it_passes_over_an_old_python_and_mends_what_earlier_runs_left(node, wheel):
    old = node.python("python3", OLD)
    (node.bin / f"python{VERSION}").symlink_to(PYTHON)
    # What the old Python made, before its pip refused prefetchd.
    (node.venv / "bin").mkdir(parents=True)
    (node.venv / "bin/python").symlink_to(old)
    shutil.copy(program("true"), node.venv / "bin/pip")
    (node.venv / "lib/python3.9").mkdir(parents=True)
    (node.venv / "notes").write_text("not the environment's")
    (node.home / "pip.conf").write_text(local_index(node.home / "index", wheel))
    assert f"Building {node.venv} on {PYTHON}" in node.install()
    node.assert_installed()
    assert not (node.venv / "lib/python3.9").exists() and (node.venv / "notes").exists()

    # One that is sound is kept, with all that was added to it, and needs no Python on PATH.
    (node.bin / f"python{VERSION}").unlink()
    (added := node.venv / "lib/added").touch()
    assert "Building" not in node.install()
    assert added.exists()

    # One whose pip was cut short is made anew, and is put back if that fails too.
    (node.venv / "lib/.unfinished").touch()
    said = node.install(code=2, PIP_CONFIG_FILE=os.devnull)
    assert "Building" in said and "pip could not install prefetchd" in said
    assert added.exists()
    (node.venv / "lib/.unfinished").unlink()
    node.assert_installed()


def test_an_environment_without_pip_is_made_anew_on_python_3_10(node, wheel):
    """Debian's Python leaves one when python3-venv is absent. Some pins do not exist for 3.10."""
    python = Path(sys.prefix, "oldest/bin/python").resolve()
    require(python.name == "python3.10", "only micromamba supplies Python 3.10")
    is_open = all(own.stat().st_mode & 1 for own in python.parents)
    require(is_open and python.parts[1] not in ("home", "root"), "Python 3.10 is in a home")
    subprocess.run([python, "-m", "venv", "--without-pip", node.venv], check=True)
    (node.home / "pip.conf").write_text(local_index(node.home / "index", python))
    local_index(node.home / "newer", wheel)
    for built in (node.home / "newer/wheels").iterdir():  # for the build backend
        if not list((wheels := node.home / "index/wheels").glob(f"{built.name.split('-')[0]}-*")):
            shutil.copy(built, wheels)
    node.install()
    node.assert_installed(str(python))

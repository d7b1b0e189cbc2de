"""The built wheel, installed where any user can run it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def install_wheel(home):
    """Returns the command. The dependencies are those of the tests, so this needs no network."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"], check=True)
    (packages,) = home.glob("venv/lib/python*/site-packages")
    shutil.copytree(
        sysconfig.get_path("purelib"),
        packages,
        ignore=shutil.ignore_patterns(
            "*prefetchd*", "mypy*", "matplotlib*", "juicefs*", "torch*", "kubernetes*"
        ),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )
    install = [home / "venv/bin/python", "-m", "pip", "install", "--no-deps", "--no-index"]
    subprocess.run([*install, *home.glob("*.whl")], check=True, capture_output=True)
    return home / "venv/bin/prefetchd"

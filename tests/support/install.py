"""The built wheel, installed where any user can run it, away from the checkout, and an index."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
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


def local_index(home, command):
    """pip's settings for an index in `home` of the packages that are installed beside `command`.

    Each wheel has a package's real metadata, and a path to its installed files in place of a copy.
    So pip resolves as ever, only what it installs can be imported, and nothing is compiled again.
    """
    (packages,) = {own.resolve() for own in command.parents[1].glob("lib/python*/site-packages")}
    (wheels := home / "wheels").mkdir(parents=True)
    for found in importlib.metadata.distributions(path=[str(packages)]):
        name = re.sub(r"[-.]", "_", found.name)
        if name in ("prefetchd", "pip", "setuptools"):
            continue
        (files := home / "files" / name).mkdir(parents=True)
        for top in {line.split(",")[0].split("/")[0] for line in found.read_text("RECORD").split()}:
            if top not in ("..", "__pycache__") and not top.endswith(".dist-info"):
                (files / top).symlink_to(packages / top)
        stem = f"{name}-{found.version}"
        with zipfile.ZipFile(wheels / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.pth", f"{files}\n")
            wheel.writestr(f"{stem}.dist-info/METADATA", found.read_text("METADATA"))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return f"[global]\nno-index = true\nfind-links = {wheels}\n"


def copy_checkout(target):
    """What the installer needs of it."""
    target.mkdir(parents=True)
    names = ["prefetchd", "systemd", "pyproject.toml", "constraints.txt", "README.md"]
    subprocess.run(["cp", "-r", *names, target], cwd=CHECKOUT, check=True)
    return target

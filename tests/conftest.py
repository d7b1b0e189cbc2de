import contextlib
import os
import subprocess

import pytest

from .support import corpus, lakes, mounts, sites
from .support.install import install_wheel
from .support.processes import NOBODY, require


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def home():
    with mounts.scratch() as path:
        yield path


@pytest.fixture(params=sites.KINDS)
def site(request):
    """Each kind of mount in turn, not yet mounted."""
    with sites.site(request.param) as site:
        yield site


@pytest.fixture
def juicefs():
    with sites.site("juicefs") as site:
        yield site


@pytest.fixture
def rclone():
    with sites.site("rclone") as site:
        yield site


@pytest.fixture
def builtin():
    with sites.site("builtin") as site:
        yield site


@pytest.fixture
def lake():
    with lakes.lake() as lake:
        yield lake


@pytest.fixture(scope="session")
def wheel():
    """The command of an installed wheel."""
    with mounts.scratch() as home:
        yield install_wheel(home)


@pytest.fixture
def as_nobody(wheel):
    """Options that run the command as a plain user."""
    require(os.geteuid() == 0, "acting as another user needs root")
    try:
        subprocess.run([wheel, "--version"], capture_output=True, check=True, **NOBODY)
    except (PermissionError, subprocess.CalledProcessError):
        require(False, "other users cannot run this Python")
    return {"command": wheel, **NOBODY}


@pytest.fixture
def maker(tmp_path):
    return corpus.Maker(tmp_path.resolve())

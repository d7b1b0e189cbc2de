import contextlib
import os
import socket
import subprocess
import zlib
from collections import defaultdict
from unittest import mock

import pytest

from .support import corpus, lakes, mounts, s3, sites
from .support.install import install_wheel
from .support.processes import NOBODY, require

_COSTLY = {"seed", "site", "juicefs", "rclone", "lake", "rig", "kind", "stage", "index"}


def pytest_collection_modifyitems(config, items):
    """To fit CI's time on two slow cores, leaves some repeats to `scripts/test --all`.

    A test with many seeds, or with several cases on real mounts, runs every third of them, unless
    it is marked `every_case` or runs with and without FUSE.
    Tests that are marked `at_scale` do not run.
    """
    if os.environ.get("PREFETCHD_ALL_TESTS"):
        return
    cases, kept = defaultdict(list), set()
    for item in (item for item in items if not item.get_closest_marker("at_scale")):
        cases[item.nodeid.partition("[")[0]].append(item)
    for name, own in cases.items():
        is_costly = (
            _COSTLY & set(own[0].fixturenames)
            and "way" not in own[0].fixturenames
            and not own[0].get_closest_marker("every_case")
        )
        kept.update(own[zlib.crc32(name.encode()) % min(len(own), 3) :: 3] if is_costly else own)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(scope="session", autouse=True)
def no_cloud():
    """A client without an endpoint or keys would ask a cloud's metadata address."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        nowhere = s3.Server(closed.getsockname()[1])
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            patch.delenv(name)
        for name, value in (s3.variables(nowhere) | {"AWS_METADATA_ENDPOINT": nowhere.url}).items():
            patch.setenv(name, value)
        for name in ("PREFETCHD_CACHE_DIR", "XDG_RUNTIME_DIR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def own_variables(tmp_path_factory):
    """A planner that runs in a test's process sets some for Lance, which readers would inherit."""
    cache = tmp_path_factory.getbasetemp() / "cache-home"  # never the user's own
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)):
        yield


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

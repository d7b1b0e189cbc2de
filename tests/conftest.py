import contextlib
import os
import socket
import subprocess
from unittest import mock

import pytest

from prefetchd.settings.storage import variables_read
from prefetchd.settings.urls import STORES

from .support import corpus, lakes, mounts, s3, sites
from .support.install import install_wheel
from .support.processes import NOBODY, assert_marked_root, no_sign_in, require


def pytest_addoption(parser):
    parser.addoption(
        "--root-tests", choices=["only", "none"], help="select by whether a test needs root"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "as_nobody" in item.fixturenames:
            item.add_marker("root")
    if wanted := config.getoption("root_tests"):
        kinds = {"only": [], "none": []}
        for item in items:
            kinds["only" if item.get_closest_marker("root") else "none"].append(item)
        items[:] = kinds.pop(wanted)
        config.hook.pytest_deselected(items=kinds.popitem()[1])


def pytest_runtest_setup(item):
    if item.get_closest_marker("root"):
        require(os.geteuid() == 0, "it needs root, which scripts/test gets from sudo")


@pytest.fixture(scope="session", autouse=True)
def no_cloud():
    """A client without an endpoint or keys would ask a cloud's metadata address."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        nowhere = s3.Server(closed.getsockname()[1])
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            patch.delenv(name)
        for name in {name for store in STORES.values() for name in variables_read(store).values()}:
            patch.delenv(name)
        for name, value in (s3.variables(nowhere) | no_sign_in()).items():
            patch.setenv(name, value)
        for name in ("PREFETCHD_CACHE_DIR", "XDG_RUNTIME_DIR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def own_variables(request, tmp_path_factory):
    """A planner that runs in a test's process sets some for Lance, which readers would inherit."""
    cache = tmp_path_factory.getbasetemp() / "cache-home"  # never the user's own
    unmarked = "" if request.node.get_closest_marker("root") else "1"
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache), PREFETCHD_UNMARKED_TEST=unmarked):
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
    assert_marked_root("acting as another user")
    try:
        subprocess.run([wheel, "--version"], capture_output=True, check=True, **NOBODY)
    except (PermissionError, subprocess.CalledProcessError):
        require(False, "other users cannot run this Python")
    return {"command": wheel, **NOBODY}


@pytest.fixture
def maker(tmp_path):
    return corpus.Maker(tmp_path.resolve())

import contextlib

import pytest

from .support import corpus, mounts, sites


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
def maker(tmp_path):
    return corpus.Maker(tmp_path.resolve())

import pytest

from ..support import corpus


@pytest.fixture
def maker(tmp_path):
    return corpus.Maker(tmp_path.resolve())

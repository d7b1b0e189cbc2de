import shutil

import pytest


@pytest.fixture
def views(tmp_path):
    """Removed at once, since their holes are filled."""
    yield tmp_path / "views"
    shutil.rmtree(tmp_path / "views", ignore_errors=True)

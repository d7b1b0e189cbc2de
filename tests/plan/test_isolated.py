import os

import pytest

from prefetchd.errors import CorruptError
from prefetchd.plan.isolated import isolated


def test_a_parser_that_dies_is_blamed_on_its_file_and_replaced():
    with pytest.raises(CorruptError, match="/some/file"):
        isolated("/some/file", os._exit, 134)
    assert isolated("/some/file", divmod, 7, 2) == (3, 1)

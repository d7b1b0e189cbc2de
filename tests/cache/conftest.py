import pytest

from .things import open_cache


@pytest.fixture
def opening(tmp_path, stack):
    """Opens the test's cache once more, as another process would."""

    def opening(count=1000, directory=tmp_path / "cache", **options):
        stack.callback((cache := open_cache(directory, count, **options)).close)
        return cache

    return opening


@pytest.fixture
def claiming(stack):
    def claiming(cache, *parts):
        stack.callback((claim := cache.claim()).close)
        assert claim.admit([[(thing.entry, ranges) for thing, ranges in parts]]) == 1
        return claim

    return claiming

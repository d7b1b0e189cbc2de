import pytest

from ..support import jobs, mounts


@pytest.fixture(params=["fuse", "no fuse"])
def way(request, lake):
    """Sets the lake's variables so that `exec` goes that way, with a cache of the test's own."""
    lake.env["PREFETCHD_CACHE_DIR"] = str(lake.home / "cache")
    lake.env["XDG_RUNTIME_DIR"] = str(lake.home)
    if request.param == "fuse":
        mounts.require_fuse()
    else:
        lake.env |= jobs.without_fuse(lake.home)
    return request.param

"""Starts processes that have Lance and moto loaded, which takes longer than most of their jobs."""

import multiprocessing

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pyarrow.dataset", *(f"{__package__}.{name}" for name in ("readers", "s3", "s3_server"))]
)

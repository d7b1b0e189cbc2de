"""A budget counts what the cache's disk takes."""

import pytest

from ..support.commands import run_json
from ..support.sites import MIB, write


@pytest.mark.parametrize(
    ("block_size", "fragments", "count", "fat_bytes"),
    [("4KiB", 20, 10, 10_000), ("1MiB", 300, 1, 10)],
)
def test_small_blocks_and_small_files_leave_room_for_their_records(
    rig, block_size, fragments, count, fat_bytes
):
    write(rig.origin / "t.lance", fragments, count=count, fat_bytes=fat_bytes)
    size = 3 * MIB if block_size == "4KiB" else MIB
    with rig.mounted("--block-size", block_size, "--cache-size", str(size)):
        table = rig.point / "t.lance"
        plan = run_json("plan", table)
        assert plan["cache_bytes"] < 0.9 * size and not plan["fits"]
        refusal = run_json("warm", table, code=4)["error"]
        assert refusal["kind"] == "over_budget" and "records" in refusal["message"]
        assert run_json("warm", table, "--partial")["state"] == "partial"
        assert 0.7 * size < rig.stats()["cached_bytes"] <= size

"""Tables written by the timeseries-table-format package."""

import numpy as np
import pyarrow as pa
from timeseries_table_format import TimeSeriesTable

START = 1_767_225_600  # 2026-01-01T00:00:00Z
DAY = 86400


def create(path, index_type="timestamp"):
    return TimeSeriesTable.create(
        table_root=str(path),
        index_column="ts",
        index_type=index_type,
        index_granularity="1s" if index_type == "timestamp" else 1,
        entity_columns=["sensor"],
    )


def readings(start, count=4320, step=20, columns=20, kind=None):
    """By default one day of two sensors, from `start` seconds since 1970."""
    rng = np.random.default_rng(start % 2**32)
    index = [start + step * number for number in range(count)]
    times = (
        pa.array(index, kind) if kind else pa.array(index, pa.timestamp("s")).cast("timestamp[us]")
    )
    values = {f"c{number}": rng.random(count) for number in range(columns)}
    return pa.table({"ts": times, "sensor": ["a", "b"] * (count // 2), **values})


def append_days(table, days, **options):
    for day in days:
        table.append(readings(START + day * DAY, **options), max_rows_per_row_group=1080)

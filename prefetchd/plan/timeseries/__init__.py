"""Tables of timeseries-table-format: a log of JSON commits over Parquet segments."""

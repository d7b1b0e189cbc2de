"""Measurements of prefetchd against its peers. See docs/performance.md."""

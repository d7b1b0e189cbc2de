"""A job's use of one table: its version, its warming, its own mount, and what it came to."""

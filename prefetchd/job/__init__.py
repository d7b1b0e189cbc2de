"""A job's use of one table: its version, its warming, its view, and what it came to."""

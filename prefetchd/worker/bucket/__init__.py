"""A job's own worker for a table in a bucket. It fills the cache, and makes the job's view."""

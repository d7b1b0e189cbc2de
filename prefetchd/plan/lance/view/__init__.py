"""A view of one version of a Lance table: its names, what each needs, and its small files."""

from .planner import planner_of

__all__ = ["planner_of"]

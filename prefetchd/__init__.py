"""Keeps the columns that training jobs read warm in a caching FUSE mount."""

# Every command imports this file, so the public names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import path, plan_table, use, wait, warm
    from .errors import PrefetchError
    from .model import FilePlan, Plan, Table, TableStatus

__version__ = "0.1.0"
__all__ = [
    "FilePlan",
    "Plan",
    "PrefetchError",
    "Table",
    "TableStatus",
    "path",
    "plan_table",
    "use",
    "wait",
    "warm",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)

"""The cache on local disk: a sparse file for each object, shared by processes with no owner."""

from .claims import Claim, sweep
from .entry import Entry
from .layout import bucket_key
from .space import NoRoom
from .store import Cache

__all__ = ["Cache", "Claim", "Entry", "NoRoom", "bucket_key", "sweep"]

"""The core's orders. A command with an `id` is a call: it may block, and ends in an event."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..model import Piece, Policy, Reference, Selection, Snapshot, Want
from ..ranges import Ranges
from .requests import Answer, Count, Log


class Discover(NamedTuple):
    """List the tables that a glob matches."""

    id: int
    policy: Policy
    known: frozenset[str]


class Look(NamedTuple):
    """Find the version that each reference names. If `fresh`, lean on no earlier look."""

    id: int
    path: str
    references: tuple[Reference, ...]
    fresh: bool


class MakePlan(NamedTuple):
    id: int
    path: str
    selection: Selection
    snapshot: Snapshot
    priority: int
    anew: bool  # forget what earlier plans learnt of the table's files
    resident: Sequence[Want]  # the interim plan that is now in the cache


class Survey(NamedTuple):
    """Say which reads would bring these ranges in. They were never read through this mounting."""

    id: int
    files: Sequence[tuple[Want, Ranges]]


class Fetch(NamedTuple):
    """Its piece's cost is paid. For anything more it must ask."""

    id: int
    want: Want
    piece: Piece
    priority: int


class Check(NamedTuple):
    """Look for blocks that were read. With its flag, a file is also used through the mount."""

    id: int
    files: Sequence[tuple[Want, bool]]
    may_read: bool
    refill: bool  # without evidence, a flagged file is to be read again whole


class Sense(NamedTuple):
    """Read a cache's sign of eviction."""

    id: int
    cache: int


class Keep(NamedTuple):
    """Have a cache spare these from eviction, and no others."""

    id: int
    cache: int
    wants: Sequence[Want]


class Permit(NamedTuple):
    ticket: int


class Cancel(NamedTuple):
    """The call still ends in an event."""

    call: int


class Watch(NamedTuple):
    """The tables to poll, each with the selections whose planners are still needed."""

    tables: Mapping[str, frozenset[Selection]]


Call = Discover | Look | MakePlan | Survey | Fetch | Check | Sense | Keep
Order = Call | Permit | Cancel | Watch
Command = Order | Answer | Count | Log

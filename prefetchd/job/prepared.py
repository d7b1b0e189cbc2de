"""The tables that an `exec` or a `path` has prepared, which its children learn from a variable."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..model import Table
from ..settings.options import absolute_path, path_or_url
from ..settings.urls import is_cacheable, is_url

VARIABLE = "PREFETCHD_PREPARED"


def spelled(table: str) -> str:
    """One spelling for a URL, a path or a policy's name."""
    if is_url(table):
        return path_or_url(table) if is_cacheable(table) else table.strip()
    return absolute_path(table)


class Prepared(NamedTuple):
    names: list[str]  # for the table
    choice: Mapping[str, Any]
    path: str
    version: int | None
    branch: str | None
    locked: str | None  # the directory whose lock keeps it
    by_exec: bool

    @classmethod
    def of(
        cls,
        names: tuple[str, str],
        choice: Mapping[str, Any],
        table: Table,
        locked: str | None,
        by_exec: bool,
    ) -> "Prepared":
        """`names` are the one that was given, which may be a policy's, and the table's own."""
        known = [*map(spelled, names), *[names[0]] * ("/" not in names[0])]
        return cls(known, json.loads(json.dumps(choice)), *table, locked, by_exec)

    def has_version_of(self, table: str, choice: Mapping[str, Any]) -> bool:
        if table not in self.names and spelled(table) not in self.names:
            return False
        asked, had = reference(choice), reference(self.choice)
        branch = None if asked[2] == "main" else asked[2]
        is_same = asked == (self.version, None, asked[2]) and branch == self.branch
        # Whoever runs `exec` chooses for a script that leaves the choice open.
        is_open = asked[:2] == (None, None) and (asked[2] is None or branch == self.branch)
        return asked == had or is_same or (self.by_exec and is_open)


def reference(choice: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    return choice.get("version"), choice.get("tag"), choice.get("branch")


def inherited() -> list[Prepared]:
    """The newest last."""
    try:
        return [Prepared(*own) for own in json.loads(os.environ.get(VARIABLE, "[]"))]
    except (ValueError, TypeError):
        return []


def with_more(more: list[Prepared]) -> dict[str, str]:
    return {VARIABLE: json.dumps([*inherited(), *more])}

"""Column names, nested paths and globs, matched against a schema."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..errors import ColumnError, suggestion
from ..model import Selection

MAX_NESTING = 100
_PART = re.compile(r"`((?:[^`]|``)*)`(?=\.|$)|([^.]+)")


@dataclass(slots=True, eq=False)
class Column:
    name: str
    id: int
    parent: "Column | None" = None
    children: list["Column"] = field(default_factory=list)

    def family(self) -> Iterator["Column"]:
        """This column and all below it."""
        yield self
        for child in self.children:
            yield from child.family()

    def lineage(self) -> list["Column"]:
        """From the top-level column down to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    @property
    def path(self) -> str:
        names = (column.name for column in self.lineage())
        return ".".join(f"`{name}`" if "." in name else name for name in names)


class _Names:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._by_name = {column.name: column for column in columns}

    def find(self, pattern: str) -> list[Column]:
        """An exact name wins over a glob, so a column called `a[0]` needs no quoting."""
        if pattern in self._by_name:
            return [self._by_name[pattern]]
        found: list[Column] = []
        for depth, (quoted, plain) in enumerate(_PART.findall(pattern)):
            name = plain or quoted.replace("``", "`")
            if depth == 0 and name in self._by_name:
                found = [self._by_name[name]]
                continue
            level = [child for column in found for child in column.children]
            level = level if depth else list(self._columns)
            found = [column for column in level if column.name == name] or [
                column for column in level if plain and fnmatchcase(column.name, plain)
            ]
        return found

    def complaint(self, pattern: str, table: str) -> str:
        paths = [column.path for top in self._columns for column in top.family()]
        return f'no column "{pattern}" in {table}; {suggestion(pattern, paths)}'


def select_leaves(
    columns: Sequence[Column], selection: Selection, table: str, virtual: Sequence[str] = ()
) -> tuple[list[Column], list[str]]:
    """The selected columns that have no children, in schema order, and warnings.

    `virtual` names may be selected although the schema lacks them.
    """
    names, complaints = _Names(columns), []

    def leaves(patterns: Sequence[str], idle_globs_are_fine: bool) -> set[Column]:
        found: set[Column] = set()
        for pattern in patterns:
            matched = names.find(pattern)
            found.update(c for top in matched for c in top.family() if not c.children)
            excused = pattern in virtual or (idle_globs_are_fine and re.search(r"[*?\[]", pattern))
            if not matched and not excused:
                complaints.append(names.complaint(pattern, table))
        return found

    everything = [column for top in columns for column in top.family() if not column.children]
    chosen = leaves(selection.columns, False) if selection.columns else set(everything)
    chosen -= leaves(selection.exclude_columns, True)
    empty = not chosen and not set(virtual) & set(selection.columns)
    if complaints and (empty or selection.missing_columns == "error"):
        raise ColumnError(complaints[0], table)
    if empty and everything:
        raise ColumnError(f"every selected column of {table} is also excluded; keep one", table)
    return [column for column in everything if column in chosen], complaints

"""The way in to pylance, for what only Lance itself can judge."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import UnreachableError
from ...model import Reference
from ...system.faults import scrubbed

_NEEDED = 15  # the release whose filters and blob descriptors the planner follows


def installed() -> str:
    """The release beside prefetchd, which is usually the job's too."""
    from importlib.metadata import version

    return version("pylance")


def is_older_than(release: int) -> bool:
    return int(installed().partition(".")[0]) < release


def too_old(feature: str) -> str | None:
    """Why `feature` cannot be used beside the installed pylance, if it cannot."""
    if not is_older_than(_NEEDED):
        return None
    fix = "upgrade it, or install prefetchd in an environment of its own"
    return f"{feature} needs pylance {_NEEDED} or later, and this is {installed()}; {fix}"


class LanceRefusal(Exception):
    """pylance raised an error, or panicked."""


@contextmanager
def asking_lance() -> Iterator[Any]:
    """Yields the `lance` module. Each call into it must hold one of the mount's read slots."""
    os.environ["LANCE_IO_THREADS"] = "1"  # one read at a time for each slot
    os.environ["LANCE_ENABLE_UNSTABLE_DATA_OVERLAY_FILES"] = "1"
    import lance
    import lance.file

    try:
        yield lance
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        without_rust_lines = re.sub(r",? (?:location: )?/\S+\.rs:\d+:\d+", "", str(error))
        raise LanceRefusal(" ".join(without_rust_lines.split())[:1000]) from error


def version_at(url: str, reference: Reference) -> tuple[int, str | None]:
    """With its branch."""
    version, tag, branch = reference
    try:
        with asking_lance() as lance:
            table = lance.dataset(url, version=None if branch else tag or version)
            if branch not in (None, "main") or (branch and version):
                table = table.checkout_version((None if branch == "main" else branch, version))
            branch = table.tags.list()[tag].get("branch") if tag else branch
            return table.version, None if branch == "main" else branch
    except LanceRefusal as error:
        raise UnreachableError(f"Lance cannot open the table: {scrubbed(str(error))}") from None

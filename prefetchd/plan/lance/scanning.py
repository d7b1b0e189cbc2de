"""All that hands a filter's text to Lance. It runs in a helper, under caps on memory and time."""

import contextlib
import os
import re
import resource
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ...errors import ReadError, UsageError
from .pylance import LanceRefusal, asking_lance

MEMORY_BYTES = 2 << 30
# Stacks and reserved arenas count as memory, so neither may grow with the machine's cores.
VARIABLES = {
    "LANCE_CPU_THREADS": "2",
    "TOKIO_WORKER_THREADS": "2",
    "RAYON_NUM_THREADS": "2",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "RUST_BACKTRACE": "0",
}
_CACHE_BYTES = 128 << 20
_BUFFER_BYTES = 32 << 20
_READ = re.compile(r"projection=\[(.*?)\], (source=stream|\w+=)", re.DOTALL)

_lock = threading.Lock()
_opened: list[tuple[Any, str, str]] = []  # a dataset, its table's name, and the filter


def open_table(table: str, where: str, uri: str, version: int, manifest: bytes | None) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if not 0 <= soft <= MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # where memory is shorter than the cap, the worker must not pay
    options = {"index_cache_size_bytes": _CACHE_BYTES, "metadata_cache_size_bytes": _CACHE_BYTES}
    try:
        with asking_lance() as lance:
            dataset = lance.LanceDataset(uri, version, serialized_manifest=manifest, **options)
    except LanceRefusal as error:
        raise ReadError(f"Lance cannot open {table}: {error}", table) from None
    _opened[:] = [(dataset, table, where)]


def close_table() -> None:
    _opened.clear()
    signal.setitimer(signal.ITIMER_PROF, 0)


def allow(cpu_seconds: float) -> None:
    """Adds to what is left. When that is used up, SIGPROF ends the process."""
    with _lock:
        left, _ = signal.getitimer(signal.ITIMER_PROF)
        signal.setitimer(signal.ITIMER_PROF, left + cpu_seconds)


def read_before_filtering(
    scans: Sequence[tuple[list[str], bool]], paths: Collection[str], cpu_seconds: float
) -> list[set[str] | None]:
    """Each scan is its columns and whether it may use an index. The answers are among `paths`."""
    allow(cpu_seconds)
    _, table, where = _opened[0]
    try:
        with _asking():
            return [_early(_scanner(*scan).explain_plan(True), paths) for scan in scans]
    except LanceRefusal as error:
        problem = f'Lance refuses the filter "{where[:200]}" on {table}'
        raise UsageError(f"{problem}: {error}", table) from None


def _early(plan: str, paths: Collection[str]) -> set[str] | None:
    """The columns of every read in a query plan but the one that fetches matching rows.

    None if the plan is not in the form that we know.
    """
    lists = [names for names, after in _READ.findall(plan) if after != "source=stream"]
    names = {name for text in lists for name in text.replace("`", "").split(", ") if name}
    if not lists or any(name not in paths and not name.startswith("_row") for name in names):
        return None
    return {name for name in names if name in paths}


def is_read(
    fragment_id: int, tested: list[str], by_index: bool, batch_rows: int, cpu_seconds: float
) -> bool:
    """Whether the scan reads its projected columns here. The filter looks at those `tested`."""
    allow(cpu_seconds)
    dataset, table, _ = _opened[0]
    options: dict[str, Any] = {"batch_size": batch_rows, "batch_readahead": 1}
    options["io_buffer_size"] = _BUFFER_BYTES

    def fails(scan: Callable[[], object]) -> bool:
        try:
            with _asking():
                scan()
        except LanceRefusal:
            return True
        return False

    def read_unfiltered() -> None:
        for _ in dataset.scanner(columns=tested, with_row_id=True, **options).to_batches():
            pass

    try:
        with _asking():
            options["fragments"] = [dataset.get_fragment(fragment_id)]
            scanner = _scanner([], by_index, **options)
            if not by_index:
                return bool(scanner.count_rows())
            # Where an index answers the whole filter, Lance reads every projected column of every
            # row that the index does not rule out: all of a newer fragment, and all of a zone.
            return set(re.findall(r"rows_scanned=([^,\]]+)", scanner.analyze_plan())) != {"0"}
    except LanceRefusal as error:
        problem = f"the filter failed on fragment {fragment_id} of {table}: {error}"
    # Lance's errors are of one type, and their text can be the filter's own. So try each apart.
    if fails(read_unfiltered) or not fails(lambda: _scanner([], False, **options).count_rows()):
        raise ReadError(problem, table)
    raise UsageError(f"{problem}; correct the filter", table)


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    with asking_lance():
        try:
            yield
        except MemoryError:
            os.abort()  # as Lance does


def _scanner(columns: list[str], by_index: bool, **options: Any) -> Any:
    dataset, _, where = _opened[0]
    options |= {"with_row_id": True, "use_scalar_index": by_index}
    return dataset.scanner(columns=columns, filter=where, **options)

"""Timing, and tables of results."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

MIB = 1 << 20


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def busy_seconds() -> float:
    with open("/proc/stat") as file:
        user, nice, system, _, _, irq, softirq = map(int, file.readline().split()[1:8])
    return (user + nice + system + irq + softirq) / 100


def cpu_seconds(pid: int) -> float:
    """Of all its threads, ended ones too."""
    return time.clock_gettime(~pid << 3 | 2)


def interleaved(runs: int, **measures: Callable[[], float]) -> dict[str, float]:
    """The median of each, with the runs of all taking turns."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(runs)]
    return {name: statistics.median(one[name] for one in rounds) for name in measures}


def table(title: str, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in itertools.chain([heading, ["---"] * len(heading)], rows):
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.2f}" if isinstance(value, float) else str(value)

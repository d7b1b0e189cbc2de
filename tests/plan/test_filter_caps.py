"""A filter that would take all memory or time fails alone, and one that is only slow does not."""

import contextlib
import os
import resource
import signal
import threading
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from prefetchd.errors import ReadError, UsageError
from prefetchd.plan.lance import filtering, rowfilter

from ..support import judging
from ..support.commands import daemon, finish, run
from ..support.processes import PREFETCHD, alive, family, program, send, until
from ..support.sites import write

# Each asks for 2 GB at once. The second does so as it is parsed, before any row is read.
GREEDY = ["repeat(s, 200000000) = 'x'", "s = repeat('0123456789', 210000000)"]
LAST_RESORT = 5 << 30  # spares the machine should the cap be broken, and does not stand in for it
SLOW = "levenshtein(repeat(s, 1000000), repeat(upper(s), 1000000)) = 0"
SLOW_TO_PARSE = "id = levenshtein(repeat('a', 1000000), repeat('b', 1000000))"


@pytest.fixture
def table(home):
    rows = pa.table({"id": range(20), "s": ["a"] * 20})
    return Path(lance.write_dataset(rows, home / "small", max_rows_per_file=10).uri)


def helpers(pid):
    found = []
    for own in family(pid):
        with contextlib.suppress(OSError):
            found += [own] * ("prefetchd.plan.helper" in Path(f"/proc/{own}/cmdline").read_text())
    return found


def cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize("where", GREEDY)
def test_a_greedy_filter_fails_only_its_job(home, table, where):
    config = {"mounts.m": {"path": home, "job_budget": "1GiB"}, "tables.t": {"path": table}}
    with daemon(config) as d:
        d.wait()
        workers = d.workers()
        resource.prlimit(workers[0], resource.RLIMIT_DATA, (LAST_RESORT, LAST_RESORT))
        said = d.run("wait", table, "--where", where, "--timeout", "90s", code=2).stderr
        assert "2.0 GiB of memory" in said and "simplify it" in said
        assert d.workers() == workers and d.status()["state"] == "warm"
        assert d.wait(table, "--where", "id < 5") == 1


def test_a_greedy_filter_does_not_end_a_jobs_own_worker(home, table):
    words = ("--where", GREEDY[0], "--cache-dir", home / "cache", "--wait", "--", "true")
    limited = (f"--data={LAST_RESORT}", PREFETCHD, "exec", table)
    assert "2.0 GiB of memory" in run(*limited, *words, code=2, command=program("prlimit")).stderr


@pytest.mark.parametrize("where", [SLOW, SLOW_TO_PARSE])
def test_an_endless_filter_is_ended(table, monkeypatch, where):
    monkeypatch.setattr(rowfilter, "_TO_START", 0.7)
    with pytest.raises(UsageError, match="more CPU time"):
        judging.plan(table, where=where)


def test_time_spent_waiting_does_not_count(table, monkeypatch):
    def stop_for_a_while(self, at, *more):
        pending = test(self, at, *more)
        if at == 0:
            send(own := helpers(os.getpid()), signal.SIGSTOP)
            threading.Timer(2, send, (own, signal.SIGCONT)).start()
        return pending

    test = rowfilter.RowFilter._test
    monkeypatch.setattr(rowfilter, "_TO_START", 0.7)
    monkeypatch.setattr(rowfilter.RowFilter, "_test", stop_for_a_while)
    assert "1 may match" in judging.plan(table, where="id < 5").share


def test_a_filter_that_needs_smaller_batches_gets_them(home):
    lance.write_dataset(pa.table({"s": ["a"] * 8000}), home / "t")
    assert "1 may match" in judging.plan(home / "t", where="repeat(s, 260000) != 'x'").share


def test_only_a_failure_to_read_is_worth_another_try(table):
    with pytest.raises(UsageError, match="correct the filter"):
        judging.plan(table, where="cast(concat(s, ' IO not found') AS int) = 1")
    for file in (table / "data").iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(ReadError):
        judging.plan(table, where="s = 'a'")


def test_a_helper_that_was_killed_is_replaced(table):
    judging.plan(table, where="id < 5")
    assert filtering._idle
    send(helpers(os.getpid()), signal.SIGKILL)
    assert "2 may match" in judging.plan(table, where="id > 5").share


def test_a_slow_filter_holds_up_no_other_table_and_dies_with_its_worker(home):
    write(home / "t")
    lance.write_dataset(pa.table({"s": ["a"] * 1_000_000}), home / "long")  # allows 110 s
    config = {"mounts.m": {"path": home, "job_budget": "1GiB", "concurrency": 1}}
    with daemon(config | {"tables.t": {"path": home / "t", "where": "id < 5"}}) as d:
        d.wait()
        (slow,) = helpers(d.process.pid)
        before = cpu_seconds(slow)
        job = d.start("wait", home / "long", "--where", SLOW.replace("1000000", "3000"))
        until(lambda: cpu_seconds(slow) > before + 1)
        write(home / "t")
        assert d.wait() == 2 and alive(slow)
        send([slow], signal.SIGSTOP)  # so that it cannot end itself
        send(d.workers()[:1], signal.SIGKILL)
        until(lambda: not alive(slow))
        job.kill(), finish(job, code=None)

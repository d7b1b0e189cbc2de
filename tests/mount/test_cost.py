"""How many requests a bucket gets when nothing is fetched. A slow machine only makes fewer."""

import os
import time

from ..support import jobs
from ..support.commands import daemon
from ..support.processes import until
from ..support.sites import reading, start_reader

# What $1 a month buys on S3, in HEADs a second. A listing costs as much as 12.5 of those.
HEADS_A_DOLLAR = 1 / 0.4e-6 / (730 * 3600)


def heads(traffic):
    return traffic.heads + traffic.gets + 12.5 * traffic.lists


def spent(lake, seconds, work=lambda: time.sleep(0.1)):
    began, before = time.monotonic(), lake.proxy.counters()
    while time.monotonic() < began + seconds:
        work()
    return lake.proxy.counters() - before, time.monotonic() - began


def test_an_idle_poll_is_two_heads_however_old_a_jobs_version_is(lake):
    lake.write(), lake.write(start=1000)
    with daemon({"daemon": {"poll": "1s"}, **lake.attach().policy()}) as d:
        d.wait("t", "--version", "1", "--hold", "old")
        assert d.wait() == 2
        until(lambda: not spent(lake, 1.5)[0].lists, "the listings for that proof to end")
        traffic, seconds = spent(lake, 5)
        assert not traffic.lists and 0 < traffic.requests <= 2 * (seconds + 1) + 1
        d.reaches(state="warm", warm_version=lake.write(start=2000).version)


def test_a_reader_of_many_data_files_costs_no_more_than_its_allowance(lake):
    def open_all():
        for name in names:
            os.close(os.open(data / name, os.O_RDONLY))

    names = [f"{number:03}.lance" for number in range(200)]
    for name in (*names, "notes.txt"):
        lake.client.put(f"train/t.lance/data/{name}", b"old")
    data = lake.attach().path / "t.lance/data"
    lake.client.put("train/t.lance/data/000.lance", b"new")
    until(lambda: (data / "000.lance").read_bytes() == b"new", limit=10)
    spent(lake, 3, open_all)
    traffic, seconds = spent(lake, 6, open_all)
    assert heads(traffic) <= (6 - 2.5) * HEADS_A_DOLLAR * seconds + 12.5

    def shows(name, content):
        open_all()
        return (data / name).read_bytes() == content if content else not (data / name).exists()

    lake.client.put("train/t.lance/data/007.lance", b"new")
    lake.client.delete(f"train/t.lance/data/{names.pop()}")
    until(lambda: shows("007.lance", b"new") and shows("199.lance", None), limit=30)
    assert shows("notes.txt", b"old")
    lake.client.put("train/t.lance/data/notes.txt", b"new")
    time.sleep(2)  # `--revalidate`
    assert shows("notes.txt", b"new")


def test_a_warm_job_on_a_view_asks_nothing(lake):
    lake.write(fragments=3)
    with jobs.job(lake.url, "--wait", env=lake.env) as job:
        before = lake.proxy.settle(polls=True)
        assert reading(start_reader(job.path)) == lake.expected()
        assert (lake.proxy.settle(quiet=2, polls=True) - before).requests == 0

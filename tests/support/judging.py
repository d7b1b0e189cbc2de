"""Holds plans against what the real readers read."""

import os

import prefetchd
from prefetchd.formats import Planner, TableWatcher
from prefetchd.io.mounts import Mounts
from prefetchd.io.pool import Call
from prefetchd.io.reader import Reader
from prefetchd.settings.options import parse_selection

from .processes import program
from .tracer import Job, missed, trace_all, zeroed_except

_MOUNTS = Mounts()


class Follower:
    """Plans one table again and again in this process, as the daemon's worker does."""

    def __init__(self, table, reader=Reader, **options):
        selection = parse_selection(options)
        self.reader = reader(_MOUNTS, str(table))
        self._watcher, self._reference = TableWatcher(self.reader, str(table)), selection.reference
        self.changed = self._watcher.changed
        self._planner = Planner(self.reader, str(table), selection)

    def resolve(self, fresh):
        self.reader.begin(Call())
        return self._watcher.find(self._reference, fresh)

    def plan(self) -> prefetchd.Plan:
        return self._planner.plan(self.resolve(fresh=True))


class Recorder(Reader):
    """Notes which files it reads and which directories it lists."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.read_paths, self.listed = set(), []

    def read(self, file, start, stop):
        self.read_paths.add(file.path)
        return super().read(file, start, stop)

    def names(self, directory):
        self.listed.append(directory)
        return super().names(directory)

    def first_names(self, directory):
        self.listed.append(directory)
        return super().first_names(directory)


def plan(table, **options):
    return Follower(table, **options).plan()


def ranges_of(plan):
    return {os.path.realpath(file.path): list(file.ranges) for file in plan.files}


def options_for(job):
    """What a user would ask for to warm this job."""
    columns = list(job.query.get("columns", job.columns) or [])
    if "filter" in job.query:
        columns.append(job.query["filter"].split()[0])
    if "nearest" in job.query:
        columns.append(job.query["nearest"]["column"])
    return {
        "columns": columns or None,
        "version": job.version,
        "tag": job.tag,
        "branch": job.branch,
        "blobs": job.access == "blobs",
        "indices": job.access == "query",
        "reader_block_size": job.block_size,
    }


def jobs_of(case):
    common = {key: getattr(case, key) for key in ("table", "version", "tag", "branch", "env")}
    jobs = [Job(columns=c, access=a, **common) for c in case.projections for a in ("scan", "take")]
    jobs += [Job(columns=[column], access="blobs", **common) for column in case.blob_columns]
    return jobs + [Job(access="query", query=query, **common) for query in case.queries]


def traced(jobs):
    program("strace")
    traces = trace_all(jobs)
    assert [trace.error for trace in traces if trace.error] == []
    return traces


def assert_covered(jobs, plans=None):
    """No job reads a byte outside its plan. Returns the traces."""
    plans = plans or [plan(job.table, **options_for(job)) for job in jobs]
    traces = traced(jobs)
    for job, own, trace in zip(jobs, plans, traces, strict=True):
        assert trace.reads, "the tracer saw nothing"
        assert own.complete
        assert missed(trace.ranges, ranges_of(own)) == {}, job
    return traces


def assert_same_when_zeroed(directory, jobs, own, traces):
    """With every byte outside the plan zeroed, `jobs` get the same values."""
    with zeroed_except(directory, ranges_of(own)):
        again = trace_all(jobs, strace=False)
    assert [(t.error, t.digest) for t in again] == [(None, t.digest) for t in traces]

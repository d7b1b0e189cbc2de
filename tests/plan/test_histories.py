"""Random histories and random projections: no plan misses a byte."""

import random

import lance
import pyarrow as pa
import pytest

from ..support import judging
from ..support.corpus import struct
from ..support.tracer import Job


class History:
    def __init__(self, maker, seed):
        self.maker, self.random, self.serial = maker, random.Random(seed), 0
        columns = {
            "text": maker.strings(300),
            "num": pa.array(range(300), pa.int32()),
            "s": struct(a=maker.ints(300), b=maker.strings(300)),
            "items": maker.lists(300, maker.ints(900)),
        }
        maker.write(
            maker.padded(columns),
            max_rows_per_file=120,
            data_storage_version=self.random.choice(["2.0", "2.1", "2.2"]),
            enable_stable_row_ids=self.random.random() < 0.5,
        )

    @property
    def table(self):
        return lance.dataset(self.maker.uri)

    def name(self):
        self.serial += 1
        return f"c{self.serial}"

    def column(self):
        return self.random.choice([name for name in self.table.schema.names if name != "id"])

    def some_rows(self, fresh_ids):
        rows = self.table.to_table(limit=60)
        self.serial += 1
        ids = pa.array(range(1000 * self.serial, 1000 * self.serial + len(rows)))
        return rows.set_column(0, rows.field(0), ids) if fresh_ids else rows

    def append(self):
        lance.write_dataset(self.some_rows(True), self.maker.uri, mode="append")

    def delete(self):
        self.table.delete(f"id % 11 = {self.random.randrange(11)}")

    def update(self):
        self.table.update({"id": "id"}, where=f"id % 7 = {self.random.randrange(7)}")

    def merge(self):
        rows = self.some_rows(False)
        rows = rows.select(["id", self.column()]) if self.random.random() < 0.5 else rows
        self.table.merge_insert("id").when_matched_update_all().execute(rows)

    def add(self):
        null = self.random.random() < 0.4
        name = self.name()
        self.table.add_columns(pa.field(name, pa.int32()) if null else {name: "CAST(id AS INT)"})

    def drop(self):
        if len(self.table.schema) > 3:
            self.table.drop_columns([self.column()])

    def rename(self):
        self.table.alter_columns({"path": self.column(), "name": self.name()})

    def cast(self):
        if narrow := [field.name for field in self.table.schema if field.type == pa.int32()]:
            self.table.alter_columns({"path": narrow[0], "data_type": pa.int64()})

    def compact(self):
        self.table.optimize.compact_files(target_rows_per_fragment=self.random.choice([150, 1000]))

    def restore(self):
        self.table.checkout_version(self.random.randint(1, self.table.version)).restore()

    def step(self):
        names = "append delete update merge add drop rename cast compact restore"
        getattr(self, self.random.choice(names.split()))()

    def projection(self):
        paths = list(self.table.schema.names)
        for field in self.table.schema:
            paths += [f"{field.name}.{c}" for c in "ab" if pa.types.is_struct(field.type)]
        return self.random.sample(paths, self.random.randint(1, 3))


@pytest.mark.parametrize("seed", range(8))
def test_a_random_history_is_covered(maker, seed):
    history, jobs, plans = History(maker, seed), [], []
    # It keeps what it learnt from one version to the next, as the daemon's planner does.
    follower = judging.Follower(maker.uri, exclude_columns="pad*")
    for _ in range(14):
        history.step()
        table = history.table
        for access in ("scan", "take"):
            jobs.append(Job(maker.uri, history.projection(), access, table.version, seed=seed))
            plans.append(judging.plan(maker.uri, **judging.options_for(jobs[-1])))
        jobs.append(
            Job(maker.uri, [n for n in table.schema.names if n != "pad"], version=table.version)
        )
        plans.append(follower.plan())
        assert plans[-1] == judging.plan(maker.uri, exclude_columns="pad*")
    judging.assert_covered(jobs, plans)

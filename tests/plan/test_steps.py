"""The steps of a partial plan."""

import pytest

from prefetchd.model import File, FilePlan
from prefetchd.plan.parts import Part, merged_files
from prefetchd.plan.steps import steps_of
from prefetchd.ranges import total

from ..support import judging
from ..support.sites import write


def together(steps):
    return {plan.path: plan.ranges for plan in merged_files(map(Part, steps))}


def test_the_narrow_steps_are_the_narrow_columns_and_each_other_is_a_fragment(tmp_path):
    table = write(tmp_path / "t", fragments=3)
    steps, narrow = judging.plan(tmp_path / "t", partial=True).steps
    exact = judging.plan(tmp_path / "t", exclude_columns="fat").bytes
    assert 0.95 * exact <= sum(map(total, together(steps[:narrow]).values())) <= exact
    names = [fragment.data_files()[0].path for fragment in table.get_fragments()]
    assert [[plan.path.rpartition("/")[2] for plan in step] for step in steps[narrow:]] == [
        [n] for n in names
    ]


@pytest.mark.parametrize(("count", "size"), [(1, 281 << 20), (1, 30 << 40), (3000, 10**10 + 1)])
def test_any_budget_is_nearly_filled_by_few_steps(count, size):
    files = [FilePlan.whole(File(str(at), size, 0, str(at))) for at in range(count)]
    steps = steps_of(Part(), [(1000, [Part((whole,))]) for whole in files]).files
    assert len(steps) < count + 250
    assert together(steps) == {whole.path: whole.ranges for whole in files}
    before = 0
    for step in steps:
        own = sum(total(plan.ranges) for plan in step)
        assert own <= max(before / 8, 1 << 20)
        before += own
    assert before == count * size
    fewer = steps_of(Part(), [(1000, [Part((whole,))]) for whole in files[: count // 2]]).files
    assert steps[: len(fewer)] == fewer

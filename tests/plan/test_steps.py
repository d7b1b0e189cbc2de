"""The steps of a partial plan."""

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


def test_a_huge_fragment_is_cut_into_slices():
    whole = FilePlan.whole(File("f", 5 << 30, 0, "f"))
    steps = steps_of(Part(), [(1000, [Part((whole,))])]).files
    assert len(steps) == 21 and together(steps) == {"f": whole.ranges}

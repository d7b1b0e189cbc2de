"""Damaged manifests, tags and footers end in a plan or a typed error, and in nothing else.

For a longer run: PREFETCHD_MUTATIONS=50000 scripts/test tests/plan/test_mutations.py --timeout 0
"""

import os
import random
from pathlib import Path

import pytest

from prefetchd import PrefetchError

from ..support import corpus, judging

ROUNDS = int(os.environ.get("PREFETCHD_MUTATIONS", 400))
EXTREMES = [b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\xff" * 9 + b"\x01", b"../../", b"/"]


def mutated(data, rng, span):
    """`data` with a change in its last `span` bytes, and most often near the very end."""
    at = len(data) - 1 - int(rng.random() ** 2 * min(span, len(data)))
    match rng.randrange(5):
        case 0:
            return data[:at]
        case 1:
            new = bytes([data[at] ^ 1 << rng.randrange(8)])
        case 2:
            new = rng.choice(EXTREMES)
        case _:
            new = rng.randbytes(rng.choice([1, 1, 2, 16]))
    return (data[:at] + new + data[at + len(new) :])[: len(data)]


@pytest.mark.parametrize(
    "name", ["nested_2_0", "blob_v1_2_1", "blob_managed", "shallow_clone", "tagged_branch"]
)
def test_mutations_cause_no_crash(tmp_path, name):
    case, rng = corpus.build(tmp_path, name), random.Random(name)
    options = {"tag": case.tag, "indices": True}
    sound = judging.plan(case.table, **options)
    parsed = (".manifest", ".lance", ".json")
    victims = [Path(file.path) for file in sound.files if file.path.endswith(parsed)]
    victims = [path for path in victims if "_indices" not in path.parts]
    victims += [path for path in victims if path.suffix == ".manifest"] * 2
    outcomes = {"plan": 0, "warning": 0, "error": 0}
    for round_ in range(ROUNDS):
        victim = rng.choice(victims)
        original = victim.read_bytes()
        victim.write_bytes(mutated(original, rng, span=3000))
        try:
            plan = judging.plan(case.table, **options)
        except PrefetchError as error:
            assert error.exit_code == 6, f"round {round_}: {error!r}"
            assert error.path, f"round {round_}: {error!r}"
            outcomes["error"] += 1
        else:
            for file in plan.files:
                assert all(0 <= start < stop <= file.size for start, stop in file.ranges)
                assert Path(file.path).is_relative_to(tmp_path) or not plan.complete
            outcomes["warning" if plan.warnings else "plan"] += 1
        victim.write_bytes(original)
    assert all(outcomes.values()), outcomes

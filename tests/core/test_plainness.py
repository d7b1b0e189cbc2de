"""The rules that make the core easy to follow and to debug."""

import ast
import re
from pathlib import Path

import pytest

from prefetchd import core
from prefetchd.core import events
from prefetchd.core.history import EVENTS_SHOWN, CoreBug
from prefetchd.core.requests import Forget

from .world import BLOCK, World

TREES = {path.name: ast.parse(path.read_text()) for path in Path(core.__file__).parent.glob("*.py")}


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def test_a_field_is_assigned_only_in_the_file_that_defines_it():
    for name, tree in TREES.items():
        assigned = [node for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Store)]
        own = {node.attr for node in assigned if ast.unparse(node.value) == "self"}
        for class_ in nodes(tree, ast.ClassDef):
            own |= {line.target.id for line in class_.body if isinstance(line, ast.AnnAssign)}
        assert [ast.unparse(node) for node in assigned if node.attr not in own] == [], name


def test_the_glossary_has_every_public_class():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    listed = set(re.findall(r"`(\w+)`", page.partition("## Words")[2].partition("\n## ")[0]))
    classes = {class_.name for tree in TREES.values() for class_ in nodes(tree, ast.ClassDef)}
    assert {name for name in classes - listed if not name.startswith("_")} == set()


def test_asking_for_statuses_changes_no_later_status():
    def speed(after_step):
        world = World()
        world.after_step = lambda: after_step(world)
        world.configure(rate=BLOCK)
        world.commit("a", 20)
        world.watch("a")
        world.run(10)
        return world.status("a").bytes_per_second, world.status("a").seconds_left

    unasked = speed(lambda world: None)
    assert unasked == speed(lambda world: world.core.statuses())
    assert unasked == pytest.approx((BLOCK, 10), rel=0.25)


def test_a_failed_check_shows_the_last_events():
    world = World()
    world.commit("a", 200)
    world.watch("a")
    world.run(10)
    world.core.caches[1].wanted_bytes += 1
    with pytest.raises(CoreBug) as caught:
        world.tell(Forget(7))
    lines = str(caught.value).splitlines()[1:]
    assert len(lines) == EVENTS_SHOWN and "Forget(id=7)" in lines[-1]
    assert "Fetched" in lines[0] and "wanted bytes" in str(caught.value.__cause__)


def test_a_crash_shows_the_event_that_caused_it():
    with pytest.raises(CoreBug, match=r"Kept\(call=999\)$"):
        World().core.handle([events.Kept(999)], 1.0)

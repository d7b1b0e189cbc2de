"""Imports point one way, and the core stays pure."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import prefetchd

# Each part may import itself and the layers below it, but not its neighbours.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"api"},
    {"job"},
    {"daemon", "mount"},
    {"control"},
    {"worker"},
    {"core", "formats", "io"},
    {"watch", "plan"},
    {"cache"},
    {"system"},
    {"settings"},
    {"model"},
    {"errors", "ranges"},
]
HEIGHT = {part: -depth for depth, layer in enumerate(LAYERS) for part in layer}
ROOT = Path(prefetchd.__file__).parent


def imports():
    """Each source file's part, with the name of all that it imports."""
    for path in ROOT.rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        package = ".".join(["prefetchd", *parts[:-1]])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((parts[0], alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((parts[0], f"{module}.{alias.name}") for alias in node.names)


def test_imports_point_down():
    edges = {
        (part, name.split(".")[1]) for part, name in imports() if name.startswith("prefetchd.")
    }
    assert ("worker", "core") in edges
    edges = {(part, used) for part, used in edges if used not in (part, "__version__")}
    assert {(part, used) for part, used in edges if HEIGHT[used] >= HEIGHT[part]} == set()


def test_the_core_imports_nothing_that_could_block_or_tell_the_time():
    used = {name.removeprefix("prefetchd.").split(".")[0] for p, name in imports() if p == "core"}
    pure = {"__future__", "collections", "dataclasses", "itertools", "math", "random", "typing"}
    pure |= {"functools"}
    assert used - pure == {"core", "errors", "model", "ranges", "settings"}

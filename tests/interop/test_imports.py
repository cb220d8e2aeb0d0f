"""Imports point one way, inside functions too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import interop

ROOT = Path(interop.__file__).parent
# A part may import itself and those of earlier rows. The other private modules come before all.
ORDER = [
    ("readers", "model"),
    ("_native", "_in_memory"),
    ("_load", "describe"),
    ("writers",),
    ("_export", "verification"),
    ("",),
    ("cli",),
]
RANKS = {part: rank for rank, row in enumerate(ORDER, 1) for part in row}


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(path): path for path in ROOT.rglob("*.py")}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: set(imported_by(path)) for name, path in FILES.items()}
OWN = {name: imported & FILES.keys() for name, imported in IMPORTS.items()}


def part_of(module):
    return [*module.split("."), ""][1]


def test_each_part_imports_only_earlier_ones():
    parts = {(part_of(name), part_of(other)) for name in OWN for other in OWN[name]}
    backwards = {(a, b) for a, b in parts if a != b and 0 < RANKS.get(b, 0) >= RANKS.get(a, 0)}
    assert not backwards


def test_no_module_imports_itself_through_others():
    assert set(TopologicalSorter(OWN).static_order()) == set(FILES)


def test_no_reader_builds_modules():
    readers = [name for name in FILES if part_of(name) == "readers"]
    assert not [(name, m) for name in readers for m in IMPORTS[name] if m.startswith("jaxrnn")]

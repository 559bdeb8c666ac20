"""Rules of the code's structure that the import linter cannot express."""

import ast
from collections import defaultdict
from pathlib import Path

import nbkit

ROOT = Path(nbkit.__file__).parent
OF_LIBRARIES = {
    ("interop/torch/conversion/checking.py", "_version"),
    ("panels/widgets/closing.py", "_instances"),
}
"""Where a library's own name is used: PyTorch's count of writes, and ipywidgets' open widgets."""


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_own(node):
            yield node.attr, node.lineno
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.name, node.lineno) for alias in node.names)


def foreign_private_names(sources):
    """Uses of an underscore name that another package defines and the user's package does not."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    owners = defaultdict(set)
    for path, tree in trees.items():
        for name in filter(is_private, defined_in(tree)):
            owners[name].add(path.parts[0])
    return [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for name, line in used_in(tree)
        if owners.get(name) and path.parts[0] not in owners[name]
        if (path.as_posix(), name) not in OF_LIBRARIES
    ]


def test_no_package_uses_the_private_names_of_another():
    sources = {path.relative_to(ROOT): path.read_text() for path in ROOT.rglob("*.py")}
    assert foreign_private_names(sources) == []


def test_such_a_use_is_found():
    sources = {
        Path("run/run.py"): "class Run:\n    def __init__(self): self._loop = 1",
        Path("run/view.py"): "def loop_of(run): return run._loop",
        Path("panels/loss.py"): "def draw(run): return run._loop",
    }
    assert foreign_private_names(sources) == ["panels/loss.py:1: _loop"]


def test_a_class_name_has_one_meaning():
    """The plan's operations, always written as `ops.MaxPool`, share the names of their layers."""
    places = defaultdict(list)
    for path in set(ROOT.rglob("*.py")) - {ROOT / "backend/ops.py"}:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not is_private(node.name):
                places[node.name].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}

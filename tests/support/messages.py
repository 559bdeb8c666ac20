"""Finds every text in nbkit's source that reads as a message."""

import ast
import re
from pathlib import Path

import nbkit

ROOT = Path(nbkit.__file__).parent
FILLED_IN = {
    r"^(task|owner)!r$": "'segment'",
    r"^argument$": "ignore=0",
    r"^label$": "size",
    r"!r$": "'Z'",
}
"""What stands for some expressions in an f-string. All others become 2."""


def _filled(value):
    code = ast.unparse(value.value) + "!r" * (value.conversion == ord("r"))
    return next((text for pattern, text in FILLED_IN.items() if re.search(pattern, code)), "2")


def _texts(node):
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # A docstring.
        return
    if isinstance(node, ast.JoinedStr):
        yield "".join(v.value if isinstance(v, ast.Constant) else _filled(v) for v in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from _texts(child)


def messages_in(modules):
    """Yields the module and the text, for the modules whose paths match a pattern."""
    for path in sorted(ROOT.rglob("*.py")):
        if re.match(modules, name := path.relative_to(ROOT).as_posix()):
            for text in _texts(ast.parse(path.read_text())):
                if len(re.findall("[a-z] ", text)) >= 3 and not re.search(r"[<|\\\n]", text):
                    yield name, text

"""The source of what users write in cells."""

from __future__ import annotations

import ast
import hashlib
import inspect
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from nbkit.base.checks import PACKAGE


def is_ours(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "nbkit"


def is_installed(thing: Any) -> bool:
    """Return whether a module, or the module of a class, is a library's and not the user's own."""
    module = thing if inspect.ismodule(thing) else sys.modules.get(thing.__module__)
    path = Path(getattr(module, "__file__", None) or "")
    is_package = bool({"site-packages", "dist-packages"}.intersection(path.parts))
    return is_package or str(path).startswith((sysconfig.get_path("stdlib"), PACKAGE))


def name_of(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def functions_of(thing: Any) -> list[FunctionType]:
    members = vars(thing).values() if isinstance(thing, type) else [thing]
    unwrapped = (getattr(member, "__func__", getattr(member, "fget", member)) for member in members)
    return [member for member in unwrapped if isinstance(member, FunctionType)]


def source_of(thing: Any) -> str | None:
    """Return a class's or function's source. A cell's class is found through its methods."""
    for function in functions_of(thing) if isinstance(thing, type) else []:
        lines = linecache.getlines(function.__code__.co_filename)
        try:
            nodes = ast.walk(ast.parse("".join(lines)))
        except SyntaxError:
            continue
        for node in nodes:
            if isinstance(node, ast.ClassDef) and node.name == thing.__name__:
                first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
                if first <= function.__code__.co_firstlineno <= (node.end_lineno or 0):
                    return textwrap.dedent("".join(lines[first - 1 : node.end_lineno])).rstrip()
    try:
        return textwrap.dedent(inspect.getsource(thing)).rstrip()
    except (OSError, TypeError):
        return None


def globals_read(source: str) -> list[str]:
    """The names that some source takes from outside itself."""
    names, tables = [], [symtable.symtable(source, "<source>", "exec")]
    for table in tables:
        tables += table.get_children()
        names += [s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()]
    return names


def fingerprint(thing: Any) -> str:
    """A hash of the source of a function, or of a class and its bases up to nbkit's own."""
    if not isinstance(thing, type | FunctionType):
        thing = type(thing)
    parts = thing.__mro__[:-1] if isinstance(thing, type) else [thing]
    texts = [
        source_of(part) or repr([list(_compiled(f.__code__)) for f in functions_of(part)])
        for part in parts
        if not is_ours(part) and part.__module__.partition(".")[0] not in ("abc", "typing", "torch")
    ]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def _compiled(code: CodeType) -> Iterator[object]:
    """Stand in for source that Python has not kept."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        yield list(_compiled(constant)) if isinstance(constant, CodeType) else constant

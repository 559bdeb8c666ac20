"""Writes values as Python expressions. Every one from a user or a file goes through `repr`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from nbkit.base import code
from nbkit.base.arguments import Configurable, written_arguments
from nbkit.interop.torch.conversion.converted import Converted
from nbkit.nn import Layer, Module, Parameter, attributes
from nbkit.nn.module import is_written_by_user

WIDTH = 100


def class_name(cls: type) -> str:
    return f"nk.{cls.__name__}" if code.is_ours(cls) else cls.__name__


def attribute_path(model: Layer, assignment: attributes.Assignment) -> str:
    """Return the code for the attribute of a layer inside the model."""
    text, holder = "model", cast(Any, model)
    for part in filter(None, assignment.path.split(".")):
        if isinstance(holder, Mapping) or part.isdigit():
            key = (
                next(k for k in holder if str(k) == part)
                if isinstance(holder, Mapping)
                else int(part)
            )
            text, holder = f"{text}[{key!r}]", holder[key]
        else:
            text, holder = f"{text}.{part}", getattr(holder, part)
    return f"{text}.{assignment.name}"


def as_exact_code(value: Any) -> str:
    """As `as_code`, for a user's own code, to which arrays, tuples and lists are not the same."""
    if isinstance(value, np.ndarray):
        return f"np.array({as_code(value)}, {value.dtype.name!r})"
    if isinstance(value, tuple):
        return f"({', '.join(map(as_exact_code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, Parameter):
        return f"nk.Parameter({as_code(value.value)})"
    return as_code(value, as_exact_code)


def as_code(value: Any, inner: Callable[[Any], str] | None = None) -> str:
    """Return an expression for a value. `inner` writes the items of a list or a dict."""
    write = inner or as_code
    if isinstance(value, Converted):  # A container makes a layer from its description.
        return f"nk.Sequential({value.config()!r})[0]"
    if isinstance(value, Configurable):
        write = as_exact_code if _is_own_module(value) else as_code
        return f"{class_name(type(value))}({', '.join(written_arguments(value, write))})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(write, value))}]"
    if isinstance(value, np.ndarray | np.generic):
        return as_code(value.tolist())
    if isinstance(value, float) and not np.isfinite(value):
        return f"float({str(value)!r})"
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, type):
        return class_name(value)
    if inspect.isfunction(value) and value.__name__.isidentifier():
        return "F." * code.is_ours(value) + value.__name__
    raise TypeError(
        f"The argument {value!r} cannot be written as code. Use numbers, text or lists, and "
        f"define a function with def."
    )


def _is_own_module(value: Any) -> bool:
    return isinstance(value, Module) and is_written_by_user(value)


def call(head: str, parts: list[str], used: int = 0) -> str:
    """Return a call that fits the `WIDTH`, if its line has `used` characters before it."""
    line = f"{head}({', '.join(parts)})"
    if used + len(line) <= WIDTH and "\n" not in line:
        return line
    if len(line) - len(head) + 2 <= WIDTH and "\n" not in line:
        return f"{head}(\n    {', '.join(parts)}\n)"
    return f"{head}(\n" + "".join("    " + p.replace("\n", "\n    ") + ",\n" for p in parts) + ")"


def wrapped(value: Any, used: int = 4) -> str:
    """As `as_code`, over as many lines as it takes."""
    if isinstance(value, Mapping) and len(as_code(value)) > WIDTH - 20:
        return "{\n" + "".join(f"    {k!r}: {as_code(item)},\n" for k, item in value.items()) + "}"
    if not isinstance(value, Configurable) or _is_own_module(value) or isinstance(value, Converted):
        return as_code(value)
    return call(class_name(type(value)), written_arguments(value, wrapped), used)

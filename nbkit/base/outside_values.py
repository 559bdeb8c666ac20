"""Finds the values that a user's code reads from outside itself, and notices when one changes.

A change says only that the code may behave differently now. Looking takes microseconds.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import code

MOST_ITEMS = 64
"""Of a list, a dict or an array, so many items are looked at."""
MOST_PLACES = 10_000
"""A library that is used from its source counts as the user's code, and leads to millions."""
_ENTRIES = frozenset({"__init__", "__call__", "forward", "backward"})
"""The methods that are called although none of the user's code names them."""
_MISSING = object()


class _Place(NamedTuple):
    """A variable, an attribute or an item. `name` leads to it, as in "config.sizes[first]"."""

    name: str
    key: Any
    read: Callable[[], Any]
    value: Any
    mark: object


def _names(compiled: CodeType) -> Iterator[str]:
    """Yield every global, attribute and text in some code."""
    yield from compiled.co_names
    for constant in compiled.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _instructions(compiled: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(compiled):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _own_functions(values: Iterable[Any]) -> set[FunctionType]:
    """Return the user's functions among some values, also in methods, partials and decorators."""
    inner = (value.func if isinstance(value, functools.partial) else value for value in values)
    kinds = FunctionType, MethodType, staticmethod, classmethod, property
    held = (f for value in inner if isinstance(value, kinds) for f in code.functions_of(value))
    return {function for function in map(inspect.unwrap, held) if not code.is_installed(function)}


def _mark(value: Any) -> object:
    """Return something that compares unequal once the value is another."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[:: value.size // MOST_ITEMS + 1].tobytes()
    if isinstance(value, list | dict | set):
        return id(value), len(value)
    if hasattr(type(value), "requires_grad"):  # PyTorch counts the changes to a tensor.
        with suppress(RuntimeError):
            return id(value), getattr(value, "_version", None)
    return id(value)


def _read(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except (LookupError, ValueError):  # It has been deleted.
        return _MISSING


class OutsideValues:
    """The globals, closures and class attributes that some classes and functions can reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._places: list[_Place] = []
        self._entry_points = set(map(code.name_of, self._roots))
        """The names of the roots, and of the user's classes that they lead to."""
        self._held: dict[tuple[int, frozenset[str]], Any] = {}
        """What has been followed. Keeping it keeps its id from being used again."""
        for count, root in enumerate(self._roots):
            share = (MOST_PLACES - len(self._places)) // (len(self._roots) - count)
            self._limit = len(self._places) + share
            self._follow(code.name_of(root), root, frozenset())

    def _add(self, name: str, key: Any, read: Callable[[], Any], names: frozenset[str]) -> None:
        if len(self._places) >= self._limit:
            return
        value = _read(read)
        self._places.append(_Place(name, key, read, value, _mark(value)))
        self._follow(name, value, names)

    def _add_items(self, pattern: str, holder: Any, keys: Iterable[Any], names: Any) -> None:
        for key in keys:
            read = functools.partial(operator.getitem, holder, key)
            self._add(pattern.replace("\0", str(key)), key, read, names)

    def _follow(self, name: str, value: Any, names: frozenset[str]) -> None:
        """Add what can be reached from a value by code that uses these names."""
        if (id(value), names) in self._held or len(self._places) >= self._limit:
            return
        self._held[id(value), names] = value
        if isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, MethodType | functools.partial):
            function = value.__func__ if isinstance(value, MethodType) else value.func
            self._follow(name, function, frozenset())
            self._follow(name, getattr(value, "__self__", getattr(value, "args", ())), names)
        elif isinstance(value, dict):
            keys = list(value) if len(value) <= MOST_ITEMS else names & value.keys()
            self._add_items(f"{name}[\0]", value, keys, names)
        elif isinstance(value, list | tuple):
            self._add_items(f"{name}[\0]", value, range(min(len(value), MOST_ITEMS)), names)
        elif isinstance(value, type):
            for cls in (cls for cls in value.__mro__ if not code.is_installed(cls)):
                functions = code.functions_of(cls)
                used = names.union(*(_names(function.__code__) for function in functions))
                keys = [key for key in vars(cls) if key in used or key in _ENTRIES]
                self._entry_points.add(cls.__name__)
                self._add_items(f"{cls.__name__}.\0", vars(cls), keys, used)
                for function in functions:
                    self._follow(name, function, frozenset())
        elif inspect.ismodule(value):
            keys = [] if code.is_installed(value) else list(names & vars(value).keys())
            self._add_items(f"{name}.\0", vars(value), keys, names)
        elif hasattr(value, "__dict__"):
            self._follow_object(name, value, names)

    def _follow_object(self, name: str, value: Any, names: frozenset[str]) -> None:
        cls = type(value)
        self._follow(name, cls, names)
        used = names.union(*(_names(function.__code__) for function in code.functions_of(cls)))
        # An attribute of the class may later be given to the object.
        keys = [key for key in used if key in vars(value) or key in vars(cls)]
        self._add_items(f"{name}.\0", vars(value), keys, names)
        if hasattr(cls, "named_parameters"):  # A PyTorch module, as in a perceptual loss.
            weights = dict(itertools.islice(value.named_parameters(), MOST_ITEMS))
            self._add_items(f"{name}.\0", weights, weights, frozenset())

    def _follow_function(self, function: FunctionType) -> None:
        if (wrapped := getattr(function, "__wrapped__", None)) is not None:
            self._follow(function.__name__, wrapped, frozenset())
        if code.is_installed(function):
            return
        names, space = frozenset(_names(function.__code__)), function.__globals__
        self._add_items("\0", space, names & space.keys(), names)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._add(name, name, functools.partial(getattr, cell, "cell_contents"), names)

    def changed(self) -> list[str]:
        """Return the names of the values that are not what they were."""
        names = (place.name for place in self._places if _mark(_read(place.read)) != place.mark)
        return list(dict.fromkeys(names))

    def used(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the literals, and the unchanged values by name, that the roots use when called.

        More than these are watched: also what other methods read, and what only shares a name.
        """
        variables, attributes = set(self._entry_points), set(_ENTRIES)
        literals, reached, seen = list[Any](), dict[str, Any](), set[FunctionType]()
        while True:
            for place in self._places:
                variable = re.split(r"[.[]", place.name)[0]
                if variable in variables and (place.name == variable or place.key in attributes):
                    reached[place.name] = place.value
            if not (new := _own_functions([*self._roots, *reached.values()]) - seen):
                break
            seen |= new
            for function in new:
                literals += function.__defaults__ or ()
                literals += (function.__kwdefaults__ or {}).values()
                variables.update(function.__code__.co_freevars)
                attributes.update(_names(function.__code__))
                for step in _instructions(function.__code__):
                    if step.opname == "LOAD_GLOBAL":
                        variables.add(step.argval)
                    elif step.opname == "LOAD_CONST":
                        literals.append(step.argval)
        changed = self.changed()
        return literals, {name: value for name, value in reached.items() if name not in changed}

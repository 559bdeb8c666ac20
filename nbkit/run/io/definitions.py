"""The top of a script: the user's classes and functions, and the values that those read.

What cannot be written as code, such as a PyTorch module or a `Dataset`, is pickled beside the
script. The pickle names the classes and functions that the script defines, and does not hold them.
"""

from __future__ import annotations

import inspect
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle

from nbkit.base import code, files, pickling
from nbkit.run.io.expressions import as_code, as_exact_code

SUFFIX = ".inputs.pickle"
LONGEST_LITERAL = 1000
"""Characters. Where a pickle is written anyway, it also takes the longer values."""

_READER = f'''\
class StoredObjects(pickle.Unpickler):
    """Reads what cannot be written as code. Its classes and functions are those of this script."""

    def persistent_load(self, name):
        return globals()[name]


stored_file = Path(__file__).with_suffix("{SUFFIX}").open("rb")
unpickler = StoredObjects(stored_file)'''


class _Pickler(cloudpickle.Pickler):
    """Writes a class or a function as the name that `name_of` gives it, if that gives one."""

    def __init__(self, file: IO[bytes], name_of: Callable[[Any], str | None]) -> None:
        super().__init__(file, protocol=5)
        self._name_of = name_of

    def persistent_id(self, value: Any) -> str | None:
        return self._name_of(value) if isinstance(value, type | FunctionType) else None

    def reducer_override(self, value: Any) -> Any:
        return pickling.reduced_for_torch(value) or super().reducer_override(value)


class _Discarded(io.BytesIO):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


class Definitions:
    """Collects what a script's lines need. With `prefers_pickle`, only plain values are code."""

    def __init__(self, prefers_pickle: bool) -> None:
        self.prefers_pickle = prefers_pickle
        self.imports: list[str] = []
        self.names: dict[str, Any] = {}
        """All that the top of the script defines."""
        self._sources: dict[str, str] = {}
        self._in_script: dict[Any, str | None] = {}
        """The name, if any, of each class and function that a pickle has met."""
        self._early: dict[str, Any] = {}
        """The pickled globals that need none of the script's classes, which may so use them."""
        self._late: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}

    @property
    def has_pickle(self) -> bool:
        return bool(self._early or self._late or self._objects)

    def pickled(self, key: str, value: Any) -> str:
        """Return the code that takes a value from the pickle."""
        self._define_types_in(key, value)
        self._objects[key] = value
        return f"stored_objects[{key!r}]"

    def function(self, key: str, function: Any) -> str:
        """Return the code for anything that can be called: its name, if the script can have it."""
        if not self.prefers_pickle:
            return as_code(function)
        is_named = isinstance(function, FunctionType) and not function.__closure__
        if is_named and (_is_importable(function) or _source(function)):
            self.define(name := function.__name__, function, is_copied=True)
            if self.names[name] is function:
                return name
        return self.pickled(key, function)

    def define(self, name: str, thing: Any, is_copied: bool = False) -> None:
        """Have the script define a name. `is_copied` takes source from a user's own files too."""
        if name in self.names:
            return
        self.names[name] = thing
        if inspect.ismodule(thing):
            self.imports.append(f"import {thing.__name__}" + _alias(name, thing))
        elif not callable(thing):
            self._define_value(name, thing)
        elif _is_importable(thing) and not (is_copied and not code.is_installed(thing)):
            module = _public_module(thing)
            self.imports.append(f"from {module} import {thing.__name__}{_alias(name, thing)}")
        elif source := _source(thing):
            self._define_from_source(name, thing, source)
        elif self.prefers_pickle:
            self._define_from_pickle(name, thing)
        elif hasattr(thing, "__name__"):
            if (source := code.source_of(thing)) is None:
                raise ValueError(
                    f"Python has not kept the source of {name}. Define it in a cell or a file."
                )
            self._define_from_source(name, thing, source)
        else:
            raise ValueError(
                f"This run's code uses {name}, a {type(thing).__name__} that a script cannot make "
                "again. Use run.save, and have that object at hand when you load the run."
            )

    def _define_value(self, name: str, value: Any) -> None:
        is_literal = _is_plain(value) and len(repr(value)) <= LONGEST_LITERAL
        if is_literal or not self.prefers_pickle:
            self._sources[name] = f"{name} = {as_exact_code(value)}"
        else:
            self._define_from_pickle(name, value)

    def _define_from_source(self, name: str, thing: Any, source: str) -> None:
        scope = dict(vars(inspect.getmodule(thing) or code))
        functions = list(map(inspect.unwrap, code.functions_of(thing)))
        for function in functions:
            scope |= function.__globals__ if function.__module__ == thing.__module__ else {}
        for function in functions:
            scope |= inspect.getclosurevars(function).nonlocals
        for used in code.globals_read(source):
            if used in scope:
                self.define(used, scope[used])
        is_alias = name != thing.__name__ and thing.__name__.isidentifier()
        self._sources[name] = source + f"\n\n\n{name} = {thing.__name__}" * is_alias

    def _define_from_pickle(self, name: str, value: Any) -> None:
        (self._late if self._define_types_in(name, value) else self._early)[name] = value

    def _define_types_in(self, label: str, value: Any) -> bool:
        """Define the classes and functions that pickling a value meets. Return whether any are."""
        met = []

        def name_of(thing: Any) -> str | None:
            if thing not in self._in_script:
                self._in_script[thing] = None
                self._in_script[thing] = self._name_in_script(thing)
            met.append(self._in_script[thing])
            return met[-1]

        try:
            _Pickler(_Discarded(), name_of).dump(value)
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            raise TypeError(
                f"A script needs a copy of {label}, which cannot be pickled ({error}). Open files "
                "and make locks where they are used, and not in __init__. Or use run.save."
            ) from error
        return any(met)

    def _name_in_script(self, thing: Any) -> str | None:
        """Define a class or a function from its source, unless it is better left to the pickle."""
        name = thing.__name__
        if name in self.names:
            other = self.names[name]
            is_copy = other is thing or (  # Its cell may have run again.
                not getattr(thing, "__closure__", None)
                and getattr(other, "__qualname__", None) == thing.__qualname__
                and code.fingerprint(other) == code.fingerprint(thing)
            )
            is_defined = name not in self._early | self._late and _source(thing)
            return name if is_copy and is_defined and not code.is_installed(thing) else None
        if getattr(thing, "__closure__", None) or _is_importable(thing) or not _source(thing):
            return None
        self.define(name, thing)
        return name

    def blocks(self) -> list[str]:
        """Return the code that follows the imports."""
        if not self.has_pickle:
            return list(self._sources.values())

        def loaded(names: dict[str, Any]) -> list[str]:
            return [f"{', '.join(names)}{',' * (len(names) == 1)} = unpickler.load()"]

        first = [_READER, *loaded(self._early) * bool(self._early)]
        last = [*loaded(self._late) * bool(self._late), "stored_objects = unpickler.load()"]
        return [
            "\n".join(first),
            *self._sources.values(),
            "\n".join([*last, "stored_file.close()"]),
        ]

    def write(self, script: Path) -> None:
        with files.replacing(script.with_suffix(SUFFIX)) as file:
            pickler = _Pickler(file, self._in_script.get)
            for names in filter(None, (self._early, self._late)):
                pickler.dump(tuple(names.values()))
            pickler.dump(self._objects)


def _alias(name: str, thing: Any) -> str:
    return f" as {name}" * (name != thing.__name__)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, [*value.items()] if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)


def _is_importable(thing: Any) -> bool:
    name, module = getattr(thing, "__name__", ""), getattr(thing, "__module__", None)
    return module != "__main__" and getattr(sys.modules.get(module or ""), name, None) is thing


def _source(thing: Any) -> str | None:
    """Return the source of one of the user's own classes or functions, if that defines it."""
    if not isinstance(thing, type | FunctionType) or code.is_installed(thing):
        return None
    if thing.__qualname__.rpartition("<locals>.")[2] == thing.__name__ != "<lambda>":
        return code.source_of(thing)
    return None


def _public_module(thing: Any) -> str:
    """Return where to import something from. Of nbkit's modules, only the public ones will stay."""
    for name in ("nbkit", "nbkit.functional") if code.is_ours(thing) else ():
        if getattr(sys.modules[name], thing.__name__, None) is thing:
            return name
    return thing.__module__

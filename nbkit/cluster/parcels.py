"""Turns objects into bytes for another process, and back.

This is cloudpickle, so that what was written in a cell can travel, with these additions:

- Images and data arrays are left out, as goods that the receiver may have already.
- A cell's source goes with its code, for tracebacks and for checkpoints' fingerprints.
- A class goes back to where it came from by reference. By value, cloudpickle would replace the
  original's methods with copies.
- A class comes to a worker under a *scope*, such as its run. Each scope has its own copy, so that
  sending it again with other globals changes no run that has it already.
- A user's own module must be the same at both ends.
"""

from __future__ import annotations

import io
import linecache
import marshal
import pickle
import secrets
import sys
import traceback
import weakref
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from nbkit.base import checks
from nbkit.cluster import own_modules
from nbkit.cluster.goods import Shipment
from nbkit.cluster.messages import PROCESS
from nbkit.cluster.store import Store
from nbkit.data import Arrays, ImageSet, origins
from nbkit.run import Run

_Mark = tuple[str, str]
"""The process that defined a class, and its token for it."""
_marks: weakref.WeakKeyDictionary[type, _Mark] = weakref.WeakKeyDictionary()
_own: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_STORE = object()


class Referable:
    """A handle on an object in the receiver, which travels as that object."""

    _key: str


class _Packer(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, receiver: str, known: Mapping[str, object], scope: str
    ) -> None:
        super().__init__(file, protocol=5)
        self.shipment = Shipment()
        self.marks: dict[type, _Mark] = {}
        self.sources: dict[str, list[str]] = {}
        self._receiver, self._scope = receiver, scope
        self._known = {id(value): name for name, value in known.items()}
        self._data: set[int] = set()

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        if id(value) in self._known:
            return "known", self._known[id(value)]
        if value is _STORE:
            return "store", ""
        if isinstance(value, type):
            process, token = _marks.get(value, (None, ""))
            return ("class", token) if process == self._receiver else None
        if isinstance(value, origins.Encoded):
            return "good", self.shipment.add_file(value)
        if isinstance(value, origins.Decoded):
            return "decoded", self.shipment.add_array(value.array)
        if isinstance(value, np.ndarray) and id(value) in self._data:
            return "good", self.shipment.add_array(value)
        return ("known", value._key) if isinstance(value, Referable) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Run):
            raise TypeError("a Run stays in its notebook (a callback can use its moment)")
        if isinstance(value, Arrays):
            self._data |= {id(value.x), id(value.y)}
        elif isinstance(value, ImageSet):
            entries = [tuple(vars(entry).values()) for entry in value._entries]
            rest = {k: v for k, v in vars(value).items() if k not in ("_entries", "_cache")}
            return Store.images, (_STORE, entries, value._cache.budget, rest)
        elif isinstance(value, type | FunctionType):
            return self._reduce_code(value)
        elif isinstance(value, ModuleType) and not own_modules.travels_whole(value):
            return self._reference(value, "")
        elif isinstance(value, CodeType):  # cloudpickle would drop the name of its file.
            if not value.co_filename.startswith(checks.PACKAGE):
                self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)

    def _reduce_code(self, value: type | FunctionType) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return self._reference(sys.modules.get(value.__module__), value.__qualname__)
        if not isinstance(value, type) or value.__module__ == "builtins":
            return reduced
        self.marks[value] = _marks.setdefault(value, (PROCESS, secrets.token_hex(8)))
        _own[self.marks[value][1]] = value
        # The receiver's cloudpickle keeps one class for each `identity`.
        make, (*arguments, identity, extra), *rest = reduced
        identity = identity.partition("@")[0] + (self._scope and f"@{self._scope}")
        return make, (*arguments, identity, extra), *rest

    def _reference(self, module: ModuleType | None, name: str) -> Any:
        """An answer is not checked, as its request has been."""
        if self._receiver or module is None or (digest := own_modules.digest(module)) is None:
            return NotImplemented
        return own_modules.find, (module.__name__, digest, name)


class _Unpacker(pickle.Unpickler):
    def __init__(self, payload: bytes, known: Mapping[str, object], store: Store | None) -> None:
        super().__init__(io.BytesIO(payload))
        self._known, self._store = known, store

    def persistent_load(self, given: tuple[str, str]) -> Any:
        kind, name = given
        if kind == "known":
            return self._known[name]
        if kind == "class":
            return _own[name]
        assert self._store is not None
        if kind == "store":
            return self._store
        return self._store.decoded(name) if kind == "decoded" else self._store[name]


def pack(
    value: Any, receiver: str = "", known: Mapping[str, object] | None = None, scope: str = ""
) -> Shipment:
    """`receiver` is the PROCESS of a master. What is in `known`, it has under the same names."""
    file = io.BytesIO()
    packer = _Packer(file, receiver, known or {}, scope)
    packer.dump(value)
    packer.dump((dict(packer.marks), packer.sources))
    packer.shipment.payload = file.getvalue()
    return packer.shipment


def unpack(
    payload: bytes, known: Mapping[str, object] | None = None, store: Store | None = None
) -> Any:
    unpacker = _Unpacker(payload, {} if known is None else known, store)
    value = unpacker.load()
    marks, sources = unpacker.load()
    _marks.update(marks)
    for name, lines in sources.items():
        if lines:  # With no time of change, linecache never looks for the file.
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return value


class RemoteTraceback(Exception):
    """The cause of an error that was raised in another process."""


class Raised:
    """Is unpacked as the error, with its traceback as the cause."""

    def __init__(self, error: BaseException, where: str) -> None:
        self._text = f"on {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        try:
            unpack(pack(error, PROCESS).payload)
        except Exception:  # It holds something that cannot travel.
            error = RuntimeError("".join(traceback.format_exception_only(error)).strip())
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_cause, (self._error, self._text)


def _with_cause(error: BaseException, text: str) -> BaseException:
    error.__cause__ = RemoteTraceback(text)
    return error.with_traceback(None)

"""Turns objects into bytes for another process, and back.

This is cloudpickle, so that what was written in a cell can travel, with these additions:

- Images and data arrays are left out, as blobs that the receiver may have already.
- A cell's source goes with its code, for tracebacks and for checkpoints' fingerprints.
- A class goes back to where it came from by reference. By value, cloudpickle would replace the
  original's methods with copies.
- A class comes to a worker under a *scope*, such as its run. Each scope has its own copy, so that
  sending it again with other globals changes no run that has it already.
- A user's own module must be the same at both ends.
"""

from __future__ import annotations

import enum
import io
import linecache
import marshal
import pickle
import secrets
import sys
import traceback
import types
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import cloudpickle
import numpy as np

from nbkit.base import checks, pickling
from nbkit.batches import Arrays
from nbkit.batches.layout import leaves
from nbkit.cluster.protocol import own_modules
from nbkit.cluster.protocol.blobs import Payload
from nbkit.cluster.protocol.messages import PROCESS
from nbkit.cluster.protocol.store import BlobStore
from nbkit.images import ImageSet, digests, origins, parts, stores
from nbkit.run import Run

_Mark = tuple[str, str]
"""The process that defined a class, and that process's id for it."""
_marks: weakref.WeakKeyDictionary[type, _Mark] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[tuple[_Mark, str], type] = weakref.WeakValueDictionary()
"""By mark and scope. A class that this process defined has the empty scope."""
_STORE = object()


class UnsendableError(TypeError):
    """A value cannot be pickled."""


class Reference:
    """A handle on an object in the receiver, which arrives as that object."""

    _key: str


def _empty_class(mark: _Mark, scope: str, name: str, bases: Any, meta: type, module: str) -> type:
    """Return a scope's copy of a class. Unpickling then sets its members."""
    if (known := _classes.get((mark, scope))) is not None:
        return known
    made = types.new_class(
        name, bases, {"metaclass": meta}, lambda ns: ns.update(__module__=module)
    )
    return _classes.setdefault((mark, scope), made)


def _is_in_store(value: Any) -> bool:
    return isinstance(parts.whole_of(value), stores.Store)


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, receiver: str, known: Mapping[str, object], scope: str
    ) -> None:
        super().__init__(file, protocol=5)
        self.payload = Payload()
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
            process, class_id = _marks.get(value, (None, ""))
            return ("class", class_id) if process == self._receiver else None
        if _is_in_store(value):
            return "blob", self.payload.add_chunks(value)
        if isinstance(value, origins.EncodedFile):
            return "blob", self.payload.add_file(value)
        if isinstance(value, origins.Decoded):
            return "decoded", self.payload.add_array(value.array)
        if isinstance(value, np.ndarray) and id(value) in self._data:
            return "blob", self.payload.add_array(value)
        return ("known", value._key) if isinstance(value, Reference) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Run):
            raise TypeError("a Run stays in its notebook (a callback can use its moment)")
        if isinstance(value, Arrays):
            self._data |= set(map(id, leaves((value.x, value.y)).values()))
        elif isinstance(value, ImageSet):
            # Their keys are hashes. Only together are those of small wells worth storing.
            found = {entry.origin for entry in value.entries}
            digests.of_origins([one for one in found if _is_in_store(one)])
            entries = [tuple(vars(entry).values()) for entry in value.entries]
            names = "mode", "skipped", "axes", "as_planes", "strict", "targets", "lineage"
            rest = {name: getattr(value, name) for name in names}
            return BlobStore.images, (_STORE, entries, value.cache.budget, rest)
        elif isinstance(value, type | FunctionType):
            return self._reduce_code(value)
        elif isinstance(value, ModuleType) and not own_modules.travels_whole(value):
            return self._reference(value, "")
        elif isinstance(value, CodeType):  # cloudpickle would drop the name of its file.
            if not value.co_filename.startswith(checks.PACKAGE):
                self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        return pickling.reduced_for_torch(value) or super().reducer_override(value)

    def _reduce_code(self, value: type | FunctionType) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return self._reference(sys.modules.get(value.__module__), value.__qualname__)
        if not isinstance(value, type) or value.__module__ == "builtins":
            return reduced
        mark = self.marks[value] = _marks.setdefault(value, (PROCESS, secrets.token_hex(8)))
        if mark[0] == PROCESS:
            _classes[mark, ""] = value
        if isinstance(value, enum.EnumType):  # Its members are made with it, so scopes share it.
            return reduced
        # Pickle's protocol: a constructor and its arguments, then the state and what sets that.
        bases = vars(value).get("__orig_bases__", value.__bases__)
        arguments = mark, self._scope, value.__name__, bases, type(value), value.__module__
        return _empty_class, arguments, *reduced[2:]

    def _reference(self, module: ModuleType | None, name: str) -> Any:
        """Have the worker check a user's own module. An answer's request has been checked."""
        if self._receiver or module is None or (digest := own_modules.digest(module)) is None:
            return NotImplemented
        return own_modules.find, (module.__name__, digest, name)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, pickled: bytes, known: Mapping[str, object], store: BlobStore | None
    ) -> None:
        super().__init__(io.BytesIO(pickled))
        self._known, self._store = known, store

    def persistent_load(self, given: tuple[str, str]) -> Any:
        kind, name = given
        if kind == "known":
            return self._known[name]
        if kind == "class":
            return _classes[(PROCESS, name), ""]
        assert self._store is not None
        if kind == "store":
            return self._store
        return self._store.decoded(name) if kind == "decoded" else self._store[name]


def pack(
    value: Any, receiver: str = "", known: Mapping[str, object] | None = None, scope: str = ""
) -> Payload:
    """Pickle a value for `receiver`, a client's PROCESS, which has `known` under the same names."""
    file = io.BytesIO()
    pickler = _Pickler(file, receiver, known or {}, scope)
    try:
        pickler.dump(value)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise UnsendableError(str(error)) from error
    pickler.dump((dict(pickler.marks), pickler.sources))
    pickler.payload.pickled = file.getvalue()
    return pickler.payload


def unpack(
    pickled: bytes, known: Mapping[str, object] | None = None, store: BlobStore | None = None
) -> Any:
    unpickler = _Unpickler(pickled, {} if known is None else known, store)
    value = unpickler.load()
    marks, sources = unpickler.load()
    _marks.update(marks)
    for name, lines in sources.items():
        if lines:  # With no time of change, linecache never looks for the file.
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return value


@contextmanager
def naming_unsendable(arguments: Mapping[str, object]) -> Iterator[None]:
    """If something cannot be pickled meanwhile, raise an error that names the argument at fault."""
    try:
        yield
    except UnsendableError as error:
        at_fault = "An argument"
        for name, value in arguments.items():
            try:
                pack(value)
            except UnsendableError:
                at_fault = name
                break
        raise TypeError(
            f"{at_fault} cannot be sent to a worker: {error}. A function or class takes along the "
            "global variables that it uses, so open a file or make a lock inside the function."
        ) from error


class RemoteTraceback(Exception):
    """The cause of an error that was raised in another process."""


class _Raised:
    def __init__(self, error: BaseException, text: str) -> None:
        self._arguments = error, text

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_cause, self._arguments


def with_traceback(error: BaseException, where: str) -> BaseException:
    """Return a stand-in that is unpickled as `error`, with its traceback's text as the cause."""
    text = f"on {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        unpack(pack(error, PROCESS).pickled)
    except Exception:  # It holds something that cannot travel.
        error = RuntimeError("".join(traceback.format_exception_only(error)).strip())
    return cast(BaseException, _Raised(error, text))


def _with_cause(error: BaseException, text: str) -> BaseException:
    error.__cause__ = RemoteTraceback(text)
    return error.with_traceback(None)

"""What a batch consists of: some arrays, called fields, and the tuples and dicts around them.

Inside nbkit a batch is a flat tuple with one array for each field. It is nested again only where
it is handed to a user's code.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Array, Shape
from nbkit.backend.buffer import aligned

BatchArrays = tuple[np.ndarray, ...]
"""A batch as it is stored: one array for each field."""
Path = tuple[Any, ...]
"""The keys and the positions that lead to an array in nested tuples and dicts."""

LARGEST_EXACT = 2**24
"""float32 holds every whole number up to this."""


def leaves(tree: Any, path: Path = ()) -> dict[Path, Any]:
    """Return all that nested tuples and dicts hold, in order."""
    if not isinstance(tree, tuple | Mapping):
        return {path: tree}
    found = {}
    for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        found.update(leaves(item, (*path, key)))
    return found


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return tuples and dicts like those given, around a function's result for each leaf."""
    if isinstance(tree, Mapping):
        return container_like(tree, {key: mapped(function, item) for key, item in tree.items()})
    if isinstance(tree, tuple):
        return container_like(tree, [mapped(function, item) for item in tree])
    return function(tree)


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """Return tuples and dicts like those given, with the first of some values as their leaves."""
    rest = iter(values)
    return mapped(lambda _: next(rest), tree)


def container_like(container: Any, items: Any) -> Any:
    """Return other items in a named tuple, or a dict such as `BatchEncoding`, of the same class."""
    kind: Any = type(container)
    if isinstance(items, dict):
        return kind(items) if isinstance(container, UserDict | OrderedDict) else items
    return kind(*items) if hasattr(container, "_fields") else tuple(items)


def written(name: str, path: Path) -> str:
    """Return the code that reaches a leaf, such as `batch['image']`."""
    return name + "".join(f"[{key!r}]" for key in path)


class Form(NamedTuple):
    """How PyTorch gets a field, which is stored with its channels last.

    Without `has_channels`, the stored array has a last axis of 1 that the data did not have.
    """

    dtype: str = "float32"
    has_channels: bool = True

    @classmethod
    def of(cls, values: np.ndarray, has_channels: bool) -> Form:
        return cls("float32" if values.dtype.kind == "f" else values.dtype.name, has_channels)


class Field(NamedTuple):
    """One array of a batch. `shape` and `dtype` are those in which a sample of it is stored."""

    name: str
    shape: Shape
    form: Form = Form()
    dtype: str = "float32"
    """Or "int64", for the integer types that float32 cannot hold."""
    has_rows: bool = True
    """False if the first axis is not the samples', and `shape` is that of the whole array."""

    @classmethod
    def exact(cls, name: str, shape: Shape, form: Form, has_rows: bool = True) -> Field:
        """Return a field that is stored in a type which holds all of its values."""
        given = np.dtype(form.dtype)
        is_wide = given.kind in "iu" and given.itemsize > 2
        return cls(name, shape, form, "int64" if is_wide else "float32", has_rows)

    def batch_shape(self, rows: int) -> Shape:
        return (rows, *self.shape) if self.has_rows else self.shape

    def as_given(self, batch: Any) -> Any:
        """Return a stored batch as nbkit's own models get it: without an axis that was added."""
        return batch if self.form.has_channels else batch.reshape(batch.shape[:-1])

    def holds(self, values: np.ndarray) -> bool:
        """Return whether storing some values rounds no whole number."""
        if self.dtype == "int64" or values.dtype.kind not in "iu" or not values.size:
            return True
        return max(int(values.max()), -int(values.min())) <= LARGEST_EXACT

    def rounding_error(self, label: str) -> ValueError:
        return ValueError(
            f"{label} has whole numbers above {LARGEST_EXACT:,} in {self.name}, which float32 "
            "cannot hold exactly, and nbkit's own models and the targets of loss= are float32. "
            "Number them from 0, as np.unique(ids, return_inverse=True) does."
        )

    def __str__(self) -> str:
        shape = self.shape if self.form.has_channels else self.shape[:-1]
        return f"{self.name}: {self.form.dtype} {shape}"


def pack(shapes: Sequence[Shape], fields: Sequence[Field] = ()) -> tuple[list[slice], int]:
    """Return where arrays lie when they share a buffer, and the buffer's length, in elements.

    An element of a field that is int64 takes two.
    """
    places, end = [], 0
    for shape, field in itertools.zip_longest(shapes, fields):
        start = aligned(end)
        end = start + math.prod(shape) * (2 if field and field.dtype == "int64" else 1)
        places.append(slice(start, end))
    return places, end


def split(flat: Array, shapes: Sequence[Shape], fields: Sequence[Field] = ()) -> list[Array]:
    """Return views of the arrays that share a buffer. For `fields`, the buffer is float32."""
    parts = [flat[place] for place in pack(shapes, fields)[0]]
    for index, field in enumerate(fields):
        if field.dtype != "float32":
            parts[index] = parts[index].view(field.dtype)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclass(frozen=True)
class BatchLayout:
    """The fields of some data's batches. `tree` and `inputs` hold positions among `fields`."""

    fields: tuple[Field, ...]
    tree: Any = (0, 1)
    """What a step function gets."""
    inputs: Any = 0
    """The x of a batch that is (x, y), where y is the last field. Otherwise None."""
    varies: bool = False
    """Whether each batch has shapes of its own, of which the fields' are one example."""

    @classmethod
    def of(
        cls, sample: Any, is_pair: bool, field: Callable[[str, Path, Any], Field]
    ) -> BatchLayout:
        """Return the layout of a sample. `field` is given each leaf's name, path and value."""
        tree, fields = with_leaves(sample, itertools.count()), []
        for path, leaf in leaves(sample).items():
            name = written("xy"[path[0]], path[1:]) if is_pair else written("batch", path)
            fields.append(field(name, path, leaf))
        return cls(tuple(fields), tree, tree[0] if is_pair else None)

    @property
    def has_target(self) -> bool:
        """Whether a batch is (x, y) with one array as y, which is what `loss=` needs."""
        return self.inputs is not None

    @property
    def is_plain(self) -> bool:
        """Whether a batch is one array of inputs and one of targets."""
        return isinstance(self.inputs, int) and self.fields[0].has_rows

    def batch(self, arrays: Sequence[Any]) -> Any:
        """Return one array or tensor for each field, nested as the data gave them."""
        return mapped(arrays.__getitem__, self.tree)

    def arguments(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the keyword arguments that x gives to `forward`."""
        x = mapped(arrays.__getitem__, self.inputs)
        if isinstance(x, Mapping):
            return (), dict(x)
        return tuple(x) if isinstance(x, tuple) else (x,), {}

    def shapes(self, rows: int) -> list[Shape]:
        return [field.batch_shape(rows) for field in self.fields]

    def rows_in(self, arrays: Sequence[Any], default: int) -> int:
        """Return the number of samples in a batch, or `default` if no field has a row for each."""
        pairs = zip(self.fields, arrays, strict=True)
        return next((len(array) for field, array in pairs if field.has_rows), default)

    def size(self, shapes: Sequence[Shape]) -> int:
        """Return the length of the float32 buffer that holds a batch of these shapes."""
        return pack(shapes, self.fields)[1]

    def split(self, flat: Array, shapes: Sequence[Shape]) -> list[Array]:
        return split(flat, shapes, self.fields)

    def empty(self, rows: int) -> BatchArrays:
        return tuple(np.empty(field.batch_shape(rows), field.dtype) for field in self.fields)

    def with_floats(self, positions: Iterable[int]) -> BatchLayout:
        """Return a layout in which some of the fields are stored as float32."""
        fields = list(self.fields)
        for position in positions:
            fields[position] = fields[position]._replace(dtype="float32")
        return replace(self, fields=tuple(fields))

    def listed(self) -> str:
        return f"[{', '.join(map(str, self.fields))}]"

    def __str__(self) -> str:
        if self.is_plain:
            return " → ".join(str(field.shape) for field in self.fields)
        return self.listed()

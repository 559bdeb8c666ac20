"""Turns what a `Dataset` or a `collate_fn` gives into arrays, and those into a batch's fields."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.batches.layout import (
    BatchLayout,
    Field,
    Form,
    Path,
    container_like,
    leaves,
    mapped,
    written,
)

_NUMBERS = np.generic, int, float


def as_arrays(item: Any, label: str, path: Path = ()) -> Any:
    """Return a sample or a batch as tuples and dicts of arrays. `label` is the code that gave it.

    A list becomes a tuple, unless it holds numbers and is inside something else.
    """
    torch = sys.modules["torch"]
    if isinstance(item, torch.Tensor):
        item = item.detach().cpu()
        return np.array((item.float() if item.dtype == torch.bfloat16 else item).numpy())
    if isinstance(item, Mapping):
        return container_like(item, {k: as_arrays(v, label, (*path, k)) for k, v in item.items()})
    if isinstance(item, tuple | list) and not (path and _is_list_of_numbers(item)):
        return container_like(item, [as_arrays(v, label, (*path, i)) for i, v in enumerate(item)])
    is_array = isinstance(item, (np.ndarray, list, *_NUMBERS))
    if is_array and (array := np.array(item)).dtype.kind in "buif":
        return array
    raise TypeError(
        f"{written(label, path)} is a {type(item).__name__}, but a batch holds only tensors, "
        "arrays and numbers, in tuples and dicts. Leave it out, or convert it in __getitem__, in a "
        "last transform or in a DataLoader's collate_fn."
    )


def _is_list_of_numbers(item: Any) -> bool:
    """Return whether a value is a list of numbers, or of such lists that are equally long."""
    if not isinstance(item, list):
        return False
    if item and all(map(_is_list_of_numbers, item)):
        return len({np.shape(inner) for inner in item}) == 1
    return all(isinstance(inner, _NUMBERS) for inner in item)


def layout_of(batch: Any, rowless: Sequence[Path] = ()) -> BatchLayout:
    """Return the layout of a batch in PyTorch's order. The `rowless` arrays have no sample axis."""
    arrays = leaves(batch)
    if list(arrays) in ([()], [(0,)]) and isinstance(batch, np.ndarray | tuple) and not rowless:
        (x,) = arrays.values()  # The inputs are their own targets.
        return replace(layout_of((x, x)), tree=mapped(lambda _: 0, batch))
    is_pair = isinstance(batch, tuple) and len(batch) == 2 and (1,) in arrays
    is_pair = is_pair and (1,) not in rowless and len(arrays) > 1
    first = next(iter(arrays.values()))

    def field(name: str, path: Path, values: np.ndarray) -> Field:
        if path in rowless:
            return Field.exact(name, (*values.shape, 1), Form.of(values, False), has_rows=False)
        rank, is_float = values.ndim - 1, values.dtype.kind == "f"
        has_channels = rank in (3, 4)
        if name == "x":
            has_channels = rank > 0
        elif name == "y" and (is_float or (0,) in arrays):
            is_map = values.shape[1:] == first.shape[2:] and (rank > 1 or not is_float)
            has_channels = rank > 0 and not is_map
        form = Form.of(values, has_channels)
        return Field.exact(name, channels_last(values, form).shape[1:], form)

    return BatchLayout.of(batch, is_pair, field)


def with_token_targets(layout: BatchLayout) -> BatchLayout:
    """Return a layout in which a y with an integer for each integer of x has no channels.

    Such a y holds a class for each place in a sequence, and is not one vector.
    """
    x, *_, y = layout.fields
    is_whole = "float32" not in (x.form.dtype, y.form.dtype)
    if is_whole and len(y.shape) == 1 and y.form.has_channels and x.shape[:1] == y.shape:
        y = y._replace(shape=(*y.shape, 1), form=y.form._replace(has_channels=False))
    return replace(layout, fields=(*layout.fields[:-1], y))


def channels_last(batch: np.ndarray, form: Form) -> np.ndarray:
    return np.moveaxis(batch, 1, -1) if form.has_channels else batch[..., None]

"""Nested tensors, containers and numbers as JSON and bytes, which need no pickle to come back."""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nbkit.interop.torch import undo

OTHER = ("other",)
"""Stands for what cannot be stored, and so is left as it is."""
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}


def in_memory_order(tensor: torch.Tensor) -> list[int]:
    """Return a tensor's axes from the longest stride to the shortest."""
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a view of a tensor on the CPU. NumPy has no bfloat16, and gets its bits as uint16."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def copy_from_array(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Fill a tensor with what `as_array` gave."""
    values = torch.tensor(array)
    tensor.copy_(values.view(torch.bfloat16) if tensor.dtype == torch.bfloat16 else values)


def _is_entered(value: Any, has_parameters: bool) -> bool:
    """Return whether an object's attributes are described."""
    return undo.is_helper(value) or (has_parameters and isinstance(value, torch.optim.Optimizer))


def described(value: Any, places: Mapping[int, int] = {}, outer: tuple[int, ...] = ()) -> Any:
    """Return a value as nested tuples of JSON's types and bytes.

    `places` gives, by their ids, the numbers that stand for an optimizer's parameters.
    """

    def inner(item: Any) -> Any:
        return described(item, places, (*outer, id(value)))

    if value is None or type(value) in (bool, int, str):
        return value
    if id(value) in places:
        return "parameter", places[id(value)]
    if id(value) in outer or isinstance(value, torch.nn.Parameter):
        return OTHER
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, float | bytes):
        return ("float", value.hex()) if isinstance(value, float) else ("bytes", value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        data = flat.view(torch.uint8).numpy().tobytes()
        # A fused optimizer needs its state laid out like the parameters.
        layout = [tuple(in_memory_order(value))] if places else []
        return "tensor", str(value.dtype).removeprefix("torch."), tuple(value.shape), data, *layout
    if isinstance(value, dict):
        return "dict", *((inner(key), inner(item)) for key, item in value.items())
    for name, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return name, *map(inner, value)
    if (state := undo.generator_state(value)) is not None:
        return "generator", described(state)
    return ("object", inner(vars(value))) if _is_entered(value, bool(places)) else OTHER


def restored(
    description: Any, present: Any, device: torch.device, parameters: Sequence[torch.Tensor] = ()
) -> Any:
    """Return the value that was described. Where it can be, that is `present`, overwritten."""

    def inner(part: Any, item: Any = None) -> Any:
        return restored(part, item, device, parameters)

    if not isinstance(description, tuple | list):
        return description
    kind, *parts = description
    value: Any
    if kind in ("float", "bytes"):
        return float.fromhex(parts[0]) if kind == "float" else parts[0]
    if kind == "parameter":
        return parameters[parts[0]]
    if kind in ("array", "scalar"):
        value = np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
        return value if kind == "array" else value[()]
    if kind == "tensor":
        value = _tensor(*parts).to(present.device if torch.is_tensor(present) else device)
        fits = type(present) is torch.Tensor and present.is_leaf and present.dtype == value.dtype
    elif kind == "dict":
        earlier = present if (fits := isinstance(present, dict)) else {}
        keys = [inner(key) for key, _ in parts]
        value = {k: inner(v, earlier.get(k)) for k, (_, v) in zip(keys, parts, strict=True)}
    elif kind in _SEQUENCES:
        fits = isinstance(present, _SEQUENCES[kind])
        items = [*(present if fits else ()), *[None] * len(parts)]
        value = _SEQUENCES[kind](map(inner, parts, items))
        if kind == "tuple":
            return type(present)(*value) if hasattr(present, "_fields") else value
    elif kind == "generator":
        value = restored(parts[0], None, torch.device("cpu"))
        if not (fits := undo.generator_state(present) is not None):
            return present
    else:
        if kind == "object" and _is_entered(present, bool(parameters)):
            inner(parts[0], vars(present))
        return present
    if fits:
        undo.overwrite(present, value)
    return present if fits else value


def _tensor(dtype: str, shape: Any, data: bytes, order: Any = None) -> torch.Tensor:
    flat = torch.empty(math.prod(shape), dtype=getattr(torch, dtype))
    flat.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    if order is None:
        return flat.reshape(shape)
    return torch.empty_permuted(shape, order, dtype=flat.dtype).copy_(flat.reshape(shape))


def has(kind: str, description: Any) -> bool:
    """Return whether a description holds a part of some kind, such as "tensor"."""
    if not isinstance(description, tuple) or not description:
        return False
    return description[0] == kind or any(has(kind, part) for part in description)


def packed(document: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return a dict of descriptions and a "version" as two arrays: its JSON, and its bytes."""
    data = bytearray()

    def place(chunk: bytes) -> dict[str, int]:
        data.extend(chunk)
        return {"start": len(data) - len(chunk), "stop": len(data)}

    text = json.dumps(document, default=place, separators=(",", ":"))
    return np.frombuffer(text.encode(), np.uint8), np.frombuffer(data, np.uint8)


def unpacked(text: np.ndarray, data: np.ndarray, newest: int) -> dict[str, Any]:
    """Return what was `packed`, or raise if its version is beyond the `newest` that is known."""
    document = json.loads(
        text.tobytes(),
        object_hook=lambda d: data[d["start"] : d["stop"]].tobytes() if "start" in d else d,
    )
    if document["version"] > newest:
        raise ValueError("Its state was saved by a newer nbkit. Update nbkit.")
    return document

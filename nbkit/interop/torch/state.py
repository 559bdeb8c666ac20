"""A PyTorch module's state outside its parameters and its buffers of fixed shape, as arrays.

That is its submodules' modes, their extra state, the tensors that `state_dict` leaves out, and
whatever else `forward` has changed. The arrays go wherever the weights go.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nbkit.interop.torch import tree, undo
from nbkit.interop.torch.values import OTHER, described, has, packed, restored, unpacked
from nbkit.nn.layer_base import BYTES, MODES, VALUES

VERSION = 1
_EXTRA = "_extra_state"

Modules = Mapping[str, torch.nn.Module]
Described = dict[tuple[str, str], Any]
"""Values by their submodule's path and their name."""


def _values(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    yield from undo.buffers_of(module).items()
    yield from (item for item in vars(module).items() if item[0] not in undo.BOOKKEEPING)
    if undo.has_extra_state(module):
        yield _EXTRA, module.get_extra_state()


def _computed_by_hooks(module: torch.nn.Module) -> set[str | None]:
    """Return the attributes that `weight_norm` or `spectral_norm` makes anew for each call."""
    return {getattr(hook, "name", None) for hook in vars(module)["_forward_pre_hooks"].values()}


def _assign(module: torch.nn.Module, name: str, value: Any, device: torch.device) -> None:
    if name == _EXTRA:
        module.set_extra_state(restored(value, module.get_extra_state(), device))
    elif name not in undo.BOOKKEEPING and not name.startswith("__"):
        holder = undo.buffers_of(module) if name in undo.buffers_of(module) else vars(module)
        holder[name] = restored(value, holder.get(name), device)


def check_extra_state(module: torch.nn.Module) -> None:
    for path, inner in module.named_modules():
        if undo.has_extra_state(inner) and has("other", described(inner.get_extra_state())):
            raise TypeError(
                f"get_extra_state of {path or type(inner).__name__} gives something that a "
                "checkpoint cannot hold. Return tensors, arrays, numbers and text, or lists and "
                "dicts of them."
            )


class ModuleState:
    """Reads and writes the state of a module and of its `losses`, which start as they are now."""

    def __init__(self, module: torch.nn.Module, losses: Modules | None = None) -> None:
        self._module, self._own = module, dict(module.named_modules())
        self._modules = self._own | {
            f"loss {name}:{path}": inner
            for name, loss in (losses or {}).items()
            for path, inner in loss.named_modules()
        }
        tensors = tree.tensors(module)
        self._fixed = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        self._start = self._described()

    def is_fixed(self, key: str, value: Any) -> bool:
        """Return whether a value is stored among the weights, under its key in `state_dict`."""
        return torch.is_tensor(value) and self._fixed.get(key) == (value.shape, value.dtype)

    def _described(self) -> Described:
        return {
            (path, name): described(value)
            for path, inner in self._modules.items()
            for name, value in _values(inner)
            if not self.is_fixed(f"{path}.{name}".lstrip("."), value)
        }

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the state. Tensors that are constant count too, as they may be drawn at random."""
        listed: dict[str, Any] = {"version": VERSION, "changed": [], "constant": []}
        for (path, name), value in self._described().items():
            is_buffer = name in undo.buffers_of(self._modules[path])
            is_empty = is_buffer and value is None
            if value != self._start.get((path, name), OTHER) or name == _EXTRA or is_empty:
                listed["changed"].append((path, name, is_buffer, value))
            elif path in self._own and (has("tensor", value) or has("array", value)):
                if name in _computed_by_hooks(self._own[path]):
                    continue
                listed["constant"].append((path, name, is_buffer, value))
        text, data = packed(listed)
        return {MODES: np.array(undo.modes_of(self._module)), VALUES: text, BYTES: data}

    def load(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> set[str]:
        """Apply what `arrays` gave, and return the keys of the values that it had.

        A constant is left alone if the module was made with another size of it.
        """
        if MODES in arrays and len(modes := arrays[MODES].tolist()) == len(self._own):
            undo.set_modes(self._module, modes)
        if VALUES not in arrays:
            return set()
        listed, start = unpacked(arrays[VALUES], arrays[BYTES], VERSION), self._start
        fitting = [
            e
            for e in listed["constant"]
            if _without_bytes(e[3]) == _without_bytes(start.get((*e[:2],)))
        ]
        entries = [entry for entry in listed["changed"] + fitting if entry[0] in self._modules]
        for path, name, is_buffer, value in entries:
            if is_buffer and not hasattr(self._modules[path], name):
                self._modules[path].register_buffer(name, None)
            _assign(self._modules[path], name, value, device)
        return {f"{path}.{name}".lstrip(".") for path, name, *_ in entries}


def _without_bytes(value: Any) -> Any:
    """Return a description without the contents of its arrays."""
    if isinstance(value, tuple | list):
        return [_without_bytes(part) for part in value]
    return None if isinstance(value, bytes) else value

"""Undoes what running a PyTorch module has done to it, as after validating or a failed step."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from nbkit.base import code

BOOKKEEPING = frozenset(vars(torch.nn.Module()))
"""The attributes that every module has."""
_IMMUTABLE = {bool, int, float, str, type(None)}
_MOST_ITEMS = 256
"""In a longer list or dict, such as a log, the items are taken not to change in place."""


def is_helper(value: Any) -> bool:
    """Return whether a value is an object of the user's own class, other than a module."""
    is_object = hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module | type)
    return is_object and not code.is_installed(type(value))


def generator_state(value: Any) -> Any:
    """Return the state of a random number generator, or None for any other value."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def overwrite(target: Any, contents: Any) -> None:
    """Give a container, an array or a generator other contents, for all that refer to it."""
    if isinstance(target, torch.Tensor):
        target.data = contents.clone()
    elif isinstance(target, np.ndarray):
        target[...] = contents
    elif isinstance(target, dict | set):
        target.clear()
        target.update(contents)
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(contents)
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = contents
    else:
        getattr(target, "setstate" if type(target) is random.Random else "set_state")(contents)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict of a module's own buffers, in which some may be None."""
    return vars(module)["_buffers"]


def has_extra_state(module: torch.nn.Module) -> bool:
    return type(module).get_extra_state is not torch.nn.Module.get_extra_state


def modes_of(module: torch.nn.Module) -> list[bool]:
    return [inner.training for inner in module.modules()]


def set_modes(module: torch.nn.Module, modes: Iterable[bool]) -> None:
    """Put each submodule in its mode through its `train`, which may do more than set a flag."""
    for inner, training in zip(list(module.modules()), modes, strict=True):
        if inner.training != training:
            inner.train(training)
            inner.training = training


class Undo:
    """The attributes and the buffers of some modules as they are now, and some parameters.

    `others` are further containers, which are kept with what they hold.
    """

    def __init__(
        self,
        modules: Iterable[torch.nn.Module],
        parameters: Iterable[torch.Tensor] = (),
        others: Iterable[Any] = (),
    ) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._parameters = [(p, p.data, p.data.clone()) for p in parameters]
        for value in others:
            self._save(value)
        for module in modules:
            attributes = vars(module)
            self._saved[id(attributes)] = attributes, attributes.copy()
            self._save(buffers_of(module))
            for name in attributes.keys() - BOOKKEEPING:
                # Every step comes here, and most attributes are numbers or tuples of them.
                kind = type(value := attributes[name])
                if kind not in _IMMUTABLE and not (
                    kind is tuple and _IMMUTABLE.issuperset(map(type, value))
                ):
                    self._save(value)

    def _save(self, value: Any) -> None:
        if type(value) in _IMMUTABLE or id(value) in self._saved:
            return
        items: Any = ()
        if isinstance(value, tuple):
            items = value
        elif isinstance(value, dict):
            self._saved[id(value)], items = (value, dict(value)), value.values()
        elif isinstance(value, list | deque | set):
            self._saved[id(value)], items = (value, list(value)), value
        elif isinstance(value, torch.Tensor):
            if value.is_leaf and not isinstance(value, torch.nn.Parameter):
                self._saved[id(value)] = value, value.detach().clone()
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._saved[id(value)] = value, value.copy()
        elif (state := generator_state(value)) is not None:
            self._saved[id(value)] = value, state
        elif is_helper(value):
            items = [vars(value)]
        for item in items if len(items) <= _MOST_ITEMS else ():
            self._save(item)

    def restore(self) -> None:
        for target, contents in self._saved.values():
            overwrite(target, contents)
        for parameter, memory, values in self._parameters:
            parameter.data = memory.copy_(values)

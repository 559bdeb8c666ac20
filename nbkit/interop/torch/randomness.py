"""Gives PyTorch's random operations a generator of their own, in one thread.

PyTorch's default generator belongs to the whole process. Seeding it for a step would spoil a cell
that draws numbers meanwhile, and that cell would spoil the step.
"""

from __future__ import annotations

import functools
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_replacing = threading.RLock()


@functools.cache
def _with_generator(op: Any) -> Any:
    """Return the overload that is an operation with the argument `generator`, or None."""
    wanted = {argument.name for argument in op._schema.arguments} | {"generator"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    fitting = (o for o in (op, *overloads) if {a.name for a in o._schema.arguments} == wanted)
    return next(fitting, None)


def draws_numbers(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def default_generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index or 0] if is_gpu else torch.default_generator


def python_states() -> tuple[Any, ...]:
    """Return the states of the global generators of `random` and NumPy, in a form that compares."""
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, np.asarray(keys).tolist(), *rest)


@contextmanager
def seeded_python(seed: int) -> Iterator[None]:
    """Seed the global generators of `random` and NumPy meanwhile, and then put them back."""
    with _replacing:
        before = python_states()
        try:
            random.seed(seed)
            np.random.seed(divmod(seed, 2**32))
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])


class Seeded(TorchDispatchMode):
    """Within this context, the thread's random numbers depend on `seed` alone."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._generators = seed, dict[torch.device, torch.Generator]()
        self.draws = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, `torch.compile` gives up for good on any code that it meets in here."""
        return True

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    @contextmanager
    def as_default(self, device: torch.device) -> Iterator[None]:
        """Put the numbers in the default generator for a while, for code that takes no other."""
        own, default = self._generator(device), default_generator(device)
        with _replacing:
            before = default.get_state()
            default.set_state(own.get_state())
            try:
                yield
            finally:
                own.set_state(default.get_state())
                default.set_state(before)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws_numbers(op, args, kwargs):
            return op(*args, **kwargs)
        self.draws += 1
        like = next((value.device for value in args if isinstance(value, torch.Tensor)), "cpu")
        device = torch.device(kwargs.get("device") or like)
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return op(*args, **kwargs)
        if (overload := _with_generator(op)) is not None:
            return overload(*args, **kwargs | {"generator": self._generator(device)})
        with self.as_default(device):
            return op(*args, **kwargs)

"""Gives PyTorch's random operations a generator of their own, in one thread.

PyTorch's default generator belongs to the whole process. Seeding it for a step would spoil a cell
that draws numbers meanwhile, and that cell would spoil the step.

A `TorchDispatchMode` would call Python for every operation, which costs a small GAN a sixth of its
time. So the random operations alone get a kernel here, under a dispatch key that PyTorch leaves to
other packages. It has no effect on a thread that has not turned the key on.
"""

from __future__ import annotations

import functools
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch._guards import CompileContext

_KEY_NAME = "DeferredInit"
_KEY: Any = getattr(torch._C, "_parse_dispatch_key")(_KEY_NAME)  # noqa: B009
_KEYS = torch._C.DispatchKeySet(_KEY)
_replacing, _registering = threading.RLock(), threading.Lock()
_libraries: dict[str, torch.library.Library] = {}
"""By namespace. Their kernels last as long as they do."""
_examined: set[str] = set()


class _Active(threading.local):
    seeded: Seeded | None = None


_active = _Active()


@functools.lru_cache(1)
def _register_kernels(modules: int) -> None:
    """Cover the random operations that exist now. Each newly imported module may bring more."""
    with _registering:
        if not _libraries:
            _libraries["_"] = torch.library.Library("_", "IMPL")
            _libraries["_"].fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        for name in set(torch._C._dispatch_get_all_op_names()) - _examined:
            _examined.add(name)
            namespace, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            overloads = getattr(getattr(torch.ops, namespace), packet, None)
            op = getattr(overloads, overload or "default", None)
            if op is None or torch.Tag.nondeterministic_seeded not in op.tags:
                continue
            # A composite, such as dropout, draws through the operations that it is made of.
            if not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                if namespace not in _libraries:
                    _libraries[namespace] = torch.library.Library(namespace, "IMPL")
                _libraries[namespace].impl(op, functools.partial(_kernel, op), _KEY_NAME)


@torch.compiler.disable
def _kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        # What `torch.compile` draws while it compiles is no part of a step.
        seeded = None if CompileContext.try_get() else _active.seeded
        if seeded is None or not draws_numbers(op, args, kwargs):
            return op(*args, **kwargs)
        return seeded._draw(op, args, kwargs)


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


class Seeded:
    """Within this context, the thread's random numbers depend on `seed` alone."""

    def __init__(self, seed: int) -> None:
        self._seed, self._generators = seed, dict[torch.device, torch.Generator]()
        self.draws = 0

    def __enter__(self) -> Self:
        _register_kernels(len(sys.modules))
        self._exits = exits = ExitStack()
        exits.callback(setattr, _active, "seeded", _active.seeded)
        _active.seeded = self
        exits.enter_context(torch._C._IncludeDispatchKeyGuard(_KEY))
        # On a GPU, the backward pass would otherwise run on another thread.
        exits.enter_context(torch.autograd.set_multithreading_enabled(False))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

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

    def _draw(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.draws += 1
        like = next((value.device for value in args if isinstance(value, torch.Tensor)), "cpu")
        device = torch.device(kwargs.get("device") or like)
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return op(*args, **kwargs)
        if (overload := _with_generator(op)) is not None:
            return overload(*args, **kwargs | {"generator": self._generator(device)})
        with self.as_default(device):
            return op(*args, **kwargs)

"""Calls a PyTorch module on nbkit's batches, which have their channels last."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from nbkit.backend import Device
from nbkit.base import openmp
from nbkit.batches.layout import Form
from nbkit.interop.torch.copying import bypass_compiler, copied
from nbkit.interop.torch.randomness import Seeded, seeded_python
from nbkit.interop.torch.undo import Undo, modes_of, set_modes

T = TypeVar("T")


@dataclass
class Habits:
    """What a module and its loss have been seen to do."""

    draws: str = "nowhere"
    """Where a training step takes PyTorch's random numbers: "forward", "backward" or "nowhere"."""
    draws_in_python: bool = False
    """Whether it takes numbers from the global generators of `random` or NumPy."""
    changes_parameters: bool = False
    """Whether a training step's `forward` writes to parameters."""
    differentiates: bool = False
    """Whether it takes gradients even in evaluation, as for a gradient penalty."""
    has_output: bool = True
    """Whether the batches are `(x, y)`, and it gives a prediction for their x."""
    has_classes_last: bool = False
    """Whether its logits are along the last axis, as a language model's, and not the second."""
    weighs_classes: bool = False
    """Whether the loss holds a cross-entropy that divides by its targets' class weights."""
    ignored_values: dict[str, dict[str, float]] = field(default_factory=dict)
    """The `ignoring.ignored_values` of each of the user's losses, by its name."""


def has_statistics(module: torch.nn.Module) -> bool:
    """Return whether a module keeps running statistics, as a batch normalisation does."""
    return bool(vars(module).get("track_running_stats"))


def prediction_of(output: Any) -> torch.Tensor:
    """Return a module's output, or the first of a tuple or a dict of them."""
    first = output
    while isinstance(first, tuple | list | Mapping) and first:
        first = next(iter(first.values() if isinstance(first, Mapping) else first))
    if not isinstance(first, torch.Tensor) or not first.ndim:
        raise TypeError(
            "The module must return a batch as a tensor, or a tuple or dict that starts with one, "
            f"but gave {repr(output)[:80]}."
        )
    return first


class Runner:
    """A module on a device. `forms` say how it and its loss get the inputs and the targets."""

    def __init__(
        self,
        module: Any,
        forms: tuple[Form, Form],
        device: Device | None = None,
        habits: Habits | None = None,
    ) -> None:
        self.gpu = device if device is not None and device.name.startswith("cuda") else None
        if self.gpu and not torch.cuda.is_available():
            raise RuntimeError(
                f"PyTorch {torch.__version__} cannot use the GPU. Install its CUDA build, or pass "
                "device='cpu'."
            )
        self.device = torch.device(self.gpu.name if self.gpu else "cpu")
        self.module, self.forms = module.to(self.device), forms
        self.is_training_here = False
        """Whether the thread that uses it also trains, and so should keep PyTorch's threads."""
        self.habits = habits or Habits()
        self.losses: dict[str, torch.nn.Module] = {}
        """Copies of the losses that are modules, by name. They may have state too."""
        self._modules = list(module.modules())
        self._is_channels_last = any(
            not p.is_contiguous() and p.movedim(1, -1).is_contiguous()
            for p in module.parameters()
            if p.ndim > 3
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        """On a GPU, work on nbkit's stream, and with deterministic algorithms if there are any."""
        with ExitStack() as stack:
            if self.gpu is not None:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                pointer = self.gpu.xp.cuda.get_current_stream().ptr
                stream = torch.cuda.ExternalStream(pointer, self.device)
                stream.wait_stream(torch.cuda.current_stream(self.device))
                stack.enter_context(torch.cuda.stream(stream))
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = False
                if not torch.are_deterministic_algorithms_enabled():
                    torch.use_deterministic_algorithms(True, warn_only=True)
                    stack.callback(torch.use_deterministic_algorithms, False)
            yield

    def own_loss(self, name: str, loss: torch.nn.Module) -> torch.nn.Module:
        """Return the copy of a loss that goes with this module."""
        if name not in self.losses:
            self.losses[name] = copied(loss).to(self.device)
            self._modules += self.losses[name].modules()
        return self.losses[name]

    def undo(self, with_parameters: bool) -> Undo:
        """Return what brings the module and its losses back to their present state."""
        return Undo(self._modules, self.module.parameters() if with_parameters else ())

    def python_numbers(self, seed: int) -> Any:
        """Return a context in which any numbers from `random` and NumPy follow from a seed."""
        return seeded_python(seed) if self.habits.draws_in_python else nullcontext()

    def evaluate(self, compute: Callable[[], T], seed: int = 0) -> T:
        """Call a function in evaluation mode, and leave the module to the bit as it was."""
        if not self.habits.differentiates:
            try:
                return self._evaluate(compute, seed, gradients=False)
            except RuntimeError as error:
                if not any(word in str(error) for word in ("require grad", "requires_grad")):
                    raise
        result = self._evaluate(compute, seed, gradients=True)
        self.habits.differentiates = True
        return result

    def _evaluate(self, compute: Callable[[], T], seed: int, gradients: bool) -> T:
        with self.active(), torch.no_grad():
            before, modes = self.undo(with_parameters=True), modes_of(self.module)
            try:
                with bypass_compiler(self.module), self.python_numbers(seed), Seeded(seed):
                    self.module.eval()
                    try:
                        with torch.set_grad_enabled(gradients):
                            return compute()
                    finally:
                        set_modes(self.module, modes)
            finally:
                before.restore()
                if not self.is_training_here:
                    openmp.release_threads()

    def tensor(self, batch: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(batch), device=self.device)

    def as_given(self, batch: torch.Tensor, form: Form) -> torch.Tensor:
        """Return a batch as a `DataLoader` would give it."""
        batch = batch.movedim(-1, 1) if form.has_channels else batch[..., 0]
        batch = batch.to(getattr(torch, form.dtype))
        return batch if self._is_channels_last else batch.contiguous()

    def __call__(self, x: torch.Tensor) -> Any:
        return self.module(self.as_given(x, self.forms[0]))

    def channels_last(self, output: Any, rank: int) -> torch.Tensor:
        """Return the prediction in an output. `rank` is that of the targets, with channels."""
        first = prediction_of(output).float()
        has_none = first.ndim == 1 or (first.ndim == rank - 1 and not self.forms[1].has_channels)
        return first[..., None] if has_none else first.movedim(self.channel_axis, -1)

    @property
    def channel_axis(self) -> int:
        """Of the module's prediction."""
        return -1 if self.habits.has_classes_last else 1

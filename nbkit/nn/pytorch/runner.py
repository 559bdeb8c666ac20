"""Calls a PyTorch module on nbkit's batches, which have their channels last."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from nbkit.backend import Device
from nbkit.base import openmp
from nbkit.data.source import Form
from nbkit.nn.pytorch.randomness import Seeded


def copied(module: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of a user's module on the CPU, with no gradients."""
    # What a forward or a weight norm left in an attribute has a history, which deepcopy refuses.
    held = (value for inner in module.modules() for value in vars(inner).values())
    memo = {id(t): t.detach().clone() for t in held if torch.is_tensor(t) and not t.is_leaf}
    result = copy.deepcopy(module, memo).cpu()
    result.zero_grad()
    return result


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

    def __init__(self, module: Any, forms: tuple[Form, Form], device: Device | None = None) -> None:
        self._gpu = device if device is not None and device.name.startswith("cuda") else None
        if self._gpu and not torch.cuda.is_available():
            raise RuntimeError(
                f"PyTorch {torch.__version__} cannot use the GPU. Install its CUDA build, or pass "
                "device='cpu'."
            )
        self.device = torch.device(self._gpu.name if self._gpu else "cpu")
        self.module, self.forms = module.to(self.device), forms
        self.is_training_here = False
        """Whether the thread that uses it also trains, and so should keep PyTorch's threads."""
        self._modes = [(inner, inner.training) for inner in module.modules()]
        self._buffers = [
            (inner, name)
            for inner in module.modules()
            for name, _ in inner.named_buffers(recurse=False)
        ]
        self._is_channels_last = any(
            not p.is_contiguous() and p.movedim(1, -1).is_contiguous()
            for p in module.parameters()
            if p.ndim > 3
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        """On a GPU, work on nbkit's stream, and with deterministic algorithms if there are any."""
        with ExitStack() as stack:
            if self._gpu is not None:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                pointer = self._gpu.xp.cuda.get_current_stream().ptr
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

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Compute in evaluation mode, with fixed random numbers, and leave the module as it was."""
        with self.active(), torch.no_grad():
            saved = self.save_buffers()
            try:
                self.module.eval()
                with Seeded(0):
                    yield
            finally:
                self.restore_buffers(saved)
                for inner, training in self._modes:
                    inner.training = training
                if not self.is_training_here:
                    openmp.release_threads()

    def save_buffers(self) -> list[torch.Tensor]:
        return [getattr(inner, name).detach().clone() for inner, name in self._buffers]

    def restore_buffers(self, saved: list[torch.Tensor]) -> None:
        for (inner, name), values in zip(self._buffers, saved, strict=True):
            getattr(inner, name).data = values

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
        return first[..., None] if has_none else first.movedim(1, -1)

"""PyTorch's batch normalisation, with the statistics of a batch that several ranks share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Statistics = Callable[[torch.Tensor, torch.Tensor, int], tuple[torch.Tensor, torch.Tensor, Any]]
"""Gives the whole batch's mean, variance and number of values a channel, from those of a part."""
_SIGNATURE = inspect.signature(functional.batch_norm)


def layers_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [m for m in module.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]


def pooled(parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the mean, variance and count of a whole, from a row of those three for each part."""
    means, variances = parts[:, :-1].chunk(2, dim=1)
    counts = parts[:, -1:].detach()
    shares = counts / counts.sum()
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0), counts.sum()


@contextmanager
def normalizing_by(statistics: Statistics, layers: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Have some layers use other statistics meanwhile, in place of their input's.

    A subclass keeps its own `forward`, as only the call of `batch_norm` within is replaced.
    """

    def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
        with _Replacing(statistics):
            return forward(*args, **kwargs)

    own = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(call, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del vars(layer)["forward"]
            vars(layer).update({"forward": forward} if forward else {})


class _Replacing(TorchFunctionMode):
    def __init__(self, statistics: Statistics) -> None:
        super().__init__()
        self._statistics = statistics

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is functional.batch_norm:
            (call := _SIGNATURE.bind(*args, **kwargs or {})).apply_defaults()
            if call.arguments["training"]:
                return self._normalized(call.arguments)
        return f(*args, **kwargs or {})

    def _normalized(self, given: dict[str, Any]) -> torch.Tensor:
        x = given["input"].float()
        variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)
        mean, variance, count = self._statistics(mean, variance, x.numel() // x.shape[1])
        if given["running_mean"] is not None:
            with torch.no_grad():
                unbiased = variance * count / (count - 1)
                for name, value in ("running_mean", mean), ("running_var", unbiased):
                    given[name].lerp_(value.to(given[name].dtype), given["momentum"])
        shape, scale = (-1, *[1] * (x.ndim - 2)), torch.rsqrt(variance + given["eps"])
        scale = scale if given["weight"] is None else scale * given["weight"]
        y = (x - mean.view(shape)) * scale.view(shape)
        return (y if given["bias"] is None else y + given["bias"].view(shape)).to(
            given["input"].dtype
        )

"""Layers that take out a mean and a variance, and then scale and shift each channel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.base.arguments import argument
from nbkit.functional.tensor import Tensor, node
from nbkit.graph.node import Node, ShapeError
from nbkit.graph.normalization import batch_norm, moments, normalize
from nbkit.graph.trace import current
from nbkit.nn.layer_base import Uniform
from nbkit.nn.layers.weighted import Weighted
from nbkit.nn.parameter import Parameter


class _Norm(Weighted):
    @property
    def bias(self) -> Parameter:
        """What is added to each channel."""
        return self._parameter("bias")

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Catch PyTorch's arguments, which include the number of channels."""
        others = args[1:] if "groups" in self._declared else args
        if others and isinstance(others[0], int) and others[0] > 1:
            raise ValueError(f"{type(self).__name__} infers the number of channels: leave it out.")

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, np.ndarray]:
        return {"weight": np.ones(shape[-1]), "bias": np.zeros(shape[-1])}

    def _operands(self, x: Any) -> tuple[Node, Node, Node]:
        self._check_channels(x)
        return node(x), node(self.weight), node(self.bias)


class BatchNorm(_Norm):
    """Normalises each channel, as `torch.nn.BatchNorm1d`, `BatchNorm2d` or `BatchNorm3d`.

    Training uses the whole batch's statistics, also where workers share the batch. Validation
    and prediction use their running means.

    Args:
        momentum: The weight of each batch in the running statistics.
        eps: Added to the variance.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> list(nk.BatchNorm().build((8, 8, 3)).params)
        ['weight', 'bias']
    """

    momentum: float = argument(default=0.1, above=0, at_most=1)
    eps: float = argument(default=1e-5, above=0)

    def make_untrained_params(self, shape: Shape) -> dict[str, Parameter]:
        batches = Parameter(0)
        batches.dtype = np.int64
        return {
            "running_mean": Parameter(np.zeros(shape[-1])),
            "running_var": Parameter(np.ones(shape[-1])),
            "num_batches_tracked": batches,
        }

    def forward(self, x: Any) -> Any:
        x, weight, bias = self._operands(x)
        old_mean, old_variance, batches = map(node, self.untrained_params.values())
        trace = current()
        is_held = trace is not None and trace.paths.get(id(self)) in trace.held
        momentum = self.momentum if self.training and not is_held else None
        y, *updated = batch_norm(x, weight, bias, (old_mean, old_variance), momentum, self.eps)
        if updated and trace is not None:
            trace.updates.update(
                zip(self.untrained_params.values(), [*updated, batches + 1], strict=True)
            )
        return Tensor(y)


class GroupNorm(_Norm):
    """Normalises each sample over its pixels and over groups of channels, as `torch.nn.GroupNorm`.

    It looks at the whole image, so `predict` cannot work in tiles.

    Args:
        groups: The number of groups, which divides the channels.
        eps: Added to the variance.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> list(nk.GroupNorm(2).build((8, 8, 6)).params)
        ['weight', 'bias']
    """

    groups: int = argument(at_least=1)
    eps: float = argument(default=1e-5, above=0, below=1)

    def forward(self, x: Any) -> Any:
        x, weight, bias = self._operands(x)
        if x.shape[-1] % self.groups:
            raise ShapeError(
                f"{self!r} needs a multiple of {self.groups} channels, but gets {x.shape[-1]}."
            )
        axes = range(1, len(x.shape) - 1)
        statistics = moments(x, axes, self.groups)
        return Tensor(normalize(x, weight, bias, statistics, axes, self.groups, self.eps))


class LayerNorm(_Norm):
    """Normalises each pixel or vector over its channels, as `torch.nn.LayerNorm(channels)`.

    Args:
        eps: Added to the variance. The number of channels is inferred.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.LayerNorm().build((2,))([3.0, 5.0]).round(3).tolist()
        [-1.0, 1.0]
    """

    eps: float = argument(default=1e-5, above=0, below=1, kw_only=True)

    def forward(self, x: Any) -> Any:
        x, weight, bias = self._operands(x)
        return Tensor(normalize(x, weight, bias, moments(x, (), 1), (), 1, self.eps))

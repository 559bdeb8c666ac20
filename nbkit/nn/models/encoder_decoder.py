"""Ready-made encoders and decoders. docs/reference/presets.md gives their exact expansion."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from nbkit.base import checks
from nbkit.base.arguments import to_json
from nbkit.graph.node import ShapeError
from nbkit.graph.spatial import PerAxis, one_or_each, per_axis
from nbkit.nn.layer import Layer
from nbkit.nn.layers.activations import LeakyReLU
from nbkit.nn.layers.containers import Parallel, Residual, Sequential, as_layers
from nbkit.nn.layers.convolution import Conv, ConvTranspose, Dense
from nbkit.nn.layers.normalization import BatchNorm
from nbkit.nn.layers.rearrange import Flatten, Reshape
from nbkit.nn.models.levels import per_level

SLOPE = 0.1
Width = int | tuple[int, ...]


def _width(label: str, entry: Any) -> Width:
    if isinstance(entry, tuple | list) and entry:
        return tuple(checks.integer(label, part, at_least=1) for part in entry)
    return checks.integer(label, entry, at_least=1)


def _conv(width: Width, stride: PerAxis = 1) -> Layer:
    if isinstance(width, int):
        return Conv(width, 3, stride)
    return Parallel(*(Conv(part, 3, stride, dilation=2**i) for i, part in enumerate(width)))


def _total(width: Width) -> int:
    return width if isinstance(width, int) else sum(width)


def residual_block(width: int) -> Residual:
    """Return two 3×3 convolutions with a shortcut, which start as the identity."""
    return Residual(Conv(width, 3), LeakyReLU(SLOPE), Conv(width, 3), zero_init=True)


class _Half(Sequential, init=False):
    def _set(
        self, hidden: Any, out_channels: Any, batch_norm: Any, blocks: Any, strides: Any
    ) -> list[PerAxis]:
        """Check and keep the arguments that both halves have. Return each level's stride."""
        owner = type(self).__name__
        entries = checks.sequence(f"{owner}: hidden", hidden, "[32, 64]")
        self.hidden = [_width(f"{owner}: each of hidden", entry) for entry in entries]
        self.out_channels = checks.integer(f"{owner}: out_channels", out_channels, at_least=1)
        self.batch_norm = checks.flag(f"{owner}: batch_norm", batch_norm)
        self.blocks = checks.integer(f"{owner}: blocks", blocks, at_least=0)
        steps = per_level(f"{owner}: strides", strides, len(self.hidden), "of hidden", 2)
        if any(np.max(step) > 2 for step in steps):
            raise ValueError(f"{owner}: strides must be made of 1 and 2, but got {strides!r}.")
        self.strides = None if strides is None else steps
        return steps

    def _activation(self, width: Width) -> list[Layer]:
        """Return the layers that follow the convolution of one entry of `hidden`."""
        blocks: list[Layer] = [residual_block(_total(width)) for _ in range(self.blocks)]
        return [*([BatchNorm()] if self.batch_norm else []), *(blocks or [LeakyReLU(SLOPE)])]

    def _cut_at(self, places: list[int]) -> list[Sequence[Layer]]:
        edges = itertools.pairwise([0, *places, len(self.layers)])
        return [self.layers[start:end] for start, end in edges]

    def _settings(self) -> dict[str, Any]:
        base = Encoder if isinstance(self, Encoder) else Decoder
        values = {name: getattr(self, name) for name in base.__signature__.parameters}
        return {k: v for k, v in values.items() if k == "name" or v not in (None, False)}

    def config(self) -> dict[str, Any]:
        """Describe the layers too, so that a stored model does not depend on their expansion."""
        return super().config() | {"layers": to_json(self.layers)}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        half = super()._from_arguments({k: v for k, v in arguments.items() if k != "layers"})
        half.layers = as_layers(cls.__name__, arguments.get("layers", half.layers))
        return half


class Encoder(_Half):
    """Convolutions that halve the sides of an image or a volume several times, and end in a code.

    Args:
        hidden: The number of channels after each halving. A tuple is a block of parallel
            convolutions with dilations 1, 2, 4 and so on.
        out_channels: The code's channels.
        batch_norm: Put a `BatchNorm` before each activation.
        blocks: How many residual blocks replace each activation. They learn fine detail much
            sooner.
        latent: Flatten the code, and map it to a vector of this length.
        strides: For each of `hidden`, 2 to halve the sides or 1 to keep them: one number, or one
            for each axis, as in `(1, 2, 2)`. By default, 2.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Encoder([16, 32], 8).output_shape((64, 64, 3))
        (16, 16, 8)
    """

    def __init__(
        self,
        hidden: Sequence[Width],
        out_channels: int,
        *,
        batch_norm: bool = False,
        blocks: int = 0,
        latent: int | None = None,
        strides: Sequence[PerAxis] | None = None,
        name: str | None = None,
    ) -> None:
        steps = self._set(hidden, out_channels, batch_norm, blocks, strides)
        self.latent = (
            None if latent is None else checks.integer("Encoder: latent", latent, at_least=1)
        )
        layers = [
            layer
            for width, step in zip(self.hidden, steps, strict=True)
            for layer in (_conv(width, step), *self._activation(width))
        ]
        vector = [Flatten(), Dense(self.latent)] if self.latent else []
        last = Conv(self.out_channels, 1 if self.blocks else 3)
        super().__init__(*layers, last, *vector, name=name)

    def _levels(self) -> list[Sequence[Layer]]:
        """The layers, cut after each halving."""
        starts = [i for i, layer in enumerate(self) if isinstance(layer, Conv | Parallel)]
        return self._cut_at(starts[1:])


class Decoder(_Half):
    """Convolutions that double a code's sides several times, and end in an image.

    Args:
        hidden: The number of channels before each doubling. A tuple is as for `Encoder`.
        out_channels: The image's channels.
        batch_norm, blocks: As for `Encoder`.
        size: If the code is a vector, the side of the images to make, or all their sides. Three
            make volumes.
        strides: As for `Encoder`, whose list is this one in reverse.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Decoder([32, 16], 3).output_shape((16, 16, 8))
        (64, 64, 3)
    """

    def __init__(
        self,
        hidden: Sequence[Width],
        out_channels: int,
        *,
        batch_norm: bool = False,
        blocks: int = 0,
        size: PerAxis | None = None,
        strides: Sequence[PerAxis] | None = None,
        name: str | None = None,
    ) -> None:
        steps = self._set(hidden, out_channels, batch_norm, blocks, strides)
        size = size if size is None else one_or_each("Decoder: size", size)
        self.size = (size, size) if isinstance(size, int) else size
        first, *later = *self.hidden, self.out_channels
        layers: list[Layer] = []
        if self.size is not None:
            steps_by_axis = (per_axis("Decoder: strides", step, len(self.size)) for step in steps)
            by_axis = zip(self.size, *steps_by_axis, strict=True)
            shape = *(-(-side // math.prod(each)) for side, *each in by_axis), _total(first)
            layers += [Dense(math.prod(shape)), Reshape(shape), LeakyReLU(SLOPE)]
        layers.append(Conv(first, 1) if self.blocks and isinstance(first, int) else _conv(first))
        for before, entry, step in zip(self.hidden, later, steps, strict=True):
            enlarge = ConvTranspose(_total(entry), np.add(step, 2).tolist(), step, padding=1)
            layers += [*self._activation(before), enlarge]
            if isinstance(entry, tuple):
                layers += [LeakyReLU(SLOPE), _conv(entry)]
        super().__init__(*layers, name=name)

    def forward(self, x: Any) -> Any:
        if (len(shape := x.shape[1:]) == 1) != (self.size is not None):
            raise ShapeError(
                f"The decoder gets a code of shape {shape}. A vector code needs both "
                "Encoder(..., latent=n) and Decoder(..., size=side of the images)."
            )
        return super().forward(x)

    def _levels(self) -> list[Sequence[Layer]]:
        """The layers, cut before each doubling."""
        return self._cut_at([i for i, layer in enumerate(self) if isinstance(layer, ConvTranspose)])

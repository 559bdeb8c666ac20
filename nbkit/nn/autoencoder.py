"""Ready-made encoders and decoders. docs/models.md gives their exact expansion."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from nbkit.backend import Buffer, Shape
from nbkit.backend.ops import Layout
from nbkit.base import checks
from nbkit.base.arguments import to_json
from nbkit.nn.activations import LeakyReLU
from nbkit.nn.containers import Sequential, Visit, as_layers, chain
from nbkit.nn.convolution import Conv, ConvTranspose
from nbkit.nn.layer import Layer
from nbkit.nn.rearrange import gather
from nbkit.nn.recording import Backward, Recording

SLOPE = 0.1


class _Half(Sequential):
    def __init__(
        self, hidden: Sequence[int], out_channels: int, *, name: str | None = None
    ) -> None:
        owner = type(self).__name__
        entries = checks.sequence(f"{owner}: hidden", hidden, "[32, 64]")
        self.hidden = [checks.integer(f"{owner}: each of hidden", c, at_least=1) for c in entries]
        self.out_channels = checks.integer(f"{owner}: out_channels", out_channels, at_least=1)
        super().__init__(*self._expand(), name=name)

    def _expand(self) -> list[Layer]:
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        return {"hidden": self.hidden, "out_channels": self.out_channels, "name": self.name}

    def config(self) -> dict[str, Any]:
        """With the expansion, so that a stored model does not depend on how it was expanded."""
        return super().config() | {"layers": to_json(self.layers)}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        half = cls(**{name: value for name, value in arguments.items() if name != "layers"})
        half.layers = as_layers(cls.__name__, arguments.get("layers", half.layers))
        return half


class Encoder(_Half, init=False):
    """Halves the side for each entry of `hidden`, then maps to `out_channels`."""

    def _expand(self) -> list[Layer]:
        layers: list[Layer] = []
        for channels in self.hidden:
            layers += [Conv(channels, 3, stride=2), LeakyReLU(SLOPE)]
        return [*layers, Conv(self.out_channels, 3)]


class Decoder(_Half, init=False):
    """Maps to the first entry of `hidden`, then doubles the side once for each entry."""

    def _expand(self) -> list[Layer]:
        first, *later = *self.hidden, self.out_channels
        layers: list[Layer] = [Conv(first, 3)]
        for channels in later:
            layers += [LeakyReLU(SLOPE), ConvTranspose(channels, 4, stride=2, padding=1)]
        return layers


class Autoencoder(Sequential):
    """An encoder and then a decoder, which answer to the names "encoder" and "decoder".

    Halving an odd side rounds it up, so the decoder's output is trimmed to fit the input.
    """

    def __init__(self, encoder: Layer, decoder: Layer, *, name: str | None = None) -> None:
        super().__init__(encoder, decoder, name=name)

    @property
    def encoder(self) -> Layer:
        return self.layers[0]

    @property
    def decoder(self) -> Layer:
        return self.layers[1]

    def encode(self, x: Any) -> np.ndarray:
        """The code of a batch, or of one image."""
        self.check_built()
        return self.encoder(x)

    def decode(self, code: Any, size: int | tuple[int, int] | None = None) -> np.ndarray:
        """The images for a batch of codes, or for one. `size` trims them to an odd size."""
        self.check_built()
        images = self.decoder(code)
        if size is None:
            return images
        height, width = checks.sides("decode: size", size)
        return images[..., :height, :width, :]

    def children(self) -> dict[str, Layer]:
        return {"encoder": self.encoder, "decoder": self.decoder}

    def arguments(self) -> dict[str, Any]:
        return {**self.children(), "name": self.name}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**arguments)

    def _trimmed(self, given: Shape, result: Shape) -> Shape:
        footprint = self.footprint()
        if footprint is None or len(given) != 3 or len(result) != 3:
            return result
        sides = []
        for side, out in zip(given[:2], result, strict=False):
            rounded = math.ceil(side / footprint.multiple) * footprint.multiple
            overshot = out == rounded * footprint.scale
            sides.append(math.ceil(side * footprint.scale) if overshot else out)
        return (*sides, result[2])

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        return self._trimmed(shape, super()._trace_inside(shape, visit))

    def record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        y, backward = super().record(recording, x)
        shape = (x.shape[0], *self._trimmed(x.shape[1:], y.shape[1:]))
        if shape == y.shape:
            return y, backward
        trimmed, untrim = gather(recording.plan, y, shape, Layout.dense(y.shape), shape)
        return trimmed, chain([backward, untrim], [True, False])

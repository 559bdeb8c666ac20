"""The sizes, halos, channels and units of a package's input and output."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.graph.receptive_field import EVERYWHERE
from nbkit.images.units.units import Units
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer import Layer
from nbkit.nn.tracing import receptive_field

MOST_PIXELS = 2**21
"""In the smallest tile. A halo that would make it larger is cut, so that tools can run it."""


class Axis(NamedTuple):
    """One spatial axis. Its lengths are in input pixels."""

    id: str
    least: int
    step: int = 0
    """By which the length may grow from `least`. With 0 it is fixed."""
    scale: Fraction = Fraction(1)
    """Output pixels for each input pixel."""
    offset: int = 0
    """What the output has beyond that, which is below 0 for convolutions without padding."""
    halo: int = 0
    reach: int | None = None
    """How far an output pixel looks, or None if the model cannot work in tiles."""

    def with_halo(self, halo: int) -> Axis:
        return self._replace(halo=halo, least=2 * halo + self.step)

    def fitting(self, length: int) -> int:
        """Return the least size that a tool may give the model, from `length` up."""
        return max(self.least, length + (self.least - length) % self.step if self.step else 0)


@dataclass(frozen=True)
class Tensors:
    """What a package's model takes and gives."""

    encoding: Encoding
    axes: list[Axis]
    input_channels: int
    output_shape: Shape
    """Of one sample with the least sizes, with its channels last."""

    @classmethod
    def of(cls, model: Layer, takes_any_size: bool) -> Tensors:
        """Return those of a model of images or volumes, or raise if its output is neither."""
        *sides, channels = shape = model.sample_shape()
        encoding, output = model.image_encoding, model.output_shape(shape)
        if len(output) not in (1, len(shape)):
            raise ValueError(
                "A BioImage.IO package gives an image or a list of numbers for each input, but "
                f"this model turns {shape} into {output}. Export it as ONNX."
            )
        ids = [encoding.volume_axis.lower(), "y", "x"][-len(sides) :]
        axes = list(map(Axis, ids, sides))
        if takes_any_size and (fields := receptive_field(model)):
            sides = [side + -side % f.multiple for side, f in zip(sides, fields, strict=True)]
            given = model.output_shape((*sides, channels))
            axes = [
                Axis(name, side, field.multiple, field.scale, int(out - side * field.scale))
                for name, side, field, out in zip(ids, sides, fields, given, strict=False)
            ]
            if all(f.halo < EVERYWHERE for f in fields) and not any(a.offset for a in axes):
                axes = _with_halos(axes, [math.ceil(field.halo) for field in fields])
            output = *(int(a.least * a.scale) + a.offset for a in axes), output[-1]
        return cls(encoding, axes, channels, output)

    @property
    def gives_images(self) -> bool:
        return len(self.output_shape) > 1

    @property
    def gives_probabilities(self) -> bool:
        return self.encoding.head is not None or self.encoding.targets.mask

    @property
    def input_full(self) -> int:
        """The count that the model reads as 1.0."""
        return _full(self.encoding.inputs)

    @property
    def output_full(self) -> int:
        """The count that an output of 1.0 becomes."""
        if self.gives_probabilities:
            return 1
        return _full(self.encoding.targets) if self.encoding.paired else self.input_full

    @property
    def input_names(self) -> list[str]:
        return _channel_names(self.encoding.inputs, self.input_channels)

    @property
    def output_names(self) -> list[str]:
        if self.encoding.targets.labels and self.encoding.head == "sigmoid":
            return list(self.encoding.targets.labels[1:])  # One output stands for the second class.
        if self.gives_probabilities:
            return self.encoding.class_names(self.output_shape[-1])
        return _channel_names(self.encoding.targets, self.output_shape[-1])


def _with_halos(axes: list[Axis], reaches: list[int]) -> list[Axis]:
    """Give axes halos of whole steps, so that the strides fall on a tile as on the whole image."""
    halos = (max(reach, 2) if reach else 0 for reach in reaches)  # One pixel shows no mirroring.
    axes = [
        axis._replace(reach=reach).with_halo(halo + -halo % axis.step)
        for axis, reach, halo in zip(axes, reaches, halos, strict=True)
    ]
    while math.prod(axis.least for axis in axes) > MOST_PIXELS:
        at = int(np.argmax([axis.halo - axis.step for axis in axes]))
        if axes[at].halo <= axes[at].step:
            break
        axes[at] = axes[at].with_halo(axes[at].halo - axes[at].step)
    return axes


def _full(units: Units) -> int:
    return units.full_count if units.full_count and units.full_count > 0 else units.full


def _channel_names(units: Units, count: int) -> list[str]:
    if len(units.names) == count:
        return list(units.names)
    if count == 3 and units.kind == "colour":
        return ["red", "green", "blue"]
    return [f"channel {number + 1}" for number in range(count)] if count > 1 else ["intensity"]

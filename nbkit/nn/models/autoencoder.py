"""An encoder and a decoder as one model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from nbkit.backend import Buffer, Shape
from nbkit.base import checks
from nbkit.nn.layer import Layer, ShapeError
from nbkit.nn.layers.containers import Sequential, Visit, zero_last_weights
from nbkit.nn.layers.rearrange import add, add_branches, join, trim, unchanged
from nbkit.nn.models.encoder_decoder import Decoder, Encoder
from nbkit.nn.recording import Backward, Recording, chain


class Autoencoder(Sequential):
    """An encoder and then a decoder, which answer to the names "encoder" and "decoder".

    Halving an odd side rounds it up, so the decoder's output is trimmed to fit the input.

    Args:
        encoder, decoder: An `Encoder` and a `Decoder`, or any other layers.
        skips: Join the encoder's features at each size to the decoder's, as in a U-Net.
        residual: Add the input to the output, and start the decoder's last layer at zero. The model
            then learns only what to change, which suits denoising.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> model = nk.Autoencoder(nk.Encoder([16, 32], 8), nk.Decoder([32, 16], 3))
        >>> model.output_shape((64, 64, 3))
        (64, 64, 3)
    """

    def __init__(
        self,
        encoder: Layer,
        decoder: Layer,
        *,
        skips: bool = False,
        residual: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(encoder, decoder, name=name)
        self.skips = checks.flag("Autoencoder: skips", skips)
        self.residual = checks.flag("Autoencoder: residual", residual)
        if self.skips:
            self._both_levels()

    @property
    def encoder(self) -> Layer:
        """The layers from the input to the code."""
        return self.layers[0]

    @property
    def decoder(self) -> Layer:
        """The layers from the code to the output."""
        return self.layers[1]

    def encode(self, x: Any) -> np.ndarray:
        """Return the encoder's output.

        Args:
            x: A batch, or one image.

        Example:
            >>> run.model.encode(np.zeros((16, 16, 3))).shape
            (8, 8, 8)
        """
        self._check_built()
        return self.encoder(x)

    def decode(self, code: Any, size: int | tuple[int, int] | None = None) -> np.ndarray:
        """Return the decoder's output. With `residual`, that is the change added to the input.

        Args:
            code: A batch of codes, or one.
            size: The `(height, width)` to trim the output to, where the input's sides were odd.

        Example:
            >>> run.model.decode(np.zeros((8, 8, 8))).shape
            (16, 16, 3)
        """
        self._check_built()
        if self.skips:
            raise ValueError("With skips=True the decoder needs more than a code. Call the model.")
        images = self.decoder(code)
        if size is None:
            return images
        height, width = checks.sides("decode: size", size)
        return images[..., :height, :width, :]

    def _children(self) -> dict[str, Layer]:
        return {"encoder": self.encoder, "decoder": self.decoder}

    def _arguments(self) -> dict[str, Any]:
        flags = {name: True for name in ("skips", "residual") if getattr(self, name)}
        return {**self._children(), **flags, "name": self.name}

    def _initialize(self) -> None:
        if self.residual:
            zero_last_weights([self.decoder])

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**arguments)

    def _both_levels(self) -> tuple[list[Sequential], list[Sequential]]:
        """Each half, cut where a skip leaves or arrives."""
        encoder, decoder = self.layers
        if not (isinstance(encoder, Encoder) and isinstance(decoder, Decoder)):
            raise TypeError("skips=True needs an nk.Encoder and an nk.Decoder.")
        if len(encoder.hidden) != len(decoder.hidden):
            raise ValueError(
                f"skips=True needs as many hidden entries in the decoder as in the encoder, but "
                f"they have {len(decoder.hidden)} and {len(encoder.hidden)}."
            )
        return encoder._levels(), decoder._levels()

    def _trimmed(self, given: Shape, result: Shape) -> Shape:
        if len(given) != 3 or len(result) != 3:
            return result
        if (field := self._receptive_field()) is None:
            return (*(getattr(self.decoder, "size", None) or result[:2]), result[2])
        sides = []
        for side, out in zip(given[:2], result, strict=False):
            rounded = math.ceil(side / field.multiple) * field.multiple
            fitting = math.ceil(side * field.scale)
            sides.append(fitting if fitting <= out <= rounded * field.scale else out)
        return (*sides, result[2])

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        result = self._trace_halves(shape, visit)
        if self.residual and result != shape:
            raise ShapeError(
                f"residual=True adds the input to the output, but they have shapes {shape} and "
                f"{result}. Give the decoder out_channels={shape[-1]}, and as many hidden entries "
                "as the encoder."
            )
        return result

    def _trace_halves(self, shape: Shape, visit: Visit) -> Shape:
        if not self.skips:
            return self._trimmed(shape, super()._trace_inside(shape, visit))
        (down, up), shapes = self._both_levels(), [shape]
        for level in down:
            shapes.append(level._trace_inside(shapes[-1], visit))
        code = result = shapes.pop()
        visit(self.encoder, shape, code)
        for level in up[:-1]:
            result, skip = level._trace_inside(result, visit), shapes.pop()
            if result[0] < skip[0] or result[1] < skip[1]:
                raise ShapeError(f"A skip of shape {skip} does not fit the decoder's {result}.")
            result = (*skip[:2], result[2] + skip[2])
        result = up[-1]._trace_inside(result, visit)
        visit(self.decoder, code, result)
        return self._trimmed(shape, result)

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        halves = self._record_halves(recording, x)
        return add_branches(recording.plan, halves, unchanged(x)) if self.residual else halves

    def _record_halves(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        if self.skips:
            y, backward = _record_u(recording, x, *self._both_levels())
        else:
            y, backward = super()._record(recording, x)
        if len(y.shape) != 4:
            return y, backward
        y, untrim = trim(recording.plan, y, *self._trimmed(x.shape[1:], y.shape[1:])[:2])
        return y, chain([backward, untrim], [True, False])


def _record_u(
    recording: Recording, x: Buffer, down: list[Sequential], up: list[Sequential]
) -> tuple[Buffer, Backward]:
    """The outermost level down, all that is inside with a skip around it, and the last level up."""
    plan = recording.plan
    skip, first = down[0]._record(recording, x)
    if len(down) == 1:
        y, last = up[0]._record(recording, skip)
        return y, chain([first, last], [True, True])
    inner, middle = _record_u(recording, skip, down[1:], up[:-1])
    inner, untrim = trim(plan, inner, *skip.shape[1:3])
    joined, share = join(plan, [inner, skip])
    y, last = up[-1]._record(recording, joined)

    def around(dy: Buffer, wanted: bool) -> Buffer | None:
        through = chain([middle, untrim], [True, False])(share(dy, 0), True)
        return add(plan, through, share(dy, 1))

    return y, chain([first, around, last], [True, True, True])

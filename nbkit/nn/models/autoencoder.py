"""An encoder and a decoder as one model."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import nbkit.functional as F
from nbkit.base import checks
from nbkit.functional.tensor import node
from nbkit.graph import receptive_field
from nbkit.graph.node import ShapeError
from nbkit.graph.spatial import PerAxis, is_image, per_axis
from nbkit.graph.trace import current
from nbkit.nn.layer import Layer
from nbkit.nn.layers.containers import Sequential, through, zero_last_weights
from nbkit.nn.models.encoder_decoder import Decoder, Encoder
from nbkit.nn.tracing import note_call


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

    def encode(self, x: Any) -> Any:
        """Return the encoder's output.

        Args:
            x: A batch, or one image.

        Example:
            >>> run.model.encode(np.zeros((16, 16, 3))).shape
            (8, 8, 8)
        """
        return self._half(self.encoder)(x)

    def decode(self, code: Any, size: PerAxis | None = None) -> Any:
        """Return the decoder's output. With `residual`, that is the change added to the input.

        Args:
            code: A batch of codes, or one.
            size: The sides to trim the output to, where the input's were odd.

        Example:
            >>> run.model.decode(np.zeros((8, 8, 8))).shape
            (16, 16, 3)
        """
        decoder = self._half(self.decoder)
        if self.skips:
            raise ValueError("With skips=True the decoder needs more than a code. Call the model.")
        images = decoder(code)
        if size is None:
            return images
        rank = len(decoder.output_shape(decoder.built_input_shape())) - 1
        return images[..., *map(slice, per_axis("decode: size", size, rank)), :]

    def _half(self, half: Layer) -> Layer:
        if current() is None:  # Inside a forward, a half may be about to get its weights.
            half.built_input_shape()
        return half

    def _listed(self) -> dict[str, Layer]:
        return {"encoder": self.encoder, "decoder": self.decoder}

    def _settings(self) -> dict[str, Any]:
        flags = {name: True for name in ("skips", "residual") if getattr(self, name)}
        return {**self._listed(), **flags, "name": self.name}

    def _initialize(self) -> None:
        if self.residual:
            zero_last_weights([self.decoder])

    def _both_levels(self) -> tuple[list[Sequence[Layer]], list[Sequence[Layer]]]:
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

    def forward(self, x: Any) -> Any:
        y = self._trimmed(x, self._with_skips(x) if self.skips else self.decoder(self.encoder(x)))
        if self.residual and y.shape != x.shape:
            raise ShapeError(
                "residual=True adds the input to the output, but they have shapes "
                f"{x.shape[1:]} and {y.shape[1:]}. Give the decoder out_channels={x.shape[-1]}, "
                "and as many hidden entries as the encoder."
            )
        return y + x if self.residual else y

    def _with_skips(self, x: Any) -> Any:
        (down, up), skips, given = self._both_levels(), [], x
        for level in down:
            skips.append(x := through(level, x))
        note_call(self.encoder, given, code := skips.pop())
        for level in up[:-1]:
            x, skip = through(level, x), skips.pop()
            if any(map(operator.lt, x.shape[1:-1], skip.shape[1:-1])):
                raise ShapeError(
                    f"A skip of shape {skip.shape[1:]} does not fit the decoder's {x.shape[1:]}."
                )
            x = F.cat([x[:, *map(slice, skip.shape[1:-1])], skip])
        note_call(self.decoder, code, y := through(up[-1], x))
        return y

    def _trimmed(self, x: Any, y: Any) -> Any:
        """Return the output without what rounding odd sides up has added."""
        if not is_image(x.shape[1:]) or len(y.shape) != len(x.shape):
            return y
        sides = list(getattr(self.decoder, "size", None) or y.shape[1:-1])
        if (fields := receptive_field.between(node(x), node(y))) is not None:
            for axis, (side, field) in enumerate(zip(x.shape[1:-1], fields, strict=True)):
                rounded = math.ceil(side / field.multiple) * field.multiple
                fitting = math.ceil(side * field.scale)
                if fitting <= sides[axis] <= rounded * field.scale:
                    sides[axis] = fitting
        return y[:, *map(slice, sides)]

"""The networks of the presets.

Those that restore images are residual blocks that start as the identity, between convolutions with
no activation. A linear path then runs from input to output, so an overshoot cannot leave a model
with no gradient.
"""

from __future__ import annotations

from nbkit.nn import (
    Autoencoder,
    Conv,
    Decoder,
    Encoder,
    Layer,
    PixelShuffle,
    Residual,
    Sequential,
    UNet,
    Upsample,
)
from nbkit.nn.models.encoder_decoder import residual_block


def _width(*channels: int) -> int:
    """Return a width that can carry every value of a 2×2 cell twice over, within reason."""
    return min(max(32, 16 * -(-max(channels) // 2)), 128)


def _blocks(width: int, count: int) -> list[Layer]:
    return [residual_block(width) for _ in range(count)]


def autoencoder(channels: int) -> Layer:
    """Return a model whose code has a quarter of the side, and about a third of the numbers."""
    width, code = _width(channels), min(round(16 * channels / 3), 64)
    return Autoencoder(
        Encoder([width, 2 * width], code, blocks=1), Decoder([2 * width, width], channels, blocks=1)
    )


def denoiser(channels: int) -> Layer:
    """Return a model that works at half the side and adds a correction to its input."""
    width = _width(channels)
    return Autoencoder(
        Sequential(Conv(width, 5, stride=2), *_blocks(width, 6)),
        Sequential(Conv(4 * channels, 3), PixelShuffle(2)),
        residual=True,
    )


def upscaler(inputs: int, outputs: int, scale: int, residual: bool) -> Layer:
    """Return a model that works at the small size, and if `residual` corrects repeated pixels."""
    width = _width(inputs, outputs)
    layers = Conv(width, 3), *_blocks(width, 3), Conv(outputs * scale**2, 3), PixelShuffle(scale)
    if not residual:
        return Sequential(*layers)
    return Residual(*layers, shortcut=Upsample(scale), zero_init=True)


def translator(inputs: int, outputs: int, residual: bool) -> Layer:
    """Return a U-Net of two levels, which sees some 50 pixels around each of its outputs."""
    width = _width(inputs, outputs)
    return Autoencoder(
        Encoder([width, 2 * width], 2 * width, blocks=1),
        Decoder([2 * width, width], outputs, blocks=1),
        skips=True,
        residual=residual,
    )


def segmenter(inputs: int, classes: int) -> Layer:
    """Return a U-Net that halves the side three times, and sees some 90 pixels across."""
    width = _width(inputs, classes // 2) // 2
    return UNet([width, 2 * width, 3 * width, 4 * width], classes, batch_norm=True)

"""The networks of the presets.

Those that restore images are residual blocks that start as the identity, between convolutions with
no activation. A linear path then runs from input to output, so an overshoot cannot leave a model
with no gradient.

A large network is named "large", by which a stored run shows its size.
"""

from __future__ import annotations

import numpy as np

from nbkit.batches import Crops
from nbkit.nn import (
    Autoencoder,
    BatchNorm,
    Conv,
    CycleSpinning,
    Decoder,
    Dense,
    Encoder,
    GlobalAvgPool,
    Layer,
    PixelShuffle,
    ReLU,
    Residual,
    Sequential,
    UNet,
    Upsample,
)
from nbkit.nn.models.encoder_decoder import residual_block
from nbkit.presets.sizes import LARGE


def for_task(task: str, data: Crops, large: bool) -> Layer:
    """Return the network for a preset's data."""
    inputs, outputs = data.x_shape[-1], data.y_shape[-1]
    if data.classes:
        return segmenter(inputs, len(data.classes), large)
    residual = data.images.targets is None or _input_resembles_target(data)
    if data.scale > 1:
        return upscaler(inputs, outputs, data.scale, residual, large)
    if task == "self-denoise":
        return self_denoiser(inputs, large)
    if task == "autoencode":
        return autoencoder(inputs, large)
    if large:
        return residual_unet(inputs, outputs, residual)
    if task == "pairs":
        return translator(inputs, outputs, residual)
    return denoiser(inputs)


def _input_resembles_target(data: Crops) -> bool:
    """Return whether the input is a better first guess at the target than a constant is."""
    if data.x_shape[-1] != data.y_shape[-1] or data.preprocessing.targets.mask:
        return False
    x, y, _ = data.preview_examples(16, None)
    x = x.repeat(data.scale, axis=1).repeat(data.scale, axis=2)
    x, y = (side[~np.isnan(y)] for side in (x, y))
    return bool(y.size and np.abs(x - y).mean() <= np.abs(y - y.mean()).mean())


def _width(*channels: int, large: bool = False) -> int:
    """Return a width that can carry every value of a 2×2 cell twice over, within reason."""
    if large:
        return 64 if max(channels) <= 8 else 128
    return min(max(32, 16 * -(-max(channels) // 2)), 128)


def _name(large: bool) -> str | None:
    return LARGE if large else None


def _blocks(width: int, count: int) -> list[Layer]:
    return [residual_block(width) for _ in range(count)]


def autoencoder(channels: int, large: bool) -> Layer:
    """Return a model whose code has a quarter of the side, and about a third of the numbers."""
    width, code = _width(channels, large=large), min(round(16 * channels / 3), 64)
    blocks = 3 if large else 1
    return Autoencoder(
        Encoder([width, 2 * width], code, blocks=blocks),
        Decoder([2 * width, width], channels, blocks=blocks),
        name=_name(large),
    )


def denoiser(channels: int, width: int | None = None, blocks: int = 6) -> Layer:
    """Return a model that works at half the side and adds a correction to its input."""
    width = width or _width(channels)
    return Autoencoder(
        Sequential(Conv(width, 5, stride=2), *_blocks(width, blocks)),
        Sequential(Conv(4 * channels, 3), PixelShuffle(2)),
        residual=True,
    )


def self_denoiser(channels: int, large: bool) -> Layer:
    """Return a denoiser that leaves no checkerboard, for which it may halve the side only once."""
    model = denoiser(channels, _width(channels, large=True), 10) if large else denoiser(channels)
    return CycleSpinning(model, keep_brightness=True, name=_name(large))


def upscaler(inputs: int, outputs: int, scale: int, residual: bool, large: bool) -> Layer:
    """Return a model that works at the small size, and if `residual` corrects repeated pixels."""
    width = _width(inputs, outputs, large=large)
    blocks = _blocks(width, 16 if large else 3)
    layers = Conv(width, 3), *blocks, Conv(outputs * scale**2, 3), PixelShuffle(scale)
    if not residual:
        return Sequential(*layers, name=_name(large))
    return Residual(*layers, shortcut=Upsample(scale), zero_init=True, name=_name(large))


def translator(inputs: int, outputs: int, residual: bool) -> Layer:
    """Return a U-Net of two levels, which sees some 50 pixels around each of its outputs."""
    width = _width(inputs, outputs)
    return Autoencoder(
        Encoder([width, 2 * width], 2 * width, blocks=1),
        Decoder([2 * width, width], outputs, blocks=1),
        skips=True,
        residual=residual,
    )


def residual_unet(inputs: int, outputs: int, residual: bool) -> Layer:
    """Return a large U-Net with four residual blocks at each of three sizes.

    It is a lighter DRUNet (Zhang et al., 2021), which has four sizes, and widths up to 512.
    """
    width = _width(inputs, outputs, large=True)
    halved = Autoencoder(
        Encoder([2 * width, 2 * width], 2 * width, blocks=2),
        Decoder([2 * width, 2 * width], width, blocks=2),
        skips=True,
        residual=True,
    )
    layers = Conv(width, 3), *_blocks(width, 2), halved, *_blocks(width, 2), Conv(outputs, 3)
    if not residual:
        return Sequential(*layers, name=LARGE)
    return Residual(*layers, zero_init=True, name=LARGE)


def segmenter(inputs: int, classes: int, large: bool) -> Layer:
    """Return a U-Net that sees some 90 pixels across, or if it is large some 190."""
    width = _width(inputs, classes // 2, large=large) // 2
    factors = (1, 2, 4, 8, 8) if large else (1, 2, 3, 4)
    return UNet([width * f for f in factors], classes, batch_norm=True, name=_name(large))


def classifier(shape: tuple[int, ...], classes: int, large: bool) -> Layer:
    """Return a network that halves an image down to a few pixels, and takes their mean."""

    def unit(width: int, stride: int = 1) -> list[Layer]:
        return [Conv(width, 3, stride=stride, bias=False), BatchNorm(), ReLU()]

    halvings = int(np.clip(np.ceil(np.log2(max(shape[:-1]) / 6)), 1, 6))
    widths = [min(32 * 2**level, 512 if large else 128) for level in range(large, halvings + large)]
    layers = unit(widths[0]) if max(shape[:-1]) <= 32 else []
    for width in widths:
        layers += unit(width, stride=2) + unit(width) + (unit(width) if large else [])
    return Sequential(*layers, GlobalAvgPool(), Dense(classes), name=_name(large))

"""The networks of the presets.

Those that restore images are residual blocks that start as the identity, between convolutions with
no activation. A linear path then runs from input to output, so an overshoot cannot leave a model
with no gradient.

Each is laid out for images or, given the `strides` of its halvings, for volumes.

A large network is named "large", by which a stored run shows its size.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbkit.batches import Crops
from nbkit.graph.spatial import PerAxis
from nbkit.nn import (
    Autoencoder,
    BatchNorm,
    Conv,
    ConvTranspose,
    CycleSpinning,
    Decoder,
    Dense,
    Encoder,
    GlobalAvgPool,
    Layer,
    LeakyReLU,
    PixelShuffle,
    ReLU,
    Residual,
    Sequential,
    UNet,
    Upsample,
)
from nbkit.nn.models.encoder_decoder import SLOPE, residual_block
from nbkit.presets import volumes
from nbkit.presets.sizes import LARGE

IN_PLANE, ALONG_Z = (1, 3, 3), (3, 1, 1)


def for_task(task: str, data: Crops, large: bool) -> Layer:
    """Return the network for a preset's data."""
    inputs, outputs = data.x_shape[-1], data.y_shape[-1]
    if data.classes:
        return segmenter(inputs, len(data.classes), large, *volumes.levels(data, 3 + large))
    strides, _ = volumes.levels(data, 2)
    residual = data.images.targets is None or _input_resembles_target(data)
    if data.scale > 1:
        return upscaler(inputs, outputs, data.scale, residual, large, strides)
    if task == "self-denoise":
        return self_denoiser(inputs, large, strides, data.simulate_noise)
    if task == "autoencode":
        return (volume_autoencoder if strides else autoencoder)(inputs, large)
    if large:
        return residual_unet(inputs, outputs, residual, strides)
    if task == "pairs":
        return translator(inputs, outputs, residual, strides)
    return denoiser(inputs, strides=strides)


def _input_resembles_target(data: Crops) -> bool:
    """Return whether the input is a better first guess at the target than a constant is."""
    if data.x_shape[-1] != data.y_shape[-1] or data.preprocessing.targets.mask:
        return False
    x, y, _ = data.preview_examples(16, None)
    x = x.repeat(data.scale, axis=-3).repeat(data.scale, axis=-2)
    x, y = (side[~np.isnan(y)] for side in (x, y))
    return bool(y.size and np.abs(x - y).mean() <= np.abs(y - y.mean()).mean())


def _width(*channels: int, large: bool = False) -> int:
    """Return a width that can carry every value of a 2×2 cell twice over, within reason."""
    if large:
        return 64 if max(channels) <= 8 else 128
    return min(max(32, 16 * -(-max(channels) // 2)), 128)


def _name(large: bool) -> str | None:
    return LARGE if large else None


def _blocks(
    width: int, count: int, strides: Any = None, crossing: int | None = None
) -> list[Layer]:
    """Return residual blocks. In a volume, only their second kernels cross slices.

    For crops of few slices, only the first `crossing` blocks do, with a thin kernel.
    """
    if strides is None:
        return [residual_block(width) for _ in range(count)]
    seconds: list[PerAxis] = [3] * count
    if crossing is not None:
        seconds = [ALONG_Z if number < crossing else IN_PLANE for number in range(count)]
    return [
        Residual(Conv(width, IN_PLANE), LeakyReLU(SLOPE), Conv(width, second), zero_init=True)
        for second in seconds
    ]


def _halves(
    widths: list[int], code: int, outputs: int, blocks: int, strides: Any
) -> tuple[Encoder, Decoder]:
    return (
        Encoder(widths, code, blocks=blocks, strides=strides),
        Decoder(widths[::-1], outputs, blocks=blocks, strides=strides and strides[::-1]),
    )


def autoencoder(channels: int, large: bool) -> Layer:
    """Return a model whose code has a quarter of the side, and about a third of the numbers."""
    width, code = _width(channels, large=large), min(round(16 * channels / 3), 64)
    halves = _halves([width, 2 * width], code, channels, 3 if large else 1, None)
    return Autoencoder(*halves, name=_name(large))


def volume_autoencoder(channels: int, large: bool) -> Layer:
    """Return a model that shrinks each slice as `autoencoder` does, and then halves the slices.

    With cubic kernels on its linear path, it would take far longer to learn to copy its input.
    """
    width, code = _width(channels, large=large), min(round(32 * channels / 3), 128)
    flat, deep = (1, 2, 2), (2, 1, 1)

    def blocks(width: int) -> list[Layer]:
        return _blocks(width, 3 if large else 1, flat, crossing=1)

    down, up = list[Layer](), list[Layer]()
    for outer, inner in (channels, width), (width, 2 * width):
        down += [Conv(inner, IN_PLANE, flat), *blocks(inner)]
        up = [*blocks(inner), ConvTranspose(outer, (1, 4, 4), flat, padding=(0, 1, 1)), *up]
    return Autoencoder(
        Sequential(*down, Conv(code, ALONG_Z, deep)),
        Sequential(ConvTranspose(2 * width, deep, deep), *up),
        name=_name(large),
    )


def denoiser(
    channels: int, width: int | None = None, blocks: int = 6, strides: Any = None
) -> Layer:
    """Return a model that works at half the side and adds a correction to its input."""
    width = width or _width(channels)
    stride: PerAxis = 2
    kernel: PerAxis = 5
    cell = 4
    if strides is not None:
        stride, cell = strides[0], math.prod(strides[0])
        kernel, blocks = tuple(2 * step + 1 for step in strides[0]), 2 * blocks // 3
    return Autoencoder(
        Sequential(Conv(width, kernel, stride=stride), *_blocks(width, blocks, strides)),
        Sequential(Conv(cell * channels, 3), PixelShuffle(stride)),
        residual=True,
    )


def self_denoiser(
    channels: int, large: bool, strides: Any = None, keep_spots: bool = True
) -> Layer:
    """Return a denoiser that leaves no checkerboard, for which it may halve the side only once."""
    width, blocks = (_width(channels, large=True), 10) if large else (None, 6)
    model = denoiser(channels, width, blocks, strides and [(1, 2, 2)])
    spots = {"keep_spots": True} if keep_spots else {}  # A run of version 0.2 goes on without.
    return CycleSpinning(model, keep_brightness=True, **spots, name=_name(large))


def upscaler(
    inputs: int, outputs: int, scale: int, residual: bool, large: bool, strides: Any = None
) -> Layer:
    """Return a model that works at the small size, and if `residual` corrects repeated pixels."""
    width = _width(inputs, outputs, large=large)
    blocks = _blocks(width, 16 if large else 3, strides, 4 if large else 1)
    factor = scale if strides is None else (1, scale, scale)
    layers = (
        Conv(width, 3),
        *blocks,
        Conv(outputs * scale**2, IN_PLANE if strides else 3),
        PixelShuffle(factor),
    )
    if not residual:
        return Sequential(*layers, name=_name(large))
    return Residual(*layers, shortcut=Upsample(factor), zero_init=True, name=_name(large))


def translator(inputs: int, outputs: int, residual: bool, strides: Any = None) -> Layer:
    """Return a U-Net of two levels, which sees some 50 pixels around each of its outputs."""
    width = _width(inputs, outputs)
    if strides is None:
        halves = _halves([width, 2 * width], 2 * width, outputs, 1, None)
        return Autoencoder(*halves, skips=True, residual=residual)
    # In a volume, a sum and pixel shuffles cost a fraction of skips and transposed convolutions.
    first, second = strides
    halved = Autoencoder(
        Sequential(Conv(2 * width, 3, second), *_blocks(2 * width, 1, strides)),
        Sequential(Conv(width * math.prod(second), 1), PixelShuffle(second)),
        residual=True,
    )
    before, after = _blocks(width, 2, strides)
    return Autoencoder(
        Sequential(
            Conv(width, tuple(2 * step + 1 for step in first), first), before, halved, after
        ),
        Sequential(Conv(outputs * math.prod(first), 3), PixelShuffle(first)),
        residual=residual,
    )


def residual_unet(inputs: int, outputs: int, residual: bool, strides: Any = None) -> Layer:
    """Return a large U-Net with four residual blocks at each of three sizes.

    It is a lighter DRUNet (Zhang et al., 2021), which has four sizes, and widths up to 512.
    """
    width = _width(inputs, outputs, large=True)
    halves = _halves([2 * width, 2 * width], 2 * width, width, 2, strides)
    halved = Autoencoder(*halves, skips=True, residual=True)
    before, after = (_blocks(width, 2, strides) for _ in range(2))
    layers = Conv(width, 3), *before, halved, *after, Conv(outputs, 3)
    if not residual:
        return Sequential(*layers, name=LARGE)
    return Residual(*layers, zero_init=True, name=LARGE)


def segmenter(
    inputs: int,
    classes: int,
    large: bool,
    strides: Any = None,
    kernels: Any = None,
    extra: int = 0,
    cell: int = 1,
) -> Layer:
    """Return a U-Net that sees some 90 pixels across, or if it is large some 190.

    Each `extra` level doubles that, and one less halves it. Each of its pixels may give the
    outputs of a `cell` of so many.
    """
    width = _width(inputs, classes // 2, large=large) // 2
    factors = (1, 2, 4, 8, 8) if large else (1, 2, 3, 4)
    widths = [width * f for f in (*factors, *factors[-1:] * extra)][: len(factors) + extra]
    levels = {} if strides is None else {"strides": strides, "kernels": kernels}
    return UNet(widths, classes * cell, batch_norm=True, name=_name(large), **levels)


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

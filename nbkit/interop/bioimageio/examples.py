"""The images in a package: a simulated one or the user's, each with nbkit's own output for it."""

from __future__ import annotations

import copy
import io
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tifffile
from scipy import ndimage

from nbkit.backend import get_device
from nbkit.base import checks
from nbkit.images.formats.voxels import proportions
from nbkit.images.pixels import as_read, resized, to_counts
from nbkit.images.units.units import UNIT
from nbkit.inference import one_image
from nbkit.inference.predictor import new_predictor
from nbkit.interop.bioimageio.tensors import Tensors
from nbkit.nn.layer import Layer

SIDES = {2: (256, 256), 3: (16, 96, 96)}
"""By rank, those of a sample image."""
RADIUS, COVERED, NOISE = 9, 0.1, 0.04
"""Of the simulated image: its balls' radius in pixels, their share of it, and its noise."""


class Example(NamedTuple):
    """An input and its output, in counts, with their channels last."""

    input: np.ndarray
    output: np.ndarray


def sample_and_test(model: Layer, tensors: Tensors, image: Any) -> tuple[Example, Example]:
    """Return the example to look at, and one of a size that the description allows."""
    usual = zip(tensors.axes, SIDES[len(tensors.axes)], strict=True)
    sides = [side if a.reach is not None else a.fitting(side) for a, side in usual]
    values = _simulated(tensors, sides) if image is None else _read(model, tensors, image, sides)
    dtype = np.dtype(tensors.encoding.inputs.dtype or np.float32)
    counts = to_counts(values, tensors.input_full, dtype if dtype.kind in "iu" else np.dtype("f"))
    pairs = zip(tensors.axes, counts.shape, strict=False)
    padded = np.pad(counts, [*((0, a.fitting(n) - n) for a, n in pairs), (0, 0)], "reflect")
    test = _predicted(model, tensors, padded)
    is_one = padded.shape == counts.shape or tensors.axes[0].reach is None
    return test if is_one else _predicted(model, tensors, counts), test


def _predicted(model: Layer, tensors: Tensors, counts: np.ndarray) -> Example:
    """Return counts with what `predict` makes of them, up to any watershed."""
    model, encoding = copy.copy(model), tensors.encoding
    targets = replace(encoding.targets, kind="measured")
    model.image_encoding = replace(encoding, targets=targets, converts=False)
    with checks.collected_warnings():  # That a simulated image is unlike the training's is no news.
        output = model.predict(counts.astype(np.float32) / np.float32(tensors.input_full))
    if not np.isfinite(output).all():
        raise ValueError("The model's output is not finite. If its run diverged, rewind it first.")
    return Example(counts, output * np.float32(tensors.output_full))


def _simulated(tensors: Tensors, sides: list[int]) -> np.ndarray:
    """Return balls on an even background, with some noise, in the training images' range."""
    rng, encoding, channels = np.random.default_rng(0), tensors.encoding, tensors.input_channels
    spacing = np.array(proportions(encoding.voxel_size)[-len(sides) :])
    grid = np.moveaxis(np.indices(sides), 0, -1) * (spacing := spacing / spacing[-1])
    balls, centres = np.zeros((*sides, channels)), list[np.ndarray]()
    for centre in rng.uniform(0, sides, (500, len(sides))) * spacing:
        is_free = all(np.linalg.norm(centre - other) > 2 * RADIUS for other in centres)
        if is_free and np.mean(balls > 0) < COVERED:
            centres.append(centre)
            depth = 1 - np.square(grid - centre).sum(axis=-1, keepdims=True) / RADIUS**2
            balls += rng.uniform(0.3, 0.85, channels) * np.sqrt(np.maximum(depth, 0))
    shares = 0.1 + ndimage.gaussian_filter(balls, [*(1.5 / spacing), 0])
    units, noise = encoding.inputs, min(encoding.noise, 2 * NOISE) or NOISE
    if units.exposure is not None:
        shares = np.where(np.greater(units.exposure.background, 0.5), 1 - shares, shares)
    low, high = map(np.array, units.seen if units.range == UNIT and units.seen else units.range)
    return low + (high - low) * rng.normal(shares, noise)


def _read(model: Layer, tensors: Tensors, image: Any, sides: list[int]) -> np.ndarray:
    """Return the middle of a user's image, with the channels and units that `predict` gives it."""
    given, shape, encoding = list[np.ndarray](), model.sample_shape(), tensors.encoding

    def keep(pixels: np.ndarray) -> np.ndarray:
        given.append(pixels)
        return as_read(pixels)

    inputs = replace(encoding.inputs, exposure=None)
    targets = encoding.targets if encoding.targets.labels else inputs
    plain = replace(encoding, inputs=inputs, targets=targets, least_noise=0.0)
    outline = new_predictor(model, get_device("reference")).outline
    try:
        with checks.collected_warnings():
            one_image.through(keep, outline, image, shape, plain, (1.0,) * len(sides), None)
    except (ValueError, TypeError) as error:
        raise type(error)(f"example does not suit the model. {error}") from None
    except MemoryError:
        raise ValueError("example does not fit into the memory. Give a piece of it.") from None
    pixels = resized(given[0], shape[:-1]) if encoding.targets.labels else given[0]
    starts = np.maximum(np.subtract(pixels.shape[:-1], sides), 0) // 2
    middle = as_read(pixels[tuple(map(slice, starts, starts + sides))])
    if pixels.shape[-1] != shape[-1]:
        raise ValueError(
            f"example has {pixels.shape[-1]} channels, but the model takes {shape[-1]}."
        )
    if not np.ptp(middle):
        raise ValueError("example is blank in its middle. Give a piece of it that shows something.")
    return middle


def as_npy(values: np.ndarray) -> bytes:
    """Return the file of a test tensor: a float32 batch of one, with the channels first."""
    np.save(file := io.BytesIO(), np.ascontiguousarray(np.moveaxis(values, -1, 0)[None], "f"))
    return file.getvalue()


def as_tiff(values: np.ndarray, tensors: Tensors) -> bytes:
    """Return the file of a sample image, as ImageJ opens it."""
    axes = "".join(axis.id.upper() for axis in tensors.axes[:-2]) + "CYX"
    values = values if values.dtype in (np.uint8, np.uint16) else values.astype(np.float32)
    planes, file = np.moveaxis(values, -1, -3), io.BytesIO()
    tifffile.imwrite(file, planes, imagej=True, photometric="minisblack", metadata={"axes": axes})
    return file.getvalue()

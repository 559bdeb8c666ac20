"""Gives a converted image to a model in its own units, whole or channel by channel."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nbkit.images.pixels import as_read, resized
from nbkit.images.units.conversion import Conversion
from nbkit.inference.noise_level import damped
from nbkit.inference.predictor import Predictor
from nbkit.nn.encoding import Encoding

Forward = Callable[[np.ndarray], np.ndarray]
"""Gives a model's decoded output for stored pixels, here or on a worker."""


def forward_of(predictor: Predictor) -> Forward:
    """Return the function that normalises pixels as in training, and decodes their output."""
    encoding = predictor.model.image_encoding
    normalised = encoding.inputs.range.normalised

    def forward(pixels: np.ndarray) -> np.ndarray:
        if encoding.targets.labels:  # A classifier was trained on images of one size.
            pixels = resized(pixels, predictor.model.built_input_shape()[:-1])
        return predictor.image(pixels, normalised, encoding.decode)

    return forward


def output(
    forward: Forward, pixels: np.ndarray, conversion: Conversion, encoding: Encoding
) -> np.ndarray:
    """Return probabilities, or the targets' values as read, for pixels that were converted."""

    def through(values: np.ndarray) -> np.ndarray:
        result = forward(np.ascontiguousarray(values))
        if not encoding.least_noise:
            return result
        return damped(as_read(values), result, encoding.least_noise_as_read)

    return by_channel(through, pixels, conversion)


def by_channel(through: Forward, pixels: np.ndarray, conversion: Conversion) -> np.ndarray:
    """Return the output for all channels at once or, if the model takes them so, one by one."""
    if conversion.channels is not None:
        return through(pixels)
    return np.concatenate(list(map(through, np.split(pixels, pixels.shape[-1], -1))), axis=-1)

"""Gives a converted image to a model in its own units, whole or channel by channel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from nbkit.backend import Shape
from nbkit.images.pixels import as_read, resized
from nbkit.images.units.conversion import Conversion
from nbkit.inference.noise_level import damped
from nbkit.inference.predictor import Predictor
from nbkit.inference.tiles import slabs
from nbkit.inference.tiles.tiling import Box, Tile
from nbkit.nn.encoding import Encoding

Forward = Callable[[np.ndarray], np.ndarray]
"""Gives a model's decoded output for stored pixels, here or on a worker."""


def forward_of(predictor: Predictor, reduce: Forward = lambda output: output) -> Forward:
    """Return the function that normalises pixels as in training, and decodes their output.

    That happens tile by tile. Of each tile's output only what `reduce` makes of it is kept.
    """
    encoding = predictor.model.image_encoding
    normalised = encoding.inputs.range.normalised

    def forward(pixels: np.ndarray) -> np.ndarray:
        if encoding.targets.labels:  # A classifier was trained on images of one size.
            pixels = resized(pixels, predictor.model.built_input_shape()[:-1])
        return predictor.image(pixels, normalised, lambda output: reduce(encoding.decode(output)))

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

    return _by_channel(through, pixels, conversion)


def planes(
    predictor: Predictor,
    read: Callable[[int], np.ndarray],
    shape: Shape,
    conversion: Conversion,
    reduce: Forward,
    folder: Path,
    on_tile: Callable[[float], None],
) -> Iterator[np.ndarray]:
    """Yield the `output` for a volume plane by plane, holding only slabs of it, in `folder`.

    `read` gives the converted planes, of which there are `shape`: (planes, height, width).
    Before each tile, `on_tile` is told the share of them that is done.
    """
    encoding, sample = predictor.model.image_encoding, (*shape, predictor.channels)
    normalised, channels = encoding.inputs.range.normalised, read(0).shape[-1]

    def boxes(source: slabs.PlaneSource) -> Iterator[tuple[Box, np.ndarray]]:
        for done, tile in enumerate(tiles := predictor.tiles(sample)):
            on_tile(done / len(tiles))

            def through(pixels: np.ndarray, tile: Tile = tile) -> np.ndarray:
                return reduce(encoding.decode(predictor.tile_output(pixels, tile)))

            yield tile.put, _by_channel(through, source[tile.read], conversion)

    with slabs.spool(folder) as inputs, slabs.spool(folder) as outputs:
        source = slabs.PlaneSource(lambda at: normalised(read(at)), (*shape, channels), inputs)
        yield from slabs.planes_of(boxes(source), predictor.output_shape(sample)[:-1], outputs)


def _by_channel(through: Forward, pixels: np.ndarray, conversion: Conversion) -> np.ndarray:
    """Return the output for all channels at once or, if the model takes them so, one by one."""
    if conversion.channels is not None:
        return through(pixels)
    return np.concatenate(list(map(through, np.split(pixels, pixels.shape[-1], -1))), axis=-1)

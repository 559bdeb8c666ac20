"""Computes one block of a result from values that can be pickled, here or on a worker."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from nbkit.images.boxes import Box, sides_of, within
from nbkit.images.pixels import as_read, full_scale, resize
from nbkit.inference import noise_level, predict
from nbkit.inference.blocks.layout import TileBlock
from nbkit.inference.convert_back import BackConversion
from nbkit.inference.predictor import Predictor
from nbkit.inference.read import InputImage
from nbkit.inference.tiles.tiling import Tile


class BlockTask(NamedTuple):
    """All that a block of a result depends on, apart from the model."""

    number: int
    """Among the blocks of its file."""
    block: TileBlock
    back: BackConversion
    image: InputImage
    """The box `block.read` of the input, as (planes, rows, columns, channels)."""
    filled: np.ndarray
    """Its pixels, with no data missing."""
    effect: np.ndarray | None
    """If `back.damps`, the `noise_level.effects` of a plane that has more blocks than this."""


def compute(predictor: Predictor, task: BlockTask) -> np.ndarray:
    """Return the box `block.put` of the result, as (planes, rows, columns, samples)."""
    block, back, result = task.block, task.back, None

    def converted(window: Box) -> np.ndarray:
        return as_read(back.conversion.apply(task.filled[0][window], None))

    if (effect := task.effect) is None and back.damps:
        least = back.encoding.least_noise_as_read
        (effect,) = noise_level.effects(lambda at: [converted(at)], task.filled.shape[:3], least)
    for tile in block.tiles:
        read, put = _in_block(tile.read, block.read), _in_block(tile.put, block.put)
        planes = _output(predictor, task, tile, task.filled[read])
        for index, output in zip(range(put[0].start, put[0].stop), planes, strict=True):
            if effect is not None:
                x = converted(within(tile.put, block.read[1:]))
                output = noise_level.moved_back(x, output, effect)
            image = back.apply(output, _source(task, index, put[1:]))
            if result is None:
                result = np.empty((*map(len, block.indices), image.shape[-1]), image.dtype)
            result[index][put[1:]] = image
    assert result is not None
    return result


def _in_block(part: Box, box: Box) -> Box:
    return (slice(0, 1),) * (3 - len(part)) + within(part, box[-len(part) :])


def _output(predictor: Predictor, task: BlockTask, tile: Tile, pixels: np.ndarray) -> np.ndarray:
    """Return the planes of a tile's `tile_values`, given the planes that it reads."""
    back, is_volume = task.back, len(tile.read) == 3
    planes = (back.conversion.apply(plane, None) for plane in pixels)
    channels = back.conversion.channels or pixels.shape[-1]
    x = np.empty((*pixels.shape[:-1], channels), np.float32)
    for index, plane in enumerate(map(back.encoding.inputs.range.normalised, planes)):
        x[index] = plane

    def through(values: np.ndarray) -> np.ndarray:
        output = predictor.tile_output(values if is_volume else values[0], tile)
        return back.tile_values(back.encoding.decode(output if is_volume else output[None]))

    return predict.by_channel(through, x, back.conversion)


def _source(task: BlockTask, index: int, window: Box) -> InputImage | None:
    """Return the input at the pixels of a window of one output plane, if the result needs it."""
    (pixels, missing, opacity), block, back = task.image, task.block, task.back
    if missing is None and not back.alpha:
        return None
    planes, rows, columns = block.indices
    at = functools.partial(_on_grid, planes[index], rows[window[0]], columns[window[1]])
    if not back.alpha:
        shares = at(opacity)
    elif back.resizes is None:
        shares = at(opacity) / np.float32(full_scale(opacity.dtype))
    else:
        down, across = (
            [(end + put.start) * ratio - read.start for end in (part.start, part.stop)]
            for part, put, read, ratio in zip(
                window, block.put[1:], block.read[1:], back.resizes, strict=True
            )
        )
        whole = opacity[planes[index]] / np.float32(full_scale(opacity.dtype))
        height, width = sides_of(window)
        box = across[0], down[0], min(across[1], whole.shape[1]), min(down[1], whole.shape[0])
        shares = resize(whole, (height, width), "bilinear", box)
    return InputImage(at(pixels), None if missing is None else at(missing), shares)


def _on_grid(plane: int, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values[plane][np.ix_(rows, columns)]

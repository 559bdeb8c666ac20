"""Pictures of boxes of an image and of its classes, with one pixel for each square of `step`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.images import ImageSet, boxes, nodata
from nbkit.images.boxes import Window
from nbkit.images.cache import Cache
from nbkit.images.units import survey
from nbkit.images.units.statistics import spread
from nbkit.painting.stacks import SliceStack
from nbkit.plots.rendering.pictures import NO_VALUE, class_colours

READ_AT_ONCE = 1024, 1024
SAMPLED_SLICES, SAMPLED_SIDE, PERCENTILES = 3, 512, (0.1, 99.9)
FEW_CHANNELS = [[1, 1, 1]], [[1, 0, 1], [0, 1, 0]], np.eye(3)
"""The colours of one, two and three channels."""


class Contrast(NamedTuple):
    """`black` and `white` count from 0 to 1 over the automatic range. No channel means all."""

    channel: int | None = None
    black: float = 0.0
    white: float = 1.0


class ImagePictures:
    """Draws stored pixels. All slices of a stack share one range, so a dark one looks dark."""

    def __init__(self, images: ImageSet, are_photos: bool) -> None:
        self._images, self._are_photos = images, are_photos
        self._reduced = Cache(2**27)
        self.ranges: dict[str, np.ndarray] = {}
        """Each channel's automatic black and white, for the stacks that have been drawn."""

    def rgb(
        self, stack: SliceStack, number: int, box: Window, step: int, contrast: Contrast
    ) -> np.ndarray:
        index = stack.planes[number]
        key = index, step, *((span.start, span.stop) for span in box)
        values = self._reduced.get(key, lambda: self._means(index, box, step))
        if stack.name not in self.ranges:
            self.ranges[stack.name] = self._range(stack, index)
        channel, black, white = contrast
        chosen = slice(None) if channel is None or stack.channels == 1 else [channel]
        low, high = self.ranges[stack.name][:, chosen]
        shares = ((values[..., chosen] - low) / (high - low) - black) / (white - black)
        pixels = (np.nan_to_num(shares).clip(0, 1) @ _channel_colours(len(low))).clip(0, 1)
        pixels = (255 * pixels + 0.5).astype(np.uint8)
        pixels[np.isnan(shares).all(axis=2)] = NO_VALUE
        return pixels

    def _floats(self, index: int, pixels: np.ndarray) -> np.ndarray:
        declared = survey.declared_nodata(self._images, self._images.entries[index])
        values = pixels.astype(np.float64 if pixels.dtype == np.float64 else np.float32)
        if (missing := nodata.find(pixels, declared)) is not None:
            values[missing] = np.nan
        return values

    def _means(self, index: int, box: Window, step: int) -> np.ndarray:
        """Return the mean of each square, or NaN if it lacks data."""
        rows, sides = dict[int, list[np.ndarray]](), [span.stop for span in box]
        for (row, _), cell in boxes.cells(box, READ_AT_ONCE, sides):
            down, across = boxes.overlap(cell, box)
            values = self._floats(index, self._images.stored_window([index], (down, across))[0])
            for _ in range(step.bit_length() - 1):
                values = _halved(_halved(values).swapaxes(0, 1)).swapaxes(0, 1)
            rows.setdefault(row, []).append(values)
        return np.vstack([np.hstack(row) for row in rows.values()])

    def _range(self, stack: SliceStack, shown: int) -> np.ndarray:
        samples = []
        for index in {shown, *(stack.planes[n] for n in spread(len(stack.planes), SAMPLED_SLICES))}:
            if (pixels := self._images.sample(index)) is not None:
                down, across = (-(-side // SAMPLED_SIDE) for side in pixels.shape[:2])
                values = self._floats(index, pixels[::down, ::across])
                samples.append(values.reshape(-1, stack.channels))
        channels = list(np.concatenate(samples).T)
        if self._are_photos:  # A range for each channel would change their colours.
            return np.transpose([_ends(np.concatenate(channels))] * stack.channels)
        return np.transpose([_ends(values) for values in channels])


def _halved(values: np.ndarray) -> np.ndarray:
    """Return the mean of each two rows. A last row without a partner stays."""
    means = values[::2].copy()
    pairs = means[: len(values) // 2]
    pairs += values[1::2]
    pairs /= 2
    return means


def _ends(values: np.ndarray) -> np.ndarray:
    """Return a range without hot pixels, unless those are all that there is to see."""
    values = values[np.isfinite(values)]
    for percentiles in (PERCENTILES, (0, 100)) if values.size else ():
        if np.ptp(ends := np.percentile(values, percentiles)):
            return ends.astype(values.dtype)
    return np.array([values.min(initial=0), values.max(initial=1)])


def _channel_colours(count: int) -> np.ndarray:
    """Return what each channel adds to red, green and blue."""
    if count <= len(FEW_CHANNELS):
        return np.array(FEW_CHANNELS[count - 1], np.float32)
    colours = class_colours(count + 1)[1:-1].astype(np.float32)
    return colours / np.maximum(colours.sum(axis=0) / 1.5, 255)


def class_picture(classes: np.ndarray, step: int, colours: Sequence[str]) -> np.ndarray | None:
    """Return positions in the classes as RGBA that is clear for -1, or None if all of it is.

    A square gets the class in its middle or, so that thin strokes stay, any that it has.
    """
    if classes.max() < 0:
        return None
    middle = any_class = classes
    for axis, side in enumerate(classes.shape if step > 1 else ()):
        starts = np.arange(0, side, step)
        middle = middle.take(starts + step // 2, axis, mode="clip")
        any_class = np.maximum.reduceat(any_class, starts, axis)
    table = [[*bytes.fromhex(colour[1:]), 255] for colour in colours]
    return np.array([*table, [0, 0, 0, 0]], np.uint8)[np.where(middle < 0, any_class, middle)]

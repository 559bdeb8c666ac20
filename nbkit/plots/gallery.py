"""A row of labelled pictures, and ways to make one picture out of many."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Scale, full_limits
from nbkit.plots.rendering.section import MIDDLE, Section
from nbkit.plots.rendering.sheet import Box, Sheet


class GalleryData(NamedTuple):
    title: str
    labels: tuple[str, ...]
    pictures: tuple[np.ndarray, ...]
    """8-bit RGB. Without any, the title is shown as a message."""


def mosaic(tiles: Sequence[np.ndarray], aspect: float) -> np.ndarray:
    """Return RGB tiles of one size in a grid, about `aspect` times as wide as it is high."""
    rows = max(round(math.sqrt(len(tiles) / aspect)), 1)
    columns = math.ceil(len(tiles) / rows)
    height, width = (side + 1 for side in tiles[0].shape[:2])
    result = np.full((rows * height + 1, columns * width + 1, 3), 128, np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // columns * height + 1, index % columns * width + 1
        result[top : top + height - 1, left : left + width - 1] = tile
    return result


def stretched(values: np.ndarray, section: Section = MIDDLE) -> np.ndarray:
    """Return a sample as 8-bit RGB, from its least value to its greatest."""
    low, high = full_limits(values)
    return Scale(low, high if high > low else low + abs(low) + 1, section=section).rgb(values)


def scattered(
    tiles: Sequence[np.ndarray], points: np.ndarray, height: int = 300, width: int = 800
) -> np.ndarray:
    """Each RGB tile, at most 32 pixels across, at its point."""
    result = np.full((height, width, 3), 128, np.uint8)
    spans = np.ptp(points[:, :2], axis=0)
    places = (points[:, :2] - points[:, :2].min(axis=0)) / np.where(spans > 0, spans, 1)
    for tile, (x, y) in zip(tiles, places, strict=True):
        every = math.ceil(max(tile.shape[:2]) / 32)
        small = tile[::every, ::every]
        top, left = int(y * (height - small.shape[0])), int(x * (width - small.shape[1]))
        result[top : top + small.shape[0], left : left + small.shape[1]] = small
    return result


class GalleryDrawing(Drawing[GalleryData]):
    @staticmethod
    def layout(data: GalleryData) -> Hashable:
        return data.title, len(data.pictures)

    def __init__(self, sheet: Sheet, data: GalleryData) -> None:
        super().__init__(sheet, data)
        (sheet.title if data.pictures else sheet.message)(data.title)
        self._pitch = pitch = (sheet.width - 8) / max(len(data.pictures), 1)
        self._cells = [
            (
                sheet.moves(sheet.picture(Box(4 + i * pitch, 38, pitch - 6, sheet.height - 42))),
                sheet.moves(sheet.note(4 + i * pitch, 29)),
            )
            for i in range(len(data.pictures))
        ]

    def update(self, data: GalleryData) -> None:
        for (picture, text), label, pixels in zip(self._cells, *data[1:], strict=True):
            picture.pixels = pixels
            text.set_text(self.sheet.fit(label, self._pitch - 6))

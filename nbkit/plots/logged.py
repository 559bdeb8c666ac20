"""An image or a batch that a callback has logged, as one picture."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nbkit.plots.gallery import mosaic
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Scale, robust_limits
from nbkit.plots.rendering.section import MIDDLE, Section
from nbkit.plots.rendering.sheet import Box, Sheet, number


class LoggedData(NamedTuple):
    name: str
    step: int
    pixels: np.ndarray | None
    """(height, width), or with the channels last an image, or a batch of images or of volumes.
    None if there is none yet."""
    section: Section = MIDDLE


def as_batch(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    return pixels[None] if pixels.ndim == 3 else pixels


def scale_of(pixels: np.ndarray) -> Scale:
    """Return the customary range that the values are in, which holds still, or else their own."""
    if pixels.dtype == np.uint8:
        return Scale(0, 255)
    batch = as_batch(pixels)
    low, high = robust_limits(batch.reshape(-1, *batch.shape[-2:]))
    if 1 / 8 < max(-low, high) < 1.5:
        return Scale(0, 1) if low > -high / 3 else Scale(-1, 1)
    is_flat = not high - low > 1e-6 * max(abs(low), abs(high))
    return Scale(min(low, 0), max(high, 1)) if is_flat else Scale(low, high)


def picture_of(pixels: np.ndarray, scale: Scale, aspect: float) -> np.ndarray:
    """Return 8-bit RGB. A batch becomes a grid, about `aspect` times as wide as it is high."""
    tiles = [scale.rgb(image) for image in as_batch(pixels)]
    if len(tiles) == 1:
        return tiles[0]
    height, width = tiles[0].shape[:2]
    # Rows that come out full, where there are such, keep a batch's classes in their columns.
    best = np.sqrt(len(tiles) * width / height / aspect)
    full = [rows for rows in range(1, len(tiles) + 1) if len(tiles) % rows == 0]
    rows = min(full, key=lambda rows: abs(np.log(rows / best)))
    is_near = best / 1.5 <= rows <= best * 1.5
    return mosaic(tiles, len(tiles) / (rows if is_near else best) ** 2)


def all_views(pixels: np.ndarray, section: Section, aspect: float) -> np.ndarray:
    """Return `picture_of` in the pixels' own range. Volumes have their XZ views under the XY."""
    scale, sections = scale_of(pixels), section.views(as_batch(pixels).shape[1:])
    views = [
        picture_of(pixels, scale._replace(section=s), aspect * len(sections)) for s in sections
    ]
    width = max(view.shape[1] for view in views)
    margins = ([(2 * bool(i), 0), (0, width - v.shape[1]), (0, 0)] for i, v in enumerate(views))
    return np.vstack(
        [np.pad(v, m, constant_values=128) for v, m in zip(views, margins, strict=True)]
    )


class LoggedDrawing(Drawing[LoggedData]):
    @staticmethod
    def layout(data: LoggedData) -> Hashable:
        return data.name, data.pixels is None

    def __init__(self, sheet: Sheet, data: LoggedData) -> None:
        super().__init__(sheet, data)
        if data.pixels is None:
            sheet.message("No images yet. A callback adds them with moment.log_image.")
        else:
            room = max(sheet.width - (290 if data.pixels.ndim == 5 else 200), 70)
            self._room = sheet.width - 22 - sheet.title(data.name, room)
        self._caption = sheet.moves(sheet.note(sheet.width - 14, 11, ha="right"))
        self._picture = sheet.moves(sheet.picture(Box(4, 24, sheet.width - 18, sheet.height - 28)))

    def update(self, data: LoggedData) -> None:
        if data.pixels is not None:
            scale, box = scale_of(data.pixels)._replace(section=data.section), self._picture.box
            self._picture.pixels = picture_of(data.pixels, scale, box.width / box.height)
            shown = f"{number(scale.low)} to {number(scale.high)}"
            plane = data.section.label(as_batch(data.pixels).shape[1:])
            parts = plane, f"step {data.step:,}", f"drawn from {shown}"
            self._caption.set_text(self.sheet.fit(", ".join(filter(None, parts)), self._room))

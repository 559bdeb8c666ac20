"""Draws a file of label images in colour, as their small numbers look black in most viewers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from nbkit.base.tables import one_line
from nbkit.images.formats.pictures import preview_files
from nbkit.images.units.units import Units
from nbkit.images.writing import ResultStack
from nbkit.plots.rendering.pictures import NO_VALUE, label_colours
from nbkit.plots.rendering.section import nearest

LONGEST_SIDE, MOST_PLANES, MOST_LISTED = 2048, 16, 24
READ_SIDE = 2048
"""A result is read in windows of about this side."""
LEAST_WIDTH, LEAST_CELL, LINE, GAP = 320, 110, 20, 6


def in_colours(numbers: np.ndarray, targets: Units) -> np.ndarray:
    """Return a plane of labels as RGB. Listed classes have the colours of the table of scores."""
    if not targets.classes:
        return label_colours(numbers)
    colours = np.full((*numbers.shape, 3), NO_VALUE, np.uint8)
    for value, colour in zip(targets.classes, targets.class_colours, strict=True):
        colours[numbers == value] = colour
    return colours


def _sampled(result: ResultStack, position: int, channel: int, step: int) -> np.ndarray:
    """Return every `step`th row and column of one image, which is never in memory as a whole."""
    side = step * max(READ_SIDE // step, 1)
    rows, columns = (
        [slice(start, min(start + side, length)) for start in range(0, length, side)]
        for length in (result.height, result.width)
    )

    def part(down: slice, across: slice) -> np.ndarray:
        return result.box([position], (down, across))[0, ::step, ::step, channel].copy()

    return np.block([[part(down, across) for across in columns] for down in rows])


def draw(results: Sequence[ResultStack], targets: Units) -> bytes:
    """Return a PNG of a file's images, or of evenly spaced ones, above a key to the colours."""
    planes = [(r, at, c) for r in results for at in range(r.count) for c in range(r.channels)]
    chosen = nearest(len(planes), min(len(planes), MOST_PLANES))
    across = math.ceil(math.sqrt(len(chosen)))
    step = math.ceil(across * max(max(r.height, r.width) for r in results) / LONGEST_SIDE)
    tiles = [in_colours(_sampled(*planes[place], step), targets) for place in chosen]
    heading = LINE * (len(planes) > 1)
    height = max(tile.shape[0] for tile in tiles) + heading + GAP
    width = max(LEAST_CELL, *(tile.shape[1] for tile in tiles)) + GAP

    named = zip(targets.class_names, targets.class_colours, strict=False) if targets.classes else ()
    key: list[tuple[str, tuple[int, ...]]] = [(name, tuple(rgb.tolist())) for name, rgb in named]
    notes = ["A preview: measure the label file, not this picture."]
    notes += [f"It shows 1 in {step} rows and columns."] * (step > 1)
    if len(key) > MOST_LISTED:
        notes.insert(0, f"And {len(key) - MOST_LISTED} more classes.")
    lines = key[:MOST_LISTED] + [(note, ()) for note in notes]

    top = height * math.ceil(len(tiles) / across)
    size = max(across * width - GAP, LEAST_WIDTH), top + LINE * len(lines)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12)
    for number, (place, tile) in enumerate(zip(chosen, tiles, strict=True)):
        x, y = width * (number % across), height * (number // across)
        sheet.paste(Image.fromarray(tile), (x, y + heading))
        if heading:
            pen.text((x + 2, y + 3), f"{place + 1:,} of {len(planes):,}", "black", font)
    for number, (text, colour) in enumerate(lines):
        y = top + LINE * number
        if colour:
            pen.rectangle((2, y + 1, 14, y + 13), colour, "grey")
        pen.text((20 if colour else 2, y), one_line(text), "black", font)
    return preview_files.png(sheet)

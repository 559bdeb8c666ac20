"""The page's pictures, as PNG files in memory."""

from __future__ import annotations

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from nbkit.backend.windows import to_float
from nbkit.images import nodata
from nbkit.images.units.units import Units
from nbkit.inference.predictor import Predictor
from nbkit.plots.confusion import Confusion
from nbkit.plots.rendering.pictures import Display, Scale
from nbkit.run.recipe import Recipe
from nbkit.run.reporting.figures import display_of
from nbkit.run.scoring.preview import previews_of

THUMBNAIL_SIDE, SIDE, ROWS, MISTAKES = 200, 256, 2, 3
_BEFORE = {
    "denoise": "Before, with noise added as a test",
    "upscale": "Before, shrunk as a test",
}
_TRUTH = {"segment": "Your mask", "pairs": "Its partner"}


def _png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(pixels: np.ndarray) -> bytes:
    """Return a small picture of stored pixels, in the contrast that the panels would give them."""
    step = max(max(pixels.shape[:2]) // THUMBNAIL_SIDE, 1)
    values = to_float(pixels := pixels[::step, ::step])
    if (missing := nodata.find(pixels)) is not None:
        values[missing] = np.nan
    return _png(Display().fitted(Scale(units=Units(dtype=pixels.dtype.name)), values).rgb(values))


class Comparison(NamedTuple):
    """For a few images, the name and a picture under each heading."""

    headings: list[str]
    rows: list[tuple[str, list[bytes]]]


def worst_mistakes(shown: Confusion) -> Comparison:
    """Return one row with a classifier's worst mistakes, or no row if it makes none."""
    worst, names = shown.mistakes[:MISTAKES], shown.classes
    headings = [f"{names[m.true]}, taken for {names[m.found]} ({m.probability:.0%})" for m in worst]
    row = ", ".join(m.name for m in worst), [_png(np.asarray(shown.picture(m))) for m in worst]
    return Comparison(headings, [row] * bool(worst))


def before_and_after(task: str, recipe: Recipe, predictor: Predictor) -> Comparison:
    source = recipe.validation or recipe.data
    count = min(ROWS, len(source.trained_names()))
    inputs, targets, names = previews_of(recipe, source, count, SIDE)
    display, rows = display_of(recipe), []
    for name, x, target in zip(names, inputs, targets, strict=True):
        result = recipe.task.predictions(predictor.forward(x[None]))[0]
        first, second = display.scales(x, target if recipe.task.has_truth else None, result)
        before = first.rgb(x)
        third = second.over(before, target) if recipe.task.has_truth else second.removed(x, result)
        rows.append((name, [_png(p) for p in (before, second.over(before, result), third)]))
    last = _TRUTH.get(task, "The original") if recipe.task.has_truth else "What was removed"
    return Comparison([_BEFORE.get(task, "Before"), "After", last], rows)

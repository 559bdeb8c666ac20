"""The page's pictures, as PNG files in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from nbkit.app.previews import in_colours
from nbkit.app.storage import Json
from nbkit.backend.windows import to_float
from nbkit.images import ImageSet, nodata
from nbkit.images.formats.pictures import preview_files
from nbkit.images.pixels import full_scale
from nbkit.images.units.units import Units
from nbkit.inference.predictor import Predictor
from nbkit.nn.encoding import Encoding
from nbkit.plots.confusion import Confusion
from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.pictures import Display, Scale, channels_caption
from nbkit.plots.rendering.section import MIDDLE, Section, nearest
from nbkit.run.recipe import Recipe
from nbkit.run.reporting import figures
from nbkit.run.scoring.preview import Preview, previews_of
from nbkit.run.state.history import History

THUMBNAIL_SIDE, SIDE, ROWS, MISTAKES = 200, 256, 2, 3
MIDDLE_SIDE = 2048
"""The picture of a large image shows so much of its middle, and that of a volume a quarter."""
_BEFORE = {
    "denoise": "Before, with noise added as a test",
    "upscale": "Before, shrunk as a test",
}
_TRUTH = {"segment": "Your mask", "pairs": "Its partner", "instances": "Compared with your labels"}


def _png(pixels: np.ndarray) -> bytes:
    return preview_files.png(Image.fromarray(pixels))


def _small(pixels: np.ndarray) -> np.ndarray:
    step = max(max(pixels.shape[:2]) // THUMBNAIL_SIDE, 1)
    return pixels[::step, ::step].copy()


def _in_contrast(pixels: np.ndarray, section: Section = MIDDLE) -> np.ndarray:
    values = to_float(pixels)
    if (missing := nodata.find(pixels)) is not None:
        values[missing] = np.nan
    scale = Scale(units=Units(dtype=pixels.dtype.name))
    return Display(section=section).fitted(scale, values).rgb(values)


def shown_shares(images: ImageSet, planes: Sequence[int]) -> tuple[float, ...]:
    """Return how much of the height and width of an image or a volume its picture shows."""
    entry, side = images.entries[planes[0]], MIDDLE_SIDE // (4 if len(planes) > 1 else 1)
    is_large = images.has_windows(entry)
    return tuple(min(side / own, 1) if is_large else 1 for own in (entry.height, entry.width))


def of_file(
    images: ImageSet,
    planes: Sequence[int],
    along: str | None = None,
    made_by: Encoding | None = None,
    shares: Sequence[float] = (),
) -> list[bytes]:
    """Return a small picture of an image, or two of a volume: its middle XY and XZ planes.

    If it is a result that was `made_by` a model of classes or objects, each gets a colour. `shares`
    take the place of its own `shown_shares`.
    """
    places = nearest(len(planes), min(len(planes), THUMBNAIL_SIDE))
    entry, section = images.entries[planes[0]], Section.through(images.voxel_size(planes[0]), along)
    sides = zip((entry.height, entry.width), shares or shown_shares(images, planes), strict=True)
    rows, columns = (slice(round(n * (1 - s) / 2), math.ceil(n * (1 + s) / 2)) for n, s in sides)
    pixels = np.stack(
        [_small(images.stored_window([planes[p]], (rows, columns))[0]) for p in places]
    )
    shape = len(planes), rows.stop - rows.start, columns.stop - columns.start, 1
    section = section.regridded(shape, pixels.shape)
    pixels = pixels if len(planes) > 1 else pixels[0]
    views = section.views(pixels.shape)
    if (
        made_by is None
        or not (made_by.targets.are_objects or made_by.head == "softmax")
        or entry.channels > 1
    ):
        return [_png(_in_contrast(pixels, view)) for view in views]
    planes_of_numbers = (
        np.rint(to_float(v.of(pixels))[..., 0] * full_scale(pixels.dtype)) for v in views
    )
    return [_png(in_colours(numbers, made_by.targets)) for numbers in planes_of_numbers]


class Comparison(NamedTuple):
    """For a few images, the name and a picture under each heading."""

    headings: list[str]
    names: list[str]
    draw: Callable[[int, int, Section], np.ndarray]
    """Gives the picture in a row and a column, at any plane."""
    shape: tuple[int, ...] = ()
    """Of an input."""
    section: Section = MIDDLE
    legend: Sequence[tuple[str, str]] = ()
    """Colours, each with its meaning."""

    def png(self, row: int, column: int, section: Section = MIDDLE) -> bytes:
        return _png(self.draw(row, column, section))

    def shown(self) -> Json:
        planes = len(self.shape) == 4 and {"counts": self.shape[:2], "letter": self.section.letter}
        named = {"headings": self.headings, "names": self.names, "legend": list(self.legend)}
        return named | {"planes": planes or None}


def worst_mistakes(shown: Confusion) -> Comparison:
    """Return one row with a classifier's worst mistakes, or no row if it makes none."""
    worst, names = shown.mistakes[:MISTAKES], shown.classes
    headings = [f"{names[m.true]}, taken for {names[m.found]} ({m.probability:.0%})" for m in worst]
    row = [", ".join(filter(None, [*(m.name for m in worst), shown.channels]))] * bool(worst)
    return Comparison(
        headings, row, lambda _, column, at: np.asarray(shown.picture(worst[column], at))
    )


def before_and_after(
    task: str, recipe: Recipe, predictor: Predictor, step: int, history: History
) -> Comparison:
    source, has_truth = recipe.validation or recipe.data, recipe.task.has_truth
    assert source.image_set is not None
    count = min(ROWS, len(source.trained_names()), len(source.image_set.volumes(source.along)))
    x, y, names = previews_of(recipe, source, count, SIDE)
    count = len(names)
    results = recipe.task.predictions(np.concatenate([predictor.forward(one[None]) for one in x]))
    preview = Preview(
        step, recipe.is_held_out, names, x, results, y if has_truth else None, recipe.task
    )
    data = figures.reconstructions(preview, recipe, history)
    scales = [data.scales(row) for row in range(count)]

    def draw(row: int, column: int, section: Section) -> np.ndarray:
        first, second = (scale.at(section) for scale in scales[row])
        before, result = first.rgb(x[row]), data.outputs[row]
        if column < 2:
            return second.over(before, result) if column else before
        if data.targets is None:
            return second.removed(x[row], result)
        if data.tallies:
            return second.error(result, data.targets[row], before)
        return second.over(before, data.targets[row])

    last = _TRUTH.get(task, "The original") if has_truth else "What was removed"
    headings = [_BEFORE.get(task, "Before"), "Objects found" if data.tallies else "After", last]
    notes = (channels_caption(scales[0][side]) for side in (0, 1, 1))
    headings = [", ".join(filter(None, pair)) for pair in zip(headings, notes, strict=True)]
    words = outlines.in_words(*data.tallies) if data.tallies else []
    legend = list(zip(outlines.COLOURS.values(), words, strict=False))
    return Comparison(headings, list(names), draw, x.shape[1:], data.display.section, legend)

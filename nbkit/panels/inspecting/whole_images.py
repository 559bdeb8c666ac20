"""Whole images and the slices of stacks, one at a time, as a run's model takes them."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbkit.batches import Batches
from nbkit.images import nodata
from nbkit.images.formats.series import Decoding
from nbkit.images.origins import Origin, Page
from nbkit.images.pixels import full_scale
from nbkit.images.sets import find
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.units.units import Range
from nbkit.inference import convert, convert_back, read
from nbkit.inference.noise_level import damped
from nbkit.inference.predictor import Predictor
from nbkit.nn.tracing import receptive_field
from nbkit.plots.rendering.pictures import Display, as_image
from nbkit.run.recipe import Recipe
from nbkit.run.reporting.figures import display_of
from nbkit.run.scoring.preview import Preview

MOST_VALUES = 100 * 10**6
"""In one image or slice, which is held as floats several times over."""
CACHE_BYTES = 2**27


class WholeImage(NamedTuple):
    """An input in the model's units, with its target if that is known."""

    name: str
    x: np.ndarray
    target: np.ndarray | None
    display: Display
    missing: np.ndarray | None = None
    """Where the input's file holds no data."""
    by_plane: bool = False
    """Whether the model takes the channels one by one."""
    depth: int = 0
    """The slice to show, if the sample is a volume."""
    warning: str = ""


class Prediction(NamedTuple):
    """An input, a result and any target as images of one size, with NaN for missing data."""

    step: int
    x: np.ndarray
    result: np.ndarray
    target: np.ndarray | None
    score: str


def predict(recipe: Recipe, predictor: Predictor, image: WholeImage, step: int) -> Prediction:
    """Return a model's result for an image, and its score where the truth is known."""
    task, x = recipe.task, image.x
    target = image.target if task.has_truth else None
    planes = np.split(x, x.shape[-1], axis=-1) if image.by_plane else [x]
    least = recipe.model.image_encoding.least_noise
    results = [damped(plane, task.predictions(predictor.image(plane)), least) for plane in planes]
    result, score = np.concatenate(results, axis=-1) if image.by_plane else results[0], ""
    if target is not None and result.shape[:-1] == target.shape[:-1]:
        scored = Preview(step, True, (image.name,), x[None], result[None], target[None], task)
        if (value := scored.score(0)) is not None:
            score = f"{value:.1f}{scored.unit}"
    depths = len(x) if x.ndim == 4 else 1

    def flat(values: np.ndarray) -> np.ndarray:
        return values[image.depth * len(values) // depths] if values.ndim == 4 else as_image(values)

    shape = (flat(result) if result.ndim == x.ndim else flat(x)).shape[:2]

    def aligned(values: np.ndarray, scale: float | None = None) -> np.ndarray:
        values = flat(values)
        if values.shape[:2] != shape:
            values = convert_back.on_grid(values, shape, scale)
        if image.missing is None:
            return values
        missing = convert_back.missing_in_output(image.missing, values.shape, predictor.scale)
        return np.where(missing, np.nan, values)

    if result.ndim == 1 < x.ndim and task.head == "softmax":  # One class for the whole image.
        result, target = result[None, None], None if target is None else target.reshape(1, 1, -1)
    truth = None if target is None else aligned(target)
    return Prediction(step, aligned(x, predictor.scale), aligned(result), truth, score)


class Collection(ABC):
    """Files, each of one or more slices."""

    def __init__(self, recipe: Recipe, slices: list[int]) -> None:
        self._recipe = recipe
        self.slices = slices
        """How many each file has."""

    @abstractmethod
    def load(self, file: int, place: int) -> WholeImage:
        """Read one slice of a file."""


class Samples(Collection):
    """The examples of arrays or of a Dataset. The slices are those of volumes."""

    def __init__(self, recipe: Recipe, source: Batches) -> None:
        self._examples = x, _, _ = source.fixed_examples()
        super().__init__(recipe, [x.shape[1] if x.ndim == 5 else 1] * len(x))

    def load(self, file: int, place: int) -> WholeImage:
        x, y, names = self._examples
        name = names[file] + f", slice {place}" * (x.ndim == 5)
        return WholeImage(name, x[file], y[file], display_of(self._recipe), depth=place)


class _Files(Collection):
    def __init__(self, recipe: Recipe, images: ImageSet) -> None:
        self._images, self._encoding = images, recipe.model.image_encoding
        self._entries = images.entries
        indices: dict[Origin, list[int]] = {}
        for index, entry in enumerate(self._entries):
            indices.setdefault(entry.origin, []).append(index)
        self._indices = list(indices.values())
        self._conversions = convert.StackConversions(self._encoding, images.axes is not None)
        super().__init__(recipe, [len(indices) for indices in self._indices])

    def _name(self, file: int, page: Page, number: int, pages: int) -> str:
        """Return a slice's name, or raise if it is too large to show."""
        first, stack = self._entries[self._indices[file][0]], page.stack
        name = first.name.removesuffix(f"[{first.page}]") + f"[{number}]" * (pages > 1)
        if stack.height * stack.width * stack.channels > MOST_VALUES:
            raise ValueError(
                f"{name} has {stack.height:,}×{stack.width:,}×{stack.channels} values, and the "
                f"viewer shows up to {MOST_VALUES // 10**6} million. Use run.restore for it."
            )
        if len(axes := stack.separate_axes) < 2:
            return name
        places = np.unravel_index(page.position, [size for _, size in axes])
        return f"{name} " + " ".join(f"{a}={at}" for (a, _), at in zip(axes, places, strict=True))

    def _display(self, dtype: np.dtype, divisor: int | None) -> Display:
        """Return the run's display, in the units of a file whose type may be another."""
        display, full = display_of(self._recipe), full_scale(dtype)
        if not self._encoding.converts or self._encoding.inputs.exposure:
            return display
        units = display.inputs.units
        own = Range.of(*np.multiply(units.range, (divisor or full) / full))
        inputs = display.inputs._replace(units=replace(units, range=own, dtype=dtype.name))
        same = display.targets == display.inputs and not self._encoding.paired
        return display._replace(inputs=inputs, targets=inputs if same else display.targets)


class TaskImages(_Files):
    """Images that are given the training task: its noise, shrinking and transform, or targets."""

    def source(self, index: int) -> Batches:
        """Return the run's task on one image, or raise if that does not suit it."""
        return self._recipe.data.applied_to(self._images[index : index + 1], "The image")

    def load(self, file: int, place: int) -> WholeImage:
        images, index = self._images, self._indices[file][place]
        entry = self._entries[index]
        page = images.page_of(entry)
        pages = images.pages_of(entry)
        name = self._name(file, page, entry.page, len(pages))
        with _reading(name):
            pixels, source = images.stored_pixels(index), self.source(index)
            conversion, doubt = self._conversions.of(entry.origin, page, pages, page.stack.channels)
        display = self._display(page.stack.dtype, conversion.divisor)
        warning = f"{name} {doubt}" if doubt else ""
        if receptive_field(self._recipe.model) is None:
            x, y, _ = source.preview_examples(1, None)
            return WholeImage(name, x[0], y[0], display, warning=_ONE_SIZE)
        x, y = next(source.whole_pairs())
        missing = nodata.find(pixels, page.stack.series.nodata)
        if source.preprocessing.transform or (missing is not None and missing.shape != x.shape):
            missing = None  # The input's pixels may not be where the file's are.
        return WholeImage(name, x, y, display, missing, warning=warning)


class PlainImages(_Files):
    """Images that the model gets as they are, as in `predict` and `restore`."""

    def __init__(self, recipe: Recipe, images: ImageSet) -> None:
        super().__init__(recipe, images)
        self._channels = recipe.data.x_shape[-1]
        self.slices = [len(self._pages(file)[0]) for file in range(len(self._indices))]

    def _pages(self, file: int) -> tuple[list[Page], str | None]:
        origin = self._entries[self._indices[file][0]].origin
        return read.pages_for(origin, self._images.axes, self._channels, self._encoding)

    def load(self, file: int, place: int) -> WholeImage:
        origin, (pages, doubt) = self._entries[self._indices[file][0]].origin, self._pages(file)
        page, name = pages[place], self._name(file, pages[place], place, len(pages))
        with _reading(name):
            pixels = origin.pixels(page, Decoding.ON_WHITE)
            conversion, warning = self._conversions.of(origin, page, pages, self._channels)
        missing = nodata.find(pixels, page.stack.series.nodata)
        pixels, by_plane = conversion.apply(pixels, missing), conversion.channels is None
        warnings = [f"{name} {text}" for text in (doubt, warning) if text]
        if receptive_field(self._recipe.model) is None:
            pixels, missing = _middle(pixels, *self._recipe.data.x_shape[:2]), None
            warnings.append(_ONE_SIZE)
        x = self._encoding.inputs.range.normalised(pixels)
        display = self._display(page.stack.dtype, conversion.divisor)
        return WholeImage(name, x, None, display, missing, by_plane, warning=" ".join(warnings))


_ONE_SIZE = "The model takes only one size, so this is the middle of the image."


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        raise ValueError(f"{name} cannot be shown, since {str(error).rstrip('.')}.") from error


def _middle(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = max(pixels.shape[0] - height, 0) // 2, max(pixels.shape[1] - width, 0) // 2
    return pixels[top : top + height, left : left + width]


def own_images(recipe: Recipe) -> Collection:
    """Return a run's held-out images, or without any its training images."""
    source = recipe.validation or recipe.data
    if source.image_set is None or recipe.data.image_set is None:
        return Samples(recipe, source)
    return TaskImages(recipe, source.image_set)


def given_images(recipe: Recipe, source: Any) -> list[Collection]:
    """Return a user's images with the training task, if it suits them, and then as they are."""
    if len(recipe.data.x_shape) != 3:
        raise ValueError("The model's samples are not 2-D images, so it cannot be given an image.")
    index = functools.partial(find.index, source, cache_bytes=CACHE_BYTES)
    images = source if isinstance(source, ImageSet) else index("native", None)
    plain = PlainImages(recipe, images)
    if (trained_on := recipe.data.image_set) is None:
        return [plain]
    encoding, depth = recipe.model.image_encoding, trained_on.entries[0].channels
    with suppress(ValueError):
        if not isinstance(source, ImageSet):
            is_picture = encoding.inputs.kind != "measured"
            mode = {1: "L", 3: "RGB"}.get(depth, "native") if is_picture else "native"
            images = index(mode, encoding.axes.get(images.entries[0].origin.series[0].axes))
        with_task = TaskImages(recipe, images)
        if with_task.source(0).x_shape == recipe.data.x_shape:
            return [with_task, plain]
    return [plain]

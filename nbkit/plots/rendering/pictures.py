"""Turns inputs, results and targets into 8-bit RGB, and their values back into the files' units."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps

from nbkit.batches import Batches
from nbkit.images import mask_colours
from nbkit.images.units.statistics import ValueSample
from nbkit.images.units.units import UNIT, Range, Units
from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.section import MIDDLE, Section

CONTRASTS = "auto", "stretch", "min to max", "0 to 1"
NO_VALUE = 96, 96, 128
"""The colour of NaN, of infinities, and of a label that is no class."""
FULL_ERROR = 0.25
"""The share of the drawn range at which an error gets the brightest colour."""
OPACITY = 0.55
"""Of the colours of classes, over an input."""
OBJECT_COLOURS = 256
MOST_APART = 8
"""Two sides share a range unless it is this many times too wide or narrow for one of them."""

Limits = tuple[float, float]


def as_image(values: np.ndarray, section: Section = MIDDLE) -> np.ndarray:
    """Return a sample as (height, width, channels).

    A volume gives its section, and a vector is folded to a square.
    """
    if values.ndim == 4:
        return section.of(values)
    if values.ndim not in (2, 3):
        side = math.isqrt(max(values.size, 1) - 1) + 1
        values = np.pad(values.ravel(), (0, side * side - values.size)).reshape(side, side)
    return values[..., None] if values.ndim == 2 else values


@functools.cache
def class_colours(count: int) -> np.ndarray:
    """Return a colour for each class, of which the first is black, and then `NO_VALUE`."""
    return np.array([*mask_colours.distinct(count), NO_VALUE], np.uint8)


def label_colours(labels: np.ndarray) -> np.ndarray:
    """Return a plane of numbers as 8-bit RGB, with 0 in black and a colour for each other."""
    numbers, colours = np.nan_to_num(labels, nan=-1).astype(np.int64), class_colours(OBJECT_COLOURS)
    places = np.where(numbers > 0, (numbers - 1) % (OBJECT_COLOURS - 1) + 1, numbers.clip(-1))
    return colours[places]


def _with_gaps(picture: np.ndarray, plane: np.ndarray) -> np.ndarray:
    """Return a picture that is tinted with `NO_VALUE` where a marked plane has none."""
    gaps = np.isnan(plane[..., 0])
    picture[gaps] = (1 - OPACITY) * picture[gaps] + OPACITY * np.array(NO_VALUE)
    return picture


@functools.cache
def _error_colours() -> np.ndarray:
    return np.vstack(
        [colormaps["magma"](np.arange(256), bytes=True)[:, :3], np.array(NO_VALUE, "u1")]
    )


class Scale(NamedTuple):
    """How one side, the inputs or the results and targets, is drawn. The default is 0 to 1."""

    low: float = 0.0
    high: float = 1.0
    channel: int | None = None
    """The one channel to draw in grey. Otherwise up to three are drawn in colour."""
    classes: int = 0
    """If not 0, values are the numbers of so many classes, or a probability for each."""
    masks: bool = False
    """Whether each channel is the probability of a mask, which is drawn in its own colour."""
    units: Units = Units()
    undone: Range = UNIT
    """A normalisation that is undone first, as it would spoil a photo's colours."""
    objects: bool = False
    """Whether values are marked label images, as `outlines` has them."""
    section: Section = MIDDLE
    """The plane that is drawn of a volume."""
    depth: int = 0
    """The number of channels of the sample that it was fitted to."""

    @classmethod
    def of_classes(cls, values: tuple[int, ...]) -> Scale:
        return cls(classes=len(values), units=Units(classes=values))

    @property
    def has_range(self) -> bool:
        return not (self.classes or self.masks or self.objects)

    def at(self, section: Section) -> Scale:
        """Return the scale for another plane of the same volumes."""
        return self._replace(section=self.section.placed_as(section))

    def _as_read(self, values: np.ndarray) -> np.ndarray:
        return values if self.undone == UNIT else self.undone.undo(np.array(values, np.float32))

    def drawn(self, values: np.ndarray) -> np.ndarray:
        """Return the channels of a sample that are drawn, as an image."""
        image = as_image(self._as_read(self.section.of(values)))
        return image[..., :3] if self.channel is None else image[..., self.channel, None]

    def rgb(self, values: np.ndarray) -> np.ndarray:
        """Return a sample of floats as 8-bit RGB."""
        values = self.section.of(values)
        if self.objects:
            return label_colours(values[..., 0])
        if self.classes:
            return self.colours()[as_image(self._labels(values))[..., 0]]
        image = as_image(values) if self.masks else self.drawn(values)
        with np.errstate(all="ignore"):
            levels = np.subtract(image, self.low, dtype=np.float32)
            levels *= np.float32(255 / (self.high - self.low))
        finite = np.isfinite(image)
        if not (is_whole := finite.all()):
            levels[~finite] = 0
        levels.clip(0, 255, out=levels)
        if self.masks:
            colours = class_colours(image.shape[2] + 1)[1:-1] / np.float32(255)
            levels = (levels @ colours).clip(0, 255)
        levels += 0.5
        pixels = levels.astype(np.uint8)
        if pixels.shape[2] < 3:  # Two channels are magenta and green.
            pixels = pixels.take([0, pixels.shape[2] - 1, 0], axis=2)
        if not is_whole:
            pixels[~finite.all(axis=2)] = NO_VALUE
        return pixels

    def over(self, picture: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return `rgb` of a sample. Labels of any kind are laid over a picture of the same size."""
        values = self.section.of(values)
        if self.objects and values.shape[:2] == picture.shape[:2]:
            return _with_gaps(outlines.outlined(picture, values), values)
        colours = self.rgb(values)
        if self.has_range or colours.shape != picture.shape or values.ndim < 3:
            return colours
        opacity = colours.max(axis=2, keepdims=True) > 0
        if self.masks:  # The colour is as strong as the probability already.
            opacity = np.nan_to_num(as_image(values), nan=1).clip(0, 1).max(axis=2, keepdims=True)
        return (
            (picture * (1 - OPACITY * opacity) + OPACITY * colours + 0.5).clip(0, 255).astype("u1")
        )

    def removed(self, x: np.ndarray, result: np.ndarray) -> np.ndarray:
        """Return a picture of the input less the result, around a middle grey."""
        reach = (self.high - self.low) / 2
        return self._replace(low=-reach, high=reach).rgb(
            self.section.of(x) - self.section.of(result)
        )

    def colours(self) -> np.ndarray:
        """Return each class's colour and then `NO_VALUE`."""
        if not self.units.classes:
            return class_colours(self.classes)
        return np.array([*self.units.class_colours, NO_VALUE], np.uint8)

    def _labels(self, values: np.ndarray) -> np.ndarray:
        """Return each pixel's class, or the number of classes where it has none."""
        values = np.atleast_1d(values)
        valid = np.isfinite(values).all(axis=-1, keepdims=True)
        if values.shape[-1] > 1:
            values = values.argmax(axis=-1, keepdims=True)
        valid &= (values >= 0) & (values < self.classes)
        return np.where(valid, values, self.classes).astype(np.intp)

    def error(
        self, result: np.ndarray, target: np.ndarray, picture: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a picture of where a result is wrong. Objects are laid over any `picture`."""
        result, target = self.section.of(result), self.section.of(target)
        if self.objects:
            under = np.zeros((*result.shape[:2], 3), np.uint8) if picture is None else picture
            return _with_gaps(outlines.mistakes(under, result, target), target)
        if self.classes:
            found, true = (as_image(self._labels(side))[..., 0] for side in (result, target))
            return _error_colours()[np.where(true == self.classes, 256, 255 * (found != true))]
        shown = as_image if self.channel is None else self.drawn
        with np.errstate(all="ignore"):
            error = np.abs(shown(result) - shown(target))
            weight = 255 / (self.full_error * (self.high - self.low) * error.shape[2])
            levels = error @ np.full(error.shape[2], weight, np.float32)
        indices = np.where(np.isfinite(levels), levels.clip(0, 255) + 0.5, 256)
        return _error_colours().take(indices.astype(np.intp), axis=0)

    @property
    def full_error(self) -> float:
        return FULL_ERROR if self.has_range else 1.0

    def in_file(self, values: np.ndarray) -> np.ndarray:
        """Return values, with the channels last, as the numbers that a file would hold."""
        offset, width = self.units.range.offset_and_width()
        return (np.asarray(values, np.float64) * width + offset) * self.units.full

    def _number(self, value: float) -> str:
        is_count = np.dtype(self.units.dtype or float).kind in "iu" and np.isfinite(value)
        return f"{round(value, 1) + 0:.10g}" if is_count else f"{value:.5g}"

    def value(self, pixel: np.ndarray) -> str:
        """Return one pixel's channels as text: in the file's units, or as a class or an object."""
        if self.objects:
            return outlines.described(pixel)
        if self.classes:
            label = int(self._labels(pixel)[0])
            if label == self.classes:
                return "no class"
            name = (self.units.class_names or range(self.classes))[label]
            return f"class {name}" + (f" ({pixel[label]:.0%})" if len(pixel) > 1 else "")
        values = pixel if self.masks else self.in_file(self._as_read(pixel))
        values = values if self.channel is None else values[self.channel, None]
        texts = [f"{v:.2g}" if self.masks else self._number(v) for v in values[:6].tolist()]
        return " ".join(texts) + " …" * (len(values) > 6)

    def file_limits(self) -> Limits:
        """Return the least that is drawn black and the most that is drawn white, in file units."""
        ends = self.in_file(np.array([[self.low], [self.high]]))
        if ends.shape[1] > 1:
            ends = ends[:, :3] if self.channel is None else ends[:, self.channel, None]
        return float(ends[0].min()), float(ends[1].max())

    def caption(self) -> str:
        """Return the drawn range in the file's units, or nothing if that goes without saying."""
        if not self.has_range or (self.file_limits() in ((0, 1), (0, 255)) and self[:2] == (0, 1)):
            return ""
        is_count = np.dtype(self.units.dtype or float).kind in "iu"
        return " to ".join(f"{round(v)}" if is_count else f"{v:.3g}" for v in self.file_limits())


def channels_caption(*scales: Scale) -> str:
    """Return which channels are drawn of an input and any target, unless that is all of them."""

    def words(scale: Scale) -> str:
        if scale.channel is not None:
            return f"channel {scale.channel} of {scale.depth}"
        return f"channels 0–2 of {scale.depth}" if scale.depth > 3 else ""

    every = [words(scale) for scale in scales if scale.has_range]
    return " → ".join(dict.fromkeys(each or "all" for each in every)) if any(every) else ""


def robust_limits(image: np.ndarray) -> Limits:
    """Return a range that holds nearly all of an image, whatever hot pixels or NaN it has."""
    ends = ValueSample.of(np.asarray(image, np.float32), np.dtype(np.float32)).percentiles()
    return min(low for low, _ in ends), max(high for _, high in ends)


def full_limits(values: np.ndarray) -> Limits:
    """Return the least and the greatest finite value."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


class Display(NamedTuple):
    """What a run's values mean, and how somebody has chosen to see them.

    Example:
        >>> from nbkit.plots.rendering.pictures import Display
        >>> x = np.linspace(0, 0.06, 64, dtype=np.float32).reshape(8, 8, 1)
        >>> [int(picture.max()) for picture in Display().pictures(x, x, x / 3)]
        [255, 255, 83]
    """

    inputs: Scale = Scale()
    targets: Scale = Scale()
    contrast: str | Limits = "auto"
    """One of `CONTRASTS`, or the values in the file's units that are black and white."""
    channel: int | None = None
    """Sides with one channel, or without this one, are drawn as if none were chosen."""
    shows_removed: bool = False
    """Whether a result has no truth, and is judged by what it has taken from the input."""
    section: Section = MIDDLE
    """The plane that is drawn of volumes, with the voxels of the inputs."""

    @classmethod
    def of(cls, data: Batches, head: str | None = None, channels: int = 0) -> Display:
        """Return the display for a run's data, and the head and channels of its `Task`."""
        inputs, targets = data.preprocessing.inputs, data.preprocessing.targets
        if head == "softmax":
            side = Scale(classes=channels, units=targets)
        elif targets.mask or (head == "sigmoid" and data.has_classes()):
            side = Scale(masks=True)
        else:
            side = Scale(units=targets if data.dry_run.keeps_units else Units())
        has_counts = data.dry_run.keeps_units and inputs.exposure is None
        first = Scale(units=inputs if has_counts else Units())
        if targets.labels and inputs.dtype == "uint8":
            first = Scale(units=replace(inputs, range=UNIT), undone=inputs.range)
        return cls(
            first, side, shows_removed=bool(data.self_supervised), section=Section.of_data(data)
        )

    def at(self, section: Section) -> Display:
        """Return the display for another plane of the same volumes."""
        return self._replace(section=self.section.placed_as(section))

    def scales(
        self, x: np.ndarray, target: np.ndarray | None, result: np.ndarray | None = None
    ) -> tuple[Scale, Scale]:
        """Return the scale for an input, and that for its target and any result.

        The target sets the range of both, so it holds still during training. Without one the
        input does. A side gets a range of its own only if it would be illegible in the other's.
        """
        other = target if target is not None else result
        first = self.fitted(self.inputs, x)
        if other is None:
            return first, first
        second = self.fitted(self.targets, other)
        second = second._replace(section=self.section.regridded(x.shape, other.shape))
        if not (second.has_range and isinstance(self.contrast, str) and _alike(first, second)):
            return first, second
        low, high = (first if target is None else second)[:2]
        return first._replace(low=low, high=high), second._replace(low=low, high=high)

    def pictures(
        self, x: np.ndarray, target: np.ndarray, *results: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return an input, its target and any results as 8-bit RGB, in that order."""
        first, second = self.scales(x, target)
        return first.rgb(x), *map(second.rgb, (target, *results))

    def fitted(self, side: Scale, values: np.ndarray) -> Scale:
        """Return `inputs` or `targets` with the chosen channel and section, and a sample's range.

        That of a volume holds for all its planes, so that a dark one looks dark.
        """
        side = side._replace(section=self.section)
        if not side.has_range:
            return side
        values = values.reshape(-1, *values.shape[2:]) if values.ndim == 4 else values
        depth = as_image(values).shape[2]
        if side.units.range.per_channel and len(side.units.range.low) != depth:
            side = side._replace(units=Units())
        if self.channel is not None and self.channel < depth > 1:
            side = side._replace(channel=self.channel)
        low, high = self._limits(side := side._replace(depth=depth), side.drawn(values))
        if not high - low > 1e-6 * max(abs(low), abs(high)):  # A flat image.
            low, high = min(low, 0.0), max(high, 1.0)
        return side._replace(low=low, high=high)

    def _limits(self, side: Scale, image: np.ndarray) -> Limits:
        if not isinstance(self.contrast, str):
            black, white = side._replace(low=0.0, high=1.0).file_limits()
            low, high = ((end - black) / (white - black) for end in self.contrast)
            return low, high
        if self.contrast == "0 to 1":
            return 0.0, 1.0
        if self.contrast == "min to max":
            return full_limits(image)
        is_8_bit = self.contrast == "auto" and side.units.dtype == "uint8"
        if is_8_bit and image.min() > -1 and image.max() < 2 and np.mean(image > 1 / 8) > 0.05:
            return 0.0, 1.0  # What the rest finds too, but sooner.
        low, high = robust_limits(image)
        is_photo = is_8_bit and low > -1 and 1 / 8 < high < 2
        fills = high - low >= 0.5 and low > -0.25 and high < 1.25
        return (0.0, 1.0) if self.contrast == "auto" and (is_photo or fills) else (low, high)


def _alike(a: Scale, b: Scale) -> bool:
    narrower = min(a.high - a.low, b.high - b.low)
    overlap = min(a.high, b.high) - max(a.low, b.low)
    both = max(a.high, b.high) - min(a.low, b.low)
    return overlap > narrower / 2 and both < MOST_APART * narrower


def side_by_side(samples: np.ndarray) -> np.ndarray:
    """Return a batch's samples as one image or volume, to draw them or to fit one range to all."""
    parts = [
        sample if sample.ndim == 4 else as_image(sample) for sample in map(np.asarray, samples)
    ]
    return np.concatenate(parts, axis=-2)


def values_at(
    scales: tuple[Scale, Scale],
    x: np.ndarray,
    result: np.ndarray,
    target: np.ndarray | None,
    across: float,
    down: float,
) -> str:
    """Return the values at a place, given as shares of the width and the height, as text."""
    if not (0 <= across < 1 and 0 <= down < 1):
        return ""
    parts = []
    for label, scale, values in zip(
        ("input", "result", "target"), (*scales, scales[1]), (x, result, target), strict=True
    ):
        if values is not None:
            is_one_class = scale.classes and values.ndim < 2
            image = values.reshape(1, 1, -1) if is_one_class else as_image(values, scale.section)
            pixel = image[int(down * image.shape[0]), int(across * image.shape[1])]
            parts.append(f"{label} {scale.value(pixel)}")
    return " · ".join(parts)

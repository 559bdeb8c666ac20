"""Turns a model's output into what a file holds: its channels, type, missing data and opacity."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.images import mask_colours, nodata
from nbkit.images.axes import Stack
from nbkit.images.objects.watershed import Thresholds, levels_of
from nbkit.images.origins import Page
from nbkit.images.pixels import full_scale, to_counts
from nbkit.images.units.conversion import Conversion
from nbkit.images.writing import ResultStack, Stretch
from nbkit.inference.predictor import Predictor
from nbkit.inference.read import InputFile, InputImage
from nbkit.inference.tiles.tiled_model import Scale
from nbkit.nn.encoding import Encoding


def nearest(old: int, new: int, scale: float | None, part: slice = slice(None)) -> np.ndarray:
    """Return the nearest of `old` input pixels to each of `new` output pixels, or to a `part`."""
    factor = scale or new / old
    places = (np.arange(*part.indices(new)) + 0.5) / factor + max(old - new / factor, 0) / 2
    return np.minimum(places.astype(np.intp), old - 1)


def on_grid(values: np.ndarray, shape: Shape, scale: Scale | None) -> np.ndarray:
    """Return an input's nearest values at each pixel of an output with `scale` pixels for each.

    For one plane of a volume, the scale along the planes is left out.
    """
    rank = values.ndim - 1
    scales = scale[-rank:] if scale else [None] * rank
    return values[np.ix_(*map(nearest, values.shape, shape, scales))]


def missing_in_output(missing: np.ndarray, shape: Shape, scale: Scale | None) -> np.ndarray:
    """Return where an output of `shape` holds no data, given where its input holds none."""
    if missing.shape[-1] != shape[-1]:
        missing = missing.max(axis=-1, keepdims=True)
    return np.broadcast_to(on_grid(missing, shape, scale), shape)


def in_file_order(output: np.ndarray, conversion: Conversion, encoding: Encoding) -> np.ndarray:
    """Return an output with the channels that it keeps of its input in the order of the file."""
    order = conversion.order
    if order and output.ndim > 2 and output.shape[-1] == len(order) and encoding.keeps_channels:
        return output.take(np.argsort(order), axis=-1)
    return output


@dataclass(frozen=True)
class BackConversion:
    """What makes the pixels of one stack's result from the model's outputs. It can be pickled."""

    encoding: Encoding
    conversion: Conversion
    dtype: np.dtype
    channels: int
    """Without the opacity, which follows them if `alpha`."""
    alpha: bool
    nodata: float | None
    probabilities: bool
    in_own_type: bool
    """Whether the result is in the input's type and units."""
    full: int
    """The count that an output of 1.0 becomes."""
    resizes: tuple[float, float] | None
    """Input pixels for each of the result's, down and across, if it is the same view resized."""
    damps: bool
    """Whether the model's change depends on the noise level of the whole plane."""

    def tile_values(self, output: np.ndarray) -> np.ndarray:
        """Return a tile's output, with a class's value in the place of all the probabilities."""
        if not np.isfinite(output).all():
            raise ValueError("the model's output is not finite")
        if self.probabilities:
            return output
        if (targets := self.encoding.targets).in_colour:
            return mask_colours.palette(targets.classes)[output.argmax(axis=-1)]
        if self.encoding.head == "softmax":
            values = np.array(targets.classes or range(output.shape[-1]), np.float32)
            return values[output.argmax(axis=-1, keepdims=True)]
        return output

    def apply(self, output: np.ndarray, source: InputImage | None) -> np.ndarray:
        """Return the pixels to store, given the `tile_values` of a window of one plane.

        `source` has the input at those pixels, with an opacity from 0 to 1. It is None if the
        result has no opacity and no data is missing.
        """
        missing = None if source is None else source.missing
        if self.encoding.targets.are_objects and not self.probabilities:
            levels = levels_of(output, (self.encoding.thresholds or Thresholds()).foreground)
            return levels if missing is None else levels * ~missing.any(axis=2, keepdims=True)
        values = in_file_order(output, self.conversion, self.encoding)
        if values.shape[2] != self.channels:  # Grey that went through a model for colour.
            values = values.mean(axis=2, keepdims=True, dtype=np.float64).astype(values.dtype)
        image = to_counts(values, self.full, self.dtype)
        if self.nodata is not None:
            nodata.avoid(image, self.nodata)
        if source is None:
            return image
        if missing is not None:
            where = missing_in_output(missing, image.shape, None)
            image[where] = self._for_no_data(source.pixels, where)
        if not self.alpha:
            return image
        return np.dstack([image, to_counts(source.opacity, full_scale(self.dtype), self.dtype)])

    def _for_no_data(self, pixels: np.ndarray, where: np.ndarray) -> np.ndarray | float:
        """Return what stands for no data: the result's tag, what the input held there, or NaN."""
        as_before = self.in_own_type and pixels.shape[2] == self.channels
        if self.nodata is not None and not (as_before and self.dtype == np.float32):
            return self.nodata
        return pixels[where] if as_before else np.nan


class Planned(NamedTuple):
    """The result for one stack, which has no pixels yet, and the way to them."""

    result: ResultStack
    back: BackConversion
    order: Sequence[int]
    """The position of each of the model's planes among the result's, unless they come in order."""


def planned(
    predictor: Predictor,
    file: InputFile,
    pages: list[Page],
    conversion: Conversion,
    has_gaps: Callable[[], bool],
    probabilities: bool,
) -> Planned:
    """Return the plan for the pages of one stack. `has_gaps` is asked only if the type needs it."""
    encoding = predictor.model.image_encoding
    stack, takes, by_plane = pages[0].stack, predictor.channels, conversion.channels is None
    depth = [len(file.volumes(pages)[0])] * file.has_volumes
    *_, height, width, outputs = predictor.output_shape((*depth, stack.height, stack.width, takes))
    down, across = (predictor.scale or (height / stack.height, width / stack.width))[-2:]
    result = ResultStack(
        stack, file.metadata(stack), len(pages), height, width, outputs, np.dtype(np.float32)
    )
    result = replace(result, scale=(down, across), is_part=len(pages) != stack.count)
    result, order = _with_volumes(result, predictor, file, pages) if depth else (result, [])

    def plan(result: ResultStack, in_own_type: bool = False, full: int = 1) -> Planned:
        is_resized = not result.same_size and not any(result.margins)
        resizes = (stack.height / height, stack.width / width) if is_resized else None
        damps = bool(encoding.least_noise) and not depth and result.same_size and outputs == takes
        stored = result.dtype, result.channels, result.alpha, result.nodata, probabilities
        back = BackConversion(encoding, conversion, *stored, in_own_type, full, resizes, damps)
        return Planned(result, back, order)

    if probabilities:
        names = encoding.class_names(outputs)
        if by_plane:
            names = [f"{name} in channel {n + 1}" for n in range(stack.channels) for name in names]
        declared = None if stack.series.nodata is None else np.nan
        result = replace(
            result, channels=len(names), class_names=names, same_units=False, nodata=declared
        )
        return plan(result)
    if encoding.targets.are_objects:  # The type is narrowed once the objects have been counted.
        if not result.same_size or result.stretch:
            raise ValueError(
                "the model's output has another size, so its objects cannot be measured"
            )
        counts = np.dtype(np.uint32)
        result = replace(result, channels=1, dtype=counts, is_labels=True, same_units=False)
        return plan(result)
    is_labels, is_mask = encoding.head == "softmax", bool(encoding.head) or encoding.targets.mask
    stays_grey = (stack.channels, takes, outputs) == (1, 3, 3) and not encoding.adds_colour
    channels = 3 if encoding.targets.in_colour else 1 if is_labels or stays_grey else outputs
    if by_plane and channels != 1:
        raise ValueError(f"it has {stack.channels} channels, but the model takes 1")
    channels = stack.channels if by_plane else channels
    dtype, in_own_type = _type(encoding, stack, outputs, conversion.divisor)
    full = 1 if is_labels else (in_own_type and conversion.divisor) or full_scale(dtype)
    declared = _nodata(encoding, stack, dtype, is_mask)
    keeps_gaps = declared is not None or dtype.kind == "f"
    keeps_gaps |= in_own_type and channels == stack.channels
    if not keeps_gaps and has_gaps():
        dtype = np.dtype(np.float32)  # No tag would say which integer stands for no data.
    if channels == stack.channels and not is_mask:
        is_colour = channels == 3 and stack.colour is not None
    else:
        is_colour = channels == 3 and not by_plane and encoding.targets.kind != "measured"
    has_alpha = bool(stack.colour and stack.colour.alpha) and not file.labels
    result = replace(
        result,
        channels=channels,
        dtype=dtype,
        alpha=has_alpha and not is_mask and (channels == 1 or by_plane or is_colour),
        is_colour=is_colour,
        is_labels=is_labels,
        same_units=dtype == stack.dtype and not is_mask and encoding.keeps_values,
        nodata=declared,
    )
    return plan(result, in_own_type, full)


def _with_volumes(
    result: ResultStack, predictor: Predictor, file: InputFile, pages: list[Page]
) -> tuple[ResultStack, list[int]]:
    """Return a result with the number of planes that a stack's volumes give, and their order."""
    stack, volumes = result.source, file.volumes(pages)
    plane, axis = (stack.height, stack.width, predictor.channels), file.axis_of(stack)
    depths = {n: predictor.output_shape((n, *plane))[0] for n in set(map(len, volumes))}
    old, new = next(iter(depths.items()))
    scale = predictor.scale[0] if predictor.scale else new / old
    if any(old != new for old, new in depths.items()):
        letter = axis or predictor.model.image_encoding.volume_axis
        result = replace(result, stretch=Stretch(letter, scale, max(old - new / scale, 0) / 2))
    # A plane's place follows from its volume's first page: before the axis, along it, and after it.
    lengths = [length for _, length in stack.separate_axes]
    letters = [letter for letter, _ in stack.separate_axes]
    span = math.prod(lengths[letters.index(axis) :]) if axis else 1
    keys: list[tuple[int, ...]] = [
        (volume[0].position // span, index, volume[0].position)
        for volume in volumes
        for index in range(depths[len(volume)])
    ]
    if result.is_part:
        places = {page: place for place, page in enumerate(pages)}
        keys = [
            (places[volume[index]],)
            for volume in volumes
            for index in nearest(len(volume), depths[len(volume)], scale)
        ]
    order = np.argsort(sorted(range(len(keys)), key=keys.__getitem__)).tolist()
    return replace(result, count=len(order)), order


def _type(
    encoding: Encoding, stack: Stack, outputs: int, divisor: int | None
) -> tuple[np.dtype, bool]:
    """Return a type that holds the results, and whether they are in the input's own units."""
    targets, own = encoding.targets, np.dtype(np.uint8) if stack.dtype == bool else stack.dtype
    if encoding.head == "softmax" and not targets.in_colour:
        values = targets.classes or (0, outputs - 1)
        spare = stack.series.nodata is not None  # An end of the type then stands for no data.
        ends = min(values) - (spare and min(values) < 0), max(values) + spare
        return np.result_type(*map(np.min_scalar_type, ends)), False
    if encoding.head or targets.mask:
        return np.dtype(np.uint8), False
    if targets.dtype is None:
        beyond = np.min(targets.range.low) < 0 or np.max(targets.range.high) > 1
        holds = not (beyond and encoding.paired and own.kind != "f")
        return (own, True) if holds else (np.dtype(np.float32), False)
    trained = np.dtype(targets.dtype)
    as_deep = own.kind == "f" or full_scale(own) >= targets.full
    alike = targets.dtype == encoding.inputs.dtype and targets.full > 1 and divisor is None
    if not encoding.paired or (alike and as_deep):
        return own, True
    return (np.dtype(np.float32) if trained.kind == "b" else trained), False


def _nodata(encoding: Encoding, stack: Stack, dtype: np.dtype, is_mask: bool) -> float | None:
    """Return the result's no-data value if the input declares one: the same, if that suits."""
    if stack.series.nodata is None:
        return None
    if encoding.targets.in_colour:
        used = mask_colours.palette(encoding.targets.classes)
        return int(np.setdiff1d(np.arange(256), used).max(initial=0))
    if dtype == stack.dtype and not is_mask:
        return stack.series.nodata
    if dtype.kind == "f":
        return np.nan
    return np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min

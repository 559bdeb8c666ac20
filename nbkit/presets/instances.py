"""The preset "instances": what it reads off the labels, its network, and what it holds out."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import checks
from nbkit.batches import Crops
from nbkit.images import ImageSet, mask_colours
from nbkit.images.boxes import Box, Window, whole_box
from nbkit.images.objects import grid, label_files
from nbkit.images.objects.numbering import UNLABELLED, boxes, numbered
from nbkit.images.sets.names import split_page
from nbkit.images.sets.pairs import check_sizes
from nbkit.images.units.statistics import spread
from nbkit.images.volumes import Volume
from nbkit.nn import BatchNorm, Conv, Layer, PixelShuffle, ReLU, Sequential
from nbkit.presets import masks, models, split, volumes
from nbkit.presets.mask_values import MaskValues
from nbkit.presets.sizes import LARGE, SMALL, Defaults

MEASURED, BLOCKS = 32, 8
"""The objects in up to so many images or volumes are measured. Large ones share so many blocks."""
WIDEST = {SMALL: 48, LARGE: 96}
"""For each doubling of the objects' width beyond this, the network gets one more level."""
THINNEST = 12, 7
"""The small network halves an image, or a volume, at once while objects stay so thick."""
HELD_OUT, MOST_HELD_OUT = 0.15, 0.25
"""The first share of a single image's objects and side is held out, and at most the second."""
LEAST_SIDE, SHADES = 16, 16
Span = tuple[int, int]


class ObjectScale(NamedTuple):
    """How the network of "segment" is changed for large objects."""

    extra: int = 0
    """It halves so many more times, to see across them."""
    skipped: int = 0
    """Its first convolution halves so many times, as even the thin ones need no finer levels."""

    def defaults(self, usual: Defaults, along: str | None) -> Defaults:
        """Return defaults with larger crops, for about the usual work."""
        growth = 1.25 ** sum(self) if along else 1 + sum(self)
        work = growth ** (3 if along else 2) / 4**self.skipped
        batch_size = int(np.clip(round(usual.batch_size / work), 2, 2 * usual.batch_size))
        steps = round(usual.steps * min(usual.batch_size / (batch_size * work), 1))
        return usual._replace(steps=steps, size=round(usual.size * growth), batch_size=batch_size)


class Objects(NamedTuple):
    labelled: masks.Masks
    number: int
    """Of the objects in the measured images."""
    width: float
    """The shorter side of the box that a tenth of those exceed, within a plane and in pixels."""
    thickness: float
    """About the diameter that a tenth of them stay below, of those that no border cuts."""

    def scale(self, model_size: str, along: str | None) -> ObjectScale:
        thinnest = THINNEST[along is not None] * (2 if model_size == LARGE else 1)
        skipped = int(np.clip(math.floor(math.log2(self.thickness / thinnest)), 0, 2))
        extra = int(np.clip(math.ceil(math.log2(self.width / WIDEST[model_size])), 0, 2 + skipped))
        return ObjectScale(extra, min(skipped, 1 + extra))


def read(pairs: ImageSet, ignore: Any, blank: str, along: str | None) -> Objects:
    """Return what the label images hold, for these arguments of `preset`. Raise for mistakes."""
    assert pairs.targets is not None
    check_sizes(pairs, 1)
    if masks.is_auto(ignore) or ignore is None:
        ignore = None
    elif (ignore := checks.integer("preset: ignore", mask_colours.parsed(ignore))) == 0:
        raise ValueError(
            "preset: for 'instances' 0 is the background, which the model must see. Give the parts "
            "that you did not label another value, and pass that as ignore=."
        )
    tables = label_files.counted(pairs.targets, ignore) if pairs.is_large else None
    if tables is None:
        every = (label_files.values_of(pairs.targets, [i], ignore) for i in range(len(pairs)))
    else:
        every = (table["value"].astype(int) for table in tables)
    held = [frozenset(np.unique(np.sign(values)).tolist()) - {UNLABELLED} for values in every]
    entries = pairs.entries
    if not any(1 in each for each in held):
        _values(pairs, tables)  # It raises if no file can be read.
        raise ValueError("The label images hold no object. Give each one a number above 0.")
    blanks = {index for index, each in enumerate(held) if each == {0}}
    undrawn = blanks if blank == "unlabelled" else set()
    if blank == "auto" and blanks:
        undrawn = masks.undrawn(pairs, _values(pairs, tables), blanks, tables)
    kept = [index for index, each in enumerate(held) if each and index not in undrawn]
    used = pairs if len(kept) == len(pairs) else pairs[kept]
    by_entry = dict(zip(entries, held, strict=True))
    labelled = masks.Masks(used, [], ignore, by_entry, {entries[index] for index in blanks})
    full = [v for v in pairs.volumes(along) if any(1 in held[index] for index in v)]
    chosen = [full[at] for at in spread(len(full), MEASURED)]
    measured = [
        _measured(
            pairs.targets,
            planes[box[0]],
            (box[1], box[2]),
            ignore,
            any(0 in held[i] for i in planes),
        )
        for planes in chosen
        for box in _blocks(pairs, planes, tables, max(BLOCKS // len(chosen), 1))
    ]
    if all(each.values == 1 for each in measured) and any(each.widths[1:] for each in measured):
        checks.warn(
            "The label images are masks of one value, so each separate piece is taken as one "
            "object. The model learns to part objects that touch only where the masks have a gap "
            "between them. It does better if each object has its own number."
        )
    widths = [width for each in measured for width in each.widths]
    thickness = np.percentile([t for each in measured for t in each.thicknesses] or widths, 10)
    return Objects(labelled, len(widths), float(np.percentile(widths, 90)), float(thickness))


def _values(pairs: ImageSet, tables: list[np.ndarray] | None) -> MaskValues:
    """Return the values of the label images, or of large ones those of their census."""
    if tables is None or pairs.targets is None:
        return masks.values_of(pairs)
    sums = (np.bincount(table["value"].astype(int), table["count"]).astype(int) for table in tables)
    return MaskValues(pairs.targets, [+Counter(dict(enumerate(each.tolist()))) for each in sums])


def _blocks(
    pairs: ImageSet, planes: Volume, tables: list[np.ndarray] | None, most: int
) -> list[Box]:
    """Return all of a volume or, given the census of a large set, some blocks that have objects."""
    shape = len(planes), pairs.entries[planes[0]].height, pairs.entries[planes[0]].width
    if tables is None:
        return [whole_box(shape)]
    spots = label_files.spots([tables[index] for index in planes], (np.arange(most) + 0.5) / most)
    pixels = (tuple(slice(at, at + 1) for at in spot) for spot in spots.tolist())
    return list(dict(next(grid.touching(pixel, shape)) for pixel in pixels).values())


class _Measured(NamedTuple):
    values: int
    """The number of different values that the objects have."""
    widths: list[int]
    thicknesses: list[float]


def _measured(
    targets: ImageSet, planes: Volume, window: Window, ignore: int | None, has_zero: bool
) -> _Measured:
    """Measure the objects in a window of a volume. Raise if it seems to hold something else."""
    name = split_page(targets.entries[planes[0]].name)[0]
    labels = numbered(values := label_files.values_of(targets, planes, ignore, window))
    sizes, found = np.bincount(labels[labels > 0])[1:], [box for _, box in boxes(labels, 0)]
    both = (labels[1:] > 0) & (labels[:-1] > 0)
    if np.median(sizes) <= 2:
        raise ValueError(
            f"Most of the {len(sizes):,} objects in {name} have only one or two pixels. If it is a "
            "picture, give the label images as targets=. If they were smoothed, resized or "
            "compressed, save them again without that. If they are points, fill each object."
        )
    if np.count_nonzero(both & (labels[1:] != labels[:-1])) > 0.6 * np.count_nonzero(both):
        raise ValueError(
            f"In {name} most objects change their number from one slice to the next. Give each "
            "one number in all its slices or, to find the objects of each slice, pass dims=2."
        )
    largest = labels[found[sizes.argmax()]]
    is_around = largest.shape == labels.shape and sizes.max() > labels.size / 3
    if is_around and len(sizes) > 3 and not has_zero:
        raise ValueError(
            f"{name} has no 0, and one value lies all around the other objects. Give the "
            "background the value 0, or in a colour picture make it black."
        )
    widths = [min(side.stop - side.start for side in box[-2:]) for box in found]
    return _Measured(len(np.unique(values[values > 0])), widths, _thicknesses(labels, sizes))


def _thicknesses(labels: np.ndarray, sizes: np.ndarray) -> list[float]:
    """Return for whole objects five times the size over the outline: a disc's diameter."""
    outlines = np.zeros(len(sizes) + 1)
    for first, second in list(grid.neighbours(labels.ndim))[-2:]:
        for side in labels[first], labels[second]:
            edge = side[(labels[first] != labels[second]) & (side > 0)]
            outlines += np.bincount(edge, minlength=len(outlines))
    for axis in np.flatnonzero(np.array(labels.shape) > 1):
        outlines[labels.take([0, -1], axis).clip(0)] = 0
    return (5 * sizes[outlines[1:] > 0] / outlines[1:][outlines[1:] > 0]).tolist()


def network(data: Crops, large: bool, scale: ObjectScale) -> Layer:
    """Return the U-Net of "segment", as it suits objects of a `scale`."""
    strides, kernels = volumes.levels(data, 3 + large + scale.extra)
    first = np.prod(strides[: scale.skipped], axis=0) if strides else 2**scale.skipped
    stride = tuple(np.gcd(np.int64(first), data.size).tolist())
    inputs, outputs = data.x_shape[-1], data.y_shape[-1]
    if max(stride) == 1:
        return models.segmenter(inputs, outputs, large, strides, kernels, scale.extra)
    strides, kernels = (each and each[scale.skipped :] for each in (strides, kernels))
    kernel, extra = tuple(2 * side - 1 for side in stride), scale.extra - scale.skipped
    unet = models.segmenter(inputs, outputs, large, strides, kernels, extra, math.prod(stride))
    return Sequential(
        Conv(32 if large else 16, kernel, stride=stride, bias=False),
        BatchNorm(),
        ReLU(),
        unet,
        PixelShuffle(stride),
        name=LARGE if large else None,
    )


def parts(
    pairs: ImageSet, labelled: masks.Masks, along: str | None, least: int
) -> tuple[ImageSet, ImageSet | None]:
    """Return the training and the held-out pairs, both with objects if that can be.

    A strip of a large image is at least `least` pixels wide.
    """
    if pairs.is_large:
        count = functools.partial(label_files.counted, ignore=labelled.ignore)
        return split.by_scenes(pairs, labelled.held, along, count, least)
    entries = pairs.entries
    full = [v for v in pairs.volumes(along) if any(1 in labelled.held[entries[i]] for i in v)]
    if len(full) > 1 and (found := split.by_scenes(pairs, labelled.held, along))[1] is not None:
        return found
    if len({(entry.height, entry.width) for entry in entries}) > 1:
        others = sorted(set(range(len(pairs))).difference(*full))
        return split.parts(pairs, others[-1:])
    return _cut(pairs, full[0], labelled.ignore)


def _cut(pairs: ImageSet, planes: Volume, ignore: int | None) -> tuple[ImageSet, ImageSet | None]:
    """Cut a strip off one image or volume, and off any others: that which is most like the rest.

    Training then lacks nothing rare, such as a bright artefact in a corner. Slices are held out
    only if the planes are too small, as a stack grows dimmer with depth.
    """
    assert pairs.targets is not None
    labels = label_files.read(pairs.targets, planes, ignore)
    ends = np.array([[(side.start, side.stop) for side in box] for _, box in boxes(labels, 0)])
    ((_, extent),) = boxes((labels != UNLABELLED).astype(np.uint8), 0)
    sides = [side.stop - side.start for side in extent]
    axes = [axis for axis in (1, 2) if sides[axis] >= max(0.7 * max(sides[1:]), 2 * LEAST_SIDE)]
    if not axes and len(planes) == len(pairs) == len(pairs.labelled()):
        axes = [0]
    strips = [
        (axis, *spans)
        for axis in axes
        for spans in _strips(ends[:, axis], extent[axis], labels.shape[axis])
    ]
    if not strips:
        return pairs, None
    kinds = _kinds_of_pixel(pairs, planes, labels)

    def unlikeness(strip: tuple[int, Span, Span]) -> float:
        each = (kinds[(slice(None),) * strip[0] + (slice(*span),)].ravel() for span in strip[1:])
        kept, held = (np.bincount(part, minlength=3 * SHADES) + 1 for part in each)
        return float(held / held.sum() @ np.log(held / held.sum() * kept.sum() / kept))

    axis, kept, held = min(strips, key=unlikeness)
    if axis == 0:
        return pairs[slice(*kept)], pairs[slice(*held)]
    name = "rows" if axis == 1 else "columns"
    return pairs.region(**{name: kept}), pairs.region(**{name: held})


def _strips(ends: np.ndarray, labelled: slice, length: int) -> Iterator[tuple[Span, Span]]:
    """Yield the kept and the held-out span at each end of an axis, if both have objects.

    `ends` has the start and the stop of each object along it.
    """
    middles, side = ends.mean(axis=1), labelled.stop - labelled.start
    least = max(HELD_OUT * side, 1.5 * float(np.median(np.ptp(ends, axis=1))))
    for edge, step in (labelled.stop, -1), (labelled.start, 1):
        depths = step * (middles - edge)
        usual = float(np.quantile(depths, HELD_OUT))
        depth = max(min(max(usual, least), MOST_HELD_OUT * side), LEAST_SIDE)
        if not depths.min() < depth < depths.max():  # The objects lie close together.
            depth = usual
        cut = edge + step * round(depth)
        if depths.min() < depth < depths.max() and LEAST_SIDE <= cut <= length - LEAST_SIDE:
            yield ((0, cut), (cut, length)) if step < 0 else ((cut, length), (0, cut))


def _kinds_of_pixel(pairs: ImageSet, planes: Volume, labels: np.ndarray) -> np.ndarray:
    """Return for each pixel a number that tells its smoothed shade, and whether it is an object."""
    from scipy import ndimage

    shades = np.zeros(labels.shape, np.float32)
    for shade, index in zip(shades, planes, strict=True):
        if (pixels := pairs.readable_pixels(index)) is not None:
            filled = np.nan_to_num(pixels.mean(axis=2, dtype=np.float64)).clip(-1e30, 1e30)
            shade[...] = ndimage.uniform_filter(filled, 5)
    low, high = np.percentile(shades, [0.01, 99.99]).tolist()
    steps = np.linspace(low, high, SHADES + 1)[1:-1]
    return (
        np.digitize(shades, steps).astype(np.uint8)
        + (np.sign(labels) + 1).astype(np.uint8) * SHADES
    )

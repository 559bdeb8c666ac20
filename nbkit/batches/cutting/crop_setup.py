"""Makes a set of images ready for cropping: its targets, sizes, channels and units."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.batches.cutting.image_pairs import usable_sizes
from nbkit.batches.preprocessing import Preprocessing
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.names import split_page
from nbkit.images.sets.pairs import as_targets
from nbkit.images.sets.skipping import leave_out
from nbkit.images.units import labels, normalization, survey
from nbkit.images.units.units import OBJECTS, Units


def checked_size(label: str, size: Any) -> Shape:
    """Return a crop's sides, from one number for a square or one for each axis."""
    if not isinstance(size, tuple | list):
        size = size, size
    if len(size) not in (2, 3):
        raise ValueError(
            f"{label} must be a number, (height, width) or (z, y, x), but got {size!r}."
        )
    return tuple(checks.integer(label, side, at_least=1) for side in size)


def check_depth(images: ImageSet, depth: int, along: str) -> None:
    """Raise if no volume has as many planes as a crop."""
    deepest = max(images.volumes(along), key=len)
    if len(deepest) >= depth:
        return
    entry = images.entries[deepest[0]]
    name, axes = split_page(entry.name)[0], images.page_of(entry).stack.axes
    if len(deepest) > 1:
        raise ValueError(
            f"A crop of {depth} slices is deeper than every stack. The deepest, {name}, has "
            f"{len(deepest)} in a row: use a size of ({len(deepest)}, ...) or less."
        )
    raise ValueError(
        f"A size of three sides needs stacks with an axis {along}, but {name} has the axes {axes}"
        f"{', and no two of its slices in a row are given' * (along in axes)}. If a file's pages "
        f"are slices, read it with axes='{along}YX'. For flat crops, give one or two sides."
    )


def unnamed_stack_hints(images: ImageSet, along: str) -> list[str]:
    """Return a warning if pages that `restore` would take as a volume are taken one by one here."""
    for first, *others in images.volumes(along):
        if others or not (entry := images.entries[first]).page:
            continue
        with suppress(ValueError, IndexError):  # A damaged file is reported when it is used.
            stack = images.page_of(entry).stack
            if along not in (axes := dict(stack.separate_axes)) and axes.keys() & set("IQ"):
                return [
                    f"{split_page(entry.name)[0]} has the axes {stack.axes} and no {along}, so "
                    "its planes count as separate images. If they are one volume, "
                    f"read it with axes='{along}YX'."
                ]
    return []


def paired(images: ImageSet, targets: Any, are_classes: bool, are_objects: bool) -> ImageSet:
    """Return the images with any targets. Classes may do without, as they can be painted."""
    if len(images) == 0:
        raise ValueError("Crops: images is empty. Give a set with at least one image.")
    if targets is not None:
        mode = "labels" if are_classes or are_objects else images.mode
        images = images.with_targets(as_targets(targets, images, mode, images.axes))
    masks = images.targets
    if (are_objects or (are_classes and masks)) and (masks is None or masks.mode != "labels"):
        raise ValueError(
            "Crops: classes and instances need masks that keep their own numbers. Read them with "
            "nk.get_pairs(images, masks, target_mode='labels')."
        )
    return images


def with_blank_masks(images: ImageSet, others: ImageSet | None, size: Shape) -> ImageSet:
    """Return the images and then any `others` that hold a crop, each with a target.

    That of an image without a mask is marked as unlabelled, and so is never read.
    """
    if images.targets is not None and others is None:
        return images
    entries = others.entries if others else ()
    entries = tuple(e for e in entries if e.height >= size[-2] and e.width >= size[-1])
    joined = images.take(range(len(images)))
    joined.entries += entries
    masks = joined.targets or ImageSet([], "labels", images.cache, {}, axes=images.axes)
    blank = joined.entries[len(masks) :]
    masks.entries += tuple(replace(entry, channels=1, unlabelled=True) for entry in blank)
    joined.targets = masks
    return joined


def large_enough(
    images: ImageSet, size: Shape, scale: int, stride: int = 1
) -> tuple[ImageSet, dict[str, str]]:
    """Return the images that hold a crop's rows and columns, and the reason for each other."""
    sizes = -(-np.array(usable_sizes(images, scale)) // stride)
    fits = (sizes >= size[-2:]).all(axis=1).tolist()
    if not any(fits):
        side, index = max((min(sides), index) for index, sides in enumerate(sizes.tolist()))
        largest = images.entries[index]
        fitting = side if len(size) == 2 else (size[0], side, side)
        fix = f"use size={fitting} or less" if side else "use larger images"
        at_scale = f" at scale={scale}" if scale > 1 else ""
        at_scale += ", which takes every second pixel," * (stride > 1)
        raise ValueError(
            f"A crop of size {'×'.join(map(str, size))}{at_scale} is larger than every image. The "
            f"largest, {largest.name}, is {largest.height}×{largest.width}: {fix}."
        )
    too_small = {
        entry.name: f"at {entry.height}×{entry.width} it is smaller than the crop"
        for entry, fit in zip(images.entries, fits, strict=True)
        if not fit
    }
    leave_out(too_small, images.strict)
    lineage = None if too_small else images.lineage
    return images.take((i for i, fit in enumerate(fits) if fit), lineage), too_small


def with_one_depth(images: ImageSet, training: Preprocessing | None = None) -> ImageSet:
    """Give grey images three channels where mode="auto" has found colour ones beside them."""

    def promoted(side: ImageSet, units: Units | None) -> ImageSet:
        colour = any(entry.channels == 3 for entry in side.entries)
        colour |= units is not None and units.kind == "colour"
        return side.with_grey_as_rgb() if side.mode == "auto" and colour else side

    result = promoted(images, training.inputs if training else None)
    if images.targets is None:
        return result
    targets = promoted(images.targets, training.targets if training else None)
    return result.paired_with(targets, images.lineage)


def fit_units(
    images: ImageSet, normalize: Any, ignore: Any, classes: Any, instances: bool = False
) -> tuple[Units, Units]:
    """Return the units of the inputs and the targets, for these arguments of `Crops`."""
    label, images = "Crops: normalize", images.labelled()
    ignore = None if ignore is None else checks.number("Crops: ignore", ignore)
    for_inputs, for_targets = normalization.parse(label, normalize)
    masks = images.targets
    if for_inputs == normalization.PER_IMAGE and (masks or classes is not None):
        inputs, targets = fit_units(images, None, ignore, classes, instances)
        if masks is None or targets.mask or masks.mode == "labels":
            return survey.with_exposure(inputs, images, ignore, instances), targets
    inputs = survey.fit_units(label, images, for_inputs)
    if instances:
        return inputs, Units(dtype="float32", kind=OBJECTS, mask=True, ignore=ignore)
    if classes is not None:
        if ignore in (values := labels.checked_classes("Crops: classes", classes)):
            raise ValueError(f"Crops: {ignore:g} is both ignored and one of the classes.")
        are_colours = max(values) > 255 and any(isinstance(each, str) for each in classes)
        in_colour = labels.are_in_colour(masks, values) if masks else are_colours
        kind = "colour" if in_colour else "grey"
        return inputs, Units(dtype="float32", kind=kind, ignore=ignore, classes=values)
    if images.targets is not None:
        return inputs, survey.fit_units(label, images.targets, for_targets, True, ignore)
    targets = inputs if for_targets == for_inputs else survey.fit_units(label, images, for_targets)
    return inputs, replace(targets, ignore=ignore)


def channels_of(images: ImageSet) -> int:
    """Return the number of channels, or raise if the images differ in it."""
    first = images.entries[0]
    for entry in images.entries:
        if entry.channels != first.channels:
            raise ValueError(
                f"{first.name} has {first.channels} channels but {entry.name} has "
                f"{entry.channels}. Train on files with the same channels, or read pictures with "
                "mode='RGB' or mode='L'."
            )
    return first.channels

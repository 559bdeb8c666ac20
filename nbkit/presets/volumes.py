"""What a preset chooses for stacks: whether it takes them as volumes, and its crops and pooling."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.batches import Crops
from nbkit.batches.cutting.crop_setup import checked_size
from nbkit.images import ImageSet
from nbkit.images.formats.voxels import are_unlike, proportions
from nbkit.images.objects import label_files
from nbkit.images.sets.names import split_page
from nbkit.images.units import census
from nbkit.images.volumes import typical_voxel_size
from nbkit.nn.models.levels import for_voxels
from nbkit.presets import sizes
from nbkit.presets.earlier_run import EarlierRun

FEWEST_SLICES = 16
"""Thinner stacks are taken slice by slice, unless `dims` says otherwise."""
USUAL_SPACING = 2
"""How many pixels apart the slices are taken to be, where no file says."""
LEAST_DEPTH, MOST_GROWTH = 4, 8
"""A crop whose side is given gets fewer slices, down to so many, before a step grows so much."""
MOST_REACH = 1.25
"""A U-Net looks no further along Z than so many depths of a crop. One that does learns to rely on
the padding around its crops, and can fail altogether on a whole stack."""


def axis_for(
    task: str,
    images: ImageSet,
    dims: Any = None,
    size: Any = None,
    earlier: EarlierRun | None = None,
) -> str | None:
    """Return the axis along which a preset takes volumes, or None if it takes single images."""
    sides = len(checked_size("preset: size", size)) if isinstance(size, tuple | list) else None
    if dims is not None:
        dims = checks.integer("preset: dims", dims, at_least=2, at_most=3)
    if (dims, sides) == (2, 3):
        raise ValueError(f"preset: size={size!r} has three sides, but dims=2.")
    if task == "classify":
        if dims == 3:
            raise ValueError("preset: 'classify' takes single images, and so no dims=3.")
        return None
    if (dims := dims or sides) is None and earlier is not None:
        return earlier.along
    axes = "" if dims == 2 else "ZT" if task == "self-denoise" else "Z"
    areas = [entry.height * entry.width for entry in images.entries]
    volumes = {axis: images.volumes(axis) for axis in axes}
    for axis, every in volumes.items():
        if 2 * sum(len(v) * areas[v[0]] for v in every if len(v) >= FEWEST_SLICES) >= sum(areas):
            return axis
    if dims != 3:
        return None
    for axis, every in volumes.items():
        if len(every) < len(images):
            return axis
    name, stack = split_page(images.names[0])[0], images.page_of(images.entries[0]).stack
    raise ValueError(
        f"preset: dims=3 needs slices in a row along an axis Z, but {name} has the axes "
        f"{stack.axes}. If each file's pages are slices, pass axes='ZYX'. Slices in files of their "
        "own must first be saved as one stack."
    )


def check_for_objects_across_pages(pairs: ImageSet, ignore: float | None) -> None:
    """Warn if label images show that pages without a named axis are the slices of a volume."""
    assert pairs.targets is not None
    for pages in *pairs.volumes("I"), *pairs.volumes("Q"):
        if len(pages) < FEWEST_SLICES:
            continue
        middle = pages[len(pages) // 2 :][:2]
        window = np.s_[:, :]
        if pairs.is_large:
            tables = label_files.counted(pairs.targets.take(middle), ignore)
            if not len(spots := label_files.spots(tables, np.array([0.5]))):
                continue
            top, left = (spots[0, 1:] - census.TILE // 2).clip(0).tolist()
            window = np.s_[top : top + census.TILE, left : left + census.TILE]
        first, second = label_files.values_of(pairs.targets, middle, ignore, window)
        if np.count_nonzero((first == second) & (first > 0)) > np.count_nonzero(first > 0) / 2:
            checks.warn(
                f"The objects in {split_page(pairs.entries[pages[0]].name)[0]} go on from page to "
                "page, but its pages have no axis Z, so each object is counted once in every page. "
                "If they are the slices of a volume, pass axes='ZYX', and otherwise dims=2."
            )
            return


def crop_size(
    images: ImageSet,
    along: str | None,
    given: Any,
    defaults: sizes.Defaults,
    batch_size: int,
    scale: int = 1,
    stride: int = 1,
) -> Shape:
    """Return the `size` for `Crops`, where the user has `given` some sides or none.

    A crop of a volume has about as many voxels as a cube of the default side, and about the same
    length along each axis.
    """
    if along is None:
        given = sizes.crop_size(images, scale, defaults.size, stride) if given is None else given
        return checked_size("preset: size", given)
    if given is not None and len(sides := checked_size("preset: size", given)) == 3:
        return sides
    volumes = images.volumes(along)
    voxel = typical_voxel_size([images.voxel_size(v[0]) for v in volumes if along == "Z"])
    z, _, x = proportions(voxel, USUAL_SPACING)
    ratio = float(np.clip(z / x / stride / (scale if images.targets is None else 1), 1, 8))
    depth = defaults.depth or 4 * max(round(defaults.size / ratio ** (2 / 3) / 4), 2)
    preferred = defaults.size if defaults.depth else 8 * round(defaults.size * ratio ** (1 / 3) / 8)
    if given is None:
        sides = (sizes.crop_size(images, scale, preferred, stride),) * 2
    else:
        most = MOST_GROWTH * depth * preferred**2 * defaults.batch_size // batch_size
        depth = min(depth, max(min(most // math.prod(sides), *sides), LEAST_DEPTH))
    depths = sorted(len(volume) for volume in volumes if len(volume) > 1 for _ in volume) or [1]
    return min(depth, depths[len(depths) // 2]), *sides


def for_few_slices(usual: sizes.Defaults) -> sizes.Defaults:
    """Return defaults with more and thinner crops, each of which has about one labelled slice."""
    depth, side = usual.size // 4, usual.size * 5 // 32 * 8
    batch_size = round(usual.batch_size * usual.size**3 / (depth * side**2))
    return usual._replace(size=side, depth=depth, batch_size=batch_size)


def levels(data: Crops, halvings: int) -> tuple[Any, Any]:
    """Return the `strides` and the `kernels` of a `UNet` that suit the data: None for images."""
    if data.along is None:
        return None, None
    voxel = proportions(data.input_voxel_size, USUAL_SPACING)
    strides, kernels = for_voxels(voxel, halvings, data.size)
    reach, step = 0, 1
    for level, (depth, *across) in enumerate(kernels):
        convolutions = 4 if level < halvings else 2
        reach += convolutions * (depth // 2) * step
        if reach > MOST_REACH * max(data.size[0], 4):
            kernels[level] = 1, *across
        step *= strides[level][0] if level < halvings else 1
    return strides, kernels


def check_voxel_sizes(images: ImageSet) -> None:
    """Warn if the stacks show things at very different sizes."""
    found = {v[0]: images.voxel_size(v[0]) for v in images.volumes() if len(v) > 1}
    if (typical := typical_voxel_size(list(found.values()))) is None:
        return
    for index, size in found.items():
        own = size and size.in_unit(typical.unit)
        if own and are_unlike(own[:3], typical[:3]):
            checks.warn(
                f"{split_page(images.entries[index].name)[0]} has voxels of {size}, but the model "
                f"is laid out for {typical}. Stacks are not resampled, so it has to learn each "
                "size from its own examples. If there are few, resample them or train on each."
            )
            return

"""Tells from their shapes whether masks hold classes, numbered objects or scribbles."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.images import ImageSet
from nbkit.images.units import census
from nbkit.images.units.statistics import spread

MOST_MASKS, MOST_PIXELS = 16, 2**23
MANY_OBJECTS = 8
EDGE, EDGE_CONTRAST = 3, 1.25
"""Across an edge, pixels this far apart differ so many times more than elsewhere."""
_ANY_NEIGHBOUR = np.ones((3, 3), bool)


class MaskedImage(NamedTuple):
    """One image as a smoothed (height, width, channels) array, with its mask and its file."""

    image: np.ndarray
    mask: np.ndarray
    file: object


class Region(NamedTuple):
    """All the pixels of one value in one mask."""

    value: int
    is_whole: bool
    """Whether they are one piece, but for crumbs."""
    is_area: bool
    """Whether they span the image or surround another region, as a single object rarely does."""
    traits: np.ndarray
    """Its size, shape and brightness, each in units of a difference that is plain to see."""


def sample(
    images: ImageSet, indices: Sequence[int], tables: list[np.ndarray] | None = None
) -> list[MaskedImage]:
    """Decode some of the pairs at `indices`, or of large ones some windows on what is drawn."""
    from scipy import ndimage

    assert images.targets is not None
    entries, masks, pairs = images.entries, images.targets, []
    largest = max((entries[i].height * entries[i].width for i in indices), default=1)
    count = int(np.clip(MOST_PIXELS // largest, 3, MOST_MASKS))
    found = [(indices[position], np.s_[:, :]) for position in spread(len(indices), count)]
    if images.is_large and indices:
        found = census.examples(masks, indices, MOST_MASKS, tables and [tables[i] for i in indices])
    for index, window in found:
        if not images.is_large:
            image, mask = images.readable_pixels(index), masks.readable_pixels(index)
        elif entries[index].height == masks.entries[index].height:
            (image,), (mask,) = (side.stored_window([index], window) for side in (images, masks))
        else:
            continue
        if image is not None and mask is not None and image.shape[:2] == mask.shape[:2]:
            values = np.nan_to_num(to_float(image), False, 0, 0, 0)
            smooth = ndimage.uniform_filter(values, (3, 3, 1))
            pairs.append(MaskedImage(smooth, mask[..., 0], entries[index].origin))
    return pairs


def _regions(pair: MaskedImage, values: np.ndarray) -> Iterator[Region]:
    """Yield the region of each of some sorted values that the mask holds."""
    from scipy import ndimage

    places = values.searchsorted(pair.mask).clip(max=len(values) - 1)
    numbers = np.where(values[places] == pair.mask, places + 1, 0)
    middle, contrast = pair.image.mean(axis=(0, 1)), 2 * pair.image.std(axis=(0, 1)) + 1e-30
    for index, box in enumerate(ndimage.find_objects(numbers)):
        if box is None:
            continue
        inside = numbers[box] == index + 1
        pieces = np.bincount(ndimage.label(inside, _ANY_NEIGHBOUR)[0][inside])
        shades = (pair.image[box][inside] - middle) / contrast
        traits = [
            np.log2(pieces.sum()),
            inside.mean() / 0.15,
            np.log2(inside.shape[0] / inside.shape[1]),
            np.ptp(shades.mean(axis=0)),
            shades.mean(),
            shades.std(),
        ]
        yield Region(
            int(values[index]),
            pieces.max() >= 0.95 * pieces.sum(),
            any(np.equal(inside.shape, pair.mask.shape))
            or numbers[box][ndimage.binary_fill_holes(inside) & ~inside].any(),
            np.array(traits),
        )


def number_objects(pairs: Sequence[MaskedImage], values: Sequence[int]) -> bool | None:
    """Return whether these values, which leave out the background's, seem to number objects.

    Each is then one piece, and unlike a class it says nothing of how that piece looks. None
    means that there are only two pieces to go by, and that they differ a little.
    """
    masks = [list(_regions(pair, np.array(sorted(values), np.float32))) for pair in pairs]
    regions = list(itertools.chain(*masks))
    most = max(map(len, masks), default=0)
    if most < 2 or np.mean([r.is_whole and not r.is_area for r in regions]) < 0.8:
        return False
    if np.median([region.traits[0] for region in regions]) < 1:  # Single pixels, as in a photo.
        return False
    covered = np.mean([np.isin(pair.mask, values).mean() for pair in pairs])
    if len(values) <= MANY_OBJECTS and covered > 0.7:
        return False
    # Slices of a stack and copies of a mask show the same objects, so they count once.
    fullest = sorted(zip(pairs, masks, strict=True), key=lambda both: len(both[1]))
    by_file = {pair.file: mask for pair, mask in fullest if mask}
    distinct = list({tuple(r.traits[0] for r in mask): mask for mask in by_file.values()}.values())
    traits = defaultdict[int, list[np.ndarray]](list)
    for region in itertools.chain(*distinct):
        traits[region.value].append(region.traits)
    recurring = [np.array(each) for each in traits.values() if len(each) > 1]
    if len(recurring) > 1:
        between = np.array([each.mean(axis=0) for each in recurring])
        within = np.sqrt(np.mean([each.var(axis=0, ddof=1) for each in recurring], axis=0))
        if ((np.ptp(between, axis=0) > 1) & (between.std(axis=0, ddof=1) > 3 * within)).any():
            return False
        order = sorted(values)
        has_gaps = [[r.value for r in mask] != order[: len(mask)] for mask in distinct]
        if np.mean(has_gaps) > 0.25 and len(values) <= MANY_OBJECTS:
            return False
    apart = max(np.ptp([region.traits for region in mask], axis=0).max() for mask in distinct)
    if most > 2 or len(distinct) > 2 or apart < 0.75:
        return True
    return None if apart < 2 else False


def are_strokes(pairs: Sequence[MaskedImage], paper: int, widest: float = np.inf) -> bool:
    """Return whether most of what is drawn on `paper` is far longer than it is wide.

    `widest` is a share of an image's side.
    """
    from scipy import ndimage

    verdicts = []
    for pair in pairs:
        drawn = (pair.mask != paper) & ~np.isnan(pair.mask)
        pieces, count = ndimage.label(drawn, _ANY_NEIGHBOUR)
        areas, widths = np.bincount(pieces[drawn], minlength=count + 1), np.zeros(count + 1)
        depths = ndimage.distance_transform_cdt(np.pad(drawn, 1))[1:-1, 1:-1]
        np.maximum.at(widths, pieces[drawn], 2 * depths[drawn])
        is_stroke = (areas > 3 * widths**2) & (widths <= widest * min(drawn.shape))
        verdicts += [areas[is_stroke].sum() > areas.sum() / 2] * bool(count)
    return 2 * sum(verdicts) > len(verdicts)


def are_boxes(pairs: Sequence[MaskedImage], paper: int) -> bool:
    """Return whether what is drawn on `paper` mostly fills one box, smaller both ways than it."""
    verdicts = []
    for pair in pairs:
        rows, columns = ((pair.mask != paper).any(axis=axis) for axis in (1, 0))
        is_filled = (pair.mask != paper).sum() >= 0.99 * rows.sum() * columns.sum()
        verdicts.append(is_filled and not (rows.all() or columns.all()))
    return 2 * sum(verdicts) > len(verdicts)


def look_unfinished(pairs: Sequence[MaskedImage], paper: int, classes: Sequence[int]) -> bool:
    """Return whether far more pixels that look like those of some class were left as `paper`."""
    alike = drawn = 0
    for pair in pairs:
        rest = pair.image[pair.mask == paper]
        rest, found = rest[:: (step := len(rest) // 2**16 + 1)], np.False_
        for value in classes:
            if len(own := pair.image[pair.mask == value]):
                low, high = np.percentile(own, [25, 75], axis=0)
                found = found | ((rest >= low) & (rest <= high)).all(axis=1)
                drawn += ((own >= low) & (own <= high)).all(axis=1).sum()
        alike += step * int(found.sum())
    return bool(alike > 2 * drawn)


def are_outlined(pairs: Sequence[MaskedImage], paper: int, classes: Sequence[int]) -> bool:
    """Return whether the images change wherever a class meets `paper`, as at an object's edge.

    Dabs, points and boxes on the background end where nothing does.
    """
    steps = defaultdict[int, list[np.ndarray]](list)
    for pair, axis in itertools.product(pairs, (0, 1)):
        image, mask = (np.moveaxis(side, axis, 0) for side in (pair.image, pair.mask))
        change = np.abs(image[EDGE:] - image[:-EDGE]).sum(axis=2)
        before, after = mask[:-EDGE], mask[EDGE:]
        if (usual := change[(before == paper) & (after == paper)]).size:
            other = np.where(before == paper, after, np.where(after == paper, before, paper))
            for value in classes:
                steps[value].append(change[other == value] / (usual.mean() + 1e-30))
    found = (np.concatenate(each) for each in steps.values())
    return all(each.mean() > EDGE_CONTRAST for each in found if each.size)


def show_objects(
    blank: Sequence[MaskedImage], drawn: Sequence[MaskedImage], paper: int
) -> bool | None:
    """Return whether the images of blank masks have about as much of what the others have drawn.

    None means that brightness does not tell the drawn pixels from the rest.
    """
    images = [p.image - np.median(p.image[::4, ::4], axis=(0, 1)) for p in (*drawn, *blank)]
    if not (blank and drawn) or len({image.shape[2] for image in images}) > 1:
        return None
    marks = [pair.mask != paper for pair in drawn]
    own = np.concatenate([image[marked] for image, marked in zip(images, marks, strict=False)])
    low, high = np.percentile(own, [25, 75], axis=0)
    alike = [((image >= low) & (image <= high)).all(axis=2) for image in images]
    right = sum(found[marked].sum() for found, marked in zip(alike, marks, strict=False))
    if 2 * right <= sum(found.sum() for found in alike[: len(drawn)]):
        return None
    shares = [found.mean() for found in alike]
    return bool(3 * np.mean(shares[len(drawn) :]) > np.mean(shares[: len(drawn)]))

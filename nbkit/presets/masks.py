"""What a preset reads off the masks: the classes, and which images are labelled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import checks
from nbkit.images import ImageSet, mask_colours
from nbkit.images.formats.mask_legend import MaskLegend
from nbkit.images.sets.indexed import Entry
from nbkit.images.sets.skipping import list_skipped
from nbkit.images.units import census, labels, survey
from nbkit.images.units.statistics import mask_peak
from nbkit.presets import class_names, mask_regions, scenes
from nbkit.presets.earlier_run import EarlierRun
from nbkit.presets.mask_regions import MaskedImage
from nbkit.presets.mask_values import (
    LARGER_PART,
    MANY_VALUES,
    NEARLY_ALL,
    WHITES,
    AmbiguousMasksError,
    MaskValues,
)

BLANK = "auto", "unlabelled", "background"
LABELLED = "segment", "instances"
"""The tasks whose targets are label images."""
LEAST_LAYER = 5
"""So many drawn slices in a row, which narrow at both ends, are taken to hold whole objects."""


class Masks(NamedTuple):
    images: ImageSet
    """The pairs that have a labelled pixel."""
    classes: list[int]
    ignore: int | None
    held: dict[Entry, frozenset[int]]
    """For the entry of each of those images, the classes that its mask holds."""
    blank: set[Entry]
    """The images whose masks hold nothing but the background, or what was not drawn on."""


def in_volumes(labelled: ImageSet, pairs: ImageSet, along: str) -> ImageSet:
    """Return the volumes of `pairs` with a `labelled` slice. Their other slices are unlabelled."""
    drawn, entries = set(labelled.entries), pairs.entries
    volumes = (v for v in pairs.volumes(along) if any(entries[index] in drawn for index in v))
    if len(kept := sorted(index for volume in volumes for index in volume)) < len(pairs):
        pairs = pairs[kept]
    others = [index for index, entry in enumerate(pairs.entries) if entry not in drawn]
    return pairs.with_unlabelled(others) if others else pairs


def is_auto(argument: Any) -> bool:
    return isinstance(argument, str) and argument == "auto"


def values_of(images: ImageSet) -> MaskValues:
    """Decode every mask of some pairs. Raise if none can be read."""
    assert images.targets is not None
    values = MaskValues(images.targets, labels.count_values(images.targets))
    if not values.total and (unreadable := images.targets.skipped):
        raise ValueError(f"None of the masks can be read: {list_skipped(unreadable, 1)}.")
    return values


def legends_of(images: ImageSet) -> list[MaskLegend | None]:
    """Return the legend of each file of some pairs' masks. Only `save_labels` writes one."""
    assert images.targets is not None
    origins = dict.fromkeys(entry.origin for entry in images.targets.entries)
    return [origin.series[0].legend for origin in origins]


def for_segment(
    images: ImageSet,
    names: tuple[str, ...] | None,
    classes: Any,
    ignore: Any,
    blank: str,
    earlier: EarlierRun | None,
) -> Masks:
    """Read the masks. What the arguments leave open is as it was for an earlier run."""
    if earlier is not None and (before := earlier.data.get("classes")):
        ignored = earlier.data.get("ignore")
        if is_auto(ignore):
            ignore = None if ignored is None else int(ignored)
        is_alike = names is None or len(names) == len(before)
        if classes is None and is_alike and mask_colours.parsed(ignore) == ignored:
            classes = before
    values = values_of(images)
    if names and classes is None:
        classes = class_names.values_for(names, values, mask_colours.parsed(ignore))
    return read(images, values, classes, ignore, blank)


def read(images: ImageSet, values: MaskValues, classes: Any, ignore: Any, blank: Any) -> Masks:
    """Return what the masks mean, for these arguments of `preset`. Raise if that is left open."""
    if ignore is not None and not is_auto(ignore):
        ignore = checks.integer("preset: ignore", mask_colours.parsed(ignore))
    if classes is None:
        classes, ignore = _classes(images, values, ignore)
    else:
        classes = list(labels.checked_classes("preset: classes", classes))
        ignore = _unlisted(values, classes) if is_auto(ignore) else ignore
    held = values.classes_of_each(classes, ignore)
    papers = {0, *(value for value, _ in values.total.most_common(1))} - {ignore}
    blanks = {i for i, each in enumerate(values.counts) if len(each) == 1 and set(each) <= papers}
    left_out = set() if blank == "background" else blanks
    if blank == "auto" and blanks:
        left_out = undrawn(images, values, blanks)
    kept = [index for index, each in enumerate(held) if each and index not in left_out]
    if not kept:
        raise ValueError(
            f"No mask holds any of classes=[{values.written(classes, True)}]. They hold "
            f"{values.written(sorted(values.total))}."
        )
    entries, used = images.entries, images if len(kept) == len(images) else images[kept]
    by_entry = dict(zip(entries, held, strict=True))
    return Masks(used, classes, ignore, by_entry, {entries[index] for index in blanks})


def for_pairs(images: ImageSet, ignore: Any, blank: Any, are_pictures: bool) -> Masks | None:
    """Return the masks of the task "pairs", if its targets are masks of which some are blank.

    Unless the caller knows that they `are_pictures`, targets that look like classes are refused.
    """
    assert images.targets is not None
    has_blanks = blank == "unlabelled"
    for entry, pixels in survey.decoded(images.targets, survey.MOST_IMAGES):
        if mask_peak(pixels if ignore is None else pixels[pixels != ignore]) is None:
            if blank == "unlabelled":
                raise ValueError(f"preset: blank= is for masks, but {entry.name} is none.")
            if images.targets.mode != "labels" and ignore is None and not are_pictures:
                _check_is_picture(entry.name, pixels)
            return None
        has_blanks |= pixels.min() == pixels.max()
    try:
        if not has_blanks or len((values := values_of(images)).total) < 2:
            return None
    except census.TooManyValuesError:  # The mosaic of a large picture showed none of its objects.
        return None
    if not values.total.keys() <= {0, 1, *WHITES, ignore}:
        return None
    found = read(images, values, sorted(values.total), None, blank)
    # 1 and 255 are one class here.
    return found._replace(held={e: frozenset(map(bool, own)) for e, own in found.held.items()})


def _check_is_picture(name: str, pixels: np.ndarray) -> None:
    """Raise for numbered regions, and warn of nearly pure black and white."""
    is_lossy = labels.is_jpeg(name)
    if not is_lossy and _are_numbered_regions(pixels):
        raise ValueError(
            f"The target {name} holds regions of the numbers 0 to {pixels.max():.0f}, which seem "
            "to be classes or single objects. Use the task 'segment' for kinds of region or "
            "'instances' for objects, or if they are intensities, pass normalize='percentile'."
        )
    if pixels.dtype == np.uint8:
        margin, times = (2 * labels.ROUNDING, 5) if is_lossy else (1, 20)
        dark, light = (int((distance < margin).sum()) for distance in (pixels, 255 - pixels))
        if times * (pixels.size - dark - light) < min(dark, light):
            checks.warn(
                f"The target {name} looks like a mask, but as it holds more than black and white, "
                "all targets are taken as pictures. For masks, use the task 'segment'."
            )


def _are_numbered_regions(pixels: np.ndarray) -> bool:
    """Return whether a target's values count up from zero, and fill regions.

    Many values must also lie on a background of zero and leave few numbers out. The shades of a
    smooth picture may do all that, but each lies beside the next.
    """
    if pixels.min() != 0 or pixels.max() > 2**24 or (pixels % 1).any():
        return False
    if (greatest := int(pixels.max())) >= labels.ROUNDING:
        steps = np.abs(np.diff(pixels[..., 0].astype(np.int32)))
        changes = np.count_nonzero(steps)
        if 2 * changes > steps.size or 2 * np.count_nonzero(steps > 1) <= changes:
            return False
    areas = np.unique_counts(pixels).counts
    if greatest >= labels.ROUNDING and (greatest >= 4 * len(areas) or areas.argmax()):
        return False
    return 2 * len(labels.solid_values(pixels)) > len(areas)


def _unlisted(values: MaskValues, classes: list[int]) -> int | None:
    """Return the value that is not in `classes` and that usually means unlabelled, if any."""
    usual = [value for value in values.total if value <= 0 or value in WHITES]
    unlisted = [value for value in usual if value not in classes]
    return max(unlisted, key=values.total.__getitem__, default=None)


def _classes(images: ImageSet, values: MaskValues, ignore: Any) -> tuple[list[int], int | None]:
    """Return the classes, and the value for unlabelled pixels."""
    meant, is_open = values.meant(), is_auto(ignore)
    if pair := labels.palette_conflict(values.masks):
        raise AmbiguousMasksError(
            "classes",
            f"{pair[0]} and {pair[1]} store the same colour as different numbers. Save all masks "
            "with one palette or as RGB, or to go by the numbers, list them in classes=.",
        )
    commonest = max(meant, key=values.total.__getitem__, default=0)
    background = 0 if 0 in meant else commonest
    pairs = mask_regions.sample(images, [i for i, c in enumerate(values.counts) if len(c) > 1])
    share = values.usual_share(commonest) if is_open else 0
    are_strokes = share >= NEARLY_ALL and mask_regions.are_strokes(pairs, commonest)
    is_scribbled = are_strokes or ignore in (background, commonest)
    if not is_scribbled or len(meant) > MANY_VALUES:
        others = [v for v in meant if v not in (background, ignore) and v >= 0]
        _check_not_objects(values, others, pairs, meant, ignore)
    if len(meant) > MANY_VALUES:
        _check_regions(meant, pairs)
    ignore = values.unlabelled(meant) if is_open else ignore
    classes = [value for value in meant if value != ignore]
    if len(classes) < 2:
        found = f"only {values.written(classes)}" if classes else "no class"
        beside = "" if ignore not in meant else f" beside {values.written([ignore])}"
        raise ValueError(
            f"The masks hold {found}{beside}{', which means unlabelled' * bool(beside)}. Label at "
            "least two classes, of which one may be the background."
        )
    if len(classes) > labels.MOST_CLASSES:
        raise ValueError(
            f"The masks hold {len(classes):,} different values, but there can be at most "
            f"{labels.MOST_CLASSES} classes. Give all regions of one kind the same value."
        )
    if is_open and len(classes) > 2 and ignore is None:
        _check_not_boxes(values, {background, commonest}, classes, pairs)
    if share >= LARGER_PART and ignore != commonest:
        _check_not_scribbles(values, commonest, classes, pairs, are_strokes)
    if slips := values.slips(classes):
        is_dropped = is_open and ignore is None and len(slips) == 1
        fate = "unlabelled. If it is a class, pass ignore=None" if is_dropped else "a class"
        checks.warn(
            f"The masks hold {values.written(slips[:1])} on only {values.total[slips[0]]} of their "
            f"pixels, in {values.holder(slips[0])}. It is taken as {fate}."
        )
        if is_dropped:
            return [value for value in classes if value not in slips], slips[0]
    return classes, ignore


def _check_regions(meant: list[int], pairs: list[MaskedImage]) -> None:
    """Raise if most of many values fill no region, as those of a photo or of blurred edges."""
    found = set[float]().union(*(np.unique(pair.mask) for pair in pairs)).intersection(meant)
    solid = set[int]().union(*(labels.solid_values(pair.mask[..., None]) for pair in pairs))
    if 2 * len(solid) < len(found):
        raise AmbiguousMasksError(
            "classes",
            f"The masks hold {len(meant):,} different values, which mostly change from one pixel "
            "to the next. If they are pictures, choose the folder of the masks. If they were "
            "smoothed or compressed, save them again without that, or list the values that were "
            "drawn in classes=.",
        )


def _check_not_objects(
    values: MaskValues,
    others: list[int],
    pairs: list[MaskedImage],
    meant: list[int],
    ignore: Any,
) -> None:
    if len(others) > 1 and len(meant) <= MANY_VALUES and others[-1] in WHITES and is_auto(ignore):
        others = others[: None if labels.are_shades(meant, values.in_colour) else -1]
    are_objects = len(others) > 1 and mask_regions.number_objects(pairs, others)
    if are_objects is False:
        return
    listed = values.written([value for value in meant if value != ignore], quoted=True)
    message = (
        f"The masks {'seem to' if are_objects else 'may'} number single objects, as each of their "
        f"{len(others):,} values beside the background marks one piece. A model for kinds of "
        "region cannot learn such numbers. Use the task 'instances' to find each object. Give all "
        "objects of one kind the same value to find kinds, or if each value is a kind, pass "
        f"classes=[{listed}]."
    )
    if are_objects:
        raise AmbiguousMasksError("classes", message)
    checks.warn(message)


def _check_not_boxes(
    values: MaskValues, papers: set[int], classes: list[int], pairs: list[MaskedImage]
) -> None:
    """Raise if one of `papers` lies around a box of the other classes, and no edge is there."""
    for paper in sorted(papers):
        others = [value for value in classes if value != paper]
        is_around = mask_regions.are_boxes(pairs, paper)
        if is_around and not mask_regions.are_outlined(pairs, paper, others):
            raise AmbiguousMasksError(
                "ignore",
                f"{values.written([paper])} lies around a box of the other classes, so it may be "
                f"unlabelled or the background. Pass ignore={values.written([paper], quoted=True)} "
                "if you labelled only that box, or ignore=None if it is a class.",
            )


def _check_not_scribbles(
    values: MaskValues,
    paper: int,
    classes: list[int],
    pairs: list[MaskedImage],
    are_strokes: bool,
) -> None:
    """Raise or warn if a class that covers most of the masks may be what was not drawn on."""
    others = [value for value in classes if value != paper]
    is_sparse = values.usual_share(paper) >= NEARLY_ALL
    if not is_sparse and not mask_regions.are_strokes(pairs, paper, widest=1 / 10):
        return
    is_unfinished = mask_regions.look_unfinished(pairs, paper, others)
    share, name = values.total[paper] / values.total.total(), values.written([paper])
    facts = f"{name} covers {np.floor(1000 * share) / 10:g}% of the masks"
    argument = f"ignore={values.written([paper], quoted=True)}"
    if len(others) == 1:
        if are_strokes and is_unfinished and share > 0.95:
            checks.warn(
                f"{facts}, and is taken as the background. If you only scribbled on some objects, "
                f"scribble on the background too, with a third value. Then pass {argument}."
            )
    elif is_unfinished and (are_strokes or not mask_regions.are_outlined(pairs, paper, others)):
        raise AmbiguousMasksError(
            "ignore",
            f"{facts}, and the rest looks scribbled, so it may be unlabelled or the background. "
            f"Pass {argument} if you only scribbled, or ignore=None if it is a class.",
        )
    elif is_sparse and (are_strokes or is_unfinished):
        checks.warn(
            f"{facts}, and is taken as a class. If you only scribbled, pass {argument}, or to "
            "confirm that it is a class, ignore=None."
        )


def undrawn(
    images: ImageSet, values: MaskValues, blanks: set[int], objects: list[np.ndarray] | None = None
) -> set[int]:
    """Return the positions of those blank masks that nobody has labelled.

    `objects` is the census of large label images, which have too many values to count each.
    """
    counts = values.counts
    stacks = [group for group in scenes.series(images) if len(group) > 1]
    doubtful = [stack for stack in stacks if not blanks.isdisjoint(stack)]
    if any(_is_partly_drawn([counts[index] for index in stack]) for stack in doubtful):
        found = blanks.intersection(index for stack in doubtful for index in stack)
        facts = f"The masks of {len(found):,} of {sum(map(len, stacks)):,} slices are blank"
    else:
        drawn = [index for index, each in enumerate(counts) if len(each) > 1]
        blank_pairs, pairs = (
            mask_regions.sample(images, s, objects) for s in (sorted(blanks), drawn)
        )
        paper = 0 if objects else values.total.most_common(1)[0][0]
        have_objects = mask_regions.show_objects(blank_pairs, pairs, paper)
        facts = f"{len(blanks):,} of the {len(counts):,} masks are blank"
        if have_objects is None and 2 * len(blanks) > len(counts):
            checks.warn(
                f"{facts}, and are taken to show only background. If they were never drawn on, "
                "pass blank='unlabelled'."
            )
        if not have_objects:
            return set()
        found, facts = blanks, f"{facts} although their images look like the others"
    checks.warn(
        f"{facts}, such as {values.masks.names[min(found)]}. They are taken as unlabelled, and "
        "not learnt from. If they show only background, pass blank='background'."
    )
    return found


def _is_partly_drawn(counts: Sequence[Counter[int]]) -> bool:
    """Return whether few of a stack's masks are drawn, or the drawing stops all at once.

    An object that ends inside a stack narrows first. A layer of cells may fill few of the slices,
    but those lie in a row.
    """
    areas = np.array([each.total() - max(each.values(), default=0) for each in counts])
    drawn = areas > 0
    ends = np.maximum(areas[1:], areas[:-1])[drawn[1:] != drawn[:-1]]
    are_few = drawn.mean() <= 0.5 and 2 * drawn.sum() < LEAST_LAYER * ends.size
    return bool(ends.size) and (are_few or ends.max() > np.median(areas[drawn]) / 2)

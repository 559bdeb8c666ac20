"""Images with targets."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

from nbkit.base import checks
from nbkit.images import parts
from nbkit.images.axes import Stack
from nbkit.images.sets import names
from nbkit.images.sets.find import as_images, scan
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.images.sets.lineage import derived


def get_pairs(
    inputs: Any,
    targets: Any,
    mode: str = "RGB",
    *,
    target_mode: str | None = None,
    axes: str | None = None,
    key: Callable[[str], Hashable] | None = None,
) -> ImageSet:
    """Match inputs with targets by name, whatever their extensions.

    A prefix or suffix that all names on one side have, such as `x2` or `_mask`, is passed over,
    but a number is never cut. Two stacks pair page by page, and "data/*.h5/raw" pairs with
    "data/*.h5/label". If one folder is inside the other, a file that both find belongs to the
    side with fewer files. The result holds the inputs, and its `.targets` the targets, in the same
    order.

    Args:
        inputs: An `ImageSet`, or anything that `get_images` takes.
        targets: The same for the targets.
        mode: As for `get_images`.
        target_mode: The targets' mode, if it is another: "L" suits black-and-white masks, and
            "labels" masks of class numbers.
        axes: As for `get_images`, for both sides. The targets may lack its C. If the sides differ
            in more, pass two sets.
        key: A function from a file's name to what partners share, as in `lambda name: name[:4]`.

    Example:
        >>> for path in Path("noisy/a.npy"), Path("clean/a_gt.npy"):
        ...     path.parent.mkdir()
        ...     np.save(path, np.zeros((32, 32), np.uint8))
        >>> nk.get_pairs("noisy", "clean").targets.names
        ['a_gt.npy']
    """
    if key is not None and not callable(key):
        raise TypeError(f"get_pairs: key must be a function of a file's name, but got {key!r}.")
    left, right = _sides(inputs, targets, (mode, target_mode or mode), (axes, axes))
    files = [names.split_page(name)[0] for name in left.names + right.names]
    if key is None and _is_one_file(inputs, left) and _is_one_file(targets, right):
        key = _by_part(left, right)  # Two files that were named outright are partners.
    numbers = None if key is None else _numbered(files, key)
    keys = _keys(left, right, numbers)
    sources, masks = (
        {file: entry.origin for (file, _), entry in zip(each, side.entries, strict=True)}
        for each, side in zip(keys, (left, right), strict=True)
    )
    partners = {masks[file]: origin for file, origin in sources.items() if file in masks}
    if (oriented := right.oriented_like(partners)) is not right:
        right, keys = oriented, _keys(left, oriented, numbers)
    ins, outs = (_positions(*side, key is not None) for side in ((left, keys[0]), (right, keys[1])))
    if ins.keys() != outs.keys():
        raise ValueError(_without_partner((left, right), (ins, outs)))
    lineage = derived("pairs", [left.lineage, right.lineage], *filter(None, [numbers]))
    right = right.take(outs[shared] for shared in ins)
    pairs = left.paired_with(right, lineage)
    check_sizes(pairs, scale_of(pairs))
    _check_page_order(pairs)
    return left.paired_with(left._aligned(right), lineage)


def _without_partner(sides: Sequence[ImageSet], positions: Sequence[dict[Any, int]]) -> str:
    """Return the message for inputs and targets whose keys are not the same."""
    lonely = [
        {key: images.entries[i] for key, i in own.items() if key not in other}
        for images, own, other in zip(sides, positions, positions[::-1], strict=True)
    ]
    side = 0 if lonely[0] else 1
    roles, file = ("target", "input"), next(iter(lonely[side]))[0]
    start = f"There is no {roles[side]} for"
    firsts = [next((i for key, i in own.items() if key[0] == file), None) for own in positions]
    if None not in firsts:
        entries = [images.entries[i or 0] for images, i in zip(sides, firsts, strict=True)]
        x, y = (images.page_of(entry).stack for images, entry in zip(sides, entries, strict=True))
        advice = "Stacks need the same length"
        extra = {*dict(x.separate_axes)} - {*y.axes}
        if x.samples == 1 and len(extra) == 1 and len(x.axes) > len(y.axes) and "C" not in x.axes:
            axes = x.axes.replace(axis := extra.pop(), "C")
            advice += f". If {axis} holds channels, pass axes={axes!r}"
        return (
            f"{start} {_some(e.name for e in lonely[side].values())}. {_both(entries[0], x, y)} "
            f"{advice}."
        )
    files = [[names.split_page(e.name)[0] for e in each.values()] for each in lonely]
    spare = f", and no input for {_some(files[1])}" if all(files) else ""
    return (
        f"{start} {_some(files[side])}{spare}. Partners need the same name, apart from the "
        "extension and a prefix or suffix: add, rename or remove files, or say what partners "
        "share with key=."
    )


def _some(items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(items))
    return ", ".join(distinct[:5]) + f" and {len(distinct) - 5} more" * (len(distinct) > 5)


def _both(entry: Entry, x: Stack, y: Stack) -> str:
    """Return a sentence with the axes of an input and of its target."""
    return (
        f"{names.split_page(entry.name)[0]} has the axes {x.axes} of sizes {x.series.shape}, but "
        f"its target has {y.axes} of sizes {y.series.shape}."
    )


def _keys(
    inputs: ImageSet, targets: ImageSet, numbers: dict[str, int] | None
) -> list[list[tuple[Hashable, str]]]:
    """Return what each image's file shares with its partner, and its page."""
    if numbers is None:
        keys = names.shared_keys(inputs.names, targets.names)
        return [list(map(names.split_page, side)) for side in keys]
    sides = (map(names.split_page, side.names) for side in (inputs, targets))
    return [[(numbers[file], page) for file, page in side] for side in sides]


def _sides(
    inputs: Any, targets: Any, modes: tuple[str, str], axes: tuple[str | None, str | None]
) -> tuple[ImageSet, ImageSet]:
    """Return the inputs and the targets. A file that both find is on the side that has fewer."""
    apart = _inside(inputs, targets), _inside(targets, inputs)
    left = as_images(inputs, modes[0], axes[0], apart[0])
    sides = [left, as_targets(targets, left, modes[1], axes[1], apart[1])]
    places = [_places(side) for side in sides]
    own = [{place for place in side if place} for side in places]
    converts = sides[1].mode not in (sides[0].mode, "labels")  # As from grey to colour.
    is_meant = converts or all(isinstance(source, ImageSet) for source in (inputs, targets))
    if own[0] and own[0] == own[1] and not is_meant:
        raise ValueError(
            "The inputs and the targets are the same files, so each would be its own target. Give "
            "each side a folder, or a pattern such as 'in/*_low.tif' and 'in/*_high.tif'."
        )
    for wide in 0, 1:
        if own[1 - wide] and own[1 - wide] < own[wide]:
            kept = [i for i, at in enumerate(places[wide]) if at not in own[1 - wide]]
            sides[wide] = sides[wide][kept]
    return sides[0], sides[1]


def _shared_axes(inputs: ImageSet, targets: Any, mode: str, apart: Sequence[Path]) -> str | None:
    """Return the axes of datasets for their targets, if those name none and have their shape.

    It is common that only "raw" has attributes, and not the "label" beside it.
    """

    def stacks(images: ImageSet) -> set[Stack]:
        return {images.page_of(entry).stack for entry in images.entries}

    own = stacks(inputs)
    letters = {stack.axes if stack.series.is_dataset else "YX" for stack in own}
    if not isinstance(targets, str | os.PathLike) or len(letters) != 1 or "YX" in letters:
        return None
    full = letters.pop()
    for axes in dict.fromkeys([full, mask_axes(full) or ""]):
        shapes = {tuple(compress(s.series.shape, map(axes.__contains__, full))) for s in own}
        found = [stack.series for stack in stacks(scan(targets, mode, axes, 0, apart)[0])]
        fits = all(one.shape in shapes and (one.is_bare or one.axes == axes) for one in found)
        if fits and any(one.is_bare for one in found):
            return axes
    return None


def as_targets(
    source: Any, inputs: ImageSet, mode: str, axes: str | None, apart: Sequence[Path] = ()
) -> ImageSet:
    """Return the targets for inputs with these axes. They may all lack that of the channels."""
    axes = axes or _shared_axes(inputs, source, mode, apart)
    try:
        return as_images(source, mode, axes, apart)
    except ValueError:
        if mask_axes(axes) != axes:
            with suppress(ValueError):
                return as_images(source, mode, mask_axes(axes), apart)
        raise


def _inside(outer: Any, inner: Any) -> list[Path]:
    """Return the path by which one source leads to another, if both are folders and it does."""
    if not all(isinstance(source, str | os.PathLike) for source in (outer, inner)):
        return []
    given = Path(outer).expanduser().absolute()
    top, folder = given.resolve(), Path(inner).expanduser().resolve()
    return [given / folder.relative_to(top)] if top in folder.parents else []


def _places(images: ImageSet) -> list[tuple[Any, ...] | None]:
    """Return where each image is on the disk, in a form that is the same however it was given."""
    real = functools.cache(os.path.realpath)

    def place(entry: Entry) -> tuple[Any, ...] | None:
        if (location := entry.origin.location()) is None:
            return None
        folder, name = os.path.split(location[0])
        return real(folder), name, location[1], parts.names_of(entry.origin), entry.page

    return list(map(place, images.entries))


def mask_axes(axes: str | None) -> str | None:
    """Return the axes of the masks for images with these. A mask has no channels."""
    return axes and axes.replace("C", "").replace("S", "")


def labelled_pairs(inputs: Any, masks: Any, axes: str | None) -> ImageSet:
    """Return the pairs of the inputs that have a mask, and warn of any that have none."""
    return pairs_and_inputs(inputs, masks, axes)[0]


def pairs_and_inputs(inputs: Any, masks: Any, axes: str | None) -> tuple[ImageSet, ImageSet]:
    """Return the `labelled_pairs`, and all of the inputs."""
    left, right = _sides(inputs, masks, ("auto", "labels"), (axes, mask_axes(axes)))
    if isinstance(given := inputs, ImageSet) and inputs.lineage and inputs.lineage[0] == "files":
        inputs = inputs.lineage[1]
    is_outright = _is_one_file(inputs, left) and _is_one_file(masks, right)
    key = _by_part(left, right) if is_outright else None
    keys = (names.part_keys if is_outright else names.shared_keys)(left.names, right.names)
    own, others = ([names.split_page(each)[0] for each in side] for side in keys)
    partnered, wanted = set(others), set(keys[0])
    # `save_labels` writes whole stacks, also for a set that has only some of their slices.
    spare = [
        k not in wanted and e.origin.series[0].legend
        for k, e in zip(keys[1], right.entries, strict=True)
    ]
    if isinstance(given, ImageSet) and any(spare) and not all(spare):
        right = right[[index for index, is_spare in enumerate(spare) if not is_spare]]
    kept = [index for index, each in enumerate(own) if each in partnered]
    if not 0 < len(kept) < len(left):
        pairs = get_pairs(left, right, key=key)
        return pairs, pairs
    pairs = get_pairs(left[kept], right, key=key)
    checks.warn(f"Only the {len(kept):,} of {len(left):,} images that have a mask are trained on.")
    return pairs, left


def _check_page_order(pairs: ImageSet) -> None:
    """Raise if two stacks of the same length go through their images in different orders."""
    assert pairs.targets is not None
    sides = pairs, pairs.targets
    for entries in zip(pairs.entries, pairs.targets.entries, strict=True):
        if entries[0].page != 1:
            continue
        stacks = [side.page_of(entry).stack for side, entry in zip(sides, entries, strict=True)]
        x, y = (stack.separate_axes for stack in stacks)
        letters, sizes = ([[axis[i] for axis in axes] for axes in (x, y)] for i in (0, 1))
        reordered = letters[0] != letters[1] and sorted(letters[0]) == sorted(letters[1])
        if min(len(x), len(y)) > 1 and (reordered or sizes[0] != sizes[1]):
            raise ValueError(
                f"{_both(entries[0], *stacks)} Save both with their axes in the same order."
            )


def _is_one_file(source: Any, images: ImageSet) -> bool:
    """Return whether a source is the path of one file, or leads into one."""
    wholes = {parts.whole_of(entry.origin) for entry in images.entries}
    if not isinstance(source, str | os.PathLike) or len(wholes) > 1:
        return False
    location = wholes.pop().location()
    return location is not None and Path(source).expanduser().absolute().is_relative_to(location[0])


def _by_part(inputs: ImageSet, targets: ImageSet) -> Callable[[str], Hashable]:
    """Return the key that pairs the scenes or datasets of two files, whatever those are called."""
    left, right = names.part_keys(inputs.names, targets.names)
    files = (names.split_page(name)[0] for name in inputs.names + targets.names)
    return dict(zip(files, left + right, strict=True)).get


def _numbered(files: Sequence[str], key: Callable[[str], Hashable]) -> dict[str, int]:
    """Return for each file a number that stands for its key, and that a script can hold."""
    numbers: dict[Hashable, int] = {}
    return {file: numbers.setdefault(key(file), len(numbers)) for file in dict.fromkeys(files)}


def _positions(images: ImageSet, keys: Sequence[Hashable], own_key: bool) -> dict[Hashable, int]:
    positions: dict[Hashable, int] = {}
    for index, (name, key) in enumerate(zip(images.names, keys, strict=True)):
        if key in positions:
            cause = "have the same key" if own_key else "differ only in their extension"
            raise ValueError(
                f"{images.entries[positions[key]].name} and {name} {cause}, so they cannot be "
                "paired. Remove or rename one."
            )
        positions[key] = index
    return positions


def scale_of(pairs: ImageSet) -> int:
    """How many times larger than its input the first target is."""
    assert pairs.targets is not None
    return max(pairs.targets.entries[0].height // pairs.entries[0].height, 1)


def check_sizes(pairs: ImageSet, scale: int) -> None:
    """Each target must be `scale` times its input, give or take a remainder under `scale`."""
    assert pairs.targets is not None
    for x, y in zip(pairs.entries, pairs.targets.entries, strict=True):
        if abs(y.height - x.height * scale) >= scale or abs(y.width - x.width * scale) >= scale:
            raise ValueError(
                f"The input {x.name} is {x.height}×{x.width}, so at scale={scale} its target "
                f"should be {x.height * scale}×{x.width * scale}, but {y.name} is "
                f"{y.height}×{y.width}. Check the files and the scale."
            )

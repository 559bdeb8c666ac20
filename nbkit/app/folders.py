"""What the page understands of a folder of images, and of their masks or partners."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbkit.app import pictures
from nbkit.app.storage import Json
from nbkit.app.words import TASKS, counted, plain
from nbkit.base import checks
from nbkit.images import ImageSet, get_pairs, sample_images
from nbkit.images.axes import Stack, checked_axes
from nbkit.images.cache import DEFAULT_BYTES
from nbkit.images.formats.series import ONE_FRAME
from nbkit.images.sets import find, names
from nbkit.images.sets.indexed import UnreadableImageError
from nbkit.images.sets.pairs import check_sizes, mask_axes
from nbkit.images.units import labels
from nbkit.images.units.statistics import spread
from nbkit.images.volumes import typical_voxel_size
from nbkit.presets import class_names, instances, masks, volumes
from nbkit.presets.mask_values import AmbiguousMasksError

SMALLEST = 16
CHECKED_VALUES = 2**27
"""So much is decoded at once, to find damaged files. Training passes over any later ones."""
THUMBNAILS, MOST_LISTED = 6, 200
FORMATS = (
    "nbkit reads TIFF, PNG, JPEG, WebP, AVIF, HEIC, GIF, BMP, PNM, MRC, NumPy, HDF5, Zarr, NIfTI, "
    "CZI, ND2 and LIF."
)


def resolved(text: str) -> str:
    """Return a typed or pasted path in full. No text stands for the sample photos."""
    text = text.strip().strip("'\"")
    return text and os.path.abspath(os.path.expanduser(text))


def exists(path: str) -> bool:
    is_part = any(map(os.path.isfile, Path(path).parents))  # Such as "a.h5/raw".
    return bool(not path or os.path.exists(path) or is_part or set(path) & set("*?["))


def check_exists(path: str) -> None:
    if not exists(path):
        raise FileNotFoundError(f"There is no folder {path}. Check its spelling.")


def scan(
    path: str, mode: str, axes: str | None, apart: Iterable[Path]
) -> tuple[ImageSet, list[str]]:
    """Return a folder's images and its other files, without the folders inside it in `apart`."""
    if not path:
        return sample_images(mode), []
    check_exists(path)
    inside = [folder for folder in apart if Path(path) in folder.parents]
    return find.scan(path, mode, axes, DEFAULT_BYTES, inside)


def why_empty(path: str, images: ImageSet, others: Sequence[str]) -> str:
    if any("axes=" in reason for reason in images.skipped.values()):
        if images.axes:
            return (
                f"The files in {path} do not have the axes {images.axes}. Correct or empty “Axes” "
                "in step 1."
            )
        return f"The files in {path} do not say what their axes are. Give them as “Axes” in step 1."
    if images.skipped or others:
        return f"None of the files in {path} can be used. {FORMATS}"
    return f"There are no files in {path}. Choose another folder, or put images there."


class ImageFolder(NamedTuple):
    path: str
    axes: str | None
    images: ImageSet
    """Those that can be trained on."""
    shown: Json
    thumbnails: list[bytes]


def read(path: str, axes: str | None, apart: Iterable[Path]) -> ImageFolder:
    axes = checked_axes("Axes", axes)
    found, others = scan(path, "auto", axes, apart)
    left_out = _unusable(found)
    images = found.subset([i for i, name in enumerate(found.names) if name not in left_out])
    reasons = {name: plain(reason) for name, reason in (found.skipped | left_out).items()}
    reasons |= dict.fromkeys(others, "it is not an image in a format that nbkit reads.")
    stacks = [images.page_of(entry).stack for entry in images.entries]
    doubts = {
        plain(s.ambiguity): name
        for name, s in zip(images.names, stacks, strict=True)
        if s.ambiguity
    }
    notes = [
        f"{names.split_page(name)[0]} can be read in two ways, as {why}"
        for why, name in doubts.items()
    ]
    animated = (n for n, s in zip(images.names, stacks, strict=True) if s.series.has_more_frames)
    notes += [f"{name} {ONE_FRAME}." for name in animated][:1]
    if any(min(pictures.shown_shares(images, [i])) < 1 for i in spread(len(images), THUMBNAILS)):
        side = f"{pictures.MIDDLE_SIDE:,}"
        notes.append(f"The picture of a large image shows only its middle {side} × {side} pixels.")
    if len(images) == 1 and not images.is_large:  # A strip of a large one is held out.
        notes.append(
            "There is only one image, so none can be kept back to test the model on. Training "
            f"works, but its scores will be too kind. Only “{TASKS['instances'].title}” keeps "
            "back a strip of it."
        )
    has_axes = any(s.count > 1 or (s.channels > 1 and not s.colour) for s in stacks)
    problem = "" if images else why_empty(path, found, others)
    if found and not images and all("smaller" in reason for reason in left_out.values()):
        problem = (
            f"The images are too small to learn from. They need {SMALLEST} × {SMALLEST} pixels."
        )
    shown = {
        "problem": problem,
        "facts": _facts(images, stacks) if images else [],
        "stack_axes": [axis for axis in "ZT" if len(images.volumes(axis)) < len(images)],
        "notes": notes[:4],
        "left_out": list(reasons.items())[:MOST_LISTED],
        "left_out_count": len(reasons),
        "asks_axes": bool(
            axes or doubts or has_axes or any("the axes" in r for r in reasons.values())
        ),
    }
    return ImageFolder(path, axes, images, shown, _thumbnails(images))


def _unusable(images: ImageSet) -> dict[str, str]:
    """Return why each image that has a header cannot be trained on."""
    reasons, budget = {}, CHECKED_VALUES
    entries = images.entries
    kinds = [1 if entry.channels == 3 else entry.channels for entry in entries]  # Those two mix.
    by_file = Counter(dict(zip((entry.origin for entry in entries), kinds, strict=True)).values())
    usual = max(by_file, key=by_file.__getitem__, default=1)
    for index, entry in enumerate(entries):
        if min(entry.height, entry.width) < SMALLEST:
            size = f"{entry.width} × {entry.height}"
            reasons[entry.name] = f"at {size} pixels it is smaller than {SMALLEST} × {SMALLEST}"
        elif kinds[index] != usual:
            reasons[entry.name] = f"it has {counted(entry.channels, 'channel')}, unlike the others"
        elif budget > 0 and not images.has_windows(entry):
            budget -= entry.height * entry.width * entry.channels
            if images.readable_pixels(index) is None:
                reasons[entry.name] = images.skipped[entry.name]
    return reasons


def _facts(images: ImageSet, stacks: Sequence[Stack]) -> list[tuple[str, str]]:
    entries = images.entries
    files = len({entry.origin for entry in entries})
    sizes = sorted({(e.width, e.height) for e in entries}, key=np.prod)
    ends = dict.fromkeys("{:,} × {:,}".format(*size) for size in (sizes[0], sizes[-1]))
    return [
        ("Images", f"{len(images):,}" + f", in {counted(files, 'file')}" * (files < len(images))),
        ("Size", f"{' to '.join(ends)} pixels"),
        ("Bit depth", _tally(_depth(stack.dtype) for stack in stacks)),
        ("Channels", _tally(map(_channels, stacks))),
        *_facts_of_volumes(images),
    ]


def _facts_of_volumes(images: ImageSet) -> list[tuple[str, str]]:
    if not (deep := [planes for planes in images.volumes("Z") if len(planes) > 1]):
        return []
    depths = dict.fromkeys(f"{end(map(len, deep)):,}" for end in (min, max))
    voxel = typical_voxel_size([images.voxel_size(planes[0]) for planes in deep])
    sides = voxel and voxel.z and f"{voxel.x:.3g} × {voxel.y:.3g} × {voxel.z:.3g} {voxel.unit}"
    return [
        ("Stacks", f"{len(deep):,}, of {' to '.join(depths)} slices"),
        ("Voxel", sides or "not given"),
    ]


def _depth(dtype: np.dtype) -> str:
    kind = {"f": " floating point", "i": " signed"}.get(dtype.kind, "")
    return f"{1 if dtype.kind == 'b' else 8 * dtype.itemsize}-bit{kind}"


def _channels(stack: Stack) -> str:
    if stack.channels == 1:
        return "grey"
    drawn = " (the pictures show the first three)" * (stack.channels > 3)
    return "colour" if stack.colour else f"{stack.channels} channels{drawn}"


def _tally(kinds: Iterable[str]) -> str:
    counts = Counter(kinds).most_common()
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{k} ({n:,})" for k, n in counts)


def _thumbnails(images: ImageSet) -> list[bytes]:
    thumbnails = []
    for index in spread(len(images), THUMBNAILS):
        with suppress(UnreadableImageError):  # Training passes over it.
            thumbnails += pictures.of_file(images, [index])
    return thumbnails


class Targets(NamedTuple):
    """The images that have a mask or a partner, and those."""

    images: ImageSet
    targets: ImageSet
    every: ImageSet
    """The images, with those that have none."""
    shown: Json


def read_targets(folder: ImageFolder, task: str, path: str, apart: Iterable[Path]) -> Targets:
    noun = {"segment": "mask", "instances": "label image"}.get(task, "partner")
    if not path or path == folder.path:
        raise ValueError(f"Choose the folder of the {noun}s. They need one of their own.")
    mode, axes = ("labels", mask_axes(folder.axes)) if task != "pairs" else ("auto", folder.axes)
    targets, others = scan(path, mode, axes, apart)
    if not targets:
        raise ValueError(f"{why_empty(path, targets, others)} {_first_reason(targets)}")
    places = (entry.origin.location() for entry in folder.images.entries)
    outside = [i for i, at in enumerate(places) if not (at and at[0].is_relative_to(path))]
    sides = folder.images.subset(outside), targets
    keys = [  # Those of whole files, so that stacks of different lengths are refused.
        [names.split_page(key)[0] for key in side]
        for side in names.shared_keys(sides[0].names, targets.names)
    ]
    shared = set(keys[0]) & set(keys[1])
    if not shared:
        word = noun.split()[0]
        raise ValueError(
            f"No {noun} has the name of an image. For cell_7.tif, the {noun} may be called "
            f"cell_7.png, cell_7_{word}.tif or {word}_7.tif. A stack needs one with as many slices."
        )
    images, partners = (
        side.subset([index for index, key in enumerate(own) if key in shared])
        for side, own in zip(sides, keys, strict=True)
    )
    text = f"{len(images):,} of {counted(len(sides[0]), 'image')} have a {noun}."
    if spare := len(targets) - len(partners):
        text += f" Left out: {counted(spare, noun)} with no image."
    pairs = get_pairs(images, partners)  # It checks their sizes.
    shown: Json = {}
    if task == "segment":
        check_sizes(pairs, 1)
        shown = _of_masks(pairs)
    elif task == "instances":
        found, shown["notes"] = _of_objects(pairs)
        text += f" {found}"
    return Targets(images, partners, sides[0], shown | {"text": f"{text} {_first_reason(targets)}"})


def _of_objects(pairs: ImageSet) -> tuple[str, list[str]]:
    """Return a sentence on what some label images hold, and any notes. Raise if they are no use."""
    along = volumes.axis_for("instances", pairs)
    with checks.collected_warnings() as notes:
        try:
            found = instances.read(pairs, "auto", "auto", along)
        except ValueError as error:
            if along is None:
                raise
            found, along = instances.read(pairs, "auto", "auto", None), None
            notes.append(str(error))
    least = "at least " * (pairs.is_large or len(pairs.volumes(along)) > instances.MEASURED)
    text = f"They hold {least}{counted(found.number, 'object')}."
    return text, list(map(plain, notes))


def _of_masks(pairs: ImageSet) -> Json:
    """Return the masks' values with their shares, how they would be read, and any question."""
    values = masks.values_of(pairs)
    shown: Json = {"ignore": "auto", "blank": None, "asks_classes": False}
    listed = sorted(value for value, _ in values.total.most_common(labels.MOST_CLASSES))
    legends, named = masks.legends_of(pairs), dict[int, str]()
    with checks.collected_warnings() as notes:
        try:
            own, classes = class_names.in_legends(filter(None, legends), None)
            blank = "background" if all(legends) else "auto"
            found = masks.read(pairs, values, classes or None, "auto", blank)
        except AmbiguousMasksError as error:
            is_listed = len(listed) == len(values.total)
            shown["asks_classes"] = error.argument == "classes" and is_listed
            notes.append(str(error))
        else:
            listed = sorted(found.classes + [value for value in listed if value == found.ignore])
            shown["ignore"], named = found.ignore, dict(zip(found.classes, own or (), strict=False))
            if found.blank and not all(legends):
                is_used = found.blank.issubset(found.images.entries)
                shown["blank"] = "background" if is_used else "unlabelled"
            if found.ignore is not None:
                name = values.name(found.ignore)
                notes.append(f"{name} is taken to mean unlabelled. If it is a class, say so below.")
    shares = [(v, values.name(v), values.total[v] / values.total.total()) for v in listed]
    shown["names"] = [(value, named.get(value, name)) for value, name, _ in shares]
    shown["in_colour"] = values.in_colour
    fields = ["ignore", *["blank"] * bool(shown["blank"]), *["classes"] * shown["asks_classes"]]
    return shown | {"values": shares, "notes": [plain(note, fields) for note in notes]}


def _first_reason(images: ImageSet) -> str:
    return next((plain(f"{n} is left out, as {why}") for n, why in images.skipped.items()), "")


def listing(path: str, ending: str) -> Json:
    """Return the folders in the nearest folder to `path`, and the files there that can be chosen.

    Those have one of the words of `ending`, or without any may hold several scenes or datasets.
    """
    start = Path(resolved(path) or Path.home())
    folder = next(place for place in (start, *start.parents) if os.path.isdir(place))
    items = sorted(item for item in folder.iterdir() if not item.name.startswith("."))
    ends = ending.split()
    files = (i for i in items if (i.suffix in ends if ending else names.is_container(i.name)))
    return {
        "path": str(folder),
        "parent": str(folder.parent),
        "folders": [(item.name, str(item)) for item in items if os.path.isdir(item)],
        "files": [(item.name, str(item)) for item in files if os.path.isfile(item)],
    }

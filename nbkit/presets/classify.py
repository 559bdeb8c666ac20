"""The data, the model and the optimizer of the preset "classify"."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.base import checks, random
from nbkit.batches import LabelledImages
from nbkit.batches.cutting.crop_setup import channels_of, with_one_depth
from nbkit.images import ImageSet
from nbkit.images.sets import class_folders
from nbkit.images.sets.class_folders import LAYOUT
from nbkit.images.units import normalization
from nbkit.images.units.units import Range
from nbkit.interop.torch.user_model import is_torch_module
from nbkit.nn import Layer
from nbkit.optim import Adam, Schedule
from nbkit.presets import models, scaling, scenes, split
from nbkit.presets.earlier_run import EarlierRun
from nbkit.presets.masks import is_auto

SHARE, MOST_HELD_OUT = 0.2, 200
"""Of each class, so much is held out."""


def mode_for(model: Any) -> str:
    """Return the mode in which images have the channels that a user's model takes."""
    if not is_torch_module(model):
        return "auto"
    from nbkit.interop.torch import classifier

    return {1: "L", 3: "RGB"}.get(classifier.input_channels(model) or 0, "auto")


def _left_out(names: list[str], why: str) -> None:
    if names:
        count = f"{len(names):,} image{'s' * (len(names) > 1)}"
        checks.warn(f"Left out {count}, such as {names[0]}: {why}.")


def _chosen(images: ImageSet, are_wanted: list[bool]) -> ImageSet:
    return images if all(are_wanted) else images[np.flatnonzero(are_wanted).tolist()]


def _in_classes(images: ImageSet, classes: list[str] | None) -> ImageSet:
    """Return the images in a class's folder. Those of classes that are not listed are not meant."""
    folders = class_folders.folders_of(images.names, classes or ())
    loose = [name for name, folder in zip(images.names, folders, strict=True) if folder is None]
    if len(loose) == len(images):
        raise ValueError(f"preset: 'classify' needs at least two classes. {LAYOUT}")
    _left_out(loose, "they are in no class's folder")
    return _chosen(images, [f is not None and (not classes or f in classes) for f in folders])


def parts(
    images: ImageSet, classes: Any, earlier: EarlierRun | None, holds_out: bool
) -> tuple[list[str], ImageSet, ImageSet | None]:
    """Return the classes, the training images and, if it `holds_out` any, the others."""
    given, held_out = None if classes is None else class_folders.checked_classes(classes), None
    if roles := class_folders.roles_of(images.names, given or ()):
        used = ["training", "validation"] if holds_out else ["training"]
        unused = [name for name, role in zip(images.names, roles, strict=True) if role not in used]
        _left_out(
            unused, "they are not for training. Score a test folder with run.evaluate(folder)"
        )
        if holds_out and "validation" in roles:
            held_out = _chosen(images, [role == "validation" for role in roles])
        images = _chosen(images, [role == "training" for role in roles])
    images = _in_classes(images, given)
    found = Counter(class_folders.folders_of(images.names, given or ()))
    classes = given or sorted(filter(None, found))
    if missing := [name for name in classes if name not in found]:
        raise ValueError(f"preset: there are no images of the class {missing[0]!r}.")
    if len(classes) < 2:
        raise ValueError(f"preset: 'classify' needs at least two classes. {LAYOUT}")
    if held_out is not None:
        return classes, images, _in_classes(held_out, given) if given else held_out
    if not holds_out:
        return classes, images, None
    stored = earlier and earlier.parts(images, (), holds_out)
    return classes, *(stored or split.parts(images, _held_out(images, classes)))


def _held_out(images: ImageSet, classes: list[str]) -> list[int]:
    """Return the positions of some of each class: whole scenes, or the end of its only one."""
    labels = class_folders.labels_of(images.names, classes)[1].tolist()

    def by_class(groups: list[scenes.Group]) -> dict[int, list[scenes.Group]]:
        found = defaultdict[int, list[scenes.Group]](list)
        for group in groups:
            for label in {labels[index] for index in group}:
                found[label].append([index for index in group if labels[index] == label])
        return found

    whole, copies = by_class(scenes.find(images)), None
    counts, held, alike = Counter(labels), list[int](), list[str]()
    for label, name in enumerate(classes):
        order = random.permutation(0, random.Purpose.SPLIT, label, len(whole[label]))
        wanted = min(max(round(SHARE * counts[label]), 1), MOST_HELD_OUT)
        groups = [whole[label][i] for i in order if 2 * len(whole[label][i]) <= counts[label]]
        if 2 * sum(map(len, groups)) < wanted:  # Nearly all of them look alike.
            copies = copies or by_class(scenes.copies(images))
            groups = [group for group in copies[label][::-1] if 2 * len(group) <= counts[label]]
            alike += [name] * scenes.is_known_series(images, max(whole[label], key=len))
        if not groups:
            raise ValueError(
                f"preset: the class {name!r} has only one image, so it cannot be both trained on "
                "and scored. Add images, or list the other classes as classes=, or pass "
                "validation=None."
            )
        taken = list[int]()
        for group in groups:
            if len(taken) < wanted and 2 * len(taken + group) <= counts[label]:
                taken += group
        held += taken
    if alike:
        checks.warn(
            f"The images of {', '.join(map(repr, alike[:3]))}{' and more' * (len(alike) > 3)} are "
            "frames of one scene, so the last ones are held out, and their scores may be too "
            "good. To choose the held-out images, put the classes' folders inside train and val."
        )
    return sorted(held)


def _size(images: ImageSet, largest: int) -> tuple[int, int]:
    """Return the sides of a typical image, shrunk to at most `largest` squared pixels."""
    sides = np.median([(entry.height, entry.width) for entry in images.entries], axis=0)
    height, width = (sides * min(largest / math.sqrt(sides.prod()), 1)).round().clip(1)
    return int(height), int(width)


def data_for(
    images: ImageSet,
    classes: list[str],
    model: Any,
    size: Any,
    largest: int,
    batch_size: int,
    normalize: Any,
) -> LabelledImages:
    """Return the training data, in the size and the units that any PyTorch module expects."""
    images, moments = with_one_depth(images), None
    if is_torch_module(model):
        from nbkit.interop.torch import classifier

        images = images.with_grey_as_rgb() if mode_for(model) == "RGB" else images
        size = classifier.input_size(model) if size is None else size
        moments = classifier.mean_and_std(model)
        if len(moments[0]) != channels_of(images):
            moments = np.mean(moments[0]), np.mean(moments[1])
    elif size is None and isinstance(model, Layer) and len(model.input_shape or ()) == 3:
        size = model.built_input_shape()[:-1]
    if isinstance(normalize, Mapping):
        normalize, moments = "auto", _checked_moments(normalize, channels_of(images))
    if is_auto(normalize):
        units = scaling.units_of(images, one_range=False, fits_8_bit=False)
        if moments is not None:
            mean, std = (units.range.width * np.asarray(each) for each in moments)
            low = units.range.low + mean
            units = replace(units, range=Range.of(low, low + std))
        normalize = normalization.as_argument(units, units) or False
    size = _size(images, largest) if size is None else checks.sides("preset: size", size)
    return LabelledImages(images, size, batch_size, classes=classes, normalize=normalize)


def add_scores(options: dict[str, Any]) -> None:
    """Add the AUC and the F1 score to `Run`'s arguments, as a rare class counts in those."""
    if isinstance(given := options.get("metrics") or {}, Mapping):
        options["metrics"] = {"auc": "auc", "f1": "f1", **given}
        if options["metrics"]["auc"] == "auc":
            options.setdefault("monitor", "validation/auc")


def model_and_optimizer(
    model: Any, data: LabelledImages, large: bool, rate: float, schedule: Schedule
) -> tuple[Any, Any]:
    """Return nbkit's network or the user's, in which the head learns faster than the rest."""
    head, optimizer = None, Adam(rate, schedule=schedule)
    if model is None:
        model = models.classifier(data.x_shape, len(data.classes), large)
    elif is_torch_module(model):
        from nbkit.interop.torch import classifier

        model, head = classifier.with_head(model, len(data.classes), data.x_shape)
    elif not isinstance(model, Layer):
        raise TypeError(
            "preset: model must be a torch.nn.Module, such as timm.create_model(name, "
            f"pretrained=True), but got {model!r:.80}."
        )
    if head is None:
        return model, optimizer
    if any(name.endswith(f".{head}") for name, _ in model.named_modules()):
        head += ".*"  # The name alone would also stand for that inner layer.
    return model, {"default": Adam(rate / 10, schedule=schedule), head: optimizer}


def _checked_moments(given: Mapping[str, Any], channels: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        mean, std = (np.broadcast_to(np.array(given[k], float), channels) for k in ("mean", "std"))
        if len(given) == 2 and ((std > 0) & (std <= 1) & (abs(mean) <= 1)).all():
            return mean, std
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        "preset: normalize must have a 'mean' and a 'std' of values in 0..1, each one number or "
        f"one for each of {channels} channels, but got {given!r}."
    )

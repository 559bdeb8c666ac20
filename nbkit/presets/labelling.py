"""Which images a preset uses and holds out, given what any masks or label images hold."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbkit.images import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.presets import class_names, instances, masks, split
from nbkit.presets.earlier_run import EarlierRun


class LabelledPairs(NamedTuple):
    """The images that a preset can use, and the `classes` and the `ignore` of their targets."""

    images: ImageSet
    classes: Any
    ignore: Any
    drawn: masks.Masks | None
    """What the targets hold, if they are masks or label images."""
    objects: instances.Objects | None
    spare: set[Entry]
    """The images that an earlier run may have left out."""
    names: tuple[str, ...] | None = None
    """Those of the classes, if they have any."""

    def parts(
        self,
        images: ImageSet,
        along: str | None,
        earlier: EarlierRun | None,
        holds_out: bool,
        least: int,
    ) -> tuple[ImageSet, ImageSet | None]:
        """Divide some of the images into training and held-out ones, as any earlier run did.

        `least` is the number of pixels that a crop spans.
        """
        if found := earlier and earlier.parts(images, self.spare, holds_out):
            return found
        if not holds_out or (self.classes and images.targets is None):
            return images, None
        if self.objects:
            return instances.parts(images, self.objects.labelled, along, least)
        return split.by_scenes(images, self.drawn and self.drawn.held, along, least=least)


def read(
    task: str,
    images: ImageSet,
    along: str | None,
    classes: Any,
    ignore: Any,
    blank: str,
    normalize: Any,
    earlier: EarlierRun | None,
) -> LabelledPairs:
    """Look at a task's targets, for these arguments of `preset`. Raise for mistakes in them."""
    names, classes = class_names.split(classes)
    if task == "segment" and images.targets is None:
        if names is None and classes is None:
            raise ValueError(
                "preset: the task 'segment' needs masks as targets=, or to start without any and "
                "paint, the names of the classes, as in classes=['background', 'cell']."
            )
        if not (masks.is_auto(ignore) or ignore is None) or blank != "auto":
            name = "ignore" if blank == "auto" else "blank"
            raise ValueError(f"preset: {name}= is for masks. Give targets=, or leave it out.")
        values = list(range(len(names or ()))) if classes is None else classes
        return LabelledPairs(images, values, None, None, None, set(), names)
    # An earlier run tells which of the blank masks it used, so all are kept for now.
    follows = earlier if blank == "auto" else None
    blank = "background" if follows else blank
    drawn, objects, spare = None, None, set[Entry]()
    if task == "instances":
        objects = instances.read(images, ignore, blank, along)
        drawn, ignore = objects.labelled, objects.labelled.ignore
    elif task == "segment":
        legends = masks.legends_of(images)
        if classes is None and any(legends):
            names, classes = class_names.in_legends(filter(None, legends), names)
        if blank == "auto" and all(legends):  # They say themselves what is unlabelled.
            blank = "background"
        drawn = masks.for_segment(images, names, classes, ignore, blank, earlier)
        classes, ignore = drawn.classes, drawn.ignore
    elif masks.is_auto(ignore):
        ignore = None
    if task == "pairs":
        are_pictures = earlier is not None or not masks.is_auto(normalize)
        drawn = masks.for_pairs(images, ignore, blank, are_pictures)
    if drawn:
        images = masks.in_volumes(drawn.images, images, along) if along else drawn.images
    if follows:
        images = follows.with_its_unlabelled(images)
        spare = drawn.blank | (set(images.entries) - set(drawn.images.entries)) if drawn else spare
    return LabelledPairs(images, classes, ignore, drawn, objects, spare, names)

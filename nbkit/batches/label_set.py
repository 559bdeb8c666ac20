"""The images of a run that can be painted on, and their labels: masks, with strokes over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkit.base import sorting
from nbkit.batches.batches import Batches
from nbkit.batches.crops import Crops
from nbkit.batches.cutting.crop_setup import with_one_depth
from nbkit.batches.names import ImageNames
from nbkit.images import ImageSet, boxes
from nbkit.images.boxes import Window
from nbkit.images.painted_tiles import PaintedTiles
from nbkit.images.sets.indexed import Entry
from nbkit.images.strokes import UNLABELLED, Labelling
from nbkit.images.units.training_images import TrainingImages

HELD_OUT, TOO_SMALL = "is held out for scoring", "is smaller than a training crop"
MARGIN = 8
"""A box of a large mask is read with so many pixels around it, for its smoothed edges."""


class LabelSet:
    """Every image that a run of classes was given, in the order of their names.

    An image of which a region is trained on, or held out, is painted on as a whole.
    """

    def __init__(self, data: Crops, held_out: Crops | None) -> None:
        self.units = data.preprocessing.targets
        """Its `classes` are the values that masks hold."""
        self.class_names: list[str] = self.units.class_names
        self.colours: list[str] = [f"#{rgb.tobytes().hex()}" for rgb in self.units.brush_colours]
        found: dict[str, tuple[Entry, ImageSet | None, str | None]] = {}
        sides: list[tuple[ImageSet, str | None]] = [(data.window_cutter.pairs.images, None)]
        sides += [(held_out.images, HELD_OUT)] if held_out else []
        sides += [(images, TOO_SMALL) for images in (data.images, data.unlabelled) if images]
        for images, reason in sides:
            masks = images.targets
            for index, entry in enumerate(images.entries):
                if entry.name not in found:
                    has_mask = masks is not None and not masks.entries[index].unlabelled
                    mask = masks.take([index]).uncropped() if masks and has_mask else None
                    found[entry.name] = images.take([index]).uncropped().entries[0], mask, reason
        rows = [found[name] for name in sorted(found, key=sorting.natural)]
        images = data.images.take([])
        images.entries, images.targets = tuple(row[0] for row in rows), None
        self.images: ImageSet = with_one_depth(images, data.preprocessing)
        self._masks = [mask and TrainingImages(mask, self.units, [], True) for _, mask, _ in rows]
        self._rows, self._names = rows, ImageNames(self.images.names, self.images.names, "")

    @classmethod
    def of(cls, data: Batches, held_out: Batches | None) -> LabelSet | None:
        """Return the set for a run's training and validation data, if it can be painted on."""
        if not (isinstance(data, Crops) and data.classes and data.scale == 1):
            return None
        return cls(data, held_out if isinstance(held_out, Crops) else None)

    def index(self, given: Any) -> int:
        """Return the position among `images` for a name or a position. Raise if there is none."""
        first, *others = self._names.find(given)
        if others:
            raise ValueError(
                f"{given!r} has {len(others) + 1:,} slices. Name one, such as "
                f"{self._names[first]!r}."
            )
        return first

    def has_mask(self, index: int) -> bool:
        """Return whether a mask was loaded for an image."""
        return self._masks[index] is not None

    def mask(self, index: int) -> Entry | None:
        """Return the mask that was loaded for an image."""
        return masks.entries[0] if (masks := self._rows[index][1]) else None

    def why_unused(self, index: int) -> str | None:
        """Return why an image's strokes are only kept, and not learnt from, if that is so.

        The words follow the image's name in a sentence.
        """
        return self._rows[index][2]

    def read(
        self, labels: Sequence[Labelling], index: int, box: Window | None = None
    ) -> np.ndarray:
        """Return each pixel's position in the classes as int16, with -1 where it has no label."""
        entry = self.images.entries[index]
        shape = entry.height, entry.width
        spans = zip(box or np.s_[:, :], shape, strict=True)
        rows, columns = (slice(*span.indices(side)[:2]) for span, side in spans)
        found = np.full(boxes.sides_of((rows, columns)), UNLABELLED, np.int16)
        if (masks := self._rows[index][1]) and (classes := self._masks[index]) and found.size:
            outer = boxes.whole_box(shape)
            if masks.is_large:
                outer = boxes.widened((rows, columns), MARGIN, shape)
                classes = classes.of_part(masks.within([0], (outer[0], outer[1])), [0])
            values = classes[0][..., 0][boxes.within((rows, columns), outer)]
            np.copyto(found, values, "unsafe", ~np.isnan(values))
        strokes = [stroke for _, name, own in labels if name == entry.name for stroke in own]
        PaintedTiles(strokes, entry.window).lay_over(found, (rows.start, columns.start))
        return found

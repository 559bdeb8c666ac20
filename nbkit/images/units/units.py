"""The units of a model's inputs or targets, and how the values of another file relate to them.

Values are *as read* when uint8 and uint16 are scaled to 0..1 and other types are left alone, as
`images[i]` gives them. *Counts* are the numbers in the file.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nbkit.images import mask_colours
from nbkit.images.pixels import as_read, full_scale
from nbkit.images.units.exposure import Exposure, Levels
from nbkit.images.units.statistics import ValueSample

VERSION = 3
"""Of the way in which files become batches. A stored run keeps its own.

From 2 on, targets are ignored where their inputs have no data, and doubles are normalised before
they become float32. From 3 on, large images are measured on mosaics and visited piece by piece.
"""
UNKNOWN = 0
"""The `full_count` of a Dataset whose values do not show how it scaled its files."""
PER_IMAGE = -1
"""That of a Dataset which divides 8-bit files by another number, such as each one's maximum."""
LABELS = "labels"
"""The `kind` of targets that are one class for each image, whose `names` are the classes'."""
OBJECTS = "objects"
"""The `kind` of targets that number single objects, which are trained on as maps."""


class Range(NamedTuple):
    """The values as read that become 0 and 1: two numbers, or two for each channel.

    The map is linear, and clips nothing.
    """

    low: Any
    high: Any

    @classmethod
    def of(cls, low: Any, high: Any) -> Range:
        """Return the range for numbers or lists of them, widening any that is empty."""
        low, high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
        high = np.where(high > low, high, low + 1)
        if len(np.unique(low)) == len(np.unique(high)) == 1:
            return cls(float(low.flat[0]), float(high.flat[0]))
        return cls(tuple(low.tolist()), tuple(high.tolist()))

    @property
    def per_channel(self) -> bool:
        return isinstance(self.low, tuple)

    @property
    def width(self) -> np.ndarray:
        return np.subtract(self.high, self.low)

    def offset_and_width(self, like: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Return both as float32, or as float64 for an array of doubles."""
        is_double = isinstance(like, np.ndarray) and like.dtype == np.float64
        dtype = np.float64 if is_double else np.float32
        return np.asarray(self.low, dtype), np.asarray(self.width, dtype)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Map values to the range 0..1, in place."""
        if self != UNIT:
            offset, width = self.offset_and_width(values)
            values -= offset
            values /= width
        return values

    def normalised(self, pixels: np.ndarray) -> np.ndarray:
        """Return stored pixels as new float32 values in the range 0..1, as a model gets them."""
        return self.apply(as_read(pixels)).astype(np.float32, copy=False)

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Map values back from the range 0..1, in place."""
        if self != UNIT:
            offset, width = self.offset_and_width(values)
            values *= width
            values += offset
        return values

    def to_json(self, factor: int = 1) -> list[Any]:
        return (np.array(self) * factor).tolist()


UNIT = Range(0.0, 1.0)


@dataclass(frozen=True)
class Units:
    """What one side of the training data, the inputs or the targets, was like."""

    range: Range = UNIT
    dtype: str | None = None
    """The files' type. If it is not known, values are taken as read and never converted."""
    seen: tuple[float, float] | None = None
    """The least and the greatest value as read, apart from outliers."""
    kind: str = "colour"
    """What the files' channels were: "grey", "colour" or "measured"."""
    mask: bool = False
    """Whether these are masks, which are trained on as 0 and 1 whatever the files hold."""
    ignore: float | None = None
    """The count that marks a target's pixel as unlabelled."""
    classes: tuple[int, ...] = ()
    """The value that the files hold for each class, if the classes were listed."""
    exposure: Exposure | None = None
    """If given, each image or stack is first brought to `range` by its own percentiles."""
    names: tuple[str, ...] = ()
    """The names of the channels if the files had any, or those that were given to the classes."""
    full_count: int | None = None
    """For floats that were made from counts, such as x / 4095, the count that became 1.0."""
    version: int = 1

    @property
    def full(self) -> int:
        """The count that is read as 1.0."""
        return full_scale(self.dtype or np.float32)

    @property
    def in_colour(self) -> bool:
        """Whether the classes' values stand for colours."""
        return self.kind == "colour" and self.dtype is not None and bool(self.classes)

    @property
    def class_names(self) -> list[str]:
        """What users call each class."""
        names = self.names if self.classes else self.labels
        return list(names) or mask_colours.names(self.classes, self.in_colour)

    @property
    def class_colours(self) -> np.ndarray:
        """Each listed class's colour as 8-bit RGB: that in the masks, if they are in colour.

        Otherwise only a class 0 that is first is black, which overlays leave clear.
        """
        if self.in_colour:
            return mask_colours.palette(self.classes)
        skipped = int(any(self.classes[:1]))
        return mask_colours.distinct(len(self.classes) + skipped)[skipped:]

    @property
    def brush_colours(self) -> np.ndarray:
        """The `class_colours` with another in place of black, so that every stroke shows."""
        colours = self.class_colours
        return np.where(colours.any(axis=1, keepdims=True), colours, mask_colours.FOR_BLACK)

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, if each image has one as a whole, and is resized for the model."""
        return self.names if self.kind == LABELS else ()

    @property
    def are_objects(self) -> bool:
        return self.kind == OBJECTS

    @property
    def needs_doubles(self) -> bool:
        """Whether the files' values lay too close together for float32."""
        offset, width = self.range.offset_and_width()
        is_long = self.dtype in ("float64", "int32", "uint32", "int64", "uint64")
        return is_long and bool((np.abs(offset) > 256 * width).any())

    @property
    def allows_pieces(self) -> bool:
        """Whether large images are measured on mosaics and read in pieces. Older runs' were not."""
        return self.version > 2

    @property
    def range_of_crops(self) -> Range:
        """What is left to apply to crops. Doubles are normalised before they are cut."""
        return UNIT if self.version > 1 and self.needs_doubles else self.range

    def matched(self, pixels: np.ndarray, levels: Levels) -> np.ndarray:
        """Return stored pixels as floats, with the range of their `levels` moved to the set's."""
        assert self.exposure is not None
        own = Range.of(*self.exposure.ends(levels, self.range.width))
        values = own.apply(as_read(pixels))
        return self.range.undo(values.astype("d" if self.needs_doubles else "f", copy=False))

    def to_json(self) -> dict[str, Any]:
        lists: dict[str, Any] = {"seen": self.seen and list(self.seen)}
        lists |= {"classes": list(self.classes), "names": list(self.names)}
        lists["exposure"] = self.exposure and [list(values) for values in self.exposure]
        return vars(self) | {"range": self.range.to_json()} | lists

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Units:
        units = cls(**fields)
        return replace(
            units,
            range=Range.of(*units.range),
            seen=units.seen and (units.seen[0], units.seen[1]),
            classes=tuple(units.classes),
            exposure=units.exposure and Exposure(*map(tuple, units.exposure)),
            names=tuple(units.names),
        )

    def may_differ_from(self, dtype: np.dtype) -> bool:
        """Return whether a file of this type may need a `divisor`."""
        are_counts = bool(self.full_count) and dtype.kind in "iu"
        is_measured = self.seen is not None and not self.mask
        return is_measured and (are_counts or full_scale(dtype) != self.full)

    def divisor(self, sample: ValueSample) -> int | None:
        """Return what a file's counts are divided by to be in these units, or None to read it.

        A file of another type may hold the same counts as the training files, or the same share
        of its type's range. Where the types do not tell, the closer fit to `seen` decides.
        """
        if self.full_count and sample.dtype.kind in "iu":
            had_8_bits = self.full_count == 255 and (self.seen or UNIT)[1] <= 1.2
            is_deeper = had_8_bits and sample.full == 65535 and sample.extent[1] * 65535 > 255
            return None if sample.full == 255 or is_deeper else self.full_count
        if self.dtype is None or self.seen is None or sample.full == self.full:
            return None
        peak, usual = (max(map(abs, ends)) for ends in (sample.extent, self.seen))
        types = sample.dtype, np.dtype(self.dtype)
        if any(dtype.kind in "iu" and full_scale(dtype) == 1 for dtype in types):
            return self.full
        if sample.full == 1 and peak > 1 and sample.is_whole:
            return self.full
        if not peak or not usual:
            return None
        counted = peak * sample.full / self.full
        if self.exposure is not None:  # Too bright a reading does less harm than too dark a one.
            logs = math.log(counted / usual), math.log(peak / usual)
            as_counts, as_share = (max(log, -2 * log) for log in logs)
            return self.full if as_counts < as_share else None
        if (sample.full, self.full) == (65535, 255):
            return self.full if counted <= 1 else None
        return self.full if abs(math.log(counted / usual)) < abs(math.log(peak / usual)) else None

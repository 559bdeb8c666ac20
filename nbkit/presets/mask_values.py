"""Which of the values in some masks are classes, and which one marks pixels as unlabelled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import numpy as np

from nbkit.base import checks
from nbkit.images import ImageSet, mask_colours
from nbkit.images.mask_colours import BLACK_PAINT
from nbkit.images.units import labels, survey

MANY_VALUES = 20
NEARLY_ALL, LARGER_PART = 0.85, 0.6
"""A value on the first share of a mask may be the paper that was scribbled on. So may one on the
second, if the strokes on it ignore the image's edges."""
SAMPLED_MASKS = 32
WHITES = 255, 65535


class AmbiguousMasksError(ValueError):
    """The masks can be read in two ways, and the argument of `preset` named `argument` decides."""

    def __init__(self, argument: str, message: str) -> None:
        super().__init__(message)
        self.argument = argument


class MaskValues:
    """The values of some masks. `counts` has for each mask the pixels that hold each value."""

    def __init__(self, masks: ImageSet, counts: list[Counter[int]]) -> None:
        self.masks, self.counts, self.total = masks, counts, Counter[int]()
        for each in counts:
            self.total.update(each)
        self.in_colour = labels.are_in_colour(masks, self.total)

    def name(self, value: int) -> str:
        beside = [BLACK_PAINT] * (BLACK_PAINT in self.total)
        return mask_colours.names([value, *beside], self.in_colour)[0]

    def written(self, values: Collection[int], quoted: bool = False) -> str:
        """Return values as a message lists them or, if `quoted`, as an argument takes them."""
        names = list(map(self.name, values))
        if quoted and self.in_colour:
            pairs = zip(values, names, strict=True)
            names = [str(v) if v % BLACK_PAINT == 0 else repr(name) for v, name in pairs]
        return ", ".join(names[:MANY_VALUES]) + ", …" * (len(names) > MANY_VALUES)

    def holder(self, value: int) -> str:
        """Return the name of the first mask that holds a value."""
        return self.masks.names[next(i for i, each in enumerate(self.counts) if value in each)]

    def usual_share(self, value: int) -> float:
        """Return how much a value covers of the median mask that holds more than one."""
        shares = [each[value] / each.total() for each in self.counts if len(each) > 1]
        return float(np.median(shares or 0))

    def solid(self) -> set[int]:
        found = survey.shown(self.masks, SAMPLED_MASKS)
        return set[int]().union(*(labels.solid_values(pixels) for _, pixels in found))

    def meant(self) -> list[int]:
        """Return the values, less those that JPEG, smoothing or a slip of the brush has left."""
        total = self.total
        jpeg = next(filter(labels.is_jpeg, self.masks.names), None)
        if len(total) <= 2:
            return sorted(total)
        if (jpeg or len(total) > MANY_VALUES) and self._are_black_and_white():
            return [0, 255]
        if jpeg:
            raise AmbiguousMasksError(
                "classes",
                f"The mask {jpeg} is a JPEG, which has changed the values that were drawn. Save "
                "the masks again as PNG or TIFF, or list their shades or colours in classes=.",
            )
        limit = total.most_common(2)[1][1] / (5 if len(total) > MANY_VALUES else 20)
        rare = {value: count for value, count in total.items() if count < limit}
        if not rare:
            return sorted(total)
        least, solid = max(sum(rare.values()) / 4, 32), self.solid()
        strays = [value for value, count in rare.items() if count < least and value not in solid]
        main = sorted(total.keys() - strays)
        if not strays or not labels.are_shades(main, self.in_colour):
            return sorted(total)
        gaps = labels.distances(main, main, self.in_colour)
        if 2 * labels.distances(strays, main, self.in_colour).min(axis=1).max() > gaps.max() + 1:
            return sorted(total)
        checks.warn(
            f"The masks hold {self.written(main)}, and other values on "
            f"{sum(map(rare.__getitem__, strays)):,} of their pixels, such as "
            f"{self.name(strays[0])} in {self.holder(strays[0])}. Those are taken for smoothed "
            "edges or slips, and go to the nearest class."
            " If any is a class, list them all in classes=."
        )
        return main

    def _are_black_and_white(self) -> bool:
        """Return whether all greys are the ringing or the smoothed edges of black and white."""
        if not self.in_colour and (min(self.total) < 0 or max(self.total) > 255):
            return False
        colours = mask_colours.rgb(list(self.total))
        if np.ptp(colours, axis=1).max() >= labels.ROUNDING:
            return False
        counts = np.bincount(colours[:, 1], list(self.total.values()), 256)
        dark, grey, light = np.split(counts, [64, 192])
        fewer, band = min(dark.sum(), light.sum()), np.convolve(grey, np.ones(16)).max()
        is_third_shade = band > grey.sum() / 2 and band > fewer / 20
        margin = labels.ROUNDING
        return bool(
            grey.sum() < 2 * fewer
            and not is_third_shade
            and dark.argmax() < margin
            and light[::-1].argmax() < margin
            and not any(margin <= mask_colours.rgb(v)[1] <= 255 - margin for v in self.solid())
        )

    def unlabelled(self, values: list[int]) -> int | None:
        """Return which of the meant values marks pixels as unlabelled, or raise if it is open."""
        if len(values) <= 2:
            return None
        if BLACK_PAINT in values and 0 in values:
            return self._clear_beside_black()
        white = self._unlabelled_white([value for value in values if value >= 0])
        if values[0] >= 0 or values[1] < 0:
            return white
        if white is not None:
            raise AmbiguousMasksError(
                "ignore",
                f"The masks hold {values[0]} and {white}, and either may mean unlabelled. Use one "
                "value for that, or if the other is a class, say which is which with ignore=.",
            )
        if values == [-1, 0, 1]:
            checks.warn(
                "-1 in the masks is taken as unlabelled. If it is a class, pass ignore=None."
            )
        return values[0]

    def _clear_beside_black(self) -> int:
        if 10 * self.total[BLACK_PAINT] > self.total[0] or self.usual_share(0) >= NEARLY_ALL:
            return 0
        if all(BLACK_PAINT in each for each in self.counts if len(each) > 1):
            return 0
        raise AmbiguousMasksError(
            "ignore",
            f"{self.holder(BLACK_PAINT)} has clear pixels beside black ones, unlike other masks. "
            "Save all masks with no clear pixels, or if clear is unlabelled pass ignore=0.",
        )

    def _unlabelled_white(self, values: list[int]) -> int | None:
        """Return 255 or 65535 if it stands beside class numbers, and is not the last shade."""
        if self.in_colour or len(values) <= 2 or (white := values[-1]) not in WHITES:
            return None
        if values == [0, *WHITES] and not any(set(WHITES) <= each.keys() for each in self.counts):
            raise AmbiguousMasksError(
                "classes",
                f"{self.holder(255)} marks its objects with 255, and {self.holder(65535)} with "
                "65535. Save all masks at one bit depth, or if those are two kinds, pass "
                "classes=[0, 255, 65535].",
            )
        if self.usual_share(white) >= NEARLY_ALL:
            return white
        if labels.are_shades(values, False):
            if np.ptp(np.diff(values)) > 1:
                checks.warn(
                    f"The masks hold the shades {self.written(values)}, and each is taken as a "
                    f"class. If {white} means unlabelled, pass ignore={white}."
                )
            return None
        holders = [each for each in self.counts if white in each and len(each) > 1]
        plain = sum(100 * (c.total() - c[0] - c[white]) < c[white] for c in holders)
        if 2 * plain <= len(holders):
            return white
        raise AmbiguousMasksError(
            "ignore",
            f"Most masks with {white} hold little else but 0, as if {white} marked the objects, "
            f"but {self.holder(values[1])} holds {values[1]}. Save all of them in one way, or pass "
            f"ignore={white} if that means unlabelled, or ignore={values[1]} if that is a slip.",
        )

    def slips(self, classes: list[int]) -> list[int]:
        """Return the classes that have a few pixels in all, where the others have hundreds."""
        second = sorted(self.total[value] for value in classes)[-2]
        return [value for value in classes if self.total[value] <= min(4, second / 100)]

    def classes_of_each(self, classes: list[int], ignore: int | None) -> list[frozenset[int]]:
        """Return for each mask the classes that it holds."""
        listed, values = [*classes, *([] if ignore is None else [ignore])], list(self.total)
        meanings = {value: value for value in listed}
        if labels.are_shades(listed, self.in_colour):
            apart = labels.distances(values, listed, self.in_colour)
            near = zip(values, apart.argmin(axis=1), apart.min(axis=1), strict=True)
            meanings = {v: listed[i] for v, i, gap in near if gap < labels.ROUNDING} | meanings
        return [frozenset(classes).intersection(map(meanings.get, each)) for each in self.counts]

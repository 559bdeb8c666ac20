"""The anchors of large images, from a census of their targets."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from nbkit.batches.cutting.anchors import ALL_ANCHORS, Anchors
from nbkit.batches.cutting.large_pairs import LargePairs
from nbkit.images.boxes import Window
from nbkit.images.objects import label_files
from nbkit.images.units import census, labels
from nbkit.images.units.units import Units


class LargeAnchors(Anchors):
    """Labelled pixels from every tile that has any, each with a weight.

    Half of the weight is spread evenly over the planes, and over the labelled pixels of each. The
    classes of the whole set share the other half equally. A plane's rarest class comes last.
    """

    def __init__(self, pairs: LargePairs, units: Units, has_classes: bool) -> None:
        self._sizes, scale = np.array(pairs.sizes), pairs.scale
        has_classes &= pairs.targets.entries[0].channels == 1 and not pairs.has_objects
        tables = census.of(pairs.targets) if has_classes else _labelled(pairs, units)
        table = np.concatenate(tables)
        planes = np.repeat(np.arange(len(tables), dtype=np.int32), list(map(len, tables)))
        kinds = _classes(table["value"], units, pairs) if has_classes else table["value"]
        table, planes, kinds = (each[~np.isnan(kinds)] for each in (table, planes, kinds))
        self.unlabelled = set(range(len(tables))).difference(np.unique(planes).tolist())
        counts, kinds = table["count"].astype(float), np.unique_inverse(kinds).inverse_indices
        of_planes, of_kinds = np.bincount(planes, counts), np.bincount(kinds, counts)
        weights = counts / of_planes[planes] / (len(tables) - len(self.unlabelled) or 1)
        weights += counts / of_kinds[kinds] / (len(of_kinds) or 1)
        order = np.lexsort((-of_kinds[kinds], planes))
        each = int(np.clip(ALL_ANCHORS // (len(table) or 1), 1, census.SPOTS))
        self.planes, self._kinds, self.weights = (
            values[order].repeat(each) for values in (planes, kinds.astype(np.int16), weights)
        )
        spots = table["corner"][order, None] + table["spots"][order, :each]
        spots = spots.reshape(-1, 2) // (scale if has_classes else 1)
        self.spots = np.minimum(spots, self._sizes.astype(np.int32)[self.planes] - 1)
        """The row and the column of each."""
        self._ends = np.append(0, self.weights.cumsum())

    def covering(self, planes: Sequence[int], shares: np.ndarray, seen: set[float]) -> np.ndarray:
        """Return the spots at shares of some planes' weight, and one of each class not `seen`."""
        own = np.concatenate([np.arange(*self.planes.searchsorted([p, p + 1])) for p in planes])
        if not own.size:
            return self.spots[own]
        own = own[self._kinds[own].argsort(kind="stable")]
        ends = self.weights[own].cumsum()
        chosen = own[ends.searchsorted(shares * ends[-1])].tolist()
        seen.update(self._kinds[chosen].tolist())
        kinds, firsts = np.unique(self._kinds[own], return_index=True)
        chosen += [
            own[first] for kind, first in zip(kinds, firsts, strict=True) if kind not in seen
        ]
        seen.update(kinds.tolist())
        return self.spots[chosen]

    def _spots(self, images: np.ndarray, which: np.ndarray) -> np.ndarray:
        first, stop = (self._ends[self.planes.searchsorted(images, s)] for s in ("left", "right"))
        return self.spots[self._ends[1:-1].searchsorted(first + which * (stop - first), "right")]


def _classes(values: np.ndarray, units: Units, pairs: LargePairs) -> np.ndarray:
    """Return a number for the class of each stored value, or NaN. Raise if it is of none."""
    listed = [*units.classes, *([] if units.ignore is None else [units.ignore])]
    if units.classes and len(values) and labels.are_shades(listed, units.in_colour):
        values = np.take(listed, labels.distances(values, listed, units.in_colour).argmin(axis=1))
    elif units.classes and len(strangers := values[~np.isin(values, listed)]):
        tables = enumerate(census.of(pairs.targets))
        holder = next(index for index, table in tables if strangers[0] in table["value"])
        raise labels.unlisted(strangers[0], units, pairs.targets.entries[holder].name)
    return np.where(values == units.ignore, np.nan, values > 0 if units.mask else values)


def _labelled(pairs: LargePairs, units: Units) -> list[np.ndarray]:
    """Return a census, in the inputs' pixels, of where targets count and of any objects."""
    if pairs.has_objects:
        return label_files.counted(pairs.targets, units.ignore)

    def read(planes: Sequence[int], window: Window) -> Iterable[np.ndarray]:
        # Planes that are counted together need not be of one volume.
        return (labelled(pairs.as_recorded().window([index], *window)[1][0]) for index in planes)

    def labelled(target: np.ndarray) -> np.ndarray:
        cells = np.isnan(target).reshape(len(target) // scale, scale, -1, scale * target.shape[2])
        return np.where(cells.all(axis=(1, 3)), np.float32(np.nan), np.float32(0))

    images, scale = pairs.images, pairs.scale
    inputs = images.take(range(len(images)))
    inputs.entries = tuple(
        entry.within(np.s_[:rows, :columns])
        for entry, (rows, columns) in zip(images.entries, pairs.sizes, strict=True)
    )
    return census.of(inputs, read, (units, scale, *map(weakref.ref, pairs.targets.entries)))

"""The fixed examples that validation scores: every held-out sample, or windows of every image."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.base import random
from nbkit.batches.arrays import Arrays
from nbkit.batches.batches import FIXED_SEED, Batches
from nbkit.batches.crops import Crops
from nbkit.batches.cutting.large_anchors import LargeAnchors
from nbkit.batches.cutting.volumes import tile_starts
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.batches.datasets.dataset import DatasetBatches
from nbkit.batches.layout import BatchArrays
from nbkit.batches.rows import Rows
from nbkit.images.origins import Decoded
from nbkit.images.parts import names_of
from nbkit.images.sets.indexed import Entry

WINDOW_BATCHES = 10
"""Images share so many batches of windows equally, but each has at least one window."""
OBJECT_BATCHES = 16
"""To count objects, images share the pixels of so many more batches, in one window each."""
KEPT_BYTES = 2**26
"""Batches are kept for the next validation if they all fit. Else they are read again."""


class HeldOutBatch(NamedTuple):
    arrays: BatchArrays
    sources: np.ndarray
    """For each row, the position of the sample or image that it is from. They never descend."""

    @property
    def x(self) -> np.ndarray:
        return self.arrays[0]

    @property
    def y(self) -> np.ndarray:
        return self.arrays[-1]


def random_subset(total: int, count: int) -> np.ndarray:
    """Return up to `count` ascending positions, which depend on no run's seed."""
    return np.sort(random.permutation(FIXED_SEED, random.Purpose.SPLIT, 0, total)[:count])


class HeldOut:
    """Batches that are the same each time, and in which each row has its own random numbers.

    With `samples`, they are from a `random_subset` of that size.
    """

    def __init__(self, data: Batches, batch_size: int, samples: int | None = None) -> None:
        batch_size = data.held_out_batch_size or batch_size
        self.data, self._batch_size = data, batch_size
        cutter = data.window_cutter if isinstance(data, Crops) else None
        if cutter:  # A volume counts as the slabs that cover it.
            every = np.array(cutter.pairs.volumes.covering(cutter.depth))
        else:
            assert isinstance(data, Rows)
            every = data.scored_rows()
        self._chosen = every if samples is None else every[random_subset(len(every), samples)]
        self.share = len(self._chosen) / len(every)
        self._most_windows = max(WINDOW_BATCHES * batch_size // len(self._chosen), 1)
        rows = len(self._chosen)
        self.leaves_out_windows = False
        if cutter:
            tiles = np.ceil(np.array(cutter.pairs.sizes)[self._chosen] / cutter.span).prod(axis=1)
            rows = int(np.minimum(tiles, self._most_windows).sum())
            self.leaves_out_windows = bool(rows < tiles.sum())
        self.row_count, self.batch_count = rows, math.ceil(rows / batch_size)
        """As the headers tell. Unlabelled parts make them less, and rare classes a little more."""
        self._kept: list[HeldOutBatch] | None = None
        self.object_windows: dict[int, Shape] = {}
        """Where objects are counted, the sides of the window on each whole image or volume."""
        if isinstance(data, Crops) and data.instances:
            self._plan_object_windows(data)

    def _plan_object_windows(self, crops: Crops) -> None:
        numbers = np.unique(crops.window_cutter.pairs.volumes.numbers[self._chosen]).tolist()
        shapes = WholePairs(crops.window_cutter, crops.preprocessing).shapes
        batch = self._batch_size * math.prod(crops.size)
        pixels = max(OBJECT_BATCHES * batch // len(numbers), 4 * math.prod(crops.size))
        self.object_windows = {n: _sides_for(pixels, shapes[n], crops.size) for n in numbers}
        self.leaves_out_windows |= any(self.object_windows[n] != shapes[n] for n in numbers)
        self.batch_count += math.ceil(sum(map(math.prod, self.object_windows.values())) / batch)

    def __iter__(self) -> Iterator[HeldOutBatch]:
        if self._kept is not None:
            yield from self._kept
            return
        data, kept, nbytes = self.data, [], 0
        for batch in self._windows(data) if isinstance(data, Crops) else self._samples(data):
            nbytes += sum(array.nbytes for array in batch.arrays)
            kept.append(batch)
            if nbytes > KEPT_BYTES:
                kept.clear()
            yield batch
        self._kept = kept or None

    def _samples(self, data: Batches) -> Iterator[HeldOutBatch]:
        assert isinstance(data, Rows)
        for first in range(0, len(self._chosen), self._batch_size):
            if not len(rows := data._readable(self._chosen[first : first + self._batch_size])):
                continue
            yield HeldOutBatch(data._rows(rows, FIXED_SEED, 0, first), rows)

    def _windows(self, crops: Crops) -> Iterator[HeldOutBatch]:
        cutter, seen = crops.window_cutter, set[float]()
        places = _large_places if cutter.pairs.is_large else _places
        draws = (
            (index, down, across, 0, 0.0)
            for index in self._chosen.tolist()
            for down, across in places(crops, index, self._most_windows, seen)
        )
        for first in itertools.count(0, self._batch_size):
            x, y = cutter.empty(self._batch_size)
            sources: list[int] = []
            # One by one, so that a single image is in memory at a time.
            for row, draw in enumerate(itertools.islice(draws, self._batch_size)):
                sources += cutter.cut([draw], x[row : row + 1], y[row : row + 1])
            if not (count := len(sources)):
                return
            x, y = crops.preprocessing.apply(x[:count], y[:count], FIXED_SEED, 0, first)
            yield HeldOutBatch((x, y), np.array(sources))


def _sides_for(pixels: float, shape: Shape, like: Shape) -> Shape:
    """Return sides within `shape` that hold about so many pixels, in the proportions of `like`."""
    sides, axes = list(shape), np.argsort(np.divide(shape, like)).tolist()
    for done, axis in enumerate(axes):
        left = [like[other] for other in axes[done:]]
        factor = (pixels / math.prod(left)) ** (1 / len(left))
        sides[axis] = min(shape[axis], round(factor * like[axis]))
        pixels /= sides[axis]
    return tuple(sides)


def _places(crops: Crops, index: int, most: int, seen: set[float]) -> list[list[float]]:
    """Return how far down and across (0 to 1) the windows of an image, or of its slab, lie.

    They are the labelled tiles that cover it or, of more than `most`, one from each of that many
    equal stretches. A class that no window has had so far, as `seen` notes, gets a further one.
    """
    pairs, spans = crops.window_cutter.pairs, crops.window_cutter.span
    if pairs.readable(index)[0] != index:
        return []
    slab = pairs.volumes.slab(index, 0, crops.window_cutter.depth)
    targets, sides = [pairs.nearest(plane)[2] for plane in slab], pairs.sizes[index]
    tiles, scale = list(itertools.product(*map(tile_starts, sides, spans))), crops.scale

    def targets_in(tile: Shape) -> np.ndarray:
        ends = zip(tile, spans, strict=True)
        box = tuple(slice(start * scale, (start + span) * scale) for start, span in ends)
        return _joined([target[box] for target in targets])

    if pairs.has_gaps:
        tiles = [tile for tile in tiles if not np.isnan(targets_in(tile)).all()]
    chosen = tiles
    if len(tiles) > most:
        offsets = random.uniform(FIXED_SEED, random.Purpose.WINDOWS, index, most)
        ends = np.arange(most + 1) * len(tiles) // most
        chosen = [tiles[i] for i in (ends[:-1] + offsets * np.diff(ends)).astype(int).tolist()]
    if crops.has_classes() and targets[0].shape[-1] == 1:
        seen.update(*(np.unique(targets_in(tile)).tolist() for tile in chosen))
        values = [np.unique(target) for target in targets if chosen is not tiles]
        for value in np.unique(_joined(values)).tolist() if values else ():
            if value not in seen and not math.isnan(value):
                chosen.append(max(tiles, key=lambda t: np.count_nonzero(targets_in(t) == value)))
                seen.update(np.unique(targets_in(chosen[-1])).tolist())
    rooms = np.subtract(sides, spans) + 1
    return [(np.add(tile, 0.5) / rooms).tolist() for tile in chosen]


def _large_places(crops: Crops, index: int, most: int, seen: set[float]) -> list[list[float]]:
    """Return `_places` on a large image, without reading it all.

    With anchors, the tiles are those of evenly spaced ones, so that rare classes count.
    """
    cutter = crops.window_cutter
    pairs, anchors, spans = cutter.pairs, cutter.sampler.anchors, cutter.span
    slab, sides = pairs.volumes.slab(index, 0, cutter.depth), pairs.sizes[index]
    starts = [np.array(tile_starts(*axis)) for axis in zip(sides, spans, strict=True)]
    offsets = random.uniform(FIXED_SEED, random.Purpose.WINDOWS, index, most)
    shares = (np.arange(most) + offsets) / most
    if isinstance(anchors, LargeAnchors):
        spots = anchors.covering(slab, shares, seen).T
        cells = [s.searchsorted(at, "right") - 1 for s, at in zip(starts, spots, strict=True)]
    else:
        count = len(starts[0]) * len(starts[1])
        numbers = (shares * count).astype(int) if count > most else np.arange(count)
        cells = list(np.divmod(numbers, len(starts[1])))
    tiles = np.unique(np.column_stack([starts[0][cells[0]], starts[1][cells[1]]]), axis=0)
    return ((tiles + 0.5) / (np.subtract(sides, spans) + 1)).tolist()


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def shared_samples(training: Batches, held_out: Batches) -> tuple[list[str], int]:
    """Return the names of the held-out samples that are also trained on, and the number held out.

    Those are the same files, the same rows of one array, or the same items of one `Dataset`.
    """
    trained: Collection[Hashable] = _identities(training)
    others = _identities(held_out)
    if (training.image_set is None) != (held_out.image_set is None):
        return [], len(others)
    trained = trained if isinstance(trained, range) else set(trained)
    shared = [index for index, identity in enumerate(others) if identity in trained]
    if shared and isinstance(training, Crops) and isinstance(held_out, Crops):
        own, other = (data.window_cutter.pairs.images.entries for data in (training, held_out))
        regions = defaultdict[Hashable, list[Entry]](list)
        for identity, entry in zip(_identities(training), own, strict=True):
            regions[identity].append(entry)
        shared = [i for i in shared if any(_overlap(other[i], e) for e in regions[others[i]])]
    if not shared:
        return [], len(others)
    names = held_out.trained_names()
    return [names[index] for index in shared], len(others)


def _overlap(first: Entry, second: Entry) -> bool:
    """Return whether two regions of one page share a pixel."""
    starts = np.array([(entry.top or 0, entry.left) for entry in (first, second)])
    stops = np.add(starts, [(entry.height, entry.width) for entry in (first, second)])
    return bool((starts.max(axis=0) < stops.min(axis=0)).all())


def _identities(data: Batches) -> Sequence[Hashable]:
    if isinstance(data, Arrays):  # A row is known by its address.
        x = data._columns[0]
        address, stride = x.ctypes.data, x.strides[0]
        return range(address, address + len(x) * stride, stride) if stride else []
    if isinstance(data, DatasetBatches):
        from torch.utils.data import Subset

        dataset = data.dataset
        indices: Sequence[int] = range(data._length)
        while isinstance(dataset, Subset):
            indices = [int(dataset.indices[i]) for i in indices]
            dataset = dataset.dataset
        first = id(dataset) << 64
        is_whole = dataset is data.dataset
        return range(first, first + data._length) if is_whole else [first + i for i in indices]
    real_folder = functools.cache(os.path.realpath)

    def identity(entry: Entry) -> Hashable:
        origin = entry.origin
        if (location := origin.location()) is None:
            return id(origin.array if isinstance(origin, Decoded) else origin), entry.page
        folder, name = os.path.split(location[0])
        return real_folder(folder), name, location[1], names_of(origin), entry.page

    images = data.window_cutter.pairs.images if isinstance(data, Crops) else data.image_set
    return list(map(identity, images.entries if images else []))

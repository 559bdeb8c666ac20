"""Finds the images that show the same scene: the slices or frames of a series, and copies.

A group is a list of positions in a set, in rising order.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from nbkit.images import ImageSet, digests
from nbkit.images.pixels import resize
from nbkit.images.sets.indexed import Entry
from nbkit.images.units.statistics import spread

Group = list[int]

MOST_VALUES, MOST_COMPARED = 2**27, 500
"""The pixels of a set are all compared if it has no more values and files than these."""
SAMPLED_VALUES = 2**26
"""Of a larger set, so many are."""
SIDE = 32
SERIES, NEIGHBOURS, COPIES = 0.15, 0.25, 0.7
"""The least correlation of details: in a series, of two slices, and of two copies or shots."""
_POSITION = re.compile(r"(?i)(?<![a-z])(?:(?:slice|frame|plane|section|time|tp)[ _-]?|[zt])(\d+)")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_ENDING = re.compile(r"(\.ome)?\.\w+$")
_COPY = re.compile(r"(?i)( - |[ _-])copy( \(?\d+\)?)?$")


def series(images: ImageSet) -> list[Group]:
    """Return the images of each stack, whether that is one file or a file for each image."""
    return _joined(len(images), _Links(images).series())


def find(images: ImageSet) -> list[Group]:
    """Return the series, joined wherever one has a copy of an image in another."""
    found = _Links(images)
    links = found.series(), found.copies(), found.near_copies()
    return _joined(len(images), itertools.chain(*links))


def copies(images: ImageSet, along: str | None = None) -> list[Group]:
    """Return each image, or each volume along an axis, with those that have the same images."""
    return _joined(len(images), itertools.chain(_Links(images).copies(), images.volumes(along)))


def is_known_series(images: ImageSet, group: Group) -> bool:
    """Return whether some images are one file, or have names that number them as frames."""
    entries = [images.entries[index] for index in group]
    is_one_file = len({entry.origin for entry in entries}) == 1
    return is_one_file or all(_POSITION.search(e.name.rpartition("/")[2]) for e in entries)


def _equal(keys: Iterable[tuple[int, Hashable]]) -> list[Group]:
    found = defaultdict[Hashable, Group](list)
    for index, key in keys:
        found[key].append(index)
    return list(found.values())


def _links(keys: Iterable[tuple[int, Hashable]]) -> Iterator[Group]:
    """Yield each image whose key an earlier one has, with that one."""
    firsts = dict[Hashable, int]()
    return ([first, i] for i, key in keys if (first := firsts.setdefault(key, i)) != i)


def _joined(count: int, links: Iterable[Sequence[int]]) -> list[Group]:
    """Return the smallest groups that keep each link's images together, by their first image."""
    ends = [(link[0], other) for link in links if len(link) > 1 for other in link[1:]]
    if not ends:
        return [[index] for index in range(count)]
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(ends)), tuple(np.array(ends).T)), (count, count))
    return _equal(enumerate(csgraph.connected_components(graph, directed=False)[1].tolist()))


def _values(entry: Entry) -> int:
    return entry.height * entry.width * entry.channels


class _Links:
    """Finds links: lists of images that belong together."""

    def __init__(self, images: ImageSet) -> None:
        self._images, self._entries = images, images.entries
        self._files = _equal(enumerate(entry.origin for entry in self._entries))
        self._stems = {
            file[0]: _ENDING.sub("", self._entries[file[0]].name)
            for file in self._files
            if len(file) == 1
        }
        self._is_small = (
            len(self._entries) <= MOST_COMPARED and sum(map(_values, self._entries)) <= MOST_VALUES
        )
        self._details = functools.cache(self._measure_details)

    def _measure_details(self, index: int) -> np.ndarray:
        """Return a thumbnail's differences between neighbours, with a norm of 1 unless it is flat.

        They leave out what unrelated images share, such as a bright sky or dark corners.
        """
        if (pixels := self._images.sample(index)) is None:
            return np.zeros((SIDE - 1) ** 2)
        step = min(pixels.shape[:2]) // (16 * SIDE) + 1
        grey = np.nan_to_num(pixels[::step, ::step].mean(axis=2, keepdims=True, dtype=np.float64))
        small = resize(grey.clip(-1e30, 1e30).astype(np.float32), (SIDE, SIDE), "bilinear")[..., 0]
        details = np.diff(np.diff(small.astype(np.float64), axis=0), axis=1).ravel()
        return details / (np.linalg.norm(details) or 1)

    def _shape(self, index: int) -> tuple[int, int]:
        return self._entries[index].height, self._entries[index].width

    def series(self) -> Iterator[Group]:
        yield from self._files
        named = self._runs(_POSITION, self._stems)
        yield from named
        runs = self._runs(_LAST_NUMBER, sorted(self._stems.keys() - set(itertools.chain(*named))))
        if self._is_small:
            yield from itertools.chain.from_iterable(map(self._neighbours, runs))
        else:
            yield from self._sampled(runs, lambda run: re.sub(r"\d+", "#", self._stems[run[0]]))

    def _runs(self, number: re.Pattern[str], indices: Iterable[int]) -> list[Group]:
        """Return the images of one size whose names differ only in such a number."""
        patterns = ((i, *number.subn("#", self._stems[i])) for i in indices)
        keys = ((i, (pattern, self._shape(i))) for i, pattern, found in patterns if found)
        return [run for run in _equal(keys) if len(run) > 1]

    def _likeness(self, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
        return np.array([self._details(first) @ self._details(second) for first, second in pairs])

    def _neighbours(self, run: Group) -> Iterator[Group]:
        """Yield the pairs in a row that are alike or, in a noisy series, not at a plain cut."""
        pairs = list(itertools.pairwise(run))
        likeness = self._likeness(pairs)
        is_linked = likeness > NEIGHBOURS
        if np.median(likeness) > SERIES:
            padded = np.pad(likeness, 1, constant_values=1)
            beside = np.minimum(padded[:-2], padded[2:])
            is_linked |= (beside < NEIGHBOURS) | (3 * likeness > beside)
        return map(list, itertools.compress(pairs, is_linked))

    def _sampled(self, runs: list[Group], kind_of: Callable[[Group], Hashable]) -> Iterator[Group]:
        """Yield the runs whose images are alike, going by a few pairs of each kind of run."""
        kinds = _equal(enumerate(map(kind_of, runs)))
        budget = SAMPLED_VALUES
        for kind in sorted(kinds, key=lambda kind: -sum(len(runs[i]) for i in kind))[:16]:
            pairs = [pair for i in kind for pair in itertools.pairwise(runs[i])]
            cost = 2 * _values(self._entries[pairs[0][0]])
            tried = spread(len(pairs), int(np.clip(budget // cost, 1, 5)))
            if np.median(self._likeness(pairs[i] for i in tried)) > SERIES:
                yield from (runs[i] for i in kind)
            if (budget := budget - cost * len(tried)) <= 0:
                return

    def copies(self) -> Iterator[Group]:
        """Yield the images with the same bytes, the same pixels, or a name that says so."""
        origins = [self._entries[file[0]].origin for file in self._files]
        groups = enumerate(digests.copies(origins))
        keys = map({origin: n for n, same in groups for origin in same}.get, origins)
        known = (pair for pair in zip(self._files, keys, strict=True) if pair[1] is not None)
        yield from _links((i, (key, self._entries[i].page)) for file, key in known for i in file)
        stems = self._stems.items()
        yield from _links((i, (_COPY.sub("", stem), self._shape(i))) for i, stem in stems)
        if self._is_small:
            details = enumerate(map(self._details, range(len(self._entries))))
            yield from _links((i, each.tobytes()) for i, each in details if each.any())

    def near_copies(self) -> Iterator[Group]:
        """Yield the images that differ only by format, size, brightness, noise, flips or turns.

        In a large set, only files of the same name in different folders are tried.
        """
        if not self._is_small:
            paths = {index: stem.rpartition("/") for index, stem in self._stems.items()}
            runs = [run for run in _equal((i, path[2]) for i, path in paths.items()) if run[1:]]
            yield from self._sampled(runs, lambda run: tuple(paths[index][0] for index in run))
        elif len(self._files) > 1:
            details = np.array(list(map(self._details, range(len(self._entries)))), np.float32)
            planes = details.reshape(-1, SIDE - 1, SIDE - 1)
            for plane, down, across in itertools.product((planes, planes.mT), (1, -1), (1, -1)):
                turned = down * across * plane[:, ::down, ::across].reshape(details.shape)
                yield from np.argwhere(np.triu(details @ turned.T > COPIES, 1)).tolist()

"""Reads boxes of one stack, in which missing data is found and filled as in the whole planes."""

from __future__ import annotations

import functools
import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nbkit.backend import Shape
from nbkit.images import chunks, mask_colours, nodata
from nbkit.images.boxes import Window, cells, sides_of, whole_box, widened, within
from nbkit.images.formats.series import Decoding
from nbkit.images.origins import Page
from nbkit.images.pixels import as_read
from nbkit.images.units.conversion import Conversion
from nbkit.inference import noise_level
from nbkit.inference.blocks.spool import CELL, READ_PIXELS, Read, Spool
from nbkit.inference.read import InputFile, InputImage


class Source:
    """The pages of one of a file's `stacks`."""

    def __init__(self, file: InputFile, pages: list[Page]) -> None:
        self._file, self.pages, self._stack = file, pages, pages[0].stack
        self.volumes = file.volumes(pages)
        self._sides = self._stack.height, self._stack.width
        self._is_painted = file.labels and self._stack.samples > 1
        """Then the numbers that a window's colours stand for depend on the whole picture."""
        self.chunk = self._stack.chunks[1:] if self._stack.chunks else (1, self._sides[1])
        """The rows and columns that are best read together."""
        self._read: Read = self._decoded
        self._extremes: dict[Page, np.ndarray] = {}

    def chunk_of(self, page: Page) -> tuple[int, ...]:
        """Return a key that is the same for the pages that are compressed together."""
        stack, sides = self._stack, self._stack.series.chunks
        if sides is None or all(sides[axis] == 1 for axis in stack.other_axes):
            return (page.position,)
        place = stack.selection(page.position)
        return tuple(place[axis] // sides[axis] for axis in stack.other_axes)

    @functools.cached_property
    def together(self) -> dict[tuple[int, ...], list[Page]]:
        """The pages, by their `chunk_of`."""
        groups = defaultdict[tuple[int, ...], list[Page]](list)
        for page in self.pages:
            groups[self.chunk_of(page)].append(page)
        return groups

    @contextmanager
    def spooled(self, sides: Shape, folder: Path) -> Iterator[None]:
        """Keep decoded chunks in `folder`, if each box of these sides would decode them anew."""
        stack, (depth, *window), (rows, columns) = self._stack, sides, self.chunk
        touched = depth * math.prod(map(min, np.add(window, self.chunk).tolist(), self._sides))
        is_cached = 2 * touched * stack.samples * stack.dtype.itemsize <= chunks.decoded.budget
        is_cached |= depth == 1 and self.chunk == self._sides  # The last chunk always is.
        if stack.chunks is None or is_cached or touched <= 3 * math.prod(sides):
            yield
            return
        cell = rows * max(CELL // (rows * columns), 1), columns
        counts = (
            min((own + 2 * nodata.FILL_REACH) // n + 2, -(-side // n))
            for own, n, side in zip(window, cell, self._sides, strict=True)
        )
        with tempfile.TemporaryFile(dir=folder) as file:
            spool = Spool(self._decoded, self._sides, cell, depth * math.prod(counts), file)
            self._read = spool.read
            try:
                yield
            finally:
                self._read = self._decoded

    def _decoded(self, pages: Sequence[Page], window: Window) -> np.ndarray:
        origin, colour = self._file.origin, self._stack.colour
        if not self._file.labels:
            return origin.box(pages, window, Decoding.WITH_ALPHA)
        if not self._is_painted:
            planes = origin.box(pages, window, Decoding.LABELS)
            return np.stack([mask_colours.as_labels(plane, colour) for plane in planes])

        def labels(page: Page) -> np.ndarray:
            return mask_colours.as_labels(origin.pixels(page, Decoding.LABELS), colour)

        nbytes = 4 * math.prod(self._sides)
        reads = {page.position: functools.partial(labels, page) for page in pages}
        return np.stack([chunks.kept(self, at, nbytes, read)[window] for at, read in reads.items()])

    def image(self, pages: Sequence[Page], window: Window) -> InputImage:
        """Return a window of some pages, as arrays of (planes, rows, columns, channels)."""
        return self._with_gaps(pages, self._read(pages, window))

    def _with_gaps(self, pages: Sequence[Page], read: np.ndarray) -> InputImage:
        pixels, opacity = np.split(read, [self._stack.channels], axis=3)
        missing, is_whole = None, read.shape[1:3] == self._sides
        for index, (page, plane) in enumerate(zip(pages, pixels, strict=True)):
            extremes = None if is_whole else functools.partial(self._extremes_of, page)
            if (gaps := nodata.find(plane, self._stack.series.nodata, None, extremes)) is not None:
                missing = np.zeros(pixels.shape, bool) if missing is None else missing
                missing[index] = gaps
        return InputImage(pixels, missing, opacity)

    def _extremes_of(self, page: Page) -> np.ndarray:
        if page not in self._extremes:
            found, declared = dict[Page, np.ndarray](), self._stack.series.nodata
            for pages, read in self._scan(self.together[self.chunk_of(page)]):
                for each, plane in zip(pages, read[..., : self._stack.channels], strict=True):
                    own = nodata.extremes(plane, declared)
                    found[each] = nodata.extremes(np.append(found.get(each, own), own), declared)
            self._extremes |= found
        return self._extremes[page]

    def _scan(self, pages: Sequence[Page]) -> Iterator[tuple[Sequence[Page], np.ndarray]]:
        """Yield all the pixels of some pages that are compressed together, piece by piece."""
        (rows, columns), (height, width) = self.chunk, self._sides
        columns *= max(min(READ_PIXELS // (len(pages) * rows), width) // columns, 1)
        rows *= max(READ_PIXELS // (len(pages) * rows * columns), 1)
        step = max(READ_PIXELS // (min(rows, height) * columns), 1)
        shape = height, width, len(pages)
        for _, (down, across, some) in cells(whole_box(shape), (rows, columns, step), shape):
            yield pages[some], self._decoded(pages[some], (down, across))

    def has_gaps(self) -> bool:
        """Return whether any page of a stack without a no-data tag lacks data."""
        pieces = itertools.chain.from_iterable(map(self._scan, self.together.values()))
        may_have = self._stack.dtype.kind in "if"
        return may_have and any(self._with_gaps(*each).missing is not None for each in pieces)

    def filled(
        self,
        pages: Sequence[Page],
        window: Window,
        image: InputImage,
        conversion: Conversion,
        is_tiled: bool,
    ) -> np.ndarray:
        """Return the pixels of an `image`, with its missing data filled as `predict` does."""
        if image.missing is None:
            return image.pixels
        reach = nodata.FILL_REACH if is_tiled else None
        rows, columns = widened(window, reach or max(self._sides), self._sides)
        wider, filled = (rows, columns), image.pixels.copy()
        holed = np.flatnonzero(image.missing.any(axis=(1, 2, 3)))
        step = max(READ_PIXELS // math.prod(sides_of(wider)), 1)
        for some in np.split(holed, range(step, len(holed), step)):
            pixels, missing, _ = self.image([pages[index] for index in some], wider)
            assert missing is not None
            for index, plane, gaps in zip(some, pixels, missing, strict=True):
                plane = conversion.filled(plane, gaps, reach)
                filled[index] = plane[within(window, wider)]
        return filled

    def noise_effects(
        self, page: Page, conversion: Conversion, is_tiled: bool, least_noise: np.ndarray
    ) -> dict[Page, np.ndarray]:
        """Return the `noise_level.effects` of a page and of those that are compressed with it."""
        pages = self.together[self.chunk_of(page)]

        def converted(window: Window) -> Iterator[np.ndarray]:
            for one in ([each] for each in pages):
                (plane,) = self.filled(one, window, self.image(one, window), conversion, is_tiled)
                yield as_read(conversion.apply(plane, None))

        effects = noise_level.effects(converted, (len(pages), *self._sides), least_noise)
        return dict(zip(pages, effects, strict=True))

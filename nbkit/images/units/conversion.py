"""Brings a file's pixels into a model's units, alike for training, `predict` and `restore`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbkit.base.threads import cached_property
from nbkit.images import mosaic, nodata
from nbkit.images.boxes import Window
from nbkit.images.cache import Cache
from nbkit.images.formats.series import Decoding
from nbkit.images.origins import Origin, Page, is_damage
from nbkit.images.pixels import full_scale, stored_exactly, with_channels
from nbkit.images.units.exposure import Levels
from nbkit.images.units.statistics import ValueSample, spread
from nbkit.images.units.units import Units

PAGES_FOR_UNITS, PAGES_FOR_EXPOSURE = 8, 16
_mosaics = Cache(2**25)
"""Training and held-out data ask for those of the same stack."""


def stack_around(page: Page, pages: Sequence[Page]) -> list[Page]:
    """Return those of a file's pages that form one stack with `page`.

    Pages that were saved one by one do, if they are alike.
    """
    if page.stack.count > 1:
        return [other for other in pages if other.stack.series is page.stack.series]
    alike = 1, page.stack.series.shape, page.stack.dtype
    return [p for p in pages if (p.stack.count, p.stack.series.shape, p.stack.dtype) == alike]


@dataclass
class StackPixels:
    """The images that share one conversion, so that a dim slice of a stack stays dim.

    The statistics of a large stack come from mosaics, in bounded time and memory.
    """

    dtype: np.dtype
    """The type that their file stores."""
    nodata: float | None
    count: int
    read: Callable[[int], np.ndarray]
    read_mosaic: Callable[[int], np.ndarray] | None = None

    @classmethod
    def of_image(cls, pixels: np.ndarray, dtype: np.dtype, declared: float | None) -> StackPixels:
        return cls.of_planes(pixels[None], dtype, declared, lambda plane: plane)

    @classmethod
    def of_planes(
        cls,
        planes: np.ndarray,
        dtype: np.dtype,
        declared: float | None = None,
        as_stored: Callable[[np.ndarray], np.ndarray] = lambda p: stored_exactly(p, "each plane"),
    ) -> StackPixels:
        """Take an array shaped (planes, height, width), or with channels after those."""
        count, shape = len(planes), (*planes.shape[1:], 1)[:3]

        def read_mosaic(index: int) -> np.ndarray:
            return as_stored(mosaic.of(planes[index].__getitem__, shape, count, index))

        images = cls(dtype, declared, count, lambda index: as_stored(planes[index]))
        images.read_mosaic = read_mosaic if mosaic.is_large(count, *shape) else None
        return images

    @classmethod
    def of_pages(cls, origin: Origin, pages: Sequence[Page]) -> StackPixels:
        stack, count = pages[0].stack, len(pages)
        shape = stack.height, stack.width, stack.channels

        def read(index: int) -> np.ndarray:
            return origin.pixels(pages[index], Decoding.ON_WHITE)

        def read_mosaic(index: int) -> np.ndarray:
            def window(at: Window) -> np.ndarray:
                return origin.box([pages[index]], at, Decoding.ON_WHITE)[0]

            if not stack.series.read_box:
                return mosaic.of(read(index).__getitem__, shape, count, index)
            key = weakref.ref(pages[index].stack), pages[index].position, count, index
            return _mosaics.get(key, lambda: mosaic.of(window, shape, count, index))

        is_large = mosaic.is_large(count, *shape)
        return cls(stack.dtype, stack.series.nodata, count, read, read_mosaic if is_large else None)

    def measured(self, index: int) -> np.ndarray:
        """Return the pixels that stand for an image in statistics: itself, or its mosaic."""
        return (self.read_mosaic or self.read)(index)

    @cached_property
    def sample(self) -> ValueSample:
        """Values from a few of the images. If those are blank, the first that is not is added."""

        def of(index: int) -> ValueSample:
            return ValueSample.of(self.measured(index), self.dtype, self.nodata)

        def is_blank(found: ValueSample) -> bool:
            return found.is_empty or found.low == found.high == 0

        samples = list(map(of, spread(self.count, PAGES_FOR_UNITS)))
        if self.count > len(samples) and all(map(is_blank, samples)):
            every = map(of, spread(self.count, 64 if self.read_mosaic else self.count))
            samples += itertools.islice(itertools.filterfalse(is_blank, every), 1)
        return ValueSample.joined(samples)

    def some(self) -> Iterator[np.ndarray]:
        """Yield evenly spaced `measured` images, without those that are damaged, unless all are."""
        damaged = []
        for index in (chosen := spread(self.count, PAGES_FOR_EXPOSURE)):
            try:
                yield self.measured(index)
            except Exception as error:  # Decoders raise all kinds of errors on damaged files.
                damaged.append(index)
                if isinstance(error, MemoryError) or not is_damage(error) or damaged == chosen:
                    raise


class Conversion(NamedTuple):
    """What makes the images of one stack like those of the first training file."""

    units: Units
    channels: int | None = None
    """The number that grey or colour is turned into, or None to keep the file's."""
    order: list[int] | None = None
    """The file's channels in the order of training, if that is another."""
    divisor: int | None = None
    """What the counts are divided by, unless they are taken as read."""
    levels: Levels | None = None
    """Those of the stack, if the units take the exposure out of each."""

    def fitted(self, images: StackPixels) -> Conversion:
        """Return the conversion for these images, which are read only if it depends on them."""
        conversion = self
        if self.units.may_differ_from(images.dtype):
            conversion = self._replace(divisor=self.units.divisor(self.sample_of(images)))
        if self.units.exposure is None:
            return conversion
        with_gaps = ((pixels, nodata.find(pixels, images.nodata)) for pixels in images.some())
        converted = (
            (conversion.apply(pixels, missing), None if missing is None else self.in_order(missing))
            for pixels, missing in with_gaps
        )
        return conversion._replace(levels=Levels.of(converted))

    def apply(self, pixels: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
        """Return stored pixels in the units, with no data missing. It may be the same array."""
        if missing is not None:
            pixels = self.filled(pixels, missing)
        pixels = self.in_order(pixels)
        if self.divisor is not None:
            pixels = pixels.astype(np.promote_types(pixels.dtype, "f")) / np.float32(self.divisor)
        if self.channels is not None:
            pixels = with_channels(pixels, self.channels)
        return pixels if self.levels is None else self.units.matched(pixels, self.levels)

    def filled(
        self, pixels: np.ndarray, missing: np.ndarray, reach: int | None = None
    ) -> np.ndarray:
        """Return `nodata.filled`, with the units' background where no data is in reach."""
        background = self.units.seen[0] if self.units.seen else 0
        full = self.divisor or full_scale(pixels.dtype)
        return nodata.filled(pixels, missing, background * full, reach)

    def in_order(self, values: np.ndarray) -> np.ndarray:
        """Return an array that has the file's channels with them in the order of training."""
        return values if self.order is None else values.take(self.order, axis=2)

    def sample_of(self, images: StackPixels) -> ValueSample:
        """Return the images' sample, with its channels in the order of training."""
        return images.sample.in_order(self.order)

"""The entries of a set of images, and their stored pixels: whole, in windows or as mosaics."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nbkit.base import checks
from nbkit.base.threads import cached_property
from nbkit.images import mosaic, nodata, orientation, parts
from nbkit.images.axes import Stack
from nbkit.images.boxes import Window
from nbkit.images.cache import Cache
from nbkit.images.formats.series import Decoding
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.mask_colours import as_labels
from nbkit.images.origins import Origin, Page, TooLargeError, is_damage
from nbkit.images.pixels import MODES, with_channels
from nbkit.images.sets import names
from nbkit.images.sets.lineage import Lineage
from nbkit.images.sets.skipping import describe
from nbkit.images.volumes import Volume, group_planes


class UnreadableImageError(ValueError):
    """A file whose header was fine, but whose pixels cannot be read."""


class UnavailableImageError(OSError, ValueError):
    """A file or its drive is away. No other image may take its place: results would change."""


@dataclass(frozen=True, eq=False)
class Entry:
    """What the headers say of one image. `page` counts the images of one file."""

    name: str
    origin: Origin
    page: int
    height: int
    width: int
    channels: int
    is_deep: bool = False
    """Whether it is an AVIF or a PPM that is read with more than 8 bits."""
    flipped: bool = False
    """Whether its rows are reversed, to match those of its partner."""
    unlabelled: bool = False
    """Whether it is a target that nobody has drawn, and so counts nowhere, whatever it holds."""
    top: int | None = None
    """Its first row in the page, if it is only a region of that."""
    left: int = 0

    @property
    def window(self) -> Window:
        """This image's rows and columns in its upright page."""
        top = self.top or 0
        return slice(top, top + self.height), slice(self.left, self.left + self.width)

    def part_of(self, page: np.ndarray) -> np.ndarray:
        """Return this image's rows and columns of a whole page, in its own order."""
        page = page[::-1] if self.flipped else page
        if self.top is None:
            return page
        return page[self.top : self.top + self.height, self.left : self.left + self.width]

    def within(self, window: Window) -> Entry:
        """Return the entry of some of this image's rows and columns."""
        (top, bottom, _), (left, right, _) = map(slice.indices, window, (self.height, self.width))
        corner: Any = {"top": (self.top or 0) + top, "left": self.left + left}
        return replace(self, height=bottom - top, width=right - left, **corner)

    def window_in(self, stack: Stack) -> Window:
        """Return this image's rows and columns in its page, before any flip."""
        top = stack.height - (self.top or 0) - self.height if self.flipped else self.top or 0
        return slice(top, top + self.height), slice(self.left, self.left + self.width)


class IndexedImages:
    """What the package uses of an `ImageSet`: its entries, and their pixels as they are stored."""

    def __init__(
        self,
        entries: Sequence[Entry],
        mode: str,
        cache: Cache,
        skipped: dict[str, str],
        *,
        axes: str | None = None,
        as_planes: bool | None = None,
        strict: bool = False,
        targets: Self | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        self.lineage = lineage
        self.entries = tuple(entries)
        self.mode = mode
        self.axes = axes
        self.as_planes = MODES[mode] is None if as_planes is None else as_planes
        """Whether files that may hold pictures or measurements are read as measurements."""
        self.cache = cache
        self.skipped = skipped
        self.strict = strict
        self.targets: Self | None = targets
        self._doubts: dict[str, str] = {}

    def stored_pixels(self, index: int) -> np.ndarray:
        """An image at its file's bit depth. It is the cache's own array: do not change it."""
        entry = self.entries[index]
        return self.cache.get(entry, lambda: self._decode([entry])[0])

    def readable_pixels(self, index: int) -> np.ndarray | None:
        """Return `stored_pixels`, or None for a damaged image, unless the set is strict."""
        try:
            return self.stored_pixels(index)
        except UnreadableImageError:
            if self.strict:
                raise
            return None

    @cached_property
    def is_large(self) -> bool:
        """Whether any image or target is in a stack that is read in windows."""
        is_own = any(map(self.has_windows, self.entries))
        return is_own or (self.targets is not None and self.targets.is_large)

    def has_windows(self, entry: Entry) -> bool:
        """Return whether an image's stack is large, and its windows can be read by themselves.

        The numbers of a mask's colours depend on all of it, unless they are 8-bit RGB.
        """
        if (page := self._page_if_known(entry)) is None or not page.stack.series.read_box:
            return False
        stack, sides = page.stack, (page.stack.height, page.stack.width)
        if not mosaic.is_large(stack.count, *sides, stack.channels):
            return False
        is_one_chunk = stack.chunks and stack.chunks[1:] == sides and mosaic.is_large(1, *sides, 1)
        is_plain = stack.samples == 1 or (stack.samples, stack.dtype) == (3, np.uint8)
        return not is_one_chunk and (is_plain or self.mode != "labels")

    def stored_window(self, planes: Sequence[int], window: Window) -> list[np.ndarray]:
        """Return `stored_pixels(index)[window]` for some planes.

        Of a large stack only that box is read, in one go, and it is not cached.
        """
        found = []
        for _, group in itertools.groupby(planes, lambda index: self.entries[index].origin):
            if self.has_windows(self.entries[(own := list(group))[0]]):
                found += self._decode([self.entries[index].within(window) for index in own])
            else:
                found += [np.ascontiguousarray(self.stored_pixels(index)[window]) for index in own]
        return found

    def within(self, planes: Sequence[int], window: Window) -> Self:
        """Return one window of some planes, without targets, as a set in memory."""
        entries = [self.entries[index].within(window) for index in planes]
        drawn = [index for index in planes if not self.entries[index].unlabelled]
        read = iter(self.stored_window(drawn, window))
        arrays = [np.empty(0) if entry.unlabelled else next(read) for entry in entries]
        return self._holding(entries, arrays)

    def sampled(self, planes: Sequence[int]) -> Self:
        """Return mosaics of the same places in some planes of a stack, as a set in memory."""
        arrays = [self._mosaic(index, planes[0]) for index in planes]
        window = np.s_[: arrays[0].shape[0], : arrays[0].shape[1]]
        return self._holding([self.entries[index].within(window) for index in planes], arrays)

    def sample(self, index: int) -> np.ndarray | None:
        """Return the pixels that stand for an image: `readable_pixels`, or if large a mosaic."""
        if self.is_large and self.has_windows(self.entries[index]):
            return self._mosaic(index, index)
        return self.readable_pixels(index)

    def _mosaic(self, index: int, like: int) -> np.ndarray:
        entry, (stack, position) = self.entries[index], self.page_of(self.entries[like])
        places = (entry.height, entry.width, entry.channels), stack.count, position
        key = self.page_of(entry), entry.top, entry.left, entry.flipped, self.mode, places
        return self.cache.get(
            key, lambda: mosaic.of(lambda at: self.stored_window([index], at)[0], *places)
        )

    def _holding(self, entries: list[Entry], arrays: list[np.ndarray]) -> Self:
        images = self.take([])
        images.entries, images.cache, images.targets = tuple(entries), Cache(sys.maxsize), None
        vars(images)["is_large"] = False
        for entry, pixels in zip(entries, arrays, strict=True):
            images.cache.get(entry, pixels.view)
        return images

    def pages_of(self, entry: Entry) -> list[Page]:
        """Return all the images of the file that one is in."""
        return entry.origin.pages(self.axes, self.as_planes)

    def page_of(self, entry: Entry) -> Page:
        """Return the stack that an image is in, and its position there."""
        page = self.pages_of(entry)[entry.page]
        if (shallow := page.stack.series.at_eight_bits) and not entry.is_deep:
            return Page(Stack(shallow, self.axes), 0)
        return page

    def volumes(self, axis: str | None = "Z") -> list[Volume]:
        """Return the positions of the planes of each volume along an axis: see `group_planes`."""
        return group_planes((self._page_if_known(e) if axis else None for e in self.entries), axis)

    def voxel_size(self, index: int) -> VoxelSize | None:
        """Return the calibration of the stack that an image is in, if its file has one."""
        page = self._page_if_known(self.entries[index])
        return page.stack.voxel_size if page else None

    def _page_if_known(self, entry: Entry) -> Page | None:
        with suppress(ValueError, IndexError):  # A damaged file is reported when it is used.
            return self.page_of(entry)
        return None

    def _decode(self, entries: Sequence[Entry]) -> list[np.ndarray]:
        """Return the pixels of one image, or of the same region of some planes of a large stack."""
        entry = entries[0]
        try:
            pages, labels = list(map(self.page_of, entries)), self.mode == "labels"
            stack, decoding = pages[0].stack, Decoding.LABELS if labels else Decoding.ON_WHITE
            planes: Iterable[np.ndarray]
            if is_box := entry.top is not None and self.has_windows(entry):
                planes = entry.origin.box(pages, entry.window_in(stack), decoding)
            else:
                planes = [entry.origin.pixels(pages[0], decoding)]
            decoded = []
            for read in planes:
                pixels = (
                    as_labels(read, stack.colour) if labels else with_channels(read, entry.channels)
                )
                # In a mask with a legend, the value for no data is a grey, and not one channel's.
                if pixels.shape[2] < read.shape[2] and not (labels and stack.series.legend):
                    nodata.carry_over(read, pixels, stack.series.nodata)
                pixels = pixels[:: -1 if entry.flipped else 1] if is_box else entry.part_of(pixels)
                if pixels.shape != (entry.height, entry.width, entry.channels):
                    raise ValueError("its size is no longer what its header said")
                is_part = entry.top is not None and not is_box
                decoded.append(pixels.copy() if is_part else np.ascontiguousarray(pixels))
        except MemoryError:
            raise
        except TooLargeError as error:
            raise TooLargeError(f"{entry.name} cannot be read whole: {error}.") from None
        except Exception as error:  # Decoders raise all kinds of errors on damaged files.
            if not is_damage(error):
                raise UnavailableImageError(
                    f"{entry.name} cannot be read now: {describe(error)}. When it is back, "
                    "run.resume() goes on as if it had never been away. If it is gone for good, "
                    "put an empty file in its place, and the next image is used."
                ) from error
            self.skipped[entry.name] = reason = describe(error)
            raise UnreadableImageError(
                f"{entry.name} cannot be read: {reason}. Repair or remove the file."
            ) from error
        return decoded

    def subset(self, indices: Sequence[int]) -> Self:
        """Return the images at some ascending positions, with their targets."""
        return self if len(indices) == len(self.entries) else self.take(indices)

    def take(self, indices: Iterable[int], lineage: Lineage | None = None) -> Self:
        """Return a new set of the images at any positions. `lineage` tells how it was made."""
        chosen = list(indices)
        targets = None if self.targets is None else self.targets.take(chosen)
        entries = [self.entries[i] for i in chosen]
        return type(self)(
            entries,
            self.mode,
            self.cache,
            self.skipped,
            axes=self.axes,
            as_planes=self.as_planes,
            strict=self.strict,
            targets=targets,
            lineage=lineage,
        )

    def uncropped(self) -> Self:
        """Return the whole pages that these images, and any targets, are regions of."""

        def whole(entry: Entry) -> Entry:
            if entry.top is None:
                return entry
            stack = self.page_of(entry).stack
            return replace(entry, height=stack.height, width=stack.width, top=None, left=0)

        images = self.take([])
        images.entries = tuple(map(whole, self.entries))
        images.targets = self.targets and self.targets.uncropped()
        return images

    def paired_with(self, targets: Self | None, lineage: Lineage | None) -> Self:
        """Return the same images with these targets, which are in their order."""
        paired = self.take(range(len(self.entries)), lineage)
        paired.targets = targets
        return paired

    def oriented_like(self, inputs: Mapping[Origin, Origin]) -> Self:
        """Return these targets, with each scan's axes in the order of its input's."""
        entries, doubts = list[Entry](), dict[str, str]()
        for origin, group in itertools.groupby(self.entries, lambda entry: entry.origin):
            own, whole = list(group), parts.whole_of(origin)
            if origin not in inputs or whole.series[0].affine is None:
                entries += own
                continue
            name = names.split_page(own[0].name)[0]
            try:
                order, doubt = orientation.order_like(inputs[origin].series[0], whole.series[0])
            except ValueError as error:
                raise ValueError(f"{name} {error}.") from None
            doubts |= {name: doubt} if doubt else {}
            turned = parts.selected(whole, [f"/{order}"] * (order != orientation.AS_STORED))
            entries += own if turned == origin else self._entries_of(turned, name, own)
        for name, doubt in itertools.islice(doubts.items(), 1):
            like = f", like {len(doubts) - 1} more," * (len(doubts) > 1)
            checks.warn(f"{name}{like} {doubt}. The two are paired voxel by voxel, as stored.")
        if tuple(entries) == self.entries:
            return self
        images = self.take([], self.lineage)
        images.entries = tuple(entries)
        return images

    def _entries_of(self, turned: Origin, name: str, before: Sequence[Entry]) -> list[Entry]:
        """Return the images of a file in another orientation, given those that the set has."""
        is_whole = [entry.page for entry in before] == list(range(len(self.pages_of(before[0]))))
        if not is_whole or before[0].top is not None:
            raise ValueError(
                f"{name} has another orientation than its input, so the same part of both is not "
                "the same place. Pair the whole files, and then take a part of the pairs."
            )
        pages = turned.pages(self.axes, self.as_planes)
        stack = pages[0].stack
        first = replace(before[0], origin=turned, height=stack.height, width=stack.width)
        suffixes = [f"[{n}]" for n in range(len(pages))] if pages[1:] else [""]
        return [replace(first, name=name + page, page=n) for n, page in enumerate(suffixes)]

    def labelled(self) -> Self:
        """Return the pairs whose targets are not marked as unlabelled, or all if none is left."""
        entries = (self.targets or self).entries
        kept = [index for index, entry in enumerate(entries) if not entry.unlabelled]
        return self.subset(kept) if kept else self

    def with_grey_as_rgb(self) -> Self:
        """Return the same images, with three channels for those that have one."""
        images = self.take(range(len(self.entries)), self.lineage)
        images.entries = tuple(
            replace(entry, channels=3) if entry.channels == 1 else entry for entry in self.entries
        )
        return images

"""A fixed, ordered set of images that are decoded on demand."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, overload

import numpy as np

from nbkit.backend.cpu.threads import get_threads
from nbkit.base import checks, interrupts, progress, random
from nbkit.images import mosaic, row_order
from nbkit.images.pixels import as_read
from nbkit.images.sets import names
from nbkit.images.sets.indexed import Entry, IndexedImages, UnreadableImageError
from nbkit.images.sets.lineage import derived


class ImageSet(IndexedImages, Sequence[np.ndarray]):
    """A sequence of images that are decoded on use. `get_images` and `get_pairs` make one.

    `images[i]` is a float32 array shaped (height, width, channels), or float64 if its values
    differ too little for float32. A slice, or a list of positions, gives a smaller set. `mode` and
    `axes` are those that the files were read with, and `skipped` maps the name of each file that
    was left out to the reason. A set of pairs has `targets`.

    Example:
        >>> images = nk.sample_images()
        >>> images[0].dtype, len(images[:3])
        (dtype('float32'), 3)
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("mode", "axes") and name in vars(self):
            raise AttributeError(
                f"A set's {name} cannot be assigned, as its files have been indexed with it. Call "
                f"nk.get_images(..., {name}={value!r}) again."
            )
        super().__setattr__(name, value)

    @property
    def names(self) -> list[str]:
        """Each image's file name, with its scene or dataset and its page where those apply."""
        return [entry.name for entry in self.entries]

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice | list[int]) -> ImageSet: ...
    def __getitem__(self, index: int | slice | list[int]) -> np.ndarray | ImageSet:
        if isinstance(index, list):
            chosen = [range(len(self))[position] for position in index]
            return self.take(chosen, derived("take", [self.lineage], chosen))
        if isinstance(index, slice):
            bounds = (index.start, index.stop, index.step)
            limits = [None if bound is None else operator.index(bound) for bound in bounds]
            return self.take(range(len(self))[index], derived("slice", [self.lineage], *limits))
        return as_read(self.stored_pixels(operator.index(index)))

    @interrupts.uninterrupted
    def preload(self) -> None:
        """Decode as many images as the cache holds now, in parallel and with a progress bar.

        Large images, which are read in pieces, are left out.

        Example:
            >>> nk.sample_images().preload()
        """

        def attempt(index: int) -> int:
            if self.has_windows(self.entries[index]):
                return 0
            with suppress(UnreadableImageError):  # It is reported when it is used.
                return self.stored_pixels(index).nbytes
            return 0

        pool, total = ThreadPoolExecutor(get_threads(), "nbkit-decoder"), 0
        try:
            with progress.bar(len(self), unit="image", delay=0.5) as bar:
                for nbytes in pool.map(attempt, range(len(self))):
                    interrupts.check()
                    bar.update()
                    if (total := total + nbytes) >= self.cache.budget:
                        break
        finally:
            pool.shutdown(cancel_futures=True)

    def with_targets(self, targets: ImageSet) -> ImageSet:
        """Pair each image with the one at the same position in `targets`.

        Warns if the names of the files speak against that order. `get_pairs` goes by the names.

        Args:
            targets: A set of the same length.

        Example:
            >>> images.with_targets(images)
            <ImageSet: 2 pairs, RGB>
        """
        lineage = derived("targets", [self.lineage, targets.lineage])
        sides = [[entry.origin for entry in side.entries] for side in (targets, self)]
        files = [list(dict.fromkeys(side)) for side in sides]
        partners = zip(*files if len(files[0]) == len(files[1]) else sides, strict=False)
        targets = targets.oriented_like(dict(partners))
        if len(targets) != len(self):
            raise ValueError(
                f"There are {len(self)} images but {len(targets)} targets. Give one for each, or "
                "match them by name with nk.get_pairs."
            )
        if pair := names.first_mismatch(self.names, targets.names):
            checks.warn(
                f"Images and targets are paired by position, which gives {pair[0]} the target "
                f"{pair[1]}. If that is wrong, match them by name with nk.get_pairs."
            )
        return self.paired_with(self._aligned(targets), lineage)

    def with_unlabelled(self, positions: Sequence[int]) -> ImageSet:
        """Return the same pairs, with some targets counting in no loss and no score.

        Slices whose masks were never drawn then stay in their volume, for a 3-D model to look at.

        Args:
            positions: Those of the pairs whose targets are unlabelled.

        Example:
            >>> images.with_targets(images).with_unlabelled([1])
            <ImageSet: 2 pairs, RGB>
        """
        if self.targets is None:
            raise ValueError("with_unlabelled needs pairs. Make them with nk.get_pairs.")
        label, count = "with_unlabelled: each position", len(self)
        chosen = {
            checks.integer(label, at, at_least=-count, below=count) % count for at in positions
        }
        targets = self.targets.take(range(count))
        targets.entries = tuple(
            replace(e, unlabelled=True) if i in chosen else e for i, e in enumerate(targets.entries)
        )
        return self.paired_with(targets, derived("unlabelled", [self.lineage], sorted(chosen)))

    def with_names(self, names: Sequence[str]) -> ImageSet:
        """Return the same images under other names, as for arrays that are to be painted on.

        Args:
            names: A name of its own for each image.

        Example:
            >>> images.with_names(["before", "after"]).names
            ['before', 'after']
        """
        names = checks.sequence("with_names: names", names, "['a', 'b']")
        if not len(names) == len({n for n in names if isinstance(n, str)}) == len(self):
            raise ValueError(
                f"with_names needs a text of its own for each of {len(self):,} images."
            )
        images = self.take(range(len(self)))
        images.entries = tuple(replace(e, name=n) for e, n in zip(self.entries, names, strict=True))
        return images

    def region(
        self, rows: tuple[int, int] | None = None, columns: tuple[int, int] | None = None
    ) -> ImageSet:
        """Return the same part of each image, and of any targets, as to hold out a strip of one.

        It is for training and scoring: `restore` takes only whole images.

        Args:
            rows: The first row, and the one after the last. By default all.
            columns: The same for the columns.

        Example:
            >>> images.region(rows=(0, 20), columns=(5, 35))[0].shape
            (20, 30, 3)
        """

        def span(name: str, ends: Any, side: int) -> tuple[int, int]:
            if len(ends := checks.sequence(name, ends or (0, side), "(0, 100)")) != 2:
                raise ValueError(f"{name} must be (start, stop), but got {ends!r}.")
            start = checks.integer(f"{name}' start", ends[0], at_least=0, below=side)
            return start, checks.integer(f"{name}' stop", ends[1], at_least=start + 1, at_most=side)

        def part(entry: Entry, like: Entry) -> Entry:
            scale = max(entry.height // like.height, 1)
            if (entry.height // scale, entry.width // scale) != (like.height, like.width):
                raise ValueError(
                    "region needs targets of the same size as their inputs, or a multiple of it."
                )
            top, bottom = span("region: rows", rows, like.height)
            left, right = span("region: columns", columns, like.width)
            return entry.within(np.s_[top * scale : bottom * scale, left * scale : right * scale])

        sides = [side for side in (self, self.targets) if side is not None]
        ends = (each and [int(end) for end in each] for each in (rows, columns))
        entries = [tuple(map(part, side.entries, self.entries)) for side in sides]
        images = self.take(range(len(self)), derived("region", [self.lineage], *ends))
        images.entries = entries[0]
        if images.targets is not None:
            images.targets.entries = entries[1]
        return images

    def _aligned(self, targets: ImageSet) -> ImageSet:
        """Return the targets, with their rows in the order of these images'."""
        sides = self.entries, targets.entries
        if not any(e.origin.series[0].is_mrc for side in sides for e in side):
            return targets
        aligned = targets.take(range(len(targets)), targets.lineage)
        aligned.entries = tuple(replace(e, flipped=False) if e.flipped else e for e in sides[1])

        def pixels(index: int) -> tuple[np.ndarray, np.ndarray] | None:
            with suppress(UnreadableImageError):  # It is reported when it is used.
                x, y = (side._middle(index) for side in (self, aligned))
                return x, y
            return None

        series = [(x.origin.series[0], y.origin.series[0]) for x, y in zip(*sides, strict=True)]
        turned = set(row_order.turned_over(series, targets.names, pixels))
        aligned.entries = tuple(
            replace(e, flipped=True) if i in turned else e for i, e in enumerate(aligned.entries)
        )
        return aligned

    def _middle(self, index: int) -> np.ndarray:
        """Return an image or, of a large plane, a window that stays in place if it is flipped."""
        sides = self.entries[index].height, self.entries[index].width
        if not mosaic.is_large(1, *sides, 1):
            return self.stored_pixels(index)
        rows, columns = (slice(skip := max(n // 2 - 1024, 0), n - skip) for n in sides)
        return self.stored_window([index], (rows, columns))[0]

    def split(self, fraction: float, seed: int = 0) -> tuple[ImageSet, ImageSet]:
        """Return a set to train on and a set to hold out, with no file in both.

        So a stack stays together.

        Args:
            fraction: The share of the files to hold out. At least one is.
            seed: Decides which files those are.

        Example:
            >>> train, held_out = nk.sample_images().split(0.2)
            >>> len(train), len(held_out)
            (8, 2)
        """
        fraction = checks.number("split: fraction", fraction, above=0, below=1)
        files = list(dict.fromkeys(entry.origin for entry in self.entries))
        if len(files) < 2:
            raise ValueError(
                "split needs at least two files, so that no part of a held-out file is trained "
                "on. To divide one stack, slice the set: images[:40], images[40:]."
            )
        count = min(max(round(fraction * len(files)), 1), len(files) - 1)
        seed = checks.seed("split: seed", seed)
        order = random.permutation(seed, random.Purpose.SPLIT, 0, len(files))
        held = {files[i] for i in order[:count]}
        train, held_out = (
            self.take(
                (i for i, entry in enumerate(self.entries) if (entry.origin in held) == part),
                derived("split", [self.lineage], fraction, seed, part),
            )
            for part in (0, 1)
        )
        return train, held_out

    def __repr__(self) -> str:
        what = "image" if self.targets is None else "pair"
        skipped = f", {len(self.skipped)} skipped" if self.skipped else ""
        return f"<ImageSet: {len(self)} {what}{'s' * (len(self) != 1)}, {self.mode}{skipped}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> ImageSet:
        return self

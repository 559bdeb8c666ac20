"""Endless batches of whole images, each with the class that its folder names."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from nbkit.backend.cpu.threads import get_threads
from nbkit.backend.windows import to_float
from nbkit.base import checks, random
from nbkit.base.arguments import Argument
from nbkit.base.interrupts import uninterrupted
from nbkit.batches.batches import FIXED_SEED, Batches, ReadStats
from nbkit.batches.cutting.crop_setup import channels_of, with_one_depth
from nbkit.batches.layout import BatchLayout, Field, Form
from nbkit.batches.names import ImageNames
from nbkit.batches.preprocessing import Preprocessing
from nbkit.batches.rows import Rows
from nbkit.batches.shuffler import RowOrder
from nbkit.batches.stage_timer import stage
from nbkit.images.cache import Cache
from nbkit.images.pixels import resized
from nbkit.images.sets import class_folders
from nbkit.images.sets.find import as_images
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import UnreadableImageError
from nbkit.images.units import normalization, survey
from nbkit.images.units.training_images import TrainingImages
from nbkit.images.units.units import LABELS, Units

SHIFT = 1 / 8
"""The share of its side by which `augment` may move an image."""


class LabelledImages(Rows):
    """Endless batches of whole images, with one class for each subfolder.

    Every image is resized to `size`, whatever its own shape, and so it is in `predict` and
    `restore`. A target is a position in `classes`. Held-out images are neither moved nor flipped.

    Args:
        images: A folder of folders, or an `ImageSet` or a zip whose names have such folders.
        size: The side of an input, or `(height, width)`.
        batch_size: The number of images in a batch.
        classes: The folders' names, in the order of the model's outputs. By default all, sorted.
        augment: Move each image by up to an eighth of its side, repeating the pixels at its edge.
        flip: Flip half of the images from left to right.
        balance: Draw each class equally often. If False, each image is drawn once in an epoch.
        normalize: What is mapped to 0..1, as for `Crops`.

    Example:
        >>> import os
        >>> for name in "dark", "light":
        ...     os.makedirs(f"shades/{name}")
        ...     np.save(f"shades/{name}/1.npy", np.full((20, 30), 200 * (name == "light"), "u1"))
        >>> shades = nk.LabelledImages("shades", 16, 4)
        >>> shades.classes, shades.batch(0)[0].shape
        (['dark', 'light'], (4, 16, 16, 1))
    """

    _name = "LabelledImages"
    _fixed_settings = frozenset({"images", "size", "classes", "labels", "balance", "normalize"})
    changeable_settings: ClassVar[Mapping[str, Argument]] = {
        "augment": Argument(kind="bool"),
        "flip": Argument(kind="bool"),
        **Batches.changeable_settings,
    }

    def __init__(
        self,
        images: Any,
        size: int | tuple[int, int],
        batch_size: int,
        *,
        classes: Sequence[str] | None = None,
        augment: bool = True,
        flip: bool = False,
        balance: bool = True,
        normalize: Any = None,
        **unknown: Any,
    ) -> None:
        checks.no_other_arguments(LabelledImages.__init__, unknown)
        self.size = checks.sides("LabelledImages: size", size)
        self.augment = checks.flag("LabelledImages: augment", augment)
        self.flip = checks.flag("LabelledImages: flip", flip)
        self.balance = checks.flag("LabelledImages: balance", balance)
        self.images = with_one_depth(as_images(images, "auto"))
        if self.images.targets is not None:
            raise ValueError("LabelledImages takes its classes from folders, and no targets.")
        self.classes, self.labels = class_folders.labels_of(self.images.names, classes)
        weights = 1 / np.bincount(self.labels)[self.labels]
        order = RowOrder(weights, replacement=True) if balance else None
        super().__init__(len(self.images), batch_size, "LabelledImages: batch_size", order)
        self.x_shape, self.y_shape = (*self.size, channels_of(self.images)), (1,)
        self.has_targets, self.workers = True, get_threads()
        self._excluded: Collection[int] = ()
        self._damaged, self._notes, self._reported = dict[int, str](), list[str](), set[str]()
        if isinstance(normalize, Preprocessing):  # That of the training data.
            units = normalize.inputs
        else:
            label = "LabelledImages: normalize"
            units = survey.fit_units(label, self.images, normalization.parse(label, normalize)[0])
            if self.images.page_of(self.images.entries[0]).stack.channels < self.x_shape[-1]:
                units = replace(units, kind="colour")  # So grey images get three channels later.
            if normalize is None and (hint := normalization.hint("images", units)):
                self._notes.append(hint.replace("Crops", "LabelledImages"))
        survey.check_names(self.images, units.names)
        self._set_units(units, Units(kind=LABELS, names=tuple(self.classes)))
        self.dry_run = self.preprocessing.dry_run(self.x_shape, self.y_shape)

    def _set_units(self, inputs: Units, targets: Units) -> None:
        self.preprocessing = Preprocessing(inputs, targets, is_cut=True)
        uncached = self.images.take(range(len(self.images)))
        uncached.cache = Cache(0)  # Large originals would push the resized images out.
        self._converted = TrainingImages(uncached, inputs, self._notes)

    # Making a batch.

    def _key(self, index: int) -> tuple[Any, ...]:
        return self.images.entries[index], self.size, self.preprocessing.inputs

    def _pixels(self, index: int) -> np.ndarray | None:
        """Return an image's stored pixels at the size, or None if its file is damaged."""
        try:
            if index not in self._damaged:
                return self.images.cache.get(
                    self._key(index), lambda: resized(self._converted[index], self.size)
                )
        except UnreadableImageError as error:
            if self.images.strict:
                raise
            self._damaged[index] = f"{error} It is neither trained on nor scored."
        return None

    def _read(self, rows: list[int]) -> list[np.ndarray | None]:
        missing = sum(self._key(index) not in self.images.cache for index in rows)
        if not missing:
            return list(map(self._pixels, rows))
        with stage("decoding"):
            is_alone = missing < 2 or self.workers == 1
            return list(map(self._pixels, rows)) if is_alone else self._in_parallel(rows)

    @uninterrupted
    def _in_parallel(self, rows: list[int]) -> list[np.ndarray | None]:
        with ThreadPoolExecutor(self.workers, "nbkit-decoder") as pool:
            return list(pool.map(self._pixels, rows))

    def _images_at(self, rows: list[int]) -> list[np.ndarray]:
        found = zip(rows, self._read(rows), strict=True)
        return [self._in_place_of(index) if pixels is None else pixels for index, pixels in found]

    def _in_place_of(self, index: int) -> np.ndarray:
        """Return the next image of a damaged one's class that can be read."""
        alike = np.flatnonzero(self.labels == self.labels[index])
        for other in np.roll(alike, -alike.searchsorted(index)).tolist():
            if other not in self._excluded and (pixels := self._pixels(other)) is not None:
                return pixels
        raise UnreadableImageError(
            f"No image of the class {self.classes[self.labels[index]]!r} can be read. Repair or "
            f"remove {self.images.entries[index].name}."
        )

    def _fill_rows(self, n: int, seed: int, first: int, *out: np.ndarray) -> None:
        x, y = out
        rows = self._shuffler.rows(seed, self.stream_position(n) + first, len(x)).tolist()
        draws = random.uniform(seed, random.Purpose.WINDOWS, n, 3 * (first + len(x)))
        places = zip(self._images_at(rows), draws.reshape(-1, 3)[first:], strict=True)
        for row, (pixels, (down, across, flip)) in enumerate(places):
            if self.augment:
                pixels = _moved(_moved(pixels, 0, down), 1, across)
            x[row] = to_float(pixels[:, ::-1] if self.flip and flip < 0.5 else pixels)
        y[:, 0] = self.labels[rows]
        self.preprocessing.apply(x, y, seed, n, first)

    def _rows(
        self, rows: Any, seed: int = FIXED_SEED, position: int = 0, first: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = np.asarray(rows).tolist()
        x = np.stack(list(map(to_float, self._images_at(rows))))
        return self.preprocessing.apply(
            x, self.labels[rows, None].astype("f"), seed, position, first
        )

    def _readable(self, rows: np.ndarray) -> np.ndarray:
        return rows[[pixels is not None for pixels in self._read(rows.tolist())]]

    def fixed_batch_of(self, index: int) -> Any:
        return None if self._pixels(index) is None else self._rows([index])

    def whole_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for index in range(self._length):
            if (batch := self.fixed_batch_of(index)) is not None:
                yield batch[0][0], batch[1][0]

    # Changed copies.

    def _changed(self, settings: Mapping[str, Any], excluded: Collection[int], offset: int) -> Self:
        twin = super()._changed(settings, excluded, offset)
        twin._excluded = excluded
        return twin

    def stored_for(self, is_torch: bool, has_loss: bool) -> Self:
        twin, form = super().stored_for(is_torch, has_loss), Form("int64", has_channels=False)
        fields = Field("x", self.x_shape), Field("y", self.y_shape, Form() if has_loss else form)
        twin._set_layout(BatchLayout(fields))  # A step function gets one integer for each image.
        return twin

    def in_units(self, inputs: Units, targets: Units) -> Self:
        twin = copy.copy(self)
        twin._set_units(inputs, targets)
        return twin

    def applied_to(self, held_out: Any, label: str) -> Batches:
        images = held_out.images if isinstance(held_out, LabelledImages) else held_out
        if isinstance(images, Batches):
            raise TypeError(f"{label} must be images in a folder for each class, not {images!r}.")
        images = as_images(images, self.images.mode, self.images.axes)
        images = images.with_grey_as_rgb() if self.x_shape[-1] == 3 else images
        task: dict[str, Any] = {"classes": self.classes, "normalize": self.preprocessing}
        try:
            applied = LabelledImages(images, self.size, self.batch_size, **task)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
        if applied.x_shape != self.x_shape:
            raise ValueError(
                f"{label} has {applied.x_shape[-1]} channels, but the training images have "
                f"{self.x_shape[-1]}. Read both with the same mode."
            )
        return applied

    # What describes the data.

    @property
    def image_set(self) -> ImageSet:
        return self.images

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"counts": np.bincount(self.labels).tolist()}

    def constructor_arguments(self) -> dict[str, Any]:
        units, names = self.preprocessing.inputs, ("batch_size", "augment", "flip", "balance")
        size = self.size[0] if self.size[0] == self.size[1] else list(self.size)
        return (
            {"size": size, "classes": list(self.classes)}
            | {name: getattr(self, name) for name in names}
            | {"normalize": normalization.as_argument(units, units)}
        )

    def trained_names(self) -> Any:
        return ImageNames(self.images.names, self.images.names)

    def overridden_axes(self) -> dict[str, str]:
        images = self.images
        stacks = {images.page_of(entry).stack for entry in images.entries} if images.axes else ()
        return {stack.series.axes: stack.axes for stack in stacks}

    def has_classes(self) -> bool:
        return True

    def read_stats(self) -> ReadStats:
        cache = self.images.cache
        reads = cache.hits + cache.misses
        hits = cache.hits / reads if reads else None
        return ReadStats(self.workers, hits, tuple(self.images.skipped))

    def take_warnings(self) -> list[str]:
        known = [*self._notes, *list(self._damaged.values())]
        new = [text for text in known if text not in self._reported]
        self._reported.update(new)
        return new


def _moved(pixels: np.ndarray, axis: int, draw: float) -> np.ndarray:
    side = pixels.shape[axis]
    reach = int(SHIFT * side)
    start = int(draw * (2 * reach + 1)) - reach
    return pixels.take(np.arange(start, start + side), axis, mode="clip")

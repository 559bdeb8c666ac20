"""Keeps a `Crops`' images in a device's memory, so that the host sends windows and not pixels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from nbkit.backend import Array, Device
from nbkit.backend.cropping import CROP_WORDS, Cropping, walk
from nbkit.batches import stage_timer
from nbkit.batches.batches import Batches
from nbkit.batches.crops import Crops
from nbkit.batches.cutting.image_pairs import ReadPair
from nbkit.batches.loading.loader import GPULoader, Slot, Usage
from nbkit.images.sets.image_set import UnreadableImageError
from nbkit.images.units import exposure

MEMORY_SHARE = 0.25
"""The most of a device's free memory that one run's images may take."""


def _is_plain(data: Batches) -> TypeGuard[Crops]:
    """Return whether the data are crops that none of the user's code changes."""
    is_crops = isinstance(data, Crops) and type(data).fill is Batches.fill and not data.along
    return is_crops and data.preprocessing.transform is None


def _words(crops: Crops) -> int:
    return CROP_WORDS + crops.shuffle_channels * crops.x_shape[-1]


def cropping_of(data: Batches, x: Array, y: Array, first_sample: int) -> Cropping | None:
    """Return how a device would cut the data's batches into `x` and `y`, if it could."""
    if not _is_plain(data):
        return None
    ranges = [
        np.broadcast_to(np.stack(scaling.offset_and_width(), -1), (batch.shape[-1], 2))
        for scaling, batch in zip(data.preprocessing.ranges, (x, y), strict=True)
    ]
    return Cropping(x, y, _words(data), np.concatenate(ranges), first_sample)


def fits(data: Batches, device: Device) -> TypeGuard[Crops]:
    """Return whether the images may go to a device, if all are stored like the first."""
    if not _is_plain(data) or (memory := device.memory()) is None:
        return False
    pairs = data.window_cutter.pairs
    try:
        source, target = pairs.pair(0)
    except UnreadableImageError:  # That is for the batch which meets it to report.
        return False
    each = source[0, 0].nbytes + (target is not source) * target[0, 0].nbytes * data.scale**2
    pixels = sum(map(math.prod, pairs.sizes))
    return each * pixels <= MEMORY_SHARE * (memory[1] - memory[0])


class DeviceCrops:
    """Gives the windows for the `rows` of each batch. An image is uploaded when first needed."""

    def __init__(
        self, crops: Crops, seed: int, rows: range, device: Device, check: Callable[..., None]
    ) -> None:
        self.device, self.nbytes = device, 0
        self._seed, self._check_targets = seed, check
        self._memory: list[Array] = []
        self._images = np.zeros((len(crops.window_cutter.pairs.sizes), 8), np.int64)
        """The rows and columns that windows may cover; and for the input and for the target, the
        address, the item size and the columns. All zero until the image is on the device."""
        self.use(crops, rows)

    def use(self, crops: Crops, rows: range) -> None:
        """Cut other batches from the same images."""
        self._crops, self._rows, self.shape = crops, rows, (len(rows), _words(crops))
        self._pairs = crops.window_cutter.pairs
        self._images[list(self._pairs.failed)] = 0  # What took their place may be excluded now.

    def windows(self, step: int, most: int) -> np.ndarray:
        """Return the windows of one step, and of up to `most` if no further image is needed."""
        crops, rows, steps = self._crops, self._rows, np.arange(step, step + most)
        cutter, start = crops.window_cutter, crops.stream_position(step)
        drawn = cutter.sampler.columns(self._seed, start, most * crops.batch_size)
        images, down, across, turns, _ = (
            column.reshape(most, -1)[:, rows.start : rows.stop] for column in drawn
        )
        if missing := set(images[0, self._images[images[0], 0] == 0].tolist()):
            pairs = self._pairs.fetch(missing, crops.workers)
            with stage_timer.stage("uploading"):
                self._upload(pairs)
        count = int(np.append(self._images[images, 0].all(axis=1), False).argmin())
        height, width, *places = np.moveaxis(self._images[images[:count]], -1, 0)
        top = (down[:count] * (height - cutter.span[0] + 1)).astype(np.int64)
        left = (across[:count] * (width - cutter.span[1] + 1)).astype(np.int64)
        turns = turns[:count] & cutter.turns[0]
        scale, stride = crops.scale, cutter.stride
        table = np.empty((count, *self.shape), np.int64)
        x, y = places[:3], places[3:]
        words = [
            *walk(x[0], x[1], x[2], top, left, turns, crops.x_shape, stride),
            *walk(y[0], y[1], y[2], top * scale, left * scale, turns, crops.y_shape, stride),
            self._seed,
            steps[:count, None],
        ]
        for index, word in enumerate(words):
            table[..., index] = word
        preprocessing, where = crops.preprocessing, (self._seed, steps[:count].tolist(), rows)
        table.view(np.float64)[..., len(words)] = preprocessing.noise_levels(*where)
        changes = table[..., len(words) + 1 : CROP_WORDS].view(np.float32)
        varies_exposure = crops.augment and preprocessing.inputs.exposure is not None
        changes[...] = exposure.changes(*where) if varies_exposure else (1, 0)
        if crops.shuffle_channels:
            table[..., CROP_WORDS:] = preprocessing.channel_orders(*where, crops.x_shape[-1])
        return table

    def clear(self) -> None:
        """Free the images. Work already started is safe, as the device takes it in order."""
        self._memory, self.nbytes, self._images[:] = [], 0, 0

    def _upload(self, pairs: dict[int, ReadPair]) -> None:
        """Copy images to the device in one piece, each from the start of a float."""
        for _, _, target in pairs.values():
            self._check_targets(self._crops.preprocessing.ranges[1].normalised(target))
        images = {id(image): image for _, *pair in pairs.values() for image in pair}
        *starts, size = np.cumsum([0, *(-(-i.nbytes // 4) for i in images.values())]).tolist()
        host = np.zeros(size, np.float32)
        for start, image in zip(starts, images.values(), strict=True):
            host[start:].view(image.dtype)[: image.size] = image.reshape(-1)
        self.device.upload(array := self.device.zeros(size), host)
        self._memory.append(array)
        self.nbytes += host.nbytes
        address = self.device.address(array)
        addresses = {key: address + 4 * start for key, start in zip(images, starts, strict=True)}
        for index, (readable, *pair) in pairs.items():
            x, y = ((addresses[id(image)], image.itemsize, image.shape[1]) for image in pair)
            self._images[index] = *self._pairs.sizes[readable], *x, *y

    def samples(self, step: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a step's first inputs and targets, cut again on the host."""
        crops, count = self._crops, min(count, len(self._rows))
        x, y = (np.empty((count, *shape), np.float32) for shape in (crops.x_shape, crops.y_shape))
        crops.fill_some_rows(step, self._seed, self._rows.start, x, y)
        return x, y


class WindowLoader(GPULoader):
    """A ring in ordinary memory, each of whose slots holds the windows of up to `most` batches."""

    def __init__(self, crops: DeviceCrops, n_buffers: int, most: int) -> None:
        super().__init__("reference", n_buffers, 8 * most * crops.shape[0] * crops.shape[1])
        self.device, self._crops = crops.device, crops

    def _take(self) -> np.ndarray:
        """Return the oldest slot's windows, once `_wait_ready` has said that a read may follow."""
        shapes = self._next_shapes() or [(0,)]
        self.async_load_mem(windows := np.empty(shapes[0], np.int64))
        self._note("batches", len(windows))
        return windows

    def inspect(self, samples: int = 0, only: int | None = None) -> list[Slot]:
        slots = super().inspect()
        for slot in slots[:]:
            if slot.batch is not None:
                shown = samples and slot.state != "filling" and only in (None, slot.index)
                copies = self._crops.samples(slot.batch, samples) if shown else ()
                slots[slot.index] = replace(slot, batches=slot.shapes[0][0], samples=copies)
        return slots

    def usage(self) -> Usage:
        usage, batches = super().usage(), float(np.mean(self._times["batches"].copy() or 1))
        seconds = {name: value / batches for name, value in usage.seconds.items()}
        return replace(usage, seconds=seconds, images_on_device=self._crops.nbytes)

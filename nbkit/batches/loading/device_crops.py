"""Keeps a `Crops`' images in a device's memory, so that the host sends windows and not pixels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from nbkit.backend import Array, Device, Shape
from nbkit.backend.cropping import CROP_WORDS, Cropping, walk, walk_deep
from nbkit.backend.windows import to_float
from nbkit.batches import stage_timer
from nbkit.batches.batches import Batches
from nbkit.batches.crops import Crops
from nbkit.batches.loading.loader import GPULoader, Part, Slot, Usage
from nbkit.images.sets.indexed import UnreadableImageError
from nbkit.images.units import exposure

MEMORY_SHARE = 0.25
"""The most of a device's free memory that one run's images may take."""
MOST_VOXELS = 2**27
"""A volume goes to the device in one piece, so a larger one is cut on the host."""


def _is_plain(data: Batches) -> TypeGuard[Crops]:
    """Return whether the data are crops that none of the user's code changes."""
    is_crops = isinstance(data, Crops) and type(data).fill is Batches.fill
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


def is_painted(data: Crops) -> bool:
    """Return whether the targets are, or wait to be, strokes. Those are drawn on the host."""
    return data.window_cutter.painting is not None or not data.has_labels


def fits(data: Batches, device: Device) -> TypeGuard[Crops]:
    """Return whether the images may go to a device, if all are stored like the first."""
    if not _is_plain(data) or (memory := device.memory()) is None:
        return False
    if (pairs := data.window_cutter.pairs).is_large or is_painted(data):
        return False
    try:
        source, target = pairs.pair(0)
    except UnreadableImageError:  # That is for the batch which meets it to report.
        return False
    depth, planes = data.window_cutter.depth, pairs.volumes.planes
    voxels = [max(len(volume), depth) * math.prod(pairs.sizes[volume[0]]) for volume in planes]
    # One plane with a gap makes its whole volume floats.
    in_target = 4 * target.shape[-1] if data.along and pairs.has_gaps else target[0, 0].nbytes
    each = source[0, 0].nbytes + (target is not source) * in_target * data.scale**2
    is_too_deep = data.along is not None and max(voxels) > MOST_VOXELS
    return not is_too_deep and each * sum(voxels) <= MEMORY_SHARE * (memory[1] - memory[0])


class DeviceCrops:
    """Gives the windows for the `rows` of each batch. An image is uploaded when first needed.

    A volume is uploaded whole, with the planes that stand in for those that it lacks.
    """

    def __init__(
        self, crops: Crops, seed: int, rows: range, device: Device, check: Callable[..., None]
    ) -> None:
        self.device, self.nbytes = device, 0
        self._seed, self._check_targets = seed, check
        self._memory: list[Array] = []
        self._images = np.zeros((len(crops.window_cutter.pairs.sizes), 13), np.int64)
        """The planes, rows and columns that windows may cover; the image's position among those
        planes, and its index; and for the input and for the target, the first plane's address, the
        item size, the columns and a plane's bytes. All zero until the image is on the device."""
        self._pairs = crops.window_cutter.pairs
        self.use(crops, rows)

    def use(self, crops: Crops, rows: range) -> None:
        """Cut other batches from the same images."""
        self._crops, self._rows, self.shape = crops, rows, (len(rows), _words(crops))
        before, self._pairs = self._pairs, crops.window_cutter.pairs
        self._turns = np.array(crops.window_cutter.turns)
        if crops.along and self._pairs.excluded != before.excluded:
            self.clear()
        self._images[list(self._pairs.failed)] = 0  # What took their place may be excluded now.

    def windows(self, step: int, most: int) -> np.ndarray:
        """Return the windows of one step, and of up to `most` if no further image is needed."""
        crops, rows, steps = self._crops, self._rows, np.arange(step, step + most)
        cutter, start = crops.window_cutter, crops.stream_position(step)
        drawn = cutter.sampler.columns(self._seed, start, most * crops.batch_size)
        images, down, across, turns, deep = (
            column.reshape(most, -1)[:, rows.start : rows.stop] for column in drawn
        )
        if missing := set(images[0, self._images[images[0], 0] == 0].tolist()):
            self._fetch(missing)
        count = int(np.append(self._images[images, 0].all(axis=1), False).argmin())
        known = np.moveaxis(self._images[images[:count]], -1, 0)
        (depth, height, width, position, index), x, y = np.split(known, [5, 9])
        before = (deep[:count] * cutter.depth).astype(np.int64)
        front = (position - before).clip(0, depth - cutter.depth)
        top = (down[:count] * (height - cutter.span[0] + 1)).astype(np.int64)
        left = (across[:count] * (width - cutter.span[1] + 1)).astype(np.int64)
        turns = turns[:count] & self._turns[index]
        table, lattice = np.empty((count, *self.shape), np.int64), self._pairs.lattice

        def walk_over(side: np.ndarray, shape: Shape, scale: int) -> tuple[np.ndarray, ...]:
            address, itemsize, columns, plane_bytes = side
            sides = *(cutter.span if lattice else shape[-3:-1]), shape[-1]
            window = top * scale, left * scale, turns, sides
            plane = walk(address + front * plane_bytes, itemsize, columns, *window)
            if lattice:
                first, row, pixel, _ = plane
                first = first + lattice.first_column(shape[-3]) * pixel
                (a, b), (c, d) = lattice.down, lattice.across
                plane = first, a * row + b * pixel, c * row + d * pixel, itemsize
            return walk_deep(plane, plane_bytes, turns, cutter.depth)

        walks = *walk_over(x, crops.x_shape, 1), *walk_over(y, crops.y_shape, crops.scale)
        words: list[Any] = [*walks, self._seed, steps[:count, None]]
        for column, word in enumerate(words):
            table[..., column] = word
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

    def _fetch(self, missing: set[int]) -> None:
        """Put some images on the device, with the volumes that they are in."""
        pairs, workers, depth = self._pairs, self._crops.workers, self._crops.window_cutter.depth
        volumes, read = pairs.volumes, pairs.fetch(missing, workers)
        taken = {index: pair[0] for index, pair in read.items()}
        found = {pair[0]: pair for pair in read.values()}
        wanted = {volumes.of(i)[0] for i in found if not self._images[i, 0]}
        stacks = [volumes.padded(first, depth) for first in sorted(wanted)]
        if volumes.along:
            found = pairs.fetch({i for planes in stacks for i in planes}, workers, in_volume=True)
        with stage_timer.stage("uploading"):
            for _, _, target in found.values():
                self._check_targets(self._crops.preprocessing.ranges[1].normalised(target))
            sides = [[found[i][1] for i in planes] for planes in stacks]
            sides += [[found[i][2] for i in planes] for planes in stacks]
            places = self._upload(sides) if sides else []
        for planes, x, y in zip(stacks, places, places[len(stacks) :], strict=False):
            for position, index in enumerate(volumes.of(planes[0])):
                if index not in pairs.failed:
                    self._images[index] = len(planes), *pairs.sizes[index], position, index, *x, *y
        self._images[list(taken)] = self._images[list(taken.values())]

    def _upload(self, stacks: list[list[np.ndarray]]) -> list[tuple[int, ...]]:
        """Copy stacks of planes to the device in one piece, each from the start of a float.

        Return each one's address, item size, columns and the bytes of a plane.
        """
        keys = [tuple(map(id, planes)) for planes in stacks]
        distinct = {
            key: planes if len({p.dtype for p in planes}) == 1 else list(map(to_float, planes))
            for key, planes in zip(keys, stacks, strict=True)
        }
        floats = (-(-len(planes) * planes[0].nbytes // 4) for planes in distinct.values())
        *starts, size = np.cumsum([0, *floats]).tolist()
        host = np.zeros(size, np.float32)
        for start, planes in zip(starts, distinct.values(), strict=True):
            room = host[start:].view(planes[0].dtype)[: len(planes) * planes[0].size]
            np.stack(planes, out=room.reshape(-1, *planes[0].shape))
        self.device.upload(array := self.device.zeros(size), host)
        self._memory.append(array)
        self.nbytes += host.nbytes
        address = self.device.address(array)
        places = {
            key: (address + 4 * start, plane.itemsize, plane.shape[1], plane.nbytes)
            for start, (key, (plane, *_)) in zip(starts, distinct.items(), strict=True)
        }
        return [places[key] for key in keys]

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

    def inspect(
        self, samples: int = 0, only: int | None = None, part: Part | None = None
    ) -> list[Slot]:
        slots = super().inspect()
        for slot in slots[:]:
            if slot.batch is not None:
                shown = samples and slot.state != "filling" and only in (None, slot.index)
                copies = self._crops.samples(slot.batch, samples) if shown else ()
                cut = tuple(map(part, copies)) if part else copies
                slots[slot.index] = replace(slot, batches=slot.shapes[0][0], samples=cut)
        return slots

    def usage(self) -> Usage:
        usage, batches = super().usage(), float(np.mean(self._times["batches"].copy() or 1))
        seconds = {name: value / batches for name, value in usage.seconds.items()}
        return replace(usage, seconds=seconds, images_on_device=self._crops.nbytes)

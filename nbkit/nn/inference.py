"""Runs a model forwards: on a batch as it is, or on an image of any size, in tiles."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.backend import Buffer, Device, Plan, Program, Shape, get_device
from nbkit.backend.windows import to_float
from nbkit.data.find import get_images, mode_for
from nbkit.data.pixels import stored
from nbkit.nn.encoding import Encoding
from nbkit.nn.footprint import Footprint
from nbkit.nn.parameter import Weights
from nbkit.nn.recording import Recording

if TYPE_CHECKING:
    from nbkit.nn.layer import Layer

_PLAIN = Encoding()
TILE = 384
"""The side of a tile without its overlap, in input pixels."""

Resident = Callable[[], Callable[[], np.ndarray]]
"""Starts a forward pass, and gives the function that waits for its output."""


class Predictor:
    """Keeps plans for the last few input shapes, for a model that is on `device` already."""

    def __init__(self, model: Layer, device: Device) -> None:
        self._model = model
        self._device = device
        self._program = functools.lru_cache(4)(functools.partial(_compile, model, device))

    @classmethod
    def for_copy(cls, model: Layer, device: Device) -> Predictor:
        model = copy.deepcopy(model)
        Weights(list(model.parameters().values()), device)
        return cls(model, device)

    def forward(self, batch: np.ndarray) -> np.ndarray:
        program, x, y = self._program(batch.shape)
        self._device.upload(x.array, batch)
        program.run()
        return self._device.download(y.array)

    def samples(self, batch: Any) -> np.ndarray:
        """As `forward`, for what a user passes: a batch or one sample, of any type."""
        shape, values = self._model._check_built(), to_float(np.asarray(batch))
        if values.ndim not in (len(shape), len(shape) + 1) or values.size == 0:
            raise ValueError(
                f"The model takes a sample like {shape} or a batch of them, but got {values.shape}."
            )
        return self.forward(values[None])[0] if values.ndim == len(shape) else self.forward(values)

    def resident(self, batch: np.ndarray) -> Resident:
        """For a batch that is looked at again and again: it stays on the device."""
        program, x, y = _compile(self._model, self._device, batch.shape)
        self._device.upload(x.array, batch)

        def start() -> Callable[[], np.ndarray]:
            program.run()
            return self._device.download_later(y.array)

        return start

    def image(self, pixels: np.ndarray, encoding: Encoding = _PLAIN) -> np.ndarray:
        """The output for stored pixels."""

        def through(tile: np.ndarray) -> np.ndarray:
            return encoding.decode(self.forward(encoding.inputs.apply(to_float(tile))[None])[0])

        footprint = self._model._footprint()
        if footprint is None or pixels.ndim != 3:
            return through(pixels)
        height, width, channels = pixels.shape
        rows, columns = (_padded(side, footprint.multiple) for side in (height, width))
        full = self._model.output_shape((len(rows), len(columns), channels))
        out = np.empty(full, np.float32)
        for down, keep_down, put_down in _tiles(len(rows), full[0], footprint):
            for across, keep_across, put_across in _tiles(len(columns), full[1], footprint):
                inside = (
                    pixels[down, across] if (len(rows), len(columns)) == (height, width) else None
                )
                tile = pixels[np.ix_(rows[down], columns[across])] if inside is None else inside
                out[put_down, put_across] = through(tile)[keep_down, keep_across]
        spare = [
            int(extra * footprint.scale) for extra in (len(rows) - height, len(columns) - width)
        ]
        return out[: full[0] - spare[0], : full[1] - spare[1]]


def _compile(model: Layer, device: Device, shape: Shape) -> tuple[Program, Buffer, Buffer]:
    model.output_shape(shape[1:])
    plan = Plan()
    x = Buffer.of(device.zeros(math.prod(shape)).reshape(shape))
    y, _ = model._record(Recording(plan), x)
    return plan.compile(device, keep=(y,)), x, y


def _padded(side: int, multiple: int) -> np.ndarray:
    """The indices along a side that is mirrored at its end, up to a multiple."""
    return np.pad(np.arange(side), (0, -side % multiple), "symmetric")


def _tiles(side: int, out_side: int, footprint: Footprint) -> Iterator[tuple[slice, slice, slice]]:
    """What each tile reads, what it keeps of its result, and where that goes.

    Tiles overlap by all that a pixel can see, so no seam shows. They have one size, for one plan.
    """
    unit, scale = footprint.multiple, footprint.scale
    halo = math.ceil(footprint.halo / unit) * unit
    if side <= TILE + 2 * halo:
        yield slice(0, side), slice(0, out_side), slice(0, out_side)
        return
    count = max(math.ceil((side - 2 * halo) / max(TILE, 4 * halo)), 1)
    core = math.ceil((side - 2 * halo) / count / unit) * unit
    size, done = min(core + 2 * halo, side), 0
    for index in range(count):
        start = min(index * core, side - size)
        end = out_side if index == count - 1 else int((start + size - halo) * scale)
        origin = int(start * scale)
        yield slice(start, start + size), slice(done - origin, end - origin), slice(done, end)
        done = end


def as_pixels(image: Any, shape: Shape) -> np.ndarray:
    """One sample for a model that was built for `shape`, from an array, a PIL image or a file."""
    if len(shape) != 3:
        return np.asarray(image)
    if isinstance(image, np.ndarray):
        return stored(image, "image")
    images = get_images(image, mode_for(shape[2]), strict=True)
    if len(images) != 1:
        raise ValueError(f"predict takes one image, but got {len(images)}. Call it for each.")
    return images._stored(0)


def predict(model: Layer, image: Any, device: str | Device) -> np.ndarray:
    pixels = as_pixels(image, model._check_built())
    chosen = get_device(device)
    with chosen.active():
        return Predictor.for_copy(model, chosen).image(pixels, model._encoding)


def forward(model: Layer, batch: Any, device: str | Device) -> np.ndarray:
    model._check_built()
    chosen = get_device(device)
    with chosen.active():
        return Predictor.for_copy(model, chosen).samples(batch)

"""Runs a model forwards: on a batch as it is, or on an image of any size, in tiles."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbkit.backend import Buffer, Device, Plan, Program, Shape, get_device
from nbkit.backend.windows import to_float
from nbkit.nn.encoding import Encoding
from nbkit.nn.inference import prediction
from nbkit.nn.model import Model
from nbkit.nn.parameter import Weights
from nbkit.nn.receptive_field import ReceptiveField
from nbkit.nn.recording import Recording

_PLAIN = Encoding()
TILE = 384
"""The side of a tile without its overlap, in input pixels."""

Resident = Callable[[], Callable[[], np.ndarray]]
"""Starts a forward pass, and gives the function that waits for its output."""


class Predictor:
    """Keeps plans for the last few input shapes, for a model that is on `device` already."""

    def __init__(self, model: Model, device: Device) -> None:
        self._model = model
        self._device = device
        self._program = functools.lru_cache(4)(functools.partial(_compile, model, device))

    @classmethod
    def for_copy(cls, model: Model, device: Device) -> Predictor:
        model = copy.deepcopy(model)
        Weights(list(model.parameters().values()), device)
        return cls(model, device)

    @property
    def channels(self) -> int:
        """The number of channels that the model takes."""
        return self._model._check_built()[-1]

    @property
    def scale(self) -> float | None:
        return scale_of(self._model)

    def output_shape(self, shape: Shape) -> Shape:
        """Return the shape that `image` gives for an image of `shape`."""
        if (field := self._model._receptive_field()) is None:
            return self._model.output_shape(shape)
        extra = [-side % field.multiple for side in shape[:2]]
        full = self._model.output_shape((shape[0] + extra[0], shape[1] + extra[1], shape[2]))
        rows, columns = (full[i] - int(extra[i] * field.scale) for i in (0, 1))
        return rows, columns, full[2]

    def forward(self, batch: np.ndarray) -> np.ndarray:
        program, x, y = self._program(batch.shape)
        self._device.upload(x.array, batch)
        program.run()
        return self._device.download(y.array)

    def samples(self, batch: Any) -> np.ndarray:
        """Return the output for what a user passes: a batch or one sample, of any type."""
        shape, values = self._model._check_built(), to_float(np.asarray(batch))
        if values.ndim not in (len(shape), len(shape) + 1) or values.size == 0:
            raise ValueError(
                f"The model takes a sample like {shape} or a batch of them, but got {values.shape}."
            )
        return self.forward(values[None])[0] if values.ndim == len(shape) else self.forward(values)

    def resident(self, batch: np.ndarray) -> Resident:
        """Keep a batch on the device, and return a function that starts predicting it."""
        program, x, y = _compile(self._model, self._device, batch.shape)
        self._device.upload(x.array, batch)

        def start() -> Callable[[], np.ndarray]:
            program.run()
            return self._device.download_later(y.array)

        return start

    def image(self, pixels: np.ndarray, encoding: Encoding = _PLAIN) -> np.ndarray:
        """The output for stored pixels."""

        def through(tile: np.ndarray) -> np.ndarray:
            values = encoding.inputs.range.apply(to_float(tile))
            return encoding.decode(self.forward(values[None])[0])

        field = self._model._receptive_field()
        if field is None or pixels.ndim != 3:
            return through(pixels)
        height, width, channels = pixels.shape
        rows, columns = (_padded(side, field.multiple) for side in (height, width))
        full = self._model.output_shape((len(rows), len(columns), channels))
        out = np.empty(full, np.float32)
        for down, keep_down, put_down in _tiles(len(rows), full[0], field):
            for across, keep_across, put_across in _tiles(len(columns), full[1], field):
                inside = (
                    pixels[down, across] if (len(rows), len(columns)) == (height, width) else None
                )
                tile = pixels[np.ix_(rows[down], columns[across])] if inside is None else inside
                out[put_down, put_across] = through(tile)[keep_down, keep_across]
        kept = self.output_shape(pixels.shape)
        return out[: kept[0], : kept[1]]


def scale_of(model: Model) -> float | None:
    """Return a model's output pixels for each input pixel, or None if it takes only one size."""
    field = model._receptive_field()
    return None if field is None else float(field.scale)


def _compile(model: Model, device: Device, shape: Shape) -> tuple[Program, Buffer, Buffer]:
    model.output_shape(shape[1:])
    plan = Plan()
    x = Buffer.of(device.zeros(math.prod(shape)).reshape(shape))
    y, _ = model._record(Recording(plan), x)
    return plan.compile(device, keep=(y,)), x, y


def _padded(side: int, multiple: int) -> np.ndarray:
    """The indices along a side that is mirrored at its end, up to a multiple."""
    return np.pad(np.arange(side), (0, -side % multiple), "symmetric")


def _tiles(side: int, out_side: int, field: ReceptiveField) -> Iterator[tuple[slice, slice, slice]]:
    """What each tile reads, what it keeps of its result, and where that goes.

    Tiles overlap by all that a pixel can see, so no seam shows. They have one size, for one plan.
    """
    unit, scale = field.multiple, field.scale
    halo = math.ceil(field.halo / unit) * unit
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


def predict(model: Model, image: Any, device: str | Device, axes: str | None) -> np.ndarray:
    shape, chosen, encoding = model._check_built(), get_device(device), model._encoding
    with chosen.active():
        through = functools.partial(Predictor.for_copy(model, chosen).image, encoding=encoding)
        return prediction.predict(through, image, shape, encoding, scale_of(model), axes)


def forward(model: Model, batch: Any, device: str | Device) -> np.ndarray:
    model._check_built()
    chosen = get_device(device)
    with chosen.active():
        return Predictor.for_copy(model, chosen).samples(batch)

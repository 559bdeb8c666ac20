"""Runs a model forwards: on a batch as it is, or on an image or a volume of any size, in tiles."""

from __future__ import annotations

import copy
import functools
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Device, Plan, Shape, get_device
from nbkit.backend.windows import to_float
from nbkit.base import random
from nbkit.base.threads import cached_property
from nbkit.batches.layout import BatchLayout
from nbkit.functional.tensor import Tensor, node
from nbkit.graph import primitives
from nbkit.graph.lowering import lower
from nbkit.graph.node import Node, placeholder
from nbkit.graph.receptive_field import EVERYWHERE, Fields
from nbkit.graph.spatial import is_image, written
from nbkit.graph.trimming import trimmed
from nbkit.inference import memory, tiling
from nbkit.inference.tiling import Box, Side, Tile
from nbkit.nn import tracing
from nbkit.nn.layer import Layer
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.nn.objective import LossWeights, Objective
from nbkit.nn.parameter import Parameter, Weights
from nbkit.nn.tracing import Compiled, Graph

TILE = 384
"""The longest side of a tile without its overlap, in input pixels."""
TILE_CHANNELS = 32
"""With more outputs than this, tiles are smaller."""
SMALL_TILE = 2**19
"""A tile with more pixels than this gets the shape that wastes least."""
TILE_BYTES = 768 * 2**20
"""The memory for one tile. On a device with memory of its own, an eighth of that if it is more."""
MOSTLY_HALO = 0.6
"""A large tile of which less than this share is kept computes only what that part needs."""
PLANS = 6
"""So many shapes stay compiled."""
SMALL_IMAGE = 2**16
"""Up to so many pixels, nobody asks whether the memory is enough."""

Scale = tuple[float, ...]
"""The output pixels for each input pixel, along each spatial axis."""
Resident = Callable[[], Callable[[], np.ndarray]]
"""Starts a forward pass, and gives the function that waits for its output."""


class Scored(NamedTuple):
    """A batch's output and its loss."""

    output: Any
    """An array, or None if the model of a training step has no output for a batch."""
    loss: float
    class_weight: float | None = None
    """The sum of the targets' class weights, if the loss holds a mean that divides by it."""
    rest: float = 0.0
    """The loss without that mean."""
    terms: Mapping[str, float] = {}
    """A training step's phases and terms, by their names in the history."""


class Scorer:
    """A model's compiled loss in evaluation mode, for batches of one kind."""

    def __init__(
        self,
        model: Layer,
        loss: Loss,
        layout: BatchLayout,
        shapes: Sequence[Shape],
        has_gaps: bool,
        weights: LossWeights,
        device: Device,
    ) -> None:
        objective = Objective(
            model, loss, layout, shapes, False, weights=dict(weights), may_ignore=has_gaps
        )
        self._terms: dict[str, Node] = {}
        for group, phase in objective.phases.items() if isinstance(loss, TrainingStep) else ():
            self._terms |= ({} if group is None else {group: phase.total}) | phase.terms
        first, *others = (phase.total for phase in objective.phases.values())
        nodes = [sum(others, first), *self._terms.values(), *filter(None, [objective.output()])]
        given = [*objective.fields, objective.trace.key]
        self._compiled = Compiled(objective.trace, given, nodes, device)

    @staticmethod
    def kind_of(arrays: Sequence[np.ndarray]) -> tuple[tuple[Shape, ...], bool]:
        """Return a batch's `shapes`, and whether it `has_gaps` in its targets."""
        return tuple(array.shape for array in arrays), bool(np.isnan(arrays[-1]).any())

    def __call__(self, arrays: Sequence[np.ndarray], key: Sequence[int] = (0, 0)) -> Scored:
        loss, *rest = self._compiled(*arrays, np.array(key, np.float32))
        terms = dict(zip(self._terms, map(float, rest), strict=False))
        return Scored(rest[-1] if len(rest) > len(terms) else None, float(loss), terms=terms)


class Predictor(ABC):
    """Runs a model that is on a device already."""

    model: Layer
    _device: Device | None = None
    """Where the model runs, if that may be a device with memory of its own."""

    @cached_property
    def field(self) -> Fields | None:
        """How the model maps pixels to pixels, or None if it takes only one size."""
        return tracing.receptive_field(self.model)

    @abstractmethod
    def forward(self, batch: np.ndarray) -> np.ndarray:
        """Return the model's output for a batch, or the first if it has several."""

    @abstractmethod
    def scored(
        self,
        loss: Loss,
        layout: BatchLayout,
        arrays: Sequence[np.ndarray],
        weights: LossWeights = (),
        seed: int = 0,
    ) -> Scored:
        """Return `forward` of a batch, and its loss with the terms that the model adds."""

    @abstractmethod
    def samples(self, batch: Any) -> Any:
        """Return the output, or the tuple of them, for a batch or one sample of any type."""

    @abstractmethod
    def through(self, method: str, batch: np.ndarray) -> np.ndarray:
        """Return the first result of another of the model's methods, such as "encode"."""

    @abstractmethod
    def resident(self, batch: np.ndarray) -> Resident:
        """Keep a batch on the device, and return a function that starts predicting it."""

    @abstractmethod
    def _result_shape(self, shape: Shape) -> Shape: ...

    @abstractmethod
    def _local_fields(self, shape: Shape) -> Fields | None:
        """Return the fields by which an image of `shape` may be tiled, or None to take it whole."""

    def _core(self, outputs: int) -> int:
        """Return the longest side of a tile without its overlap, for so many output channels."""
        return int(TILE * math.sqrt(TILE_CHANNELS / max(outputs, TILE_CHANNELS)))

    def _is_alike(self, tile: Shape, whole: Shape) -> bool:
        """Return whether the model does to a tile of one shape what it does to the whole image."""
        return True

    def _bytes_for(self, shape: Shape) -> int:
        """Return about how much memory `forward` takes for one image."""
        return 4 * (math.prod(shape) + 2 * math.prod(self._result_shape(shape)))

    def _release(self) -> None:  # noqa: B027
        """Free what is kept for the shapes that have been run."""

    @cached_property
    def _fitting(self) -> dict[Shape, int]:
        """The memory for each large shape that has been run since the last release."""
        return {}

    def _tile_bytes(self) -> int:
        own = None if self._device is None else self._device.memory()
        return max(TILE_BYTES, own[1] // 8 if own else 0)

    def _make_room(self, shape: Shape) -> None:
        """Free what is kept for other shapes if that is much. Raise if this one does not fit."""
        if not is_image(shape) or math.prod(shape[:-1]) <= SMALL_IMAGE or shape in self._fitting:
            return
        needed, held = self._bytes_for(shape), sum([*self._fitting.values()][-PLANS:])
        is_short = needed > memory.SHARE * memory.free_bytes(self._device)
        if is_short or (held and held + needed > self._tile_bytes()):
            self._release()
            self._fitting.clear()
        if is_short and needed > memory.SHARE * (free := memory.free_bytes(self._device)):
            multiple = math.lcm(*(field.multiple for field in self.field or ()), 16)
            raise memory.refusal(shape, self._bytes_for, free, multiple)
        self._fitting[shape] = needed

    @property
    def channels(self) -> int:
        """The number of channels that the model takes."""
        return self.model.built_input_shape()[-1]

    @property
    def scale(self) -> Scale | None:
        """The output pixels for each input pixel, or None if the model takes only one size."""
        return scale_of(self.field)

    def _sides(self, shape: Shape) -> list[Side] | None:
        """Return the spatial axes of an image as the model takes them, unless it takes one size."""
        if (fields := self.field) is None or len(shape) != len(fields) + 1:
            return None
        # A thin stack gets no more: mirroring it up to the crops' depth mostly does harm.
        padded = [n + -n % field.multiple for n, field in zip(shape, fields, strict=False)]
        sides = list(map(Side, shape, padded, self._result_shape((*padded, shape[-1])), fields))
        if min(side.kept for side in sides) < 1:
            raise ValueError(f"At {written(shape[:-1])} pixels it is too small for the model.")
        return sides

    def output_shape(self, shape: Shape) -> Shape:
        """Return the shape that `image` gives for an image of `shape`."""
        if (sides := self._sides(shape)) is None:
            return self._result_shape(shape)
        channels = self._result_shape((*(side.padded for side in sides), shape[-1]))[-1]
        return *(side.kept for side in sides), channels

    def tiles(self, shape: Shape) -> list[Tile]:
        """Return the tiles for an image: one, unless more give the same result."""
        if (sides := self._sides(shape)) is None:
            read, put = (
                tuple(slice(0, side) for side in each[:-1])
                for each in (shape, self._result_shape(shape))
            )
            return [Tile(read, (0,) * len(read), put, put)]
        whole = *(side.padded for side in sides), shape[-1]
        fields = self._local_fields(whole)
        if fields is not None and all(field.halo < EVERYWHERE for field in fields):
            local = [side._replace(field=own) for side, own in zip(sides, fields, strict=True)]
            sizes = self._tile_sizes(local, whole)
            if sizes != whole[:-1] and self._is_alike((*sizes, shape[-1]), whole):
                return tiling.tiles(local, sizes)
        return tiling.tiles(sides, whole[:-1])

    def _tile_sizes(self, sides: Sequence[Side], whole: Shape) -> Shape:
        core = self._core(self._result_shape(whole)[-1])
        sizes = tuple(side.size_near(core) for side in sides)
        if (pixels := math.prod(sizes)) <= SMALL_IMAGE:
            return sizes
        each = self._bytes_for((*sizes, whole[-1])) / pixels
        large = self._tile_bytes() / each
        if pixels <= min(SMALL_TILE, large):
            return sizes
        free = memory.free_bytes(self._device) + sum([*self._fitting.values()][-1:])
        # A power of two, so that the tiles do not change with every byte that is free.
        most = 2 ** int(memory.SHARE * free / 2).bit_length() / each
        return tiling.cheapest_sizes(sides, SMALL_TILE, large, most)

    def tile_output(self, pixels: np.ndarray, tile: Tile) -> np.ndarray:
        """Return the result's box `tile.put`, given the model's input in the box `tile.read`."""
        self._make_room((*tile.sides, pixels.shape[-1]))
        return self._part(tile.padded(pixels), tile.keep)

    def _part(self, pixels: np.ndarray, keep: Box) -> np.ndarray:
        """Return a box of the output for one image."""
        return self.forward(pixels[None])[0][keep]

    def as_batch(self, batch: Any) -> tuple[np.ndarray, bool]:
        """Return what a user passes as a batch of floats, and whether it was one sample."""
        shape, values = self.model.built_input_shape(), to_float(np.asarray(batch))
        if values.ndim not in (len(shape), len(shape) + 1) or values.size == 0:
            raise ValueError(
                f"The model takes a sample like {shape} or a batch of them, but got {values.shape}."
            )
        return (values[None], True) if values.ndim == len(shape) else (values, False)

    def image(
        self,
        pixels: np.ndarray,
        before: Callable[[np.ndarray], np.ndarray] = to_float,
        after: Callable[[np.ndarray], np.ndarray] = lambda output: output,
    ) -> np.ndarray:
        """Return the output for an image or a volume of any size.

        `before` makes a tile's pixels into the model's input. Of the tile's output only what
        `after` makes of it is kept, which may have other channels.
        """
        if self._sides(pixels.shape) is None:
            self._make_room(pixels.shape)
            return after(self.forward(before(pixels)[None])[0])
        sides, out = self.output_shape(pixels.shape)[:-1], None
        for tile in self.tiles(pixels.shape):
            part = after(self.tile_output(before(pixels[tile.read]), tile))
            out = np.empty((*sides, part.shape[-1]), part.dtype) if out is None else out
            out[tile.put] = part
        assert out is not None
        return out


class GraphPredictor(Predictor):
    """Keeps plans for the last few input shapes."""

    _device: Device

    def __init__(self, model: Layer, device: Device) -> None:
        self.model = model
        self._device = device
        self._graph = functools.lru_cache(8)(functools.partial(Graph, model))
        self._compiled = functools.lru_cache(PLANS)(
            functools.partial(_compile, self._graph, device)
        )
        self._scorers: dict[object, Scorer] = {}
        self._trimmed: primitives.Box | None = None
        self._plan_bytes = functools.lru_cache(8)(functools.partial(_plan_bytes, model, device))

    def _result_shape(self, shape: Shape) -> Shape:
        return self._graph((1, *shape)).outputs[0].shape[1:]

    def _bytes_for(self, shape: Shape) -> int:
        return self._plan_bytes(shape) + super()._bytes_for(shape)

    def _release(self) -> None:
        self._compiled.cache_clear()
        self._scorers.clear()
        self._device.release()

    def forward(self, batch: np.ndarray) -> np.ndarray:
        return self._compiled(batch.shape, 1)(batch)[0]

    def _part(self, pixels: np.ndarray, keep: Box) -> np.ndarray:
        """A large tile that is mostly halo gets a plan for its box, in the place of all others."""
        if math.prod(pixels.shape[:-1]) <= SMALL_TILE:
            return super()._part(pixels, keep)
        *sides, channels = self._result_shape(pixels.shape)
        box = range(1), *(range(part.start, part.stop) for part in keep), range(channels)
        wanted = box if math.prod(map(len, box[:-1])) < MOSTLY_HALO * math.prod(sides) else None
        if wanted != self._trimmed:
            self._compiled.cache_clear()
            self._trimmed = wanted
        if wanted is None:
            return super()._part(pixels, keep)
        return self._compiled((1, *pixels.shape), 1, box)(pixels[None])[0][0]

    def scored(
        self,
        loss: Loss,
        layout: BatchLayout,
        arrays: Sequence[np.ndarray],
        weights: LossWeights = (),
        seed: int = 0,
    ) -> Scored:
        kind = Scorer.kind_of(arrays)
        if (key := (loss, kind, weights)) not in self._scorers:
            scorer = Scorer(self.model, loss, layout, *kind, weights, self._device)
            self._scorers = dict([*self._scorers.items(), (key, scorer)][-4:])
        return self._scorers[key](arrays, random.step_key(seed, 0))

    def samples(self, batch: Any) -> Any:
        values, is_sample = self.as_batch(batch)
        outputs = self._compiled(values.shape, None)(values)
        outputs = [out[0] if is_sample and out.shape[:1] == (1,) else out for out in outputs]
        is_tuple = isinstance(self._graph(values.shape).result, tuple | list)
        return tuple(outputs) if is_tuple else outputs[0]

    def through(self, method: str, batch: np.ndarray) -> np.ndarray:
        graph = Graph(self.model, batch.shape, method=method)
        return Compiled(graph.trace, [graph.x], graph.outputs[:1], self._device)(batch)[0]

    def resident(self, batch: np.ndarray) -> Resident:
        compiled = _compile(self._graph, self._device, batch.shape, 1)
        compiled.load(batch)

        def start() -> Callable[[], np.ndarray]:
            compiled.program.run()
            return self._device.download_later(compiled.results[0].array)

        return start

    def _local_fields(self, shape: Shape) -> Fields | None:
        is_small = math.prod(shape[:-1]) <= SMALL_IMAGE
        if is_small and max(shape[:-1]) <= self._core(self._result_shape(shape)[-1]):
            return None
        return tracing.field_of(self._graph((1, *shape)))

    def _is_alike(self, tile: Shape, whole: Shape) -> bool:
        """A forward may compute with its input's size, and so do something else to a tile."""
        first, second = (
            (tracing.field_of(graph), tracing.signature(graph.outputs[:1]))
            for graph in (self._graph((1, *tile)), self._graph((1, *whole)))
        )
        return first == second


def scale_of(fields: Fields | None) -> Scale | None:
    return None if fields is None else tuple(float(field.scale) for field in fields)


def _plan_bytes(model: Layer, device: Device, shape: Shape) -> int:
    graph, plan = Graph(model, (1, *shape)), Plan()
    x, y = (plan.buffer(node.shape) for node in (graph.x, graph.outputs[0]))
    lower(plan, [(graph.outputs[0], y)], graph.inputs(x, plan.constant(np.zeros(2))))
    return plan.working_bytes(device, keep=(x, y))


def _compile(
    graph_of: Callable[..., Graph],
    device: Device,
    shape: Shape,
    outputs: int | None,
    box: primitives.Box | None = None,
) -> Compiled:
    """Compile so many of the outputs, or a box of each, for batches of a shape."""
    graph = graph_of(shape)
    nodes = [y if box is None else trimmed(y, box) for y in graph.outputs[:outputs]]
    return Compiled(graph.trace, [graph.x], nodes, device)


@functools.singledispatch
def new_predictor(model: Layer, device: Device) -> Predictor:
    """Return a predictor with a copy of the model on a device."""
    model = copy.deepcopy(model)
    Weights(list(dict.fromkeys(model.parameters().values())), device)
    return GraphPredictor(model, device)


def forward(model: Layer, batch: Any, device: str | Device) -> Any:
    model.built_input_shape()
    chosen = get_device(device)
    with chosen.active():
        return new_predictor(model, chosen).samples(batch)


def called(
    model: Layer, args: Sequence[Any], named: Mapping[str, Any], device: str | Device
) -> Any:
    """Return a built model's output for any arguments. Its random numbers are new in each call."""
    arrays: dict[Node, np.ndarray] = {}

    def symbolic(value: Any) -> Any:
        if isinstance(value, Parameter):
            value = value.value.transpose(value.axes)
        if not isinstance(value, np.ndarray) or value.dtype == bool or not value.size:
            return value
        arrays[leaf := placeholder(value.shape)] = value.astype(np.float32)
        return Tensor(leaf)

    with (chosen := get_device(device)).active():
        model = new_predictor(model, chosen).model
        with (trace := tracing.ModelTrace(model)).locating_errors():
            keywords = {name: symbolic(value) for name, value in named.items()}
            result = tracing.call(model, *map(symbolic, args), **keywords)
            nodes = list(map(node, result if isinstance(result, tuple) else [result]))
        arrays[trace.key] = np.array([secrets.randbits(24), secrets.randbits(24)], np.float32)
        outputs = Compiled(trace, list(arrays), nodes, chosen)(*arrays.values())
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]

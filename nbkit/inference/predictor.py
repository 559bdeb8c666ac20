"""Runs a model forwards, on a batch or in tiles, and scores a batch."""

from __future__ import annotations

import copy
import functools
import math
import secrets
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Device, Plan, Shape, get_device
from nbkit.backend.windows import to_float
from nbkit.base import random
from nbkit.batches.layout import BatchLayout
from nbkit.functional.tensor import Tensor, node
from nbkit.graph import primitives
from nbkit.graph.lowering import lower
from nbkit.graph.node import Node, placeholder
from nbkit.graph.receptive_field import Fields
from nbkit.graph.trimming import trimmed
from nbkit.images.boxes import Box
from nbkit.inference.tiles import tiled_model
from nbkit.inference.tiles.tiled_model import PLANS, SMALL_IMAGE, TiledModel
from nbkit.nn import tracing
from nbkit.nn.layer import Layer
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.nn.objective import LossWeights, Objective
from nbkit.nn.parameter import Parameter, Weights
from nbkit.nn.tracing import Compiled, Graph

MOSTLY_HALO = 0.6
"""A large tile of which less than this share is kept computes only what that part needs."""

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


class Predictor(TiledModel):
    """Runs a model that is on a device already."""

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

    def as_batch(self, batch: Any) -> tuple[np.ndarray, bool]:
        """Return what a user passes as a batch of floats, and whether it was one sample."""
        shape, values = self.model.built_input_shape(), to_float(np.asarray(batch))
        if values.ndim not in (len(shape), len(shape) + 1) or values.size == 0:
            raise ValueError(
                f"The model takes a sample like {shape} or a batch of them, but got {values.shape}."
            )
        return (values[None], True) if values.ndim == len(shape) else (values, False)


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
        self._plan_bytes = functools.lru_cache(32)(functools.partial(_plan_bytes, model, device))

    def _result_shape(self, shape: Shape) -> Shape:
        return self._graph((1, *shape)).outputs[0].shape[1:]

    def _bytes_for(self, shape: Shape) -> int:
        return self._plan_bytes(shape) + super()._bytes_for(shape)

    def _part_bytes(self, shape: Shape, keep: Box) -> int:
        if (box := self._box(shape, keep)) is None:
            return self._bytes_for(shape)
        around = 4 * (3 * math.prod(shape) + 2 * math.prod(map(len, box)))
        return self._plan_bytes(shape, box, self._slab) + around

    @property
    def _slab(self) -> int:
        """The values in a slab of a trimmed graph, of which a few are alive at a time."""
        return self.tile_bytes // 32

    def _box(self, shape: Shape, keep: Box) -> primitives.Box | None:
        """Return the box to which a large tile is trimmed if it is mostly halo, or has no room."""
        if math.prod(shape[:-1]) <= tiled_model.SMALL_TILE or self.field is None:
            return None
        *sides, channels = self._result_shape(shape)
        box = range(1), *(range(part.start, part.stop) for part in keep), range(channels)
        is_halo = math.prod(map(len, box[:-1])) < MOSTLY_HALO * math.prod(sides)
        return box if is_halo or self._bytes_for(shape) > self.tile_bytes else None

    def _release(self) -> None:
        self._compiled.cache_clear()
        self._scorers.clear()
        self._device.release()

    def forward(self, batch: np.ndarray) -> np.ndarray:
        return self._compiled(batch.shape, 1)(batch)[0]

    def _part(self, pixels: np.ndarray, keep: Box) -> np.ndarray:
        """A tile that is trimmed gets a plan for its box, in the place of all others."""
        if (box := self._box(pixels.shape, keep)) != self._trimmed:
            self._compiled.cache_clear()
            self._trimmed = box
        if box is None:
            return super()._part(pixels, keep)
        return self._compiled((1, *pixels.shape), 1, box, self._slab)(pixels[None])[0][0]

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

    def local_fields(self, shape: Shape) -> Fields | None:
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


def _plan_bytes(
    model: Layer, device: Device, shape: Shape, box: primitives.Box | None = None, slab: int = 0
) -> int:
    graph, plan = Graph(model, (1, *shape)), Plan()
    output = graph.outputs[0] if box is None else trimmed(graph.outputs[0], box, slab)
    x, y = (plan.buffer(node.shape) for node in (graph.x, output))
    lower(plan, [(output, y)], graph.inputs(x, plan.constant(np.zeros(2))))
    return plan.working_bytes(device, keep=(x, y))


def _compile(
    graph_of: Callable[..., Graph],
    device: Device,
    shape: Shape,
    outputs: int | None,
    box: primitives.Box | None = None,
    slab: float = math.inf,
) -> Compiled:
    """Compile so many of the outputs, or a box of each, for batches of a shape."""
    graph = graph_of(shape)
    nodes = [y if box is None else trimmed(y, box, slab) for y in graph.outputs[:outputs]]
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

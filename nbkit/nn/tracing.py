"""Runs a model's `forward` on symbolic tensors, which gives its graph."""

from __future__ import annotations

import functools
import linecache
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbkit.backend import Buffer, Device, Plan, Shape
from nbkit.base import checks
from nbkit.functional.tensor import Operand, Tensor, node
from nbkit.graph import receptive_field as fields
from nbkit.graph.lowering import lower
from nbkit.graph.node import Node, Scope, ShapeError, in_order, placeholder, scope
from nbkit.graph.spatial import is_image
from nbkit.graph.trace import Trace, current
from nbkit.nn.layer_base import LayerBase, makes_weights

Build = Callable[[Trace, Any, Shape], None]
"""Makes the parameters of a layer, given the shape of one of its inputs."""


class ModelTrace(Trace):
    """A trace in which a model's layers and parameters are known."""

    def __init__(
        self,
        model: LayerBase,
        training: bool = False,
        build: Build | None = None,
        held: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(training)
        self.takes_others, self.build, self.held = False, build, held
        for place in model.walk_layers():
            self.paths.setdefault(id(place.layer), place.path)
        for parameter in model.parameters().values():
            self.parameters[parameter] = placeholder(parameter.value.shape)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add to the graph. An error then names the user's line that it came from."""
        try:
            with self.active():
                yield
        except Exception as error:
            _locate(error)
            raise

    def inputs(self, key: Buffer) -> dict[Node, Buffer]:
        """Return the buffers of the parameters' placeholders, and of the random key's."""
        return {leaf: Buffer.of(p.value) for p, leaf in self.parameters.items()} | {self.key: key}


class Graph:
    """What one of a model's methods, by default `forward`, does to a batch of one shape.

    `before` is applied to the batch first.
    """

    def __init__(
        self,
        model: LayerBase,
        shape: Shape,
        training: bool = False,
        *,
        method: str | None = None,
        build: Build | None = None,
        before: Callable[[Any], Any] = lambda x: x,
    ) -> None:
        self.x, self.trace = placeholder(shape), ModelTrace(model, training, build)
        with self.trace.locating_errors():
            x = before(Tensor(self.x))
            self.result = call(model, x) if method is None else getattr(model, method)(x)
        self.outputs = outputs_of(model, method or "forward", self.result, shape)

    def signature(self) -> list[object]:
        """Return what graphs share if they compute the same outputs and terms from one shape."""
        roots = [*self.outputs, *(term.weighted for term in self.trace.terms.values())]
        return signature(roots, with_places=True)

    def inputs(self, x: Buffer, key: Buffer) -> dict[Node, Buffer]:
        """Return the buffers of the placeholders, given those of the batch and the random key."""
        return self.trace.inputs(key) | {self.x: x}


def signature(roots: list[Node], with_places: bool = False) -> list[object]:
    """Return how some nodes are computed, apart from shapes and, by default, places."""
    numbers, nodes = ("value", "values", "scale"), in_order(roots, fields.sources)
    steps = (
        (n.op, [np.asarray(n.attrs[key]).tobytes() for key in numbers if key in n.attrs])
        for n in nodes
        if n.op not in ("select", "reshape")
    )
    return [*steps, *(n.attrs.get("box") for n in nodes if with_places)]


class Compiled:
    """Computes some `nodes` from `given` placeholders, on the device where the weights are."""

    def __init__(
        self, trace: ModelTrace, given: list[Node], nodes: list[Node], device: Device
    ) -> None:
        self._device, plan = device, Plan()
        self._given = [Buffer.of(device.zeros(n.size).reshape(n.shape)) for n in given]
        self.results = [plan.buffer(n.shape) for n in nodes]
        inputs = trace.inputs(plan.constant(np.zeros(2)))
        inputs.update(zip(given, self._given, strict=True))
        lower(plan, zip(nodes, self.results, strict=True), inputs)
        self.program = plan.compile(device, keep=tuple(self.results))

    def load(self, *arrays: np.ndarray) -> None:
        """Put the values of the given placeholders on the device."""
        for buffer, array in zip(self._given, arrays, strict=True):
            self._device.upload(buffer.array, array)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        self.load(*arrays)
        self.program.run()
        return [self._device.download(result.array) for result in self.results]


def call(layer: LayerBase, *args: Any, **kwargs: Any) -> Any:
    """Return a layer's output inside a trace. If that builds the model, make its weights first."""
    trace = current()
    assert trace is not None
    args = tuple(Tensor(node(a)) if isinstance(a, Operand | np.ndarray) else a for a in args)
    if (path := trace.paths.get(id(layer))) is None:
        with _as_constant(layer, trace):
            return layer._forward(*args, **kwargs)
    if not path:
        trace.calls.append([node(a) for a in (*args, *kwargs.values()) if isinstance(a, Tensor)])
    is_new = layer.input_shape is None
    if is_new and trace.build is not None:
        shapes = [a.shape[1:] for a in (*args, *kwargs.values()) if isinstance(a, Tensor)]
        trace.build(trace, layer, shapes[0] if shapes else ())
    elif is_new and makes_weights(layer):
        raise ShapeError(
            f"{layer!r} at {path} has no weights, as forward did not call it when the model was "
            "built. Call the same layers for every size of input."
        )
    with scope(Scope(layer.name or path or "model")):
        result = layer._forward(*args, **kwargs)
    if is_new and trace.build is not None:
        layer._initialize()
    first = result[0] if isinstance(result, tuple | list) and result else result
    if isinstance(first, Tensor):
        trace.outputs.append((path, node(first)))
    return result


def note_call(layer: LayerBase, x: Tensor, y: Tensor) -> None:
    """Record the input and the output of a container whose layers were called one by one."""
    if (trace := current()) is not None and id(layer) in trace.paths:
        trace.outputs.append((trace.paths[id(layer)], node(y)))
        if trace.build is not None and layer.input_shape is None:
            trace.build(trace, layer, x.shape[1:])


@contextmanager
def _as_constant(layer: LayerBase, trace: Trace) -> Iterator[None]:
    """Take a layer that is not part of the model as it is now, and in prediction mode."""
    if any(makes_weights(place.layer) and not place.layer.built for place in layer.walk_layers()):
        raise ValueError(
            f"{layer!r} has no weights, and is not part of the model. Make it in __init__, and "
            "keep it in an attribute or in a list or dict there. In a training step, reach it "
            "through the model that the step is given, which is the run's own copy."
        )
    before = trace.training, trace.takes_others, trace.terms
    if layer.parameters():  # The terms that it adds are for its own training.
        trace.training, trace.takes_others, trace.terms = False, True, {}
    try:
        yield
    finally:
        trace.training, trace.takes_others, trace.terms = before


def outputs_of(model: LayerBase, method: str, result: Any, batch: Shape) -> list[Node]:
    """Return the nodes in what a model's method gave for a batch of a shape, or raise."""
    name, parts = type(model).__name__, result
    if not (isinstance(result, tuple | list) and result):
        parts = [result]
    if not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(
            f"{name}.{method} must return a tensor or a tuple of them, but gave {result!r}."
        )
    if parts[0].shape[:1] != batch[:1]:
        raise ShapeError(
            f"{name} must give an output for each sample, but for a batch of shape {batch} it "
            f"gives {parts[0].shape}. Keep the first axis for the batch."
        )
    return list(map(node, parts))


def users_line(error: Exception) -> str:
    """Return, as a line to add to a message, where in the user's code an error came from."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if not file.startswith(checks.PACKAGE) and module.partition(".")[0] not in _LIBRARIES:
            text = linecache.getline(file, line).strip()
            return f"\nIn {frame.f_code.co_qualname}, line {line}: {text}"
    return ""


def _locate(error: Exception) -> None:
    """Add the user's line to the message of an error that nbkit raised during a trace."""
    *_, (last, _) = traceback.walk_tb(error.__traceback__)
    if last.f_code.co_filename.startswith(checks.PACKAGE) and len(error.args) == 1:
        error.args = (f"{error.args[0]}{users_line(error)}",)


_LIBRARIES = "contextlib", "numpy", "torch", "transformers"


@functools.singledispatch
def receptive_field(model: LayerBase) -> fields.Fields | None:
    """Return how a built model maps pixels to pixels, or None if it takes only one size."""
    shape = model.built_input_shape()
    if not is_image(shape) or (found := field_of(Graph(model, (2, *shape)))) is None:
        return None
    multiples = [field.multiple for field in found]
    try:
        sides = (side + -side % n + n for side, n in zip(shape[:-1], multiples, strict=True))
        larger = field_of(Graph(model, (1, *sides, shape[-1])))
    except ValueError:
        return None
    if larger and [field.multiple for field in larger] != multiples:
        # It pools or resizes by the image's size.
        return fields.everywhere(tuple(fields.ReceptiveField(field.scale) for field in found))
    return found


def field_of(graph: Graph) -> fields.Fields | None:
    return fields.between(graph.x, graph.outputs[0])

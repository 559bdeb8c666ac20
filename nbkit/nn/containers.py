"""Layers made of layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from nbkit.backend import Buffer, Shape
from nbkit.base.arguments import from_config
from nbkit.nn.footprint import Footprint
from nbkit.nn.layer import Layer
from nbkit.nn.recording import Backward, Recording

Visit = Callable[[Layer, Shape, Shape], None]


class _Container(Layer):
    def __init__(self, *layers: Layer, name: str | None = None) -> None:
        self.name = name
        self.layers = as_layers(type(self).__name__, layers)

    def arguments(self) -> dict[str, Any]:
        return {"layers": self.layers, "name": self.name}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(*arguments["layers"], name=arguments.get("name"))

    def children(self) -> dict[str, Layer]:
        return {str(index): layer for index, layer in enumerate(self.layers)}

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def output_shape(self, shape: Shape) -> Shape:
        return self.trace(shape, lambda *_: None)

    def trace(self, shape: Shape, visit: Visit) -> Shape:
        result = self._trace_inside(shape, visit)
        visit(self, shape, result)
        return result

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        raise NotImplementedError


class Sequential(_Container, init=False):
    """A chain of layers."""

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        for layer in self.layers:
            shape = layer.trace(shape, visit)
        return shape

    def record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        backwards = []
        for layer in self.layers:
            x, backward = layer.record(recording, x)
            backwards.append(backward)
        return x, chain(backwards, [bool(layer.parameters()) for layer in self.layers])

    def footprint(self) -> Footprint | None:
        parts = [layer.footprint() for layer in self.layers]
        known = [part for part in parts if part is not None]
        return functools.reduce(Footprint.then, known) if len(known) == len(parts) else None


def chain(backwards: Sequence[Backward], learns: Sequence[bool]) -> Backward:
    """The backward pass of a chain. It stops where nothing earlier has anything to learn."""

    def backward(dy: Buffer, wanted: bool) -> Buffer | None:
        gradient: Buffer | None = dy
        for index in reversed(range(len(backwards))):
            if gradient is not None:
                gradient = backwards[index](gradient, wanted or any(learns[:index]))
        return gradient

    return backward


def as_layers(owner: str, layers: Iterable[Any]) -> tuple[Layer, ...]:
    given = tuple(layers)
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = tuple(given[0])
    if not given:
        raise ValueError(f"{owner} needs at least one layer.")
    return tuple(from_config(Layer, layer, f"{owner}: item {i}") for i, layer in enumerate(given))

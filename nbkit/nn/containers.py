"""Layers made of layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from nbkit.backend import Buffer, Shape
from nbkit.base.arguments import from_config
from nbkit.nn.footprint import Footprint
from nbkit.nn.layer import Layer, ShapeError
from nbkit.nn.rearrange import add, join
from nbkit.nn.recording import Backward, Recording, chain

Visit = Callable[[Layer, Shape, Shape], None]


class _Container(Layer):
    def __init__(self, *layers: Layer, name: str | None = None) -> None:
        self.name = name
        self.layers = as_layers(type(self).__name__, layers)

    def _arguments(self) -> dict[str, Any]:
        return {"layers": self.layers, "name": self.name}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(*arguments["layers"], name=arguments.get("name"))

    def _children(self) -> dict[str, Layer]:
        return {str(index): layer for index, layer in enumerate(self.layers)}

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def output_shape(self, shape: Shape) -> Shape:
        return self._trace(shape, lambda *_: None)

    def _trace(self, shape: Shape, visit: Visit) -> Shape:
        result = self._trace_inside(shape, visit)
        visit(self, shape, result)
        return result

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        raise NotImplementedError

    def _combined(self, combine: Callable[[Footprint, Footprint], Footprint]) -> Footprint | None:
        parts = [layer._footprint() for layer in self.layers]
        known = [part for part in parts if part is not None]
        return functools.reduce(combine, known) if len(known) == len(parts) else None


class Sequential(_Container, init=False):
    """A chain of layers."""

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        for layer in self.layers:
            shape = layer._trace(shape, visit)
        return shape

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        backwards = []
        for layer in self.layers:
            x, backward = layer._record(recording, x)
            backwards.append(backward)
        return x, chain(backwards, [bool(layer.parameters()) for layer in self.layers])

    def _footprint(self) -> Footprint | None:
        return self._combined(Footprint.then)


class Residual(Sequential, init=False):
    """A chain of layers, plus its input."""

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        if (result := super()._trace_inside(shape, visit)) != shape:
            raise ShapeError(
                f"Residual adds its input to its output, but they have shapes {shape} and "
                f"{result}. End it with a layer that has {shape[-1]} channels, and keep the size."
            )
        return shape

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        inner, backward = super()._record(recording, x)
        y = add(recording.plan, inner, x)
        assert y is not None
        return y, lambda dy, wanted: add(
            recording.plan, backward(dy, wanted), dy if wanted else None
        )


class Parallel(_Container, init=False):
    """Branches that each get the input, with their outputs joined along the channels."""

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        results = [branch._trace(shape, visit) for branch in self.layers]
        if len({result[:-1] for result in results}) > 1:
            raise ShapeError(
                f"The branches of Parallel give the shapes {results}, which differ in more than "
                "their channels. Give them the same strides, and padding='same'."
            )
        return (*results[0][:-1], sum(result[-1] for result in results))

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        recorded = [branch._record(recording, x) for branch in self.layers]
        y, share = join(recording.plan, [output for output, _ in recorded])

        def backward(dy: Buffer, wanted: bool) -> Buffer | None:
            parts = [back(share(dy, index), wanted) for index, (_, back) in enumerate(recorded)]
            return (
                functools.reduce(functools.partial(add, recording.plan), parts) if wanted else None
            )

        return y, backward

    def _footprint(self) -> Footprint | None:
        return self._combined(Footprint.beside)


def as_layers(owner: str, layers: Iterable[Any]) -> tuple[Layer, ...]:
    given = tuple(layers)
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = tuple(given[0])
    if not given:
        raise ValueError(f"{owner} needs at least one layer.")
    return tuple(from_config(Layer, layer, f"{owner}: item {i}") for i, layer in enumerate(given))

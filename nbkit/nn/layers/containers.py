"""Layers made of layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from nbkit.backend import Buffer, Shape
from nbkit.base import checks
from nbkit.base.arguments import from_config
from nbkit.nn.layer import Layer, ShapeError
from nbkit.nn.layers.rearrange import add, add_branches, join, unchanged
from nbkit.nn.receptive_field import ReceptiveField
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
        options = {name: value for name, value in arguments.items() if name != "layers"}
        return cls(*arguments["layers"], **options)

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

    def _combined(
        self, combine: Callable[[ReceptiveField, ReceptiveField], ReceptiveField]
    ) -> ReceptiveField | None:
        parts = [layer._receptive_field() for layer in self.layers]
        known = [part for part in parts if part is not None]
        return functools.reduce(combine, known) if len(known) == len(parts) else None


class Sequential(_Container, init=False):
    """A chain of layers, as `torch.nn.Sequential`.

    Args:
        *layers: The layers, in order.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Sequential(nk.Conv(8, 3), nk.ReLU(), nk.Conv(1, 3)).output_shape((32, 32, 3))
        (32, 32, 1)
    """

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

    def _receptive_field(self) -> ReceptiveField | None:
        return self._combined(ReceptiveField.then)


class Residual(Sequential):
    """A chain of layers whose input is added to its output.

    Args:
        *layers: The chain.
        shortcut: A layer that the input passes through before it is added, such as `Upsample(2)`
            beside a chain that enlarges.
        zero_init: Start the chain's last layer with weights at zero, so that the untrained block
            returns its input. Deep models then train at higher rates.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Residual(nk.Conv(8, 3), nk.ReLU(), nk.Conv(3, 3)).output_shape((32, 32, 3))
        (32, 32, 3)
    """

    def __init__(
        self,
        *layers: Layer,
        shortcut: Layer | None = None,
        zero_init: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(*layers, name=name)
        self.shortcut = (
            None if shortcut is None else from_config(Layer, shortcut, "Residual: shortcut")
        )
        self.zero_init = checks.flag("Residual: zero_init", zero_init)

    def _arguments(self) -> dict[str, Any]:
        options = {"shortcut": self.shortcut, "zero_init": self.zero_init}
        given = {name: value for name, value in options.items() if value not in (None, False)}
        return {"layers": self.layers, **given, "name": self.name}

    def _children(self) -> dict[str, Layer]:
        shortcut = {} if self.shortcut is None else {"shortcut": self.shortcut}
        return super()._children() | shortcut

    def _initialize(self) -> None:
        if self.zero_init:
            zero_last_weights(self.layers)

    def _trace_inside(self, shape: Shape, visit: Visit) -> Shape:
        result = super()._trace_inside(shape, visit)
        added = shape if self.shortcut is None else self.shortcut._trace(shape, visit)
        if result != added:
            raise ShapeError(
                f"Residual adds its input to its output, but they have shapes {added} and "
                f"{result}. End it with a layer that has {added[-1]} channels, and keep the size."
            )
        return result

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        main = super()._record(recording, x)
        shortcut = unchanged(x) if self.shortcut is None else self.shortcut._record(recording, x)
        return add_branches(recording.plan, main, shortcut)

    def _receptive_field(self) -> ReceptiveField | None:
        main = super()._receptive_field()
        if main is None or self.shortcut is None:
            return main
        shortcut = self.shortcut._receptive_field()
        return None if shortcut is None else main.beside(shortcut)


class Parallel(_Container, init=False):
    """Branches that each get the input, with their outputs joined along the channels.

    Args:
        *layers: The branches, whose outputs must have the same height and width.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Parallel(nk.Conv(4, 1), nk.Conv(8, 3)).output_shape((32, 32, 3))
        (32, 32, 12)
    """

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

    def _receptive_field(self) -> ReceptiveField | None:
        return self._combined(ReceptiveField.beside)


def zero_last_weights(layers: Iterable[Layer]) -> None:
    """Set the parameters of the last layer that has any to zero."""
    weighted = [place.layer for layer in layers for place in layer._walk() if place.layer.params]
    for layer in weighted[-1:]:
        for parameter in layer.params.values():
            parameter.value = 0


def as_layers(owner: str, layers: Iterable[Any]) -> tuple[Layer, ...]:
    given = tuple(layers)
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = tuple(given[0])
    if not given:
        raise ValueError(f"{owner} needs at least one layer.")
    return tuple(from_config(Layer, layer, f"{owner}: item {i}") for i, layer in enumerate(given))

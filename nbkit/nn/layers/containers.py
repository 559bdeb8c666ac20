"""Layers made of layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import nbkit.functional as F
from nbkit.base import checks, code
from nbkit.base.arguments import from_config, to_json
from nbkit.graph.node import ShapeError
from nbkit.nn.layer import Layer
from nbkit.nn.layer_base import makes_weights
from nbkit.nn.module import Module


class _Container(Module):
    def __init__(self, *layers: Layer, name: str | None = None) -> None:
        self._is_initialized, self.name = True, name
        self.layers = as_layers(type(self).__name__, layers)

    def _assignable(self) -> list[str]:
        flags = ("shortcut", "skips", "residual", *["zero_init"] * (not self.built))
        return ["layers", "name", *(name for name in flags if name in vars(self))]

    def _settings(self) -> dict[str, Any]:
        """Return the arguments of the constructor that nbkit wrote."""
        return {"layers": self.layers, "name": self.name}

    def _arguments(self) -> dict[str, Any]:
        is_ours = code.is_ours(type(self).__init__) or vars(self)["_given"] is None
        return self._settings() if is_ours else super()._arguments()

    def config(self) -> dict[str, Any]:
        if not code.is_ours(type(self).forward):
            return super().config()
        return {"type": type(self).__name__, **to_json(self._settings())}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        if not code.is_ours(cls.forward):
            return super()._from_arguments(arguments)
        # The layers are described, so the constructor of a subclass is not needed to make them.
        base: Any = next(filter(code.is_ours, cls.__mro__))
        args, kwargs = base._as_call(arguments)
        base.__init__(self := cls.__new__(cls, *args, **kwargs), *args, **kwargs)
        vars(self)["_given"] = None
        return self

    def _listed(self) -> dict[str, Layer]:
        """Return the layers that the constructor was given, by their keys."""
        return {str(index): layer for index, layer in enumerate(self.layers)}

    def layers_by_key(self) -> dict[str, Layer]:
        listed = self._listed()  # A subclass with a forward of its own may have further layers.
        return listed | {
            k: v for k, v in super().layers_by_key().items() if v not in listed.values()
        }

    def _check_repeats(self) -> None:
        seen, stack = set[int](), list(self._listed().items())[::-1]
        while stack:
            path, layer = stack.pop()
            if id(layer) in seen and makes_weights(layer):
                raise ValueError(
                    f"The same {layer!r} is in the model twice, the second time at {path}. Make a "
                    "new layer for each place or, to share its weights, call it twice in the "
                    "forward of an nk.Module."
                )
            seen.add(id(layer))
            if isinstance(layer, _Container):
                stack += [(f"{path}.{key}", item) for key, item in layer._listed().items()][::-1]

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]


class Sequential(_Container, init=False):
    """A chain of layers, as `torch.nn.Sequential`.

    Args:
        *layers: The layers, in order.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Sequential(nk.Conv(8, 3), nk.ReLU(), nk.Conv(1, 3)).output_shape((32, 32, 3))
        (32, 32, 1)
    """

    def forward(self, x: Any) -> Any:
        return through(self.layers, x)


def through(layers: Iterable[Layer], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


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

    def _settings(self) -> dict[str, Any]:
        options = {"shortcut": self.shortcut, "zero_init": self.zero_init}
        given = {name: value for name, value in options.items() if value not in (None, False)}
        return {"layers": self.layers, **given, "name": self.name}

    def _listed(self) -> dict[str, Layer]:
        shortcut = {} if self.shortcut is None else {"shortcut": self.shortcut}
        return super()._listed() | shortcut

    def _initialize(self) -> None:
        if self.zero_init:
            zero_last_weights(self.layers)

    def forward(self, x: Any) -> Any:
        y = through(self.layers, x)
        added = x if self.shortcut is None else self.shortcut(x)
        if y.shape != added.shape:
            raise ShapeError(
                f"Residual adds its input to its output, but they have shapes {added.shape[1:]} "
                f"and {y.shape[1:]}. End it with a layer that has {added.shape[-1]} channels, and "
                "keep the size."
            )
        return y + added


class Parallel(_Container, init=False):
    """Branches that each get the input, with their outputs joined along the channels.

    Args:
        *layers: The branches, whose outputs must have the same sides.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Parallel(nk.Conv(4, 1), nk.Conv(8, 3)).output_shape((32, 32, 3))
        (32, 32, 12)
    """

    def forward(self, x: Any) -> Any:
        results = [branch(x) for branch in self.layers]
        if len({result.shape[:-1] for result in results}) > 1:
            raise ShapeError(
                f"The branches of Parallel give the shapes {[y.shape[1:] for y in results]}, which "
                "differ in more than their channels. Give them the same strides, and "
                "padding='same'."
            )
        return F.cat(results)


def zero_last_weights(layers: Iterable[Layer]) -> None:
    """Set the parameters of the last layer that has any to zero."""
    weighted = [
        place.layer for layer in layers for place in layer.walk_layers() if place.layer.params
    ]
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

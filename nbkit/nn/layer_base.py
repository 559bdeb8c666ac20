"""What every layer is made of: its weights, its place in a model, and the layers inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.base.arguments import Configurable, argument
from nbkit.nn.encoding import Encoding
from nbkit.nn.held_out_scores import HeldOutScores
from nbkit.nn.parameter import Parameter, as_numpy

MODES, VALUES, BYTES = OTHER_STATE = "nbkit:modes", "nbkit:values", "nbkit:bytes"
"""The keys, among a PyTorch module's weights, of the arrays that interop/torch/state.py makes."""

Uniform = Callable[[Shape], np.ndarray]
"""Gives seeded random numbers between -1 and 1."""


class Place(NamedTuple):
    """A layer in a model: its `state_dict` path, and the names it answers to, nearest first."""

    path: str
    layer: LayerBase
    names: tuple[str, ...]

    @property
    def kind(self) -> str:
        """The layer's class name."""
        return self.layer.shown_class_name()

    def key(self, parameter: str) -> str:
        return f"{self.path}.{parameter}" if self.path else parameter


class BuildRecord(NamedTuple):
    """Which call of `build` made a layer's weights."""

    call: str
    draws: range = range(0)
    """The numbers of the random arrays that they began as, if the seed was left at 0."""
    is_stored: bool = False
    """Whether they were then read from a file."""
    checksum: int = 0
    """Of the starting weights, if they were drawn."""
    by_forward: bool = True
    """Whether the model was built by calling it on one array, as it then can be again."""


class LayerBase(Configurable):
    """The part of `Layer` that tracing, building and the other packages work with.

    Its members share their namespace with the attributes of users' subclasses. So the internal ones
    have long names, and leave `children`, `encoding`, `kind` and their like to the user.
    """

    has_native_graph: ClassVar[bool] = True
    """Whether the model can be traced, which one that PyTorch runs cannot."""

    halo: ClassVar[int | None] = None
    """How many pixels away `forward` looks, if you know. It lets `predict` work in tiles."""

    name: str | None = argument(default=None, kw_only=True)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        self.unbuild()
        return self

    def unbuild(self) -> None:
        self.params: dict[str, Parameter] = {}
        self.untrained_params: dict[str, Parameter] = {}
        """Kept and saved like parameters, but by the layer and not by an optimizer."""
        self.input_shape: Shape | None = None
        self._is_unused = False
        """Whether the model that it is in was built without ever calling it."""
        self.image_encoding = Encoding()
        """Of the images that it was trained on, if it is a whole model."""
        self.scores_when_validated: HeldOutScores | None = None
        """Read them with `scores_of`, which checks that the model is still the same."""
        self.build_record: BuildRecord | None = None

    # What a kind of layer defines.

    def output_shape(self, shape: Shape) -> Shape:
        """Return the shape of one output, or raise for an input that does not fit.

        Args:
            shape: The shape of one input.

        Example:
            >>> nk.Conv(8, 3, stride=2).output_shape((32, 32, 3))
            (16, 16, 8)
        """
        return shape

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Any]:
        """Return each parameter's starting value. Write this in a layer that has weights.

        Args:
            shape: The shape of one input.
            uniform: A seeded function from a shape to random numbers in -1..1.

        Example:
            >>> class Gain(nk.Layer):
            ...     def make_params(self, shape, uniform):
            ...         return {"gain": 1 + 0.1 * uniform(shape[-1:])}
            >>> Gain().build((8, 8, 3)).params["gain"].value.shape
            (3,)
        """
        return {}

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the output for symbolic tensors."""
        raise NotImplementedError

    def make_untrained_params(self, shape: Shape) -> dict[str, Parameter]:
        return {}

    def _initialize(self) -> None:
        """Adjust the starting weights of the layers inside this one, once `build` has made them."""

    def layers_by_key(self) -> Mapping[str, LayerBase]:
        """Return the layers directly inside this one."""
        return {}

    def attribute_parameters(self) -> dict[str, Parameter]:
        """Return the parameters that the constructor made, which `build` leaves as they are."""
        return {}

    def _check_structure(self) -> None:
        """Raise if the layer was put together wrongly."""

    def _check_repeats(self) -> None:
        """Raise if the model's description would turn a shared layer into two."""

    def shown_class_name(self) -> str:
        """Return the class name that a `MultiOptimizer` and a summary know the layer by."""
        return type(self).__name__

    # What a whole model that PyTorch runs does differently.

    def for_user(self) -> Any:
        """Return the model, or the PyTorch module that it stands for."""
        return self

    def state_views(self) -> dict[str, np.ndarray]:
        """Return `state_dict` without copying it, and any `OTHER_STATE`. Do not write to them."""
        parameters = self.parameters().items()
        return {key: np.asarray(p.value.transpose(p.axes), p.dtype) for key, p in parameters}

    def held_user_types(self) -> list[Any]:
        """Return the user's classes in the model that are not those of its layers."""
        return []

    def fixed_parameter_types(self) -> dict[str, str]:
        """Return the type, such as "bfloat16", of each parameter without `requires_grad`."""
        return {}

    def bfloat16_keys(self) -> set[str]:
        """Return the keys of the weights that are bfloat16, and so held as the bits in a uint16."""
        return set()

    def stop_compiling(self) -> None:
        """Have a PyTorch module bypass `torch.compile`, which does not pay for a few steps."""

    # What every layer can do.

    @property
    def built(self) -> bool:
        """Whether the layer has its parameters."""
        return all(
            layer.input_shape is not None or layer._is_unused for _, layer, _ in self.walk_layers()
        )

    def built_input_shape(self) -> Shape:
        """Return the sample shape that the layer was built for, or raise if it has no weights."""
        if self.input_shape is None or not self.built:
            raise RuntimeError(
                f"This {type(self).__name__} has no weights yet. A Run trains its own copy of a "
                "model: use run.model for the trained one, or call build((h, w, c)) on this one."
            )
        return self.input_shape

    def sample_shape(self) -> Shape:
        """As `built_input_shape`, for a model that is to be given one image or vector."""
        if not (shape := self.built_input_shape()):
            raise ValueError(
                f"This {type(self).__name__} does not take one image or vector, so it cannot "
                "predict or be exported. Call it with all of its arguments, or call one of its "
                "parts, as in run.model.generator(noise)."
            )
        return shape

    def walk_layers(self, path: str = "", names: tuple[str, ...] = ()) -> Iterator[Place]:
        """Yield this layer and every layer inside it."""
        names = (self.name, *names) if self.name else names
        yield Place(path, self, names)
        for key, child in self.layers_by_key().items():
            inner, inherited = path, names
            for part in key.split("."):  # A child in a list has a key such as "blocks.0".
                inner = f"{inner}.{part}" if inner else part
                inherited = (*[part] * (not part.isdigit()), *[inner] * (inner != part), *inherited)
            yield from child.walk_layers(inner, inherited)

    def all_trained_params(self) -> list[Parameter]:
        """Return the `params` of this layer and of every layer inside it, each once."""
        layers = (place.layer for place in self.walk_layers())
        return list(dict.fromkeys(p for layer in layers for p in layer.params.values()))

    def parameters(self) -> dict[str, Parameter]:
        """Return every parameter and running statistic, under its key in `state_dict`.

        Example:
            >>> list(nk.Sequential(nk.Dense(2)).build((4,)).parameters())
            ['0.weight', '0.bias']
        """
        return {
            place.key(name): parameter
            for place in self.walk_layers()
            for name, parameter in (place.layer.params | place.layer.untrained_params).items()
        }

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return copies of the weights, with the keys and layouts of the same `torch.nn` model.

        Example:
            >>> nk.Conv(8, 5).build((32, 32, 3)).state_dict()["weight"].shape
            (8, 3, 5, 5)
        """
        self.built_input_shape()
        return {
            key: np.array(p.value.transpose(p.axes), p.dtype, order="C")
            for key, p in self.parameters().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the weights. If anything does not fit, nothing is changed.

        Args:
            state: Arrays or PyTorch tensors, with the keys and layouts of `state_dict`.

        Example:
            >>> model.build((16, 16, 3)).load_state_dict(run.model.state_dict())
        """
        self.built_input_shape()
        parameters = self.parameters()
        for key in state:
            if key not in parameters:
                raise KeyError(f"The model has no {key!r}. {checks.suggest(key, parameters)}")
        values = {}
        for key, parameter in parameters.items():
            if key not in state:
                raise KeyError(f"The state has no {key!r}. Is it from a different model?")
            values[key] = np.asarray(as_numpy(state[key]))
            if values[key].shape != (wanted := parameter.shape):
                raise ValueError(f"{key} should have shape {wanted}, but has {values[key].shape}.")
        for key, parameter in parameters.items():
            parameter.value.transpose(parameter.axes)[...] = values[key]
        for _, layer, _ in self.walk_layers():  # Equal weights are now meant to be so.
            layer.build_record = layer.build_record and layer.build_record._replace(draws=range(0))


def makes_weights(layer: LayerBase) -> bool:
    """Return whether a layer's class has its own `make_params`."""
    return type(layer).make_params is not LayerBase.make_params

"""The base of every layer and model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nbkit.backend import Array, Buffer, Device, Shape
from nbkit.base import checks, code, random
from nbkit.base.arguments import Configurable, argument
from nbkit.base.files import PathLike
from nbkit.nn import array_code, summary
from nbkit.nn.encoding import Encoding
from nbkit.nn.inference import predictor, restoring
from nbkit.nn.inference.restoring import Restored
from nbkit.nn.parameter import Parameter
from nbkit.nn.receptive_field import ReceptiveField
from nbkit.nn.recording import Backward, Recording

Uniform = Callable[[Shape], np.ndarray]
"""Gives seeded random numbers between -1 and 1."""


class ShapeError(ValueError):
    """An input that a layer cannot take."""


class Place(NamedTuple):
    """A layer in a model: its `state_dict` path, and the names it answers to, nearest first."""

    path: str
    layer: Layer
    names: tuple[str, ...]

    def key(self, parameter: str) -> str:
        return f"{self.path}.{parameter}" if self.path else parameter


class Layer(Configurable):
    """The base of every layer. For one of your own, write `forward` and `backward`.

    Add `make_params` if it has weights, and `output_shape` if it changes the shape. Shapes are
    those of one sample, (height, width, channels) or (features,); arrays are whole batches.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> class Double(nk.Layer):
        ...     def forward(self, x):
        ...         return 2 * x
        ...     def backward(self, x, dy):
        ...         return 2 * dy
        >>> Double().build((2,))([1.0, 2.0]).tolist()
        [2.0, 4.0]
    """

    halo: ClassVar[int | None] = None
    """How many pixels away `forward` looks, if you know. It lets `predict` work in tiles."""

    name: str | None = argument(default=None, kw_only=True)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        self._unbuild()
        return self

    def _unbuild(self) -> None:
        self.params: dict[str, Parameter] = {}
        self._statistics: dict[str, Parameter] = {}
        """Kept and saved like parameters, but by the layer and not by an optimizer."""
        self.input_shape: Shape | None = None
        self._encoding = Encoding()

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

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        """Add the forward pass to a plan. Return its output, and what adds the backward pass."""
        return array_code.record_layer(self, recording, x)

    def forward(self, x: Array) -> Array:
        """Return the output for a batch. Write this in a layer of your own.

        Args:
            x: The batch: a NumPy array, or a CuPy array on a GPU.

        Example:
            >>> class Square(nk.Layer):
            ...     def forward(self, x):
            ...         return x * x
            >>> Square().build((1,))([3.0]).tolist()
            [9.0]
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(self, x).")

    def backward(self, x: Array, dy: Array) -> Array:
        """Return the gradient of the input, and set each parameter's `grad`.

        Args:
            x: The batch that `forward` was given.
            dy: The gradient of the output.

        Example:
            >>> class Square(nk.Layer):
            ...     def forward(self, x):
            ...         return x * x
            ...     def backward(self, x, dy):
            ...         return 2 * x * dy
            >>> bool(nk.check_gradients(Square()))
            True
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method backward(self, x, dy).")

    def _make_statistics(self, shape: Shape) -> dict[str, Parameter]:
        return {}

    def _initialize(self) -> None:
        """Adjust the starting weights of the layers inside this one, once `build` has made them."""

    def _receptive_field(self) -> ReceptiveField | None:
        """None for a layer that takes only one size of image."""
        return array_code.receptive_field(self) if array_code.is_used_by(self) else ReceptiveField()

    def _children(self) -> dict[str, Layer]:
        return {}

    def _trace(self, shape: Shape, visit: Callable[[Layer, Shape, Shape], None]) -> Shape:
        """Call `visit(layer, input shape, output shape)` for every layer, innermost first."""
        result = self.output_shape(shape)
        visit(self, shape, result)
        return result

    # What every layer can do.

    def build(self, shape: Shape, seed: int = 0) -> Self:
        """Make the parameters, and return the layer. A run does this by itself.

        Args:
            shape: The shape of one input.
            seed: Decides the starting weights.

        Example:
            >>> nk.Dense(10).build((784,)).built
            True
        """
        sides = checks.sequence("build: shape", shape, "(32, 32, 3)")
        shape = tuple(checks.integer("build: each side", side, at_least=1) for side in sides)
        seed = checks.seed("build: seed", seed)
        return self._build(shape, seed)

    def _build(self, shape: Shape, seed: int | None) -> Self:
        """Make the parameters. With no seed, nbkit's own layers get zeros, to be overwritten."""
        places, seen = list(self._walk()), set[int]()
        for place in places:
            if id(place.layer) in seen and _has_weights(place):
                raise ValueError(
                    f"The same {place.layer!r} is in the model twice, the second time at "
                    f"{place.path}. Make a new layer for each place."
                )
            seen.add(id(place.layer))
        for place in places:
            place.layer._unbuild()
        self._trace(shape, lambda *_: None)  # So that a wrong shape leaves nothing half built.
        draws = itertools.count()

        def uniform(size: Shape) -> np.ndarray:
            count = int(np.prod(size))
            numbers = random.uniform(seed or 0, random.Purpose.WEIGHTS, next(draws), count)
            return 2 * numbers.reshape(size) - 1

        def zeros(size: Shape) -> np.ndarray:
            return np.zeros(size, np.float32)

        def make(layer: Layer, given: Shape, result: Shape) -> None:
            fill = zeros if seed is None and code.is_ours(type(layer)) else uniform
            layer.params = {
                name: value if isinstance(value, Parameter) else Parameter(value)
                for name, value in layer.make_params(given, fill).items()
            }
            layer._statistics, layer.input_shape = layer._make_statistics(given), given
            layer._initialize()

        self._trace(shape, make)
        return self

    @property
    def built(self) -> bool:
        """Whether the layer has its parameters."""
        return all(place.layer.input_shape is not None for place in self._walk())

    def _check_built(self) -> Shape:
        if self.input_shape is None or not self.built:
            raise RuntimeError(
                f"This {type(self).__name__} has no weights yet. A Run trains its own copy of a "
                "model: use run.model for the trained one, or call build((h, w, c)) on this one."
            )
        return self.input_shape

    def _walk(self, path: str = "", names: tuple[str, ...] = ()) -> Iterator[Place]:
        """This layer and all those inside it."""
        names = (self.name, *names) if self.name else names
        yield Place(path, self, names)
        for key, child in self._children().items():
            inherited = names if key.isdigit() else (key, *names)
            yield from child._walk(f"{path}.{key}" if path else key, inherited)

    def parameters(self) -> dict[str, Parameter]:
        """Return every parameter and running statistic, under its key in `state_dict`.

        Example:
            >>> list(nk.Sequential(nk.Dense(2)).build((4,)).parameters())
            ['0.weight', '0.bias']
        """
        return {
            place.key(name): parameter
            for place in self._walk()
            for name, parameter in (place.layer.params | place.layer._statistics).items()
        }

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return copies of the weights, with the keys and layouts of the same `torch.nn` model.

        Example:
            >>> nk.Conv(8, 5).build((32, 32, 3)).state_dict()["weight"].shape
            (8, 3, 5, 5)
        """
        self._check_built()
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
        self._check_built()
        parameters = self.parameters()
        for key in state:
            if key not in parameters:
                raise KeyError(f"The model has no {key!r}. {checks.suggest(key, parameters)}")
        values = {}
        for key, parameter in parameters.items():
            if key not in state:
                raise KeyError(f"The state has no {key!r}. Is it from a different model?")
            value = state[key].detach().cpu() if hasattr(state[key], "detach") else state[key]
            values[key] = np.asarray(value)
            wanted = parameter.value.transpose(parameter.axes).shape
            if values[key].shape != wanted:
                raise ValueError(f"{key} should have shape {wanted}, but has {values[key].shape}.")
        for key, parameter in parameters.items():
            parameter.value.transpose(parameter.axes)[...] = values[key]

    def __call__(self, batch: Any, *, device: str | Device = "auto") -> np.ndarray:
        """The output for a batch, or for one sample, exactly as the layers give it."""
        return predictor.forward(self, batch, device)

    def predict(
        self, image: Any, *, axes: str | None = None, device: str | Device = "auto"
    ) -> np.ndarray:
        """Return the output for one image, as a float32 array of (height, width, channels).

        A convolutional model takes any size. The result is not clipped. It is in the units in which
        `get_images` gives the training targets, or probabilities after training with a
        cross-entropy, and NaN where the image holds no data.

        Args:
            image: An array, a PIL image or a file.
            axes: What the image's axes are, as for `get_images`.
            device: Where to compute, as for `Run`.

        Example:
            >>> run.model.predict(np.zeros((50, 70, 3), np.uint8)).shape
            (50, 70, 3)
        """
        return predictor.predict(self, image, device, axes)

    def restore(
        self, source: Any, out: PathLike, *, axes: str | None = None, device: str | Device = "auto"
    ) -> Restored:
        """Predict many images, and write the results to a folder.

        Names, axes, calibration and transparency are kept, and the values are in the units of the
        training targets. The result lists the files that were `written`, `skipped` and `failed`.

        Args:
            source: Whatever `get_images` takes.
            out: The folder. Files that are there already are skipped.
            axes: What the files' axes are, as for `get_images`.
            device: Where to compute, as for `Run`.

        Example:
            >>> len(run.model.restore(images, "restored").written)
            2
        """
        return restoring.restore(self, source, out, device, axes)

    def summary(self, shape: Shape | None = None) -> summary.Summary:
        """Return a table of the layers, their output shapes and their parameters.

        Args:
            shape: The shape of one input. By default, the one that the model was built for.

        Example:
            >>> table = model.summary((64, 64, 3))
        """
        return summary.summarise(self, shape)

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def _has_weights(place: Place) -> bool:
    return type(place.layer).make_params is not Layer.make_params


def image_shape(layer: Layer, shape: Shape) -> tuple[int, int, int]:
    if len(shape) != 3:
        raise ShapeError(
            f"{layer!r} takes images shaped (height, width, channels), but gets {shape}."
        )
    return shape[0], shape[1], shape[2]

"""The base of layers and models that are written as a forward pass alone."""

from __future__ import annotations

import copy
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from nbkit.backend import Shape
from nbkit.base import checks, code
from nbkit.base.arguments import ALIASES, from_stored, to_json, to_stored
from nbkit.functional.tensor import node
from nbkit.graph.node import ShapeError, reshape
from nbkit.graph.trace import Term, current
from nbkit.nn import building
from nbkit.nn.layer import Layer
from nbkit.nn.parameter import Parameter
from nbkit.nn.tracing import Graph

_INTERNAL = frozenset([*vars(Layer()), "_given", "_is_initialized"]) - {"name"}


class Module(Layer):
    """The base of a layer or model of your own. Write `forward`, and its gradients follow.

    Layers, modules and `Parameter`s that are attributes, also in lists and dicts, are trained, and
    named as PyTorch names them. `forward` runs on symbolic tensors, and not at every step, so it
    must be a pure function, made of layers, operators and `nbkit.functional`.

    To share weights, call a layer twice or use its `weight`. Outside `forward`, layers take NumPy
    arrays and compute at once.

    Args:
        name: A label, under which a `MultiOptimizer` finds the module.

    Example:
        >>> class Gated(nk.Module):
        ...     def __init__(self, width):
        ...         super().__init__()
        ...         self.both, self.last = nk.Conv(2 * width, 3), nk.Conv(3, 1)
        ...     def forward(self, x):
        ...         value, gate = F.chunk(self.both(x), 2)
        ...         return x + self.last(value * F.sigmoid(gate))
        >>> nk.Run(Gated(8), data, nk.Adam()).fit(steps=5)
    """

    _decide_weights: ClassVar[tuple[str, ...]] = ()
    """The arguments that only `make_params` reads."""
    _held: ClassVar[tuple[str, ...]] = ()
    """The attributes that the constructor of one of nbkit's own modules assigns."""

    def forward(self, x: Any) -> Any:
        """Return the output for a batch: a tensor, or a tuple whose first item is the prediction.

        Args:
            x: A tensor of images (batch, height, width, channels), volumes (batch, depth, height,
                width, channels) or vectors (batch, features). A module that only other modules
                call may take any arguments.

        Example:
            >>> class Square(nk.Module):
            ...     def forward(self, x):
            ...         return x * x
            >>> Square().build((1,))([3.0]).tolist()
            [9.0]
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs a method forward(self, x). Without one, call only its "
            "parts, and train it with training_step=."
        )

    @property
    def training(self) -> bool:
        """True while `forward` is traced for training, and False for validation and prediction."""
        return (trace := current()) is not None and trace.training

    def add_loss(self, name: str, value: Any, weight: float = 1) -> None:
        """Add a term to the loss. Call it in `forward`.

        Args:
            name: The term is logged, without its weight, as "loss/<name>". Terms with one name are
                added up.
            value: A tensor with one element, such as the result of `F.mean`.
            weight: The number that the term is multiplied by, until `Run.set_loss` changes it.

        Example:
            >>> class Sparse(nk.Module):
            ...     def forward(self, x):
            ...         self.add_loss("sparsity", F.mean(F.abs(x)), weight=0.01)
            ...         return x
        """
        if not isinstance(name, str) or not name:
            raise TypeError(
                f"add_loss takes a name first, as in add_loss('kl', value), not {name!r}."
            )
        weight = checks.number("add_loss: weight", weight)
        if (trace := current()) is None:
            return
        if (term := node(value)).size != 1:
            raise ShapeError(
                f"add_loss needs one number for {name!r}, but got a tensor of shape {term.shape}. "
                "Take F.mean of it."
            )
        term = reshape(term, ())
        new, earlier = Term(term, term * weight, weight), trace.terms.get(name)
        trace.terms[name] = new.plus(earlier) if earlier else new

    def watch(self, name: str, value: Any) -> None:
        """Make `activations` return a value from inside `forward`. Training does not change.

        Args:
            name: Its key in the result of `activations`.
            value: A tensor.

        Example:
            >>> class Centre(nk.Module):
            ...     def forward(self, x):
            ...         self.watch("mean", mean := F.mean(x))
            ...         return x - mean
            >>> Centre().build((2,)).activations([1.0, 3.0])["mean"].tolist()
            2.0
        """
        if (trace := current()) is not None:
            trace.outputs.append((str(name), node(value)))

    def output_shape(self, shape: Shape) -> Shape:
        model = self
        if not self.built:
            building.complete(model := copy.deepcopy(self), tuple(shape), None)
        return Graph(model, (building.SAMPLES, *shape)).outputs[0].shape[1:]

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _attributes(self) -> dict[str, Any]:
        """Return what the user's code has assigned or, in nbkit's own modules, `_held`."""
        if not is_written_by_user(self):
            return {name: vars(self)[name] for name in self._held}
        return {name: value for name, value in vars(self).items() if name not in _INTERNAL}

    def layers_by_key(self) -> dict[str, Layer]:
        return {key: item for key, item in members(self._attributes()) if isinstance(item, Layer)}

    def attribute_parameters(self) -> dict[str, Parameter]:
        return {k: item for k, item in members(self._attributes()) if isinstance(item, Parameter)}

    def __setattr__(self, name: str, value: Any) -> None:
        is_taken = name in _INTERNAL or (name != "forward" and callable(getattr(Module, name, 0)))
        if not sys._getframe(1).f_code.co_filename.startswith(checks.PACKAGE):
            if is_taken:
                raise AttributeError(f"A Module uses the name {name!r} itself. Choose another.")
            self._check_takes_effect(name, value)
        if not is_taken and any(members({name: value})):
            self._check_initialized()
        super().__setattr__(name, value)

    def _assignable(self) -> list[str]:
        """Return the attributes of one of nbkit's own layers that a user may change."""
        return [*self._declared, *self._attributes()]

    def _check_takes_effect(self, name: str, value: Any) -> None:
        kind = type(self).__name__
        if name in self._decide_weights and self.params and value != vars(self)[name]:
            raise AttributeError(
                f"This {kind} has its weights already, so a new {name} would have no effect. Make "
                "a new layer, or assign before it is built."
            )
        if code.is_ours(type(self)) and name not in (known := self._assignable()):
            fix = checks.suggest(ALIASES.get(name, name), known)
            if name in ("requires_grad", "trainable"):
                fix = "Give it a group in a MultiOptimizer, and call run.freeze(group)."
            elif name in type(self).__signature__.parameters:
                fix = f"Make a new {kind}."
            raise AttributeError(f"Assigning to a {kind}'s {name} would have no effect. {fix}")

    def _check_initialized(self) -> None:
        if not self._is_initialized and is_written_by_user(self):
            raise TypeError(
                f"{type(self).__name__}.__init__ must call super().__init__() first, before it "
                "assigns any layer or parameter."
            )

    def _check_structure(self) -> None:
        self._check_initialized()
        for key, item in members(self._attributes(), lambda item: hasattr(item, "requires_grad_")):
            raise TypeError(
                f"{type(self).__name__}.{key} is PyTorch's {type(item).__name__}, which an "
                "nk.Module cannot train. Use nbkit's layers, nk.Parameter, or a NumPy array."
            )

    def config(self) -> dict[str, Any]:
        store = to_stored if is_written_by_user(self) else to_json
        return {"type": type(self).__name__, **store(self._arguments())}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        args, kwargs = cls._as_call(arguments)
        return cls(*args, **kwargs)

    @classmethod
    def _as_call(cls, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return stored arguments as the constructor takes them: by position, and by name."""
        given = {name: from_stored(Layer, value, name) for name, value in arguments.items()}
        named = {name: given.pop(name) for name in cls.__signature__.parameters if name in given}
        bound = inspect.BoundArguments(cls.__signature__, OrderedDict(named))
        return bound.args, bound.kwargs | given


def is_written_by_user(module: Module) -> bool:
    """Return whether `forward` is a user's or, in a class that only holds parts, is missing."""
    cls = type(module)
    return not code.is_ours(cls if cls.forward is Module.forward else cls.forward)


def members(
    values: Mapping[str, Any], is_wanted: Any = lambda item: isinstance(item, Layer | Parameter)
) -> Iterator[tuple[str, Any]]:
    """Yield the layers and parameters in a nesting of lists and dicts, with keys like "a.0"."""
    for key, value in values.items():
        if is_wanted(value):
            yield key, value
        elif isinstance(value, list | tuple | Mapping):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from members({f"{key}.{inner}": item for inner, item in items}, is_wanted)

"""The tensors that a `forward` works on, and the decorator that makes a function take them."""

from __future__ import annotations

import functools
import math
import numbers
import operator
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, ParamSpec

import numpy as np

from nbkit.backend import Plan, Shape, get_device
from nbkit.backend.elementwise import Function
from nbkit.base import checks
from nbkit.functional import operators
from nbkit.graph import primitives
from nbkit.graph.lowering import lower
from nbkit.graph.node import Node, apply, composite, constant, reshape
from nbkit.graph.trace import Trace, current

P = ParamSpec("P")
_METHODS: dict[str, Callable[..., Any]] = {}
_LOOK = "To see a value, call self.watch(name, tensor) in forward, and then model.activations(x)."


def node(value: Any) -> Node:
    """Return the node for a tensor, a parameter, an array or a number."""
    if isinstance(value, Node):
        return value
    if isinstance(value, Operand):
        return value.__node__()
    if isinstance(value, numbers.Real | np.ndarray | np.generic | list):
        # As a comparison, a boolean array is still known for a mask.
        return constant(value) > 0 if np.asarray(value).dtype == bool else constant(value)
    fix = "Take one of them, as in output[0]." if isinstance(value, tuple) else ""
    if type(value).__module__.startswith("torch"):
        raise TypeError(
            "nbkit's layers and functions cannot take PyTorch's tensors. Give a constant as a "
            "NumPy array, a weight as nk.Parameter, and random numbers as F.randn. A PyTorch "
            "module needs torch.nn.functional."
        )
    raise TypeError(
        f"A tensor, an array or a number is needed, not a {type(value).__name__}. {fix}"
    )


class FromParameter(np.ndarray):
    """An array that was computed from a parameter outside a `forward`, and so is not trained."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(FromParameter)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _has_parameter(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_has_parameter, values))
    return isinstance(values, Operand | FromParameter)


def traced(function: Callable[P, Any]) -> Callable[P, Any]:
    """Make a function that returns nodes return tensors or, outside a `forward`, arrays."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        is_eager, trace = current() is None, current() or Trace()
        with trace.active():
            result = function(*args, **kwargs)
            nodes = list(map(node, result if isinstance(result, tuple) else [result]))
        values = _evaluate(nodes, trace) if is_eager else list(map(Tensor, nodes))
        if is_eager and _has_parameter([args, *kwargs.values()]):
            values = [value.view(FromParameter) for value in values]
        return tuple(values) if isinstance(result, tuple) else values[0]

    return wrapper


def method(function: Callable[P, Any]) -> Callable[P, Any]:
    """As `traced`, for a function that is also a method of its first argument."""
    return _METHODS.setdefault(function.__name__, traced(function))


def _evaluate(nodes: list[Node], trace: Trace) -> list[Any]:
    plan, device = Plan(), get_device("cpu")
    key = plan.constant(np.array([secrets.randbits(24), secrets.randbits(24)]))
    results = [plan.buffer(result.shape) for result in nodes]
    lower(plan, zip(nodes, results, strict=True), {trace.key: key})
    plan.compile(device, keep=tuple(results)).run()
    return [device.download(result.array) for result in results]


def _binary(function: Callable[[Node, Node], Node], swapped: bool = False) -> Callable[..., Any]:
    return traced(lambda a, b: function(*map(node, (b, a) if swapped else (a, b))))


def _both_ways(function: Callable[[Node, Node], Node]) -> list[Callable[..., Any]]:
    return [_binary(function), _binary(function, swapped=True)]


def _of(function: Function) -> Callable[[Node, Node], Node]:
    return functools.partial(apply, function)


_UFUNCS = {
    "add": ("__add__", "__radd__"),
    "subtract": ("__sub__", "__rsub__"),
    "multiply": ("__mul__", "__rmul__"),
    "divide": ("__truediv__", "__rtruediv__"),
    "power": ("__pow__", "__rpow__"),
    "matmul": ("__matmul__", "__rmatmul__"),
    "less": ("__lt__", "__gt__"),
    "greater": ("__gt__", "__lt__"),
    "less_equal": ("__le__", "__ge__"),
    "greater_equal": ("__ge__", "__le__"),
    "equal": ("__eq__", "__eq__"),
    "not_equal": ("__ne__", "__ne__"),
}
"""What NumPy calls for an operator with an array on its left."""


def _refuse(library: str, function: Any, more: str = "") -> NoReturn:
    name = getattr(function, "__name__", str(function))
    name = {"concatenate": "cat", "absolute": "abs", "clip": "clamp"}.get(name, name)
    fix = f"F.{name}" if name in (*_METHODS, "cat", "where") else "its functions"
    raise TypeError(
        f"{library}'s {getattr(function, '__name__', name)} cannot take an nbkit tensor, which has "
        f"no values while forward is traced. Import nbkit.functional as F, and use {fix}. Code on "
        f"NumPy arrays goes in an nk.Layer, with its own backward.{more}"
    )


class Operand:
    """The operators and methods that tensors and parameters share."""

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.__node__().shape

    def __node__(self) -> Node:
        raise NotImplementedError

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operators.power)
    __matmul__, __rmatmul__ = _both_ways(operators.matmul)
    __lt__, __gt__ = _both_ways(_of(Function.LESS))
    __le__, __ge__ = _both_ways(_of(Function.LESS_EQUAL))
    __and__, __rand__ = _both_ways(_of(Function.MINIMUM))
    __or__, __ror__ = _both_ways(_of(Function.MAXIMUM))
    __neg__ = traced(lambda x: -node(x))
    __pos__ = traced(lambda x: x)
    __invert__ = traced(lambda x: 1 - node(x))
    __abs__ = traced(lambda x: apply(Function.ABS, node(x)))

    @traced
    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        parts = tuple(node(part) if isinstance(part, Operand) else part for part in parts)
        if any(isinstance(part, Node) and is_mask(part) for part in parts):
            raise IndexError(
                "A mask cannot index a tensor, as the result's shape would depend on the values. "
                "Multiply by the mask, or use F.where(mask, a, b)."
            )
        return operators.index(node(self), parts)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("A tensor cannot be changed. Make a new one with F.where or F.cat.")

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(_METHODS[name], self)
        if name == "T":
            return self.permute(*reversed(range(len(self.shape))))
        if name == "ndim":
            return len(self.shape)
        if name.startswith("_"):
            raise AttributeError(name)
        hint = _LOOK if name in ("item", "numpy", "tolist") else OTHER_NAMES.get(name)
        raise AttributeError(
            f"{type(self).__name__} has no {name!r}. {hint or checks.suggest(name, _METHODS)}"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *inputs: Any, **options: Any) -> Any:
        if ufunc.__name__ not in _UFUNCS or how != "__call__" or options:
            _refuse("NumPy", ufunc)
        is_right = inputs[0] is not self
        return getattr(self, _UFUNCS[ufunc.__name__][is_right])(inputs[not is_right])

    def __array_function__(self, function: Any, *details: Any) -> NoReturn:
        _refuse("NumPy", function)

    @classmethod
    def __torch_function__(cls, function: Any, *details: Any, **options: Any) -> NoReturn:
        _refuse("PyTorch", function)


def is_mask(x: Node, is_part: Callable[[Node], bool] | None = None) -> bool:
    """Return whether a node is a comparison, or made of masks with &, |, ~, * and views.

    `is_part` replaces this test for the nodes that it is made of.
    """
    is_part = is_part or is_mask
    match x.op:
        case Function.LESS | Function.LESS_EQUAL | Function.EQUAL:
            return True
        case "constant":  # A comparison of single numbers is computed at once.
            return "mask" in x.attrs
        case Function.SUBTRACT:
            return x.inputs[0].attrs.get("value") == 1 and is_part(x.inputs[1])
        case Function.MINIMUM | Function.MAXIMUM | Function.MULTIPLY:
            return all(map(is_part, x.inputs))
        case "reshape" | "permute" | "expand" | "select" | "place" | "detach":
            return all(map(is_part, x.inputs))
    return False


OTHER_NAMES = {
    "square": "Use x**2.",
    "zeros_like": "Use np.zeros(x.shape), or just 0.",
    "ones_like": "Use np.ones(x.shape), or just 1.",
    **dict.fromkeys(["repeat", "expand", "expand_as"], "Add np.zeros(shape), which broadcasts."),
    "view": "Use reshape.",
    "backward": "Return the loss, and the run computes its gradients.",
    **dict.fromkeys(
        ["requires_grad_", "grad"],
        "A gradient inside a step, as for a gradient penalty, needs a PyTorch module.",
    ),
    "device": "Leave it out: a tensor is on the run's device.",
    **dict.fromkeys(["arange", "eye", "zeros", "ones", "linspace"], "Use NumPy's, for a constant."),
    "size": "Use shape.",
    "max": "Use amax, or F.maximum.",
    "min": "Use amin, or F.minimum.",
    **dict.fromkeys(["float", "long", "to", "astype"], "Leave it out: every tensor is float32."),
}


class Tensor(Operand):
    """What a `forward` gets in place of a batch: a float32 tensor with a `shape`, but no values.

    It has Python's operators and indexing. A comparison gives 1 or 0. Most functions of
    `nbkit.functional` are also its methods, and so are `flatten`, `unsqueeze`, `squeeze`,
    `transpose` and `pow`.

    Example:
        >>> class Centre(nk.Module):
        ...     def forward(self, x):
        ...         return x - x.mean(dim=(1, 2), keepdim=True)
    """

    def __init__(self, source: Node) -> None:
        is_detached = (trace := current()) is not None and trace.detaches
        self._source = composite("detach", source, source) if is_detached else source

    def __node__(self) -> Node:
        return self._source

    def __eq__(self, other: Any) -> Any:
        return other is not None and _binary(_of(Function.EQUAL))(self, other)

    def __ne__(self, other: Any) -> Any:
        return other is None or (self == other) == 0

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A tensor cannot decide an if or a while: forward is traced once, before there are "
            "any values. Use F.where(condition, a, b), and & and | to join conditions. An if on "
            "shapes or on self.training is fine."
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            "A tensor is no Python number: forward is traced once, before there are any values. "
            f"Use the functions of nbkit.functional, such as F.exp. {_LOOK}"
        )

    __int__ = __index__ = __float__

    def __array__(self, *details: Any, **options: Any) -> NoReturn:
        _refuse("NumPy", np.array, " To index an array with a tensor, use F.as_tensor(array).")

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the graph behind when a model that kept a tensor is copied or sent."""
        return Tensor, (Node("placeholder", (), self.shape),)

    def __repr__(self) -> str:
        return f"<Tensor {self.shape}, with no values yet. {_LOOK}>"


@method
def pow(x: Any, exponent: Any) -> Any:
    return x**exponent


@method
def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    first, last = (operators.axis_of(node(x), dim) for dim in (start_dim, end_dim))
    merged = math.prod(x.shape[first : last + 1])
    return reshape(node(x), (*x.shape[:first], merged, *x.shape[last + 1 :]))


@method
def unsqueeze(x: Any, dim: int) -> Any:
    axis = operators.axis_of(node(x[None]), dim)
    return reshape(node(x), (*x.shape[:axis], 1, *x.shape[axis:]))


@method
def squeeze(x: Any, dim: int) -> Any:
    axis = operators.axis_of(node(x), dim)
    return x if x.shape[axis] > 1 else reshape(node(x), x.shape[:axis] + x.shape[axis + 1 :])


@method
def transpose(x: Any, dim0: int, dim1: int) -> Any:
    a, b = (operators.axis_of(node(x), dim) for dim in (dim0, dim1))
    return primitives.permute(node(x), [{a: b, b: a}.get(i, i) for i in range(len(x.shape))])

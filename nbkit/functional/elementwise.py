"""Functions that treat each element alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbkit.backend.elementwise import Function
from nbkit.base import checks
from nbkit.functional.tensor import method, node, traced
from nbkit.graph.node import apply, composite
from nbkit.graph.trace import Trace, current


@method
def exp(x: Any) -> Any:
    """Return e to the power of each element.

    Args:
        x: A tensor.

    Example:
        >>> F.exp([0.0]).tolist()
        [1.0]
    """
    return apply(Function.EXP, node(x))


@method
def log(x: Any) -> Any:
    """Return the natural logarithm.

    Args:
        x: A tensor.

    Example:
        >>> F.log([1.0]).tolist()
        [0.0]
    """
    return apply(Function.LOG, node(x))


@method
def sqrt(x: Any) -> Any:
    """Return the square root.

    Args:
        x: A tensor.

    Example:
        >>> F.sqrt([9.0]).tolist()
        [3.0]
    """
    return apply(Function.SQRT, node(x))


@method
def abs(x: Any) -> Any:
    """Return the absolute value.

    Args:
        x: A tensor.

    Example:
        >>> F.abs([-2.0]).tolist()
        [2.0]
    """
    return apply(Function.ABS, node(x))


@method
def sin(x: Any) -> Any:
    """Return the sine, which is exact to 1e-6 for angles up to 10,000.

    Args:
        x: A tensor.

    Example:
        >>> F.sin([0.0]).tolist()
        [0.0]
    """
    return apply(Function.SIN, node(x))


@method
def cos(x: Any) -> Any:
    """Return the cosine, which is exact to 1e-6 for angles up to 10,000.

    Args:
        x: A tensor.

    Example:
        >>> F.cos([1.0]).tolist()
        [0.540...]
    """
    return apply(Function.COS, node(x))


@method
def round(x: Any) -> Any:
    """Return the nearest whole number, and the even one on a tie. It has no gradient.

    Args:
        x: A tensor.

    Example:
        >>> F.round([0.5, 1.7]).tolist()
        [0.0, 2.0]
    """
    return apply(Function.ROUND, node(x))


@method
def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Return `x`, limited to a range.

    Args:
        x: A tensor.
        min, max: The limits, or None for none.

    Example:
        >>> F.clamp([-1.0, 0.5, 2.0], 0, 1).tolist()
        [0.0, 0.5, 1.0]
    """
    x = node(x)
    if min is not None:
        x = apply(Function.WHERE, x < node(min), node(min), x)
    return x if max is None else apply(Function.WHERE, x > node(max), node(max), x)


@method
def minimum(a: Any, b: Any) -> Any:
    """Return the smaller of each pair of elements.

    Args:
        a, b: Tensors or numbers, which are broadcast.

    Example:
        >>> F.minimum([1.0, 3.0], 2).tolist()
        [1.0, 2.0]
    """
    return apply(Function.MINIMUM, node(a), node(b))


@method
def maximum(a: Any, b: Any) -> Any:
    """Return the larger of each pair of elements.

    Args:
        a, b: Tensors or numbers, which are broadcast.

    Example:
        >>> F.maximum([1.0, 3.0], 2).tolist()
        [2.0, 3.0]
    """
    return apply(Function.MAXIMUM, node(a), node(b))


@traced
def where(condition: Any, a: Any, b: Any) -> Any:
    """Return `a` where a condition holds, and `b` elsewhere. Both are computed.

    Args:
        condition: A comparison, or any tensor, which holds where it is not 0.
        a, b: Tensors or numbers. All three are broadcast.

    Example:
        >>> F.where([1, 0], 5, [7, 8]).tolist()
        [5.0, 8.0]
    """
    return apply(Function.WHERE, node(condition), node(a), node(b))


@method
def relu(x: Any) -> Any:
    """Return `max(x, 0)`.

    Args:
        x: A tensor.

    Example:
        >>> F.relu([-1.0, 2.0]).tolist() == [0, 2]
        True
    """
    return leaky_relu(x, 0.0)


@method
def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """Return `x if x > 0 else negative_slope * x`.

    Args:
        x: A tensor.
        negative_slope: A number. For a trained slope, use `where`.

    Example:
        >>> F.leaky_relu([-1.0, 2.0], 0.5).tolist()
        [-0.5, 2.0]
    """
    x, slope = node(x), checks.number("leaky_relu: negative_slope", negative_slope)
    if slope < 0:  # The quick gradient tells the two sides apart by the output's sign.
        return apply(Function.WHERE, x > 0, x, x * slope)
    return apply(Function.LEAKY, x, slope)


@method
def gelu(x: Any) -> Any:
    """Return `x` times the standard normal distribution function at `x`.

    Args:
        x: A tensor.

    Example:
        >>> F.gelu([0.0, 10.0]).tolist()
        [0.0, 10.0]
    """
    x = node(x)
    return composite("gelu", x * apply(Function.NORMAL_CDF, x), x)


@method
def silu(x: Any) -> Any:
    """Return `x * sigmoid(x)`.

    Args:
        x: A tensor.

    Example:
        >>> F.silu([0.0, 30.0]).tolist()
        [0.0, 30.0]
    """
    x = node(x)
    return composite("silu", x * apply(Function.SIGMOID, x), x)


@method
def sigmoid(x: Any) -> Any:
    """Return `1 / (1 + exp(-x))`.

    Args:
        x: A tensor.

    Example:
        >>> F.sigmoid([0.0]).tolist()
        [0.5]
    """
    return apply(Function.SIGMOID, node(x))


@method
def tanh(x: Any) -> Any:
    """Return the hyperbolic tangent.

    Args:
        x: A tensor.

    Example:
        >>> F.tanh([0.0, 20.0]).tolist()
        [0.0, 1.0]
    """
    return apply(Function.TANH, node(x))


@method
def softplus(x: Any) -> Any:
    """Return `log(1 + exp(x))`, without overflow.

    Args:
        x: A tensor.

    Example:
        >>> F.softplus([100.0]).tolist()
        [100.0]
    """
    return apply(Function.SOFTPLUS, node(x))


@method
def detach(x: Any) -> Any:
    """Return the same values, through which no gradient flows.

    Args:
        x: A tensor.

    Example:
        >>> F.detach([1.0]).tolist()
        [1.0]
    """
    x = node(x)
    return composite("detach", x, x)


@contextmanager
def no_grad() -> Iterator[None]:
    """Let no gradient flow through what is computed in this context, as if all were detached.

    As in PyTorch, `BatchNorm` still updates its running statistics. `add_loss` adds nothing.

    Example:
        >>> def critic(model, batch):
        ...     with F.no_grad():
        ...         fake = model.generator(F.randn(16, 8))
        ...     return F.mean(model.critic(fake)) - F.mean(model.critic(batch[0]))
    """
    trace = current() or Trace()
    before = trace.detaches, trace.terms
    trace.detaches, trace.terms = True, {}
    try:
        yield
    finally:
        trace.detaches, trace.terms = before


@traced
def as_tensor(array: Any) -> Any:
    """Return an array as a constant tensor, which another tensor can index.

    Args:
        array: A NumPy array, or a list of numbers.

    Example:
        >>> def noise_levels(steps):
        ...     return F.as_tensor(np.linspace(0, 1, 1000))[steps]
    """
    return array

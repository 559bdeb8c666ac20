"""Functions of tensors, for a `Module`'s `forward` and for losses. Import it as `F`.

They have PyTorch's names and arguments. Images are (batch, height, width, channels), and volumes
(batch, depth, height, width, channels), so the channels are `dim=-1`. Weights have PyTorch's
layouts. Outside a `forward` the functions take NumPy arrays, and compute their results at once.
"""

from typing import Any

from nbkit.functional.attention import scaled_dot_product_attention
from nbkit.functional.elementwise import (
    abs,
    as_tensor,
    clamp,
    cos,
    detach,
    exp,
    gelu,
    leaky_relu,
    log,
    maximum,
    minimum,
    no_grad,
    relu,
    round,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from nbkit.functional.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    mse_loss,
    one_hot,
)
from nbkit.functional.products import (
    conv2d,
    conv3d,
    conv_transpose2d,
    conv_transpose3d,
    embedding,
    linear,
    matmul,
)
from nbkit.functional.random import rand, rand_like, randint, randn, randn_like
from nbkit.functional.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    log_softmax,
    mean,
    normalize,
    softmax,
    sum,
)
from nbkit.functional.resampling import avg_pool2d, avg_pool3d, interpolate, max_pool2d, max_pool3d
from nbkit.functional.shapes import cat, chunk, pad, permute, reshape
from nbkit.functional.tensor import Tensor

__all__ = [
    "Tensor",
    "abs",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "as_tensor",
    "avg_pool2d",
    "avg_pool3d",
    "binary_cross_entropy_with_logits",
    "cat",
    "chunk",
    "clamp",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cos",
    "cross_entropy",
    "detach",
    "embedding",
    "exp",
    "gelu",
    "interpolate",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "minimum",
    "mse_loss",
    "no_grad",
    "normalize",
    "one_hot",
    "pad",
    "permute",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "relu",
    "reshape",
    "round",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "sum",
    "tanh",
    "where",
]


def __getattr__(name: str) -> Any:
    from nbkit.base.checks import suggest
    from nbkit.functional.tensor import OTHER_NAMES

    hint = OTHER_NAMES.get(name) or suggest(name, __all__)
    raise AttributeError(f"nbkit.functional has no {name!r}. {hint}")

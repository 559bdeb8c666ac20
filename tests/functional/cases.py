"""An expression for each function of `nbkit.functional`, with the shapes of its arguments."""

import functools

import numpy as np

import nbkit.functional
from nbkit.backend import get_device
from tests.support.harness import Bench

IMAGES, VOLUMES, ODD = (2, 7, 9, 4), (2, 3, 5, 6, 4), (3, 5, 19)


def _unary(*names):
    return {name: (lambda F, x, name=name: getattr(F, name)(3 * x), ODD) for name in names}


def _quantized(F, x, table):
    distances = F.sum((x[..., None, :] - table) ** 2, -1)
    return F.embedding(F.argmin(distances), table)


def _attention(F, q, k, v):
    return F.softmax(F.matmul(q, k.transpose(-1, -2)) / 2) @ v


SMOOTH = {
    **_unary("exp", "abs", "sin", "cos", "relu", "gelu", "silu", "sigmoid", "tanh", "softplus"),
    "log and sqrt": (lambda F, x: F.log(x * x + 0.01) + F.sqrt(F.abs(x) + 0.01), ODD),
    "leaky_relu": (lambda F, x: F.leaky_relu(x, 0.2) * F.leaky_relu(x + 1, -0.5), ODD),
    "broadcasts": (lambda F, a, b, c: (a - b) * c / (2 + b * b) + 1 - -c, ODD, (5, 1), (3, 1, 19)),
    "one number": (lambda F, a, b: a * b + 2 / (b * b + 1), ODD, ()),
    "powers": (lambda F, x: x**3 + (x * x + 1) ** -2 + (x * x + 1) ** 0.3 + 2**x + x**5, ODD),
    "a trained power": (lambda F, a, b: (a * a + 0.5) ** b, ODD, (19,)),
    "clamp": (lambda F, x: F.clamp(x, -0.5, 0.7) + F.clamp(x, min=0.1), ODD),
    "minimum and maximum": (lambda F, a, b: F.minimum(a, b) * F.maximum(b, -a), ODD, (19,)),
    "where": (lambda F, a, b: F.where((a > b) & (a <= 1) | ~(b >= -1), a * b, b), ODD, (5, 1)),
    "round": (lambda F, x: F.round(4 * x) * x + (F.round(x) == 1) * x + (x != 0) * x, ODD),
    "sum": (lambda F, x: F.sum(x, (0, 2), True) * F.sum(x, 1)[:, None] + F.sum(x), ODD),
    "long sums": (lambda F, x: F.mean(x * x, (0, 1)) + F.mean(x * x), (70, 61, 5)),
    "sums of long rows": (lambda F, x: F.mean(x * x, -1), (3, 9001)),
    "amax and amin": (lambda F, x: F.amax(x, -1, True) * F.amin(x, (0, 1)) + F.amax(x), ODD),
    "argmax": (lambda F, x: F.argmax(x, 1, True) * x + F.argmin(x)[..., None], ODD),
    "softmax": (lambda F, x: F.softmax(5 * x) + F.softmax(x, dim=0), ODD),
    "log_softmax": (lambda F, x: F.log_softmax(50 * x, dim=1), ODD),
    "reshape": (lambda F, x: F.reshape(F.permute(x, (2, 0, 1)), (19, -1)).T.flatten(), ODD),
    "slices": (lambda F, x: x[1:, ::2, 3:-2:3] * x[0, -1, :5] + x[..., None, 2][:2, :3], ODD),
    "overlapping slices": (lambda F, x: (x[:, 1:] - x[:, :-1]).unsqueeze(0).squeeze(0), ODD),
    "a list of indices": (lambda F, x: x[:, [4, 0, 0, -2]], ODD),
    "cat": (lambda F, a, b: F.cat([F.cat([a, b * b, a]), F.cat([b, a, a])], dim=1), ODD, (3, 5, 2)),
    "chunk": (lambda F, x: F.chunk(x, 3)[0] * F.chunk(x, 3)[1][..., :1], ODD),
    "pad": (lambda F, x: F.pad(x, (1, 2, -1, 3), value=0.5), IMAGES),
    "pad the channels": (lambda F, x: F.pad(x, (2, 0)), IMAGES),
    **{
        mode: (lambda F, x, mode=mode: F.pad(x, (3, 1, 0, 2), mode), IMAGES)
        for mode in ("reflect", "replicate", "circular")
    },
    "conv2d": (
        lambda F, x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2)),
        *(IMAGES, (5, 4, 2, 3), (5,)),
    ),
    "same padding": (lambda F, x, w: F.conv2d(x, w, padding="same"), IMAGES, (3, 4, 3, 5)),
    "groups": (lambda F, x, w: F.conv2d(x, w, padding=1, groups=2), IMAGES, (6, 2, 3, 3)),
    "depthwise": (
        lambda F, x, w, b: F.relu(F.conv2d(x, w, b, 2, 2, groups=19)),
        *((2, 7, 9, 19), (19, 1, 5, 3), (19,)),
    ),
    "conv_transpose2d": (
        lambda F, x, w, b: F.conv_transpose2d(x, w, b, (2, 3), 1, (1, 2), 2),
        *(IMAGES, (4, 3, 3, 4), (6,)),
    ),
    "tied convolutions": (
        lambda F, x, w: F.conv_transpose2d(F.tanh(F.conv2d(x, w / 6, stride=2)), w, stride=2),
        *(IMAGES, (5, 4, 3, 3)),
    ),
    "linear": (lambda F, x, w, b: F.linear(x, w, b) @ w, ODD, (6, 19), (6,)),
    "matmul": (lambda F, a, b, v: F.matmul(a, b) @ v, (2, 1, 5, 7), (3, 7, 18), (18,)),
    "attention": (_attention, (2, 6, 4), (2, 9, 4), (2, 9, 3)),
    "fused attention": (
        lambda F, q, k, v, mask: F.scaled_dot_product_attention(q, k, v, 2 * mask),
        *((2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6), (3, 5, 7)),
    ),
    "embedding": (_quantized, IMAGES, (11, 4)),
    "normalize": (lambda F, x: F.normalize(x, dim=1) * F.normalize(x, dim=-1), ODD),
    "mse and l1": (
        lambda F, a, b: F.mse_loss(a, b) * F.l1_loss(a, b, reduction="none") + F.l1_loss(a, b),
        *(ODD, ODD),
    ),
    "binary cross-entropy": (
        lambda F, x, y: F.binary_cross_entropy_with_logits(9 * x, F.sigmoid(y), reduction="sum"),
        *(ODD, ODD),
    ),
    "cross-entropy": (
        lambda F, x, y: (
            F.cross_entropy(9 * x, F.argmax(y[:, :3]), ignore_index=1)
            * F.cross_entropy(x, F.softmax(y), reduction="none")
        ),
        *((12, 7), (12, 7)),
    ),
    "one_hot": (lambda F, x: F.one_hot(F.argmax(x), 19) * x, ODD),
    "max_pool2d": (lambda F, x: F.max_pool2d(F.max_pool2d(x, (3, 2), 1, 1), 2), IMAGES),
    "avg_pool2d": (lambda F, x: F.avg_pool2d(F.avg_pool2d(x, 3, 1, 1), (2, 3)), IMAGES),
    "nearest": (lambda F, x: F.interpolate(F.interpolate(x, scale_factor=2), (9, 25)), IMAGES),
    "bilinear": (lambda F, x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGES),
    "corners": (lambda F, x: F.interpolate(x, (4, 13), None, "bilinear", True), IMAGES),
    "conv3d": (
        lambda F, x, w, b: F.conv3d(F.pad(x, (1, 0, 0, 2, 1, 1), "replicate"), w, b, (1, 2, 1), 1),
        *(VOLUMES, (5, 4, 3, 2, 3), (5,)),
    ),
    "conv_transpose3d": (
        lambda F, x, w: F.conv_transpose3d(x, w, None, (1, 2, 3), (0, 1, 1), (0, 1, 2), 2),
        *(VOLUMES, (4, 3, 2, 3, 4)),
    ),
    "pools of volumes": (
        lambda F, x: F.avg_pool3d(F.max_pool3d(x, (2, 3, 2), 1, 1), (1, 2, 3)),
        VOLUMES,
    ),
    "trilinear": (lambda F, x: F.interpolate(x, None, (2.0, 1.0, 0.7), "trilinear"), VOLUMES),
}
"""Those whose gradient is the slope of their output, which finite differences can measure."""

CASES = SMOOTH | {
    "detach": (lambda F, x: x * F.detach(x) + x + (F.round(x) - x).detach(), ODD),
    "ties": (lambda F, x: F.amax(y := x + (F.round(x) - x).detach(), 1, True) + y.clamp(0, 1), ODD),
    "equal operands": (lambda F, x: F.maximum(x, x * 1.0) + F.minimum(x, F.detach(x)), ODD),
}


def arguments(shapes, rng):
    return [np.asarray(rng.standard_normal(shape), np.float32).astype(float) for shape in shapes]


def run_all(device, rng):
    """Computes each case and its gradients, for checks that only watch the kernels."""
    for function, *shapes in CASES.values():
        arrays, function = arguments(shapes, rng), functools.partial(function, nbkit.functional)
        (y,) = Bench(get_device("reference")).function(function, arrays)
        with device.active():
            Bench(device).function(function, arrays, rng.standard_normal(y.shape))

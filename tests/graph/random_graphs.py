"""Seeded random expressions, with broadcasts, shared weights, branches and odd shapes."""

import numpy as np


class RandomGraph:
    """A function of a namespace and of arrays like `self.arrays`. The first is a batch of images.

    Each step takes one or two earlier results, so there are branches, and all of them are summed
    into the output. Every call makes the same choices.
    """

    def __init__(self, seed, steps=10, batch=None):
        self.seed, self.steps = seed, steps
        rng = np.random.default_rng(seed)
        n, height, width, c = rng.integers([1, 3, 3, 1], [4, 12, 12, 20]).tolist()
        shapes = [(batch or n, height, width, c), (c, c, 3, 3), (c, 1, 3, 3), (c, c), (c,), ()]
        scales = [1, (9 * c) ** -0.5, 1 / 3, c**-0.5, 1, 1]
        self.arrays = [
            np.asarray(scale * rng.standard_normal(shape), np.float32).astype(float)
            for shape, scale in zip(shapes, scales, strict=True)
        ]

    def __call__(self, F, x, kernel, depthwise, matrix, bias, gain):
        rng, results, (n, height, width, c) = np.random.default_rng(self.seed), [x], x.shape

        def one_of(*options):
            return options[rng.integers(len(options))]

        def axes():
            return tuple(sorted(rng.choice(4, rng.integers(1, 4), replace=False).tolist()))

        def full(a):
            return a if tuple(a.shape) == tuple(x.shape) else a + x

        def rolled(a, axis):
            before = (slice(None),) * axis
            parts = (
                [a[(*before, slice(1, None))], a[(*before, slice(1))]] if a.shape[axis] > 1 else [a]
            )
            return F.cat(parts, dim=axis)

        def resized(a):
            return F.interpolate(a, (height, width), mode="bilinear")

        def rows(a):
            return F.reshape(full(a), (n, -1, c))

        curves = F.tanh, F.sigmoid, F.gelu, F.silu, F.softplus, F.sin, F.leaky_relu, F.abs
        steps = [
            lambda a, b: one_of(*curves)(a),
            lambda a, b: one_of(*curves)(a) * one_of(gain, bias, 0.7),
            lambda a, b: a + b,
            lambda a, b: a * F.tanh(b) - bias,
            lambda a, b: a / (1 + b * b),
            lambda a, b: F.where(a > 0.3, F.sin(b), a * gain),
            lambda a, b: F.mean(a, axes(), True),
            lambda a, b: b - F.amax(a, axes(), True),
            lambda a, b: a * (F.mean(a**2, axes(), True) + 0.5) ** -0.5,
            lambda a, b: F.softmax(a, dim=one_of(0, 1, 2, 3)) + b,
            lambda a, b: rolled(a, one_of(0, 1, 2, 3)),
            lambda a, b: a[:, -1:, :, : one_of(1, c)] * b,
            lambda a, b: F.cat([full(a), full(b)])[..., one_of(0, 1) :: 2],
            lambda a, b: F.reshape(F.permute(full(a), rng.permutation(4).tolist()), x.shape),
            lambda a, b: one_of(*curves)(F.conv2d(full(a), kernel, one_of(bias, None), padding=1)),
            lambda a, b: F.conv_transpose2d(full(a), kernel, bias, padding=1),
            lambda a, b: F.conv2d(F.pad(full(a), (1,) * 4, "reflect"), depthwise, groups=c),
            lambda a, b: resized(F.conv2d(full(a), kernel * gain, stride=2)),
            lambda a, b: resized(one_of(F.max_pool2d, F.avg_pool2d)(full(a), 2)),
            lambda a, b: F.linear(full(a), matrix, bias) @ one_of(matrix, matrix.T),
            lambda a, b: F.reshape(
                rows(a) @ F.softmax(rows(b).transpose(1, 2) @ rows(x) / 99), x.shape
            ),
        ]
        for _ in range(self.steps):
            results.append(one_of(*steps)(one_of(*results[-2:]), one_of(*results)))
        return sum(results[1:], x * gain * bias)

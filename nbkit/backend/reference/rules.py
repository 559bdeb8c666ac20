"""The optimizers' update rules. Each changes the weights `w` and its `state` in place.

NumPy's functions hand CuPy arrays over to CuPy, so these serve both.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nbkit.backend.buffer import Array
from nbkit.backend.ops import Rule, Settings

Step = Callable[[Array, Array, Array, Settings], None]


def norm_scale(squared_norm: float, clip_norm: float) -> float:
    norm = math.sqrt(squared_norm)
    return clip_norm / norm if norm > clip_norm else 1.0


def apply(step: Step, w: Array, g: Array, state: Array, s: Settings, squared_norm: float) -> None:
    """What every optimizer does around its own step."""
    g = norm_scale(squared_norm, s.clip_norm) * g.clip(-s.clip_value, s.clip_value)
    g = g + s.wdecay * w + s.l1 * np.sign(w)
    w *= s.shrink
    step(w, g, state, s)
    w[...] = w.clip(-s.clip_param, s.clip_param)


def momentum(w: Array, g: Array, state: Array, s: Settings) -> None:
    velocity = state[0]
    velocity[...] = s.momentum * velocity - s.rate * g
    w += s.momentum * velocity - s.rate * g if s.nesterov else velocity


def sgd(w: Array, g: Array, state: Array, s: Settings) -> None:
    velocity = state[0]
    velocity[...] = s.momentum * velocity + g
    w -= s.rate * (s.momentum * velocity + g if s.nesterov else velocity)


def adam(w: Array, g: Array, state: Array, s: Settings) -> None:
    mean, square = state[0], state[1]
    mean += (1 - s.momentum) * (g - mean)
    square += s.square_share * (g * g - square)
    w -= s.rate * s.mean_correction * mean / (np.sqrt(square) * s.root_correction + s.eps)


def rmsprop(w: Array, g: Array, state: Array, s: Settings) -> None:
    velocity, square = state[0], state[1]
    square += s.square_share * (g * g - square)
    velocity[...] = s.momentum * velocity + g / (np.sqrt(square) + s.eps)
    w -= s.rate * velocity


def adagrad(w: Array, g: Array, state: Array, s: Settings) -> None:
    total = state[0]
    total += g * g
    w -= s.rate * g / (np.sqrt(total) + s.eps)


RULES: dict[Rule, Step] = {
    Rule.MOMENTUM: momentum,
    Rule.SGD: sgd,
    Rule.ADAM: adam,
    Rule.RMSPROP: rmsprop,
    Rule.ADAGRAD: adagrad,
}

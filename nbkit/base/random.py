"""Counter-based randomness: every number is a pure function of a seed, a purpose and a position.

Only Philox's raw bits are used. NumPy promises to keep those the same in every version, which
it does not promise for its distributions.
"""

from __future__ import annotations

import functools
import threading
from enum import IntEnum
from statistics import NormalDist
from typing import Any

import numpy as np


class Purpose(IntEnum):
    """Keeps the streams of one seed apart. Stored runs depend on these values."""

    WEIGHTS = 1
    SPLIT = 2
    ORDER = 3
    WINDOWS = 4
    NOISE = 5
    MODEL = 6
    TRANSFORM = 7
    NOISE_LEVEL = 8
    CHANNELS = 9
    DATASET = 10
    ANCHORS = 11
    EXPOSURE = 12
    PROBE = 13
    STROKES = 14
    COLLATE = 20
    UPDATE = 21


class _Sources(threading.local):
    """A generator for each thread. Setting its state is several times quicker than making one."""

    def __init__(self) -> None:
        self.philox: Any = np.random.Philox(0)


_sources = _Sources()
_EMPTY = _sources.philox.state


def bits(seed: int, purpose: Purpose, position: int, count: int, first: int = 0) -> np.ndarray:
    """`count` 64-bit words of one endless series, from its word number `first` on."""
    block, skipped = divmod(first, 4)
    source = _sources.philox
    state = {"counter": (block, position, 0, 0), "key": (seed, purpose)}
    source.state = _EMPTY | {"state": state}
    return source.random_raw(skipped + count)[skipped:]


def step_key(seed: int, step: int, batches: int = 1) -> list[int]:
    """Return the keys of a step's random tensors: for each batch two numbers that fit a float32."""
    return [word % 2**24 for word in bits(seed, Purpose.MODEL, step, 2 * batches).tolist()]


def generator(seed: int, position: int, sample: int) -> np.random.Generator:
    """Return the NumPy generator that a user's transform gets."""
    key = np.array([seed, Purpose.TRANSFORM], np.uint64)
    counter = np.array([0, position, sample, 0], np.uint64)
    return np.random.Generator(np.random.Philox(key=key, counter=counter))


def uniform(seed: int, purpose: Purpose, position: int, count: int) -> np.ndarray:
    """Return doubles in [0, 1)."""
    return to_uniform(bits(seed, purpose, position, count))


def to_uniform(words: np.ndarray) -> np.ndarray:
    return (words >> np.uint64(11)) * 2.0**-53


def permutation(seed: int, purpose: Purpose, position: int, count: int) -> np.ndarray:
    return np.argsort(bits(seed, purpose, position, count), kind="stable")


def normal(seed: int, purpose: Purpose, position: int, count: int, first: int = 0) -> np.ndarray:
    """Standard normal float32, drawn from 65,536 evenly spaced quantiles (to 4.3 sigma)."""
    word, skipped = divmod(first, 4)
    words = bits(seed, purpose, position, -(-(skipped + count) // 4), word)
    return quantiles().take(words.view(np.uint16)[skipped : skipped + count], mode="wrap")


@functools.cache
def quantiles() -> np.ndarray:
    """Return the numbers that `normal` draws from."""
    inverse = NormalDist().inv_cdf
    return np.array([inverse((i + 0.5) / 65536) for i in range(65536)], np.float32)

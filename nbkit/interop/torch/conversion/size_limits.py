"""Finds the sizes over which a `forward` does the same, as it may branch on a size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from nbkit.backend import Shape

BATCHES = 8, 16, 32, 64, 4096
"""The batch sizes that are tried, beside those up to 5."""
SIDES = 512, 16384

IsAlike = Callable[[Shape], bool | None]
"""Whether the forward does the same for a batch of a shape. None if it refuses that shape."""
Limits = list[list[int | None]]
"""The least and the most for the batch size and for each side. None is no limit."""


def _last_alike(
    is_alike: Callable[[int], bool | None], good: int, tries: Iterable[int]
) -> int | None:
    """Return the last number, from `good` towards the `tries`, before one that is not alike."""
    for bad in tries:
        verdict = is_alike(bad)
        while verdict is None and abs(bad - good) > 1:
            verdict = is_alike(bad := good + int((bad - good) / 2))
        if verdict is False:
            while abs(bad - good) > 1:
                middle = (good + bad) // 2
                good, bad = (good, middle) if is_alike(middle) is False else (middle, bad)
            return good
        good = bad
    return None


def limits_of(is_alike: IsAlike, sample: Shape, steps: Shape) -> Limits:
    """Return the limits around a sample's shape, whose sides may change by multiples of `steps`."""

    def batch(count: int) -> bool | None:
        return is_alike((count, *sample))

    limits = [[_last_alike(batch, 2, [1]), _last_alike(batch, 5, BATCHES)]]
    if not steps:
        return limits
    spatial = tuple(range(len(sample) - 1))
    limits += [[None, None] for _ in spatial]
    for axes in spatial, *zip(spatial):
        step = max(steps[axis] for axis in axes)

        def grown(times: int, axes: tuple[int, ...] = axes, step: int = step) -> bool | None:
            return is_alike((2, *(n + times * step * (i in axes) for i, n in enumerate(sample))))

        least = min(sample[axis] for axis in axes)
        larger = [math.ceil((side - least) / step) for side in SIDES if side > least]
        for end, tries in enumerate([[-((least - 1) // step)], larger]):
            if (times := _last_alike(grown, 0, tries[-len(axes) :])) is not None:
                for axis in axes:
                    side, earlier = sample[axis] + times * step, limits[axis + 1][end]
                    limits[axis + 1][end] = (max, min)[end](side, earlier or side)
    return limits

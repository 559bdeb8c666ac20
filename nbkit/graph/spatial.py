"""The spatial axes, which lie between a batch's samples and its channels.

Windows, paddings and sizes are tuples with an entry for each of them. Only this file says how many
there may be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbkit.backend import Shape
from nbkit.backend.ops import Window
from nbkit.base import checks
from nbkit.graph.node import ShapeError

AXES = {2: "height, width", 3: "depth, height, width"}
"""The spatial axes of images and of volumes. A sample of two axes is a sequence, and has none."""

PerAxis = int | Sequence[int]
"""One number for all spatial axes, or one for each."""

Windows = Sequence[Window]
"""How a kernel slides along each spatial axis."""


def is_image(sample: Shape) -> bool:
    """Return whether one sample's shape has spatial axes, and then channels."""
    return len(sample) - 1 in AXES


def image_sides(layer: object, sample: Shape) -> Shape:
    """Return the spatial sides of a sample that a layer gets, or raise if it is no image."""
    if not is_image(sample):
        raise ShapeError(
            f"{layer!r} takes images shaped (height, width, channels) or volumes shaped (depth, "
            f"height, width, channels), but gets {sample}."
        )
    return sample[:-1]


def described(rank: int) -> str:
    """Return what has so many spatial axes, as in "images of (height, width, channels)"."""
    return f"{'images' if rank == 2 else 'volumes'} of ({AXES[rank]}, channels)"


def one_or_each(label: str, value: Any, at_least: int = 1) -> int | Shape:
    """Check a `PerAxis` argument for which the number of axes is not known yet."""
    if not isinstance(value, list | tuple):
        return checks.integer(label, value, at_least=at_least)
    if len(value) not in AXES:
        forms = " or ".join(f"({names})" for names in AXES.values())
        raise ValueError(f"{label} must be one number, or {forms}, but got {value!r}.")
    return tuple(checks.integer(label, each, at_least=at_least) for each in value)


def for_each_axis(label: str, value: Any, rank: int) -> tuple[Any, ...]:
    """Return one value repeated for each of `rank` spatial axes, or else the list of them."""
    if not isinstance(value, list | tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ShapeError(
            f"{label} must be one number or {rank}, as the input is {described(rank)}, but got "
            f"{value!r}."
        )
    return tuple(value)


def per_axis(label: str, value: Any, rank: int, at_least: int = 1) -> Shape:
    """Return a `PerAxis` argument as a number for each of `rank` spatial axes."""
    values = for_each_axis(label, value, rank)
    return tuple(checks.integer(label, each, at_least=at_least) for each in values)


def written(sides: Sequence[int]) -> str:
    """Return sides as in "32×32"."""
    return "×".join(map(str, sides))


def covered(sides: Shape, kernel: Shape, windows: Windows) -> list[int]:
    """Return the least sides of an image on which a kernel has `sides` positions."""
    return [
        (side - 1) * window.stride + window.dilation * (size - 1) + 1 - 2 * window.padding
        for side, size, window in zip(sides, kernel, windows, strict=True)
    ]


def to_channels_last(rank: int) -> tuple[int, ...]:
    """Return the permutation of a batch from PyTorch's layout to ours."""
    return (0, *range(2, rank), 1)[:rank]


def to_kernel_layout(rank: int) -> tuple[int, ...]:
    """Return the permutation of a weight from PyTorch's layout to that of the kernels."""
    return *range(2, rank), 1, 0


def from_kernel_layout(rank: int) -> tuple[int, ...]:
    """Return the inverse of `to_kernel_layout`."""
    return rank - 1, rank - 2, *range(rank - 2)

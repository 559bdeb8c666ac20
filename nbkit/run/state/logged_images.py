"""The images that callbacks log, of which a run keeps as many as fit in a budget."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

BUDGET = 64 * 2**20
"""Bytes of host memory for a run's logged images."""
MOST = 500
CHANNELS = 1, 2, 3


class LoggedImage(NamedTuple):
    name: str
    step: int
    pixels: np.ndarray
    """uint8 or float32: (height, width), or with the channels last an image, or a batch of images
    or of volumes."""


LoggedImages = tuple[LoggedImage, ...]
"""In the order of their steps."""


def checked_pixels(image: Any) -> np.ndarray:
    """Return a copy of a user's image or batch, as `LoggedImage.pixels`, or raise."""
    torch = sys.modules.get("torch")
    if is_tensor := torch is not None and isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if not isinstance(image, np.ndarray) or image.dtype.kind not in "buif":
        kind = f"an array of {image.dtype}" if hasattr(image, "dtype") else type(image).__name__
        raise TypeError(
            f"log_image takes a NumPy array or a PyTorch tensor of real numbers, not {kind}. Stack "
            "a list of images, and give a PIL image as np.asarray(image.convert('RGB'))."
        )
    pixels = (
        np.moveaxis(image, min(image.ndim - 3, 1), -1) if is_tensor and image.ndim > 2 else image
    )
    has_channels = pixels.ndim in (3, 4, 5) and pixels.shape[-1] in CHANNELS
    if not pixels.size or not (has_channels or pixels.ndim == 2):
        layout = "channels, height, width" if is_tensor else "height, width, channels"
        raise ValueError(
            f"log_image got {'a tensor' if is_tensor else 'an array'} of shape {image.shape}. It "
            f"takes (height, width), ({layout}) or (batch, {layout}), with 1 to 3 channels. An "
            "array has its channels last, and a PyTorch tensor has them first. Volumes come as a "
            "batch, with their depth before their height."
        )
    pixels = np.array(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32, order="C")
    if pixels.nbytes > BUDGET:
        raise ValueError(
            f"log_image got {pixels.nbytes / 2**20:,.0f} MiB, but a run keeps {BUDGET // 2**20} "
            "MiB of images in all. Log fewer or smaller ones."
        )
    pixels.flags.writeable = False
    return pixels


def with_image(images: LoggedImages, new: LoggedImage) -> LoggedImages:
    """Add an image, and thin out the others until all fit."""
    if any(image[:2] == new[:2] for image in images):
        raise ValueError(
            f"An image {new.name!r} has been logged at step {new.step:,} already. Log several as "
            "one batch, or give each its own name."
        )
    kept = [*images, new]
    while len(kept) > MOST:
        del kept[_least_needed(kept, [1] * len(kept))]
    while sum(sizes := [image.pixels.nbytes for image in kept]) > BUDGET:
        del kept[_least_needed(kept, sizes)]
    return tuple(kept)


def _least_needed(images: list[LoggedImage], costs: list[int]) -> int:
    """Return the place of the image that leaves the least gap, in the series that costs most.

    A series so stays spread over the whole run. Its first image goes last but for its latest.
    """
    series: dict[str, list[int]] = {}
    for place, image in enumerate(images):
        series.setdefault(image.name, []).append(place)
    if not (several := [places for places in series.values() if len(places) > 1]):
        return 0
    places = max(several, key=lambda places: sum(costs[place] for place in places))
    inner = zip(places, places[1:], places[2:], strict=False)
    gaps = [(images[after].step - images[before].step, place) for before, place, after in inner]
    return min(gaps)[1] if gaps else places[0]


def up_to(images: LoggedImages, step: int) -> LoggedImages:
    if not images or images[-1].step <= step:
        return images
    return tuple(image for image in images if image.step <= step)


def by_name(images: Iterable[LoggedImage]) -> dict[str, list[tuple[int, np.ndarray]]]:
    """Return each name's steps and pixels. Those are read-only, also if they came from a file."""
    series: dict[str, list[tuple[int, np.ndarray]]] = {}
    for name, step, pixels in images:
        pixels.flags.writeable = False
        series.setdefault(name, []).append((step, pixels))
    return series

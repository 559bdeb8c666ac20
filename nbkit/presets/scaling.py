"""Chooses a preset's normalisation, and puts its noise into those units."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.batches.cutting.crop_setup import fit_units, with_one_depth
from nbkit.batches.preprocessing import Noise, checked_noise
from nbkit.images import ImageSet
from nbkit.images.units import normalization, survey
from nbkit.images.units.units import UNIT, Range, Units
from nbkit.presets.earlier_run import EarlierRun
from nbkit.presets.masks import LABELLED, is_auto


def choose(
    task: str, images: ImageSet, noise: Noise, ignore: Any, given: Any, earlier: EarlierRun | None
) -> tuple[Any, Noise]:
    """Return the `normalize` and the `noise` for `Crops`. An earlier run keeps its own."""
    has_labels = task in LABELLED
    had_labels = earlier and not earlier.data.keys().isdisjoint({"classes", "instances"})
    before = earlier.data if earlier and had_labels == has_labels else {}
    if is_auto(given) and before:
        given = before.get("normalize") or False
    if task == "instances":
        stored = before.get("noise")
        noise = _added_noise(images, ignore) if stored is None else checked_noise("noise", stored)
    if has_labels:
        return "per-image" if is_auto(given) else given, noise
    images, is_in_counts = with_one_depth(images), bool(np.max(noise) > 1)
    inputs, targets = _units(images, is_in_counts, task == "self-denoise", ignore)
    if images.targets is not None and images.targets.mode == "labels" and not targets.mask:
        raise ValueError("preset: the targets are class numbers. Use the task 'segment'.")
    if is_auto(given):
        given = normalization.as_argument(inputs, targets) or False
    elif is_in_counts:
        inputs, _ = fit_units(images, given, ignore, None)
    if is_in_counts:
        width = float(np.max(_widths(inputs))) * inputs.full
        noise = (noise[0] / width, noise[1] / width) if isinstance(noise, tuple) else noise / width
    stored = before.get("noise", 0)
    if np.shape(stored) == np.shape(noise) and np.allclose(stored, noise, 1e-9, 0):
        return given, checked_noise("preset: noise", stored)  # Counts may round another way.
    return given, noise


def _added_noise(images: ImageSet, ignore: Any) -> Noise:
    """Return levels up to 0.6 of the images' own noise, so that no model learns it by heart."""
    exposure = fit_units(with_one_depth(images), "per-image", ignore, None, True)[0].exposure
    # An exposure's noise is 1.35 standard deviations.
    return 0.0, round(min(0.45 * min(exposure.noise), 0.2), 3) if exposure else 0.0


def _units(
    images: ImageSet, one_range: bool, fits_8_bit: bool, ignore: float | None
) -> tuple[Units, Units]:
    """Return the units of the inputs and the targets, with the normalisation that suits them.

    With `one_range` all channels share it, so that noise in counts is the same in each.
    8-bit files are left as they are, unless `fits_8_bit` and they are dim.
    """
    inputs = units_of(images, one_range, fits_8_bit)
    if images.targets is None:
        return inputs, inputs
    targets = units_of(images.targets, one_range, fits_8_bit, True, ignore)
    same_depth = images.entries[0].channels == images.targets.entries[0].channels
    if same_depth and _are_alike(inputs, targets):
        inputs = replace(inputs, range=targets.range)  # Doing nothing then changes nothing.
    return inputs, targets


def units_of(
    images: ImageSet,
    one_range: bool,
    fits_8_bit: bool,
    are_targets: bool = False,
    ignore: float | None = None,
) -> Units:
    """Return one side's units. Values that fill 0..1 well enough are left as they are."""
    is_8_bit = survey.stored_type(images, images.entries[0]) == np.uint8
    choice = None if is_8_bit and not fits_8_bit else "percentile"
    fitted = survey.fit_units("preset", images, choice, are_targets, ignore)
    low, high = float(np.min(fitted.range.low)), float(np.max(fitted.range.high))
    if low > -0.25 and high < 1.25 and np.min(_widths(fitted)) > 0.4:
        return replace(fitted, range=UNIT)
    return replace(fitted, range=Range(low, high)) if one_range else fitted


def _widths(side: Units) -> np.ndarray:
    return np.subtract(side.range.high, side.range.low)


def _are_alike(inputs: Units, targets: Units) -> bool:
    """Return whether two sides seem to hold the same quantity, as noisy and clean shots do."""
    apart = np.maximum(
        *(np.abs(np.subtract(*ends)) for ends in zip(inputs.range, targets.range, strict=True))
    )
    return (
        inputs.full == targets.full
        and not targets.mask
        and all(np.ravel(apart < _widths(targets) / 2))
    )

"""A model's weights as a safetensors file, with what another program needs to scale its values."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from nbkit.images.units.units import Units
from nbkit.nn import Layer
from nbkit.run.io import storage


def _scaling(units: Units) -> dict[str, Any]:
    low, high = units.range.to_json(1 if units.mask else units.full)
    return {"dtype": units.dtype, "low": low, "high": high}


def save_weights(path: Path, model: Layer) -> None:
    encoding = model.image_encoding
    inputs, targets = _scaling(encoding.inputs), _scaling(encoding.targets)
    if (exposure := encoding.inputs.exposure) is not None:
        inputs["per_image"] = exposure._asdict()
    if encoding.inputs.names:
        inputs["channels"] = encoding.inputs.names
    # A program that knows only version 1 would scale such a model's inputs wrongly.
    version = 2 if exposure else 1
    scaling = {"version": version, "inputs": inputs, "targets": targets, "head": encoding.head}
    metadata = {"format": "pt", "normalization": json.dumps(scaling)}
    if encoding.thresholds:
        metadata["thresholds"] = json.dumps({"version": 1, **encoding.thresholds._asdict()})
    storage.write_tensors(path, model.state_dict(), metadata, model.bfloat16_keys())

"""A package's rdf.yaml, which tells a tool how to run the model."""

from __future__ import annotations

import hashlib
import io
import math
from collections.abc import Mapping
from typing import Any

import ruyaml
from ruyaml.scalarstring import DoubleQuotedScalarString

from nbkit.interop.bioimageio import documentation
from nbkit.interop.bioimageio.credits import Credits
from nbkit.interop.bioimageio.tensors import Axis, Tensors
from nbkit.interop.onnx import OPSET
from nbkit.nn.held_out_scores import HeldOutScores

FORMAT = "0.5.5"
"""The first that needs no authors and no licence. Later ones list the cover and the documentation
in a form that the tools' own, older libraries cannot read."""
TOLERANCE = 1e-3
"""By how much a tool may miss the test output, as a share of its greatest value."""

Fields = dict[str, Any]


def describe(
    tensors: Tensors,
    credits: Credits,
    scores: HeldOutScores | None,
    files: Mapping[str, bytes],
    peak: float,
) -> Fields:
    """Return the description of a package's `files`, whose test output reaches up to `peak`."""

    def file(name: str) -> Fields:
        return {"source": name, "sha256": hashlib.sha256(files[name]).hexdigest()}

    def tensor(role: str, text: str, channels: list[str], axes: list[Fields]) -> Fields:
        first: list[Fields] = [{"type": "batch"}]
        first += [{"type": "channel", "id": "channel", "channel_names": channels}]
        fields: Fields = {"id": role, "description": text, "axes": first + axes}
        fields |= {"data": {"type": "float32"}, "test_tensor": file(f"test_{role}.npy")}
        sample = f"sample_{role}.tif"
        return fields | ({"sample_tensor": file(sample)} if sample in files else {})

    taken = [_input_axis(axis, tensors) for axis in tensors.axes]
    given = list(map(_output_axis, tensors.axes, tensors.output_shape[:-1]))
    tolerance = {"absolute_tolerance": float(f"{TOLERANCE * max(peak, 0):.3g}")}
    return {
        "format_version": FORMAT,
        "type": "model",
        "name": credits.name,
        "description": documentation.summary(tensors),
        **({"authors": credits.authors} if credits.authors else {}),
        **({"license": credits.license} if credits.license else {}),
        "tags": ["nbkit", "onnx", f"{len(tensors.axes)}d"],
        "documentation": "README.md",
        "covers": ["cover.jpg"],
        "inputs": [tensor("input", documentation.takes(tensors), tensors.input_names, taken)],
        "outputs": [tensor("output", documentation.gives(tensors), tensors.output_names, given)],
        "weights": {"onnx": file("weights.onnx") | {"opset_version": OPSET}},
        "config": {
            "bioimageio": {"reproducibility_tolerance": [tolerance]},
            "nbkit": _own(tensors, scores),
        },
    }


def _input_axis(axis: Axis, tensors: Tensors) -> Fields:
    """`scale` is only a ratio to the output's, as deepImageJ multiplies sizes by the latter."""
    size = {"min": axis.least, "step": axis.step} if axis.step else axis.least
    fields = _named(axis) | {"size": size, "scale": float(axis.scale.numerator)}
    if (voxel := tensors.encoding.voxel_size) and (length := getattr(voxel, axis.id, None)):
        fields["description"] = f"Trained at {length:.4g} {voxel.unit:.50} a pixel"
    return fields


def _output_axis(axis: Axis, least: int) -> Fields:
    if not axis.step:
        return _named(axis) | {"size": least}
    size = {"tensor_id": "input", "axis_id": axis.id, "offset": axis.offset}
    halo = {"halo": int(axis.halo * axis.scale)} if axis.halo else {}
    return _named(axis) | {"size": size, "scale": float(axis.scale.denominator), **halo}


def _named(axis: Axis) -> Fields:
    return {"type": "time" if axis.id == "t" else "space", "id": axis.id}


def _own(tensors: Tensors, scores: HeldOutScores | None) -> Fields:
    """Return what the format has no field for."""
    encoding, fields = tensors.encoding, dict[str, Any](version=1)
    if encoding.voxel_size:
        fields["voxel_size"] = encoding.voxel_size._asdict()
    if encoding.targets.are_objects:
        fields["thresholds"] = documentation.thresholds(tensors)
    if scores:
        values = {key: value for key, value in scores.values.items() if math.isfinite(value)}
        fields["validation"] = {"step": scores.step, "scores": values, "caveats": scores.caveats}
    return fields


def as_yaml(fields: Fields) -> bytes:
    """Quote all text, as YAML's versions disagree on whether "no" and "1e3" are any."""

    def quoted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: quoted(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(quoted, value))
        return DoubleQuotedScalarString(value) if isinstance(value, str) else value

    yaml = ruyaml.YAML()
    yaml.width = 2**20  # type: ignore[assignment]
    yaml.dump(quoted(fields), file := io.BytesIO())
    return file.getvalue()

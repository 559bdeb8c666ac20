"""Makes a package's files, has `bioimageio.spec` check them, and writes them as one zip."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from bioimageio.spec import InvalidDescr, ValidationContext, build_description

from nbkit.base import checks, files
from nbkit.graph.spatial import is_image
from nbkit.interop.bioimageio import description, documentation, examples, weights
from nbkit.interop.bioimageio.cover import cover
from nbkit.interop.bioimageio.credits import Credits
from nbkit.nn.held_out_scores import scores_of
from nbkit.nn.layer import Layer


def write(model: Layer, path: Path, authors: Any, license: Any, name: Any, example: Any) -> None:
    checks.choice("The ending of path", path.suffix.lower(), [".zip"])
    with ValidationContext(perform_io_checks=False, log_warnings=False):  # Those would ask GitHub.
        credits = Credits.checked(path, name, authors, license)
    _check_model(model)
    graph, tensors = weights.graph_of(model)
    sample, test = examples.sample_and_test(model, tensors, example)
    scores, is_simulated = scores_of(model), example is None
    content = {
        "README.md": documentation.readme(tensors, credits, scores, is_simulated),
        "cover.jpg": cover(sample, tensors, is_simulated),
        "weights.onnx": graph,
        "test_input.npy": examples.as_npy(test.input),
        "test_output.npy": examples.as_npy(test.output),
        "sample_input.tif": examples.as_tiff(sample.input, tensors),
    }
    if tensors.gives_images:
        content["sample_output.tif"] = examples.as_tiff(sample.output, tensors)
    fields = description.describe(tensors, credits, scores, content, float(test.output.max()))
    _check_package(fields, content)
    with files.replacing(path) as file:
        _zip(file, {"rdf.yaml": description.as_yaml(fields)} | content, zipfile.ZIP_DEFLATED)


def _check_model(model: Layer) -> None:
    shape, encoding = model.sample_shape(), model.image_encoding
    if not is_image(shape):
        raise ValueError(
            f"A BioImage.IO package takes images or volumes, but this model takes samples like "
            f"{shape}. Export it as ONNX."
        )
    if encoding.inputs.needs_doubles or encoding.targets.needs_doubles:
        raise ValueError(
            "A BioImage.IO package computes in float32, in which this model's training values lie "
            "too close together. Subtract their offset from the files, and train on those."
        )


def _check_package(fields: description.Fields, content: Mapping[str, bytes]) -> None:
    """Raise unless the description fits the files. Without the authors, that needs no network."""
    _zip(stored := io.BytesIO(), content, zipfile.ZIP_STORED)
    with zipfile.ZipFile(stored) as root:
        context = ValidationContext(root=root, perform_io_checks=True, log_warnings=False)
        checked = build_description(fields | {"authors": []}, context=context)
    if isinstance(checked, InvalidDescr):
        reasons = "; ".join(error.msg for error in checked.validation_summary.errors)
        raise ValueError(f"BioImage.IO would not take this model's package: {reasons}")


def _zip(file: IO[bytes], content: Mapping[str, bytes], compression: int) -> None:
    """Write files with no dates, so that the same model gives the same bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in content.items():
            (entry := zipfile.ZipInfo(name)).external_attr = 0o100644 << 16
            archive.writestr(entry, data, compression)

"""Write a saved model as a BioImage.IO package or an ONNX file, for other programs to run."""

from __future__ import annotations

import argparse
from pathlib import Path

from nbkit.base import checks
from nbkit.cli import flags
from nbkit.nn import Layer
from nbkit.nn.held_out_scores import scores_of
from nbkit.run.io.loading import self_contained_model

FOR_PACKAGES = "authors", "license", "name", "example"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    text = "the file to write: a package if it ends in .zip, or else a file that ends in .onnx"
    parser.add_argument("file", metavar="FILE", type=Path, help=text)
    add = parser.add_argument_group("for a package").add_argument
    add("--authors", nargs="+", metavar="NAME", help="each in quotes (default: none is named)")
    add("--license", help="an SPDX identifier, such as CC-BY-4.0 (default: none is granted)")
    add("--name", help="the name that tools show (default: that of FILE)")
    text = "an image to publish in the package, and on its cover (default: a simulated one)"
    add("--example", metavar="IMAGE", help=text)


def main(options: argparse.Namespace) -> int:
    ending = checks.choice("The ending of FILE", options.file.suffix.lower(), [".zip", ".onnx"])
    given = {key: value for key in FOR_PACKAGES if (value := vars(options)[key]) is not None}
    if ending == ".zip":
        checks.installed("bioimageio", "A package", "onnx")
        _write_package(self_contained_model(options.model), options.file, given)
    elif given:
        raise ValueError(f"--{next(iter(given))} is for a package. Give a FILE that ends in .zip.")
    else:
        checks.installed("onnx", "An ONNX file")
        self_contained_model(options.model).to_onnx(options.file)
        print(f"Wrote {options.file}.")
    return 0


def _write_package(model: Layer, path: Path, given: dict[str, str]) -> None:
    model.to_bioimageio(path, **given)
    scores = scores_of(model)
    held = f"the held-out scores of step {scores.step:,}" if scores else "no held-out scores"
    image = f"the middle of {given['example']}" if "example" in given else "none of your images"
    print(f"Wrote {path}, with {held} and {image}.")
    if lacking := [f"--{key}" for key in ("authors", "license") if key not in given]:
        print(f"To publish it, also give {' and '.join(lacking)}.")

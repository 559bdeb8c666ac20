"""Apply a saved model to images, and write the results to a folder."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from nbkit.app import words
from nbkit.base import checks
from nbkit.cli import flags
from nbkit.images.formats.pictures import preview_files
from nbkit.inference.restore import restore
from nbkit.run.io.loading import self_contained_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    add = parser.add_argument
    add("input", metavar="INPUT", help="a folder, glob, zip or file of images")
    add("output", metavar="OUTPUT", type=Path, help="a folder; only stale results are replaced")
    add(
        "--probabilities",
        action="store_true",
        help="write each class's probability as a channel, in place of the classes or objects",
    )
    add("--no-previews", action="store_true", help="draw no coloured pictures of label images")
    flags.add_axes_and_device(parser)


def main(options: argparse.Namespace) -> int:
    from nbkit.app import previews  # It loads matplotlib.

    model = self_contained_model(options.model)
    with checks.collected_warnings() as warnings:
        given = model, options.input, options.output, options.device, options.axes
        draw = None if options.no_previews else previews.draw
        report = restore(*given, probabilities=options.probabilities, draw=draw)
    for message in warnings[: -1 if report.failed else None]:  # The last lists a few failures.
        print(options.reword(message), file=sys.stderr)
    for name, reason in report.failed.items():
        print(f"nbkit: could not restore {name}: {options.reword(reason)}.", file=sys.stderr)
    print(f"{len(report.written):,} written to {options.output}, {len(report.failed):,} failed.")
    if report.skipped:
        print(f"{len(report.skipped):,} already there, from this model and the same inputs.")
    if report.resized:
        print(words.resized(report.resized))
    if any((folder := options.output / preview_files.FOLDER).rglob(f"*{preview_files.ENDING}")):
        print(words.about_previews(str(folder)))
    return 1 if report.failed else 0

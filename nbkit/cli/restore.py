"""Apply a saved model to images, and write the results to a folder."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from nbkit.base import checks
from nbkit.cli import flags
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
    flags.add_axes_and_device(parser)


def main(options: argparse.Namespace) -> int:
    model = self_contained_model(options.model)
    with checks.collected_warnings() as warnings:
        report = model.restore(
            options.input,
            options.output,
            axes=options.axes,
            probabilities=options.probabilities,
            device=options.device,
        )
    for message in warnings[: -1 if report.failed else None]:  # The last lists a few failures.
        print(flags.with_flags(message), file=sys.stderr)
    for name, reason in report.failed.items():
        print(f"nbkit: could not restore {name}: {flags.with_flags(reason)}.", file=sys.stderr)
    print(f"{len(report.written):,} written to {options.output}, {len(report.failed):,} failed.")
    if report.skipped:
        print(f"{len(report.skipped):,} already there, from this model and the same inputs.")
    return 1 if report.failed else 0

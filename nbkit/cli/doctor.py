"""Say what nbkit finds on this machine, what it will use, and how to fix what is missing."""

from __future__ import annotations

import argparse
import platform
import warnings

import numpy as np

import nbkit
from nbkit.backend import get_device
from nbkit.backend.cpu.library import KernelsMissingError, instruction_sets
from nbkit.backend.cpu.threads import get_threads
from nbkit.backend.cuda import NoGpuError, open_gpu, probe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--extra",
        action="store_true",
        help="print only the extra that fits the NVIDIA driver, if any",
    )


def main(options: argparse.Namespace) -> int:
    if options.extra:
        print(probe.extra_for(probe.driver_version()) or "")
        return 0
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}"
    print(f"nbkit {nbkit.__version__}, {versions}, {platform.system()} {platform.machine()}")
    try:
        print(f"CPU: native kernels for {', '.join(instruction_sets())}; {get_threads()} threads.")
    except KernelsMissingError as error:
        print(f"CPU: {error}")
    found = probe.probe()
    print(f"GPU: {found.text} {found.fix}".rstrip())
    for index in range(found.gpus):
        try:
            device = open_gpu(index)
            used, total = device.memory() or (0, 0)
            free = f"{(total - used) / 1e9:.1f} of {total / 1e9:.1f} GB free"
            print(f"  {device.name}: {device.description}; {free}; self-check passed.")
        except NoGpuError as error:
            print(f"  cuda:{index}: {error}")
    with warnings.catch_warnings(action="ignore"):  # All of it has just been said.
        device = get_device("auto")
    print(f"device='auto' will use {device.name!r} ({device.description}).")
    return 0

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
        help="print only the extra that fits the NVIDIA driver and cards, if any",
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
    failed = False
    with warnings.catch_warnings(action="ignore"):  # All of it is said here.
        for index in range(found.gpus):
            try:
                device = open_gpu(index)
            except NoGpuError as error:
                print(f"  cuda:{index}: {error}")
                failed = True
                continue
            used, total = device.memory() or (0, 0)
            free = f"{(total - used) / 1e9:.1f} of {total / 1e9:.1f} GB free"
            verdict = f"FAILED ({device.fault}), so it is much slower" if device.fault else "passed"
            print(f"  {device.name}: {device.description}; {free}; self-check {verdict}.")
            failed |= device.fault is not None
        device = get_device("auto")
    print(f"device='auto' will use {device.name!r} ({device.description}).")
    return int(failed)

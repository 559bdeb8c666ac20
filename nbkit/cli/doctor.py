"""Say what nbkit finds on this machine, what it will use, and how to fix what is missing."""

from __future__ import annotations

import argparse
import platform
import warnings

import numpy as np

import nbkit
from nbkit.backend import BFLOAT16, FLOAT32, DType, get_device
from nbkit.backend.cpu.library import KernelsMissingError, instruction_sets
from nbkit.backend.cpu.threads import get_threads
from nbkit.backend.cuda import NoGpuError, cudnn, open_gpu, probe
from nbkit.backend.cuda.cudnn import calls
from nbkit.backend.cuda.cudnn.samples import samples
from nbkit.backend.cuda.devices import CudaDevice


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
            if isinstance(device, CudaDevice):
                failed |= not _try_cudnn(device)
        device = get_device("auto")
    print(f"--device auto will use {device.name!r} ({device.description}).")
    return int(failed)


def _try_cudnn(device: CudaDevice) -> bool:
    """Say whose kernels take each kind of large operation. Return False if cuDNN's were wrong."""
    if device.cudnn is None:
        print(f"    No cuDNN, so large networks are slower: {device.without_cudnn}")
        return True
    dtypes: list[DType] = [FLOAT32, BFLOAT16] if device.has_bfloat16 else [FLOAT32]
    verdicts = {
        f"{name} in {dtype}": device.cudnn.tried(op)
        for dtype in dtypes
        for name, op in samples(dtype).items()
        if calls.suits(op, 0, device.cudnn.handle.version)
    }
    others = {name: each for name, each in verdicts.items() if each.kernels != cudnn.USED}
    agreeing = f"{len(verdicts) - len(others)} of {len(verdicts)}"
    print(f"    cuDNN runs {agreeing} kinds of large operation, and agrees with nbkit's kernels.")
    for name, verdict in others.items():
        print(f"    {name}: {verdict.kernels} ({verdict.reason})")
    return all(verdict.kernels != cudnn.DIFFERED for verdict in others.values())

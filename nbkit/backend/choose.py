"""From what a user passes as `device=` to a device."""

from __future__ import annotations

import functools
import re

from nbkit.backend.cpu import CpuDevice, KernelsMissingError
from nbkit.backend.device import Device
from nbkit.backend.reference import ReferenceDevice
from nbkit.base import checks


def get_device(device: str | Device = "auto") -> Device:
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and re.fullmatch(r"cuda(:\d+)?", device):
        raise RuntimeError(f"device={device!r} needs a GPU, and none was found. Use 'cpu'.")
    name = checks.choice("device", device, ["auto", "cpu", "cuda", "reference"])
    return ReferenceDevice() if name == "reference" else _best_cpu()


@functools.cache
def _best_cpu() -> Device:
    try:
        return CpuDevice()
    except KernelsMissingError as error:
        checks.warn(f"{error} Until then training uses the slower reference back end.")
        return ReferenceDevice()

"""From what a user passes as `device=` to a device."""

from __future__ import annotations

import functools
import re

from nbkit.backend.cpu import CpuDevice, KernelsMissingError
from nbkit.backend.cuda import NoGpuError, open_gpu, probe, runtime
from nbkit.backend.device import Device
from nbkit.backend.reference import ReferenceDevice
from nbkit.base import checks


def get_device(device: str | Device = "auto", tf32: bool | None = None) -> Device:
    """`tf32` stands in for this process's own setting."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        try:
            return open_gpu(int(match[1] or 0), tf32)
        except NoGpuError as error:
            raise RuntimeError(
                f"device={device!r} needs a working GPU. {error} Or use device='cpu'."
            ) from None
    name = checks.choice("device", device, ["auto", "cpu", "cuda", "reference"])
    if name == "auto":
        try:
            return open_gpu(0, tf32)
        except NoGpuError as error:
            if not error.expected:
                _warn_once(f"Using the CPU. {error} `nbkit doctor` tells more.")
    return ReferenceDevice() if name == "reference" else _best_cpu()


@functools.cache
def _warn_once(message: str) -> None:
    checks.warn(message)


@functools.cache
def _best_cpu() -> Device:
    try:
        return CpuDevice()
    except KernelsMissingError as error:
        checks.warn(f"{error} Until then training uses the slower reference back end.")
        return ReferenceDevice()


def list_devices() -> dict[str, str]:
    """Return descriptions by name, GPUs first. Listing a GPU takes none of its memory."""
    gpus = {f"cuda:{index}": runtime.name_of(index) for index in range(probe.probe().gpus)}
    return gpus | {"cpu": _best_cpu().description}

"""Finds out whether a GPU can be used, and if not, what would fix that."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from typing import NamedTuple

from nbkit.backend.cuda import runtime


class Finding(NamedTuple):
    gpus: int
    """How many CuPy can use."""
    driver: int | None
    text: str
    fix: str = ""


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor.

    This asks the driver itself, since importing CuPy takes a second.
    """
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if library.cuDriverGetVersion(ctypes.byref(version)) else version.value or None


def extra_for(driver: int | None) -> str | None:
    """The extra of nbkit whose CuPy this driver can run."""
    return None if driver is None or driver < 12000 else f"cuda{min(driver // 1000, 13)}"


def cupy_packages() -> list[str]:
    from importlib import metadata  # Slow to import, and not needed without a driver.

    names = {package.name or "" for package in metadata.distributions()}
    found = sorted(name for name in names if name == "cupy" or name.startswith("cupy-cuda"))
    return found or ["cupy"] * (importlib.util.find_spec("cupy") is not None)


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def probe() -> Finding:
    driver = driver_version()
    if driver is None:
        return Finding(
            0, None, "No NVIDIA driver was found.", "If there is a card, install its driver."
        )
    has = f"The driver supports {_cuda(driver)}"
    if (extra := extra_for(driver)) is None:
        return Finding(0, driver, f"{has}, and nbkit needs 12.", "Update the NVIDIA driver.")
    install = f"pip install '.[{extra}]' in nbkit's folder."
    packages = cupy_packages()
    if not packages:
        return Finding(0, driver, f"{has}, but CuPy is not installed.", f"Run {install}")
    replace = f"Run pip uninstall {' '.join(packages)}, then {install}"
    if len(packages) > 1:
        return Finding(0, driver, "Several builds of CuPy overwrite each other.", replace)
    try:
        version, built_for = runtime.cupy_versions()
    except Exception as error:
        return Finding(0, driver, f"CuPy does not load: {str(error).strip()}", replace)
    if built_for // 1000 > driver // 1000:
        return Finding(0, driver, f"{has}, but this CuPy is for {_cuda(built_for)}.", replace)
    try:
        gpus, reason = runtime.count_gpus(), ""
    except Exception as error:
        gpus, reason = 0, f" ({error})"
    if gpus == 0:
        fix = "Check nvidia-smi, and that CUDA_VISIBLE_DEVICES does not hide the card."
        return Finding(0, driver, f"{has}, but shows no GPU{reason}.", fix)
    return Finding(gpus, driver, f"{has}. CuPy {version} sees {gpus} GPU{'s' * (gpus > 1)}.")

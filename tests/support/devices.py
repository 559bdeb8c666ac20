"""The devices that tests run on. NBKIT_TEST_DEVICES narrows them to a comma-separated list."""

import contextlib
import os

from nbkit.backend import get_device
from nbkit.backend.cpu import CpuDevice
from nbkit.backend.cpu.library import instruction_sets

if chosen := os.environ.get("NBKIT_TEST_DEVICES"):
    BACK_ENDS = VARIANTS = chosen.split(",")
else:
    BACK_ENDS = ["reference", "cpu"]
    VARIANTS = ["reference", *(f"cpu-{name}" for name in instruction_sets())]


@contextlib.contextmanager
def use(name):
    kind, _, detail = name.partition("-")
    device = CpuDevice(detail or None) if kind == "cpu" else get_device(kind)
    with device.active():
        yield device

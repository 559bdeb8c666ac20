"""Devices, the plan, and the back ends that run it."""

from nbkit.backend.buffer import Array, Buffer, Shape
from nbkit.backend.choose import get_device
from nbkit.backend.device import Device
from nbkit.backend.plan import Plan, Program

__all__ = ["Array", "Buffer", "Device", "Plan", "Program", "Shape", "get_device"]

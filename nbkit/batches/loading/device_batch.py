"""The memory on a device from which a step reads its batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.backend import Device, Shape
from nbkit.batches.layout import BatchLayout


class DeviceBatch:
    """One buffer, `flat`, that a loader's slot is copied to, and a view of it for each field.

    Where the layout varies, a batch of other shapes replaces `flat` and the list `arrays`.
    """

    def __init__(self, layout: BatchLayout, rows: int, device: Device) -> None:
        self._layout, self._device, self.varies = layout, device, layout.varies
        self._shapes: tuple[Shape, ...] = ()
        self.resize(layout.shapes(rows))

    def resize(self, shapes: Sequence[Shape]) -> None:
        if tuple(shapes) != self._shapes:
            self.flat = self._device.zeros(self._layout.size(shapes))
            self.arrays, self._shapes = self._layout.split(self.flat, shapes), tuple(shapes)

    def load(self, arrays: Sequence[np.ndarray]) -> None:
        """Copy a batch from the host."""
        self.resize([array.shape for array in arrays])
        packed = np.zeros(self.flat.size, np.float32)
        for part, array in zip(self._layout.split(packed, self._shapes), arrays, strict=True):
            part[...] = array
        self._device.upload(self.flat, packed)

"""Collects element-wise work of one shape into one program."""

from __future__ import annotations

from collections import Counter

from nbkit.backend import Buffer, Shape
from nbkit.backend.elementwise import Elementwise, Read, Reduce, Value, Write
from nbkit.graph.node import Node

MOST_VALUES, MOST_BUFFERS = 96, 24
"""A longer program would not fit a CPU's first-level cache, or a GPU's registers."""


class Fusion:
    """An element-wise program that can still grow, as it has not been added to the plan."""

    def __init__(self, shape: Shape, layer: str) -> None:
        self.shape, self.layer = shape, layer
        self.axes: tuple[int, ...] = ()
        self.writes: list[Write] = []
        self.reductions: list[Reduce] = []
        self.computed: dict[Node, int] = {}
        """The nodes that it computes, with their places among its values."""
        self.uses = Counter[Node]()
        """How often it uses each of those itself. Any other use needs the node in memory."""
        self._values: list[Value] = []
        self._reads: dict[tuple[object, ...], int] = {}

    def has_room(self, axes: tuple[int, ...]) -> bool:
        """Return whether it can take another node, which may be a reduction over `axes`."""
        buffers = len(self._reads) + len(self.writes) + len(self.reductions)
        fits = len(self._values) < MOST_VALUES and buffers < MOST_BUFFERS
        return fits and (not axes or self.axes in ((), axes))

    def add(self, value: Value) -> int:
        """Return the place of a value. Each stretch of memory is read once."""
        place = len(self._values)
        if isinstance(value, Read):
            place = self._reads.setdefault((value.buffer.storage, value.layout), place)
        self._values += [value] * (place == len(self._values))
        return place

    def channel_sums(self, x: Buffer) -> Buffer | None:
        """Return where it puts the sums of each channel of `x`, if that is all that it does."""
        match self._values, self.writes, self.reductions:
            case [Read(buffer, layout)], [], [Reduce(_, sums, 1.0, False)]:
                reads_x = buffer.storage is x.storage and layout.is_dense(self.shape)
                if reads_x and len(self.shape) - 1 not in self.axes and sums.size == self.shape[-1]:
                    return sums
        return None

    def operation(self) -> Elementwise:
        outputs = tuple(self.writes), tuple(self.reductions)
        return Elementwise(self.shape, tuple(self._values), *outputs, self.axes, layer=self.layer)

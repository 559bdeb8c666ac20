"""How a convolutional model maps pixels to pixels, which tells `predict` how to pad and tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class ReceptiveField:
    scale: Fraction = Fraction(1)
    """Output pixels for each input pixel, along one side."""
    multiple: int = 1
    """Shifting the input by this many pixels only shifts the output."""
    halo: Fraction = Fraction(0)
    """How far from its own place an output pixel looks, in input pixels."""

    def then(self, other: ReceptiveField) -> ReceptiveField:
        return ReceptiveField(
            self.scale * other.scale,
            math.lcm(self.multiple, (other.multiple / self.scale).numerator),
            self.halo + other.halo / self.scale,
        )

    def beside(self, other: ReceptiveField) -> ReceptiveField:
        """Return the field of two branches whose outputs are joined."""
        multiple = math.lcm(self.multiple, other.multiple)
        return ReceptiveField(self.scale, multiple, max(self.halo, other.halo))


EVERYWHERE = Fraction(2**40)
"""The halo of a layer that may look at any pixel, so that its images are never tiled."""

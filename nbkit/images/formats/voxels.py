"""The size of a voxel, from what a file says of it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MICROMETRES = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "µm": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
"""The length of each unit."""
PIXEL = "pixel"
"""The unit of a file that gives only the proportions of its voxels."""
TOLERANCE = 0.02
"""Sides that differ by less than this share count as equal."""
UNLIKE_RATIO = 1.5
"""Voxels are unlike if a side of one is over so many times that of the other."""
COARSEST_RESOLUTION = 20
"""In µm. A TIFF's bare resolution with larger pixels, such as 300 dpi, is meant for a printer."""
_SPELLINGS = {
    "µm": r"(u|µ|μ|\\u00b5|\\u03bc|micro)m(et(er|re)s?)?|microns?",
    "nm": r"nanomet(er|re)s?",
    "mm": r"millimet(er|re)s?",
    "Å": r"å|\\u00c5|\\u212b|angstroms?",
    PIXEL: r"pixels?|px|",
}
_TIFF_UNITS = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}
"""In µm, by the value of the tag ResolutionUnit."""


class VoxelSize(NamedTuple):
    """The distances between slices, rows and columns. `z` is None if the file does not give it."""

    z: float | None
    y: float
    x: float
    unit: str
    """One of `MICROMETRES`, `PIXEL`, or any other as the file spells it."""

    @classmethod
    def of(cls, sides: Sequence[Any], units: Sequence[Any]) -> VoxelSize | None:
        """Return a file's sides along Z, Y and X in the unit of X, or None without Y and X."""
        names = [_unit(unit) for unit in units]
        z, y, x = (_length(*pair, names[-1]) for pair in zip(sides, names, strict=True))
        if y is None or x is None or (names[-1] == PIXEL and z is None and y == x):
            return None
        return cls(z, y, x, names[-1])

    def in_unit(self, unit: str) -> VoxelSize | None:
        """Return the same size in another unit, or None if one of the two is no known length."""
        z, y, x = (_length(side, self.unit, unit) for side in self[:3])
        return None if y is None or x is None else VoxelSize(z, y, x, unit)

    def __str__(self) -> str:
        sides = ("?" if side is None else f"{side:.3g}" for side in self[:3])
        return f"{' × '.join(sides)} {self.unit}"


def are_equal(first: float | None, second: float | None) -> bool:
    """Return whether two sides are both known, and the same."""
    return bool(first and second and math.isclose(first, second, rel_tol=TOLERANCE))


def are_unlike(first: Sequence[float | None], second: Sequence[float | None]) -> bool:
    """Return whether any side that is known of both of two voxels differs much, in one unit."""
    pairs = zip(first, second, strict=True)
    return any(max(a, b) > UNLIKE_RATIO * min(a, b) for a, b in pairs if a and b)


def proportions(voxel: VoxelSize | None, usual_spacing: float = 1) -> tuple[float, float, float]:
    """Return a voxel's sides in any unit. Slices are `usual_spacing` pixels apart unless known."""
    z, y, x = voxel[:3] if voxel else (None, 1.0, 1.0)
    return z or usual_spacing * x, y, x


def _unit(text: Any) -> str:
    text = str(text or "").strip()
    return next((u for u, forms in _SPELLINGS.items() if re.fullmatch(forms, text, re.I)), text)


def _length(value: Any, unit: str, wanted: str) -> float | None:
    try:
        length = abs(float(value))
        length *= 1 if unit == wanted else MICROMETRES[unit] / MICROMETRES[wanted]
    except (TypeError, ValueError, KeyError):
        return None
    return length if 0 < length < math.inf else None


def from_ome(fields: Mapping[str, Any]) -> VoxelSize | None:
    """Return the size in the attributes of an OME `Pixels` element."""
    names = [f"PhysicalSize{axis}" for axis in "ZYX"]
    return VoxelSize.of([*map(fields.get, names)], [fields.get(f"{n}Unit", "µm") for n in names])


def from_tiff(
    resolution: Sequence[Any], resolution_unit: int, fields: Mapping[str, Any]
) -> VoxelSize | None:
    """Return the size in a TIFF's resolution, down and across, and in its description's fields.

    Those are ImageJ's, or the same names or OME's in the description that tifffile writes.
    """
    if (declared := from_ome(fields)) is not None:
        return declared
    y, x = (r[1] / r[0] if isinstance(r, tuple) and len(r) == 2 and r[0] else 1 for r in resolution)
    if "unit" in fields or "spacing" in fields:
        unit = fields.get("unit")
        units = fields.get("zunit", unit), fields.get("yunit", unit), unit
        return VoxelSize.of([fields.get("spacing"), y, x], units)
    length = _TIFF_UNITS.get(resolution_unit, math.inf)
    if max(y, x) * length > COARSEST_RESOLUTION:
        return None
    return VoxelSize.of([None, y * length, x * length], ["µm"] * 3)

"""Which planes a crop is cut from, and how it may be turned.

Crops are drawn by plane. A crop of a volume takes a *slab*: consecutive planes around that one.
"""

from __future__ import annotations

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.cropping import (
    FLIP_ACROSS,
    FLIP_DEEP,
    FLIP_DOWN,
    SWAP_AXES,
    SWAP_DEEP_ACROSS,
    SWAP_DEEP_DOWN,
)
from nbkit.images.formats.voxels import VoxelSize, are_equal
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.names import split_page
from nbkit.images.volumes import Volume


class Volumes:
    """The volumes of a set along an axis. Without one, each image is a volume by itself."""

    def __init__(self, images: ImageSet, along: str | None) -> None:
        self.along, self._images = along, images
        self.planes: list[Volume] = images.volumes(along)
        self.numbers, self.positions = np.zeros((2, len(images)), np.int64)
        """For each plane, the number of its volume and its position there."""
        order = [index for planes in self.planes for index in planes]
        self.numbers[order] = [n for n, planes in enumerate(self.planes) for _ in planes]
        self.positions[order] = [at for planes in self.planes for at in range(len(planes))]
        self.voxel_sizes = [images.voxel_size(p[0]) for p in self.planes] if along else []
        if along != "Z":
            self.voxel_sizes = [size and size._replace(z=None) for size in self.voxel_sizes]

    def of(self, index: int) -> Volume:
        """Return the planes of the volume that one is in."""
        return self.planes[self.numbers[index]]

    def name(self, planes: Volume) -> str:
        """Return a name for some planes in a row, such as "a.tif[8–23]"."""
        first, last = (split_page(self._images.entries[planes[i]].name) for i in (0, -1))
        return "".join(first) if len(planes) == 1 else f"{first[0]}{first[1][:-1]}–{last[1][1:]}"

    def padded(self, index: int, depth: int) -> Volume:
        """Return the volume of a plane, mirrored at its end if it has fewer planes than `depth`."""
        planes = self.of(index)
        if len(planes) >= depth:
            return planes
        return np.pad(planes, (0, depth - len(planes)), "reflect").tolist()

    def slab(self, index: int, deep: float, depth: int) -> Volume:
        """Return `depth` planes in a row, among which one lies so deep (0 to 1), if it can."""
        planes = self.padded(index, depth)
        first = min(max(int(self.positions[index]) - int(deep * depth), 0), len(planes) - depth)
        return planes[first : first + depth]

    def covering(self, depth: int) -> list[int]:
        """Return the first planes of the fewest slabs that cover all volumes, in rising order."""
        return sorted(
            planes[start] for planes in self.planes for start in tile_starts(len(planes), depth)
        )

    def turns(self, size: Shape, keeps_voxels: bool) -> np.ndarray:
        """Return for each plane the bits of the turns that leave a crop's sides and voxels alike.

        Unless the crops and their targets have the files' own voxels, Z is never swapped.
        """
        if self.along is None:
            return np.full(len(self.numbers), _turns((0, *size), None, False) & ~FLIP_DEEP)
        return np.array([_turns(size, v, keeps_voxels) for v in self.voxel_sizes])[self.numbers]


def tile_starts(side: int, span: int) -> list[int]:
    """Return where the fewest windows of `span` start that cover a side from end to end."""
    if side <= span:
        return [0]
    return np.linspace(0, side - span, -(-side // span)).round().astype(int).tolist()


def _turns(size: Shape, voxel: VoxelSize | None, swaps_depth: bool) -> int:
    sides = (voxel.z if swaps_depth else None, voxel.y, voxel.x) if voxel else (None, 1, 1)
    swaps = {SWAP_AXES: (1, 2), SWAP_DEEP_DOWN: (0, 1), SWAP_DEEP_ACROSS: (0, 2)}
    equal = (
        bit for bit, (a, b) in swaps.items() if size[a] == size[b] and are_equal(sides[a], sides[b])
    )
    return FLIP_ACROSS + FLIP_DOWN + FLIP_DEEP + sum(equal)

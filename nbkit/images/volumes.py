"""Groups planes into volumes: runs of consecutive planes of one stack along one axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.origins import Page

Volume = list[int]
"""The positions of a volume's planes among some pages or entries, from the first to the last."""


def group_planes(pages: Iterable[Page | None], axis: str | None) -> list[Volume]:
    """Return the volumes along an axis such as "Z", in the order of their first planes.

    Each page is in exactly one. A page is a volume by itself if its stack lacks the axis, if `axis`
    is None, or if it is None. Where planes are left out, a new volume begins.
    """
    volumes: list[Volume] = []
    awaited: dict[Page, Volume] = {}
    for index, page in enumerate(pages):
        volume = awaited.pop(page, []) if page else []
        if not volume:
            volumes.append(volume)
        volume.append(index)
        if page and axis and (following := _next_along(page, axis)):
            awaited[following] = volume
    return volumes


def _next_along(page: Page, axis: str) -> Page | None:
    axes = page.stack.separate_axes
    for place, (letter, length) in enumerate(axes):
        step = math.prod(size for _, size in axes[place + 1 :])
        if letter == axis and page.position // step % length < length - 1:
            return Page(page.stack, page.position + step)
    return None


def typical_voxel_size(sizes: Sequence[VoxelSize | None]) -> VoxelSize | None:
    """Return the one with the median proportions, of those that say most about their voxels."""
    known = [size for size in sizes if size]
    known = [size for size in known if size.z] or known
    known.sort(key=lambda size: ((size.z or 0) / size.x, (size.in_unit("µm") or size).x))
    return known[(len(known) - 1) // 2] if known else None

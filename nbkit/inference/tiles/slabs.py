"""Keeps label images until they are written."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from nbkit.backend import Shape
from nbkit.inference.tiles.tiling import Box

IN_MEMORY = 2**21


@contextmanager
def spool(folder: Path) -> Iterator[IO[bytes]]:
    """Open a file that stays in memory while it is small, and leaves nothing in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.SpooledTemporaryFile(IN_MEMORY, dir=str(folder)) as file:
        yield file


def _read(file: Any, offset: int, shape: Shape, dtype: Any) -> np.ndarray:
    values = np.empty(shape, dtype)
    file.seek(offset)
    file.readinto(values.data)
    return values


def kept(
    images: Iterable[np.ndarray], order: Sequence[int], file: IO[bytes]
) -> Callable[[Sequence[int], Box], np.ndarray]:
    """Store images, which have these positions, and return the function that reads boxes."""
    offsets = {}
    for position, image in zip(order or itertools.count(), images, strict=False):
        offsets[position] = file.seek(0, 2)
        file.write(np.ascontiguousarray(image).data)

    def read(positions: Sequence[int], window: Box) -> np.ndarray:
        rows, columns = window
        start, shape = rows.start * image[0].nbytes, (rows.stop - rows.start, *image.shape[1:])
        bands = (_read(file, offsets[at] + start, shape, image.dtype) for at in positions)
        return np.stack([band[:, columns].copy() for band in bands])

    return read

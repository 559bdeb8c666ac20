"""The cost of a crop from a Zarr array, and of hashing a store of many chunks."""

import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import nbkit as nk
from nbkit.images import digests

SIDE, CHUNK, CROP, CROPS, FILES = 4096, 256, 64, 300, 100_000


def crops(path: Path, **layout) -> None:
    rng = np.random.default_rng(0)
    values = rng.poisson(100, (SIDE, SIDE)).astype(np.uint16)
    zarr.create_array(path, data=values, chunks=(CHUNK, CHUNK), **layout)
    read = nk.get_images(path, "auto").entries[0].origin.series[0].read_box
    corners, times = rng.integers(0, SIDE - CROP, (CROPS, 2)).tolist(), []
    for take in lambda box: read(None, box), zarr.open_array(path, mode="r").__getitem__:
        start = time.perf_counter()
        for top, left in corners:
            take((slice(top, top + CROP), slice(left, left + CROP)))
        times.append(1000 * (time.perf_counter() - start) / CROPS)
    print(
        f"A crop that is in no cache, {path.stem}: {times[0]:.2f} ms, zarr alone {times[1]:.2f} ms"
    )


def hashes(path: Path) -> None:
    zarr.create_array(path, shape=(1600, FILES // 100 * 16), chunks=(16, 16), dtype="u1")
    for row in range(100):
        (folder := path / "c" / str(row)).mkdir(parents=True)
        for column in range(FILES // 100):
            (folder / str(column)).write_bytes(bytes(256))
    time.sleep(0.1)
    origin = nk.get_images(path, "auto").entries[0].origin
    for label in "at first", "unchanged":
        start = time.perf_counter()
        digests.of_origin(origin)
        print(f"Hashing {FILES:,} small chunks, {label}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        crops(Path(folder, "Zarr 2.zarr"), zarr_format=2)
        crops(Path(folder, "Zarr 3.zarr"))
        crops(Path(folder, "shards.zarr"), shards=(2048, 2048))
        hashes(Path(folder, "many.zarr"))

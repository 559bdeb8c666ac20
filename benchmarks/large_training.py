"""Training on data that does not fit in memory: python -m benchmarks.large_training [task ...]

Each figure comes from a new process, with a preset's defaults, on a plane or a volume of 16-bit
counts in compressed Zarr chunks. The memory is the peak of the whole process. It needs Linux, and
the extra "formats". The chunks are hard links to a few, so the data takes next to no disk.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import ndimage

import nbkit as nk
from benchmarks.memory import resident

SHAPES = {
    "small-plane": (12_288, 12_288),
    "plane": (50_000, 50_000),
    "small-volume": (320, 1024, 1024),
    "volume": (1280, 2048, 2048),
}
CHUNKS = {2: (512, 512), 3: (64, 64, 64)}
PERIOD = 3
"""The scene repeats after so many chunks along each axis."""


def write(folder: Path, shape: tuple[int, ...]) -> None:
    """Write image.zarr, clean.zarr and mask.zarr: blobs on a tenth of the pixels, with noise."""
    import zarr

    chunks, rng = CHUNKS[len(shape)], np.random.default_rng(0)
    sides = [PERIOD * side for side in chunks]
    field = ndimage.gaussian_filter(rng.standard_normal(sides, np.float32), 4, mode="wrap")
    mask = np.uint8(field > np.quantile(field, 0.9))
    clean = 1000 + 600 * ndimage.gaussian_filter(np.float32(mask), 1, mode="wrap")
    arrays = {"image": np.uint16(rng.normal(clean, 150)), "clean": np.uint16(clean), "mask": mask}
    for name, values in arrays.items():
        path, names = folder / f"{name}.zarr", list("zyx"[-len(shape) :])
        array = zarr.create_array(
            path,
            shape=shape,
            chunks=chunks,
            dtype=values.dtype,
            dimension_names=names,
            config={"write_empty_chunks": True},
        )
        array[*map(slice, sides)] = values
        for place in itertools.product(*map(range, array.cdata_shape)):
            if max(place) >= PERIOD:
                link, first = (
                    path.joinpath("c", *map(str, each)) for each in (place, np.mod(place, PERIOD))
                )
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(first, link)


def measure(task: str, folder: str, steps: int, scores: bool) -> None:
    """Print the times to the first step, of later steps and of scoring, with the peak memory."""
    targets = {"segment": "mask", "instances": "mask", "pairs": "clean"}.get(task)
    start = time.perf_counter()
    run = nk.preset(task, f"{folder}/image.zarr", targets=targets and f"{folder}/{targets}.zarr")
    run.step(1)
    print(f"first step after {time.perf_counter() - start:.0f} s", end=", ", flush=True)
    run.step(steps // 4)
    start = time.perf_counter()
    run.step(steps)
    rate = steps / (time.perf_counter() - start)
    run.save(f"{folder}/run.nbkit")
    print(f"{rate:.0f} steps/s, peak {resident('VmHWM:'):.0f} MB", end="", flush=True)
    if scores:
        start = time.perf_counter()
        name, score = next(iter(run.evaluate().items()))
        seconds, peak = time.perf_counter() - start, resident("VmHWM:")
        print(f"; evaluate {seconds:.0f} s, peak {peak:.0f} MB, {name} {score:.3g}", end="")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["denoise", "segment"])
    parser.add_argument("--data", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--no-scores", action="store_true", help="leave out evaluate()")
    given = parser.parse_args()
    for name in given.data:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), SHAPES[name])
            for task in given.tasks:
                print(f"{task}, {' × '.join(map(str, SHAPES[name]))}: ", end="", flush=True)
                arguments = task, folder, given.steps, not given.no_scores
                code = f"from benchmarks.large_training import measure; measure{arguments}"
                subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    main()

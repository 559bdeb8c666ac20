"""The peak memory and the time of `restore` for planes and volumes far larger than 1 GB.

python -m benchmarks.large_data [planes] [volumes] [presets] [peer] [--scale 0.1] [--folder DIR]

Each figure is that of a whole new process, and needs Linux. The models are the presets' own,
trained briefly. Windows of each result are first checked against `predict`. At the full scale this
takes over an hour, and 30 GB in the folder.

The peer is Dask's `map_overlap` with ONNX Runtime, from Zarr to Zarr, with the exported model.
"""

import argparse
import functools
import itertools
import math
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nbkit as nk
from nbkit.backend.cpu.threads import get_threads
from nbkit.images.formats.series import Decoding
from nbkit.inference.restore import restore
from nbkit.nn.tracing import receptive_field

PLANES = (12_500, 12_500), (50_000, 50_000)
VOLUMES = (500, 1_000, 1_000), (1_252, 2_000, 2_000)
TASKS = "autoencode", "denoise", "self-denoise", "upscale", "pairs", "segment", "instances"
PERIOD = {2: 512, 3: 64}
"""The side of a chunk. All have the same cells, and noise of their own."""


def cells(rank: int) -> np.ndarray:
    """Return a label image of one chunk."""
    from scipy import ndimage

    waves = np.random.default_rng(0).normal(size=[PERIOD[rank]] * rank)
    waves = ndimage.gaussian_filter(waves, 4, mode="wrap")
    return ndimage.label(waves > 1.2 * waves.std())[0].astype(np.uint16)


def pieces(shape: tuple[int, ...]) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Yield the chunks of a noisy image of 16 bits, with their places."""
    side, rng = PERIOD[len(shape)], np.random.default_rng(1)
    clean = np.where(cells(len(shape)), 1500, 400).astype(np.uint16)
    for corner in itertools.product(*(range(0, n, side) for n in shape)):
        box = tuple(slice(at, min(at + side, n)) for at, n in zip(corner, shape, strict=True))
        values = clean + rng.integers(0, 512, clean.shape, np.uint16)
        yield box, values[tuple(slice(part.stop - part.start) for part in box)]


def write(path: Path, shape: tuple[int, ...]) -> Path:
    import h5py
    import tifffile
    import zarr

    chunks, axes = (PERIOD[len(shape)],) * len(shape), "zyx"[-len(shape) :]
    if path.suffix == ".tif":
        tiles = (values for _, values in pieces(shape))
        options: Any = {"tile": chunks, "compression": "zstd", "bigtiff": True}
        tifffile.imwrite(path, tiles, shape=shape, dtype="u2", **options)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            array = file.create_dataset("raw", shape, "u2", chunks=chunks)
            for box, values in pieces(shape):
                array[box] = values
    else:
        scale = {"type": "scale", "scale": [1.0] * len(shape)}
        image = {
            "axes": [{"name": axis, "type": "space"} for axis in axes],
            "datasets": [{"path": "0", "coordinateTransformations": [scale]}],
        }
        group = zarr.create_group(
            path, attributes={"ome": {"version": "0.5", "multiscales": [image]}}
        )
        array = group.create_array(
            "0", shape=shape, dtype="u2", chunks=chunks, dimension_names=axes
        )
        for box, values in pieces(shape):
            array[box] = values
    return path


def trained(task: str, rank: int) -> nk.Layer:
    """Return a preset's model. Its units are fixed, so that a window gives what the whole does."""
    import tifffile

    ((_, image),), labels = pieces((PERIOD[rank],) * rank), cells(rank)
    targets = {"pairs": image // 2, "segment": np.uint8(labels > 0), "instances": labels}
    # Cubic voxels give the widest halo.
    saved: Any = {"axes": "ZYX"[-rank:], "spacing": 1, "unit": "um"}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name, values in ("images", image), ("targets", targets.get(task, image)):
            Path(folder, name).mkdir()
            tifffile.imwrite(f"{folder}/{name}/a.tif", values, imagej=True, metadata=saved)
        options: Any = {"targets": f"{folder}/targets"} if task in targets else {}
        options |= {"model_size": "small", "device": "cpu", "normalize": "percentile"}
        run = nk.preset(task, f"{folder}/images", steps=60, **options)
        run.fit(progress=False)
        return run.model


def window(path: Path, box: tuple[slice, ...]) -> np.ndarray:
    origin = nk.get_images(path, "native", axes=(axes := "ZYX"[-len(box) :])).entries[0].origin
    pages = origin.pages(axes, True)
    pixels = origin.box(pages[box[0]] if len(box) > 2 else pages, box[-2:], Decoding.ON_WHITE)
    return pixels[..., 0] if len(box) > 2 else pixels[0, ..., 0]


def check(model: nk.Layer, source: Path, result: Path, shape: tuple[int, ...]) -> None:
    """Compare two corners and the middle with `predict` on their surroundings."""
    fields, encoding = receptive_field(model) or (), model.image_encoding
    side = 1024 if len(shape) == 2 else 48
    for share in 0, 0.5, 1:
        outer, inner, stored = [], [], []
        for n, field in zip(shape, fields, strict=True):
            start, margin = int(share * max(n - side, 0)), math.ceil(field.halo)
            first, stop = max(start - margin, 0) // 16 * 16, min(start + side, n)
            outer.append(slice(first, min(-(-(stop + margin) // 16) * 16, n)))
            stored.append(slice(int(start * field.scale), int(stop * field.scale)))
            inner.append(
                slice(int((start - first) * field.scale), int((stop - first) * field.scale))
            )
        expected = model.predict(window(source, tuple(outer)), device="cpu")[*inner]
        found = window(result, tuple(stored))
        if encoding.targets.are_objects:  # An object that the window cuts may be dropped.
            assert np.mean((found > 0) == (expected > 0)) > 0.98
        elif encoding.head:
            assert np.mean(found == expected.argmax(axis=-1)) > 0.9999
        else:
            np.testing.assert_allclose(found, (65535 * expected[..., 0]).clip(0, 65535), atol=1)


def with_nbkit(folder: Path, source: str, rank: int) -> None:
    model = pickle.loads((folder / "model.pickle").read_bytes())
    done = restore(model, source, folder / "out", "cpu", "ZYX"[-rank:], lambda *_: None)
    assert done.written, done.failed


def with_dask(folder: Path, source: str, rank: int) -> None:
    import dask.array
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    fields = receptive_field(pickle.loads((folder / "model.pickle").read_bytes())) or ()
    depth = tuple(math.ceil(field.halo / field.multiple) * field.multiple for field in fields)

    def through(block: np.ndarray) -> np.ndarray:
        (y,) = session.run(None, {"input": block[None, None] / np.float32(65535)})
        return np.rint(65535 * y[0, 0].clip(0, 1)).astype(np.uint16)

    array = dask.array.from_zarr(f"{source}/0").rechunk(2 * PERIOD[rank])
    result = array.map_overlap(through, depth=depth, boundary="none", meta=np.empty(0, "u2"))
    with dask.config.set(scheduler="synchronous"):  # ONNX Runtime has the threads.
        result.rechunk(2 * PERIOD[rank]).to_zarr(folder / "out" / "a.zarr")


def in_new_process(function: Any, folder: Path, source: Path, rank: int) -> tuple[float, float]:
    """Return the peak memory in MB, and the seconds."""
    code = (
        f"from benchmarks.large_data import *; {function.__name__}(Path({str(folder)!r}), "
        f"{str(source)!r}, {rank}); print(Path('/proc/self/status').read_text())"
    )
    start = time.perf_counter()
    status = subprocess.check_output([sys.executable, "-c", code], text=True)
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6, time.perf_counter() - start


def measure(task: str, model: nk.Layer, source: Path, shape: tuple[int, ...], peer: bool) -> None:
    with tempfile.TemporaryDirectory(dir=source.parent) as name:
        (folder := Path(name)).joinpath("model.pickle").write_bytes(pickle.dumps(model))
        peak, took = in_new_process(with_nbkit, folder, source, len(shape))
        check(model, source, folder / "out" / source.name, shape)
        size = f"{'×'.join(map(str, shape))} ({2 * math.prod(shape) / 1e9:.2f} GB)"
        line = f"{task}, {source.suffix}, {size}: peak {peak:.0f} MB, {took:.0f} s"
        if peer:
            (folder / "out").rename(folder / "ours")
            model.to_onnx(folder / "model.onnx")
            their_peak, theirs = in_new_process(with_dask, folder, source, len(shape))
            check(model, source, folder / "out" / source.name, shape)
            line += f"; the peer {their_peak:.0f} MB, {theirs:.0f} s: {theirs / took:.2f}x"
        print(line, flush=True)


def cases(part: str) -> Iterator[tuple[tuple[int, ...], str, tuple[str, ...]]]:
    """Yield the shape and the ending of each file, with the tasks for it."""
    if part == "planes":
        yield from itertools.product(PLANES, (".tif", ".zarr"), [("denoise",)])
    elif part == "volumes":
        yield from ((shape, ".zarr", ("denoise",)) for shape in VOLUMES)
        yield VOLUMES[0], ".h5", ("denoise",)
    elif part == "presets":
        yield from ((shape, ".zarr", TASKS) for shape in [(6_000, 6_000), (400, 500, 500)])
    else:
        yield from ((shapes[0], ".zarr", ("pairs",)) for shapes in (PLANES, VOLUMES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["planes", "volumes", "presets", "peer"])
    parser.add_argument("--scale", type=float, default=1, help="of every side")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="in the place of the parts' own")
    parser.add_argument("--folder", help="for the files; by default the temporary one")
    arguments, model_for = parser.parse_args(), functools.cache(trained)
    print(f"{get_threads()} threads")
    for part in arguments.parts:
        for full, ending, tasks in cases(part):
            # Whole strides, or the peer's last block would be shifted against the others.
            shape = tuple(max(round(side * arguments.scale) // 4 * 4, 64) for side in full)
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                source = write(Path(folder, f"a{ending}"), shape)
                for task in arguments.tasks or tasks:
                    measure(task, model_for(task, len(shape)), source, shape, part == "peer")


if __name__ == "__main__":
    main()

"""Prediction beside ONNX Runtime.

python -m benchmarks.prediction [images] [volume]

Both get one float32 array. nbkit is timed through `predict`, tiling included. ONNX Runtime gets the
whole array in its own layout, a graph of fixed size, and all of its optimisations.
"""

import argparse
import io
import warnings

import numpy as np

import nbkit as nk
from benchmarks.timing import race
from benchmarks.workloads import denoiser
from nbkit.backend.cpu.threads import get_threads

SIDE = 1024
CASES = [(32, 1), (48, 3), (50, 1), (64, 1), (128, 1)]
VOLUME = 48, 320, 320


def compare(model: nk.Layer, shape: tuple[int, ...]) -> str:
    import onnxruntime
    import torch

    from tests.support.twins import twin

    image = np.random.default_rng(0).random(shape, np.float32)
    planes, exported = np.ascontiguousarray(np.moveaxis(image, -1, 0)[None]), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        module = twin(model, torch.float32).eval()
        torch.onnx.export(
            module, (torch.tensor(planes),), exported, input_names=["x"], dynamo=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_threads()
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    sides = {
        "nbkit": lambda: model.predict(image, device="cpu"),
        "ONNX Runtime": lambda: np.moveaxis(session.run(None, {"x": planes})[0][0], 0, -1),
    }
    np.testing.assert_allclose(*(side() for side in sides.values()), atol=1e-4)
    repeated = {k: lambda times, f=f: [f() for _ in range(times)] for k, f in sides.items()}
    ours, theirs = race(repeated, rounds=3, fewest=1).values()
    peer = f"ONNX Runtime {onnxruntime.__version__}"
    return f"nbkit {ours:.0f} ms, {peer} {theirs:.0f} ms: {theirs / ours:.2f}x"


def images() -> None:
    for width, channels in CASES:
        model = denoiser(width, channels).build((64, 64, channels))
        times = compare(model, (SIDE, SIDE, channels))
        print(f"{SIDE}² pixels, width {width}, {channels} channels: {times}", flush=True)


def volume() -> None:
    """The network of "segment", on a volume that does not fit into one tile."""
    model = nk.UNet([16, 32, 48, 64], 2, batch_norm=True, strides=[(1, 2, 2), 2, 2])
    print(f"{VOLUME} voxels: {compare(model.build((20, 40, 40, 1)), (*VOLUME, 1))}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (images, volume)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    print(f"{get_threads()} threads")
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()

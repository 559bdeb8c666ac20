"""A short load for compute-sanitizer: the self-check, some training steps, and each function."""

import sys

import numpy as np

import nbkit as nk
from nbkit.backend.cuda.self_check import find_fault
from tests.graph import cases
from tests.support import devices, small


def main(kind: str = "cuda") -> None:
    for name in kind, f"{kind}-fma":
        device = devices.make(name)
        if kind == "cuda":  # Without its pool, each array has its own bounds for the sanitizer.
            device.xp.cuda.set_allocator(None)
        assert find_fault(device) is None
        model = nk.Sequential(
            nk.Autoencoder(
                nk.Encoder([12, 68], 5, batch_norm=True), nk.Decoder([68, 12], 12), skips=True
            ),
            nk.Residual(nk.Dropout(0.1), nk.Conv(12, 1, stride=2), nk.Upsample(2)),
            nk.Conv(12, 3, stride=2),
            nk.PixelShuffle(2),
            nk.Sigmoid(),
        )
        run = nk.Run(model, small.crops(size=(10, 14)), nk.Adam(), device=device)
        run.step(3)
        print(name, run.history["loss"])
        cases.run_all(device, np.random.default_rng(0))


if __name__ == "__main__":
    main(*sys.argv[1:])

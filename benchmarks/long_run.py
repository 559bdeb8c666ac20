"""What snapshots cost, and what grows over 100,000 steps."""

import gc
import time
import tracemalloc
from pathlib import Path

import numpy as np

import nbkit as nk
from benchmarks.workloads import WORKLOADS


def resident_mb() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def traced_mb() -> np.ndarray:
    """Of the history, and of everything else but the snapshots, which have their budget."""
    gc.collect()
    sizes = {"history.py": 0, "host.py": 0}
    files = tracemalloc.take_snapshot().statistics("filename")
    for file in files:
        sizes[Path(file.traceback[0].filename).name] = file.size
    rest = sum(file.size for file in files) - sizes["history.py"] - sizes["host.py"]
    return np.array([sizes["history.py"], rest]) / 1e6


def snapshot_share() -> None:
    workload = WORKLOADS["small"]
    run = nk.Run(workload.model(), workload.data(), nk.Adam(), device="cpu")
    start = time.perf_counter()
    run.fit(8000, progress=False)
    seconds, snapshots = time.perf_counter() - start, run._view.driver._loop.journal.snapshots
    held = sum(shot.state.nbytes for shot in snapshots.kept) / 2**20
    print(
        f"small with Adam: snapshots took {snapshots.seconds / seconds:.2%} of {seconds:.0f} s; "
        f"{len(snapshots.kept)} are kept, in {held:.0f} MiB"
    )


def growth() -> None:
    train, held_out = nk.sample_images().split(0.2)
    model = nk.Autoencoder(nk.Encoder([16], 8), nk.Decoder([16], 3))
    run = nk.Run(model, nk.Crops(train, 16, 4), nk.Adam(), validation=held_out, device="cpu")
    while (
        len(run._view.driver._loop.journal.snapshots.kept) < 64
    ):  # Until their number is at its cap.
        run.fit(10_000, progress=False)
    tracemalloc.start()
    run.fit(20_000, progress=False)  # What is replaced in the ordinary course is now traced too.
    before, resident = traced_mb(), resident_mb()
    run.fit(100_000, progress=False)
    history, rest = traced_mb() - before
    tracemalloc.stop()
    print(
        f"over 100,000 more steps the history grew by {history:.2f} MB and all else by "
        f"{rest:.2f} MB; resident memory by {resident_mb() - resident:.1f} MB"
    )


if __name__ == "__main__":
    growth()
    snapshot_share()

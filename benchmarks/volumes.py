"""Each preset on made-up stacks, as volumes and slice by slice.

python -m benchmarks.volumes [TASK ...] [--seconds S] [--spacing PIXELS]

The stacks show nuclei and fibres. "sparse" is the task "segment" with every sixteenth mask drawn.
Each run has its default length or, with --seconds, as many steps as take so much processor time.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from scipy import ndimage

import nbkit as nk
from nbkit.run import view_of

SHAPE, PHOTONS, NOISE = (48, 128, 128), 6, 0.1
TASKS = "denoise", "pairs", "upscale", "autoencode", "segment", "sparse"


def specimen(spacing: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a stack in 0..1, and its classes: nuclei (1) and fibres (2)."""

    def field(width: float) -> np.ndarray:
        widths = width / spacing, width, width
        values = ndimage.gaussian_filter(rng.normal(size=SHAPE), widths, mode="wrap")
        return values / values.std()

    labels = np.where(field(5) > 1.1, 1, 2 * (np.hypot(field(7), field(7)) < 0.3))
    brightness = 0.1 + (labels > 0) * 0.45 * np.exp(0.25 * field(1.5))
    blurred = ndimage.gaussian_filter(brightness, (1.2 / spacing, 0.7, 0.7))
    return blurred.clip(0, 1), labels.astype(np.uint8)


def write(folder: Path, count: int, spacing: float, rng: np.random.Generator) -> None:
    metadata = {"axes": "ZYX", "unit": "um", "spacing": spacing}
    for number in range(count):
        clean, labels = specimen(spacing, rng)
        stacks = {
            "clean": np.uint8(255 * clean),
            "dim": np.uint8(np.minimum(rng.poisson(PHOTONS * clean) * 255 / PHOTONS, 255)),
            "masks": labels,
            "sparse": np.where(np.arange(len(labels))[:, None, None] % 16 == 8, labels, 255),
        }
        for kind, stack in stacks.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(folder / kind / f"{number}.tif", stack, imagej=True, metadata=metadata)


def sources(task: str, folder: Path) -> tuple[Path, Path | None]:
    targets = {"pairs": "clean", "segment": "masks", "sparse": "sparse"}.get(task)
    return (folder / "dim", folder / targets) if targets else (folder / "clean", None)


def new_run(task: str, folder: Path, **options: Any) -> nk.Run:
    source, targets = sources(task, folder)
    options |= {"noise": NOISE} if task == "denoise" else {}
    name = "segment" if task == "sparse" else task
    return nk.preset(name, source, targets=targets, validation=None, **options)


def steps_in(seconds: float, run: nk.Run) -> int:
    run.step(3)
    start = time.process_time()
    while (took := time.process_time() - start) < seconds / 30:
        run.step(5)
    return int((run.steps_done - 3) * seconds / took)


def score(task: str, run: nk.Run, folder: Path) -> str:
    """Score all voxels together, as a mean over slices is not the same as one over volumes."""
    if task in ("segment", "sparse"):
        test = nk.get_pairs(*sources("segment", folder), "auto", target_mode="labels")
        return f"IoU {run.evaluate(test)['iou']:.3f}"
    source, targets = sources(task, folder)
    test = nk.get_pairs(source, targets, "auto") if targets else nk.get_images(source, "auto")
    pairs = view_of(run).recipe.data.applied_to(test, "test").whole_pairs()
    error = np.mean([np.square(run.model(x) - y).mean() for x, y in pairs])
    return f"{-10 * np.log10(error):.2f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--spacing", type=float, default=2, help="between slices, in pixels")
    given, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        train, test = Path(name, "train"), Path(name, "test")
        write(train, 2, given.spacing, rng)
        write(test, 1, given.spacing, rng)
        for task in given.tasks:
            for dims in 2, 3:
                steps = given.seconds and steps_in(given.seconds, new_run(task, train, dims=dims))
                run, start = new_run(task, train, dims=dims, steps=steps), time.process_time()
                run.fit(progress=False)
                took = f"{run.steps_done:,} steps, {time.process_time() - start:.0f} s of CPU"
                print(f"{task}, dims={dims}: {score(task, run, test)} ({took})", flush=True)


if __name__ == "__main__":
    main()

"""The preset "segment" on patches of three textures, one of them rare, from masks and scribbles.

python -m benchmarks.segmentation [--steps N]

The textures have the same mean. The test images are cut from parts that training never sees.
"""

import argparse
import time

import numpy as np
from scipy.ndimage import gaussian_filter

import nbkit as nk

SIDE, RARE_SHARE, STROKES = 256, 0.02, 4


def mosaics(count: int, columns: slice, rng: np.random.Generator) -> tuple[list, list]:
    photos = nk.sample_images("L")
    textures = np.stack([photos[i][:, columns, 0] - photos[i].mean() + 0.5 for i in (4, 5, 1)])
    images, masks = [], []
    for _ in range(count):
        first, second = (
            gaussian_filter(rng.normal(size=(SIDE, SIDE)), s, mode="wrap") for s in (24, 14)
        )
        labels = np.where(second > np.quantile(second, 1 - RARE_SHARE), 2, first > 0)
        patches = np.roll(textures, rng.integers(512), axis=1)[:, :SIDE]
        images.append(np.uint8(255 * labels.choose(patches).clip(0, 1)))
        masks.append(labels.astype(np.uint8))
    return images, masks


def scribbled(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask with only a few strokes through each class, and 255 elsewhere."""
    drawn = np.full_like(mask, 255)
    for label in range(3):
        for row, column in rng.choice(np.argwhere(mask == label), STROKES):
            stroke = np.s_[row : row + 2, max(column - 30, 0) : column + 30]
            drawn[stroke] = mask[stroke]
    return drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int)
    steps, rng = parser.parse_args().steps, np.random.default_rng(0)
    (images, masks), (new, truth) = (
        mosaics(n, np.s_[at : at + SIDE], rng) for n, at in ((20, 0), (10, SIDE))
    )
    test = nk.get_pairs(new, truth, "auto", target_mode="labels")
    for name, targets in ("masks", masks), ("scribbles", [scribbled(mask, rng) for mask in masks]):
        start = time.perf_counter()
        (run := nk.preset("segment", images, targets=targets, steps=steps)).fit(progress=False)
        took, scores = time.perf_counter() - start, run.evaluate(test)
        each = ", ".join(f"{scores[f'iou/{label}']:.2f}" for label in range(3))
        print(
            f"{name} on {np.mean(np.not_equal(targets, 255)):.0%} of the pixels: IoU {each}; mean "
            f"{scores['iou']:.2f}, guessing {scores['baseline_iou']:.2f} "
            f"({run.steps_done:,} steps, {took:.0f} s)",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""The preset "instances" at its defaults, beside a watershed that is tuned on the training images.

python -m benchmarks.instances [SET ...] [--steps N] [--seed N]

A SET is one of the made-up ones, or a folder with train/images, train/labels, test/images and
test/labels. Only the scores are taken on the test images. By default all made-up sets are run.
"""

import argparse
import functools
import itertools
import time
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage import filters, measure, morphology, segmentation

import nbkit as nk
from nbkit.images.objects.matching import Counts, match

SIDE, IMAGES = 256, 8


def smooth_noise(rng: np.random.Generator, width: float, shape=(SIDE, SIDE)) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.normal(size=shape), width)
    return field / field.std()


def photographed(clean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(30 * (0.15 + ndimage.gaussian_filter(clean, 1))).astype(np.uint16)


def cells(rng: np.random.Generator, width: int = 18, side: int = SIDE) -> tuple:
    """Cells that all touch, with no background. Only their walls are stained, and unevenly."""
    shape, count = (side, side), side**2 // width**2
    seeds = np.zeros(shape, int)
    seeds[tuple(rng.integers(side, size=(2, count)))] = np.arange(1, count + 1)
    bent = np.indices(shape) + [width / 10 * smooth_noise(rng, width / 3, shape) for _ in shape]
    filled = segmentation.expand_labels(seeds, side)
    labels = ndimage.map_coordinates(filled, bent, order=0, mode="nearest")
    walls = segmentation.find_boundaries(labels) * (1 + 0.4 * smooth_noise(rng, 4, shape)).clip(0.1)
    return photographed(0.6 * walls + rng.uniform(0, 0.25, count + 1)[labels], rng), labels


def laid_down(masks, overlap: float, rng: np.random.Generator) -> tuple:
    """Bright objects with dimmer edges. One is left out if earlier ones hide or cut too much."""
    labels = np.zeros((SIDE, SIDE), int)
    for number, mask in enumerate(masks, 1):
        free = mask & (labels == 0)
        if free.sum() > (1 - overlap) * mask.sum() and ndimage.label(free)[1] == 1:
            labels[free] = number
    shades = rng.uniform(0.5, 1, labels.max() + 1)[labels] * (labels > 0)
    return photographed(
        shades * np.where(segmentation.find_boundaries(labels), 0.6, 1), rng
    ), labels


def worms(rng: np.random.Generator) -> tuple:
    """Long, bent objects of uneven width."""

    def worm() -> np.ndarray:
        bends = rng.normal(rng.normal(0, 0.02), 0.06, rng.integers(30, 140))
        angles = rng.uniform(0, 2 * np.pi) + bends.cumsum()
        path = rng.uniform(5, SIDE - 5, (2, 1)) + np.cumsum([np.sin(angles), np.cos(angles)], 1)
        around = np.ones((SIDE, SIDE), bool)
        around[*path[:, ((path >= 0) & (path < SIDE)).all(axis=0)].astype(int)] = False
        widths = rng.uniform(3, 6) * (1 + 0.23 * smooth_noise(rng, 6))
        return ndimage.distance_transform_edt(around) < widths

    return laid_down((worm() for _ in range(60)), 0.06, rng)


def discs(rng: np.random.Generator) -> tuple:
    """Round objects from 4 to 140 pixels across."""
    radii = np.r_[rng.uniform(30, 70, 3), rng.uniform(8, 20, 25), rng.uniform(2, 5, 100)]
    y, x = np.indices((SIDE, SIDE))
    centres = rng.uniform(0, SIDE, (len(radii), 2))
    masks = (np.hypot(y - a, x - b) < r for (a, b), r in zip(centres, radii, strict=True))
    return laid_down(masks, 0.25, rng)


MADE_UP = {
    "crowded": cells,
    "large": functools.partial(cells, width=110, side=3 * SIDE),
    "worms": worms,
    "discs": discs,
}


def pairs_of(name: str) -> tuple[nk.ImageSet, nk.ImageSet]:
    """Return the training and the test pairs."""
    if name in MADE_UP:
        rng = np.random.default_rng(0)
        parts = [
            map(list, zip(*(MADE_UP[name](rng) for _ in range(IMAGES)), strict=True)) for _ in "ab"
        ]
    else:
        parts = [
            (Path(name, part, "images"), Path(name, part, "labels")) for part in ("train", "test")
        ]
    train, test = (nk.get_pairs(*part, "auto", target_mode="labels") for part in parts)
    return train, test


def arrays_of(pairs: nk.ImageSet) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each image or volume with its labels."""
    return [
        tuple(
            np.squeeze([side[index][..., 0] for index in volume]) for side in (pairs, pairs.targets)
        )
        for volume in pairs.volumes()
    ]


def otsu_and_watershed(image: np.ndarray, spacing: list, blur: float, depth: float) -> np.ndarray:
    """Threshold the image, and part it where the distance from the background has a neck.

    Specks are dropped.
    """
    smooth = ndimage.gaussian_filter(image, np.divide(blur, spacing))
    inside = smooth > filters.threshold_otsu(smooth)
    distances = ndimage.distance_transform_edt(inside, spacing)
    tops = morphology.reconstruction(distances - depth, distances)
    markers = measure.label(morphology.local_maxima(tops) & inside)
    labels = segmentation.watershed(-distances, markers, mask=inside)
    sizes = np.bincount(labels.ravel())
    return labels * (sizes >= np.percentile(sizes[1:], 75) / 20)[labels]


def watershed_of_walls(image: np.ndarray, spacing: list, blur: float, depth: float) -> np.ndarray:
    """Flood the image from its deep minima."""
    smooth = ndimage.gaussian_filter(image, np.divide(blur, spacing))
    filled = morphology.reconstruction(smooth + depth * smooth.std() / 4, smooth, "erosion")
    return segmentation.watershed(smooth, measure.label(morphology.local_minima(filled)))


def f1(find, pairs: list) -> float:
    each = (match(find(image), true.astype(int)).counts for image, true in pairs)
    return functools.reduce(Counts.plus, each).scores()["f1"]


def peer_score(train: nk.ImageSet, test: nk.ImageSet) -> float:
    """Return the test score of the watershed that does best on the first training image."""
    tuning, voxel = arrays_of(train)[:1], train.voxel_size(0)
    spacing = [voxel.z / voxel.x if voxel else 1, 1, 1][-tuning[0][0].ndim :]
    method = watershed_of_walls if tuning[0][1].all() else otsu_and_watershed
    candidates = [
        functools.partial(method, spacing=spacing, blur=blur, depth=depth)
        for blur, depth in itertools.product((1, 2, 4), (0.5, 1, 2, 4))
    ]
    return f1(max(candidates, key=lambda find: f1(find, tuning)), arrays_of(test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(MADE_UP))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for name in given.sets:
        (train, test), start, work = pairs_of(name), time.perf_counter(), time.process_time()
        run = nk.preset("instances", train, steps=given.steps, seed=given.seed)
        run.fit(progress=False)
        took, work = time.perf_counter() - start, time.process_time() - work
        scores = run.evaluate(test)
        print(
            f"{Path(name).name}: F1 {scores['f1']:.3f} of {scores['true_objects']:,} objects "
            f"(precision {scores['precision']:.3f}, recall {scores['recall']:.3f}, mean IoU "
            f"{scores['mean_iou']:.3f}); a watershed {peer_score(train, test):.3f}. "
            f"{run.steps_done:,} steps, {took:.0f} s ({work:.0f} s of CPU time), "
            f"{run.model.image_encoding.thresholds}",
            flush=True,
        )


if __name__ == "__main__":
    main()

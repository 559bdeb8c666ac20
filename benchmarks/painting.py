"""A dozen scripted strokes on one image: the preset "segment" against a random forest.

python -m benchmarks.painting DATA [--seeds N ...]

DATA has the folders images and masks, in which 0 is one class and any other value the other. For
each seed another image is painted on, and the rest are scored. The forest is scikit-learn's, on
scikit-image's multiscale features, with the settings that score best on those very images.
The preset was tuned on seeds below 110.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

import nbkit as nk
from nbkit.images.strokes import Stroke, paint

CLASSES = ["zero", "other"]
STROKES, RADIUS, LENGTH, STRIDE, MARGIN = 12, 2.0, 120, 3, 32
STEPS_BETWEEN = 100
"""From one stroke to the next. After the last, the run trains until it rests."""
LARGEST_SIGMAS = 4, 8, 16
FORESTS = [
    {},
    {"class_weight": "balanced", "min_samples_leaf": 5},
    {"max_depth": 10, "max_samples": 0.05},  # As in scikit-image's own example.
]


def read(data: Path) -> tuple[list[str], list[np.ndarray], list[np.ndarray]]:
    """Return the names, the images, and the masks as positions in `CLASSES`."""
    pairs = nk.get_pairs(data / "images", data / "masks", "auto", target_mode="labels")
    return pairs.names, list(pairs), [(mask[..., 0] > 0).astype(int) for mask in pairs.targets]


def scripted_strokes(mask: np.ndarray, seed: int, count: int = STROKES) -> list[Stroke]:
    """Return strokes of each class in turn, as a person would draw them.

    Each starts away from the others and the edges, and goes on while the brush fits its class.
    """
    rng, strokes = np.random.default_rng(seed), []
    rooms = [
        ndimage.distance_transform_edt(np.pad(mask == v, 1))[1:-1, 1:-1] for v in np.unique(mask)
    ]
    for value in itertools.islice(itertools.cycle(range(len(rooms))), count):
        inner = rooms[value][MARGIN:-MARGIN, MARGIN:-MARGIN]
        starts = rng.choice(np.argwhere(inner > RADIUS), 4) + MARGIN
        drawn = np.array([point for stroke in strokes for point in stroke.points] or [(0, 0)])
        start = max(starts, key=lambda point: np.hypot(*(drawn - point).T).min())
        lines = (_line(rooms[value], start, rng) for _ in range(4))
        strokes.append(Stroke(value, RADIUS, max(lines, key=len)))
    return strokes


def _line(room: np.ndarray, start: np.ndarray, rng: np.random.Generator) -> tuple:
    """Return points in a smooth line, which bends to keep `room` for the brush."""
    points, heading = [start.astype(float)], rng.uniform(0, 2 * np.pi)
    bends = np.linspace(-0.8, 0.8, 9)
    while len(points) <= LENGTH // STRIDE:
        headings = heading + rng.normal(0, 0.1) + bends
        steps = STRIDE * np.stack([np.sin(headings), np.cos(headings)])
        near, far = (
            ndimage.map_coordinates(room, points[-1][:, None] + n * steps, order=1) for n in (1, 3)
        )
        merits = np.minimum(near, 2 * RADIUS) + np.minimum(far, 2 * RADIUS) / 2 - abs(bends)
        best = merits.argmax()
        if near[best] < RADIUS - 0.5:
            break
        heading = headings[best]
        points.append(points[-1] + steps[:, best])
    return tuple((round(y, 1), round(x, 1)) for y, x in np.array(points).tolist())


def ious(found: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
    """Return each class's intersection over union, over all the images."""
    a, b = (np.concatenate([each.ravel() for each in side]) for side in (found, masks))
    return np.array(
        [((a == v) & (b == v)).sum() / ((a == v) | (b == v)).sum() for v in np.unique(b)]
    )


def forest_ious(
    painted: np.ndarray, strokes: list[Stroke], images: list[np.ndarray], masks: list[np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the `ious` on some images of a forest that has learnt the strokes, by its settings."""
    labels, scores = np.full(painted.shape[:2], -1), {}
    paint(labels, strokes)
    for sigma in LARGEST_SIGMAS:
        own, *others = (
            multiscale_basic_features(image, sigma_max=sigma, channel_axis=-1)
            for image in (painted, *images)
        )
        for options in FORESTS:
            forest = RandomForestClassifier(100, random_state=0, **options)
            forest.fit(own[labels >= 0], labels[labels >= 0])
            found = [forest.predict(each.reshape(-1, each.shape[-1])) for each in others]
            scores[f"sigma_max={sigma}, {options}"] = ious(found, masks)
    return scores


def model_ious(model: nk.Layer, images: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
    """Return the `ious` of a run's model."""
    return ious([model.predict(image).argmax(axis=-1) for image in images], masks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(110, 115))
    options = parser.parse_args()
    names, images, masks = read(options.data)
    for seed in options.seeds:
        at = seed % len(names)
        strokes = scripted_strokes(masks[at], seed)
        others = [side[:at] + side[at + 1 :] for side in (images, masks)]
        with tempfile.TemporaryDirectory() as directory:
            start = time.perf_counter()
            run = nk.preset(
                "segment", options.data / "images", classes=CLASSES, directory=directory
            )
            for stroke in strokes:
                run.label(names[at], [stroke])
                run.fit(steps=STEPS_BETWEEN, progress=False)
            run.fit(progress=False)
            took, steps = time.perf_counter() - start, run.steps_done
            own = model_ious(run.ema_model, *others)
            run.close()
        forests = forest_ious(images[at], strokes, *others)
        settings = max(forests, key=lambda each: forests[each].mean())
        best = forests[settings]
        print(
            f"seed {seed} on {names[at]}: mean IoU {own.mean():.3f} {own.round(3)} after {steps:,} "
            f"steps and {took:.0f} s; the forest {best.mean():.3f} {best.round(3)} with {settings}",
            flush=True,
        )


if __name__ == "__main__":
    main()

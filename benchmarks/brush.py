"""Painting in JupyterLab and Chromium: how soon the overlay answers, and what a minute gives.

python -m benchmarks.brush [DATA]

The images are two textures in patches. DATA is as for benchmarks.painting, whose strokes are then
drawn with the mouse.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import nbkit as nk
from tests.support.processes.easel import Easel
from tests.support.processes.lab import Lab, jupyterlab

STROKES, SECONDS = 8, 60
TEXTURES = """
import numpy as np
from scipy.ndimage import gaussian_filter

import nbkit as nk

grey = nk.sample_images("L")
patches = gaussian_filter(np.random.default_rng(0).normal(size=(512, 512, 1)), 30) > 0
image = np.tile(np.where(patches, grey[4], grey[5]), (8, 8, 1))[:{side}, :{side}]
run = nk.preset("segment", [image], classes=["gravel", "grass"])
nk.Annotate(run)
"""
FILES = """
import nbkit as nk
from nbkit.run import view_of

run = nk.preset("segment", {folder!r}, classes=["zero", "other"])
nk.Annotate(run)
"""


def answers(lab: Lab, side: int) -> None:
    """Each stroke has the class that the overlay lacks there, which is the hardest to learn."""
    with lab.open(lab.write(TEXTURES.format(side=side)), height=900) as notebook:
        notebook.command("notebook:run-all-cells")
        easel, rng = Easel(notebook, sides=(side, side)), np.random.default_rng(0)
        changed, learnt = [], []
        easel.page.wait_for_timeout(2000)
        easel.page.mouse.move(*easel.at(0, 0))

        def overlay(y: int, x: int) -> np.ndarray:
            """The second class's colour is redder than it is blue, and the first's bluer."""
            offsets = np.stack(np.meshgrid(*[np.arange(-60, 61, 12)] * 2, indexing="ij"), axis=-1)
            colours = easel.colours(np.add(offsets, (y, x)).reshape(-1, 2))
            return np.sign(colours[:, 0] - colours[:, 2]).reshape(offsets.shape[:2])

        for y, x in rng.integers(70, side - 70, (STROKES, 2)).tolist():
            before = overlay(y, x)
            wanted = -before[5, 5] or (-1) ** len(changed)
            easel.press("2" if wanted > 0 else "1")
            easel.drag((y, x - 30), (y, x + 30))
            start = time.monotonic()
            easel.press("l")  # Hides the stroke itself.
            easel.page.wait_for_timeout(50)
            for times, is_done in [
                (changed, lambda now, before=before: (now != before).any()),
                (learnt, lambda now, wanted=wanted: now[5, 5] == wanted),
            ]:
                while not is_done(overlay(y, x)) and time.monotonic() < start + 30:
                    easel.page.wait_for_timeout(40)
                times.append(time.monotonic() - start)
            easel.page.wait_for_timeout(2000)
        for what, times in ("changes", changed), ("has the stroke's class", learnt):
            print(
                f"{side} x {side}: the overlay {what} after {statistics.median(times):.1f} s "
                f"(median), and at most {max(times):.1f} s"
            )


def one_minute(lab: Lab, data: Path) -> None:
    from benchmarks import painting

    _, images, masks = painting.read(data)
    with lab.open(lab.write(FILES.format(folder=str(data / "images"))), height=900) as notebook:
        notebook.command("notebook:run-all-cells")
        easel, start = Easel(notebook, sides=masks[0].shape), time.monotonic()
        easel.page.mouse.move(*easel.at(0, 0))
        easel.press("[")
        for value, _, points in painting.scripted_strokes(masks[0], seed=110):
            easel.press(str(value + 1))
            easel.drag(*points)
        easel.page.wait_for_timeout(1000 * max(start + SECONDS - time.monotonic(), 0))
        steps = notebook.value("[run.pause(), run.save('model.nbkit'), run.steps_done][-1]")
        drawn = notebook.value("[each.strokes[0] for each in view_of(run).overrides.labels]")
    strokes = [painting.Stroke(*stroke) for stroke in drawn]
    ours = painting.model_ious(nk.load_model(lab.folder / "model.nbkit"), images[1:], masks[1:])
    forests = painting.forest_ious(images[0], strokes, images[1:], masks[1:])
    best = max(forests.values(), key=np.mean)
    print(f"IoU of each class: {ours.round(3)} after {steps} steps, forest {best.round(3)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as home, jupyterlab(Path(home)) as lab:
        for side in 512, 4000:
            answers(lab, side)
        if data:
            one_minute(lab, data.resolve())


if __name__ == "__main__":
    main()

"""The page that `nbkit dashboard` serves: choose a task, press play, download the result."""

from __future__ import annotations

import base64
import html
import io
import tempfile
import warnings
import zipfile
from pathlib import Path

import ipywidgets as widgets

from nbkit.data import Crops, ImageSet, get_images, sample_images
from nbkit.nn import Autoencoder, Conv, Decoder, Encoder, Layer, PixelShuffle, ReLU, Sequential
from nbkit.optim import Adam, OneCycleSchedule
from nbkit.panels.dashboard import Dashboard
from nbkit.panels.view import Message, button
from nbkit.run import Run

TASKS = {"Remove noise": "denoise", "Enlarge twice": "enlarge", "Compress and redraw": "redraw"}
EPOCHS, STEPS_PER_EPOCH = 30, 200
MOST_DOWNLOAD_BYTES = 100 * 10**6


def make_run(images: ImageSet, task: str) -> Run:
    scale, noise = 2 if task == "enlarge" else 1, 0.1 * (task == "denoise")
    usable = Crops(images, 32, 16, scale=scale)._usable_images
    several = len({entry.origin for entry in usable._entries}) > 1
    train, held_out = usable.split(0.2) if several else (usable, None)
    data = Crops(train, 32, 16, noise=noise, scale=scale, steps_per_epoch=STEPS_PER_EPOCH)
    model: Layer = Autoencoder(Encoder([32, 64], 16), Decoder([64, 32], 3), skips=task == "denoise")
    if task == "enlarge":
        model = Sequential(Conv(48, 5), ReLU(), Conv(24, 3), ReLU(), Conv(12, 3), PixelShuffle(2))
    run = Run(model, data, Adam(3e-3, schedule=OneCycleSchedule(EPOCHS)), validation=held_out)
    run._driver.call("aim", EPOCHS * STEPS_PER_EPOCH)
    return run


class App(widgets.VBox):
    def __init__(self, folder: str | None) -> None:
        self.task = widgets.Dropdown(options=TASKS, description="Task")
        self.prepare = button("Prepare download", "download", self._prepare)
        self.link, self._problem, self._notice = widgets.HTML(), Message(), Message("notice")
        self._holder = widgets.VBox()
        self.dashboard: Dashboard | None = None
        with warnings.catch_warnings(action="ignore"):  # Said in the notice instead.
            self._images = get_images(folder) if folder else sample_images()
        if self._images.skipped:
            self._notice.say(f"These files cannot be read: {', '.join(self._images.skipped)}")
        where = html.escape(folder or "the sample photos")
        heading = widgets.HTML(
            f"<h2>nbkit</h2><p>{len(self._images)} images from {where}. "
            "Choose a task, press Play, and download the result when you like what you see.</p>"
        )
        row = widgets.HBox([self.task, self.prepare, self.link])
        super().__init__([heading, row, self._problem, self._notice, self._holder])
        self.task.observe(lambda _: self._problem.attempt(self._choose), "value")
        self._problem.attempt(self._choose)

    def _choose(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # The loader panel lists what is left out.
            run = make_run(self._images, self.task.value)
        if self.dashboard is not None:
            for earlier in self.dashboard._relatives():
                earlier.close()
            self.dashboard.close()
        self.dashboard, self.link.value = Dashboard(run), ""
        self._holder.children = (self.dashboard,)

    def _prepare(self) -> None:
        self.link.value = "Working…"
        if not self._problem.attempt(self._pack):
            self.link.value = ""

    def _pack(self) -> None:
        """The processed images, the report and the checkpoint, as a link to a zip."""
        if self.dashboard is None:
            raise ValueError("Choose a task first.")
        run, packed, left_out = self.dashboard._live, io.BytesIO(), 0
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(packed, "w") as archive:
            run.save(Path(folder, "run.nbkit"))
            run.report(Path(folder, "report.html"))
            with warnings.catch_warnings(action="ignore"):
                failed = run.restore(self._images, Path(folder, "images")).failed
            for path in sorted(Path(folder).rglob("*"), key=lambda path: len(path.parts)):
                if path.is_file() and packed.tell() < MOST_DOWNLOAD_BYTES:
                    archive.write(path, path.relative_to(folder))
                else:
                    left_out += path.is_file()
        notes = [f"{left_out} images did not fit in the download."] * bool(left_out)
        self._notice.say(" ".join(notes + [f"{name}: {why}." for name, why in failed.items()]))
        data = base64.b64encode(packed.getvalue()).decode()
        self.link.value = (
            f'<a download="nbkit-result.zip" href="data:application/zip;base64,{data}" '
            f'style="text-decoration:underline">Download ({packed.tell() / 1e6:.1f} MB)</a>'
        )

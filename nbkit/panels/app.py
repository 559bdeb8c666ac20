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

from nbkit.data import get_images, sample_images
from nbkit.panels.dashboard import Dashboard
from nbkit.panels.view import Message, button
from nbkit.presets import preset

TASKS = {"Remove noise": "denoise", "Enlarge twice": "upscale", "Compress and redraw": "autoencode"}
MOST_DOWNLOAD_BYTES = 100 * 10**6


class App(widgets.VBox):
    def __init__(self, folder: str | None) -> None:
        self.task = widgets.Dropdown(options=TASKS, description="Task")
        self.prepare = button("Prepare download", "download", self._prepare)
        self.link, self._problem, self._notice = widgets.HTML(), Message(), Message("notice")
        self._holder = widgets.VBox()
        self.dashboard: Dashboard | None = None
        with warnings.catch_warnings(record=True, action="always") as caught:
            self._images = get_images(folder, "auto") if folder else sample_images()
        self._notice.say(" ".join(str(w.message) for w in caught if w.category is UserWarning))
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
            run = preset(self.task.value, self._images)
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
            with warnings.catch_warnings(record=True, action="always") as caught:
                run.restore(self._images, Path(folder, "images"))
            for path in sorted(Path(folder).rglob("*"), key=lambda path: len(path.parts)):
                if path.is_file() and packed.tell() < MOST_DOWNLOAD_BYTES:
                    archive.write(path, path.relative_to(folder))
                else:
                    left_out += path.is_file()
        notes = [f"{left_out} images did not fit in the download."] * bool(left_out)
        self._notice.say(
            " ".join(notes + [str(w.message) for w in caught if w.category is UserWarning])
        )
        data = base64.b64encode(packed.getvalue()).decode()
        self.link.value = (
            f'<a download="nbkit-result.zip" href="data:application/zip;base64,{data}" '
            f'style="text-decoration:underline">Download ({packed.tell() / 1e6:.1f} MB)</a>'
        )

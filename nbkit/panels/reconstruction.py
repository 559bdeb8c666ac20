"""The reconstruction panel."""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.base import checks
from nbkit.data import Crops, get_images
from nbkit.data.access import DataView
from nbkit.data.preprocessing import Preprocessing
from nbkit.data.source import Examples
from nbkit.nn.inference.predictor import Predictor
from nbkit.panels.surface import Pointer
from nbkit.panels.view import Panel, button, check_run, slider, toggle
from nbkit.plots.reconstruction import ReconstructionData, ReconstructionDrawing, Zoom
from nbkit.run import Run, view_of
from nbkit.run.analysis import figures
from nbkit.run.analysis.validation import Preview, previews_of
from nbkit.run.control import commands

LIVE = 100
"""The scrubber's last position."""
CANDIDATES = 24
"""The worst are chosen from this many windows."""


class ReconstructionPanel(Panel):
    """Shows the input, reconstruction, target and error of held-out images, with their PSNR.

    A run without validation shows training images. Click a picture to zoom in there.

    Args:
        run: The run to show.
        count: The number of images.
        height: The drawing's height in pixels.

    Example:
        >>> nk.ReconstructionPanel(run, count=2)
        <ReconstructionPanel>
    """

    _drawing = ReconstructionDrawing
    _alt_text = "Images beside their reconstructions, targets and errors"
    _priority = 2.0

    def __init__(self, run: Run, *, count: int = 3, height: int | None = None) -> None:
        count = checks.integer("ReconstructionPanel: count", count, at_least=1, at_most=16)
        super().__init__(check_run("ReconstructionPanel", run), height or 40 + 145 * count)
        self._count = count
        self._worst: Examples | None = None
        self._uploaded: Examples | None = None
        self._centre, self._split = (0.5, 0.5), 0.5
        self.scrub = slider("time", 0, LIVE, 1, LIVE)
        self.worst, self.wipe = toggle("worst", False), toggle("wipe", False)
        self.zoom = toggle("zoom", False)
        self.upload = widgets.FileUpload(description="Upload", layout={"flex": "0 0 100px"})
        self.upload.observe(lambda _: self._problem.attempt(self._take_upload), "value")
        self.leave = button("", "times", self._leave_upload)
        self.leave.tooltip = "Back to the run's own images"
        self.leave.layout.flex, self.leave.layout.width = "none", "auto"
        self.leave.layout.display = "none"
        self.worst.observe(lambda _: setattr(self, "_worst", None), "value")
        self._redraw_on(self.scrub, self.worst, self.wipe, self.zoom)
        self.surface.listen(self._pointed, "drags")
        controls = [self.scrub, self.worst, self.wipe, self.zoom, self.upload, self.leave]
        self._open(self.surface, widgets.HBox(controls))

    def _take_upload(self) -> None:
        if not self.upload.value:
            return
        file, recipe = self.upload.value[-1], view_of(self._live).recipe
        mode = {1: "L", 3: "RGB"}.get(recipe.data.x_shape[-1], "native")
        try:
            images = get_images(bytes(file["content"]), mode)
        except ValueError:
            raise ValueError(f"{file['name']} is not an image that nbkit can read.") from None
        if recipe.data.images is None or recipe.data.has_targets:
            side = recipe.data.x_shape[0], recipe.data.x_shape[1]
            units = recipe.data.preprocessing.inputs
            source = DataView(Crops(images, side, 1, normalize=Preprocessing(units, units)))
        else:
            source = recipe.data.applied_to(images, file["name"])
        self._uploaded = previews_of(recipe, source, 1)._replace(names=(file["name"],))
        self.worst.value, self.leave.layout.display = False, None
        self._request_redraw()

    def _leave_upload(self) -> None:
        self._uploaded, self.leave.layout.display = None, "none"
        self._request_redraw()

    def _pointed(self, pointer: Pointer) -> None:
        drawing: Any = self._renderer.drawing
        box = next(
            (box for box in getattr(drawing, "boxes", ()) if box.contains(*pointer[1:])), None
        )
        if box is None or pointer.phase not in ("down", "drag"):
            return
        across, down = (pointer.x - box.left) / box.width, (pointer.y - box.top) / box.height
        if self.wipe.value:
            self._split = across
            self._request_redraw()
        elif pointer.phase == "down":
            self._centre = self._centre if self.zoom.value else (down, across)
            self.zoom.value = not self.zoom.value

    def _data(self) -> ReconstructionData:
        run = self._live
        if self.scrub.value == LIVE and not self.worst.value and self._uploaded is None:
            preview = view_of(run).call(commands.Preview(self._count))
        else:
            preview = self._own_preview(run)
        lens = Zoom(
            8 if self.zoom.value else 1, self._centre, self._split if self.wipe.value else None
        )
        return figures.reconstructions(preview, figures.display_of(view_of(run).recipe), lens)

    def _own_preview(self, run: Run) -> Preview:
        """Predict here: other examples than the run's own, or with an earlier step's weights."""
        recipe, past = view_of(run).recipe, view_of(run).call(commands.GetPastWeights())
        wanted = (max(past) + 1) ** (self.scrub.value / LIVE) - 1  # Most happens early on.
        step = min(past, key=lambda step: abs(step - wanted))
        source, held_out = recipe.validation or recipe.data, recipe.validation is not None
        with view_of(run).device.active():
            predictor = Predictor.for_copy(recipe.model_with(past[step]), view_of(run).device)

            def look(x: np.ndarray, y: np.ndarray, names: tuple[str, ...]) -> Preview:
                outputs = recipe.task.predictions(predictor.forward(x))
                return Preview(step, held_out, names, x, outputs, y, recipe.task)

            if self._uploaded is not None and not self.worst.value:
                shown = look(*self._uploaded)._replace(held_out=True)
                return shown._replace(targets=None) if recipe.data.has_targets else shown
            if not self.worst.value:
                return look(*previews_of(recipe, source, self._count))
            if self._worst is None:  # Chosen once, so that the rows do not jump about.
                x, y, names = previews_of(recipe, source, CANDIDATES)
                losses = [
                    predictor.scored(recipe.loss, a[None], b[None])[1]
                    for a, b in zip(x, y, strict=True)
                ]
                ranked = np.argsort(losses)[::-1].tolist()
                each_once = {names[i]: i for i in ranked[::-1]}.values()
                order = sorted(ranked, key=lambda i: i not in each_once)[: self._count]
                self._worst = Examples(x[order], y[order], tuple(names[i] for i in order))
            return look(*self._worst)

"""The reconstruction panel."""

from __future__ import annotations

import io
import time
from collections.abc import Hashable
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.base import checks
from nbkit.batches.batches import Examples
from nbkit.images import ImageSet
from nbkit.panels.inspecting import whole_images
from nbkit.panels.inspecting.contrast import DisplayControls
from nbkit.panels.inspecting.viewer import Viewer, predictor_at
from nbkit.panels.view import Panel, check_run, icon_button, slider, toggle
from nbkit.panels.widgets.message import Message
from nbkit.panels.widgets.slices import SliceControls
from nbkit.panels.widgets.surface import Pointer
from nbkit.panels.widgets.upload import Upload
from nbkit.plots.reconstruction import ReconstructionData, ReconstructionDrawing, Zoom
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Limits
from nbkit.plots.viewer import ViewerData, ViewerDrawing
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.reporting import figures
from nbkit.run.scoring.preview import Preview, check_predicts, previews_of

LIVE = 100
"""The scrubber's last position."""
CANDIDATES = 24
"""The worst are chosen from this many windows."""


class ReconstructionPanel(Panel):
    """Shows the input, reconstruction, target and error of held-out images, with their PSNR.

    A run without validation shows training images. Click a picture to zoom in there, or tick
    *whole* for entire images and stacks, with pan and zoom. Volumes get a slider for the slice,
    and an XZ view. Objects are outlined, and the wrong ones are marked.

    Args:
        run: The run to show.
        count: The number of images.
        height: The drawing's height in pixels.
        images: Other images to show whole, as anything that `get_images` takes.
        axes: What their axes are, such as "ZYX", where that is ambiguous.

    Example:
        >>> nk.ReconstructionPanel(run, count=2)
        <ReconstructionPanel>
    """

    _drawing = ReconstructionDrawing
    _alt_text = "Images beside their reconstructions, targets and errors"
    _priority = 2.0

    def __init__(
        self,
        run: Run,
        *,
        count: int = 3,
        height: int | None = None,
        images: Any = None,
        axes: str | None = None,
    ) -> None:
        count = checks.integer("ReconstructionPanel: count", count, at_least=1, at_most=16)
        recipe = view_of(check_run("ReconstructionPanel", run)).recipe
        check_predicts(recipe)
        given = None if images is None else whole_images.given_images(recipe, images, axes)
        super().__init__(run, height or 40 + 145 * count)
        self._count, self._given, self._source = count, given, images
        self._worst: tuple[Hashable, Examples] | None = None
        self._centre, self._split = (0.5, 0.5), 0.5
        self._pointer: Pointer | None = None
        self._notice = Message("notice")
        self.scrub = slider("time", 0, LIVE, 1, LIVE)
        self.worst, self.wipe = toggle("worst", False), toggle("wipe", False)
        self.zoom, self.whole = toggle("zoom", False), toggle("whole", False)
        self.upload = Upload(self._take_upload, self._leave_upload, self._problem)
        self.axes = widgets.Text(axes or "", description="axes=", continuous_update=False)
        self.axes.placeholder, self.axes.layout.width = "as the file says, or such as ZYX", "300px"
        self.axes.observe(self._axes_typed, "value")
        self.leave = icon_button("times", "Back to the run's own images", self._leave_upload)
        self.adjust = icon_button("adjust", "Contrast and channel", self._toggle_adjusting)
        self.display = DisplayControls(self._request_redraw, self._shown_limits)
        self.slices = SliceControls(self._request_redraw)
        self.viewer = Viewer(lambda: self._live, self.display, self._time, self._request_redraw)
        self.worst.observe(lambda _: self._choose_worst_anew(), "value")
        self.whole.observe(lambda _: self._problem.attempt(self._show_mode), "value")
        self._redraw_on(self.scrub, self.worst, self.wipe, self.zoom)
        self.surface.on_wheel = self.viewer.wheeled
        self.whole.value = given is not None
        self._show_mode()
        toggles = self.worst, self.zoom, self.wipe, self.whole
        controls = widgets.HBox([self.scrub, *toggles, self.upload, self.leave, self.adjust])
        rows = self.slices, self.viewer.row, self.display.row, self.axes
        self._open(self.surface, controls, *rows, self._notice)

    def _choose_worst_anew(self) -> None:
        self._worst = self._kept = None

    def _time(self) -> float:
        return self.scrub.value / LIVE

    def _show_mode(self) -> None:
        """Show whole images or windows, with the controls for those."""
        whole = self.whole.value
        if whole:
            self.viewer.open(self._given or [whole_images.own_images(view_of(self._live).recipe)])
            self.slices.offer(())
        else:
            self.viewer.close()
        self.worst.layout.display = self.zoom.layout.display = "none" if whole else None
        self._show_file_controls()
        self.surface.listen(self._pointed, "wheel" if whole else "moves")
        self._request_redraw()

    def _show_file_controls(self) -> None:
        """Offer `axes` and the way back while a user's file is shown, or has been refused."""
        has_file = self._source is not None and (self.whole.value or self._given is None)
        self.leave.layout.display = None if has_file else "none"
        has_file = has_file and not isinstance(self._source, ImageSet)
        self.axes.layout.display = None if has_file else "none"

    def _take_upload(self, file: io.BytesIO) -> None:
        self._source, self.axes.value = None, ""
        self._source = file
        self._read_source()

    def _axes_typed(self, event: object) -> None:
        if self._source is not None:
            self._problem.attempt(self._read_source)

    def _read_source(self) -> None:
        """Show the user's file. If it is refused, keep it for other axes, and show none."""
        recipe, axes = view_of(self._live).recipe, self.axes.value.strip(" '\"").upper() or None
        try:
            self._given = whole_images.given_images(recipe, self._source, axes)
        except Exception:
            self._hide_file()
            raise
        self.display.forget_range()
        self.whole.value = True
        self._show_mode()

    def _hide_file(self) -> None:
        with self._lock:  # The next frame must not clear a new error in the place of an old one.
            self._given, self.whole.value, self._failed = None, False, False
        self.display.forget_range()
        self._show_file_controls()

    def _leave_upload(self) -> None:
        self._source = None
        self._hide_file()
        self._problem.say("")

    def _toggle_adjusting(self) -> None:
        layout = self.display.row.layout
        layout.display = None if layout.display else "none"

    def _shown_limits(self) -> Limits:
        """Return the first result's range in file units, or for a mask that of its input."""
        shown = self.shown
        if isinstance(shown, ReconstructionData):
            scales = shown.scales(0)
        elif shown.scene is None:
            return 0.0, 1.0
        else:
            scales = shown.scene.scales
        return scales[scales[1].has_range].file_limits()

    def _pointed(self, pointer: Pointer) -> None:
        self._pointer = None if pointer.phase == "leave" else pointer
        self._read_out()
        drawing = self._renderer.drawing
        if not isinstance(drawing, ReconstructionDrawing):
            return self.viewer.pointed(pointer)
        box = next((box for box in drawing.boxes if box.contains(*pointer[1:])), None)
        if box is None or pointer.phase not in ("down", "drag"):
            return
        across, down = (pointer.x - box.left) / box.width, (pointer.y - box.top) / box.height
        if self.wipe.value:
            self._split = across
            self._request_redraw()
        elif pointer.phase == "down":
            self._centre = self._centre if self.zoom.value else (down, across)
            self.zoom.value = not self.zoom.value

    def _read_out(self) -> None:
        drawing, pointer = self._renderer.drawing, self._pointer
        self.surface.readout = drawing.readout(*pointer[1:]) if drawing and pointer else ""

    def _version(self) -> Hashable:
        if self.viewer.is_open:
            return self.viewer.version(), self.surface.viewport
        return super()._version()

    def _kind(self, data: Any) -> type[Drawing[Any]]:
        return ViewerDrawing if isinstance(data, ViewerData) else ReconstructionDrawing

    def _finish_work(self) -> None:
        super()._finish_work()
        if self.viewer.is_open:
            self.viewer.compute()

    def _update(self) -> None:
        super()._update()
        drawing, shown = self._renderer.drawing, self.shown
        self._read_out()
        self.display.show(self._rewinds)
        if isinstance(drawing, ViewerDrawing):
            self.viewer.drawing = drawing
            if (scene := shown.scene) is not None:
                self.display.offer_channels(scene.scales, scene.x, scene.result)
        else:
            self.display.offer_channels(shown.display[:2], shown.inputs[0], shown.outputs[0])
        self._notice.say(self.viewer.warning if self.viewer.is_open else "")
        if self.viewer.is_open and self.viewer.error and not shown.working:
            raise ValueError(self.viewer.error)

    def _release(self) -> None:
        self._given = self._source = None
        self.viewer.close()
        super()._release()

    def _data(self) -> ReconstructionData | ViewerData:
        if self.viewer.is_open:
            return self.viewer.data(self.wipe.value)
        data = self._from_model((self.scrub.value, self.worst.value), self._reconstructions)
        lens = Zoom(
            8 if self.zoom.value else 1, self._centre, self._split if self.wipe.value else None
        )
        section = self.slices.offer(data.inputs.shape[1:], data.display.section)
        return data._replace(lens=lens, display=self.display.applied_to(data.display).at(section))

    def _reconstructions(self) -> ReconstructionData:
        run = self._live
        if self.scrub.value == LIVE and not self.worst.value:
            preview = view_of(run).call(commands.GetPreview(self._count))
        else:
            began = time.monotonic()
            preview = self._own_preview(run)._replace(seconds=time.monotonic() - began)
        self._rest_after(preview.seconds)
        return figures.reconstructions(preview, view_of(run).recipe, run.history)

    def _own_preview(self, run: Run) -> Preview:
        """Predict here: other examples than the run's own, or with an earlier step's weights."""
        recipe = view_of(run).scored
        source, held_out = recipe.validation or recipe.data, recipe.is_held_out
        with view_of(run).device.active():
            step, predictor = predictor_at(view_of(run), self._time())

            def look(x: np.ndarray, y: np.ndarray, names: tuple[str, ...]) -> Preview:
                outputs = recipe.task.predictions(predictor.forward(x))
                return Preview(
                    step,
                    held_out,
                    names,
                    x,
                    outputs,
                    y if recipe.task.has_truth else None,
                    recipe.task,
                )

            if not self.worst.value:
                return look(*previews_of(recipe, source, self._count))
            # They are chosen once for each branch, so that the rows do not jump about.
            key = view_of(run).status.branch, recipe.unscored
            if self._worst is None or self._worst[0] != key:
                x, y, names = previews_of(recipe, source, CANDIDATES)
                losses = [
                    predictor.scored(recipe.loss, source.layout, (a[None], b[None])).loss
                    for a, b in zip(x, y, strict=True)
                ]
                ranked = np.argsort(losses)[::-1].tolist()
                each_once = {names[i]: i for i in ranked[::-1]}.values()
                order = sorted(ranked, key=lambda i: i not in each_once)[: self._count]
                self._worst = key, Examples(x[order], y[order], tuple(names[i] for i in order))
            return look(*self._worst[1])

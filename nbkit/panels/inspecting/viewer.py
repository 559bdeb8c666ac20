"""The reconstruction panel's view of whole images: its controls, and its work on a thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import ipywidgets as widgets
import numpy as np

from nbkit.backend import Shape
from nbkit.base import threads
from nbkit.inference.predictor import Predictor, new_predictor
from nbkit.nn.tracing import receptive_field
from nbkit.panels.inspecting import prediction, roles
from nbkit.panels.inspecting.blocks import Block, Ranges
from nbkit.panels.inspecting.contrast import DisplayControls
from nbkit.panels.inspecting.whole_images import Collection, WholeImage
from nbkit.panels.view import icon_button, toggle
from nbkit.panels.widgets.control import IndexSlider
from nbkit.panels.widgets.regions import RegionControls
from nbkit.panels.widgets.slices import SliceControls
from nbkit.panels.widgets.surface import Pointer
from nbkit.plots.rendering.pictures import Display, Scale
from nbkit.plots.rendering.section import MIDDLE, Section
from nbkit.plots.rendering.sheet import Box
from nbkit.plots.viewer import ImagePosition, Look, Pyramid, ViewerData, ViewerDrawing, ViewerScene
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.control.view import RunView
from nbkit.run.exclusions import is_held_out
from nbkit.run.own_code import code_check
from nbkit.run.reporting.figures import thresholds_at

SHARE = 0.02
"""The share of the time that goes on predicting the same image again while a run trains."""


class ShownImage(NamedTuple):
    """One of a collection's files and a slice of it, or one of its volumes and a block of that."""

    collection: Collection
    file: int
    part: int | Block
    region: Ranges
    """The rows and columns that stand for a large image, and in which any block lies."""

    def load(self, box: Ranges) -> WholeImage:
        """Read some slices of the region, or a box of it."""
        sides = zip(self.region, box[1:], strict=False)
        inside = [side[own.start : own.stop] for side, own in sides] or self.region or box[1:]
        return self.collection.load(self.file, (box[0], *inside))


class Request(NamedTuple):
    """All that a scene depends on. Each stage of the work needs one more field."""

    image: ShownImage
    time: float
    """The place of the *time* slider, from 0 to 1."""
    weights: tuple[int, int, Hashable]
    """The run's branch, step and revision."""
    display: Display
    """Only its contrast and its channel matter."""
    beside: str
    section: Section
    """Only its axis and its place matter."""


class Viewer:
    """Shows one image of a collection with its result, which is computed on a thread."""

    def __init__(
        self,
        run: Callable[[], Run],
        display: DisplayControls,
        time: Callable[[], float],
        changed: Callable[[], None],
    ) -> None:
        self._run, self._display, self._time, self._changed = run, display, time, changed
        self._collections: list[Collection] = []
        self.look, self.split = Look(), 0.5
        self._held: tuple[Box, np.ndarray | None] | None = None
        """The pane that a drag began in, and the place in the image, or None for the wipe."""
        self._lock = threading.Lock()
        self._working = False
        self._done: Request | None = None
        self._image: WholeImage | None = None
        self._prediction: prediction.Prediction | None = None
        self._scales = Scale(), Scale()
        self._backdrop: tuple[Hashable, np.ndarray] | None = None
        self._scene: ViewerScene | None = None
        self._rest_until = 0.0
        self.error = ""
        """Why the chosen image cannot be shown."""
        self.drawing: ViewerDrawing | None = None

        recipe = view_of(run()).recipe
        self._size, self._letter = recipe.data.x_shape[:-1], recipe.data.along or "Z"
        self._field_of_view = receptive_field(recipe.model) if len(self._size) == 3 else None
        self._files = IndexSlider("image", "180px")
        self.file = self._files.field
        self.slices, self.regions = SliceControls(changed), RegionControls(changed)
        self.slice = self.slices.slice
        self.slices.layout.flex = "1 1 220px"
        self.plain = toggle("as it is", False)
        self.plain.layout.margin = "2px 10px 2px 2px"
        self.plain.tooltip = "Give the model the image itself, without the training task"
        is_alike = recipe.task.metric in ("psnr", "relative_error")
        self._can_subtract = is_alike and recipe.data.x_shape == recipe.task.output_shape
        options = self._besides(recipe.task.has_truth)
        self.beside = widgets.Dropdown(options=options, layout={"width": "96px"})
        self.beside.value = "error" if recipe.task.finds_objects else "input"
        self.beside.tooltip = "What the result is compared with"
        self.zoom_in = icon_button("search-plus", "Zoom in", lambda: self._zoom_by(2))
        self.zoom_out = icon_button("search-minus", "Zoom out", lambda: self._zoom_by(0.5))
        self.fit = icon_button("expand", "Show all of the image", lambda: self._zoom_by(0))
        zooming = self.zoom_out, self.zoom_in, self.fit
        self.row = widgets.HBox(
            [*zooming, self.beside, self.plain, self._files, self.slices, self.regions],
            layout={"flex_flow": "row wrap", "display": "none"},
        )
        for control in self.file, self.plain, self.slice, self.regions.y:
            control.observe(lambda _: self._offer(), "value")
        for control in self.file, self.plain, self.beside:
            control.observe(lambda _: changed(), "value")

    def _besides(self, has_target: bool) -> tuple[str, ...]:
        return "input", *["target", "error"] * has_target, *["removed"] * self._can_subtract

    def open(self, collections: list[Collection]) -> None:
        """Show the first of some collections. A second holds the same images as they are."""
        self._collections, self.look = collections, Look()
        self.file.value = 0
        self._offer()
        self.slices.centre()
        first = collections[0].roles.get(0, [])
        held_out = [n for n, role in enumerate(first) if is_held_out(role.name) and role.has_target]
        if 0 < len(held_out) < len(first) and not self.slices.section.axis:
            self.slice.value = held_out[len(held_out) // 2]
        self.row.layout.display = None
        self._changed()

    @property
    def is_open(self) -> bool:
        return bool(self._collections)

    def close(self) -> None:
        """Let go of the images, which may be large."""
        self._collections, self.drawing, self.row.layout.display = [], None, "none"
        if self._lock.acquire(blocking=False):  # Or the thread is at work, and does so after it.
            self._done = self._image = self._prediction = self._backdrop = self._scene = None
            self.error = ""
            self._lock.release()

    def _chosen(self) -> tuple[Collection, int] | None:
        if not (collections := self._collections):
            return None
        collection = collections[-1 if self.plain.value else 0]
        return collection, min(self.file.value, len(collection.shapes) - 1)

    def _image_shape(self, collection: Collection, file: int) -> Shape:
        number = self.slices.section._replace(axis=0).number(collection.shapes[file])
        return collection.image_shape(file, number)

    def _place(self) -> ShownImage | None:
        if (chosen := self._chosen()) is None:
            return None
        shape, section = chosen[0].shapes[chosen[1]], self.slices.section
        region = self.regions.chosen(self._image_shape(*chosen))
        if len(shape) == 1:
            return ShownImage(*chosen, section._replace(axis=0).number(shape), region)
        shape = (shape[0], *map(len, region)) if region else shape
        shares = zip(self.look.centre[::-1], (shape[1 - section.axis], shape[2]), strict=True)
        centre = tuple(int(share * side) for share, side in shares)
        block = Block.around(shape, section, centre, self._field_of_view, self._size)
        return ShownImage(*chosen, block, region)

    def _offer(self) -> None:
        if (chosen := self._chosen()) is None:
            return
        collection, file = chosen
        self.file.max = len(collection.shapes) - 1
        self.regions.offer(image := self._image_shape(*chosen))
        if len(shape := collection.shapes[file]) == 1:
            self.slices.offer_planes(shape)
        else:
            sides = [*map(len, self.regions.chosen(image))] or shape[1:]
            self.slices.offer((shape[0], *sides, 1), MIDDLE._replace(letter=self._letter))
        self._files.layout.display = None if self.file.max else "none"
        self.plain.layout.display = None if self._collections[1:] else "none"

    # Computing.

    def _request(self, eager: bool = False) -> Request | None:
        """Return what to show. Unless `eager`, a training run's weights are taken only at times."""
        if (image := self._place()) is None:
            return None
        status, done, moment = view_of(self._run()).status, self._done, self._time()
        weights: tuple[int, int, Hashable] = status.branch, status.steps_done, status.revision
        is_resting = status.state == "running" and time.monotonic() < self._rest_until
        if done is not None and done[:2] == (image, moment) and is_resting and not eager:
            weights = done.weights if done.weights[0] == status.branch else weights
        display = self._display.applied_to(Display())
        return Request(image, moment, weights, display, self.beside.value, self.slices.section)

    def version(self) -> Hashable:
        return None if self._working else self._request(), self._done

    def data(self, wipe: bool) -> ViewerData:
        """Return the latest scene, and start on another if that is not the one asked for."""
        request, done = self._request(), self._done
        if request != done and not self._working:
            self._working = True
            threads.start("viewer", self._work)
        is_rewound = done and request and done.weights[0] != request.weights[0]
        working = done is None or request is None or done[:2] != request[:2] or bool(is_rewound)
        look = self.look._replace(split=self.split if wipe else None)
        return ViewerData(None if is_rewound else self._scene, look, working)

    @property
    def warning(self) -> str:
        if (image := self._image) is None or (done := self._done) is None:
            return ""
        notes = [image.warning, mixed := roles.summary(self._roles(done.image))]
        if mixed and isinstance(done.image.part, Block):
            notes.append("The score is of slices of either kind, so it may be too good.")
        if region := done.image.region:
            height, width, _ = self._image_shape(*done.image[:2])
            y, x = (f"{side[0]:,} to {side[-1]:,}" for side in region)
            notes.append(
                f"Of its {width:,} × {height:,} pixels, this is x {x} and y {y}. The model sees "
                "no more than that, and any score is of this part."
            )
        if isinstance(block := done.image.part, Block) and not block.is_whole:
            sides = " × ".join(f"{len(side):,}" for side in block.kept[::-1])
            notes.append(
                f"The model has been run on {sides} voxels of this volume, and any score is of "
                "those. They follow the slice and the middle of the view."
            )
            notes.append("Its result for all of it may differ a little." * (not block.is_exact))
        return " ".join(filter(None, notes))

    def _roles(self, image: ShownImage) -> list[str]:
        """Return what the run does with each slice of an image, if that is one of its own."""
        overrides = view_of(self._run()).overrides
        return [role.words(overrides) for role in image.collection.roles.get(image.file, [])]

    def _role(self, request: Request) -> str:
        """Return that of the plane that is shown, if it has only one."""
        if len(every := self._roles(request.image)) > 1 and not request.section.axis:
            return every[request.section.number((len(every),))]
        return every[0] if len(set(every)) == 1 else ""

    def _work(self) -> None:
        try:
            self.compute(eager=False)
        finally:
            self._working = False
            self._changed()

    def compute(self, eager: bool = True) -> None:
        """Make the scene that is asked for, on the caller's thread."""
        with self._lock:
            request = None
            try:
                if (request := self._request(eager)) is not None and request != self._done:
                    self._scene, self.error = self._make_scene(request), ""
            except Exception as error:
                self._image = self._prediction = self._scene = None
                self.error = str(error) or type(error).__name__
            self._done = request
        if not self.is_open:
            self.close()

    def _make_scene(self, request: Request) -> ViewerScene:
        done, view, (*_, part, region) = self._done, view_of(self._run()), request.image
        block = part if isinstance(part, Block) else None
        if self._image is None or done is None or done.image != request.image:
            self._prediction = self._backdrop = done = None
            box = part.read if isinstance(part, Block) else (range(part, part + 1),)
            self._image = request.image.load(box)
        image, start = self._image, time.monotonic()
        if self._prediction is None or done is None or done[:3] != request[:3]:
            with view.device.active():
                step, predictor = predictor_at(view, request.time)
                thresholds = thresholds_at(view.snapshot()[1], step)
                self._prediction = prediction.predict(
                    view.recipe, predictor, image, block, step, thresholds
                )
        step, x, result, target, score, tally = self._prediction
        if done is None or done[:4] != request[:4]:
            display = request.display._replace(inputs=image.display[0], targets=image.display[1])
            self._scales = display.scales(x, target, result)
        scales, volume = self._scales, None
        if block is not None:
            section, shape = image.display.at(request.section).section, block.grid(x)
            volume = section.regridded((*block.shape, 1), shape), shape
            around = [] if block.is_whole else [self._around(request, block.backdrop(section))]
            x, result = block.plane(x, section, *around), block.plane(result, section)
            target = None if target is None else block.plane(target, section)
        beside, source = request.beside, scales[0].rgb(x)
        if beside == "removed":
            first = scales[1].removed(x, result)
        elif target is None or (beside == "error" and not (score or tally)):
            beside, first = "input", source
        elif beside == "error":
            first = scales[1].error(result, target, source)
        else:
            first = source if beside == "input" else scales[1].over(source, target)
        pictures = Pyramid(first), Pyramid(scales[1].over(source, result))
        if (options := self._besides(target is not None)) != self.beside.options:
            self.beside.options = options
            self.beside.value = beside
        self.beside.layout.display = None if options[1:] else "none"
        if done is None or done[:3] != request[:3]:
            self._rest_until = start + (time.monotonic() - start) / SHARE
        scene = ViewerScene(
            image.name, step, x, result, target, score, scales, beside, pictures, tally, volume
        )._replace(role=self._role(request))
        if not region:
            return scene
        scale = max(round((volume[1] if volume else x.shape)[-2] / len(region[1])), 1)
        return scene._replace(corner=(region[0].start * scale, region[1].start * scale))

    def _around(self, request: Request, box: Ranges) -> tuple[Ranges, np.ndarray]:
        """Return a box of the present volume with its inputs, which are kept for the next call."""
        if self._backdrop is None or self._backdrop[0] != box:
            _, x, _, _, missing, *_ = request.image.load(box)
            self._backdrop = box, x if missing is None else np.where(missing, np.nan, x)
        return box, self._backdrop[1]

    # Moving about.

    def _placement(self, pane: Box) -> ImagePosition | None:
        scene = self._scene
        return None if scene is None else ImagePosition.of(self.look, scene.x.shape, pane)

    def _zoom_by(self, factor: float) -> None:
        """Zoom about the middle, to a power of two so that 100% is among the stops."""
        if self.drawing and (place := self._placement(self.drawing.panes[0])):
            rounded = np.floor if factor > 1 else np.ceil
            zoom = factor * 2 ** float(rounded(np.log2(place.zoom)))
            self.look = place.holding(place.pixel(place.room / 2), place.room / 2, zoom)
            self._changed()

    def wheeled(self, x: float, y: float, factor: float) -> None:
        """Zoom about the pointer."""
        if (
            self.drawing
            and (pane := self.drawing.pane_at(x, y))
            and (place := self._placement(pane))
        ):
            point = np.subtract((x, y), pane[:2])
            self.look = place.holding(place.pixel(point), point, place.zoom * factor)
            self._changed()

    def pointed(self, pointer: Pointer) -> None:
        """Drag the wipe's line, or else the image."""
        drawing, held = self.drawing, self._held
        if drawing is None or pointer.phase in ("move", "leave"):
            return
        if pointer.phase != "drag":
            self._held = None
        if pointer.phase == "down":
            if (pane := drawing.pane_at(*pointer[1:])) and (place := self._placement(pane)):
                pixel = place.pixel(np.subtract(pointer[1:], pane[:2]))
                self._held = pane, None if drawing.is_on_line(pointer.x) else pixel
        elif held and (place := self._placement(held[0])):
            point = np.subtract(pointer[1:], held[0][:2])
            if held[1] is None:
                self.split = float(np.clip(point[0] / held[0].width, 0, 1))
            else:
                self.look = place.holding(held[1], point, place.zoom)
            self._changed()


def predictor_at(view: RunView, share: float) -> tuple[int, Predictor]:
    """Return a step whose weights are kept, and a predictor with those, on the active device.

    `share` goes from step 0 to the present on a logarithmic scale, since most happens early on.
    """
    code_check.check_predictions(view.recipe)
    past = view.call(commands.GetPastWeights())
    wanted = (max(past) + 1) ** share - 1
    step = min(past, key=lambda step: abs(step - wanted))
    return step, new_predictor(view.recipe.model_with(past[step]), view.device)

"""Answers the requests of the script that paints in the browser."""

from __future__ import annotations

import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import threads
from nbkit.images import boxes
from nbkit.images.boxes import Box, Window
from nbkit.images.strokes import Stroke
from nbkit.painting.delivery import Delivery
from nbkit.painting.overlay import Overlay
from nbkit.painting.pictures import ImagePictures, class_picture
from nbkit.painting.sight import WIDEST, Sight, corners
from nbkit.painting.stacks import places_in, stacks_of
from nbkit.painting.tiles import TILE, Tiles, Wanted, combined
from nbkit.plots.painting import PaintingData
from nbkit.run import Run, view_of
from nbkit.run.control import commands, label_keeper
from nbkit.run.io.mask_files import unused_folder
from nbkit.run.scoring.uncertainty import UnsurePixel, least_sure
from nbkit.run.state.status import Status

MOST_BYTES = 2**22
"""The pictures in one reply. Jupyter's server drops a message of over 10 MiB."""
STILL_SIDE = 1100
FEW_BLOCKS = 4
"""Of a view with more, the panel says how much has a recent prediction."""
STATES = {
    "waiting": "The model waits for the first stroke.",
    "running": "The model is learning: step {step:,}.",
    "resting": "The model has learnt the labels, and rests.",
    "idle": "The model rests, and learns from the next stroke.",
    "ready": "The model has labels to learn, and starts with the next stroke.",
    "paused": "Learning is paused. Strokes are kept.",
    "diverged": "Training has diverged. Strokes are kept: rewind the run to go on.",
    "failed": "Training has failed, and strokes are kept. {error}",
}


class Painter:
    """Serves any number of browsers, and leaves all slow work to threads that end by themselves.

    Requests and replies are JSON. A request has the `client`'s name and the `key` of the run that
    it shows, and either `edits`, or a `view` with the versions of the tiles that it `have`s and any
    `job` that it waits for. A client with another key gets the `setup`.

    `save` writes the labels and returns what to tell of that.
    """

    def __init__(self, run: Run, save: Callable[[], str] | None = None) -> None:
        self._run, self._view, self._save = run, view_of(run), save or self._save_beside_the_run
        recipe = self._view.recipe
        if (label_set := recipe.label_set) is None:
            raise ValueError(
                "This run cannot be painted on, as it does not give each pixel a class. Make one "
                'with nk.preset("segment", images, classes=["background", "cell"]), or with '
                "classes= in nk.Crops."
            )
        self.label_set, images = label_set, label_set.images
        self.stacks = stacks_of(images, recipe.data.along)
        self._places = places_in(self.stacks)
        self._pictures = ImagePictures(images, recipe.data.preprocessing.inputs.kind != "measured")
        # Strokes should stand out from the prediction, and whole masks must not hide the image.
        of_labels = 0.4 if recipe.data.has_labels else 0.9
        self._opacities = {"image": 1.0, "prediction": 0.3, "labels": of_labels}
        self._tiles, self._overlay = Tiles(), Overlay(self._view, label_set)
        self._delivery = Delivery.of(self._view)
        # With a directory, strokes that a kernel never got are for the next run there.
        shapes = [(entry.name, entry.height, entry.width) for entry in images.entries]
        identity = run.directory or self._delivery.token, label_set.class_names, shapes
        self._key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        self._strokes: tuple[object, int, list[Stroke], np.ndarray] | None = None
        self._jobs: dict[str, dict[str, Any] | None] = {}
        self._shown: list[UnsurePixel] = []
        self._folder: Path | None = None
        self.seen: Sight | None = None
        """The latest view for which a browser was sent pictures."""
        self._lock = threading.Lock()

    @staticmethod
    def applies(run: Run) -> bool:
        """Return whether a run can be painted on."""
        return view_of(run).recipe.label_set is not None

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Return the reply to a request. An error is its `problem`."""
        try:
            is_known = request.get("key") == self._key
            if "edits" in request:
                if not is_known:
                    return {"problem": "The run that was painted on is no longer here."}
                return self._delivery.take(self._view, self.label_set, self.stacks, request)
            if not is_known:
                return {"setup": self._setup(), "status": self._status(self._view.status)}
            with self._lock:
                return self._look(request)
        except Exception as error:
            return {"problem": str(error) or type(error).__name__}

    def start(self) -> tuple[int, int]:
        """Return the stack and the slice to show first: the latest painted, or a middle one."""
        if labels := self._view.overrides.labels:
            return self._places[self.label_set.index(labels[-1].name)]
        used = [index for index in self._places if not self.label_set.why_unused(index)]
        used = [index for index in used if self.label_set.has_mask(index)] or used
        first = [index for index in used if self._places[index][0] == self._places[used[0]][0]]
        return self._places[first[len(first) // 2]]

    def _setup(self) -> dict[str, Any]:
        classes = zip(self.label_set.class_names, self.label_set.colours, strict=True)
        return {
            "key": self._key,
            "classes": [{"name": name, "colour": colour} for name, colour in classes],
            "channels": self._channel_names(),
            "stacks": [stack.described() for stack in self.stacks],
            "start": self.start(),
            "opacities": self._opacities,
            "tile": TILE,
            "widest": WIDEST,
        }

    def _channel_names(self) -> Sequence[str]:
        units, count = self._view.recipe.data.preprocessing.inputs, self.stacks[0].channels
        names = units.names or ("red", "green", "blue") * (units.kind == "colour")
        return names if len(names) == count else [f"channel {at}" for at in range(count)]

    def _status(self, status: Status, sight: Sight | None = None) -> dict[str, Any]:
        overrides, state = self._view.overrides, status.state
        if state in ("idle", "paused"):
            state = "idle" if 0 < status.steps_done == status.rest_at else "ready"
            state = "paused" if status.is_held else state if status.has_labels else "waiting"
        text = STATES[state].format(step=status.steps_done, error=status.error)
        limits, stale = None, list[Box]()
        if sight is not None:
            stale, recent, count = self._overlay.progress(sight)
            if sight.predicts and count > max(recent, FEW_BLOCKS):
                text += f" {recent / count:.0%} of the view has a recent prediction."
                text += " Zoom in to see it sooner." * (state == "running")
            index, channel = sight.stack.planes[sight.number], sight.contrast.channel
            if reason := self.label_set.why_unused(index):
                text += f" This image {reason}, so its strokes are kept but not learnt."
            if (ranges := self._pictures.ranges.get(sight.stack.name)) is not None:
                is_shared = (ranges == ranges[:, :1]).all()
                if is_shared or channel is not None:
                    limits = ranges[:, 0 if is_shared else channel].tolist()
        return {
            "text": "The run is closed." if status.closed else text,
            "log": [self._delivery.token, len(status.edits)],
            "model": status.branch if self._overlay.has_learnt else None,
            "undo": bool(overrides.labels),
            "redo": bool(overrides.undone),
            "pause": state == "running",
            "start": state == "ready" and not status.closed,
            "resume": state in ("paused", "failed") and not status.closed,
            "unsaved": self._view.label_keeper in label_keeper.unsaved,
            "limits": limits,
            "stale": [corners(box) for box in stale],
        }

    # Pictures.

    def _look(self, request: Mapping[str, Any]) -> dict[str, Any]:
        client, status = request["client"], self._view.status
        sight, job = Sight.of(request["view"], self.stacks), request.get("job")
        is_predicting = self._overlay.follow(client, sight)
        wanted = [*self._images_and_labels(sight), *self._predictions(sight)]
        tiles, is_drawing = self._tiles.ready(client, wanted)
        tiles = [tile for tile in tiles if request["have"].get(tile["key"]) != tile["version"]]
        sizes = itertools.accumulate(len(tile["data"]) for tile in tiles)
        sent = tiles[: max(sum(size <= MOST_BYTES for size in sizes), 1)]
        self.seen = sight if sent else self.seen
        result = job and self._job(job["id"], job["kind"])
        is_awaited = is_drawing or len(sent) < len(tiles) or (job and not result)
        is_learning = is_predicting or status.state == "running"
        problems = [self._tiles.failures.text((name, sight.plane)) for name in ("image", "labels")]
        problems.append(self._overlay.failures.text(sight.plane) * sight.predicts)
        return {
            "status": self._status(status, sight),
            "tiles": sent,
            "job": result,
            "awaited": "pictures" if is_awaited else "learning" if is_learning else None,
            "problem": next(filter(None, problems), ""),
        }

    def _images_and_labels(self, sight: Sight) -> Iterator[Wanted]:
        stack, step, labels = sight.stack, 2**sight.level, self._view.overrides.labels
        index, cells = stack.planes[sight.number], sight.cells([TILE * step] * 2)
        if (known := self._strokes) is None or known[0] is not labels or known[1] != index:
            name = self.label_set.images.entries[index].name
            own = [stroke for each in labels if each.name == name for stroke in each.strokes]
            sides = stack.height, stack.width
            ends = [[(span.start, span.stop) for span in each.box(sides)] for each in own]
            self._strokes = known = labels, index, own, np.reshape(ends, (-1, 2, 2))
        _, _, strokes, extents = known

        def labelled(cell: Window) -> np.ndarray | None:
            classes = self.label_set.read(labels, index, cell)
            return class_picture(classes, step, self.label_set.colours)

        for cell in cells:
            draw = functools.partial(
                self._pictures.rgb, stack, sight.number, cell, step, sight.contrast
            )
            yield Wanted("image", sight, cell, sight.contrast, draw)
            starts, stops = np.transpose([(span.start, span.stop) for span in cell])
            touch = ((extents[..., 0] < stops) & (extents[..., 1] > starts)).all(axis=1)
            source = list(itertools.compress(strokes, touch))
            yield Wanted("labels", sight, cell, source, functools.partial(labelled, cell))

    def _predictions(self, sight: Sight, completes: bool = False) -> Iterator[Wanted]:
        for block, kept in self._overlay.known(sight, completes):
            slices, rows, columns = block.box
            classes = kept.classes[sight.number - slices.start]
            draw = functools.partial(class_picture, classes, 2**sight.level, self.label_set.colours)
            yield Wanted("prediction", sight, (rows, columns), kept.time, draw)

    def still(self, completes: bool) -> PaintingData:
        """Return the latest view as one picture. Unless it `completes`, the model is not run."""
        sight = self.seen or Sight.first(self.stacks, *self.start())
        level = max(boxes.sides_of(sight.box)) // STILL_SIDE
        sight = sight._replace(level=level.bit_length())
        wanted = [*self._images_and_labels(sight), *self._predictions(sight, completes)]
        name = self.label_set.images.entries[sight.stack.planes[sight.number]].name
        classes = tuple(zip(self.label_set.class_names, self.label_set.colours, strict=True))
        picture = combined(sight, wanted, self._opacities)
        return PaintingData(name, self._view.status.steps_done, classes, picture)

    # Jobs.

    def _job(self, name: str, kind: str) -> dict[str, Any] | None:
        """Return a job's result, or start it on a thread."""

        def work() -> None:
            try:
                result = self._do(kind)
            except Exception as error:
                result = {"note": str(error) or type(error).__name__}
            self._jobs[name] = {"id": name, **result}

        if name not in self._jobs:
            self._jobs[name] = None
            threads.start("painting", work)
        return self._jobs[name]

    def _do(self, kind: str) -> dict[str, Any]:
        if kind == "next":
            return self._next()
        if kind == "save":
            return {"note": self._save()}
        status = self._view.status
        if kind == "resume" and status.target is None and not status.is_painted:
            self._run.start()  # It has only masks, and has not been started.
        else:
            self._view.call({"pause": commands.Pause, "resume": commands.Resume}[kind]())
        return {}

    def _save_beside_the_run(self) -> str:
        """Write to a new folder, and to that one again from then on."""
        self._folder = self._folder or unused_folder(self._run.directory or Path.cwd())
        self._run.save_labels(self._folder)
        return f"The labels are saved as masks in {self._folder}."

    def _next(self) -> dict[str, Any]:
        if not self._overlay.has_learnt:
            return {"note": "The model has learnt nothing yet. Paint a stroke of each class first."}
        label_set, labels = self.label_set, self._view.overrides.labels
        used = [index for index in self._places if not label_set.why_unused(index)]
        entries = [label_set.images.entries[index] for index in used]

        def probabilities(at: int, window: Window) -> np.ndarray:
            position, number = self._places[used[at]]
            return self._overlay.probabilities(self.stacks[position], number, window)

        search = functools.partial(
            least_sure,
            [(entry.height, entry.width) for entry in entries],
            probabilities,
            lambda at, window: label_set.read(labels, used[at], window),
        )
        self._overlay.take_weights()
        if (place := search(self._shown)) is None:
            self._shown = []
            if (place := search(self._shown)) is None:
                return {"note": "The model predicts nothing for these images."}
        self._shown.append(place)
        return {"place": [*self._places[used[place.image]], place.y, place.x]}

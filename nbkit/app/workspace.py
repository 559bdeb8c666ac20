"""All that the page shows and does, kept in one folder. Every tab sees the same."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nbkit.app import class_fields, folders, report, results, storage, training
from nbkit.app.job import Job
from nbkit.app.painting import LABELS
from nbkit.app.results import Results
from nbkit.app.storage import Json
from nbkit.app.training import Training
from nbkit.app.words import LENGTHS, TASKS
from nbkit.base import checks
from nbkit.plots.rendering.section import Section
from nbkit.presets.sizes import MODEL_SIZES

SETTINGS, RUNS, RESULTS = "page.json", "runs", "results"
T = TypeVar("T")


def _standing(job: Job[Any] | None) -> Json:
    return {"working": bool(job and job.is_working), "problem": job.problem if job else ""}


def _with_images(reading: Job[folders.ImageFolder]) -> folders.ImageFolder:
    if (folder := reading.result) is None or not folder.images:
        raise ValueError("Open a folder with images first.")
    return folder


class _ChosenTargets(NamedTuple):
    path: str
    reading: Job[folders.Targets]

    def shown(self) -> Json:
        shown = _standing(self.reading) | {"path": self.path}
        return shown | (self.reading.result.shown if self.reading.result else {})


class Workspace:
    """The methods in `ACTIONS` are the page's requests. They return at once.

    `folder` holds the images that the server was started with. The page shows those, unless it was
    started with them before and the user then chose others.
    """

    ACTIONS = frozenset(
        {"browse", "choose_folder", "choose_targets", "train", "select", "pause", "resume"}
        | {"open_tab", "apply", "stop_applying", "go_on_applying"}
    )

    def __init__(self, directory: Path, folder: str) -> None:
        self.directory, self._lock, self._serials = directory, threading.RLock(), itertools.count()
        self._settings: Json = {"started_with": None, "selected": None, "axes_of": {}}
        self._damaged: list[str] = []
        if (directory / SETTINGS).exists():
            self._settings |= self._unless_damaged(storage.read, directory / SETTINGS) or {}
        if axes := self._settings.pop("axes", ""):  # Format 1 has those of the open folder alone.
            self._settings["axes_of"] = {self._settings["folder"]: axes}
        self._runs = self._stored(RUNS, training.DESCRIPTION, Training)
        self._results = self._stored(
            RESULTS, results.DESCRIPTION, lambda path: Results(path, [directory])
        )
        self._starting: Job[None] | None = None
        self._starting_task = ""
        self._applying: Job[None] | None = None
        if self._settings["started_with"] != folder:
            self._settings |= {"started_with": folder, "folder": folder}
        self.choose_folder(self._settings["folder"])
        if self._runs:
            selected = self._settings["selected"]
            self._select(selected if selected in self._runs else list(self._runs)[-1])

    def _unless_damaged(self, read: Callable[[Path], T], path: Path) -> T | None:
        try:
            return read(path)
        except ValueError as error:
            self._damaged.append(str(error))
            return None

    def _stored(self, kind: str, description: str, read: Callable[[Path], T]) -> dict[str, T]:
        paths = [p for p in storage.numbered(self.directory / kind) if (p / description).is_file()]
        return {p.name: item for p in paths if (item := self._unless_damaged(read, p)) is not None}

    def _remember(self, **settings: Any) -> None:
        with self._lock:
            self._settings |= settings
            storage.write(self.directory / SETTINGS, self._settings)

    @property
    def selected(self) -> Training | None:
        return self._runs.get(self._settings["selected"])

    # The images and the task.

    def browse(self, path: str, ending: str) -> Json:
        return folders.listing(path, ending)

    @property
    def _source(self) -> tuple[str, str]:
        """The open folder, and the axes that were given for it."""
        return self._settings["folder"], self._settings["axes_of"].get(self._settings["folder"], "")

    def choose_folder(self, path: str, axes: str | None = None) -> None:
        """Open a folder. Without `axes`, it has any that were given for it before."""
        path, known = folders.resolved(path), self._settings["axes_of"]
        axes = known.get(path, "") if axes is None else axes.strip().upper()
        given = {folder: own for folder, own in (known | {path: axes}).items() if own}
        self._remember(folder=path, axes_of=given)
        self._folder = Job(lambda: folders.read(path, axes or None, [self.directory]))
        self._folder_serial = next(self._serials)
        self._targets: dict[str, _ChosenTargets] = {}
        self._forget_failed_start()

    def _forget_failed_start(self) -> None:
        if not _standing(self._starting)["working"]:
            self._starting = None

    def choose_targets(self, task: str, path: str) -> None:
        """Open the masks or partners of the open folder, for one task. Regions need no masks."""
        reading, path = self._folder, folders.resolved(path)

        def read() -> folders.Targets:
            reading.wait()
            return folders.read_targets(_with_images(reading), task, path, [self.directory])

        self._targets.pop(checks.choice("The task", task, TASKS), None)
        if path or task != "segment":
            self._targets[task] = _ChosenTargets(path, Job(read))
        self._forget_failed_start()

    # Training.

    def train(
        self,
        task: str,
        length: str,
        ignore: int | str | None = "auto",
        model_size: str = "auto",
        classes: list[int] | None = None,
        blank: str = "auto",
        dims: int | None = None,
        names: Sequence[Json] = (),
        strokes_of: str | None = None,
    ) -> None:
        """Start a new run. Any other that is training is paused, and all are kept.

        `ignore`, `classes` and `blank` say how masks are read, and `dims` how stacks are, as for
        `preset`. `names` are the fields of the classes, and `strokes_of` is the run whose painted
        labels the new one starts with.
        """
        wording, folder = TASKS[checks.choice("The task", task, TASKS)], _with_images(self._folder)
        targets = (chosen := self._targets.get(task)) and chosen.reading.result
        if wording.targets and not targets and (chosen or task != "segment"):
            raise ValueError(f"Open the {wording.targets.lower()} first.")
        asked: Json = {"dims": dims}
        if task == "segment" and targets:
            asked |= {"ignore": ignore, "classes": classes, "blank": blank}
        description = {
            "task": task,
            "length": checks.choice("The length", length, LENGTHS),
            "model_size": checks.choice("The model's size", model_size, MODEL_SIZES),
            "folder": folder.path,
            "axes": self._source[1],
            "targets": chosen and chosen.path,
            "asked": asked | {"model_size": model_size},
        }
        fields, strokes = class_fields.tidied(names), None
        if strokes_of is not None:
            earlier = self._runs[checks.choice("The run", strokes_of, self._runs)]
            strokes = earlier.directory, {f["was"]: f["name"] for f in fields if f["was"]}

        def start() -> None:
            options = asked | ({"targets": targets.targets} if targets else {})
            if task == "segment" and targets:
                options["source"] = targets.every
                options |= class_fields.with_masks(fields, targets, asked)
            elif task == "segment":
                options |= class_fields.to_paint(fields)
            images = (targets or folder).images
            new = Training.create(self.directory / RUNS, description, images, options, strokes)
            with self._lock:
                self._runs = self._runs | {new.directory.name: new}
                self._select(new.directory.name)
                self.resume()

        if not _standing(self._starting)["working"]:
            self._starting, self._starting_task = Job(start), task

    def open_tab(self) -> None:
        """Show the run that is training, or else the selected one if it is of the open folder."""
        for run in [*(run for run in self._runs.values() if run.is_training), self.selected]:
            if run is not None and (run.is_training or run.is_of(*self._source)):
                return self.select(run.directory.name)

    def select(self, name: str) -> None:
        """Show a run, and open the folders that it learns from."""
        self._select(name)
        run = self._run()
        if not run.is_of(*self._source):
            self.choose_folder(*run.source)
        chosen, path = self._targets.get(run.task), run.description["targets"]
        if (chosen and chosen.path) != path:
            self.choose_targets(run.task, path or "")

    def _select(self, name: str) -> None:
        """Show a run. Of the others, only one that is training stays in memory."""
        with self._lock:
            self._runs[checks.choice("The run", name, self._runs)].open()
            self._remember(selected=name)
            self._close_others(but_training=True)

    def _close_others(self, but_training: bool) -> None:
        for other in self._runs.values():
            is_kept = other is self.selected or (but_training and other.is_training)
            if not is_kept:
                other.pause()
                if not other.unsaved():  # Or else only the memory holds it.
                    other.close()

    def _run(self) -> Training:
        if self.selected is None:
            raise ValueError("Train a model first, or choose a saved one.")
        return self.selected

    def pause(self) -> None:
        self._run().pause()

    def resume(self) -> None:
        with self._lock:
            self._close_others(but_training=False)
            self._run().resume()

    # Painting.

    def paint(self, name: str, request: Json) -> Json:
        """Answer the painter of a run. A stroke makes that the one run that trains."""
        with self._lock:
            run = self._runs[checks.choice("The run", name, self._runs)]
            reply = run.paint(request, self.directory / LABELS)
            if reply.get("done") and run is self.selected:
                self._close_others(but_training=False)
        return reply

    # Applying.

    def apply(self, folder: str, model: str | None = None, probabilities: bool = False) -> None:
        """Apply the selected run's model, or the one in a file."""
        if model is not None and not folders.resolved(model):
            raise ValueError("Choose the model's file first. Its name ends in .nbkit or .zip.")
        source = self._run() if model is None else Path(folders.resolved(model))
        folder, apart = folders.resolved(folder), [self.directory]
        axes = self._settings["axes_of"].get(folder)

        def start() -> None:
            new = Results.create(
                self.directory / RESULTS, source, folder, axes, apart, probabilities
            )
            new.start()
            self._results = self._results | {new.directory.name: new}

        if not _standing(self._applying)["working"]:
            self._applying = Job(start)

    def stop_applying(self, name: str) -> None:
        self._results[name].stop()

    def go_on_applying(self, name: str) -> None:
        self._results[name].start()

    # What the page shows.

    def shown(self) -> Json:
        # A job's standing is read before what it makes, so that no finished job seems to lack that.
        images = _standing(self._folder) | dict(zip(("path", "axes"), self._source, strict=True))
        starting, applying = _standing(self._starting), _standing(self._applying)
        images["serial"] = self._folder_serial
        if (folder := self._folder.result) is not None:
            images |= folder.shown | {"thumbnails": len(folder.thumbnails)}
        targets = {task: chosen.shown() for task, chosen in self._targets.items()}
        earlier = class_fields.earlier_run(list(self._runs.values()), self.selected, images["path"])
        return {
            "directory": str(self.directory),
            "damaged": self._damaged,
            "unsaved": list(filter(None, (run.unsaved() for run in self._runs.values()))),
            "tasks": [{"name": name, **wording._asdict()} for name, wording in TASKS.items()],
            "images": images,
            "targets": targets,
            "classes": class_fields.shown(earlier, targets.get("segment", {})),
            "starting": starting | {"task": self._starting_task},
            "runs": [
                (name, run.label + " (training)" * run.is_training)
                for name, run in self._runs.items()
            ],
            "run": self.selected and self.selected.shown(),
            "applying": applying,
            "results": [each.shown() for each in reversed(self._results.values())],
        }

    def picture(
        self, owner: str, row: int, column: int, axis: int = 0, place: float = 0.5
    ) -> bytes:
        """Return a thumbnail of the "images", or a before or after of a run or of "results-…".

        `axis` and `place` are those of a `Section` through a run's volumes.
        """
        if owner == "images":
            return _with_images(self._folder).thumbnails[column]
        if (made := self._results.get(owner.removeprefix("results-"))) and owner not in self._runs:
            return (made.directory / report.picture(report.EXAMPLE, column)).read_bytes()
        assessment = self._runs[owner].assessment
        assert assessment is not None
        return assessment.comparison.png(row, column, Section(axis, place))

    def close(self) -> None:
        for job in filter(None, [self._starting, self._applying]):
            job.wait()
        for each in self._results.values():
            each.close()
        with ExitStack() as closing:  # One that cannot be saved must not keep others from it.
            for run in self._runs.values():
                closing.callback(run.close)

"""One of the page's runs: its folder, how far it is, and its before and after."""

from __future__ import annotations

import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from nbkit.app import painting, pictures, progress, storage, verdict
from nbkit.app.job import Job
from nbkit.app.storage import Json
from nbkit.app.words import LENGTHS, TASKS, plain
from nbkit.base import checks
from nbkit.images import ImageSet, mask_colours
from nbkit.inference.predictor import new_predictor
from nbkit.presets import masks, preset, sizes, volumes
from nbkit.run import Run, runs, view_of
from nbkit.run.control import commands
from nbkit.run.control.placement import RunSpec, place
from nbkit.run.control.startup import Startup
from nbkit.run.control.view import RunView
from nbkit.run.io import label_file
from nbkit.run.io.autosave import SaveError
from nbkit.run.io.checkpoint import Checkpoint
from nbkit.run.io.loading import load_record
from nbkit.run.run import made_from
from nbkit.run.scores import Scores
from nbkit.run.scoring import confusion, improvement

DESCRIPTION = "task.json"
_NOT_IN_FORMAT_1: Json = {"axes": None, "asked": {}, "classes": []}
REST_SECONDS, REST_FACTOR = 2.0, 20
"""While training, pictures are made this rarely: in seconds, and as a multiple of their time."""


class Assessment(NamedTuple):
    step: int
    comparison: pictures.Comparison
    scores: Scores
    verdict: Json | None


def assess(task: str, run: RunView, is_judged: bool) -> Assessment:
    """Draw a run's present model and, if it `is_judged`, score those weights on whole images."""
    (status, history), model, recipe = run.snapshot(), run.model(tuned=is_judged), run.scored
    if recipe.is_classifier:
        found = confusion.measure(recipe, model, run.device, status.steps_done)
        comparison = pictures.worst_mistakes(found)
    else:
        with run.device.active():
            predictor = new_predictor(model, run.device)
            comparison = pictures.before_and_after(
                task, recipe, predictor, status.steps_done, history
            )
    scores = improvement.measure(recipe, model, run.device) if is_judged else Scores()
    end = None if status.state == "diverged" else status.end
    held_out, targets = recipe.validation is not None, recipe.data.preprocessing.targets
    said = verdict.of(task, scores, held_out, status.steps_done, end, targets=targets)
    return Assessment(status.steps_done, comparison, scores, said)


def _rested(start: float) -> float:
    """Return the time at which work that began at `start`, and has just ended, may be repeated."""
    now = time.monotonic()
    return now + max(REST_SECONDS, REST_FACTOR * (now - start))


def _reopen(directory: Path) -> Run:
    """Return the run that a directory holds, halted, and saving itself there again."""
    recipe = load_record(Checkpoint.read(directory)).recipe
    return made_from(Startup(RunSpec(recipe, place("auto", None)).changed(directory=directory)))


def _family(run: Run) -> list[Run]:
    """Return a run and its forks."""
    return [other for other in runs() if view_of(other).family is view_of(run).family]


class Training:
    """A run's folder. The run itself is in memory only between `open` and `close`."""

    def __init__(self, directory: Path, run: Run | None = None) -> None:
        self.directory, self.run = directory, run
        self.description = _NOT_IN_FORMAT_1 | storage.read(directory / DESCRIPTION)
        self.task: str = self.description["task"]
        self.assessment: Assessment | None = None
        self._opening: Job[None] | None = None
        self._assessing: Job[None] | None = None
        self._assessed: object = None
        self._painter: painting.PagePainter | None = None
        self._rest_until, self._serial = 0.0, 0
        self._save_problem, self._retry_at = "", 0.0

    @classmethod
    def create(
        cls,
        parent: Path,
        description: Json,
        images: ImageSet,
        options: Json,
        strokes: tuple[Path, Mapping[str, str]] | None = None,
    ) -> Training:
        """Make a run that has not started. `description` has the user's choices and the folders.

        Its length suits the `images`, which `options` may replace by a larger `source`. `strokes`
        is the folder of the run whose labels it takes, with any new names of their classes.
        """
        task, factor = description["task"], LENGTHS[description["length"]]
        directory = storage.new_folder(parent, task)
        try:
            if strokes is not None:
                label_file.copy(strokes[0], directory, strokes[1])
            with checks.collected_warnings() as warnings:
                size, steps = sizes.choose(description["model_size"], {})[0], None
                if task != "segment" or description["targets"]:
                    along = volumes.axis_for(task, images, options.get("dims"))
                    defaults = sizes.defaults_for(task, size, along)
                    steps = round(factor * sizes.default_steps(task, size, images, defaults))
                given: Json = {"source": images, "model_size": size, "steps": steps}
                run = preset(task, directory=directory, **(given | options))
            view_of(run).driver.flush_autosave()
        except BaseException:
            shutil.rmtree(directory)
            raise
        if (targets := view_of(run).recipe.data.preprocessing.targets).ignore is not None:
            values = [int(targets.ignore), *targets.classes]
            name = mask_colours.names(values, targets.in_colour)[0]
            warnings.append(f"Pixels with the value {name} count as unlabelled.")
        more: Json = {
            "model_size": size,
            "dims": 3 if view_of(run).recipe.data.along else 2,
            "steps": steps,
            "made": time.strftime("%Y-%m-%d %H:%M"),
            "notes": list(map(plain, warnings)),
        }
        if task == "segment":
            named = zip(targets.classes, targets.class_names, strict=True)
            more["classes"] = [{"value": int(value), "name": name} for value, name in named]
        storage.write(directory / DESCRIPTION, description | more)
        return cls(directory, run)

    @property
    def label(self) -> str:
        folder = Path(self.description["folder"]).name or "sample photos"
        large = ["large model"] * (self.description.get("model_size") == sizes.LARGE)
        deep = ["in 3-D"] * (self.description.get("dims") == 3)
        parts = TASKS[self.task].title, *deep, *large, folder, self.description["made"]
        return f"{storage.number_of(self.directory)}. {', '.join(parts)}"

    @property
    def source(self) -> tuple[str, str | None]:
        """The folder of the images and the axes given for it, which format 1 does not have."""
        return self.description["folder"], self.description["axes"]

    def is_of(self, folder: str, axes: str) -> bool:
        return self.source in ((folder, axes), (folder, None))

    @property
    def choices(self) -> Json:
        """What the form held when the run was started."""
        kept = "folder", "task", "length", "targets", "model_size"
        return {key: self.description.get(key) for key in kept} | self.description["asked"]

    @property
    def is_painted(self) -> bool:
        """Whether the run learns from strokes alone, and so has no length and no scores."""
        return self.description["steps"] is None

    @property
    def painted_at(self) -> float:
        """The time at which the labels last changed, or 0 if it was never painted on."""
        path = self.directory / label_file.NAME
        return path.stat().st_mtime if path.exists() else 0

    @property
    def is_training(self) -> bool:
        return self.run is not None and self.run.state == "running"

    def open(self) -> None:
        """Start loading the run, unless it is in memory or on its way."""

        def load() -> None:
            self.run = _reopen(self.directory)

        if self.run is None and not self._is_opening:
            self._opening = Job(load)

    @property
    def _is_opening(self) -> bool:
        return self._opening is not None and self._opening.is_working

    def unsaved(self) -> str:
        """Return why the folder lacks some of a halted run, if it does. Saving is tried again."""
        if self.run is None or self.is_training:
            return ""
        if not self._save_problem or time.monotonic() > self._retry_at:
            start, self._save_problem = time.monotonic(), ""
            try:
                for relative in _family(self.run):
                    view_of(relative).driver.check_saved()
            except SaveError as error:
                self._save_problem = f"{error.facts} Keep nbkit running: it will try again."
                self._retry_at = _rested(start)
        return self._save_problem

    def close(self) -> None:
        """Save the run and its forks, and free their memory. Raise if one cannot be saved."""
        if self._opening is not None:
            self._opening.wait()
        run, self.run, self._opening, self._assessed = self.run, None, None, None
        self._painter = None
        with checks.collected_warnings(), ExitStack() as closing:  # The page has shown them.
            for relative in _family(run) if run else ():
                closing.callback(relative.close)

    def _live(self) -> RunView:
        if self.run is None:
            raise ValueError("This run is not open yet. Try again in a moment.")
        return view_of(self.run)

    def resume(self) -> None:
        run = self._live()
        has_end = run.status.end or run.status.is_painted
        run.call(commands.Start(None, None if has_end else self.description["steps"]))

    def paint(self, request: Json, saved_masks: Path) -> Json:
        """Answer a request of the painter in the browser."""
        if self.run is None:
            return {"problem": "This run is not open."}
        self._painter = self._painter or painting.PagePainter(self.run, saved_masks)
        return self._painter.answer(request)

    def pause(self) -> None:
        if self.is_training:
            self._live().call(commands.Pause())

    def _keep_assessed(self, run: RunView) -> bool:
        """Start looking at the model again if that is due. Return whether the last look holds."""
        status = run.status
        halted = status.state != "running"
        version = status.steps_done, status.branch, halted
        if self._assessing is not None and self._assessing.is_working:
            return False
        if version != self._assessed and (halted or time.monotonic() > self._rest_until):

            def look() -> None:
                start = time.monotonic()
                self.assessment = assess(self.task, run, halted and status.steps_done > 0)
                self._serial += 1
                is_usual = not halted and self._serial > 1  # The first waits for the run's start.
                self._rest_until = _rested(start) if is_usual else time.monotonic() + REST_SECONDS

            self._assessed, self._assessing = version, Job(look)
        return version == self._assessed and not (self._assessing and self._assessing.is_working)

    def shown(self) -> Json:
        shown: Json = {"id": self.directory.name, "notes": self.description["notes"], "problem": ""}
        shown |= {"choices": self.choices, "has_probabilities": self.task in masks.LABELLED}
        if self.run is None:
            if self._is_opening or self._opening is None:
                return shown | {"state": "opening", "text": "Opening…"}
            problem = (
                f"This run cannot go on, but its model can be applied. {self._opening.problem}"
            )
            problem += " Start again to give a new run its strokes." * bool(self.painted_at)
            return shown | {"state": "unopened", "text": "", "problem": problem}
        run = view_of(self.run)
        shown["has_probabilities"] = bool(run.recipe.task.head and run.recipe.task.has_images)
        status, unsaved = run.status, self.unsaved()
        state, text, share = progress.of(status, self.description["steps"], not unsaved)
        shown["can_be_painted"] = self.task == "segment"
        if self.is_painted:  # The painter shows the model.
            shown |= {"is_painted": True, "is_final": state != "training"}
            shown["advice"] = painting.what_to_do(run, state) * (state != "failed")
        is_current = not self.is_painted and self._keep_assessed(run)
        if unsaved:
            shown["problem"] = unsaved
        elif status.state == "failed":
            shown["problem"] = plain(status.error)
        elif is_current and self._assessing is not None:
            shown["problem"] = self._assessing.problem
        notes = [] if status.state == "diverged" else list(map(plain, status.notes[-3:]))
        notes = [note for note in notes if state == "training" or "Could not save" not in note]
        shown |= {"state": state, "text": text, "share": share, "notes": shown["notes"] + notes}
        if (seen := self.assessment) is not None:
            shown |= seen.comparison.shown()
            shown["serial"] = f"{seen.step}-{self._serial}"
            shown["is_final"] = is_current and state != "training"
            shown["verdict"] = (shown["is_final"] and seen.verdict) or verdict.pending(seen.step)
        return shown

"""Applies one step of one model to a folder, and keeps the images, the model and a report."""

from __future__ import annotations

import csv
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nbkit.app import folders, painting, pictures, previews, report, storage, verdict, words
from nbkit.app.job import Job
from nbkit.app.storage import Json
from nbkit.app.training import Training, assess
from nbkit.app.words import counted, plain
from nbkit.base import checks, files, threads
from nbkit.images import ImageSet
from nbkit.images.formats.pictures import preview_files
from nbkit.images.sets import find, names, result_records
from nbkit.images.sets.by_file import file_name
from nbkit.images.sets.skipping import faults
from nbkit.inference import restore, table
from nbkit.nn import Layer
from nbkit.run import view_of
from nbkit.run.io import zipped
from nbkit.run.io.checkpoint import AUTOSAVE, Checkpoint
from nbkit.run.io.loading import self_contained_model
from nbkit.run.reporting import report as run_report
from nbkit.run.scoring.improvement import is_better_than_nothing
from nbkit.run.state.history import validation_at

DESCRIPTION, EARLIER = "results.json", "earlier-images"


class _Stopped(BaseException):
    """Not an `Exception`, which would count as the failure of one file."""


def is_complete(directory: Path) -> bool:
    path = directory / DESCRIPTION
    return path.is_file() and storage.read(path)["state"] == "done"


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder that are not hidden, and those that describe a Zarr array."""
    for path in filter(Path.is_file, folder.rglob("*")):
        if not re.search(
            r"/\.(?!z(array|attrs|group)$)", f"/{path.relative_to(folder).as_posix()}"
        ):
            yield path


class Results:
    """A folder of results. Its images are made by the model file in it, and by no other."""

    def __init__(self, directory: Path, apart: Sequence[Path]) -> None:
        self.directory, self._apart = directory, apart
        self.description = storage.read(directory / DESCRIPTION)
        self._job: Job[None] | None = None
        self._stop, self._progress = threading.Event(), (0.0, 0)

    @classmethod
    def create(
        cls,
        parent: Path,
        model: Training | Path,
        folder: str,
        axes: str | None,
        apart: Sequence[Path],
        probabilities: bool = False,
    ) -> Results:
        """Take the model as it is now. Raise, and leave nothing, if it or the folder is no use."""
        training = model if isinstance(model, Training) else None
        targets = training and training.description["targets"]
        source = {"folder": folder, "axes": axes, "targets": targets or None}
        images, others = _images(source, apart)
        directory = storage.new_folder(parent, training.task if training else "saved-model")
        try:
            if training is not None and training.run is not None:
                description = _take_from_run(training, directory)
            else:
                path = model.directory if isinstance(model, Training) else model
                description = _take_from_file(path, directory, training.task if training else None)
            if probabilities and not self_contained_model(directory).image_encoding.head:
                raise ValueError(
                    "This model gives images, and so has no probabilities. Untick “Write "
                    "probabilities”."
                )
        except BaseException:
            shutil.rmtree(directory)
            raise
        notes = description.pop("notes", [])
        if others:
            notes.append(
                f"Passed over {counted(len(others), 'file')} in no format that nbkit reads, such "
                f"as {others[0]}."
            )
        if earlier := sorted(images.skipped.keys() - faults(images.skipped).keys()):
            notes.append(
                f"Passed over {counted(len(earlier), 'earlier result')} of nbkit's, such as "
                f"{earlier[0]}."
            )
        if training is None or folder != training.description["folder"]:
            notes.append(
                "The model's scores are of its own training folder. They hold for these images "
                "only if they are alike, so compare some results with their originals."
            )
        if training and training.task == "denoise" and folder == training.description["folder"]:
            notes.append(
                "These are the clean images that the model learnt from, so it can only take "
                "detail away. Apply it to a folder of noisy ones."
            )
        label = training.label if training else str(model)
        start: Json = {"state": "unfinished", "model": label, "notes": notes}
        start |= {"probabilities": True} if probabilities else {}
        storage.write(directory / DESCRIPTION, start | source | description)
        return cls(directory, apart)

    @property
    def is_working(self) -> bool:
        return self._job is not None and self._job.is_working

    def start(self) -> None:
        """Make the images that are not there yet."""
        if not self.is_working and self.description["state"] != "done":
            self._stop.clear()
            self._job = Job(self._work)

    def stop(self) -> None:
        self._stop.set()

    def close(self) -> None:
        self.stop()
        if self._job is not None:
            self._job.wait()

    def _advance(self, done: float, total: int) -> None:
        self._progress = done, total
        if self._stop.is_set() or threads.exiting.is_set():
            raise _Stopped

    def _work(self) -> None:
        model = self_contained_model(self.directory)
        images, _ = _images(self.description, self._apart)
        out, probabilities = self.directory / "images", self.description.get("probabilities", False)
        if any(files_in(out)) and not (self.directory / result_records.NAME).exists():
            out.rename(self.directory / EARLIER)  # Nothing tells which inputs they are from.
        try:
            with checks.collected_warnings() as warnings:
                given = model, images, out, "auto", None, self._advance, self.directory
                done = restore.restore(*given, probabilities, draw=previews.draw)
        except _Stopped:
            return
        failed = {name: _in_words(reason) for name, reason in done.failed.items()}
        if not (written := len(done.written) + len(done.skipped)):
            name, reason = next(iter(failed.items()))
            raise ValueError(f"The model could not be applied to any file. For {name}, {reason}")
        notes = self.description["notes"] + list(map(_in_words, warnings[: -1 if failed else None]))
        description = self.description | {
            "state": "done",
            "written": written,
            "failed": failed,
            "notes": notes,
            "resized": words.resized(done.resized),
            "has_previews": (self.directory / preview_files.FOLDER).is_dir(),
        }
        for partial in list(self.directory.rglob(files.PARTIAL)):  # From a server that was killed.
            partial.unlink()
            files.remove_partial(partial.parent)
        description["example"] = None
        if model.image_encoding.targets.labels:
            files_of = (names.split_page(name)[0] for name in images.names)
            description["classified"] = sum(name not in failed for name in files_of)
        else:
            description |= _write_example(self.directory, images, failed, model, probabilities)
            if tables := [out / n for n in done.written + done.skipped if n.endswith(".csv")]:
                description |= {"objects": sum(map(_rows_in, tables)), "tables": len(tables)}
        report.write(self.directory, description)
        storage.write(self.directory / DESCRIPTION, description)
        self.description = description

    def shown(self) -> Json:
        description, (done, total) = self.description, self._progress
        state, problem = description["state"], self._job.problem if self._job else ""
        text = "Stopped before the end."
        if state == "done":
            missing = len(description.get("failed", ()))
            text = f"{counted(description['written'], 'file')} written"
            if "classified" in description:
                text = f"The classes of {counted(description['classified'], 'image')} are in "
                text += f"images/{table.NAME}"
            text += f", and {missing:,} not done." if missing else "."
            text += f" {report.about_files(description)}" * bool(report.about_files(description))
        elif self.is_working:
            state = "working"
            text = f"Working: {int(done):,} of {counted(total, 'image')}." if total else "Starting…"
            text = "Stopping, once this image is done…" if self._stop.is_set() else text
        elif problem:
            state, text = "failed", ""
        source = description["folder"] or "the sample photos"
        failed = list(description.get("failed", {}).items())
        return {
            "id": self.directory.name,
            "path": str(self.directory),
            "title": f"Results {storage.number_of(self.directory)}: {source}",
            "model": f"{description['model']}, after {counted(description['step'], 'step')}",
            "state": state,
            "text": text,
            "share": done / max(total, 1),
            "problem": problem,
            "verdict": description["verdict"],
            "notes": description["notes"],
            "pictures": report.example_headings(description),
            "failed": failed[: folders.MOST_LISTED],
            "failed_count": len(failed),
        }


def _in_words(message: str) -> str:
    text = plain(message)
    return text + " To give axes, open that folder in step 1." * ("give the axes" in text)


def _images(source: Json, apart: Sequence[Path]) -> tuple[ImageSet, list[str]]:
    apart = [*apart, Path(source["targets"])] if source["targets"] else apart
    images, others = folders.scan(source["folder"], "native", source["axes"], apart)
    if not images:
        raise ValueError(folders.why_empty(source["folder"], images, others))
    return images, others


def _rows_in(path: Path) -> int:
    with path.open(newline="", encoding="utf-8") as file:
        return sum(1 for _ in csv.DictReader(file))


def _write_example(
    directory: Path, inputs: ImageSet, failed: Json, model: Layer, probabilities: bool
) -> Json:
    """Draw the first input beside the result that was written for it. Return its name and views."""
    encoding = model.image_encoding
    along = encoding.volume_axis if len(model.sample_shape()) == 4 else None
    files_of = list(map(file_name, inputs.entries))
    planes = next(planes for planes in inputs.volumes(along) if files_of[planes[0]] not in failed)
    file, ends = files_of[planes[0]], ["", ".png", ".tif", ".ome.tif"]
    ends = [end for end in ends if not end or file + end not in files_of]
    paths = list(filter(Path.exists, (directory / "images" / (file + end) for end in ends)))
    try:
        written = find.index(paths[:1], "native", None if probabilities else inputs.axes, 0)
        made_by = None if probabilities else encoding
        sides = (inputs, planes), (written, written.volumes(along)[0])
        shares = min(pictures.shown_shares(*side) for side in sides)
        before = pictures.of_file(*sides[0], along, None, shares)
        views = list(zip(before, pictures.of_file(*sides[1], along, made_by, shares), strict=False))
    except ValueError:  # A result may have other axes than were given for its input.
        return {"example": None}
    report.write_pictures(directory, report.EXAMPLE, (png for view in views for png in view))
    about: Json = {"only_middle": True} if min(shares) < 1 else {}
    if any(images.entries[planes[0]].channels > 3 for images, planes in sides):
        about["channels"] = [images.entries[planes[0]].channels for images, planes in sides]
    if len(views) == 1:
        return about | {"example": inputs.names[planes[0]]}
    return about | {"example": file, "side_view": f"X{along}"}


def _take_from_run(training: Training, directory: Path) -> Json:
    """Save a run's model, and score it. A fork holds still while the run goes on."""
    assert training.run is not None
    with training.run.fork() as fork:
        if not fork.steps_done:
            first = "Press Continue" if view_of(fork).status.has_labels else "Paint some strokes"
            raise ValueError(f"This model has not been trained yet. {first} first.")
        fork.save(directory / AUTOSAVE)
        notes = painting.save_beside_results(fork, directory)
        if training.is_painted:
            run_report.write(view_of(fork), directory / report.OF_TRAINING)
            unscored = {"verdict": verdict.of_strokes(), "headings": [], "names": []}
            return {"step": fork.steps_done, "notes": notes} | unscored
        seen = assess(training.task, view_of(fork), is_judged=True)
        run_report.write(view_of(fork), directory / report.OF_TRAINING, seen.scores)
    shown, named = seen.comparison, list[str]()
    for row, name in enumerate(shown.names):
        for view in shown.section.views(shown.shape):
            drawn = (shown.png(row, column, view) for column in range(len(shown.headings)))
            report.write_pictures(directory, len(named), drawn)
            named.append(", ".join(filter(None, [name, view.label(shown.shape)])))
    about = {"headings": shown.headings, "names": named, "legend": shown.legend, "notes": notes}
    return {"step": seen.step, "verdict": seen.verdict} | about


def _take_from_file(path: Path, directory: Path, task: str | None) -> Json:
    with zipped.found(path, DESCRIPTION) as file:
        if not file.is_file():
            raise FileNotFoundError(
                f"There is no model {file}. Choose a .nbkit file, or a zip of results."
            )
        checkpoint = Checkpoint.read(file)
        said = _stored_verdict(checkpoint, file, task)
        with file.open("rb") as source, files.replacing(directory / AUTOSAVE) as copy:
            shutil.copyfileobj(source, copy)
    try:
        self_contained_model(directory)
    except TypeError:
        raise ValueError(
            f"{path.name} needs its author's Python code, so the page cannot use it."
        ) from None
    return {"step": checkpoint.document["step"], "verdict": said, "headings": [], "names": []}


def _stored_verdict(checkpoint: Checkpoint, path: Path, task: str | None) -> Json:
    """Return what was said of a model with its earlier results, or what its validation proves."""
    step = checkpoint.document["step"]
    if path.name == AUTOSAVE and (beside := path.with_name(DESCRIPTION)).is_file():
        with suppress(ValueError, KeyError):  # The model is of use without it.
            if (earlier := storage.read(beside))["step"] == step:
                return earlier["verdict"]
    scores = validation_at(checkpoint.history(), step)  # An earlier one is of other weights.
    if is_better_than_nothing(scores) is False:
        said = verdict.of(task, scores, True, step, checkpoint.document["goal"], on_windows=True)
        return said or verdict.unscored()
    return verdict.unscored()

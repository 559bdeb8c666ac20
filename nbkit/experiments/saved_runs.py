"""The runs that are saved under a folder, as a table."""

from __future__ import annotations

import html
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, overload

import numpy as np

from nbkit.base import checks, files
from nbkit.base.tables import html_table, one_line, text_table
from nbkit.experiments import labels
from nbkit.run.control import registry
from nbkit.run.io import branch_files, settings
from nbkit.run.io.checkpoint import AUTOSAVE, Checkpoint
from nbkit.run.io.settings import RunSettings
from nbkit.run.io.storage import CheckpointError
from nbkit.run.run import Run
from nbkit.run.scores import QUALIFIERS, caveats, written
from nbkit.run.state.edits import Edit
from nbkit.run.state.history import latest, latest_validation

SUFFIX = ".nbkit"
MOST_PRINTED_SETTINGS = 8
MOST_PRINTED_ROWS = 60


class Experiment:
    """One saved run, read without its images or its classes. It goes wherever its path goes.

    Attributes:
        name: The run's name, or else its place under the folder.
        path: The checkpoint.
        saved: When the file was written.
        steps_done: The number of steps taken.
        history: The losses, rates and metrics, as `run.history` has them.
        edits: Every change, with its step. Schedules and optimizers in them are their configs.
        settings: The recipe by dotted name, such as "optimizer.learning_rate".

    Example:
        >>> run.save("runs/first.nbkit")
        >>> nk.experiments("runs")["first"].settings["optimizer.learning_rate"]
        0.001
    """

    def __init__(self, path: Path) -> None:
        registry.flush_autosave(path.resolve())
        stored = Checkpoint.read(path)
        document = stored.document
        self.path = stored.path
        self.name: str = document["name"] or _place(self.path, self.path.parent)
        self.saved = datetime.fromtimestamp(round(self.path.stat().st_mtime))
        self.steps_done: int = document["step"]
        self.history = stored.history()
        self.edits = [Edit.from_stored(**fields) for fields in document["edits"]]
        self._given_name: str | None = document["name"]
        self._settings = RunSettings.stored(stored)
        self.settings = self._settings.flat()

    def load(self, data: Any = None, types: Iterable[Any] = (), **options: Any) -> Run:
        """Return the run, halted, as `Run.load` does.

        Args:
            data: The training data, if it did not come from files or they have moved.
            types: Your own classes and functions.
            **options: The other arguments of `Run.load`.

        Example:
            >>> run.save("runs/first.nbkit")
            >>> nk.experiments("runs")["first"].load(data, validation=images)
            <Run: idle at step 20>
        """
        return Run.load(self.path, data, types, **options)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Experiment {self.name!r} at step {self.steps_done:,}>"


def settings_of(experiment: Experiment) -> RunSettings:
    return experiment._settings


class Experiments(Sequence[Experiment]):
    """The table that `experiments` returns. A position or a name gives one `Experiment`.

    A slice, or a list of positions and names, gives a smaller table.

    Attributes:
        skipped: What is wrong with each file that could not be read, by its place in the folder.

    Example:
        >>> run.save("runs/first.nbkit")
        >>> nk.experiments("runs")[0]
        <Experiment 'first' at step 20>
    """

    def __init__(self, folder: Path, rows: Iterable[Experiment], skipped: dict[str, str]) -> None:
        self._folder, self._rows, self.skipped = folder, list(rows), skipped

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, which: int | str) -> Experiment: ...
    @overload
    def __getitem__(self, which: slice | list[Any]) -> Experiments: ...
    def __getitem__(self, which: Any) -> Experiment | Experiments:
        if isinstance(which, str):
            named = {row.name: row for row in self._rows}
            if which not in named:
                raise KeyError(f"No saved run is called {which!r}. {checks.suggest(which, named)}")
            return named[which]
        if isinstance(which, slice):
            return Experiments(self._folder, self._rows[which], {})
        if isinstance(which, Iterable):
            listed = list(which)
            if any(isinstance(each, bool | np.bool_) for each in listed):
                raise TypeError("Choose runs by their names or positions, not by True and False.")
            return Experiments(self._folder, (self[each] for each in listed), {})
        return self._rows[which]

    @property
    def differences(self) -> list[str]:
        """The names of the settings in which the runs differ.

        Those that follow from another are left out. Images, starting weights and the source of
        your classes are compared by hash, and the numbers that your code reads by value.
        """
        return settings.differing([row._settings for row in self._rows])

    def _scores(self) -> list[str]:
        keys = (key for row in self._rows for key in row.history if key.startswith("validation/"))
        qualifiers = {f"validation/{name}" for name in QUALIFIERS}
        return ["loss", *(key for key in dict.fromkeys(keys) if key not in qualifiers)]

    def _caveats(self) -> list[str]:
        """Return a few words on what each run's validation scores leave out."""
        found = (caveats(latest_validation(row.history), brief=True) for row in self._rows)
        return list(map(", ".join, found))

    def _parent(self, row: Experiment) -> str | None:
        """Return the name of the run beside which a fork saved itself."""
        folder = row.path.parent.parent
        if folder.name != branch_files.FORKS or row.path.name != AUTOSAVE:
            return None
        path = folder.parent / AUTOSAVE
        return next((other.name for other in self._rows if other.path == path), None)

    def to_dict(self) -> dict[str, list[Any]]:
        """Return columns for `pandas.DataFrame`, with a row for each run.

        They are "name", "steps", the latest "loss" and validation scores, each setting that
        differs, "edits", "parent", "saved" and "path". A run without a score has NaN there. If
        any run's scores leave something out, "caveats" says what.

        Example:
            >>> run.save("runs/first.nbkit")
            >>> nk.experiments("runs").to_dict()["steps"]
            [20]
        """
        rows = self._rows
        return {
            "name": [row.name for row in rows],
            "steps": [row.steps_done for row in rows],
            **{key: [latest(row.history, key) for row in rows] for key in self._scores()},
            **({"caveats": notes} if any(notes := self._caveats()) else {}),
            **{
                _column(name): [row.settings.get(name) for row in rows] for name in self.differences
            },
            "edits": ["; ".join(map(_written_edit, row.edits)) for row in rows],
            "parent": [self._parent(row) for row in rows],
            "saved": [row.saved for row in rows],
            "path": [str(row.path) for row in rows],
        }

    def _printed(self) -> tuple[list[str], list[list[str]], list[str]]:
        """Return the headings, the cells and the remarks under them."""
        rows, differences = self._rows[:MOST_PRINTED_ROWS], self.differences
        names = differences[:MOST_PRINTED_SETTINGS]
        scores = [key for key in self._scores() if not key.startswith("validation/baseline_")]
        if rows and all("validation/loss" in row.history for row in rows):
            scores.remove("loss")
        has_edits, notes = any(row.edits for row in rows), self._caveats()[: len(rows)]
        headings = ["name", "steps", *scores, *["caveats"] * any(notes)]
        headings += labels.short_names(list(map(_column, names)))
        cells = [
            [
                row.name,
                f"{row.steps_done:,}",
                *(_score_cell(row, key) for key in scores),
                *[note] * any(notes),
                *(labels.cell(row.settings.get(name, "")) for name in names),
                *[_edits_cell(row.edits)] * has_edits,
            ]
            for row, note in zip(rows, notes, strict=True)
        ]
        remarks = [f"No run is saved under {self._folder}."] * (not rows)
        if more := len(self) - len(rows):
            remarks.append(f"Rows not shown: {more:,}. to_dict() has them all.")
        if more := len(differences) - len(names):
            remarks.append(f"Differences not shown: {more:,}. to_dict() has them all.")
        remarks += [f"Skipped: {problem}" for problem in self.skipped.values()]
        return [*headings, *["edits"] * has_edits], cells, remarks

    def __repr__(self) -> str:
        headings, cells, remarks = self._printed()
        width = shutil.get_terminal_size((120, 24)).columns
        table = [text_table(headings, cells, width)] if cells else []
        return "\n".join([*table, *map(one_line, remarks)])

    def _repr_html_(self) -> str:
        headings, cells, remarks = self._printed()
        table = html_table(headings, cells) if cells else ""
        notes = "".join(f"<p>{html.escape(remark)}</p>" for remark in remarks)
        # The classes keep MathJax from taking a name with $ in it for mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'


def _column(setting: str) -> str:
    """Return a setting's column. "loss" is taken by the loss's value."""
    return "loss function" if setting == "loss" else setting


def _score_cell(row: Experiment, key: str) -> str:
    return written(latest(row.history, key)) if len(row.history.get(key, ())) else ""


def _written_edit(edit: Edit) -> str:
    return f"{edit.step}: {edit.call(settings.as_typed)}"


def _edits_cell(edits: Sequence[Edit]) -> str:
    """Return the last edit, which is what tells a fork from its run."""
    earlier = f" and {len(edits) - 1:,} before" * (len(edits) > 1)
    return labels.cell(_written_edit(edits[-1]), 48) + earlier if edits else ""


def _place(path: Path, folder: Path) -> str:
    """Return where a checkpoint is under a folder. An autosave is called as its directory is."""
    if path.name != AUTOSAVE:
        return path.relative_to(folder).with_suffix("").as_posix()
    place = path.parent.relative_to(folder)
    return place.as_posix() if place.parts else folder.name


def _checkpoints(folder: Path, skipped: dict[str, str]) -> Iterator[Path]:
    """Yield the checkpoints in and under a folder, each run before its forks."""

    def skip(error: OSError) -> None:
        place = os.path.relpath(error.filename, folder)
        skipped[place] = f"{place} cannot be listed: {error.strerror}."

    for parent, folders, names in os.walk(folder, onerror=skip):
        unlisted = branch_files.ABANDONED if AUTOSAVE in names else None
        listed = (name for name in folders if name[0] != "." and name != unlisted)
        folders[:] = sorted(listed, key=labels.natural_key)
        found = (name for name in names if name.endswith(SUFFIX) and name[0] != ".")
        yield from (Path(parent, name) for name in sorted(found, key=labels.natural_key))


def experiments(folder: files.PathLike = ".") -> Experiments:
    """Return a table of the runs and forks saved under a folder, with what differs between them.

    It reads every ".nbkit" file, autosaves included, and needs neither their images nor your
    classes. A file that cannot be read is named in a warning and in the table's `skipped`. The
    branches that a run's rewinds left behind are listed if `folder` is its "abandoned" folder.

    Args:
        folder: Where to look. Hidden folders under it are left out.

    Example:
        >>> for rate in 0.01, 0.1:
        ...     nk.Run(model, data, nk.SGD(rate), directory=f"runs/{rate}").fit(steps=5)
        >>> table = nk.experiments("runs")
        >>> table.differences
        ['optimizer.learning_rate']
        >>> table["0.1"].load(data)
        <Run: idle at step 5>
    """
    root = Path(os.path.normpath(files.as_path("experiments: folder", folder)))
    if not root.exists():
        raise FileNotFoundError(f"There is no folder {root}. Check the path.")
    if not root.is_dir():
        raise NotADirectoryError(f"experiments takes a folder, but {root} is a file.")
    rows, skipped = list[Experiment](), dict[str, str]()
    for path in _checkpoints(root, skipped):
        place = path.relative_to(root).as_posix()
        try:
            rows.append(Experiment(path))
        except CheckpointError as error:
            skipped[place] = str(error).replace(str(path), place)
        except OSError as error:
            skipped[place] = f"{place} cannot be read: {error.strerror or 'it is not a file'}."
        except (ValueError, LookupError, TypeError, AttributeError, zlib.error):
            skipped[place] = f"{place} is damaged: it does not describe a run. Use another copy."
    # A name that several runs share gives way to their places, and those to their whole paths.
    for row in rows:
        row.name = row._given_name or _place(row.path, root)
    for naming in _place, lambda path, root: path.relative_to(root).as_posix():
        counts = Counter(row.name for row in rows)
        for row in rows:
            row.name = naming(row.path, root) if counts[row.name] > 1 else row.name
    if skipped:
        more = f" The table's skipped has {len(skipped) - 3:,} more." * (len(skipped) > 3)
        checks.warn(f"Skipped under {root}: {' '.join(list(skipped.values())[:3])}{more}")
    return Experiments(root, rows, skipped)

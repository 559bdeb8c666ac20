"""What a run has measured."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbkit.base import checks, files
from nbkit.base.tables import as_text_cell
from nbkit.run.monitor import Monitor
from nbkit.run.scores import COVERAGE, Scores
from nbkit.run.state.logged_images import LoggedImages, up_to

SMOOTHING = 20
"""A key that has a value at every step is scored as the mean of its last few."""
RESCORED = "rescored/"
"""Starts the keys of the best model's "step" and scores, where the held-out samples changed."""


class History(Mapping[str, np.ndarray]):
    """Read-only arrays by key, as they stood when `run.history` was asked for.

    "loss", "learning_rate/<group>" and "gradient_norm/<group>" have a value for each step. Others,
    such as "validation/psnr", are sparser.

    Example:
        >>> run.history["loss"].shape
        (20,)
        >>> run.history.steps("validation/loss").tolist()
        [0, 10, 20]
    """

    def __init__(
        self, values: dict[str, np.ndarray], steps: dict[str, np.ndarray], images: LoggedImages = ()
    ) -> None:
        self._values = values
        self._steps = steps
        self._images = images

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._values:
            raise KeyError(f"The history has no {key!r}. {checks.suggest(key, self._values)}")
        return self._values[key]

    def steps(self, key: str, first: int = 0) -> np.ndarray:
        """Return the step at which each of a key's values was measured.

        Args:
            key: One of the history's keys.
            first: How many values to skip.

        Example:
            >>> run.history.steps("validation/loss").tolist()
            [0, 10, 20]
        """
        values = self[key]
        return self._steps[key][first:] if key in self._steps else np.arange(first, len(values))

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's values, if there is such a key.

        Args:
            key: A name such as "validation/psnr".
            default: What to return otherwise.

        Example:
            >>> run.history.get("validation/accuracy", "none")
            'none'
        """
        return self._values.get(key, default)

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return columns for `pandas.DataFrame`: "step" and every key, with NaN in the gaps.

        Example:
            >>> len(run.history.to_dict()["step"])
            21
        """
        length = max([len(self["loss"]), *(int(steps[-1]) + 1 for steps in self._steps.values())])
        columns = {"step": np.arange(length)}
        for key, values in self.items():
            columns[key] = np.full(length, np.nan)
            columns[key][self.steps(key)] = values
        return columns

    def to_csv(self, path: files.PathLike) -> None:
        """Write the columns of `to_dict` as CSV, with the gaps left empty.

        Args:
            path: The file to write.

        Example:
            >>> run.history.to_csv("history.csv")
        """
        columns, text = self.to_dict(), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(as_text_cell, columns))
        for row in zip(*(column.tolist() for column in columns.values()), strict=True):
            writer.writerow("" if math.isnan(value) else value for value in row)
        with files.replacing(files.as_path("path", path)) as file:
            file.write(text.getvalue().encode())

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<History of {len(self['loss']):,} steps: {', '.join(self)}>"


def images_in(history: History) -> LoggedImages:
    """Return the logged images that are kept, which go wherever the history goes."""
    return history._images


def without_images(history: History) -> History:
    return History(history._values, history._steps)


def is_sparse(history: History, key: str) -> bool:
    """Return whether a key has values only at some steps, as validation's keys do."""
    return key in history._steps


def latest(history: History, key: str, step: int | None = None) -> float:
    """Return a key's score at the end, or at `step`, or NaN. A sparse key's may be its next."""
    values = history.get(key, np.empty(0))
    if is_sparse(history, key):
        end = None if step is None else np.searchsorted(history.steps(key), step) + 1
        values = values[:end][-1:]
    else:
        values = values[:step][-SMOOTHING:]
    return float(values.mean()) if len(values) else math.nan


def before(history: History, step: int) -> History:
    """Return the history as it was on reaching `step`: validated there, but before any callback."""
    values, steps = {}, {}
    for key, series in history.items():
        if key not in history._steps:
            values[key] = series[:step]
            continue
        last = step if key.startswith(("validation/", RESCORED)) else step - 1
        if count := int(np.searchsorted(history._steps[key], last, "right")):
            values[key], steps[key] = series[:count], history._steps[key][:count]
    return History(values, steps, up_to(history._images, step - 1))


def tail(history: History, counts: Mapping[str, int]) -> History:
    """Return the history without the first `counts[key]` values of each key, and its images."""
    values, steps = (
        {key: series[counts.get(key, 0) :] for key, series in part.items()}
        for part in (history._values, history._steps)
    )
    return History(values, steps)


def coverage_changes(history: History) -> np.ndarray:
    """Return the steps whose validation was of other samples than the one before."""
    steps = history._steps.get("validation/loss", np.empty(0, int))
    changes = np.zeros(max(len(steps) - 1, 0), bool)
    for key in (f"validation/{name}" for name in COVERAGE if f"validation/{name}" in history):
        values = np.full(len(steps), -1.0)
        values[steps.searchsorted(history.steps(key))] = history[key]
        changes |= np.diff(values) != 0
    return steps[1:][changes]


def comparable(history: History, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and values of a validation's key since the scored samples last changed."""
    first = history.steps(key).searchsorted(coverage_changes(history).max(initial=0))
    return history.steps(key)[first:], history[key][first:]


def best_step(history: History, monitor: Monitor) -> int | None:
    """Return the step with the best monitored score, of those that compare with the last."""
    if monitor.key not in history:
        return None
    steps, values = comparable(history, monitor.key)
    losses = history["validation/loss"][history.steps("validation/loss").searchsorted(steps)]
    rows = list(zip(values.tolist(), losses.tolist(), steps.tolist(), strict=True))
    if earlier := _rescored(history):
        value = earlier.get(monitor.key.removeprefix("validation/"), math.nan)
        rows.append((value, earlier["loss"], int(earlier["step"])))
    judged = [(rank, step) for value, loss, step in rows if (rank := monitor.rank_of(value, loss))]
    return min(judged)[1] if judged else None


def _rescored(history: History) -> Scores:
    """Return the step and the new scores of the model that was best when the samples changed."""
    return _scores_at(history, RESCORED, int(coverage_changes(history).max(initial=-1)))


def latest_scores_of(history: History, step: int) -> Scores:
    """Return a step's validation or, if its model was scored again on other samples, that."""
    scores = _rescored(history)
    return scores if scores.pop("step", None) == step else validation_at(history, step)


def validation_at(history: History, step: int) -> Scores:
    return _scores_at(history, "validation/", step)


def _scores_at(history: History, prefix: str, step: int) -> Scores:
    return Scores(
        (key.removeprefix(prefix), float(history[key][steps == step][0]))
        for key, steps in history._steps.items()
        if key.startswith(prefix) and step in steps
    )


class _Column:
    """An array that grows. Any thread may view it while one appends."""

    def __init__(self, values: np.ndarray) -> None:
        self._array = np.concatenate([values, np.empty(64, values.dtype)])
        self.length = len(values)

    def append(self, value: float) -> None:
        if self.length == len(self._array):
            self._grow(2 * self.length)
        self._array[self.length] = value
        self.length += 1

    def extend(self, values: np.ndarray) -> None:
        end = self.length + len(values)
        if end > len(self._array):
            self._grow(2 * end)
        self._array[self.length : end] = values
        self.length = end

    def _grow(self, size: int) -> None:
        larger = np.empty(size, self._array.dtype)
        larger[: self.length] = self._array[: self.length]
        self._array = larger

    def view(self, length: int) -> np.ndarray:
        view = self._array[:length]
        view.flags.writeable = False
        return view


class Log:
    """A history that the loop adds to. Its series only ever grow, so views of it never change."""

    def __init__(self, history: History) -> None:
        sparse, self.images = history._steps, history._images
        self._dense = {key: _Column(history[key]) for key in history if key not in sparse}
        self._sparse = {
            key: (_Column(sparse[key]), _Column(history[key])) for key in history if key in sparse
        }

    @staticmethod
    def blank(groups: list[str], terms: Sequence[str]) -> History:
        """Return an empty history, with keys in the order in which `add_step` takes values."""
        keys = [
            f"{kind}/{group}" for kind in ("learning_rate", "gradient_norm") for group in groups
        ]
        return History(
            {key: np.empty(0) for key in ["loss", *keys, *(f"loss/{term}" for term in terms)]}, {}
        )

    def add_step(
        self, loss: float, rates: list[float], squared_norms: list[float], terms: list[float]
    ) -> None:
        values = loss, *rates, *(square**0.5 for square in squared_norms), *terms
        for column, value in zip(self._dense.values(), values, strict=True):
            column.append(value)

    def _series(self, key: str) -> tuple[_Column, _Column]:
        if key not in self._sparse:
            columns = _Column(np.empty(0, np.int64)), _Column(np.empty(0))
            self._sparse = self._sparse | {key: columns}
        return self._sparse[key]

    def add(self, key: str, step: int, value: float) -> None:
        steps, values = self._series(key)
        steps.append(step)
        values.append(value)

    def extend(self, more: History) -> None:
        for key, values in more.items():
            if key in self._dense:
                self._dense[key].extend(values)
            else:
                for column, new in zip(self._series(key), (more.steps(key), values), strict=True):
                    column.extend(new)

    def last_step(self, key: str) -> int | None:
        if key not in self._sparse:
            return None
        steps = self._sparse[key][0]
        return int(steps.view(steps.length)[-1])

    def until(self, step: int) -> History:
        values = {key: column.view(step) for key, column in self._dense.items()}
        steps = {}
        for key, (when, what) in self._sparse.items():
            if count := int(np.searchsorted(when.view(what.length), step, "right")):
                steps[key], values[key] = when.view(count), what.view(count)
        return History(values, steps, up_to(self.images, step))


def latest_validation(history: History) -> Scores:
    steps = history._steps.get("validation/loss", np.empty(0))
    return validation_at(history, int(steps[-1])) if len(steps) else Scores()

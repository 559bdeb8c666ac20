"""A classifier's AUC and F1 score over a whole set, each as a mean over the classes."""

from __future__ import annotations

import math

import numpy as np

from nbkit.run.task import Task


def _mean(scores: list[float] | np.ndarray) -> float:
    known = [score for score in scores if not math.isnan(score)]
    return float(np.mean(known)) if known else math.nan


def log_odds(logits: np.ndarray) -> np.ndarray:
    """Return log(p / (1 - p)) of a softmax, which keeps the order where p rounds to 0 or 1."""
    logits = logits.astype(np.float64)
    none = np.full((len(logits), 1), -np.inf)
    before = np.logaddexp.accumulate(np.hstack([none, logits[:, :-1]]), axis=1)
    after = np.logaddexp.accumulate(np.hstack([none, logits[:, :0:-1]]), axis=1)[:, ::-1]
    return (logits - np.logaddexp(before, after)).astype(np.float32)


def area_under_roc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return how often a positive outscores a negative, with a tie as half. NaN without both."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not (positives.size and negatives.size):
        return math.nan
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.sum()) / (2 * positives.size * negatives.size)


class ClassScore:
    """Gathers the logits and the targets of samples or pixels, with the channels last."""

    def __init__(self, task: Task) -> None:
        self._task, self._has_nan = task, False
        self._is_exclusive = task.head == "softmax" or task.channels == 1
        self._classes = max(task.channels, 2)
        self._counts = np.zeros((3, self._classes))
        """For each class, how often it was found rightly, was found, and was true."""

    def update(self, logits: np.ndarray, targets: np.ndarray) -> None:
        logits, targets = (side.reshape(-1, side.shape[-1]) for side in (logits, targets))
        _, true, counted = self._task.classes_of(logits, targets)
        found = logits > 0 if self._task.head == "sigmoid" else logits.argmax(1, keepdims=True)
        self._has_nan |= bool((np.isnan(logits) & counted).any())
        if self._is_exclusive:
            logits, found, true, counted = (
                a[counted[:, 0]] for a in (logits, found, true, counted)
            )
            found, true = (side == np.arange(self._classes) for side in (found, true))
        self._counts += [(side & counted).sum(axis=0) for side in (found & true, found, true)]
        self._keep(logits, true, np.broadcast_to(counted, true.shape))

    def _keep(self, logits: np.ndarray, true: np.ndarray, counted: np.ndarray) -> None:
        """Take note of some rows. `true` and `counted` have a column for each class."""

    def _by_class(self) -> list[float] | np.ndarray:
        raise NotImplementedError

    def compute(self) -> float:
        return math.nan if self._has_nan else _mean(self._by_class())

    def of_each_class(self) -> dict[str, float]:
        """Return each named class's recall, precision and count, and the score of guessing."""
        hits, found, true = self._counts
        with np.errstate(invalid="ignore"):
            each = {"recall": hits / true, "precision": hits / found, "count": true}
        return {"baseline_accuracy": float(true.max() / true.sum())} | {
            f"{key}/{name}": value
            for key, values in each.items()
            for name, value in zip(self._task.class_names, values.tolist(), strict=True)
        }

    @property
    def absent(self) -> int:
        """The number of classes that no target has."""
        return len(set(np.flatnonzero(self._counts[2] == 0).tolist()) - set(self._task.ignored))


class MeanF1(ClassScore):
    """The mean is over the classes that are among the targets or the predictions."""

    def _by_class(self) -> np.ndarray:
        hits, found, true = self._counts
        return (2 * hits)[found + true > 0] / (found + true)[found + true > 0]


class MeanAUC(ClassScore):
    """Each class against the rest. The mean is over those that some targets have and some not."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._kept: list[tuple[np.ndarray, ...]] = []

    def _keep(self, logits: np.ndarray, true: np.ndarray, counted: np.ndarray) -> None:
        if self._task.head == "softmax":
            with np.errstate(invalid="ignore"):
                logits = log_odds(logits)
        elif self._is_exclusive:
            logits = np.hstack([-logits, logits])
        self._kept.append((logits.copy(), true, counted))

    def _by_class(self) -> list[float]:
        areas = []
        for column in range(self._classes) if self._kept else ():
            scores, true, counted = (
                np.concatenate([part[:, column] for part in side])
                for side in zip(*self._kept, strict=True)
            )
            areas.append(area_under_roc(scores[counted], true[counted]))
        return areas


BY_NAME: dict[str, type[ClassScore]] = {"auc": MeanAUC, "f1": MeanF1}

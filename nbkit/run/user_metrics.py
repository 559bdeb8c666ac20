"""What `metrics=` takes: functions of one example, objects that see every batch, and names."""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.interop.torch.user_model import is_torch_module
from nbkit.run import class_scores
from nbkit.run.scores import QUALIFIERS
from nbkit.run.task import Task

_TAKEN = {"loss", "psnr", "ssim", "accuracy", "baseline_psnr", *QUALIFIERS}


def is_stateful(metric: Any) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


def checked(metrics: Any, task: Task) -> dict[str, Any]:
    """Return a run's own copy of a user's `metrics`, or raise."""
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            "metrics must map names to functions of (output, target), to metric objects or to "
            f"'auc' or 'f1', as in metrics={{'auc': 'auc'}}, not {metrics!r}."
        )
    own = dict(metrics)
    for name, metric in metrics.items():
        label = f"metrics[{name!r}]"
        if name in _TAKEN or (task.finds_objects and name in task.validation_metrics):
            raise ValueError(f"metrics cannot use the name {name!r}, which is built in.")
        if isinstance(metric, str):
            checks.choice(label, metric, class_scores.BY_NAME)
            if task.head is None:
                raise ValueError(
                    f"{label}: {metric!r} scores classes, but this run's loss does not take the "
                    "output as logits. Pass loss='cross_entropy', or 'bce' for yes or no. A loss "
                    "or a training step of your own must give a cross-entropy the output as it "
                    "is, so the model must not end in a sigmoid or a softmax."
                )
        elif is_stateful(metric) and isinstance(metric, type):
            raise TypeError(f"{label} is a class. Give an object: {metric.__name__}(...).")
        elif is_stateful(metric):
            own[name] = copy.deepcopy(metric)
            own[name].reset()
            if is_torch_module(metric):
                own[name].cpu()
        elif not callable(metric):
            raise TypeError(
                f"{label} must be a function of (output, target), an object with update, compute "
                f"and reset, or 'auc' or 'f1', but got {metric!r}."
            )
    return own


def tried_names(
    metrics: Mapping[str, Any], task: Task, is_torch: bool, targets: Callable[[], np.ndarray]
) -> tuple[str, ...]:
    """Return the names of the metrics' scores. Raise if an object refuses a batch of `targets`."""
    names = list[str]()
    for name, metric in metrics.items():
        if not is_stateful(metric):
            names.append(name)
            continue
        y, metric = targets(), copy.deepcopy(metric)
        if hasattr(metric, "validate_args"):  # torchmetrics checks shapes only if it is told to.
            metric.validate_args = True
        totals = MetricTotals({name: metric}, task, is_torch)
        # A batch of sequences has a length of its own.
        sides = y.shape[1:-1] if y.ndim == len(task.output_shape) + 1 else task.output_shape[:-1]
        outputs = np.random.default_rng(0).random((len(y), *sides, task.channels), np.float32)
        with warnings.catch_warnings(action="ignore"):
            totals.add(outputs, y)
            try:
                names += totals.scores()
            except (ValueError, ArithmeticError):  # So few samples may lack a class.
                names.append(name)
    return tuple(names)


class MetricTotals:
    """Measures a run's metrics on one set. With `is_torch`, every object gets tensors."""

    def __init__(self, metrics: Mapping[str, Any], task: Task, is_torch: bool) -> None:
        self._task, self._is_torch, self._names = task, is_torch, list(metrics)
        self._named = {
            name: class_scores.BY_NAME[m](task) for name, m in metrics.items() if isinstance(m, str)
        }
        self._objects = {name: copy.deepcopy(m) for name, m in metrics.items() if is_stateful(m)}
        self._functions = {
            name: m for name, m in metrics.items() if name not in self._named | self._objects
        }
        self._values = defaultdict[str, list[float]](list)

    def add(self, outputs: np.ndarray, targets: np.ndarray) -> None:
        """Take a batch of the model's own outputs, which may be logits, and leave it as it is."""
        for score in self._named.values():
            score.update(outputs, targets)
        if not (self._objects or self._functions):
            return
        logits, outputs = outputs, self._task.predictions(outputs.copy())
        for name, function in self._functions.items():
            for output, target in zip(outputs, targets, strict=True):
                if not np.isnan(target).all():
                    self._values[name].append(_one_number(name, function, output, target))
        batch = _counted(outputs, targets, self._task) if self._objects else ()
        for name, metric in self._objects.items() if batch and len(batch[0]) else ():
            given = _as_given(
                batch[0], batch[1], self._task, self._is_torch or is_torch_module(metric)
            )
            if type(metric).__name__ == "Perplexity" and self._task.head == "softmax":
                # That of torchmetrics takes a softmax itself, and only sequences.
                x, y = (a.reshape(-1, a.shape[-1]) for a in _counted(logits, targets, self._task))
                given = [side[None] for side in _as_given(x, y, self._task, True)]
            try:
                metric.update(*given)
            except Exception as error:
                shapes = " and targets ".join(f"{tuple(side.shape)} {side.dtype}" for side in given)
                raise ValueError(
                    f"The metric {name!r} cannot take outputs {shapes}: {error}"
                ) from error

    def scores(self) -> dict[str, float]:
        scores = dict[str, float]()
        for name in self._names:
            if name in self._named:
                scores[name] = self._named[name].compute()
            elif name in self._objects:
                scores |= self._computed(name)
            else:
                scores[name] = float(np.mean(self._values[name] or [math.nan]))
        if absent := max((score.absent for score in self._named.values()), default=0):
            scores["absent_classes"] = float(absent)
        return scores

    def _computed(self, name: str) -> dict[str, float]:
        """Return an object's score, or each of its several under "<name>/<key or class>"."""
        try:
            result = self._objects[name].compute()
        except Exception as error:
            error.add_note(f"It came from compute() of the metric {name!r}.")
            raise
        parts, scores = (
            result if isinstance(result, Mapping) else {None: result},
            dict[str, float](),
        )
        for key, part in parts.items():
            label = name if key is None else f"{name}/{key}"
            values = np.array(part.tolist() if hasattr(part, "tolist") else part, object)
            if values.ndim > 1 or not all(
                isinstance(v, int | float | np.number) for v in values.flat
            ):
                raise TypeError(
                    f"The metric {name!r} must compute a number, a number for each class, or a "
                    f"dict of those, but gave {result!r:.200}."
                )
            keys = [f"{label}/{i}" for i in range(values.size)] if values.size > 1 else [label]
            scores |= dict(zip(keys, map(float, values.flat), strict=False))
        return scores


def _one_number(name: str, function: Any, output: np.ndarray, target: np.ndarray) -> float:
    """Call a user's function, with copies so that it cannot spoil the next measurement."""
    try:
        value = function(output.copy(), target.copy())
    except Exception as error:
        error.add_note(
            f"The metric {name!r} is a function, so it gets one example: an output of shape "
            f"{output.shape} and a target of {target.shape}. For a score of the whole set, pass "
            "'auc', 'f1' or an object with update, compute and reset."
        )
        raise
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "buif":
        raise TypeError(f"The metric {name!r} must return one number, but returned {value!r}.")
    return float(np.asarray(value).item())


def _counted(outputs: np.ndarray, targets: np.ndarray, task: Task) -> tuple[np.ndarray, ...]:
    """Return a batch or, if some targets are ignored, its other samples or pixels as rows."""
    counted = task.classes_of(outputs, targets)[2] if task.head else ~np.isnan(targets)
    if counted.all():
        return outputs, targets
    kept: Any = counted.all(axis=-1)
    if outputs.shape[:-1] != kept.shape:
        kept = kept.reshape(len(kept), -1).all(axis=1)
    return outputs[kept], targets[kept]


def _as_given(outputs: np.ndarray, targets: np.ndarray, task: Task, is_torch: bool) -> list[Any]:
    """Return copies in the shapes and types that torchmetrics and scikit-learn expect."""
    are_flags = task.head is not None and bool(np.isin(targets, (0, 1)).all())
    if targets.shape[-1] == 1 < outputs.shape[-1] and not (targets % 1).any():
        targets = targets[..., 0].astype(np.int64)
    elif are_flags:
        targets = targets.argmax(axis=-1) if task.head == "softmax" else targets.astype(np.int64)
    if outputs.shape[1:] == targets.shape[1:] == (1,):
        outputs, targets = outputs[:, 0], targets[:, 0]
    if not is_torch:
        return [outputs.copy(), targets.copy()]
    import torch

    has_channels = outputs.ndim > 1, targets.ndim >= outputs.ndim > 1
    return [
        torch.from_numpy((np.moveaxis(side, -1, 1) if moves else side).copy())
        for side, moves in zip((outputs, targets), has_channels, strict=True)
    ]

"""What a run has measured."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nbkit.base import checks


class History(Mapping[str, np.ndarray]):
    """Read-only arrays by key, as they stood when `run.history` was asked for.

    "loss", "learning_rate/<group>" and "gradient_norm/<group>" have a value for each step. Others,
    such as "validation/psnr", are sparser.
    """

    def __init__(self, values: dict[str, np.ndarray], steps: dict[str, np.ndarray]) -> None:
        self._values = values
        self._steps = steps

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._values:
            raise KeyError(f"The history has no {key!r}. {checks.suggest(key, self._values)}")
        return self._values[key]

    def steps(self, key: str, first: int = 0) -> np.ndarray:
        """For each value from the `first` on, how many steps were done when it was measured."""
        values = self[key]
        return self._steps[key][first:] if key in self._steps else np.arange(first, len(values))

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<History of {len(self['loss']):,} steps: {', '.join(self)}>"


class _Column:
    """An array that grows. Any thread may view it while one appends."""

    def __init__(self, values: np.ndarray) -> None:
        self._array = np.concatenate([values, np.empty(64, values.dtype)])
        self.length = len(values)

    def append(self, value: float) -> None:
        if self.length == len(self._array):
            self._array = np.concatenate([self._array, np.empty_like(self._array)])
        self._array[self.length] = value
        self.length += 1

    def view(self, length: int) -> np.ndarray:
        view = self._array[:length]
        view.flags.writeable = False
        return view


class Log:
    """The loop's side of the history. It only ever appends, so views of it never change."""

    def __init__(self, groups: list[str]) -> None:
        keys = [
            "loss",
            *(f"{k}/{group}" for k in ("learning_rate", "gradient_norm") for group in groups),
        ]
        self._dense = {key: _Column(np.empty(0)) for key in keys}
        self._sparse: dict[str, tuple[_Column, _Column]] = {}

    def add_step(self, loss: float, rates: list[float], squared_norms: list[float]) -> None:
        values = loss, *rates, *(square**0.5 for square in squared_norms)
        for column, value in zip(self._dense.values(), values, strict=True):
            column.append(value)

    def add(self, key: str, step: int, value: float) -> None:
        if key not in self._sparse:
            columns = _Column(np.empty(0, np.int64)), _Column(np.empty(0))
            self._sparse = self._sparse | {key: columns}
        steps, values = self._sparse[key]
        steps.append(step)
        values.append(value)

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
        return History(values, steps)

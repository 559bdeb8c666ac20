"""What arrays and datasets share: their samples are numbered rows, all of one size."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from nbkit.base import checks
from nbkit.batches.batches import FIXED_SEED, Batches, Examples
from nbkit.batches.layout import BatchArrays, BatchLayout
from nbkit.batches.names import SampleNames
from nbkit.batches.shuffler import RowOrder, Shuffler

MOST_EXAMPLES, MOST_EXAMPLE_VALUES = 1024, 2**21


class Rows(Batches):
    """Batches that go through `length` rows again and again. `label` is for errors."""

    _name: str
    _layout: BatchLayout | None = None
    """That of batches which are more than float32 inputs and targets."""
    _unscored: Collection[int] = ()

    def __init__(
        self, length: int, batch_size: Any, label: str, order: RowOrder | None = None
    ) -> None:
        self.batch_size = checks.integer(label, batch_size, at_least=1)
        self._length, self._shuffler = length, Shuffler(length, (), order or RowOrder())
        self.steps_per_epoch = math.ceil(self._shuffler.epoch_rows / self.batch_size)

    @property
    def layout(self) -> BatchLayout:
        return self._layout or super().layout

    def _set_layout(self, layout: BatchLayout) -> None:
        self._layout = layout
        self.x_shape, self.y_shape = layout.fields[0].shape, layout.fields[-1].shape

    @abstractmethod
    def _rows(
        self, rows: Any, seed: int = FIXED_SEED, position: int = 0, first: int = 0
    ) -> BatchArrays:
        """Return some rows, with the random numbers of batch `position` from row `first` on."""

    def _readable(self, rows: np.ndarray) -> np.ndarray:
        """Return some rows without any that are damaged, and so cannot be scored."""
        return rows

    def _changed(self, settings: Mapping[str, Any], excluded: Collection[int], offset: int) -> Self:
        twin = super()._changed(settings, excluded, offset)
        twin._shuffler = self._shuffler.without(excluded)
        return twin

    def without_rows(self, rows: Collection[int]) -> Self:
        """Return held-out data in which some rows are not scored. The others keep their names."""
        twin = self._changed({}, (), 0)
        twin._unscored = rows
        return twin

    def scored_rows(self) -> np.ndarray:
        return np.delete(np.arange(self._length), list(self._unscored))

    def trained_names(self) -> SampleNames:
        return SampleNames(self._length)

    def fixed_batch_of(self, index: int) -> BatchArrays:
        return self._rows([index])

    def fixed_examples(self) -> Examples:
        count = max(MOST_EXAMPLE_VALUES // math.prod(self.x_shape), self.batch_size)
        return self.preview_examples(min(count, MOST_EXAMPLES), None)

    def preview_examples(self, count: int, side: int | None, multiple: int = 1) -> Examples:
        every, names = self.scored_rows(), self.trained_names()
        count = min(count, len(every))
        rows = every[np.arange(count) * len(every) // count]
        arrays = self._rows(rows)
        return Examples(arrays[0], arrays[-1], tuple(names[row] for row in rows.tolist()))

    def __repr__(self) -> str:
        return (
            f"<{self._name}: batches of {self.batch_size} × {self.layout} from "
            f"{self._length} samples>"
        )

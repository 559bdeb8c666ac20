"""What a run asks of its data."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nbkit.backend import Shape
from nbkit.base import checks, code
from nbkit.base.arguments import Argument
from nbkit.batches.layout import BatchArrays, BatchLayout, Field, Form
from nbkit.batches.names import Names
from nbkit.batches.preprocessing import DryRun, Preprocessing
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.strokes import Labelling
from nbkit.images.units.units import Units

FIXED_SEED = 2**63
"""That of held-out windows and noise. No run can have it."""
_INTERNAL = "preprocessing", "has_targets", "dry_run", "input_voxel_size"


class Examples(NamedTuple):
    """Fixed inputs and targets, each with the name of the image that it is from."""

    x: np.ndarray
    y: np.ndarray
    names: tuple[str, ...]


class CropSource(NamedTuple):
    """Where a crop is from. `window` is its top, left, height and width on the drawn plane."""

    name: str
    pixels: np.ndarray
    window: tuple[int, ...]


class ReadStats(NamedTuple):
    """How reading the data has gone."""

    workers: int = 1
    hits: float | None = None
    """The share of images that were in the cache."""
    skipped: tuple[str, ...] = ()


def are_equal(first: Iterable[np.ndarray], second: Iterable[np.ndarray]) -> bool:
    """Return whether two batches are the same, in their ignored pixels too."""
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))


class Batches(ABC):
    """An endless series of batches, in which batch n depends only on the seed and n.

    Users subclass `Crops` and `Arrays`, so a member here needs a name that theirs will not have.
    """

    batch_size: int
    steps_per_epoch: int
    workers: int
    """How many threads or processes read samples, for the kinds of data that have any."""
    x_shape: Shape
    """Of one sample of the first field, as `y_shape` is of the last."""
    y_shape: Shape
    preprocessing: Preprocessing
    has_targets: bool
    """Whether the targets are data of their own, and not made from the inputs."""
    dry_run: DryRun
    tensor_forms: tuple[Form, Form] | None = None
    """How a `Dataset` gave its first and its last field."""
    held_out_batch_size: int | None = None
    """The size of the batches in which this data is scored, if not that of a run's training."""
    _fixed_settings: frozenset[str] = frozenset()
    """The constructor's arguments that it has used up, so that assigning would change nothing."""
    changeable_settings: ClassVar[Mapping[str, Argument]] = {
        "batch_size": Argument(bounds={"at_least": 1, "at_most": 2**24}, kind="int")
    }
    """The settings that a run can change while it trains."""
    _offset = 0
    _run_kind: tuple[bool, bool] | None = None
    """The arguments of the `stored_for` that made this copy."""
    _has_gaps = False
    """Whether the stored targets may have pixels to ignore."""
    self_supervised: bool | str = False
    """Whether the targets are as noisy as the inputs, so that there is no truth to score by."""
    along: str | None = None
    """The letter of the files' axis that runs through the planes, if the samples are volumes."""
    input_voxel_size: VoxelSize | None = None
    """That of a typical volume among the inputs, if the files give one."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_made = "dry_run" in vars(self)
        if name in self._fixed_settings and is_made and code.is_ours(type(self)):
            kind = type(self).__name__
            raise AttributeError(
                f"Assigning to {name} would have no effect. Make new {kind}(..., {name}=...), and "
                "a new run. To keep what a run has learnt, give the new one run.model."
            )
        is_declared = name in Batches.__annotations__ or hasattr(self, name)
        is_unknown = not (is_declared or name.startswith("_"))
        if is_unknown and is_made and code.is_ours(type(self)):
            known = [other for other in vars(self) if other[0] != "_" and other not in _INTERNAL]
            raise AttributeError(
                f"{type(self).__name__} has no setting {name!r}, so assigning to it would have no "
                f"effect. {checks.suggest(name, known)}"
            )
        super().__setattr__(name, value)

    @property
    def layout(self) -> BatchLayout:
        """The fields of a batch."""
        return BatchLayout((Field("x", self.x_shape), Field("y", self.y_shape)))

    def stored_for(self, is_torch: bool, has_loss: bool) -> Self:
        """Return the data in the types that a kind of run takes. Raise if those cannot hold it."""
        twin = copy.copy(self)
        twin._run_kind = is_torch, has_loss
        return twin

    def stored_like(self, training: Batches) -> Self:
        """Return held-out data in the types of the run that trains on other data."""
        return self if training._run_kind is None else self.stored_for(*training._run_kind)

    def batch(self, n: int, seed: int = 0) -> Any:
        """Return the arrays that a run trains on at one step: (x, y), or the data's own structure.

        Args:
            n: The step, counted from 0.
            seed: The run's seed.

        Example:
            >>> x, y = nk.Crops(images, 16, 4).batch(0)
            >>> x.shape
            (4, 16, 16, 3)
        """
        n, seed = checks.integer("batch: n", n, at_least=0), checks.seed("batch: seed", seed)
        batch = self.batch_arrays(n, seed)
        for message in self.take_warnings():
            checks.warn(message)
        layout = self.layout
        if layout.is_plain:
            return batch
        return layout.batch([*map(Field.as_given, layout.fields, batch)])

    def batch_arrays(self, n: int, seed: int) -> BatchArrays:
        self.fill_some_rows(n, seed, 0, *(arrays := self.layout.empty(self.batch_size)))
        return arrays

    def varying_rows(self, n: int, seed: int, rows: range) -> BatchArrays:
        """Return some rows of a batch in their own shapes, for data whose layout varies."""
        raise NotImplementedError

    def fill(self, n: int, seed: int, x: np.ndarray, y: np.ndarray, *more: np.ndarray) -> None:
        """Write one batch into arrays that exist already. Several threads may call this at once.

        To change whole batches, subclass `Crops` or `Arrays` and wrap this method.

        Args:
            n: The step, counted from 0.
            seed: The run's seed.
            x, y: Contiguous float32 arrays for the inputs and the targets.
            more: Where a batch is made of tuples or dicts, there is an array for each field.

        Example:
            >>> x, y = np.empty((2, 4, 16, 16, 3), np.float32)
            >>> nk.Crops(images, 16, 4).fill(0, 0, x, y)
        """
        self._fill_rows(n, seed, 0, x, y, *more)

    def fill_some_rows(self, n: int, seed: int, first: int, *out: np.ndarray) -> None:
        """Write as many rows of a batch as the arrays hold, from row `first` on."""
        if type(self).fill is Batches.fill:
            self._fill_rows(n, seed, first, *out)
        elif len(out[0]) == self.batch_size:
            self.fill(n, seed, *out)
        else:  # A subclass's own `fill` knows only whole batches.
            for part, whole in zip(out, self.batch_arrays(n, seed), strict=True):
                part[...] = whole[first : first + len(part)]

    @abstractmethod
    def _fill_rows(self, n: int, seed: int, first: int, *out: np.ndarray) -> None:
        """As `fill_some_rows`, without any subclass's `fill`."""

    def stream_position(self, n: int) -> int:
        """Return the place of batch n's first sample in the endless series of samples."""
        return self._offset + n * self.batch_size

    # Changed copies.

    def with_overrides(
        self, settings: Mapping[str, Any], excluded: Collection[str], offset: int
    ) -> Self:
        """Return a copy with other `changeable_settings`, without some of `trained_names`."""
        indices = set[int]()
        if excluded:
            names = self.trained_names()
            indices.update(index for name in excluded for index in names.find(name))
            if len(indices) == len(names):
                raise ValueError("exclude would leave nothing to train on. Keep at least one.")
        return self._changed(settings, frozenset(indices), offset)

    def _changed(self, settings: Mapping[str, Any], excluded: Collection[int], offset: int) -> Self:
        twin = copy.copy(self)
        vars(twin).update(settings, _offset=offset)
        return twin

    def with_labels(self, labels: Sequence[Labelling]) -> Self:
        """Return a copy with strokes over its targets. Their steps count batches."""
        raise NotImplementedError

    @abstractmethod
    def applied_to(self, held_out: Any, label: str) -> Batches:
        """Return the same task on other data. `label` names the argument in errors."""

    @abstractmethod
    def in_units(self, inputs: Units, targets: Units) -> Self:
        """Return a copy that uses the units of a stored run in place of those fitted now."""

    # What describes the data.

    @property
    def image_set(self) -> ImageSet | None:
        """The images that the samples are cut from, if they are."""
        return None

    @property
    def has_labels(self) -> bool:
        """Whether there is anything to learn from. Data that is painted on may have nothing yet."""
        return True

    @abstractmethod
    def trained_names(self) -> Names:
        """Return the names of the images or samples that are trained on."""

    def _description(self) -> dict[str, Any]:
        """Return what a checkpoint stores, beside the settings, to recognise the data."""
        return {"type": type(self).__name__}

    @abstractmethod
    def constructor_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments, but for the data itself."""

    def overridden_axes(self) -> dict[str, str]:
        """Return what the user said that the axes are, by the letters that the files have."""
        return {}

    @property
    def may_ignore(self) -> bool:
        """Whether a target may hold NaN. If not, a step need not look for any."""
        has_own_code = self.preprocessing.transform or type(self).fill is not Batches.fill
        return bool(self._has_gaps or has_own_code)

    def has_classes(self) -> bool:
        """Return whether the targets were given as class numbers or masks, in floats here."""
        return False

    def read_stats(self) -> ReadStats:
        return ReadStats()

    def take_warnings(self) -> list[str]:
        """Return what went wrong since the last call, as `fill`'s threads must not print."""
        return []

    # Samples to look at and to score.

    @abstractmethod
    def fixed_batch_of(self, index: int) -> BatchArrays | None:
        """Return a batch that stands for one of `trained_names`, or None if it is unreadable.

        Each has the same size, and gets the same random numbers, so that their losses compare.
        """

    @abstractmethod
    def fixed_examples(self) -> Examples:
        """Return a few batches' worth of samples from all over the data, the same each time."""

    @abstractmethod
    def preview_examples(self, count: int, side: int | None, multiple: int = 1) -> Examples:
        """Return a few examples to look at, up to `side` pixels across in steps of `multiple`."""

    @abstractmethod
    def whole_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each input in full, with its target."""

    def crop_provenance(self, n: int, seed: int, sample: int) -> CropSource | None:
        """Return where one sample of batch n was cut, if it was."""
        return None

"""Endless batches of random windows on a set of images.

For each batch the `Sampler` draws images and places, `ImagePairs` gives those images with their
targets, the `Cutter` cuts the windows, and `Preprocessing` finishes them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.cpu.threads import get_threads
from nbkit.base import checks
from nbkit.base.arguments import Argument
from nbkit.base.threads import cached_property
from nbkit.batches.arrays import Arrays
from nbkit.batches.batches import FIXED_SEED, Batches, CropSource, Examples, ReadStats
from nbkit.batches.cutting import fixed_draws, self_supervision
from nbkit.batches.cutting.anchors import Anchors
from nbkit.batches.cutting.crop_setup import (
    channels_of,
    check_depth,
    checked_size,
    fit_units,
    large_enough,
    paired,
    unnamed_stack_hints,
    with_blank_masks,
    with_one_depth,
)
from nbkit.batches.cutting.cutter import Cutter
from nbkit.batches.cutting.image_pairs import ImagePairs
from nbkit.batches.cutting.large_anchors import LargeAnchors
from nbkit.batches.cutting.large_pairs import LargePairs, Piece, by_windows
from nbkit.batches.cutting.painting import Painting
from nbkit.batches.cutting.rotation import Pose
from nbkit.batches.cutting.sampler import Draw, Sampler
from nbkit.batches.cutting.visits import VisitSampler
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.batches.names import ImageNames
from nbkit.batches.preprocessing import Noise, Preprocessing, Transform, checked_noise
from nbkit.images import mask_colours
from nbkit.images.objects import maps
from nbkit.images.sets.find import as_images
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.strokes import Labelling
from nbkit.images.units import labels, normalization, survey
from nbkit.images.units.units import Units
from nbkit.images.volumes import typical_voxel_size

EXAMPLE_BATCHES = 8
PREVIEW_VOXELS = 2**19
"""A preview of a volume is larger than a crop only up to so many."""
WITHOUT_MASKS = 0.5
"""The share of the usual change of gain and offset, as a few strokes rely more on brightness."""
_RARE_DEFAULTS = {
    "noise_power": 1,
    "shuffle_channels": False,
    "sampling": "area",
    "ignore": None,
    "classes": None,
    "class_names": None,
    "self_supervised": False,
    "simulate_noise": False,
    "instances": False,
}
"""A checkpoint or a script lists these arguments only if they have other values."""


class Crops(Batches):
    """Endless batches of random crops, as inputs and targets. By default the target is the input.

    `x_shape` and `y_shape` are those of one sample. `batch_size`, `steps_per_epoch` and `augment`
    can be assigned, for runs made later.

    Args:
        images: An `ImageSet`, or anything that `get_images` takes.
        size: The side of an input crop, `(height, width)`, or `(z, y, x)` for volumes. Those are
            cut from each time point of the stacks with a Z axis, and a thinner stack is mirrored.
        batch_size: The number of crops in a batch.
        targets: One target for each image, in the same order.
        noise: The standard deviation of Gaussian noise that is added to the input after
            normalising it, or `(low, high)` to draw one for each crop. It is not clipped to 0..1,
            and its tails end at 4.3 sigma.
        noise_power: A level is `low + (high - low) * u ** noise_power`, for `u` uniform in 0..1.
            Above 1 low levels are more frequent, which teaches a model to leave clean images
            alone. Validation always uses 1.
        scale: How many times larger the target is. An input that is not given is made by bicubic
            shrinking. A volume keeps its number of slices.
        augment: Flip the crops, and swap axes whose sides and voxels are equal. With
            `normalize="per-image"`, also vary their gain and offset. Crops on strokes are rotated.
        shuffle_channels: Put each crop's channels in a random order. A model then keeps colours
            that its few training photos lack.
        sampling: "area" draws from each image in proportion to its pixels, and "uniform" from all
            images equally often. "labels" does so too, and puts each crop on a labelled pixel. It
            chooses half of those evenly among the classes, so that rare ones are seen. It decodes
            all pairs at the start.
        ignore: A count in the targets' files, such as 255, that marks a pixel as unlabelled. It
            becomes NaN, and a NaN in a target counts in no loss and no score.
        classes: The values in the masks, such as `[0, 128, 255]`. They are trained on as classes
            0, 1 and 2, and `restore` writes the values again. A run with classes can be painted
            on, and so needs no `targets`.
        class_names: What to call each of the `classes`.
        unlabelled: Further images, which have no mask. They are trained on where they are painted.
        instances: The targets give each object its own number. They are trained on as two maps
            in 0..1, the foreground and the depth inside the object, for `loss="bce"`. Held-out
            images then get no `noise`.
        self_supervised: Learn to denoise from noisy images alone. A crop takes every second pixel
            of every second row, and its target is interpolated from the pixels between. With
            "diagonal" a square crop takes the black squares of a chessboard instead, which is
            better unless the scene has detail of one pixel.
        simulate_noise: For `self_supervised`, which keeps any noise that neighbouring pixels share.
            Where an image or a volume is found to have such noise, its target is a filtered copy,
            and its input is that copy with new noise of the same kind.
        along: The axis of the files that a volume's first side runs along, such as "T" for time.
        steps_per_epoch: By default, enough crops to cover the pixels once.
        normalize: What is mapped to 0..1: with "percentile" nearly all of each channel, whatever
            hot pixels there are; with True the least and the greatest value; or `(low, high)`, in
            counts if `high` is above 1. Predictions are mapped back. Where the targets are masks,
            "per-image" scales each image or stack by its own percentiles, whatever its exposure.
        transform: A function of `(x, y, rng)` that returns a changed `(x, y)` for each sample.
            It comes after scaling and noise, and applies to validation too. Use only `rng` for
            randomness. `y` is NaN where it is ignored or has no data.

    Example:
        >>> x, y = nk.Crops(nk.sample_images(), 32, 8, noise=0.1).batch(0)
        >>> x.shape, round(float((x - y).std()), 2)
        ((8, 32, 32, 3), 0.1)
    """

    _fixed_settings = frozenset(
        {"images", "size", "targets", "noise", "noise_power", "scale", "shuffle_channels"}
        | {"sampling", "ignore", "classes", "self_supervised", "normalize", "transform"}
        | {"simulate_noise", "along", "instances", "class_names", "unlabelled"}
    )
    changeable_settings: ClassVar[Mapping[str, Argument]] = {
        "noise": Argument(check=checked_noise),
        "augment": Argument(kind="bool"),
        **Batches.changeable_settings,
    }

    def __init__(
        self,
        images: Any,
        size: int | tuple[int, ...],
        batch_size: int,
        *,
        targets: Any = None,
        noise: Noise = 0,
        noise_power: float = 1,
        scale: int = 1,
        augment: bool = True,
        shuffle_channels: bool = False,
        sampling: str = "area",
        ignore: float | None = None,
        classes: Sequence[int | str] | None = None,
        class_names: Sequence[str] | None = None,
        unlabelled: Any = None,
        instances: bool = False,
        self_supervised: bool | str = False,
        simulate_noise: bool = False,
        along: str = "Z",
        steps_per_epoch: int | None = None,
        normalize: Any = None,
        transform: Transform | None = None,
        **unknown: Any,
    ) -> None:
        checks.no_other_arguments(Crops.__init__, unknown)
        self.size = checked_size("Crops: size", size)
        self.along = checks.choice("Crops: along", along, ["Z", "T"])
        if len(self.size) == 2:
            if along != "Z":
                raise ValueError(f"Crops: along={along!r} is for volumes. Give size three sides.")
            self.along = None
        self.batch_size = checks.integer("Crops: batch_size", batch_size, at_least=1)
        self.noise = checked_noise("Crops: noise", noise)
        self.noise_power = checks.number("Crops: noise_power", noise_power, above=0)
        self.scale = checks.integer("Crops: scale", scale, at_least=1)
        self.augment = checks.flag("Crops: augment", augment)
        self.shuffle_channels = checks.flag("Crops: shuffle_channels", shuffle_channels)
        self.sampling = checks.choice("Crops: sampling", sampling, ["area", "uniform", "labels"])
        self.self_supervised = self_supervision.checked("Crops: self_supervised", self_supervised)
        self.instances = checks.flag("Crops: instances", instances)
        if self.instances and (classes is not None or self.scale > 1 or transform is not None):
            raise ValueError("Crops: instances takes no classes, scale or transform.")
        self.images = paired(as_images(images), targets, classes is not None, self.instances)
        self.has_targets = self.images.targets is not None or classes is not None
        self.unlabelled: ImageSet | None = None
        if unlabelled is not None:
            self.unlabelled = as_images(unlabelled, self.images.mode, self.images.axes)
        if classes is None and (class_names is not None or unlabelled is not None):
            raise ValueError("Crops: class_names and unlabelled need classes, such as [0, 1].")
        if self.scale > 1 and classes is not None and (self.unlabelled or not self.images.targets):
            raise ValueError("Crops: images without masks can be painted on only at a scale of 1.")
        if self.self_supervised and (self.has_targets or self.scale > 1):
            raise ValueError("Crops: self_supervised makes its own targets, at a scale of 1.")
        self.simulate_noise = checks.flag("Crops: simulate_noise", simulate_noise)
        if self.simulate_noise and not self.self_supervised:
            raise ValueError(
                "Crops: simulate_noise needs self_supervised. To add noise, use noise=."
            )
        if self.self_supervised == "diagonal" and self.size[-2] != self.size[-1]:
            raise ValueError(f"Crops: self_supervised='diagonal' needs square crops, not {size}.")
        self._lattice = self_supervision.LATTICES[self.self_supervised]
        self._span = self_supervision.span(self.size[-2:], self._lattice)
        stride = self_supervision.STRIDE if self._lattice else 1
        usable, self._too_small = large_enough(self.images, self.size, self.scale, stride)
        # Held-out data is given the training data's `Preprocessing`, and takes its units from that.
        given = normalize if isinstance(normalize, Preprocessing) else None
        self._has_own_task = given is None
        if self.along and given is None:
            check_depth(usable, self.size[0], self.along)
        count = len(usable)
        if classes is not None:
            usable = with_blank_masks(usable, self.unlabelled, self.size)
        usable = with_one_depth(usable, given)
        self._x_shape = *self.size, channels_of(usable)
        outputs = len(maps.CHANNELS) if self.instances else channels_of(usable.targets or usable)
        self._y_shape = *self._scaled(self.size), outputs
        if self.shuffle_channels and self._x_shape[-1] != self._y_shape[-1]:
            raise ValueError(
                f"Crops: shuffle_channels needs as many channels in the targets as in the inputs, "
                f"but they have {self._y_shape[-1]} and {self._x_shape[-1]}. Leave it out."
            )
        fitted = usable.subset(range(count))  # Units go by the images that have masks, if any do.
        fitted = fitted if self.images.targets else fitted.paired_with(None, None)
        units = given.units if given else fit_units(fitted, normalize, ignore, classes, instances)
        if class_names is not None:
            names = labels.checked_names("Crops: class_names", class_names, len(units[1].classes))
            units = units[0], replace(units[1], names=names)
        for side, own in zip((usable, usable.targets or usable), units, strict=True):
            survey.check_names(side, own.names)
        self.ignore, self.classes = units[1].ignore, list(units[1].classes) or None
        self.class_names = list(units[1].names) if self.classes and units[1].names else None
        self._painting: Painting | None = None
        self._pairs = self._paired(usable, *units)
        volumes = self._pairs.volumes
        self._turns = volumes.turns(self.size, self.scale == stride == 1).tolist()
        self._no_turns = [0] * len(usable)
        if voxel := typical_voxel_size(volumes.voxel_sizes):
            factor = self.scale if usable.targets is None else 1
            self.input_voxel_size = voxel._replace(y=voxel.y * factor, x=voxel.x * factor)
        self._has_gaps = self._pairs.has_gaps or classes is not None  # Erasing leaves gaps.
        self.preprocessing = Preprocessing(
            *units, self.noise, transform, self.noise_power, self.shuffle_channels, is_cut=True
        )
        self.dry_run = self.preprocessing.dry_run(self._x_shape, self._y_shape)
        self.x_shape, self.y_shape = self.dry_run[:2]
        self.workers = get_threads()
        """Threads that decode. It may be changed at any time, and affects no result."""
        hint = normalization.hint("images", units[0]) or normalization.hint("targets", units[1])
        self._hints = [hint] if hint and normalize is None else []
        self._hints += unnamed_stack_hints(usable, self.along) if self.along else []
        if steps_per_epoch is None:
            area = sum(map(math.prod, self._pairs.sizes))
            steps_per_epoch = math.ceil(area / (math.prod(self.size) * self.batch_size))
        self.steps_per_epoch = checks.integer("Crops: steps_per_epoch", steps_per_epoch, at_least=1)
        self._sampler = self._new_sampler()
        self._reported = self._noted = 0

    def _scaled(self, size: Shape) -> Shape:
        """Return the sides of the target of an input."""
        return *size[:-2], *(side * self.scale for side in size[-2:])

    def _paired(self, images: ImageSet, inputs: Units, targets: Units) -> ImagePairs:
        given = images, self.scale, inputs, targets, self._lattice, self.along, self.simulate_noise
        return (LargePairs if by_windows(images, inputs) else ImagePairs)(*given)

    def _new_sampler(self) -> Sampler:
        pairs, span = self._pairs, (*self.size[:-2], *self._span)
        areas, on_labels = list(map(math.prod, pairs.sizes)), self.sampling == "labels"
        if self.sampling != "area":
            areas = [sum(areas) // len(areas)] * len(areas)
        if not self.has_labels:
            return Sampler(areas, span)
        if self.unlabelled and not on_labels:
            raise ValueError(
                "Crops: unlabelled needs sampling='labels', to leave those images out."
            )
        if not isinstance(pairs, LargePairs):
            return Sampler(areas, span, Anchors(pairs, self.has_classes()) if on_labels else None)
        units = self.preprocessing.targets
        anchors = LargeAnchors(pairs, units, self.has_classes()) if on_labels else None
        values = self._x_shape[-1] + self._y_shape[-1] * self.scale**2
        return VisitSampler(pairs.volumes, pairs.sizes, self.size, values, areas, span, anchors)

    # Making a batch.

    def _fill_rows(self, n: int, seed: int, first: int, *out: np.ndarray) -> None:
        x, y = out
        cutter = self.window_cutter
        draws, poses = self._draws(n, seed, first, len(x))
        in_place = self.preprocessing.transform is None  # A transform may change the shapes.
        cut = (x, y) if in_place else cutter.empty(len(x))
        posed = len(poses) * self.augment
        for row in range(posed):
            cutter.cut_posed(draws[row], poses[row], cut[0][row], cut[1][row])
        if posed < len(x):
            cutter.cut(draws[posed:], cut[0][posed:], cut[1][posed:])
        strength = self.augment * (1 if self._has_masks else WITHOUT_MASKS)
        finished = self.preprocessing.apply(*cut, seed, n, first, strength)
        if not in_place:
            x[...], y[...] = finished

    def _draws(self, n: int, seed: int, first: int, count: int) -> tuple[list[Draw], list[Pose]]:
        draws = self._sampler.draws(seed, self.stream_position(n) + first, count)
        if self._painting is None:
            return draws, []
        return self._painting.redrawn(draws, seed, n, first, self.batch_size, self.size)

    @property
    def window_cutter(self) -> Cutter:
        """What cuts the samples, for validation and for a device that holds the images."""
        shapes = self._x_shape, self._y_shape
        turns = self._turns if self.augment else self._no_turns
        return Cutter(self._pairs, self._sampler, *shapes, turns, self.workers, self._painting)

    # Changed copies.

    def in_units(self, inputs: Units, targets: Units) -> Self:
        crops = copy.copy(self)
        crops.preprocessing = replace(self.preprocessing, inputs=inputs, targets=targets)
        crops._pairs = self._paired(self._pairs.images, inputs, targets)
        crops._has_gaps = crops._pairs.has_gaps or self.classes is not None
        if crops._pairs.is_large != self._pairs.is_large:
            crops._sampler = crops._new_sampler()
        return crops

    def _changed(self, settings: Mapping[str, Any], excluded: Collection[int], offset: int) -> Self:
        twin = super()._changed(settings, excluded, offset)
        twin.preprocessing = replace(self.preprocessing, noise=twin.noise)
        twin._sampler, twin._pairs = self._sampler.without(excluded), copy.copy(self._pairs)
        twin._pairs.excluded = excluded
        return twin

    def with_labels(self, labels: Sequence[Labelling]) -> Self:
        twin, pairs = copy.copy(self), self._pairs
        kept = (e for i, e in enumerate(pairs.targets.entries) if i not in pairs.excluded)
        twin._painting = Painting(labels, pairs, sum(not entry.unlabelled for entry in kept))
        return twin

    def applied_to(self, held_out: Any, label: str) -> Batches:
        if isinstance(held_out, Arrays):
            if self.instances:
                raise ValueError(
                    f"{label} cannot be Arrays, as objects are counted in label images. "
                    "Make it with nk.get_pairs(images, labels, 'auto', target_mode='labels')."
                )
            return held_out._scaled_like(self)
        images = held_out
        if isinstance(held_out, Crops):
            self._check_same_task(held_out, label)
            images = held_out.images
        images = as_images(images, self.images.mode, self.images.axes)
        if self.has_targets and images.targets is None:
            raise ValueError(
                f"{label} has no targets, but the training images have. Make it with "
                "nk.get_pairs(inputs, targets), or split the pairs."
            )
        task: dict[str, Any] = {"noise": self.noise, "scale": self.scale}
        task |= {"normalize": self.preprocessing, "transform": self.preprocessing.transform}
        task |= {"classes": self.classes, "self_supervised": self.self_supervised}
        task |= {"simulate_noise": self.simulate_noise, "along": self.along or "Z"}
        task |= {"sampling": "labels"} if self.sampling == "labels" else {}
        size = self.size
        if self.instances:  # Objects are scored in every image, however small.
            least = np.min([size[-2:], *((e.height, e.width) for e in images.entries)], axis=0)
            least -= least % np.gcd(size[-2:], 4) * (least >= 4)  # For a model that shrinks it.
            size = *size[:-2], *least.tolist()
            task |= {"instances": True, "noise": 0}
        try:
            if self.along and (hints := unnamed_stack_hints(images, self.along)):
                raise ValueError(hints[0])
            return Crops(images, size, self.batch_size, **task)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None

    def _check_same_task(self, held_out: Crops, label: str) -> None:
        """Raise for a setting of held-out crops that the training data's would replace."""
        for name, default in ("ignore", None), ("noise", 0), ("scale", 1):
            own, given = getattr(self, name), getattr(held_out, name)
            if given not in (default, own) and (held_out._has_own_task or name == "ignore"):
                raise ValueError(
                    f"{label} takes {name}= from the training data, which has {own}. Give that "
                    f"{name}={str(given).removesuffix('.0')} too, or leave it out here."
                )

    # What describes the data.

    @property
    def image_set(self) -> ImageSet:
        return self.images

    @property
    def _has_masks(self) -> bool:
        """False if the only targets are those that are painted."""
        return self.classes is None or self.images.targets is not None

    @property
    def has_labels(self) -> bool:
        return self._has_masks or not (self._painting is None or self._painting.is_empty)

    @property
    def skipped(self) -> dict[str, str]:
        """The images that are not trained on, with the reasons."""
        return self.images.skipped | self._pairs.targets.skipped | self._too_small

    def constructor_arguments(self) -> dict[str, Any]:
        names = "batch_size", "noise", "scale", "augment", "steps_per_epoch"
        size = self.size[0] if self.size == (self.size[0],) * 2 else list(self.size)
        units = self.preprocessing.targets
        has_colours = units.in_colour and not self._has_masks  # No mask would tell.
        return (
            {"size": size}
            | {name: getattr(self, name) for name in names}
            | {k: getattr(self, k) for k, v in _RARE_DEFAULTS.items() if getattr(self, k) != v}
            | ({} if self.along in (None, "Z") else {"along": self.along})
            | ({"classes": mask_colours.names(units.classes, True)} if has_colours else {})
            | self.preprocessing.settings()
        )

    def trained_names(self) -> ImageNames:
        return ImageNames(self._pairs.images.names, self.images.names)

    def overridden_axes(self) -> dict[str, str]:
        images = self._pairs.images
        if images.axes is None:
            return {}
        stacks = {images.page_of(entry).stack for entry in images.entries}
        return {stack.series.axes: stack.axes for stack in stacks}

    def has_classes(self) -> bool:
        targets = self._pairs.images.targets
        return self.preprocessing.targets.mask or (targets is not None and targets.mode == "labels")

    def read_stats(self) -> ReadStats:
        cache = self._pairs.cache if isinstance(self._pairs, LargePairs) else self.images.cache
        reads = cache.hits + cache.misses
        return ReadStats(self.workers, cache.hits / reads if reads else None, tuple(self.skipped))

    def take_warnings(self) -> list[str]:
        failures, notes = list(self._pairs.failed.values()), self._pairs.notes[self._noted :]
        new, self._reported = failures[self._reported :], len(failures)
        hints, self._hints, self._noted = self._hints + notes, [], self._noted + len(notes)
        return hints + [f"{failure} The next image is used in its place." for failure in new]

    # Samples to look at and to score.

    @cached_property
    def _grid(self) -> np.ndarray:
        return fixed_draws.grid(self.window_cutter)

    def fixed_batch_of(
        self, index: int, all_slices: bool = False
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if not (draws := fixed_draws.on_image(self.window_cutter, index, self._grid)):
            return None
        x, y = self.window_cutter.empty(len(draws))
        if self.window_cutter.cut(draws, x, y)[0] != index:
            return None
        if self.along and not all_slices:  # Only this slice counts.
            y[:, np.not_equal(self._pairs.volumes.slab(index, 0.5, self.size[0]), index)] = np.nan
        return self.preprocessing.apply(x, y, FIXED_SEED, 0)

    def fixed_examples(self) -> Examples:
        return self.preview_examples(EXAMPLE_BATCHES * self.batch_size, None)

    def preview_examples(self, count: int, side: int | None, multiple: int = 1) -> Examples:
        size: Shape = self.size
        if side is not None:
            smallest = min(map(min, self._pairs.sizes))
            side = min(side, math.isqrt(PREVIEW_VOXELS // size[0])) if self.along else side
            fitting = min(side // self.scale, smallest) // multiple * multiple
            size = (*size[:-2], fitting, fitting) if fitting > min(size[-2:]) else size
        x = np.empty((count, *size, self._x_shape[-1]), np.float32)
        y = np.empty((count, *self._scaled(size), self._y_shape[-1]), np.float32)
        names, cutter = [], self.window_cutter._replace(pairs=self._pairs.as_recorded())
        draws = fixed_draws.for_preview(cutter, count, size[-2:])
        for row, draw in enumerate(draws):  # One image at a time.
            (index,) = cutter.cut_whole([draw], x[row : row + 1], y[row : row + 1])
            names.append(self._pairs.images.entries[index].name)
        return Examples(*self.preprocessing.apply(x, y, FIXED_SEED, 0), tuple(names))

    def whole_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return iter(WholePairs(self.window_cutter, self.preprocessing))

    def crop_provenance(self, n: int, seed: int, sample: int) -> CropSource:
        index, down, across, _, _, *pieces = self._draws(n, seed, sample, 1)[0][0]
        pairs, corner = self._pairs.as_recorded(), (0, 0)
        if isinstance(pairs, LargePairs):  # The piece stands for the image.
            start = self.window_cutter.corner(index, down, across, *self._span)
            rows, columns = (range(at, at + n) for at, n in zip(start, self._span, strict=True))
            piece = (pieces[0] if pieces else Piece((), rows, columns))._replace(planes=(index,))
            pixels, corner = pairs.read(piece)[0][0], (piece.rows.start, piece.columns.start)
        else:
            index, pixels, _ = pairs.readable(index)
        if pixels.dtype != np.uint8:
            pixels = self.preprocessing.ranges[0].normalised(pixels)
        top, left = self.window_cutter.corner(index, down, across, *self._span)
        window = top - corner[0], left - corner[1], *self._span
        return CropSource(self._pairs.images.entries[index].name, pixels, window)

    def __repr__(self) -> str:
        return (
            f"<Crops: batches of {self.batch_size} × {self.x_shape} → {self.y_shape} from "
            f"{len(self._pairs.volumes.planes)} {'volumes' if self.along else 'images'}, "
            f"{self.steps_per_epoch} steps an epoch>"
        )

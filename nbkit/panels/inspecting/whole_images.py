"""Whole images, slices of stacks and boxes of volumes, as a run's model takes them."""

from __future__ import annotations

import copy
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from nbkit.backend import Shape
from nbkit.batches import Batches, Crops
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.images import nodata
from nbkit.images.axes import Stack
from nbkit.images.boxes import Window
from nbkit.images.formats.series import Decoding
from nbkit.images.origins import Page
from nbkit.images.pixels import full_scale
from nbkit.images.sets import find
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.names import split_page
from nbkit.images.units.units import Range
from nbkit.images.volumes import group_planes
from nbkit.inference import convert, read
from nbkit.nn.tracing import receptive_field
from nbkit.panels.inspecting.blocks import Block, Ranges, as_slices
from nbkit.panels.inspecting.roles import Role, region_of, whole_files
from nbkit.plots.rendering.pictures import Display
from nbkit.plots.rendering.section import Section
from nbkit.run.exclusions import HELD_OUT
from nbkit.run.recipe import Recipe
from nbkit.run.reporting.figures import display_of

CACHE_BYTES = 2**27


class WholeImage(NamedTuple):
    """An input in the model's units, with its target if that is known."""

    name: str
    x: np.ndarray
    target: np.ndarray | None
    """For objects, their labels."""
    display: Display
    missing: np.ndarray | None = None
    """Where the input's file holds no data."""
    by_plane: bool = False
    """Whether the model takes the channels one by one."""
    warning: str = ""


class Collection(ABC):
    """Files of one or more slices or, for a model of volumes, volumes."""

    def __init__(self, recipe: Recipe, shapes: list[Shape]) -> None:
        self._recipe = recipe
        self.shapes = shapes
        """For each file the number of its slices, or for each volume its three sides."""
        self.roles: dict[int, list[Role]] = {}
        """For each file or volume, that of each slice. Other images than the run's have none."""

    @abstractmethod
    def load(self, file: int, box: Ranges) -> WholeImage:
        """Read a box of a volume, or one slice of a file with any rows and columns of that."""

    def image_shape(self, file: int, number: int) -> Shape:
        """Return the height, width and channels of a slice, as far as it may be large."""
        return 1, 1, 1


class Samples(Collection):
    """The examples of arrays or of a Dataset."""

    def __init__(self, recipe: Recipe, source: Batches) -> None:
        self._examples = x, _, _ = source.fixed_examples()
        super().__init__(recipe, [x.shape[1:-1] if x.ndim == 5 else (1,)] * len(x))
        prefix = HELD_OUT * recipe.is_held_out
        self.roles = {n: [Role(prefix + name)] for n, name in enumerate(self._examples.names)}

    def load(self, file: int, box: Ranges) -> WholeImage:
        examples = self._examples
        x, y, name = examples.x[file], examples.y[file], examples.names[file]
        if x.ndim == 4:
            block = Block(x.shape[:-1], box, tuple(map(range, x.shape[:-1])))
            x, y = block.cropped(x), block.cropped(y) if y.ndim == 4 else y
        return WholeImage(name, x, y, display_of(self._recipe))


class _Files(Collection):
    def __init__(self, recipe: Recipe, images: ImageSet) -> None:
        self._images, self._encoding = images, recipe.model.image_encoding
        self._entries = images.entries
        indices: dict[Hashable, list[int]] = {}
        for index, entry in enumerate(self._entries):
            indices.setdefault(region_of(entry), []).append(index)
        self._indices = list(indices.values())
        self._conversions = convert.StackConversions(self._encoding, images.axes is not None)
        self._along = self._encoding.volume_axis if len(recipe.data.x_shape) == 4 else None
        super().__init__(recipe, [(len(indices),) for indices in self._indices])

    def with_roles(self, roles: dict[Hashable, Role]) -> Collection:
        entries = ([self._entries[index] for index in indices] for indices in self._indices)
        self.roles = dict(
            enumerate([roles[region_of(e), e.page] for e in each] for each in entries)
        )
        return self

    def _name(self, index: int, page: Page, number: int, pages: int) -> str:
        """Return the name of a slice or of its volume.

        `index` is that of any of the file's entries.
        """
        entry, stack, axes = self._entries[index], page.stack, page.stack.separate_axes
        name = entry.name.removesuffix(f"[{entry.page}]")
        along = read.axis_of(stack, self._encoding) if self._along else None
        name += f"[{number}]" * (pages > 1 and not (along and pages == stack.count))
        if len(axes) < 2:
            return name
        places = np.unravel_index(page.position, [size for _, size in axes])
        others = (f"{a}={at}" for (a, _), at in zip(axes, places, strict=True) if a != along)
        return " ".join([name, *others])

    def _display(self, stack: Stack, divisor: int | None) -> Display:
        """Return the run's display, for a file whose type and voxels may be others."""
        display, full = display_of(self._recipe), full_scale(stack.dtype)
        if self._along:
            display = display._replace(section=Section.through(stack.voxel_size, self._along))
        if not self._encoding.converts or self._encoding.inputs.exposure:
            return display
        units = display.inputs.units
        own = Range.of(*np.multiply(units.range, (divisor or full) / full))
        inputs = display.inputs._replace(units=replace(units, range=own, dtype=stack.dtype.name))
        same = display.targets == display.inputs and not self._encoding.paired
        return display._replace(inputs=inputs, targets=inputs if same else display.targets)


class TaskImages(_Files):
    """Images that are given the training task: its noise, shrinking and transform, or targets."""

    @property
    def _shrinking(self) -> int:
        """How many times smaller than the files the task makes its inputs."""
        data = self._recipe.data
        return data.scale if isinstance(data, Crops) and not data.has_targets else 1

    def image_shape(self, file: int, number: int) -> Shape:
        if not isinstance(self._recipe.data, Crops):  # The task resizes its images.
            return super().image_shape(file, number)
        entry = self._entries[self._indices[file][number]]
        return entry.height // self._shrinking, entry.width // self._shrinking, entry.channels

    def _described(self, index: int) -> tuple[str, Display, str]:
        """Return the name, the display and any warning for an image, or for its volume."""
        entry = self._entries[index]
        page, pages = self._images.page_of(entry), self._images.pages_of(entry)
        name = self._name(index, page, entry.page, len(pages))
        with _reading(name):
            conversion, doubt = self._conversions.of(entry.origin, page, pages, page.stack.channels)
        return name, self._display(page.stack, conversion.divisor), f"{name} {doubt}" * bool(doubt)

    def _missing(self, planes: list[int], box: Ranges) -> np.ndarray | None:
        """Return where the rows and columns of a box hold no data, in some planes."""
        if self._shrinking > 1:
            return None
        declared = self._images.page_of(self._entries[planes[0]]).stack.series.nodata
        found = self._images.stored_window(planes, _window(box))
        return _stacked([nodata.find(pixels, declared) for pixels in found])

    def load(self, file: int, box: Ranges) -> WholeImage:
        index = self._indices[file][box[0].start]
        name, display, warning = self._described(index)
        with _reading(name):
            gaps, data = None, copy.copy(self._recipe.data)
            if isinstance(data, Crops):  # No crop is drawn, so the image need not have a label.
                gaps, vars(data)["sampling"] = self._missing([index], box), "area"
            source = data.applied_to(self._images[index : index + 1], "The image")
        if receptive_field(self._recipe.model) is None:
            x, y, _ = source.preview_examples(1, None)
            return WholeImage(name, x[0], y[0], display, warning=_ONE_SIZE)
        if not isinstance(source, Crops):
            return WholeImage(name, *next(source.whole_pairs()), display, warning=warning)
        whole, window = WholePairs(source.window_cutter, source.preprocessing), as_slices(box[1:])
        x, y = cast(Any, whole.part(0, window))
        y = whole.labels(0, window, y) if source.instances else y
        missing = None if gaps is None else _if_in_place(gaps[0], x, source)
        return WholeImage(name, x, y, display, missing, warning=warning)


class TaskVolumes(TaskImages):
    """The volumes of some `Crops`, of which only the planes in a box are read."""

    def __init__(self, recipe: Recipe, crops: Crops) -> None:
        self._crops, self._whole = crops, WholePairs(crops.window_cutter, crops.preprocessing)
        super().__init__(recipe, self._whole.pairs.images)
        self._indices, self.shapes = self._whole.pairs.volumes.planes, self._whole.shapes

    def load(self, file: int, box: Ranges) -> WholeImage:
        planes, within = self._indices[file], as_slices(box)
        name, display, warning = self._described(planes[0])
        if len(planes) > 1 and (first := self._entries[planes[0]]).page and "=" not in name:
            name += f", from slice {first.page}"  # Such as the part of a stack that is held out.
        with _reading(name):
            gaps = self._missing(planes[within[0]], box)
            x, y = cast(Any, self._whole.part(file, within))
            if self._recipe.task.finds_objects:
                y = self._whole.labels(file, within, y)
        if self._shrinking > 1:
            display = display._replace(section=display.section.regridded(y.shape, x.shape))
        missing = _if_in_place(gaps, x, self._crops)
        return WholeImage(name, x, y, display, missing, warning=warning)


class PlainImages(_Files):
    """Images or volumes that the model gets as they are, as in `predict` and `restore`."""

    def __init__(self, recipe: Recipe, images: ImageSet) -> None:
        super().__init__(recipe, images)
        self._channels, self.shapes = recipe.data.x_shape[-1], []
        self._parts: list[tuple[int, list[int]]] = []
        """For each file or volume, an entry of its file and the numbers of its pages."""
        self._stacks: list[list[Stack]] = []
        for index, *_ in self._indices:
            with _reading(split_page(self._entries[index].name)[0]):
                every = self._groups(pages := self._pages(index)[0])
            for numbers in every:
                stack = pages[numbers[0]].stack
                self._parts.append((index, numbers))
                self._stacks.append([pages[number].stack for number in numbers])
                self.shapes.append(
                    (len(numbers), stack.height, stack.width)[: 3 if self._along else 1]
                )

    def _groups(self, pages: list[Page]) -> list[list[int]]:
        """Return the numbers of a file's pages: for a model of volumes, in those of `restore`."""
        if not self._along:
            return [list(range(len(pages)))]
        groups = list[list[int]]()
        for stack, own in itertools.groupby(pages, lambda page: page.stack):
            first, axis = sum(map(len, groups)), read.axis_of(stack, self._encoding)
            groups += [[first + at for at in volume] for volume in group_planes(own, axis)]
        return groups

    def _pages(self, index: int) -> tuple[list[Page], str | None]:
        origin = self._entries[index].origin
        reading = read.volume_pages if self._along else read.pages_for
        return reading(origin, self._images.axes, self._channels, self._encoding)

    def image_shape(self, file: int, number: int) -> Shape:
        stack = self._stacks[file][number]
        return stack.height, stack.width, stack.channels

    def load(self, file: int, box: Ranges) -> WholeImage:
        (index, numbers), window = self._parts[file], _window(box)
        origin, (pages, doubt) = self._entries[index].origin, self._pages(index)
        first = numbers[0 if self._along else box[0].start]
        page, planes, gaps = pages[first], [], []
        name = self._name(index, page, first, len(pages))
        with _reading(name):
            conversion, warning = self._conversions.of(origin, page, pages, self._channels)
            chosen = [pages[number] for number in numbers[as_slices(box)[0]]]
            for pixels in origin.box(chosen, window, Decoding.ON_WHITE):
                gaps.append(found := nodata.find(pixels, page.stack.series.nodata))
                planes.append(conversion.apply(pixels, found))
        pixels, missing = (
            (np.stack(planes), _stacked(gaps)) if self._along else (planes[0], gaps[0])
        )
        warnings = [f"{name} {text}" for text in (doubt, warning) if text]
        if not self._along and receptive_field(self._recipe.model) is None:
            pixels, missing = _middle(pixels, *self._recipe.data.x_shape[:2]), None
            warnings.append(_ONE_SIZE)
        x, by_plane = self._encoding.inputs.range.normalised(pixels), conversion.channels is None
        display = self._display(page.stack, conversion.divisor)
        return WholeImage(name, x, None, display, missing, by_plane, " ".join(warnings))


def _window(box: Ranges) -> Window:
    """Return the rows and columns of a box, which are all if it names only slices."""
    rows, columns = as_slices(box[1:]) or (slice(None), slice(None))
    return rows, columns


def _stacked(gaps: list[np.ndarray | None]) -> np.ndarray | None:
    """Return where a volume has no data, given that of each plane."""
    if (some := next((each for each in gaps if each is not None), None)) is None:
        return None
    return np.stack([np.zeros_like(some) if each is None else each for each in gaps])


def _if_in_place(missing: np.ndarray | None, x: np.ndarray, source: Batches) -> np.ndarray | None:
    """Return a file's gaps, unless the input's pixels may not be where the file's are."""
    is_moved = source.preprocessing.transform or (missing is not None and missing.shape != x.shape)
    return None if is_moved else missing


_ONE_SIZE = "The model takes only one size, so this is the middle of the image."


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        raise ValueError(f"{name} cannot be shown, since {str(error).rstrip('.')}.") from error


def _middle(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = max(pixels.shape[0] - height, 0) // 2, max(pixels.shape[1] - width, 0) // 2
    return pixels[top : top + height, left : left + width]


def own_images(recipe: Recipe) -> Collection:
    """Return all of a run's files that have a held-out part, or without any its training images."""
    source = recipe.validation or recipe.data
    if source.image_set is None or recipe.data.image_set is None:
        return Samples(recipe, source)
    images, roles = whole_files(recipe)
    if not (isinstance(source, Crops) and source.along):
        return TaskImages(recipe, images).with_roles(roles)
    if len(images) > len(source.trained_names()):
        source = cast(Crops, recipe.data.applied_to(images, "The volume"))
    return TaskVolumes(recipe, source).with_roles(roles)


def given_images(recipe: Recipe, source: Any, axes: str | None = None) -> list[Collection]:
    """Return a user's images with the training task, if it suits them, and then as they are."""
    if len(recipe.data.x_shape) not in (3, 4):
        raise ValueError(
            "The model's samples are not images or volumes, so it cannot be given one."
        )
    if isinstance(source, ImageSet) and axes is not None:
        raise ValueError("An ImageSet has its axes already. Pass axes= to get_images.")
    index = functools.partial(find.index, source, cache_bytes=CACHE_BYTES)
    images = source if isinstance(source, ImageSet) else index("native", axes)
    plain = PlainImages(recipe, images)
    if (trained_on := recipe.data.image_set) is None:
        return [plain]
    encoding, depth = recipe.model.image_encoding, trained_on.entries[0].channels
    with suppress(ValueError):
        if not isinstance(source, ImageSet):
            is_picture = encoding.inputs.kind != "measured"
            mode = {1: "L", 3: "RGB"}.get(depth, "native") if is_picture else "native"
            images = index(mode, axes or encoding.axes.get(images.entries[0].origin.series[0].axes))
        source = recipe.data.applied_to(images if recipe.data.along else images[:1], "The image")
        if source.x_shape == recipe.data.x_shape:
            if not (isinstance(source, Crops) and source.along):
                return [TaskImages(recipe, images), plain]
            with_task = TaskVolumes(recipe, source)
            if with_task.shapes == plain.shapes:  # Or training would take the file otherwise.
                return [with_task, plain]
    return [plain]

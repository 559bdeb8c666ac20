"""Reads files as a model takes them: which of their planes are images, and the pixels of each."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.images.axes import Stack, checked_axes
from nbkit.images.formats.npy import MANY_CHANNELS
from nbkit.images.formats.series import ONE_FRAME
from nbkit.images.origins import Origin, Page
from nbkit.images.sets import find
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.images.volumes import group_planes
from nbkit.nn.encoding import Encoding


def index(source: Any, axes: str | None, sample: Shape, encoding: Encoding) -> ImageSet:
    """Return the images of what `restore` is given, for a model whose samples are like `sample`."""
    axes, channels = checked_axes("restore: axes", axes), sample[-1]
    if axes is None and len(sample) > 3 and isinstance(source, np.ndarray) and source.ndim > 3:
        try:  # Otherwise it would be taken for a batch of images.
            axes = volume_axes(source.shape, channels, encoding.volume_axis)
        except ValueError as error:
            raise ValueError(f"restore: {error}.") from None
    if isinstance(source, ImageSet) and any(entry.top is not None for entry in source.entries):
        raise ValueError(
            "restore takes whole images, and this set is a region of them. Give it the whole set, "
            "or call predict on each image of the region."
        )
    if not isinstance(source, ImageSet):
        # A model of one channel takes OME-TIFF with a file for each channel file by file.
        return find.index(source, "native", axes, cache_bytes=0, join=channels > 1)
    if axes not in (None, source.axes):
        raise ValueError("restore: an ImageSet has its axes already. Pass axes= to get_images.")
    return source


def volume_axes(shape: Shape, channels: int, along: str) -> str:
    """Return the axes of a bare array for a model of volumes, or raise if they are in doubt."""
    leading = "TZ" if along == "Z" else f"Z{along}"
    if len(shape) == 2:
        return "YX"
    if len(shape) <= 5 and shape[-1] == channels:
        return f"{leading}YXC"[-len(shape) :]
    is_narrow = shape[-1] < MANY_CHANNELS and min(shape[:2]) > 2 * max(shape[-1], 8)
    if len(shape) == 3 and channels == 1 and shape[-1] > 4 and not is_narrow:
        return f"{along}YX"
    choices = f"'{along}YX' for slices, 'YXS' for a colour picture or 'CYX' for channels first"
    if len(shape) > 3:
        choices = " or ".join(map(repr, dict.fromkeys([f"{along}YXC", f"C{along}YX", "TZYX"])))
    raise ValueError(
        f"the shape {shape} does not say which axes it has. The model takes volumes with their "
        f"channels last, as (slices, height, width, {channels}): pass axes=, such as {choices}"
    )


def volume_pages(
    origin: Origin, axes: str | None, channels: int, encoding: Encoding
) -> tuple[list[Page], str | None]:
    """Return what `pages_for` does, for a model of volumes."""
    first, along = origin.series[0], encoding.volume_axis
    axes = axes or encoding.axes.get(first.axes)
    if axes is None and first.is_bare:
        axes = volume_axes(first.shape, channels, along)
    for stack in {page.stack for page in origin.pages(axes, as_planes=True)}:
        if stack.ambiguity and stack.samples != channels:  # Its colours may be a few slices.
            raise ValueError(str(stack.ambiguity))
    pages, warning = pages_for(origin, axes, channels, encoding)
    stack = pages[0].stack
    if any(axis_of(each, encoding) for each in {page.stack for page in pages}) or axes is not None:
        return pages, warning
    if len(pages) > 1 or stack.channels > max(channels, 4):  # tifffile may tag slices as channels.
        fix = f"pass axes='{along}YX'" if stack.series.shape[2:] else "save them as one array"
        warning = (
            f"has the axes {stack.axes} and no {along}, so the model takes each of its planes "
            f"alone. If they are one volume, {fix}."
        )
    return pages, warning


def axis_of(stack: Stack, encoding: Encoding) -> str | None:
    """Return the letter of the axis along which a model of volumes takes a stack, if it has one.

    That is the model's own or, without that, one to which the file gives no meaning.
    """
    letters, along = [letter for letter, _ in stack.separate_axes], encoding.volume_axis
    found = [along] * letters.count(along) or [letter for letter in letters if letter in "QI"]
    if len(found) > 1:
        raise ValueError(
            f"its axes {stack.axes} of sizes {stack.series.shape} do not say which is {along}: "
            "pass axes=, such as 'TZYX'"
        )
    return found[0] if found else None


def pages_for(
    origin: Origin, axes: str | None, channels: int, encoding: Encoding
) -> tuple[list[Page], str | None]:
    """Return a file's images as a model of so many input channels takes them, and any warning."""
    axes = axes or encoding.axes.get(origin.series[0].axes)
    pages = origin.pages(axes, as_planes=True)
    if origin.series[0].has_more_frames:
        return pages, f"{ONE_FRAME}."
    is_blended = channels == 1 and not encoding.suits_each_colour
    if is_blended and (ambiguity := pages[0].stack.ambiguity_if_blended):
        return pages, f"is read as a picture, but {ambiguity}."
    stack = next((page.stack for page in pages if page.stack.ambiguity), None)
    if stack is None or (stack.samples == channels and (channels > 1 or encoding.as_planes)):
        return pages, None
    if stack.series.colour is None:
        raise ValueError(str(stack.ambiguity))
    one_by_one = channels == 1 and stack.samples > 1 and not stack.is_probably_rgba
    if one_by_one or (stack.samples == 1 and encoding.as_planes):
        return pages, None
    is_rgba_file = stack.is_probably_rgba and stack.series.metadata is not None
    warning = None if is_rgba_file else f"is read as a picture, but {stack.ambiguity}."
    return origin.pages(axes, as_planes=False), warning


class InputImage(NamedTuple):
    """The stored pixels of a part of a stack."""

    pixels: np.ndarray
    missing: np.ndarray | None
    """Where they hold no data."""
    opacity: np.ndarray
    """One channel, or none."""


class InputFile:
    """The images of one file that a set has, for a model whose samples are like `sample`."""

    def __init__(
        self, name: str, images: ImageSet, entries: list[Entry], sample: Shape, encoding: Encoding
    ) -> None:
        self._encoding, self.has_volumes = encoding, len(sample) > 3
        self.name, self.origin, self.axes = name, entries[0].origin, images.axes
        self.labels = images.mode == "labels"
        """Whether the model gets the file's own numbers."""
        reading = volume_pages if self.has_volumes else pages_for
        self.pages, self.warning = reading(self.origin, self.axes, sample[-1], encoding)
        """All that the file has."""
        numbers = [entry.page for entry in entries]
        is_whole = numbers == list(range(len(self.origin.pages(self.axes, True))))
        self.part = None if is_whole else numbers
        """The numbers of the pages that the set has, unless it has all."""
        self.pages = self.pages if is_whole else images.pages_of(entries[0])
        chosen = self.pages if is_whole else map(images.page_of, entries)
        self.stacks = [list(own) for _, own in itertools.groupby(chosen, lambda page: page.stack)]
        """The set's pages, in a list for each stack."""

    def axis_of(self, stack: Stack) -> str | None:
        """Return the letter of the axis along which a stack's planes form volumes, if they do."""
        return axis_of(stack, self._encoding) if self.has_volumes else None

    def volumes(self, pages: list[Page]) -> list[list[Page]]:
        """Return the pages of one of `stacks` as the model takes them: in volumes, or singly."""
        groups = group_planes(pages, self.axis_of(pages[0].stack))
        return [[pages[index] for index in group] for group in groups]

    def metadata(self, stack: Stack) -> Any:
        """Return the record of a stack's calibration and descriptions, if its format has one."""
        if stack.series.metadata is None:
            return None
        with self.origin.open() as file:
            return stack.series.metadata(file)

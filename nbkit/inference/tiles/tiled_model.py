"""Chooses the tiles for an image or a volume, and runs a model on each of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Device, Shape
from nbkit.backend.windows import to_float
from nbkit.base.threads import cached_property
from nbkit.graph.receptive_field import EVERYWHERE, Fields
from nbkit.graph.spatial import is_image, written
from nbkit.images.boxes import Box
from nbkit.inference.tiles import memory, tiling
from nbkit.inference.tiles.tiling import Side, Span, Tile
from nbkit.nn import tracing
from nbkit.nn.layer import Layer

TILE = 384
"""The longest side of a tile without its overlap, in input pixels."""
TILE_CHANNELS = 32
"""With more outputs than this, tiles are smaller."""
SMALL_TILE = 2**19
"""A tile with more pixels than this gets the shape that wastes least."""
TILE_BYTES = 512 * 2**20
"""The memory for one tile. On a device with memory of its own, an eighth of that if it is more."""
GAINS = 8, 5.6, 4, 2.8, 2, 1.4
"""Tiles are tried with so many times the pixels that would have room in a plain pass."""
PLANS = 6
"""So many shapes stay compiled."""
SMALL_IMAGE = 2**16
"""Up to so many pixels, nobody asks whether the memory is enough."""

Scale = tuple[float, ...]
"""The output pixels for each input pixel, along each spatial axis."""


class Outline(NamedTuple):
    """What a model would do with an image."""

    output_shape: Shape
    spans: list[list[Span]]

    @property
    def is_tiled(self) -> bool:
        return any(len(along) > 1 for along in self.spans)


class TiledModel(ABC):
    """The part of a `Predictor` that takes images of any size."""

    model: Layer
    _device: Device | None = None
    """Where the model runs, if that may be a device with memory of its own."""

    @cached_property
    def field(self) -> Fields | None:
        """How the model maps pixels to pixels, or None if it takes only one size."""
        return tracing.receptive_field(self.model)

    @abstractmethod
    def forward(self, batch: np.ndarray) -> np.ndarray:
        """Return the model's output for a batch, or the first if it has several."""

    @abstractmethod
    def _result_shape(self, shape: Shape) -> Shape: ...

    @abstractmethod
    def local_fields(self, shape: Shape) -> Fields | None:
        """Return the fields by which an image of `shape` may be tiled, or None to take it whole."""

    def _core(self, outputs: int) -> int:
        """Return the longest side of a tile without its overlap, for so many output channels."""
        return int(TILE * math.sqrt(TILE_CHANNELS / max(outputs, TILE_CHANNELS)))

    def _is_alike(self, tile: Shape, whole: Shape) -> bool:
        """Return whether the model does to a tile of one shape what it does to the whole image."""
        return True

    def _bytes_for(self, shape: Shape) -> int:
        """Return about how much memory `forward` takes for one image."""
        return 4 * (math.prod(shape) + 2 * math.prod(self._result_shape(shape)))

    def _part_bytes(self, shape: Shape, keep: Box) -> int:
        """Return about how much memory `_part` takes."""
        return self._bytes_for(shape)

    def _release(self) -> None:  # noqa: B027
        """Free what is kept for the shapes that have been run."""

    @cached_property
    def _fitting(self) -> dict[Shape, int]:
        """The memory for each large shape that has been run since the last release."""
        return {}

    @cached_property
    def tile_bytes(self) -> int:
        """The memory for one tile. For tiles that another device computes, assign its."""
        own = None if self._device is None else self._device.memory()
        return max(TILE_BYTES, own[1] // 8 if own else 0)

    def _make_room(self, shape: Shape, keep: Box | None = None, is_tiled: bool = False) -> None:
        """Free what is kept for other shapes if that is much. Raise if this one does not fit."""
        if not is_image(shape) or math.prod(shape[:-1]) <= SMALL_IMAGE or shape in self._fitting:
            return
        needed = self._bytes_for(shape) if keep is None else self._part_bytes(shape, keep)
        held = sum([*self._fitting.values()][-PLANS:])
        is_short = needed > memory.SHARE * memory.free_bytes(self._device)
        if is_short or (held and held + needed > self.tile_bytes):
            self._release()
            self._fitting.clear()
        if is_short and needed > memory.SHARE * (free := memory.free_bytes(self._device)):
            if is_tiled:
                raise memory.tile_refusal(shape, needed, free)
            multiple = math.lcm(*(field.multiple for field in self.field or ()), 16)
            raise memory.refusal(shape, self._bytes_for, free, multiple)
        self._fitting[shape] = needed

    def make_way(self) -> None:
        """Free what is kept for the next image if that is much, as other work needs the memory."""
        if 2 * sum([*self._fitting.values()][-PLANS:]) > self.tile_bytes:
            self._release()
            self._fitting.clear()

    @cached_property
    def channels(self) -> int:
        """The number of channels that the model takes."""
        return self.model.built_input_shape()[-1]

    @property
    def scale(self) -> Scale | None:
        """The output pixels for each input pixel, or None if the model takes only one size."""
        return scale_of(self.field)

    def _sides(self, shape: Shape) -> list[Side] | None:
        """Return the spatial axes of an image as the model takes them, unless it takes one size."""
        if (fields := self.field) is None or len(shape) != len(fields) + 1:
            return None
        # A thin stack gets no more: mirroring it up to the crops' depth mostly does harm.
        padded = [n + -n % field.multiple for n, field in zip(shape, fields, strict=False)]
        sides = list(map(Side, shape, padded, self._result_shape((*padded, shape[-1])), fields))
        if min(side.kept for side in sides) < 1:
            raise ValueError(f"At {written(shape[:-1])} pixels it is too small for the model.")
        return sides

    def output_shape(self, shape: Shape) -> Shape:
        """Return the shape that `image` gives for an image of `shape`."""
        if (sides := self._sides(shape)) is None:
            return self._result_shape(shape)
        channels = self._result_shape((*(side.padded for side in sides), shape[-1]))[-1]
        return *(side.kept for side in sides), channels

    def outline(self, shape: Shape, always_alike: bool = False) -> Outline:
        """Return what the `spans` make of an image of `shape`, or raise if a tile has no room."""
        outline = Outline(self.output_shape(shape), self.spans(shape, always_alike))
        (first,) = tiling.tiles([along[:1] for along in outline.spans])
        self._make_room((*first.sides, shape[-1]), first.keep, outline.is_tiled)
        return outline

    def tiles(self, shape: Shape) -> list[Tile]:
        """Return the tiles for an image: one, unless more give the same result."""
        return tiling.tiles(self.spans(shape))

    def spans(self, shape: Shape, always_alike: bool = False) -> list[list[Span]]:
        """Return the entries of the `tiles` along each axis.

        Tiles shrink when memory is short, which changes the rounding, unless `always_alike`.
        """
        if (sides := self._sides(shape)) is None:
            ends = zip(shape[:-1], self._result_shape(shape), strict=False)
            return [[Span(slice(0, old), 0, slice(0, new), slice(0, new))] for old, new in ends]
        whole = *(side.padded for side in sides), shape[-1]
        fields = self.local_fields(whole)
        if fields is not None and all(field.halo < EVERYWHERE for field in fields):
            local = [side._replace(field=own) for side, own in zip(sides, fields, strict=True)]
            sizes = self._tile_sizes(local, whole, always_alike)
            if sizes != whole[:-1] and self._is_alike((*sizes, shape[-1]), whole):
                return tiling.spans(local, sizes)
        return tiling.spans(sides, whole[:-1])

    def _tile_sizes(self, sides: Sequence[Side], whole: Shape, always_alike: bool) -> Shape:
        core = self._core(self._result_shape(whole)[-1])
        sizes = tuple(side.size_near(core) for side in sides)
        if (pixels := math.prod(sizes)) <= SMALL_IMAGE:
            return sizes
        each = self._bytes_for((*sizes, whole[-1])) / pixels
        room, most = self.tile_bytes, math.inf
        if pixels <= min(SMALL_TILE, room / each):
            return sizes
        if not always_alike:
            free = memory.free_bytes(self._device) + sum([*self._fitting.values()][-1:])
            # A power of two, so that the tiles do not change with every byte that is free.
            most = 2 ** int(memory.SHARE * free / 2).bit_length()
        for gain in GAINS:
            sizes = tiling.cheapest_sizes(sides, SMALL_TILE, gain * room / each, 3)
            keep = tuple(next(side.spans(n)).keep for side, n in zip(sides, sizes, strict=True))
            if self._part_bytes((*sizes, whole[-1]), keep) <= min(room, most):
                return sizes
        return tiling.cheapest_sizes(sides, SMALL_TILE, room / each, 2, most / each)

    def tile_output(self, pixels: np.ndarray, tile: Tile) -> np.ndarray:
        """Return the result's box `tile.put`, given the model's input in the box `tile.read`."""
        self._make_room((*tile.sides, pixels.shape[-1]), tile.keep)
        return self._part(tile.padded(pixels), tile.keep)

    def _part(self, pixels: np.ndarray, keep: Box) -> np.ndarray:
        """Return a box of the output for one image."""
        return self.forward(pixels[None])[0][keep]

    def image(
        self,
        pixels: np.ndarray,
        before: Callable[[np.ndarray], np.ndarray] = to_float,
        after: Callable[[np.ndarray], np.ndarray] = lambda output: output,
    ) -> np.ndarray:
        """Return the output for an image or a volume of any size.

        `before` makes a tile's pixels into the model's input. Of the tile's output only what
        `after` makes of it is kept, which may have other channels.
        """
        if self._sides(pixels.shape) is None:
            self._make_room(pixels.shape)
            return after(self.forward(before(pixels)[None])[0])
        sides, out = self.output_shape(pixels.shape)[:-1], None
        for tile in self.tiles(pixels.shape):
            part = after(self.tile_output(before(pixels[tile.read]), tile))
            out = np.empty((*sides, part.shape[-1]), part.dtype) if out is None else out
            out[tile.put] = part
        assert out is not None
        return out


def scale_of(fields: Fields | None) -> Scale | None:
    return None if fields is None else tuple(float(field.scale) for field in fields)

"""How a convolutional model maps pixels to pixels, which tells `predict` how to pad and tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from nbkit.backend import Shape
from nbkit.backend.elementwise import Function
from nbkit.graph.node import Node, in_order, unexpanded


@dataclass(frozen=True)
class ReceptiveField:
    """How a model maps pixels to pixels along one spatial axis."""

    scale: Fraction = Fraction(1)
    """Output pixels for each input pixel."""
    multiple: int = 1
    """Shifting the input by this many pixels only shifts the output."""
    halo: Fraction = Fraction(0)
    """How far from its own place an output pixel looks, in input pixels."""
    lean: Fraction = Fraction(0)
    """How much further it looks ahead than back. A pooling does, and enlarging makes up for it."""

    @classmethod
    def reaching(cls, scale: Fraction, multiple: int, back: Any, ahead: Any) -> ReceptiveField:
        back, ahead = (Fraction(max(reach, 0)) for reach in (back, ahead))
        return cls(scale, multiple, max(back, ahead), ahead - back)

    @property
    def reach(self) -> tuple[Fraction, Fraction]:
        """How far an output pixel looks back and ahead."""
        return min(self.halo, self.halo - self.lean), min(self.halo, self.halo + self.lean)

    @functools.lru_cache(4096)  # noqa: B019  Fractions are slow, and each `predict` asks anew.
    def then(self, other: ReceptiveField) -> ReceptiveField:
        multiple = math.lcm(self.multiple, (other.multiple / self.scale).numerator)
        reach = (own + more / self.scale for own, more in zip(self.reach, other.reach, strict=True))
        return self.reaching(self.scale * other.scale, multiple, *reach)

    def beside(self, other: ReceptiveField) -> ReceptiveField:
        """Return the field of two branches whose outputs are joined."""
        if other is self:
            return self
        multiple = math.lcm(self.multiple, other.multiple)
        if self.scale != other.scale:
            return ReceptiveField(self.scale, multiple, EVERYWHERE)
        return self.reaching(self.scale, multiple, *map(max, self.reach, other.reach))


EVERYWHERE = Fraction(2**40)
"""The halo of a layer that may look at any pixel, so that its images are never tiled."""

Fields = tuple[ReceptiveField, ...]
"""A field for each spatial axis."""


def everywhere(fields: Fields) -> Fields:
    """Return the fields of a layer with these scales which may look at any pixel."""
    return tuple(ReceptiveField(field.scale, field.multiple, EVERYWHERE) for field in fields)


class _Pixels(NamedTuple):
    """A tensor whose first `axes` axes count the pixels of images of `size`: (n, *sides)."""

    fields: Fields
    size: Shape
    axes: int


def sources(node: Node) -> Sequence[Node]:
    """Return what a node comes from. A composite with `fields` is not looked into."""
    return node.inputs if node.result is None or "fields" in node.attrs else (node.result,)


def between(x: Node, y: Node) -> Fields | None:
    """Return how the images `y` depend on the images `x`, or None if `y` has no such pixels.

    A composite node with the attribute `fields` maps its first input by those.
    """
    # None stands for a node that depends on the images as wholes. One that is absent does not.
    found: dict[Node, _Pixels | None] = {
        x: _Pixels((ReceptiveField(),) * (len(x.shape) - 2), x.shape[:-1], len(x.shape) - 1)
    }
    for node in in_order([y], lambda node: sources(node) if node.serial > x.serial else ()):
        if node.op == "uniform":
            found[node] = None
        elif any(source in found for source in sources(node)):
            found[node] = _pixels(node, sources(node), found)
    pixels = found.get(y)
    return pixels.fields if pixels and y.shape[:-1] == pixels.size else None


def _pixels(
    node: Node, sources: Sequence[Node], found: dict[Node, _Pixels | None]
) -> _Pixels | None:
    if isinstance(node.op, Function) or node.op in ("place", "expand"):
        return _joined(node, sources, found)
    given, attrs = found.get(sources[0]), node.attrs
    if node.op == "attention" and given and given.axes <= 2:  # Its result has the queries' places.
        return given._replace(fields=everywhere(given.fields))
    if given is None or any(source in found for source in sources[1:]):
        return None
    rank = len(given.size)
    match node.op:
        case "reshape":
            if node.shape[:rank] == given.size:
                return given._replace(axes=rank)
            counts = [math.prod(node.shape[:axes]) for axes in range(len(node.shape) + 1)]
            count = math.prod(given.size)
            return given._replace(axes=counts.index(count, 1)) if count in counts[1:] else None
        case "sum" | "max":
            return given if min(attrs["axes"]) >= given.axes else None
        case "permute":
            return given if attrs["order"][: given.axes] == tuple(range(given.axes)) else None
        case "select" if node.shape[: given.axes] == sources[0].shape[: given.axes]:
            return given
        case "convolve" if attrs["windows"] is None:
            return given if given.axes < len(node.shape) else None
        case "embedding":
            return given
    if node.result is not None and "fields" not in attrs:
        return given
    is_image = len(node.shape) == rank + 1 and sources[0].shape[:rank] == given.size
    if not is_image or node.shape[0] != given.size[0] or (fields := operation_fields(node)) is None:
        return None
    return _Pixels(tuple(map(ReceptiveField.then, given.fields, fields)), node.shape[:-1], rank)


def _joined(
    node: Node, sources: Sequence[Node], found: dict[Node, _Pixels | None]
) -> _Pixels | None:
    """Return the pixels of a node that takes the same pixel of each source."""
    result, is_local = None, True
    for source in sources:
        if (given := found.get(source)) and source.shape[: given.axes] == node.shape[: given.axes]:
            is_local &= result is None or result.size == given.size
            fields = map(ReceptiveField.beside, (result or given).fields, given.fields)
            result = given._replace(fields=tuple(fields))
        elif source in found:
            is_local = False
    if result is None:
        return None
    for source in sources:  # A constant that differs from pixel to pixel tells them apart.
        is_local &= source in found or math.prod(unexpanded(source).shape[: result.axes]) == 1
    return result if is_local else result._replace(fields=everywhere(result.fields))


def operation_fields(node: Node) -> Fields | None:
    """Return the fields of one operation on images."""
    attrs, fields = node.attrs, []
    for axis in range(len(node.shape) - 2):
        if node.op == "select":
            kept, side = attrs["box"][axis + 1], node.inputs[0].shape[axis + 1]
            lost = side - 1 - (kept[-1] - kept[0])
            fields.append(ReceptiveField(Fraction(1, kept.step), kept.step, Fraction(lost)))
        elif node.op in ("convolve", "max_pool"):
            stride, padding, dilation = attrs["windows"][axis]
            kernel = attrs.get("kernel") or node.inputs[1].shape
            rest = dilation * (kernel[axis] - 1) - padding
            if attrs.get("transposed"):
                reach = Fraction(rest, stride), Fraction(padding, stride)
                fields.append(ReceptiveField.reaching(Fraction(stride), 1, *reach))
            else:
                fields.append(ReceptiveField.reaching(Fraction(1, stride), stride, padding, rest))
        else:
            return attrs.get("fields")
    return tuple(fields) or None

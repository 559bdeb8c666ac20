"""A whole image beside its result, or wiped over it, at any zoom."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.text import Text
from PIL import Image

from nbkit.backend import Shape
from nbkit.plots.reconstruction import range_caption
from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Scale, channels_caption, values_at
from nbkit.plots.rendering.section import Section
from nbkit.plots.rendering.sheet import DPI, SMALL, TITLE_SIZE, Box, Sheet, shorten_middle

MOST_ZOOM = 64
_TOP, _GAP, _FOOT, _LEGEND = 40, 4, 17, 15


class Pyramid:
    """An RGB image and its halvings, so that a frame costs the same however large it is."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.levels = [Image.fromarray(pixels)]
        while max(self.levels[-1].size) > 256:
            self.levels.append(self.levels[-1].reduce(2))

    def window(self, box: Box, size: tuple[int, int]) -> np.ndarray:
        """Return a part at a size (width, height): enlarged in blocks, or shrunk by averaging."""
        shrink = box.width / size[0]
        level = min(max(int(math.log2(shrink)), 0), len(self.levels) - 1)
        image, (left, top, width, height) = self.levels[level], np.divide(box, 2**level).tolist()
        corners = left, top, min(left + width, image.width), min(top + height, image.height)
        method = Image.Resampling.NEAREST if shrink <= 1 else Image.Resampling.BOX
        return np.array(image.resize(size, method, corners))


class ViewerScene(NamedTuple):
    """An input, a result and any target of one size, and the two pictures that are compared."""

    name: str
    step: int
    x: np.ndarray
    result: np.ndarray
    target: np.ndarray | None
    score: str
    scales: tuple[Scale, Scale]
    beside: str
    """The first picture: "input", "target", "error" or "removed". The second is the result."""
    pictures: tuple[Pyramid, Pyramid]
    tally: outlines.Tally = ()
    volume: tuple[Section, Shape] | None = None
    """If these are planes, where they are cut and the shape of their volume."""
    corner: tuple[int, int] = 0, 0
    """The first row and column, if these are a part of a large image."""
    role: str = ""
    """Such as "held out" or "trained on", for one of a run's own images."""


class Look(NamedTuple):
    """The part that is seen. `centre` (across, down) and `split` are shares, in 0..1."""

    zoom: float | None = None
    """CSS pixels for each of the image's, or None to fit the image."""
    centre: tuple[float, float] = (0.5, 0.5)
    split: float | None = None


class ImagePosition(NamedTuple):
    """Where an image of `size` (width, height) lies behind a pane, in the pane's pixels."""

    zoom: float
    corner: np.ndarray
    size: np.ndarray
    room: np.ndarray

    @classmethod
    def of(cls, look: Look, shape: tuple[int, ...], pane: Box) -> ImagePosition:
        size, room = np.array(shape[1::-1], float), np.array(pane[2:], float)
        fitting = float((room / size).min())
        zoom = max(min(look.zoom or 0, MOST_ZOOM), fitting)
        spare = room - size * zoom
        corner = (room / 2 - np.multiply(look.centre, size) * zoom).clip(np.minimum(spare, 0), 0)
        return cls(zoom, np.where(spare > 0, spare / 2, corner).round(), size, room)

    def pixel(self, point: np.ndarray) -> np.ndarray:
        """Return the image's coordinates (across, down) of a point in the pane."""
        return (point - self.corner) / self.zoom

    def holding(self, pixel: np.ndarray, point: np.ndarray, zoom: float) -> Look:
        """Return the look at another zoom, in which a place in the image lies at a point."""
        fitting = float((self.room / self.size).min())
        if (zoom := min(zoom, MOST_ZOOM)) <= fitting:
            return Look()
        across, down = (pixel + (self.room / 2 - point) / zoom) / self.size
        return Look(zoom, (float(across), float(down)))


class ViewerData(NamedTuple):
    scene: ViewerScene | None
    look: Look
    working: bool
    """Whether another image than this one has been chosen, and is being computed."""

    @property
    def has_legend(self) -> bool:
        return self.scene is not None and bool(self.scene.tally)


class ViewerDrawing(Drawing[ViewerData]):
    detail = ": one whole image"

    @staticmethod
    def layout(data: ViewerData) -> Hashable:
        return data.look.split is None, data.has_legend

    def __init__(self, sheet: Sheet, data: ViewerData) -> None:
        super().__init__(sheet, data)
        count = 2 if data.look.split is None else 1
        width = (sheet.width - 8 - _GAP * (count - 1)) // count
        height, foot = sheet.height - _TOP - _FOOT, sheet.height - _FOOT + 9
        height -= _LEGEND * data.has_legend
        self._legend = outlines.Legend(sheet, 4, foot - _LEGEND) if data.has_legend else None
        self.panes = [Box(4 + i * (width + _GAP), _TOP, width, height) for i in range(count)]
        self._pictures = [sheet.moves(sheet.picture(pane)) for pane in self.panes]
        self._line = sheet.moves(sheet.add(Line2D([], [], color="white", lw=1.5)))
        self._handle = sheet.moves(sheet.add(Line2D([], [], marker="o", mfc="white", mec="black")))
        self._title = sheet.moves(sheet.text(4, 11, weight="bold", size=TITLE_SIZE))
        self._step = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))
        self._labels = [
            sheet.moves(sheet.note(4, _TOP - 9)),
            sheet.moves(sheet.text(sheet.width - 4, _TOP - 9, size=SMALL, ha="right")),
        ]
        self._size = sheet.moves(sheet.note(4, foot))
        self._range = sheet.moves(sheet.note(sheet.width - 4, foot, ha="right"))
        self._data = data

    def update(self, data: ViewerData) -> None:
        self._data, scene = data, data.scene
        self._step.set_text("computing…" if data.working else scene and f"step {scene.step:,}")
        for artist in self.sheet.moving:
            artist.set_visible(scene is not None or artist is self._step)
        if scene is None:
            return
        role = f" · {scene.role}" * bool(scene.role)
        sheet, bold = self.sheet, (TITLE_SIZE, True)
        room = sheet.width - 100 - sheet.measure(role, *bold)
        self._title.set_text(sheet.fit(scene.name, room, *bold, shorten_middle) + role)
        place = ImagePosition.of(data.look, scene.x.shape, self.panes[0])
        section, shape = scene.volume or (Section(), scene.x.shape)
        error = f", 0 to {scene.scales[1].full_error:.0%}" * (
            not (scene.scales[1].classes or scene.tally)
        )
        beside = scene.beside + error * (scene.beside == "error")
        beside = " · ".join(filter(None, [beside, channels_caption(*scene.scales)]))
        self._write_line(self._labels, beside, ", ".join(filter(None, ["result", scene.score])))
        sides = " × ".join(f"{side:,}" for side in shape[-2::-1])
        size = f"{sides} at {place.zoom:.0%}"
        size = ", ".join(filter(None, [size, section.label(shape, scene.corner[0])]))
        self._write_line((self._size, self._range), size, range_caption(*scene.scales))
        if self._legend is not None:
            self._legend.show(outlines.in_words(scene.tally))
        self._draw_pictures(scene, place, data.look.split)

    def _write_line(self, ends: Sequence[Text], left: str, right: str) -> None:
        """Set the texts at both ends of a line. The left one gives way."""
        sheet = self.sheet
        ends[1].set_text(right := sheet.fit(right, sheet.width - 8))
        ends[0].set_text(sheet.fit(left, sheet.width - 16 - sheet.measure(right)))

    def _draw_pictures(self, scene: ViewerScene, place: ImagePosition, split: float | None) -> None:
        start = place.corner.clip(0)
        end = np.minimum(place.corner + place.size * place.zoom, place.room).round()
        span, ratio = (end - start).clip(1), self.sheet.figure.dpi / DPI
        part = Box(*place.pixel(start), *(span / place.zoom))
        size = max(round(span[0] * ratio), 1), max(round(span[1] * ratio), 1)
        windows = [pyramid.window(part, size) for pyramid in scene.pictures]
        if split is not None:
            pane = self.panes[0]
            edge = float(np.clip(split * pane.width, start[0], end[0]))
            columns = round((edge - start[0]) * ratio)
            windows[0][:, columns:] = windows[1][:, columns:]
            self._line.set_data([pane.left + edge] * 2, [_TOP + start[1], _TOP + end[1]])
            self._handle.set_data([pane.left + edge], [_TOP + pane.height / 2])
        for picture, pane, pixels in zip(self._pictures, self.panes, windows, strict=False):
            picture.box = Box(pane.left + start[0], pane.top + start[1], *span)
            picture.pixels = pixels

    def is_on_line(self, x: float) -> bool:
        return any(abs(x - edge) <= 8 for edge in np.asarray(self._handle.get_xdata()))

    def pane_at(self, x: float, y: float) -> Box | None:
        return next((pane for pane in self.panes if pane.contains(x, y)), None)

    def readout(self, x: float, y: float) -> str:
        (scene, look, _), pane = self._data, self.pane_at(x, y)
        if scene is None or pane is None:
            return ""
        place = ImagePosition.of(look, scene.x.shape, pane)
        pixel = np.floor(place.pixel(np.subtract((x, y), pane[:2])))
        shares = (pixel + 0.5) / place.size
        values = values_at(scene.scales, scene.x, scene.result, scene.target, *shares)
        column, row = map(int, pixel)
        if values and scene.volume is not None:
            return f"{scene.volume[0].voxel(scene.volume[1], row, column, scene.corner)}: {values}"
        return values and f"x {column + scene.corner[1]}, y {row + scene.corner[0]}: {values}"

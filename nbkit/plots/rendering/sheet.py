"""A rectangle of a figure, with helpers that place things in pixels from its top left.

Fixed positions cost nothing, where matplotlib's layout engines cost more than the drawing.
"""

from __future__ import annotations

import bisect
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, Transform
from PIL import Image

from nbkit.plots.rendering.readout import FONT, Readout, line_width, printable
from nbkit.plots.rendering.theme import Theme

DPI = 96
"""At this resolution one of the figure's pixels is a CSS pixel."""
SMALL, NORMAL, TITLE_SIZE = 7.5, 8.5, 9
_KEY, _FEWEST_LETTERS = 27, 6
"""In a legend: the pixels before each label, and how short one may be cut."""

A = TypeVar("A", bound=Artist)


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: max(most - 1, 1)] + "…"


def shorten_middle(text: str, most: int) -> str:
    """Return a name with both its ends, since files and runs tend to begin alike."""
    head = max(most // 3, 1)
    return text if len(text) <= most else f"{text[:head]}…{text[head + 1 - max(most, 4) :]}"


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    def contains(self, x: float, y: float) -> bool:
        return 0 <= x - self.left <= self.width and 0 <= y - self.top <= self.height


class LegendRow(NamedTuple):
    artists: list[Artist]
    end: float


class Sheet:
    def __init__(self, figure: Figure, box: Box, theme: Theme, live: bool = False) -> None:
        self.figure, self._live = figure, live
        self.width, self.height = box.width, box.height
        self.theme = theme
        self.moving: list[Artist] = []
        """The artists that change from frame to frame."""
        width, height = figure.get_size_inches() * DPI
        to_figure = Affine2D().translate(box.left, box.top).scale(1 / width, -1 / height)
        self._to_figure = to_figure.translate(0, 1)
        self.transform = self._to_figure + figure.transFigure

    def moves(self, artist: A) -> A:
        self.moving.append(artist)
        return artist

    def add(self, artist: A) -> A:
        artist.set_transform(self.transform)
        self.figure.add_artist(artist)
        return artist

    def text(self, x: float, y: float, text: str = "", **style: Any) -> Text:
        style = {"color": self.theme.ink, "size": NORMAL, "va": "center", **style}
        kind = Readout if self._live and "rotation" not in style else Text
        return self.add(
            kind(x, y, printable(text), family=FONT, parse_math=False, usetex=False, **style)
        )

    def note(self, x: float, y: float, text: str = "", **style: Any) -> Text:
        """Add small, faint text."""
        return self.text(x, y, text, size=SMALL, color=self.theme.faint, **style)

    def curve(self, axes: Axes, **style: Any) -> Line2D:
        """Add a line whose points are set for each frame."""
        return self.moves(axes.plot([], [], **style)[0])

    def measure(self, text: str, size: float = SMALL, bold: bool = False) -> float:
        """Return the width of a line of text."""
        if not self._live:  # It may be saved at any resolution, and hinting widens some letters.
            return 1.03 * line_width(text, 48, bold) * size / 72 * DPI / 48 + 1
        pixels = round(size / 72 * self.figure.dpi)
        return line_width(text, pixels, bold) * DPI / self.figure.dpi

    def fit(
        self,
        text: str,
        room: float,
        size: float = SMALL,
        bold: bool = False,
        cut: Callable[[str, int], str] = shorten,
    ) -> str:
        """Return as much of a text as is at most `room` wide."""
        if self.measure(text := printable(text), size, bold) <= room:
            return text
        lengths = range(1, len(text))
        most = bisect.bisect(lengths, room, key=lambda n: self.measure(cut(text, n), size, bold))
        return cut(text, most) if most else ""

    def first_that_fits(self, texts: Sequence[str], room: float) -> str:
        """Return the first of some small texts that is at most `room` wide, or the last one cut."""
        return self.fit(next((t for t in texts if self.measure(t) <= room), texts[-1]), room)

    def title(self, text: str, room: float | None = None) -> float:
        """Return the x at which the title ends."""
        text = self.fit(text, self.width - 8 if room is None else room, TITLE_SIZE, bold=True)
        self.text(4, 11, text, weight="bold", size=TITLE_SIZE)
        return 4 + self.measure(text, TITLE_SIZE, bold=True)

    def message(self, text: str) -> None:
        """Write in the middle, on as many lines as it takes."""
        lines = textwrap.wrap(text, int(len(text) * (self.width - 40) / self.measure(text, NORMAL)))
        for index, line in enumerate(lines):
            y = self.height / 2 + 15 * (index - (len(lines) - 1) / 2)
            self.text(self.width / 2, y, line, ha="center", color=self.theme.faint)

    def legend(
        self,
        left: float,
        entries: Sequence[tuple[str, str]],
        right: float,
        y: float = 11,
        cut: Callable[[str, int], str] = shorten,
    ) -> LegendRow:
        """Draw labels and their colours in a row, by default on the title's line.

        The longest labels are cut first. Those for which there is still no room are counted.
        """

        def width(count: int, letters: int) -> float:
            labels = (cut(label, letters) for label, _ in entries[:count])
            rest = 10 + self.measure(f"+{len(entries) - count}") if count < len(entries) else 0
            return sum(_KEY + self.measure(printable(label)) for label in labels) + rest

        counts = range(len(entries), 0, -1)
        count = next((n for n in counts if width(n, _FEWEST_LETTERS) <= right - left), 0)
        more = range(_FEWEST_LETTERS + 1, max((len(e[0]) for e in entries), default=0) + 1)
        letters = _FEWEST_LETTERS + bisect.bisect(more, right - left, key=lambda n: width(count, n))
        artists: list[Artist] = []
        for label, colour in entries[:count]:
            key = Line2D([left + 10, left + 22], [y, y], color=colour, linewidth=2)
            artists += self.add(key), (text := self.note(left + _KEY, y, cut(label, letters)))
            left += _KEY + self.measure(text.get_text())
        if 0 < count < len(entries):
            artists.append(text := self.note(left + 10, y, f"+{len(entries) - count}"))
            left += 10 + self.measure(text.get_text())
        return LegendRow(artists, left)

    def axes(self, box: Box, log: bool = False) -> Axes:
        corners = [(box.left, box.top + box.height), (box.left + box.width, box.top)]
        (left, bottom), (right, top) = self._to_figure.transform(corners)
        axes = self.figure.add_axes((left, bottom, right - left, top - bottom), facecolor="none")
        for spine in axes.spines.values():
            spine.set_visible(False)
        if log:
            axes.set_yscale("log")
        axes.yaxis.set_major_locator(
            LogLocator(numticks=5) if log else MaxNLocator(4, steps=[1, 2, 5, 10])
        )
        axes.xaxis.set_major_locator(MaxNLocator(max(int(box.width / 60), 2), steps=[1, 2, 5, 10]))
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, 6)))
            axis.set_minor_locator(NullLocator())
        axes.tick_params(length=0, labelsize=SMALL, colors=self.theme.faint, labelfontfamily=FONT)
        axes.grid(True, color=self.theme.grid, linewidth=0.75)
        axes.set_axisbelow(True)
        axes.set_autoscale_on(False)
        return axes

    def picture(self, box: Box) -> Picture:
        return self.add(Picture(box))


class Picture(Artist):
    """8-bit pixels in a box, enlarged without smoothing. It draws in a tenth of imshow's time."""

    def __init__(self, box: Box) -> None:
        super().__init__()
        self.box = box
        self.pixels: np.ndarray | None = None

    def draw(self, renderer: Any) -> None:
        if self.pixels is None or not self.get_visible():
            return
        box, transform = self.box, self.get_transform()
        assert isinstance(transform, Transform)
        corners = [(box.left, box.top + box.height), (box.left + box.width, box.top)]
        (left, bottom), (right, top) = transform.transform(corners)
        rows, columns = self.pixels.shape[:2]
        zoom = min((right - left) / columns, (top - bottom) / rows)
        density = zoom * renderer.get_image_magnification()
        size = max(round(columns * density), 1), max(round(rows * density), 1)
        method = Image.Resampling.NEAREST if density >= 2 else Image.Resampling.BILINEAR
        image = Image.fromarray(self.pixels).resize(size, method).convert("RGBA")
        upwards = np.frombuffer(bytearray(image.tobytes("raw", "RGBA", 0, -1)), np.uint8)
        context = renderer.new_gc()
        renderer.draw_image(
            context, round(left), round(top - rows * zoom), upwards.reshape(*size[::-1], 4)
        )
        context.restore()


def number(value: float, digits: int = 3) -> str:
    if value and not 1e-3 <= abs(value) < 1e6 and np.isfinite(value):
        mantissa, exponent = f"{value:.{min(digits, 3) - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.{digits}g}"


def byte_size(count: float) -> str:
    for unit in "B", "kB", "MB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"

"""Quick text for live frames."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from PIL import Image, ImageDraw, ImageFont

FONT = "DejaVu Sans"


class Readout(Text):
    """A line of text in a live frame, drawn from cached glyphs.

    matplotlib takes about 3 ms to lay out and render a line, and this a twentieth of that.
    """

    def draw(self, renderer: Any) -> None:
        if not self.get_visible() or not self.get_text():
            return
        size = round(renderer.points_to_pixels(self.get_fontsize()))
        bold = self.get_fontweight() == "bold"
        pixels = _line(self.get_text(), size, bold, to_rgb(self.get_color()))
        x, y = self.get_transform().transform(self.get_position())
        x -= (
            pixels.shape[1] * {"left": 0, "center": 0.5, "right": 1}[self.get_horizontalalignment()]
        )
        context = renderer.new_gc()
        renderer.draw_image(context, round(x), round(y - pixels.shape[0] / 2), pixels)
        context.restore()


def line_width(text: str, size: int, bold: bool) -> int:
    """Return the pixels that a `Readout` takes, with a font of `size` pixels."""
    return sum(_glyph(character, size, bold).shape[1] for character in text)


@functools.lru_cache(256)
def _line(text: str, size: int, bold: bool, colour: tuple[float, float, float]) -> np.ndarray:
    """Return a line as RGBA, with its bottom row first."""
    mask = np.concatenate([_glyph(character, size, bold) for character in text], axis=1)
    pixels = np.empty((*mask.shape, 4), np.uint8)
    pixels.view(np.uint32)[:] = np.array([round(255 * part) for part in (*colour, 0)], "u1").view(
        "u4"
    )
    pixels[..., 3] = mask[::-1]
    return pixels


def _path(bold: bool) -> str:
    return font_manager.findfont(
        font_manager.FontProperties(family=FONT, weight="bold" if bold else "normal")
    )


@functools.lru_cache(2048)
def _glyph(character: str, size: int, bold: bool) -> np.ndarray:
    font = ImageFont.truetype(str(_path(bold)), size, layout_engine=ImageFont.Layout.BASIC)
    image = Image.new("L", (max(round(font.getlength(character)), 1), sum(font.getmetrics())))
    ImageDraw.Draw(image).text((0, 0), character, fill=255, font=font)
    return np.asarray(image)


@functools.cache
def _known() -> frozenset[int]:
    return frozenset(font_manager.get_font(_path(False)).get_charmap())


def printable(text: str) -> str:
    """Return text without the characters that the font lacks, which would each print a warning."""
    return "".join(c if ord(c) in _known() else "□" for c in text)

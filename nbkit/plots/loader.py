"""The loader's ring: what each slot holds, and how full it has been."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Wedge

from nbkit.batches.loading.loader import Slot, Usage
from nbkit.plots.fields import is_picture
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Scale, channels_caption, side_by_side
from nbkit.plots.rendering.sheet import SMALL, Box, Sheet, byte_size

THUMBNAILS = 5
MOST_ROWS = 12
READS = 256
"""So many of the latest reads are charted."""
STARVED = 0.1
"""The share of its time that training may wait before the loader is blamed."""
_FOOT, _LINE = 44, 13
_LEFT = 170
"""Where the list of slots starts."""


class LoaderData(NamedTuple):
    slots: tuple[Slot, ...]
    usage: Usage
    hit_rate: float | None = None
    skipped: tuple[str, ...] = ()
    scale: Scale = Scale()

    @property
    def verdict(self) -> str:
        usage = self.usage
        if usage.reads == 0:
            return "Nothing has been read yet."
        if usage.waiting < STARVED:
            return "The loader keeps up: training hardly waits for data."
        cause = max(usage.seconds.keys() - {"waiting"}, key=usage.seconds.__getitem__)
        blame = f": {cause} is the cause" if usage.seconds["cropping"] else ""
        return f"Training waits for data {usage.waiting:.0%} of the time{blame}."


def descriptions(slot: Slot) -> list[str]:
    """Return what a slot holds, in ever fewer words."""
    if slot.batch is None:
        return [slot.state]
    device = f", GPU {slot.device_state}" if slot.device_state else ""
    full = f"batch {slot.batch:,} · {byte_size(slot.nbytes)} · {slot.state}{device}"
    if slot.batches > 1:
        full = f"batches {slot.batch:,} to {slot.batch + slot.batches - 1:,} · {slot.state}"
    return [
        full,
        f"batch {slot.batch:,} · {slot.state}",
        f"batch {slot.batch:,}",
        f"{slot.batch:,}",
    ]


def shown_samples(slot: Slot) -> np.ndarray | None:
    """Return the samples that stand for a slot: those of its first field with pictures, if any."""
    if not slot.samples:
        return None
    samples = slot.samples[next((i for i, f in enumerate(slot.fields) if is_picture(f)), 0)]
    if samples.ndim == 3 and samples.shape[-1] == 1:  # As a vector, which is folded to a square.
        samples = samples[..., 0]
    return samples.astype(np.float32, copy=False) if samples.size else None


def thumbnails(slot: Slot, count: int, scale: Scale) -> np.ndarray | None:
    """The first inputs of a slot, side by side."""
    if (samples := shown_samples(slot)) is None:
        return None
    samples = samples[:count]
    if samples.ndim == 4:  # No need to convert more pixels than will be seen.
        every = max(max(samples.shape[1:3]) // 64, 1)
        samples = samples[:, ::every, ::every]
    return scale.rgb(side_by_side(samples))


class LoaderDrawing(Drawing[LoaderData]):
    @staticmethod
    def layout(data: LoaderData) -> Hashable:
        return len(data.slots)

    def __init__(self, sheet: Sheet, data: LoaderData) -> None:
        super().__init__(sheet, data)
        end = sheet.title("Loader")
        self._memory = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))
        on_gpu = data.slots[0].device_state is not None
        self._make_ring(len(data.slots), on_gpu)
        self._make_rows(len(data.slots), 270 if on_gpu else 215)
        if on_gpu:
            sides = [("host", sheet.theme.colour(0)), ("GPU", sheet.theme.colour(2))]
            end = sheet.legend(end, sides, sheet.width).end
        self._memory_room = sheet.width - 22 - end
        colour = sheet.theme.colour(0)
        # Without an Axes, which would take longer to make than all the rest.
        self._chart = chart = Box(26, sheet.height - _FOOT - 33, _LEFT - 46, 19)
        for y, count in (chart.top, len(data.slots)), (chart.top + chart.height, 0):
            ends = [chart.left, chart.left + chart.width]
            sheet.add(Line2D(ends, [y, y], color=sheet.theme.grid, lw=0.75))
            sheet.note(22, y, str(count), ha="right")
        self._fullness = sheet.moves(sheet.add(Line2D([], [], color=colour, lw=1)))
        label = "ready at each recent read"
        sheet.note(chart.left, sheet.height - _FOOT - 7, label)
        self._footer = [
            sheet.moves(sheet.text(4, sheet.height - _FOOT + 8 + 14 * line, size=SMALL, color=ink))
            for line, ink in enumerate([sheet.theme.ink, sheet.theme.faint, sheet.theme.faint])
        ]

    def _make_ring(self, count: int, on_gpu: bool) -> None:
        sheet = self.sheet
        radius = min((sheet.height - _FOOT - 68) / 2, _LEFT / 2 - 36)
        x, y, turn = _LEFT / 2, 28 + radius, 360 / count
        gap = min(1.5, radius * math.radians(turn) / 6)  # Thin wedges keep their colour.
        self._ring = x, y, radius
        self._positions = [sheet.moves(sheet.text(x, y, size=SMALL, ha="center")) for _ in "rw"]
        self._wedges, self._device_wedges = [], []
        for index in range(count):
            start = index * turn - 90
            wedge = Wedge((x, y), radius, start, start + turn, width=radius * 0.36)
            wedge.set(edgecolor=sheet.theme.paper, linewidth=gap)
            self._wedges.append(sheet.moves(sheet.add(wedge)))
            if on_gpu:  # The outer ring is the host side, and this the device side.
                wedge.set_width(radius * 0.18)
                side = Wedge((x, y), radius * 0.82, start, start + turn, width=radius * 0.18)
                side.set(edgecolor=sheet.theme.paper, linewidth=gap)
                self._device_wedges.append(sheet.moves(sheet.add(side)))
            if count <= MOST_ROWS and radius > 45:
                angle, inner = math.radians(start + turn / 2), radius * 0.52
                place = x + inner * math.cos(angle), y + inner * math.sin(angle)
                sheet.text(*place, str(index), ha="center", size=6, color=sheet.theme.faint)
        self._ready = sheet.moves(sheet.text(x, y, ha="center", weight="bold"))

    def _make_rows(self, count: int, text_width: int) -> None:
        sheet, height = self.sheet, self.sheet.height - _FOOT - 24
        lines = int(height // _LINE)
        shown = count if count <= min(lines, MOST_ROWS) else min(lines - 1, MOST_ROWS)
        pitch = min(height / (shown + (count > shown)), 40)
        strip = min(THUMBNAILS * (pitch - 2), max(sheet.width - _LEFT - text_width, pitch))
        self._rows, self._pitch, self._label_room = [], pitch, sheet.width - _LEFT - 26 - strip
        for index in range(shown):
            top = 24 + index * pitch
            middle = top + pitch / 2 - 1
            sheet.note(_LEFT, middle, str(index))
            picture = sheet.picture(Box(_LEFT + 16, top, strip, pitch - 2))
            label = sheet.text(_LEFT + 24 + strip, middle, size=SMALL)
            self._rows.append((sheet.moves(picture), sheet.moves(label)))
        if count > shown:
            more = f"and {count - shown} more"
            sheet.note(_LEFT, 24 + (shown + 0.5) * pitch, more)

    def slot_at(self, x: float, y: float) -> int | None:
        """The slot whose wedge or row is there."""
        across, down, radius = x - self._ring[0], y - self._ring[1], self._ring[2]
        if 0.5 * radius < math.hypot(across, down) <= radius:
            return int(math.atan2(across, -down) / math.tau % 1 * len(self._wedges))
        row = int((y - 24) // self._pitch)
        return row if x >= _LEFT and 0 <= row < len(self._rows) else None

    def _update_positions(self, data: LoaderData) -> None:
        """Label the slots that are read and written next. Close neighbours share one label."""
        x, y, radius = self._ring
        angles = [(slot + 0.5) / len(data.slots) * math.tau for slot in data.usage.positions]
        xs = [x + (radius + 4) * math.sin(angle) for angle in angles]
        ys = [y - (radius + 6) * math.cos(angle) for angle in angles]
        is_near = abs(ys[0] - ys[1]) < _LINE and ((xs[0] > x) == (xs[1] > x) or np.ptp(xs) < 6)
        labels = ("r/w", "") if is_near else ("read", "write")
        for text, label, across, down in zip(self._positions, labels, xs, ys, strict=True):
            text.set(x=across, y=down, text=label, ha="left" if across > x else "right")

    def _update_notes(self, data: LoaderData) -> None:
        times = ", ".join(
            f"{name} {1000 * value:.2f}" for name, value in data.usage.seconds.items()
        )
        facts = [] if data.hit_rate is None else [f"cache hits {data.hit_rate:.1%}"]
        if (nbytes := data.usage.images_on_device) is not None:
            facts = [f"cut on the GPU, from {byte_size(nbytes)} of images there"]
        facts += filter(None, [channels_caption(data.scale)])
        names = next(([field.name for field in s.fields] for s in data.slots if s.fields), [])
        if names and names != ["x", "y"]:
            facts += [f"Click a slot to see each field of its batch: {', '.join(names)}"]
        facts += [f"{len(data.skipped)} skipped: {', '.join(data.skipped[:9])}"] * bool(
            data.skipped
        )
        lines = data.verdict, f"ms a batch: {times}", " · ".join(facts)
        for text, line in zip(self._footer, lines, strict=True):
            text.set_text(self.sheet.fit(line, self.sheet.width - 8))

    def update(self, data: LoaderData) -> None:
        self._update_positions(data)
        self._update_notes(data)
        theme = self.sheet.theme
        colours = {"ready": theme.colour(0), "filling": theme.colour(1)}
        for wedge, slot in zip(self._wedges, data.slots, strict=True):
            wedge.set_facecolor(colours.get(slot.state, theme.grid))
        sides = {"holding": theme.colour(2), "copying": theme.colour(1)}
        for wedge, slot in zip(self._device_wedges, data.slots, strict=False):
            wedge.set_facecolor(sides.get(slot.device_state or "", theme.grid))
        for (picture, label), slot in zip(self._rows, data.slots, strict=False):
            count = max(int(picture.box.width // picture.box.height), 1)
            picture.pixels = thumbnails(slot, count, data.scale)
            label.set_text(self.sheet.first_that_fits(descriptions(slot), self._label_room))
            label.set_color(theme.ink if slot.state in colours else theme.faint)
        ready = sum(slot.state == "ready" for slot in data.slots)
        self._ready.set_text(f"{ready}/{len(data.slots)}")
        shares, chart = np.divide(data.usage.fullness[-READS:], len(data.slots)), self._chart
        self._fullness.set_data(
            chart.left + chart.width * np.arange(READS - len(shares), READS) / (READS - 1),
            chart.top + chart.height * (1 - shares.clip(0, 1)),
        )
        if data.usage.memory:
            used, total = map(byte_size, data.usage.memory)
            texts = f"GPU memory: {used} of {total}", f"{used} of {total}", used
            self._memory.set_text(self.sheet.first_that_fits(texts, self._memory_room))

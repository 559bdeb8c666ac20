"""No text in a drawing touches another or leaves the frame, whatever the counts and widths."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.batches.loading.loader import Slot, Usage
from nbkit.plots.loader import LoaderData, LoaderDrawing
from nbkit.plots.rendering.drawing import FrameRenderer, Viewport
from tests.support import overlaps, small, viewer

LONG = "a_very_long_name_with_WIDE_LETTERS_MMM_"


def ring(count, read, write, on_gpu):
    side = "holding" if on_gpu else None
    slots = [Slot(i, "filling", 10**6 + i, 123_000_000, device_state=side) for i in range(count)]
    seconds = dict.fromkeys(["decoding", "cropping", "copying", "waiting"], 0.1)
    memory = (123 * 10**8, 799 * 10**8) if on_gpu else None
    usage = Usage(count, 9, (count,), memory, (read, write), 0.5, seconds)
    return LoaderData(tuple(slots), usage, 0.5, (LONG,) * 3)


@pytest.mark.parametrize("count", [1, 2, 4, 10, 12, 13, 40, 256])
def test_the_loaders_labels_with_any_number_of_buffers(count, rng):
    for view in Viewport(280, 208), Viewport(465, 208, 1.5), Viewport(640, 290):
        renderer, on_gpu = FrameRenderer(), rng.random() < 0.5
        for read in [0, count // 2, *rng.integers(count, size=2)]:
            write = (read + rng.choice([-1, 1, 2])) % count
            renderer.frame(LoaderDrawing, ring(count, read, write, on_gpu), view)
            assert overlaps.faults(renderer.drawing.sheet.figure) == [], (view, read, write)


def grouped(names, **options):
    model = nk.Sequential(*(nk.Conv(3, 3, name=name) for name in names), nk.Conv(3, 1))
    optimizer = nk.MultiOptimizer({name: nk.Adam() for name in [*names, "default"]})
    data = options.pop("data", None) or small.crops()
    return nk.Run(model, data, optimizer, loss={"mse": 1, "l1": 0.123}, **options)


@pytest.mark.parametrize("names", [["encoder"], [f"{LONG}{n}" for n in range(7)]], ids=len)
def test_the_schedules_titles_legends_and_readouts(opened, names):
    (run := grouped(names)).step(3)
    panel = opened(nk.SchedulePanel(run))
    panel.more.value = True
    for width in 280, 465, 900:
        for panel._hover in None, 0.123:
            assert overlaps.in_panel(panel, width) == [], width
    figure = panel.figure((4, 3.5))
    assert overlaps.faults(figure) == []
    assert "Momentum" in viewer.texts(figure)


def test_a_legend_keeps_names_apart_and_counts_those_that_it_has_no_room_for(opened):
    panel = opened(nk.SchedulePanel(grouped([f"{LONG}{n}" for n in range(7)]), loss=False))
    texts = viewer.texts(panel.figure((4.5, 2.5)))
    shown = [text for text in texts if "…" in text]
    assert [text[-1] for text in shown] == list(map(str, np.arange(len(shown))))
    assert 0 < len(shown) < 8
    assert f"+{8 - len(shown)}" in texts

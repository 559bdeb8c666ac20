import numpy as np
import pytest

import nbkit as nk
from nbkit.plots import logged
from tests.support import small, viewer


def log(moment):
    moment.log_image("red $x$", np.full((2, 4, 4, 3), (10 * moment.step, 0, 0), np.uint8))
    moment.log_image("grey", np.eye(4))


def has_colour(panel, colour):
    return (viewer.pixels(panel) == colour).all(axis=2).mean() > 0.2


def test_the_tab_comes_with_the_first_image_and_takes_no_chosen_tab_away(opened):
    run = small.run(callbacks=[nk.every(4, log)])
    untouched, chosen = opened(nk.Dashboard(run)), opened(nk.Dashboard(run))
    chosen.tabs.value = "Layers"
    assert "Images" not in untouched.tabs.options
    assert any("No images yet" in text for text in viewer.texts(chosen.images.figure()))
    run.step(4)
    small.eventually(lambda: untouched.tabs.value == "Images" and "Images" in chosen.tabs.options)
    chosen.refresh()
    assert (chosen.tabs.value, chosen.images.layout.display) == ("Layers", "none")
    assert {"red $x$", "step 4, drawn from 0 to 255"} <= set(viewer.texts(untouched.figure()))


def test_the_tab_follows_the_latest_image_or_holds_one_and_rewinds_there(opened):
    run = small.run(callbacks=[nk.every(4, log)])
    run.step(12)
    panel = opened(nk.Dashboard(run)).images
    assert has_colour(panel, (120, 0, 0))
    panel.scrub.value = 1
    run.step(4)
    assert has_colour(panel, (80, 0, 0))
    assert (panel.scrub.value, panel.scrub.max) == (1, 3)
    panel.scrub.value = 3
    run.step(4)
    assert has_colour(panel, (200, 0, 0))
    panel.scrub.value, panel.name.value = 2, "grey"
    panel.refresh()
    assert panel.shown[:2] == ("grey", 12)
    panel.rewind.click()
    panel._worker.join()
    assert run.steps_done == 12
    run.step(4)
    panel.refresh()
    assert (panel.shown.step, panel.scrub.value) == (16, 3)


@pytest.mark.parametrize(
    ("values", "drawn"),
    [
        ((-0.05, 0.8), (0, 1)),
        ((-0.9, 0.7), (-1, 1)),
        ((-1, -1), (-1, 1)),
        ((0, 0), (0, 1)),
        ((100, 4000), (100, 4000)),
        ((0, 0.01), (0, 0.01)),
        ((np.nan, np.nan), (0, 1)),
    ],
)
def test_floats_are_drawn_in_a_customary_range_or_else_their_own(values, drawn):
    pixels = np.tile(np.float32(values), (16, 8))
    assert logged.scale_of(pixels)[:2] == pytest.approx(drawn)


@pytest.mark.parametrize(("count", "grid"), [(50, (5, 10)), (32, (4, 8)), (37, (4, 10))])
def test_a_batch_is_a_grid_in_its_order_with_full_rows_if_it_can(count, grid):
    batch = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)
    cells = logged.picture_of(batch, logged.scale_of(batch), 2)[1::2, 1::2, 0]
    assert cells.shape == grid
    assert cells.ravel()[:count].tolist() == list(range(count))

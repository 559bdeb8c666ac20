"""`Annotate` without a browser: its tab, its still picture, and a run on a worker."""

import numpy as np
import pytest

import nbkit as nk
from tests.support import small
from tests.support.large import scene
from tests.support.painter_client import Client

IMAGE, MASK = scene(sides=(48, 64))


def new_run(targets=None, **options):
    data = nk.Crops([IMAGE], 16, 4, targets=targets, classes=[0, 1, 2])
    model = nk.Sequential(nk.Conv(4, 3), nk.ReLU(), nk.Conv(3, 1))
    return nk.Run(model, data, nk.Adam(0.02), loss="cross_entropy", **options)


def test_painting_is_the_first_tab_without_masks_and_a_tab_with_them(opened):
    unmasked, masked = (opened(nk.Dashboard(new_run(targets))) for targets in (None, [MASK]))
    assert (unmasked.tabs.value, unmasked.reconstructions) == ("Paint", None)
    assert "Paint" in masked.tabs.options[1:]
    assert "Paint" not in opened(nk.Dashboard(small.run())).tabs.options
    unmasked.refresh()
    assert unmasked.figure().axes
    assert unmasked.paint.shown.picture.shape == (48, 64, 3)


def test_the_still_picture_has_the_labels_over_the_prediction(opened):
    panel = opened(nk.Annotate(run := new_run()))
    run.label(0, [(1, 3, [(10, 10)])])
    panel.refresh()
    assert np.argwhere(np.ptp(panel.shown.picture, axis=2)).max(axis=0).tolist() == [13, 13]
    run.step(2)
    panel.refresh()
    assert np.ptp(panel.shown.picture, axis=2).all()
    assert panel.surface.frame["png"].startswith(b"\x89PNG")


def test_the_browser_is_told_of_a_change_from_a_cell(opened):
    panel = opened(nk.Annotate(run := new_run()))
    panel.refresh()
    before = panel.canvas.revision
    run.label(0, [(1, 3, [(10, 10)])])
    small.eventually(lambda: panel.canvas.revision > before)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="cannot be painted on"):
        nk.Annotate(small.run())
    with pytest.raises(TypeError, match="Annotate takes an"):
        nk.Annotate([IMAGE])
    with pytest.raises(ValueError, match="Annotate: height"):
        nk.Annotate(new_run(), height=3)


@pytest.mark.slow
def test_a_run_on_a_worker_learns_under_the_brush():
    with nk.connect(workers=1) as cluster, cluster.session("painting") as session:
        client = Client(run := new_run(on=session))
        dots = [client.stroke(k, 0.5, [np.argwhere(k == MASK)[9].tolist()]) for k in range(3)]
        assert len(client.send(*dots, *dots)["done"]) == 6
        client.settle()
        assert (run.state, len(run.edits)) == ("resting", 3)
        expected = run.predict(IMAGE[..., None].repeat(3, axis=2)).argmax(axis=-1)
        np.testing.assert_array_equal(client.classes("prediction"), expected)
        assert (client.classes("labels") >= 0).sum() == 3
        assert client.do("next")["place"]

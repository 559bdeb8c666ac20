"""The layer panel on deep models, and on runs that have stopped training."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.plots import layers
from tests.support import small, viewer


def deep(count):
    parts = (part for _ in range(count - 1) for part in (nk.Conv(2, 1), nk.ReLU()))
    return nk.Sequential(*parts, nk.Conv(3, 1))


def norms(panel):
    return np.linalg.norm([row.series[:, 0] for row in panel.shown.rows], axis=0)


def test_first_opened_after_training_it_shows_the_past_and_the_present_and_changes_nothing(opened):
    run, twin = (small.run(ema=0.9) for _ in range(2))
    run.fit(40, progress=False)
    panel = opened(nk.LayerPanel(run))
    steps, shown = panel.shown.steps, norms(panel)
    assert len(steps) > 5
    assert (steps[-1], run.steps_done, run.state) == (41, 40, "idle")
    run.fit(5, progress=False)
    twin.fit(45, progress=False)
    small.assert_same_run(run, twin)
    small.assert_same_weights(run.ema_model, twin.ema_model)
    logged = run.history["gradient_norm/default"][steps - 1]
    np.testing.assert_allclose(shown, logged, rtol=1e-4)


def test_after_a_schedule_has_ended_the_updates_are_the_last_that_were_not_zero(opened):
    (run := small.run(nk.Adam(0.01, schedule=nk.CosineSchedule(4)))).fit(20, progress=False)
    shown = (panel := opened(nk.LayerPanel(run))).shown
    assert shown.rows[0].series[-1, 1] == 0 < shown.latest(shown.rows[0])[1]
    assert f"updates at step {shown.steps[-2]} · Adam" in viewer.texts(panel.figure())


def test_a_rewound_a_forked_and_a_closed_run_have_figures_of_their_own_steps(opened):
    (run := small.run()).fit(40, progress=False)
    panel = opened(nk.LayerPanel(run))
    assert opened(nk.LayerPanel(run.fork(20))).shown.steps.tolist() == [21]
    run.rewind(12)
    panel.refresh()
    assert panel.shown.steps.max() == 13
    run.close()
    panel.refresh()
    assert np.isfinite(norms(panel)).all()


def test_the_filters_are_the_trained_weights_and_not_their_average(opened):
    runs = [small.run(nk.Adam(0.05), ema=ema) for ema in (None, 0.99)]
    for run in runs:
        run.step(20)
    np.testing.assert_equal(*(opened(nk.LayerPanel(run)).shown.filters for run in runs))


@pytest.mark.parametrize("count", [16, 60])
def test_rows_do_not_overlap_and_every_layer_can_be_reached(opened, count):
    dashboard = opened(nk.Dashboard(nk.Run(deep(count), small.crops(), nk.Adam())))
    panel = dashboard.layers

    def names():
        panel.refresh()
        texts = [texts[0] for _, texts in panel._renderer.drawing._rows]
        assert np.diff([text.get_position()[1] for text in texts]).min() >= 16
        return [text.get_text() for text in texts]

    assert names()[0] == "0"
    bars = layers.bars_box(panel.surface.viewport.width)
    viewer.point(panel.surface, "down", bars.left + bars.width / 2, bars.top + 5)
    assert str(count) in names()
    panel.first.value = panel.first.max
    assert names()[-1] == str(2 * count - 2)


def test_a_slow_model_is_looked_into_seldom_while_it_trains(opened, monkeypatch):
    monkeypatch.setattr("nbkit.panels.view.MODEL_SHARE", 1e-9)
    viewer.watch(panel := opened(nk.LayerPanel(run := small.run())))
    run.start(steps=10**8)
    small.eventually(lambda: panel.surface.frame["serial"] and not panel._urgent)
    done = run.steps_done
    small.eventually(lambda: run.steps_done > done + 20)
    assert not panel._is_due()
    run.pause()
    small.eventually(lambda: panel.shown.steps[-1] >= run.steps_done)

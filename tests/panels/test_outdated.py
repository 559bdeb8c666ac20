"""What a panel has measured is not shown, or used, for other weights."""

import threading

import numpy as np
import pytest

import nbkit as nk
from nbkit.plots.rendering.sheet import number
from nbkit.run import view_of
from tests.panels.test_advice import found
from tests.panels.test_steering import finished, measured, names, pairs_run
from tests.panels.test_workers import click_row
from tests.run.scoring import test_excluded_held_out as held_out
from tests.support import small, viewer


def test_a_wrong_held_out_pair_is_first_in_samples_and_a_click_excludes_it(opened):
    (run := held_out.pairs_run()).fit(60, progress=False)
    panel = measured(opened, run)
    assert panel.shown.samples[0][:2] == run.hardest(1, held_out=True)[0]
    assert any(text.startswith("held out: loss") for text in viewer.texts(panel.figure()))
    assert panel.rewind[0].layout.visibility == "hidden"
    panel.which.value = "training"
    assert names(finished(panel)) == [name for name, _ in run.hardest(4)]
    panel.which.value = "held out"
    finished(panel).exclude[0].click()
    assert (run.excluded, len(names(finished(panel)))) == ([held_out.WRONG], 3)
    windows = opened(nk.ReconstructionPanel(run))
    for windows.worst.value in False, True:
        assert set(finished(windows).shown.names) == {"image 0", "image 2"}
    panel.put_back.value = held_out.WRONG
    assert run.excluded == []


def test_samples_are_measured_again_after_a_rewind(opened):
    (run := pairs_run()).fit(30, progress=False)
    panel = measured(opened, run)
    run.rewind(2)
    assert panel._data().samples == ()
    viewer.watch(panel)
    small.eventually(lambda: panel.shown.caption.startswith("step 2,"))
    assert [sample[:2] for sample in panel.shown.samples] == run.hardest(4)


CHANGES = {
    "rewind": lambda run: run.rewind(1),
    "another branch at the same step": lambda run: (run.rewind(1), run.step(2)),
    "training": lambda run: run.step(1),
    "swap": lambda run: run.swap(nk.SGD(0.1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_rate_is_not_offered_for_other_weights_or_another_optimizer(opened, change):
    run = pairs_run()
    run.step(3)
    panel = opened(nk.SchedulePanel(run))
    found(panel)
    assert "Loss by rate, at step 3" in viewer.texts(panel.figure())
    CHANGES[change](run)
    panel.use.click()
    assert "set" not in [edit.action for edit in run.edits]
    assert (finished(panel).use.layout.display, panel.find.description) == ("none", "Find rate")


def test_a_rewind_ends_the_rests_and_the_choices_of_a_training_run(opened, monkeypatch):
    monkeypatch.setattr("nbkit.panels.view.MODEL_SHARE", 1e-9)
    monkeypatch.setattr("nbkit.panels.inspecting.viewer.SHARE", 1e-9)
    run = small.run(callbacks=[small.slowly(0.02)])
    run.step(4)
    worst, whole = opened(nk.ReconstructionPanel(run)), opened(nk.ReconstructionPanel(run))
    compared, layers = opened(nk.compare([run])), opened(nk.LayerPanel(run))
    worst.worst.value = whole.whole.value = True
    layers._profile()
    for panel in worst, whole, compared:
        panel.refresh()
    chosen, branch = worst._worst[1], view_of(run).status.branch
    run.rewind(0)
    run.start(steps=10**6)
    assert not worst._is_resting()
    assert not compared._is_resting()
    assert whole.viewer._request().weights[0] != branch
    assert whole._data().scene is None or whole.viewer._done.weights[0] != branch
    run.pause()
    assert finished(worst)._worst[1] is not chosen
    assert finished(layers).timings.value == ""


def test_the_confusion_matrix_follows_a_rewind_and_an_exclusion(opened, tmp_path):
    run = held_out.folders([0, 1, 2, 3], tmp_path)
    run.step(3)
    panel = finished(opened(nk.ConfusionPanel(run)))
    run.rewind(1)
    assert panel._data().confusion is None
    assert finished(panel).shown.confusion.step == 1
    run.exclude("held out: 0")
    shown = finished(panel).shown.confusion
    assert (len(shown.pairs), shown.samples) == (3, "held out, 1 excluded")


def test_a_trial_that_is_opened_while_it_waits_gets_its_dashboard(opened):
    go = threading.Event()
    sweep = nk.sweep(lambda r: go.wait() and small.run(nk.Adam(r)), {"r": [1e-3, 1e-2]}, steps=3)
    try:
        panel = opened(nk.SweepPanel(sweep))
        click_row(panel, 1)
        assert (panel.dashboard, panel._heading.value[-7:]) == (None, "waiting")
    finally:
        go.set()
    small.eventually(lambda: panel._heading.value.endswith("done") and panel.dashboard)
    assert finished(panel.dashboard).reconstructions.shown.step == 3


def test_a_diverged_trial_is_not_among_the_best(opened):
    sweep = nk.sweep(lambda r: small.run(nk.SGD(r)), {"r": [1e-2, 30]}, steps=30)
    sweep.wait()
    assert (sweep.trials[1].state, np.isfinite(sweep.trials[1].score)) == ("diverged", True)
    texts = viewer.texts((panel := opened(nk.SweepPanel(sweep))).figure())
    assert [text[-7:] for text in texts if "trial" in text] == ["trial 0"]
    shown = [number(trial.score, 4) in panel.ranking.value for trial in sweep.trials]
    assert shown == [True, False]  # Its score is from before it diverged.

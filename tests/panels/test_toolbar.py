"""Training longer from the dashboard, and clicks that come quickly."""

import threading

import pytest

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.control import commands
from tests.support import painting, small, viewer


def finished(schedule=None):
    run = small.run(nk.Adam(2e-3, schedule=schedule))
    run.fit(steps=20, progress=False)
    return run


def test_a_finished_run_is_offered_a_length_and_gets_its_target_back(opened):
    run = finished(nk.CosineSchedule(4))
    dashboard = opened(nk.Dashboard(run))
    toolbar = dashboard.toolbar
    assert (toolbar.play.description, toolbar.length.value) == ("Train longer", "10")
    for wrong in "0", "1,5", "many", "":
        toolbar.length.value = wrong
        toolbar.play.click()
        assert ("number of steps" in toolbar._problem.value, run.edits) == (True, [])
    toolbar.length.value = "5"
    toolbar.play.click()
    run.wait(20)
    assert (run.steps_done, run.optimizers["default"].schedule) == (25, nk.CosineSchedule(5))
    assert run.history["learning_rate/default"][20:].all()
    run.rewind(10)
    toolbar.refresh()
    assert "step 10 of 20" in toolbar.status.value
    assert (toolbar.play.description, toolbar.length.layout.display) == ("Play", "none")


@pytest.mark.parametrize(("schedule", "length"), [(None, "10"), (nk.CosineSchedule(400), "1,980")])
def test_the_length_on_offer_finishes_a_longer_schedule(opened, schedule, length):
    assert opened(nk.Dashboard(finished(schedule))).toolbar.length.value == length


def test_play_does_not_extend_a_run_by_a_length_that_nobody_saw(opened, monkeypatch):
    run = small.run(nk.Adam(schedule=nk.CosineSchedule(1)))
    toolbar = opened(nk.Dashboard(run)).toolbar
    monkeypatch.setattr(toolbar, "_is_due", lambda: False)
    run.fit(steps=5, progress=False)
    toolbar.play.click()
    assert (run.steps_done, run.edits, toolbar.play.description) == (5, [], "Train longer")


def test_every_quick_click_on_step_is_a_step(opened):
    run = small.run(callbacks=[nk.every(1, lambda moment: threading.Event().wait(0.01))])
    toolbar = opened(nk.Dashboard(run)).toolbar
    for count in range(12):
        # Commands that arrive during one step are carried out together.
        view_of(run).driver.submit(commands.TakeSteps(1)) if count % 3 else toolbar.step.click()
        assert not any(each.disabled for each in (toolbar.play, toolbar.pause, toolbar.step))
    view_of(run).call(commands.GetBest())
    run.wait(20)
    assert run.steps_done == 12


def test_clicks_take_effect_in_order_and_on_the_run_that_is_then_steered(opened):
    run = finished()
    dashboard, go = opened(nk.Dashboard(run)), threading.Event()
    timeline, toolbar = dashboard.timeline, dashboard.toolbar
    dashboard._in_background(go.wait)
    timeline.step.value = "8"
    timeline.rewind.click()
    timeline.step.value = "4"
    for each in timeline.fork, timeline.fork, toolbar.play:
        each.click()
    go.set()
    small.eventually(lambda: dashboard.run is not run and dashboard.run.steps_done == 20)
    assert (run.steps_done, dashboard.steering.options) == (8, ("main", "fork at 4"))


def test_a_painted_run_is_rewound_and_forked_with_or_without_its_labels(opened):
    run = painting.run()
    dashboard = opened(nk.Dashboard(run))
    run.start()
    dashboard.refresh()
    assert "waiting for labels" in dashboard.toolbar.status.value
    assert dashboard.timeline.keep_labels.layout.display == "none"
    run.pause()
    for strokes in [painting.FIRST], [painting.SECOND, painting.THIRD]:
        for each in strokes:
            run.label(0, each)
        run.step(4)
    dashboard.timeline.step.value = "4"
    dashboard.refresh()
    assert dashboard.timeline.keep_labels.layout.display is None
    assert "step 4, just before 2 changes to the labels" in viewer.texts(
        dashboard.timeline.figure()
    )

    def labels_after(button, step):
        timeline = dashboard.timeline
        timeline.step.value = str(step)
        getattr(timeline, button).click()
        timeline._worker.join()
        return dashboard.run.steps_done, len(painting.labels(dashboard.run))

    assert labels_after("rewind", 3) == (3, 3)
    assert labels_after("fork", 2) == (2, 3)
    dashboard.timeline.keep_labels.value = False
    assert labels_after("rewind", 1) == (1, 1)
    assert len(painting.labels(dashboard.run.branches[0])) == 3

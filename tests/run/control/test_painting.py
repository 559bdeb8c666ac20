"""A run that is painted on waits for labels, learns them, and rests."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.control import commands
from nbkit.run.engine import label_rate
from nbkit.run.reporting import recovery
from nbkit.run.state.label_edits import Label
from tests.support import painting, small
from tests.support.painting import FIRST, SECOND, THIRD


@pytest.fixture(autouse=True)
def quick_to_learn(monkeypatch):
    monkeypatch.setattr(label_rate, "STEPS_TO_LEARN", 20)


def settled(run):
    run.wait(20)
    return run.state, run.steps_done


def paint(run, strokes=THIRD):
    """Label as a panel does."""
    view_of(run).call(commands.Paint(Label(0, strokes)))


def with_masks(**arguments):
    """Return a run whose rate reaches zero at its target of 10 steps."""
    masks = [np.zeros((24, 28), np.uint8) for _ in range(4)]
    data = painting.crops(targets=masks)
    run = painting.run(data, nk.Adam(0.1, schedule=nk.PolySchedule(2, 1)), **arguments)
    view_of(run).call(commands.SetTarget(10))
    return run


def test_a_run_waits_for_labels_learns_each_and_rests_without_a_thread():
    earlier, run = small.our_threads(), painting.run()
    run.start()
    assert settled(run) == ("waiting", 0)
    run.label(0, FIRST)
    assert settled(run) == ("resting", 20)
    small.eventually(lambda: len(small.our_threads()) <= len(earlier))
    run.label(1, SECOND)
    assert settled(run) == ("resting", 40)
    run.undo_label()
    assert settled(run) == ("resting", 60)
    run.start()
    assert settled(run) == ("resting", 60)
    run.undo_label()
    assert settled(run) == ("waiting", 60)
    run.redo_label()
    assert settled(run) == ("resting", 80)
    small.assert_same_run(run.replay(progress=False), run)


def test_a_label_while_it_learns_moves_the_end():
    def label(moment):
        if moment.step == 7:
            run.label(1, SECOND)

    run = painting.run(callbacks=[nk.every(1, label)])
    run.label(0, FIRST)
    run.fit(progress=False)
    assert (run.state, run.steps_done) == ("resting", 27)


@pytest.mark.parametrize(
    "call",
    [nk.Run.fit, nk.Run.step, nk.Run.find_learning_rate, lambda run: run.fit(steps=3)],
)
def test_a_blocking_call_without_labels_says_what_to_do(call):
    run = painting.run()
    with pytest.raises(ValueError, match=r"no labels to learn from.*Annotate.*run\.label"):
        call(run)
    run.label(0, [(1, 1, [(5, 5)])])
    run.label(0, [(None, 3, [(5, 5)])])
    with pytest.raises(ValueError, match="no labels"):
        call(run)
    assert (run.state, run.steps_done) == ("idle", 0)


def test_a_length_is_kept_to_and_a_program_is_not_started_by_its_labels():
    run = painting.run()
    run.start(steps=6)
    assert settled(run) == ("waiting", 0)
    run.label(0, FIRST)
    assert settled(run) == ("idle", 6)
    run.label(1, SECOND)
    assert settled(run) == ("idle", 6)
    paint(run)
    assert settled(run) == ("resting", 26)


@pytest.mark.parametrize(("halt", "state"), [(nk.Run.pause, "paused"), (nk.Run.stop, "idle")])
@pytest.mark.parametrize("has_learnt", [False, True])
def test_no_label_starts_a_run_that_a_person_has_halted(halt, state, has_learnt):
    run = painting.run()
    run.start()
    if has_learnt:
        run.label(0, FIRST)
    _, step = settled(run)
    halt(run)
    run.label(1, SECOND)
    paint(run)
    assert settled(run) == (state, step)
    run.resume()
    assert settled(run) == ("resting", step + 20)


def test_a_correction_of_a_finished_run_is_learnt():
    run = with_masks()
    run.fit(progress=False)
    assert (run.state, run.steps_done) == ("idle", 10)
    image = small.pictures()[0]
    assert not run.predict(image).argmax(axis=-1).any()
    for _ in range(3):
        run.label(0, [(1, 40, [(12, 14)])])
        run.wait(20)
    assert (run.state, run.steps_done) == ("resting", 70)
    assert run.predict(image).argmax(axis=-1).mean() > 0.5
    rates = run.history["learning_rate/default"]
    np.testing.assert_allclose(rates[10:30], np.linspace(0.05, 0, 21)[:-1], rtol=1e-6)
    small.assert_same_run(run.replay(progress=False), run)


def test_the_planned_rate_of_a_correction_is_the_one_that_is_applied():
    run = with_masks()
    run.fit(progress=False)
    run.pause()
    run.label(0, [(1, 40, [(12, 14)])])
    panel = nk.SchedulePanel(run)
    planned = panel.shown.groups["default"].planned
    run.step(1)
    assert planned.values[0] == pytest.approx(run.history["learning_rate/default"][10])
    assert planned.values[0] > 0


def test_labels_change_no_schedule_that_has_time_for_them():
    run = with_masks()
    run.label(0, FIRST)
    run.fit(progress=False)
    np.testing.assert_allclose(run.history["learning_rate/default"], np.linspace(0.1, 0.01, 10))
    slow = painting.run(optimizer=nk.Adam(0.1, schedule=nk.ExpSchedule(9)))
    for strokes in FIRST, SECOND:
        slow.label(0, strokes)
        slow.step(5)
    assert slow.history["learning_rate/default"][-1] < 0.01


def test_the_loss_of_a_correction_is_no_explosion():
    run = painting.run(optimizer=nk.Adam(0.05))
    for value, steps in (0, 100), (1, 10):
        run.label(0, [(value, 40, [(12, 14)])])
        run.step(steps)
    view = view_of(run)
    assert recovery.explosion(run.history["loss"]) is not None
    assert recovery.plan_recovery(view.recipe.task, *view.snapshot()) is None


def test_a_frozen_group_stays_so_under_a_correction():
    run = with_masks()
    run.fit(progress=False)
    run.freeze()
    before = run.model
    run.label(0, FIRST)
    assert settled(run) == ("resting", 30)
    small.assert_same_weights(run, before)


def test_painting_starts_a_run_that_was_rewound_or_opened_again(tmp_path):
    run = painting.run(directory=tmp_path)
    paint(run)
    assert settled(run) == ("resting", 20)
    run.rewind(5)
    assert settled(run) == ("idle", 5)
    paint(run)
    assert settled(run) == ("resting", 25)
    run = painting.run(directory=tmp_path)
    paint(run)
    assert settled(run) == ("resting", 45)
    run.close()

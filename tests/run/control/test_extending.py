"""Training for longer than was planned."""

import math
import runpy

import numpy as np
import pytest
import torch

import nbkit as nk
from nbkit.optim.stretching import fitted_schedules, last_epoch
from nbkit.run import view_of
from tests.support import small


class Line(nk.Schedule):
    """Its length has a name of its own, and its formula gives complex numbers past that."""

    length: float = nk.argument(above=0)

    def get_learning_rate(self, learning_rate, epoch):
        return learning_rate * (1 - epoch / self.length) ** 1.01


class Restarts(nk.Schedule):
    def get_learning_rate(self, learning_rate, epoch):
        return learning_rate * (1 - math.cos(math.pi * epoch)) / 2


def cosine_run(**arguments):
    """Return a run whose schedule ends at step 20."""
    return small.run(nk.Adam(2e-3, schedule=nk.CosineSchedule(4)), **arguments)


def target(run):
    return view_of(run).status.target


@pytest.mark.parametrize(
    "of_length",
    [
        nk.CosineSchedule,
        nk.OneCycleSchedule,
        lambda n: nk.PolySchedule(n, 1),
        lambda n: nk.PolySchedule(n, 6),
        lambda n: nk.WarmupSchedule(n / 4, nk.CosineSchedule(3 * n / 4)),
        lambda n: nk.PiecewiseSchedule([(0, 0), (n / 2, 1), (n, 0)]),
        lambda n: nk.StepSchedule([n / 2, n], [1e-3, 0]),
        lambda n: nk.DefaultSchedule([n], 0),
        lambda n: nk.PowerSchedule(n / 5, 0.125),
    ],
    ids=lambda of_length: repr(of_length(8)),
)
def test_a_schedule_becomes_the_one_that_the_longer_run_would_have_had(of_length):
    for first, more in np.random.default_rng(0).integers(1, 2000, (4, 2)).tolist():
        optimizer = nk.SGD(0.1, schedule=of_length(first))
        assert last_epoch(optimizer) == pytest.approx(first)
        fitted = fitted_schedules({"all": optimizer}, first, first + more)
        assert fitted == {"all": {"schedule": of_length(first + more)}}


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        nk.WarmupSchedule(1),
        nk.ExpSchedule(0.5),
        nk.PowerSchedule(5, 0.5),
        nk.DefaultSchedule([3, 6, 9], 0.1),
        nk.PiecewiseSchedule([(0, 1), (10, 0.1)]),
        nk.CosineSchedule(15),
        Restarts(),
    ],
    ids=repr,
)
def test_a_schedule_that_lasts_is_left_alone(schedule):
    assert fitted_schedules({"all": nk.SGD(0.1, schedule=schedule)}, 10, 15) == {}


def test_a_users_schedule_and_a_momentum_schedule_are_stretched_together():
    def planned(n):
        momentum = nk.PiecewiseSchedule([(0, 1), (0.3 * n, 0.8), (n, 1)])
        return nk.Adam(0.1, schedule=Line(n), momentum_schedule=momentum)

    fitted = nk.Adam(0.1, **fitted_schedules({"all": planned(10)}, 10, 15)["all"])
    assert fitted.momentum_schedule == planned(15).momentum_schedule
    for epoch in np.linspace(10, 15, 21).tolist():
        assert fitted.rate(epoch) == pytest.approx(planned(15).rate(epoch), abs=1e-4)


def test_each_group_keeps_its_share_of_the_run():
    ends = {"early": 5, "with the run": 10, "later": 12, "much later": 100}
    groups = {name: nk.SGD(0.1, schedule=nk.CosineSchedule(end)) for name, end in ends.items()}
    fitted = fitted_schedules(groups | {"constant": nk.SGD(0.1)}, 10, 20)
    lengths = {name: new["schedule"].total_epochs for name, new in fitted.items()}
    assert lengths == {"early": 10, "with the run": 20, "later": 20}
    overrun = fitted_schedules({"early": groups["early"]}, 30, 40)
    assert overrun["early"]["schedule"] == nk.CosineSchedule(40)


def test_an_extension_is_rewound_replayed_saved_and_scripted(tmp_path):
    schedules = {"schedule": nk.CosineSchedule(4), "momentum_schedule": nk.PolySchedule(8, 1)}
    run = small.run({"default": nk.SGD(0.05, 0.9, **schedules), "Conv": nk.Adam(2e-3)})
    run.fit(steps=20, progress=False)
    run.extend(epochs=2)
    assert (run.state, target(run), str(run.edits[0])) == ("paused", 30, "extend(steps=10)")
    run.save(tmp_path / "run.nbkit")
    loaded = nk.Run.load(tmp_path / "run.nbkit", small.crops())
    for each in run, loaded:
        each.fit(progress=False)
    expected = 0.025 * (1 + np.cos(np.pi * np.arange(20, 30) / 30))
    np.testing.assert_allclose(run.history["learning_rate/default"][20:], expected, 1e-6)
    small.assert_same_run(loaded, run)
    small.assert_same_run(run.replay(progress=False), run)
    run.to_script(tmp_path / "repeat.py")
    small.assert_same_weights(runpy.run_path(tmp_path / "repeat.py")["run"], run)
    assert (target(run.fork(25)), target(run.fork(15))) == (30, 20)
    loaded.rewind(15)
    assert (target(loaded), loaded.optimizers["default"].schedule) == (20, nk.CosineSchedule(4))


def test_a_run_is_extended_while_it_trains():
    run = cosine_run(callbacks=[nk.every(5, lambda moment: moment.step == 5 and run.extend(10))])
    run.fit(steps=20, progress=False)
    assert (run.steps_done, run.optimizers["default"].schedule) == (30, nk.CosineSchedule(6))


def test_a_pytorch_optimizer_keeps_its_state():
    def made():
        torch.manual_seed(0)
        optimizer = nk.TorchOptimizer(torch.optim.NAdam, 1e-2, schedule=nk.CosineSchedule(1))
        run = nk.Run(torch.nn.Conv2d(3, 3, 1), small.crops(), optimizer)
        run.fit(steps=5, progress=False)
        return run

    run, by_hand = made(), made()
    run.extend(5)
    run.fit(progress=False)
    by_hand.set(schedule=nk.CosineSchedule(2))
    by_hand.fit(steps=5, progress=False)
    np.testing.assert_array_equal(run.history["loss"], by_hand.history["loss"])


def test_early_stopping_is_patient_again(tmp_path):
    options = {"validation": small.held_out(), "validate_every": 2, "directory": tmp_path}

    def made(patience):
        return small.run(nk.SGD(1e-9), callbacks=[nk.early_stopping(patience=patience)], **options)

    run = made(3)
    run.fit(steps=4, progress=False)
    run.extend(100)
    run.fit(progress=False)
    assert run.steps_done == 10
    run.extend(4)
    run.close()
    again = made(3)
    assert (again.state, target(again)) == ("paused", 14)
    again.rewind(10)
    assert target(again) == 104


@pytest.mark.parametrize(("amount", "expected"), [({}, 20), ({"epochs": 2}, 10)])
def test_a_longer_schedule_moves_only_an_end_that_nobody_gave(amount, expected):
    def lengthen(moment):
        moment.set(schedule=nk.CosineSchedule(4))

    run = small.run(nk.Adam(schedule=nk.CosineSchedule(2)), callbacks=[nk.every(10, lengthen)])
    run.start(**amount)
    run.wait()
    assert run.steps_done == expected


def test_start_ends_with_the_schedule_and_keeps_the_target():
    run = cosine_run()
    run.start()
    run.wait(20)
    assert (run.steps_done, run.state) == (20, "idle")
    with pytest.warns(UserWarning, match=r"ended at step 20.*run\.extend"):
        run.start()
    assert (run.steps_done, run.state) == (20, "idle")
    with pytest.raises(ValueError, match="first call extend"):
        run.fit()
    run.rewind(5)
    assert target(run) == 20


@pytest.mark.parametrize("schedule", [nk.ExpSchedule(0.5), nk.PowerSchedule(1, 0.5)], ids=repr)
def test_a_decay_gives_start_no_far_target(schedule):
    with small.run(nk.Adam(schedule=schedule)) as run:
        run.start()
        assert (run.state, view_of(run).status.end) == ("running", None)


def test_fit_warns_past_a_cycle_that_ends_just_above_zero():
    run = small.run(nk.Adam(schedule=nk.OneCycleSchedule(1)))
    run.fit(epochs=1, progress=False)
    with pytest.warns(UserWarning, match=r"almost zero.*run\.extend"):
        run.fit(epochs=1, progress=False)


def test_running_the_cell_again_does_not_extend_again(tmp_path, capsys):
    def cell():
        run = cosine_run(directory=tmp_path)
        run.fit(steps=20, progress=False)
        for _ in range(2):
            run.reset()
            run.extend(steps=5)
            run.fit(progress=False)
        return run

    first, second = cell(), cell()
    small.assert_same_run(second, first)
    assert "has had this extension" in capsys.readouterr().out
    second.extend(steps=5)
    assert target(second) == 35


@pytest.mark.parametrize("arguments", [{}, {"steps": 0}, {"steps": 1, "epochs": 1}, {"steps": -1}])
def test_a_length_that_is_none_is_refused(arguments):
    run = cosine_run()
    with pytest.raises(ValueError, match="steps"):
        run.extend(**arguments)
    assert run.edits == []

import json

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import nbkit as nk

VALUES = [
    (nk.DefaultSchedule(), {0: 2, 99: 2}),
    (nk.DefaultSchedule([1, 3], 0.5), {0.99: 2, 1: 1, 2.5: 1, 3: 0.5, 99: 0.5}),
    (nk.StepSchedule([1, 3], [0.6, 0.2]), {0.99: 2, 1: 0.6, 3: 0.2, 99: 0.2}),
    (nk.PowerSchedule(2, 0.5), {1.99: 2, 2: 1, 5: 0.5}),
    (nk.ExpSchedule(0.5), {0: 2, 1: 4 / 3, 6: 0.5}),
    (nk.PolySchedule(4, 0.5), {0: 2, 3: 1, 4: 0, 99: 0}),
    (nk.CosineSchedule(6), {0: 2, 2: 1.5, 6: 0, 7: 0}),
    (nk.OneCycleSchedule(10), {0: 0.08, 3: 2, 10: 8e-6, 99: 8e-6}),
    (nk.WarmupSchedule(2, nk.PolySchedule(4, 1)), {0: 0, 0.5: 0.5, 2: 2, 4: 1, 99: 0}),
    (nk.WarmupSchedule(0, None), {0: 2}),
    (nk.PiecewiseSchedule([(1, 1), (3, 0), (3, 2)]), {0: 2, 1.5: 1.5, 3: 4, 99: 4}),
]


@pytest.mark.parametrize(("schedule", "values"), VALUES, ids=repr)
def test_values_and_round_trips(schedule, values):
    for copy in schedule, nk.to_schedule(json.loads(json.dumps(schedule.config()))):
        assert {e: copy.get_learning_rate(2.0, e) for e in values} == pytest.approx(values)
    assert eval(repr(schedule), vars(nk)) == schedule


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (nk.CosineSchedule(100), lambda o: lr_scheduler.CosineAnnealingLR(o, 100)),
        (nk.PolySchedule(100, 2), lambda o: lr_scheduler.PolynomialLR(o, 100, 2)),
        (nk.PowerSchedule(7, 0.5), lambda o: lr_scheduler.StepLR(o, 7, 0.5)),
        (nk.DefaultSchedule([9, 40], 0.1), lambda o: lr_scheduler.MultiStepLR(o, [9, 40], 0.1)),
        # PyTorch counts its phases to their last step, which these arguments undo.
        (
            nk.OneCycleSchedule(100),
            lambda o: lr_scheduler.OneCycleLR(o, 1, 101, pct_start=31 / 101),
        ),
    ],
)
def test_curves_match_pytorch(schedule, peer):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0, 0.9)
    scheduler, rates = peer(optimizer), []
    for _ in range(100):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    ours = [schedule.get_learning_rate(1.0, step) for step in range(100)]
    np.testing.assert_allclose(ours, rates, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.CosineSchedule(0), "total_epochs must be above 0"),
        (lambda: nk.StepSchedule([1, 2], [0.1]), "2 epochs but change has 1"),
        (lambda: nk.StepSchedule([2, 1], [0.1, 0.2]), "rising order"),
        (lambda: nk.StepSchedule([1], [-0.1]), "at least 0"),
        (lambda: nk.PiecewiseSchedule([1, 2]), r"\(epoch, factor\) pairs"),
        (lambda: nk.to_schedule({"type": "CosinSchedule"}), "Did you mean 'CosineSchedule'"),
        (lambda: nk.to_schedule(0.5), "must be an nbkit schedule"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()

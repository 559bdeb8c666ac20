"""Validation and frozen statistics on workers."""

import numpy as np
import pytest

import nbkit as nk
from tests.support import classes, small


@pytest.mark.slow
def test_ranks_validate_on_every_sample_and_hold_frozen_statistics(sessions):
    x = np.random.default_rng(0).standard_normal((1100, 3)).astype("f")
    data, held_out = (nk.Arrays(part, 2 * part, batch_size=16) for part in (x[:64], x[64:]))
    model = nk.Sequential(nk.BatchNorm(), nk.Dense(3))
    optimizer = {"0": nk.Adam(), "default": nk.Adam(0.1)}
    run = nk.Run(model, data, optimizer, validation=held_out, on=sessions(2))
    run.fit(steps=3, progress=False)
    run.freeze("0")
    run.fit(steps=3, progress=False)
    assert run.model.state_dict()["0.num_batches_tracked"] == 3
    error = np.square(run.model(x[64:]) - 2 * x[64:]).mean()
    assert run.history["validation/loss"][-1] == pytest.approx(error, rel=1e-5)


@pytest.mark.slow
def test_metrics_and_the_monitor_go_to_a_worker(session):
    from tests.run.scoring.test_metrics import classifier

    runs = [classifier(monitor="validation/kappa", **on) for on in ({}, {"on": session})]
    for run in runs:
        run.fit(steps=20)
        run.rewind(15)
    small.assert_same_run(*runs)
    assert runs[0].best.step == runs[1].best.step


@pytest.mark.slow
def test_a_folder_of_classes_trains_on_workers(sessions, tmp_path):
    folder, options = classes.write(tmp_path), {"size": 12, "batch_size": 8, "steps": 10}
    here, there, shared = (
        nk.preset("classify", folder, **options, on=on) for on in (None, *sessions(1), sessions(2))
    )
    for run in here, there, shared:
        run.fit()
    small.assert_same_run(here, there)
    np.testing.assert_allclose(shared.history["loss"], here.history["loss"], rtol=1e-3)

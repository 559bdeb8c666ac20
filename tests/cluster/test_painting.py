"""A run on workers is painted on as one in this process is."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.io import label_file
from tests.support import painting, small
from tests.support.painting import FIRST, SECOND, THIRD, labels


def painted(run):
    run.start(steps=6)
    run.wait(60)
    assert run.state == "waiting"
    run.label(0, FIRST)
    run.wait(60)
    run.label(1, SECOND)
    run.label(2, THIRD)
    run.step(4)
    run.undo_label()
    run.rewind(3)
    run.step(4)
    return run


def test_labels_on_a_worker_are_learnt_rewound_and_saved_here(session, tmp_path):
    run, local = painted(painting.run(on=session, directory=tmp_path)), painted(painting.run())
    small.assert_same_run(run, local)
    assert [line.image for line in label_file.read(tmp_path)] == ["image 0", "image 1"]
    run.close()
    run.save_labels(tmp_path / "masks")
    local.save_labels(tmp_path / "masks")
    (tmp_path / "run.nbkit").unlink()
    with painting.run(on=session, directory=tmp_path) as again:
        assert labels(again) == labels(local)


def test_a_shared_batch_learns_the_same_labels(sessions):
    shared, alone = painted(painting.run(on=sessions(2))), painted(painting.run())
    np.testing.assert_allclose(shared.history["loss"], alone.history["loss"], rtol=1e-4)


@pytest.mark.slow
def test_a_run_that_has_given_up_its_worker_still_wakes_unless_it_is_paused(session):
    run = painting.run(on=session)
    run.start()
    view_of(run).driver.suspend()
    assert run.state == "waiting"
    run.pause()
    run.label(0, FIRST)
    assert (run.state, run.steps_done) == ("paused", 0)
    run.resume()
    run.wait(60)
    view_of(run).driver.suspend()
    assert run.state == "resting"
    step = run.steps_done
    run.label(1, SECOND)
    run.wait(60)
    assert (run.state, run.steps_done) == ("resting", 2 * step)


@pytest.mark.slow
def test_labels_outlive_a_worker(farm):
    farm.add("one", "two")
    with nk.connect(farm.address) as cluster:
        run = painting.run(on=cluster.session("a", "one"), callbacks=[small.slowly(0.002)])
        run.start()
        run.label(0, FIRST)
        run.label(1, SECOND)
        farm.kill("one")
        with pytest.warns(UserWarning, match="stopped answering|goes on from"):
            run.wait(90)
        assert (run.state, len(labels(run))) == ("resting", 2)
        small.assert_same_run(run.replay(progress=False), run)

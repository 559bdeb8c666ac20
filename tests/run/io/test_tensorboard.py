import io
import shutil

import numpy as np
import pytest
from PIL import Image

import nbkit as nk
from nbkit.run.state import logged_images
from tests.support import events, small

PICTURE = small.pictures(1)[0]


def log(moment):
    moment.log("epoch", moment.epoch)
    moment.log_image("picture", PICTURE)


def logging_run(folder, **options):
    callbacks = [nk.TensorBoard(folder), nk.every(4, log)]
    return small.run(validation=small.held_out(), validate_every=4, callbacks=callbacks, **options)


def folders(root):
    return sorted({str(path.parent.relative_to(root)) for path in root.rglob("*tfevents*")})


def test_tensorboard_reads_the_history_the_images_and_the_edits(tmp_path):
    run, alone = logging_run(tmp_path), small.run()
    for each in run, alone:
        each.step(6)
        each.set(learning_rate=0.01)
        each.reset()
        each.fit(steps=5, progress=False)
        each.freeze()
    small.assert_same_weights(run, alone)
    events.assert_has_history(tmp_path, run)
    read = events.read(tmp_path)
    assert events.texts(read) == {6: ["set(learning_rate=0.01)", "reset()"], 11: ["freeze()"]}
    png = read.Tensors("picture")[0].tensor_proto.string_val[2]
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), PICTURE)


def test_a_rewind_takes_back_its_steps_and_is_listed(tmp_path):
    run = logging_run(tmp_path)
    run.step(10)
    run.set(learning_rate=0.5)
    run.step(4)
    run.rewind(8)
    events.assert_has_history(tmp_path, run)
    assert events.texts(events.read(tmp_path)) == {8: ["rewind(8), from step 14"]}
    run.set(learning_rate=1e-4)
    run.step(5)
    events.assert_has_history(tmp_path, run)
    assert events.texts(events.read(tmp_path)) == {
        8: ["rewind(8), from step 14", "set(learning_rate=0.0001)"]
    }


@pytest.mark.parametrize("seed", range(3))
def test_the_files_follow_any_steering(seed, tmp_path):
    rng, run = np.random.default_rng(seed), logging_run(tmp_path)
    run.step(5)
    for action in rng.integers(0, 4, 14):
        if action == 0:
            run.rewind(int(rng.integers(1, run.steps_done + 1)))
        elif action == 1:
            run.set(rate_scale=float(rng.random()))
        elif action == 2:
            run._view.driver.suspend()
        else:
            run.step(int(rng.integers(1, 9)))
    run.step(1)
    events.assert_has_history(tmp_path, run)
    read = events.read(tmp_path)
    lines = [(step, line) for step, each in events.texts(read).items() for line in each]
    assert [pair for pair in lines if "rewind" not in pair[1]] == [
        (edit.step, str(edit)) for edit in run.edits
    ]
    assert folders(tmp_path) == ["."]


def test_other_runs_get_subfolders_once_they_train(tmp_path):
    run = logging_run(tmp_path)
    run.step(9)
    run.rewind(6)
    assert run.branches[0].steps_done == 9
    forks = run.fork(5), run.fork(name="../slow"), logging_run(tmp_path), logging_run(tmp_path)
    assert folders(tmp_path) == ["."]
    names = ["fork at 5", "_slow", "main", "main (2)"]
    for fork, name in zip(forks, names, strict=True):
        fork.step(5)
        events.assert_has_history(tmp_path / name, fork)
    events.assert_has_history(tmp_path, run)
    assert folders(tmp_path) == sorted([".", *names])


def test_a_run_goes_on_in_its_own_files_from_the_step_that_was_saved(tmp_path):
    with logging_run(tmp_path / "logs", directory=tmp_path / "run") as run:
        run.step(6)
        shutil.copy(tmp_path / "run/run.nbkit", tmp_path / "earlier")
        run.step(7)
    shutil.copy(tmp_path / "earlier", tmp_path / "run/run.nbkit")  # As after a crash.
    again = logging_run(tmp_path / "logs", directory=tmp_path / "run")
    again.set(learning_rate=0.01)
    again.step(3)
    assert (again.steps_done, folders(tmp_path / "logs")) == (9, ["."])
    events.assert_has_history(tmp_path / "logs", again)


def test_tensorboard_keeps_the_images_that_the_run_thins_out(tmp_path, monkeypatch):
    monkeypatch.setattr(logged_images, "MOST", 2)
    run = logging_run(tmp_path)
    run.step(16)
    assert len(run.images["picture"]) == 2
    assert [event.step for event in events.read(tmp_path).Tensors("picture")] == [4, 8, 12, 16]


def test_a_folder_that_cannot_be_written_costs_one_warning_and_no_step(tmp_path):
    run = logging_run(folder := tmp_path / "logs")
    run.step(5)
    folder.rename(tmp_path / "aside")
    folder.touch()
    with pytest.warns(UserWarning, match="Could not write TensorBoard's files") as caught:
        run.step(9)
    assert (len(caught), run.steps_done) == (1, 14)
    with pytest.raises(NotADirectoryError, match="logs is a file"):
        nk.TensorBoard(folder)
    folder.unlink()
    (tmp_path / "aside").rename(folder)
    run.step(1)
    events.assert_has_history(folder, run)

"""Labels are edits: they are logged, rewound, forked, replayed, saved and scripted."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import nbkit as nk
from nbkit.images.strokes import Labelling
from nbkit.run import view_of
from nbkit.run.control import commands
from nbkit.run.engine.overrides import Overrides
from nbkit.run.state import label_edits
from tests.support import painting, small
from tests.support.painting import FIRST, SECOND, THIRD, labels

FILES = Path(__file__).parents[2] / "files"


def painted(**arguments):
    run = painting.run(**arguments)
    run.label(0, FIRST)
    run.step(4)
    run.label("image 1", SECOND)
    run.set(rate_scale=0.5)
    run.step(4)
    run.undo_label()
    run.label(2, THIRD)
    run.undo_label()
    run.step(2)
    run.redo_label()
    run.step(2)
    return run


def test_labels_are_logged_briefly(tmp_path):
    run = painted()
    assert labels(run) == [("image 0", FIRST), ("image 2", THIRD)]
    assert [(edit.step, str(edit)) for edit in run.edits[:2]] == [
        (0, "label('image 0', 2 strokes)"),
        (4, "label('image 1', 2 strokes)"),
    ]
    assert repr(run.edits[-3]) == "Edit(step=8, label('image 2', 1 stroke))"
    run.report(tmp_path / "report.html")
    assert "4 changes to the labels, until step 10" in (tmp_path / "report.html").read_text()


def test_a_painted_run_is_replayed_loaded_and_scripted_bit_for_bit(tmp_path):
    run = painted()
    small.assert_same_run(run.replay(progress=False), run)
    run.to_script(tmp_path / "script.py")
    small.assert_same_run(runpy.run_path(str(tmp_path / "script.py"))["run"], run)
    run.save(tmp_path / "run.nbkit")
    loaded = nk.Run.load(tmp_path / "run.nbkit", painting.crops())
    assert loaded.edits == run.edits
    for each in loaded, run:
        each.undo_label()
        each.step(3)
    small.assert_same_run(loaded, run)


@pytest.mark.parametrize("part", ["images", "strip", "volumes"])
def test_a_script_paints_on_the_same_pixels_of_arrays(part, tmp_path):
    images = nk.get_images(small.pictures())
    pairs = images.with_targets(nk.get_images([np.eye(24, 28)] * 4, "labels"))
    if part == "images":
        data = painting.crops(pairs[[3, 1]], unlabelled=images[[0]])
        run = painting.run(data, validation=pairs[[2]])
    elif part == "strip":
        run = painting.run(painting.crops(pairs.region((9, 24))), validation=pairs.region((0, 9)))
    else:
        stacks = nk.get_images([small.stack((3, 24, 28), seed=seed) for seed in range(2)], "auto")
        run = painting.run(nk.Crops(stacks, (2, 8, 8), 2, classes=[0, 1], sampling="labels"))
    for index in 3, 0:
        run.label(index, FIRST)
        run.fit(steps=3, progress=False)
    run.to_script(tmp_path / "script.py")
    small.assert_same_run(runpy.run_path(str(tmp_path / "script.py"))["run"], run)


def test_strokes_on_a_held_out_image_are_kept_and_start_no_training():
    pairs = nk.get_images(small.pictures()).with_targets(
        nk.get_images([np.eye(24, 28)] * 4, "labels")
    )
    run = painting.run(painting.crops(pairs[:3]), validation=pairs[3:])
    with pytest.warns(UserWarning, match="image 3 is held out .* kept but not learnt from"):
        run.label(3, FIRST)
    view_of(run).call(commands.Paint(label_edits.Label(3, SECOND)))
    run.wait(20)
    assert (run.steps_done, len(labels(run))) == (0, 2)


def test_a_stored_run_with_labels_opens():
    loaded = nk.Run.load(FILES / "version-4-labels.nbkit", painting.crops())
    assert labels(loaded) == [("image 0", FIRST), ("image 2", THIRD)]
    assert loaded.edits == painted().edits


def test_a_rewind_keeps_the_labels_unless_it_is_told_not_to():
    run, plain = painted(), painting.run()
    run.rewind(2)
    assert labels(run) == [("image 0", FIRST), ("image 2", THIRD)]
    assert run.optimizers["default"].rate_scale == 1
    plain.label(0, FIRST)
    plain.step(2)
    plain.label(2, THIRD)
    for each in run, plain:
        each.step(3)
    small.assert_same_weights(run, plain)
    small.assert_same_run(run.replay(progress=False), run)
    run.rewind(2, keep_labels=False)
    assert labels(run) == [("image 0", FIRST)]
    assert labels(run.branches[-1]) == labels(plain)


def test_a_fork_has_the_labels_of_its_step_or_all():
    run = painted()
    assert labels(run.fork(6)) == [("image 0", FIRST), ("image 1", SECOND)]
    assert labels(run.fork(0, keep_labels=True)) == labels(run.fork()) == labels(run)


@pytest.mark.parametrize("seed", range(4))
def test_any_series_of_labels_undos_and_rewinds_replays(seed, tmp_path):
    rng, run = np.random.default_rng(seed), painting.run(directory=tmp_path)
    done, undone = [], []
    for action in rng.integers(6, size=25):
        if action < 2 or not done:
            name, strokes = f"image {rng.integers(4)}", painting.random_strokes(rng, (24, 28))
            run.label(name, strokes)
            done, undone = [*done, (name, strokes)], []
        elif action == 2:
            run.undo_label()
            undone.append(done.pop())
        elif action == 3 and undone:
            run.redo_label()
            done.append(undone.pop())
        elif action == 4:
            run.rewind(rng.integers(run.steps_done + 1))
        else:
            run.step(2)
        assert labels(run) == done
    small.assert_same_run(run.replay(progress=False), run)
    run.close()
    (tmp_path / "run.nbkit").unlink()
    with painting.run(directory=tmp_path) as again:
        assert labels(again) == done


def test_many_labels_at_one_step_change_the_data_once(monkeypatch):
    run, made, data = painting.run(), [], Overrides.data
    monkeypatch.setattr(Overrides, "data", lambda *given: made.append(1) or data(*given))
    wanted = [Labelling(0, "image 0", [(n % 2, 1, [(n % 24, 3)])]) for n in range(300)]
    view_of(run).call(commands.EditLabels(tuple(label_edits.relabelling([], wanted))))
    run.step(2)
    run.replay(progress=False)
    run.rewind(0)
    assert len(labels(run)) == 300
    assert len(made) < 8


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.label("imag 1", FIRST), "label: .*Did you mean 'image 1'"),
        (lambda run: run.label(4, FIRST), "label: 4 is not among"),
        (lambda run: run.label(0, [*FIRST, (2, 1, [(1, 1)])]), r"label: strokes\[2\]'s value"),
        (lambda run: run.undo_label(), "no label to undo"),
        (lambda run: run.redo_label(), "no label to redo"),
    ],
)
def test_a_refused_label_changes_nothing(call, words):
    run = painting.run()
    with pytest.raises(ValueError, match=words):
        call(run)
    assert not run.edits


def test_only_a_run_with_classes_takes_labels():
    with pytest.raises(ValueError, match=r"sorts pixels into classes.*preset\('segment'"):
        small.run().label(0, FIRST)


def test_a_pytorch_module_is_scored_on_the_painted_pixels_and_replayed():
    module = torch.nn.Conv2d(3, 2, 1)
    torch.nn.init.zeros_(module.weight)
    module.bias.data = torch.tensor([0.2, 0.8]).log()
    run = nk.Run(module, painting.crops(), nk.Adam(1e-2), loss=torch.nn.CrossEntropyLoss())
    run.label(0, painting.FIRST[1:])
    run.step(4)
    assert run.history["loss"][0] == pytest.approx(-np.log(0.8))
    run.label(1, painting.THIRD)
    run.rewind(2)
    run.step(4)
    assert len(painting.labels(run)) == 2
    small.assert_same_weights(run.replay(progress=False), run)

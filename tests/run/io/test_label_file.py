"""Painted labels are never lost."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image

import nbkit as nk
from nbkit.run.io import fingerprints, label_file
from tests.support import painting, small
from tests.support.painting import FIRST, SECOND, THIRD, labels

TESTS = Path(__file__).parents[2]
BOTH = [("image 0", FIRST), ("image 1", SECOND)]


@pytest.fixture(autouse=True)
def no_other_runs():
    earlier = nk.runs()
    yield
    for run in nk.runs():
        if run not in earlier:
            run.close()


def saved(directory, data=None):
    with painting.run(data, directory=directory) as run:
        run.label(0, FIRST)
        run.step(3)
        run.label(1, SECOND)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


KILLED = """
import os, signal, sys
from tests.support.painting import *
made = run(directory=sys.argv[1])
made.label(0, FIRST)
made.step(3)
made.start(steps=10**9)
made.label(2, THIRD)
made.undo_label()
made.label(1, SECOND)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_labels_survive_a_kill_that_the_checkpoint_does_not(tmp_path):
    ended = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=TESTS.parent, timeout=120)
    assert ended.returncode == -signal.SIGKILL
    copy = shutil.copy(tmp_path / "run.nbkit", tmp_path / "copy.nbkit")
    assert labels(nk.Run.load(copy, painting.crops())) == BOTH[:1]
    assert labels(nk.Run.load(tmp_path, painting.crops())) == BOTH
    run = painting.run(directory=tmp_path)
    assert (run.steps_done, labels(run)) == (3, BOTH)
    run.step(2)
    small.assert_same_run(run.replay(progress=False), run)


@pytest.mark.parametrize("cut", [1, 2, 40, -1])
def test_a_write_that_was_cut_short_loses_only_itself(tmp_path, cut):
    saved(tmp_path)
    (tmp_path / "run.nbkit").unlink()
    path = tmp_path / label_file.NAME
    whole = path.read_bytes()
    path.write_bytes(whole + whole[whole.rindex(b"\n") :].replace(b'"id":1', b'"id":2')[:cut])
    with painting.run(directory=tmp_path) as run:
        assert labels(run) == BOTH
        run.label(2, THIRD)
    assert [line.image for line in label_file.read(tmp_path)] == ["image 0", "image 1", "image 2"]
    assert len(labels(painting.run(directory=tmp_path))) == 3


def test_the_checkpoint_makes_up_for_a_damaged_or_missing_file(tmp_path):
    saved(tmp_path)
    path = tmp_path / label_file.NAME
    path.write_bytes(path.read_bytes().replace(b'"id":0', b"\0\xff"))
    with pytest.warns(UserWarning, match="Line 2 of .* is damaged"):
        run = painting.run(directory=tmp_path)
    assert labels(run) == BOTH
    run.close()
    path.unlink()
    assert labels(painting.run(directory=tmp_path)) == BOTH
    assert len(label_file.read(tmp_path)) == 2


def test_a_lost_line_is_made_up_for_though_another_image_has_its_strokes(tmp_path):
    with painting.run(directory=tmp_path) as run:
        run.label(0, FIRST)
        run.label(1, FIRST)
    path = tmp_path / label_file.NAME
    path.write_bytes(path.read_bytes()[:-5])
    assert labels(painting.run(directory=tmp_path)) == [("image 0", FIRST), ("image 1", FIRST)]


def test_what_was_undone_or_rewound_stays_so_beside_an_older_checkpoint(tmp_path):
    saved(tmp_path)
    older = (tmp_path / "run.nbkit").read_bytes()
    with painting.run(directory=tmp_path) as run:
        run.rewind(1, keep_labels=False)
        run.label(2, THIRD)
    (tmp_path / "run.nbkit").write_bytes(older)
    assert labels(painting.run(directory=tmp_path)) == [BOTH[0], ("image 2", THIRD)]


def test_a_cell_that_is_run_again_does_not_paint_over_later_work(tmp_path):
    def cell():
        run = painting.run(directory=tmp_path)
        run.label(0, FIRST)
        run.label(0, THIRD)
        run.undo_label()
        run.fit(steps=3, progress=False)
        return run

    cell().label(1, SECOND)
    run = cell()
    assert (run.steps_done, labels(run)) == (3, BOTH)
    run.label(0, FIRST)
    assert labels(run) == [*BOTH, BOTH[0]]


def test_a_label_that_a_rewind_took_away_is_not_skipped_as_a_repeat(tmp_path):
    saved(tmp_path)
    run = painting.run(directory=tmp_path)
    run.rewind(1, keep_labels=False)
    for name, strokes in BOTH:
        run.label(name, strokes)
    assert labels(run) == BOTH


def test_an_undo_that_is_skipped_as_a_repeat_says_so(tmp_path, capsys):
    with painting.run(directory=tmp_path) as run:
        run.label(0, FIRST)
        run.undo_label()
        run.label(1, SECOND)
    run = painting.run(directory=tmp_path)
    run.label(0, FIRST)
    run.undo_label()
    assert "has had undo_label() already" in capsys.readouterr().out
    assert labels(run) == BOTH[1:]


@pytest.mark.parametrize(
    "changes",
    [
        {"width": 5},
        {"names": ("background", "cell", "dirt")},
        {"images": small.pictures(1, seed=1) + small.pictures()},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_another_run_takes_the_labels_and_the_earlier_one_is_kept(tmp_path, capsys, changes):
    saved(tmp_path)
    with painting.run(directory=tmp_path) as run:
        run.rewind(2)
    arguments = dict(changes)
    width = arguments.pop("width", 4)
    run = painting.run(painting.crops(**arguments), width=width, directory=tmp_path)
    assert (run.steps_done, [strokes for _, strokes in labels(run)]) == (0, [FIRST, SECOND])
    assert f"That run is now in {tmp_path / 'earlier-1'}" in capsys.readouterr().out
    earlier = nk.Run.load(tmp_path / "earlier-1", painting.crops())
    assert (earlier.steps_done, earlier.branches[0].steps_done, run.branches) == (2, 3, [])


def test_another_run_says_where_the_labels_of_a_fork_are(tmp_path, capsys):
    saved(tmp_path)
    with painting.run(directory=tmp_path) as run:
        run.fork(directory=tmp_path / "forks" / "alike").close()
        with run.fork(directory=tmp_path / "forks" / "more") as fork:
            fork.label(2, THIRD)
    assert labels(painting.run(width=5, directory=tmp_path)) == BOTH
    said, folder = capsys.readouterr().out, tmp_path / "earlier-1" / "forks" / "more"
    assert (str(folder) in said, "alike" in said) == (True, False)
    assert labels(painting.run(width=5, directory=folder)) == [*BOTH, ("image 2", THIRD)]


def test_a_preset_of_another_size_takes_the_labels(tmp_path):
    arguments = {"classes": ["background", "cell"], "directory": tmp_path}
    nk.preset("segment", small.pictures(), **arguments).label(0, FIRST)
    run = nk.preset("segment", small.pictures(), model_size="large", **arguments)
    assert labels(run) == BOTH[:1]


def test_corrections_of_masks_outlast_naming_the_classes_and_adding_one(tmp_path):
    masks = [(image[..., 0] > 127).astype(np.uint8) for image in small.pictures()]
    arguments = {"targets": masks, "directory": tmp_path, "validation": None, "size": 8}
    nk.preset("segment", small.pictures(), **arguments).label(0, FIRST)
    for _ in range(2):
        run = nk.preset("segment", small.pictures(), classes=["dark", "light", "dirt"], **arguments)
        assert (run.classes, labels(run)) == (["dark", "light", "dirt"], BOTH[:1])
        run.set(rate_scale=0.5)  # So that it has a checkpoint.


def test_labels_follow_their_classes_names_and_their_images_pixels(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for name, pixels in zip("abcd", small.pictures(), strict=True):
        Image.fromarray(pixels).save(folder / f"{name}.png")
    saved(tmp_path / "run", painting.crops(folder))
    (folder / "a.png").rename(folder / "z.png")
    with painting.run(painting.crops(folder), directory=tmp_path / "run") as run:
        assert labels(run) == [("z.png", FIRST), ("b.png", SECOND)]
    run = painting.run(painting.crops(folder, ("cell", "background")), directory=tmp_path / "run")
    assert [value for value, *_ in labels(run)[0][1]] == [1, 0]


def test_labels_do_not_move_between_images_that_are_blank_in_the_middle(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "MIDDLE", 8)
    (folder := tmp_path / "images").mkdir()
    for name, pixels in zip("abcd", small.pictures(), strict=True):
        pixels = pixels.copy()
        pixels[4:-4, 4:-4] *= name in "bd"
        Image.fromarray(pixels).save(folder / f"{name}.png")
    saved(tmp_path / "run", painting.crops(folder))
    (folder / "a.png").unlink()
    with pytest.warns(UserWarning, match="'a.png' is gone"):
        run = painting.run(painting.crops(folder), directory=tmp_path / "run")
    assert labels(run) == [("b.png", SECOND)]


def test_labels_that_do_not_fit_wait_in_the_file(tmp_path):
    saved(tmp_path)
    images = small.pictures()
    images[0] = images[0][::-1]
    with pytest.warns(UserWarning, match="1 of the 2 labels .* 'image 0' is gone or has changed"):
        run = painting.run(painting.crops(images), directory=tmp_path)
    assert labels(run) == BOTH[1:]
    run.label(2, THIRD)
    assert labels(painting.run(directory=tmp_path)) == [*BOTH, ("image 2", THIRD)]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda **given: painting.run(painting.crops(names=("a", "b")), **given), "no class"),
        (lambda **given: painting.run(painting.crops(small.pictures(seed=1)), **given), "is gone"),
        (small.run, "holds a different run"),
    ],
)
def test_a_run_that_no_label_fits_is_refused_and_changes_nothing(tmp_path, make, words):
    saved(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=words):
        make(directory=tmp_path)
    assert contents(tmp_path) == before


def test_a_fork_does_not_take_a_directory_with_labels(tmp_path):
    shutil.copy(TESTS / "files/labels-1" / label_file.NAME, tmp_path)
    with pytest.raises(FileExistsError):
        painting.run().fork(directory=tmp_path)


def test_the_first_format_opens_and_a_later_one_is_refused(tmp_path):
    path = Path(shutil.copy(TESTS / "files/labels-1" / label_file.NAME, tmp_path))
    with painting.run(directory=tmp_path) as run:
        assert labels(run) == BOTH
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="newer nbkit"):
        painting.run(directory=tmp_path)


def test_a_label_that_the_disk_refuses_raises_and_is_written_with_the_next(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "No space")

    run = painting.run(directory=tmp_path)
    run.label(0, FIRST)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        with pytest.raises(OSError, match=r"labels could not be saved.*disk is full"):
            run.label(1, SECOND)
        assert nk.runs(unsaved=True) == [run]
    run.label(2, THIRD)
    assert [line.id for line in label_file.read(tmp_path)] == [0, 1, 2]
    assert not nk.runs(unsaved=True)


@pytest.mark.parametrize("ending", [nk.Run.close, lambda run: painting.run(name=run.name)])
def test_an_ending_run_says_how_to_save_its_labels_and_that_works(ending, capsys, in_tmp_path):
    run = painting.run(name="cells")
    run.label(0, FIRST)
    ending(run)
    del run
    gc.collect()
    advice = capsys.readouterr().out.partition("Until Python ends, ")[2].partition(" writes")[0]
    exec(advice)
    assert len(nk.get_images("labels", "labels")) == 4
    assert not nk.runs(unsaved=True)


UNSAVED = """
import sys
from tests.support.painting import *
run(crops(sys.argv[1])).label(0, FIRST)
"""


def test_unsaved_labels_are_written_as_python_exits(tmp_path):
    zarr.save_array(path := tmp_path / "a.zarr", small.pictures()[0][..., 0])  # Read by threads.
    command, environment = [sys.executable, "-c", UNSAVED, path], {"TMPDIR": str(tmp_path)}
    ended = subprocess.run(
        command, cwd=TESTS.parent, env=os.environ | environment, capture_output=True, timeout=120
    )
    (folder,) = tmp_path.glob("nbkit-labels-*")
    assert (ended.returncode, str(folder) in ended.stderr.decode()) == (0, True)
    assert labels(painting.run(painting.crops(path), directory=folder)) == [("a.zarr", FIRST)]


def test_nothing_is_said_of_labels_that_are_saved(tmp_path, capsys):
    run = painting.run()
    run.label(0, FIRST)
    for copy in run.fork(), run.replay(progress=False):
        copy.close()
    assert nk.runs(unsaved=True) == [run]
    run.save(tmp_path / "run.nbkit")
    run.close()
    saved(tmp_path / "directory")
    assert "not saved" not in capsys.readouterr().out

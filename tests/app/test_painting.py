"""Painting on the page, without a browser: no way through the page loses a stroke."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.app import training
from nbkit.run import view_of
from nbkit.run.engine import label_rate
from tests.support import small
from tests.support.cells import cells, photon_counts
from tests.support.files import write
from tests.support.marks import first_quick
from tests.support.workspace import PYTHON, noisy_folder, settled, trained

FILES = Path(__file__).parent.parent / "files"
VIEW = {"focus": [0, 0], "channel": None, "black": 0, "white": 1, "predicts": False}
IDS = itertools.count()


@pytest.fixture(autouse=True)
def quick_learning(monkeypatch):
    monkeypatch.setattr(label_rate, "STEPS_TO_LEARN", 5)
    monkeypatch.setitem(training.LENGTHS, "Quick", 0.03)


def start(workspace, *names, keeps=True, **choices):
    """Presses the button with the form as it is shown, but for the first names and added ones."""
    shown = settled(workspace)["classes"]
    pairs = itertools.zip_longest(shown["fields"], names)
    fields = [
        (field or {"value": None, "was": None}) | ({} if name is None else {"name": name})
        for field, name in pairs
    ]
    earlier = shown["strokes_of"] if keeps else None
    workspace.train("segment", "Quick", names=fields, strokes_of=earlier, **choices)
    return settled(workspace)


def ask(workspace, **request):
    name = workspace.selected.directory.name
    key = workspace.paint(name, {})["setup"]["key"]
    return workspace.paint(name, {"key": key, "client": "a", **request})


def stroke(workspace, value, row, image=0):
    edit = {"id": str(next(IDS)), "kind": "stroke", "made": ["", 10**6], "value": value}
    edit |= {"plane": f"{image}/0", "radius": 1, "points": [[row, 3], [row, 20]]}
    assert ask(workspace, edits=[edit]) == {"done": [edit["id"]]}
    return settled(workspace)["run"]


def painted(workspace):
    """Returns the image, the class and the row of each stroke of the selected run."""
    run = settled(workspace) and workspace.selected.run
    labels = view_of(run).overrides.labels
    return [(n, run.classes[s.value], s.points[0][0]) for _, n, own in labels for s in own]


@pytest.fixture
def workspace(opened):
    noisy_folder()
    start(workspace := opened(), "background", "cell")
    stroke(workspace, 0, 4), stroke(workspace, 1, 10, image=1)
    return workspace


BOTH = [("0.tif", "background", 4), ("1.tif", "cell", 10)]


def test_a_run_waits_learns_and_rests_and_its_results_come_with_the_labels(opened):
    noisy_folder()
    run = start(workspace := opened(), " background ", "<b>cell")["run"]
    assert (run["state"], run["is_painted"], run["notes"]) == ("waiting", True, [])
    workspace.apply("images")
    assert "Paint some strokes first" in settled(workspace)["applying"]["problem"]
    assert "Paint some <b>cell too" in stroke(workspace, 0, 4)["advice"]
    run = stroke(workspace, 1, 10)
    assert (run["text"], "verdict" in run) == ("The model has learnt your strokes.", False)
    steps = workspace.selected.run.steps_done
    workspace.selected.run.pause()
    assert (stroke(workspace, 1, 20)["state"], workspace.selected.run.steps_done) == (
        "paused",
        steps,
    )
    workspace.resume()
    assert (settled(workspace)["run"]["state"], workspace.selected.run.steps_done) == (
        "finished",
        steps + 5,
    )

    workspace.apply("images")
    (result,) = settled(workspace)["results"]
    assert (result["verdict"]["good"], result["state"]) == (None, "done")
    assert "0 is background, 1 is <b>cell." in result["notes"][0]
    assert not PYTHON.search(str(result))
    mask = tifffile.imread(Path(result["path"], "labels/0.tif"))
    assert mask[[4, 10, 20, 28], 8].tolist() == [0, 1, 1, 255]
    assert nk.Run.load(result["path"]).classes == ["background", "<b>cell"]
    assert workspace.selected.run not in nk.runs(unsaved=True)


def test_strokes_outlive_starting_again_and_added_renamed_and_removed_classes(workspace):
    start(workspace)
    assert (workspace.selected.directory.name, painted(workspace)) == ("2-segment", BOTH)
    assert workspace.selected.run.steps_done == 5
    start(workspace, None, "nucleus", "cell")
    stroke(workspace, 2, 15)
    three = [BOTH[0], ("1.tif", "nucleus", 10), ("0.tif", "cell", 15)]
    assert painted(workspace) == three
    (note,) = start(workspace, None, "")["run"]["notes"]
    assert ("there is no class 'nucleus'" in note, painted(workspace)) == (True, three[::2])
    start(workspace, None, None, "nucleus")
    assert painted(workspace) == three
    assert start(workspace, keeps=False)["run"]["state"] == "waiting"
    workspace.select("1-segment")
    assert painted(workspace) == BOTH


def test_strokes_outlive_another_folder_another_task_and_a_restart(workspace, opened):
    noisy_folder("others")
    workspace.choose_folder("others")
    shown = settled(workspace)["classes"]
    assert ([f["name"] for f in shown["fields"]], shown["strokes_of"]) == (
        ["background", "object"],
        None,
    )
    trained(workspace, "autoencode")
    workspace.close()
    (workspace := opened()).choose_folder("images")
    assert settled(workspace)["classes"]["strokes_of"] == "1-segment"
    workspace.select("1-segment")
    assert (painted(workspace), settled(workspace)["run"]["state"]) == (BOTH, "finished")
    steps = workspace.selected.run.steps_done
    stroke(workspace, 1, 20)
    assert workspace.selected.run.steps_done == steps + 5


@pytest.mark.slow
def test_strokes_follow_images_that_have_moved(workspace, opened):
    workspace.close()
    shutil.move("images", "moved")
    Path("moved/1.tif").rename("moved/renamed.tif")
    workspace = opened("moved")
    assert "Start again to give a new run its strokes" in settled(workspace)["run"]["problem"]
    start(workspace)
    assert painted(workspace) == [BOTH[0], ("renamed.tif", "cell", 10)]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["", "a"], "Name 2 to"), (["a", "a "], "Two classes are called a"), (["a" * 61], "Shorten")],
)
def test_bad_names_are_refused_and_leave_no_run(opened, names, message):
    noisy_folder()
    assert message in start(opened(), *names)["starting"]["problem"]
    assert not list(Path("work").glob("runs/*"))


@pytest.mark.parametrize("colours", first_quick([[0, 255], [[0, 0, 0], [255, 0, 0]]]))
def test_masks_are_named_corrected_and_given_a_class(opened, colours):
    images, labels = cells(4, 32)
    for index, image in enumerate(images):
        write(f"images/{index}.tif", photon_counts(image, 50))
        if index < 3:
            write(f"masks/{index}.png", np.uint8(colours)[np.uint8(labels[index] > 0)])
    (workspace := opened()).choose_targets("segment", "masks")
    assert start(workspace)["run"]["text"] == "Training has finished."
    run = stroke(workspace, 1, 4)
    assert (run["text"], "iou" in workspace.selected.assessment.scores) == (
        "The model has learnt your strokes.",
        True,
    )
    assert not start(workspace, "background", "cell", "dirt")["starting"]["problem"]
    stroke(workspace, 2, 10, image=3)
    assert painted(workspace) == [("0.tif", "cell", 4), ("3.tif", "dirt", 10)]
    assert [f["name"] for f in settled(workspace)["classes"]["fields"]][1:] == ["cell", "dirt"]

    view = {"plane": "0/0", "level": 0, "box": [0, 0, 32, 32]}
    request = {"view": view | VIEW, "have": {}, "job": {"id": "1", "kind": "save"}}
    small.eventually(lambda: ask(workspace, **request).get("job"))
    workspace.choose_targets("segment", "work/labels/" + ask(workspace, **request)["download"])
    start(workspace, keeps=False, ignore=None)
    label_set = view_of(workspace.selected.run).recipe.label_set
    assert label_set.class_names == ["background", "cell", "dirt"]
    np.testing.assert_array_equal(label_set.read([], 0)[6:], labels[0][6:] > 0)
    assert label_set.read([], 0)[4, 3:21].all()
    assert label_set.read([], 3)[[10, 20], 8].tolist() == [2, -1]


@pytest.mark.slow
def test_strokes_join_masks_that_are_opened_later(workspace):
    for index, mask in enumerate(cells(3, 32)[1]):
        write(f"masks/{index}.png", np.uint8(mask > 0) * 255)
    workspace.choose_targets("segment", "masks")
    start(workspace, "background", "cell")
    assert (workspace.selected.run.classes, painted(workspace)) == (["background", "cell"], BOTH)
    workspace.choose_targets("segment", " ")
    assert start(workspace)["run"]["is_painted"]
    assert painted(workspace) == BOTH


@pytest.mark.slow
def test_a_stroke_pauses_any_other_run(workspace, monkeypatch):
    monkeypatch.setitem(training.LENGTHS, "Thorough", 1000)
    workspace.train("autoencode", "Thorough")
    small.eventually(lambda: "(training)" in workspace.shown()["runs"][-1][1])
    workspace.select("1-segment")
    settled(workspace)
    stroke(workspace, 0, 25)
    assert "(training)" not in str(workspace.shown()["runs"])


def test_a_folder_of_format_2_opens(opened):
    shutil.copytree(FILES / "page-2", "work")
    shown = settled(opened("/cells"))
    assert (shown["images"]["axes"], shown["run"]["choices"]["dims"]) == ("ZYX", 2)
    assert [field["name"] for field in shown["classes"]["fields"]] == ["background", "cell"]
    assert (shown["damaged"], shown["results"][0]["state"]) == ([], "done")

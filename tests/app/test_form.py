"""Each entry of the page's form stays with its folder, its task or its run."""

import json
from pathlib import Path

import numpy as np

from nbkit.app import training
from tests.support import small
from tests.support.cells import cells, scribbles
from tests.support.files import write
from tests.support.workspace import noisy_folder, settled, trained


def stacks_and_photos():
    write("images/a.npy", np.zeros((30, 20, 20), np.uint8))
    write("photos/a.png", small.pictures(1, 20, 20)[0])


def test_axes_stay_with_their_folder_also_to_apply_a_model_and_after_a_restart(opened):
    stacks_and_photos()
    (workspace := opened()).choose_folder("images", "zyx")
    workspace.choose_folder("photos")
    shown = settled(workspace)["images"]
    assert (shown["axes"], shown["problem"], shown["asks_axes"]) == ("", "", False)
    workspace.close()
    small.run().save("model.nbkit")
    (workspace := opened()).apply("images", "model.nbkit")
    shown = settled(workspace)
    assert (shown["applying"]["problem"], shown["results"][0]["text"]) == ("", "1 file written.")
    workspace.choose_folder("images")
    assert dict(settled(workspace)["images"]["facts"])["Images"] == "30, in 1 file"


def test_axes_that_do_not_fit_are_named_as_the_cause(opened):
    stacks_and_photos()
    (workspace := opened()).choose_folder("photos", "ZYX")
    assert "do not have the axes ZYX. Correct or empty" in settled(workspace)["images"]["problem"]
    workspace.choose_folder("photos", "")
    workspace.choose_folder("photos")
    assert not settled(workspace)["images"]["problem"]


def test_the_axes_of_format_1_belong_to_its_folder(opened):
    stacks_and_photos()
    folder = str(Path("images").absolute())
    settings = {"version": 1, "started_with": folder, "selected": None, "folder": folder}
    Path("work").mkdir()
    Path("work/page.json").write_text(json.dumps(settings | {"axes": "ZYX"}))
    assert settled(opened())["images"]["stack_axes"] == ["Z"]


def test_a_new_tab_shows_all_that_the_training_run_was_started_with(opened, monkeypatch):
    noisy_folder(), noisy_folder("others")
    for index, mask in enumerate(scribbles(np.uint8(cells(3, 32)[1] > 0))):
        write(f"masks/{index}.png", mask)
    trained(workspace := opened(), "autoencode")
    workspace.choose_targets("segment", "masks")
    settled(workspace)
    monkeypatch.setitem(training.LENGTHS, "Thorough", 1000)
    workspace.train("segment", "Thorough", ignore=0, dims=2)
    small.eventually(
        lambda: workspace.selected.task == "segment" and workspace.selected.is_training
    )
    workspace.select("1-autoencode")
    workspace.choose_folder("others")
    workspace.open_tab()
    workspace.pause()
    shown, images, masks = (
        settled(workspace),
        *map(str, map(Path.cwd().joinpath, ["images", "masks"])),
    )
    assert (shown["images"]["path"], shown["targets"]["segment"]["path"]) == (images, masks)
    expected = {
        "task": "segment",
        "length": "Thorough",
        "model_size": "auto",
        "ignore": 0,
        "dims": 2,
    }
    assert expected.items() <= shown["run"]["choices"].items()

    workspace.choose_folder("others")
    workspace.open_tab()
    shown = settled(workspace)
    assert (Path(shown["images"]["path"]).name, shown["targets"]) == ("others", {})

"""The page's state and requests, without a browser."""

import errno
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.app import pictures, results, training, verdict
from nbkit.images.units.units import Units
from nbkit.nn.encoding import Encoding
from nbkit.plots.rendering.pictures import NO_VALUE, label_colours
from nbkit.presets import sizes
from nbkit.run.io import storage
from tests.support import small
from tests.support.balls import write_balls
from tests.support.cells import cells, photon_counts, scribbles
from tests.support.files import write
from tests.support.workspace import PYTHON, noisy_folder, settled, trained

FILES = Path(__file__).parent.parent / "files"


def test_the_large_model_is_chosen_by_hand_and_has_a_length_of_its_own(opened):
    noisy_folder()
    workspace = opened()
    workspace.train("self-denoise", "Quick", model_size="large")
    small.eventually(lambda: workspace.selected and workspace.selected.is_training)
    workspace.pause()
    assert "large model" in settled(workspace)["runs"][0][1]
    run = workspace.selected.run
    assert (run.model.name, run._view.status.end) == ("large", 125)
    with pytest.raises(ValueError, match="The model's size"):
        workspace.train("self-denoise", "Quick", model_size="huge")


def test_what_was_understood_and_why_files_are_left_out(opened, rng):
    write(
        "images/stack.tif", np.ones((5, 20, 30), np.uint16), imagej=True, metadata={"axes": "ZYX"}
    )
    write("images/photo.png", small.pictures(1, 40, 50)[0])
    write("images/icon.png", np.zeros((8, 8), np.uint8))
    write(
        "images/stains.tif", np.ones((5, 20, 20), np.uint16), imagej=True, metadata={"axes": "CYX"}
    )
    whole = write("images/cut.png", rng.integers(0, 255, (64, 64), np.uint8)).read_bytes()
    Path("images/cut.png").write_bytes(whole[: len(whole) // 2])
    Path("images/scan.czi").write_bytes(b"ZISRAWFILE")
    write("images/work/results/old.png", small.pictures(1)[0])
    shown = settled(opened(directory="images/work"))["images"]
    assert dict(shown["facts"]) == {
        "Images": "6, in 2 files",
        "Size": "30 × 20 to 50 × 40 pixels",
        "Bit depth": "16-bit (5), 8-bit (1)",
        "Channels": "grey (5), colour (1)",
        "Stacks": "1, of 5 slices",
        "Voxel": "not given",
    }
    reasons = dict(shown["left_out"])
    assert sorted(reasons) == ["cut.png", "icon.png", "scan.czi", "stains.tif"]
    assert "8 × 8" in reasons["icon.png"]
    assert "5 channels" in reasons["stains.tif"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "There are no files in"),
        ({"a.png": b"nothing", "b.tif": b""}, "None of the files"),
        ({"a.png": np.zeros((4, 90), np.uint8)}, "too small to learn from"),
        ({"a.png": np.zeros((20, 20), np.uint8)}, "only one image"),
        ({"a.npy": np.zeros((30, 64, 64), np.uint8)}, "give the axes ZYX for slices"),
        ({"a.tif": np.zeros((3, 20, 20), np.uint16)}, "two ways.*the axes ZYX for slices"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_doubtful_folder_is_explained_without_python(opened, files, message):
    Path("images").mkdir()
    for name, content in files.items():
        Path("images", name).write_bytes(content) if isinstance(content, bytes) else write(
            f"images/{name}", content
        )
    workspace = opened()
    shown = settled(workspace)["images"]
    assert re.search(message, str(shown))
    assert not PYTHON.search(str(shown))
    if "axes" in message:
        assert shown["asks_axes"]
        workspace.choose_folder("images", "zyx")
        assert "in 1 file" in dict(settled(workspace)["images"]["facts"])["Images"]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"x.png": np.eye(32, dtype=np.uint8)}, "No mask has the name of an image"),
        ({"1.png": np.eye(20, dtype=np.uint8)}, r"1\.tif is 32×32, so its target should be 32×32"),
        ({"1.png": np.zeros((32, 32), np.uint8)}, "hold only 0. Label at least two classes"),
        ({"1.png": small.pictures(1, 32, 32)[0]}, "If they are pictures, choose the folder"),
    ],
)
def test_wrong_masks_are_explained_and_leave_no_run(opened, masks, message):
    noisy_folder()
    for name, mask in masks.items():
        write(f"masks/{name}", mask)
    workspace = opened()
    workspace.choose_targets("segment", "masks")
    problem = (
        settled(workspace)["targets"]["segment"]["problem"]
        or trained(workspace, "segment")["starting"]["problem"]
    )
    assert re.search(message, problem)
    assert not PYTHON.search(problem)
    assert not list(Path("work").glob("runs/*"))


def test_a_model_that_is_no_better_than_doing_nothing_is_called_so(opened):
    """Partners that equal their images leave nothing to improve."""
    noisy_folder(), noisy_folder("images/partners")
    workspace = opened()
    workspace.choose_targets("pairs", "images/partners")
    assert settled(workspace)["targets"]["pairs"]["text"].startswith("3 of 3 images")
    said = trained(workspace, "pairs")["run"]["verdict"]
    assert (said["good"], said["headline"]) == (False, "The model is no better than doing nothing.")
    workspace.apply("images")
    (result,) = settled(workspace)["results"]
    assert (result["verdict"], result["text"]) == (said, "3 files written.")
    assert said["headline"] in Path(result["path"], "report.html").read_text()
    shutil.copy(Path(result["path"], "run.nbkit"), "alone.nbkit")
    for model, expected in (
        (f"{result['path']}/run.nbkit", said["headline"]),
        ("alone.nbkit", "not scored"),
    ):
        workspace.apply("images", model)
        assert expected in settled(workspace)["results"][0]["verdict"]["headline"]


@pytest.mark.parametrize(
    ("task", "scores", "good"),
    [
        ("upscale", {"psnr": 44.5, "baseline_psnr": 46.0}, False),
        ("upscale", {"psnr": 30.0, "baseline_psnr": 29.0}, True),
        ("pairs", {"psnr": 14.0, "baseline_psnr": 5.0, "blank_psnr": 14.0}, False),
        ("autoencode", {"psnr": 44.5}, False),
        ("segment", {"iou": 0.49, "baseline_iou": 0.49}, False),
        ("self-denoise", {"relative_error": 0.99, "removed": 0.1}, False),
        ("self-denoise", {"relative_error": 0.6, "removed": 0.001}, False),
        ("denoise", {"psnr": np.nan, "baseline_psnr": 20.0}, False),
    ],
)
def test_a_high_score_alone_is_no_success(task, scores, good):
    assert verdict.of(task, scores, held_out=True)["good"] is good


def test_images_model_and_report_are_of_one_step_while_training_goes_on(opened):
    noisy_folder()
    workspace = opened()
    trained(workspace)
    (run := workspace.selected.run).set(schedule=None)
    run.start()
    workspace.apply("images")
    small.eventually(lambda: [r for r in workspace.shown()["results"] if r["state"] == "done"], 90)
    folder = Path("work/results/1-self-denoise")
    step = nk.Run.load(folder).steps_done
    assert run.steps_done > step
    for report in "report.html", "training.html":
        assert f"<td>{step:,}" in (folder / report).read_text()
    nk.load_model(folder).restore("images", "again")
    for name in "0.tif", "1.tif", "2.tif":
        assert (folder / "images" / name).read_bytes() == Path("again", name).read_bytes()


def test_after_an_error_no_results_are_offered_for_that_attempt(opened):
    (
        noisy_folder(),
        write(
            "stains/a.tif", np.ones((2, 20, 20), np.uint16), imagej=True, metadata={"axes": "CYX"}
        ),
    )
    small.run().save("colour.nbkit")
    workspace = opened()
    for folder, model, message in [
        ("images", "images/0.tif", r"0\.tif"),
        ("images", "missing.nbkit", "There is no model"),
        ("nowhere", "colour.nbkit", "There is no folder"),
    ]:
        workspace.apply(folder, model)
        shown = settled(workspace)
        assert re.search(message, shown["applying"]["problem"])
        assert not shown["results"]
    for folder in "images", "stains":
        workspace.apply(folder, "colour.nbkit")
        shown = settled(workspace)
    failed, done = shown["results"]
    assert (failed["state"], done["state"]) == ("failed", "done")
    assert "it has 2 channels" in failed["problem"]
    assert not PYTHON.search(failed["problem"])
    assert not results.is_complete(Path(failed["path"]))


def test_stopped_results_are_finished_after_a_restart_by_the_model_they_began_with(
    opened, monkeypatch
):
    noisy_folder()
    workspace, advance = opened(), results.Results._advance
    trained(workspace)
    with monkeypatch.context() as patch:
        patch.setattr(
            results.Results,
            "_advance",
            lambda r, n, total: (n == 2 and r.stop(), advance(r, n, total)),
        )
        workspace.apply("images")
        assert settled(workspace)["results"][0]["state"] == "unfinished"
    expected = workspace.selected.run.restore("images", "expected").written
    trained(workspace, "autoencode")
    workspace.close()
    Path("work/results/1-self-denoise/images/.nbkit-killed.partial").touch()
    (again := opened()).go_on_applying("1-self-denoise")
    assert settled(again)["results"][0]["text"] == "3 files written."
    assert (
        sorted(path.name for path in Path("work/results/1-self-denoise/images").iterdir())
        == expected
    )
    for name in expected:
        found = tifffile.imread(f"work/results/1-self-denoise/images/{name}")
        np.testing.assert_array_equal(found, tifffile.imread(f"expected/{name}"))


def test_a_run_outlives_new_images_and_its_model_outlives_all_of_them(opened):
    noisy_folder()
    trained(first := opened())
    first.close()
    write("images/new.png", small.pictures(1)[0])
    second = opened()
    assert settled(second)["run"]["state"] == "finished"
    second.close()
    shutil.move("images", "moved")
    third = opened()
    assert "its model can be applied" in settled(third)["run"]["problem"]
    third.apply("moved")
    assert settled(third)["results"][0]["text"] == "4 files written."


def test_a_folder_of_format_1_opens(opened):
    noisy_folder()
    shutil.copytree(FILES / "page-1", "work")
    for folder in "runs/1-denoise", "results/1-denoise":
        shutil.copy(FILES / "version-1.nbkit", f"work/{folder}/run.nbkit")
    Path("work/runs/2-segment").mkdir()
    Path("work/runs/2-segment/task.json").write_text('{"version": 99}')
    Path("work/results/2-segment").mkdir()
    Path("work/results/2-segment/results.json").write_text("[]")
    shown = settled(opened())
    assert "is damaged" in shown["damaged"][1]
    assert shown["runs"] == [["1-denoise", "1. Learn from clean images, photos, 2026-12-29 06:00"]]
    assert [(r["state"], r["text"]) for r in shown["results"]] == [("done", "2 files written.")]
    assert "newer nbkit" in shown["damaged"][0]


def test_closing_waits_for_what_is_starting_and_leaves_nothing_at_work(opened):
    noisy_folder()
    trained(workspace := opened())
    workspace.apply("images")
    workspace.train("upscale", "Thorough")
    workspace.choose_folder("images", "")
    workspace.close()
    assert not [run for run in nk.runs() if run.directory and Path.cwd() in run.directory.parents]
    assert [result["state"] != "working" for result in workspace.shown()["results"]] == [True]
    assert len(settled(opened())["runs"]) == 2


def with_masks(opened, masks):
    for index, (image, mask) in enumerate(zip(cells(len(masks))[0], masks, strict=True)):
        write(f"images/{index}.tif", photon_counts(image, 50)), write(f"masks/{index}.png", mask)
    (workspace := opened()).choose_targets("segment", "masks")
    return workspace, settled(workspace)["targets"]["segment"]


def test_scribbles_are_asked_about_and_their_score_is_called_that(opened):
    drawn = scribbles(np.uint8(cells(3)[1] > 0))
    workspace, shown = with_masks(opened, np.uint8([[0, 0, 0], [255, 0, 0], [0, 9, 255]])[drawn])
    assert [name for _, name, _ in shown["values"]] == ["#000000", "#0009ff", "#ff0000"]
    assert shown["ignore"] == "auto"
    problem = trained(workspace, "segment")["starting"]["problem"]
    assert "may be unlabelled or the background" in problem
    assert not PYTHON.search(problem + str(shown["notes"]))
    workspace.train("segment", "Quick", ignore=0)
    said = settled(workspace)["run"]["verdict"]
    assert (said["good"], [row["name"] for row in said["table"]]) == (None, ["#0009ff", "#ff0000"])
    assert "scribbles" in said["headline"]
    assert "Only labelled pixels were scored, 4.6%" in said["text"]


def test_what_cannot_be_scored_is_not_called_good():
    keys = ("iou", "dice", "baseline_iou", "baseline_dice")
    scores = {f"{key}{end}": np.nan for key in keys for end in ("", "/0", "/1")}
    said = verdict.of("segment", scores | {"iou/0": 1.0, "absent_classes": 1}, held_out=True)
    assert said["good"] is None
    assert [row["scores"][0] for row in said["table"]] == ["100%", "cannot be given"]
    assert "nan" not in str(said)
    said = verdict.of("self-denoise", {"relative_error": np.nan, "noise_correlation": 0.6}, True)
    assert (said["good"], "share their noise" in said["text"]) == (False, True)


def test_a_run_that_cannot_be_saved_says_so_and_stays_in_memory_until_it_can(opened, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    noisy_folder()
    monkeypatch.setattr(training, "REST_SECONDS", 0)
    trained(workspace := opened())
    trained(workspace, "autoencode")
    run = workspace.selected.run
    with monkeypatch.context() as patch:
        patch.setattr(storage, "write", fail)
        run.start(steps=2)
        small.eventually(lambda: workspace.shown()["unsaved"])
        shown = settled(workspace)["run"]
        assert shown["text"] == "Training has finished, but is not saved."
        assert "the disk is full" in shown["problem"]
        assert not PYTHON.search(str(shown))
        workspace.select("1-self-denoise")
        assert len(settled(workspace)["unsaved"]) == 1
    small.eventually(lambda: not workspace.shown()["unsaved"])
    assert nk.Run.load("work/runs/2-autoencode").steps_done == run.steps_done


def test_a_stack_of_masks_with_fewer_slices_is_not_paired_with_the_first_ones(opened):
    images, labels = cells(8, 32)
    write("images/a.tif", photon_counts(images, 50)), write("masks/a.tif", labels[3:])
    (workspace := opened()).choose_targets("segment", "masks")
    assert "Stacks need the same length" in settled(workspace)["targets"]["segment"]["problem"]


def test_unfinished_results_without_records_are_kept_aside_and_made_again(opened):
    noisy_folder()
    folder = Path("work/results/1-denoise")
    description = json.loads((FILES / "page-1/results/1-denoise/results.json").read_text())
    write(folder / "images/0.tif", earlier := np.zeros((32, 32), np.uint16))
    description |= {"state": "unfinished", "folder": str(Path("images").absolute())}
    (folder / "results.json").write_text(json.dumps(description))
    nk.preset("denoise", "images").save(folder / "run.nbkit")
    (workspace := opened()).go_on_applying("1-denoise")
    (shown,) = settled(workspace)["results"]
    assert (shown["problem"], shown["text"]) == ("", "3 files written.")
    assert tifffile.imread(folder / "images/0.tif").any()
    np.testing.assert_array_equal(tifffile.imread(folder / "earlier-images/0.tif"), earlier)


@pytest.mark.parametrize(
    ("f1", "objects", "good", "words"),
    [
        (0.95, 50, True, "nearly all objects."),
        (0.95, 8, None, "only a few"),
        (0.8, 50, None, "most objects"),
        (0.4, 50, False, "too many objects wrong"),
        (np.nan, 0, None, "no object is labelled"),
    ],
)
def test_a_count_is_judged_by_its_f1(f1, objects, good, words):
    scores = dict.fromkeys(["f1", "precision", "recall", "mean_iou"], f1) | {
        "true_objects": objects
    }
    said = verdict.of("instances", scores, held_out=True)
    assert (said["good"], words in said["headline"]) == (good, True)
    assert not re.search("nan|" + PYTHON.pattern, said["text"])


@pytest.mark.slow
def test_objects_in_stacks_from_the_labels_to_the_tables(opened, monkeypatch):
    quick = sizes.VOLUMES["instances"]["small"]._replace(steps=1000, size=16)
    monkeypatch.setitem(sizes.VOLUMES["instances"], "small", quick)
    monkeypatch.setitem(training.LENGTHS, "Quick", 0.3)
    labels = write_balls(Path(), (16, 24, 24), count=2)
    workspace = opened("nuclei")
    workspace.choose_targets("instances", "labels")
    shown = settled(workspace)
    assert dict(shown["images"]["facts"])["Voxel"] == "0.25 × 0.25 × 0.5 µm"
    assert (
        f"hold {sum(len(np.unique(each)) - 1 for each in labels)} objects"
        in shown["targets"]["instances"]["text"]
    )
    shown = trained(workspace, "instances")
    run, (depth, height) = shown["run"], shown["run"]["planes"]["counts"]
    assert "Count objects, in 3-D" in shown["runs"][0][1]
    assert [text.split()[1] for _, text in run["legend"]][:3] == ["matched", "missed", "false"]
    views = [workspace.picture(run["id"], 0, 2, *at) for at in [(0, 0.1), (0, 0.9), (1, 0.5)]]
    assert [Image.open(io.BytesIO(view)).height for view in views] == [height, height, 2 * depth]
    assert views[0] != views[1]

    for probabilities in False, True:
        workspace.apply("nuclei", probabilities=probabilities)
        sure, *counted = settled(workspace)["results"]
    folder = Path(counted[0]["path"])
    found = [tifffile.imread(path) for path in sorted(folder.glob("images/*.tif"))]
    assert f"It found {sum(each.max() for each in found)} objects in 2 files" in counted[0]["text"]
    assert counted[0]["pictures"][2:] == ["Before, XZ view", "After, XZ view"]
    side = np.asarray(Image.open(folder / "report/result-3.png"))
    np.testing.assert_array_equal(side, label_colours(found[0][:, 12].repeat(2, 0)))
    assert "XZ at y = " in (folder / "report.html").read_text()
    assert "hold probabilities" in sure["text"]
    assert tifffile.imread(Path(sure["path"]) / "images/well_0.tif").dtype == np.float32


def test_a_result_of_classes_is_drawn_in_the_colours_of_their_scores():
    labels = np.tile(np.uint8([0, 3, 200, 9]), (4, 1))
    made_by = Encoding(targets=Units(classes=(0, 3, 200)), head="softmax")
    (png,) = pictures.of_file(nk.get_images([labels], "native"), [0], None, made_by)
    scores = {
        f"{k}/{c}": 0.5
        for k in ("iou", "dice", "baseline_iou", "baseline_dice")
        for c in (0, 3, 200)
    }
    scores |= {"iou": 0.5, "baseline_iou": 0.1}
    table = verdict.of("segment", scores, True, targets=made_by.targets)["table"]
    *drawn, other = np.asarray(Image.open(io.BytesIO(png)))[0]
    assert ["#" + colour.tobytes().hex() for colour in drawn] == [row["colour"] for row in table]
    assert tuple(other) == NO_VALUE


def test_choices_that_do_not_apply_are_refused_by_their_names_on_the_page(opened):
    noisy_folder()
    workspace = opened()
    workspace.choose_targets("instances", shutil.copytree("images", "pictures"))
    assert (
        "If it is a picture, give the label images."
        in settled(workspace)["targets"]["instances"]["problem"]
    )
    workspace.train("denoise", "Quick", dims=3)
    problem = settled(workspace)["starting"]["problem"]
    assert problem.startswith("“As volumes” needs slices")
    assert not PYTHON.search(problem)
    small.run().save("denoiser.nbkit")
    workspace.apply("images", "denoiser.nbkit", probabilities=True)
    shown = settled(workspace)
    assert "Untick “Write probabilities”" in shown["applying"]["problem"]
    assert shown["results"] == list(Path("work").glob("results/*")) == []

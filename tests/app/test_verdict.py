"""What the page and its reports say of a model, and of which weights."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import nbkit as nk
from nbkit.app import training, verdict
from nbkit.run import view_of
from tests.support import small
from tests.support.cells import cells, photon_counts
from tests.support.files import write
from tests.support.workspace import PYTHON, noisy_folder, settled, trained

FAILURES = [
    ("self-denoise", {"relative_error": 1.0, "removed": 0.0}),
    ("denoise", {"psnr": 20.0, "baseline_psnr": 20.0}),
    ("upscale", {"psnr": 29.0, "baseline_psnr": 30.0}),
    ("pairs", {"psnr": 14.0, "baseline_psnr": 5.0, "blank_psnr": 14.0}),
    ("segment", {"iou": 0.4, "baseline_iou": 0.4}),
    ("instances", dict.fromkeys(["f1", "precision", "recall", "mean_iou"], 0.1)),
    (
        "classify",
        {f"{key}/{c}": 0.5 for key in ("recall", "precision") for c in "ab"}
        | {"accuracy": 0.5, "baseline_accuracy": 0.5, "count/a": 50, "count/b": 50},
    ),
]


@pytest.mark.parametrize(("task", "scores"), FAILURES)
def test_a_model_has_not_failed_before_its_training_has_ended(task, scores):
    early, last = (verdict.of(task, scores, True, step, 500) for step in (100, 500))
    assert (early["good"], last["good"]) == (None, False)
    assert early["headline"] == "The model is not ready, with 20% of its training done."
    assert early["text"].split(".")[0] == last["text"].split(".")[0]  # The score is still given.


def test_trained_weights_are_not_judged_by_the_validation_of_untrained_ones(opened):
    noisy_folder()
    trained(workspace := opened())
    page, options = workspace.selected, {"steps": 10**6, "validate_every": 10**5, "size": 8}
    page.close()
    page.run = run = nk.preset("self-denoise", "images", learning_rate=1e-7, **options)
    run.start(steps=10**6)
    small.eventually(lambda: run.steps_done)
    assert list(run.history["validation/relative_error"]) == [1]
    page.assessment = None
    small.eventually(lambda: "verdict" in page.shown())
    said = page.shown()["verdict"]
    assert (said["good"], said["headline"]) == (None, "The model is judged when training stops.")
    assert re.fullmatch(r"These pictures are from about step [\d,]+\.", said["text"])
    workspace.pause()
    assert "not ready, with 0%" in settled(workspace)["run"]["verdict"]["headline"]
    workspace.apply("images")
    assert "not ready, with 0%" in settled(workspace)["results"][0]["verdict"]["headline"]
    workspace.resume()
    assert "judged when" in page.shown()["verdict"]["headline"]


@pytest.mark.slow
def test_a_saved_model_is_not_judged_by_the_validation_of_an_earlier_step(opened):
    noisy_folder()
    with nk.preset("self-denoise", "images", steps=200, validate_every=1000) as run:
        run.start(steps=200)
        small.eventually(lambda: run.steps_done == 200)
        run.rewind(150)
        assert list(run.history["validation/relative_error"]) == [1]
        run.save("early.nbkit")
    (workspace := opened()).apply("images", "early.nbkit")
    assert "not scored" in settled(workspace)["results"][0]["verdict"]["headline"]


@pytest.mark.slow
def test_both_reports_give_the_score_of_the_saved_weights_on_whole_images(opened):
    for index, image in enumerate(photon_counts(cells(3, 160)[0], 200)):
        write(f"images/{index}.tif", 50 * image)
    trained(workspace := opened(), "denoise")
    workspace.apply("images")
    folder = Path(settled(workspace)["results"][0]["path"])
    with nk.Run.load(folder) as run:
        whole, on_windows = run.evaluate()["psnr"], run.history["validation/psnr"][-1]
    assert abs(whole - on_windows) > 0.1
    assert f"score {whole:.1f} dB" in (folder / "report.html").read_text()
    table = (folder / "training.html").read_text().partition("</table>")[0]
    assert re.findall(r"<td>(?:validation/)?psnr</td><td>(.*?)<", table) == [f"{whole:.4g}"]
    assert not PYTHON.search(re.sub("<.*?>", " ", table.partition("</style>")[2]))


def test_a_slow_first_look_does_not_leave_the_untrained_model_on_show(opened, monkeypatch):
    noisy_folder()
    trained(workspace := opened())
    (run := workspace.selected.run).set(schedule=None)
    run.start()
    monkeypatch.setattr(training, "REST_SECONDS", 0)
    monkeypatch.setattr(training, "REST_FACTOR", 10**6)
    page = training.Training(workspace.selected.directory, run)
    small.eventually(lambda: page.shown().get("serial", "").endswith("-2"))


def test_a_fit_to_the_only_scribbles_is_no_verdict():
    images, labels = cells(1)
    mask = np.full_like(labels[0], 255, np.uint8)
    mask[::16] = labels[0][::16] > 0
    write("images/a.tif", photon_counts(images[0], 50)), write("masks/a.png", mask)
    with nk.preset("segment", "images", targets="masks", ignore=255, validation=None) as run:
        run.fit(steps=2, progress=False)
        seen = training.assess("segment", view_of(run), is_judged=True)
    assert (seen.verdict["good"], seen.verdict["table"]) == (None, [])
    assert f"It fits {seen.scores['accuracy']:.0%} of the labelled pixels" in seen.verdict["text"]


@pytest.mark.slow
def test_the_download_is_a_saved_model_with_its_verdict(opened):
    noisy_folder()
    said = trained(workspace := opened())["run"]["verdict"]
    workspace.apply("images")
    first = Path(settled(workspace)["results"][0]["path"])
    download = shutil.make_archive("nbkit-results", "zip", first)
    assert workspace.browse(".", ".nbkit .zip")["files"] == [("nbkit-results.zip", download)]
    shutil.unpack_archive(download, "unpacked/nbkit-results")
    for model in download, "unpacked":
        workspace.apply("images", model)
        result = settled(workspace)["results"][0]
        assert (result["verdict"], result["path"] != str(first)) == (said, True)
        for name in "images/0.tif", "run.nbkit":
            assert Path(result["path"], name).read_bytes() == (first / name).read_bytes()

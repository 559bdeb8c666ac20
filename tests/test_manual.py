"""The manual's programs run as they are printed, and give what their pages say."""

import functools
import re
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import tifffile
from skimage.metrics import peak_signal_noise_ratio as psnr

import nbkit as nk
from nbkit import cli
from tests.support import events, manual, packages
from tests.support.objects import assigned_scores
from tests.support.processes import page
from tests.test_public_names import public

pytestmark = pytest.mark.usefixtures("in_tmp_path", "closing")
GUIDES = manual.DOCS / "guides"
PRESET_STEPS, LONG_STEPS = 60, 120


@pytest.fixture
def closing():
    earlier = set(nk.runs())
    yield
    for run in set(nk.runs()) - earlier:
        run.close()


@pytest.fixture(params=["capped", pytest.param("full", marks=pytest.mark.slow)])
def full(request, monkeypatch):
    """Whether a long program trains for as long as it says. If not, this cuts it short."""
    if request.param == "full":
        return True
    preset, start, fit = nk.preset, nk.Run.start, nk.Run.fit

    def short_preset(*args, **options):
        return preset(*args, **options | {"steps": PRESET_STEPS, "batch_size": 3})

    def short_start(run, **amount):
        start(run, LONG_STEPS if amount else None)

    def short_fit(run, steps=None, epochs=None):
        fit(run, LONG_STEPS if epochs else steps and min(steps, LONG_STEPS))

    monkeypatch.setattr(nk, "preset", short_preset)
    monkeypatch.setattr(nk.Run, "start", short_start)
    monkeypatch.setattr(nk.Run, "fit", short_fit)
    return False


def guide(name):
    return manual.execute(GUIDES / f"{name}.md")


def gain(truth, before, after):
    """In decibels."""
    score = functools.partial(psnr, np.float64(truth), data_range=1)
    return score(np.float64(after)) - score(np.float64(before))


def held_out_gain(run):
    return run.best.metrics["psnr"] - run.best.metrics["baseline_psnr"]


def weights(run):
    return {key: value.tobytes() for key, value in run.model.state_dict().items()}


def test_readme(full):
    names = manual.execute(manual.ROOT / "README.md")
    assert names["shown"][0].run is names["run"]
    assert held_out_gain(names["run"]) > (8 if full else 1)


def test_tutorial(full):
    names = manual.execute(manual.DOCS / "tutorial.md")
    run, noisy, clean = names["run"], names["noisy"], names["clean"]
    assert gain(names["photo"], noisy, clean) > (8 if full else 2)
    assert len(run.edits) == 1
    assert np.array_equal(names["slower"].history["loss"][:100], run.history["loss"][:100])
    assert np.array_equal(names["denoiser"].predict(noisy), clean)


def test_denoise(full):
    names = guide("denoise")
    assert gain(names["photos"][0], names["noisy"], names["clean"]) > (8 if full else 1)


def test_self_denoise(full):
    names = guide("self-denoise")
    assert len(names["report"].written) == 4
    clean = 65535 * nk.get_images("clean", "auto")[3]
    assert gain(nk.sample_images("L")[3], names["noisy"][3] / 30, clean / 30) > (7 if full else 2)


def test_painting():
    names = guide("painting")
    assert names["shown"][0].run is names["run"]
    assert names["run"].classes == ["gravel", "grass"]
    assert set(np.unique(np.split(names["patches"], 2)[0])) == {False, True}


def test_segment(full):
    names = guide("segment")
    assert np.mean(names["labels"] == names["masks"][3][..., 0]) > (0.85 if full else 0.62)


def test_volumes(full, monkeypatch):
    if not full:
        monkeypatch.setattr(nk, "preset", functools.partial(nk.preset, size=(4, 16, 16)))
    names = guide("volumes")
    assert np.mean(names["labels"] == names["truth"]) > (0.95 if full else 0.85)
    assert names["own"].steps_done == 10


def test_large_data(full):
    names = guide("large-data")
    levels = names["found"].images
    assert [level.scale["x"] for level in levels] == [0.65, 1.3, 2.6]
    is_right = (np.asarray(levels[0].data) > 0) == names["truth"][400:]
    assert is_right.mean() > (0.94 if full else 0.85)


def test_instances(full):
    names = guide("instances")
    scores = assigned_scores([(names["found"], names["labels"][-1])])
    assert scores["f1"] > (0.9 if full else 0.6)
    (table,) = Path("found").glob("*.csv")
    assert len(table.read_text().splitlines()) == 1 + names["found"].max()


def test_classify(full):
    names = guide("classify")
    assert names["run"].classes == ["brick", "grass", "gravel"]
    assert names["run"].best.metrics["auc"] > (0.95 if full else 0.7)
    assert len(Path("results/predictions.csv").read_text().splitlines()) == 1 + 3 * 144


def test_upscale(full):
    names = guide("upscale")
    assert names["large"].shape == (240, 240, 3)
    assert held_out_gain(names["run"]) > (0.2 if full else -0.5)  # It starts below bicubic.


def test_pairs(full):
    names = guide("pairs")
    assert gain(names["sharp"][0], names["blurred"][0], names["sharpened"]) > (2 if full else 0.02)


def test_images(full):
    names = guide("images")
    with tifffile.TiffFile("clean/stack.tif") as file:
        clean = file.asarray()
        assert (file.series[0].axes, file.imagej_metadata["spacing"]) == ("ZYX", 2)
    assert clean.dtype == np.uint16
    before, after = ((counts - 100.0) / 50 for counts in (names["counts"], clean))
    assert gain(names["scenes"], before, after) > (5 if full else 1)


def test_command_line(full):
    manual.write_noisy_images(Path("noisy"), side=384 if full else 96)
    assert [cli.main(command) for command in manual.commands(GUIDES / "command-line.md")] == [0] * 3
    assert Path("my-run/reconstructions.png").exists()
    noisy, clean = (tifffile.imread(f"{folder}/camera.tif") for folder in ("noisy", "clean"))
    truth = nk.sample_images("L")[3][: len(noisy), : len(noisy), 0]
    assert gain(truth, (noisy - 2.0) / 60, (clean - 2.0) / 60) > (6 if full else 1)
    assert np.abs(packages.predict("denoiser.zip", noisy[..., None])[..., 0] - clean).max() < 0.51


def test_web_page(tmp_path):
    """The tests in `browser` go on from here."""
    manual.write_noisy_images(Path("noisy"), side=32)
    [(command, *arguments)] = manual.commands(GUIDES / "web-page.md")
    assert command == "dashboard"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with page.dashboard(tmp_path, *arguments) as (_, address), opener.open(address) as reply:
        assert "Start training" in reply.read().decode()
    assert len(list(tmp_path.glob("nbkit-work/noisy-*"))) == 1


def test_dashboard():
    panel, row = guide("dashboard")["shown"]
    assert [type(child) for child in row.children] == [nk.LayerPanel, nk.ReconstructionPanel]
    panel.refresh()
    assert len(panel.shown.rows) == 6
    assert Path("loss.pdf").read_bytes().startswith(b"%PDF")


def test_steering():
    names = guide("steering")
    run, tuned = names["run"], names["tuned"]
    assert [edit.step for edit in run.edits] == [200, 400, 600]
    assert (run.steps_done, run.optimizers["default"].schedule) == (800, nk.CosineSchedule(8))
    assert run.history["learning_rate/default"][[199, 200]] == pytest.approx([1e-3, 0.75 * 5e-3])
    unchanged = {key for key, value in weights(tuned).items() if value == weights(run)[key]}
    assert unchanged == {key for key in weights(run) if key.startswith("encoder")}
    assert [edit.step for edit in names["steered"].edits][:2] == [25, 50]


def test_logging():
    names = guide("logging")
    errors = [np.square(x - names["clean"]).mean() for x in (names["noisy"], names["batch"])]
    assert (names["step"], names["shown"][0].tabs.value) == (400, "Images")
    assert errors[1] < errors[0] / 3
    events.assert_has_history("logs", names["run"])


def test_rewinding():
    names = guide("rewinding")
    run = names["run"]
    assert (run.steps_done, len(run.edits)) == (400, 0)
    assert run.branches[0].history["loss"][-20:].mean() > 3 * run.history["loss"][-20:].mean()
    assert 1e-4 < names["search"].suggestion < 0.03


def test_saving():
    names = guide("saving")
    unbroken = nk.Run(names["model"], names["data"], nk.Adam(3e-3))
    unbroken.fit(epochs=4)
    assert weights(names["later"]) == weights(unbroken)


def test_sweeps():
    names = guide("sweeps")
    assert names["sweep"].best.settings["rate"] == 3e-3
    assert len(names["table"]) == 4
    assert names["table"].differences == ["optimizer.learning_rate", "seed"]


def test_own_model(full):
    names = guide("own-model")
    assert names["run"].best.metrics["psnr"] > (24 if full else 14)
    assert "loss/kl" in names["run"].history
    assert "loss/edges" in names["sharper"].history
    assert names["sharper"].optimizers["default"].rate(0.25) == pytest.approx(5e-4)


def test_training_step():
    names = guide("training-step")
    losses = names["run"].history["loss"]
    assert losses[-20:].mean() < losses[0] / 4
    across, down = (names["drawn"].mean(axis).max((1, 2)) for axis in (2, 1))
    assert (down > across).tolist() == [False] * 4 + [True] * 4
    assert (names["gan"].steps_done, names["samples"].shape) == (100, (16, 8, 8, 1))
    assert names["wgan"].history["loss/d_penalty"].all()
    assert names["large"].steps_done == 4


def test_batches():
    names = guide("batches")
    assert names["data"].batch(0)[0]["instrument"].dtype == np.int64
    assert names["run"].history["validation/accuracy"][-1] > 0.9


def test_pytorch():
    names = guide("pytorch")
    losses = names["run"].history["loss"]
    assert losses[-20:].mean() < 0.06  # The noise alone gives 0.08.
    assert names["faster"].history["loss"].mean() == pytest.approx(losses[-32:].mean(), rel=0.2)


def test_export(full):
    names = guide("export")
    exported = names["output"][0].transpose(1, 2, 0)
    assert np.allclose(exported, names["run"].predict(names["noisy"]), atol=1e-4)
    assert gain(names["photos"][6], names["noisy"], exported) > (7 if full else 1)
    packaged = packages.predict("denoiser.zip", 255 * names["noisy"])
    assert np.allclose(packaged / 255, exported, atol=1e-4)


def test_gpu(full):
    names = guide("gpu")
    assert names["run"].steps_done == (200 if full else PRESET_STEPS)
    assert any(row.gflops for row in names["profile"].rows)


def test_workers():
    names = guide("workers")
    with names["cluster"]:
        assert names["session"].runs == [names["run"]]
        local = nk.Run(names["model"], names["data"], nk.Adam())
        local.fit(steps=200)
        assert weights(names["run"]) == weights(local)


@pytest.mark.parametrize("path", sorted(GUIDES.glob("*.md")), ids=lambda path: path.stem)
def test_a_guide_opens_with_a_tested_program_and_a_picture(path):
    assert f"test_{path.stem.replace('-', '_')}" in globals()
    opening = path.read_text().partition("\n## ")[0]
    assert re.search(r"^```(python|sh)$.*^!\[", opening, re.M | re.S)


def test_the_reference_has_every_public_name():
    text = "".join(path.read_text() for path in manual.DOCS.glob("api/*.md"))
    names = [name for name, *_ in public() if "." not in name.removeprefix("functional.")]
    assert sorted(re.findall(r"^::: nbkit\.(.*)", text, re.M)) == sorted(names)


def test_every_page_is_in_the_menu_and_every_picture_on_a_page():
    menu = re.findall(r"[\w/-]+\.md", (manual.ROOT / "mkdocs.yml").read_text())
    pages = list(manual.DOCS.rglob("*.md"))
    assert sorted(manual.DOCS / name for name in menu) == sorted(pages)
    shown = {name for path in pages for name in re.findall(r"images/([\w.-]+)\)", path.read_text())}
    assert shown == {path.name for path in manual.DOCS.glob("images/*")}


def test_links_into_the_manual_lead_somewhere():
    """`make docs` checks those within it."""
    files = [*manual.ROOT.glob("*.md"), *manual.ROOT.glob("nbkit/**/*.py")]
    for file in files:
        for name, anchor in re.findall(r"docs/([\w/-]+\.\w+)#?([\w-]*)", file.read_text()):
            assert (manual.DOCS / name).exists(), f"{file} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (manual.DOCS / name).read_text(), re.M)
                assert anchor in [
                    re.sub("[`,]", "", h).lower().replace(" ", "-") for h in headings
                ], file

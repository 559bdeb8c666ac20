import argparse
import functools
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.cli import lab, main, train
from nbkit.images import digests
from nbkit.run.io.checkpoint import Checkpoint
from tests.support import small
from tests.support.balls import write_balls
from tests.support.files import write
from tests.support.marks import first_quick


def test_lab_copies_the_notebooks_but_never_over_a_users(tmp_path):
    (tmp_path / lab.FIRST).write_text("mine")
    assert main(["lab", str(tmp_path), "--copy-only"]) == 0
    assert (tmp_path / lab.FIRST).read_text() == "mine"
    assert len(list(tmp_path.glob("*.ipynb"))) == len(lab.packaged_notebooks()) >= 3


@pytest.mark.parametrize(("count", "label"), [(1, "Training image"), (4, "Held out")])
@pytest.mark.usefixtures("in_tmp_path")
def test_train_writes_a_picture(tmp_path, capsys, count, label):
    for i, pixels in enumerate([*small.pictures(count, 40, 40), *small.pictures(1, 5, 5)]):
        Image.fromarray(pixels).save(tmp_path / f"{i}.jpg")
    out = tmp_path / "out.png"
    command = ["train", str(tmp_path), "--task=autoencode", "--steps=150", "--size=16"]
    assert main([*command, f"--out={out}"]) == 0
    printed = capsys.readouterr()
    assert float(printed.out.split(f"{label}: PSNR ")[1].split()[0]) > 15
    assert "A redrawn image is never better than the original." in printed.out
    assert f"{count}.jpg (at 5×5" in printed.err
    assert np.asarray(Image.open(out)).std() > 20
    assert main([*command, f"--out={out}"]) == 0  # The pictures are not taken for new images.
    assert "going on from step 150" in capsys.readouterr().out


def test_an_error_is_one_line_and_a_failing_status(tmp_path, capsys):
    assert main(["train", str(tmp_path), "--task=denoise"]) == 1
    assert capsys.readouterr().err.startswith("nbkit: No images in")


@pytest.fixture
def labelled(in_tmp_path):
    """Four 16-bit images, of which three have a mask."""
    for i, pixels in enumerate(small.pictures(4, 24, 24)):
        write(f"images/cell_{i}.tif", pixels[..., 0] * np.uint16(16))
        if i:
            write(f"masks/mask_{i}.png", np.where(pixels[..., 0] > 128, 7, 0).astype(np.uint8))
    return ["train", "images", "--task=segment", "--targets=masks", "--size=16"]


def test_train_restore_and_export(labelled, capsys):
    import onnxruntime

    labelled += ["--normalize=percentile"]  # The masks are a threshold on the counts.
    assert main([*labelled, "--steps=100"]) == 0
    printed = capsys.readouterr()
    assert "Training on 2 of 3 images" in printed.out
    assert "3 of 4 images that have a mask" in printed.err
    assert float(re.search(r"class 7: IoU (\S+),", printed.out)[1]) > 0.8
    model = re.search(r"The model is (.+)\. Apply", printed.out)[1]
    assert main([*labelled, "--steps=100"]) == 0
    assert "going on from step 100" in capsys.readouterr().out

    assert main(["restore", model, "images", "out"]) == 0
    image, labels = (tifffile.imread(f"{folder}/cell_0.tif") for folder in ("images", "out"))
    assert (labels == np.where(image > 128 * 16, 7, 0)).mean() > 0.9
    Path("images/cut.png").write_bytes(Path("masks/mask_1.png").read_bytes()[:60])
    assert main(["restore", str(Path(model).parent), "images", "out"]) == 1
    printed = capsys.readouterr()
    assert "could not restore cut.png" in printed.err
    assert "4 already there" in printed.out

    assert main(["export", model, "model.onnx"]) == 0
    batch = {"input": image[None, None] / np.float32(65535)}
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, batch)
    np.testing.assert_array_equal(7 * output[0].argmax(axis=0), labels)


@pytest.mark.slow
def test_the_size_and_the_precision_are_chosen_by_flags(labelled, capsys):
    command = [*labelled, "--steps=1", "--batch-size=2", "--device=reference"]
    assert main([*command, "--model-size=large", "--precision=bf16"]) == 0
    printed = capsys.readouterr().out
    assert "The model is the large one" in printed
    recipe = Checkpoint.read(re.search(r"saving to (.+)\.", printed)[1]).document["recipe"]
    assert (recipe["model"]["name"], recipe["precision"]) == ("large", "bf16")
    assert recipe["optimizer"]["mapping"]["default"]["learning_rate"] == 1e-3


@pytest.mark.parametrize("number", first_quick([signal.SIGINT, signal.SIGTERM]))
def test_train_goes_on_after_a_signal_as_if_there_had_been_none(
    labelled, capsys, monkeypatch, number
):
    command, preset = ["train", "images", "--task=self-denoise", "--steps=60"], nk.preset
    assert main([*command, "--directory=whole"]) == 0

    def interrupt(moment):
        if moment.step == 20:
            os.kill(os.getpid(), number)
        time.sleep(0.05)

    with monkeypatch.context() as patch:
        patch.setattr(nk, "preset", functools.partial(preset, callbacks=[nk.every(1, interrupt)]))
        assert main([*command, "--directory=images/stopped"]) == 130
    assert "The same command goes on" in capsys.readouterr().err
    assert 20 <= nk.Run.load("images/stopped").steps_done < 60
    for _ in range(2):  # The second finds the first one's picture among the images.
        assert main([*command, "--directory=images/stopped"]) == 0
    small.assert_same_weights(nk.load_model("whole"), nk.load_model("images/stopped"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train images --task segment", "--task segment needs --targets"),
        ("train images --task denoise --targets masks", "--targets goes with"),
        ("train images --task upscale --noise 0.1", "--noise goes with --task denoise"),
        ("restore missing.nbkit images out", "missing.nbkit"),
        ("restore images/cell_0.tif images out", "cell_0.tif"),
        ("train images --task segment --targets masks --size 99", "use --size 24 or less"),
        ("train images --task instances", "--task instances needs --targets"),
        ("train images --task denoise --dims 3", "nbkit: --dims 3 needs slices in a row"),
        ("train images --task denoise --dims 2 --size 4x8x8", "--size 4x8x8 has three sides"),
        ("export missing.nbkit model.pt", ".onnx"),
    ],
)
def test_a_mistake_names_the_flag_or_the_file(labelled, capsys, arguments, message):
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--size=1,024", "as in 16x64x64, not '1,024'"),
        ("--noise=1,500", "--noise: 1,500 could be 1.5 or 1500. Type one of those."),
        ("--noise=0.1,0.2", "--noise: give a number, such as 0.1, not '0.1,0.2'"),
        ("--learning-rate=abc", "--learning-rate: give a number"),
        ("--steps=2,5", "--steps: give a whole number, not '2,5'"),
        ("--seed=True", "--seed: give a whole number"),
        ("--ignore=white", "--ignore: give a whole number, a '#rrggbb' colour or none"),
    ],
)
def test_a_value_that_is_not_its_flags_kind_of_number_is_refused(capsys, flag, message):
    with pytest.raises(SystemExit):
        main(["train", "images", "--task=denoise", flag])
    assert message in capsys.readouterr().err


def test_flags_take_numbers_as_the_panels_do():
    train.add_arguments(parser := argparse.ArgumentParser())
    given = "images --task=denoise --noise=0,2 --learning-rate=1e-3 --steps=1,500 --seed=007"
    options = parser.parse_args(given.split())
    assert (options.noise, options.learning_rate) == (0.2, 0.001)
    assert (options.steps, options.seed) == (1500, 7)


def test_a_model_of_a_users_own_code_is_sent_to_python(labelled, capsys):
    class Own(nk.Module):
        def __init__(self):
            super().__init__()
            self.conv = nk.Conv(3, 1)

        def forward(self, x):
            return self.conv(x)

    nk.Run(Own(), small.crops(), nk.Adam()).save("own.nbkit")
    assert main(["restore", "own.nbkit", "images", "out"]) == 1
    assert "only Python can apply it" in capsys.readouterr().err


def test_classes_can_be_listed(labelled, capsys):
    assert main([*labelled, "--steps=1", "--classes", "0", "9"]) == 1
    assert "not one of the classes [0, 9]" in capsys.readouterr().err
    assert main([*labelled, "--steps=1", "--classes", "0", "7", "--blank=background"]) == 0
    assert "class 7: IoU" in capsys.readouterr().out


def test_train_needs_a_task(labelled, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "images"])
    assert "required: --task" in capsys.readouterr().err


def test_one_corrected_pixel_in_a_large_set_starts_a_run_of_its_own(in_tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "LARGE_BYTES", 0)
    image = small.pictures(1, 200, 200)[0][..., 0].copy()
    for _ in range(2):
        image[60, 0] += 1
        write("images/a.tif", image)
        assert main(["train", "images", "--task=denoise", "--steps=1", "--size=8"]) == 0
    assert len(list(Path("nbkit-runs").iterdir())) == 2


def test_probabilities_are_written_in_place_of_classes(labelled, capsys):
    assert main([*labelled, "--steps=1", "--directory=masker"]) == 0
    for out, flags in ("classes", []), ("sure", ["--probabilities"]):
        assert main(["restore", "masker", "images", out, *flags]) == 0
    shares = nk.get_images("sure", "native")[0]
    np.testing.assert_allclose(shares.sum(axis=2), 1, atol=1e-5)
    np.testing.assert_array_equal(7 * shares.argmax(axis=2), tifffile.imread("classes/cell_0.tif"))
    small.run().save("denoiser.nbkit")
    assert main(["restore", "denoiser.nbkit", "images", "out", "--probabilities"]) == 1
    assert re.fullmatch(r"nbkit: --probabilities [^=]+", capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize(
    ("flags", "trained_on", "views"),
    first_quick(
        [
            ("--size=8x16x16", "slices, in volumes of 8 × 16 × 16", 2),
            ("--dims=2 --size=16", "images", 1),
        ]
    ),
)
@pytest.mark.usefixtures("in_tmp_path")
def test_objects_are_counted_in_volumes_or_in_slices(capsys, flags, trained_on, views):
    write_balls(Path(), (16, 24, 24), count=2)
    command = "train nuclei --task instances --targets labels --directory counter --batch-size 2"
    assert main([*command.split(), *flags.split(), "--steps=30"]) == 0
    printed = capsys.readouterr().out
    assert f"Training on 16 of 32 {trained_on} (" in printed
    f1, found = re.search(r"Held out: F1 ([\d.]+), .* It finds (\d+) objects", printed).groups()
    assert float(f1) > 0.5
    assert Image.open("counter/reconstructions.png").width == 1120 * views
    assert main(["restore", "counter", "nuclei", "found"]) == 0
    rows = [len(path.read_text().splitlines()) - 1 for path in Path("found").glob("*.csv")]
    assert len(rows) == 2
    assert int(found) in rows

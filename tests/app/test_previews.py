"""Coloured previews of label images, and the size of enlarged ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.app import previews
from nbkit.cli import main
from nbkit.images.writing import ResultStack
from nbkit.plots.rendering.pictures import label_colours
from tests.support.balls import write_balls
from tests.support.cells import cells, photon_counts
from tests.support.files import write
from tests.support.workspace import noisy_folder, settled

PREVIEW = "previews/{}.nbkit-preview.png"


def saved(task, name="model.nbkit", source="images", steps=20, **options):
    with nk.preset(task, source, steps=steps, **options) as run:
        run.fit(progress=False)
        run.save(name)
    return name


@pytest.fixture
def masker():
    for index, (image, mask) in enumerate(zip(*cells(3, 40), strict=True)):
        write(f"images/{index}.tif", photon_counts(image, 50)), write(f"masks/{index}.png", mask)
    return saved("segment", targets="masks", size=16, ignore=None)


def assert_shows(picture, labels):
    """Each label has one colour, and each colour one label."""
    pairs = np.unique(np.dstack([labels, picture]).reshape(-1, 4), axis=0)
    assert len(pairs) == len(np.unique(labels)) == len(np.unique(pairs[:, 1:], axis=0)) > 1
    assert picture.max() > 200


def test_the_command_draws_previews_and_writes_the_labels_that_python_does(masker, capsys):
    assert main(["restore", masker, "images", "out"]) == 0
    assert "3 written to out" in (printed := capsys.readouterr().out)
    assert f"{Path('out/previews')} shows them in colour" in printed
    assert main(["restore", masker, "images", "bare", "--no-previews"]) == 0
    nk.load_model(masker).restore("images", "python")
    assert not list(Path().glob("[bp]*/previews"))
    for name in "0.tif", "1.tif", "2.tif":
        assert Path("out", name).read_bytes() == Path("python", name).read_bytes()
        picture = np.asarray(Image.open(Path("out", PREVIEW.format(name))))
        assert_shows(picture[:40, :40], tifffile.imread(f"out/{name}"))

    nk.load_model(masker).restore("images/0.tif", "out", probabilities=True)
    assert sorted(path.name[0] for path in Path("out/previews").iterdir()) == ["1", "2"]


def test_no_picture_of_the_pages_results_is_taken_for_an_image_or_a_mask(masker, opened):
    (workspace := opened()).apply("images", masker)
    (result,) = settled(workspace)["results"]
    assert "the folder previews shows them in colour" in result["text"]
    shutil.copytree(result["path"], "copy", ignore=shutil.ignore_patterns(".*", "*.nbkit"))
    assert len(list(Path("copy").rglob("*.png"))) == 3 + 2  # Those two are the report's.
    Image.open(first := Path("copy", PREVIEW.format("0.tif"))).save(first)  # It loses its mark.
    Path("copy", PREVIEW.format("1.tif")).rename("copy/images/1.png")
    for source in "copy", "copy/**/*", shutil.make_archive("copy", "zip", "copy"):
        found = nk.get_images(source, "labels")
        assert (found.names, found.skipped) == ([f"images/{n}.tif" for n in range(3)], {})
    assert nk.get_pairs("images", "copy/images").targets.names == ["0.tif", "1.tif", "2.tif"]
    for source in "copy/images/1.png", "copy/report":
        with pytest.raises(ValueError, match="it is a preview that nbkit drew"):
            nk.get_images(source)


@pytest.mark.parametrize(("count", "height", "width"), [(1, 70, 201), (5, 33, 20), (40, 90, 64)])
def test_a_preview_of_any_size_is_read_in_small_windows(monkeypatch, rng, count, height, width):
    monkeypatch.setattr(previews, "LONGEST_SIDE", 64)
    monkeypatch.setattr(previews, "READ_SIDE", 25)
    labels, asked = rng.integers(0, 900, (count, height, width, 1)), []

    def read(positions, window):
        asked.append((*positions, labels[0][window].size))
        return labels[positions][:, *window]

    result = ResultStack(None, None, count, height, width, 1, labels.dtype, read)
    Path("a.png").write_bytes(previews.draw([result], nk.Conv(1, 1).image_encoding.targets))
    places, sizes = zip(*asked, strict=True)
    assert (len(set(places)), max(sizes) <= 25**2) == (min(count, 16), True)
    assert max(places) - min(places) >= 0.9 * (count - 1)
    step = {1: 4, 5: 2, 40: 6}[count]
    expected = label_colours(labels[min(places), ::step, ::step, 0])
    picture = np.asarray(Image.open("a.png"))[previews.LINE * (count > 1) :]
    np.testing.assert_array_equal(picture[: len(expected), : expected.shape[1]], expected)


@pytest.mark.slow
def test_objects_in_a_stack_have_their_colours_in_the_preview():
    write_balls(Path(), (16, 24, 24), count=2)
    options = {"targets": "labels", "size": (8, 16, 16), "batch_size": 2}
    model = saved("instances", source="nuclei", steps=40, **options)
    assert main(["restore", model, "nuclei", "out"]) == 0
    labels = tifffile.imread("out/well_0.tif")
    picture = np.asarray(Image.open(Path("out", PREVIEW.format("well_0.tif"))))
    down, across = 24 + previews.LINE + previews.GAP, previews.LEAST_CELL + previews.GAP
    assert_shows(picture[2 * down + previews.LINE :, across:][:24, :24], labels[9])


def test_painted_classes_have_their_colours_in_the_preview_of_an_array():
    write("images/a.npy", photon_counts(cells(2, 40)[0], 50))
    with nk.preset("segment", "images", axes="ZYX", classes=["rest", "cell"], size=16) as run:
        run.save("model.nbkit")
    assert main(["restore", "model.nbkit", "images", "out", "--axes=ZYX"]) == 0
    colours = nk.load_model("model.nbkit").image_encoding.targets.class_colours
    picture = np.asarray(Image.open(Path("out", PREVIEW.format("a.npy"))))
    second = picture[previews.LINE :, previews.LEAST_CELL + previews.GAP :][:40, :40]
    np.testing.assert_array_equal(second, colours[np.load("out/a.npy")[1]])


def test_an_enlarged_result_states_its_size(opened, capsys):
    noisy_folder()
    model = saved("upscale", steps=1)
    write("new/a.png", np.ones((20, 30), np.uint8))
    for _ in "written", "already there":
        assert main(["restore", model, "new", "out"]) == 0
        assert "a.png is 60 × 40 pixels, from 30 × 20." in capsys.readouterr().out
    assert Image.open("out/a.png").size == (60, 40)
    (workspace := opened()).apply("images", model)
    (result,) = settled(workspace)["results"]
    assert result["text"] == "3 files written. Each is 64 × 64 pixels, from 32 × 32."
    assert "64 × 64 pixels" in Path(result["path"], "report.html").read_text()

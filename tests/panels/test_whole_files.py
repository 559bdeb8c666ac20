"""The viewer on split stacks, removed noise, refused uploads, and many channels."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.app import pictures, report
from nbkit.inference.predictor import new_predictor
from nbkit.plots.rendering.pictures import Scale
from nbkit.run import view_of
from tests.panels.test_steering import finished
from tests.panels.test_viewer import png, tiff
from tests.support import small, viewer


def whole(opened, run):
    panel = opened(nk.ReconstructionPanel(run))
    panel.whole.value = True
    return finished(panel)


@pytest.mark.parametrize("size", [8, (2, 8, 8)])
@pytest.mark.parametrize("is_read_twice", [False, True])
def test_a_split_stack_is_shown_in_full_with_each_slices_role(
    opened, tmp_path, size, is_read_twice
):
    (tmp_path / "a.tif").write_bytes(small.stack((8, 16, 16)))
    pixels, images = tifffile.imread(tmp_path / "a.tif"), nk.get_images(tmp_path, "auto")
    held_out = (nk.get_images(tmp_path, "auto") if is_read_twice else images)[:3]
    run = nk.Run(nk.Conv(1, 3), nk.Crops(images[3:], size, 2), nk.Adam(), validation=held_out)
    run.exclude(["a.tif[0]", "a.tif[7]"])
    panel = whole(opened, run)
    assert (panel.viewer.slice.value, panel.viewer.slice.max) == (1, 7)
    assert "Slices: excluded 0, 7; held out 1–2; trained on 3–6." in panel._notice.value
    assert ("may be too good" in panel._notice.value) == (size != 8)
    for panel.viewer.slice.value, role in (2, "held out"), (3, "trained on"), (7, "excluded"):
        scene = finished(panel).shown.scene
        np.testing.assert_allclose(255 * scene.x[..., 0], pixels[panel.viewer.slice.value], 1e-6)
        assert f"{scene.name} · {role}" in viewer.texts(panel.figure())


@pytest.mark.parametrize("dims", [2, 3])
def test_slices_without_a_mask_are_shown_too(opened, tmp_path, dims):
    (tmp_path / "a.tif").write_bytes(small.stack((24, 32, 32)))
    masks = 1 + (tifffile.imread(tmp_path / "a.tif") > 127).astype(np.uint8)
    masks[1::2] = 0
    (tmp_path / "masks").mkdir()
    tifffile.imwrite(tmp_path / "masks/a.tif", masks, imagej=True, metadata={"axes": "ZYX"})
    size = 16 if dims == 2 else (4, 16, 16)
    targets = tmp_path / "masks/a.tif"
    run = nk.preset("segment", tmp_path / "a.tif", targets=targets, ignore=0, size=size, dims=dims)
    panel = whole(opened, run)
    assert (panel.viewer.slice.max, panel.shown.scene.role) == (23, "held out")
    roles = []
    for panel.viewer.slice.value in 0, 1:
        roles.append(finished(panel).shown.scene.role)
    assert roles == ["trained on", "not labelled"]


def test_the_rest_of_an_image_follows_its_held_out_strip(opened):
    images = nk.get_images(small.pictures(1, 40, 20))
    data, strip = nk.Crops(images.region(rows=(0, 28)), 8, 2), images.region(rows=(28, 40))
    panel = whole(opened, small.run(data=data, validation=strip))
    for panel.viewer.file.value, role, rows in (0, "held out", 12), (1, "trained on", 28):
        scene = finished(panel).shown.scene
        assert (scene.role, len(scene.x)) == (role, rows)


@pytest.mark.parametrize("task", [{"noise": 0.05}, {"noise": 0, "self_supervised": True}])
def test_what_was_removed_can_be_chosen_with_or_without_a_target(opened, task):
    run, image = small.run(data=small.crops(**task)), small.pictures(1, seed=4)[0]
    panel = whole(opened, run)
    assert "removed" in panel.viewer.beside.options
    viewer.upload(panel, "mine.png", png(image))
    panel.viewer.plain.value, panel.viewer.beside.value = True, "removed"
    scene, beside = finished(panel).shown.scene, panel.viewer.beside
    assert (beside.options, beside.value) == (("input", "removed"), "removed")
    assert beside.layout.display is None
    reach = np.ptp(scene.scales[1][:2]) / 2
    expected = Scale(-reach, reach).rgb(image / 255 - run.predict(image))
    np.testing.assert_allclose(np.array(scene.pictures[0].levels[0]), expected, atol=1)


def test_a_refused_upload_shows_no_earlier_file_and_can_be_given_axes(opened, rng):
    panel = opened(nk.ReconstructionPanel(small.run()))
    array = rng.integers(0, 256, (3, 20, 30), np.uint8)
    np.save(unclear := io.BytesIO(), array)
    assert panel.axes.layout.display == "none"
    for refused in ("a.png", b"junk"), ("b.tif", b"", 10**10), ("c.npy", unclear.getvalue()):
        viewer.upload(panel, "good.png", png(small.pictures()[0]))
        viewer.upload(panel, *refused)
        assert refused[0] in panel._problem.value
        assert "good.png" not in viewer.texts(panel.figure())
    assert ("axes=" in panel._problem.value, panel.axes.layout.display) == (True, None)
    panel.axes.value = "ZZ"
    assert "ZZ" in finished(panel)._problem.value
    panel.axes.value = "'cyx'"
    panel.viewer.plain.value = True
    np.testing.assert_allclose(255 * finished(panel).shown.scene.x, array.transpose(1, 2, 0), 1e-6)
    assert panel._problem.value == ""
    viewer.upload(panel, "next.tif", tiff(array[0]))
    assert (panel.axes.value, panel.shown.scene.name) == ("", "next.tif")
    given = opened(nk.ReconstructionPanel(panel.run, images=unclear, axes="CYX"))
    assert finished(given).shown.scene.x.shape == (20, 30, 3)


def test_an_upload_that_the_model_cannot_take_leaves_no_pixels_of_the_last_file(opened, rng):
    panel = opened(nk.ReconstructionPanel(small.run()))
    viewer.upload(panel, "good.png", png(small.pictures()[0]))
    assert viewer.pixels(panel).std() > 10
    options = {"imagej": True, "metadata": {"axes": "CYX"}}
    with pytest.raises(ValueError, match=r"five\.tif cannot be shown"):
        viewer.upload(panel, "five.tif", tiff(rng.random((5, 20, 30), np.float32), **options))
    assert np.ptp(Image.open(io.BytesIO(panel.surface.frame["png"])).convert("L")) == 0


def channels_run(count, rng):
    images = nk.get_images(list(rng.random((2, 16, 16, count), np.float32)), "native", axes="YXC")
    model = nk.Autoencoder(nk.Encoder([4], 2), nk.Decoder([4], count))
    return nk.Run(model, nk.Crops(images, 8, 2), nk.Adam())


def slot(run):
    panel = nk.LoaderPanel(run)
    small.eventually(lambda: panel.refresh() or panel.shown.slots[0].state == "ready")
    return panel


@pytest.mark.parametrize("count", [3, 4])
def test_every_picture_says_so_if_it_leaves_channels_out(opened, rng, count):
    def says_so(panel, words="0–2 of"):
        return any(words in text for text in viewer.texts(finished(panel).figure()))

    run = channels_run(count, rng)
    board, loader = opened(nk.Dashboard(run)), opened(slot(run))
    board.tabs.value = "Samples"
    panels = [board.reconstructions, board.samples, board.layers, board.latent, board.branches]
    x = rng.random((6, 4, 4, count), np.float32)
    model, data = nk.Sequential(nk.Flatten(), nk.Dense(6)), nk.Arrays(x, np.arange(6), batch_size=2)
    panels.append(opened(nk.ConfusionPanel(nk.Run(model, data, nk.Adam(), loss="cross_entropy"))))
    assert [says_so(panel) for panel in [*panels, loader]] == [count > 3] * 7
    loader.slot.value, board.reconstructions.whole.value = 0, True
    assert [says_so(loader), says_so(board.reconstructions)] == [count > 3] * 2
    menu = board.reconstructions.display.channel
    assert menu.value == ("all" if count == 3 else "0–2")
    menu.value = 2
    assert says_so(board.reconstructions, f"channel 2 of {count}")


def test_the_pages_headings_say_so_too(rng):
    view = view_of(run := channels_run(5, rng))
    predictor = new_predictor(view.model(), view.device)
    shown = pictures.before_and_after("pairs", view.recipe, predictor, 0, run.history)
    assert shown.headings[:2] == ["Before, channels 0–2 of 5", "After, channels 0–2 of 5"]
    headings = report.example_headings({"example": "a.tif", "channels": [5, 1]})
    assert headings == ["Before, channels 0–2 of 5", "After"]

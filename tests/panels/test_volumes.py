"""Volumes in the panels: the slice slider, the XZ view, and how much is read and predicted."""

import io
import re

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.images.origins import Origin
from nbkit.inference.predictor import GraphPredictor
from nbkit.panels.inspecting import blocks, prediction
from nbkit.plots.rendering.pictures import NO_VALUE, Display
from nbkit.plots.rendering.section import Section
from nbkit.run.control import commands
from tests.panels.test_pictures import drawn
from tests.panels.test_viewer import middle, numbers, pointing, tiff
from tests.support import events, small, viewer
from tests.support.marks import first_quick

DEEP = {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "spacing": 1.5}}
"""Slices are three times as far apart as pixels."""


def stack(shape=(10, 16, 20), seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def volume_run(folder, model=None, shape=(10, 16, 20), scale=1, **options):
    for name, seed in ("train", 0), ("held", 1):
        tifffile.imwrite(folder / f"{name}.tif", stack(shape, seed), **DEEP)
    data = nk.Crops(nk.get_images(folder / "train.tif", "native"), (4, 8, 8), 2, scale=scale)
    model = model or nk.Autoencoder(nk.Encoder([4], 2), nk.Decoder([4], 1))
    return nk.Run(model, data, nk.Adam(1e-2), validation=folder / "held.tif", **options)


def grey(values):
    return np.rint(255 * np.clip(values, 0, 1))


def counting(monkeypatch, owner, name):
    """Returns a list that gets the arguments of each call."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


@pytest.mark.parametrize("seed", range(5))
def test_a_section_has_the_true_aspect_and_names_the_voxel_under_each_pixel(seed):
    rng = np.random.default_rng(seed)
    shape, spacing = rng.integers(3, 12, 3), tuple(rng.uniform(0.2, 2, 3))
    volume = np.moveaxis(np.indices(shape), 0, -1)
    for section in Section(0, rng.random(), spacing).views(volume.shape):
        plane, lengths = section.of(volume), np.delete(shape * spacing, section.axis)
        pixel = min(np.delete(spacing, section.axis))
        assert plane.shape[:2] == pytest.approx(lengths / pixel, abs=0.5)
        assert len(np.unique(plane.reshape(-1, 3), axis=0)) == shape.prod() / shape[section.axis]
        for row, column in rng.integers(0, plane.shape[:2], (9, 2)):
            z, y, x = plane[row, column]
            assert section.voxel(volume.shape, row, column) == f"x {x}, y {y}, z {z}"


def test_all_planes_of_a_volume_share_one_range():
    volume = np.random.default_rng(0).random((6, 9, 9, 1), np.float32) / 50
    volume[0] /= 10
    first, last = (Display(section=Section(0, at)).pictures(volume, volume)[0] for at in (0, 1))
    assert first.max() < 40 < 230 < last.max()


def test_the_slider_shows_each_plane_without_running_the_model(opened, tmp_path, monkeypatch):
    panel = opened(nk.ReconstructionPanel(run := volume_run(tmp_path), count=1))
    panel.refresh()
    asked, shown, slices = (
        counting(monkeypatch, commands.GetPreview, "apply"),
        panel.shown,
        panel.slices,
    )
    assert (slices.layout.display, slices.slice.max, slices.slice.value) == (None, 3, 2)
    slices.slice.value = 1
    for picture, volume in zip(drawn(panel), (shown.inputs, shown.outputs), strict=False):
        np.testing.assert_allclose(picture[..., 0], grey(volume[0, 1, ..., 0]), atol=1)
    slices.xz.value, slices.slice.value = True, 13
    np.testing.assert_array_equal(
        drawn(panel)[2][..., :1], grey(shown.targets[0, :, 13]).repeat(3, 0)
    )
    assert "XZ at y = 13" in viewer.texts(panel.figure())
    panel.refresh()
    box = panel._renderer.drawing.boxes[0]
    source = numbers(
        pointing(panel, box.left + box.width * 5.5 / 16, box.top + box.width * 7 / 16)
    )[0]
    assert source == grey(shown.inputs[0, 2, 13, 5, 0])
    slices.xz.value = False
    assert (slices.slice.value, asked) == (1, [])
    run.step(1)
    panel.refresh()
    assert (panel.shown.step, len(asked)) == (1, 1)


def test_during_training_too_the_slider_waits_for_no_model(opened, tmp_path, monkeypatch):
    monkeypatch.setattr("nbkit.panels.view.MODEL_SHARE", 1e-9)
    panel = opened(nk.ReconstructionPanel(run := volume_run(tmp_path), count=1))
    viewer.watch(panel)
    run.start(steps=10**8)
    small.eventually(
        lambda: panel.surface.frame["serial"] and run.steps_done > panel.shown.step + 2
    )
    step, panel.slices.slice.value = panel.shown.step, 0
    small.eventually(lambda: panel.shown.display.section.place < 0.25)
    assert panel.shown.step == step
    run.pause()
    small.eventually(lambda: panel.shown.step == run.steps_done)


def test_every_tab_follows_its_slider_and_a_flat_run_has_none(opened, tmp_path):
    log = nk.every(1, lambda moment: moment.log_image("in", stack((2, 4, 8, 8, 1))))
    board = opened(nk.Dashboard(run := volume_run(tmp_path, callbacks=[log])))
    run.step(1)
    board.refresh()
    small.eventually(lambda: all(slot.state == "ready" for slot in run.loader.inspect()))
    for tab in "Images", "Loader", "Samples", "Latent", "Branches":
        board.tabs.value, panel, seen = tab, board._panel(tab), []
        for xz, place in (False, 0), (False, 3), (True, 0), (True, 7):
            panel.slices.xz.value, panel.slices.slice.value = xz, place
            seen.append(next(picture for picture in drawn(panel) if picture is not None))
        assert len({picture.tobytes() for picture in seen}) == 4, tab
        assert len(seen[2]) - 12 == len(seen[0]) - (16 if tab == "Branches" else 8), tab
    assert {samples.ndim for slot in board.loader.shown.slots for samples in slot.samples} == {4}
    board.loader.slot.value = 0
    x = board.loader._close_up.slot.samples[0]
    np.testing.assert_array_equal(drawn(board.loader)[0][..., :1], grey(x[0, :, 7]).repeat(3, 0))
    for board.latent.view.value in "blend", "directions", "map":
        assert len(drawn(board.latent)[-1]) == (300 if board.latent.view.value == "map" else 12)
    assert (
        board.layers.shown.filters.pixels.shape[1] > 4 * 27
    )  # Three planes of each of four kernels.
    flat = opened(nk.Dashboard(small.run()))
    assert {p.slices.layout.display for p in (flat.reconstructions, flat.loader)} == {"none"}


def test_reports_and_tensorboard_show_both_views(tmp_path):
    volumes = stack((1, 4, 8, 8, 1))
    log = nk.every(1, lambda moment: moment.log_image("in", volumes))
    run = volume_run(tmp_path, callbacks=[log, nk.TensorBoard(tmp_path / "board")])
    run.step(1)
    run.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count('alt="Reconstructions"') == page.count('alt="A logged image"') == 2
    run.close()
    (logged,) = events.read(tmp_path / "board").Tensors("in")
    picture = np.asarray(Image.open(io.BytesIO(logged.tensor_proto.string_val[2])))[..., :1]
    np.testing.assert_array_equal(picture[:8], volumes[0, 2])
    np.testing.assert_array_equal(picture[-12:], volumes[0, :, 4].repeat(3, 0))


def test_a_tensor_of_volumes_is_logged_with_its_channels_last():
    import torch

    log = nk.every(1, lambda moment: moment.log_image("in", torch.zeros(2, 3, 4, 5, 6)))
    (run := small.run(callbacks=[log])).step(1)
    assert run.images["in"][0][1].shape == (2, 4, 5, 6, 3)


def test_a_small_volume_is_predicted_once_for_all_its_planes(opened, tmp_path, monkeypatch):
    panel = opened(nk.ReconstructionPanel(run := volume_run(tmp_path)))
    calls, truth = counting(monkeypatch, prediction, "predict"), stack(seed=1)
    panel.whole.value, panel.viewer.slice.value = True, 7
    panel.refresh()
    result = run.predict(truth)
    np.testing.assert_allclose(panel.shown.scene.result, result[7], atol=1e-5)
    panel.viewer.slices.xz.value, panel.viewer.slice.value = True, 3
    panel.refresh()
    np.testing.assert_allclose(panel.shown.scene.result, result[:, 3].repeat(3, 0), atol=1e-5)
    x, y, z, source, *_ = numbers(pointing(panel, 100, 190))
    assert (y, source) == (3, truth[int(z), 3, int(x)])
    assert (len(calls), panel._notice.value, panel.slices.layout.display) == (1, "", "none")
    assert panel.shown.scene.score == f"{run.evaluate()['psnr']:.1f} dB"


@pytest.mark.parametrize("plain", [False, True])
def test_each_time_point_of_an_upload_is_a_volume_with_its_own_voxels(opened, tmp_path, plain):
    panel, series = opened(nk.ReconstructionPanel(volume_run(tmp_path))), stack((2, 5, 16, 20))
    options = DEEP | {"metadata": {"axes": "TZYX", "spacing": 1}}
    viewer.upload(panel, "series.tif", tiff(series, **options))
    panel.viewer.plain.value, panel.viewer.file.value, panel.viewer.slices.xz.value = plain, 1, True
    panel.refresh()
    scene = panel.shown.scene
    assert (scene.name, scene.target is None) == ("series.tif T=1", plain)
    np.testing.assert_array_equal(grey(scene.x[..., 0]), series[1, :, 8].repeat(2, 0))
    panel.viewer.slices.xz.value = False
    viewer.upload(panel, "plane.tif", tiff(series[0, 0]))
    assert panel.shown.scene.result.shape == (16, 20, 1)
    viewer.upload(panel, "untagged.tif", tiff(series[0]))  # `restore` takes it as a volume too.
    assert (panel.shown.scene.name, panel.shown.scene.volume[1]) == ("untagged.tif", (5, 16, 20, 1))


@pytest.mark.parametrize("plain", [False, True])
def test_of_a_large_volume_only_a_block_is_read_and_predicted(opened, tmp_path, monkeypatch, plain):
    for name, value in ("WHOLE_VOXELS", 1000), ("WIDEST", 16), ("THINNEST", 4):
        monkeypatch.setattr(blocks, name, value)
    run, volume = volume_run(tmp_path), stack((91, 45, 70), seed=2)
    result = run.predict(volume)
    tifffile.imwrite(tmp_path / "large.tif", volume, **DEEP)
    panel = opened(nk.ReconstructionPanel(run, images=tmp_path / "large.tif"))
    panel.viewer.plain.value = plain
    panel.refresh()
    batches, planes = (
        counting(monkeypatch, GraphPredictor, "forward"),
        counting(monkeypatch, Origin, "pixels"),
    )
    for xz, place, centre in (False, 90, (0.9, 0.1)), (False, 21, (0, 1)), (True, 30, (0.5, 0.3)):
        panel.viewer.slices.xz.value, panel.viewer.slice.value = xz, place
        panel.viewer.look = panel.viewer.look._replace(centre=centre)
        batches.clear(), planes.clear(), panel.refresh()
        scene, section = panel.shown.scene, panel.shown.scene.volume[0]
        known = np.isfinite(scene.result)
        assert known[
            tuple(int(c * (n - 1)) for c, n in zip(centre[::-1], known.shape, strict=False))
        ]
        np.testing.assert_allclose(scene.result[known], section.of(result)[known], atol=1e-5)
        shown = np.isfinite(scene.x)
        np.testing.assert_array_equal(grey(scene.x[shown]), section.of(volume[..., None])[shown])
        assert known.mean() < 0.2
        assert xz or shown.all()
        assert 0 < sum(batch.size for _, batch in batches) < volume.size / 5
        assert len({page for _, page, _ in planes}) < len(volume) / 2
    assert "has been run on 16 × 4 × 16 voxels" in panel._notice.value
    assert tuple(viewer.pixels(panel)[440, 480]) == NO_VALUE
    batches.clear()
    panel.viewer.slice.value = 29
    panel.refresh()
    assert (panel.shown.scene.volume[0].number(volume.shape), batches) == (29, [])


def test_a_hard_slice_is_shown_with_those_around_it(opened, tmp_path):
    run, volume = volume_run(tmp_path, shape=(5, 8, 8)), stack((5, 8, 8))
    panel = opened(nk.Dashboard(run)).samples
    panel.which.value = "training"
    panel._set_visible(True)
    targets = drawn(panel)[1::3]
    for sample, picture in zip(panel._data().samples, targets, strict=True):
        np.testing.assert_array_equal(picture[..., 0], volume[int(sample.name[-2])])
        assert np.isfinite(sample.target).all()
    assert len(targets) == 4


def test_a_classifier_of_volumes_shows_its_mistakes(opened):
    x = stack((6, 3, 4, 5, 1)) / np.float32(255)
    data = nk.Arrays(x, np.arange(6) % 3, batch_size=2)
    run = nk.Run(nk.Sequential(nk.Flatten(), nk.Dense(3)), data, nk.Adam(), loss="cross_entropy")
    panel = opened(nk.ConfusionPanel(run))
    panel.refresh()
    panel.slices.xz.value, panel.slices.slice.value = True, 3
    worst = panel.shown.confusion.mistakes[0].sample
    np.testing.assert_array_equal(drawn(panel)[1][..., :1], grey(worst[:, 3]))
    whole = opened(nk.ReconstructionPanel(run))
    whole.whole.value = True
    whole.refresh()
    assert re.search(r"z 1: input .+ · result class", pointing(whole, 150, 200))


def test_an_enlarged_volume_keeps_its_aspect(opened, tmp_path):
    model = nk.Sequential(nk.Conv(1, 1), nk.Upsample((1, 2, 2)))
    run = volume_run(tmp_path, model, (10, 32, 32), scale=2)
    panel = opened(nk.ReconstructionPanel(run, count=1))
    panel.slices.xz.value = True
    assert {picture.shape for picture in drawn(panel)} == {(12, 32, 3)}
    panel.whole.value = panel.viewer.slices.xz.value = True
    panel.refresh()
    assert panel.shown.scene.x.shape == panel.shown.scene.target.shape == (30, 32, 1)


def own_model_run(folder, *layers):
    return volume_run(folder, nk.Sequential(*layers))


def torch_run(folder):
    import torch

    return volume_run(folder, torch.nn.Sequential(torch.nn.Conv3d(1, 1, 3, padding=1)))


def preset_run(folder, task, axes):
    counts = stack((16, 32, 32))
    options = {"imagej": True, "metadata": {"axes": axes}}
    tifffile.imwrite(folder / "a.tif", counts, **options)
    tifffile.imwrite(folder / "mask.tif", np.uint8(counts > 128), **options)
    targets = {"targets": folder / "mask.tif"} if task == "segment" else {}
    return nk.preset(task, folder / "a.tif", steps=1, size=(4, 8, 8), batch_size=2, **targets)


KINDS = {
    "one size": lambda at: own_model_run(at, nk.Flatten(), nk.Dense(256), nk.Reshape((4, 8, 8, 1))),
    "PyTorch": torch_run,
    "classes": lambda at: preset_run(at, "segment", "ZYX"),
    "time series": lambda at: preset_run(at, "self-denoise", "TYX"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", first_quick(KINDS))
def test_other_kinds_of_run_have_both_views_with_values(opened, tmp_path, kind):
    board = opened(nk.Dashboard(KINDS[kind](tmp_path)))
    panel, letter = board.reconstructions, "T" if kind == "time series" else "Z"
    assert board.layers.shown.rows
    for panel.slices.xz.value in False, True:
        panel.refresh()
        assert re.match("input .+ · result ", pointing(panel, 20, 45))
    assert any(text.startswith(f"X{letter} at y") for text in viewer.texts(panel.figure()))
    panel.whole.value, choices = True, panel.viewer.beside.options
    for panel.viewer.slices.xz.value in False, True:
        for panel.viewer.beside.value in choices:
            panel.refresh()
            readout = pointing(panel, *middle(panel))
            assert re.match(rf"x \d+, y \d+, {letter.lower()} \d+: input .+ · result [^n]", readout)

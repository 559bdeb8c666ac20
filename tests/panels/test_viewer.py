"""Whole images: uploads, stacks, pan and zoom, and the values under the pointer."""

import io
import re
import threading

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.panels.inspecting import prediction
from nbkit.panels.refresher import refresher
from nbkit.panels.widgets import surface, upload
from nbkit.plots.rendering.pictures import NO_VALUE
from tests.panels.test_pictures import drawn, mask_run, twelve_bit_run
from tests.support import small, viewer


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "png")
    return file.getvalue()


def pointing(panel, x, y):
    viewer.point(panel.surface, "move", x, y)
    return panel.surface.readout


def numbers(readout):
    return [float(number) for number in re.findall(r"-?[\d.]+|nan", readout)]


def middle(panel):
    pane = panel._renderer.drawing.panes[0]
    return pane.left + pane.width / 2, pane.top + pane.height / 2


def test_an_upload_is_shown_whole_with_the_task_or_as_it_is(opened, monkeypatch):
    monkeypatch.setattr(upload, "PIECE_BYTES", 1000)
    run, image = small.run(), small.pictures(1, 301, 457, seed=3)[0]
    run.step(30)
    panel = opened(nk.ReconstructionPanel(run))
    viewer.upload(panel, "$mine$.png", png(image))
    scene = panel.shown.scene
    np.testing.assert_allclose(scene.target * 255, image, atol=1e-4)
    assert (scene.x - scene.target).std() == pytest.approx(0.05, rel=0.02)
    assert (scene.name, scene.score) == ("$mine$.png", f"{run.evaluate([image])['psnr']:.1f} dB")
    assert "$mine$.png" in viewer.texts(panel.figure())
    panel.viewer.plain.value = True
    panel.refresh()
    scene = panel.shown.scene
    np.testing.assert_array_equal(scene.result, run.predict(image))
    assert (scene.target, scene.score) == (None, "")


def test_bad_uploads_are_refused_by_name(opened):
    panel = opened(nk.ReconstructionPanel(small.run()))
    viewer.upload(panel, "<b>.png", b"junk")
    assert "Could not read &lt;b&gt;.png" in panel._problem.value
    viewer.upload(panel, "huge.tif", b"", size=501 * 10**6)
    assert "huge.tif has 501.0 MB, and an upload may have 500" in panel._problem.value
    viewer.upload(panel, "shrunk.tif", b"abc", size=10)
    assert "could not read shrunk.tif" in panel._problem.value
    assert not panel.whole.value
    with pytest.raises(ValueError, match=r"cut\.png cannot be shown, since .* cut short"):
        viewer.upload(panel, "cut.png", png(small.pictures()[0])[:400])
    viewer.upload(panel, "tiny.png", png(small.pictures(1, 3, 5)[0]))
    assert panel.shown.scene.result.shape == (3, 5, 3)


@pytest.mark.parametrize("dtype", ["uint16", "float32", "int32"])
@pytest.mark.parametrize("plain", [False, True])
def test_a_stack_has_a_slider_and_values_are_the_files_own(opened, tmp_path, rng, dtype, plain):
    run = twelve_bit_run(tmp_path, normalize="percentile")
    stack = rng.integers(200, 3000, (2, 5, 40, 60)).astype(dtype)
    panel = opened(nk.ReconstructionPanel(run))
    options = {"metadata": {"axes": "TZYX"}, "photometric": "minisblack"}
    viewer.upload(panel, "stack.tif", tiff(stack, **options))
    panel.viewer.plain.value = plain
    assert (panel.viewer.slice.max, panel.viewer.slice.layout.display) == (9, None)
    panel.viewer.slice.value = 7
    panel.refresh()
    assert panel.shown.scene.name == "stack.tif[7] T=1 Z=2"
    x, y, source, result, *target = numbers(pointing(panel, 100, 190))
    assert [source, *target] == [pytest.approx(stack[1, 2, int(y), int(x)], abs=0.01)] * (2 - plain)
    assert result == pytest.approx(65535 * run.predict(stack[1, 2])[int(y), int(x), 0], abs=0.1)


def test_the_pixel_under_the_pointer_is_the_one_that_is_read_out(opened, rng):
    image = rng.integers(0, 256, (700, 900, 3), np.uint8)
    panel = opened(nk.ReconstructionPanel(small.run(data=small.crops(noise=0)), images=[image]))
    panel.refresh()
    before = numbers(pointing(panel, 90, 200))[:2]
    viewer.point(panel.surface, "wheel", 90, 200, turn=5)
    panel.refresh()
    zoomed = numbers(pointing(panel, 90, 200))[:2]
    assert zoomed == pytest.approx(before, abs=1)
    for phase, place in ("down", (90, 200)), ("drag", (150, 150)), ("up", (200, 120)):
        viewer.point(panel.surface, phase, *place)
    frame = viewer.pixels(panel)
    assert numbers(pointing(panel, 200, 120))[:2] == pytest.approx(zoomed, abs=1)
    for x, y in rng.integers([4, 40], [300, 440], (50, 2)):
        column, row, *values = numbers(pointing(panel, x + 0.5, y + 0.5))
        assert values[:3] == frame[y, x].tolist() == image[int(row), int(column)].tolist()
    panel.viewer.fit.click()
    panel.refresh()
    assert numbers(pointing(panel, 90, 200))[:2] == before
    viewer.point(panel.surface, "leave", 0, 0)
    assert panel.surface.readout == ""


def test_the_wipe_is_dragged_by_its_line(opened):
    run = small.run(validation=small.pictures(2, 64, 96))
    panel = opened(nk.ReconstructionPanel(run))
    panel.whole.value = panel.wipe.value = True
    panel.viewer.file.value, panel.viewer.beside.value = 1, "target"
    panel.refresh()
    x, y = middle(panel)
    viewer.point(panel.surface, "down", x + 3, y)
    viewer.point(panel.surface, "up", 200, y)
    frame = viewer.pixels(panel)
    assert panel.shown.scene.name == "image 1"
    for at, values in (190, slice(8, 11)), (210, slice(5, 8)):
        expected = np.clip(numbers(pointing(panel, at + 0.5, 100.5))[values], 0, 255)
        np.testing.assert_allclose(frame[100, at], expected, atol=0.6)


def test_missing_data_is_shown_as_missing(opened, tmp_path, rng):
    image = rng.integers(200, 3000, (40, 60)).astype(np.float32)
    image[10:30, 20:40] = -9999
    panel = opened(nk.ReconstructionPanel(twelve_bit_run(tmp_path, normalize="percentile")))
    viewer.upload(panel, "holes.tif", tiff(image))
    for panel.viewer.plain.value in False, True:
        frame, (x, y) = viewer.pixels(panel), middle(panel)
        assert tuple(frame[int(y), int(x)]) == NO_VALUE
        assert "input nan · result nan" in pointing(panel, x, y)


def test_a_slow_prediction_holds_up_no_frame_and_follows_the_run(opened, monkeypatch):
    run, go, predict = small.run(), threading.Event(), prediction.predict
    monkeypatch.setattr(prediction, "predict", lambda *given: go.wait() and predict(*given))
    panel = opened(nk.ReconstructionPanel(run))
    viewer.watch(panel)
    panel.whole.value = True
    try:
        small.eventually(lambda: getattr(panel.shown, "working", False))
    finally:
        go.set()
    small.eventually(lambda: panel.shown.scene is not None)
    run.step(7)
    small.eventually(lambda: panel.shown.scene.step == 7)
    np.testing.assert_array_equal(panel.shown.scene.result, run.predict(panel.shown.scene.x))


def flat_model(outputs, *rest):
    return nk.Sequential(nk.Flatten(), nk.Dense(outputs), *rest)


OTHER_RUNS = {
    "enlarging": lambda: nk.Run(
        nk.Sequential(nk.Conv(12, 3), nk.PixelShuffle(2)), small.crops(scale=2), nk.Adam()
    ),
    "one size": lambda: nk.Run(flat_model(192, nk.Reshape((8, 8, 3))), small.crops(), nk.Adam()),
    "vectors": lambda: nk.Run(nk.Dense(10), nk.Arrays(np.eye(10), batch_size=2), nk.Adam()),
    "classifier": lambda: nk.Run(
        flat_model(4),
        nk.Arrays(np.stack(small.pictures()), np.arange(4), batch_size=2),
        nk.Adam(),
        loss="cross_entropy",
    ),
    "classes": lambda: mask_run(4),
    "mask": lambda: mask_run(2),
}


@pytest.mark.parametrize("kind", OTHER_RUNS)
def test_other_kinds_of_run_have_values_and_a_viewer(opened, kind):
    panel = opened(nk.ReconstructionPanel(OTHER_RUNS[kind]()))
    panel.refresh()
    assert re.fullmatch("input .+ · result .+ · target .+", pointing(panel, 20, 60))
    panel.whole.value = True
    for panel.viewer.beside.value in "target", "error", "input":
        panel.refresh()
        assert re.fullmatch(
            "x .+: input .+ · result .+ · target .+", pointing(panel, *middle(panel))
        )
    viewer.upload(panel, "mine.png", png(small.pictures(1, 50, 70)[0]))
    assert ("not images or volumes" in panel._problem.value) == (kind == "vectors")
    assert ("only one size" in panel._notice.value) == (kind in ("one size", "classifier"))


def test_the_windows_read_out_counts_and_take_a_typed_range(opened, tmp_path):
    run = twelve_bit_run(tmp_path, normalize="percentile")
    panel, counts = (
        opened(nk.ReconstructionPanel(run, count=1)),
        tifffile.imread(tmp_path / "0.tif"),
    )
    panel.refresh()
    box = panel._renderer.drawing.boxes[2]
    readout = pointing(panel, box.left + 7.5 / 32 * box.width, box.top + 5.5 / 32 * box.width)
    assert re.fullmatch("input 65535 · result .+ · target 65535", readout)
    assert panel.display.channel.layout.display == "none"

    panel.display.contrast.value = "own range"
    assert 100 < float(panel.display.black.value) < float(panel.display.white.value) < 3000
    panel.display.black.value, panel.display.white.value = 1000, 2000
    np.testing.assert_allclose(
        drawn(panel)[2][..., 0], ((counts - 1e3) * 0.255).clip(0, 255), atol=0.51
    )
    assert "1000 to 2000" in viewer.texts(panel.figure())
    panel.display.white.value = 10
    assert "white (10) must be above black (1000)" in panel.display._ends["white"].message.value
    assert "1000 to 2000" in viewer.texts(panel.figure())
    viewer.upload(panel, "floats.tif", tiff(counts / np.float32(65535)))
    assert panel.display.contrast.value == "auto"


def test_a_channel_can_be_picked(opened, tmp_path):
    panel = opened(
        nk.ReconstructionPanel(twelve_bit_run(tmp_path, 3, normalize="percentile"), count=1)
    )
    panel.refresh()
    assert (panel.display.channel.options, panel.display.channel.layout.display) == (
        ("all", 0, 1, 2),
        None,
    )
    panel.display.channel.value, panel.display.contrast.value = 2, "own range"
    panel.display.black.value, panel.display.white.value = 0, 3060
    blue = tifffile.imread(tmp_path / "0.tif")[..., 2:] / 12
    np.testing.assert_allclose(drawn(panel)[0], blue.clip(0, 255).repeat(3, 2), atol=0.01)


def test_a_slow_model_is_previewed_seldom_but_a_click_is_answered(opened, monkeypatch):
    monkeypatch.setattr("nbkit.panels.view.MODEL_SHARE", 1e-9)
    run = small.run()
    panel = opened(nk.ReconstructionPanel(run))
    viewer.watch(panel)
    run.start(steps=10**8)
    small.eventually(lambda: panel.surface.frame["serial"] and not panel._urgent)
    small.eventually(lambda: run.steps_done > panel.shown.step + 20)
    assert not panel._is_due()
    panel.wipe.value = True
    small.eventually(lambda: panel.shown.lens.split)
    run.pause()
    small.eventually(lambda: panel.shown.step == run.steps_done)


def test_a_click_on_a_slot_is_drawn_at_once_and_with_no_frame_before_it(opened, monkeypatch):
    monkeypatch.setattr(surface, "ON_ITS_WAY_SECONDS", 1e9)
    panel, texts = opened(nk.LoaderPanel(small.run())), []
    small.eventually(lambda: panel.refresh() or panel.shown.slots[1].state == "ready")
    with refresher._drawing_lock:
        viewer.answer(panel.surface, width=640)
        panel.refresh()  # This frame is never answered.
    panel.surface.observe(lambda event: texts.append(event["new"]["text"]), "frame")
    panel.slot.value = 1
    small.eventually(lambda: texts)
    assert texts[0].endswith("close up")
    assert not panel.surface.wants_frame(urgent=True)

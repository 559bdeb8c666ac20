"""What the panels do when they are clicked, dragged and asked."""

import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import nbkit as nk
from nbkit.panels.inspecting.latent import main_directions
from nbkit.plots.rendering.curves import Curve
from tests.support import modules, small, steps, viewer
from tests.support.marks import first_quick


def drag(panel, handle, to_rate):
    panel.refresh()
    epoch, drawing = panel.shown.handles.epochs[handle], panel._renderer.drawing
    start = drawing.to_frame(panel.shown.handles)[handle]
    (end,) = drawing.to_frame(Curve([epoch], [to_rate]))
    for phase, place in ("down", start), ("drag", (start + end) / 2), ("drag", end), ("up", end):
        viewer.point(panel.surface, phase, *place)
        panel.refresh()
    return epoch


@pytest.mark.parametrize("log", [False, True])
def test_a_drag_is_one_edit_and_the_run_follows_it(opened, log):
    run = small.run(nk.Adam(2e-3, rate_scale=2))
    run.fit(steps=80, progress=False)
    run.rewind(25)
    panel = opened(nk.SchedulePanel(run))
    panel.log_axis.value = log
    epoch = drag(panel, 2, 1e-3)
    assert (epoch, len(run.edits)) == (10, 1)
    run.fit(progress=False)
    rates = run.history["learning_rate/default"]
    assert rates[[24, 40, 45, 50, 60]] == pytest.approx([4e-3, 4e-3, 2.5e-3, 1e-3, 4e-3], rel=0.01)
    assert "nk.Adam(0.002, schedule=nk.PiecewiseSchedule([[5.0, 1.0]," in panel.code.value


def test_hovering_shows_values_and_a_bare_optimizer_can_be_dragged(opened):
    optimizer = nk.SGD(0.1, schedule=nk.PolySchedule(8, 1))
    panel = opened(nk.SchedulePanel(optimizer))
    panel.refresh()
    viewer.point(panel.surface, "move", *panel._renderer.drawing.to_frame(Curve([2], [0.01]))[0])
    assert "epoch 2: 0.075" in viewer.texts(panel.figure())
    drag(panel, 3, 0.09)
    assert [optimizer.rate(epoch) for epoch in (3, 4)] == pytest.approx([0.0625, 0.09], rel=0.01)


def test_the_rate_finder_is_one_button(opened):
    run = small.run(nk.Adam(1e-5, schedule=nk.ExpSchedule(1)))
    run.step(5)
    panel = opened(nk.SchedulePanel(run))
    panel.find.click()
    small.eventually(lambda: panel.find.description == "Back")
    panel.refresh()
    suggestion = panel.shown.suggestion
    panel.use.click()
    run.step(1)
    assert run.history["learning_rate/default"][-1] == pytest.approx(suggestion, rel=0.01)


def test_a_slot_shows_its_crops_and_each_crop_its_place_in_the_source(opened):
    data = small.crops(noise=0, augment=False)
    run, alone = small.run(data=data), small.run(data=data)
    panel = opened(nk.LoaderPanel(run))
    small.eventually(lambda: run.loader._full)
    panel.refresh()
    x, y, radius = panel._renderer.drawing._ring
    viewer.point(panel.surface, "down", x + 0.75 * radius, y + 0.3 * radius)
    panel.refresh()
    np.testing.assert_array_equal(panel.shown.slot.samples, data.batch(2))
    box = panel._renderer.drawing.crops[3]
    viewer.point(panel.surface, "down", box.left + 3, box.top + 3)
    panel.refresh()
    _, pixels, (top, left, height, width) = panel.shown.source
    np.testing.assert_allclose(
        pixels[top : top + height, left : left + width] / 255, data.batch(2)[0][3], 1e-6
    )

    run.step(5)
    panel.controls["buffers"].value, panel.controls["workers"].value = 3, 4
    panel.controls["buffers"].value = 0
    assert "buffers must be at least 1" in panel._settings["buffers"].message.value
    run.step(5)
    alone.step(10)
    assert (run.loader.n_buffers, run._view.recipe.data.workers) == (3, 4)
    small.assert_same_weights(run, alone)


@pytest.mark.parametrize("finishes", [True, False])
def test_a_click_waits_for_a_slot_that_is_being_filled(opened, monkeypatch, finishes):
    run = small.run()
    panel = opened(nk.LoaderPanel(run))
    small.eventually(lambda: run.loader._full)
    slots, changed = run.loader._slots, run.loader._changed
    ready, wait = slots[2], changed.wait
    slots[2] = replace(ready, state="filling")
    clicker = threading.current_thread()

    def fill_meanwhile(timeout=None):
        if finishes and threading.current_thread() is clicker:
            slots[2] = ready
            return True
        return wait(timeout)

    monkeypatch.setattr(changed, "wait", fill_meanwhile)
    panel.slot.value = 2
    panel.refresh()
    if finishes:
        np.testing.assert_array_equal(panel.shown.slot.samples, small.crops().batch(2))
    else:
        assert panel.slot.value == "all"
        assert "Slot 2 holds no batch just now" in panel._problem.value


def test_a_slow_source_gets_the_starved_verdict_and_a_fast_one_does_not(opened, monkeypatch):
    class Slow(nk.Layer):  # A step takes 10 ms, however fast or busy the machine is.
        def forward(self, x):
            time.sleep(0.01)
            return x

        def backward(self, x, dy):
            return dy

    def verdict(images):
        run = nk.Run(nk.Sequential(nk.Conv(3, 1), Slow()), nk.Crops(images, 8, 2), nk.Adam())
        run.step(40)
        return opened(nk.LoaderPanel(run)).shown.verdict

    assert verdict(small.pictures()).startswith("The loader keeps up")
    slow, decode = nk.get_images(small.pictures(), cache_bytes=0), nk.ImageSet._decode
    monkeypatch.setattr(nk.ImageSet, "_decode", lambda *given: time.sleep(0.04) or decode(*given))
    assert verdict(slow).endswith("of the time: decoding is the cause.")


def test_scrubbing_shows_the_model_of_an_earlier_step(opened):
    run = small.run(validation=small.held_out())
    run.step(300)
    panel, steps = opened(nk.ReconstructionPanel(run, count=2)), []
    for panel.scrub.value in 0, 30, 60, 90, 100:
        panel.refresh()
        steps.append(panel.shown.step)
        np.testing.assert_array_equal(
            panel.shown.outputs, run.fork(steps[-1]).model(panel.shown.inputs)
        )
    assert steps == sorted(set(steps))
    assert (steps[0], steps[-1]) == (0, 300)


def test_worst_first_zoom_and_wipe(opened):
    noisy = np.random.default_rng(0).integers(0, 256, (24, 28, 3), np.uint8)
    run = small.run(validation=[*small.pictures(3, seed=1), noisy])
    run.step(200)
    panel = opened(nk.ReconstructionPanel(run, count=1))
    panel.worst.value = True
    panel.refresh()
    assert panel.shown.names == ("image 3",)
    box = panel._renderer.drawing.boxes[1]
    viewer.point(panel.surface, "down", box.left + 1, box.top + 1)
    panel.refresh()
    expected = np.rint(panel.shown.outputs[0].clip(0, 1) * 255)
    np.testing.assert_array_equal(panel._renderer.drawing._rows[0][0].pixels, expected[:8, :8])

    panel.zoom.value, panel.wipe.value = False, True
    panel.refresh()
    box = panel._renderer.drawing.boxes[0]
    viewer.point(panel.surface, "drag", box.left + 0.26 * box.width, box.top + 5)
    panel.refresh()
    wiped = panel._renderer.drawing._rows[0][0].pixels
    np.testing.assert_array_equal(
        wiped[:, :6], np.rint(panel.shown.inputs[0, :, :6].clip(0, 1) * 255)
    )
    np.testing.assert_array_equal(wiped[:, 7:], expected[:, 7:])


def test_the_latent_views(opened, rng):
    run = small.run(validation=small.held_out())
    panel, model = opened(nk.LatentPanel(run)), run.model
    panel.view.value, panel.blend.value = "blend", 1
    panel.refresh()
    np.testing.assert_array_equal(
        panel.shown.pictures[1], np.rint(model(panel._crops[-1]).clip(0, 1) * 255)
    )
    panel.view.value = "directions"
    panel.refresh()
    np.testing.assert_array_equal(*panel.shown.pictures[1:])
    for panel.view.value in "channels", "map":
        assert viewer.pixels(panel).std() > 10
    assert (
        "needs encode and decode"
        in opened(nk.LatentPanel(nk.Run(nk.Conv(3, 1), small.crops(), nk.Adam()))).shown.title
    )
    codes = rng.standard_normal((500, 4)) * [1, 5, 0.1, 2]
    np.testing.assert_allclose(
        abs(main_directions(codes)[1]), np.diag([1, 5, 0.1, 2])[[1, 3, 0]], rtol=0.1, atol=0.1
    )


def test_any_crop_moves_along_the_latent_directions_by_the_values_shown(opened):
    (run := small.run()).fit(60, progress=False)
    panel, model = opened(nk.LatentPanel(run)), run.model
    panel.view.value, panel.first.value, panel.directions[0].value = "directions", 2, 1.5
    sliders = panel._sliders
    sliders["axis 3"].entry.value, sliders["axis 2"].entry.value = "-0,5", "7"
    panel.refresh()
    shown = {name: s.entry.value for name, s in sliders.items() if s.layout.display is None}
    assert shown == {"crop": "2", "axis 1": "1.5", "axis 2": "7", "axis 3": "-0.5"}
    assert "at most 3" in sliders["axis 2"].message.value
    assert panel.shown.labels == ("crop 2", "decoded", "moved 1.5, 0, -0.5 SD")

    codes = np.asarray(model.encode(panel._crops), np.float64)
    flat = codes.reshape(len(codes), -1)
    places, lengths, axes = np.linalg.svd(flat - flat.mean(axis=0), full_matrices=False)
    shares = ", ".join(f"{share:.0%}" for share in lengths[:3] ** 2 / np.sum(lengths**2))
    assert panel.shown.title == f"Directions with {shares} of the variance"
    steps = np.sign(places[0, :3]) * lengths[:3] / np.sqrt(len(codes)) * [1.5, 0, -0.5]
    moved = codes[2] + (steps @ axes[:3]).reshape(codes[2].shape)
    expected = np.asarray(model.decode(np.float32([codes[2], moved]))).clip(0, 1) * 255
    np.testing.assert_allclose(panel.shown.pictures[1:], expected, atol=0.6)
    assert np.abs(expected[0] - expected[1]).max() > 5


def test_layer_figures_are_right_and_the_switch_freezes(opened):
    model = nk.Sequential(nk.Conv(4, 3, name="<i>$a$"), nk.ReLU(), nk.Conv(3, 1)).build((8, 8, 3))
    model[0].params["bias"].value = [-99, 1, 1, 1]
    run = nk.Run(
        model, small.crops(), nk.MultiOptimizer({"<i>$a$": nk.SGD(0.01), "default": nk.Adam()})
    )
    panel = opened(nk.LayerPanel(run))
    run.step(1)
    panel.refresh()
    first, last = panel.shown.rows
    norm, size = (
        run.history["gradient_norm/<i>$a$"][0],
        np.hypot(*(np.linalg.norm(p.value) for p in model[0].params.values())),
    )
    assert first.series[-1] == pytest.approx([norm, 0.01 * norm / size, 0.25], rel=1e-3)
    assert (first.name, last.optimizer, np.isnan(last.series[-1, 2])) == ("<i>$a$", "Adam", True)
    panel.frozen["default"].value = True
    assert str(run.edits[0]) == "freeze('default')"
    run.unfreeze()
    panel.refresh()
    assert (panel.frozen["default"].value, len(run.edits)) == (False, 2)
    panel.profile.click()
    small.eventually(lambda: "&lt;i&gt;$a$  WeightGradient" in panel.timings.value)
    assert "$" not in panel.frozen["<i>$a$"].description


def test_hidden_panels_ask_nothing_of_the_run_and_two_views_stay_in_step(opened):
    run = small.run()
    first, second = opened(nk.Dashboard(run)), opened(nk.Dashboard(run))
    layers = first.layers
    viewer.watch(layers, second.schedule)
    run.step(1)
    run.start()
    first.schedule.controls["learning_rate"].value = 0.01
    small.eventually(lambda: second.schedule.controls["learning_rate"].value == 0.01)
    run.stop()
    measured = {step - 1 for step, _ in run._view.driver._loop.measured}
    assert measured <= {0, *run._view.driver._loop.journal.keyframes}
    assert (len(layers.shown.steps), len(run.edits)) == (1, 1)


def test_a_preset_takes_ema_and_its_report_says_so(tmp_path):
    run = nk.preset("denoise", small.pictures(4, 40, 40), size=16, ema=0.75)
    run.report(tmp_path / "report.html")
    assert "<td>ema</td><td>0.75" in (tmp_path / "report.html").read_text()


def test_the_report_is_one_file_with_names_as_text(tmp_path):
    model = nk.Sequential(nk.Conv(3, 1, name="<script>"))
    run = nk.Run(model, small.crops(), nk.MultiOptimizer({"<script>": nk.Adam()}), name='<script>"')
    run.step(3)
    run.set("<script>", learning_rate=0.01)
    run.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert page.count('src="data:image/png') == page.count("src=") == 3
    assert "step 3</td><td>set(&#x27;&lt;script&gt;&#x27;, learning_rate=0.01)" in page


@pytest.mark.parametrize("name", first_quick(modules.RECIPES, 2))
def test_every_panel_draws_a_module(opened, name, tmp_path):
    run = modules.run(name, small.crops(), validation=small.held_out())
    run.step(3)
    for panel in *opened(nk.Dashboard(run))._panels, opened(nk.LayerPanel(run)):
        panel.refresh()
        assert panel._problem.value == ""
    panel = opened(nk.LossPanel(run))
    terms = {key.removeprefix("loss/") for key in run.history if key.startswith("loss/")}
    assert terms == {name for name, _ in panel.shown.terms}
    assert terms <= set(viewer.texts(panel.figure()))
    run.report(tmp_path / "report.html")
    assert type(run.model).__name__ in (tmp_path / "report.html").read_text()


def test_the_latent_panel_takes_any_model_with_encode_and_decode(opened):
    run = modules.run("vae", small.crops())
    panel = opened(nk.LatentPanel(run))
    panel.view.value, panel.blend.value = "blend", 1
    panel.refresh()
    expected = np.rint(run.model(panel._crops[-1]).clip(0, 1) * 255)
    np.testing.assert_array_equal(panel.shown.pictures[1], expected)


def test_a_slot_shows_each_field_of_a_structured_batch(opened):
    run = steps.diffusion_run()
    panel = opened(nk.LoaderPanel(run))
    small.eventually(lambda: run.loader._full)
    panel.slot.value = 1
    panel.refresh()
    labels, texts = steps.diffusion_data().batch(1)["label"], viewer.texts(panel.figure())
    row = texts[texts.index("batch['label']") + 1 :]
    assert row == [f"int64 6, {labels.min()} to {labels.max()}", *map(str, labels)]
    assert texts[texts.index("batch['image']") + 1].startswith("float32 6×8×8×1, ")
    viewer.point(panel.surface, "down", 50, 50)
    assert panel.slot.value == "all"

import io
import threading
import time

import numpy as np
import pytest
from PIL import Image

import nbkit as nk
from nbkit.base.arguments import subclasses
from nbkit.base.cells import cells
from nbkit.panels.widgets import surface
from nbkit.run.reporting.series import MOST_POINTS, BinnedSeries
from nbkit.run.state.history import History
from tests.support import small, viewer


def test_an_open_dashboard_is_live_and_changes_no_weight(opened):
    run = small.run(small.two_groups(), validation=small.held_out(), callbacks=[small.slowly()])
    alone = small.run(small.two_groups(), validation=small.held_out())
    dashboard = opened(nk.Dashboard(run))
    viewer.watch(*dashboard._panels)
    run.start()
    small.eventually(lambda: all(p.surface.frame["serial"] > 3 for p in dashboard._panels), 60)
    run.stop()
    small.eventually(lambda: dashboard.reconstructions.shown.step == run.steps_done)
    alone.step(run.steps_done)
    small.assert_same_weights(run, alone)


def test_reconstructions_are_the_models_own(opened):
    run = small.run(validation=small.held_out())
    panel = opened(nk.ReconstructionPanel(run, count=2))
    before = viewer.pixels(panel)
    run.step(20)
    assert (viewer.pixels(panel) != before).any()
    shown = panel.shown
    assert (shown.step, shown.held_out, shown.names) == (20, True, ("image 0", "image 1"))
    np.testing.assert_array_equal(shown.outputs[1], run.predict(shown.inputs[1]))
    error = np.square(shown.outputs[1].clip(0, 1) - shown.targets[1]).mean()
    assert f"PSNR {-10 * np.log10(error):.1f} dB" in viewer.texts(panel.figure())


def test_loss_panel_shows_both_curves(opened):
    run = small.run(validation=small.held_out())
    run.fit(steps=20, progress=False)
    shown = opened(nk.LossPanel(run)).shown
    np.testing.assert_array_equal(shown.training, [np.arange(20) / 5, run.history["loss"]])
    np.testing.assert_array_equal(shown.validation, [[0, 4], run.history["validation/loss"]])


def test_a_thinned_curve_holds_the_means_of_its_bins_however_it_was_fed(rng):
    values, status = rng.random(9000), small.run()._view.status
    thinned = BinnedSeries("loss")
    for length in [*np.sort(rng.integers(0, 9000, 40)), 9000]:
        curve = thinned.curve(History({"loss": values[:length]}, {}), status)
        width = 2 ** max(int(np.ceil(np.log2(length / MOST_POINTS))), 0)
        expected = [values[:length][i : i + width].mean() for i in range(0, length, width)]
        np.testing.assert_allclose(curve.values, expected)


def test_schedule_controls_steer_the_run_and_follow_it(opened):
    run = small.run(small.two_groups())
    panel = opened(nk.SchedulePanel(run))
    run.step(2)
    panel.controls["learning_rate"].value = 0.02
    panel.controls["momentum_coef"].value = 0.5
    run.step(1)
    panel.refresh()
    rates = panel.shown.groups["encoder"]
    assert rates.applied.values.tolist() == [0.05, 0.05, 0.02]
    assert (rates.planned.epochs[0], rates.planned.values[0]) == (0.6, 0.02)
    panel.group.value = "default"
    assert panel.controls["beta1"].value == 0.9
    run.set("default", learning_rate=5e-9)
    panel.refresh()
    assert panel.controls["learning_rate"].value == 5e-9
    assert [str(edit) for edit in run.edits] == [
        "set('encoder', learning_rate=0.02)",
        "set('encoder', momentum_coef=0.5)",
        "set('default', learning_rate=5e-09)",
    ]


def test_every_schedule_can_be_chosen_and_a_new_one_gets_controls_by_itself(opened):
    class Sawtooth(nk.Schedule):
        period: float = nk.argument(above=0)
        floor: float = 0.1

        def get_learning_rate(self, learning_rate, epoch):
            return learning_rate * max(1 - epoch % self.period / self.period, self.floor)

    optimizer = nk.SGD(0.1)
    panel = opened(nk.SchedulePanel(optimizer, epochs=8))
    built_in = [
        n for n, cls in subclasses(nk.Schedule).items() if cls.__module__.startswith("nbkit")
    ]
    for name in [*built_in, "Sawtooth"]:
        panel.controls["schedule"].value = name
        assert type(optimizer.schedule).__name__ == name
        panel.refresh()
    panel._editor.controls["schedule"].controls["period"].field.value = "4"
    assert optimizer.schedule == Sawtooth(4)


def test_a_bad_entry_is_explained_beside_its_control_and_two_lists_can_grow(opened):
    run = small.run(nk.SGD(0.1, schedule=nk.StepSchedule([1], [0.01])))
    controls = opened(nk.SchedulePanel(run))._editor.controls
    controls["wdecay"].field.value = "<b>"
    assert "wdecay must be a number, but got &#x27;&lt;b&gt;" in controls["wdecay"].message.value
    steps, change = controls["schedule"].controls.values()
    steps.field.value = "1, 2"
    assert "Give one rate for each epoch" in steps.message.value
    assert run.edits == []
    change.field.value = "0.01, 0.001"
    assert steps.message.value == ""
    assert run.optimizers["default"].schedule == nk.StepSchedule([1, 2], [0.01, 0.001])


def test_loader_panel_shows_the_coming_batches(opened):
    run = small.run(seed=3)
    panel = opened(nk.LoaderPanel(run))
    small.eventually(lambda: run.loader._full)
    panel.refresh()
    np.testing.assert_array_equal(panel.shown.slots[2].samples, small.crops().batch(2, 3))
    assert "batch 2 · 6.14 kB · ready" in viewer.texts(panel.figure())


@pytest.mark.parametrize("shape", [(), (5,), (2, 9), (2, 3, 3), (1, 4, 4, 2), (0, 3)])
def test_loader_panel_takes_a_bare_loader_with_any_arrays(opened, shape):
    loader = nk.GPULoader("cpu", 20, 1024)
    loader.load_buffer(np.ones(shape))
    assert "1/20" in viewer.texts(opened(nk.LoaderPanel(loader)).figure())


def test_buttons_play_pause_and_step(opened):
    run = small.run()
    toolbar = opened(nk.Dashboard(run)).toolbar
    toolbar.step.click()
    run.wait()
    assert run.steps_done == 1
    toolbar.play.click()
    small.eventually(lambda: run.steps_done > 5 and toolbar.play.style.text_color)
    toolbar.pause.click()
    toolbar.refresh()
    assert f"<b>paused</b> · step {run.steps_done:,}" in toolbar.status.value
    assert run._view.status.device in toolbar.status.value


def test_a_background_error_shows_in_the_dashboard_as_text(opened):
    class Failing(nk.Crops):
        def fill(self, n, seed, x, y):
            raise OSError("<script> went away")

    run = small.run(data=Failing(small.pictures(), 8, 4))
    dashboard = opened(nk.Dashboard(run))
    run.start(steps=5)
    small.eventually(lambda: "OSError: &lt;script&gt; went away" in dashboard.toolbar.error.value)


def test_names_are_drawn_as_text(opened, tmp_path):
    name = "$\\x$ <i>猫.png"
    Image.fromarray(small.pictures()[0]).save(tmp_path / name)
    model = nk.Sequential(nk.Conv(3, 3, name="_$\\y$"), nk.Conv(3, 1))
    optimizer = nk.MultiOptimizer({"_$\\y$": nk.Adam(), "default": nk.Adam()})
    run = nk.Run(model, small.crops(), optimizer, validation=tmp_path, name="<i>")
    dashboard = opened(nk.Dashboard(run))
    dashboard.refresh()
    figure = dashboard.figure()
    for kind in "png", "pdf", "svg":
        figure.savefig(io.BytesIO(), format=kind)
    assert {"$\\x$ <i>□.png", "_$\\y$"} <= set(viewer.texts(figure))
    assert "&lt;i&gt;" in dashboard.toolbar.status.value


def test_a_frame_follows_the_viewers_size_density_and_theme(opened):
    panel = opened(nk.LossPanel(small.run(), height=200))
    viewer.answer(panel.surface, width=500, ratio=2, dark=True)
    frame = viewer.pixels(panel)
    assert (frame.shape, frame[0, -1].tolist()) == ((400, 1000, 3), [17, 17, 17])


def test_frames_stop_when_nobody_answers_and_resume_when_somebody_does(opened):
    run = small.run()
    panel = opened(nk.LossPanel(run))
    run.start()
    small.eventually(lambda: panel.surface.frame["serial"] == 1)
    time.sleep(1.5)
    assert panel.surface.frame["serial"] == 1
    viewer.answer(panel.surface)
    small.eventually(lambda: panel.surface.frame["serial"] == 2)
    run.stop()


def test_during_a_blocking_fit_the_main_thread_sends_a_capped_stream(opened, monkeypatch):
    monkeypatch.setattr(surface, "MOST_BLIND_FRAMES", 4)
    run = small.run()
    cells().started()
    try:
        panel, senders = opened(nk.LossPanel(run)), []
        panel.surface.observe(lambda _: senders.append(threading.current_thread()), "frame")

        def stop_a_while_after_the_cap():
            small.eventually(lambda: panel.surface.frame["serial"] >= 4)
            time.sleep(1.5)
            run.stop()

        threading.Thread(target=stop_a_while_after_the_cap).start()
        run.fit(steps=10**9, progress=False)
    finally:
        cells().finished()
    assert panel.surface.frame["serial"] == 4
    assert threading.main_thread() in senders


def test_a_panel_needs_a_run():
    with pytest.raises(TypeError, match=r"Dashboard takes an nk\.Run"):
        nk.Dashboard(small.model())

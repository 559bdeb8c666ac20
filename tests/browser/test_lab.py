"""JupyterLab in a real Chromium."""

import re

import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect

import nbkit as nk
from nbkit.cli.lab import FIRST
from tests.support.files import write

SETUP = """
import nbkit as nk
train, held_out = nk.sample_images().split(0.2)
model = nk.Autoencoder(nk.Encoder([16], 8), nk.Decoder([16], 3))
run = nk.Run(model, nk.Crops(train, 32, 8), nk.Adam(2e-3), validation=held_out)
dashboard = nk.Dashboard(run)
display(dashboard)
"""


def rate_field(page):
    return page.locator(".widget-hslider:has-text('rate') + .widget-text input").first


def test_the_quick_start_is_live_and_the_rate_slider_steers_it(lab):
    with lab.open(FIRST) as notebook:
        page = notebook.page
        notebook.run("nk.Dashboard(run)")
        picture = notebook.surface("reconstructions")
        picture.wait_for()
        notebook.value("run.start(steps=10**8)")  # However fast this machine is.
        notebook.value("run.set(schedule=None)")
        notebook.show_dashboard()
        for alt in "reconstructions", "learning rate", "loss", "ring of buffers":
            notebook.wait_for_frames(alt, 2)
        before = picture.screenshot()

        slider = page.locator(".widget-hslider", has_text="rate").first
        handle = slider.locator(".noUi-handle").bounding_box()
        x, y = handle["x"] + handle["width"] / 2, handle["y"] + handle["height"] / 2
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x - 60, y, steps=5)
        page.mouse.up()
        notebook.until("run.history['learning_rate/default'][-1] < 1e-3")
        rate = notebook.value("run.optimizers['default'].learning_rate")
        expect(rate_field(page)).to_have_value(f"{rate:.6g}")
        assert notebook.value("run.history['learning_rate/default'][-1]") == rate
        assert notebook.value("[dict(e.arguments) for e in run.edits[1:]]") == [
            {"learning_rate": rate}
        ]
        notebook.wait_for_frames("reconstructions", 1)
        assert picture.screenshot() != before

        page.get_by_role("button", name="Pause").click()
        notebook.until("run.state == 'paused'")
        done = notebook.value("run.steps_done")
        page.get_by_role("button", name="Step").click()
        page.get_by_text(f"step {done + 1:,} of").wait_for()
        assert notebook.errors() == []


@pytest.mark.slow
def test_panels_stay_live_during_a_blocking_fit_which_can_be_interrupted(lab):
    with lab.open(lab.write(SETUP + "run.fit(steps=10**8, progress=False)")) as notebook:
        notebook.run("run.fit")
        notebook.surface("reconstructions").wait_for()
        notebook.wait_for_frames("reconstructions", 4)
        notebook.command("notebook:interrupt-kernel")
        notebook.page.get_by_text("KeyboardInterrupt").first.wait_for()
        notebook.until("run.state == 'paused'")


@pytest.mark.slow
def test_the_timeline_rewinds_and_forks(lab):
    steered = "run.step(200); run.set(learning_rate=0.05); run.fit(200, progress=False)"
    with lab.open(lab.write(SETUP + steered)) as notebook:
        page = notebook.page
        notebook.run("run.fit")
        notebook.until("globals().get('run') and dashboard.timeline.shown.steps_done == 400")
        timeline = notebook.surface("timeline")
        notebook.show_dashboard()
        notebook.until(
            f"dashboard.timeline.surface.viewport.width == {timeline.bounding_box()['width']:.0f}"
        )
        timeline.click(position={"x": timeline.bounding_box()["width"] / 2 + 2, "y": 22})
        notebook.until("dashboard.timeline.step.value == '200'")
        page.get_by_role("button", name="Rewind").click()
        notebook.until("run.steps_done == 200 and not run.edits")
        page.get_by_role("button", name="Fork").click()
        notebook.surface("several runs").wait_for()
        page.get_by_role("button", name="Play").click()
        notebook.until("dashboard.run is not run and dashboard.run.steps_done == 400")
        assert notebook.errors() == []


def place(notebook, alt, expression):
    """The page's coordinates of a point in a frame."""
    notebook.surface(alt).scroll_into_view_if_needed()
    box = notebook.surface(alt).bounding_box()
    x, y = notebook.value(f"[float(value) for value in {expression}]")
    return box["x"] + x, box["y"] + y


def settled(notebook):
    """Until every panel has drawn at the size that the browser gave it."""
    notebook.surface("reconstructions").wait_for()
    notebook.show_dashboard()
    notebook.until(
        "all(p.surface._answered == p.surface.frame['serial'] and not p._is_due() "
        "and p.surface.frame['width'] == p.surface.viewport.width for p in dashboard._panels)"
    )


def test_dragging_a_slot_scrubbing_and_viewing_a_large_upload(lab, tmp_path, rng):
    with lab.open(lab.write(SETUP + "run.fit(400, progress=False); run.rewind(150)")) as notebook:
        page = notebook.page
        notebook.run("run.fit")
        settled(notebook)
        assert notebook.show_dashboard().bounding_box()["height"] < 645  # What 1366×768 leaves.

        handle = (
            "dashboard.schedule._renderer.drawing.to_frame(dashboard.schedule.shown.handles)[2]"
        )
        x, y = place(notebook, "learning rate", handle)
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x, y + 40, steps=8)
        page.mouse.up()
        notebook.until("run.edits")
        page.get_by_role("button", name="Play").click()
        notebook.until("run.steps_done == 400")
        rates = notebook.value("run.history['learning_rate/default'][[150, 300, 399]].tolist()")
        assert rates[1] < 0.8 * rates[0] == 0.8 * rates[2]
        assert notebook.value("len(run.edits)") == 1

        page.mouse.click(*place(notebook, "ring of buffers", "(300, 30)"))
        notebook.until(
            "dashboard.loader.shown.source.name if hasattr(dashboard.loader.shown, 'source') else 0"
        )

        page.locator(".widget-hslider", has_text="time").locator(".noUi-handle").press("Home")
        notebook.until("dashboard.reconstructions.shown.step == 0")

        stack = rng.integers(0, 256, (44, 400, 400, 3), np.uint8)  # 21 MB.
        tifffile.imwrite(tmp_path / "<b>mine.tif", stack, photometric="rgb")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Upload", exact=True).click()
        chooser.value.set_files(tmp_path / "<b>mine.tif")
        notebook.surface("one whole image").wait_for()
        slices = page.locator(".widget-hslider:visible", has_text="slice")
        slices.locator(".noUi-handle").press("End")
        scene = "dashboard.reconstructions.shown.scene"
        notebook.until(f"{scene} and {scene}.name == '<b>mine.tif[43]'")

        def pixel_under_pointer():
            text = page.locator(".nbkit-readout", has_text="input").inner_text()
            x, y, *values = map(float, re.findall(r"-?[\d.]+", text))
            assert values[:3] == stack[43, int(y), int(x)].tolist()
            return x, y

        x, y = place(notebook, "one whole image", "(100, 150)")
        page.mouse.move(x, y)
        before = pixel_under_pointer()
        for _ in range(3):
            page.mouse.wheel(0, -300)
        zoom = "dashboard.reconstructions.shown.look.zoom"
        notebook.until(f"({zoom} or 0) > 4")
        page.mouse.down()
        page.mouse.move(x + 60, y - 40, steps=4)
        page.mouse.up()
        notebook.until("dashboard.reconstructions.viewer._held is None")
        notebook.value("dashboard.reconstructions.refresh()")
        assert pixel_under_pointer() == pytest.approx(before, abs=2)
        assert notebook.value("dashboard.reconstructions._pointer.x") == pytest.approx(160, abs=1)

        page.get_by_title("Contrast and channel").click()
        page.get_by_label("channel", exact=True).select_option(label="1")
        notebook.until(f"{scene}.scales[0].channel == 1")
        assert notebook.errors() == []


@pytest.mark.slow
def test_panels_are_live_after_a_reload_and_beside_the_users_own_plots(lab):
    plots = """
import matplotlib.pyplot as plt
for _ in range(12):
    plt.semilogy([1, 10, 100]); plt.title("$x^2$"); plt.gcf().canvas.draw(); plt.close()
finished = True
"""
    with lab.open(lab.write(SETUP + "run.start()", plots)) as notebook:
        notebook.run("run.start")
        notebook.surface("reconstructions").wait_for()
        notebook.run("pyplot")
        notebook.show_dashboard()
        notebook.wait_for_frames("reconstructions", 3)
        notebook.until("globals().get('finished')")
        notebook.page.evaluate(f"{notebook.PANEL}.context.save()")
        notebook.page.reload()
        notebook.wait_for_kernel()
        notebook.show_dashboard()  # JupyterLab draws no cell that is out of view.
        notebook.surface("reconstructions").wait_for()
        notebook.wait_for_frames("reconstructions", 3)
        notebook.page.get_by_role("button", name="Pause").click()
        notebook.until("run.state == 'paused'")
        assert notebook.errors() == []
        assert (
            notebook.value("[p._problem.value for p in dashboard._panels if p._problem.value]")
            == []
        )


@pytest.mark.slow
def test_names_show_as_text_on_the_page(lab):
    cell = """
import nbkit as nk
name = '<script>window.hacked=1</script><i>"$x^2$"'
model = nk.Sequential(nk.Conv(3, 1, name=name), nk.Conv(3, 1))
optimizer = nk.MultiOptimizer({name: nk.Adam(), "default": nk.Adam()})
run = nk.Run(model, nk.Crops(nk.sample_images(), 8, 2), optimizer, name=name)
dashboard = nk.Dashboard(run)
dashboard.tabs.value = "Layers"
display(run.model, dashboard)
"""
    with lab.open(lab.write(cell)) as notebook:
        notebook.run("hacked")
        notebook.surface("dead units").wait_for()
        output = notebook.page.locator(".jp-OutputArea")
        assert output.inner_text().count("<script>window.hacked=1</script><i>") >= 3
        assert output.locator("mjx-container, script").count() == 0
        assert notebook.page.evaluate("window.hacked") is None


@pytest.mark.slow
def test_workers_and_a_sweep_are_live_and_a_restarted_kernel_finds_its_run(lab):
    detached = SETUP.replace("held_out)", "held_out, name='<b>', on=session)").replace(
        "model =", "session = nk.connect(keep_alive=None).session('night')\nmodel =", 1
    )
    attach = "import nbkit as nk\ncluster = nk.connect()\n(run,) = cluster.session('night').runs"
    make = "lambda rate: nk.Run(run.model, run._view.recipe.data, nk.Adam(rate))"
    grid = make + ", {'rate': [1e-3, 1e-4]}"
    cells = (
        detached,
        attach + "\nnk.ClusterPanel(cluster)",
        f"sweep = nk.sweep({grid}, steps=10**8, on=cluster)\nsweep",
    )
    with lab.open(lab.write(*cells)) as notebook:
        page = notebook.page
        notebook.run("keep_alive=None")
        notebook.surface("reconstructions").wait_for()
        try:
            page.get_by_role("button", name="Play").click()
            notebook.show_dashboard()
            for alt in "reconstructions", "loss", "ring of buffers":
                notebook.wait_for_frames(alt, 2)
            seen = notebook.value("run.history['loss'][:5].tolist()")
            page.evaluate(f"{notebook.PANEL}.sessionContext.restartKernel()")
            notebook.wait_for_kernel()

            notebook.run("ClusterPanel")
            row = page.locator(".nbkit-table tr", has_text="<b>: running at step")
            before = row.inner_text()
            assert "detached" in before
            row.scroll_into_view_if_needed()
            row.filter(has_not_text=before.split("step")[1].strip()).wait_for()
            assert notebook.value("run.history['loss'][:5].tolist()") == seen

            notebook.run("nk.sweep")
            notebook.surface("each trial").scroll_into_view_if_needed()
            notebook.wait_for_frames("each trial", 2)
            page.get_by_text("2 running").wait_for()
            page.locator(".nbkit-view").get_by_role("button", name="Stop").click()
            page.get_by_text("2 stopped").wait_for()
            assert notebook.errors() == []
        finally:
            notebook.value("__import__('nbkit').connect().session('night').close()")


@pytest.mark.slow
def test_a_typed_rate_holds_and_a_fork_outlives_the_kernel(lab):
    with lab.open(
        lab.write(SETUP.replace("held_out)", "held_out, directory='kept')") + "run.step(9)")
    ) as notebook:
        page = notebook.page
        notebook.run("run.step")
        settled(notebook)
        page.get_by_role("button", name="Fork").click()
        page.get_by_text("fork at 9: idle").wait_for()
        rate_field(page).fill("2.5")
        rate_field(page).press("Enter")
        notebook.until("dashboard.run.optimizers['default'].learning_rate == 2.5")

        notebook.command("kernelmenu:restart")
        page.get_by_role("button", name="Confirm Kernel Restart").click()
        notice = "view => getComputedStyle(view, '::before').content.includes('kernel has gone')"
        page.wait_for_function(notice, arg=page.locator(".nbkit-view").first.element_handle())
        notebook.run("run.step")
        page.get_by_label("steering").select_option(label="fork at 9")
        page.get_by_text("fork at 9: idle").wait_for()
        expect(rate_field(page)).to_have_value("2.5")


SLOW_SCRIPT = """() => {
    const wait = "await new Promise(done => setTimeout(done, 2200));";
    let scripts = 0; // The first is that of the reconstructions.
    window.Blob = class extends Blob {
        constructor(parts, options) {
            const isLate = options?.type === "text/javascript" && !scripts++;
            super(isLate ? [wait, ...parts] : parts, options);
        }
    };
}"""


@pytest.mark.slow
def test_run_all_shows_the_dashboard_even_if_a_script_loads_late_and_a_rerun_stops_its_fork(lab):
    with lab.open(lab.write(SETUP + "run.start()", *["print('\\n' * 20)"] * 4)) as notebook:
        page = notebook.page
        page.evaluate(SLOW_SCRIPT)  # As on a busy page: anywidget waits only two seconds.
        notebook.command("notebook:run-all-cells")
        expect(page.get_by_role("button", name="Pause")).to_be_in_viewport(timeout=60_000)
        notebook.surface("reconstructions").wait_for()
        notebook.wait_for_frames("reconstructions", 3)
        expect(notebook.surface("reconstructions")).to_be_in_viewport(ratio=1)
        assert page.get_by_text("Failed to initialize").count() == 0

        page.get_by_role("button", name="Fork").click()
        page.get_by_text(re.compile("fork at .*: ")).wait_for()
        page.get_by_role("button", name="Play").click()
        notebook.until("(fork := dashboard.run) is not run and fork.state == 'running'")
        notebook.run("run.start")
        notebook.until("dashboard.run is run and fork not in nk.runs()")
        assert notebook.value("fork.state") != "running"
        assert page.locator(".jp-OutputArea").first.inner_text().count("stopped the run") == 2


LARGE_PRESET = """
import nbkit as nk
run = nk.preset("denoise", {photos!r}, noise=0.1, model_size="large", **{options})
dashboard = nk.Dashboard(run)
display(dashboard)
"""
CHECK = """
import numpy as np
ours, again = run.model.state_dict(), run.replay(progress=False).model.state_dict()
is_same = all(np.array_equal(ours[key], again[key]) for key in ours)
restored = run.restore({photos!r}, {out!r})
"""


@pytest.mark.slow
def test_the_large_denoiser_is_steered_rewound_and_replayed_and_restores_its_folder(lab, tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    for number, photo in enumerate(nk.sample_images()[:4]):
        write(photos / f"{number}.png", np.uint8(255 * photo[100:141, 100:150]))
    options = {"size": 16, "batch_size": 2, "steps": 900, "directory": str(tmp_path / "run")}
    places = {"photos": str(photos), "out": str(out), "options": options}
    with lab.open(lab.write(LARGE_PRESET.format(**places), CHECK.format(**places))) as notebook:
        page = notebook.page
        notebook.run("nk.preset")
        notebook.surface("reconstructions").wait_for()
        notebook.show_dashboard()
        notebook.value("run.step(5)")
        rate_field(page).fill("0.001")
        rate_field(page).press("Enter")
        notebook.until("run.edits")
        page.get_by_role("button", name="Play").click()
        notebook.until("run.steps_done > 20")
        page.get_by_role("button", name="Pause").click()
        page.get_by_label("step", exact=True).fill("15")
        page.get_by_label("step", exact=True).press("Enter")
        page.get_by_role("button", name="Rewind").click()
        page.get_by_text("step 15 of 900").wait_for()
        notebook.run("run.replay")
        assert notebook.value("[is_same, [edit.step for edit in run.edits]]") == [True, [5]]
        assert notebook.errors() == []
    for path in photos.iterdir():
        before, after = (nk.get_images(folder / path.name)[0] for folder in (photos, out))
        assert 0 < np.abs(after - before).mean() < 0.05

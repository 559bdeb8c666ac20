"""JupyterLab in a real Chromium."""

from nbkit.cli.lab import FIRST

SETUP = """
import nbkit as nk
train, held_out = nk.sample_images().split(0.2)
model = nk.Autoencoder(nk.Encoder([16], 8), nk.Decoder([16], 3))
run = nk.Run(model, nk.Crops(train, 32, 8), nk.Adam(2e-3), validation=held_out)
dashboard = nk.Dashboard(run)
display(dashboard)
"""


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

        slider = page.locator(".widget-hslider").first
        handle = slider.locator(".noUi-handle").bounding_box()
        x, y = handle["x"] + handle["width"] / 2, handle["y"] + handle["height"] / 2
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x - 60, y, steps=5)
        page.mouse.up()
        notebook.until("run.history['learning_rate/default'][-1] < 1e-3")
        rate = float(slider.locator(".widget-readout").inner_text())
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


def test_panels_stay_live_during_a_blocking_fit_which_can_be_interrupted(lab):
    with lab.open(lab.write(SETUP + "run.fit(steps=10**8, progress=False)")) as notebook:
        notebook.run("run.fit")
        notebook.surface("reconstructions").wait_for()
        notebook.wait_for_frames("reconstructions", 4)
        notebook.command("notebook:interrupt-kernel")
        notebook.page.get_by_text("KeyboardInterrupt").first.wait_for()
        notebook.until("run.state == 'paused'")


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

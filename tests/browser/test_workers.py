"""The dashboard of a run that is on a worker, in a real Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.files import write

SETUP = """
import numpy as np
import nbkit as nk
train, held_out = nk.sample_images().split(0.2)

def make(**options):
    model = nk.Autoencoder(nk.Encoder([8], 4), nk.Decoder([8], 3))
    optimizer = nk.MultiOptimizer({"encoder": nk.Adam(2e-3), "default": nk.Adam(2e-3)})
    logs = nk.every(10, lambda moment: moment.log_image("ramp", np.eye(8)))
    data = nk.Crops(train, 16, 4, noise=0.1)
    return nk.Run(model, data, optimizer, validation=held_out, callbacks=[logs], **options)

cluster = nk.connect(workers=1)
run = make(on=cluster.session("board"))
run.step(20)
dashboard = nk.Dashboard(run)
display(dashboard)
"""
SAME_HERE = """
here = make()
here.step(21)
here.set("encoder", learning_rate=0.001)
here.step(10)
"""
TABS = {
    "Images": "has logged",
    "Loader": "ring of buffers",
    "Layers": "dead units",
    "Latent": "latent space",
    "Branches": "several runs",
    "Samples": "highest loss",
}


@pytest.fixture
def board(lab):
    with lab.open(lab.write(SETUP, SAME_HERE), height=1400) as notebook:
        notebook.run("nk.connect")
        notebook.surface("reconstructions").wait_for(timeout=120_000)
        notebook.show_dashboard()
        try:
            yield notebook
            assert notebook.errors() == []
            assert notebook.page.locator(".nbkit-problem [role=alert]").all_inner_texts() == []
        finally:
            notebook.value("cluster.close()")


def press(page, name):
    page.locator(".nbkit-view").get_by_role(
        "button", name=re.compile(f"^\\W*{name}$")
    ).first.click()


def enter(field, text):
    field.fill(text)
    field.press("Enter")


def beside(page, slider):
    """The field that shows a slider's value."""
    return page.locator(f".widget-hslider:has-text('{slider}') + .widget-text input:visible").first


@pytest.mark.slow
def test_a_run_on_a_worker_is_steered_rewound_and_forked(board):
    page = board.page
    expect(page.locator(".nbkit-status")).to_contain_text(board.value("cluster.workers[0].name"))
    press(page, "Step")
    page.get_by_text("step 21 ").wait_for()
    enter(rate := beside(page, "rate"), "0,001")
    expect(rate).to_have_value("0.001")
    press(page, "Play")
    for alt in "reconstructions", "loss", "learning rate":
        board.wait_for_frames(alt, 2)
    board.until("run.steps_done > 40")
    press(page, "Pause")
    board.until("run.state == 'paused'")

    page.get_by_role("checkbox", name="more").check()
    enter(noise := page.get_by_label("noise"), "0,2")
    enter(rate, "abc")
    alerts = page.get_by_role("alert")
    expect(alerts).to_contain_text(["must be a number", "could be one number or two"])
    enter(page.get_by_label("step", exact=True), "30")
    press(page, "Rewind")
    page.get_by_text("step 30 ").first.wait_for()
    expect(rate).to_have_value("0.001")
    expect(noise).to_have_value("0.1")

    press(page, "Fork")
    board.surface("several runs").wait_for()
    board.until("dashboard.run is not run")
    press(page, "Step")
    board.until("dashboard.run.steps_done == 31")
    board.run("here = make()")
    board.until("'here' in globals() and here.steps_done == 31")
    losses = board.value("[each.history['loss'].tolist() for each in (dashboard.run, here)]")
    np.testing.assert_array_equal(*losses)
    page.get_by_label("steering").select_option(index=0)
    board.until("dashboard.run is run and run.steps_done == 30")


@pytest.mark.slow
def test_every_tab_and_the_viewer_work_on_a_run_that_trains_on_a_worker(board, tmp_path, rng):
    page = board.page
    press(page, "Play")
    for tab, alt in TABS.items():
        press(page, tab)
        expect(board.surface(alt)).to_be_visible(timeout=60_000)

    board.until("dashboard.samples.shown.samples")
    press(page, "Exclude")
    board.until("run.excluded == [dashboard.samples.shown.samples[0].name]")
    press(page, "Layers")
    page.get_by_label("freeze encoder").check()
    board.until("'encoder' in run._view.status.frozen")
    press(page, "Profile")
    page.locator(".nbkit-timings pre").wait_for()
    press(page, "Latent")
    page.get_by_label("view", exact=True).select_option(label="directions")
    enter(beside(page, "crop"), "3")
    enter(beside(page, "axis 2"), "1,5")
    board.until("dashboard.latent.shown.labels[::2] == ('crop 3', 'moved 0, 1.5, 0 SD')")
    press(page, "Loader")
    enter(page.get_by_label("buffers", exact=True), "40")
    board.until("len(dashboard.loader.shown.slots) == 40")
    press(page, "Pause")
    board.until("run.state == 'paused' and run.loader.inspect()[0].state == 'ready'")
    board.surface("ring of buffers").click(position={"x": 300, "y": 30})
    board.surface("close up").wait_for()

    page.get_by_label("whole").check()
    scene = "getattr(dashboard.reconstructions.shown, 'scene', None)"
    board.until(f"{scene} and {scene}.step == run.steps_done")
    write(tmp_path / "mine.png", rng.integers(0, 256, (40, 48, 3), np.uint8))
    with page.expect_file_chooser() as chooser:
        press(page, "Upload")
    chooser.value.set_files(tmp_path / "mine.png")
    board.until(f"{scene} and {scene}.name == 'mine.png'")
    page.get_by_title("Contrast and channel").click()
    page.get_by_label("contrast", exact=True).select_option(label="own range")
    enter(page.get_by_label("white"), "200,5")
    expect(page.get_by_label("white")).to_have_value("200.5")

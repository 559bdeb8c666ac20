"""The Samples and Layers tabs, the weights of the loss and a sweep's rows, in Chromium."""

import pytest
from playwright.sync_api import expect

PAIRS = """
import nbkit as nk, numpy as np
inputs = list(np.random.default_rng(0).random((8, 32, 32, 3), np.float32))
targets = [1 - image if index in (2, 5) else image for index, image in enumerate(inputs)]
data = nk.Crops(inputs, 32, 4, targets=targets)
make = lambda rate: nk.Run(nk.Conv(3, 1), data, nk.Adam(rate), loss={"mse": 1, "l1": 0})
run = make(0.02)
run.fit(200, progress=False)
dashboard = nk.Dashboard(run)
dashboard
"""
SWEEP = """
dashboard.close()
sweep = nk.sweep(make, {"rate": [1e-4, 1e-2]}, steps=20)
panel = nk.SweepPanel(sweep)
panel
"""


@pytest.mark.slow
def test_clicks_exclude_images_weigh_the_loss_and_open_a_trial(lab):
    with lab.open(lab.write(PAIRS, SWEEP), width=800) as notebook:
        page = notebook.page
        notebook.run("nk.Dashboard")
        page.get_by_role("button", name="Layers").click()
        notebook.surface("dead units").wait_for()
        assert notebook.value("float(dashboard.layers.shown.rows[0].series[-1, 0])") > 0

        page.get_by_role("button", name="Samples").click()
        notebook.surface("highest loss").scroll_into_view_if_needed()
        page.get_by_role("button", name="Exclude").first.click()
        page.get_by_role("button", name="Put back").wait_for()
        for label in page.get_by_role("button", name="Rewind without").all():
            assert label.evaluate("button => button.scrollWidth <= button.clientWidth")
        hardest = notebook.value("[sample.name for sample in dashboard.samples.shown.samples]")
        assert notebook.value("run.excluded") == hardest[:1]
        page.get_by_role("button", name="Rewind without").nth(1).click()
        notebook.until("run.steps_done == 0 and run.edits")
        assert notebook.value("run.excluded") == sorted(hardest[:2]) == ["image 2", "image 5"]

        page.get_by_role("checkbox", name="more").check()
        weight = page.get_by_label("l1", exact=True).last  # Adam has one too.
        weight.fill("0.25")
        weight.press("Enter")
        notebook.until("str(run.edits[-1]) == 'set_loss(l1=0.25)'")
        notebook.value("run.set_loss(l1=2)")
        expect(weight).to_have_value("2")

        notebook.run("nk.sweep")
        page.get_by_text("2 done").wait_for()
        best = page.locator(".nbkit-rows tbody tr").first
        best.click()
        page.get_by_text("Trial 1 · rate=0.01").wait_for()
        notebook.surface("reconstructions").scroll_into_view_if_needed()
        assert notebook.value("panel.dashboard.run is sweep.trials[1].run")
        expect(best).to_have_attribute("aria-current", "true")
        page.locator(".nbkit-rows tbody tr").last.press("Enter")
        notebook.until("panel.dashboard.run is sweep.trials[0].run")
        page.locator(".nbkit-view").get_by_role("button", name="Close").click()
        notebook.surface("reconstructions").wait_for(state="detached")
        assert notebook.errors() == []

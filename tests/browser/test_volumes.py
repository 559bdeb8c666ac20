"""The dashboard of a run that finds objects in volumes, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.balls import write_balls

CELL = """
import nbkit as nk

run = nk.preset("instances", "nuclei", targets="labels", size=(8, 16, 16), steps=30)
run.fit(progress=False)
dashboard = nk.Dashboard(run)
panel = dashboard.reconstructions
dashboard
"""


@pytest.mark.slow
def test_slide_through_a_window_a_whole_volume_and_an_upload(lab, tmp_path):
    write_balls(lab.folder, (16, 24, 24))
    write_balls(tmp_path, (21, 30, 40), count=1)
    with lab.open(lab.write(CELL)) as notebook:
        notebook.command("notebook:run-all-cells")
        panel = notebook.page.locator(".nbkit-view", has=notebook.surface("Images beside")).last
        slices = panel.locator(".widget-slider:visible", has_text="slice").get_by_role("slider")
        slices.press("ArrowLeft")
        notebook.until("panel.shown.display.section.number((8,)) == 3")
        panel.get_by_label("XZ").first.check()
        notebook.until("panel.shown.display.section.axis == 1")

        panel.get_by_label("whole").check()
        notebook.until("getattr(panel.shown, 'scene', None) and panel.shown.scene.tally[0]")
        with notebook.page.expect_file_chooser() as chooser:
            panel.get_by_role("button", name="Upload", exact=True).click()
        chooser.value.set_files(tmp_path / "nuclei/well_0.tif")
        notebook.until("panel.shown.scene.x.shape[:2] == (30, 40)")
        panel.get_by_label("XZ").last.check()
        expect(slices).to_have_attribute("aria-valuenow", "15.0")  # The kernel has moved it.
        slices.press("ArrowRight")
        notebook.until("panel.shown.scene.volume[0].label((21, 30, 40, 1)) == 'XZ at y = 16'")
        assert notebook.value("panel.shown.scene.x.shape") == [42, 40, 1]
        assert notebook.errors() == []

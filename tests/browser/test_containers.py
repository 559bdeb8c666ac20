"""Panels in the user's own boxes, after some of them have closed."""

import pytest
from playwright.sync_api import expect

RUN = """
import nbkit as nk
from ipywidgets import Accordion, HBox, Label, Tab, VBox
run = nk.Run(nk.Conv(3, 3), nk.Crops(nk.sample_images()[:2], 16, 4), nk.Adam())
"""
TWICE = "(row := HBox([nk.LayerPanel(run, height=120), nk.ReconstructionPanel(run, count=1)]))"
MIXED = """
gone, loss = nk.LoaderPanel(run), nk.LossPanel(run, height=100)
tabs = Tab([VBox([Accordion([gone]), loss]), gone], titles=["first", "second"])
tabs
"""
CLOSE = """
gone.close()
later = HBox([gone, Label("made later")])
later
"""


@pytest.mark.slow
def test_every_panel_is_live_after_a_reload_though_old_boxes_held_closed_ones(lab):
    with lab.open(lab.write(RUN, TWICE, MIXED, CLOSE), height=1500) as notebook:
        page = notebook.page
        notebook.run("nk.Run")
        notebook.run("nk.LayerPanel")
        notebook.surface("reconstructions").wait_for()
        notebook.value("(first := row) and 0")
        for cell in "nk.LayerPanel", "nk.LoaderPanel", "gone.close":
            notebook.run(cell)
        notebook.until("row is not first and 'gone' in globals() and gone.run is None")
        page.evaluate(f"{notebook.PANEL}.context.save()")
        page.reload()
        notebook.wait_for_kernel()

        notebook.surface("reconstructions").wait_for()
        notebook.value("run.start(steps=10**8)")
        for alt in "reconstructions", "dead units", "loss":
            notebook.wait_for_frames(alt, 2)
        expect(page.get_by_text("made later", exact=True)).to_be_visible()
        expect(page.locator(".widget-tab-bar").get_by_role("tab")).to_have_text(["first", "second"])
        assert page.get_by_text("Loading widget").count() == 0
        assert notebook.errors() == []

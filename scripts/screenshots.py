"""Takes the manual's screenshots.

python -m scripts.screenshots [dashboard outlines painting workers page]
"""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

from nbkit.cli.lab import FIRST
from scripts.guide_pictures import IMAGES, store
from tests.support import manual
from tests.support.balls import write_balls
from tests.support.cells import cells, photon_counts
from tests.support.files import write
from tests.support.processes.easel import Easel
from tests.support.processes.lab import Notebook, chromium, jupyterlab
from tests.support.processes.page import Page, dashboard

OBJECTS = """
import nbkit as nk

run = nk.preset("instances", "nuclei", targets="labels", steps=32)
run.fit(progress=False)
panel = nk.ReconstructionPanel(run, count=1, height=215)
panel
"""
"""It stops early, while there are still mistakes to show."""


def take(notebook: Notebook) -> None:
    page = notebook.page

    def shoot(name: str) -> None:
        dashboard = notebook.show_dashboard()
        time.sleep(2.5)
        dashboard.screenshot(path=IMAGES / f"{name}.png")

    notebook.command("notebook:run-all-cells")
    notebook.surface("reconstructions").wait_for()
    notebook.until("run.epoch > 2")
    notebook.value("run.set(rate_scale=0.5)")
    notebook.until("run.epoch > 3")
    shoot("dashboard")

    page.get_by_role("button", name="Pause").click()
    page.get_by_label("zoom").check()
    page.get_by_role("button", name="Loader").click()
    notebook.value("setattr(dashboard.loader.slot, 'value', 2)")
    page.get_by_role("button", name="Find rate").click()
    shoot("slot")

    page.get_by_role("button", name="Latent").click()
    page.get_by_label("view", exact=True).select_option(label="map")
    time.sleep(2)
    notebook.surface("latent").screenshot(path=IMAGES / "latent.png")

    for label in "wipe", "whole":
        page.get_by_label(label).check()
    notebook.until("getattr(dashboard.reconstructions.shown, 'scene', None)")
    for title in "Contrast and channel", "Zoom in", "Zoom in":
        page.get_by_title(title).click()
    whole = notebook.surface("one whole image")
    whole.hover(position={"x": 300, "y": 150})
    time.sleep(2)
    page.locator(".nbkit-view", has=whole).last.screenshot(path=IMAGES / "viewer.png")


def take_outlines(notebook: Notebook) -> None:
    notebook.command("notebook:run-all-cells")
    notebook.surface("reconstructions").wait_for(timeout=180_000)
    notebook.page.get_by_label("XZ").first.check()
    view = notebook.show_dashboard()
    time.sleep(2.5)
    view.screenshot(path=IMAGES / "outlines.png")


def take_painting(notebook: Notebook) -> None:
    """Draw each stroke along a contour of the distance to the other class."""
    notebook.command("notebook:run-all-cells")
    easel = Easel(notebook, sides=(256, 512))
    mask, rng = np.array(notebook.value("patches[:256, :, 0].tolist()")), np.random.default_rng(0)
    for value in (0, 1) * 7:
        room = ndimage.distance_transform_edt(np.pad(mask == value, 1))[1:-1, 1:-1]
        slopes = np.stack(np.gradient(ndimage.gaussian_filter(room, 4)), axis=-1)
        points = [rng.choice(np.argwhere((room > 9) & (room < 20))).astype(float)]
        while len(points) < 14 and room[at := tuple(points[-1].astype(int))] > 7:
            down, across = slopes[at] / max(np.hypot(*slopes[at]), 1e-6)
            points.append(points[-1] + (5 * across, -5 * down))
        easel.press(str(value + 1))
        easel.drag(*points)
    notebook.until("run.state == 'resting'", 600)
    notebook.page.mouse.move(*easel.at(128, 256))
    time.sleep(5)
    store("painting.jpg", Image.open(io.BytesIO(easel.panel.screenshot())))


def take_workers(notebook: Notebook) -> None:
    notebook.command("notebook:run-all-cells")
    view = notebook.page.locator(".nbkit-view", has_text="lease")
    view.wait_for(timeout=180_000)
    view.evaluate("element => element.scrollIntoView({block: 'center'})")
    time.sleep(2.5)
    store("workers.png", Image.open(io.BytesIO(view.screenshot())))


def take_page(home: Path) -> None:
    """Paint through the middles of some discs and specks, and along the gaps between them."""
    images, labels = cells(4, 128)
    for index, image in enumerate(photon_counts(images, 30)):
        write(home / f"cells/{index}.tif", image)
    with dashboard(home, home / "cells") as (_, address), chromium() as browser:
        page = Page(browser, address, viewport={"width": 900, "height": 900})
        page.choose("Mark regions")
        page.page.get_by_label("Class 2").fill("cell")
        page.click("Add a class")
        page.page.get_by_label("Class 3").fill("speck")
        page.click("Start painting")
        easel = page.easel((128, 128))
        page.page.mouse.move(*easel.at(64, 64))
        easel.press("[", "[")
        for value in range(3):
            easel.press(str(value + 1))
            room = ndimage.distance_transform_edt(labels[0] == value)
            rows = ndimage.label(room > (2 if value < 2 else 1), [[0, 0, 0], [1, 1, 1], [0, 0, 0]])
            lines = sorted(
                ndimage.find_objects(rows[0]), key=lambda box: box[1].start - box[1].stop
            )
            for y, x in lines[: len(lines) // 3 : max(len(lines) // 21, 1)]:
                easel.drag((y.start, x.start), (y.start, x.stop - 1))
        expect(page.page.locator("#progress")).to_contain_text("has learnt", timeout=900_000)
        page.page.wait_for_timeout(3000)
        sections = page.page.locator("section")
        top, last = sections.nth(1).bounding_box(), sections.nth(2).bounding_box()
        assert top is not None
        assert last is not None
        clip = top | {
            "y": top["y"] + page.page.evaluate("scrollY"),
            "height": last["y"] + last["height"] - top["y"],
        }
        store("page.png", Image.open(io.BytesIO(page.page.screenshot(full_page=True, clip=clip))))


def main(parts: list[str]) -> None:
    if set(parts) - {"page"}:
        with tempfile.TemporaryDirectory() as home, jupyterlab(Path(home)) as lab:
            workers = lab.write(*manual.blocks(manual.DOCS / "guides/workers.md"))
            painting = lab.write(*manual.blocks(manual.DOCS / "guides/painting.md"))
            write_balls(lab.folder, (20, 64, 64), radius=8, apart=1.9)
            for part, name, taker in [
                ("dashboard", FIRST, take),
                ("outlines", lab.write(OBJECTS), take_outlines),
                ("painting", painting, take_painting),
                ("workers", workers, take_workers),
            ]:
                if part in parts:
                    with lab.open(name, ratio=1.5) as opened:
                        taker(opened)
    if "page" in parts:
        with tempfile.TemporaryDirectory() as home:
            take_page(Path(home))


if __name__ == "__main__":
    main(sys.argv[1:] or ["dashboard", "outlines", "painting", "workers", "page"])

"""Takes the pictures in docs/images from a real JupyterLab."""

import tempfile
import time
from pathlib import Path

import numpy as np

import nbkit as nk
from nbkit.cli.lab import FIRST
from tests.support.files import write
from tests.support.lab import Notebook, chromium, jupyterlab
from tests.support.page import Page, dashboard

IMAGES = Path("docs/images")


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

    notebook.command("apputils:change-theme", {"theme": "JupyterLab Dark"})
    page.get_by_role("button", name="Layers").click()
    page.get_by_label("wipe").check()
    time.sleep(3)
    shoot("layers")

    notebook.command("apputils:change-theme", {"theme": "JupyterLab Light"})
    page.get_by_role("button", name="Pause").click()
    page.get_by_label("wipe").uncheck()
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


def take_workers(notebook: Notebook) -> None:
    notebook.command("notebook:run-all-cells")
    notebook.page.get_by_text("<Trial").wait_for(timeout=180_000)
    for name, text in ("sweep", "12 trials"), ("cluster", "lease"):
        view = notebook.page.locator(".nbkit-view", has_text=text)
        view.evaluate("element => element.scrollIntoView({block: 'center'})")
        time.sleep(2.5)
        view.screenshot(path=IMAGES / f"{name}.png")


def take_page(home: Path) -> None:
    rng = np.random.default_rng(0)
    for image, name in zip(images := nk.sample_images("L")[:4], images.names, strict=True):
        counts = rng.poisson(60 * image[:384, :384, 0] + 2).astype(np.uint16)
        write(home / "noisy" / Path(name).with_suffix(".tif"), counts)
    with dashboard(home, home / "noisy") as (_, address), chromium() as browser:
        page = Page(browser, address, viewport={"width": 900, "height": 700})
        page.start()
        page.finish()
        page.page.wait_for_timeout(1000)
        sections = page.page.locator("section")
        top, last = sections.nth(1).bounding_box(), sections.nth(2).bounding_box()
        assert top is not None
        assert last is not None
        clip = top | {
            "y": top["y"] + page.page.evaluate("scrollY"),
            "height": last["y"] + last["height"] - top["y"],
        }
        page.page.screenshot(path=IMAGES / "page.png", full_page=True, clip=clip)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, jupyterlab(Path(home)) as lab:
        for name, taker in (FIRST, take), ("08-workers-and-sweeps.ipynb", take_workers):
            with lab.open(name, ratio=1.5) as opened:
                taker(opened)
    with tempfile.TemporaryDirectory() as home:
        take_page(Path(home))

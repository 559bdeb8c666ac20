"""Painting on the page, from a folder without masks to the downloads."""

import re
import zipfile

import numpy as np
import psutil
import pytest
import tifffile
from playwright.sync_api import expect

import nbkit as nk
from nbkit.run.io import label_file
from tests.support import small
from tests.support.files import write
from tests.support.processes.lab import chromium
from tests.support.processes.page import WAIT, Page, dashboard, fetch

SIDES = 48, 48
IS_BRIGHT = np.arange(48)[None].repeat(48, 0) >= 24


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def home(tmp_path, rng):
    for index, is_bright in enumerate([IS_BRIGHT, IS_BRIGHT.T]):
        image = rng.normal(60 + 110 * is_bright, 4 + 16 * is_bright).clip(0, 255).astype(np.uint8)
        write(tmp_path / f"images/{index}.tif", image)
    return tmp_path


def paint(page, key, *points):
    easel = page.easel(SIDES)
    page.page.mouse.move(*easel.at(*points[0]))
    easel.press(key)
    easel.drag(*points)


def start(page, button="Start painting"):
    count = page.page.locator("#runs option").count()
    page.click(button)
    expect(page.page.locator("#runs option:checked")).to_contain_text(f"{count + 1}. ", **WAIT)


def stored(home, run, count):
    """Waits until a run's folder has so many strokes, and returns the class of each."""
    (folder,) = home.glob(f"nbkit-work/*/runs/{run}-segment")
    small.eventually(lambda: len(label_file.read(folder)) == count, 90)
    return [line.strokes[0][0] for line in label_file.read(folder)]


def downloaded_labels(page, into):
    with page.page.expect_download() as download:
        page.click("Save labels")
    with zipfile.ZipFile(download.value.path()) as archive:
        archive.extractall(into)
    return tifffile.imread(into / "0.tif")


def test_from_no_masks_to_the_results_the_model_and_the_labels(browser, home):
    with dashboard(home, home / "images") as (_, address):
        page = Page(browser, address)
        page.choose(re.compile("^Mark regions"))
        page.page.get_by_label("Class 2").fill("<b>bright")
        start(page)
        page.shows("Waiting for your first stroke", "#progress")
        page.shows("<b>bright", "#painter")
        place = page.easel(SIDES).canvas.bounding_box()
        paint(page, "1", (5, 8), (5, 19), (24, 10), (42, 19))
        page.shows("Paint some <b>bright too", "#advice")
        paint(page, "2", (5, 40), (5, 28), (24, 38), (42, 28))
        page.shows("Learning your latest strokes", "#progress")
        assert page.easel(SIDES).canvas.bounding_box() == pytest.approx(place, abs=1)

        easel = page.easel(SIDES)

        def is_learnt():  # Just beside the strokes, the overlay is violet and orange.
            (red, _, blue), (more, _, less) = easel.colours([(9, 11), (9, 36)])[:, :3]
            return blue > red + 10 and more > less + 20

        easel.until(is_learnt)
        with page.page.expect_response(lambda r: "paint" in r.url and '"place"' in r.text()):
            page.click("Next")
        small.eventually(lambda: re.search(r"step \d{3}|rests", easel.panel.inner_text()), 120)
        page.click("Pause")
        page.shows("Paused", "#progress")
        mask = downloaded_labels(page, home / "masks")
        assert mask[[5, 5, 24], [8, 40, 2]].tolist() == [0, 1, 255]

        page.apply(home / "images")
        folder = page.download(home / "download")
        assert (tifffile.imread(folder / "images/0.tif") == mask)[mask != 255].mean() > 0.9
        np.testing.assert_array_equal(tifffile.imread(folder / "labels/0.tif"), mask)
        assert nk.Run.load(folder).classes == ["background", "<b>bright"]
        assert "1 is &lt;b&gt;bright" in (folder / "report.html").read_text()
        assert page.errors == []

        root = address.partition("?")[0]
        for path in "painter.js", "painter.css", "labels/1-masks.zip":
            assert fetch(root + path).status == 403
        assert fetch(f"{root}page/paint", b"{}").status == 403
        forged = page.page.request.post(f"{root}page/paint", data={})  # It has only the cookie.
        assert forged.status == 403


@pytest.mark.slow
def test_strokes_outlive_a_reload_a_new_class_and_kills(browser, home):
    with dashboard(home, home / "images") as (process, address):
        page = Page(browser, address)
        page.choose(re.compile("^Mark regions"))
        start(page)
        paint(page, "1", (5, 8), (20, 8))
        page.page.reload()
        paint(page, "2", (5, 40), (20, 40))
        assert stored(home, 1, 2) == ["background", "object"]

        page.click("Add a class")
        page.page.keyboard.type("edge")
        expect(page.page.get_by_label("Start with the strokes of run 1")).to_be_checked(**WAIT)
        start(page)
        page.shows("edge", "#painter")
        easel = page.easel(SIDES)
        easel.press("3")
        psutil.Process(process.pid).children()[0].kill()
        page.page.get_by_role("button", name="edge").click()
        easel.drag((30, 24), (40, 24))
        page.shows("stopped unexpectedly", "#connection")
        assert stored(home, 2, 3) == ["background", "object", "edge"]

        paint(page, "1", (40, 4), (40, 12))
        stored(home, 2, 4)
        for each in *psutil.Process(process.pid).children(), psutil.Process(process.pid):
            each.kill()
        page.shows("nbkit is not running", "#connection")

    with dashboard(home, home / "images") as (_, address):
        page = Page(browser, address)
        expect(page.page.get_by_label("Class 3")).to_have_value("edge", **WAIT)
        page.choose("Enlarge twice")
        page.start()
        expect(page.page.locator(".nbkit-paint")).to_have_count(0)
        page.choose(re.compile("^Mark regions"))
        page.click("Go back to that run")
        page.easel(SIDES)
        mask = downloaded_labels(page, home / "masks")
        assert mask[[10, 10, 35, 40, 28], [8, 40, 24, 8, 40]].tolist() == [0, 1, 2, 0, 255]
        assert page.errors == []


@pytest.mark.slow
def test_a_mask_is_corrected(browser, home):
    wrong = np.uint8(IS_BRIGHT) * 255
    wrong[8:14, 34:40] = 0
    write(home / "masks/0.png", wrong)
    with dashboard(home, home / "images") as (_, address):
        page = Page(browser, address)
        page.choose(re.compile("^Mark regions"))
        page.enter("Folder of masks", home / "masks")
        page.shows("1 of 2 images have a mask", "#partners")
        page.page.get_by_text("Classes", exact=True).click()
        page.page.get_by_label("Value 255", exact=True).fill("bright")
        page.start()
        page.page.get_by_text("correct their masks").click()
        page.shows("bright", "#painter")
        paint(page, "2", (9, 34), (9, 40), (12, 40), (12, 34))
        assert stored(home, 1, 1) == ["bright"]
        np.testing.assert_array_equal(downloaded_labels(page, home / "saved"), IS_BRIGHT * 255)
        assert page.errors == []

"""`nbkit dashboard`, from the printed address to the download."""

import json
import re
import signal
import zipfile

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from tests.support import classes, small
from tests.support.balls import write_balls
from tests.support.cells import cells, photon_counts, scribbles
from tests.support.files import write
from tests.support.marks import first_quick
from tests.support.processes.lab import chromium
from tests.support.processes.page import Page, dashboard, fetch

CLEAN, LABELS = cells(4)
NOISY = 100 * photon_counts(CLEAN, 20)
CALIBRATED = {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for index in range(len(CLEAN)):
        write(home / f"it's <b>/cell_{index}.tif", NOISY[index], **CALIBRATED)
        write(home / f"clean/cell_{index}.tif", np.uint16(2000 * CLEAN[index]), **CALIBRATED)
        write(home / f"drawn/mask_{index}.png", scribbles(np.uint8(LABELS > 0))[index])
    return home


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(home):
    with dashboard(home, home / "it's <b>") as started:
        yield started


@pytest.fixture
def page(browser, server):
    page = Page(browser, server[1])
    yield page
    assert page.errors == []
    page.page.context.close()


def test_the_printed_address_opens_the_page_and_no_other_does(server, page, home):
    process, address = server
    page.shows("16-bit", "#images")
    assert page.page.get_by_label("Folder of images").input_value() == str(home / "it's <b>")
    root, token = address.split("?token=")
    assert fetch(address).status == 200
    for path in "", "?token=wrong", "page.js", "pictures/images/0/0", "results/1-denoise.zip":
        assert fetch(root + path).status == 403
    assert fetch(f"{root}page/state", b"{}").status == 403
    assert "/login" in fetch(f"{root}dashboard").url
    assert fetch(address, Host="example.test").status == 403
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    own = [c for c in psutil.net_connections() if c.pid in {member.pid for member in family}]
    listening = [connection for connection in own if connection.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert not any(token in " ".join(member.cmdline()) for member in family)


@pytest.mark.parametrize(
    ("task", "trains_on", "targets"),
    first_quick(
        [
            ("Remove noise", "it's <b>", None),
            ("Mark regions", "it's <b>", ("Folder of masks", "drawn")),
            ("Match partner images", "it's <b>", ("Folder of partners", "clean")),
            ("Learn from clean images", "clean", None),
            ("Enlarge twice", "clean", None),
            ("Compress and redraw", "clean", None),
        ]
    ),
)
def test_a_task_from_start_to_download(page, home, tmp_path, task, trains_on, targets):
    page.open_folder(home / trains_on)
    page.choose(re.compile(f"^{task}"))
    if targets:
        page.enter(targets[0], home / targets[1])
        page.shows("4 of 4 images have a", "#partners")
    if task == "Mark regions":
        page.page.get_by_label("Unlabelled pixels").select_option("0")
    page.start()
    page.finish()
    headline = page.page.locator("#verdict strong").inner_text()
    page.page.wait_for_function("[...document.images].every((i) => i.naturalWidth > 0)")
    assert page.page.locator("#comparison img").count() == 3
    page.apply(home / ("clean" if task in ("Enlarge twice", "Compress and redraw") else "it's <b>"))
    folder = page.download(tmp_path)
    assert headline in (folder / "report.html").read_text()
    assert nk.Run.load(folder / "run.nbkit").steps_done >= 50
    with tifffile.TiffFile(folder / "images/cell_0.tif") as file:
        result, resolution = file.asarray(), file.pages[0].resolution
        assert file.imagej_metadata["unit"] == "um"
    if task == "Mark regions":
        assert (result == 1 + (LABELS[0] > 0)).mean() > 0.9
    else:
        scale = 2 if task == "Enlarge twice" else 1
        assert (result.dtype, result.shape) == (np.uint16, (64 * scale, 64 * scale))
        assert resolution == (4 * scale, 4 * scale)
        shrunk = result.reshape(64, scale, 64, scale).mean(axis=(1, 3))
        before, after = (np.square(image - 2000 * CLEAN[0]).mean() for image in (NOISY[0], shrunk))
        assert after < before / 2
    assert {
        "Compress and redraw": "never better",
        "Remove noise": "only you can tell",
        "Mark regions": "fits your scribbles",
    }.get(task, "is better than") in headline
    assert (folder / "report/result-1.png").exists()
    page.page.wait_for_function("document.querySelector('article img').naturalWidth > 0")


@pytest.mark.slow
def test_what_masks_leave_open_is_settled_on_the_page(page, home, tmp_path):
    numbered = np.zeros((4, 64, 64), np.uint8)
    numbered[:3, 4:12, 4:12], numbered[:3, 30:38, 20:28], numbered[:3, 50:58, 40:48] = 1, 2, 3
    for index, mask in enumerate(numbered):
        write(tmp_path / f"numbered/{index}.png", mask)
        write(tmp_path / f"filled/{index}.png", np.uint8(LABELS[index] > 0) * mask.any())
    page.open_folder(home / "it's <b>")
    page.choose(re.compile("^Mark regions"))
    page.enter("Folder of masks", tmp_path / "numbered")
    page.shows("seem to number single objects", "#partners")
    page.page.get_by_label("Each value is a kind of region").check()
    page.page.get_by_label("Unlabelled pixels").select_option("")
    with page.page.expect_request("**/page/train") as request:
        page.start()
    assert request.value.post_data_json["classes"] == [0, 1, 2, 3]
    page.finish()
    page.enter("Folder of masks", tmp_path / "filled")
    # The blank mask's image shows cells, so it is unlabelled unless one says otherwise.
    page.page.get_by_label("Blank masks").select_option("background")
    with page.page.expect_request("**/page/train") as request:
        page.start()
    assert request.value.post_data_json["blank"] == "background"
    page.finish()


def test_folders_that_cannot_be_used_are_explained(page, tmp_path):
    (tmp_path / "empty").mkdir()
    write(tmp_path / "tiny/<i>.png", np.zeros((5, 5), np.uint8))
    page.open_folder(tmp_path / "tiny")
    page.shows("too small to learn from", "#images")
    page.shows("<i>.png", "#images")
    assert page.page.get_by_role("button", name="Start training").is_disabled()
    page.page.get_by_role("button", name="Browse").first.click()
    page.click("↑ Up")
    page.click("empty/")
    page.shows(str(tmp_path / "empty"), "#browser-path")
    page.click("Choose this folder")
    page.shows("There are no files in", "#images")


def test_results_of_any_size_are_downloaded(server, home, tmp_path):
    (work,) = (home / "nbkit-work").iterdir()
    folder = work / "results/999-denoise"
    (folder / "images").mkdir(parents=True)
    with (folder / "images/large.tif").open("wb") as file:
        file.truncate(150 * 10**6)
    address = server[1].replace("?", "results/999-denoise.zip?")
    for state, status in ("unfinished", 404), ("done", 200):
        (folder / "results.json").write_text(json.dumps({"version": 1, "state": state}))
        response = fetch(address)
        assert response.status == status
    (tmp_path / "all.zip").write_bytes(response.read())
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        assert archive.testzip() is None
        assert archive.getinfo("images/large.tif").file_size == 150 * 10**6


@pytest.mark.slow
def test_the_run_outlives_a_reload_the_dashboard_another_task_and_the_server(browser, tmp_path):
    for index, picture in enumerate(small.pictures(3, 200, 200)):
        write(tmp_path / f"photos/{index}.png", picture)
    with dashboard(tmp_path, tmp_path / "photos") as (process, address):
        page = Page(browser, address)
        page.start("Thorough")
        page.shows("left.", "#progress")
        page.page.reload()
        page.page.get_by_role("link", name="Full dashboard").click()
        page.page.get_by_text("steps/s").wait_for()
        page.page.locator(".nbkit-surface img[data-serial]").first.wait_for()
        page.page.get_by_role("button", name="Pause").click()
        second = Page(browser, address)
        second.shows("Paused", "#progress")
        page.page.get_by_text("Back to the page").click()
        page.click("Continue")
        second.shows("Training:", "#progress")
        assert len(psutil.Process(process.pid).children()) == 1
        page.choose("Enlarge twice")
        page.start("Thorough")
        page.shows("left.", "#progress")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        page.shows("nbkit is not running", "#connection")
    folders = sorted(tmp_path.glob("nbkit-work/*/runs/*"))
    steps = [nk.Run.load(folder).steps_done for folder in folders]
    assert len(steps) == 2
    assert min(steps) > 0

    with dashboard(tmp_path, tmp_path / "photos") as (process, address):
        page = Page(browser, address)
        page.shows("Paused", "#progress")
        psutil.Process(process.pid).children()[0].kill()
        page.shows("stopped unexpectedly", "#connection")
        page.page.get_by_label("Run", exact=True).select_option(index=0)
        page.shows("What was removed", "#comparison")
        page.apply(tmp_path / "photos")
        page.shows(f"after {steps[0]:,} steps", "article")
        page.shows("3 files written", "article")
        page.page.locator("#which-model").select_option(label="A saved model")
        page.page.get_by_label("Its file").fill(str(folders[1] / "run.nbkit"))
        page.apply(tmp_path / "photos")
        assert Image.open(page.download(tmp_path / "out") / "images/0.png").size == (400, 400)
        assert page.errors == []


@pytest.mark.slow
def test_sorting_a_folder_of_classes(page, home, tmp_path):
    folder = home / "sorted"
    for seed, part in enumerate(["train", "val"]):
        classes.write(folder / part, {"<i>across": 10, "down": 10}, seed, (16, 16))
    (folder / "val/down/0.png").rename(folder / "val/<i>across/wrong.png")
    page.open_folder(folder)
    page.shows("40", "#images")
    page.choose("Sort into classes")
    page.start()
    page.finish()
    page.shows("better than guessing", "#verdict")
    page.shows("<i>across", "#verdict table")
    page.shows(", taken for ", "#comparison")
    page.apply(folder)
    page.shows("The classes of 40 images are in images/predictions.csv.", "article")
    results = page.download(tmp_path)
    (table,) = results.rglob("predictions.csv")
    assert len(table.read_text().splitlines()) == 41
    assert "&lt;i&gt;across" in next(results.rglob("report.html")).read_text()


def shown_picture(page, column):
    """Waits for one of the pictures to match the controls. Returns its height and source."""
    image = page.page.locator("#comparison img").nth(column)
    axis = int(page.page.get_by_label("XZ view").is_checked())
    script = f"i => i.complete && i.naturalHeight > 0 && i.src.includes('axis={axis}')"
    page.page.wait_for_function(script, arg=image.element_handle())
    return image.evaluate("i => i.naturalHeight"), image.get_attribute("src")


@pytest.mark.parametrize("choice", first_quick(["To suit their depth", "Slice by slice"]))
def test_count_objects_in_stacks(page, tmp_path, choice):
    labels = write_balls(tmp_path, (16, 16, 24), count=2, radius=4)
    page.open_folder(tmp_path / "nuclei")
    page.shows("2, of 16 slices", "#images")
    page.choose(re.compile("^Count objects"))
    page.enter("Folder of label images", tmp_path / "labels")
    page.shows("32 of 32 images have a label image. They hold", "#partners")
    page.page.get_by_label("Stacks").select_option(label=choice)
    page.start()
    page.finish()
    page.shows("That is an F1 of", "#verdict")
    page.shows(" merged", "#legend")
    assert page.page.get_by_role("slider").is_visible() == (choice != "Slice by slice")
    if choice != "Slice by slice":
        height, source = shown_picture(page, 2)
        with page.page.expect_response("**/pictures/*/0/2?*"):
            page.page.get_by_role("slider").press("Home")
        page.shows("Slice: z = 0", "#planes")
        assert shown_picture(page, 2)[1] != source
        depth = int(page.page.get_by_role("slider").get_attribute("max")) + 1
        page.page.get_by_label("XZ view").check()
        assert (height, shown_picture(page, 2)[0]) == (16, 2 * depth)
    page.apply(tmp_path / "nuclei")
    folder = page.download(tmp_path / "download")
    page.shows("Their tables list", "article")
    found = tifffile.imread(folder / "images/well_0.tif")
    assert ((found > 0) == (labels[0] > 0)).mean() > 0.9
    assert len(list(folder.glob("images/*.csv"))) == 2
    page.page.get_by_label("Write probabilities").check()
    page.apply(tmp_path / "nuclei")
    page.shows("They hold probabilities", "article")

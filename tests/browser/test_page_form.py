"""The page's form in a browser: what an entry belongs to, and what a reload shows."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import small
from tests.support.cells import cells, photon_counts, scribbles
from tests.support.files import write
from tests.support.processes.lab import chromium
from tests.support.processes.page import WAIT, Page, dashboard


@pytest.mark.slow
def test_entries_go_with_their_folder_task_and_run(tmp_path):
    images, labels = cells(4, 32)
    write(tmp_path / "stack/a.npy", photon_counts(images, 20))
    write(tmp_path / "masks/a.npy", scribbles(np.uint8(labels > 0)))
    write(tmp_path / "photos/a.png", small.pictures(1, 32, 32)[0])
    small.run().save(tmp_path / "saved.nbkit")
    with chromium() as browser, dashboard(tmp_path, tmp_path / "stack") as (_, address):
        page = Page(browser, address)

        def holds(**fields):
            for name, value in fields.items():
                field = page.page.locator(f"#{name.replace('_', '-')}")
                expect(field).to_have_value(str(value), **WAIT)

        page.enter("Axes", "ZYX")
        page.shows("4, in 1 file", "#images")
        page.page.get_by_label("Its file").fill(str(tmp_path / "saved.nbkit"))
        page.page.get_by_label("Write probabilities").check()
        page.choose(re.compile("^Mark regions"))
        page.enter("Folder of masks", tmp_path / "masks")
        page.page.get_by_label("Unlabelled pixels").select_option("0")
        page.page.get_by_label("Stacks").select_option("2")
        page.page.get_by_label("Network").select_option("small")
        page.start("Thorough")
        expect(page.page.get_by_label("Write probabilities")).not_to_be_checked()

        page.choose(re.compile("^Match partner"))
        holds(targets="", dims="")
        page.choose(re.compile("^Mark regions"))
        page.open_folder(tmp_path / "photos")
        page.shows("colour", "#images")
        holds(axes="", targets="", dims="")

        page.page.reload()
        holds(folder=tmp_path / "stack", axes="ZYX", targets=tmp_path / "masks", ignore=0)
        holds(length="Thorough", model_size="small", dims=2)
        expect(page.page.get_by_role("radio", name="Mark regions")).to_be_checked()

        page.page.locator("#which-model").select_option("file")
        page.choose("Enlarge twice")
        page.start()
        holds(which_model="run")
        page.page.reload()
        expect(page.page.get_by_role("radio", name="Enlarge twice")).to_be_checked(**WAIT)
        assert page.errors == []

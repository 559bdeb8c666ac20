import os
import sys
import zipfile

from PIL import Image

from tests.support import small
from tests.support.lab import chromium, free_port, serving


def test_somebody_who_writes_no_code_trains_and_downloads(tmp_path):
    folder, port = tmp_path / "it's <b>", free_port()
    folder.mkdir()
    for i, pixels in enumerate(small.pictures(3, 80, 90)):
        Image.fromarray(pixels).save(folder / f"{i}.png")
    command = [sys.executable, "-m", "nbkit", "dashboard", folder, f"--port={port}", "--no-browser"]
    environment = os.environ | {"JUPYTER_TOKEN": "sesame", "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    address = f"http://127.0.0.1:{port}"
    with serving(command, f"{address}/login", tmp_path / "log", environment), chromium() as browser:
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(90_000)
        page.goto(address)
        assert "/login" in page.url
        page.goto(f"{address}/?token=sesame")
        page.get_by_text(f"3 images from {folder}").wait_for()
        page.get_by_label("Task").select_option(label="Enlarge twice")
        page.get_by_text("nk.Adam").wait_for()
        page.wait_for_timeout(1500)
        page.get_by_role("button", name="Play").click()
        page.get_by_text("steps/s").wait_for()
        page.get_by_role("button", name="Pause").click()
        page.get_by_role("button", name="Prepare download").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        with zipfile.ZipFile(download.value.path()) as archive:
            assert {"run.nbkit", "report.html"} < set(archive.namelist())
            assert Image.open(archive.open("images/0.png")).size == (180, 160)

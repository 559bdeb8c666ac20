"""`nbkit dashboard` as a user starts it, and its page in Chromium."""

import contextlib
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile

from playwright.sync_api import expect

from tests.support import small
from tests.support.processes.easel import Easel
from tests.support.processes.lab import stop

KEPT_VARIABLES = "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"
JUDGED = re.compile("^(?!The model is judged when)")
WAIT = {"timeout": 120_000}


@contextlib.contextmanager
def dashboard(home, *arguments):
    """Yields the process and the address that it printed. Its environment is nearly bare."""
    environment = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    command = [sys.executable, "-m", "nbkit", "dashboard", *arguments, "--port=0", "--no-browser"]
    with (log := home / "server.log").open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment | {"HOME": str(home)}
        )
    try:
        small.eventually(lambda: "Ctrl+C" in log.read_text() or process.poll() is not None, 90)
        assert process.poll() is None, log.read_text()
        yield process, re.search(r"http://\S+", log.read_text())[0]
    finally:
        stop(process, 60)


def fetch(address, data=None, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(urllib.request.Request(address, data, headers), timeout=90)
    except urllib.error.HTTPError as error:
        return error


class Page:
    def __init__(self, browser, address, **options):
        context = browser.new_context(**{"viewport": {"width": 1100, "height": 900}} | options)
        self.page, self.errors = context.new_page(), []
        self.page.set_default_timeout(WAIT["timeout"])
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.goto(address)

    def shows(self, text, within="body"):
        expect(self.page.locator(within).first).to_contain_text(text, use_inner_text=True, **WAIT)

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def enter(self, label, path):
        field = self.page.get_by_label(label)
        field.fill(str(path))
        field.press("Enter")

    def open_folder(self, path):
        with self.page.expect_response("**/choose_folder"):
            self.enter("Folder of images", path)

    def choose(self, task):
        self.page.get_by_role("radio", name=task).check()

    def start(self, length="Quick"):
        count = self.page.locator("#runs option").count()
        self.page.get_by_label("Length").select_option(length)
        self.click("Start training")
        expect(self.page.locator("#runs option:checked")).to_contain_text(f"{count + 1}. ", **WAIT)

    def easel(self, sides):
        self.page.locator(".nbkit-paint canvas").first.wait_for()
        return Easel(self, sides=sides)

    def finish(self):
        self.shows("Training has finished.")
        expect(self.page.locator("#verdict strong")).to_have_text(JUDGED, **WAIT)

    def apply(self, folder):
        count = self.page.locator("article").count()
        self.enter("Apply to the folder", folder)
        expect(self.page.locator("article")).to_have_count(count + 1, **WAIT)

    def download(self, into):
        """Unpacks the newest results."""
        with self.page.expect_download() as download:
            self.page.locator("article").first.get_by_role("link", name="Download").click()
        with zipfile.ZipFile(download.value.path()) as archive:
            archive.extractall(into)
        return into

"""Takes the pictures in docs/images from a real JupyterLab."""

import tempfile
import time
from pathlib import Path

from nbkit.cli.lab import FIRST
from tests.support.lab import jupyterlab

IMAGES = Path("docs/images")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as home,
        jupyterlab(Path(home)) as lab,
        lab.open(FIRST, ratio=1.5) as notebook,
    ):
        notebook.command("notebook:run-all-cells")
        notebook.surface("reconstructions").wait_for()
        notebook.until("run.epoch > 14")
        notebook.value("run.set(rate_scale=0.5)")
        dashboard = notebook.show_dashboard()
        notebook.until("run.epoch > 24")
        time.sleep(0.5)
        dashboard.screenshot(path=IMAGES / "dashboard.png")


if __name__ == "__main__":
    main()

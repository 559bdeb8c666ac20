"""The page's workspace, driven without a browser."""

import json
import re

from tests.support import small
from tests.support.cells import cells, photon_counts
from tests.support.files import write

PYTHON = re.compile(r"\w=|nk\.|`|preset|Crops|get_images|run\.\w+\(")


def settled(workspace):
    """Return what the page shows once nothing is under way."""
    shown = {}

    def is_settled():
        shown.update(json.loads(json.dumps(workspace.shown(), allow_nan=False)))
        run, jobs = shown["run"], ("images", "starting", "applying")
        is_known = not run or run.get("is_final") or run["problem"]
        is_busy = any(job["working"] for job in [*map(shown.get, jobs), *shown["targets"].values()])
        return is_known and not is_busy and all(r["state"] != "working" for r in shown["results"])

    small.eventually(is_settled, 90)
    return shown


def noisy_folder(name="images", count=3):
    for index, image in enumerate(photon_counts(cells(count, 32)[0], 20)):
        write(f"{name}/{index}.tif", 50 * image)


def trained(workspace, task="self-denoise"):
    workspace.train(task, "Quick")
    return settled(workspace)

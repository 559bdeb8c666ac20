"""Which notebooks `make test` runs, and what docstrings' examples may use without making it."""

import functools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from tqdm import tqdm

import nbkit as nk
import nbkit.functional as F

QUICK_NOTEBOOKS = "01-", "03-", "07-"
"""The others train for much longer."""
collect_ignore = ["notebooks/17-fine-tuning-with-timm.ipynb"]
"""`make test-full` names it, in the environment that has timm."""


def pytest_configure():
    """ONNX Runtime would report to its makers from native code, and keep an ID in the home."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_itemcollected(item):
    if item.path.suffix == ".ipynb" and not item.path.name.startswith(QUICK_NOTEBOOKS):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def closing_clusters():
    clusters = set()
    yield clusters
    for cluster in clusters:
        cluster.close()


@pytest.fixture(autouse=True)
def example_names(request):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    from nbkit.panels.refresher import refresher

    earlier = {*refresher.views, *nk.runs()}
    test = request.node.dtest
    words = set(re.findall(r"\w+", "".join(example.source for example in test.examples)))
    patch = request.getfixturevalue("monkeypatch")
    patch.chdir(request.getfixturevalue("tmp_path"))
    patch.setattr(tqdm, "__init__", functools.partialmethod(tqdm.__init__, disable=True))
    names = {"nk": nk, "F": F, "np": np, "Path": Path, "images": nk.sample_images()[:2]}
    names["model"] = nk.Autoencoder(nk.Encoder([8], 8), nk.Decoder([8], 3))
    if words & {"data", "run"}:
        names["data"] = nk.Crops(names["images"], 16, 4, noise=0.1)
    if "run" in words:
        options = {"validation": names["images"], "validate_every": 10}
        names["run"] = nk.Run(names["model"], names["data"], nk.Adam(1e-3), **options)
        names["run"].step(20)
    if "cluster" in words:
        names["cluster"] = nk.connect(workers=2)
        request.getfixturevalue("closing_clusters").add(names["cluster"])
    test.globs.update(names, __name__="__main__")
    yield
    for made in {*refresher.views, *nk.runs()} - earlier:
        made.close()

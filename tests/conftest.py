import gc
import os
import signal
import sys
import tempfile

import numpy as np
import pytest

import nbkit as nk
from nbkit.run.control import label_keeper
from tests.support import devices
from tests.support.marks import marked_devices


def pytest_configure(config):
    """Workers, also those that notebooks start, keep their files out of the user's home."""
    state = tempfile.TemporaryDirectory(prefix="nbkit-state-", ignore_cleanup_errors=True)
    os.environ["XDG_STATE_HOME"] = state.name
    config.add_cleanup(state.cleanup)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all of the tests and of PyTorch.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and "needs a GPU" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True, scope="session")
def auto_means_the_cpu():
    """Tests that want a GPU name one, so the rest behave alike on every machine."""
    with pytest.MonkeyPatch.context() as patch:
        if "cuda" not in os.environ.get("NBKIT_TEST_DEVICES", ""):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(autouse=True)
def closing_panels():
    """One that a test left open would keep drawing during the next."""

    def open_panels():  # The GPU's checks run without ipywidgets.
        module = sys.modules.get("nbkit.panels.refresher")
        return set(module.refresher.views if module else ())

    earlier = open_panels()
    yield
    for panel in open_panels() - earlier:
        panel.close()


@pytest.fixture(autouse=True)
def dropping_unsaved_labels():
    """They would be listed in the next test, and written out as Python exits."""
    yield
    label_keeper.unsaved.clear()


@pytest.fixture(params=marked_devices(devices.BACK_ENDS))
def device(request):
    """Each back end at its best, and active on this thread."""
    with devices.use(request.param) as chosen:
        yield chosen


@pytest.fixture(params=marked_devices(devices.VARIANTS))
def variant(request):
    """Every set of kernels that this machine can run."""
    with devices.use(request.param) as chosen:
        yield chosen


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    yield nk.set_threads
    nk.set_threads(None)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Runs the test in an empty folder, so that it can use short relative paths."""
    monkeypatch.chdir(tmp_path)

import pytest

import nbkit as nk
from tests.support import packages


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Every test runs in an empty folder and without a network, and closes its runs."""
    monkeypatch.chdir(tmp_path)
    earlier = set(nk.runs())
    with packages.offline():
        yield
    for run in set(nk.runs()) - earlier:
        run.close()

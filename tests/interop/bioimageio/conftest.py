import pytest

import nbkit as nk
from nbkit.interop.bioimageio import examples
from tests.support import packages


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Every test runs in an empty folder with small samples and no network, and closes its runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(examples, "SIDES", {2: (24, 24), 3: (4, 24, 24)})
    earlier = set(nk.runs())
    with packages.offline():
        yield
    for run in set(nk.runs()) - earlier:
        run.close()

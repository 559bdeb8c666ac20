from pathlib import Path

import pytest

from nbkit.app.workspace import Workspace
from nbkit.presets import sizes
from tests.support.workspace import settled


@pytest.fixture(autouse=True)
def short_runs(monkeypatch, in_tmp_path):
    for by_size in sizes.TASKS.values():
        for size, defaults in by_size.items():
            monkeypatch.setitem(by_size, size, defaults._replace(steps=1000, size=8))


@pytest.fixture
def opened():
    made = []

    def open_workspace(folder="images", directory="work"):
        made.append(Workspace(Path(directory).absolute(), str(Path(folder).absolute())))
        settled(made[-1])
        return made[-1]

    yield open_workspace
    for workspace in made:
        workspace.close()

"""What the server runs in its one Jupyter kernel, where the runs and the full dashboard live."""

from __future__ import annotations

import base64
import functools
import json
import os
from pathlib import Path
from typing import Any

from nbkit.app.words import plain
from nbkit.app.workspace import Workspace
from nbkit.base.cells import cells

DIRECTORY, FOLDER = "NBKIT_PAGE_DIRECTORY", "NBKIT_PAGE_FOLDER"
"""The environment's variables from which a kernel starts, also after it has died."""

_dashboards: dict[object, Any] = {}


@functools.cache
def _workspace() -> Workspace:
    cells().finished()  # A request is no cell, so nothing else would say that it has ended.
    return Workspace(Path(os.environ[DIRECTORY]), os.environ[FOLDER])


def answer(request: str) -> str:
    """Carry out a request, which is JSON, and return the reply as JSON."""
    name, arguments = json.loads(request)
    try:
        workspace = _workspace()
        if name == "picture":
            return json.dumps({"png": base64.b64encode(workspace.picture(**arguments)).decode()})
        if name == "paint":
            return json.dumps({"result": workspace.paint(**arguments)})
        if name == "close":
            workspace.close()
            return "{}"
        result = getattr(workspace, name)(**arguments) if name in Workspace.ACTIONS else None
        return json.dumps({"result": result, "state": workspace.shown()})
    except Exception as error:
        return json.dumps({"error": plain(error)})


def dashboard() -> Any:
    """Return the selected run's dashboard. All tabs share one."""
    from IPython.display import Markdown

    from nbkit.panels.dashboard import Dashboard

    if (selected := _workspace().selected) is None or (run := selected.run) is None:
        return Markdown("No run is open. Go back, and start or choose one.")
    if run not in _dashboards:
        while _dashboards:
            _dashboards.popitem()[1].close()
        _dashboards[run] = Dashboard(run)
    return _dashboards[run]

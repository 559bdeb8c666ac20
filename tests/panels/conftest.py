import pytest
from ipywidgets.widgets import widget

from nbkit.panels.refresher import refresher
from tests.support import small


@pytest.fixture(autouse=True)
def opened():
    """Call it on each panel. Closing those must leave no widget, comm or thread behind."""
    before, panels = set(widget._instances), []
    yield lambda panel: panels.append(panel) or panel
    for panel in panels:
        panel.close()
    assert [type(w) for key, w in widget._instances.items() if key not in before] == []
    small.eventually(lambda: refresher._thread is None)

"""Panels that close while they are in the user's own widgets."""

import gc
import json
import re
import weakref

import ipywidgets as widgets
import pytest
from ipywidgets.widgets import widget

import nbkit as nk
from nbkit.panels.widgets.closing import close_all
from tests.support import small

CONTAINERS = {
    "row": lambda *children: widgets.HBox(children),
    "nested": lambda *children: widgets.VBox([widgets.GridBox([widgets.HBox(children)])]),
    "tabs": lambda *children: widgets.Tab(children),
    "accordion": lambda *children: widgets.Accordion(children),
    "layout": lambda left, right: widgets.AppLayout(left_sidebar=left, center=right),
}


@pytest.fixture(autouse=True)
def users_widgets(opened):
    """Closes the boxes and links that a test has made."""
    before = set(widget._instances)
    yield
    made = [each for key, each in widget._instances.items() if key not in before]
    for each in made:
        if isinstance(each, nk.panels.view.View):
            each.close()
    for key in set(widget._instances) - before:
        widget._instances[key].close()


def assert_reloads():
    """Asks for what a reloaded page does. Each widget that is named must be in the answer."""
    states = widgets.Widget.get_manager_state()["state"]
    assert set(re.findall(r'"IPY_MODEL_(\w+)"', json.dumps(states))) <= states.keys()


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_a_box_outlives_the_panels_of_a_replaced_run_and_keeps_neither(container):
    run = small.run(name="boxed")
    panels = nk.LayerPanel(run), nk.ReconstructionPanel(run)
    box, old = container(*panels), weakref.ref(run)
    run = small.run(name="boxed")
    assert all(panel.comm is None for panel in panels)
    assert box.comm is not None
    assert_reloads()
    small.eventually(lambda: gc.collect() is None or old() is None)


def test_tabs_keep_their_titles_and_places_when_one_closes():
    run = small.run()
    first, second = nk.LossPanel(run), nk.SchedulePanel(run)
    tabs = widgets.Tab([first, second], titles=["loss", "rate"], selected_index=1)
    first.close()
    run.close()
    assert (tabs.children[1], tabs.titles, tabs.selected_index) == (second, ("loss", "rate"), 1)
    assert_reloads()
    closed = weakref.ref(first)
    del first
    small.eventually(lambda: gc.collect() is None or closed() is None)


def test_a_closed_panel_can_still_be_put_in_a_box():
    (panel := nk.LossPanel(small.run())).close()
    widgets.HBox([panel])
    widgets.VBox().children += (panel,)
    assert_reloads()


def test_parts_of_a_dashboard_may_be_boxed_linked_or_closed():
    dashboard = nk.Dashboard(small.run(small.two_groups()))
    rate = dashboard.schedule.controls["learning_rate"]
    widgets.HBox([dashboard.loss, rate])
    widgets.jslink((rate, "value"), (widgets.FloatText(), "value"))
    for action in (
        lambda: setattr(dashboard.schedule.group, "value", "default"),
        lambda: dashboard._fork(None, False),
        lambda: dashboard.loader.close(),
        dashboard.close,
    ):
        action()
        assert_reloads()


def test_a_layout_that_a_panel_shares_stays_open():
    panel, label = nk.LossPanel(small.run()), widgets.Label()
    panel.layout = label.layout
    panel.close()
    assert_reloads()
    close_all(label)
    assert label.layout.comm is None

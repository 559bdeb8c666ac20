"""What people type into the panels' fields."""

import ipywidgets as widgets
import pytest

import nbkit as nk
from nbkit.base import typed_numbers
from nbkit.panels.widgets.closing import close_all
from nbkit.panels.widgets.control import Control, IndexSlider
from tests.support import small


def inside(widget, kind):
    found = [widget] * isinstance(widget, kind)
    return found + [w for child in getattr(widget, "children", ()) for w in inside(child, kind)]


def messages(widget):
    return [control.message.value for control in inside(widget, Control) if control.message.value]


def test_no_field_of_any_panel_keeps_a_refused_entry_after_a_rewind(opened):
    run = small.run(nk.SGD(0.01, 0.9, schedule=nk.CosineSchedule(9)), loss={"mse": 1, "l1": 0})
    run.step(4)
    dashboard = opened(nk.Dashboard(run))
    dashboard.reconstructions.display.contrast.value = "own range"
    dashboard.refresh()
    fields = [field for field in inside(dashboard, widgets.Text) if field.layout.display is None]
    assert len(fields) > 15
    assert inside(dashboard, widgets.IntText | widgets.FloatText) == []  # They drop commas.
    before = [field.value for field in fields]
    for field in fields:
        field.value = "abc"
    run.step(1)
    dashboard.refresh()  # Training leaves time to read the messages, and to correct the entries.
    assert {field.value for field in fields} == {"abc"}
    assert len(messages(dashboard)) == len(fields) - 1  # That of the timeline waits for a button.

    run.rewind(2)
    dashboard.refresh()
    assert [field.value for field in fields] == before
    assert (messages(dashboard), run.edits) == ([], [])


def test_no_slider_has_the_readout_that_takes_1_500_for_1(opened):
    dashboard = opened(nk.Dashboard(small.run()))
    for tab in dashboard.tabs.options:
        dashboard.tabs.value = tab
    sliders = inside(dashboard, widgets.IntSlider | widgets.FloatSlider | widgets.FloatLogSlider)
    assert {"slice", "image", "x", "y"} <= {slider.description for slider in sliders}
    assert [slider.description for slider in sliders if slider.readout] == []


def test_a_typed_index_moves_its_slider_or_is_refused():
    control = IndexSlider("x", "0", step=512)
    slider, entry = control.field, control.entry
    slider.max = 4096
    for entry.value in "1,536", "1600":
        assert (slider.value, entry.value, messages(control)) == (1536, "1536", [])
    for entry.value in "1,5", "5000", "-1", "":
        assert (slider.value, len(messages(control))) == (1536, 1)
    slider.value = 2048
    assert (entry.value, messages(control)) == ("2048", [])
    entry.value, slider.max = "abc", 1024
    assert (entry.value, messages(control)) == ("1024", [])
    close_all(control)


def test_a_refused_length_to_train_longer_goes_with_a_rewind(opened):
    (run := small.run()).fit(steps=4, progress=False)
    toolbar = opened(nk.Dashboard(run)).toolbar
    toolbar.length.value = "2,5"
    toolbar.play.click()
    assert "must be a whole number, but got 2.5" in toolbar._problem.value
    run.rewind(2)
    toolbar.refresh()
    assert (toolbar.length.layout.display, toolbar._problem.value) == ("none", "")


def test_a_change_of_group_clears_refused_entries_even_if_the_groups_are_alike(opened):
    optimizer = nk.MultiOptimizer({"encoder": nk.Adam(), "default": nk.Adam()})
    panel = opened(nk.SchedulePanel(small.run(optimizer, loss={"mse": 1, "l1": 0})))
    rate, weight = panel._editor.controls["learning_rate"].entry, panel._training.loss["l1"].field
    rate.value, weight.value = "abc", "-1"
    assert len(messages(panel)) == 2
    panel.group.value = "default"
    assert (rate.value, weight.value, messages(panel)) == ("0.001", "0", [])


def test_a_refused_entry_gives_way_to_an_edit_of_its_own_value_and_to_no_other(opened):
    panel = opened(nk.SchedulePanel(run := small.run(nk.Adam())))
    rate = panel._editor.controls["learning_rate"].entry
    rate.value = "-1"
    run.set(beta1=0.5)
    panel.refresh()
    assert (rate.value, len(messages(panel))) == ("-1", 1)
    run.set(learning_rate=0.25)
    panel.refresh()
    assert (rate.value, messages(panel)) == ("0.25", [])


def test_a_switch_a_slider_or_a_menu_that_is_refused_springs_back(opened):
    dashboard = opened(nk.Dashboard(run := small.run(nk.Adam(0.01))))
    frozen, controls = dashboard.layers.frozen["default"], dashboard.schedule.controls
    run.close()
    dashboard.refresh()
    frozen.value, controls["learning_rate"].value, controls["schedule"].value = (
        True,
        0.1,
        "CosineSchedule",
    )
    dashboard.refresh()
    assert (frozen.value, controls["learning_rate"].value) == (False, 0.01)
    assert controls["schedule"].value == "DefaultSchedule"
    assert len(messages(dashboard)) == 3


def test_a_decimal_comma_gives_the_right_value_or_a_message(opened):
    run = small.run(nk.SGD(0.25, 0.9), loss={"mse": 1, "l1": 0})
    run.step(20)
    dashboard = opened(nk.Dashboard(run))
    training, display = dashboard.schedule._training, dashboard.reconstructions.display
    rate = dashboard.schedule._editor.controls["learning_rate"].entry
    rate.value, training.loss["l1"].field.value = "0,25", "1,5"
    training.data["noise"].field.value = "0,2"
    dashboard.loader.controls["buffers"].value = "1,5"
    display.contrast.value = "own range"
    display.black.value, display.white.value = "0,2", "0,75"
    dashboard.timeline.step.value = "1,5"
    dashboard.refresh()
    assert (rate.value, run._view.overrides.loss_weights["l1"]) == ("0.25", 1.5)
    assert "noise" not in run._view.overrides.data_settings
    buffers, noise = messages(dashboard)
    assert "buffers must be a whole number, but got 1.5" in buffers
    assert "0,2 could be one number or two. Type 0.2 for one" in noise
    assert dashboard.reconstructions.shown.display.contrast == (0.2, 0.75)
    assert dashboard.timeline.shown.chosen is None


@pytest.mark.parametrize(
    ("entry", "kind", "value"),
    [
        ("0,001", "float", 0.001),
        (" -,5", "float", -0.5),
        ("2,5e-4", "float", 2.5e-4),
        ("1234,567", "float", 1234.567),
        ("1,000,000", "float", 10**6),
        ("1,000.5", "float", 1000.5),
        ("1,000", "int", 1000),
        ("0,100", "int", 0.1),
        ("0, 2", "", (0, 2)),
        ("0,0.2", "", (0, 0.2)),
        ("0.1,0.2", "", (0.1, 0.2)),
        ("1e-3,1e-4", "", (1e-3, 1e-4)),
        ("10,20,30", "", (10, 20, 30)),
        ("[[0,1],[5,0.1]]", "", [[0, 1], [5, 0.1]]),
    ],
)
def test_a_comma_that_has_one_meaning_is_read_so(entry, kind, value):
    assert typed_numbers.read(entry, kind) == value


@pytest.mark.parametrize(
    ("entry", "kind", "message"),
    [
        ("1,500", "float", "could be 1.5 or 1500"),
        ("0,05", "", "Type 0.05 for one"),
        ("0,1, 0,2", "", "0,1 could be one number or two"),
        ("0.1, 0,2", "", "0,2 could be one number or two"),
        ("0,1,0,2", "", "unclear"),
        ("1,000,000", "", "unclear"),
    ],
)
def test_a_comma_that_has_two_meanings_is_refused(entry, kind, message):
    with pytest.raises(ValueError, match=message):
        typed_numbers.read(entry, kind)


def test_what_a_field_shows_reads_back_and_no_decimal_comma_gives_another_value(rng):
    for value in rng.integers(-9999, 9999, 300) * 10.0 ** rng.integers(-9, 4, 300):
        value = float(f"{value:.6g}")
        assert typed_numbers.read(typed_numbers.written([value, 2]), "") == (value, 2)
        for kind in "float", "":
            try:
                result = typed_numbers.read(typed_numbers.written(value).replace(".", ","), kind)
            except ValueError:
                continue
            assert result == value

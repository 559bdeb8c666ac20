"""Painting in JupyterLab with a mouse, a pen, fingers and keys."""

import numpy as np
import pytest
import tifffile

from nbkit.images.strokes import Stroke, paint
from tests.support.processes.easel import Easel

SIDES = 90, 120
CELL = f"""
import time

import numpy as np

import nbkit as nk
from nbkit.run import view_of

images = list(np.random.default_rng(0).integers(0, 256, (2, *{SIDES}), np.uint8))
classes = ["background", "<b>cell</b>"]
model = nk.Sequential(nk.Conv(4, 3), nk.ReLU(), nk.Conv(2, 1))
data = nk.Crops(images, 16, 4, classes=[0, 1], class_names=classes)
run = nk.Run(model, data, nk.Adam(), loss="cross_entropy")
labels = lambda: [(each.name, *each.strokes) for each in view_of(run).overrides.labels]
panel = nk.Annotate(run, height=300)
panel
"""
PAUSED = CELL + "run.pause()\npanel"


def test_paint_with_a_mouse_a_pen_and_keys(lab):
    with lab.open(lab.write(CELL, "'the last cell'"), ratio=2) as notebook:
        notebook.run("import nbkit")
        easel = Easel(notebook)
        assert "<b>cell</b>" in easel.panel.inner_text()
        assert "waits for the first stroke" in easel.panel.inner_text()

        # Keys count as soon as the pointer is over the panel, and JupyterLab gets none.
        easel.panel.get_by_role("button", name="background").click()
        easel.press("2", "]", "a", "d", "d", "z", "x", "b")
        easel.drag((10, 10), (20, 40))
        easel.press("1", "[", "[", "a", "d", "d", "m")
        easel.drag((60.4, 70.6))
        first, second = easel.labels(2)
        assert first[1:] == [[1, 3.5, [[10, 10], [20, 40]]]]
        assert second[1:] == [[0, 2, [[60.5, 70.5]]]]
        assert easel.page.locator(".jp-CodeCell").count() == 2
        easel.until(lambda: easel.is_coloured(80, 110))
        easel.press("v")
        easel.until(lambda: not easel.is_coloured(80, 110))

        easel.press("Control+z", "Control+z", "Control+Shift+z")
        assert easel.labels(1) == [first]
        easel.until(lambda: not easel.is_coloured(60, 70))

        # A palm rests on the screen before and while the pen draws.
        easel.touch("Start", (80, 100))
        easel.pen("Pressed", 40.5, 10.5)
        easel.touch("Move", (70, 90))
        easel.pen("Moved", 40.5, 30.5)
        easel.pen("Released", 40.5, 30.5)
        easel.touch("End")
        assert easel.labels(2)[1][1:] == [[0, 2, [[40.5, 10.5], [40.5, 30.5]]]]

        # The image changes right after a stroke.
        easel.press("e", "]")
        easel.drag((15, 25))
        easel.press("ArrowDown", "b")
        easel.drag((50, 50))
        *_, erased, other = easel.labels(4)
        assert erased == [first[0], [None, 2.5, [[15, 25]]]]
        assert other[0] != first[0]
        assert "Not saved" in easel.panel.inner_text()

        # An undo goes to the image whose stroke it takes back.
        easel.press("ArrowUp", "Control+z")
        menu = easel.panel.get_by_label("Image", exact=True)
        easel.until(lambda: menu.input_value() == other[0])
        assert notebook.errors() == []


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [1, 1.5])
def test_a_stroke_shows_its_exact_pixels_while_the_kernel_is_busy(lab, ratio):
    busy = "while not __import__('os').path.exists('go'): time.sleep(0.05)"
    (lab.folder / "go").unlink(missing_ok=True)
    with lab.open(lab.write(PAUSED, busy), ratio=ratio) as notebook:
        notebook.run("import nbkit")
        easel = Easel(notebook)
        easel.page.mouse.move(*easel.at(*easel.centre))
        fitted = easel.canvas.bounding_box()["height"] / SIDES[0]
        easel.press("+", "+")
        easel.zoom = 2 * fitted
        easel.page.keyboard.down("Space")
        easel.drag((40, 60), (45, 50))
        easel.page.keyboard.up("Space")
        easel.centre += (-5, 10)

        notebook.run("exists")
        easel.canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
        easel.drag((25, 55), (33, 80), (50, 62))
        easel.drag((30, 90))
        easel.press("Control+z", "e")
        easel.drag((22, 70), (40, 66))
        easel.until(lambda: "4 changes have not reached the run" in easel.panel.inner_text())
        expected = np.full(SIDES, -1)
        strokes = (0, 2.5, ((25, 55), (33, 80), (50, 62))), (None, 2.5, ((22, 70), (40, 66)))
        paint(expected, [Stroke(*stroke) for stroke in strokes])
        rows, columns = np.arange(20, 56), np.arange(50, 95)
        expected = expected[np.ix_(rows, columns)] >= 0
        np.testing.assert_array_equal(easel.coloured(rows, columns), expected)

        easel.page.wait_for_timeout(3000)  # They are sent again meanwhile.
        (lab.folder / "go").touch()
        easel.until(lambda: "not reached" not in easel.panel.inner_text())
        assert notebook.value("[edit.action for edit in run.edits]") == [
            *("label", "label", "undo_label", "label")
        ]
        easel.page.wait_for_timeout(500)
        np.testing.assert_array_equal(easel.coloured(rows, columns), expected)


@pytest.mark.slow
def test_a_stroke_that_was_never_sent_arrives_once_after_a_reload_in_two_views(lab):
    with lab.open(lab.write(PAUSED, "display(panel)"), height=1400) as notebook:
        notebook.command("notebook:run-all-cells")
        other, easel = Easel(notebook, 1), Easel(notebook)
        easel.drag((10, 10), (10, 30))
        other.until(lambda: other.is_coloured(10, 20))
        notebook.command("docmanager:save")
        notebook.page.wait_for_function(f"!{notebook.PANEL}.context.model.dirty")

        notebook.page.evaluate("() => { WebSocket.prototype.send = () => {}; }")
        easel.drag((50, 10), (50, 30))
        easel.until(lambda: "1 change has not reached the run" in easel.panel.inner_text())
        notebook.page.reload()
        notebook.wait_for_kernel()
        for view in Easel(notebook, 1), (easel := Easel(notebook)):
            view.until(lambda view=view: view.is_coloured(50, 20))
        assert [stroke[2][0] for _, stroke in easel.labels(2)] == [[10, 10], [50, 10]]

        notebook.value("run.undo_label()")
        easel.until(lambda: not easel.is_coloured(50, 20))
        assert len(notebook.value("[edit.action for edit in run.edits]")) == 3


@pytest.mark.slow
def test_a_finger_paints_until_there_is_a_pen_whose_other_end_erases(lab):
    with lab.open(lab.write(PAUSED)) as notebook:
        notebook.run("import nbkit")
        easel = Easel(notebook)
        y, x = easel.centre
        easel.touch("Start", (10, 10))
        easel.touch("Move", (10, 30))
        easel.touch("End")
        easel.touch("Start", (y, x - 10))  # The second finger of a pinch comes a moment later.
        easel.touch("Start", (y, x - 10), (y, x + 10))
        easel.touch("Move", (y, x - 20), (y, x + 20))
        easel.touch("End")
        easel.zoom = 2 * easel.canvas.bounding_box()["height"] / SIDES[0]
        # Chromium's protocol has no eraser, so the real pen's event is given its buttons.
        easel.page.evaluate(
            """() => addEventListener("pointerdown", event => Object.defineProperties(
                event, {button: {value: 5}, buttons: {value: 32}}), {capture: true, once: true})"""
        )
        for _ in range(2):
            easel.pen("Pressed", 30, 40)
            easel.pen("Released", 30, 40)
        easel.page.wait_for_timeout(1000)
        easel.touch("Start", (50, 50))
        easel.touch("Move", (50, 60))
        easel.touch("End")
        easel.centre -= (0, 10)
        easel.drag((40, 40))
        assert [stroke for _, stroke in easel.labels(4)] == [
            [0, 2.5, [[10, 10], [10, 30]]],
            *([value, 2.5, [[30, 40]]] for value in (None, 0)),
            [0, 2.5, [[40, 40]]],
        ]


@pytest.mark.slow
def test_slices_contrast_and_next_in_the_dashboard(lab):
    planes = np.repeat(np.uint16([1000, 2000, 3000]), 90 * 120).reshape(3, *SIDES)
    tifffile.imwrite(lab.folder / "z.tif", planes, imagej=True, metadata={"axes": "ZYX"})
    cell = CELL.replace("Crops(images", "Crops(nk.get_images('z.tif', 'auto')")
    cell = cell.replace("nk.Annotate(run, height=300)", "nk.Dashboard(run)")
    with lab.open(lab.write(cell), height=900) as notebook:
        notebook.run("import nbkit")
        easel = Easel(notebook)
        easel.until(lambda: easel.colours([(5, 5)])[0, 0] == 128)
        easel.panel.get_by_label("White").fill("1")
        easel.until(lambda: easel.colours([(5, 5)])[0, 0] == 64)
        assert "1000 to 5000" in easel.panel.inner_text()
        easel.panel.get_by_label("Slice").press("End")
        easel.until(lambda: easel.colours([(5, 5)])[0, 0] == 128)
        easel.drag((5, 5))
        easel.press("PageUp", "ArrowLeft", "2")
        easel.drag((5, 5))
        assert [name for name, _ in easel.labels(2)] == ["z.tif[2]", "z.tif[0]"]

        notebook.until("run.steps_done > 0")
        easel.press("n")
        notebook.until("panel.paint._painter._shown")
        number, y, x = notebook.value("panel.paint._painter._shown[0]")
        easel.until(lambda: "Searching" not in easel.panel.inner_text())
        assert easel.panel.get_by_label("Slice").input_value() == str(number)
        easel.canvas = easel.panel.locator("canvas").last
        ring = (y + (17 if y < 45 else -17), x)
        easel.until(lambda: easel.colours([ring])[0].min() > 200)
        easel.panel.get_by_role("button", name="Save labels").click()
        easel.until(lambda: "saved as masks" in easel.panel.inner_text())
        assert tifffile.imread(lab.folder / "labels/z.tif")[:, 5, 5].tolist() == [1, 255, 0]


@pytest.mark.slow
def test_the_map_of_a_large_image_leads_to_a_place_and_paints_nothing(lab):
    narrow = "import nbkit.painting.painter\nnbkit.painting.painter.WIDEST = 60\n"
    with lab.open(lab.write(narrow + PAUSED)) as notebook:
        notebook.run("import nbkit")
        easel = Easel(notebook)
        box = easel.canvas.bounding_box()
        # The map is 72 x 54, and 8 from the corner. This is a quarter across it and a third down.
        easel.page.mouse.click(box["x"] + box["width"] - 62, box["y"] + box["height"] - 44)
        easel.drag(easel.centre)
        ((_, (_, _, [point])),) = easel.labels(1)
        np.testing.assert_allclose(point, (30, 30), atol=2)

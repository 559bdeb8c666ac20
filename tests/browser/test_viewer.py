"""The viewer's sliders for a large image, and its field for an upload's axes, in Chromium."""

import numpy as np
import pytest
import tifffile

CELL = """
import numpy as np
import nbkit as nk

data = nk.Crops(np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8), 8, 2)
run = nk.Run(nk.Conv(3, 1), data, nk.Adam())
panel = nk.ReconstructionPanel(run, images="slide.tif")
panel
"""
HEIGHT, WIDTH, TILE = 9000, 13_000, 512


def tiles():
    """Each tile is filled with a number that tells its row and column."""
    for row, column in np.ndindex(-(-HEIGHT // TILE), -(-WIDTH // TILE)):
        yield np.full((TILE, TILE), (26 * row + column) % 251, np.uint8)


def shows(notebook, top, left, rows=1024, columns=1024):
    notebook.until(f"panel.shown.scene and panel.shown.scene.corner == {top, left}")
    assert notebook.value("panel.shown.scene.x.shape[:2]") == [rows, columns]
    first = notebook.value("round(255 * float(panel.shown.scene.x[0, 0, 0]))")
    assert first == (26 * (top // TILE) + left // TILE) % 251
    words = f"x {left:,} to {left + columns - 1:,} and y {top:,} to {top + rows - 1:,}"
    notebook.page.get_by_text(words).wait_for()


@pytest.mark.slow
def test_keys_and_a_drag_move_over_a_slide_and_an_upload_gets_its_axes(lab, tmp_path):
    layout = {"shape": (HEIGHT, WIDTH), "dtype": "uint8", "tile": (TILE, TILE)}
    tifffile.imwrite(lab.folder / "slide.tif", tiles(), compression="zlib", **layout)
    np.save(tmp_path / "unclear.npy", np.zeros((3, 20, 30), np.uint8))
    with lab.open(lab.write(CELL), height=1000) as notebook:
        notebook.command("notebook:run-all-cells")
        page = notebook.page
        x, y = (
            page.locator(".widget-slider", has=page.get_by_text(name, exact=True)) for name in "xy"
        )
        x.wait_for()
        shows(notebook, 4096, 6144)
        x.get_by_role("slider").press("ArrowLeft")
        shows(notebook, 4096, 5632)
        x.get_by_role("slider").press("End")
        shows(notebook, 4096, 12_288, columns=712)
        y.get_by_role("slider").press("End")
        shows(notebook, 8192, 12_288, 808, 712)
        track = y.locator(".noUi-base").bounding_box()
        y.get_by_role("slider").hover()
        page.mouse.down()
        page.mouse.move(track["x"] + track["width"] / 4, track["y"], steps=5)
        page.mouse.up()
        shows(notebook, 2048, 12_288, columns=712)
        typed = page.locator(".nbkit-control", has=x).get_by_role("textbox")
        typed.fill("1,536")
        typed.press("Enter")
        shows(notebook, 2048, 1536)

        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Upload", exact=True).click()
        chooser.value.set_files(tmp_path / "unclear.npy")
        page.get_by_role("alert").filter(has_text="axes=").wait_for()
        x.wait_for(state="hidden")
        page.get_by_label("axes=").fill("ZYX")
        page.get_by_label("axes=").press("Enter")
        notebook.until("getattr(panel.shown, 'scene', None) and panel.shown.scene.x.shape[0] == 20")
        assert notebook.value("panel.viewer.slice.max") == 2
        assert notebook.errors() == []

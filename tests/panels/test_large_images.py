"""The viewer shows a stated part of a large image, and reads no more than that."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.images import mosaic, origins
from nbkit.panels.widgets import regions
from tests.panels.test_viewer import middle, numbers, png, pointing, tiff
from tests.support import small, viewer


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(mosaic, "LARGE_PLANE", 10_000)
    monkeypatch.setattr(regions, "SIDE", 64)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_sliders_move_the_part_that_is_shown(opened, monkeypatch, rng, name, plain):
    image = rng.integers(0, 256, (150, 300, 3), np.uint8)
    run = small.run(data=small.crops(noise=0))
    panel = opened(nk.ReconstructionPanel(run))
    if name == "a.tif":
        monkeypatch.setattr(origins, "MOST_PIXELS", 10_000)
    viewer.upload(panel, name, tiff(image, tile=(32, 32)) if name == "a.tif" else png(image))
    panel.viewer.plain.value = plain
    panel.refresh()
    assert "Of its 300 × 150 pixels, this is x 128 to 191 and y 32 to 95" in panel._notice.value
    np.testing.assert_array_equal(panel.shown.scene.result, run.predict(image[32:96, 128:192]))
    sliders = panel.viewer.regions
    sliders.x.value, sliders.y.value = sliders.x.max, sliders.y.max
    panel.refresh()
    np.testing.assert_allclose(panel.shown.scene.x * 255, image[96:, 256:], atol=1e-3)
    x, y, *values = numbers(pointing(panel, *middle(panel)))
    assert values[:3] == image[int(y), int(x)].tolist()
    viewer.upload(panel, "small.png", png(image[:20, :20]))
    assert (sliders.layout.display, "Of its" in panel._notice.value) == ("none", False)


@pytest.mark.parametrize("plain", [False, True])
def test_a_volume_of_large_planes_is_shown_in_its_own_coordinates(opened, monkeypatch, rng, plain):
    volume = rng.integers(0, 256, (6, 150, 300), np.uint8)
    own = nk.get_images(volume[:, :16, :16], "L", axes="ZYX")
    run = nk.Run(nk.Conv(1, 3), nk.Crops(own, (4, 8, 8), batch_size=2), nk.Adam())
    monkeypatch.setattr(origins, "MOST_PIXELS", 10_000)
    data = tiff(volume, tile=(32, 32), metadata={"axes": "ZYX"})
    panel = opened(nk.ReconstructionPanel(run, images=data))
    panel.viewer.plain.value = plain
    for panel.viewer.slices.xz.value in False, True:
        panel.refresh()
        x, y, z, value, *_ = numbers(pointing(panel, *middle(panel)))
        assert (x >= 128, y >= 32, value) == (True, True, volume[int(z), int(y), int(x)])

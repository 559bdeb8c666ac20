"""Large images: what `restore` keeps of them, and those that would not fit."""

import re
import tracemalloc

import numpy as np
import pytest
import tifffile
import torch

import nbkit as nk
import nbkit.functional as F
from nbkit.inference.tiles import memory
from tests.support.files import counts, linear, untrained, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_restore_keeps_classes_and_not_their_probabilities():
    image, values = counts(600, 600, low=0, high=200, dtype="u1"), np.arange(200)
    masks = nk.get_images([image[:32, :32]], "labels")
    nearest = linear(2 * 255 * values[:, None], -(values**2))
    options = {"targets": masks, "classes": values.tolist()}
    run = untrained(nk.get_images([image[:32, :32]], "L"), nearest, "cross_entropy", **options)
    write("a.tif", image)
    tracemalloc.start()
    try:
        run.restore("a.tif", "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), image)
    assert peak < 4 * image.size * len(values) / 3


class Centred(nk.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nk.Conv(32, 3), nk.Conv(1, 3)

    def forward(self, x):
        wide = self.wide(x)
        return self.narrow(wide - F.mean(wide, (1, 2), keepdim=True))


def centred_module():
    layers = torch.nn.Conv2d(1, 32, 1), torch.nn.GroupNorm(1, 32), torch.nn.Conv2d(32, 1, 1)
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("make", [Centred, centred_module])
def test_an_image_too_large_to_take_whole_is_refused_with_a_size_that_fits(make, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 50 * 10**6)
    image = counts(900, 900, high=256, dtype="u1")
    run = untrained(nk.get_images([image[:32, :32]], "L"), make())
    with pytest.raises(MemoryError, match=r"900×900 pixels .* 50 MB are free") as caught:
        run.predict(image)
    side = int(re.search(r"up to (\d+)×", str(caught.value))[1])
    assert 300 < side < 560  # One or two planes of 32 floats for each pixel.
    assert run.predict(image[:side, :side]).shape == (side, side, 1)
    with pytest.warns(UserWarning, match="cannot work in tiles"):
        assert list(run.restore(write("a.tif", image), "out").failed) == ["a.tif"]
    assert linear(1).predict(image).shape == (900, 900, 1)

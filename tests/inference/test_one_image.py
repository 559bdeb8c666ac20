"""What `predict` makes of an array, against what it makes of a file with the same pixels."""

import numpy as np
import pytest
import tifffile

import nbkit as nk


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("classes", [[0, 1, 2], None])
def test_a_grey_array_suits_a_model_that_took_it_as_colour(dtype, classes, rng, tmp_path):
    image = rng.integers(0, np.iinfo(dtype).max, (20, 24), dtype)
    tifffile.imwrite(tmp_path / "a.tif", image)
    data = nk.Crops([image], 16, 4, classes=classes)
    assert data.x_shape[-1] == 3
    run = nk.Run(nk.Conv(3, 3), data, nk.Adam(), loss="cross_entropy" if classes else "mse")
    np.testing.assert_array_equal(run.predict(image), run.predict(tmp_path / "a.tif"))

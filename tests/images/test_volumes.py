import mrcfile
import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.volumes import typical_voxel_size

STACK = np.zeros((5, 8, 8), np.uint16)


@pytest.mark.parametrize("axes", ["TZYX", "ZTYX", "ZTCYX", "TYXZ"])
@pytest.mark.parametrize("along", "ZT")
def test_a_volume_is_the_arrays_own_run_along_the_axis(axes, along):
    sizes = {"T": 3, "Z": 5, "C": 2, "Y": 6, "X": 7}
    array = np.random.default_rng(0).random([sizes[axis] for axis in axes], np.float32)
    images = nk.get_images(array, "auto", axes=axes)
    order = "TZ".replace(along, "") + along + "YX" + "C" * ("C" in axes)
    expected = array.transpose([axes.index(axis) for axis in order])
    found = np.array([[images[i] for i in volume] for volume in images.volumes(along)])
    np.testing.assert_array_equal(found.reshape(expected.shape), expected)


def test_a_volume_ends_at_a_gap_and_at_the_end_of_its_file():
    images = nk.get_images([STACK, STACK, STACK[0]], "auto", axes="ZYX")
    assert images.volumes() == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10]]
    assert images[[0, 1, 3, 4, 5, 5, 6]].volumes() == [[0, 1], [2, 3], [4], [5, 6]]
    assert images[:3].volumes(None) == images[:3].volumes("T") == [[0], [1], [2]]


def imagej(**fields):
    return {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "ZYX", **fields}}


OME = {"axes": "ZYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2000}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (imagej(spacing=2, unit="micron"), (2, 0.5, 0.25, "µm")),
        (imagej(spacing=2, unit="\\u00B5m"), (2, 0.5, 0.25, "µm")),
        (imagej(spacing=2, unit="nm", zunit="um"), (2000, 0.5, 0.25, "nm")),
        (imagej(unit="um"), (None, 0.5, 0.25, "µm")),
        (imagej(spacing="nan", unit="furlong"), (None, 0.5, 0.25, "furlong")),
        (imagej(spacing=2), (2, 0.5, 0.25, "pixel")),
        ({"ome": True, "metadata": OME | {"PhysicalSizeZUnit": "nm"}}, (2, 0.5, 0.25, "µm")),
        ({"metadata": OME}, (2000, 0.5, 0.25, "µm")),
        ({"resolution": (40_000, 20_000), "resolutionunit": 3}, (None, 0.5, 0.25, "µm")),
        ({"resolution": (300, 300)}, None),
        ({"ome": True}, None),
        ({"imagej": True}, None),
        ({}, None),
    ],
)
def test_the_voxel_size_of_a_tiff(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    assert nk.get_images(tmp_path, "auto").voxel_size(0) == expected


def test_the_voxel_size_follows_the_axes_and_the_orientation(tmp_path):
    with mrcfile.new(tmp_path / "a.mrc", STACK) as file:
        file.voxel_size = 10, 20, 30
    assert nk.get_images(tmp_path, "auto").voxel_size(0) == (3, 2, 1, "nm")
    assert nk.get_images(tmp_path, "auto", axes="YZX").voxel_size(0) == (2, 3, 1, "nm")
    assert nk.get_images(tmp_path, "auto", axes="TYX").voxel_size(0) == (None, 2, 1, "nm")
    turned = [(274, "H", 1, 6, False)]
    tifffile.imwrite(tmp_path / "b.tif", STACK, extratags=turned, **imagej(spacing=2, unit="um"))
    assert nk.get_images(tmp_path / "b.tif", "auto").voxel_size(0) == (2, 0.25, 0.5, "µm")


def test_the_typical_voxel_size_is_the_median_of_those_with_a_spacing():
    sizes = [VoxelSize(z, 1, 1, "µm") for z in (None, None, 9, 1, 3)]
    assert typical_voxel_size([None, *sizes]).z == 3
    assert typical_voxel_size([None]) is None

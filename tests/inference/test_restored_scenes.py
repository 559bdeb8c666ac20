"""The results of CZI, ND2 and LIF are OME-TIFF, as tifffile and ome-types read it."""

import functools
from pathlib import Path

import numpy as np
import ome_types
import pytest
import tifffile
import xmlschema
from numpy.testing import assert_array_equal

import nbkit as nk
from nbkit.images.formats.microscopes import scenes
from tests.support import microscopes as m
from tests.support.files import counts, enlarging, identity, linear

pytestmark = pytest.mark.usefixtures("in_tmp_path")
WELLS = counts(2, 2, 3, 2, 10, 13)
"""Two scenes of TZCYX."""
NAMES, CHANNELS = ['<A&"1">', "µ {0}"], ["DAPI &amp;", "5-FAM/pH 9"]


def write(ending):
    if ending == "czi":
        xml = '<Scene Index="0" Name="&lt;A&amp;&quot;1&quot;&gt;"/><Scene Index="1" Name="µ {0}"/>'
        blocks = m.planes(WELLS, "STZC", compression="zstd")
        data = m.czi(blocks, CHANNELS, xml, (2, 0.25, 0.25), stamps=[3, 4.5], bits=12)
    elif ending == "nd2":
        frames, stamps = WELLS.transpose(1, 0, 2, 4, 5, 3)[..., None], 250 * np.arange(12)
        data = m.nd2(frames, "TPZ", CHANNELS, NAMES, (2.0, 0.25), stamps=stamps, bits=12)
    else:
        steps, dyes = {"T": 1.5, "Z": 2, "Y": 0.25, "X": 0.25}, ["DAPI &amp;amp;", CHANNELS[1]]
        pairs = zip(NAMES, WELLS.swapaxes(2, 3), strict=True)
        data = m.lif(*(m.leica_image(*pair, "TCZYX", steps, dyes, bits=12) for pair in pairs))
    Path(f"a.{ending}").write_bytes(data)
    return f"a.{ending}"


@functools.cache
def schema():
    return xmlschema.XMLSchema(Path(ome_types.__file__).with_name("ome-2016-06.xsd"), allow="local")


def result(model, source, **options):
    """The name of the result, its arrays, and the images that its XML describes."""
    (name,) = model.restore(source, "out", **options).written
    with tifffile.TiffFile(f"out/{name}") as tiff:
        arrays = [series.asarray() for series in tiff.series]
        schema().validate(tiff.ome_metadata)
        return name, arrays, ome_types.from_xml(tiff.ome_metadata).images


@pytest.mark.parametrize("ending", ["czi", "nd2", "lif"])
@pytest.mark.parametrize("channels", [1, 2])
def test_every_scene_keeps_its_name_axes_channels_and_calibration(ending, channels):
    name, arrays, images = result(enlarging(channels), write(ending))
    assert name == f"a.{ending}.ome.tif"
    assert_array_equal(arrays, WELLS.repeat(2, -1).repeat(2, -2), strict=True)
    assert [image.name for image in images] == NAMES
    for pixels in (image.pixels for image in images):
        assert (pixels.size_t, pixels.size_z, pixels.significant_bits) == (2, 3, 12)
        assert [channel.name for channel in pixels.channels] == CHANNELS
        sides = pixels.physical_size_z, pixels.physical_size_y, pixels.physical_size_x
        assert (*sides, pixels.physical_size_x_unit.value) == (2, 0.125, 0.125, "µm")
        assert (pixels.time_increment, pixels.time_increment_unit.value) == (1.5, "s")


def test_a_result_has_the_same_bytes_each_time_and_is_not_made_again():
    source = write("czi")
    for out in "out", "again":
        identity(2).restore(source, out)
    assert Path("out/a.czi.ome.tif").read_bytes() == Path("again/a.czi.ome.tif").read_bytes()
    assert identity(2).restore(source, "out").written == []


def test_a_series_that_does_not_fit_is_named_with_the_way_round_it():
    three, two = WELLS[0, 0, :, 0], WELLS[0, 0, 0]
    images = m.leica_image("three", three, "CYX"), m.leica_image("two", two, "CYX")
    Path("a.lif").write_bytes(m.lif(*images))
    with pytest.warns(UserWarning, match="in 'three', it has 3 channels.*as in 'a.lif/two'"):
        assert identity(2).restore("a.lif", "out").written == []
    assert_array_equal(result(identity(2), "a.lif/two")[1], [two])


def test_other_channels_lose_the_names():
    _, (array,), (image,) = result(linear([[1, 0]]), f"{write('nd2')}/{NAMES[1]}")
    assert_array_equal(array, WELLS[1, :, :, 0])
    assert (image.name, image.pixels.physical_size_z) == (NAMES[1], 2)
    assert [channel.name for channel in image.pixels.channels] == [None]


def test_some_planes_of_a_scene_have_no_spacing():
    images = nk.get_images(write("lif"), "native")
    _, (array,), (image,) = result(identity(2), images[1:5])
    assert_array_equal(array, WELLS[0].reshape(6, 2, 10, 13)[1:5])
    pixels = image.pixels
    assert (pixels.physical_size_x, pixels.physical_size_z, pixels.time_increment) == (
        0.25,
        None,
        None,
    )


def test_a_slide_becomes_a_pyramid_in_colour(monkeypatch):
    monkeypatch.setattr(scenes, "SLIDE_SIDE", 60)
    monkeypatch.setattr(scenes, "_TOP_SIDE", 20)
    slide = counts(48, 80, 3, low=0, high=256, dtype=np.uint8)
    blocks = [m.block(slide[:, x : x + 30], "jpeg xr", X=x, M=x) for x in (0, 25, 50)]
    Path("a.czi").write_bytes(m.czi(blocks, ["Bright"]))
    name, (array,), (image,) = result(identity(3), "a.czi")
    assert_array_equal(array, slide)
    assert [channel.name for channel in image.pixels.channels] == ["Bright"]
    with tifffile.TiffFile(f"out/{name}") as tiff:
        assert [level.shape[:2] for level in tiff.series[0].levels] == [
            (48, 80),
            (24, 40),
            (12, 20),
        ]
        assert tiff.pages.first.photometric == tifffile.PHOTOMETRIC.RGB


def test_axes_that_ome_lacks_make_a_plain_tiff():
    assert identity(2).restore(write("lif"), "out", axes="ABCYX").written == ["a.lif.tif"]
    assert_array_equal(tifffile.imread("out/a.lif.tif", series=1), WELLS[1])

"""TIFF, .npy and MRC are written in small pieces, and keep their tiles and pyramids."""

import tracemalloc
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile
from skimage.measure import block_reduce

import nbkit as nk
from nbkit.images import origins, writing
from nbkit.images.formats.series import Decoding
from nbkit.images.writing import pieces, tiff
from tests.support.files import enlarging

pytestmark = pytest.mark.usefixtures("in_tmp_path")
APERIO = "Aperio Image Library v12\r\n130x100 (32x32) JPEG/RGB Q=70|AppMag = 20|MPP = 0.4990"


def noise(*shape, dtype=np.uint8):
    return (np.random.default_rng(0).random(shape) * 255).astype(dtype)


def copied(name, new="copy", **changes):
    """Write a file's own pixels as a result, and return the path."""
    origin = origins.File(Path(name))
    pages = origin.pages(None, True)
    stack = pages[0].stack
    with origin.open() as file:
        metadata = stack.series.metadata and stack.series.metadata(file)

    def read(positions, window):
        some = [pages[position] for position in positions]
        return origin.box(some, window, Decoding.WITH_ALPHA).astype(stack.dtype)

    sizes = stack.count, stack.height, stack.width, stack.channels
    changes |= {"is_colour": stack.channels == 3, "nodata": stack.series.nodata}
    result = writing.ResultStack(stack, metadata, *sizes, stack.dtype, read, **changes)
    writing.write(Path(new), name, [result])
    return Path(new)


def pyramid(array, step=2, **options):
    with tifffile.TiffWriter("a.tif", ome=options.pop("ome", False)) as writer:
        writer.write(array, tile=(32, 48), subifds=2, **options)
        for factor in step, step**2:
            level = array[..., ::factor, ::factor]
            writer.write(level, tile=(32, 48), subfiletype=1, **options)


TIFFS = {
    "grey": (noise(45, 70, dtype=">u2"), {}),
    "rgb": (noise(2, 45, 70, 3), {"compression": "lzw", "predictor": True}),
    "planar": (noise(3, 45, 70), {"photometric": "rgb", "planarconfig": "separate"}),
    "floats": (noise(45, 70, dtype=">f4"), {"compression": "zlib", "predictor": True}),
    "bits": (noise(45, 70) > 99, {"photometric": "minisblack", "software": "scanner"}),
    "inverted": (noise(45, 70), {"photometric": "miniswhite"}),
    "turned": (noise(45, 70), {"extratags": [(274, "H", 1, 6)]}),
    "imagej": (noise(3, 2, 45, 70), {"imagej": True, "metadata": {"axes": "ZCYX", "unit": "um"}}),
    "ome": (noise(2, 5, 45, 70), {"ome": True, "metadata": {"axes": "CZYX"}}),
    "one sample": (noise(5, 45, 70, 1), {}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_is_the_same_in_pieces_of_any_size_and_tiled_if_huge(kind, monkeypatch):
    array, options = TIFFS[kind]
    tifffile.imwrite("a.tif", array, resolution=(4, 4), **options)
    whole = copied("a.tif", "whole")
    monkeypatch.setattr(pieces, "MOST_VALUES", 50)
    assert copied("a.tif").read_bytes() == whole.read_bytes()
    monkeypatch.setattr(origins, "MOST_PIXELS", 45 * 70 - 1)
    monkeypatch.setattr(origins.Origin, "_check_sizes", lambda *_: None)
    monkeypatch.setattr(tiff, "_TILE", (16, 32))
    with tifffile.TiffFile(copied("a.tif", "huge")) as huge, tifffile.TiffFile(whole) as small:
        assert (huge.is_bigtiff, huge.pages.first.tile) == (True, (16, 32))
        assert (small.is_bigtiff, small.pages.first.tile) == (False, None)
        assert huge.series[0].axes == small.series[0].axes
        assert huge.pages.first.resolution == (4, 4)
        for result in huge, small:
            np.testing.assert_array_equal(result.asarray(), tifffile.imread("a.tif"), strict=True)


@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_and_mrc_are_written_in_pieces(order, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_VALUES", 130)
    volume = np.asarray(noise(3, 45, 60, 2, dtype="f"), order=order)
    volume[1] *= 3
    np.save("a.npy", volume)
    np.testing.assert_array_equal(np.load(copied("a.npy")), volume)
    mrcfile.write("a.mrc", volume[..., 0])
    with mrcfile.open(copied("a.mrc", "b.mrc")) as mrc:
        np.testing.assert_array_equal(mrc.data, volume[..., 0])
        expected = mrc.data.mean(), mrc.data.std(), mrc.data.max()
        np.testing.assert_allclose(
            (mrc.header.dmean, mrc.header.rms, mrc.header.dmax), expected, 1e-5
        )


@pytest.mark.parametrize("name", ["a.npy", "a.mrc", "a.tif", "zlib.tif"])
def test_a_writer_holds_a_small_part_of_a_plane(name, monkeypatch):
    plane = np.zeros((2000, 2000), np.uint16)
    np.save("a.npy", plane)
    mrcfile.write("a.mrc", plane)
    tifffile.imwrite(name if "tif" in name else "b.tif", plane, compression="zlib" in name and 8)
    monkeypatch.setattr(pieces, "MOST_VALUES", 2**15)
    monkeypatch.setattr(tiff, "ENCODED_BYTES", 2**20)
    monkeypatch.setattr(tiff, "_BUFFER_BYTES", 2**17)
    monkeypatch.setattr(origins.Origin, "box", lambda _, __, at, ___: plane[None, *at, None])
    tracemalloc.start()
    copied(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < plane.nbytes / 4


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize("ome", [True, False])
def test_a_pyramid_is_written_as_an_ome_pyramid_of_means(ome, step, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_VALUES", 500)
    stack = noise(2, 101, 130, dtype="f")
    pyramid(stack, step, ome=ome, metadata={"axes": "CYX", "PhysicalSizeX": 2, "PhysicalSizeY": 2})
    with tifffile.TiffFile(copied("a.tif")) as result:
        assert (result.is_ome, result.pages.first.tile) == (True, (32, 48))
        (series,) = result.series
        assert len(series.levels) == 3
        for level in series.levels:
            np.testing.assert_allclose(level.asarray(), stack, 1e-5)
            stack = block_reduce(stack, (1, step, step), np.nanmean, np.nan)
    assert nk.get_images("copy", "native").voxel_size(0) == (None, 2, 2, "µm")
    assert copied("a.tif", "again").read_bytes() == Path("copy").read_bytes()


def test_the_levels_of_labels_hold_only_their_numbers():
    pyramid(labels := noise(64, 64) // 100 * 50, metadata=None)
    np.testing.assert_array_equal(
        tifffile.imread(copied("a.tif", is_labels=True), level=2), labels[::4, ::4]
    )


@pytest.mark.parametrize("metadata", [None, {"axes": "YX"}])
def test_the_overviews_of_a_geotiff_leave_out_missing_data(metadata):
    heights = np.full((64, 64), 10, np.int16)
    heights[:5] = -9999
    geo = [(34735, "H", 4, (1, 1, 0, 0)), (42113, "s", 0, "-9999")]
    pyramid(heights, metadata=metadata, extratags=geo)
    with tifffile.TiffFile(copied("a.tif")) as result:
        assert (result.is_geotiff, result.series[0].kind) == (
            True,
            "shaped" if metadata else "generic",
        )
        assert result.series[0].levels[1].asarray()[:4, 0].tolist() == [-9999, -9999, 10, 10]


def test_a_slide_is_one_image_and_its_result_keeps_the_size_of_its_pixels():
    photo = noise(100, 130, 3)
    with tifffile.TiffWriter("a.svs") as writer:
        options = {"description": APERIO, "metadata": None, "compression": "jpeg"}
        writer.write(photo, tile=(32, 32), **options)
        writer.write(photo[::9, ::9], **options)
        writer.write(photo[::4, ::4], tile=(32, 32), **options)
        writer.write(photo[:30, :30], subfiletype=1, **options | {"description": "Aperio\nlabel"})
    slide = nk.get_images("a.svs")
    assert (slide.names, slide.voxel_size(0)) == (["a.svs"], (None, 0.499, 0.499, "µm"))
    assert nk.get_images("a.svs/Thumbnail")[0].shape == (12, 15, 3)
    (name,) = enlarging(3).restore("a.svs", "out").written
    with tifffile.TiffFile(f"out/{name}") as result:
        assert [level.shape for level in result.series[0].levels] == [(200, 260, 3), (50, 65, 3)]
        assert result.is_ome
    restored = nk.get_images(f"out/{name}")
    np.testing.assert_array_equal(restored[0], slide[0].repeat(2, 0).repeat(2, 1))
    assert restored.voxel_size(0) == (None, 0.2495, 0.2495, "µm")

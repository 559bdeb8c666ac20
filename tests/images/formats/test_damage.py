"""A file that holds less than its header says is refused, in plain words."""

import io
import os
import struct
import tracemalloc
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageFile

import nbkit as nk
from tests.support import small
from tests.support.files import counts, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")
AXES = {"metadata": {"axes": "ZCYX"}}
STACKS = {
    "imagej": {"imagej": True, **AXES},
    "imagej in one piece": {"imagej": True, "truncate": True, **AXES},
    "imagej, compressed": {"imagej": True, "compression": "zlib", **AXES},
    "ome": {"ome": True, **AXES},
    "ome, big": {"ome": True, "bigtiff": True, "compression": "lzw", "byteorder": ">", **AXES},
    "shaped": AXES,
    "shaped in one piece": {"truncate": True},
    "plain": {"metadata": None},
    "plain tiles": {"metadata": None, "tile": (16, 16), "compression": "zstd"},
}
PLAIN = r"it is (cut short|damaged)"


def read(source):
    return np.array(list(nk.get_images(source, "auto", strict=True)))


@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_that_is_cut_anywhere_is_refused_or_still_whole(kind):
    data = write("a.tif", counts(5, 2, 20, 24), **STACKS[kind]).read_bytes()
    whole = read(data)
    assert whole.size == 5 * 2 * 20 * 24
    for length in range(5, len(data) - 20, 97):  # Some bytes at the end may be padding.
        with pytest.raises(ValueError, match=PLAIN):
            nk.get_images(data[:length], "auto")


@pytest.mark.parametrize("kind", [kind for kind in STACKS if "one piece" not in kind])
def test_a_stack_whose_copy_still_ends_in_zeros_is_refused(kind):
    data = write("a.tif", counts(5, 2, 20, 24), **STACKS[kind]).read_bytes()
    with pytest.raises(ValueError, match=PLAIN):
        read(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_a_stack_that_is_cut_after_it_was_indexed_is_noticed():
    path = write("a.tif", counts(5, 20, 24), compression="lzw")
    images = nk.get_images(path)
    os.truncate(path, path.stat().st_size - 50)
    with pytest.raises(ValueError, match=r"a\.tif\[4\] cannot be read: it is cut short"):
        images[4]


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "jpeg"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_strip_that_is_listed_as_too_short_is_refused(compression, share):
    write("a.tif", counts(64, 64, high=256, dtype="u1"), rowsperstrip=16, compression=compression)
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        *others, last = tiff.pages[0].databytecounts
        tiff.pages[0].tags["StripByteCounts"].overwrite([*others, int(last * share)])
    with pytest.raises(ValueError, match=PLAIN):
        read("a.tif")


def test_the_tiles_that_gdal_omits_hold_no_data():
    tiles = iter([counts(16, 16), None])
    tags = [(42113, "s", 0, "7")]
    tifffile.imwrite("a.tif", tiles, shape=(16, 32), dtype="u2", tile=(16, 16), extratags=tags)
    np.testing.assert_allclose(read("a.tif")[0, :, 16:] * 65535, 7, 1e-6)


MANY = 10**8
OME = (
    '<OME><Image><Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="4" SizeY="4" '
    f'SizeZ="{MANY}" SizeC="1" SizeT="1"><TiffData/></Pixels></Image></OME>'
)


@pytest.mark.parametrize(
    "description",
    [
        f"ImageJ=1.54\nimages={MANY}\nslices={MANY}\n",
        f"ImageJ=1.54\nimages={MANY}\n",
        f'{{"shape": [{MANY}, 4, 4]}}',
        OME,
    ],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_pages_that_are_only_declared_take_no_memory(description, compression):
    options = {"description": description, "metadata": None, "compression": compression}
    write("a.tif", np.ones((4, 4), "u1"), **options)
    tracemalloc.start()
    with pytest.raises(ValueError, match="it declares 100,000,000 pages and holds 1"):
        nk.get_images("a.tif")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_rows_that_are_only_declared_are_refused_from_the_header():
    write("a.tif", counts(8, 8), compression="zlib", metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for name in "ImageWidth", "ImageLength", "RowsPerStrip":
            tiff.pages[0].tags[name].overwrite(14_000)
    with pytest.raises(ValueError, match="it is cut short"):
        nk.get_images("a.tif")


def test_pages_that_form_a_loop_are_refused():
    data = bytearray(write("a.tif", counts(8, 8)).read_bytes())
    (tags,) = struct.unpack_from("<H", data, 8)
    struct.pack_into("<I", data, 10 + 12 * tags, 8)
    with pytest.raises(ValueError, match="it is damaged"):
        nk.get_images(data)


@pytest.mark.parametrize("shape", [[20, 24], [10, 12, 3]])
def test_a_description_that_was_copied_from_a_larger_image_does_no_harm(shape):
    write("a.tif", values := counts(10, 12), description=f'{{"shape": {shape}}}', metadata=None)
    np.testing.assert_allclose(read("a.tif")[0, ..., 0] * 65535, values, 1e-6)


def picture(kind):
    pixels = small.pictures(1, 64, 80)[0]
    if kind == "jpeg12":
        return bytes(imagecodecs.jpeg8_encode(pixels.astype("u2") * 16, bitspersample=12))
    if kind == "png16":
        return bytes(imagecodecs.png_encode(pixels.astype("u2") * 257))
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    "kind", ["jpeg", "jpeg12", "png", "png16", "bmp", "gif", "webp", "avif", "ppm"]
)
def test_a_picture_that_is_cut_short_is_refused(kind, lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = picture(kind)
    assert read(data).shape == (1, 64, 80, 3)
    cut = data[: len(data) * 3 // 4]
    for damaged in [cut, cut.ljust(len(data), b"\0")] if "jpeg" in kind else [cut]:
        with pytest.raises(ValueError, match=PLAIN):
            read(damaged)


def test_a_decoders_own_error_is_put_in_plain_words():
    data = bytearray(write("a.tif", counts(20, 24), compression="zlib").read_bytes())
    data[-100:-50] = bytes(50)
    Path("a.tif").write_bytes(data)
    with pytest.raises(ValueError, match=r"^a\.tif cannot be read: it is damaged\. Repair"):
        read("a.tif")


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_a_picture_whose_copy_still_ends_in_zeros_is_refused(name):
    data = write(name, counts(60, 60, high=256, dtype="u1")).read_bytes()
    np.testing.assert_array_equal(nk.get_images(data + bytes(99))[0], nk.get_images(data)[0])
    with pytest.raises(ValueError, match="it is cut short"):
        nk.get_images(data[:-999] + bytes(999))[0]


CODECS = {
    "webp": ("a.webp", {}),
    "lossless webp": ("a.webp", {"lossless": True}),
    "avif": ("a.avif", {}),
}


@pytest.mark.parametrize("kind", [*CODECS, "deep avif"])
def test_a_picture_with_no_end_mark_is_refused_if_its_copy_ends_in_zeros(kind):
    pixels = small.pictures(1, 96, 128)[0]
    if kind in CODECS:
        data = write(CODECS[kind][0], pixels, **CODECS[kind][1]).read_bytes()
    else:
        data = bytes(imagecodecs.avif_encode(pixels.astype("u2") * 4, 80, bitspersample=10))
    np.testing.assert_array_equal(read(data + bytes(99)), read(data))
    for share in 0.5, 0.7, 0.9:
        with pytest.raises(ValueError, match=PLAIN):
            read(data[: int(share * len(data))].ljust(len(data), b"\0"))


def test_a_heic_is_refused_if_its_copy_ends_in_zeros_that_are_not_its_exif():
    exif, pixels = Image.Exif(), small.pictures(1, 96, 128)[0]
    exif[0x927C] = bytes(200)
    for options in {}, {"exif": exif.tobytes()}:
        pillow_heif.from_pillow(Image.fromarray(pixels)).save(file := io.BytesIO(), **options)
        data = file.getvalue()
        np.testing.assert_array_equal(read(data + bytes(99)), read(data))
        with pytest.raises(ValueError, match=PLAIN):
            read(data[: int(0.7 * len(data))].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    ("name", "channels"), [("a.bmp", 3), ("a.bmp", 1), ("a.ppm", 3), ("a.pgm", 1)]
)
def test_an_uncompressed_photo_is_refused_if_it_breaks_off_within_a_row(name, channels):
    pixels = small.pictures(1, 96, 130)[0][..., :channels].squeeze()
    data = write(name, pixels).read_bytes()
    with pytest.raises(ValueError, match="it is cut short"):
        read(data[:8000].ljust(len(data), b"\0"))
    y, x = np.mgrid[:96, :130]
    for is_black in abs(y - 48) > 30, np.hypot(y - 48, x - 90) > 39, abs(y - x / 50 - 48) > 30:
        bordered = pixels.copy()
        bordered[is_black] = 0
        np.testing.assert_allclose(read(write(name, bordered)).squeeze(), bordered / 255, atol=1e-6)


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize("shade", [0, 255])
def test_a_flat_picture_may_end_in_zeros(kind, shade):
    pixels = np.full((600, 400, 3), shade, np.uint8)
    pixels[:24, :28] = small.pictures(1)[0]
    path = write(CODECS[kind][0], pixels, **CODECS[kind][1])
    np.testing.assert_allclose(read(path)[0, 64:], shade / 255, atol=0.02)

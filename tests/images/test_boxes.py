"""A box of an image is the same as that slice of the whole image, and costs only its chunks."""

import io
import itertools
import os
import pickle
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.images import axes, chunks, origins, pixels
from nbkit.images.cache import Cache
from nbkit.images.formats.series import Decoding, FormatError, Series

ROWS, COLUMNS = 45, 70
STORAGES = {
    "contiguous": {},
    "strips": {"rowsperstrip": 7, "compression": "lzw"},
    "tiles": {"tile": (16, 32), "compression": "zlib", "byteorder": ">", "bigtiff": True},
    "raw tiles": {"tile": (32, 16)},
}


def noise(*shape, dtype=np.uint8):
    return (np.random.default_rng(0).random(shape) * 255).astype(dtype)


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return origins.Bytes(file.getvalue())


def windows(stack, count=6):
    rng = np.random.default_rng(1)
    yield slice(0, stack.height), slice(0, stack.width)
    yield slice(stack.height - 1, None), slice(stack.width - 1, stack.width + 5)
    for _ in range(count):
        ends = (sorted(rng.choice(n + 1, 2, replace=False)) for n in (stack.height, stack.width))
        yield tuple(slice(int(a), int(b)) for a, b in ends)


def check(origin, letters=None, as_planes=False):
    """Compare boxes of some pages, in any order, with slices of the whole images."""
    pages, rng = origin.pages(letters, as_planes), np.random.default_rng(2)
    for decoding, window in itertools.product(Decoding, windows(pages[0].stack)):
        some = [pages[i] for i in rng.integers(len(pages), size=rng.integers(1, 5))]
        box = origin.box(some, window, decoding)
        expected = np.stack([origin.pixels(page, decoding)[window] for page in some])
        np.testing.assert_array_equal(box, expected, strict=decoding is not Decoding.LABELS)
        assert box.flags.c_contiguous
        box[...] = 1  # It is the caller's own.


class Chunked(origins.Origin):
    """An array that counts how often each of its chunks is read."""

    def __init__(self, array, letters, sides):
        self.reads = np.zeros(-(-np.array(array.shape) // sides), int)

        def read_box(_, box):
            cells = (slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, sides, strict=True))
            self.reads[tuple(cells)] += 1
            return array[box].copy()

        self.series = [Series.of_boxes(array.shape, letters, array.dtype, read_box, chunks=sides)]


KINDS = {
    "grey": (noise(ROWS, COLUMNS, dtype=np.uint16), {}),
    "inverted": (noise(ROWS, COLUMNS), {"photometric": "miniswhite"}),
    "bits": (noise(ROWS, COLUMNS) > 99, {"photometric": "miniswhite", "software": "scanner"}),
    "rgba": (noise(2, ROWS, COLUMNS, 4), {"photometric": "rgb", "extrasamples": [2]}),
    "premultiplied": (noise(ROWS, COLUMNS, 4), {"photometric": "rgb", "extrasamples": [1]}),
    "planar": (noise(2, 3, ROWS, COLUMNS), {"photometric": "rgb", "planarconfig": "separate"}),
    "cmyk": (noise(ROWS, COLUMNS, 4), {"photometric": "separated"}),
    "palette": (noise(2, ROWS, COLUMNS), {"colormap": noise(3, 256, dtype=np.uint16) * 257}),
    "profile": (
        noise(ROWS, COLUMNS, 3),
        {"photometric": "rgb", "iccprofile": imagecodecs.cms_profile("adobergb")},
    ),
    "bands": (noise(ROWS, COLUMNS, 5, dtype="f"), {"photometric": 1, "planarconfig": "contig"}),
    "ome": (noise(2, 5, ROWS, COLUMNS, dtype="h"), {"ome": True, "metadata": {"axes": "CZYX"}}),
    "single": (noise(1, 5, 1, ROWS, COLUMNS, 1, dtype="d"), {"photometric": "minisblack"}),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_box_of_a_tiff_is_a_slice_of_the_whole(kind, storage):
    array, options = KINDS[kind]
    origin = tiff(array, **options, **STORAGES[storage])
    assert origin.series[0].read_box
    check(origin)
    whole = origin.series[0].read_box(
        origin.open(), tuple(slice(0, n) for n in origin.series[0].shape)
    )
    np.testing.assert_array_equal(whole.squeeze(), array.squeeze())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_chunks_are_upright(orientation):
    origin = tiff(noise(ROWS, COLUMNS), tile=(16, 32), extratags=[(274, "H", 1, orientation)])
    check(origin)
    assert origin.pages(None, False)[0].stack.chunks == ((1, 16, 32), (1, 32, 16))[orientation > 4]


def test_a_slide_of_jpeg_tiles_is_read_at_full_size_only():
    photo = noise(100, 130, 3)
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        options = {"tile": (32, 32), "compression": "jpeg", "metadata": None}
        writer.write(photo, subifds=1, **options)
        writer.write(photo[::2, ::2], subfiletype=1, **options)
    origin = origins.Bytes(file.getvalue())
    assert [series.shape for series in origin.series] == [photo.shape]
    check(origin)


def test_omitted_tiles_hold_no_data():
    tiles = [np.ones((16, 16), "h"), None, None, np.ones((16, 16), "h")]
    origin = tiff(
        iter(tiles), shape=(32, 32), dtype="h", tile=(16, 16), extratags=[(42113, "s", 0, "-9999")]
    )
    box = origin.box(origin.pages(None, True), (slice(15, 17), slice(15, 17)), Decoding.ON_WHITE)
    assert box[0, ..., 0].tolist() == [[1, -9999], [-9999, 1]]


def test_an_imagej_stack_with_one_page_of_tags_has_boxes():
    stack = noise(4, 2, ROWS, COLUMNS, dtype=np.uint16)
    origin = tiff(stack, imagej=True, truncate=True, byteorder=">", metadata={"axes": "ZCYX"})
    box = origin.box(origin.pages(None, True)[2:], (slice(3, 9), slice(60, 70)), Decoding.ON_WHITE)
    np.testing.assert_array_equal(box, stack[2:, :, 3:9, 60:].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("letters", ["ZCYX", "CZYX", "YXZC", "ZXYC", "XTZY", "YSXZ"])
@pytest.mark.parametrize("storage", ["C", "F", "memory", "chunks"])
def test_arrays_have_boxes_in_any_order_of_axes(letters, storage, monkeypatch):
    sizes = {"Z": 5, "T": 2, "C": 3, "S": 4, "Y": 20, "X": 33}
    array = noise(*(sizes[letter] for letter in letters), dtype=">u2")
    if storage == "chunks":
        origin = Chunked(array.astype("H"), letters, (2, 3, 4, 7))
    elif storage == "memory":
        origin = origins.Decoded(array)
    else:
        np.save(file := io.BytesIO(), np.asarray(array, order=storage))
        origin = origins.Bytes(file.getvalue())
    check(origin, letters)
    monkeypatch.setattr(axes, "SHARED_BYTES", 0)
    page = origin.pages(letters, True)[-1]
    expected = array[tuple(page.stack.selection(page.position))]
    expected = np.atleast_3d(expected.transpose(np.argsort(np.argsort(page.stack.image_axes))))
    np.testing.assert_array_equal(origin.pixels(page, Decoding.WITH_ALPHA), expected)


def test_a_box_of_a_wide_mrc_reads_only_its_own_bytes(tmp_path):
    mrcfile.write(tmp_path / "a.mrc", volume := noise(3, 40, 3000, dtype="f"))
    asked = []

    class Counting(io.BytesIO):
        def readinto(self, buffer):
            asked.append(len(buffer))
            return super().readinto(buffer)

    origin = origins.File(tmp_path / "a.mrc")
    stack, file = origin.pages(None, True)[0].stack, Counting(origin.path.read_bytes())
    images = stack.box(file, [1, 2], (slice(5, 15), slice(90, 110)), Decoding.ON_WHITE)
    np.testing.assert_array_equal(np.array(images)[..., 0], volume[1:, 5:15, 90:110])
    assert sum(asked) == 2 * 10 * 20 * 4
    assert stack.chunks is None


def test_pictures_with_the_same_header_have_their_own_boxes():
    for level in 10, 20:
        Image.new("L", (9, 8), level).save(file := io.BytesIO(), "png")
        origin = origins.Bytes(file.getvalue())
        box = origin.box(origin.pages(None, False), (slice(1, 3), slice(2, 3)), Decoding.ON_WHITE)
        assert box.ravel().tolist() == [level] * 2


def test_a_joined_ome_set_has_boxes():
    stacks = [noise(3, ROWS, COLUMNS), noise(3, ROWS, COLUMNS)[::-1]]
    parts = tuple(tiff(stack, photometric="minisblack", tile=(16, 16)) for stack in stacks)
    places = [[c, z] for z in range(3) for c in range(2)]
    origin = origins.Joined(parts, origins.PlaneLayout("ZC", [3, 2], places, ["a", "b"]))
    box = origin.box(origin.pages(None, True), (slice(10, 20), slice(30, 50)), Decoding.ON_WHITE)
    np.testing.assert_array_equal(box, np.stack(stacks, -1)[:, 10:20, 30:50])
    check(origin)


@pytest.mark.parametrize("judged", [0, axes.JUDGED_VALUES])
@pytest.mark.parametrize("fine_rows", [3, 30])
def test_the_precision_of_a_box_is_that_of_its_image(fine_rows, judged, monkeypatch):
    monkeypatch.setattr(axes, "JUDGED_VALUES", judged)
    heights = noise(ROWS, COLUMNS, dtype="d") + 1
    heights[:fine_rows] = 6.4e6 + heights[:fine_rows] / 100
    origin = tiff(heights, tile=(16, 16))
    for rows in slice(0, 2), slice(40, 45):
        box = origin.box(origin.pages(None, True), (rows, slice(0, 9)), Decoding.ON_WHITE)
        assert box.dtype == (np.float64 if fine_rows == 30 else np.float32)
    check(origin)


def test_labels_beyond_float32_keep_their_numbers_in_every_box():
    labels = np.arange(ROWS * COLUMNS, dtype=np.uint32).reshape(ROWS, COLUMNS)
    labels[30:] += 2**30
    origin = tiff(labels, tile=(16, 16))
    for window in windows(origin.pages(None, True)[0].stack):
        box = origin.box(origin.pages(None, True), window, Decoding.LABELS)
        np.testing.assert_array_equal(box[0, ..., 0], labels[window].astype("d"), strict=True)


def test_only_the_chunks_under_a_box_are_read_and_each_once(monkeypatch):
    monkeypatch.setattr(chunks, "decoded", Cache(1))
    origin = Chunked(noise(2, 16, 32, 32), "CZYX", (2, 8, 8, 8))
    pages = origin.pages(None, True)
    assert pages[0].stack.chunks == (8, 8, 8)
    origin.box(pages[3:12], (slice(7, 9), slice(16, 24)), Decoding.ON_WHITE)
    expected = np.zeros_like(origin.reads)
    expected[:, :, :2, 2] = 1
    np.testing.assert_array_equal(origin.reads, expected)


def test_planes_and_neighbouring_crops_share_decoded_chunks():
    origin = Chunked(noise(16, 32, 32), "ZYX", (8, 8, 8))
    pages = origin.pages(None, True)
    for window in windows(pages[0].stack, 20):
        origin.box(pages[5:10], tuple(slice(s.start, s.start + 9) for s in window), Decoding.LABELS)
    for page in pages:
        origin.pixels(page, Decoding.ON_WHITE)
    assert (origin.reads == 1).all()


def test_threads_and_a_forked_child_read_the_same_boxes(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "decoded", Cache(2000))
    stack = noise(5, ROWS, COLUMNS)
    tifffile.imwrite(tmp_path / "a.tif", stack, tile=(16, 16), compression="zlib")
    origin = pickle.loads(pickle.dumps(origins.File(tmp_path / "a.tif")))
    pages = origin.pages(None, True)

    def is_right(window):
        return (origin.box(pages, window, Decoding.ON_WHITE)[..., 0] == stack[:, *window]).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, windows(pages[0].stack, 40)))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        os._exit(not all(map(is_right, windows(pages[0].stack))))
    assert os.waitpid(child, 0)[1] == 0


def test_a_tile_that_was_cut_off_later_is_an_error(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(5, ROWS, COLUMNS), tile=(16, 16))
    pages = (origin := origins.File(path)).pages(None, True)
    os.truncate(path, 3000)
    with pytest.raises(FormatError, match="cut short"):
        origin.box(pages, (slice(40, 45), slice(60, 70)), Decoding.ON_WHITE)


def test_a_plane_over_the_limit_gives_boxes_but_is_not_read_whole(tmp_path):
    tile, side = imagecodecs.zlib_encode(np.full((1024, 1024), 7, np.uint8)), 50_000
    options = {"dtype": "B", "tile": (1024, 1024), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", iter([tile] * 49**2), shape=(side, side), **options)
    images = nk.get_images(tmp_path / "a.tif", "L")
    origin, page = images.entries[0].origin, images.page_of(images.entries[0])
    tracemalloc.start()
    box = origin.box([page], (slice(49_000, side), slice(30_000, 31_000)), Decoding.ON_WHITE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (box.shape, box.min(), box.max()) == ((1, 1000, 1000, 1), 7, 7)
    assert peak < 20e6
    with pytest.raises(ValueError, match=r"over the limit of 200 megapixels.* read whole"):
        images[0]


def test_one_giant_compressed_strip_is_refused():
    strip, side = imagecodecs.zstd_encode(bytes(1000)), 15_000
    options = {"dtype": "B", "rowsperstrip": side, "compression": "zstd"}
    with pytest.raises(ValueError, match=r"pieces of 15000×15000.*tiled TIFF"):
        nk.get_images(tiff(iter([strip]), shape=(side, side), **options).data)


@pytest.mark.parametrize(
    ("shape", "message"), [((10**7, 10**7), "million megapixels"), ((10**9, 8, 8), "for one file")]
)
def test_an_absurd_size_is_refused_at_once(shape, message):
    origin = origins.Origin()
    origin.series = [Series.of_boxes(shape, "ZYX"[-len(shape) :], np.dtype("B"), None)]
    with pytest.raises(ValueError, match=message):
        origin.pages(None, True)


def test_a_mask_in_one_strip_of_bits_may_be_over_the_limit(monkeypatch):
    monkeypatch.setattr(origins, "MOST_PIXELS", 1000)
    origin = tiff(mask := noise(ROWS, COLUMNS) > 99)
    box = origin.box(origin.pages(None, True), np.s_[3:9, 13:69], Decoding.LABELS)
    np.testing.assert_array_equal(box[0, ..., 0], mask[3:9, 13:69])


def test_a_large_memory_map_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "COPIED_BYTES", 1000)
    np.save(tmp_path / "a.npy", array := noise(ROWS, COLUMNS))
    for mode in "r", "r+":
        images = nk.get_images(mapped := np.load(tmp_path / "a.npy", mode), "L")
        assert np.shares_memory(images.entries[0].origin.array, mapped) == (mode == "r")
        np.testing.assert_array_equal(images.stored_pixels(0)[..., 0], array)

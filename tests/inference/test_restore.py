"""Results keep what their input had. tifffile, mrcfile and Pillow read them back."""

import io
import tracemalloc
from pathlib import Path

import imagecodecs
import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.images import chunks
from nbkit.images.writing import pieces
from tests.support import small
from tests.support.files import counts, enlarging, identity, linear, untrained, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

IMAGEJ = {"unit": "um", "spacing": 0.5, "finterval": 2.0, "Info": "née 2020", "xorigin": 3.0}
OME = {"PhysicalSizeX": 0.3, "PhysicalSizeY": 0.4, "PhysicalSizeZ": 2.0, "Name": "a & <b>"}
STAINS = {"Channel": {"Name": ["DAPI", "λ 488"]}}
GREY = {"photometric": "minisblack"}
TIFFS = {
    "plain": ((20, 24), {"metadata": None, "description": "a note", "resolution": (300, 150)}),
    "pages": ((5, 20, 24), {"metadata": None, "compression": "lzw", "predictor": True}),
    "shaped": ((2, 5, 20, 24), {"metadata": {"axes": "TZYX", "dose": 3}, "byteorder": ">"}),
    "unnamed": ((2, 5, 20, 24), {"compression": "zstd"}),
    "last": ((20, 24, 5), {**GREY, "planarconfig": "contig", "metadata": {"axes": "YXC"}}),
    "bands": ((5, 20, 24), {**GREY, "planarconfig": "separate", "compression": "packbits"}),
    "three": ((3, 20, 24), {"photometric": "rgb", "planarconfig": "separate"}),
    "four": ((4, 20, 24), {"photometric": "rgb", "planarconfig": "separate"}),
    "inverted": ((20, 24), {"photometric": "miniswhite"}),
    "turned": ((20, 24), {"extratags": [(274, "H", 1, 6, False)], "resolution": (2, 3)}),
    "imagej": (
        (2, 3, 2, 20, 24),
        {
            "imagej": True,
            "resolution": (10, 10),
            "metadata": {"axes": "TZCYX", "Labels": list("abcdefghijkl"), **IMAGEJ},
        },
    ),
    "imagej in one piece": ((5, 20, 24), {"imagej": True, "truncate": True}),
    "ome": ((3, 2, 20, 24), {"ome": True, "metadata": {"axes": "ZCYX", **OME, **STAINS}}),
    "ome by channel": (
        (2, 2, 5, 20, 24),
        {"ome": True, "compression": "zlib", "metadata": {"axes": "TCZYX", **OME, **STAINS}},
    ),
}


def summary(path):
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        return {
            "series": [(s.axes, s.shape, s.dtype, s.kind) for s in tiff.series],
            "resolution": (page.resolution, page.resolutionunit),
            "storage": (page.compression, page.predictor, page.photometric, page.extrasamples),
            "description": page.description if not tiff.is_shaped else tiff.shaped_metadata,
            "imagej": tiff.imagej_metadata,
            "geo": tiff.geotiff_metadata,
            "orientation": page.tags.valueof(274),
        }


def ome_pixels(path):
    with tifffile.TiffFile(path) as tiff:
        return tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_comes_back_as_it_went_in(kind):
    shape, options = TIFFS[kind]
    write("a.tif", values := counts(*shape), **options)
    assert identity().restore("a.tif", "out").written == ["a.tif"]
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), values)
    assert summary("out/a.tif") == summary("a.tif")
    assert Path("out/a.tif").stat().st_size < 1.2 * Path("a.tif").stat().st_size


@pytest.mark.parametrize("kind", TIFFS)
def test_enlarging_keeps_the_axes_and_divides_the_pixel_size(kind):
    shape, options = TIFFS[kind]
    write("a.tif", values := counts(*shape), **options)
    enlarging().restore("a.tif", "out")
    old, new = summary("a.tif"), summary("out/a.tif")
    axes = old["series"][0][0]
    expected = values.repeat(2, axes.index("Y")).repeat(2, axes.index("X"))
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), expected)
    assert new["series"][0][::3] == old["series"][0][::3]
    factor = 2 if "resolution" in options else 1
    assert new["resolution"][0] == tuple(factor * value for value in old["resolution"][0])
    if kind == "imagej":
        assert new["imagej"] == old["imagej"] | {"xorigin": 6.0}
    if kind.startswith("ome"):
        changes = {"SizeX": 48, "SizeY": 40, "PhysicalSizeX": 0.15, "PhysicalSizeY": 0.2}
        assert ome_pixels("out/a.tif") == ome_pixels("a.tif") | changes


@pytest.mark.parametrize("kind", ["imagej", "ome", "ome by channel"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_other_channels_than_the_inputs_keep_the_calibration(kind, outputs):
    shape, options = TIFFS[kind]
    write("a.tif", values := counts(*shape), **options)
    images = nk.get_images("a.tif", "auto")
    targets = nk.get_images(counts(len(images), 20, 24, outputs), "auto", axes="ZYXC")
    mixer = linear(np.ones((outputs, 2)))
    untrained(images.with_targets(targets), mixer, normalize=(0, 1)).restore("a.tif", "out")
    axes = options["metadata"]["axes"]
    expected, others = values.sum(axes.index("C")), axes.replace("C", "")
    with tifffile.TiffFile("out/a.tif") as tiff:
        assert tiff.series[0].axes == (others if outputs == 1 else f"{others[:-2]}CYX")
        result = tiff.asarray()
        np.testing.assert_array_equal(result if outputs == 1 else result[..., 2, :, :], expected)
        if kind == "imagej":
            assert IMAGEJ.items() <= tiff.imagej_metadata.items()
            assert "Labels" not in tiff.imagej_metadata
        else:
            assert ome_pixels("out/a.tif")["PhysicalSizeY"] == 0.4


@pytest.mark.parametrize("gain", [1, 15])
def test_a_calibration_of_the_values_goes_if_the_targets_had_other_units(gain):
    values = counts(20, 24)
    write("in/ij.tif", values, imagej=True, metadata={"unit": "um", "max": 4000, "vunit": "HU"})
    write("in/ome.tif", values, ome=True, metadata={"SignificantBits": 12})
    pairs = nk.get_images([values], "L").with_targets(nk.get_images([gain * values], "L"))
    untrained(pairs, normalize=True).restore("in", "out")
    kept = {"unit", "max", "vunit"} & set(summary("out/ij.tif")["imagej"])
    assert kept == ({"unit", "max", "vunit"} if gain == 1 else {"unit"})
    assert ome_pixels("out/ome.tif")["SignificantBits"] == (12 if gain == 1 else 16)


def test_ome_in_one_file_for_each_channel_is_still_a_set_when_enlarged():
    parts = "".join(
        f'<TiffData FirstC="{c}" PlaneCount="2"><UUID FileName="{c}.tif">urn:{c}</UUID></TiffData>'
        for c in range(2)
    )
    values = counts(2, 2, 20, 24)
    for c in range(2):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:{c}"><Image><Pixels DimensionOrder="XYZCT" '
            'Type="uint16" SizeX="24" SizeY="20" SizeZ="2" SizeC="2" SizeT="1" '
            f'PhysicalSizeX="0.5">{parts}</Pixels></Image></OME>'
        )
        write(f"in/{c}.tif", values[c], description=xml, metadata=None)
    enlarging().restore("in", "out")
    np.testing.assert_array_equal(tifffile.imread("out/0.tif"), values.repeat(2, 2).repeat(2, 3))
    assert ome_pixels("out/1.tif")["PhysicalSizeX"] == 0.25


def test_further_tags_are_kept():
    tags = [(286, "2I", 1, (5, 2)), (700, "B", 4, b"<x/>"), (315, "s", 0, "the lab")]
    write("a.tif", counts(20, 24), datetime="2020:01:02 03:04:05", extratags=tags)
    identity().restore("a.tif", "out")
    with tifffile.TiffFile("out/a.tif") as tiff:
        found = [tiff.pages[0].tags[code].value for code in (286, 700, 315, 306)]
    assert found == [(5, 2), b"<x/>", "the lab", "2020:01:02 03:04:05"]


def test_ome_with_several_images_of_another_type_and_with_planes_out_of_order():
    first, second = counts(2, 20, 24), counts(16, 18)
    with tifffile.TiffWriter("a.tif", ome=True) as writer:
        writer.write(first, metadata={"axes": "ZYX", **OME})
        writer.write(second, metadata={"axes": "YX"})
    swapped = '<TiffData IFD="1" FirstZ="0" PlaneCount="1"/><TiffData IFD="0" FirstZ="1" '
    xml = tifffile.tiffcomment("a.tif").replace(
        '<TiffData IFD="0" PlaneCount="2"', swapped + 'PlaneCount="1"'
    )
    tifffile.tiffcomment("a.tif", xml.encode())
    np.testing.assert_array_equal(tifffile.imread("a.tif"), first[::-1])
    pairs = nk.get_images([second], "L").with_targets(nk.get_images([second.astype("f")], "L"))
    for folder, model in ("same", identity()), ("float", untrained(pairs, normalize=True)):
        model.restore("a.tif", folder)
        with tifffile.TiffFile(f"{folder}/a.tif") as tiff:
            assert [series.kind for series in tiff.series] == ["ome", "ome"]
            assert tiff.series[1].dtype == {"same": "u2", "float": "f4"}[folder]
            np.testing.assert_allclose(tiff.asarray(series=0), first[::-1], atol=0.01)
            np.testing.assert_allclose(tiff.asarray(series=1), second, atol=0.01)


@pytest.mark.parametrize("raster_type", [1, 2])
@pytest.mark.parametrize("by_matrix", [False, True])
def test_a_geotiff_stays_in_its_place_on_the_earth(raster_type, by_matrix):
    keys = (1, 1, 0, 2, 1024, 0, 1, 1, 1025, 0, 1, raster_type)
    place = [(33550, "d", 3, (30, 20, 0)), (33922, "d", 6, (2, 1, 0, 5e5, 4e6, 0))]
    if by_matrix:
        place = [(34264, "d", 16, (30, 4, 0, 5e5, 3, -20, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1))]
    write("a.tif", counts(20, 24), extratags=[(34735, "H", 12, keys), *place])

    def corner(path, across, down):
        """Where a corner of the pixel grid is, by the GeoTIFF standard."""
        geo, at = summary(path)["geo"], np.array([across, down]) - 0.5 * (raster_type == 2)
        if by_matrix:
            return (np.array(geo["ModelTransformation"]) @ [*at, 0, 1])[:2]
        tie, size = np.array(geo["ModelTiepoint"]), geo["ModelPixelScale"]
        return tie[3:5] + (at - tie[:2]) * [size[0], -size[1]]

    identity().restore("a.tif", "same"), enlarging(factor=3).restore("a.tif", "large")
    nk.Conv(1, 5, padding=0).build((8, 8, 1)).restore("a.tif", "cut")
    assert summary("same/a.tif") == summary("a.tif")
    for across, down in (2, 2), (22, 18):
        expected = corner("a.tif", across, down)
        np.testing.assert_allclose(corner("large/a.tif", 3 * across, 3 * down), expected, 1e-12)
        np.testing.assert_allclose(corner("cut/a.tif", across - 2, down - 2), expected, 1e-12)


def test_lossy_and_one_bit_tiffs_become_lossless_and_stay_small():
    picture = small.pictures(1, 64, 64)[0]
    write("in/jpeg.tif", picture, compression="jpeg")
    Image.fromarray(picture[..., 0] > 127).save("in/fax.tif", compression="group4")
    Image.fromarray(picture).quantize(4).save("in/palette.tif")
    identity(3).restore("in", "out")
    for name in "jpeg", "fax", "palette":
        old, new = (np.asarray(Image.open(f"{f}/{name}.tif").convert("RGB")) for f in ("in", "out"))
        np.testing.assert_allclose(new, old, atol=3 * (name == "jpeg"))
        assert summary(f"out/{name}.tif")["storage"][0] == tifffile.COMPRESSION.ADOBE_DEFLATE
    assert tifffile.imread("out/fax.tif").dtype == bool


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "gif", "bmp"])
def test_transparency_is_kept_with_the_colours_under_it(suffix):
    rgba = counts(8, 9, 4, low=0, high=256, dtype="u1")
    if suffix == "gif":
        rgba[..., 3] = 255
        image = Image.fromarray(rgba[..., :3]).quantize()
        image.save("a.gif", transparency=3)
    elif suffix == "bmp":
        Path("a.bmp").write_bytes(imagecodecs.bmp_encode(rgba))
    else:
        Image.fromarray(rgba).save(f"a.{suffix}", lossless=True, exact=True)
    assert identity(3).restore(f"a.{suffix}", "out").written == [f"a.{suffix}"]
    old, new = (np.asarray(Image.open(f"{f}/a.{suffix}").convert("RGBA")) for f in (".", "out"))
    assert old[..., 3].min() < 255
    shown = old[..., 3:] > 0 if suffix == "gif" else 1
    np.testing.assert_array_equal(new * shown, old * shown)
    enlarging(3).restore(f"a.{suffix}", "large")
    opacity = np.asarray(Image.open(f"large/a.{suffix}").convert("RGBA"))[..., 3]
    assert opacity.shape == (16, 18)
    assert opacity.mean() == pytest.approx(old[..., 3].mean(), abs=3)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif"])
def test_grey_stays_grey_and_dpi_follows_the_scale(suffix):
    Image.fromarray(small.pictures(1)[0][..., 0]).save(f"a.{suffix}", dpi=(300, 150))
    for factor in 1, 2:
        enlarging(3, factor).restore(f"a.{suffix}", f"{factor}")
        result = Image.open(f"{factor}/a.{suffix}")
        assert result.mode == "L"
        np.testing.assert_allclose(
            np.float64(result.info["dpi"]), (300 * factor, 150 * factor), 1e-3
        )


def test_a_model_that_learnt_to_add_colour_gives_colour():
    colour = small.pictures(1)[0]
    write("x/a.png", colour[..., 0]), write("y/a.png", colour)
    by_pairs = untrained(nk.get_pairs("x", "y"), identity(3))
    greying = untrained("y", identity(3), transform=lambda x, y, _: (x[..., [0, 0, 0]], y))
    for folder, run in ("pairs", by_pairs), ("transform", greying):
        run.restore("x", folder)
        assert Image.open(f"{folder}/a.png").mode == "RGB"


def test_sixteen_bit_png_with_opacity_and_twelve_bit_jpeg_keep_their_depth():
    Path("in").mkdir()
    Path("in/a.png").write_bytes(imagecodecs.png_encode(values := counts(8, 9, 2, high=65536)))
    deep = small.pictures(1)[0].astype("u2") * 16
    Path("in/a.jpg").write_bytes(
        imagecodecs.jpeg8_encode(deep, 100, bitspersample=12, subsampling="444")
    )
    identity(3).restore("in", "out")
    np.testing.assert_array_equal(imagecodecs.png_decode(Path("out/a.png").read_bytes()), values)
    np.testing.assert_allclose(
        imagecodecs.jpeg8_decode(Path("out/a.jpg").read_bytes()), deep, atol=40
    )


def test_class_numbers_are_never_written_in_a_lossy_format():
    picture = small.pictures(1)[0]
    pairs = nk.get_images([picture]).with_targets(nk.get_images([picture.argmax(2)], "labels"))
    run = untrained(pairs, identity(3), "cross_entropy")
    assert run.restore(write("a.jpg", picture), "out").written == ["a.jpg.png"]
    np.testing.assert_array_equal(Image.open("out/a.jpg.png"), np.argmax(Image.open("a.jpg"), 2))


@pytest.mark.parametrize("axes", ["ZYX", "CYX", "YXZ", "XZY", "CZYX", "ZYXC"])
@pytest.mark.parametrize("suffix", ["npy", "tif"])
def test_stated_axes_keep_their_order(axes, suffix):
    values = counts(*[{"Z": 5, "C": 2, "Y": 6, "X": 7}[axis] for axis in axes])
    write(f"a.{suffix}", values, **GREY if suffix == "tif" else {})
    enlarging().restore(f"a.{suffix}", "out", axes=axes)
    result = np.load("out/a.npy") if suffix == "npy" else tifffile.imread("out/a.tif")
    expected = values.repeat(2, axes.index("Y")).repeat(2, axes.index("X"))
    np.testing.assert_array_equal(result, expected)
    assert suffix == "npy" or summary("out/a.tif")["series"][0][0] == axes


def test_the_training_axes_hold_for_files_of_the_same_kind():
    write("in/a.npy", values := counts(6, 20, 24, high=65536))
    with pytest.warns(UserWarning, match=r"a\.npy .*axes='ZYX' for slices"):
        assert list(identity().restore("in", "out").failed) == ["a.npy"]
    untrained(nk.get_images("in", "L", axes="ZYX")).restore("in", "out")
    np.testing.assert_array_equal(np.load("out/a.npy"), values)


def test_measured_channels_that_do_not_fit_the_model_are_refused_or_pointed_out():
    write("five.tif", counts(5, 20, 24), **TIFFS["bands"][1])
    write("four.tif", counts(4, 20, 24), **TIFFS["four"][1])
    with pytest.warns(UserWarning, match="has 5 channels.*model takes 3"):
        identity(3).restore("five.tif", "out")
    with pytest.warns(UserWarning, match=r"four\.tif is read as a picture.*axes="):
        identity(3).restore("four.tif", "out")
    assert identity().predict("five.tif").shape == (20, 24, 5)
    with pytest.raises(ValueError, match="predict takes one image, but got 4"):
        identity().predict("four.tif", axes="ZYX")


@pytest.mark.parametrize("dtype", ["<f4", ">i2"])
def test_mrc_keeps_its_headers_and_gets_new_statistics(dtype):
    with mrcfile.new("a.mrc", values := counts(4, 6, 7, dtype=dtype)) as file:
        file.voxel_size, file.header.origin.x, file.header.exttyp = (1.5, 1.5, 4), 9, b"SERI"
        file.set_extended_header(np.arange(40, dtype=np.uint8))
    enlarging().restore("a.mrc", "out")
    assert mrcfile.validate("out/a.mrc", io.StringIO())
    with mrcfile.open("out/a.mrc") as file:
        np.testing.assert_array_equal(file.data, values.repeat(2, 1).repeat(2, 2), strict=True)
        assert (file.voxel_size.item(), file.header.origin.x) == ((0.75, 0.75, 4), 9)
        assert file.extended_header.tobytes() == bytes(range(40))


def test_part_of_a_stack_keeps_the_pixel_size():
    shape, options = TIFFS["imagej"]
    write("a.tif", values := counts(*shape), **options)
    identity(2).restore(nk.get_images("a.tif", "auto")[1:4], "out")
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), values.reshape(6, 2, 20, 24)[1:4])
    assert summary("out/a.tif")["resolution"] == summary("a.tif")["resolution"]
    assert "spacing" not in summary("out/a.tif")["imagej"]


@pytest.mark.parametrize(
    ("name", "axes", "options"),
    [
        ("a.tif", "ZCYX", {"imagej": True}),
        ("a.tif", "CZYX", {"ome": True, "compression": "zstd"}),
        ("a.npy", "CZYX", {}),
    ],
)
def test_a_stack_is_never_in_memory_as_a_whole(monkeypatch, name, axes, options):
    monkeypatch.setattr(chunks.decoded, "budget", 2**20)
    monkeypatch.setattr(pieces, "MOST_VALUES", 2**17)
    values = counts(*[{"Z": 200, "C": 2}.get(axis, 128) for axis in axes])
    write(name, values, metadata={"axes": axes}, **options)
    model = identity(2)
    model.restore(counts(2, 128, 128), "first", axes="CYX")
    tracemalloc.start()
    model.restore(name, "out", axes=axes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    np.testing.assert_array_equal((tifffile.imread if options else np.load)(f"out/{name}"), values)


def test_a_failure_in_the_middle_of_a_stack_leaves_no_result():
    write("a.tif", counts(40, 20, 24), compression="zlib")
    with tifffile.TiffFile("a.tif") as tiff:
        offset = tiff.pages[23].dataoffsets[0]
    with open("a.tif", "r+b") as file:
        file.seek(offset)
        file.write(b"damage")
    with pytest.warns(UserWarning, match=r"Could not restore a\.tif"):
        identity().restore("a.tif", "out")
    assert [path.suffix for path in Path("out").iterdir()] == [".blocks"]


def test_restore_keeps_names_stacks_and_depths_clips_and_lists_failures(tmp_path, rng):
    source, out = tmp_path / "in", tmp_path / "in/out"
    (source / "sub é").mkdir(parents=True)
    arrays = {
        "eight.png": rng.integers(0, 256, (5, 6, 3)).astype(np.uint8),
        "sub é/deep.png": rng.integers(0, 65536, (5, 6, 3)).astype(np.uint16),
        "stack.tif": rng.integers(0, 65536, (4, 5, 6, 3)).astype(np.uint16),
        "signed.tif": rng.integers(-30000, 30000, (5, 6, 3)).astype(np.int16),
        "float.TIFF": rng.normal(0, 99, (5, 6, 3)).astype(np.float32),
    }
    for name, array in arrays.items():
        if name.endswith("png"):
            (source / name).write_bytes(imagecodecs.png_encode(array))
        else:
            tifffile.imwrite(source / name, array, photometric="rgb")
    (source / "cut.png").write_bytes((source / "eight.png").read_bytes()[:60])
    (source / "empty.jpg").touch()

    with pytest.warns(UserWarning, match="Could not restore"):
        report = identity(3, 2).restore(source, out)
    assert (sorted(report.written), sorted(report.failed)) == (
        sorted(arrays),
        ["cut.png", "empty.jpg"],
    )
    for name, array in arrays.items():
        result = (
            imagecodecs.png_decode((out / name).read_bytes())
            if name.endswith("png")
            else tifffile.imread(out / name)
        )
        limits = np.finfo(array.dtype) if array.dtype.kind == "f" else np.iinfo(array.dtype)
        assert result.dtype == array.dtype
        np.testing.assert_array_equal(result, (2.0 * array).clip(limits.min, limits.max))

    (out / "stack.tif").unlink()
    with pytest.warns(UserWarning, match="Could not restore"):
        again = identity(3, 2).restore(source, out)
    assert (again.written, len(again.skipped)) == (["stack.tif"], 4)
    with pytest.raises(ValueError, match="would overwrite the input"):
        identity(3).restore(source, source)

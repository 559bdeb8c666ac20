"""Zarr results keep what their input had. ngff-zarr validates them and reads them back."""

import shutil
import time
import tracemalloc
import zipfile
from pathlib import Path

import ngff_zarr
import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from skimage.measure import block_reduce

import nbkit as nk
from nbkit.images import writing
from nbkit.images.writing import datasets, ome_zarr, zarr_arrays
from tests.support import stores
from tests.support.files import counts, enlarging, identity, linear, untrained

pytestmark = pytest.mark.usefixtures("in_tmp_path")
STACK, PLANE = counts(2, 2, 3, 21, 36), counts(20, 36)


def restored(model, source, out="out", **options):
    report = model.restore(source, out, **options)
    assert not report.failed
    return report


@pytest.mark.parametrize("version", ["0.2", "0.4", "0.5"])
def test_an_image_comes_back_as_it_came(version):
    stores.image("a.ome.zarr", STACK, "tczyx", version, 3, ["DAPI", "λ"], chunks=(1, 1, 2, 8, 16))
    zarr.open_group("a.ome.zarr").attrs["operator"] = "A. N."
    assert restored(identity(2), "a.ome.zarr").written == ["a.ome.zarr"]
    result = stores.validated("out/a.ome.zarr", max(version, "0.4"))
    full, half, _ = result.images
    np.testing.assert_array_equal(full.data, STACK)
    means = block_reduce(STACK[..., :20, :], (1, 1, 1, 2, 2), np.mean)
    np.testing.assert_array_equal(half.data, np.rint(means))
    for level in "012":
        old, new = (zarr.open(f"{top}a.ome.zarr/{level}", mode="r") for top in ("", "out/"))
        assert (new.shape, new.compressors) == (old.shape, old.compressors)
        assert new.chunks == tuple(map(min, old.chunks, old.shape))
    channels = [(c.label, c.color, c.window.end) for c in result.metadata.omero.channels]
    assert channels == [("DAPI", "00FF00", 900), ("λ", "00FF00", 900)]
    assert result.root_attributes == {"operator": "A. N."}
    if version >= "0.4":
        assert (full.scale, half.scale["x"]) == (stores.STEPS, 1)
        assert (full.translation["x"], half.translation["x"]) == (10, 10.25)
        assert (full.axes_units["t"], full.axes_units["z"]) == ("second", "micrometer")


@pytest.mark.parametrize(("path", "version"), [("a.zarr", "0.6"), ("a.ozx", "0.5")])
def test_an_enlarged_image_covers_the_same_place(path, version):
    place = {"scale": {"z": 4, "y": 1, "x": 1}, "translation": {"z": 0, "y": 7, "x": 0}}
    image = ngff_zarr.to_ngff_image(counts(4, 20, 24), "zyx", **place)
    factors = [{"z": 2, "y": 2, "x": 2}]
    pyramid = ngff_zarr.to_multiscales(image, factors, ngff_zarr.Methods.DASK_BIN_SHRINK, chunks=8)
    ngff_zarr.to_ome_zarr(path, pyramid, version, chunks_per_shard=2)
    restored(enlarging(), path)
    full, half = ngff_zarr.from_ome_zarr(f"out/{path}", validate=True).images
    np.testing.assert_array_equal(full.data, np.kron(image.data.compute(), np.ones((1, 2, 2))))
    assert (full.scale["y"], full.translation["y"]) == (0.5, 6.75)
    assert (half.data.shape, half.scale) == ((2, 20, 24), {"z": 8, "y": 1, "x": 1})
    assert half.translation == {"z": 2, "y": 7, "x": 0}
    if path == "a.ozx":
        assert zipfile.ZipFile("out/a.ozx").namelist()[0] == "zarr.json"
        assert ngff_zarr.read_ozx_version("out/a.ozx") == version
    else:
        assert stores.validated(f"out/{path}", version)
        assert zarr.open(f"out/{path}/scale0/image").shards == (4, 16, 16)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_classes_are_a_label_image_and_probabilities_are_named_channels(version):
    values = STACK[0]
    stores.image("a.zarr", values, "czyx", version, names=["DAPI", "λ"])
    stores.labels("a.zarr", "cells", (values[0] > values[1]).astype("u1") * 9, "zyx", version)
    pairs = nk.get_pairs("a.zarr", "a.zarr/labels/cells", "auto", target_mode="labels")
    run = untrained(pairs, linear([[0, 1], [1, 0]]), "cross_entropy", classes=[0, 9])
    restored(run, "a.zarr")
    ngff_zarr.validate(stores.attributes("out/a.zarr"), version, "label")
    result = stores.validated("out/a.zarr", version)
    full, half = (np.asarray(level.data) for level in result.images)
    assert (full.shape, result.metadata.omero) == ((1, 3, 21, 36), None)
    assert np.mean(full[0] == (values[0] > values[1]) * 9) > 0.9
    np.testing.assert_array_equal(half, full[..., :20:2, ::2])
    restored(run, "a.zarr", "shares", probabilities=True)
    shares = stores.validated("shares/a.zarr", version)
    assert [channel.label for channel in shares.metadata.omero.channels] == ["0", "9"]
    np.testing.assert_array_equal(np.argmax(shares.images[0].data, 0) * 9, full[0])


def test_axes_in_another_order_come_back_in_the_standard_one():
    stores.image("a.zarr", STACK[0].T, "xyzc")
    restored(identity(2), "a.zarr")
    full, half = stores.validated("out/a.zarr", "0.5").images
    np.testing.assert_array_equal(full.data, STACK[0])
    assert (full.translation["x"], half.data.shape) == (10, (2, 3, 10, 18))


def test_channels_that_lack_what_the_schema_wants_are_completed():
    stores.image("a.zarr", STACK[0, :, 0], "cyx", "0.4", names="ab")
    sloppy = [{"label": 488}, {"color": "#ff00ff", "window": {"start": None, "end": 7}}]
    stores.edit("a.zarr/.zattrs", lambda own: own["omero"].update(channels=sloppy))
    restored(identity(2), "a.zarr")
    first, second = stores.validated("out/a.zarr", "0.4").metadata.omero.channels
    assert (first.label, first.window.end) == ("488", STACK[0, 0, 0].max())
    assert (second.color, second.window.end) == ("ff00ff", 7)


def test_a_model_without_padding_moves_the_first_voxel():
    stores.image("a.zarr", counts(9, 20, 24), "zyx")
    restored(nk.Conv(1, 3, padding=0).build((8, 8, 8, 1)), "a.zarr")
    full = stores.validated("out/a.zarr", "0.5").images[0]
    assert (full.data.shape, full.translation) == ((7, 18, 22), {"z": 2, "y": 0.5, "x": 10.5})


def test_new_channels_and_some_planes_make_valid_images():
    stores.image("a.zarr", counts(3, 20, 24), "tyx", names=["DAPI"])
    restored(linear([[1], [0.5]]), "a.zarr", "two")
    result = stores.validated("two/a.zarr", "0.5")
    assert (result.images[0].dims, result.metadata.omero) == (tuple("tcyx"), None)
    np.testing.assert_array_equal(result.images[0].data[:, 0], counts(3, 20, 24))
    restored(identity(), nk.get_images("a.zarr", "auto")[1:], "some")
    full = stores.validated("some/a.zarr", "0.5").images[0]
    np.testing.assert_array_equal(full.data, counts(3, 20, 24)[1:])
    restored(identity(), "a.zarr/1", "small")
    (level,) = stores.validated("small/a.zarr", "0.5").images
    assert (level.data.shape, level.scale["x"]) == ((3, 10, 12), 1)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize(("source", "count"), [("p.zarr", 3), ("p.zarr/A/1/1", 1)])
def test_a_plate_lists_the_wells_and_fields_that_it_has(version, source, count):
    fields = {"A/1/0": PLANE, "A/1/1": PLANE + 1, "B/2/0": PLANE + 2}
    stores.plate("p.zarr", fields, "yx", version)
    stores.labels("p.zarr/A/1/1", "cells", PLANE % 2, "yx", version)
    restored(identity(), source)
    ngff_zarr.validate(stores.attributes("out/p.zarr"), version, "plate")
    plate, found = ngff_zarr.from_hcs_zarr("out/p.zarr"), []
    for well in plate.metadata.wells:
        ngff_zarr.validate(stores.attributes(f"out/p.zarr/{well.path}"), version, "well")
        for field in plate.get_well(*well.path.split("/")).metadata.images:
            found.append(name := f"{well.path}/{field.path}")
            full = stores.validated(f"out/p.zarr/{name}", version).images[0]
            np.testing.assert_array_equal(full.data, fields[name])
    assert (len(found), plate.metadata.name) == (count, "screen")
    assert not list(Path("out").rglob("labels"))


def test_the_xml_of_bioformats2raw_stays_while_it_holds():
    stores.group("b.zarr", "0.5", **{"bioformats2raw.layout": 3})
    stores.group("b.zarr/OME", "0.5", series=["0", "1"])
    stores.image("b.zarr/0", PLANE, "yx"), stores.image("b.zarr/1", PLANE, "yx")
    xml = "OME/METADATA.ome.xml"
    Path("b.zarr", xml).write_text("<OME>" + '<Image><Pixels ID="a"/></Image>' * 2 + "</OME>")
    restored(identity(), "b.zarr", "same"), restored(enlarging(), "b.zarr", "large")
    assert Path("same/b.zarr", xml).read_bytes() == Path("b.zarr", xml).read_bytes()
    assert not Path("large/b.zarr", xml).exists()
    for group in "b.zarr", "b.zarr/OME":
        assert stores.attributes(f"large/{group}") == stores.attributes(group)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_opens_a_result_with_its_coordinates(zarr_format):
    values = counts(3, 20, 24, low=0, high=9, dtype=float)
    values[0, 0, 0] = np.nan
    places = {"time": np.arange(3).astype("M8[D]"), "y": np.arange(20) * 10, "x": np.arange(24.0)}
    data = xarray.Dataset({"rain": (("time", "y", "x"), values, {"units": "mm"})}, places)
    packing = {"dtype": "u2", "scale_factor": 0.5, "add_offset": -1.0, "_FillValue": 999}
    data.to_zarr("a.zarr", zarr_format=zarr_format, encoding={"rain": packing})
    restored(identity(), "a.zarr", "same"), restored(enlarging(), "a.zarr", "large")
    same, large = (
        xarray.open_zarr(f"{out}/a.zarr", consolidated=False) for out in ("same", "large")
    )
    xarray.testing.assert_identical(same, data)
    np.testing.assert_allclose(large.y, np.arange(40) * 5 - 2.5)
    np.testing.assert_array_equal(large.rain[:, ::2, ::2], values)
    np.testing.assert_array_equal(large.time, data.time)


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "compressors": numcodecs.GZip(3)},
        {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 2)},
        {"compressors": zarr.codecs.GzipCodec(level=3), "shards": (16, 32)},
        {"compressors": None},
    ],
)
def test_a_bare_array_keeps_its_compression_and_has_the_same_bytes_at_any_time(
    options, monkeypatch
):
    old = zarr.create_array("a.zarr", data=PLANE, chunks=(8, 16), **options)
    stores.zipped("a.zarr", "a.zarr.zip")
    restored(identity(), ["a.zarr", "a.zarr.zip"], "first")
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 1000)
        restored(identity(), ["a.zarr", "a.zarr.zip"], "second")
    first, second = (stores.contents(out) for out in ("first", "second"))
    assert [key for key in first if first[key] != second[key]] == [".nbkit-results.jsonl"]
    for new in (
        zarr.open("first/a.zarr"),
        zarr.open(zarr.storage.ZipStore("first/a.zarr.zip"), mode="r"),
    ):
        assert (new.compressors, new.chunks, new.shards) == (old.compressors, (8, 16), old.shards)
        np.testing.assert_array_equal(new[:], PLANE)


def test_a_lossy_filter_is_not_applied_to_the_result():
    lossy = {"zarr_format": 2, "filters": [numcodecs.BitRound(3)]}
    old = zarr.create_array("a.zarr", data=np.float32(PLANE / 4096), **lossy)
    restored(identity(gain=0.9), "a.zarr")
    np.testing.assert_allclose(zarr.open("out/a.zarr")[:], 0.9 * old[:], 1e-5)


def test_a_result_is_skipped_made_again_or_kept_as_a_file_is():
    stores.image("in/a.zarr", PLANE, "yx")
    assert restored(identity(), "in", "in/out").written == ["a.zarr"]
    shutil.copytree("in", "moved", copy_function=shutil.copy)
    assert restored(identity(), "moved", "moved/out").skipped == ["a.zarr"]
    assert nk.get_images("in", "auto").names == ["a.zarr"]
    zarr.open("in/a.zarr/0")[0, 0] = 5
    assert restored(identity(), "in", "in/out").written == ["a.zarr"]
    assert zarr.open("in/out/a.zarr/0")[0, 0] == 5
    stores.labels("in/out/a.zarr", "mine", PLANE, "yx")
    with pytest.warns(UserWarning, match="has been changed since restore wrote it"):
        identity(gain=0.5).restore("in", "in/out")
    with pytest.raises(ValueError, match="would overwrite the input"):
        identity().restore("in", "in")


@pytest.mark.slow
def test_a_pyramid_is_built_in_pieces(monkeypatch):
    values = counts(700, 900)
    stores.image("a.zarr", values, "yx", levels=3, chunks=(700, 900), shards=(700, 900))
    monkeypatch.setattr(zarr_arrays, "CHUNK_BYTES", 2**15)
    monkeypatch.setattr(zarr_arrays, "SHARD_BYTES", 2**16)
    monkeypatch.setattr(datasets, "PIECE_BYTES", 2**16)
    monkeypatch.setattr(ome_zarr, "_SHRUNK_VALUES", 2**15)
    images = nk.get_images("a.zarr", "auto")
    stack = images.page_of(images.entries[0]).stack
    result = writing.ResultStack(
        *(stack, stack.series.metadata(None), 1, *values.shape, 1, values.dtype),
        lambda _, window: values[None, *window, None],
    )
    tracemalloc.start()
    writing.write(Path("out.zarr"), "out.zarr", [result])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes
    for level in stores.validated("out.zarr", "0.5").images:
        np.testing.assert_array_equal(level.data, values)
        values = np.rint(block_reduce(values, 2, np.mean))


def test_no_result_is_put_inside_an_input():
    stores.image("a.zarr", PLANE, "yx")
    np.save("b.npy", PLANE)
    before = sorted(Path().rglob("*"))
    with pytest.raises(ValueError, match=r"labels is inside the input a\.zarr"):
        identity().restore("a.zarr", "a.zarr/labels")
    with pytest.raises(NotADirectoryError, match=r"b\.npy is a file"):
        identity().restore("b.npy", "b.npy/found")
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("shape", "axes", "after"),
    [
        ((5, 1, 1), "ZYX", (1, 1, 5)),
        ((1, 1, 5), "ZYX", (1, 1, 5)),
        ((1, 1, 5), "TYX", (5, 1, 1)),
        ((1, 1, 2), "CYX", (1, 2, 1)),
        ((1, 2, 1), "ZYX", (1, 1, 2)),
    ],
)
def test_axes_of_length_one_need_no_letter(shape, axes, after):
    values = counts(*shape, 20, 36)
    stores.image("a.zarr", values, "tczyx")
    restored(identity(), "a.zarr", axes=axes)
    result = stores.validated("out/a.zarr", "0.5").images[0]
    sides = dict(zip(result.dims, result.data.shape, strict=True))
    assert tuple(sides.get(axis, 1) for axis in "tcz") == after
    np.testing.assert_array_equal(np.squeeze(result.data), values.squeeze())

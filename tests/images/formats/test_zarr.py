"""Zarr and OME-Zarr are read as zarr, ngff-zarr and xarray wrote them, or refused with a reason."""

import io
import os
import pickle
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ngff_zarr
import numcodecs
import numpy as np
import pytest
import zarr

import nbkit as nk
from nbkit.images.formats.series import Decoding
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.stores import Folder
from tests.support import stores
from tests.support.files import counts

pytestmark = pytest.mark.usefixtures("in_tmp_path")
STACK, PLANE = counts(2, 3, 20, 36), counts(20, 36)


def stored(source, mode="native", **options):
    images = source if isinstance(source, nk.ImageSet) else nk.get_images(source, mode, **options)
    return np.stack([images.stored_pixels(index) for index in range(len(images))])


@pytest.mark.parametrize(
    ("path", "version", "shards"),
    [("a.ome.zarr", "0.4", None), ("a.zarr", "0.5", 2), ("a.ozx", "0.5", 2), ("a", "0.6", None)],
)
def test_what_ngff_zarr_writes(path, version, shards):
    units = dict.fromkeys("zyx", "nanometer")
    image = ngff_zarr.to_ngff_image(STACK, "czyx", {"z": 8, "y": 2, "x": 4}, axes_units=units)
    pyramid = ngff_zarr.to_multiscales(image, [2], ngff_zarr.Methods.DASK_BIN_SHRINK, chunks=16)
    pyramid.metadata.omero = ngff_zarr.compute_omero_from_ngff_image(image, labels=["DAPI", "λ"])
    ngff_zarr.to_ome_zarr(path, pyramid, version, chunks_per_shard=shards)
    images = nk.get_images(path, "auto")
    assert images.names == [f"{path}[{z}]" for z in range(3)]
    np.testing.assert_array_equal(stored(images), np.moveaxis(STACK, 0, -1))
    assert images.voxel_size(0) == VoxelSize(8, 2, 4, "nm")
    assert images.page_of(images.entries[0]).stack.channel_names == ("DAPI", "λ")


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3", "0.4-dev"])
def test_early_versions(version):
    stores.image("a.zarr", STACK[None], "tczyx", version)
    images = nk.get_images("a.zarr", "auto")
    np.testing.assert_array_equal(stored(images), np.moveaxis(STACK, 0, -1))
    assert (images.voxel_size(0) is None) == (version < "0.4")


def test_the_scale_of_all_levels_counts_and_a_level_can_be_named():
    stores.image("a.zarr", STACK[0], "zyx", "0.4")
    shared = {"coordinateTransformations": [{"type": "scale", "scale": [3, 10, 10]}]}
    stores.edit("a.zarr/.zattrs", lambda content: content["multiscales"][0].update(shared))
    assert nk.get_images("a.zarr", "auto").voxel_size(0) == VoxelSize(6, 5, 5, "µm")
    half = nk.get_images("a.zarr/1", "auto")
    assert half.voxel_size(0) == VoxelSize(6, 10, 10, "µm")
    np.testing.assert_array_equal(stored(half)[..., 0], STACK[0, :, 1::2, 1::2])


def test_axes_go_by_their_names_and_a_channel_without_a_window_keeps_its_place():
    stores.image("a.zarr", STACK.transpose(3, 2, 1, 0), "xyzc", "0.4", names=["a", "b"])
    stores.edit("a.zarr/.zattrs", lambda content: content["omero"]["channels"][0].pop("window"))
    images = nk.get_images("a.zarr", "auto")
    np.testing.assert_array_equal(stored(images), np.moveaxis(STACK, 0, -1))
    assert images.page_of(images.entries[0]).stack.channel_names == ("a", "b")


LAYOUTS = {
    "old, by columns": {"zarr_format": 2, "order": "F", "filters": [numcodecs.Delta("<u2")]},
    "blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "raw": {"compressors": None},
    "shards": {"shards": (2, 16, 16)},
    "index first": {
        "shards": {"shape": (2, 16, 16), "index_location": "start"},
        "compressors": zarr.codecs.BloscCodec(clevel=0),
    },
}


def plain(path, layout, values=STACK[0]):
    named = {"_ARRAY_DIMENSIONS": ["z", "y", "x"]}
    zarr.create_array(path, data=values, chunks=(1, 8, 8), attributes=named, **LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packing", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_box_is_that_of_the_array_from_any_thread(layout, packing, rng):
    plain(path := "a.zarr", layout)
    if packing is not None:
        stores.zipped("a.zarr", path := "a.zarr.zip", compression=packing)
    origin = pickle.loads(pickle.dumps(nk.get_images(path, "auto").entries[0].origin))
    ends = np.sort(rng.integers(0, STACK[0].shape, (6, 2, 3)), axis=1) + np.array([[0], [1]])
    boxes = [tuple(map(slice, *pair.tolist())) for pair in ends]
    with ThreadPoolExecutor(3) as pool:
        read = list(pool.map(lambda box: origin.series[0].read_box(None, box), boxes))
    for box, values in zip(boxes, read, strict=True):
        np.testing.assert_array_equal(values, STACK[0][box])


def test_a_crop_of_a_huge_plane_reads_only_its_chunks(monkeypatch):
    array = zarr.create_array("a.zarr", shape=(50_000, 50_000), dtype=">u2", chunks=(64, 64))
    array[40_000:40_020, 64:100] = PLANE
    images, keys, read = nk.get_images("a.zarr", "auto"), [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *given: keys.append(given[1]) or read(*given))
    entry, window = images.entries[0], (slice(40_000, 40_020), slice(64, 100))
    box = entry.origin.box([images.page_of(entry)], window, Decoding.ON_WHITE)
    np.testing.assert_array_equal(box[0, ..., 0], PLANE)
    assert keys == ["c/625/1"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_reads_what_its_parent_has_opened():
    plain("a.zarr", "shards")
    images = nk.get_images("a.zarr", "auto")
    images.stored_pixels(0)
    if (child := os.fork()) == 0:
        try:
            os._exit(int(not np.array_equal(images.stored_pixels(2)[..., 0], STACK[0, 2])))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_plate_gives_its_fields_by_name_and_tells_of_each_that_it_cannot():
    names = ["A/1/0", "A/1/1", "A/2/0", "A/10/0", "B/1/0", "B/2/0"]
    stores.plate("p.zarr", {name: PLANE + n for n, name in enumerate(names)}, "yx")
    stores.labels("p.zarr/A/2/0", "cells", PLANE % 3, "yx")
    images = nk.get_images("p.zarr", "auto")
    assert images.names == [f"p.zarr/{name}" for name in names]
    assert stored(images)[:, 0, 0, 0].tolist() == [PLANE[0, 0] + n for n in range(6)]
    assert nk.get_images("p.zarr/A/1", "auto").names == images.names[:2]
    assert nk.get_images("*.zarr/*/2", "auto").names == ["p.zarr/A/2/0", "p.zarr/B/2/0"]
    shutil.rmtree("p.zarr/B/2")
    Path("p.zarr/A/1/1/zarr.json").write_bytes(b"")
    with pytest.warns(UserWarning, match="Left out 2 images"):
        images = nk.get_images("p.zarr", "auto")
    assert len(images) == 4
    assert images.skipped == {
        "p.zarr/A/1/1": "its A/1/1/zarr.json is empty",
        "p.zarr/B/2": "it is listed in its plate, but has no images",
    }


def test_the_series_of_bioformats2raw_with_what_only_its_xml_says():
    stores.group("b.zarr", "0.2", **{"bioformats2raw.layout": 3})
    for number in range(3):
        stores.image(f"b.zarr/{number}", STACK[None, :, :1] + number, "tczyx", "0.2")
    stores.edit("b.zarr/2/.zattrs", lambda own: own["multiscales"][0].update(name="macro image"))
    pixels = '<Image><Pixels PhysicalSizeX="{0}" PhysicalSizeY="{0}">{1}</Pixels></Image>'
    channels = '<Channel Name="a"/><Channel Name="b"/>'
    Path("b.zarr/OME").mkdir()
    xml = "".join(pixels.format(size, channels) for size in (1, 3, 9))
    Path("b.zarr/OME/METADATA.ome.xml").write_text(f"<OME>{xml}</OME>")
    images = nk.get_images("b.zarr", "auto")
    assert images.names == ["b.zarr/0", "b.zarr/1"]
    assert images.voxel_size(1) == VoxelSize(None, 3, 3, "µm")
    assert images.page_of(images.entries[1]).stack.channel_names == ("a", "b")


@pytest.mark.parametrize("axes", ["zyx", "czyx", "tczyx"])
@pytest.mark.parametrize(
    "sources", [("a.zarr", "a.zarr/labels/nuclei"), (".", "*.zarr/labels"), ("*", "*/labels/*")]
)
def test_labels_are_no_images_and_pair_whatever_single_axes_they_have(axes, sources):
    stores.image("a.zarr", STACK[None], "tczyx")
    stores.labels("a.zarr", "nuclei", np.array(STACK[0] % 5, ndmin=len(axes)), axes)
    pairs = nk.get_pairs(*sources, "auto", target_mode="labels")
    assert len(pairs) == 3
    np.testing.assert_array_equal(stored(pairs.targets)[..., 0], STACK[0] % 5)


def test_the_labels_of_a_plate_pair_with_their_own_fields():
    names = ["A/1/0", "A/1/1", "B/1/0"]
    stores.plate("p.zarr", {name: np.full((20, 20), n, "u1") for n, name in enumerate(names)}, "yx")
    for number, name in enumerate(names):
        stores.labels(f"p.zarr/{name}", "cells", np.full((20, 20), number, "u1"), "yx")
    pairs = nk.get_pairs("p.zarr", "p.zarr/*/*/*/labels/cells", "auto", target_mode="labels")
    assert stored(pairs)[:, 0, 0, 0].tolist() == stored(pairs.targets)[:, 0, 0, 0].tolist()
    assert len(pairs) == 3


def test_coarser_labels_pair_only_with_their_level_and_flat_ones_with_no_stack():
    stores.image("a.zarr", STACK[0], "zyx")
    stores.labels("a.zarr", "coarse", STACK[0, :, 1::2, 1::2], "zyx")
    stores.labels("a.zarr", "flat", PLANE, "yx")
    with pytest.raises(
        ValueError, match=r"should be 20×36, but a.zarr/labels/coarse\[0\] is 10×18"
    ):
        nk.get_pairs("a.zarr", "a.zarr/labels/coarse", "auto")
    with pytest.raises(ValueError, match="There is no target"):
        nk.get_pairs("a.zarr", "a.zarr/labels/flat", "auto")
    pairs = nk.get_pairs("a.zarr/1", "a.zarr/labels/coarse", "auto")
    np.testing.assert_array_equal(stored(pairs), stored(pairs.targets))


def test_raw_beside_label_must_be_chosen_and_then_pairs():
    for name in "ab":
        root = zarr.create_group(f"{name}.zarr")
        root.create_array("raw", data=STACK, dimension_names=["channel", "z", "y", "x"])
        root.create_array("label", data=STACK[0] % 2, dimension_names=["z", "y", "x"])
        root.create_array("spots", data=np.arange(5))
    with pytest.raises(ValueError, match=r"it holds label .*, raw .*: say which to use"):
        nk.get_images("a.zarr", "auto")
    pairs = nk.get_pairs("*.zarr/raw", "*.zarr/label", "auto", target_mode="labels")
    assert pairs.targets.names[3] == "b.zarr/label[0]"
    np.testing.assert_array_equal(stored(pairs)[3:], np.moveaxis(STACK, 0, -1))


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("in", ["a.zarr", "c.zarr.zip", "d.ozx", "deep/b"]),
        ("in/*", ["a.zarr", "c.zarr.zip", "d.ozx"]),
        ("in/**/*", ["a.zarr", "c.zarr.zip", "d.ozx", "deep/b"]),
        ("in/*/*", ["deep/b"]),
        ("in/a.zarr/**", ["a.zarr"]),
        ("in/deep/b/zarr.json", ["b"]),
        ("all.zip", ["a.zarr", "deep/b"]),
    ],
)
def test_a_store_is_listed_once_wherever_a_file_can_be(source, names):
    stores.image("in/a.zarr", PLANE, "yx", "0.4"), stores.image("in/deep/b", PLANE, "yx")
    stores.zipped("in", "all.zip")
    stores.zipped("in/a.zarr", "in/c.zarr.zip", "c.zarr/"), stores.zipped("in/deep/b", "in/d.ozx")
    images = nk.get_images(source, "auto")
    assert images.names == names
    assert (stored(images)[..., 0] == PLANE).all()


def test_a_zipped_store_can_be_uploaded():
    stores.zipped(stores.image("a.zarr", PLANE, "yx"), "a.ozx")
    data = Path("a.ozx").read_bytes()
    assert (stored([data, io.BytesIO(data)])[..., 0] == PLANE).all()
    Path("a.ozx").write_bytes(data[:-200])
    with pytest.raises(ValueError, match=r"a.ozx \(it is damaged"):
        nk.get_images("a.ozx")


def test_a_missing_chunk_is_the_fill_value_but_a_missing_store_is_not():
    zarr.create_array("a.zarr", data=PLANE, chunks=(8, 8), fill_value=7)
    Path("a.zarr/c/0/0").unlink()
    assert (stored("a.zarr")[0, :8, :8] == 7).all()
    Path("a.zarr/c/0/0").symlink_to("not fetched")
    with pytest.raises(OSError, match="broken link"):
        stored("a.zarr")
    images = nk.get_images("a.zarr", "auto")
    Path("a.zarr").rename("away")
    with pytest.raises(OSError, match="cannot be read now"):
        images[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("share", [0, 0.1, 0.6, 0.99])
def test_a_cut_chunk_is_never_taken_for_pixels(layout, share):
    plain("a.zarr", layout, counts(2, 16, 16, high=2**16))
    chunk = Path("a.zarr", "0.0.0" if "zarr_format" in LAYOUTS[layout] else "c/0/0/0")
    chunk.write_bytes((data := chunk.read_bytes())[: int(share * len(data))])
    with pytest.raises(ValueError, match=r"cut short|damaged"):
        stored("a.zarr")


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        (".zattrs", b"", r"its \.zattrs is empty"),
        (".zattrs", b'{"multiscales": [{"datase', r"its \.zattrs is damaged"),
        (".zattrs", b'{"multiscales": []}', "its metadata is damaged"),
        (".zattrs", b'{"multiscales": [{"version": "7", "datasets": []}]}', "it is OME-Zarr 7"),
        ("0/.zarray", b"[1]", r"its 0/\.zarray is damaged"),
        ("0/.zarray", b'{"shape": 3}', "its metadata is damaged"),
        ("0/.zarray", None, "its full-size array '0' is missing"),
    ],
)
def test_broken_metadata(key, content, message):
    path = stores.image("a.zarr", PLANE, "yx", "0.4") / key
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"a.zarr \({message}"):
        nk.get_images("a.zarr", "auto")


def test_foreign_folders():
    for path in stores.image("in/bare.zarr", PLANE, "yx", "0.4").rglob(".z*"):
        path.unlink()
    Path("in/empty.zarr").mkdir(), Path("in/other.n5").mkdir()
    Path("in/other.n5/attributes.json").write_text("{}")
    zarr.create_array("in/table.zarr", data=np.arange(9))
    stores.image("in/good.zarr", PLANE, "yx")
    with pytest.warns(UserWarning, match="Left out 4"):
        skipped = nk.get_images("in", "auto").skipped
    assert skipped["bare.zarr"] == skipped["empty.zarr"]
    assert "hidden files" in skipped["bare.zarr"]
    assert "N5" in skipped["other.n5"]
    assert "no array of numbers" in skipped["table.zarr"]


@pytest.mark.parametrize("path", ["../b.zarr/0", "{}/b.zarr/0", "0/../../b.zarr/0", "file://{}/b"])
def test_no_path_leads_out_of_a_store(path):
    stores.image("a.zarr", PLANE, "yx", "0.4"), stores.image("b.zarr", PLANE, "yx", "0.4")
    outside = {"path": path.format(os.getcwd())}
    stores.edit("a.zarr/.zattrs", lambda own: own["multiscales"][0]["datasets"][0].update(outside))
    with pytest.raises(ValueError, match="its pixels are said to be outside it"):
        nk.get_images("a.zarr", "auto")


def test_a_url_is_no_source():
    with pytest.raises(ValueError, match=r"file://data/a\.zarr\?v=1 is a URL"):
        nk.get_images("file://data/a.zarr?v=1")


@pytest.mark.parametrize(
    "change", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}]
)
def test_nothing_is_unpickled(change):
    zarr.create_array("a.zarr", data=PLANE, zarr_format=2, compressors=None)
    stores.edit("a.zarr/.zarray", lambda content: content.update(change))
    Path("a.zarr/0.0").write_bytes(pickle.dumps(PLANE))
    with pytest.raises(ValueError, match="does not run its codec 'pickle'"):
        nk.get_images("a.zarr", "auto")


@pytest.mark.parametrize("module", ["zarr", "ngff_zarr"])
def test_without_the_extra(module, monkeypatch):
    stores.image("a.zarr", PLANE, "yx", levels=4)  # No other test has had this pyramid.
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=r"a.zarr \(.*pip install '.\[formats\]'"):
        nk.get_images("a.zarr", "auto")

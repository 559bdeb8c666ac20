"""HDF5 files that h5py wrote are read as it reads them, and results open in it."""

import io
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.images import origins
from nbkit.images.formats.series import Decoding
from nbkit.images.writing import datasets
from tests.support.files import counts, enlarging, identity, linear, untrained
from tests.support.hdf5 import save

pytestmark = pytest.mark.usefixtures("in_tmp_path")
VOLUME = counts(5, 20, 30)


def stored(images):
    return np.stack([images.stored_pixels(i) for i in range(len(images))])


def axistags(axes, resolution=0):
    tags = [{"key": key, "typeFlags": 2, "resolution": resolution} for key in axes]
    return json.dumps({"axes": tags})


def why_not(source, **options):
    with pytest.raises(ValueError, match="No images") as raised:
        nk.get_images(source, "auto", **options)
    return str(raised.value)


@pytest.mark.parametrize("dtype", ["u1", ">u2", "<i2", ">f4", "f2", "f8", "?", "u8"])
@pytest.mark.parametrize("options", [{}, {"chunks": (2, 7, 9), "compression": "lzf"}])
def test_every_type_is_read_and_written_back(dtype, options):
    values = (VOLUME % (2 if dtype == "?" else 200)).astype(dtype)
    save("a.h5", {"raw": values}, axes="zyx", **options)
    np.testing.assert_array_equal(stored(nk.get_images("a.h5", "auto"))[..., 0], values)
    identity().restore("a.h5", "out")
    with h5py.File("out/a.h5") as file:
        np.testing.assert_allclose(file["raw"][:], values * (255 if dtype == "?" else 1), atol=1e-3)
        assert file["raw"].dtype.name == values.dtype.name.replace("bool", "uint8")
        assert file["raw"].chunks == options.get("chunks")
        assert file["raw"].compression == options.get("compression")


@pytest.mark.parametrize(
    "attributes",
    [
        {"axistags": axistags("xczy")},
        {"axes": "XCZY"},
        {"axes": np.bytes_("x,c,z,y")},
        {"DIMENSION_LABELS": ["width", "channel", "depth", "height"]},
        {"dimension_names": np.array([b"x", b"c", b"z", b"y"])},
    ],
)
def test_axes_come_from_the_attributes(attributes):
    values = counts(5, 20, 30, 2)
    save("a.h5", {"data": values.transpose(2, 3, 0, 1)}, **attributes, channel_names=["a", "b"])
    images = nk.get_images("a.h5", "auto")
    np.testing.assert_array_equal(stored(images), values)
    assert images.volumes() == [[0, 1, 2, 3, 4]]
    assert images.page_of(images.entries[0]).stack.channel_names == ("a", "b")


@pytest.mark.parametrize("attributes", [{}, {"axes": "yx"}, {"axistags": "{"}, {"axes": 3}])
def test_unnamed_axes_are_as_for_npy(attributes):
    save("a.h5", {"raw": VOLUME}, **attributes)
    assert "axes='ZYX' for slices" in why_not("a.h5")
    np.testing.assert_array_equal(stored(nk.get_images("a.h5", "L", axes="ZYX"))[..., 0], VOLUME)
    model = nk.Conv(1, 1).build((4, 4, 4, 1))
    assert model.predict("a.h5/raw").shape == (5, 20, 30, 1)


@pytest.mark.parametrize(
    ("shape", "attributes", "axes", "expected"),
    [
        ((5, 20, 30), {"element_size_um": [2, 0.5, 0.25]}, None, (2, 0.5, 0.25, "µm")),
        ((20, 30), {"element_size_um": [1, 0.5, 0.25]}, None, (None, 0.5, 0.25, "µm")),
        ((2, 9, 20, 30), {"element_size_um": [2, 0.5, 0.25]}, "CZYX", (2, 0.5, 0.25, "µm")),
        ((9, 20, 30, 3), {"element_size_um": [2, 0.5, 0.25]}, "ZYXC", (2, 0.5, 0.25, "µm")),
        ((5, 20, 30), {"resolution": [40, 4, 4]}, None, (40, 4, 4, "pixel")),
        ((5, 20, 30), {"voxel_size": [40, 4, 4], "units": ["nm"] * 3}, None, (40, 4, 4, "nm")),
        ((5, 20, 30), {"resolution": [4, 4, 40], "axes": "xyz"}, None, (40, 4, 4, "pixel")),
        ((5, 20, 30), {"resolution": [4, 4, 40], "axes": "zyx"}, None, None),
        ((5, 20, 30), {"resolution": [4, 4, 40]}, "ZYX", None),
        ((5, 20, 30), {"resolution": "high"}, "ZYX", None),
        ((5, 20, 30), {"axistags": axistags("zyx")}, None, None),
        (
            (20, 30),
            {"axistags": axistags("yx", 0.5), "axis_units": '{"x": "um", "y": "um"}'},
            None,
            (None, 0.5, 0.5, "µm"),
        ),
    ],
)
def test_a_voxel_size_is_taken_where_its_meaning_is_sure(shape, attributes, axes, expected):
    save("a.h5", {"raw": counts(*shape)}, **attributes)
    assert nk.get_images("a.h5", "auto", axes=axes).voxel_size(0) == expected


def test_tables_text_and_small_levels_are_passed_over():
    others = {
        "points": np.zeros((100, 3)),
        "table": np.zeros((20, 20), [("a", "f4"), ("b", "i4")]),
        "words": np.full((20, 20), b"a"),
        "scalar": 3,
        "none": h5py.Empty("f4"),
        "empty": np.zeros((0, 20, 20)),
    }
    save("a.hdf", {"v/s0": VOLUME[0], "v/s1": VOLUME[0, ::2, ::2], **others})
    np.testing.assert_array_equal(stored(nk.get_images("a.hdf", "L"))[..., 0], VOLUME[:1])
    assert nk.get_images("a.hdf/v/s1", "L")[0].shape == (10, 15, 1)
    save("b.h5", {"words": others["words"]})
    assert "no array of numbers with two or more axes: only words" in why_not("b.h5")


def test_a_file_is_known_by_its_content_also_after_a_user_block():
    with h5py.File("a.dat", "w", userblock_size=2048) as file:
        file["raw"] = VOLUME[0]
    for source in "a.dat", "a.dat/raw", Path("a.dat").read_bytes():
        np.testing.assert_array_equal(stored(nk.get_images(source, "L"))[0, ..., 0], VOLUME[0])
    assert identity().restore("a.dat", "out").written == ["a.dat.h5"]


def test_no_other_file_is_read():
    save("secret.h5", {"x": VOLUME[0], "group/x": VOLUME[0]})
    VOLUME[0].tofile("secret.bin")
    with h5py.File("a.h5", "w") as file:
        file["own"] = VOLUME[1]
        file["link"] = h5py.ExternalLink("secret.h5", "/x")
        file["mount"] = h5py.ExternalLink("secret.h5", "/group")
        file["soft"], file["through"] = h5py.SoftLink("/link"), h5py.SoftLink("/mount/x")
        file.create_dataset("stored", (20, 30), "u2", external="secret.bin")
        sources = {"far": ("secret.h5", "x"), "via": (".", "link"), "near": (".", "own")}
        for name, source in sources.items():
            layout = h5py.VirtualLayout((20, 30), "u2")
            layout[:] = h5py.VirtualSource(*source, shape=(20, 30))
            file.create_virtual_dataset(name, layout)
    with pytest.warns(UserWarning, match="Left out 5"):
        images = nk.get_images("a.h5", "L")
    assert images.names == ["a.h5/near", "a.h5/own"]
    np.testing.assert_array_equal(stored(images)[..., 0], VOLUME[[1, 1]])
    for name in "link", "mount/x", "soft", "through", "stored", "far", "via":
        assert "another file, which nbkit does not follow" in why_not(f"a.h5/{name}")


def test_links_within_a_file_give_each_dataset_once_and_cycles_end():
    with h5py.File("a.h5", "w") as file:
        file["g/x"] = VOLUME[0]
        file["g/again"], file["g/up"] = file["g/x"], file["/"]
        links = {"a": "/b", "b": "/a", "g/top": "/", "lost": "/nowhere", "h": "g", "y": "/h/x"}
        file.update({name: h5py.SoftLink(path) for name, path in links.items()})
    for source in "a.h5", "a.h5/y", "a.h5/h/x", "a.h5/g/x":
        np.testing.assert_array_equal(stored(nk.get_images(source, "L"))[..., 0], VOLUME[:1])
    identity().restore("a.h5/y", "out")
    with h5py.File("out/a.h5") as file:
        assert list(file) == ["y"]


def test_text_in_latin_1_is_understood_and_such_a_name_is_reported():
    save("a.h5", {"ok": VOLUME, b"caf\xe9": VOLUME}, resolution=[2, 1, 1])
    with h5py.File("a.h5", "a") as file:
        file["ok"].attrs.create("unit", b"\xb5m", dtype=h5py.string_dtype("ascii"))
    with pytest.warns(UserWarning, match=r"a\.h5/café \(its name is not in UTF-8"):
        identity().restore("a.h5", "out")
    assert nk.get_images("out", "L").voxel_size(0) == (2, 1, 1, "µm")


def test_minc_and_matlab_are_refused_as_their_arrays_need_more():
    save("a.mnc", {"minc-2.0/image/0/image": VOLUME[0]})
    assert "does not read MINC" in why_not("a.mnc")
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["transposed"] = VOLUME[0]
    Path("a.mat").write_bytes(b"MATLAB 7.3" + Path("a.mat").read_bytes()[10:])
    assert "export it as TIFF" in why_not("a.mat")


def test_a_missing_filter_is_named():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (20, 30), "u2", compression=300, allow_unknown_filter=True)
    assert "the filter 300, which h5py lacks: pip install hdf5plugin" in why_not("a.h5")


def test_cut_empty_and_foreign_files_get_a_plain_message():
    whole = save("a.h5", {"raw": VOLUME}, axes="zyx", compression="gzip").read_bytes()
    for content, reason in [
        (whole[:-10], "it is cut short"),
        (whole[:20], "it is (cut short|damaged)"),
        (b"", "it is cut short"),
        (b"<html>Not found</html>", "not in a format that nbkit reads"),
    ]:
        Path("a.h5").write_bytes(content)
        for source in "a.h5", "a.h5/raw":
            with pytest.raises(ValueError, match=reason):
                nk.get_images(source)
    Path("a.h5").write_bytes(whole[:-200] + bytes(200))
    with pytest.raises(ValueError, match=r"a\.h5\[4\] cannot be read: it is damaged"):
        nk.get_images("a.h5", "L")[4]


def test_without_the_extra_each_file_is_named_with_the_command(monkeypatch):
    for name in "ab":
        save(f"data/{name}.h5", {"raw": VOLUME[0]})
    tifffile.imwrite("data/c.tif", VOLUME[0])
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.warns(UserWarning, match="Left out 2"):
        skipped = nk.get_images("data", "L").skipped
    command = "HDF5 needs an extra: pip install '.[formats]' in nbkit's folder"
    assert skipped == {"a.h5": command, "b.h5": command}


def letters(value):
    return np.frombuffer(str(value).encode(), "S1")


def test_of_an_imaris_file_the_full_size_is_read_without_its_padding():
    values = counts(2, 3, 5, 20, 30)
    with h5py.File("a.ims", "w") as file:
        for level, t, c in np.ndindex(2, 2, 3):
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {t}/Channel {c}")
            volume = values[t, c, :, :: level + 1, :: level + 1]
            group.create_dataset("Data", data=np.pad(volume, (0, 3)), chunks=(4, 8, 8))
            sizes = zip("ZYX", volume.shape, strict=True)
            group.attrs.update({f"ImageSize{axis}": letters(n) for axis, n in sizes})
            file.require_group(f"DataSetInfo/Channel {c}").attrs["Name"] = letters(f"dye {c}")
        image = file.create_group("DataSetInfo/Image").attrs
        for n, (low, high) in enumerate([(1, 16), (0, 10), (-5, 5)]):
            image.update({f"ExtMin{n}": letters(low), f"ExtMax{n}": letters(high)})
        file["Thumbnail/Data"] = np.zeros((64, 256), "u1")
    images = nk.get_images("a.ims", "auto")
    expected = np.moveaxis(values, 1, -1).reshape(10, 20, 30, 3)
    np.testing.assert_array_equal(stored(images), expected)
    assert images.voxel_size(0) == (2, 0.5, 0.5, "µm")
    (name,) = identity(3).restore("a.ims", "out").written
    again = nk.get_images(f"out/{name}", "auto")
    np.testing.assert_array_equal(stored(again), expected)
    assert again.voxel_size(0) == (2, 0.5, 0.5, "µm")
    assert again.page_of(again.entries[0]).stack.channel_names == ("dye 0", "dye 1", "dye 2")


def test_bigdataviewer_counts_are_unsigned_and_at_full_size():
    values = counts(12, 20, 30, high=65000)
    levels = {f"t00000/s00/{n}/cells": values[:, :: n + 1, :: n + 1].view("i2") for n in (0, 1)}
    save("a.h5", {**levels, "s00/resolutions": [[1, 1, 1], [2, 2, 1]]})
    np.testing.assert_array_equal(stored(nk.get_images("a.h5", "L"))[..., 0], values)


def test_a_box_reads_only_its_chunks_from_any_thread(monkeypatch):
    values = counts(8, 256, 256)
    data = save("a.h5", {"raw": values}, axes="zyx", chunks=(4, 32, 32)).read_bytes()
    asked = []

    class Counted(io.BytesIO):
        def readinto(self, buffer):
            asked.append(len(buffer))
            return super().readinto(buffer)

    monkeypatch.setattr(origins.Bytes, "open", lambda self: Counted(self.data))
    images = nk.get_images(data, "L")
    origin, pages = images.entries[0].origin, images.pages_of(images.entries[0])

    def check(corner):
        window = tuple(slice(start, start + 20) for start in corner)
        box = origin.box(pages[2:5], window, Decoding.ON_WHITE)
        np.testing.assert_array_equal(box[..., 0], values[2:5, *window])

    check((20, 40))
    assert 0 < sum(asked) < len(data) / 10
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, counts(20, 2, low=0, high=230).tolist()))


def test_a_result_keeps_its_path_storage_and_the_attributes_that_hold():
    storage = {"chunks": (2, 8, 8), "compression": "gzip", "compression_opts": 7, "shuffle": True}
    own = {"element_size_um": [2, 0.5, 0.5], "stain": "DAPI", "max": 3999, "offset": [1, 2, 3]}
    save("a.h5", {"day 1/raw": VOLUME, "day 1/label": VOLUME > 9}, **own, **storage)
    with h5py.File("a.h5", "a") as file:
        file.attrs["note"], file["day 1"].attrs["pixelSize"] = "é" * 50_000, 0.5
        file["day 1/raw"].attrs["partner"] = file["day 1/label"].ref
    enlarging().restore("a.h5/day 1/raw", "big")
    identity().restore("a.h5/day 1/raw", "same")
    with h5py.File("big/a.h5") as big, h5py.File("same/a.h5") as same:
        assert list(big["day 1"]) == ["raw"]
        result = big["day 1/raw"]
        np.testing.assert_array_equal(result, VOLUME.repeat(2, 1).repeat(2, 2), strict=True)
        assert {key: getattr(result, key) for key in storage} == storage
        assert {key: np.array(value).tolist() for key, value in result.attrs.items()} == {
            "element_size_um": [2, 0.25, 0.25],
            "stain": "DAPI",
        }
        assert (big.attrs["note"], dict(big["day 1"].attrs)) == ("é" * 50_000, {})
        assert set(same["day 1/raw"].attrs) == {"element_size_um", "stain", "offset"}
        assert same["day 1"].attrs["pixelSize"] == 0.5


@pytest.mark.parametrize("axes", ["czyx", "zcyx", "zyxc", "xyzc"])
@pytest.mark.parametrize("key", ["axistags", "DIMENSION_LABELS", "axes"])
def test_channels_stay_where_they_were_and_the_axes_are_named(axes, key):
    values = counts(5, 20, 30, 2)
    named = {"axistags": axistags(axes), "DIMENSION_LABELS": list(axes), "axes": axes}[key]
    order = ["zyxc".index(axis) for axis in axes]
    save("a.h5", {"raw": values.transpose(order)}, **{key: named}, channel_names=["a", "b"])
    linear(np.eye(2)[[0, 1, 1, 0, 0]]).restore("a.h5", "five")
    linear([[0, 1]]).restore("a.h5", "one")
    with h5py.File("five/a.h5") as five, h5py.File("one/a.h5") as one:
        np.testing.assert_array_equal(five["raw"], values[..., [0, 1, 1, 0, 0]].transpose(order))
        assert set(one["raw"].attrs) == {key}
        if key == "DIMENSION_LABELS":
            assert "".join(axis.label for axis in one["raw"].dims) == axes.replace("c", "")
    np.testing.assert_array_equal(stored(nk.get_images("one", "auto")), values[..., 1:])


@pytest.mark.parametrize("axes", ["zyx", "xzy"])
def test_the_calibration_follows_a_model_that_adds_slices(axes):
    order = ["zyx".index(axis) for axis in axes]
    sides = np.array([6.0, 2, 2])[order]
    save("a.h5", {"raw": VOLUME.transpose(order)}, axes=axes, resolution=sides, chunks=(4, 4, 4))
    model = nk.Sequential(nk.Conv(1, 1), nk.Upsample((3, 1, 1))).build((4, 4, 4, 1))
    model.load_state_dict({"0.weight": np.ones([1] * 5), "0.bias": np.zeros(1)})
    model.restore("a.h5", "out")
    with h5py.File("out/a.h5") as file:
        np.testing.assert_array_equal(file["raw"], VOLUME.repeat(3, 0).transpose(order))
        assert file["raw"].attrs["resolution"].tolist() == [2, 2, 2]


def test_probabilities_have_a_channel_for_each_class():
    save("a.h5", {"raw": VOLUME, "label": (VOLUME % 3).astype("u1")}, resolution=[40, 4, 4])
    pairs = nk.get_pairs("a.h5/raw", "a.h5/label", "auto", target_mode="labels")
    run = untrained(pairs, nk.Conv(3, 1), "cross_entropy")
    run.model.restore("a.h5/raw", "out", probabilities=True)
    with h5py.File("out/a.h5") as file:
        assert [axis.label for axis in file["raw"].dims] == ["c", "z", "y", "x"]
        np.testing.assert_allclose(file["raw"][:].sum(axis=0), 1, rtol=1e-5)
    assert nk.get_images("out", "auto").voxel_size(0) == (40, 4, 4, "pixel")


def test_the_bytes_depend_neither_on_the_time_nor_on_anything_but_the_result(monkeypatch):
    save("a.h5", {"g/raw": VOLUME}, axes="zyx", compression="gzip")
    monkeypatch.setattr(datasets, "PIECE_BYTES", 500)
    identity().restore("a.h5", "first")
    time.sleep(1.01 - time.time() % 1)
    identity().restore("a.h5", "second")
    assert Path("first/a.h5").read_bytes() == Path("second/a.h5").read_bytes()
    np.testing.assert_array_equal(stored(nk.get_images("first", "L"))[..., 0], VOLUME)

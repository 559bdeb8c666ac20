"""`predict` and `restore` for a model that finds objects."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from PIL import Image
from scipy import ndimage
from skimage.measure import regionprops_table

import nbkit as nk
from nbkit.images import writing
from nbkit.images.objects import grid, watershed
from nbkit.images.objects.matching import match
from nbkit.images.objects.measuring import Sums
from nbkit.images.sets.result_records import ResultRecord
from nbkit.inference.blocks import layout, task
from nbkit.inference.restore import restore
from nbkit.inference.tiles import tiled_model
from tests.support import stores
from tests.support.objects import are_same_objects, balls, drawing, finder

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def table(name):
    return pd.read_csv(f"out/{name}.csv", encoding="utf-8-sig")


@pytest.mark.parametrize("axes", ["TZCYX", "ZTCYX"])
def test_the_table_of_a_calibrated_time_series_is_that_of_regionprops(axes, rng, monkeypatch):
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 3000)
    truths = [balls((12, 30, 32), count, 6, count) for count in (7, 4)] + [np.zeros((12, 30, 32))]
    stack = np.stack([[drawing(t), rng.integers(0, 4000, t.shape, np.uint16)] for t in truths])
    metadata = {"axes": axes, "Channel": {"Name": ["DAPI", '=GFP, "x"']}}
    metadata |= {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    stored = stack.transpose(["TCZYX".index(axis) for axis in axes])
    tifffile.imwrite("a.ome.tif", stored, metadata=metadata, photometric="minisblack")

    model = finder(3, 2)
    assert model.restore("a.ome.tif", "out").written == ["a.ome.tif", "a.ome.tif.csv"]
    labels, rows = (
        np.moveaxis(tifffile.imread("out/a.ome.tif"), axes.index("T"), 0),
        table("a.ome.tif"),
    )
    assert labels.dtype == np.uint16
    assert not labels[2].any()
    assert rows["time point"].tolist() == [0] * 7 + [1] * 4
    for time, true in enumerate(truths[:2]):
        pixels, own = np.moveaxis(stack[time], 0, -1), rows[rows["time point"] == time]
        assert match(labels[time], true).counts.scores()["f1"] == 1
        np.testing.assert_array_equal(model.predict(pixels), labels[time])
        names = "label", "area", "num_pixels", "centroid", "intensity_mean"
        wanted = regionprops_table(labels[time], pixels, names, spacing=(2, 0.5, 0.25))
        np.testing.assert_allclose(own.iloc[:, 1:-1].T, list(wanted.values()), rtol=1e-8)
        faces = [labels[time].take([0, -1], axis).ravel() for axis in range(3)]
        assert own["on border"].tolist() == own["object"].isin(np.hstack(faces)).tolist()
    assert " | ".join(rows) == (
        "time point | object | volume (µm³) | volume (voxels) | z (µm) | y (µm) | x (µm) | "
        'mean (DAPI) | mean (=GFP, "x") | on border'
    )


def test_a_picture_is_measured_in_pixels_and_done_only_with_its_table(monkeypatch):
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 300)
    true, model = balls((40, 44), 10, 6), finder(2)
    Image.fromarray(image := drawing(true)).save("a.png", dpi=(72, 72))
    model.restore("a.png", "out")
    labels, rows = tifffile.imread("out/a.png.tif"), table("a.png.tif")
    np.testing.assert_array_equal(model.predict(image), labels)
    assert match(labels, true).counts.scores()["f1"] == 1
    assert " | ".join(rows) == "object | area (pixels) | y (pixels) | x (pixels) | mean | on border"
    wanted = regionprops_table(labels, image, ["label", "area", "centroid", "intensity_mean"])
    np.testing.assert_allclose(rows.iloc[:, :-1].T, list(wanted.values()), rtol=1e-8)

    assert len(model.restore("a.png", "out").skipped) == 2
    Path("out/a.png.tif.csv").unlink()
    assert len(model.restore("a.png", "out").written) == 2
    vars(model)["image_encoding"] = replace(
        model.image_encoding, thresholds=watershed.Thresholds(least_size=999)
    )
    model.restore("a.png", "out")
    assert list(table("a.png.tif")) == list(rows)
    assert table("a.png.tif").empty
    Path("out/a.png.tif.csv").write_text("my notes")
    with pytest.warns(UserWarning, match="has been changed since restore wrote it"):
        model.restore("a.png", "out")
    assert Path("out/a.png.tif.csv").read_text() == "my notes"


def test_a_model_of_planes_lists_each_slice_and_no_object_lies_where_data_is_missing():
    stack = np.float32([drawing(balls((30, 30), count, 5)) / 65535 for count in (3, 5)])
    stack[1, :, :15] = np.nan
    metadata = {"axes": "ZYX", "unit": "nm"}
    tifffile.imwrite("a.tif", stack, imagej=True, resolution=(0.1, 0.1), metadata=metadata)
    finder(2).restore("a.tif", "out")
    labels, rows = tifffile.imread("out/a.tif"), table("a.tif")
    assert not labels[1, :, :15].any()
    np.testing.assert_array_equal(finder(2).predict(stack[1]), labels[1])
    assert rows.groupby("slice")["area (nm²)"].sum().tolist() == [
        100 * (p > 0).sum() for p in labels
    ]
    assert rows["mean"].between(0.2, 1).all()


def test_probabilities_are_the_two_maps():
    true = balls((30, 30), 4, 6)
    tifffile.imwrite("a.tif", drawing(true))
    assert finder(2).restore("a.tif", "out", probabilities=True).written == ["a.tif"]
    found = nk.get_images("out/a.tif", "native")[0]
    np.testing.assert_array_equal(found[..., 0] > 0.5, true > 0)
    assert are_same_objects(watershed.labels_of(found), finder(2).predict("a.tif"))


@pytest.mark.slow
def test_more_objects_than_16_bits_hold():
    image = np.zeros((520, 520), np.uint16)
    image[::2, ::2] = 60_000
    tifffile.imwrite("a.tif", image, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    finder(2).restore("a.tif", "out")
    labels = tifffile.imread("out/a.tif")
    assert labels.dtype == np.uint32
    assert are_same_objects(labels, ndimage.label(image)[0])
    assert table("a.tif")["area (µm²)"].tolist() == [0.25] * 260**2
    assert nk.get_images("out/a.tif", "labels").voxel_size(0).x == 0.5


@pytest.mark.slow
def test_a_tube_through_a_deep_stack_is_one_object_and_the_memory_does_not_grow(monkeypatch):
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 2**18)
    plane, peaks = drawing(balls((128, 128), 5, 12)), []
    for depth in 600, 1200:
        tifffile.imwrite(
            f"{depth}.tif", np.array([plane] * depth), imagej=True, metadata={"axes": "ZYX"}
        )
        tracemalloc.start()
        finder(3).restore(f"{depth}.tif", "out")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert table(f"{depth}.tif")["z (slices)"].tolist() == [(depth - 1) / 2] * 5
    assert peaks[1] - peaks[0] < 600 * plane.nbytes / 4


@pytest.mark.parametrize("rank", [2, 3])
def test_a_model_of_one_channel_does_not_guess_which_of_several_shows_the_objects(rank):
    image = drawing(balls((6, 20, 20)[-rank:], 3, 5))
    metadata = {"axes": "ZCYX"[-rank - 1 :]}
    tifffile.imwrite("a.tif", np.stack([image * 0, image], -3), imagej=True, metadata=metadata)
    with pytest.raises(ValueError, match=r"2 channels.*train on files with the same channels"):
        finder(rank).predict("a.tif")
    for probabilities in False, True:
        with pytest.warns(UserWarning, match="it has 2 channels"):
            assert not finder(rank).restore("a.tif", "out", probabilities=probabilities).written


def test_a_stack_without_a_spacing_gets_a_warning_and_from_imagej_the_one_that_it_leaves_out():
    stack, sizes = drawing(balls((6, 20, 20), 3, 5)), {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    metadata = {"axes": "ZYX", "unit": "micron"}
    tifffile.imwrite("a.tif", stack, imagej=True, resolution=(2, 2), metadata=metadata)
    with pytest.warns(UserWarning, match="a.tif gives no distance.*ImageJ saves a distance of 1"):
        finder(3).restore("a.tif", "out")
    assert list(table("a.tif")["volume (µm³)"]) == list(table("a.tif")["volume (voxels)"] / 4)
    tifffile.imwrite("b.ome.tif", stack, metadata={"axes": "ZYX", **sizes})
    with pytest.warns(UserWarning, match="in voxels and not in µm³"):
        finder(3).restore("b.ome.tif", "out")
    assert "volume (µm³)" not in table("b.ome.tif")


def test_pages_without_a_named_axis_are_told_apart():
    tifffile.imwrite("a.tif", np.tile(drawing(balls((20, 20), 1, 5)), (2, 5, 1, 1)))
    finder(2).restore("a.tif", "out")
    assert table("a.tif")[["page", "axis 1"]].values.tolist() == list(map(list, np.ndindex(2, 5)))


def small_blocks(monkeypatch):
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 512)
    monkeypatch.setattr(tiled_model, "TILE", 20)
    monkeypatch.setattr(layout, "BLOCK", 2000)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize(("rank", "shape"), [(2, (2, 70, 90)), (3, (19, 25, 34))])
def test_labels_and_table_are_the_same_in_any_blocks(rank, shape, monkeypatch):
    true = balls(shape, 9, 13)
    true[:, 3:9] = 99
    tifffile.imwrite("a.tif", drawing(true), metadata={"axes": "ZYX"}, compression="zlib")
    finder(rank).restore("a.tif", "out")
    assert len(table("a.tif")) > 5
    small_blocks(monkeypatch)
    finder(rank).restore("a.tif", "in blocks")
    assert contents("in blocks") == contents("out")


@pytest.mark.parametrize("stage", ["watershed", "table", "labels", "between"])
def test_an_interruption_leaves_no_table_of_other_labels_and_loses_no_prediction(
    stage, monkeypatch
):
    tifffile.imwrite("a.tif", drawing(balls((50, 60), 9, 7)))
    small_blocks(monkeypatch)
    (model := finder(2)).restore("a.tif", "out")
    before, thresholds = contents("out"), watershed.Thresholds(least_size=130)
    vars(model)["image_encoding"] = replace(model.image_encoding, thresholds=thresholds)
    model.restore("a.tif", "wanted")
    wanted, record = contents("wanted"), ResultRecord.of

    def interrupt(*given):
        if stage == "between" and given[1] == "a.tif":
            return record(*given)
        raise KeyboardInterrupt

    places = (
        (watershed.Watershed, "objects"),
        (Sums, "add"),
        (writing, "write"),
        (ResultRecord, "of"),
    )
    with monkeypatch.context() as patch:
        patch.setattr(*places[["watershed", "table", "labels", "between"].index(stage)], interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.restore("a.tif", "out")
    assert contents("out") == ({"a.tif": wanted["a.tif"]} if stage == "between" else before)
    monkeypatch.delattr(task, "compute")
    model.restore("a.tif", "out")
    assert contents("out") == wanted != before
    assert len(list(Path("out").iterdir())) == 3


def test_probabilities_take_the_place_of_the_labels_and_of_their_table_unless_it_was_changed():
    for name in "ab":
        tifffile.imwrite(f"{name}.tif", drawing(balls((30, 30), 4, 6)))
    finder(2).restore("*.tif", "out")
    Path("out/b.tif.csv").write_text("my notes")
    finder(2).restore("*.tif", "out", probabilities=True)
    assert sorted(contents("out")) == ["a.tif", "b.tif", "b.tif.csv"]


def test_the_table_names_each_dataset_as_text_and_has_the_columns_of_all():
    with h5py.File("a.h5", "w") as file:
        for name, count in ("=first", 2), ("wells/B2", 3):
            file[name] = drawing(balls((8, 30, 30), count, 6))
            for axis, letter in zip(file[name].dims, "zyx", strict=True):
                axis.label = letter
        file["wells/B2"].attrs["element_size_um"] = [2, 0.5, 0.5]
    finder(3).restore("a.h5/**", "out")
    rows = table("a.h5")
    assert rows["series"].tolist() == ["'=first"] * 2 + ["wells/B2"] * 3
    assert rows["volume (µm³)"].isna().tolist() == [True] * 2 + [False] * 3
    with h5py.File("out/a.h5") as file:
        sizes = np.bincount(file["wells/B2"][...].ravel())[1:]
    assert rows["volume (µm³)"][2:].tolist() == (sizes / 2).tolist()


def test_planes_that_are_compressed_together_are_measured_together(monkeypatch):
    stack = np.stack([drawing(balls((40, 40), count, 5)) for count in range(1, 7)])
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("raw", data=stack, chunks=(4, 16, 16), compression="gzip")
    small_blocks(monkeypatch)
    finder(2).restore("a.h5", "out", axes="ZYX")
    with h5py.File("out/a.h5") as file:
        pairs = zip(file["raw"], stack, strict=True)
        means = [regionprops_table(*pair, ["intensity_mean"])["intensity_mean"] for pair in pairs]
    assert table("a.h5")["slice"].tolist() == np.repeat(range(6), range(1, 7)).tolist()
    np.testing.assert_allclose(table("a.h5")["mean"], np.concatenate(means), rtol=1e-8)


def test_the_progress_ends_when_the_objects_are_measured(monkeypatch):
    tifffile.imwrite("a.tif", drawing(balls((50, 60), 9, 7)))
    small_blocks(monkeypatch)
    told, seen, add = [], [], Sums.add
    monkeypatch.setattr(Sums, "add", lambda *given: seen.append(told[-1]) or add(*given))
    restore(finder(2), "a.tif", "out", "cpu", None, lambda done, _: told.append(done))
    assert told == sorted(told)
    assert 0.8 < seen[0] < seen[-1] < told[-1] == 1


def test_a_plate_gives_one_table_with_its_wells_channels_and_units():
    truths = {"A/1/0": balls((6, 30, 34), 2, 5), "B/2/0": balls((6, 30, 34), 4, 5)}
    fields = {name: np.stack([drawing(true), np.uint16(true > 0)]) for name, true in truths.items()}
    stores.plate("plate.ome.zarr", fields, "czyx", names=["DAPI", "GFP"])
    finder(3, 2).restore("plate.ome.zarr", "out")
    rows = table("plate.ome.zarr")
    assert rows["series"].tolist() == ["A/1/0"] * 2 + ["B/2/0"] * 4
    assert rows["mean (GFP)"].tolist() == [1] * 6
    for name, true in truths.items():
        labels = zarr.open_array(f"out/plate.ome.zarr/{name}/0")[...].reshape(true.shape)
        assert match(labels, true).counts.scores()["f1"] == 1
        volumes = np.bincount(labels.ravel())[1:] * 2 * 0.5 * 0.5
        assert rows[rows["series"] == name]["volume (µm³)"].tolist() == volumes.tolist()

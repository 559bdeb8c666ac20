"""`predict` and `restore` with models of volumes, and class probabilities."""

import io
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile
from scipy import ndimage

import nbkit as nk
from nbkit.images.origins import File
from nbkit.inference import restore
from nbkit.inference.blocks import layout
from nbkit.inference.tiles import tiled_model
from tests.support.files import counts, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")
KERNEL = np.random.default_rng(0).dirichlet(np.ones(27)).reshape(3, 3, 3).astype("f")
CALIBRATION = {"spacing": 2.0, "unit": "um", "finterval": 3.0, "Info": "Day 1"}
OME = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5, "TimeIncrement": 3.0}


def blurring(*after, **options):
    """A model that tells every direction from every other."""
    model = nk.Sequential(nk.Conv(1, 3, bias=False, **options), *after).build((8, 8, 8, 1))
    model.load_state_dict({"0.weight": KERNEL[None, None]})
    return model


def blurred(values, axes="ZYX"):
    along = [axes.index(axis) for axis in "ZYX"]
    turned = np.moveaxis(values.astype("f"), along, (-3, -2, -1))
    kernel = KERNEL.reshape((1,) * (values.ndim - 3) + KERNEL.shape)
    return np.moveaxis(ndimage.correlate(turned, kernel, mode="constant"), (-3, -2, -1), along)


def hyperstack(path, values, axes="ZYX", **fields):
    metadata = {"axes": axes} | CALIBRATION | fields
    return write(path, values, imagej=True, resolution=(2, 2), metadata=metadata)


def trained_on(path, model, loss="mse", **options):
    crops = nk.Crops(nk.get_images(path, "native"), (8, 8, 8), 2, **options)
    return nk.Run(model, crops, nk.Adam(), loss=loss)


def series(path):
    with tifffile.TiffFile(path) as file:
        return file.series[0].axes, file.series[0].asarray(), file.imagej_metadata


def voxel_size(path):
    return nk.get_images(path, "native").voxel_size(0)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_model, "TILE", 4)
    monkeypatch.setattr(layout, "BLOCK", 1000)


def test_predict_takes_a_volume_as_an_array_or_a_file():
    volume, model = counts(6, 10, 12), blurring()
    expected = blurred(volume)[..., None] / 65535
    files = hyperstack("a.tif", volume), write("b.tif", volume), write("c.npy", volume)
    for given in volume, volume[..., None], *files:
        np.testing.assert_allclose(model.predict(given), expected, atol=1e-7)
    for given, axes in (volume[None], "CZYX"), (volume.transpose(1, 2, 0), "YXZ"):
        np.testing.assert_allclose(model.predict(given, axes=axes), expected, atol=1e-7)
    for plane in volume[0], volume[0, ..., None], write("d.png", volume[0]):
        assert model.predict(plane).shape == (10, 12, 1)
    assert model.predict(volume[:1]).shape == (1, 10, 12, 1)
    (name,) = model.restore(volume[..., None], "out").written
    np.testing.assert_allclose(series(f"out/{name}")[1].squeeze(), blurred(volume), atol=0.51)


@pytest.mark.parametrize(
    ("channels", "shape"),
    [(1, (9, 9, 3)), (1, (40, 40, 6)), (1, (1, 6, 9, 9)), (2, (2, 9, 9)), (2, (6, 9, 9))],
)
def test_an_array_whose_axes_are_in_doubt_is_refused(channels, shape):
    model = nk.Conv(1, 1).build((4, 4, 4, channels))
    with pytest.raises(ValueError, match=rf"does not say which axes.*width, {channels}\).*axes="):
        model.predict(counts(*shape))
    with pytest.warns(UserWarning, match="a.npy.*axes="):
        assert model.restore(write("a.npy", counts(*shape)), "out").failed


def test_a_model_of_planes_says_what_to_do_with_a_stack():
    with pytest.raises(ValueError, match="predict each slice, or use restore"):
        nk.Conv(1, 1).build((4, 4, 1)).predict(counts(6, 10, 12))


def test_files_whose_volumes_are_in_doubt_are_refused_or_pointed_out():
    model = blurring()
    with pytest.raises(ValueError, match=r"one volume along Z, but got 2 \(axes TZYX\)"):
        model.predict(hyperstack("a.tif", counts(2, 5, 8, 8), "TZYX"))
    with pytest.raises(ValueError, match="axes='ZYX' for slices"):
        model.predict(write("b.tif", counts(3, 8, 8), photometric="rgb", planarconfig="separate"))
    with pytest.raises(ValueError, match=r"QQYX .* do not say which is Z"):
        model.predict(write("c.tif", counts(2, 5, 8, 8)))
    with pytest.warns(UserWarning, match="e.tif has the axes CYX and no Z.*axes='ZYX'"):
        model.predict(write("e.tif", counts(6, 8, 8), imagej=True))
    with pytest.warns(UserWarning, match="d.tif has the axes TYX and no Z.*alone.*axes='ZYX'"):
        model.restore(hyperstack("d.tif", movie := counts(5, 8, 8), "TYX"), "out")
    np.testing.assert_allclose(
        series("out/d.tif")[1], blurred(movie[:, None], "TZYX")[:, 0], atol=1
    )


@pytest.mark.parametrize("depth", [1, 3, 5])
def test_a_thin_stack_is_mirrored_only_up_to_a_multiple_of_the_strides(depth):
    model = nk.UNet([2, 2, 2], 1)
    run = trained_on(hyperstack("a.tif", counts(8, 12, 12, dtype="f")), model, normalize=False)
    volume = counts(depth, 12, 12, dtype="f")
    mirrored = np.pad(volume, [(0, -depth % 4), (0, 0), (0, 0)], "symmetric")
    expected = run.model(mirrored[..., None])[:depth]
    np.testing.assert_array_equal(run.predict(volume), expected)
    run.restore(hyperstack("b.tif", volume), "out")
    np.testing.assert_array_equal(series("out/b.tif")[1], expected.squeeze())


def test_progress_is_told_while_a_slab_is_predicted(small_tiles):
    told = []
    path = hyperstack("a.tif", counts(6, 2, 30, 30), "ZCYX")
    restore.restore(blurring(), path, "out", "cpu", None, lambda *pair: told.append(pair))
    assert told == sorted(told)
    assert {int(done) for done, _ in told[:-2]} == set(range(6))
    assert told[-1] == (6, 6)


def test_a_model_of_time_series_takes_its_volumes_along_time(small_tiles):
    values = counts(12, 2, 10, 12)
    run = trained_on(hyperstack("a.tif", values, "TZYX"), blurring(), along="T", normalize=False)
    run.restore("a.tif", "out")
    np.testing.assert_allclose(series("out/a.tif")[1], blurred(values, "ZTYX"), atol=0.51)


def test_other_voxels_than_those_of_training_are_pointed_out():
    volume = counts(8, 10, 12)
    run = trained_on(hyperstack("a.tif", volume), blurring())
    nanometres = {"axes": "ZYX", "spacing": 2400, "unit": "nm"}
    run.predict(write("b.tif", volume, imagej=True, resolution=(0.002, 0.002), metadata=nanometres))
    run.predict(hyperstack("plane.tif", volume[0], "YX", spacing=9))
    message = "c.tif has voxels of 6 × 0.5 × 0.5 µm, and the training images had 2 × 0.5 × 0.5 µm"
    with pytest.warns(UserWarning, match=message):
        run.predict(hyperstack("c.tif", volume, spacing=6))
    with pytest.warns(UserWarning, match=message):
        assert run.restore("c.tif", "out").written


@pytest.mark.parametrize("axes", ["ZYX", "TZCYX", "ZCYX", "ZTYX", "CZYX", "ZCTYX", "ZYXC", "YXZ"])
@pytest.mark.parametrize("suffix", ["tif", "npy"])
def test_restore_takes_volumes_in_any_order_of_axes(small_tiles, axes, suffix):
    sizes = {"Z": 13, "Y": 12, "X": 21, "T": 3, "C": 2}
    values = counts(*(sizes[axis] for axis in axes), dtype="f")
    options = {"metadata": {"axes": axes}, "photometric": "minisblack"} if suffix == "tif" else {}
    path = write(f"a.{suffix}", values, **options)
    assert blurring().restore(path, "out", axes=axes if suffix == "npy" else None).written
    result = np.load("out/a.npy") if suffix == "npy" else series("out/a.tif")[1]
    np.testing.assert_allclose(result, blurred(values, axes), rtol=1e-5)
    assert suffix == "npy" or series("out/a.tif")[0] == axes


@pytest.mark.parametrize("factors", [(1, 1, 1), (1, 2, 2), (2, 1, 3)])
@pytest.mark.parametrize("kind", ["imagej", "ome", "shaped"])
def test_calibration_follows_the_scale_along_each_axis(small_tiles, kind, factors):
    axes, values = "TZYX" if kind == "imagej" else "ZTYX", counts(11, 11, 6, 7)
    if kind == "imagej":
        hyperstack("a.tif", values, axes)
    else:
        write("a.tif", values, ome=kind == "ome", metadata={"axes": axes} | OME)
    blurring(nk.Upsample(factors)).restore("a.tif", "out")
    expected = blurred(values, axes)
    for axis, factor in zip("ZYX", factors, strict=True):
        expected = expected.repeat(factor, axes.index(axis))
    found, result, fields = series("out/a.tif")
    assert found == axes
    np.testing.assert_allclose(result, expected, atol=0.51)
    assert voxel_size("out/a.tif")[:3] == pytest.approx(np.divide((2, 0.5, 0.5), factors))
    assert kind != "imagej" or (fields["Info"], fields["finterval"]) == ("Day 1", 3)


def test_a_model_without_padding_loses_slices_and_moves_the_origin(small_tiles):
    hyperstack("a.tif", values := counts(14, 9, 9), zorigin=5.0)
    blurring(padding=0).restore("a.tif", "out")
    _, result, fields = series("out/a.tif")
    np.testing.assert_allclose(result, blurred(values)[1:-1, 1:-1, 1:-1], atol=0.51)
    assert (fields["spacing"], fields["zorigin"]) == (2, 4)
    with pytest.warns(UserWarning, match="b.tif"):
        assert blurring(padding=0).restore(hyperstack("b.tif", values[:2]), "out").failed


@pytest.mark.parametrize("factor", [1, 2])
def test_mrc_stays_mrc(small_tiles, factor):
    with mrcfile.new("a.mrc", values := counts(12, 6, 7, dtype="f")) as file:
        file.voxel_size = 1.5, 1.5, 4
    blurring(nk.Upsample(factor)).restore("a.mrc", "out")
    assert mrcfile.validate("out/a.mrc", io.StringIO())
    with mrcfile.open("out/a.mrc") as file:
        assert file.voxel_size.tolist() == pytest.approx(np.divide((1.5, 1.5, 4), factor))
        np.testing.assert_allclose(file.data, np.kron(blurred(values), np.ones([factor] * 3)), 1e-5)


def test_a_part_of_a_stack_is_taken_as_its_runs_of_slices():
    write("a.tif", values := counts(9, 2, 8, 8), metadata={"axes": "ZTYX"})
    blurring().restore(nk.get_images("a.tif", "L")[4:14], "out")
    expected = blurred(values[2:7], "ZTYX").reshape(10, 8, 8)
    np.testing.assert_allclose(series("out/a.tif")[1], expected, atol=0.51)


def test_no_data_and_exposure_are_handled_as_by_predict(small_tiles):
    run, _ = segmenting(3, normalize="per-image")
    values = counts(14, 10, 12, dtype="f") * np.linspace(0.1, 1, 14, dtype="f")[:, None, None]
    brighter = 3 * values + 500
    np.testing.assert_allclose(run.predict(brighter), run.predict(values), rtol=1e-4)
    assert not np.allclose(run.predict(values)[2], run.predict(values[:8])[2], rtol=0.01)
    brighter[5, 2:4], brighter[9] = np.nan, np.nan
    run.restore(hyperstack("b.tif", brighter), "out", probabilities=True)
    result = series("out/b.tif")[1]
    np.testing.assert_array_equal(np.isnan(result), np.isnan(brighter))
    np.testing.assert_allclose(result, run.predict(brighter)[..., 0], rtol=1e-5)


def segmenting(rank, classes=None, normalize=True):
    """A run at step 0 for binary masks or for `classes`, and the stack that it is for."""
    values, kinds = counts(8, 10, 12), np.array(classes or (0, 255), np.uint8)
    masks = kinds[counts(8, 10, 12, low=0, high=len(kinds))]
    images = nk.get_images(hyperstack("images/a.tif", values), "L")
    targets = nk.get_images(hyperstack("masks/a.tif", masks), "labels" if classes else "L")
    crops = nk.Crops(images, [8] * rank, 2, targets=targets, normalize=normalize, classes=classes)
    model = nk.Conv(len(classes) if classes else 1, 3)
    return nk.Run(model, crops, nk.Adam(), loss="cross_entropy" if classes else "bce"), values


def test_a_model_of_volumes_writes_each_voxel_s_class(small_tiles):
    run, values = segmenting(3, [0, 5, 9])
    run.restore("images", "out")
    expected = np.array([0, 5, 9], np.uint8)[run.predict(values).argmax(axis=-1)]
    np.testing.assert_array_equal(series("out/a.tif")[1], expected, strict=True)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", ["imagej", "ome", "shaped", "time inside"])
def test_probabilities_are_named_channels_with_the_calibration(small_tiles, rank, kind):
    run, values = segmenting(rank, [0, 5, 9])
    expected = run.predict(values) if rank == 3 else np.stack(list(map(run.predict, values)))
    if kind == "imagej":
        hyperstack("a.tif", values, min=100, max=4000)
    elif kind == "time inside":
        write("a.tif", np.stack([values] * 2, 1), metadata={"axes": "ZTYX"} | OME)
    else:
        options = {"compression": "lzw", "predictor": True, "ome": kind == "ome"}
        write("a.tif", values, metadata={"axes": "ZYX"} | OME, **options)
    assert run.restore("a.tif", "out", probabilities=True).written == ["a.tif"]
    with tifffile.TiffFile("out/a.tif") as file:
        assert file.is_imagej == (kind in ("imagej", "shaped")) != file.is_ome
        assert file.pages[0].compression == 1
        assert not file.is_imagej or file.imagej_metadata["Ranges"] == (0, 1) * 3
    axes, result, _ = series("out/a.tif")
    assert (axes, result.dtype) == ("ZTCYX" if kind == "time inside" else "ZCYX", np.float32)
    result = result[:, 1] if kind == "time inside" else result
    np.testing.assert_allclose(np.moveaxis(result, 1, -1), expected, atol=1e-6)
    assert File(Path("out/a.tif")).series[0].channel_names() == ("0", "5", "9")
    assert voxel_size("out/a.tif") == (2, 0.5, 0.5, "µm")


def test_probabilities_of_a_picture_and_of_missing_data():
    run, values = segmenting(2)
    holed = values[0].astype("f")
    holed[2] = np.nan
    write("in/a.png", values[0]), write("in/b.npy", holed)
    assert run.restore("in", "out", probabilities=True).written == ["a.png.tif", "b.npy"]
    _, result, fields = series("out/a.png.tif")
    assert (result.dtype, fields["Labels"]) == (np.float32, "foreground")
    np.testing.assert_array_equal(result, run.predict(values[0])[..., 0])
    np.testing.assert_array_equal(np.load("out/b.npy"), run.predict(holed)[..., 0])


def test_masks_and_probabilities_are_not_taken_for_each_other():
    run, _ = segmenting(3)
    for probabilities, dtype in (False, np.uint8), (True, np.float32), (False, np.uint8):
        assert run.restore("images", "out", probabilities=probabilities).written == ["a.tif"]
        assert run.model.restore("images", "out", probabilities=probabilities).skipped == ["a.tif"]
        assert series("out/a.tif")[1].dtype == dtype


def test_a_model_without_classes_has_no_probabilities():
    with pytest.raises(ValueError, match="probabilities=True needs a model that gives classes"):
        blurring().restore(hyperstack("a.tif", counts(5, 8, 8)), "out", probabilities=True)
    with pytest.raises(TypeError, match="probabilities must be True or False"):
        blurring().restore("a.tif", "out", probabilities="no")

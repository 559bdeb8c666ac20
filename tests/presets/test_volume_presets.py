import numpy as np
import pytest
import tifffile
from scipy import ndimage

import nbkit as nk
from nbkit.run import view_of
from tests.support.marks import first_quick


def blobs(shape, seed=0):
    """A noisy volume and its mask."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 2, mode="wrap")
    mask = field > 0.3 * field.std()
    return (60 + 100 * mask + rng.normal(0, 10, shape)).astype(np.uint8), mask.astype(np.uint8)


def write(path, array, axes="ZYX", spacing=None):
    path.parent.mkdir(exist_ok=True)
    calibration = {"unit": "um", "spacing": spacing} if spacing else {}
    tifffile.imwrite(path, array, imagej=True, metadata={"axes": axes, **calibration})
    return path


def pair(folder, shape=(20, 24, 24), drawn=slice(None), axes="ZYX", **options):
    image, mask = blobs(shape)
    shown = np.zeros_like(mask)
    shown[drawn] = mask[drawn]
    source = write(folder / "in/a.tif", image, axes, **options)
    return {"source": source, "targets": write(folder / "masks/a.tif", shown, axes)}


def recipe_of(run):
    return view_of(run).recipe


def pages(data):
    return [entry.page for entry in data.images.entries]


@pytest.mark.parametrize(
    ("task", "shapes", "axes", "options", "along"),
    [
        ("denoise", [(16, 8, 8)], "ZYX", {}, "Z"),
        ("denoise", [(15, 8, 8)], "ZYX", {}, None),
        ("denoise", [(15, 8, 8)], "ZYX", {"dims": 3}, "Z"),
        ("denoise", [(15, 8, 8)], "ZYX", {"size": (4, 8, 8)}, "Z"),
        ("denoise", [(16, 8, 8)], "ZYX", {"dims": 2}, None),
        ("denoise", [(16, 8, 8)], "ZYX", {"size": 8}, "Z"),
        ("denoise", [(16, 8, 8), (1, 16, 16)], "ZYX", {}, "Z"),
        ("denoise", [(16, 8, 8), (2, 32, 32)], "ZYX", {}, None),
        ("denoise", [(16, 8, 8)], "TYX", {}, None),
        ("denoise", [(16, 8, 8)], "TYX", {"axes": "ZYX"}, "Z"),
        ("self-denoise", [(16, 32, 32)], "TYX", {}, "T"),
    ],
)
def test_deep_stacks_are_volumes_by_default(tmp_path, task, shapes, axes, options, along):
    for number, shape in enumerate(shapes):
        noise = np.random.default_rng(number).integers(0, 256, shape, np.uint8)
        write(tmp_path / f"{'ab'[number]}.tif", noise, axes)
    data = recipe_of(nk.preset(task, tmp_path, **options)).data
    assert (data.along, len(data.x_shape)) == (along, 4 if along else 3)


def test_wrong_dims_name_the_fix(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", blobs((20, 24, 24))[0])
    assert recipe_of(nk.preset("denoise", tmp_path)).data.along is None
    for options, message in [
        ({"dims": 3}, "a.tif has the axes QYX.*axes='ZYX'"),
        ({"dims": 4}, "dims"),
        ({"dims": 2, "size": (4, 8, 8)}, "three sides"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.preset("denoise", tmp_path, **options)


@pytest.mark.parametrize(
    ("spacing", "strides"),
    [(1, [2, 2, 2]), (2.2, [1, 2, 2]), (None, [1, 2, 2]), (5, [1, 1, 2])],
)
def test_pooling_follows_the_voxel_size(tmp_path, spacing, strides):
    model = nk.preset("segment", **pair(tmp_path, (40, 32, 32), spacing=spacing)).model
    assert [tuple(layer.stride) for layer in model.enlarge[::-1]] == [(z, 2, 2) for z in strides]


@pytest.mark.parametrize("depth", [4, 6, 12, 24])
def test_a_segmenter_looks_little_further_along_z_than_its_crops_are_deep(tmp_path, depth):
    given = pair(tmp_path, (32, 16, 16), spacing=1)
    model = nk.preset("segment", size=(depth, 16, 16), **given).model
    x = np.zeros((2, 128, 8, 8, 1), np.float32)
    x[1, 64] = 100
    changed = np.flatnonzero(np.ptp(model(x), axis=0).any(axis=(1, 2, 3)))
    assert 2 < len(changed) <= 2.5 * depth + 16  # With the windows of its pools.


def test_stacks_of_unlike_voxels_get_a_warning(tmp_path):
    for seed, spacing in enumerate([1, 1.1, 3]):
        write(tmp_path / f"{'abc'[seed]}.tif", blobs((16, 16, 16), seed)[0], spacing=spacing)
    with pytest.warns(UserWarning, match=r"c.tif has voxels of 3 × 1 × 1 µm.* 1.1 × 1 × 1 µm"):
        nk.preset("denoise", tmp_path)


@pytest.mark.parametrize(
    ("shape", "axes", "held"),
    [
        ((16, 24, 24), "ZYX", range(12, 16)),
        ((40, 24, 24), "ZYX", range(34, 40)),
        ((3, 16, 24, 24), "TZYX", range(32, 48)),
    ],
)
def test_the_end_of_a_single_stack_is_held_out(tmp_path, shape, axes, held):
    recipe = recipe_of(nk.preset("segment", **pair(tmp_path, shape, axes=axes)))
    assert pages(recipe.validation) == list(held)
    assert pages(recipe.data) == list(range(held[0]))


def test_undrawn_slices_are_seen_but_not_learnt_from(tmp_path):
    given = pair(tmp_path, (24, 24, 24), drawn=[3, 11, 20]) | {"directory": tmp_path / "run"}
    with pytest.warns(UserWarning, match="21 of 24 slices are blank"):
        run = nk.preset("segment", steps=2, size=8, **given)
    recipe = recipe_of(run)
    assert pages(recipe.validation) == list(range(16, 24))
    for data, drawn in (recipe.data, [3, 11]), (recipe.validation, [4]):
        ((_, y),) = data.whole_pairs()
        assert np.flatnonzero(~np.isnan(y).all(axis=(1, 2, 3))).tolist() == drawn
    batch = recipe.data.batch(1)
    assert (~np.isnan(batch[1])).any(axis=(1, 2, 3, 4)).all()
    run.fit(progress=False)
    run.save(tmp_path / "saved.nbkit")
    run.close()
    for again in (
        nk.Run.load(tmp_path / "saved.nbkit"),
        nk.preset("segment", steps=2, size=8, **given),
    ):
        assert again.steps_done == 2
        np.testing.assert_equal(recipe_of(again).data.batch(1), batch)
        again.close()


def test_slices_filled_with_255_are_unlabelled(tmp_path):
    given = pair(tmp_path)
    masks = np.full((20, 24, 24), 255, np.uint8)
    masks[2::8] = tifffile.imread(given["targets"])[2::8]
    write(given["targets"], masks)
    data = recipe_of(nk.preset("segment", **given)).data
    assert (data.classes, data.ignore, pages(data)) == ([0, 1], 255, list(range(15)))


def test_a_directory_keeps_its_dims(tmp_path):
    given = {"source": pair(tmp_path)["source"], "directory": tmp_path / "run", "steps": 1}
    run = nk.preset("denoise", dims=2, **given)
    run.fit(progress=False)
    run.close()
    again = nk.preset("denoise", **given)
    assert (again.steps_done, recipe_of(again).data.along) == (1, None)
    again.close()
    with pytest.raises(ValueError, match="different run"):
        nk.preset("denoise", dims=3, **given)


@pytest.mark.parametrize("model_size", first_quick(["small", "large"]))
@pytest.mark.parametrize("task", ["denoise", "upscale", "autoencode", "pairs", "segment"])
def test_a_model_of_volumes_takes_any_sides_and_one_plane(tmp_path, task, model_size):
    given = pair(tmp_path, spacing=1)
    if task != "segment":
        given["targets"] = task == "pairs" and write(given["targets"], blobs((20, 24, 24), 1)[0])
    options = {"steps": 1, "size": (4, 8, 8), "batch_size": 2, "model_size": model_size}
    run = nk.preset(task, given["source"], targets=given["targets"] or None, **options)
    run.fit(progress=False)
    volume, scale = blobs((5, 9, 11))[0], 2 if task == "upscale" else 1
    assert run.predict(volume).shape[:-1] == (5, 9 * scale, 11 * scale)
    assert run.predict(volume[0]).shape[:-1] == (9 * scale, 11 * scale)
    assert np.isfinite(run.evaluate()["iou" if task == "segment" else "psnr"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["denoise", "pairs"])
def test_a_model_of_volumes_beats_one_of_slices(tmp_path, task):
    rng = np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.normal(size=(40, 64, 64)), 2)
    clean = (0.5 + 0.12 * field / field.std()).astype(np.float32)
    noisy = clean + rng.normal(0, 0.1, clean.shape).astype(np.float32)
    source = write(tmp_path / "a.tif", clean if task == "denoise" else noisy, spacing=1)
    given = {"noise": 0.1} if task == "denoise" else {"targets": write(tmp_path / "b.tif", clean)}
    flat, deep = (nk.preset(task, source, dims=dims, steps=400, **given) for dims in (2, 3))
    for run in flat, deep:
        run.fit(progress=False)
    assert deep.evaluate()["psnr"] > flat.evaluate()["psnr"] + 1

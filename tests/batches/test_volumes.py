import itertools

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.batches.cutting import whole_pairs
from nbkit.batches.cutting.sampler import Sampler
from nbkit.batches.held_out import HeldOut


def places(*shape):
    """A volume whose channels hold each voxel's own indices."""
    return np.moveaxis(np.indices(shape), 0, -1).astype(np.float32)


def saved(path, volume, voxel=None, **options):
    """Write (..., z, y, x, channels) as ImageJ does, and read it."""
    metadata = {"axes": "TZCYX"[-volume.ndim :]}
    if voxel:
        metadata |= {"unit": "um"} | ({"spacing": voxel[0]} if voxel[0] else {})
        options["resolution"] = 1 / voxel[2], 1 / voxel[1]
    tifffile.imwrite(path, np.moveaxis(volume, -1, -3), imagej=True, metadata=metadata, **options)
    return nk.get_images(path, "auto")


def steps_of(crop):
    """How the indices change along each of a crop's axes. It must be a turned box."""
    steps = np.array([np.diff(crop, axis=axis)[0, 0, 0] for axis in range(3)])
    np.testing.assert_array_equal(crop, crop[0, 0, 0] + places(*crop.shape[:3]) @ steps)
    return tuple(map(tuple, steps[:, -3:].astype(int).tolist()))


def turns_of(orders):
    return {
        tuple(map(tuple, (np.eye(3, dtype=int)[list(order)] * signs).tolist()))
        for order in orders
        for signs in itertools.product((1, -1), repeat=3)
    }


@pytest.mark.parametrize(
    ("voxel", "size", "orders"),
    [
        (None, (4, 4, 4), [(0, 1, 2), (0, 2, 1)]),
        ((None, 1, 1), (4, 4, 4), [(0, 1, 2), (0, 2, 1)]),
        ((3, 1, 1), (4, 4, 4), [(0, 1, 2), (0, 2, 1)]),
        ((3, 2, 1), (4, 4, 4), [(0, 1, 2)]),
        ((2, 2, 1), (4, 4, 4), [(0, 1, 2), (1, 0, 2)]),
        ((1, 1, 1), (4, 3, 4), [(0, 1, 2), (2, 1, 0)]),
        ((1.01, 1, 1), (4, 4, 4), itertools.permutations(range(3))),
    ],
)
def test_crops_are_flipped_and_only_equal_axes_are_swapped(tmp_path, voxel, size, orders):
    images = saved(tmp_path / "a.tif", places(9, 8, 7), voxel)
    x, y = nk.Crops(images, size, 400, targets=images, normalize=False).batch(0)
    assert x.shape == (400, *size, 3)
    np.testing.assert_array_equal(x, y)
    assert set(map(steps_of, x)) == turns_of(orders)
    assert len(np.unique(x.reshape(-1, 3), axis=0)) == 9 * 8 * 7


@pytest.mark.parametrize(("along", "constant"), [("Z", 0), ("T", 1)])
def test_a_crop_stays_in_one_time_point_or_slice(tmp_path, along, constant):
    images = saved(tmp_path / "a.tif", places(5, 6, 8, 8), (1, 1, 1))
    data = nk.Crops(images, (4, 4, 4), 64, along=along, normalize=False)
    x, _ = data.batch(0)
    assert not np.ptp(x[..., constant], axis=(1, 2, 3)).any()
    assert (np.ptp(x[..., 1 - constant], axis=(1, 2, 3)) == 3).all()
    assert np.ptp(x[:, 0, ..., 1 - constant], axis=(1, 2)).any() == (along == "Z")
    assert len(np.unique(x[..., constant])) == (5, 6)[constant]


def test_only_the_planes_of_a_crop_are_decoded(tmp_path):
    images = saved(tmp_path / "a.tif", np.zeros((500, 8, 8, 1), np.uint8))
    data, before = nk.Crops(images, (6, 4, 4), 1), images.cache.misses
    data.batch(0)
    assert images.cache.misses - before == 6


def test_a_short_run_on_many_large_stacks_visits_them_all_a_few_at_a_time():
    draws = Sampler([2**20] * 2000, (16, 32, 32)).draws(0, 0, 9000)
    planes = np.array([draw[0] for draw in draws])
    assert len(set(planes // 100)) == 20
    assert len(set(planes[4000:4100])) <= 12


def test_thin_stacks_are_mirrored_and_gaps_are_not_crossed(tmp_path):
    images = saved(tmp_path / "a.tif", places(12, 4, 4))[[0, 1, 2, 3, 4, 6, 7, 8, 11]]
    x, _ = nk.Crops(images, (5, 4, 4), 64, augment=False, normalize=False).batch(0)
    slabs = {tuple(crop[:, 0, 0, 0].tolist()) for crop in x}
    assert slabs == {(0, 1, 2, 3, 4), (6, 7, 8, 7, 6), (11,) * 5}


def test_the_nearest_plane_takes_the_place_of_a_damaged_or_excluded_one(tmp_path):
    saved(path := tmp_path / "a.tif", places(6, 4, 4)[..., :1], compression="zlib")
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[2].dataoffsets[0]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 6)
    data = nk.Crops(nk.get_images(path, "auto"), (6, 4, 4), 32, augment=False, normalize=False)
    with pytest.warns(UserWarning, match=r"a.tif\[2\] cannot be read"):
        x, y = data.batch(0)
    assert (x[:, :, 0, 0, 0] == [0, 1, 1, 3, 4, 5]).all()
    assert (x == y).all()
    ((x, y),) = data.whole_pairs()
    np.testing.assert_array_equal(y[:, 0, 0, 0], [0, 1, np.nan, 3, 4, 5])
    x, _ = data.with_overrides({}, ["a.tif[5]"], 0).batch_arrays(0, 0)
    assert (x[:, :, 0, 0, 0] == [0, 1, 1, 3, 4, 4]).all()
    strict = nk.get_images(path, "auto", strict=True)
    with pytest.raises(ValueError, match=r"a.tif\[2\] cannot be read"):
        nk.Crops(strict, (6, 4, 4), 1).batch(0)


def test_every_crop_holds_a_labelled_voxel(tmp_path):
    masks = np.full((30, 20, 20, 1), 255, np.uint8)
    masks[3, 2, 17], masks[26, 15, 4] = 0, 1
    saved(tmp_path / "b.tif", masks)
    images = saved(tmp_path / "a.tif", places(30, 20, 20), (1, 1, 1))
    pairs = images.with_targets(nk.get_images(tmp_path / "b.tif", "labels"))
    data = nk.Crops(
        pairs, (6, 6, 6), 64, sampling="labels", ignore=255, classes=[0, 1], normalize=False
    )
    for x, y in data.batch(0), data.preview_examples(64, None)[:2]:
        labelled = ~np.isnan(y[..., 0])
        assert (labelled.sum(axis=(1, 2, 3)) == 1).all()
        expected = np.array([[3, 2, 17], [26, 15, 4]])[y[labelled][:, 0].astype(int)]
        np.testing.assert_array_equal(x[labelled], expected)
    scored = np.concatenate([batch.y.ravel() for batch in HeldOut(data, 4)])
    assert set(scored[~np.isnan(scored)]) == {0, 1}


def test_upscaling_keeps_the_slices(tmp_path):
    images = saved(tmp_path / "a.tif", places(8, 16, 16), (1, 1, 1))
    data = nk.Crops(images, (4, 4, 4), 32, scale=2, normalize=False)
    x, y = data.batch(0)
    assert y.shape == (32, 4, 8, 8, 3)
    assert data.input_voxel_size == (1, 2, 2, "µm")
    np.testing.assert_allclose(x, y.reshape(32, 4, 4, 2, 4, 2, 3).mean(axis=(3, 5)), atol=0.1)
    assert not np.ptp(y[..., 0], axis=(2, 3)).any()


def test_held_out_windows_and_whole_parts_cover_each_volume(tmp_path, monkeypatch):
    volume = places(11, 9, 7)
    data = nk.Crops(saved(tmp_path / "a.tif", volume), (4, 4, 4), 5, normalize=False)
    held_out = HeldOut(data, 5)
    x = np.concatenate([batch.x for batch in held_out])
    assert len(x) == held_out.row_count == 3 * 3 * 2
    assert len(np.unique(x.reshape(-1, 3), axis=0)) == 11 * 9 * 7
    whole = whole_pairs.WholePairs(data.window_cutter, data.preprocessing)
    assert whole.shapes == [(11, 9, 7)]
    np.testing.assert_array_equal(whole.part(0, np.s_[2:5, 3:, :2])[0], volume[2:5, 3:, :2])
    monkeypatch.setattr(whole_pairs, "MOST_VOXELS", 5 * 9 * 7)
    parts = [x for x, _ in data.whole_pairs()]
    assert len(parts) == 3
    np.testing.assert_array_equal(np.concatenate(parts), volume)


def test_mistakes_name_the_fix(tmp_path):
    images = saved(tmp_path / "a.tif", places(6, 8, 8))
    tifffile.imwrite(tmp_path / "b.tif", np.zeros((6, 32, 32), np.uint8))
    for source, size, options, message in [
        (images, (8, 4, 4), {}, r"a.tif, has 6 in a row: use a size of \(6, ...\)"),
        (images, (4, 9, 9), {}, r"use size=\(4, 8, 8\)"),
        (images, (4, 4, 4, 4), {}, r"\(z, y, x\)"),
        (images, 4, {"along": "T"}, "three sides"),
        (images[::2], (2, 4, 4), {}, "no two of its slices in a row"),
        (tmp_path / "b.tif", (4, 4, 4), {}, "b.tif has the axes QYX.*axes='ZYX'"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.Crops(source, size, 1, **options)

"""Crops of large images are those of the whole images, and only pieces are read for them."""

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.batches.cutting import visits
from nbkit.batches.held_out import HeldOut
from nbkit.images import mosaic, origins
from nbkit.images.units import census
from tests.support import large

pytestmark = pytest.mark.usefixtures("all_is_large")
all_is_large = large.all_is_large


def cut_from_whole(crops, step, monkeypatch):
    """Return a batch's windows, cut by the code for small images in the same units."""
    draws = crops.window_cutter.sampler.draws(0, crops.stream_position(step), crops.batch_size)
    with monkeypatch.context() as patch:
        patch.setattr("nbkit.batches.crops.by_windows", lambda *_: False)
        patch.setattr(origins, "MOST_PIXELS", 10**9)
        cutter = crops.in_units(*crops.preprocessing.units).window_cutter
        cutter.cut([draw[:5] for draw in draws], *(batch := cutter.empty(len(draws))))
    return crops.preprocessing.apply(*batch, 0, step, 0, crops.augment)


def holed(image):
    image = image.astype(np.float32)
    image[..., 40:55, 70:100] = np.nan
    image[..., 100:110, :] = -9999
    return image


TASKS = {
    "noise": lambda x, m: (x, None, {"noise": 0.1, "normalize": "percentile"}),
    "upscale": lambda x, m: (x, None, {"scale": 3}),
    "large targets": lambda x, m: (x, x.repeat(2, -1).repeat(2, -2), {"scale": 2}),
    "lattice": lambda x, m: (x, None, {"self_supervised": "diagonal"}),
    "gaps": lambda x, m: (holed(x / 65535), x, {"sampling": "labels"}),
    "own gaps": lambda x, m: (holed(x / 65535), None, {"self_supervised": True}),
    "mask": lambda x, m: (x, np.uint8(m > 0), {"normalize": "per-image", "sampling": "labels"}),
    "classes": lambda x, m: (x, m, {"classes": [0, 1], "ignore": 2, "sampling": "labels"}),
    "objects": lambda x, m: (x, m, {"instances": True, "sampling": "labels"}),
}


@pytest.mark.parametrize("size", [12, (3, 9, 9)])
@pytest.mark.parametrize("task", TASKS)
def test_a_batch_is_that_of_the_whole_images(tmp_path, monkeypatch, task, size):
    x, y, options = TASKS[task](*large.scene(() if size == 12 else (11,)))
    targets = None if y is None else large.tiled(tmp_path / "y.tif", y)
    mode = "labels" if task in ("classes", "objects") else "auto"
    images = nk.get_images(large.tiled(tmp_path / "x.tif", x), "auto")
    images = images if y is None else images.with_targets(nk.get_images(targets, mode))
    crops = nk.Crops(images, size, 12, **options)
    assert crops.window_cutter.pairs.is_large
    for own, whole in zip(crops.batch(3), cut_from_whole(crops, 3, monkeypatch), strict=True):
        np.testing.assert_array_equal(own, whole)


def test_batches_depend_on_neither_chunks_nor_cache_nor_order(tmp_path):
    x, _ = large.scene()
    first = nk.Crops(nk.get_images(large.tiled(tmp_path / "a.tif", x), "auto"), 12, 4)
    tifffile.imwrite(tmp_path / "b.tif", x, rowsperstrip=7, compression="zlib")
    second = nk.Crops(nk.get_images(tmp_path / "b.tif", "auto", cache_bytes=0), 12, 4)
    batches = {step: first.batch(step)[0] for step in (0, 1, 255, 256, 700)}
    for step, batch in reversed(batches.items()):
        np.testing.assert_array_equal(second.batch(step)[0], batch)


def test_a_piece_is_read_once_for_many_crops_from_all_over(tmp_path, monkeypatch):
    monkeypatch.setattr(visits, "MOST_OPEN", 8)
    images = nk.get_images(large.tiled(tmp_path / "a.tif", large.scene(sides=(400, 500))[0]), "L")
    crops, boxes = nk.Crops(images, 8, 32), large.watch_boxes(monkeypatch)
    for step in range(40):
        crops.batch(step)
    assert len(boxes) < 40 * 32 / 25
    assert max(boxes) <= (32 + 12 + 16) ** 2
    places = np.array([draw[1:3] for draw in crops.window_cutter.sampler.draws(0, 0, 60_000)])
    shares = np.histogram2d(*places.T, 3, [(0, 1), (0, 1)])[0] / len(places)
    np.testing.assert_allclose(shares, 1 / 9, rtol=0.35)


@pytest.mark.parametrize("size", [12, (3, 12, 12)])
def test_a_class_of_a_few_pixels_is_trained_on_and_validated(tmp_path, size):
    x, mask = large.scene((9,))
    mask = np.uint8(mask > 0)
    mask[7, 140:142, 11:13] = 2
    paths = large.tiled(tmp_path / "x.tif", x), large.tiled(tmp_path / "y.tif", mask)
    pairs = nk.get_pairs(*paths, "auto", target_mode="labels")
    crops = nk.Crops(pairs, size, 8, classes=[0, 1, 2], sampling="labels")
    has_it = [(y == 2).any() for step in range(0, 400, 40) for y in crops.batch(step)[1]]
    assert 0.05 < np.mean(has_it) < 0.35  # A third of the half that the classes share.
    assert any((batch.y == 2).any() for batch in HeldOut(crops, 1))
    with pytest.raises(ValueError, match=r"y.tif\[7\] has the value 2, which is not one"):
        nk.Crops(pairs, size, 8, classes=[0, 1], sampling="labels")


@pytest.mark.parametrize("seed", range(3))
def test_a_census_counts_every_pixel_once_for_all_regions(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    mask = rng.choice([0, 0, 0, 1, 7, np.nan], (3, 30, 40)).repeat(5, 1).repeat(5, 2).astype("f")
    masks = nk.get_images(large.tiled(tmp_path / "y.tif", mask), "labels")
    top, left = rng.integers(1, 60, 2).tolist()
    census.of(masks)
    for rows, columns in ((top, 140), (left, 190)), ((32, 150), (64, 96)):
        boxes = large.watch_boxes(monkeypatch)
        tables = census.of(masks.region(rows, columns))
        for plane, table in zip(mask[:, slice(*rows), slice(*columns)], tables, strict=True):
            for value in 0, 1, 7:
                assert table["count"][table["value"] == value].sum() == (plane == value).sum()
            spots = table["corner"][:, None] + table["spots"]
            assert (plane[spots[..., 0], spots[..., 1]] == table["value"][:, None]).all()
    assert not boxes  # The last region is made of tiles that were counted.


def test_the_same_seed_draws_the_crops_that_stored_runs_had(tmp_path):
    x, mask = large.scene((9,))
    paths = large.tiled(tmp_path / "x.tif", x), large.tiled(tmp_path / "y.tif", mask)
    pairs, found = nk.get_pairs(*paths, "auto", target_mode="labels"), []
    for size, sampling in (12, "area"), ((3, 12, 12), "labels"):
        cutter = nk.Crops(pairs, size, 2, classes=[0, 1, 2], sampling=sampling).window_cutter
        for index, down, across, turn, *_ in cutter.sampler.draws(7, 5000, 2):
            found.append((index, *cutter.corner(index, down, across, 12, 12), turn))
    assert found == [(7, 116, 152, 6), (3, 86, 17, 3), (6, 42, 182, 37), (0, 94, 105, 22)]


def test_excluded_planes_are_in_no_crop(tmp_path):
    volume = np.arange(1, 13, dtype=np.uint8)[:, None, None] * np.ones((70, 70), np.uint8)
    crops = nk.Crops(nk.get_images(large.tiled(tmp_path / "a.tif", volume), "L"), (3, 8, 8), 64)
    assert len(np.unique(crops.batch(0)[0])) == 12
    left = np.unique(np.rint(255 * crops._changed({}, {4, 5}, 0).batch(0)[0]))
    assert left.tolist() == [1, 2, 3, 4, 7, 8, 9, 10, 11, 12]


def test_a_damaged_chunk_stops_with_the_files_name(tmp_path):
    path = large.tiled(tmp_path / "a.tif", large.scene()[0])
    with tifffile.TiffFile(path) as file:
        offset = file.pages[0].dataoffsets[12]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(40))
    with pytest.raises(ValueError, match=r"a.tif cannot be read: .*Repair or remove"):
        nk.Crops(nk.get_images(path, "auto"), 12, 64).batch(0)


def test_a_mosaic_has_a_window_from_each_part_of_an_image(monkeypatch):
    monkeypatch.setattr(mosaic, "WINDOWS", 24)
    places = np.moveaxis(np.indices((640, 960)), 0, 2)
    found = mosaic.of(places.__getitem__, places.shape, 1, 0)[:: mosaic.SIDE, :: mosaic.SIDE]
    assert found.shape == (4, 6, 2)
    assert (np.abs(found - 160 * np.moveaxis(np.indices((4, 6)) + 0.5, 0, 2)) <= 80 + 64).all()

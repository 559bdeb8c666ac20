"""Finding and numbering objects block by block gives what the whole image does."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import measure, segmentation

from nbkit.images.objects import grid, watershed
from nbkit.images.objects.basins import TOP
from nbkit.images.objects.matching import match
from nbkit.images.objects.numbering import UNLABELLED, numbered
from nbkit.images.objects.watershed import Thresholds, Watershed, labels_of, levels_of
from tests.support.objects import are_same_objects, balls, true_maps

SHAPES = [(37, 45), (9, 14, 17), (1, 30, 33), (90,)]


def random_maps(shape, rng, steps=None):
    """Hills of some width, which with few `steps` are full of plateaus."""
    fields = ndimage.gaussian_filter(
        rng.normal(size=(2, *shape)), [0, *[rng.uniform(0.5, 4)] * len(shape)]
    )
    fields = np.stack([field / field.std() for field in fields], axis=-1)
    maps = (fields * [0.3, rng.uniform(0.1, 0.4)] + [rng.uniform(0.5, 1.2), 0.4]).clip(0, 1)
    return np.float32(maps if steps is None else np.round(maps * steps) / steps)


def in_blocks(monkeypatch, shape, rng):
    monkeypatch.setattr(grid, "BLOCK_PIXELS", np.prod(shape) // rng.integers(6, 30))
    monkeypatch.setattr(watershed, "MARGIN", rng.choice([1, 2, 8]))


@pytest.mark.parametrize("steps", [None, 2, 6])
@pytest.mark.parametrize("seed", range(12))
def test_no_label_depends_on_the_blocks(seed, steps, monkeypatch):
    rng, shape = np.random.default_rng(seed), SHAPES[seed % 4]
    maps = random_maps(shape, rng, steps)
    thresholds = Thresholds(
        0.5, rng.choice([0.2, 0.6, 0.95, 1]), rng.choice([0, 0.5]), seed % 3 * 9
    )
    whole = labels_of(maps, thresholds)
    in_blocks(monkeypatch, shape, rng)
    np.testing.assert_array_equal(labels_of(maps, thresholds), whole)
    firsts = np.unique(whole[whole > 0], return_index=True)
    assert firsts[0][np.argsort(firsts[1])].tolist() == list(range(1, whole.max() + 1))


def peaks_of(depth):
    cross = ndimage.generate_binary_structure(depth.ndim, 1)
    return ndimage.label((depth == ndimage.maximum_filter(depth, footprint=cross)) & (depth > 0))[0]


@pytest.mark.parametrize("split", [0.5, 0.8, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_objects_are_those_of_a_flood_whose_basins_are_joined_one_by_one(
    shape, split, monkeypatch
):
    rng = np.random.default_rng(len(shape))
    maps = random_maps(shape, rng)
    ranks = np.argsort(np.argsort(maps[..., 1], axis=None)).reshape(shape)
    maps[..., 1] = 0.8 * ((ranks + 1) / ranks.size * 0.9 + 0.1)  # No two levels are equal.
    depth = levels_of(maps, 0.5)[..., 1].astype(float)
    wanted = segmentation.watershed(-depth, mask=depth > 0, markers=peaks_of(depth)).ravel()
    pixels, heights = np.arange(depth.size).reshape(shape), depth.ravel()
    pairs = [
        pair
        for first, second in grid.neighbours(len(shape))
        for pair in np.stack([pixels[first].ravel(), pixels[second].ravel()], axis=1)
    ]
    for pair in sorted(pairs, key=lambda pair: sorted(heights[pair]), reverse=True):
        first, second = wanted[pair]
        if first and second and first != second:
            lower = min(heights[wanted == basin].max() for basin in (first, second))
            if heights[pair].min() >= split * lower:
                wanted[wanted == second] = first
    wanted = wanted.reshape(shape)
    in_blocks(monkeypatch, shape, rng)
    assert are_same_objects(labels_of(maps, Thresholds(0.5, split, 0, 0)), wanted)


@pytest.mark.parametrize("shape", [(100, 110), (30, 34, 36)])
def test_shells_around_one_another_are_whole_though_each_crosses_many_blocks(shape, monkeypatch):
    radius = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - np.divide(shape, 2), axis=-1)
    true = np.digitize(radius, np.multiply([0.17, 0.33], min(shape))) + 1
    whole = labels_of(maps := true_maps(true))
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 4 ** (len(shape) + 2))
    np.testing.assert_array_equal(labels_of(maps), whole)
    assert match(whole, true).counts[:3] == (3, 3, 3)


def test_a_small_part_goes_to_the_neighbour_across_its_highest_saddle():
    depth = np.array([0.8, 0.8, 0.8, 0.1, 0.7, 0.2, 0.8, 0.8, 0.8, 0, 0.9])
    found = labels_of(np.stack([depth > 0, depth], axis=-1), Thresholds(least_size=3))
    assert found.tolist() == [1, 1, 1, 1, 2, 2, 2, 2, 2, 0, 0]


def count_of_basins(maps, thresholds):
    found = Watershed(maps.shape[:-1], thresholds)
    for block in grid.blocks(maps.shape[:-1]):
        found.basins(block, levels_of(maps[found.window(block)], 0.5))
    return len(found.objects()) - 1


def test_little_is_kept_of_noise_specks_and_flat_areas(monkeypatch, rng):
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 2**14)
    maps = true_maps(balls((256, 256), 40, 10))
    maps[..., 1] = (0.7 * maps[..., 1] + rng.uniform(0, 0.1, (256, 256))) * maps[..., 0]
    maps[rng.random((256, 256)) < 0.02, 0] = 1
    assert 40 <= count_of_basins(maps, Thresholds(least_size=20)) < 100
    assert count_of_basins(np.full((256, 256, 2), [1, 0.1]), Thresholds()) == 4


def test_levels_are_0_just_in_the_background():
    maps = np.float32([[0.5, 0.9], [np.nan, np.nan], [0.6, 0], [1, 0.9]])
    assert levels_of(maps, 0.5).tolist() == [[0, 0], [0, 0], [round(0.6 * TOP), 1], [TOP, TOP]]


@pytest.mark.parametrize("seed", range(16))
def test_label_images_are_numbered_alike_in_blocks(seed, monkeypatch):
    rng, shape = np.random.default_rng(seed), SHAPES[seed % 4]
    field = random_maps(shape, rng)[..., 1]
    values = np.digitize(field, [0.1, 0.45, 0.6]) - 1
    values[rng.random(shape) < 0.03] = 2
    whole = numbered(values)
    in_blocks(monkeypatch, shape, rng)
    found = numbered(values)
    assert are_same_objects(found, whole)
    np.testing.assert_array_equal(found == UNLABELLED, values < 0)
    assert found.max() == whole.max() <= measure.label(values.clip(0)).max()


@pytest.mark.parametrize("flips", [(), (0,), (1,), (2,)])
def test_pixels_that_meet_only_at_the_corners_of_blocks_are_one_piece(flips, monkeypatch):
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 64)
    values = np.zeros((12, 12, 12), int)
    values[*[np.arange(12)] * 3] = 5
    np.testing.assert_array_equal(numbered(np.flip(values, flips)), np.flip(values, flips) // 5)

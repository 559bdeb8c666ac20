"""The maps for a window of a large label image are those of the whole."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.batches.cutting.object_targets import ObjectTargets
from nbkit.batches.cutting.volumes import Volumes
from nbkit.images import mosaic
from nbkit.images.objects import label_files, maps
from tests.support.objects import balls

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def targets_of(labels, along=None, ignore=None, **options):
    for name, array in ("x.tif", np.zeros_like(labels, np.uint8)), ("y.tif", labels):
        tifffile.imwrite(name, array, **options)
    pairs = nk.get_images("x.tif", "native").with_targets(nk.get_images("y.tif", "labels"))
    return ObjectTargets(pairs, Volumes(pairs, along), ignore)


def random_window(shape, rng):
    starts = rng.integers(0, shape)
    return tuple(map(slice, starts.tolist(), (starts + rng.integers(1, 30, len(shape))).tolist()))


@pytest.mark.parametrize("is_mask", [False, True])
@pytest.mark.parametrize("spacing", [None, 1, 4, 0.5])
def test_windows_have_the_maps_of_the_whole(spacing, is_mask, rng, monkeypatch):
    shape = (1, 200, 220) if spacing is None else (40, 50, 60)
    labels = balls(shape, 25, 11, 0, (spacing or 1, 1, 1))
    labels[:, 20:23, :] = 40  # A thin rod that swells at one end.
    labels[:, 16:27, :9] = 40
    labels[:, 25, ::7] = 40  # Its crumbs.
    labels = np.uint16(np.sign(labels) * 255 if is_mask else labels)
    labels[:, 35:40, 30:50] = 999
    metadata = {"axes": "ZYX", "spacing": spacing or 1, "unit": "um"}
    options = {"imagej": True, "resolution": (1, 1), "metadata": metadata}
    small = targets_of(labels, spacing and "Z", 999, **options)
    whole = np.stack([small[index] for index in range(shape[0])])
    monkeypatch.setattr(mosaic, "LARGE_PLANE", 1000)
    large = targets_of(labels, spacing and "Z", 999, **options)
    for box in [np.s_[:1, 15:25, -5:], *(random_window(shape, rng) for _ in range(3))]:
        planes = range(shape[0])[box[0]]
        np.testing.assert_array_equal(large.window(planes, *box[1:]), whole[box])


def test_only_a_thin_object_that_leaves_the_largest_window_has_other_depths(monkeypatch):
    monkeypatch.setattr(maps, "WINDOW_PIXELS", 100**2)
    labels = np.zeros((1, 80, 400), np.int32)
    labels[:, 2:32], labels[:, 50:56], labels[:, 44:62, :20] = 1, 2, 2
    box, asked = np.s_[0:1, 0:80, 300:320], []
    found = maps.packed_box(lambda at: asked.append(at) or labels[at], box, labels.shape, (1, 1, 1))
    assert max(labels[at].size for at in asked) <= 100**2
    whole, unswollen = maps.packed(labels)[box], maps.packed(labels[..., 20:])[..., :20]
    np.testing.assert_array_equal(found[:, :40], whole[:, :40])
    np.testing.assert_array_equal(found, unswollen)
    assert found[0, 52, 0] > whole[0, 52, 0]


@pytest.mark.parametrize("paper", [0, 255])
def test_white_means_in_a_window_what_it_means_in_the_picture(paper):
    picture = np.full((40, 40, 3), paper, np.uint8)
    picture[5:15, 5:15], picture[5:15, 15:25] = 255, (9, 80, 200)
    Image.fromarray(picture).save("a.png")
    masks = nk.get_images("a.png", "labels")
    whole = label_files.values_of(masks, [0], None)
    assert whole[0, 8, 8] == 255 - paper
    for window in np.s_[6:9, 6:9], np.s_[6:9, 10:20], np.s_[30:, 30:]:
        np.testing.assert_array_equal(
            label_files.values_of(masks, [0], None, window), whole[:, *window]
        )

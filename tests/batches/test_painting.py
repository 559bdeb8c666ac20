"""Batches from strokes: their targets, where their crops lie, and the labels of a whole set."""

import tracemalloc

import numpy as np
import pytest

import nbkit as nk
from nbkit.batches.cutting import painting as shares
from nbkit.batches.label_set import LabelSet
from nbkit.images import painted_tiles
from nbkit.images.strokes import Labelling, checked_strokes
from nbkit.run import view_of
from tests.support import devices, large, painting
from tests.support.large import all_is_large  # noqa: F401

SIDES = 150, 200
SHAPE = (3, *SIDES)


def numbered(shape=SHAPE):
    """Return planes in which each pixel holds its own position, so that a crop shows its place."""
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 2**17


def places(x):
    return np.rint(x[..., 0] * 2**17).astype(int)


def labelling(name, strokes, step=0):
    return Labelling(step, name, checked_strokes(strokes, "abc", (10**4, 10**4)))


def random_strokes(rng, count=6):
    values = [0, 1, 2, None]
    return [
        (values[i % 4], rng.uniform(1, 9), (rng.random((3, 2)) * SIDES).tolist())
        for i in range(count)
    ]


def crops(images, size=16, batch_size=8, **arguments):
    return nk.Crops(images, size, batch_size, classes=[0, 1, 2], sampling="labels", **arguments)


def targets_of(data, batches):
    return np.concatenate([data.batch(n)[1] for n in batches])


def check_batches(data, truth, batches=range(12)):
    for n in batches:
        x, y = data.batch(n)
        np.testing.assert_array_equal(np.nan_to_num(y[..., 0], nan=-1), truth.ravel()[places(x)])


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("size", [16, (2, 16, 16)])
def test_each_target_is_the_mask_with_the_strokes_over_it(
    request, tmp_path, rng, has_masks, is_large, size
):
    if is_large:
        request.getfixturevalue("all_is_large")
    images = nk.get_images(large.tiled(tmp_path / "a.tif", numbered()), "auto")
    truth, arguments = np.full(SHAPE, -1), {}
    if has_masks:
        truth = rng.integers(3, size=SHAPE)
        arguments["targets"] = large.tiled(tmp_path / "b.tif", truth.astype(np.uint8))
    labels = []
    for index in 0, 2, 0:
        labels.append(labelling(images.names[index], strokes := random_strokes(rng)))
        truth[index] = painting.drawn(truth[index], strokes)
    data = crops(images, size, **arguments)
    assert data.window_cutter.pairs.is_large == is_large
    check_batches(data.with_labels(labels), truth, [0, 1, 2, 500])
    whole = LabelSet.of(data, None)
    for index in range(3):
        np.testing.assert_array_equal(whole.read(labels, index), truth[index])
        box = np.s_[100:140, 120:]
        np.testing.assert_array_equal(whole.read(labels, index, box), truth[index][box])


@pytest.mark.parametrize("is_large", [False, True])
def test_an_image_without_a_mask_is_trained_on_once_it_is_painted(request, tmp_path, rng, is_large):
    if is_large:
        request.getfixturevalue("all_is_large")
    files = [large.tiled(tmp_path / f"{i}.tif", plane) for i, plane in enumerate(numbered())]
    images, truth = nk.get_images(files, "auto"), np.full(SHAPE, -1)
    truth[0] = rng.integers(3, size=SIDES)
    mask = large.tiled(tmp_path / "0_mask.tif", truth[0].astype(np.uint8))
    data = crops(images[:1], targets=mask, unlabelled=images[1:])
    assert not np.isnan(targets_of(data, range(10))).any()
    truth[2] = painting.drawn(truth[2], strokes := random_strokes(rng))
    painted = data.with_labels([labelling(images.names[2], strokes)])
    check_batches(painted, truth)
    planes = np.concatenate([places(painted.batch(n)[0])[:, 0, 0] for n in range(900, 920)])
    assert np.bincount(planes // np.prod(SIDES)).tolist() == [80, 0, 80]
    assert painted.fixed_batch_of(1) is None
    assert not np.isnan(painted.fixed_batch_of(2)[1]).all(axis=(1, 2, 3)).any()


def test_strokes_are_placed_in_the_whole_image_if_a_region_is_trained_on(rng):
    images = nk.get_images([numbered(SIDES)], "auto")
    strokes = random_strokes(rng, 11)
    truth, labels = (
        painting.drawn(np.full(SIDES, -1), strokes),
        [labelling(images.names[0], strokes)],
    )
    data = crops(images.region((40, 150), (30, 170)))
    check_batches(data.with_labels(labels), truth)
    np.testing.assert_array_equal(LabelSet.of(data, None).read(labels, 0), truth)
    outside = labelling(images.names[0], [(0, 3, [(10, 10)])])
    assert not data.with_labels([outside]).has_labels


def test_a_dot_gets_as_many_crops_as_a_class_that_is_painted_widely():
    data = crops(list(numbered()))
    names = data.images.names
    wide, dot = [(0, 20, [(30, 30), (30, 170)])], [(1, 0.5, [(149, 0)])]
    y = targets_of(data.with_labels([labelling(names[0], wide), labelling(names[1], dot)]), [999])
    assert [(y == value).any(axis=(1, 2, 3)).sum() for value in (0, 1)] == [4, 4]


def test_the_newest_stroke_is_favoured_for_a_while_and_no_old_one_is_forgotten():
    data = crops(list(numbered((10, 20, 20))), batch_size=50, normalize=False)
    labels = [labelling(name, [(0, 2, [(9, 9)])]) for name in data.images.names]
    data = data.with_labels([*labels[:9], labels[9]._replace(step=1000)])

    def shares_at(n):
        return np.bincount(places(data.batch(n)[0])[:, 0, 0] // 400) / 50

    assert shares_at(1000)[9] > 0.4
    assert shares_at(1000).min() >= 0.04
    np.testing.assert_allclose(shares_at(1000 + shares.FADING), 0.1)


def test_only_what_is_left_of_a_stroke_draws_crops():
    data = crops(list(numbered()))
    name, line = data.images.names[0], [(20, 20), (20, 180)]
    labels = [labelling(name, [(0, 4, line)]), labelling(name, [(None, 3.5, line)], 5)]
    assert (targets_of(data.with_labels(labels), range(5, 15)) == 0).any(axis=(1, 2, 3)).all()
    erased = data.with_labels([*labels, labelling(name, [(None, 5, line)], 6)])
    assert not data.has_labels
    assert not erased.has_labels
    assert np.isnan(erased.batch(6)[1]).all()


def test_crops_on_strokes_are_rotated_unless_augment_is_off():
    def slopes(augment):
        data = crops([numbered(SIDES)], augment=augment)
        data = data.with_labels([labelling(data.images.names[0], [(0, 2, [(70, 90)])])])
        rows = np.concatenate([places(data.batch(n)[0]) // SIDES[1] for n in range(5)])
        return set((rows[:, 0, -1] - rows[:, 0, 0]).tolist())

    assert slopes(False) == {0}
    assert len(slopes(True)) > 12


def test_rows_of_a_batch_do_not_depend_on_the_others(rng):
    data = crops(list(numbered()), normalize="per-image")
    data = data.with_labels([labelling(data.images.names[1], random_strokes(rng))])
    part = data.layout.empty(3)
    data.fill_some_rows(7, 1, 4, *part)
    for rows, whole in zip(part, data.batch(7, 1), strict=True):
        np.testing.assert_array_equal(rows, whole[4:7])


def test_the_strokes_of_an_excluded_image_are_not_trained_on():
    run = painting.run()
    names = view_of(run).recipe.data.images.names
    run.label(names[0], [(0, 2, [(5, 5)])])
    run.label(names[1], [(1, 2, [(5, 5)])])
    run.exclude(names[0])
    view = view_of(run)
    assert np.nanmin(targets_of(view.overrides.data(view.recipe), range(5))) == 1
    run.exclude(names[1])
    assert not view.overrides.data(view.recipe).has_labels


def test_no_mask_is_made_for_a_whole_image():
    images = nk.get_images([np.zeros((3000, 3000), np.uint8)] * 2, "auto")
    data = crops(images)
    painted_tiles._drawn.cache_clear()
    tracemalloc.start()
    data.batch(0)
    data.with_labels([labelling(images.names[0], [(0, 3, [(0, 0), (2999, 2999)])])]).batch(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 3000**2  # The two images as they are stored, and little more.


def test_erasing_from_a_complete_mask_leaves_the_loss_finite():
    images = painting.crops().images
    masks = [np.ones(image.shape[:2], np.uint8) for image in images]
    run = painting.run(painting.crops(images, targets=masks))
    run.fit(steps=2, progress=False)
    for name in images.names:
        run.label(name, [(None, 6, [(0, 0), (20, 20)])])
    run.fit(steps=5, progress=False)
    assert np.isfinite(run.history["loss"]).all()


@pytest.mark.slow
def test_a_gpu_that_holds_the_images_trains_on_later_strokes():
    images = painting.crops().images
    masks, losses = [np.zeros(image.shape[:2], np.uint8) for image in images], []
    for device in "cpu", devices.make("emulated-fma"):
        data = painting.crops(images[1:], targets=masks[1:], unlabelled=images[:1])
        run = painting.run(data, device=device)
        run.fit(steps=2, progress=False)
        run.label(images.names[0], painting.FIRST)
        run.fit(steps=2, progress=False)
        run.undo_label()
        run.fit(steps=1, progress=False)
        losses.append(run.history["loss"])
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"class_names": ["a", "b"]}, "need classes"),
        ({"classes": [0, 1], "class_names": ["a", "a"]}, "a name of its own"),
        ({"classes": [0, 1], "class_names": ["a"]}, "each of the 2 classes"),
        ({"classes": [0, 1], "scale": 2}, "only at a scale of 1"),
    ],
)
def test_mistakes_in_the_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        nk.Crops(list(numbered()), 8, 2, **arguments)

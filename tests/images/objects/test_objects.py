"""From label images to maps and back, and the scores of what is found."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import nbkit as nk
from nbkit.images.objects import label_files, maps, tuning
from nbkit.images.objects.matching import Counts, Kind, match
from nbkit.images.objects.numbering import UNLABELLED, numbered
from nbkit.images.objects.watershed import Thresholds, labels_of
from tests.support.objects import are_same_objects, assigned_scores, balls, true_maps

SHAPES = [(48, 56), (14, 24, 28)]


@pytest.mark.parametrize("seed", range(12))
def test_scores_are_those_of_the_best_assignment(seed):
    rng, shape = np.random.default_rng(seed), SHAPES[seed % 2]
    pairs = []
    for true in balls(shape, 12, 6, seed), balls(shape, 3, 5, seed + 50):
        found = np.roll(true, rng.integers(1, 4), axis=-1)
        pairs.append((rng.integers(0, 40, 13)[found] * (found > 0), true))  # Some merge or go.
    pairs += [(pairs[0][0], 0 * true), (0 * true, true), (true, true)]
    counts = Counts()
    for found, true in pairs:
        counts = counts.plus(match(found, true).counts)
    assert counts.scores() == pytest.approx(assigned_scores(pairs))


def test_an_object_cut_exactly_in_half_is_matched_once():
    halves, whole = np.array([[1, 1, 2, 2]]), np.array([[5, 5, 5, 5]])
    assert match(halves, whole).counts == (1, 2, 1, 0.5)
    assert match(whole, halves).counts == (1, 1, 2, 0.5)


def test_each_object_is_told_its_kind():
    true = np.array([[1, 1, 2, 2, 3, 3, 0, 4, 4, 4, 0, 5, 0, 0, 6, 6, -1, -1, -1, 0]])
    found = np.array([[1, 1, 1, 1, 1, 1, 0, 2, 3, 4, 0, 0, 0, 5, 6, 6, 6, 0, 7, 7]])
    matches = match(found, true)
    assert " ".join(Kind(kind).name for kind in matches.true[1:]) == (
        "MERGED MERGED MERGED SPLIT MISSED MATCHED"
    )
    assert " ".join(Kind(kind).name for kind in matches.found[1:]) == (
        "MERGED SPLIT SPLIT SPLIT FALSE MATCHED NONE"
    )
    assert (matches.pairs.tolist(), matches.counts) == ([[6, 6]], (1, 6, 6, 1))


def test_no_objects_give_no_scores():
    empty = np.zeros((4, 4), int)
    assert np.isnan(list(match(empty, empty).counts.scores().values())).all()
    assert not labels_of(true_maps(empty)).any()


def test_pieces_of_one_number_are_objects_but_crumbs_are_not():
    values = np.zeros((20, 40), int)
    values[1:9, 1:9] = values[1:9, 20:28] = values[10, 4] = values[18, 38] = 7
    labels = numbered(values)
    assert (labels.max(), labels[10, 4], labels[1, 20], labels[18, 38]) == (3, 1, 2, 3)


def ring_and_spiral():
    y, x = np.indices((90, 200)) - 45
    radius, far = np.hypot(y, x), np.hypot(y, x - 100)
    turn = (far - 8 * np.arctan2(y, x - 100) / np.pi) % 16
    arm = numbered(((turn < 8) & (far > 8) & (far < 40)).astype(int))
    longest = ndimage.binary_opening(arm == np.bincount(arm[arm > 0]).argmax())
    return np.select([radius < 4, radius < 30, radius < 40, longest], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("true", "spacing"),
    [
        (balls((48, 56), 20, 6), None),
        (balls((48, 56), 6, 9) * 0 + 1, None),
        (1 + np.indices((24, 24))[0] // 4 * 6 + np.indices((24, 24))[1] // 4, None),
        (ring_and_spiral(), None),
        (balls((10, 30, 30), 15, 8, 1, (4, 1, 1)), (4, 1, 1)),
    ],
    ids=["touching", "one-fills-all", "tiny-without-background", "nested-and-long", "thick-slices"],
)
def test_true_maps_give_the_objects_back(true, spacing):
    given = true_maps(true := numbered(true), spacing)
    for found in labels_of(given), maps.labels_of_target(given):
        scores = match(found, true).counts.scores()
        assert scores["f1"] == 1
        assert scores["mean_iou"] > 0.9


def test_maps_turn_with_the_image_and_end_at_no_border():
    true = balls((30, 30), 8, 6)
    np.testing.assert_array_equal(true_maps(np.rot90(true)), np.rot90(true_maps(true)))
    cut = np.array([[1, 1, 1, 1, 0, 2, 2, UNLABELLED]] * 2)
    depth = [1, 0.75, 0.5, 0.25, 0, 0.5, 1, np.nan]
    np.testing.assert_allclose(true_maps(cut)[0, :, 1], depth, atol=0.005)


def blurred_maps(true, rng):
    given = true_maps(true)
    noise = rng.normal(0, 0.05, given.shape)
    return ndimage.gaussian_filter(given + noise, [0.7] * true.ndim + [0]).astype(np.float32)


def test_tuning_mends_faint_gaps_specks_and_a_low_foreground(rng):
    true = numbered(balls((120, 120), 80, 7))
    given = blurred_maps(true, rng)
    given[..., 0] *= 0.6
    given[..., 1] = 0.5 + 0.35 * given[..., 1]
    specks = (ndimage.distance_transform_edt(true == 0) > 3) & (rng.random(true.shape) < 0.02)
    given[ndimage.binary_dilation(specks)] = 0.6
    thresholds, counts = tuning.tuned([(given, true)])
    assert thresholds.foreground < 0.4
    assert thresholds.split > 0.6
    assert thresholds.least_size > 5
    assert counts == match(labels_of(given, thresholds), true).counts
    assert counts.scores()["f1"] > 0.9 > 0.6 > match(labels_of(given), true).counts.scores()["f1"]
    assert Thresholds.of_scores(thresholds.as_scores()) == thresholds


def test_an_object_is_dropped_by_its_mean_probability_and_not_by_its_peak():
    foreground = np.array([[0.99, 0.6, 0.6, 0, 0.85, 0.85, 0, 0.3]])
    given = np.stack([foreground, foreground > 0], axis=-1)
    assert labels_of(given).tolist() == [[0, 0, 0, 0, 1, 1, 0, 0]]
    assert labels_of(given, Thresholds(least_confidence=0.4)).tolist() == [[1, 1, 1, 0, 2, 2, 0, 0]]


def saved(array, kind, **options):
    if kind == "tiff":
        tifffile.imwrite(file := io.BytesIO(), array, **options)
    elif kind == "npy":
        np.save(file := io.BytesIO(), array)
    else:
        image = Image.fromarray(array)
        if options:
            image.putpalette(options["palette"])
        image.save(file := io.BytesIO(), kind)
    return file.getvalue()


TRUE = balls((30, 36), 9, 6)
COLOURS = np.random.default_rng(0).integers(1, 255, (10, 4), np.uint8) | np.uint8([0, 0, 0, 255])
ON = {"black": [0, 0, 0], "white": [255] * 3, "clear": [9, 9, 9, 0]}
FILES = {
    "8-bit": saved(np.uint8(TRUE * 28 + 3 * (TRUE > 0)), "png"),
    "16-bit": saved(np.uint16(TRUE * 7000), "png"),
    "palette": saved(np.uint8(TRUE), "png", palette=[200] * 30),
    "float": saved(np.float32(TRUE), "tiff"),
    "above-65535": saved(np.int32(TRUE * 65536), "tiff"),
    "above-2**24": saved(np.uint32((TRUE > 0) * 2**31 + TRUE), "tiff"),
    "64-bit": saved(np.int64((TRUE > 0) * 2**40 + TRUE), "npy"),
    "array": (TRUE > 0) * 2**30 + TRUE,
    "doubles": (TRUE > 0) * 2.0**30 + TRUE,
} | {
    f"colours-on-{name}": saved(np.uint8([back, *COLOURS[1:, : len(back)]])[TRUE], "png")
    for name, back in ON.items()
}


@pytest.mark.parametrize("file", FILES)
def test_label_files_are_read_as_people_save_them(file):
    (labels,) = label_files.read(nk.get_images(FILES[file], "labels"), [0], None)
    assert are_same_objects(labels, TRUE)


def test_a_white_picture_has_no_object():
    blank = nk.get_images(saved(np.full((8, 8, 3), 255, np.uint8), "png"), "labels")
    assert not label_files.read(blank, [0], None).any()

"""The presets "self-denoise" and "segment", on images whose truth is known."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from tests.support import small
from tests.support.cells import cells, photon_counts, scribbles
from tests.support.files import write
from tests.support.marks import first_quick

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def trained(*arguments, **options):
    run = nk.preset(*arguments, **options)
    run.fit(progress=False)
    return run


@pytest.mark.parametrize("lattice", [True, "diagonal"])
def test_a_self_supervised_target_shares_no_noise_with_its_input_and_lies_at_its_place(
    rng, lattice
):
    def batch(image):
        return nk.Crops(nk.get_images([image], "L"), 8, 500, self_supervised=lattice).batch(0)

    x, y = (side[..., 0] - 0.5 for side in batch(0.5 + rng.normal(0, 0.1, (200, 200))))
    shared = np.einsum("nij,nkl->ijkl", x, y) / len(x) / 0.01
    assert abs(shared).max() < 0.25
    assert abs(np.einsum("ijij", shared)) / 64 < 0.02
    ramp = np.add.outer(np.arange(200.0), 2 * np.arange(200.0)) / 600
    x, y = (side[:, 2:-2, 2:-2] for side in batch(ramp))
    np.testing.assert_allclose(x, y, atol=1e-6)


@pytest.mark.parametrize("kind", first_quick(["gaussian", "poisson", "poisson with hot pixels"]))
def test_self_denoise_keeps_the_brightness_and_leaves_no_checkerboard(rng, kind):
    clean = 8 * cells(9)[0]  # The background has about one photon.
    clean[0, :, 32:] = clean.min()
    noisy = photon_counts(clean, 1)
    if kind == "gaussian":
        noisy = np.float32(clean + rng.normal(0, 1.5, clean.shape))
    if "hot" in kind:
        noisy[1:, 7::31, 5::29] = 4000
    run = trained("self-denoise", write("train.tif", noisy[1:]), steps=300, size=16)
    run.restore(write("new.tif", np.float32(noisy[0])), "out")
    error = tifffile.imread("out/new.tif") - clean[0]
    assert error.std() < 0.45 * (noisy[0] - clean[0]).std()
    flat, shift = error[4:-4, 36:-4], (noisy[0] - clean[0])[4:-4, 36:-4].mean()
    assert abs(flat.mean() - shift) < 0.06 * clean.min()
    assert np.ptp([flat[i::2, j::2].mean() for i in (0, 1) for j in (0, 1)]) < 0.02 * clean.min()
    scores = run.evaluate()
    assert sorted(scores) == ["brightness_shift", "relative_error", "removed"]
    assert scores["relative_error"] < 0.8


def iou(found, true):
    return (found & true).sum() / (found | true).sum()


def test_segment_learns_a_rare_class_and_scores_each_as_it_is_defined(rng):
    images, labels = cells(8)
    assert (labels == 2).mean() < 0.025
    values = np.array([0, 40, 90], np.uint8)
    for index, (image, mask) in enumerate(zip(photon_counts(images, 100), labels, strict=True)):
        part = "new" if index < 2 else "old"
        write(f"{part}/img_{index}.tif", image), write(f"{part} masks/{index}.png", values[mask])
    run = trained("segment", "old", targets="old masks", steps=150, size=32)
    found = np.stack([tifffile.imread(f"out/{n}") for n in run.restore("new", "out").written])
    scores = run.evaluate(nk.get_pairs("new", "new masks", "auto", target_mode="labels"))
    for label, value in enumerate(values):
        expected = iou(found == value, labels[:2] == label)
        assert scores[f"iou/{value}"] == pytest.approx(expected)
        assert scores[f"dice/{value}"] == pytest.approx(2 * expected / (1 + expected))
        assert expected > 0.7
    background = (labels[:2] == 0).mean()
    assert [scores[f"baseline_iou/{v}"] for v in values] == pytest.approx([background, 0, 0])
    assert scores["baseline_iou"] == pytest.approx(background / 3)
    assert run.history["validation/iou"][-1] > 0.7 > run.history["validation/baseline_iou"][-1]


@pytest.mark.slow
def test_segment_learns_from_scribbles_on_some_slices_of_a_stack():
    images, labels = cells(10)
    labels = np.uint8(labels > 0)
    drawn = scribbles(labels)
    drawn[[0, 8, 9]] = 0
    stack, masks = write("stack.tif", photon_counts(images, 30)), write("drawn.tif", drawn)
    run = trained("segment", stack, targets=masks, ignore=0, steps=100, size=32)
    assert run.evaluate()["iou"] > 0.8
    run.restore(stack, "out")
    found = tifffile.imread("out/stack.tif")
    assert (found.shape, set(found.flat)) == (labels.shape, {1, 2})
    assert iou(found[0] == 2, labels[0] == 1) > 0.8


@pytest.mark.parametrize(
    ("values", "options", "classes"),
    first_quick(
        [
            ([0, 255, 255], {}, [0, 255]),
            ([0, 1, 255], {}, [0, 1]),
            ([0, 128, 255], {"ignore": None}, [0, 128, 255]),
            ([3, 1, 2], {"ignore": 3}, [1, 2]),
        ],
        2,
    ),
)
def test_the_classes_come_from_the_masks_and_a_saved_run_and_its_script_keep_them(
    values, options, classes
):
    images, labels = cells(2, 32)
    for index in range(2):
        write(f"in/{index}.jpg", np.uint8(255 * images[index]))
        write(f"masks/{index}.png", np.uint8(values)[labels[index]])
    run = trained("segment", "in", targets="masks", steps=2, size=8, **options)
    assert [key for key in run.evaluate() if key.startswith("iou/")] == [
        f"iou/{c}" for c in classes
    ]
    run.save("run.nbkit")
    exec(run.to_script(), scope := {})
    for again in scope["run"], nk.Run.load("run.nbkit").replay(progress=False):
        small.assert_same_weights(again, run)
    assert set(np.unique(Image.open("out/" + run.restore("in", "out").written[0]))) <= set(classes)


def test_doubtful_masks_are_named():
    images, labels = cells(2, 32)

    def segment(masks, **options):
        return nk.preset("segment", list(images), targets=list(masks), **options)

    with pytest.warns(UserWarning, match="shades 0, 100, 255, and each is taken as a class"):
        segment(np.uint8([0, 100, 255])[labels])
    with pytest.raises(ValueError, match="only 1 beside 0, which means unlabelled"):
        segment(np.uint8(labels > 0), ignore=0)
    with pytest.raises(ValueError, match="2,048 different values"):
        segment(np.arange(2048).reshape(labels.shape))
    with pytest.raises(ValueError, match=r"holds 0\.5, but a class is a whole number"):
        segment(labels / 2)
    with pytest.raises(ValueError, match="needs masks as targets="):
        nk.preset("segment", list(images))


@pytest.mark.parametrize(("gain", "offset", "word"), [(0.1, 0, "darker"), (1, 2000, "brighter")])
def test_an_image_on_another_scale_of_brightness_is_named(gain, offset, word):
    counts = 10 * photon_counts(cells(3)[0], 200) + 100
    run = nk.preset("self-denoise", list(counts[1:]))
    run.predict(counts[0]), run.predict(np.full_like(counts[0], 400))
    with pytest.warns(UserWarning, match=f"mostly {word} than the training images"):
        run.predict(np.uint16(gain * counts[0] + offset))

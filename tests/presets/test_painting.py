"""The task "segment" with named classes, and without masks."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import nbkit as nk
import nbkit.functional as F
from nbkit.plots.rendering.pictures import Scale
from nbkit.run import view_of
from tests.support import large
from tests.support.large import all_is_large  # noqa: F401

NAMES = ["background", "<b>cell</b> & ü"]
DOTS = [(0, 2, [(3, 3)]), (1, 2, [(12, 12)])]


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max, size=shape).astype(dtype)


def folder_of(path, arrays):
    path.mkdir()
    for name, array in arrays.items():
        Image.fromarray(array).save(path / name)
    return path


def painted(source, name=0, steps=1, **arguments):
    run = nk.preset("segment", source, **({"classes": NAMES, "batch_size": 2} | arguments))
    run.label(name, DOTS)
    run.fit(steps=steps, progress=False)
    assert run.history["loss/cross_entropy"][-1] > 0
    return run


def test_a_folder_of_mixed_sizes_depths_and_colours(tmp_path):
    arrays = {"a.png": noise(90, 70, 3), "b.png": noise(45, 33), "c.png": noise(8, 8)}
    arrays["d.png"] = noise(50, 50, dtype=np.uint16)
    with pytest.warns(UserWarning, match="c.png"):
        run = painted(folder_of(tmp_path / "images", arrays), "b.png")
    recipe = view_of(run).recipe
    assert recipe.validation is None
    assert recipe.label_set.images.names == list(arrays)
    reasons = [recipe.label_set.why_unused(index) for index in range(4)]
    assert reasons == [None, None, "is smaller than a training crop", None]


@pytest.mark.parametrize("dims", [None, 3])
def test_a_stack_is_taken_slice_by_slice_unless_dims_is_3(tmp_path, dims):
    stack = large.tiled(tmp_path / "a.tif", noise(16, 24, 24))
    run = painted(stack, "a.tif[5]", dims=dims)
    assert len(view_of(run).recipe.data.size) == (dims or 2)
    with pytest.raises(ValueError, match="has 16 slices"):
        run.label("a.tif", DOTS)


@pytest.mark.usefixtures("all_is_large")
def test_a_large_image_is_read_only_around_its_strokes(tmp_path, monkeypatch):
    path = large.tiled(tmp_path / "a.tif", noise(600, 700, dtype=np.uint16))
    run, sizes = painted(path), large.watch_boxes(monkeypatch)
    run.label("a.tif", [(1, 2, [(300, 300)])])
    run.fit(steps=5, progress=False)
    assert 0 < sum(sizes) < 600 * 700 / 4
    assert run.history["loss/cross_entropy"].all()


def test_names_and_colours_reach_a_saved_model_and_its_results(tmp_path):
    images = folder_of(tmp_path / "images", {"a.png": noise(24, 24)})
    run = painted(images, classes=dict(zip(NAMES, ["#0000ff", "#ff8000"], strict=True)))
    labels = view_of(run).recipe.label_set
    assert (run.classes, labels.colours) == (NAMES, ["#0000ff", "#ff8000"])
    assert Scale(classes=2, units=labels.units).colours()[1].tolist() == [255, 128, 0]
    assert "classes=['#0000ff', '#ff8000']" in run.to_script()
    run.save(tmp_path / "run.nbkit")
    model = nk.load_model(tmp_path / "run.nbkit")
    model.restore(images, tmp_path / "labels")
    expected = np.array([[0, 0, 255], [255, 128, 0]])[model.predict(noise(24, 24)).argmax(axis=-1)]
    np.testing.assert_array_equal(Image.open(tmp_path / "labels/a.png"), expected)
    model.restore(images, tmp_path / "maps", probabilities=True)
    with tifffile.TiffFile(next((tmp_path / "maps").glob("*.tif"))) as file:
        assert file.imagej_metadata["Labels"] == NAMES


def test_a_loaded_run_and_its_script_go_on_alike(tmp_path):
    images = folder_of(tmp_path / "images", {f"{n}.png": noise(24, 24, seed=n) for n in range(3)})
    masks = folder_of(tmp_path / "masks", {"0.png": noise(24, 24) // 128})
    with pytest.warns(UserWarning, match="Only the 1 of 3"):
        with_masks = painted(images, "2.png", targets=masks)
    for run in painted(images), with_masks:
        run.save(tmp_path / "run.nbkit")
        loaded = nk.Run.load(tmp_path / "run.nbkit")
        for each in run, loaded:
            each.fit(steps=2, progress=False)
        exec(run.to_script(), scope := {})
        for other in loaded, scope["run"]:
            np.testing.assert_array_equal(other.history["loss"], run.history["loss"])


@pytest.mark.parametrize(
    ("held", "arguments", "values", "ignore"),
    [
        ([0, 1], {}, [0, 1], None),
        ([0, 255], {}, [0, 255], None),
        ([0, 1, 255], {}, [0, 1], 255),
        ([0, 1, 2], {"ignore": 0}, [1, 2], 0),
        ([0, 1], {"classes": ["a", "b", "not yet drawn"]}, [0, 1, 2], None),
        ([0, 255], {"classes": {"cell": 255, "membrane": 0}}, [255, 0], None),
    ],
)
def test_names_are_given_to_the_values_of_masks(held, arguments, values, ignore):
    mask = np.repeat(np.uint8(held), 24 * 24 // len(held)).reshape(24, 24)
    arguments = {"classes": NAMES} | arguments
    run = nk.preset("segment", [noise(24, 24)], targets=[mask], **arguments)
    data = view_of(run).recipe.data
    assert (data.classes, data.ignore, run.classes) == (values, ignore, list(arguments["classes"]))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, r"classes=\['background', 'cell'\]"),
        ({"classes": ["cell"]}, "must name 2 to 256 classes"),
        ({"classes": ["a", "a"]}, "a name of its own"),
        ({"classes": ["a", 1]}, "a name of its own"),
        ({"classes": NAMES, "dims": 3}, "dims=3 needs slices"),
        ({"classes": NAMES, "ignore": 0}, "ignore= is for masks"),
        ({"classes": NAMES, "blank": "background"}, "blank= is for masks"),
        (
            {"classes": NAMES, "targets": [np.repeat(np.uint8([0, 1, 2]), 192).reshape(24, 24)]},
            "Pair the names with their values",
        ),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(ValueError, match=words):
        nk.preset("segment", [noise(24, 24)], **arguments)


def test_a_stroke_on_a_held_out_image_is_kept_but_changes_no_weight_and_no_score():
    images = [noise(24, 24, seed=seed) for seed in range(3)]
    runs = [
        nk.preset("segment", images, targets=[i // 128 for i in images], batch_size=2, steps=2)
        for _ in range(2)
    ]
    labels = view_of(runs[0]).recipe.label_set
    (held,) = (index for index in range(3) if labels.why_unused(index))
    with pytest.warns(UserWarning, match="is held out"):
        runs[0].label(labels.images.names[held], [(1, 40, [(12, 12)])])
    assert (labels.read(view_of(runs[0]).overrides.labels, held) == 1).all()
    for run in runs:
        run.fit(steps=2, progress=False)
    np.testing.assert_array_equal(*(run.history["loss"] for run in runs))
    assert runs[0].evaluate()["iou"] == runs[1].evaluate()["iou"]


def test_the_colour_prior_is_the_cross_entropy_with_the_classes_of_like_pixels():
    images = np.zeros((2, 80, 80, 1), np.float32)
    images[1] = 1
    model = nk.Conv(2, 1)
    model.build((80, 80, 1))
    weights = model.state_dict()
    model.load_state_dict({k: 2 * np.arange(2.0).reshape(v.shape) for k, v in weights.items()})
    targets = np.full_like(images, np.nan)
    targets[0, :20], targets[1, :20] = 0, 1
    run = nk.Run(model, nk.Arrays(images, targets, batch_size=2), nk.Adam(), loss=nk.ColourPrior())
    found = np.array([run.predict(image)[0, 0] for image in images])
    run.fit(steps=1, progress=False)
    prior = 0.96 * (0.6 * (found + np.eye(2)) / 2 + 0.4 * found.mean(axis=0)) + 0.02
    assert abs(found[0, 0] - found[1, 0]) > 0.1
    expected = -0.75 * (prior * np.log(found)).sum(axis=1).mean()
    assert run.history["loss"][0] == pytest.approx(expected, rel=2e-3)
    with pytest.raises(TypeError, match="nbkit's own layers"):
        nk.ColourPrior()(F.softmax(images.repeat(2, -1)), targets)


def walls(seed, side=160):
    """Return cells with dark walls, dark specks and noise, and the mask of the walls."""
    rng = np.random.default_rng(seed)
    pixels = np.stack(np.indices((side, side)), axis=-1)
    near = np.sort(np.linalg.norm(pixels[:, :, None] - rng.random((20, 2)) * side, axis=-1))
    mask = near[..., 1] - near[..., 0] < 4
    specks = ndimage.binary_dilation(rng.random(mask.shape) < 0.004)
    image = 170 - 70 * ndimage.gaussian_filter(1.0 * (mask | specks), 0.8)
    return np.uint8(rng.normal(image, 15).clip(0, 255)), mask


@pytest.mark.slow
def test_a_few_dabs_away_from_the_edges_give_walls_of_the_right_width():
    (image, mask), (other, truth) = walls(0), walls(1)
    run, rng = nk.preset("segment", [image], classes=["cell", "wall"]), np.random.default_rng(0)
    for value, room, radius in (0, 7, 4), (1, 1.5, 1):
        inside = np.argwhere(ndimage.distance_transform_edt(mask == value) > room)
        run.label(0, [(value, radius, [point]) for point in rng.choice(inside, 15).tolist()])
    run.fit(steps=600, progress=False)
    found = run.predict(other).argmax(axis=-1) == 1
    assert (found & truth).sum() / (found | truth).sum() > 0.7


@pytest.mark.slow
def test_a_second_class_is_learnt_after_a_long_time_with_one():
    image, mask = walls(0)
    run, rng = nk.preset("segment", [image], classes=["cell", "wall"]), np.random.default_rng(0)
    for value, room, radius in (0, 7, 4), (1, 1.5, 1):
        inside = np.argwhere(ndimage.distance_transform_edt(mask == value) > room)
        run.label(0, [(value, radius, [point]) for point in rng.choice(inside, 15).tolist()])
        run.fit(steps=300 if value else 1000, progress=False)
        assert value or run.predict(image)[..., 1].mean() > 0.005
    found = run.predict(image).argmax(axis=-1) == 1
    assert (found & mask).sum() / (found | mask).sum() > 0.6


@pytest.mark.slow
def test_a_small_image_is_learnt_by_its_brightness_and_not_by_the_place_of_its_strokes():
    mask = np.indices((48, 48))[1] >= 24
    images = [np.uint8(50 + 120 * each + noise(48, 48) // 8) for each in (mask, mask.T)]
    run = nk.preset("segment", images, classes=["dark", "bright"])
    run.label(0, [(0, 2.5, [(5, 19), (42, 19)]), (1, 2.5, [(5, 28), (42, 28)])])
    run.fit(steps=300, progress=False)
    assert (run.predict(images[1]).argmax(axis=-1) == mask.T).mean() > 0.97

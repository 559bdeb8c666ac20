"""The preset "instances": what it makes of label images, and its scores and thresholds."""

import json
import runpy
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image
from safetensors import safe_open

import nbkit as nk
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.images.objects import maps, tuning
from nbkit.images.objects.watershed import Thresholds
from nbkit.nn.tracing import receptive_field
from nbkit.run import view_of
from tests.support import small
from tests.support.objects import assigned_scores, balls, picture, true_maps

pytestmark = pytest.mark.usefixtures("in_tmp_path")
TINY = {"size": 24, "batch_size": 4}


def made(count=3, shape=(48, 48), seed=0):
    labels = [balls(shape, 12, 6, seed + number) for number in range(count)]
    return list(map(picture, labels)), labels


def pairs(images, labels, axes=None):
    return nk.get_pairs(images, labels, "auto", target_mode="labels", axes=axes)


def saved(folder, arrays, **metadata):
    Path(folder).mkdir()
    for number, array in enumerate(arrays):
        axes = {"axes": "ZYX"[-array.ndim :], **metadata}
        tifffile.imwrite(f"{folder}/{number}.tif", np.uint16(array), imagej=True, metadata=axes)
    return folder


def parts(run):
    recipe = view_of(run).recipe
    return recipe.data, recipe.validation


def whole(crops):
    return WholePairs(crops.window_cutter, crops.preprocessing)


@pytest.fixture(scope="module")
def trained():
    images, labels = made(4)
    with nk.preset("instances", images, targets=labels, steps=60, **TINY) as run:
        run.fit(progress=False)
        yield run


def test_it_parts_touching_objects_and_scores_what_predict_gives(trained):
    images, labels = made(2, (60, 70), seed=10)
    images, labels = [*images, images[0][:20, :15]], [*labels, labels[0][:20, :15]]
    scores = trained.evaluate(pairs(images, labels))
    found = list(map(trained.predict, images))
    assert (found[0].dtype, found[0].shape) == (np.int32, (60, 70))
    counts = {"true_objects": sum(len(np.unique(each)) - 1 for each in labels)}
    counts["found_objects"] = sum(each.max() for each in found)
    assert scores == pytest.approx(assigned_scores(zip(found, labels, strict=True)) | counts)
    assert scores["f1"] > 0.85
    for key, value in trained.evaluate().items():
        assert key.endswith("objects") or trained.history[f"validation/{key}"][-1] == value


def test_an_empty_field_has_no_objects(trained):
    empty = np.zeros((40, 40), int)
    scores = trained.evaluate(pairs([picture(empty)], [empty]))
    assert (scores["true_objects"], scores["found_objects"]) == (0, 0)
    assert np.isnan(scores["f1"])


def test_every_copy_of_the_model_has_the_thresholds(trained):
    thresholds = trained.model.image_encoding.thresholds
    assert thresholds.split == trained.history["validation/threshold/split"][-1]
    trained.save("run.nbkit")
    trained.save_weights("weights.safetensors")
    trained.to_onnx("model.onnx")
    assert nk.load_model("run.nbkit").image_encoding.thresholds == thresholds
    best = nk.load_model("run.nbkit", best=True).image_encoding.thresholds
    assert best == trained.best.model.image_encoding.thresholds is not None
    notes = {note.key: note.value for note in onnx.load("model.onnx").metadata_props}
    for metadata in notes, safe_open("weights.safetensors", "np").metadata():
        assert json.loads(metadata["thresholds"]) == {"version": 1, **thresholds._asdict()}


def test_thresholds_follow_from_the_weights_whether_or_not_the_step_was_validated(monkeypatch):
    def marked(examples):  # Thresholds that tell any two outputs apart.
        return Thresholds(least_size=int(100 * examples[0][0].sum())), tuning.Counts()

    monkeypatch.setattr(tuning, "tuned", marked)
    images, labels = made()
    seen = {}
    note = nk.every(1, lambda now: seen.update({now.step: now.model.image_encoding.thresholds}))
    options = {"steps": 3, "validate_every": 2, "callbacks": [note], **TINY}
    run = nk.preset("instances", images, targets=labels, **options)
    run.fit(progress=False)
    assert len({seen[1], seen[2], seen[3]}) == 3
    for step in 3, 2, 1:
        run.rewind(step)
        run.save("run.nbkit")
        for model in run.model, nk.load_model("run.nbkit"):
            assert model.image_encoding.thresholds == seen[step]


def test_of_one_image_a_strip_is_held_out_and_the_run_goes_on_from_its_files():
    (image,), (labels,) = made(1, (40, 100))
    image[:8, :8] = 9000  # Training needs this end, so the other is held out.
    files = {"source": saved("images", [image]), "targets": saved("labels", [labels])}
    with nk.preset("instances", **files, steps=2, directory="run", **TINY) as run:
        run.fit(progress=False)
    train, held_out = (data.images for data in parts(run))
    assert view_of(run).recipe.is_held_out
    assert parts(run)[0].noise[1] > parts(run)[1].noise == 0
    assert 16 <= held_out[0].shape[1] <= 50
    np.testing.assert_array_equal(np.hstack([train[0], held_out[0]])[..., 0] * 65535, image)
    np.testing.assert_array_equal(
        np.hstack([train.targets[0], held_out.targets[0]])[..., 0], labels
    )
    for again in (
        nk.Run.load("run"),
        nk.preset("instances", **files, steps=2, directory="run", **TINY),
    ):
        small.assert_same_run(again, run)
        np.testing.assert_equal(again.evaluate(), run.evaluate())
        np.testing.assert_equal(parts(again)[0].batch(5), parts(run)[0].batch(5))


def test_the_strip_is_not_that_with_an_artefact():
    (image,), (labels,) = made(1, (80, 80))
    for corner in np.s_[:8, :8], np.s_[-8:, -8:]:
        (marked := image.copy())[corner] = 9000
        _, held_out = parts(nk.preset("instances", [marked], targets=[labels], **TINY))
        assert held_out.images.stored_pixels(0).max() < 9000


def test_regions_are_checked_and_overlapping_ones_are_not_held_out():
    whole = pairs(*made(1))
    data = nk.Crops(whole.region(rows=(0, 30)), 16, 2, instances=True)
    for start, is_held_out in (29, False), (30, True):
        held_out = whole.region(rows=(start, 48))
        run = nk.Run(nk.Conv(2, 1), data, nk.Adam(), loss="bce", validation=held_out)
        assert view_of(run).recipe.is_held_out == is_held_out
    np.testing.assert_array_equal(held_out.region((2, 5), (7, 9))[0], whole[0][32:35, 7:9])
    with pytest.raises(ValueError, match="rows' stop"):
        whole.region(rows=(0, 49))
    with pytest.raises(ValueError, match="takes their sigmoid"):
        nk.Run(nk.Conv(2, 1), data, nk.Adam())


@pytest.mark.parametrize(("shape", "spacing", "axis"), [((40, 28, 28), 2, 0), ((60, 32, 48), 2, 2)])
def test_one_volume_is_cut_through_all_slices_unless_its_planes_are_small(shape, spacing, axis):
    labels = balls(shape, 20, 7, spacing=(spacing, 1, 1))
    images = saved("images", [picture(labels)], unit="um", spacing=spacing)
    train, held_out = parts(nk.preset("instances", images, targets=saved("labels", [labels])))
    (first,), (second,) = whole(train).shapes, whole(held_out).shapes
    assert np.flatnonzero(np.not_equal(first, shape)).tolist() == [axis]
    assert first[axis] + second[axis] == shape[axis]
    entry = train.images.entries[0]
    starts = entry.page, entry.top or 0, entry.left
    kept = labels[tuple(slice(at, at + side) for at, side in zip(starts, first, strict=True))]
    np.testing.assert_array_equal(whole(train).part(0)[1], true_maps(kept, (spacing, 1, 1)))


def test_undrawn_slices_and_ignored_pixels_count_nowhere():
    labels = balls((20, 40, 64), 30, 7)
    images, drawn = saved("images", [picture(labels)]), np.zeros_like(labels)
    drawn[[5, 12]] = labels[[5, 12]]
    drawn[5, :10] = 999
    with pytest.warns(UserWarning, match="18 of 20 slices are blank"):
        run = nk.preset("instances", images, targets=saved("labels", [drawn]), ignore=999)
    in_order = sorted(parts(run), key=lambda data: data.images.entries[0].left)
    y = np.concatenate([whole(data).part(0)[1] for data in in_order], axis=2)[..., 0]
    np.testing.assert_array_equal(
        np.isnan(y), (drawn == 999) | ~drawn.any(axis=(1, 2), keepdims=True)
    )
    scores, held_out = run.evaluate(), map(parts(run)[1].images.entries[0].part_of, drawn)
    assert scores["true_objects"] == sum(len(set(p.ravel()) - {0, 999}) for p in held_out)
    assert scores["labelled"] == pytest.approx(0.1 * 7 / 8)


def test_a_binary_mask_is_taken_piece_by_piece():
    images, labels = made()
    with pytest.warns(UserWarning, match="each separate piece is taken as one object"):
        nk.preset("instances", images, targets=[each > 0 for each in labels])


def test_large_objects_get_a_deeper_network_and_larger_crops():
    def planned(radius, specks=0):
        labels = [balls((203, 201), 4, radius, seed) for seed in range(2)]
        labels = [
            np.maximum(each, 9 * balls(each.shape, specks + 1, 3) * bool(specks)) for each in labels
        ]
        run = nk.preset("instances", list(map(picture, labels)), targets=labels)
        model = view_of(run).recipe.model
        assert model.output_shape(parts(run)[0].x_shape) == parts(run)[0].y_shape
        return receptive_field(model)[0].multiple, isinstance(model, nk.UNet), parts(run)[0].size[0]

    assert planned(10) == (8, True, 64)
    assert planned(20) == (8, False, 128)
    assert planned(40, specks=20) == (16, True, 128)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda labels: labels * 0, {}, "hold no object"),
        (lambda labels: labels / 7, {}, "an object's number is whole"),
        (lambda labels: labels + 1, {}, "Give the background the value 0"),
        (picture, {}, "only one or two pixels"),
        (lambda labels: labels.repeat(2, 0).repeat(2, 1), {}, "Check the files"),
        (
            lambda labels: labels,
            {"validation": nk.Arrays(np.zeros((2, 8, 8, 1)), batch_size=2)},
            "cannot be Arrays",
        ),
        (lambda labels: labels, {"ignore": 0}, "0 is the background"),
        (lambda labels: labels, {"classes": [0, 1]}, "classes= is for the task 'segment'"),
        (lambda labels: labels, {"metrics": {"f1": "f1"}}, "which is built in"),
    ],
)
def test_mistakes_are_named(change, options, message):
    images, labels = made(2)
    with pytest.raises(ValueError, match=message):
        nk.preset("instances", images, targets=list(map(change, labels)), **options)


def test_jpeg_labels_and_slices_with_their_own_numbers_are_refused():
    labels = balls((16, 32, 32), 12, 7)
    Image.fromarray(np.uint8(20 * labels[8])).save("a.jpg")
    with pytest.raises(ValueError, match=r"a\.jpg is a JPEG"):
        nk.preset("instances", saved("plane", [picture(labels[8])]) + "/0.tif", targets="a.jpg")
    renumbered = [(labels + 20 * np.arange(16)[:, None, None]) * (labels > 0)]
    files = {"source": saved("images", [picture(labels)]), "targets": saved("labels", renumbered)}
    with pytest.raises(ValueError, match="change their number from one slice to the next"):
        nk.preset("instances", **files)
    assert parts(nk.preset("instances", **files, dims=2))[0].along is None


@pytest.mark.slow
def test_a_script_and_a_worker_give_the_same_run():
    (image,), (labels,) = made(1, (40, 100))
    files = {"source": saved("images", [image]), "targets": saved("labels", [labels])}
    run = nk.preset("instances", **files, steps=30, **TINY)
    run.fit(progress=False)
    run.to_script("train.py")
    small.assert_same_run(runpy.run_path("train.py", run_name="__main__")["run"], run)
    with nk.connect(workers=1) as cluster:
        session = cluster.session("objects")
        remote = nk.preset("instances", **files, steps=30, on=session, **TINY)
        remote.fit(progress=False)
        small.assert_same_run(remote, run)
        assert remote.evaluate() == run.evaluate()
        assert len(remote.restore("images", "out").written) == 2
        served = session.register(remote.model).predict(image)
    np.testing.assert_array_equal(served, tifffile.imread("out/0.tif"))
    np.testing.assert_array_equal(served, run.predict(image))


@pytest.mark.slow
def test_touching_objects_in_thick_slices_are_parted():
    first, second = (balls((16, 48, 48), 40, 8, seed, (3, 1, 1)) for seed in range(2))
    images = saved("images", [picture(first)], unit="um", spacing=3)
    run = nk.preset(
        "instances", images, targets=saved("labels", [first]), steps=200, size=(8, 24, 24)
    )
    run.fit(progress=False)
    assert assigned_scores([(run.predict(picture(second)), second)])["f1"] > 0.8


def test_the_maps_of_a_volume_are_made_once_by_several_threads(monkeypatch):
    labels, calls, packed = balls((16, 32, 32), 12, 7), [], maps.packed
    files = pairs(saved("images", [picture(labels)]), saved("labels", [labels]))
    data = nk.Crops(files, (4, 16, 16), 8, instances=True, normalize=True)
    data.workers = 4

    def slowly(*given):
        calls.append(time.sleep(0.1))
        return packed(*given)

    monkeypatch.setattr(maps, "packed", slowly)
    data.batch(0)
    assert len(calls) == 1


@pytest.mark.parametrize(("count", "left"), [(1, 10), (3, 0)])
def test_a_run_on_regions_goes_on_with_the_same_parts(count, left):
    images, labels = made(count, (40, 120))
    files = pairs(saved("images", images), saved("labels", labels)).region(columns=(left, 110))
    options = {"steps": 2, "directory": "run", **TINY}
    with nk.preset("instances", files, **options) as first:
        first.fit(progress=False)
    with nk.preset("instances", files, **options) as second:
        assert second.steps_done == 2
        for before, after in zip(parts(first), parts(second), strict=True):
            np.testing.assert_equal(before.batch(0), after.batch(0))
        with pytest.raises(ValueError, match="takes whole images"):
            second.restore(files, "found")


def test_the_crops_of_any_task_fit_in_a_region():
    region = nk.get_images(made()[0], "auto").region((0, 24), (0, 24))
    assert parts(nk.preset("upscale", region))[0].y_shape == (24, 24, 1)

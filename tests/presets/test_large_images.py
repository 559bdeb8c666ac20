"""Presets train on, score, save and load images that they never read whole."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.images import mosaic, origins
from nbkit.images.units import survey
from nbkit.inference.tiles import tiled_model
from nbkit.run import view_of
from tests.support import large

pytestmark = pytest.mark.usefixtures("all_is_large")
all_is_large = large.all_is_large


def regions(run):
    recipe = view_of(run).recipe
    entries = (data.images.entries[0] for data in (recipe.data, recipe.validation))
    return [np.s_[e.top : e.top + e.height, e.left : e.left + e.width] for e in entries]


def scores_of_whole(run, images, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("nbkit.batches.crops.by_windows", lambda *_: False)
        patch.setattr(origins, "MOST_PIXELS", 10**9)
        return run.evaluate(images)


@pytest.mark.parametrize(
    ("task", "depth"),
    [
        ("denoise", ()),
        ("upscale", ()),
        ("segment", ()),
        ("pairs", ()),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("autoencode", ()), ("denoise", (24,)), ("segment", (24,))]
        ),
    ],
)
def test_scores_are_those_of_the_whole_image(tmp_path, monkeypatch, task, depth):
    x, mask = large.scene(depth, (121, 450 if task in ("segment", "pairs") else 203))
    targets = {"segment": mask, "pairs": np.float32(10_000 + 9000.0 * mask)}.get(task)
    if targets is not None:
        targets[..., :70, :90] = 255 if task == "segment" else np.nan
        targets = large.tiled(tmp_path / "y.tif", targets)
    run = nk.preset(
        task, large.tiled(tmp_path / "x.tif", x), targets=targets, size=16, batch_size=2
    )
    run.step(3)
    images = nk.get_images(tmp_path / "x.tif", "auto")
    if targets is not None:
        images = images.with_targets(nk.get_images(targets, {"pairs": "auto"}.get(task, "labels")))
    expected = scores_of_whole(run, images, monkeypatch)
    monkeypatch.setattr(tiled_model, "TILE", 48)
    monkeypatch.setattr(tiled_model, "SMALL_IMAGE", 0)
    boxes = large.watch_boxes(monkeypatch)
    assert run.evaluate(images) == pytest.approx(dict(expected), rel=1e-4, abs=1e-6)
    assert sum(size > 1000 for size in boxes) > 2


@pytest.mark.slow
def test_self_denoise_measures_and_simulates_shared_noise_in_pieces(tmp_path, rng):
    from scipy import ndimage

    noise = ndimage.uniform_filter1d(rng.normal(0, 300, (200, 900)), 3)
    x = np.uint16(2000 + 900.0 * large.scene(sides=noise.shape)[1] + noise)
    run = nk.preset("self-denoise", large.tiled(tmp_path / "x.tif", x), size=16, batch_size=2)
    run.step(2)
    scores = run.evaluate()
    assert scores["simulated"] == 1
    assert 0 < scores["relative_error"] < 2


def test_a_saved_run_goes_on_with_the_same_regions_and_batches(tmp_path):
    x, mask = large.scene()
    paths = large.tiled(tmp_path / "x.tif", x), large.tiled(tmp_path / "y.tif", mask)
    run = nk.preset("segment", paths[0], targets=paths[1], size=16, batch_size=2)
    run.step(2)
    run.save(tmp_path / "run.nbkit")
    loaded = nk.Run.load(tmp_path / "run.nbkit")
    assert regions(loaded) == regions(run)
    for each in run, loaded:
        each.step(2)
    np.testing.assert_array_equal(loaded.history["loss"], run.history["loss"])


def test_a_run_from_before_pieces_goes_on_with_its_batches(tmp_path, monkeypatch):
    x, mask = large.scene((3,))
    paths = large.tiled(tmp_path / "x.tif", x), large.tiled(tmp_path / "y.tif", mask)
    monkeypatch.setattr(origins, "MOST_PIXELS", 10**9)
    monkeypatch.setattr(mosaic, "WINDOWS", 4)

    def made():
        pairs = nk.get_pairs(*paths, "auto", target_mode="labels")
        data = nk.Crops(pairs, 8, 2, classes=[0, 1, 2], sampling="labels", normalize="per-image")
        return nk.Run(nk.Conv(3, 3), data, nk.Adam(), loss="cross_entropy")

    with monkeypatch.context() as before:
        before.setattr(survey, "VERSION", 2)
        before.setattr(mosaic, "LARGE_PLANE", 10**9)
        (old := made()).step(2)
        old.save(tmp_path / "run.nbkit")
        expected = view_of(old).recipe.data.batch(5)
    for run in (
        nk.Run.load(tmp_path / "run.nbkit"),
        nk.Run.load(tmp_path / "run.nbkit", data=view_of(made()).recipe.data),
    ):
        np.testing.assert_array_equal(view_of(run).recipe.data.batch(5), expected)
    assert not np.array_equal(view_of(made()).recipe.data.batch(5), expected)


@pytest.mark.parametrize("task", ["denoise", "segment"])
def test_the_strip_of_a_mostly_empty_slide_is_on_its_tissue(tmp_path, rng, task):
    x, mask = np.uint16(rng.normal(10_000, 600, (512, 640))), np.zeros((512, 640), np.uint8)
    x[160:384, 200:424], mask[160:384, 200:424] = large.scene(sides=(224, 224))
    targets = large.tiled(tmp_path / "y.tif", mask) if task == "segment" else None
    run = nk.preset(task, large.tiled(tmp_path / "x.tif", x), targets=targets, size=16)
    trained, held_out = regions(run)
    for value in 1, 2:
        shares = [(mask[part] == value).sum() / (mask == value).sum() for part in regions(run)]
        assert 0.03 < shares[1] < 0.35 < shares[0]
    mask[trained] = 9
    assert not (mask[held_out] == 9).any()


def test_scribbles_on_a_large_plane_are_found_and_all_crops_have_some(tmp_path):
    x, mask = large.scene(sides=(400, 500))
    drawn = np.full_like(mask, 255)
    drawn[[50, 200, 333], 100:180] = mask[[50, 200, 333], 100:180] > 0
    paths = large.tiled(tmp_path / "x.tif", x), large.tiled(tmp_path / "y.tif", drawn)
    data = view_of(nk.preset("segment", paths[0], targets=paths[1], size=16)).recipe.data
    assert (data.classes, data.ignore) == ([0, 1], 255)
    assert not any(np.isnan(y).all() for step in (0, 90) for y in data.batch(step)[1])


def test_a_target_that_is_blank_wherever_it_is_sampled_is_no_mask(tmp_path, monkeypatch):
    monkeypatch.setattr(mosaic, "WINDOWS", 1)
    x, _ = large.scene()
    target = np.zeros_like(x)
    target[128:, 160:192] = x[128:, 160:192]  # Past the last whole window.
    paths = large.tiled(tmp_path / "x.tif", x), large.tiled(tmp_path / "y.tif", target)
    run = nk.preset("pairs", paths[0], targets=paths[1], size=16)
    assert not view_of(run).recipe.data.preprocessing.targets.mask


def test_a_picture_is_refused_as_a_mask_before_it_is_all_read(tmp_path, monkeypatch):
    path = large.tiled(tmp_path / "x.tif", large.scene()[0])
    other, boxes = (
        large.tiled(tmp_path / "y.tif", large.scene(seed=1)[0]),
        large.watch_boxes(monkeypatch),
    )
    with pytest.raises(ValueError, match=r"y.tif holds many different values.*picture"):
        nk.preset("segment", path, targets=other)
    assert len(boxes) == 1

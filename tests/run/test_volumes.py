"""Volumes through a run: its data, its scores, and what it stores."""

import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from sklearn.metrics import jaccard_score

import nbkit as nk
from tests.support import small

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def array_of(stack):
    return tifffile.imread(io.BytesIO(stack))


def ssim(a, b):
    options = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    return structural_similarity(a, b, **options)


@pytest.mark.parametrize("depth", [12, 5])
def test_a_volume_is_scored_as_a_whole(depth):
    clean = array_of(small.stack((depth, 16, 16)))
    noisy = (clean + np.random.default_rng(0).normal(0, 9, clean.shape)).clip(0, 255).astype("B")
    pairs = nk.get_pairs([noisy], [clean], "auto", axes="ZYX")
    model = nk.Residual(nk.Conv(1, 3), zero_init=True)
    run = nk.Run(model, nk.Crops(pairs, (4, 8, 8), 2), nk.Adam(0.01))
    run.step(5)
    scores, found = run.evaluate(pairs), run.model(noisy[None, ..., None] / np.float32(255))
    for prefix, result in ("", found[0, ..., 0].clip(0, 1)), ("baseline_", noisy / 255):
        assert scores[f"{prefix}psnr"] == pytest.approx(
            peak_signal_noise_ratio(clean / 255, result, data_range=1)
        )
        expected = ssim(clean / 255, result) if depth > 11 else [*map(ssim, clean / 255, result)]
        assert scores[f"{prefix}ssim"] == pytest.approx(np.mean(expected), abs=1e-4)


def test_the_baseline_of_upscaling_enlarges_each_slice():
    large = array_of(small.stack((4, 16, 16)))
    pairs = nk.get_pairs([large[:, ::2, ::2]], [large], "auto", axes="ZYX")
    data = nk.Crops(pairs, (4, 8, 8), 1, scale=2)
    model = nk.Sequential(nk.Conv(1, 1), nk.Upsample((1, 2, 2)))
    run = nk.Run(model, data, nk.Adam(), validation=pairs, validate_every=1)
    run.step(1)
    planes = [Image.fromarray(p / np.float32(255)).resize((16, 16)) for p in large[:, ::2, ::2]]
    expected = pytest.approx(
        peak_signal_noise_ratio(large / 255, np.array(planes, float).clip(0, 1))
    )
    assert run.evaluate()["baseline_psnr"] == expected
    assert run.history["validation/baseline_psnr"][-1] == expected


def test_only_labelled_slices_are_scored_and_a_wrong_one_is_the_hardest():
    volume = array_of(small.stack())
    masks = np.uint8(volume > 127)
    masks[7] = 1 - masks[7]
    masks[[0, 1, 5]] = 9
    pairs = nk.get_pairs([volume], [masks], "auto", target_mode="labels", axes="ZYX")
    pairs = pairs.with_unlabelled([0, 1, 5])
    data = nk.Crops(pairs, (4, 8, 8), 4, classes=[0, 1], sampling="labels", normalize="per-image")
    run = nk.Run(nk.Conv(2, (3, 1, 1)), data, nk.Adam(0.3), loss="cross_entropy")
    run.step(80)
    ((x, _),) = data.whole_pairs()
    drawn, found = masks < 9, run.model(x).argmax(-1)
    expected = jaccard_score(masks[drawn], found[drawn])
    assert run.evaluate(pairs)["iou/1"] == pytest.approx(expected)
    ranked = [name for name, _ in run.hardest(12)]
    assert (ranked[0], len(ranked)) == ("image 0[7]", 9)


@pytest.mark.parametrize("is_dataset", [False, True])
@pytest.mark.parametrize("is_torch", [False, True])
def test_arrays_and_datasets_of_volumes(is_dataset, is_torch):
    x = np.random.default_rng(0).random((8, 5, 6, 7, 2), np.float32)
    y = np.int64(x[..., 1] > x[..., 0])
    data, options = nk.Arrays(x, y, batch_size=4), {}
    if is_dataset:
        data = torch.utils.data.TensorDataset(torch.tensor(x).movedim(-1, 1), torch.tensor(y))
        options = {"batch_size": 4}
    model = torch.nn.Conv3d(2, 2, 1) if is_torch else nk.Conv(2, 1)
    options |= {"loss": "cross_entropy", "validation": data, "validate_every": 60}
    with nk.Run(model, data, nk.Adam(0.2), **options) as run:
        run.step(60)
        assert run.evaluate()["iou"] == pytest.approx(run.history["validation/iou"][-1], abs=1e-3)
        assert run.evaluate()["iou"] > 0.9


def test_arrays_warn_of_volumes_with_the_channels_first():
    with pytest.warns(UserWarning, match=r"x.transpose\(0, 2, 3, 4, 1\)"):
        nk.Arrays(np.zeros((2, 1, 8, 8, 8), np.uint8), batch_size=1)


def steered(run):
    run.step(4)
    run.exclude([3])
    run.step(3)
    run.rewind(5)
    run.set_data(augment=False, batch_size=2)
    run.step(3)
    return run


@pytest.mark.parametrize("source", ["file", "bytes", "interleaved"])
def test_a_run_on_volumes_is_replayed_loaded_and_scripted_to_the_bit(source):
    Path("a.tif").write_bytes(small.stack())
    images = {
        "file": nk.get_images("a.tif", "auto"),
        "interleaved": nk.get_images(array_of(small.stack((6, 2, 8, 8))), "auto", axes="ZTYX"),
    }.get(source)
    run = steered(small.volume_run(images, validate_every=2))
    small.assert_same_run(run.replay(progress=False), run)
    run.to_script("again.py")
    small.assert_same_weights(runpy.run_path("again.py", run_name="__main__")["run"], run)
    run.save("run.nbkit")
    recipe = run._view.recipe
    loaded = nk.Run.load(
        "run.nbkit", None if source == "file" else recipe.data, validation=recipe.validation
    )
    for each in run, loaded:
        each.step(2)
    small.assert_same_weights(loaded, run)

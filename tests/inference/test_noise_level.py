"""A denoiser for all levels leaves alone the images whose noise is below its reach."""

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from scipy import ndimage

import nbkit as nk
from tests.support.files import untrained, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CLEAN = np.float32(np.add.outer(np.sin(np.arange(96) / 9), np.arange(80) > 30) / 4 + 0.35)[
    ..., None
]
BLIND = {"noise": (0, 0.2), "noise_power": 3}


def noisy(counts):
    return np.float32(CLEAN + np.random.default_rng(0).normal(0, counts / 255, CLEAN.shape))


def blurring(image=CLEAN, **options):
    blur = nk.Conv(1, 3).build((8, 8, 1))
    blur.load_state_dict({"weight": np.full((1, 1, 3, 3), 1 / 9), "bias": [0]})
    return untrained(nk.get_images([image], "L"), blur, **options)


def effect(run, x):
    change = run.model(x) - x
    return float(((run.predict(x) - x) * change).sum() / np.square(change).sum())


def test_the_effect_grows_with_the_images_noise():
    run = blurring(**BLIND)
    for counts in 0, 1, 3:
        np.testing.assert_array_equal(run.predict(noisy(counts)), noisy(counts))
    assert effect(run, noisy(5.1)) == pytest.approx(0.55, abs=0.3)
    np.testing.assert_array_equal(run.predict(noisy(7)), run.model(noisy(7)))
    mostly_black = noisy(10)
    mostly_black[20:] = 0
    assert effect(run, mostly_black) == pytest.approx(1)
    for options in {"noise": 0.1}, {"noise": (0, 0.2)}, BLIND | {"noise": (0.01, 0.2)}:
        assert effect(blurring(**options), noisy(1)) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["texture", "drawing"])
def test_fine_detail_on_half_of_a_clean_image_is_no_noise(kind):
    grain = ndimage.gaussian_filter(noisy(60) - CLEAN, 0.7)
    image = noisy(1)
    image[48:] += grain[48:] if kind == "texture" else (grain[48:] > 0.1) / 4
    np.testing.assert_array_equal(blurring(**BLIND).predict(image), image)


def sample(name, counts):
    images = nk.sample_images("L")
    image = images[images.names.index(name)]
    return np.float32(image + np.random.default_rng(0).normal(0, counts / 255, image.shape))


@pytest.mark.parametrize(
    ("name", "counts"), [("grass.png", 0), ("grass.png", 3), ("gravel.png", 1)]
)
def test_a_nearly_clean_image_that_is_texture_all_over_is_left_alone(name, counts):
    image = sample(name, counts)
    np.testing.assert_array_equal(blurring(**BLIND).predict(image), image)


@pytest.mark.parametrize(("name", "counts"), [("gravel.png", 5), ("grass.png", 15)])
def test_noise_on_texture_all_over_is_removed_also_if_it_is_clipped(name, counts):
    run, image = blurring(**BLIND), sample(name, counts)
    for each in image, image.clip(0.1, 0.7), image[:16, :16]:
        assert effect(run, each) > 0.95


def test_noise_that_is_only_in_the_bright_parts_is_removed_also_by_an_export():
    light = ndimage.gaussian_filter(np.where(CLEAN > 0.7, 0.7, 0.002), 2)
    run, image = blurring(**BLIND), np.float32(np.random.default_rng(0).poisson(light * 200) / 200)
    image += noisy(1) - CLEAN
    np.testing.assert_array_equal(run.predict(image), run.model(image))
    result = run.model.to_torch()(torch.from_numpy(image.transpose(2, 0, 1)[None]))
    np.testing.assert_allclose(result.detach()[0, 0], run.model(image)[..., 0], atol=1e-5)


@pytest.mark.parametrize("rows", [1, 2, 3, 9])
def test_a_narrow_image_is_judged_alike_by_predict_and_an_export(rows):
    run, image = blurring(**BLIND), noisy(20)[:rows]
    run.model.to_onnx("model.onnx")
    inputs = {"input": image.transpose(2, 0, 1)[None]}
    (result,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    np.testing.assert_allclose(result[0, 0], run.predict(image)[..., 0], atol=1e-4)


def test_each_slice_is_judged_in_the_units_of_training():
    stack = np.uint16(2000 * np.stack([noisy(1), noisy(20)]))[..., 0]
    blurring(stack[0], normalize=(0, 2000), **BLIND).save("run.nbkit")
    nk.load_model("run.nbkit").restore(write("a.tif", stack), "out", axes="ZYX")
    result = tifffile.imread("out/a.tif")
    np.testing.assert_array_equal(result[0], stack[0])
    assert result[1, 1:-1, 1:-1].std() < 0.98 * stack[1, 1:-1, 1:-1].std()


def test_exports_judge_each_image_as_predict_does():
    grass = [sample("grass.png", counts)[200:296, :80] for counts in (0, 3, 5, 7, 10)]
    run, batch = blurring(**BLIND), np.stack([noisy(counts) for counts in (1, 5.1, 20)] + grass)
    assert any(0.1 < effect(run, image) < 0.9 for image in grass)
    run.model.to_onnx("model.onnx")
    expected = np.stack([run.predict(image) for image in batch]).transpose(0, 3, 1, 2)
    x = batch.transpose(0, 3, 1, 2)
    (result,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(result, expected, atol=1e-4)
    np.testing.assert_allclose(run.model.to_torch()(torch.tensor(x)).detach(), expected, atol=1e-4)

"""Each loss and its gradient, against PyTorch or scikit-image."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from nbkit.backend import get_device
from nbkit.nn.losses import to_loss
from tests.support import small
from tests.support.harness import Bench, check_by_differences

SHAPE, VOLUMES = (3, 13, 17, 5), (2, 3, 4, 7, 5)


def dice(found, true):
    found, true = found.flatten(0, -2), true.flatten(0, -2)
    return 1 - (2 * (found * true).sum(0) / (found + true).sum(0)).mean()


def cross_entropy(x, y):
    return functional.cross_entropy(x.movedim(-1, 1), y.movedim(-1, 1))


def one_hot(classes):
    return functional.one_hot(classes[..., 0].long(), SHAPE[-1]).double()


CASES = {
    "mse": ("mse", "values", functional.mse_loss),
    "l1": ("l1", "values", functional.l1_loss),
    "charbonnier": ("charbonnier", "values", lambda x, y: ((x - y) ** 2 + 1e-6).sqrt().mean()),
    "huber": ("huber", "values", functional.huber_loss),
    "bce": ("bce", "values", functional.binary_cross_entropy_with_logits),
    "probabilities": ("cross_entropy", "values", cross_entropy),
    "classes": ("cross_entropy", "classes", lambda x, y: cross_entropy(x, one_hot(y))),
    "dice": ("dice", "classes", lambda x, y: dice(x.softmax(-1), one_hot(y))),
    "dice beside bce": (
        {"dice": 2, "bce": 0.5},
        "values",
        lambda x, y: (
            2 * dice(x.sigmoid(), y) + functional.binary_cross_entropy_with_logits(x, y) / 2
        ),
    ),
    "a function in a sum": (
        {(lambda x, y: (x * y).mean() ** 2): 3, "l1": 1},
        "values",
        lambda x, y: 3 * (x * y).mean() ** 2 + functional.l1_loss(x, y),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_pytorch(variant, rng, name):
    assert_like_pytorch(variant, rng, name, SHAPE)


@pytest.mark.parametrize("name", CASES)
def test_volumes_match_pytorch_too(rng, name):
    assert_like_pytorch(get_device("cpu"), rng, name, VOLUMES)


def assert_like_pytorch(variant, rng, name, shape):
    loss, kind, theirs = CASES[name]
    x = 20 * rng.standard_normal(shape)
    y = rng.random(shape) if kind == "values" else rng.integers(0, 5, (*shape[:-1], 1))
    y = y / y.sum(-1, keepdims=True) if name == "probabilities" else y
    leaf = torch.tensor(x, requires_grad=True)
    (expected := theirs(leaf, torch.tensor(y))).backward()
    bench = Bench(variant)
    value, gradient = bench.function(lambda x: to_loss(loss)(x, y), [x], np.ones(()))
    bench.close(value, expected.detach())
    bench.close(gradient, leaf.grad)


def test_ssim_is_scikit_images(rng):
    from skimage.metrics import structural_similarity

    clean = np.stack(small.pictures(2)) / 255
    noisy = clean + 0.1 * rng.standard_normal(clean.shape)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    scores = [
        structural_similarity(*pair, data_range=1, **options)
        for pair in zip(noisy, clean, strict=True)
    ]
    assert to_loss("ssim")(noisy, clean) == pytest.approx(1 - np.mean(scores), rel=1e-4)
    check_by_differences(to_loss("ssim"), [noisy, clean], rng)


def test_ssim_of_volumes_is_scikit_images_and_takes_thin_ones(rng):
    from skimage.metrics import structural_similarity

    clean = rng.random((1, 12, 13, 14, 1))
    noisy, ssim = clean + 0.3 * rng.standard_normal(clean.shape), to_loss("ssim")
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    score = structural_similarity(noisy[0], clean[0], data_range=1, **options)
    assert ssim(noisy, clean) == pytest.approx(1 - score, rel=1e-4)
    clean[0, 1, 6, 6] = np.nan
    assert ssim(noisy[:, :2], clean[:, :2]) == pytest.approx(ssim(noisy[0, :2], clean[0, :2]))


def test_a_function_must_give_one_number():
    with pytest.raises(ValueError, match=r"one element.*\(4, 8, 8, 3\).*F\.mean"):
        small.run(loss=lambda output, target: output - target)

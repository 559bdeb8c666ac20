"""Every layer's output and gradients, on every back end, against PyTorch."""

import numpy as np
import pytest
import torch

import nbkit as nk
from nbkit.backend import get_device
from tests.support.harness import Bench
from tests.support.twins import from_torch, to_torch, twin

CASES = [
    (nk.Conv(5, 3), (7, 9, 3)),
    (nk.Conv(17, 4, stride=2), (9, 8, 5)),
    (nk.Conv(3, 3, stride=3, padding=0, dilation=2), (11, 13, 9)),
    (nk.Conv(1, 5, dilation=3), (5, 6, 1)),
    (nk.ConvTranspose(3, 4, 2, 1), (5, 3, 18)),
    (nk.ConvTranspose(20, 3, 3), (3, 4, 2)),
    (nk.ConvTranspose(2, 2, 3), (4, 1, 7)),
    (nk.ConvTranspose(4, 5, 1, 3), (6, 5, 3)),
    (nk.Sequential(nk.ConvTranspose(5, 4, 2, 0), nk.Tanh(), nk.Conv(3, 4, padding=0)), (1, 1, 7)),
    (nk.Dense(11), (37,)),
    (nk.Dense(4), (3, 5, 6)),
    (nk.ReLU(), (3, 5, 7)),
    (nk.LeakyReLU(0.3), (3, 5, 7)),
    (nk.Tanh(), (19,)),
    (nk.Sigmoid(), (3, 5, 7)),
    (nk.PixelShuffle(3), (4, 5, 18)),
    (
        nk.Sequential(nk.Tanh(), nk.Conv(8, 3), nk.Sigmoid(), nk.Tanh(), nk.PixelShuffle(2)),
        (5, 5, 2),
    ),
    (nk.Sequential(nk.Dense(9), nk.Tanh(), nk.Dense(3), nk.Sigmoid()), (5,)),
    (nk.Autoencoder(nk.Encoder([5, 9], 4), nk.Decoder([9, 5], 3)), (12, 8, 3)),
    (nk.Autoencoder(nk.Encoder([5, 9], 4), nk.Decoder([9, 5], 1)), (13, 10, 1)),
    (nk.BatchNorm(), (5, 7, 3)),
    (nk.BatchNorm(eps=0.1), (41, 53, 20)),
    (nk.BatchNorm(), (70,)),
    (nk.Upsample(3), (2, 5, 7)),
    (nk.Upsample(2, mode="bilinear"), (4, 5, 3)),
    (nk.Conv(6, 3, groups=6, padding_mode="reflect"), (5, 4, 6)),
    (nk.Conv(12, 3, 2, groups=3, bias=False, padding_mode="circular"), (5, 4, 6)),
    (
        nk.Sequential(nk.MaxPool(2), nk.GELU(), nk.AvgPool(3, 2, 1), nk.SiLU(), nk.Identity()),
        (9, 10, 3),
    ),
    (nk.GroupNorm(3), (5, 7, 12)),
    (nk.GroupNorm(1), (4, 4, 3)),
    (nk.LayerNorm(), (3, 5, 40)),
    (nk.UNet([3, 5], 2), (9, 7, 1)),
    (nk.Attention(3), (4, 5, 12)),
    (nk.Residual(nk.LayerNorm(), nk.Attention(1)), (19, 5)),
    (nk.Sequential(nk.Flatten(), nk.Dense(24), nk.Reshape((2, 3, 4))), (3, 2, 5)),
    (nk.Reshape((5, 2, 3)), (3, 2, 5)),
    (nk.Residual(nk.Conv(9, 3), nk.Residual(nk.Tanh()), nk.Conv(4, 1)), (5, 6, 4)),
    (nk.Parallel(nk.Conv(2, 3), nk.Tanh(), nk.Sequential(nk.Conv(17, 1), nk.ReLU())), (4, 5, 3)),
    (nk.Autoencoder(nk.Encoder([(2, 3), 4], 4), nk.Decoder([(2, 2, 2), (3, 1)], 3)), (9, 12, 3)),
    (nk.Autoencoder(nk.Encoder([5, 7], 2), nk.Decoder([6, 4], 3), skips=True), (11, 6, 3)),
    (nk.Autoencoder(nk.Encoder([4], 2, latent=5), nk.Decoder([4], 1, size=(7, 6))), (7, 6, 1)),
    (nk.Residual(nk.Conv(4, 3, 2), shortcut=nk.Conv(4, 1, 2), zero_init=True), (5, 6, 3)),
    (
        nk.Autoencoder(
            nk.Encoder([3, 4], 2, blocks=1),
            nk.Decoder([4, (2, 1)], 3, blocks=1),
            skips=True,
            residual=True,
        ),
        (7, 6, 3),
    ),
    (nk.Sequential(nk.Conv(8, (1, 4), (2, 1), (0, 2)), nk.PixelShuffle((1, 4))), (7, 6, 3)),
    # Volumes.
    (nk.Conv(6, (1, 3, 2), (1, 2, 1), dilation=(1, 1, 2), padding_mode="reflect"), (3, 5, 6, 2)),
    (nk.Sequential(nk.ConvTranspose(5, (2, 4, 3), 2), nk.Tanh()), (1, 1, 1, 7)),
    (
        nk.Sequential(nk.MaxPool((1, 2, 2)), nk.AvgPool(3, 2, 1), nk.Upsample((3, 1, 2))),
        (5, 9, 6, 3),
    ),
    (nk.Sequential(nk.PixelShuffle(2), nk.Upsample((1, 2, 2), "trilinear")), (2, 3, 4, 16)),
    (
        nk.Sequential(nk.GroupNorm(2), nk.Attention(2), nk.LayerNorm(), nk.GlobalAvgPool()),
        (2, 3, 4, 6),
    ),
    (nk.Sequential(nk.BatchNorm(), nk.Dense(5), nk.Reshape((3, 2, 5, 4))), (2, 3, 4, 3)),
    (nk.UNet([3, 4, 5], 2, strides=[(1, 2, 2), 2], kernels=[(1, 3, 3), 3, 3]), (3, 7, 5, 1)),
    (
        nk.Autoencoder(
            nk.Encoder([3, (2, 2)], 2, strides=[(1, 2, 2), 2]),
            nk.Decoder([4, 3], 1, strides=[2, (1, 2, 2)]),
            skips=True,
        ),
        (3, 7, 6, 1),
    ),
    (
        nk.Autoencoder(
            nk.Encoder([4], 2, latent=5, strides=[(1, 2, 2)]),
            nk.Decoder([4], 1, size=(3, 5, 4), strides=[(1, 2, 2)]),
        ),
        (3, 5, 4, 1),
    ),
]


@pytest.mark.parametrize(("model", "shape"), CASES, ids=[repr(model) for model, _ in CASES])
def test_output_and_gradients_match_pytorch(variant, rng, model, shape):
    device = variant
    for parameter in model.build(shape, seed=1).parameters().values():
        parameter.value += rng.uniform(0, 0.05, parameter.value.shape)
    bench, module = Bench(device), twin(model)
    x = rng.standard_normal((3, *shape)).astype(np.float32)
    tx = to_torch(x).requires_grad_()
    ty = module(tx)
    dy = rng.standard_normal(from_torch(ty).shape).astype(np.float32)
    ty.backward(to_torch(dy))

    y, dx, grads = bench.both_ways(model, x, dy)
    assert y.shape[1:] == model.output_shape(shape)
    bench.close(y, from_torch(ty))
    bench.close(dx, from_torch(tx.grad))
    for key, parameter in module.named_parameters():
        # Attention's softmax ignores the keys' bias, whose gradient is rounding alone.
        bench.close(grads[key], parameter.grad, 1 if key.endswith("key.bias") else 1e-6)
    bench.close(model(x, device=device), from_torch(twin(model).eval()(tx)))


def test_an_embedding_matches_pytorch_and_gives_nan_for_an_unknown_number(device, rng):
    model, numbers = nk.Embedding(200, 30).build((4,)), rng.integers(0, 200, (3, 4))
    table = torch.tensor(model.state_dict()["weight"])
    assert table.std() == pytest.approx(1, abs=0.05)
    expected = torch.nn.Embedding.from_pretrained(table)(torch.tensor(numbers))
    np.testing.assert_array_equal(model(numbers, device=device), expected)
    assert np.isnan(model([0, 200, -1, 0.5], device=device)[:, 0]).tolist() == [0, 1, 1, 1]


def test_dropout_keeps_the_mean_and_masks_its_gradient_alike_on_every_back_end(device):
    model = nk.Parallel(nk.Dropout(0.25), nk.Dropout(0.25)).build((50, 40, 5))
    x, dy = np.ones((4, 50, 40, 5)), np.ones((4, 50, 40, 10))
    y, dx, _ = Bench(device).both_ways(model, x, dy)
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.005)
    np.testing.assert_allclose(dx, y[..., :5] + y[..., 5:], rtol=1e-6)
    for a, b in (y[..., :5], y[..., 5:]), (y[0], y[1]), (y[..., 0], y[..., 1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03
    plain = Bench(get_device("reference")).both_ways(model, x, dy)[0]
    np.testing.assert_array_equal(y == 0, plain == 0)
    assert (model(x, device=device) == 1).all()

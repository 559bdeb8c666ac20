"""Every layer's output and gradients, on every back end, against PyTorch."""

import numpy as np
import pytest

import nbkit as nk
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
]


@pytest.mark.parametrize(("model", "shape"), CASES, ids=[repr(model) for model, _ in CASES])
def test_output_and_gradients_match_pytorch(device, rng, model, shape):
    bench, module = Bench(device), twin(model.build(shape, seed=1))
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
        bench.close(grads[key], parameter.grad)
    bench.close(model(x, device=device), from_torch(module.eval()(tx)))

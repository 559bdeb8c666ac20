"""What is fused, and what is never computed or copied."""

import numpy as np

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import get_device, ops
from nbkit.backend.elementwise import Elementwise
from tests.support.harness import Bench
from tests.support.torch_functional import compare

X = np.ones((2, 6, 6, 4))


def operations(function, *arrays, dy=None):
    (bench := Bench(get_device("cpu"))).function(function, arrays, dy)
    return bench.program.operations


def test_a_chain_with_broadcasts_slices_and_a_sum_is_one_pass_that_stores_nothing():
    def chain(x, gain):
        a, b = F.chunk(x.permute(0, 2, 1, 3), 2)
        return F.mean(F.where(a > b, F.gelu(a * gain), F.exp(b) + F.randn_like(b)) ** 2)

    (only,) = operations(chain, X, np.ones(2))
    assert (len(only.writes), len(only.reductions)) == (0, 1)


def test_activations_and_their_gradients_go_into_the_convolutions():
    layers = nk.Conv(4, 3), nk.ReLU(), nk.ConvTranspose(4, 1), nk.Tanh(), nk.Dense(4)
    (bench := Bench(get_device("cpu"))).both_ways(nk.Sequential(*layers).build(X.shape[1:]), X, X)
    found = [op for op in bench.program.operations if isinstance(op, ops.Convolve)]
    assert [op.activation != ops.IDENTITY for op in found[:3]] == [True, True, False]
    assert [op.gate is not None for op in found[3:]] == [True, True, False]
    assert not any(op.writes for op in bench.program.operations if isinstance(op, Elementwise))


def test_residual_sums_and_biases_gradients_need_no_pass_of_their_own():
    blocks = (nk.Residual(nk.Conv(4, 3), nk.ReLU(), nk.ConvTranspose(4, 1)) for _ in range(2))
    model = nk.Sequential(nk.Conv(4, 1), nk.ReLU(), *blocks, nk.Conv(4, 1)).build(X.shape[1:])
    (bench := Bench(get_device("cpu"))).both_ways(model, X, X)
    found = bench.program.operations
    assert not any(isinstance(op, Elementwise) for op in found)
    assert sum(getattr(op, "addend", None) is not None for op in found) == 4


def test_what_nothing_uses_is_not_computed():
    found = operations(lambda x, w: (F.conv2d(x, w), x + 1)[1], X, np.ones((4, 4, 1, 1)))
    assert list(map(type, found)) == [Elementwise]


def test_a_chain_too_long_for_one_pass_is_cut(device, rng):
    def long(F, x, *others):
        for index in range(120):
            x = F.sin(x) + others[index % 30] / 9
        return x

    compare(Bench(device), long, list(rng.random((31, 3, 50))), rng)

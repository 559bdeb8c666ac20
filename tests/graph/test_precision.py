"""The rewrite for mixed precision."""

import numpy as np
import pytest

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import BFLOAT16, FLOAT32, get_device, ops
from nbkit.graph.node import Scope, scope
from tests.graph.random_graphs import RandomGraph
from tests.support import small
from tests.support.harness import Bench
from tests.support.marks import first_quick


def in_a_layer(graph):
    def function(*tensors):
        with scope(Scope("layer")):
            return graph(F, *tensors)

    return function


@pytest.mark.parametrize("count", first_quick([20, 60]))
def test_random_graphs_are_near_float32_and_agree_with_the_reference(device, rng, count):
    """One rounding that falls the other way may move a value past a kink, so errors are norms."""
    reference, errors = Bench(get_device("reference")), []
    for seed in range(3 if device.name.startswith("cuda") else count):
        graph = RandomGraph(seed)
        arguments = in_a_layer(graph), graph.arrays, rng.standard_normal(graph.arrays[0].shape)
        exact = reference.function(*arguments)
        defined, found = (
            b.function(*arguments, dtype=BFLOAT16) for b in (reference, Bench(device))
        )
        for results in zip(exact, defined, found, strict=True):
            size = max(np.linalg.norm(results[0]), graph.arrays[0].size ** 0.5)
            assert np.linalg.norm(results[2] - results[1]) < 0.05 * size, seed
            errors.append(np.linalg.norm(results[2] - results[0]) / size)
    assert 1e-4 < np.percentile(errors, 80) < 0.02
    assert max(errors) < 0.5


def step_of(model, precision="bf16"):
    run = nk.Run(model, small.crops(), nk.Adam(), precision=precision, device="reference")
    run.step()
    return run._view.driver._loop.engine._program


def test_the_ends_of_a_model_stay_float32_and_its_inside_does_not():
    layers = nk.Conv(8, 3), nk.BatchNorm(), nk.ReLU(), nk.Conv(8, 3), nk.ReLU(), nk.Conv(3, 3)
    found = step_of(nk.Residual(*layers)).operations
    forward = [op for op in found if isinstance(op, ops.Convolve) and not op.transposed]
    types = [(op.x.dtype, op.weight.dtype, op.out.dtype) for op in forward]
    assert types == [
        (FLOAT32, FLOAT32, BFLOAT16),
        (BFLOAT16, BFLOAT16, BFLOAT16),
        (BFLOAT16, BFLOAT16, FLOAT32),
    ]
    assert forward[1].activation != ops.IDENTITY
    sums = [r.buffer for op in found for r in getattr(op, "reductions", ())]
    gradients = [op.out for op in found if isinstance(op, ops.WeightGradient)]
    assert {buffer.dtype for buffer in sums + gradients} == {FLOAT32}


def test_volumes_train_in_bfloat16_about_as_in_float32(rng):
    x = rng.random((2, 4, 8, 8, 1), np.float32)
    model, data = nk.UNet([4, 8], 1, batch_norm=True), nk.Arrays(x, x, batch_size=2)
    runs = [
        nk.Run(model, data, nk.SGD(0.05), precision=p, device="reference") for p in ("bf16", "fp32")
    ]
    for run in runs:
        run.fit(steps=4)
    rounded, exact = (run.history["loss"] for run in runs)
    assert 0 < abs(rounded / exact - 1).max() < 0.03


@pytest.mark.parametrize("middle", [nk.GELU, lambda: nk.Attention(2), nk.LayerNorm])
def test_it_nearly_halves_the_working_memory(middle):
    def model():
        blocks = (nk.Residual(middle(), nk.Conv(16, 1), nk.ReLU()) for _ in range(6))
        return nk.Sequential(nk.Conv(16, 3), *blocks, nk.Conv(3, 1))

    assert step_of(model()).nbytes < 0.65 * step_of(model(), "fp32").nbytes

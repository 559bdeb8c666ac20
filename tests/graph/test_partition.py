"""Ranks that each have some rows of a batch compute what one device does, for any graph."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import Plan, ops
from nbkit.functional.tensor import Tensor, node
from nbkit.graph.gradients import differentiate
from nbkit.graph.lowering import lower
from nbkit.graph.node import placeholder
from nbkit.graph.partition import Partition
from nbkit.graph.trace import Trace
from nbkit.nn import array_code
from tests.graph.random_graphs import RandomGraph
from tests.support.harness import Bench, Float64Device


def over_ranks(function, arrays, shares):
    """A loss and its weights' gradients, summed over the ranks, and the number of exchanges."""
    barrier, posted = threading.Barrier(len(shares), timeout=20), {}

    def rank(rows):
        bench, plan, trace = Bench(Float64Device()), Plan(), Trace()
        x, *weights = leaves = [placeholder(array.shape) for array in arrays]
        with trace.active():
            loss = node(function(*map(Tensor, leaves)))
        roots = [loss, *differentiate(loss, weights).values()]

        def exchange(total, part):
            posted[rows] = part.copy()
            barrier.wait()
            total[...] = sum(posted[share] for share in shares)
            barrier.wait()

        def all_reduce(buffer):
            plan.add(ops.Call(exchange, (total := plan.buffer(buffer.shape), buffer)))
            return total

        own = placeholder((len(rows), *x.shape[1:]))
        if len(shares) > 1:
            roots = list(map(Partition(roots, {x: own}, rows, all_reduce).partial, roots))
        given = [bench.key, arrays[0][rows], arrays[0], *arrays[1:]]
        inputs = dict(zip([trace.key, own, *leaves], map(bench.put, given), strict=True))
        inputs.pop(x if len(shares) > 1 else own)
        results = [bench.blank(*root.shape) for root in roots]
        lower(plan, zip(roots, results, strict=True), inputs)
        plan.compile(bench.device).run()
        return list(map(bench.get, results)), sum(
            isinstance(op, ops.Call) for op in plan.operations
        )

    with ThreadPoolExecutor(len(shares)) as pool:
        parts, exchanges = zip(*pool.map(rank, shares), strict=True)
    return [sum(terms) for terms in zip(*parts, strict=True)], exchanges[0]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_give_the_same_loss_and_gradients(seed):
    graph = RandomGraph(seed, steps=6, batch=5)

    def loss(*tensors):
        y = graph(F, *tensors)
        return F.mean((y + F.randn_like(y)) ** 2)

    shares = [range(2), range(2, 3), range(3, 5)]
    (alone, _), (shared, _) = (over_ranks(loss, graph.arrays, s) for s in ([range(5)], shares))
    for actual, expected in zip(shared, alone, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


def test_the_samples_of_volumes_are_not_exchanged(rng):
    def loss(x, down, up):
        y = F.max_pool3d(F.tanh(F.conv3d(x, down, padding=1)), (1, 2, 2))
        y = F.interpolate(F.conv_transpose3d(y, up, stride=(1, 2, 2)), (4, 5, 6), mode="trilinear")
        return F.mean(F.pad(F.interpolate(y, scale_factor=2), (1, 1) * 3, "reflect") ** 2)

    arrays = [rng.standard_normal(s) for s in [(3, 2, 4, 4, 2), (3, 2, 3, 3, 3), (3, 2, 1, 2, 2)]]
    (alone, _), (shared, exchanges) = (
        over_ranks(loss, arrays, shares) for shares in ([range(3)], [range(2), range(2, 3)])
    )
    assert exchanges == 0
    for actual, expected in zip(shared, alone, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


def test_array_code_may_mix_samples(rng):
    class Centre(nk.Layer):
        def forward(self, x):
            return x - x.mean(axis=0)

        def backward(self, x, dy):
            return dy - dy.mean(axis=0)

    class Norm(nk.Loss):
        def forward(self, output, target):
            return np.linalg.norm(output - target)

        def backward(self, output, target):
            return (output - target) / self.forward(output, target)

    def loss(x, w):
        centred = array_code.layer_output(Centre(), x * w)
        return Tensor(array_code.loss_value(Norm(), node(centred**2), node(x)))

    x, w = rng.random((5, 3)), rng.random(3)
    (value, gradient), _ = over_ranks(loss, [x, w], [range(2), range(2, 5)])
    error = ((x - x.mean(axis=0)) * w) ** 2 - x
    np.testing.assert_allclose(value, np.linalg.norm(error))
    expected = (2 * error * (error + x) / w).sum(axis=0) / np.linalg.norm(error)
    np.testing.assert_allclose(gradient, expected)


def test_only_what_mixes_samples_needs_an_exchange_inside_the_step(rng):
    def apart(x, w):
        return F.mean(F.softmax(F.conv2d(x, w).reshape(4, -1)) ** 2) + F.sum(w**2)

    def mixed(x, w):
        return apart(x - F.mean(x), w)

    arrays, shares = [rng.random((4, 5, 5, 2)), rng.random((3, 2, 3, 3))], [range(2), range(2, 4)]
    assert [over_ranks(loss, arrays, shares)[1] for loss in (apart, mixed)] == [0, 1]

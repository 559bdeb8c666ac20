"""Each function's output and gradients, against PyTorch and against finite differences."""

import functools
import inspect

import numpy as np
import pytest

import nbkit.functional as F
from nbkit.base import random
from nbkit.functional.tensor import node
from nbkit.graph import gradients
from nbkit.graph.normalization import moments, normalize
from tests.functional import cases
from tests.support.harness import Bench, Float64Device, check_by_differences
from tests.support.torch_functional import compare, evaluate


@pytest.mark.parametrize("name", cases.CASES)
def test_output_and_gradients_match_pytorch(variant, rng, name):
    function, *shapes = cases.CASES[name]
    compare(Bench(variant), function, cases.arguments(shapes, rng), rng)


@pytest.mark.parametrize("name", cases.SMOOTH)
def test_gradients_match_finite_differences(rng, name):
    function, *shapes = cases.SMOOTH[name]
    check_by_differences(functools.partial(function, F), cases.arguments(shapes, rng), rng)


@pytest.mark.parametrize(("axes", "groups"), [((0, 1), 6), ((1,), 2), ((1,), 1), ((), 1)])
def test_the_gradient_of_normalising_matches_finite_differences(rng, axes, groups):
    def normalized(*tensors):
        x, weight, bias = map(node, tensors)
        return normalize(x, weight, bias, moments(x, axes, groups), axes, groups, 0.01)

    check_by_differences(normalized, cases.arguments([(3, 5, 6), (6,), (6,)], rng), rng)


def test_the_cases_use_every_function_and_every_gradient(monkeypatch, rng):
    used = set()

    def noting(name, rule):
        return lambda *args: used.add(name) or rule(*args)

    for name, rule in gradients.RULES.items():
        monkeypatch.setitem(gradients.RULES, name, noting(name, rule))
    for function, *shapes in cases.SMOOTH.values():
        check_by_differences(functools.partial(function, F), cases.arguments(shapes, rng), rng)
    tested_elsewhere = {"normalize", "array_code", gradients.Function.NORMAL_CDF}
    assert gradients.RULES.keys() - used == tested_elsewhere
    text = inspect.getsource(cases)
    missing = {name for name in F.__all__ if f"F.{name}(" not in text and name not in cases.CASES}
    assert missing == {
        "Tensor",
        "as_tensor",
        "no_grad",
        "rand",
        "randint",
        "randn",
        "rand_like",
        "randn_like",
    }


def test_whole_random_numbers_are_uniform_between_their_bounds(device):
    (drawn,) = Bench(device).function(lambda: F.randint(-2, 5, (100, 700)), [])
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == list(range(-2, 5))
    np.testing.assert_allclose(counts, 10_000, rtol=0.04)


def test_no_gradient_flows_through_what_is_made_under_no_grad():
    def function(x):
        with F.no_grad():
            fixed = x * x
        return fixed * x

    x = np.array([2.0, 3.0])
    assert Bench(Float64Device()).function(function, [x], np.ones(2))[1].tolist() == [4, 9]


def test_losses_refuse_shapes_that_would_broadcast_and_classes_that_are_none():
    with pytest.raises(ValueError, match=r"output of shape \(3, 1\) and targets of shape \(3,\)"):
        F.mse_loss(np.ones((3, 1)), np.ones(3))
    with pytest.raises(ValueError, match=r"must have the shape \(3,\)"):
        F.cross_entropy(np.ones((3, 4)), np.ones(4))
    for wrong in 2, -1, 0.5:
        assert np.isnan(F.cross_entropy(np.ones((2, 2)), [0, wrong]))


def test_random_numbers_have_their_distributions_and_are_alike_on_every_back_end(device):
    def draw(x):
        return F.cat([F.rand_like(x), F.randn_like(x), F.randn_like(x)])

    like = [np.zeros((100, 500, 1))]
    (drawn,) = Bench(device, key := random.step_key(0, 0)).function(draw, like)
    uniform, normal, other = drawn.reshape(-1, 3).T
    levels = np.array([0.01, 0.1587, 0.5, 0.8413, 0.99])
    np.testing.assert_allclose(np.quantile(uniform, levels), levels, atol=0.01)
    np.testing.assert_allclose(np.quantile(normal, levels), [-2.326, -1, 0, 1, 2.326], atol=0.05)
    (later,) = Bench(device, random.step_key(0, 1)).function(draw, like)
    series = [uniform, normal, other, np.roll(normal, 1), later[..., 1].ravel()]
    assert np.abs(np.corrcoef(series) - np.eye(5)).max() < 0.02
    np.testing.assert_allclose(
        drawn, Bench(Float64Device(), key).function(draw, like)[0], atol=1e-5
    )


def test_extreme_values_give_no_nan_where_pytorch_gives_none(device, rng):
    x = np.array([-1e30, -200, -30, -1e-30, 0, 1e-30, 30, 200, 1e30])
    for name in "sigmoid", "tanh", "softplus", "silu", "gelu", "relu", "abs", "softmax":
        function = lambda F, x, name=name: getattr(F, name)(x)  # noqa: E731
        ours = Bench(device).function(functools.partial(function, F), [x], np.ones(9))
        for actual, expected in zip(ours, evaluate(function, [x], np.ones(9)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7, err_msg=name)

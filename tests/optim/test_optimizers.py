import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nbkit as nk
from nbkit.backend import elementwise, ops
from nbkit.nn import Parameter
from nbkit.optim.multi import parameters_by_group
from tests.support import small
from tests.support.harness import Bench

# Numbers that Intel's neon computed with its own GradientDescentMomentum.
NEON = json.loads((Path(__file__).parents[1] / "files/neon-momentum.json").read_text())


def layer_with(*values):
    return SimpleNamespace(params={str(i): Parameter(value) for i, value in enumerate(values)})


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


@pytest.mark.parametrize("case", NEON, ids=lambda case: str(case["args"]))
def test_momentum_reproduces_neon(case):
    optimizer, layer = nk.GradientDescentMomentum(**case["args"]), layer_with(*case["params"])
    for step in case["steps"]:
        for parameter, grad in zip(layer.params.values(), step["grads"], strict=True):
            parameter.grad = grad
        optimizer.optimize([layer], step["epoch"])
        values = flat(parameter.value for parameter in layer.params.values())
        np.testing.assert_allclose(values, flat(step["params_after"]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", NEON, ids=lambda case: str(case["args"]))
def test_the_fused_update_reproduces_neon(device, case):
    optimizer, bench = nk.GradientDescentMomentum(**case["args"]), Bench(device)
    w = bench.put(flat(case["params"]))
    velocity, norm, halted = bench.put(np.zeros((1, w.size))), bench.blank(1), bench.put([0])
    for count, step in enumerate(case["steps"], 1):
        g, settings = (
            bench.put(flat(step["grads"])),
            bench.put(optimizer.settings_of_update(step["epoch"], count)),
        )
        update = ops.Update(w, g, velocity, settings, norm, halted, optimizer.kernel_rule)
        bench.run(elementwise.squared_norm(g, norm), update)
        np.testing.assert_allclose(bench.get(w), flat(step["params_after"]), rtol=0, atol=1e-5)


def test_both_clips_both_decays_and_the_parameter_clip_together():
    layer = layer_with([1.0, -1.0, 0.0])
    layer.params["0"].grad = [3, -4, 0]  # The norm is 5 before any clipping, so s is 0.5.
    arguments = {"gradient_clip_norm": 2.5, "gradient_clip_value": 3.5, "param_clip_value": 0.81}
    nk.GradientDescentMomentum(0.1, 0, wdecay=0.1, l1=0.2, **arguments).optimize([layer], 0)
    np.testing.assert_allclose(layer.params["0"].value, [0.81, -1 + 0.175 + 0.03, 0], atol=1e-7)


SOLVERS = [
    nk.GradientDescentMomentum(1e-3, 0.95),
    nk.SGD(1e-3, 0.95, nesterov=True),
    nk.Adam(0.05),
    nk.AdamW(0.05, wdecay=1e-4),
    nk.RMSProp(0.003, momentum_coef=0.9, schedule=nk.CosineSchedule(3000)),
    nk.Adagrad(1.5),
]


@pytest.mark.parametrize("optimizer", SOLVERS, ids=repr)
def test_solves_rosenbrock_and_round_trips(optimizer):
    copy = nk.to_optimizer(json.loads(json.dumps(optimizer.config())))
    assert copy.config() == optimizer.config() == eval(repr(optimizer), vars(nk)).config()
    layer = layer_with([0.0, 0.0])
    point = layer.params["0"]
    for step in range(3000):
        x, y = point.value
        point.grad = [2 * (x - 1) - 40 * x * (y - x * x), 20 * (y - x * x)]
        copy.optimize([layer], step)
    np.testing.assert_allclose(point.value, [1, 1], atol=0.01)


def test_reset_forgets_the_state_of_those_layers_only():
    optimizer, layers = nk.GradientDescentMomentum(1, 0.5), [layer_with([0]), layer_with([0])]
    for layer in layers:
        layer.params["0"].grad = 1
    optimizer.optimize(layers, 0)
    optimizer.reset(layers[:1])
    optimizer.optimize(layers, 1)
    assert [layer.params["0"].value[0] for layer in layers] == [-2, -2.5]


def test_clip_gradient_norm_matches_pytorch(rng):
    layer = layer_with(np.zeros((3, 4)), np.zeros(5))
    tensors = []
    for parameter in layer.params.values():
        parameter.grad = rng.standard_normal(parameter.value.shape)
        tensors.append(torch.tensor(parameter.grad))
    norm = torch.nn.utils.get_total_norm(tensors).item()
    assert nk.Adam().clip_gradient_norm(layer.params, 0.5) == pytest.approx(0.5 / norm)
    assert nk.Adam().clip_gradient_norm(layer.params.values(), 100) == 1


def test_rate_scale_and_the_momentum_schedule_apply_after_any_schedule():
    schedules = {
        "schedule": nk.StepSchedule([1], [0.5]),
        "momentum_schedule": nk.PolySchedule(4, 1),
    }
    settings = nk.SGD(0.1, 0.8, rate_scale=3, **schedules).settings_of_update(2, 1)
    assert (settings.rate, settings.momentum) == (1.5, 0.4)


def test_gradients_that_are_not_finite_change_nothing():
    layer = layer_with([1.0, 2.0])
    layer.params["0"].grad = [1, np.inf]
    with pytest.warns(UserWarning, match="not finite"):
        nk.Adam().optimize([layer], 0)
    assert layer.params["0"].value.tolist() == [1, 2]


def test_multi_optimizer_takes_name_then_nearest_container_then_class_then_default():
    layers = [
        nk.Conv(3, 1, name="own"),
        *(nk.Conv(3, 1) for _ in range(3)),
        nk.Dense(3),
        nk.Dense(3),
    ]
    inner = nk.Sequential(*layers[:2], name="inner")
    outer = nk.Sequential(inner, nk.Sequential(layers[2], name="unused"), name="outer")
    model = nk.Sequential(outer, *layers[3:]).build((2, 2, 3))
    keys = ["own", "inner", "outer", "Conv", "2", "default"]
    multi = nk.MultiOptimizer({key: nk.SGD(i + 1) for i, key in enumerate(keys)})
    assert parameters_by_group(multi, model) == {
        key: list(layer.params.values()) for key, layer in zip(keys, layers, strict=True)
    }
    for layer in layers:
        layer.params["bias"].value, layer.params["bias"].grad = 0, 1
    nk.to_optimizer(json.loads(json.dumps(multi.config()))).optimize(model, 0)
    assert [layer.params["bias"].value[0] for layer in layers] == [-1, -2, -3, -4, -5, -6]


def assign(*keys):
    return parameters_by_group(
        nk.MultiOptimizer({key: nk.Adam() for key in keys}), small.model().build((8, 8, 3))
    )


def test_patterns_are_tried_first_and_in_their_order():
    model = small.model().build((8, 8, 3))
    names = {parameter: key for key, parameter in model.parameters().items()}

    def groups(*keys):
        found = parameters_by_group(nk.MultiOptimizer({key: nk.Adam() for key in keys}), model)
        return {group: [names[p] for p in members] for group, members in found.items()}

    biases = [key for key in names.values() if key.endswith(".bias")]
    encoder = [key for key in names.values() if key.startswith("encoder.")]
    found = groups("encoder", "*.bias", "default")
    assert found["*.bias"] == biases
    assert found["encoder"] == [key for key in encoder if key not in biases]
    assert groups("*.bias", "encoder.*", "*")["*.bias"] == biases
    assert groups("encoder.*", "*.bias", "*")["encoder.*"] == encoder


def test_a_directory_knows_the_order_of_the_patterns(tmp_path):
    def run(*keys):
        return small.run({key: nk.SGD(0.1) for key in keys}, directory=tmp_path)

    with run("*.bias", "encoder.*", "default") as first:
        first.step(2)
    with pytest.raises(ValueError, match="patterns were tried in the order"):
        run("encoder.*", "*.bias", "default")
    with run("default", "*.bias", "encoder.*") as again:
        assert again.steps_done == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.Adam(-1e-3), "Adam: learning_rate must be at least 0, but got -0.001"),
        (lambda: nk.Adam(float("nan")), "learning_rate must be a finite number"),
        (lambda: nk.Adam("1e-3"), "learning_rate must be a number"),
        (lambda: nk.Adam(lr=1e-3), "no argument 'lr'. Did you mean 'learning_rate'"),
        (lambda: nk.SGD(0.1, weight_decay=1), "Did you mean 'wdecay'"),
        (lambda: nk.SGD(0.1, momentum=0.9), "Did you mean 'momentum_coef'"),
        (lambda: nk.GradientDescentMomentum(0.1, 1), "at least 0 and below 1"),
        (lambda: nk.Adam(schedule=nk.CosineSchedule), "class CosineSchedule: call it"),
        (lambda: setattr(nk.Adam(), "learning_rate", -1), "at least 0"),
        (lambda: nk.to_optimizer({"type": "adamw"}), "Did you mean 'AdamW'"),
        (lambda: nk.MultiOptimizer([nk.Adam()]), "must map names to optimizers"),
        (lambda: assign("encodr", "default"), "'encodr' matches no layer.*Did you mean 'encoder'"),
        (lambda: assign("encoder"), r"no key covers Conv\(6, 3\) at decoder.0. Add one of"),
        (lambda: assign("encoder", "decoder", "Conv"), "'Conv' matches has a nearer key"),
        (lambda: assign("*.b", "default"), "whole name of no trained.*such as 'encoder.0.weight'"),
        (lambda: assign("*", "*.bias"), "or a pattern that is tried before it"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()

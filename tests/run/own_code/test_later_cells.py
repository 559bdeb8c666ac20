"""A live run does not follow a value that a later cell changes."""

import types

import numpy as np
import pytest
import torch

import nbkit as nk
import nbkit.functional as F
from nbkit.base.outside_values import OutsideValues
from nbkit.run import view_of
from nbkit.run.control import commands
from tests.support import small

X = np.random.default_rng(0).standard_normal((20, 4)).astype("f")
SCALE, VERBOSE, CONFIG = 1.0, False, types.SimpleNamespace(sizes={"gain": np.ones(1)}, other=0)


def change(monkeypatch, name="SCALE", value=5.0):
    monkeypatch.setitem(globals(), name, value)


def scaled(x):
    return x * SCALE


class Scaled(nk.Module):
    def __init__(self):
        super().__init__()
        self.dense = nk.Dense(4)

    def forward(self, x):
        return scaled(self.dense(x))


class TorchScaled(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})

    def forward(self, x):
        if VERBOSE:
            print(x.shape)
        return scaled(super().forward(x))


class ArrayScaled(nk.Layer):
    def forward(self, x):
        return scaled(x)

    def backward(self, x, dy):
        return scaled(dy)


class ScaledRate(nk.Schedule):
    def get_learning_rate(self, learning_rate, epoch):
        return scaled(learning_rate)


def hooked():
    module = torch.nn.Linear(4, 4)
    module.load_state_dict(TorchScaled().state_dict())
    module.register_forward_hook(lambda module, x, y: scaled(y))
    return module


def trained(model, schedule=None, transform=None, **options):
    data = nk.Arrays(X, 3 * X, batch_size=8, transform=transform)
    optimizer = nk.Adam(0.1, schedule=schedule)
    run = nk.Run(model, data, optimizer, validation=data, validate_every=2, **options)
    run.step(4)
    return run


def test_compiled_steps_validation_and_rewinds_go_on_as_they_were(monkeypatch, tmp_path):
    run, twin = trained(Scaled()), trained(Scaled())
    twin.step(4)
    with monkeypatch.context() as patch:
        change(patch)
        run.rewind(1)
        run.step(7)
        run.save(tmp_path / "run.nbkit")
        run.save_weights(tmp_path / "weights.safetensors")
        with pytest.warns(UserWarning, match="SCALE has changed"):
            _ = run.model
        with pytest.warns(UserWarning, match="SCALE has changed"):
            _ = run.best.model
    small.assert_same_run(run, twin)


@pytest.mark.parametrize(
    "use",
    [
        lambda run: run.set_data(batch_size=4),
        lambda run: run.set_loss(mse=2),
        lambda run: run.predict(X[0]),
        lambda run: run.evaluate(),
        lambda run: run.hardest(),
        lambda run: run.fork(),
        lambda run: run.replay(progress=False),
        lambda run: run.to_torch(),
        lambda run: run.to_script("script.py"),
        lambda run: run.find_learning_rate(steps=5),
    ],
)
def test_whatever_would_trace_again_is_refused_until_the_value_is_back(
    use, monkeypatch, in_tmp_path
):
    run = trained(Scaled(), loss={"mse": 1, "l1": 1})
    with monkeypatch.context() as patch:
        change(patch)
        with pytest.raises(ValueError, match=r"SCALE has changed .* Set it back"):
            use(run)
    assert not run.edits
    use(run)


@pytest.mark.parametrize(
    "make",
    [
        lambda: trained(TorchScaled()),
        lambda: trained(hooked()),
        lambda: trained(nk.Sequential(nk.Dense(4), ArrayScaled())),
        lambda: trained(nk.Dense(4), transform=lambda x, y, rng: (scaled(x), y)),
        lambda: trained(nk.Dense(4), schedule=ScaledRate()),
    ],
)
def test_code_that_every_step_calls_takes_no_step_with_the_new_value(make, monkeypatch):
    run, twin = make(), make()
    twin.step(12)
    with monkeypatch.context() as patch:
        change(patch)
        with pytest.raises(ValueError, match="SCALE has changed"):
            run.step(12)
    assert run.steps_done == 4
    run.resume()
    run.wait()
    np.testing.assert_array_equal(run.history["loss"], twin.history["loss"])


def test_a_change_in_the_middle_of_training_is_noticed(monkeypatch):
    run = trained(TorchScaled(), callbacks=nk.every(7, lambda moment: change(monkeypatch)))
    with pytest.raises(ValueError, match="SCALE has changed"):
        run.step(20)
    assert run.steps_done == 7


def test_stopping_logs_no_score_of_the_changed_code(monkeypatch):
    run = trained(TorchScaled())
    view_of(run).call(commands.SetTarget(50))
    run.step()
    change(monkeypatch)
    run.stop()
    assert (run.state, run.history.steps("validation/loss")[-1]) == ("idle", 4)


def test_a_change_with_no_effect_is_accepted(monkeypatch):
    run = trained(TorchScaled())
    change(monkeypatch, "VERBOSE", True)
    run.step(2)
    assert run.predict(X[0]).shape == (4,)


def test_a_loss_that_counts_its_own_calls_trains_past_its_warm_up():
    calls = 0

    def loss(output, y):
        nonlocal calls
        calls += 1
        return min(calls / 6, 1) * (output - y).abs().mean()

    run = trained(TorchScaled(), loss=loss)
    run.fork().step()
    assert (run.state, run.steps_done) == ("idle", 4)


def test_a_losss_closure_is_watched():
    weight = 1
    run = trained(nk.Dense(4), loss=lambda output, y: weight * F.mean(F.abs(output - y)))
    weight = 9
    with pytest.raises(ValueError, match=r"weight has changed .* another loss"):
        run.set_data(batch_size=4)


@pytest.mark.parametrize("make", [Scaled, TorchScaled])
def test_runs_from_a_loop_over_a_losss_weight_all_still_predict(make):
    runs = []
    for weight in 1, 9:
        runs.append(trained(make(), loss=lambda output, y: weight * abs(output - y).mean()))  # noqa: B023
        if weight == 1:
            prediction, scores = runs[0].predict(X[0]), runs[0].evaluate()
    np.testing.assert_array_equal(runs[0].predict(X[0]), prediction)
    assert runs[0].evaluate() == scores
    assert type(runs[0].model) is type(runs[0].best.model) is make
    with pytest.raises(ValueError, match="weight has changed"):
        runs[0].hardest()


def test_a_suspended_run_can_be_saved_but_does_not_go_on(monkeypatch, tmp_path):
    run = trained(Scaled())
    view_of(run).driver.suspend()
    with monkeypatch.context() as patch:
        change(patch)
        run.save(tmp_path / "run.nbkit")
        with pytest.raises(ValueError, match="compiled again"):
            run.step()
    run.fork().step()


def test_values_are_followed_through_attributes_and_items(monkeypatch):
    values = OutsideValues([lambda: scaled(CONFIG.sizes["gain"])])
    monkeypatch.setattr(CONFIG, "other", 1)
    change(monkeypatch, value=float("1"))
    assert values.changed() == []
    CONFIG.sizes["gain"] += 1
    change(monkeypatch, "scaled", abs)
    assert sorted(values.changed()) == ["CONFIG.sizes[gain]", "scaled"]


def test_code_that_leads_to_very_many_values_leaves_room_for_the_other_roots():
    many, few = [[[0] * 64 for _ in range(64)] for _ in range(64)], [0]
    values = OutsideValues([lambda: many, lambda: few])
    many[0][0][0] = many[63][63][63] = few[0] = 1
    assert values.changed() == ["many[0][0][0]", "few[0]"]


def test_class_attributes_and_another_networks_weights_are_followed():
    class Config:
        gain = 1

    config, network = Config(), torch.nn.Linear(2, 2).requires_grad_(False)
    values = OutsideValues([lambda x: network(x) * config.gain])
    config.gain = Config.gain = 2
    network.bias.add_(1)
    assert sorted(values.changed()) == ["Config.gain", "config.gain", "network.bias"]

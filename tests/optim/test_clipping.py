"""`Run(gradient_clip_norm=)`, beside `torch.nn.utils.clip_grad_norm_`."""

import numpy as np
import pytest
import torch
from torch import nn

import nbkit as nk
from tests.support import small

X, Y = np.random.default_rng(0).normal(size=(2, 24, 6)).astype(np.float32)
DATA, LIMIT = nk.Arrays(X, Y, batch_size=8), 0.7


class Descent(nk.Optimizer):
    def update(self, value, grad, state, rate):
        value -= rate * grad


def twins():
    model = nk.Sequential(nk.Dense(12), nk.Tanh(), nk.Dense(6)).build((6,))
    module = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))
    module.load_state_dict({key: torch.tensor(value) for key, value in model.state_dict().items()})
    return model, module


def squared_error(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def backward(module, step):
    module.zero_grad()
    squared_error(module, list(map(torch.tensor, DATA.batch(step)))).backward()


def assert_close(run, module, atol=5e-6):
    for key, value in run.model.state_dict().items():
        np.testing.assert_allclose(value, module.state_dict()[key], atol=atol, err_msg=key)


@pytest.mark.parametrize(
    ("is_native", "device", "last"),
    [
        (True, "cpu", nk.SGD(0.1)),
        (True, "reference", Descent(0.1)),
        (False, "cpu", nk.SGD(0.1)),
        (False, "cpu", nk.TorchOptimizer(torch.optim.SGD, 0.1)),
    ],
)
def test_the_norm_is_that_of_all_groups_that_are_not_frozen(is_native, device, last):
    model, module = twins()
    groups = {"0": nk.SGD(0.05, 0.9), "2": last}
    run = nk.Run(
        model if is_native else module, DATA, groups, gradient_clip_norm=LIMIT, device=device
    )
    first, second = (
        torch.optim.SGD(module[0].parameters(), 0.05, 0.9),
        torch.optim.SGD(module[2].parameters(), 0.1),
    )
    norms = []
    for step in range(20):
        if step == 16:
            run.freeze("0")
            module[0].requires_grad_(False)
        backward(module, step)
        norms.append(nn.utils.clip_grad_norm_(module.parameters(), LIMIT).item())
        first.step(), second.step(), run.step()
    assert min(norms) < LIMIT < 1.2 * LIMIT < max(norms)
    assert_close(run, module)
    logged = np.hypot(run.history["gradient_norm/0"], run.history["gradient_norm/2"])
    np.testing.assert_allclose(logged, norms, rtol=1e-4)


@pytest.mark.parametrize("is_native", [True, False])
def test_each_phase_is_clipped_by_itself(is_native):
    model, module = twins()
    groups, phases = {"0": nk.SGD(0.1), "2": nk.SGD(0.1)}, dict.fromkeys("02", squared_error)
    run = nk.Run(
        model if is_native else module, DATA, groups, training_step=phases, gradient_clip_norm=0.3
    )
    run.fit(20)
    for step in range(20):
        for layer in module[0], module[2]:
            backward(module, step)
            nn.utils.clip_grad_norm_(layer.parameters(), 0.3)
            torch.optim.SGD(layer.parameters(), 0.1).step()
    assert all(run.history[f"gradient_norm/{group}"].max() > 0.4 for group in groups)
    assert_close(run, module)


@pytest.mark.parametrize("last", [nk.SGD(0.1), Descent(0.1)], ids=repr)
def test_every_back_end_clips(device, last):
    model, module = twins()
    run = nk.Run(model, DATA, {"0": nk.SGD(0.1), "2": last}, gradient_clip_norm=0.1, device=device)
    run.step(3)
    for step in range(3):
        backward(module, step)
        assert nn.utils.clip_grad_norm_(module.parameters(), 0.1) > 0.2
        torch.optim.SGD(module.parameters(), 0.1).step()
    assert_close(run, module, atol=1e-4)


def test_the_stricter_of_a_groups_limit_and_the_runs_holds():
    def trained(own, joint):
        run = small.run(nk.SGD(0.1, gradient_clip_norm=own), gradient_clip_norm=joint)
        run.fit(5)
        return run

    small.assert_same_run(trained(None, 1e6), trained(None, None))
    for own, joint in (0.01, 0.02), (0.02, 0.01):
        small.assert_same_run(trained(own, joint), trained(0.01, None))


def test_the_limit_is_part_of_the_saved_run(tmp_path):
    with small.run(small.two_groups(), gradient_clip_norm=0.01, directory=tmp_path) as run:
        run.fit(3)
    loaded, fork = nk.Run.load(tmp_path, small.crops()), run.fork()
    for each in loaded, fork:
        each.fit(3)
    small.assert_same_run(loaded, fork)
    assert "gradient_clip_norm=0.01" in run.to_script(tmp_path / "script.py")
    with pytest.raises(ValueError, match=r"gradient_clip_norm was 0\.01 and is now 1"):
        small.run(small.two_groups(), gradient_clip_norm=1, directory=tmp_path)
    with pytest.raises(ValueError, match="gradient_clip_norm must be above 0"):
        small.run(gradient_clip_norm=0)

"""Edits of the loss and the data, and averaged weights, on every back end."""

import numpy as np
import pytest
import torch
from torch.nn import functional as TF
from torch.optim.swa_utils import AveragedModel

import nbkit as nk
import nbkit.functional as F
from nbkit.batches.held_out import HeldOut
from nbkit.run import view_of
from tests.support import small, twins
from tests.support.steering import plain, steer


class Sparse(nk.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nk.Conv(4, 3), nk.Conv(3, 3)

    def forward(self, x):
        hidden = F.tanh(self.first(x))
        self.add_loss("hidden size", F.mean(hidden**2), weight=0.25)
        return self.last(hidden)


def close(model, module):
    theirs = module.state_dict()
    for key, values in model.state_dict().items():
        np.testing.assert_allclose(values, theirs[key], rtol=1e-3, atol=2e-5, err_msg=key)


def test_loss_weights_and_the_average_follow_a_pytorch_loop(device):
    model, data = plain(), small.crops()
    run = nk.Run(model, data, nk.SGD(0.05), loss={"mse": 1, "l1": 0}, ema=0.4, device=device)
    module = twins.twin(model)
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    averaged = AveragedModel(
        module, avg_fn=lambda old, new, n: old.lerp(new, 1 - min(0.4, (1 + int(n)) / (10 + int(n))))
    )
    averaged.update_parameters(module)
    losses, weights = [], {"mse": 1, "l1": 0}
    for step in range(8):
        if changes := {2: {"l1": 0.5}, 4: {"l1": 2}, 6: {"mse": 0}}.get(step):
            run.set_loss(**changes)
            weights |= changes
        run.step()
        x, y = map(twins.to_torch, data.batch(step))
        output = module(x)
        loss = weights["mse"] * TF.mse_loss(output, y) + weights["l1"] * TF.l1_loss(output, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        averaged.update_parameters(module)
        losses.append(loss.item())
    np.testing.assert_allclose(run.history["loss"], losses, rtol=1e-3)
    close(run.model, module)
    close(run.ema_model, averaged.module)


def test_the_weight_of_an_added_term_can_be_changed(device):
    run = nk.Run(Sparse(), small.crops(), nk.SGD(0.05), device=device)
    run.step()
    run.set_loss(**{"hidden size": 3})
    run.step()
    history = run.history
    expected = history["loss/mse"] + [0.25, 3] * history["loss/hidden size"]
    np.testing.assert_allclose(history["loss"], expected, rtol=1e-6)
    assert str(run.edits[0]) == "set_loss(**{'hidden size': 3.0})"


def test_changed_data_gives_the_batches_of_new_data(device):
    """The ring is full of the earlier batches when the edit comes."""
    names = small.crops().images.names
    run = nk.Run(plain(), small.crops(), nk.SGD(0.05), device=device)
    run.step(3)
    run.rewind(0)
    run.set_data(noise=(0.1, 0.3), augment=False, batch_size=3)
    run.exclude(names[1])
    kept = nk.get_images([p for i, p in enumerate(small.pictures()) if i != 1])
    data = nk.Crops(kept, 8, 3, noise=(0.1, 0.3), augment=False)
    fresh = nk.Run(plain(), data, nk.SGD(0.05), device=device)
    for each in run, fresh:
        each.step(4)
    np.testing.assert_array_equal(run.history["loss"], fresh.history["loss"])


def test_every_step_of_a_steered_run_is_reached_again(device, monkeypatch):
    monkeypatch.setattr("nbkit.run.state.snapshots.SHORTEST_GAP", 0)
    options = {"loss": {"mse": 1, "l1": 0}, "ema": 0.9, "device": device}
    run = steer(nk.Run(plain(), small.crops(), nk.Adam(1e-2), **options))
    replay = run.replay(progress=False)
    small.assert_same_run(run, replay)
    small.assert_same_weights(run.ema_model, replay.ema_model)
    losses, edits = run.history["loss"], run.edits
    for step in 13, 7, 3, 1:
        run.rewind(step)
        assert run.edits == [edit for edit in edits if edit.step < step]
        run.step()
        np.testing.assert_array_equal(run.history["loss"], losses[: step + 1])


def test_the_average_validates_and_predicts_and_never_changes_training(device):
    options = {"validation": small.held_out(), "validate_every": 2, "device": device}
    run, without = (
        nk.Run(plain(), small.crops(), nk.SGD(0.1), ema=ema, **options) for ema in (0.9, None)
    )
    for each in run, without:
        each.step(4)
    small.assert_same_weights(run, without)
    assert without.ema_model is None
    pairs = ((batch.x, batch.y) for batch in HeldOut(view_of(run).recipe.validation, 4))
    x, y = map(np.concatenate, zip(*pairs, strict=True))
    loss = np.mean((run.ema_model(x, device=device) - y) ** 2)
    assert run.history["validation/loss"][-1] == pytest.approx(loss, rel=1e-4)
    assert without.history["validation/loss"][-1] != pytest.approx(loss, rel=1e-2)
    image = small.pictures(1, 8, 8)[0]
    np.testing.assert_array_equal(run.predict(image), run.ema_model.predict(image, device=device))
    assert run.best.step == 4
    small.assert_same_weights(run.best.model, run.ema_model)


def test_a_step_that_diverges_leaves_the_average_alone(device):
    run = nk.Run(
        plain(), small.crops(), nk.SGD(0.1), loss={"mse": 1, "l1": 0}, ema=0.9, device=device
    )
    run.step(3)
    before = run.ema_model
    run.set_loss(l1=1e37)
    with pytest.warns(UserWarning, match="diverged at step 3"):
        run.step()
    small.assert_same_weights(before, run.ema_model)

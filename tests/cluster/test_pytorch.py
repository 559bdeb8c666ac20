"""A PyTorch module and a Dataset on a worker."""

import numpy as np
import pytest
import torch

import nbkit as nk
from nbkit.run import view_of
from tests.support import small
from tests.support.torch_modules import Denoiser, Pictures


@pytest.mark.slow
def test_a_module_from_a_cell_and_a_dataset_train_on_a_worker(sessions):
    class Scaled(Denoiser):
        def forward(self, x):
            return 2 * super().forward(x)

    (first,) = sessions(1)
    module, options = Scaled(0.2), {"batch_size": 4, "loss": torch.nn.L1Loss()}
    here, there = (
        nk.Run(module, Pictures(), small.two_groups(), on=on, **options) for on in (None, first)
    )
    for run in here, there:
        run.fit(steps=10)
        run.set("encoder", learning_rate=0.01)
        run.fit(steps=10)
    np.testing.assert_allclose(there.history["loss"], here.history["loss"], rtol=1e-3)
    small.assert_same_run(there.replay(), there)
    assert type(there.model) is Scaled
    image = np.random.default_rng(0).random((11, 13, 3), np.float32)
    np.testing.assert_allclose(
        first.register(there.model).predict(image), there.predict(image), atol=1e-5
    )


@pytest.mark.slow
def test_a_loader_that_pads_and_a_module_under_spectral_norm_train_on_a_worker(sessions):
    def collate(samples):
        return {"ids": torch.nn.utils.rnn.pad_sequence(samples, True), "share": torch.rand(())}

    def step(model, batch):
        return batch["share"] * model(batch["ids"] % 5).square().mean()

    linear = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(3, 2))
    module = torch.nn.Sequential(torch.nn.Embedding(5, 3), linear)
    samples = [2**40 + torch.arange(1 + n**2) for n in range(12)]
    loader = torch.utils.data.DataLoader(samples, 3, collate_fn=collate, num_workers=1)
    here, there = (
        nk.Run(module, loader, nk.Adam(), training_step=step, validation=loader, on=on)
        for on in (None, *sessions(1))
    )
    for run in here, there:
        run.fit(steps=10)
    for key in "loss", "validation/loss":
        np.testing.assert_allclose(there.history[key], here.history[key], rtol=1e-4)
    slots = view_of(there).loader.inspect(1)
    assert {slot.samples[0][0, 0, 0] for slot in slots if slot.samples} == {2**40}

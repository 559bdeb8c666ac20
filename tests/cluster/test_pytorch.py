"""A PyTorch module and a Dataset on a worker."""

import numpy as np
import pytest
import torch

import nbkit as nk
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

"""Every panel, on runs of PyTorch modules."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import nbkit as nk
from tests.support import small, viewer
from tests.support.marks import first_quick
from tests.support.torch_modules import Awkward, Denoiser, with_sparsity


def samples(*shape):
    return TensorDataset(torch.rand(6, *shape))


RUNS = {
    "images": lambda: (Denoiser(0.1), small.crops(), "mse"),
    "awkward": lambda: (Awkward(), samples(3, 8, 8), with_sparsity),
    "signals": lambda: (nn.Conv1d(2, 2, 3, padding=1), samples(2, 50), "mse"),
    "volumes": lambda: (
        nn.Sequential(nn.Conv3d(1, 1, 3, padding=1), nn.ReLU()),
        samples(1, 5, 8, 9),
        "l1",
    ),
    "classes": lambda: (
        nn.Sequential(nn.Flatten(), nn.Linear(64, 3)),
        TensorDataset(torch.rand(6, 1, 8, 8), torch.arange(6) % 3),
        nn.CrossEntropyLoss(),
    ),
}


@pytest.mark.parametrize("name", first_quick(RUNS, 2))
def test_every_panel_draws_and_looking_changes_nothing(name, opened):
    module, data, loss = RUNS[name]()
    run = nk.Run(module, data, nk.Adam(), loss=loss, batch_size=4)
    dashboard = opened(nk.Dashboard(run))
    tabs = dashboard.loader, dashboard.layers, dashboard.latent, dashboard.branches
    pictures = opened(nk.ReconstructionPanel(run))  # A classifier's dashboard has another.
    for scrub in 100, 50:
        pictures.scrub.value = scrub
        run.fit(steps=4)
        for panel in pictures, dashboard.reconstructions, dashboard.loss, dashboard.schedule, *tabs:
            assert viewer.pixels(panel).std() > 0
    assert np.isfinite(dashboard.layers.shown.rows[0].series[-1, :2]).all()
    pictures.whole.value = True
    pictures.refresh()
    assert pictures.shown.scene.target is not None
    assert pictures.viewer.slice.max == (4 if name == "volumes" else 0)
    small.assert_same_run(run.replay(), run)


def test_the_layers_and_the_code_are_the_modules(opened):
    module = Denoiser()
    module.encoder[1].bias.data[:3] = -9
    run = nk.Run(module, small.crops(), nk.Adam())
    layers, latent = opened(nk.LayerPanel(run)), opened(nk.LatentPanel(run))
    layers.refresh()
    assert [row.name for row in layers.shown.rows] == ["encoder.0", "encoder.1", "decoder"]
    assert layers.shown.rows[0].series[0, 2] >= 0.5
    assert layers.shown.filters is not None
    latent.view.value = "blend"
    assert "A blend of two codes" in viewer.texts(latent.figure())

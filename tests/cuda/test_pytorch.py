"""PyTorch and nbkit's kernels on one GPU, sharing its memory and a stream."""

import os

import numpy as np
import pytest

import nbkit as nk
from tests.support import small
from tests.support.torch_modules import Denoiser, seeded

pytestmark = pytest.mark.skipif(
    "cuda" not in os.environ.get("NBKIT_TEST_DEVICES", "").split(","), reason="needs a GPU"
)


def test_a_module_trains_as_on_the_cpu():
    runs = [
        nk.Run(seeded(Denoiser), small.crops(), small.two_groups(), device=device)
        for device in ("reference", "cuda")
    ]
    for run in runs:
        run.fit(steps=20)
    np.testing.assert_allclose(*(run.history["loss"] for run in runs), rtol=2e-2)
    np.testing.assert_allclose(*(run.predict(small.pictures()[0]) for run in runs), atol=2e-2)


def test_dropout_replays():
    run = nk.Run(
        Denoiser(0.3), small.crops(), nk.Adam(), validation=small.held_out(), device="cuda"
    )
    run.fit(steps=20)
    small.assert_same_run(run.replay(), run)

"""A PyTorch `Dataset` as a run's data."""

import importlib
import os
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import nbkit as nk
from nbkit.batches.datasets.dataset import DatasetBatches
from nbkit.run import view_of
from tests.support import small
from tests.support.torch_modules import Denoiser, Pictures, seeded


def batches_of(run):
    return view_of(run).recipe.data


def test_a_batch_depends_on_the_seed_and_its_number_alone(tmp_path):
    module, before = (
        seeded(Denoiser),
        (torch.get_rng_state(), np.random.get_state()[1], random.getstate()),
    )
    run = nk.Run(module, Pictures(), nk.Adam(), batch_size=4, validation=Pictures(3))
    run.fit(steps=6)
    data = batches_of(run)
    assert not np.array_equal(data.batch(0)[0], data.batch(0, seed=1)[0])
    x, y = np.concatenate([data.batch(n) for n in range(10)], axis=1)
    shifts = (x - y).mean((1, 2, 3))
    assert len(set(shifts)) == 40
    assert shifts.std() == pytest.approx(0.02 * 2**0.5, rel=0.3)  # The two NumPy draws differ.
    assert len(set(y.sum((1, 2, 3), dtype=float)[:10].round(3))) == 10  # A pass has each once.
    run.save(tmp_path / "run.nbkit")
    with pytest.warns(UserWarning, match="not validated"):
        loaded = nk.Run.load(tmp_path / "run.nbkit", Pictures(), model=module)
    loaded.set_loader(workers=1)
    for each in run, loaded:
        each.fit(steps=6)
    small.assert_same_weights(loaded, run)
    small.assert_same_weights(run.replay(), run)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    assert random.getstate() == before[2]


@pytest.mark.slow
def test_a_dataset_from_a_cell_is_read_by_several_processes_for_a_native_model(threads):
    class Slow(Dataset):
        values = torch.arange(40_000.0)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            threading.Event().wait(0.05)
            return self.values[2 * index : 2 * index + 2], float(os.getpid())

    threads(2)
    with warnings.catch_warnings(action="ignore"):  # The process that reads a sample varies.
        run = nk.Run(nk.Dense(1), Slow(), nk.Adam(), batch_size=8)
    run.step()
    small.eventually(lambda: len(set(batches_of(run).batch(0)[1].ravel()) - {os.getpid()}) == 2)
    assert sorted(batches_of(run).batch(0)[0].ravel()) == list(range(16))


def test_an_error_names_the_index():
    run = nk.Run(Denoiser(), Pictures(16, broken=5), nk.Adam(), batch_size=1)
    with pytest.raises(
        RuntimeError, match=r"Pictures\[5\] raised OSError: the file is truncated"
    ) as raised:
        run.fit(steps=16)
    assert "in __getitem__" in str(raised.value.__cause__)


class Locked(Pictures):
    """Cannot be pickled."""

    def __init__(self, change=lambda self, x, y: (x, y)):
        super().__init__()
        self.lock, self.change, self.calls = threading.Lock(), change, 0

    def __getitem__(self, index):
        self.calls, self.rng = self.calls + 1, np.random.default_rng(index)
        return self.change(self, *super().__getitem__(index))


def test_one_that_cannot_leave_the_process_is_read_here_and_still_replays():
    module, state = Denoiser(), torch.get_rng_state()
    with pytest.warns(UserWarning, match="Open files inside __getitem__"):
        run = nk.Run(module, Locked(), nk.Adam(), batch_size=4)
    run.fit(steps=5)
    small.assert_same_run(run.replay(), run)
    small.eventually(lambda: torch.equal(torch.get_rng_state(), state))


@pytest.mark.filterwarnings("ignore:Locked cannot go")
def test_an_impure_one_is_warned_of():
    with pytest.warns(UserWarning, match="cannot be replayed exactly"):
        nk.Run(Denoiser(), Locked(lambda self, x, y: (x + self.calls, y)), nk.Adam(), batch_size=4)


class Stream(IterableDataset):
    def __iter__(self):
        yield torch.zeros(3, 8, 8)


X = torch.rand(4, 3, 8, 8)


@pytest.mark.filterwarnings("ignore:Locked cannot go")
@pytest.mark.parametrize(
    ("data", "batch_size", "message"),
    [
        (DataLoader(TensorDataset(X), 3), 2, "batch_size is 2, but the DataLoader's is 3"),
        (Stream(), 2, "__len__ and __getitem__"),
        (TensorDataset(X), None, "needs batch_size="),
        (TensorDataset(X), 0, "batch_size must be"),
        (TensorDataset(X[:0]), 2, "at least 1"),
        ([{"image": X[0], "path": "a.png"}], 2, r"list\[0\]\['path'\] is a str"),
        ([X[0], X[1, :, :4]], 2, r"list\[1\] has the shapes"),
        ([X[0], X[1] / 0], 2, r"list\[1\] has NaN or infinite"),
        ([(X[0], 2**24 + 1)], 2, "cannot hold exactly"),
        (small.crops(), 2, "Give it to Crops itself"),
        (X, 2, "data must be"),
    ],
)
def test_mistakes_are_explained(data, batch_size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nk.Run(Denoiser(), data, nk.Adam(), batch_size=batch_size)


def test_other_samples_are_noticed_on_loading(tmp_path):
    nk.Run(small.model(), TensorDataset(X), nk.Adam(), batch_size=2).save(tmp_path / "run")
    with pytest.raises(ValueError, match=r"Run.load\(path, data=...\)"):
        nk.Run.load(tmp_path / "run")
    with pytest.raises(ValueError, match="samples changed"):
        nk.Run.load(tmp_path / "run", TensorDataset(X / 2))


def test_a_file_is_not_taken_for_standardised_values_in_silence():
    run = nk.Run(nn.Conv2d(3, 3, 1), TensorDataset((X - 0.45) / 0.22), nk.Adam(), batch_size=2)
    with pytest.raises(ValueError, match="scale the image as the Dataset does"):
        run.predict(small.pictures()[0])
    assert run.predict(((X[0] - 0.45) / 0.22).movedim(0, -1).numpy()).shape == (8, 8, 3)


def test_it_can_be_the_validation_of_crops():
    data = nk.Crops(nk.get_images(small.pictures()), 8, 4, normalize=(0.25, 0.75))
    run = nk.Run(small.model(), data, nk.Adam(), validation=TensorDataset(X))
    run.fit(steps=1)
    x = (X.movedim(1, -1).numpy() - 0.25) / 0.5
    assert run.history["validation/loss"][-1] == pytest.approx(
        ((run.model(x) - x) ** 2).mean(), 1e-5
    )


IMPORTED = """
import numpy as np, torch
class Noise:
    def __init__(self): self.rng = np.random.default_rng()
first, second, stages = np.random.default_rng(1), torch.Generator(), [Noise(), Noise()]
class Draws:
    def __len__(self): return 8
    def __getitem__(self, index):
        draws = [g.random() for g in (first, *(stage.rng for stage in stages))]
        return torch.tensor([*draws, torch.rand((), generator=second), torch.rand(())])
"""


def test_each_generator_of_an_imported_file_gets_numbers_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "own_draws.py").write_text(IMPORTED)
    monkeypatch.syspath_prepend(tmp_path)
    data = DatasetBatches(importlib.import_module("own_draws").Draws(), 4, workers=2)
    x = data.batch(0)[0]
    assert len(np.unique(x)) == 4 * 5
    data.workers = 1
    np.testing.assert_array_equal(data.batch(0)[0], x)


def predicted(x, y, counts):
    """Return what a model that changes nothing gives for counts, after a dataset of `x` and `y`."""
    module = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.ones_(module.weight)
    data = TensorDataset(*(torch.tensor(side[:, None], dtype=torch.float32) for side in (x, y)))
    return nk.Run(module, data, nk.Adam(), batch_size=2).predict(counts)[..., 0]


def test_counts_are_scaled_as_the_clean_targets_of_noisy_inputs_were(rng):
    counts = rng.integers(0, 4096, (8, 32, 32), np.uint16)
    noisy = counts / 4095 + rng.normal(0, 0.1, counts.shape)
    np.testing.assert_allclose(predicted(noisy, counts / 4095, counts[0]), counts[0] / 4095, 1e-6)
    with pytest.raises(ValueError, match="scale the image as the Dataset does"):
        predicted(noisy / 3, counts / 4095, counts[0])


@pytest.mark.parametrize(
    "scaled", [lambda x: x / 255 - 0.5, lambda x: x - 128, lambda x: x / 100, np.log1p]
)
def test_a_photo_is_refused_where_the_dataset_did_more_than_divide_by_255(rng, scaled):
    photos = rng.integers(20, 220, (8, 16, 16), np.uint8)
    values = scaled(photos.astype(np.float32))
    with pytest.raises(ValueError, match="scale the image as the Dataset does"):
        predicted(values, values, photos[0])


def test_a_photo_is_refused_where_the_dataset_divided_each_by_its_own_maximum(rng):
    photos = np.stack([rng.integers(0, top, (16, 16), np.uint8) for top in range(110, 256, 20)])
    values = photos / photos.max(axis=(1, 2), keepdims=True)
    for inputs in values, values + rng.normal(0, 0.05, values.shape):
        with pytest.raises(ValueError, match="scale the image as the Dataset does"):
            predicted(inputs, values, photos[0])
    np.testing.assert_allclose(predicted(values, values, values[0]), values[0], 1e-6)


def test_counts_that_the_dataset_shifted_to_8_bits_are_not_taken_for_a_16_bit_photo(rng):
    counts = rng.integers(0, 4096, (8, 16, 16), np.uint16)
    values = (counts >> 4) / 255
    with pytest.raises(ValueError, match=r"counts up to 40\d\d.*reduce the image to 8 bits"):
        predicted(values, values, counts[0])
    with pytest.warns(UserWarning, match="its units cannot be told"):
        predicted(values, values, counts[0] << 2)
    for photo in np.uint8(counts[0] >> 4), (counts[0] >> 4) * 257:
        np.testing.assert_allclose(predicted(values, values, photo), values[0], 1e-6)

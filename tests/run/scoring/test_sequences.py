"""Scores of models that give a class for each place of a sequence."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy
from torchmetrics.text import Perplexity

import nbkit as nk
import nbkit.functional as F
from tests.support.torch_modules import seeded

WORDS = 5


def language_model():
    return nn.Sequential(nn.Embedding(WORDS, 4), nn.Linear(4, WORDS))


def texts(length):
    ids = torch.tensor(np.random.default_rng(0).integers(0, WORDS, (9, length + 1)))
    return ids[:, :-1], ids[:, 1:]


def flattened(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def transposed(logits, targets):
    return functional.cross_entropy(logits.transpose(1, 2), targets)


def step(model, batch):
    return flattened(model(batch[0]), batch[1])


def assert_scores(run, logits, targets):
    logits, targets = torch.as_tensor(logits).detach().reshape(-1, WORDS), targets.flatten()
    run.step()
    logged = {key: run.history[key][0] for key in run.history.keys() if "validation" in key}  # noqa: SIM118
    loss, found = functional.cross_entropy(logits, targets).item(), logits.argmax(1)
    expected = {
        "loss": loss,
        "accuracy": sk.accuracy_score(targets, found),
        "f1": sk.f1_score(targets, found, average="macro"),
        "own": sk.accuracy_score(targets, found),
        "perplexity": np.exp(loss),
    }
    assert logged == pytest.approx({f"validation/{k}": v for k, v in expected.items()}, rel=1e-5)
    run.rewind(0)
    assert dict(run.evaluate()) == pytest.approx(expected, rel=1e-5)


def metrics():
    own = Accuracy("multiclass", num_classes=WORDS)
    return {"f1": "f1", "own": own, "perplexity": Perplexity()}


@pytest.mark.parametrize("length", [3, WORDS])
@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.parametrize(
    "how", [{"loss": flattened}, {"loss": transposed}, {"training_step": step}]
)
def test_logits_along_the_last_axis_are_scored(how, as_arrays, length):
    (x, y), model = texts(length), seeded(language_model)
    data = DataLoader(TensorDataset(x, y), 4)
    if as_arrays:
        data = nk.Arrays((x.numpy(),), y.numpy(), batch_size=4)
        how = how if "loss" in how else {"training_step": lambda m, b: flattened(m(*b[0]), b[1])}
    run = nk.Run(model, data, nk.Adam(), validation=data, metrics=metrics(), **how)
    assert_scores(run, model(x), y)


@pytest.mark.parametrize("loss", [flattened, pytest.param("cross_entropy", marks=pytest.mark.slow)])
def test_each_token_counts_once_whatever_the_length_of_its_batch(loss):
    def padded(samples):
        x, y = zip(*samples, strict=True)
        return pad_sequence(x, True), pad_sequence(y, True, -100)

    model, rows = seeded(language_model), zip(*texts(12), strict=True)
    samples = [(x[: 2 + n], y[: 2 + n]) for n, (x, y) in enumerate(rows)]
    data = DataLoader(samples, 4 if callable(loss) else 1, collate_fn=padded)
    run = nk.Run(model, data, nk.Adam(), loss=loss, validation=data, metrics=metrics())
    x, y = (torch.cat(side) for side in zip(*samples, strict=True))
    assert_scores(run, model(x), y)


@pytest.mark.parametrize(
    "how",
    [{"loss": "cross_entropy"}, {"training_step": lambda m, b: F.cross_entropy(m(*b[0]), b[1])}],
)
def test_a_native_language_model_is_scored(how):
    x, y = (side.numpy() for side in texts(3))
    model = nk.Sequential(nk.Embedding(WORDS, 4), nk.Dense(WORDS))
    data = nk.Arrays((x,), y, batch_size=4)
    run = nk.Run(model, data, nk.Adam(), validation=data, metrics=metrics(), **how)
    assert_scores(run, run.model(x), torch.tensor(y))
    with pytest.raises(ValueError, match=r"nk\.Arrays\(\(ids,\), y\)"):
        nk.Run(model, nk.Arrays(x, y, batch_size=4), nk.Adam(), loss="cross_entropy")


def test_targets_that_the_loss_shifts_get_no_accuracy():
    def shifted(logits, ids):
        return flattened(logits[:, :-1], ids[:, 1:])

    data = TensorDataset(*texts(3)[:1] * 2)
    run = nk.Run(language_model(), data, nk.Adam(), loss=shifted, validation=data, batch_size=4)
    assert run.evaluate().keys() == {"loss"}


def test_a_named_loss_says_which_axis_it_takes_if_the_sizes_cannot_tell():
    data = DataLoader(TensorDataset(*texts(WORDS)), 4)
    with pytest.warns(UserWarning, match="takes as classes by positions"):
        nk.Run(language_model(), data, nk.Adam(), loss="cross_entropy")

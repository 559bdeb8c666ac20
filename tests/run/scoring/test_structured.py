"""Scores of runs whose batches are tuples or dicts, or that have a training step."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sk
from torch.utils.data import DataLoader
from torchmetrics import classification as tm

import nbkit as nk
import nbkit.functional as F
from tests.support import viewer
from tests.support.torch_modules import seeded

KINDS = pytest.mark.parametrize("kind", ["native", "PyTorch"])
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 30, 3)).astype(np.float32)
Y = (A + B).argmax(axis=1)


class Both(nk.Module):
    def __init__(self):
        super().__init__()
        self.layer = nk.Dense(3)

    def forward(self, a, b):
        return self.layer(a) + b


class TorchBoth(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, a, b):
        return self.layer(a) + b


def model_of(kind):
    return Both() if kind == "native" else seeded(TorchBoth)


def logits_of(run):
    weight, bias = (np.asarray(value) for value in run.model.state_dict().values())
    return A @ weight.T + bias + B


@KINDS
def test_a_classifier_of_two_inputs_is_scored_and_shown(kind, tmp_path):
    data = nk.Arrays({"a": A, "b": B}, Y, batch_size=8)
    metrics = {"auc": "auc", "f1": tm.MulticlassF1Score(3)}
    options = {"loss": "cross_entropy", "validation": data, "metrics": metrics}
    run = nk.Run(model_of(kind), data, nk.Adam(), monitor="validation/f1", **options)
    run.fit(steps=3)
    p, scores = softmax(logits_of(run), axis=1), run.evaluate()
    assert scores["auc"] == pytest.approx(sk.roc_auc_score(Y, p, multi_class="ovr"))
    assert scores["f1"] == pytest.approx(sk.f1_score(Y, p.argmax(1), average="macro"))
    assert scores == {key: run.history[f"validation/{key}"][-1] for key in scores}
    worst = f"sample {p[np.arange(30), Y].argmin()}"
    assert run.hardest(1)[0][0] == worst
    panel = nk.ConfusionPanel(run)
    assert worst in viewer.texts(panel.figure())
    panel.close()
    run.report(tmp_path / "report.html")


@KINDS
def test_a_step_without_a_prediction_is_evaluated_as_it_is_validated(kind, tmp_path):
    def step(model, batch):
        noise = F.randn_like(batch["a"]) if kind == "native" else torch.randn_like(batch["a"])
        error = ((model(batch["a"], batch["b"]) - noise) ** 2).mean()
        return {"loss": error, "accuracy": 1 / error}

    data, key = nk.Arrays({"a": A, "b": B}, batch_size=8), "validation/loss/accuracy"
    options = {"training_step": step, "validation": data, "validate_every": 2}
    with pytest.raises(ValueError, match="whether a higher validation/loss/accuracy is better"):
        nk.Run(model_of(kind), data, nk.Adam(), monitor=key, **options)
    with pytest.raises(ValueError, match="Pass mode="):
        nk.early_stopping(key)
    run = nk.Run(model_of(kind), data, nk.Adam(0.1), monitor=(key, "max"), **options)
    run.fit(steps=6)
    assert run.best.metrics["loss/accuracy"] == run.history[key].max()
    assert run.evaluate() == {n: run.history[f"validation/{n}"][-1] for n in run.best.metrics}
    assert len(run.hardest(3)) == 3
    run.report(tmp_path / "report.html")
    with pytest.raises(ValueError, match="no predictions to show"):
        nk.ReconstructionPanel(run)
    panel = nk.compare([run, run.fork()])
    assert viewer.pixels(panel).std() > 0
    panel.close()


def test_metrics_see_the_models_output_under_a_step_with_a_cross_entropy():
    def step(model, batch):
        return torch.nn.functional.cross_entropy(model(*batch[0]), batch[1], label_smoothing=0.1)

    data = nk.Arrays((A, B), Y, batch_size=8)
    options = {"training_step": step, "validation": data, "metrics": {"auc": "auc"}}
    run = nk.Run(seeded(TorchBoth), data, nk.Adam(), **options)
    run.fit(steps=2)
    expected = sk.roc_auc_score(Y, softmax(logits_of(run), axis=1), multi_class="ovr")
    assert run.history["validation/auc"][-1] == pytest.approx(expected)


@pytest.mark.slow
def test_padded_sequences_are_scored_without_their_padding():
    def collate(samples):
        pad = torch.nn.utils.rnn.pad_sequence
        x, y = zip(*samples, strict=True)
        return pad(x, batch_first=True).mT, pad(y, batch_first=True, padding_value=-100)

    ends = [(0, 2), (2, 9), (9, 12), (12, 13), (13, 24), (24, 30)]
    samples = [(torch.tensor(A[i:j]), torch.tensor(Y[i:j])) for i, j in ends]
    data, module = (
        DataLoader(samples, 2, collate_fn=collate),
        seeded(lambda: torch.nn.Conv1d(3, 3, 1)),
    )
    metrics = {"f1": "f1", "theirs": tm.MulticlassF1Score(3)}
    options = {"loss": torch.nn.CrossEntropyLoss(), "validation": data, "metrics": metrics}
    run = nk.Run(module, data, nk.Adam(), **options)
    run.fit(steps=2)
    found = run.model(torch.tensor(A).T).argmax(0)
    for name in metrics:
        assert run.evaluate()[name] == pytest.approx(sk.f1_score(Y, found, average="macro"))


@KINDS
def test_class_numbers_without_a_loss_are_told_which_to_pass(kind):
    def make(outputs, y, **options):
        model = nk.Dense(outputs) if kind == "native" else torch.nn.Linear(3, outputs)
        data = nk.Arrays(A, y, batch_size=8)
        if kind == "PyTorch":
            data = DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, (A, y))), 8)
        return nk.Run(model, data, nk.Adam(), **options)

    with pytest.raises(ValueError, match=r"has 3 outputs. Pass loss='cross_entropy'"):
        make(3, Y)
    with pytest.warns(UserWarning, match="pass loss='bce'"):
        make(1, Y % 2)
    with pytest.raises(ValueError, match="out_channels=1"):
        make(3, A[:, 0])
    make(1, Y % 2, loss="mse").step()
    make(1, Y).step()  # Counts.

"""Metrics that see the whole validation set, and the score that a run goes by."""

import runpy

import numpy as np
import pytest
import torch
import torchmetrics
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torchmetrics import classification as tm

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.state.history import best_step
from tests.support import small
from tests.support.torch_modules import seeded

NAMED = {"auc": "auc", "f1": "f1"}
STILL = nk.SGD(1e-30)
KINDS = pytest.mark.parametrize("kind", ["native", "PyTorch"])


class Echo(nk.Module):
    def __init__(self):
        super().__init__()
        self.unused = nk.Parameter(np.zeros(1, np.float32))

    def forward(self, x):
        return x + 0 * self.unused


class TorchEcho(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + 0 * self.unused


def scored(logits, targets, loss, metrics, kind="native"):
    """The scores of a validation and of `evaluate`, for a model whose outputs are `logits`."""
    data = nk.Arrays(logits.astype(np.float32), targets, batch_size=7)
    model = Echo() if kind == "native" else TorchEcho()
    with nk.Run(model, data, STILL, loss=loss, validation=data, metrics=metrics) as run:
        run.fit(steps=1)
        return run.best.metrics, run.evaluate()


def tied(rng, *shape):
    """Logits that repeat a few rows, in which no two sums of exponentials are alike by chance."""
    rows = rng.normal(0, 2, (6, shape[-1])).astype(np.float32)
    return rows[rng.integers(0, 6, shape[:-1])].astype(float)


@KINDS
@pytest.mark.parametrize("seed", range(4))
def test_auc_and_f1_are_scikit_learns_with_ties_and_missing_classes(kind, seed):
    rng = np.random.default_rng(seed)
    logits, present = tied(rng, 45, 4), rng.permutation(4)[: 2 + seed % 3]
    y = rng.choice(present, 45)
    p = softmax(logits, axis=1)
    auc = np.mean([sk.roc_auc_score(y == c, p[:, c]) for c in present])
    if len(present) == 4:
        assert auc == pytest.approx(sk.roc_auc_score(y, p, multi_class="ovr"))
    for scores in scored(logits, y, "cross_entropy", NAMED, kind):
        assert scores["auc"] == pytest.approx(auc)
        assert scores["f1"] == pytest.approx(sk.f1_score(y, p.argmax(1), average="macro"))
        assert scores.get("absent_classes", 0) == 4 - len(present)
        assert ("do not test" in repr(scores)) == (len(present) < 4)


@pytest.mark.parametrize("labels", [1, 3])
def test_yes_or_no_for_one_label_or_several(labels):
    rng = np.random.default_rng(0)
    logits, y = tied(rng, 40, labels), rng.integers(0, 2, (40, labels))
    p, true = expit(logits).squeeze(), y.squeeze()
    for scores in scored(logits, y.astype(np.float32), "bce", NAMED):
        assert scores["auc"] == pytest.approx(sk.roc_auc_score(true, p))
        assert scores["f1"] == pytest.approx(sk.f1_score(true, p > 0.5, average="macro"))


def test_auc_keeps_the_order_of_confident_outputs_and_needs_two_classes():
    logits, y = np.array([[0, 200], [0, 150], [0, 120], [0, 100]]), np.array([1, 1, 0, 0])
    assert scored(logits, y, "cross_entropy", NAMED)[0]["auc"] == 1
    assert np.isnan(scored(logits, y * 0, "cross_entropy", NAMED)[0]["auc"])


@KINDS
def test_pixels_without_a_label_do_not_count(kind):
    rng = np.random.default_rng(0)
    logits, y = tied(rng, 9, 5, 6, 3), rng.integers(0, 3, (9, 5, 6, 1)).astype(np.float32)
    y[7:, :2] = np.nan
    known = ~np.isnan(y[..., 0])
    p, true = softmax(logits, axis=-1)[known], y[known][:, 0]
    metrics = NAMED | {"theirs": tm.MulticlassF1Score(3)}
    for scores in scored(logits, y, "cross_entropy", metrics, kind):
        assert scores["auc"] == pytest.approx(sk.roc_auc_score(true, p, multi_class="ovr"))
        for name in "f1", "theirs":
            assert scores[name] == pytest.approx(sk.f1_score(true, p.argmax(1), average="macro"))


@KINDS
def test_torchmetrics_see_the_whole_set(kind):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(30, 3)), rng.integers(0, 3, 30)
    p = softmax(logits, axis=1)
    metrics = {
        "area": tm.MulticlassAUROC(3),
        "recall": tm.MulticlassRecall(3, average=None),
        "all": torchmetrics.MetricCollection({"kappa": tm.MulticlassCohenKappa(3)}),
    }
    metrics["area"].update(torch.eye(3), torch.arange(3))  # This must not count.
    for scores in scored(logits, y, "cross_entropy", metrics, kind):
        assert scores["area"] == pytest.approx(sk.roc_auc_score(y, p, multi_class="ovr"))
        recalls = sk.recall_score(y, p.argmax(1), average=None)
        assert [scores[f"recall/{c}"] for c in range(3)] == pytest.approx(recalls)
        assert scores["all/kappa"] == pytest.approx(sk.cohen_kappa_score(y, p.argmax(1)), abs=1e-6)
    assert metrics["area"].update_count == 1

    flags, values = y % 2, rng.normal(size=30).astype(np.float32)
    scores, _ = scored(logits[:, :1], flags, "bce", {"ap": tm.BinaryAveragePrecision()}, kind)
    assert scores["ap"] == pytest.approx(sk.average_precision_score(flags, logits[:, 0]))
    scores, _ = scored(logits[:, :1], values, "mse", {"r2": torchmetrics.R2Score()}, kind)
    assert scores["r2"] == pytest.approx(sk.r2_score(values, logits[:, 0]), rel=1e-5)


class Count:
    """Counts the samples of class 0, given the kind of array that it expects."""

    def __init__(self, kind=np.ndarray):
        self.kind = kind

    def reset(self):
        self.count = 0

    def update(self, output, target):
        assert isinstance(output, self.kind)
        self.count += int((target == 0).sum())
        output[...] = target[...] = 0

    def compute(self):
        return self.count


@KINDS
def test_an_object_of_ones_own_gets_copies_of_the_models_kind_of_array(kind):
    metrics = dict.fromkeys("ab", Count(np.ndarray if kind == "native" else torch.Tensor))
    for scores in scored(np.ones((20, 3)), np.arange(20) % 3, "cross_entropy", metrics, kind):
        assert scores["a"] == scores["b"] == 7


def blobs(count, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 3
    x = (2 * np.eye(3, 6)[y] + rng.normal(size=(count, 6))).astype(np.float32)
    return nk.Arrays(x, y, batch_size=6)


def classifier(kind="native", rate=0.1, **options):
    model = nk.Dense(3) if kind == "native" else seeded(lambda: torch.nn.Linear(6, 3))
    defaults = {"loss": "cross_entropy", "validation": blobs(40, 1), "validate_every": 2}
    defaults["metrics"] = {"auc": "auc", "kappa": tm.MulticlassCohenKappa(3)}
    return nk.Run(model, blobs(18, 0), nk.Adam(rate), **defaults | options)


def step_of(run, key, pick):
    return run.history.steps(key)[pick(run.history[key])]


@KINDS
def test_best_goes_by_the_monitor_through_rewinds_forks_and_files(kind, tmp_path):
    run = classifier(kind, monitor="validation/auc", directory=tmp_path)
    run.fit(steps=40)
    best = step_of(run, "validation/auc", np.argmax)
    assert run.best.step == best != step_of(run, "validation/loss", np.argmin)
    fork = run.fork(best - 1)
    assert fork.best.step == step_of(fork, "validation/auc", np.argmax) < best
    fork.fit(steps=41 - best)
    kept = fork.history.steps("validation/kappa") % 2 == 0
    assert (
        fork.history["validation/kappa"][kept].tolist() == run.history["validation/kappa"].tolist()
    )
    small.assert_same_weights(fork.best, run.best)
    small.assert_same_run(run.replay(), run)
    run.close()

    given = {"model": torch.nn.Linear(6, 3)} if kind == "PyTorch" else {}
    loaded = nk.Run.load(tmp_path, blobs(18, 0), validation=blobs(40, 1), **given)
    resumed = classifier(kind, monitor="validation/auc", directory=tmp_path)
    for each in loaded, resumed:
        each.rewind(10)
        each.step(30)
        assert each.history["validation/auc"].tolist() == run.history["validation/auc"].tolist()
        assert each.best.step == best
    with pytest.raises(ValueError, match="monitor was"):
        classifier(kind, directory=tmp_path)


def test_the_loss_decides_between_equal_scores():
    run = classifier(metrics={"flat": lambda *_: 1}, monitor=("validation/flat", "max"))
    run.fit(steps=20)
    lowest = step_of(run, "validation/loss", np.argmin)
    assert run.best.step == best_step(run.history, view_of(run).recipe.monitor) == lowest > 0


def test_a_file_says_when_it_needs_the_monitored_object_again(tmp_path):
    run = classifier(monitor="validation/kappa")
    run.fit(steps=6)
    run.save(path := tmp_path / "run.nbkit")
    with pytest.warns(UserWarning, match="best step by validation/kappa"):
        loaded = nk.Run.load(path, blobs(18, 0), validation=blobs(40, 1))
    loaded.fit(steps=10)
    assert loaded.best.step == run.best.step == step_of(run, "validation/kappa", np.argmax)


def test_a_script_keeps_the_named_metrics_and_the_monitor(tmp_path):
    run = classifier(monitor="validation/auc")
    run.fit(steps=12)
    run.to_script(path := tmp_path / "again.py")
    again = runpy.run_path(str(path))["run"]
    assert (again.best.step, again.best.metrics["auc"]) == (run.best.step, run.best.metrics["auc"])
    assert view_of(again).recipe.monitor == ("validation/auc", "max")


def test_early_stopping_goes_by_the_monitor():
    def stopped(callback, **options):
        run = classifier(metrics={"score": "auc"}, callbacks=[callback], **options)
        run.fit(steps=200)
        return run.steps_done

    expected = stopped(nk.early_stopping("validation/score", patience=3, mode="max"))
    assert stopped(nk.early_stopping(patience=3), monitor="validation/score") == expected
    assert stopped(nk.early_stopping("validation/score", patience=3)) == expected
    assert stopped(nk.early_stopping(patience=3)) != expected


def test_a_sweep_goes_by_the_monitor():
    def make(rate, mode="max"):
        return classifier(rate=rate, monitor=("validation/auc", mode))

    for mode, rate in ("max", 0.1), ("min", 1e-6):
        best = nk.sweep(make, {"rate": [1e-6, 0.1], "mode": [mode]}, steps=10).best
        assert (best.settings["rate"], best.score) == (rate, best.run.history["validation/auc"][-1])
    with pytest.raises(ValueError, match="different values of monitor="):
        _ = nk.sweep(make, {"rate": [0.1], "mode": ["min", "max"]}, steps=2).best


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "auc"}, "Write 'validation/auc'"),
        ({"monitor": "validation/f1"}, r"Add metrics=\{'f1': 'f1'\}"),
        ({"monitor": "validation/psnr"}, "never logs. Choose from 'validation/loss'"),
        ({"monitor": ("validation/auc", "up")}, "direction cannot be 'up'"),
        ({"monitor": 3}, "monitor must be a key"),
        ({"monitor": "validation/loss", "validation": None, "metrics": None}, "validation="),
        ({"monitor": "validation/a", "metrics": {"a": Count()}}, r"\('validation/a', 'max'\)"),
        ({"metrics": {"a": "AUC"}}, "Did you mean 'auc'"),
        ({"metrics": ["auc"]}, r"metrics=\{'auc': 'auc'\}"),
        ({"metrics": {"a": 3}}, "update, compute and reset"),
        ({"metrics": {"a": tm.BinaryAUROC}}, r"Give an object: BinaryAUROC\(...\)"),
        ({"metrics": {"a": tm.BinaryAUROC()}}, r"'a' cannot take outputs \(8, 3\)"),
        ({"metrics": {"a": tm.MulticlassConfusionMatrix(3)}}, "must compute a number"),
        ({"loss": lambda output, target: (output**2).mean()}, "loss='cross_entropy'"),
    ],
)
def test_mistakes_are_refused_before_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        classifier(**options)

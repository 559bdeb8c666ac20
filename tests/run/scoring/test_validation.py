"""Validation covers what it names, and says so where it cannot."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio

import nbkit as nk
import nbkit.functional as F
from nbkit.batches import held_out
from nbkit.run import view_of
from nbkit.run.control import commands
from nbkit.run.scores import caveats
from nbkit.run.scoring import improvement
from nbkit.run.state.history import History, best_step
from tests.support import small

STILL = nk.SGD(1e-30)


class Plus(nk.Module):
    """Gives its input, plus a number that starts at zero."""

    def __init__(self, draws=False):
        super().__init__()
        self.offset, self.draws = nk.Parameter(np.zeros(1)), draws

    def forward(self, x):
        return x + self.offset + (F.rand_like(x) if self.draws else 0)


class TorchPlus(torch.nn.Module):
    def __init__(self, draws=False):
        super().__init__()
        self.offset, self.draws = torch.nn.Parameter(torch.zeros(1)), draws

    def forward(self, x):
        return x + self.offset + (torch.rand_like(x) if self.draws else 0)


def rows(count, batch_size=64):
    """Inputs of zero, with the targets 0, 1, 4, 9, ... scaled to end near 1."""
    targets = (np.arange(count, dtype="f")[:, None] / count) ** 2
    return nk.Arrays(np.zeros_like(targets), targets, batch_size=batch_size)


def last(run, name="loss"):
    return run.history[f"validation/{name}"][-1]


def shown(panel):
    panel.refresh()
    data = panel.shown
    panel.close()
    return data


def fitted(run, steps=1):
    run.fit(steps=steps, progress=False)
    return run


@pytest.mark.parametrize("kind", [Plus, TorchPlus])
@pytest.mark.parametrize("kept_bytes", [0, 2**20])
def test_every_sample_counts_once_with_a_short_last_batch(kind, kept_bytes, monkeypatch):
    monkeypatch.setattr(held_out, "KEPT_BYTES", kept_bytes)
    data, seen = rows(1031, 128), []
    metrics = {"target": lambda output, target: seen.append(target[0]) or target[0]}
    run = fitted(nk.Run(kind(), data, STILL, loss="l1", validation=data, metrics=metrics))
    assert seen == 2 * list(data.y[:, 0])
    for name in "loss", "target":
        np.testing.assert_allclose(run.history[f"validation/{name}"], [data.y.mean()] * 2, 1e-6)
    assert not caveats(run.best.metrics)


WEIGHTS = torch.tensor([0.1, 1.0, 5.0])


@pytest.mark.parametrize(
    ("loss", "first_class"),
    [
        (torch.nn.CrossEntropyLoss(WEIGHTS), 0),
        (lambda o, t: torch.nn.functional.nll_loss(o.log_softmax(1), t, WEIGHTS), 0),
        (lambda o, t: torch.nn.functional.cross_entropy(o, t, ignore_index=0), 1),
        (lambda o, t: 0.5 * torch.nn.functional.cross_entropy(o, t, WEIGHTS) + o.abs().mean(), 0),
    ],
)
def test_class_weights_count_over_the_set_though_it_is_sorted_by_class(loss, first_class):
    x = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    y = torch.tensor([0] * 17 + [1] * 9 + [2] * 4)
    data = torch.utils.data.TensorDataset(x, y)
    run = nk.Run(torch.nn.Linear(4, 3), data, nk.Adam(), loss=loss, batch_size=8, validation=data)
    run.fit(steps=1, progress=False)
    output = run.model(x).detach()
    right = (output.argmax(1) == y)[y >= first_class]
    assert run.history["validation/loss"][-1] == pytest.approx(loss(output, y).item(), rel=1e-5)
    assert run.history["validation/accuracy"][-1] == pytest.approx(right.float().mean().item())


def test_each_term_of_a_sum_of_losses_has_its_own_divisor(rng):
    x, y = rng.standard_normal((30, 3), "f"), np.repeat([0, 1, 2], [17, 9, 4])
    data, weighted = nk.Arrays(x, y, batch_size=8), torch.nn.CrossEntropyLoss(WEIGHTS)
    run = nk.Run(TorchPlus(), data, STILL, loss={weighted: 2, "cross_entropy": 1}, validation=data)
    x, y = torch.tensor(x), torch.tensor(y)
    expected = 2 * weighted(x, y) + torch.nn.functional.cross_entropy(x, y)
    assert last(fitted(run)) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "loss", "times"),
    [
        (TorchPlus, torch.nn.L1Loss(reduction="sum"), 8),
        (TorchPlus, lambda o, t: (o - t).abs().sum() / len(t), 1),
        (Plus, lambda o, t: F.sum(F.abs(o - t)), 8),
        (Plus, lambda o, t: F.mean(F.abs(o - t)), 1),
    ],
)
def test_a_summed_loss_is_that_of_a_full_batch_of_the_whole_set(kind, loss, times):
    data = rows(19, 8)
    run = nk.Run(kind(), data, STILL, loss=loss, validation=data)
    assert last(fitted(run)) == pytest.approx(times * data.y.mean(), rel=1e-5)


def test_ignored_classes_weigh_nothing_in_a_datasets_scores():
    logits, classes = (
        torch.randn(45, 3, generator=torch.Generator().manual_seed(0)),
        torch.zeros(45),
    )
    classes[::2], classes[:7] = 2, -100
    data, loss = torch.utils.data.TensorDataset(logits, classes.long()), torch.nn.CrossEntropyLoss()
    run = nk.Run(TorchPlus(), data, STILL, loss=loss, batch_size=8, validation=data)
    run.set_loader(workers=1)
    assert last(fitted(run)) == pytest.approx(loss(logits, classes.long()).item())
    assert last(run, "accuracy") == pytest.approx((logits.argmax(1) == classes)[7:].float().mean())


@pytest.mark.parametrize("kind", [Plus, TorchPlus])
def test_each_sample_has_its_own_random_numbers_and_keeps_them(kind):
    data, seen = rows(40, 4), []
    metrics = {"drawn": lambda output, target: seen.append(output[0]) or 0}
    fitted(nk.Run(kind(draws=True), data, STILL, validation=data, metrics=metrics))
    assert len(set(seen[:40])) == 40
    np.testing.assert_allclose(seen[:40], seen[40:], atol=1e-20)


def test_every_image_counts_with_its_own_noise():
    images = nk.get_images([np.full((12, 12, 1), level, np.uint8) for level in range(1, 151)])
    seen = []
    metrics = {"level": lambda output, target: seen.append(output - target) or target.mean()}
    data = nk.Crops(images[:2], 8, 4, noise=0.1)
    run = nk.Run(Plus(), data, STILL, validation=images[2:], metrics=metrics)
    assert last(fitted(run), "level") == pytest.approx(np.arange(3, 151).mean() / 255)
    assert len({noise.round(3).tobytes() for noise in seen}) == 148


def test_small_images_are_covered_whole_and_psnr_is_a_mean_over_them():
    x, y = small.pictures(3, 16, 24), small.pictures(3, 16, 24, seed=5)
    pairs = nk.get_pairs(x, y)
    run = fitted(nk.Run(Plus(), nk.Crops(pairs, 8, 4), STILL, validation=pairs))
    errors = np.square((np.array(x, float) - y) / 255).mean(axis=(1, 2, 3))
    assert last(run) == pytest.approx(errors.mean(), 1e-5)
    assert last(run, "psnr") == pytest.approx(-10 * np.log10(errors).mean(), 1e-5)


def test_the_psnr_of_arrays_is_a_mean_over_the_samples_that_count():
    x, y = np.random.default_rng(0).random((2, 7, 4, 4, 1), "f")
    x[0] += 0.5
    y[1], y[2, 0] = np.nan, np.nan
    data = nk.Arrays(x, y, batch_size=3)
    run = fitted(nk.Run(Plus(), data, STILL, validation=data))
    pairs = [(a[~np.isnan(b)].clip(0, 1), b[~np.isnan(b)]) for a, b in zip(x, y, strict=True)]
    wanted = np.mean([peak_signal_noise_ratio(b, a, data_range=1) for a, b in pairs if b.size])
    assert last(run, "psnr") == last(run, "baseline_psnr") == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(
    ("count", "samples", "every"), [(40, None, 100), (4000, None, 9000), (4000, 200, 500)]
)
def test_the_default_interval_grows_with_the_set(count, samples, every):
    run = nk.Run(Plus(), rows(8, 4), STILL, validation=rows(count), validation_samples=samples)
    assert view_of(run).recipe.validate_every == every


def test_a_large_set_does_not_hold_up_the_first_step_and_the_last_is_validated():
    run = fitted(nk.Run(Plus(), rows(8, 4), STILL, validation=rows(100)), 7)
    assert run.history.steps("validation/loss").tolist() == [7]


def test_a_subset_is_random_fixed_and_labelled(tmp_path):
    data = rows(1000)
    runs = [
        fitted(nk.Run(Plus(), data, STILL, validation=data, validation_samples=250, seed=seed))
        for seed in (0, 1)
    ]
    whole = np.square(data.y).mean()
    assert last(runs[0]) == last(runs[1]) != pytest.approx(whole, 1e-3)
    assert last(runs[0]) == pytest.approx(whole, 0.2)
    assert "on a 25% subset" in repr(runs[0].best)
    assert "25% subset" in shown(nk.LossPanel(runs[0])).label
    runs[0].save(tmp_path / "run.nbkit")
    loaded = fitted(nk.Run.load(tmp_path / "run.nbkit", data, [Plus], validation=data))
    assert (last(loaded), last(loaded, "subset")) == (last(runs[0]), 0.25)
    with pytest.raises(ValueError, match="give the run validation="):
        nk.Run(Plus(), data, STILL, validation_samples=5)


@pytest.mark.parametrize("side", [24, 200])
def test_the_bar_the_panel_and_the_report_say_if_windows_are_left_out(side, capsys, tmp_path):
    run = small.run(validation=nk.get_images(small.pictures(2, side, side, seed=1)))
    run.fit(steps=2)
    run.report(tmp_path / "report.html")
    assert ("on windows" in "".join(capsys.readouterr())) is (side == 200)
    assert shown(nk.LossPanel(run)).label == "held out" + ", on windows" * (side == 200)
    assert ("only some windows" in (tmp_path / "report.html").read_text()) is (side == 200)


def test_a_sweep_ranks_only_scores_of_the_same_samples():
    def make(samples):
        return nk.Run(Plus(), rows(64), STILL, validation=rows(64), validation_samples=samples)

    search = nk.sweep(make, {"samples": [16, None]}, steps=1)
    with pytest.raises(ValueError, match="different held-out samples"):
        _ = search.best
    assert search.to_dict()["covers"] == ["on a 25% subset", ""]


@pytest.mark.parametrize("by_callback", [False, True])
def test_the_step_at_which_a_run_is_stopped_is_validated(by_callback):
    callbacks = [nk.every(7, lambda moment: moment.stop())] * by_callback
    run = nk.Run(Plus(), rows(64), nk.SGD(0.1), validation=rows(64), callbacks=callbacks)
    if by_callback:
        fitted(run, 50)
    else:
        view_of(run).call(commands.SetTarget(50))
        run.step(7)
        run.stop()
    assert run.history.steps("validation/loss").tolist() == [0, 7]
    assert run.best.step == 7


def test_a_long_validation_can_be_paused_and_goes_on(monkeypatch):
    monkeypatch.setattr("nbkit.run.control.loop.SECONDS_VALIDATING", 0)
    begun, paused, seen = threading.Event(), threading.Event(), []

    def metric(output, target):
        begun.set()
        paused.wait(0.01)
        return seen.append(target[0]) or 0

    data = rows(2000, 4)
    run = nk.Run(Plus(), data, STILL, validation=data, metrics={"slow": metric})
    run.start(steps=1)
    begun.wait()
    run.pause()
    assert "validation/loss" not in run.history
    paused.set()
    run.fit(progress=False)
    assert seen == list(data.y[:, 0])


@pytest.mark.parametrize(("rate", "best"), [(0.05, 6), (1.2, 0)])
def test_scores_of_an_earlier_releases_sample_are_not_compared_with_new_ones(rate, best):
    data, stop = rows(64), nk.early_stopping(patience=3)
    run = nk.Run(Plus(), data, nk.SGD(rate), validation=data, validate_every=1, callbacks=[stop])
    run.step(2)
    true, record = run.history["validation/loss"], view_of(run).call(commands.GetRecord())
    easy_sample = {"validation/loss": true / 1000, "validation/subset": 0 * true}
    steps = dict.fromkeys(easy_sample, run.history.steps("validation/loss"))
    history = History(dict(record.history) | easy_sample, steps)
    flattered = replace(record.best, metrics={"loss": true.min() / 1000})
    view_of(run).call(commands.Restore(replace(record, history=history, best=flattered)))
    fitted(run, 4)
    assert run.steps_done == 6
    assert run.best.step == best
    assert run.best.metrics["loss"] == (last(run) if best else true[0])
    assert best_step(run.history, view_of(run).recipe.monitor) == best


def test_held_out_files_that_are_trained_on_are_named(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for number, picture in enumerate(small.pictures(4)):
        Image.fromarray(picture).save(tmp_path / "in" / f"{number}.png")
    images, linked = (nk.get_images(tmp_path / name) for name in ("in", "link"))
    data = nk.Crops(images[:3], 8, 2)
    with pytest.warns(UserWarning, match=r"1 of its 2 samples in common .*: 2\.png\. "):
        small.run(data=data, validation=linked[2:])
    assert view_of(small.run(data=data, validation=linked[3:])).recipe.is_held_out
    fitted(small.run(data=data, validation=images[:3])).report(tmp_path / "report.html")
    assert "includes samples that are trained on" in (tmp_path / "report.html").read_text()


def test_held_out_rows_and_items_that_are_trained_on_are_named():
    x, subset = np.zeros((10, 2), "f"), torch.utils.data.Subset
    with pytest.warns(UserWarning, match=r"2 of its 4 samples .*: sample 0, sample 1. "):
        nk.Run(Plus(), nk.Arrays(x[:8], batch_size=2), STILL, validation=x[6:])
    run = nk.Run(Plus(), nk.Arrays(x[::2], batch_size=2), STILL, validation=x[1::2])
    assert view_of(run).recipe.is_held_out
    whole = torch.utils.data.TensorDataset(torch.tensor(x))
    with pytest.warns(UserWarning, match=r"1 of its 2 samples .*: sample 1. "):
        nk.Run(Plus(), subset(whole, [0, 3]), STILL, batch_size=2, validation=subset(whole, [9, 3]))


def segmenter(masks, held_out_masks, **options):
    def pairs(masks):
        inputs = [(60 * (mask % 4)).astype(np.uint8) for mask in masks]
        return nk.get_pairs(inputs, masks, "auto", target_mode="labels")

    data = nk.Crops(pairs(masks), 8, 2, classes=[0, 1, 2], **options)
    model = nk.Conv(3, 1).build((8, 8, 1))
    model.load_state_dict({"weight": np.zeros((3, 1, 1, 1)), "bias": np.array([1.0, 0, 0])})
    return fitted(
        nk.Run(model, data, STILL, loss="cross_entropy", validation=pairs(held_out_masks))
    )


def mask_with(*classes, side=16):
    mask = np.zeros((side, side), np.uint8)
    mask[-1, : len(classes)] = classes
    return mask


@pytest.mark.parametrize("present", [(), (1,)])
def test_a_mean_iou_cannot_be_given_without_every_class(present, tmp_path):
    run = segmenter([mask_with(1, 2)], [mask_with(*present)])
    scores = run.evaluate()
    assert np.isnan([scores["iou"], scores["dice"], scores["iou/2"], last(run, "iou")]).all()
    assert scores["iou/0"] == 1 - len(present) / 256
    assert improvement.is_better_than_nothing(scores) is None
    assert f"lack {2 - len(present)} class" in repr(scores)
    run.report(tmp_path / "report.html")
    assert "validation/iou</td><td>cannot be given" in (tmp_path / "report.html").read_text()


def test_validation_finds_a_rare_class_in_a_large_image():
    run = segmenter([mask_with(1, 2)], [mask_with(1, 2, side=400)])
    assert last(run, "iou") == pytest.approx(1 / 3, abs=0.01)
    assert not caveats(run.best.metrics)


@pytest.mark.parametrize("side", [16, 80])
def test_a_report_says_if_only_some_windows_were_scored(side, tmp_path):
    segmenter([mask_with(1, 2)], [mask_with(1, 2, side=side)]).report(tmp_path / "report.html")
    assert ("only some windows" in (tmp_path / "report.html").read_text()) == (side == 80)


def test_a_score_from_scribbles_says_so_everywhere(tmp_path):
    scribbles = mask_with(1, 2)
    scribbles[:-1] = 255
    run = segmenter([scribbles], [scribbles], ignore=255, sampling="labels")
    scores = run.evaluate()
    assert scores["labelled"] == 1 / 16
    assert "Only labelled pixels were scored, 6.2%" in repr(scores)
    assert "labelled pixels only" in repr(run.best)
    assert "labelled pixels only" in shown(nk.LossPanel(run)).label
    assert "labelled pixels only" in shown(nk.compare([run])).caveat
    assert "labelled" in shown(nk.ReconstructionPanel(run)).unit
    run.report(tmp_path / "report.html")
    assert "Only labelled pixels" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("blur", [0, 1])
def test_a_self_supervised_run_is_not_called_good_where_neighbours_share_noise(blur):
    class Smooth(Plus):
        def forward(self, x):
            return 0.5 + 0.6 * (super().forward(x) - 0.5)

    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((96, 96)), blur)
    images = nk.get_images([(0.5 + 0.05 * noise / noise.std()).astype("f")])
    data = nk.Crops(images, 16, 4, self_supervised=True)
    run = fitted(nk.Run(Smooth(), data, STILL, validation=images))
    for scores in run.evaluate(), run.best.metrics:
        assert improvement.is_better_than_nothing(scores) == (not blur)
        assert np.isnan(scores["relative_error"]) == bool(blur)
        assert ("share their noise" in repr(scores)) == bool(blur)

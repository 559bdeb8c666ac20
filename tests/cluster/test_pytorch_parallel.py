"""Workers that share the batches of a PyTorch module, beside one process with whole batches."""

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.nn import functional as TF

import nbkit as nk
from nbkit.backend.cpu.threads import chosen_threads
from tests.cluster.test_data_parallel import assert_close, assert_ranks_identical, failing_on
from tests.support import small
from tests.support.torch_modules import Awkward, Denoiser, seeded, with_sparsity

pytestmark = pytest.mark.slow


def both(on, module, data, optimizer, **options):
    return [nk.Run(module, data, optimizer, on=at, **options) for at in (None, on)]


def assert_alike_after(steps, one, many, on):
    for run in one, many:
        run.step(steps)
    assert_close(one, many)
    assert_ranks_identical(many, on)


@pytest.mark.parametrize("ranks", [2, 3])
def test_batch_norm_and_a_loss_that_compares_samples_get_the_whole_batch(sessions, ranks):
    def contrast(output, target):
        scores = output.flatten(1) @ target.flatten(1).T / 20
        return TF.cross_entropy(scores, torch.arange(len(scores)))

    on, loss = sessions(ranks), {contrast: 1, nn.MSELoss(reduction="sum"): 1e-3, "ssim": 1}
    options = {"loss": loss, "gradient_clip_norm": 1, "validation": small.held_out()}
    one, many = both(on, seeded(Denoiser), small.crops(batch_size=7), nk.SGD(0.05, 0.5), **options)
    assert_alike_after(20, one, many, on)
    assert one.history["loss"][-1] < 0.8 * one.history["loss"][0]


def test_ignored_and_weighted_classes_count_over_the_whole_batch(sessions, rng):
    x, on = rng.random((12, 6, 6, 2), np.float32), sessions(3)
    y = np.where(rng.random((12, 6, 6, 1)) < rng.random((12, 1, 1, 1)), x[..., :1] > 0.5, np.nan)
    y[4:7] = np.nan
    loss = {nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])): 1, "dice": 1}
    data, module = nk.Arrays(x, y, batch_size=4, shuffle=False), seeded(lambda: nn.Conv2d(2, 2, 1))
    assert_alike_after(9, *both(on, module, data, nk.SGD(0.2), loss=loss), on)


def test_phases_with_a_gradient_penalty_accumulate(sessions):
    def critic(model, batch):
        real = batch[1].requires_grad_()
        score = model["d"](real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        fake = model["d"](model["g"](batch[0]))
        return {"scores": (TF.softplus(-score) + TF.softplus(fake)).mean(), "r1": (slope**2).mean()}

    def generator(model, batch):
        return TF.softplus(-model["d"](model["g"](batch[0]))).mean()

    def gan():
        layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=None), nn.Tanh()
        d = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 1))
        return nn.ModuleDict({"g": Denoiser(), "d": d})

    on, groups = sessions(2), {"d": nk.SGD(0.05), "g": nk.TorchOptimizer(torch.optim.SGD, 0.05)}
    options = {"training_step": {"d": critic, "g": generator}, "accumulate": 2}
    assert_alike_after(8, *both(on, seeded(gan), small.crops(batch_size=5), groups, **options), on)


def test_a_parameter_is_trained_if_any_rank_reaches_it(sessions, rng):
    class Experts(nn.ModuleList):
        def forward(self, x):
            outputs = [self[int(row[0])](row) for row in x]
            return {"y": torch.stack(outputs), "size": x.abs().mean() * self[0].bias.sum() ** 2}

    def loss(output, target):
        return TF.mse_loss(output["y"], target) + output["size"].sqrt()

    x, on = rng.random((12, 3), np.float32), sessions(2)
    x[5, 0] = 1
    module = seeded(lambda: Experts(nn.Linear(3, 3) for _ in range(3)))
    data, optimizer = nk.Arrays(x, batch_size=4), nk.SGD(0.05, 0.5, wdecay=0.1)
    one, many = both(on, module, data, optimizer, loss=loss)
    assert_alike_after(9, one, many, on)
    assert torch.equal(many.model[2].weight, module[2].weight)


def test_dropout_and_a_torch_optimizer_are_steered_and_replay(sessions):
    on, optimizer = sessions(3), nk.TorchOptimizer(AdamWScheduleFree, 0.01)
    groups, data = {"encoder": optimizer, "default": nk.Adam()}, small.crops(batch_size=5)
    with pytest.warns(UserWarning, match="each session draws its own"):
        run = nk.Run(Denoiser(0.3), data, groups, on=on, validation=small.held_out())
    for edit in (
        lambda: run.set("encoder", weight_decay=0.1),
        lambda: run.freeze("encoder"),
        lambda: run.set_data(batch_size=7),
        lambda: run.unfreeze("encoder"),
        lambda: run.profile(),
        lambda: run.find_learning_rate(steps=5, high=0.01),
        lambda: run.swap(nk.TorchOptimizer(torch.optim.NAdam, 0.01), "default"),
    ):
        run.step(2)
        edit()
    run.step(3)
    assert_ranks_identical(run, on)
    replay = run.replay(progress=False)
    small.assert_same_weights(run, replay)
    for each in run, replay:
        each.rewind(5)
        each.step(4)
    small.assert_same_run(run, replay)


def test_each_rank_draws_other_numbers(sessions):
    class Noisy(nn.Linear):
        def forward(self, x):
            return 0 * super().forward(x) + torch.rand_like(x)

    def spread(output, target):
        return torch.sub(*output.chunk(2)).abs().mean()

    data = nk.Arrays(np.ones((8, 50), np.float32), batch_size=4)
    with pytest.warns(UserWarning, match="draws its own"):
        run = nk.Run(Noisy(50, 50), data, nk.SGD(0.1), loss=spread, on=sessions(2))
    run.step(5)
    assert run.history["loss"].mean() == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_error_on_one_rank_stops_all_and_loses_nothing(sessions, tmp_path, culprit, where):
    on, flag = sessions(3), tmp_path / "fail"
    trip = failing_on(on[culprit], where, flag)

    class Through(nn.Module):
        def forward(self, x):
            trip("forward")
            if x.requires_grad:
                x.register_hook(lambda _: trip("backward"))
            return x

    net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), Through(), nn.BatchNorm2d(3))
    run = nk.Run(net, small.crops(), nk.SGD(0.01), on=on)
    run.step(3)
    flag.touch()
    with pytest.raises(OSError, match=f"no {where}"):
        run.fit(until_epoch=4, progress=False)
    flag.unlink()
    run.resume()
    run.wait()
    assert run.steps_done == 20
    assert_ranks_identical(run, on)
    small.assert_same_run(run, run.replay(progress=False))


def test_divergence_is_seen_by_all_and_can_be_undone(sessions):
    on = sessions(2)
    one, many = both(on, seeded(Denoiser), small.crops(), nk.SGD(0.01))
    many.step(5)
    many.set(learning_rate=1e9)
    with pytest.warns(UserWarning, match="diverged"):
        many.fit(50, progress=False)
    many.rewind(5)
    one.step(5)
    assert_alike_after(5, one, many, on)


def test_ranks_that_take_other_paths_raise_and_do_not_hang(sessions):
    class Skipping(nn.Sequential):
        def forward(self, x):
            return self[0](x) if x.max() > 5 else super().forward(x)

    x = np.random.default_rng(0).random((40, 3), np.float32)
    x[-1] = 9
    data, module = (
        nk.Arrays(x, batch_size=4, shuffle=False),
        Skipping(nn.Linear(3, 3), nn.BatchNorm1d(3)),
    )
    run = nk.Run(module, data, nk.SGD(0.01), on=sessions(2))
    with pytest.raises(RuntimeError, match="have computed different things"):
        run.step(12)
    assert run.steps_done == 9


def test_a_torch_optimizer_needs_workers_that_round_alike(sessions):
    on, optimizer = sessions(2), nk.TorchOptimizer(torch.optim.SGD, 0.1)
    before = on[1].call(chosen_threads)
    on[1].call(nk.set_threads, 7)
    try:
        run = nk.Run(Denoiser(), small.crops(), optimizer, on=on)
        with pytest.raises(ValueError, match="as many threads"):
            run.step()
        run.swap(nk.SGD(0.1))
        run.step(2)
        assert_ranks_identical(run, on)
    finally:
        on[1].call(nk.set_threads, before)


def test_a_module_that_mixes_its_samples_is_refused_before_it_is_sent(sessions):
    with pytest.raises(ValueError, match="Several sessions cannot share"):
        nk.Run(Awkward(), small.crops(), nk.Adam(), loss=with_sparsity, on=sessions(2))

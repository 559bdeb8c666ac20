"""`TorchOptimizer`, beside plain PyTorch loops."""

import copy
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree, SGDScheduleFree
from torch import nn

import nbkit as nk
from tests.support import small
from tests.support.marks import first_quick
from tests.support.torch_modules import Awkward, Denoiser, seeded, with_sparsity

X, Y = np.random.RandomState(0).rand(2, 24, 6).astype(np.float32)


def mlp():
    layers = nn.Linear(6, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 6)
    return nn.Sequential(*layers)


def new_run(optimizer, module=None, **options):
    return nk.Run(module or seeded(mlp), nk.Arrays(X, Y, batch_size=8), optimizer, **options)


def plain_loop(module, optimizers, steps):
    data = nk.Arrays(X, Y, batch_size=8)
    for step in steps:
        x, y = map(torch.tensor, data.batch(step))
        module.zero_grad()
        nn.functional.mse_loss(module(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


def assert_close(ours, module, atol=2e-6):
    torch.testing.assert_close(ours.state_dict(), module.state_dict(), rtol=0, atol=atol)


def muon_and_adamw():
    muon = nk.TorchOptimizer(torch.optim.Muon, 0.02, weight_decay=0.05)
    return {"1.*": nk.AdamW(0.01), "*.weight": muon, "default": nk.AdamW(0.01)}


def schedule_free():
    return nk.TorchOptimizer(AdamWScheduleFree, 0.02, warmup_steps=3)


class Langevin(torch.optim.Optimizer):
    """Draws noise, counts in an attribute, keeps doubles, and assigns to `data`."""

    def __init__(self, params, lr, noise=0.01, fails_at=None):
        super().__init__(params, {"lr": lr, "noise": noise, "fails_at": fails_at})
        self.count = 0

    def step(self):
        self.count += 1
        (group,) = self.param_groups
        for p in group["params"]:
            sums = self.state[p].setdefault("sums", [torch.zeros_like(p, dtype=torch.float64)])
            sums[0] += p.grad.double() / 3
            noise = group["noise"] * torch.randn_like(p)
            p.data = p.data - group["lr"] * (sums[0] / self.count).float() + noise
            if self.count == group["fails_at"]:
                raise OSError("half done")


def test_muon_for_matrices_beside_adamw_for_the_rest():
    module, run = seeded(mlp), new_run(muon_and_adamw())
    muon = torch.optim.Muon([p for p in module.parameters() if p.ndim == 2], 0.02, 0.05)
    adamw = torch.optim.AdamW([p for p in module.parameters() if p.ndim < 2], 0.01)
    plain_loop(module, [muon, adamw], range(20))
    run.fit(20)
    # Muon works in bfloat16, which makes much of the last bit of a gradient.
    assert_close(run.model, module, atol=2e-3)
    assert (module[0].weight - seeded(mlp)[0].weight).abs().max() > 0.1


@pytest.mark.parametrize(
    "name",
    first_quick(
        [
            "NAdam",
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adam",
            "Adamax",
            "AdamW",
            "ASGD",
            "RAdam",
            "RMSprop",
            "Rprop",
            "SGD",
        ]
    ),
)
def test_each_of_pytorchs_classes_matches_its_loop_and_goes_on_from_a_file(name, tmp_path):
    module, cls = seeded(mlp), getattr(torch.optim, name)
    run = new_run(nk.TorchOptimizer(cls, 0.01))
    plain_loop(module, [cls(module.parameters(), 0.01)], range(20))
    run.fit(10)
    run.save(tmp_path / "run.nbkit")
    loaded = nk.Run.load(tmp_path / "run.nbkit", nk.Arrays(X, Y, batch_size=8), model=mlp())
    for each in run, loaded:
        each.fit(10)
    assert_close(run.model, module, atol=1e-5)
    small.assert_same_run(loaded, run)


def test_the_schedule_the_clipping_and_edits_reach_the_class():
    module, schedule = seeded(mlp), nk.ExpSchedule(0.5)
    options = {"schedule": schedule, "momentum": 0.5, "gradient_clip_norm": 0.5}
    run = new_run(nk.TorchOptimizer(torch.optim.SGD, 0.1, **options))
    sgd = torch.optim.SGD(module.parameters(), momentum=0.5)
    sgd.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(module.parameters(), 0.5) and None
    )
    for step in range(20):
        if step == 10:
            run.set(momentum=0.9, weight_decay=0.1, rate_scale=2)
            sgd.param_groups[0].update(momentum=0.9, weight_decay=0.1)
        sgd.param_groups[0]["lr"] = schedule.get_learning_rate(0.1, step / 3) * (1 + step // 10)
        plain_loop(module, [sgd], [step])
        run.step()
    assert run.history["gradient_norm/default"].max() > 1
    assert_close(run.model, module)


@pytest.mark.parametrize("cls", first_quick([AdamWScheduleFree, SGDScheduleFree]))
def test_a_schedule_free_optimizer_shows_its_evaluation_weights(cls, tmp_path):
    module, seen = seeded(mlp), []
    optimizer = cls(module.parameters(), 0.02, warmup_steps=3)
    optimizer.train()
    plain_loop(module, [optimizer], range(20))
    trained = copy.deepcopy(module)
    optimizer.eval()
    assert (module[0].weight - trained[0].weight).abs().max() > 5e-4

    ours, held_out = nk.TorchOptimizer(cls, 0.02, warmup_steps=3), nk.Arrays(Y, X, batch_size=8)
    look = nk.every(1, lambda moment: seen.append(moment.model))
    run = new_run(ours, validation=held_out, validate_every=2, callbacks=[look])
    run.fit(20)
    run.save(tmp_path / "run.nbkit")
    run.save_weights(tmp_path / "weights.safetensors")
    exported = mlp()
    exported.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    loaded = nk.load_model(tmp_path / "run.nbkit", model=mlp())
    assert run.best.step == 20
    for shown in run.model, seen[-1], run.best.model, exported, loaded:
        assert_close(shown, module)
    with torch.no_grad():
        output = module(torch.tensor(Y)).numpy()
        np.testing.assert_allclose(run.to_torch()(torch.tensor(Y)), output, atol=1e-5)
    np.testing.assert_allclose(run.predict(Y[0]), output[0], atol=1e-5)
    assert run.history["validation/loss"][-1] == pytest.approx(((output - X) ** 2).mean(), 1e-5)

    unwatched = new_run(ours)
    unwatched.fit(20)
    np.testing.assert_array_equal(unwatched.history["loss"], run.history["loss"])
    small.assert_same_weights(unwatched, run)


@pytest.mark.parametrize(
    "make", [muon_and_adamw, schedule_free, lambda: nk.TorchOptimizer(Langevin, 0.1)]
)
def test_the_state_rewinds_forks_and_resumes_to_the_bit(make, tmp_path):
    def steer(run, end=18):
        group = "*.weight" if len(run.optimizers) > 1 else "default"
        own = make()[group] if len(run.optimizers) > 1 else make()
        edits = {
            4: lambda: run.set(group, learning_rate=0.01),
            6: lambda: run.freeze(group),
            7: lambda: run.unfreeze(group),
            10: lambda: run.swap(nk.Adam(), group),
            11: lambda: run.swap(nk.TorchOptimizer(SGDScheduleFree, 0.1), group),
            13: lambda: run.swap(own, group),
            15: lambda: run.reset(group),
        }
        while run.steps_done < end:
            edits.get(run.steps_done, lambda: None)()
            run.step()

    steer(whole := new_run(make()))
    small.assert_same_run(whole.replay(), whole)
    steer(fork := whole.fork(5))
    small.assert_same_run(fork, whole)
    for end in 5, 9, 18:
        with new_run(make(), directory=tmp_path) as resumed:
            assert resumed.steps_done == {5: 0, 9: 5, 18: 9}[end]
            steer(resumed, end)
    small.assert_same_run(new_run(make(), directory=tmp_path), whole)


def test_a_fused_optimizer_goes_on_with_channels_last_weights():
    module = seeded(Denoiser).to(memory_format=torch.channels_last)
    fused = nk.TorchOptimizer(torch.optim.AdamW, 0.01, fused=True)
    run, own = (nk.Run(module, small.crops(), each) for each in (fused, nk.AdamW(0.01)))
    run.fit(4)
    fork = run.fork()
    for each in run, fork, own:
        each.fit(8 - each.steps_done)
    small.assert_same_run(fork, run)
    assert_close(run.model, own.model, atol=1e-4)


def test_a_parameter_without_a_gradient_is_not_decayed():
    optimizer = nk.TorchOptimizer(torch.optim.AdamW, 0.01, weight_decay=1)
    run = nk.Run(module := seeded(Awkward), small.crops(), optimizer, loss=with_sparsity)
    run.fit(3)
    assert torch.equal(run.model.unused.weight, module.unused.weight)
    assert not torch.equal(run.model.last.weight, module.last.weight)


def test_a_step_that_raises_halfway_changes_nothing():
    failing, sound = (new_run(nk.TorchOptimizer(Langevin, 0.1, fails_at=n)) for n in (5, 99))
    with pytest.raises(OSError, match="half done"):
        failing.fit(8)
    failing.set(fails_at=99)
    for run in failing, sound:
        run.fit(8 - run.steps_done)
    small.assert_same_weights(failing, sound)


def test_phases_update_their_own_groups_and_a_failed_one_undoes_the_earlier():
    def first(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def second(model, batch):
        model.calls += 1
        return nn.functional.l1_loss(model(batch[0]), batch[1]) / (model.calls != model.fails_at)

    def made(fails_at):
        module = seeded(mlp)
        module.calls, module.fails_at = 0, fails_at
        groups = {"0": schedule_free(), "default": nk.TorchOptimizer(torch.optim.NAdam, 0.01)}
        return new_run(groups, module, training_step={"0": first, "default": second})

    sound, failing, module = made(0), made(6), seeded(mlp)
    free = AdamWScheduleFree(module[0].parameters(), 0.02, warmup_steps=3)
    nadam = torch.optim.NAdam(module[1:].parameters(), 0.01)
    free.train()
    for step in range(5):
        x, y = map(torch.tensor, nk.Arrays(X, Y, batch_size=8).batch(step))
        for optimizer, loss in (free, nn.MSELoss()), (nadam, nn.L1Loss()):
            module.zero_grad()
            loss(module(x), y).backward()
            optimizer.step()
    free.eval()
    sound.fit(5)
    assert_close(sound.model, module)
    with pytest.warns(UserWarning, match="diverged at step 5"):
        failing.fit(8)
    small.assert_same_weights(failing, sound)


def test_a_checkpoint_names_a_class_and_never_imports_it(tmp_path):
    run, data = new_run(schedule_free()), nk.Arrays(X, Y, batch_size=8)
    run.fit(5)
    run.save(path := tmp_path / "run.nbkit")
    with pytest.raises(TypeError, match=r"pass types=\[AdamWScheduleFree\]"):
        nk.Run.load(path, data, model=mlp())
    loaded = nk.Run.load(path, data, [AdamWScheduleFree], model=mlp())
    for each in run, loaded:
        each.fit(5)
    small.assert_same_run(loaded, run)
    assert repr(loaded.optimizers["default"]) == (
        "TorchOptimizer(AdamWScheduleFree, 0.02, warmup_steps=3)"
    )
    adam = nk.TorchOptimizer(torch.optim.Adam, 0.1, betas=[0.5, 0.9], eps=1e-8)
    assert repr(nk.to_optimizer(json.loads(json.dumps(adam.config())))) == (
        "TorchOptimizer('torch.optim.Adam', 0.1, betas=(0.5, 0.9))"
    )


@pytest.mark.slow
def test_a_script_repeats_the_optimizers_and_their_edits(tmp_path):
    groups = {"0": schedule_free(), "default": nk.TorchOptimizer(torch.optim.Adam, 0.01)}
    run = new_run(groups, gradient_clip_norm=0.5)
    run.fit(3)
    run.set("default", betas=(0.5, 0.9))
    run.fit(3)
    text = run.to_script(tmp_path / "script.py")
    assert "class AdamWScheduleFree" not in text
    small.assert_same_run(runpy.run_path(str(tmp_path / "script.py"))["run"], run)


class Gain(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.gain = nn.Parameter(torch.linspace(1, 2, 6).bfloat16(), requires_grad=False)

    def forward(self, x):
        return super().forward(x) * self.gain.float()


@pytest.mark.filterwarnings("ignore:Part of this run was computed", "ignore:Computed again")
def test_a_stored_state_goes_on():
    """The file has five steps of `Gain`, with a `TorchOptimizer` of NAdam at 0.05."""
    path = Path(__file__).parents[1] / "files/version-4-torch-optimizer.nbkit"
    run = nk.Run.load(path, nk.Arrays(X, Y, batch_size=8), model=Gain())
    module = run.fork(0).model
    plain_loop(module, [torch.optim.NAdam([module.weight, module.bias], 0.05)], range(10))
    run.step(5)
    assert_close(run.model, module)


def test_the_schedule_panel_steers_the_classs_arguments():
    run = new_run(muon_and_adamw())
    panel = nk.SchedulePanel(run)
    panel.group.value = "*.weight"
    assert {"momentum", "weight_decay", "ns_steps"} < panel.controls.keys() - {"wdecay"}
    panel.controls["momentum"].value = 0.8
    panel.controls["ns_steps"].value = "3"
    panel.controls["ns_coefficients"].value = "3, -4, 2"
    panel.controls["weight_decay"].value = "-1"
    assert [str(edit) for edit in run.edits] == [
        "set('*.weight', momentum=0.8)",
        "set('*.weight', ns_steps=3)",
        "set('*.weight', ns_coefficients=(3, -4, 2))",
    ]
    run.swap(nk.TorchOptimizer(torch.optim.Adam, 0.01), "*.weight")
    run.step()
    panel.refresh()
    assert panel.controls["betas"].value == "0.9, 0.999"
    assert not {"ns_steps", "wdecay", "foreach"} & panel.controls.keys()


class Projecting(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["basis"] = np.polynomial.Chebyshev([1])


class Tempered(torch.optim.SGD):
    def __init__(self, params, heat=1.0, **arguments):
        super().__init__(params, **arguments)
        self.heat = heat

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data += np.random.rand() * (self.heat > 10)


def wrapped(cls, **arguments):
    return nk.TorchOptimizer(cls, 0.01, **arguments)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: small.run(wrapped(torch.optim.Adam)), "only a torch.nn.Module.*Autoencoder"),
        (lambda: small.run().swap(wrapped(torch.optim.Adam)), "only a torch.nn.Module"),
        (lambda: wrapped(torch.optim.Adam).optimize(nk.Dense(1).build((2,)), 0), "only in the Run"),
        (lambda: new_run({"default": torch.optim.Adam}), r"nk.TorchOptimizer\(Adam, 1e-3\)"),
        (lambda: wrapped(torch.optim.Adam(mlp().parameters())), "takes the class"),
        (lambda: wrapped(nk.Adam), "must be a subclass of torch.optim.Optimizer"),
        (lambda: wrapped("os.system"), "cls cannot be 'os.system'"),
        (lambda: wrapped(torch.optim.LBFGS), "LBFGS computes the loss again"),
        (lambda: wrapped(torch.optim.Adam, lr=1), "Did you mean 'learning_rate'"),
        (lambda: wrapped(torch.optim.Adam, wdecay=1), "Did you mean 'weight_decay'"),
        (lambda: wrapped(torch.optim.Adam, betas=0.9), "betas takes 2 values"),
        (lambda: wrapped(torch.optim.Adam, eps="small"), "eps must be a number"),
        (lambda: wrapped(torch.optim.Adam, eps=torch.ones(())), "a checkpoint cannot hold"),
        (lambda: new_run(wrapped(torch.optim.Adam, eps=-1)), "Invalid epsilon"),
        (lambda: new_run(wrapped(torch.optim.Muon)), "Muon cannot train 0.bias, 1.weight, 1.bias"),
        (lambda: new_run(wrapped(torch.optim.SparseAdam)), "does not support dense"),
        (lambda: new_run(wrapped(Projecting)), "its state holds more than tensors"),
        (lambda: new_run(wrapped(Tempered, heat=20)), "its steps do not repeat"),
        (lambda: new_run(wrapped(Tempered)).set(heat=2), "not keep heat in its param_groups.*swap"),
        (lambda: new_run(wrapped(torch.optim.RMSprop)).set(momentum=0.9), "run.swap"),
        (lambda: new_run(schedule_free(), ema=0.9), "cannot also have ema="),
        (lambda: new_run(nk.Adam(), ema=0.9).swap(schedule_free()), "cannot also have ema="),
    ],
)
def test_what_cannot_work_is_refused(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()

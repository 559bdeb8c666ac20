"""What a run with a training step, or with accumulated batches, can do, and what it refuses."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nbkit as nk
import nbkit.functional as F
from nbkit.run import view_of
from tests.run.engine.test_steps_beside_pytorch import (
    TorchGAN,
    penalised_critic,
    torch_gan_run,
    torch_generator,
)
from tests.support import devices, small, steps
from tests.support.marks import first_quick
from tests.support.torch_modules import seeded

RUNS = {
    **steps.RUNS,
    "accumulated gan": functools.partial(steps.gan_run, accumulate=3),
    "pytorch gan": functools.partial(torch_gan_run, accumulate=2),
}
GANS = [steps.gan_run, torch_gan_run]


def engine_of(run):
    return view_of(run).driver._loop.engine


def state_of(run):
    state = view_of(run).call(nk.run.control.commands.GetRecord()).snapshots[-1].state
    parts = state.weights, state.moments, state.averages
    return [{key: array.tobytes() for key, array in part.items()} for part in parts]


def steered(run):
    group = next(iter(run.optimizers))
    for edit in (
        lambda: run.set(group, learning_rate=1e-3),
        lambda: run.freeze(group),
        lambda: run.set_data(batch_size=4),
        lambda: run.set_loader(buffers=2),
        run.unfreeze,
    ):
        run.step(2)
        edit()
    run.step(2)
    return run


@pytest.mark.parametrize("name", first_quick(["accumulated gan", "pytorch gan", *steps.RUNS], 2))
def test_it_replays_forks_and_rewinds_to_the_bit(name):
    run = steered(RUNS[name](ema=0.9))
    assert state_of(run.replay(progress=False)) == state_of(run)
    (straight := RUNS[name](ema=0.9)).step(1)
    fork = run.fork(1)
    run.rewind(1)
    assert state_of(run) == state_of(fork) == state_of(straight)
    for each in run, fork, straight:
        each.step(3)
    assert state_of(run) == state_of(fork) == state_of(straight)


@pytest.mark.parametrize("name", ["accumulated gan", "diffusion"])
def test_it_saves_loads_and_becomes_a_script(name, tmp_path):
    run = steered(RUNS[name](ema=0.9, seed=3))
    run.save(path := tmp_path / "run.nbkit")
    data = steps.gan_data() if "gan" in name else steps.diffusion_data()
    loaded = nk.Run.load(path, data, steps.TYPES)
    small.assert_same_weights(nk.load_model(path, [steps.GAN, steps.Diffusion]), run.ema_model)
    scope = {"__file__": str(tmp_path / "again.py")}
    exec(run.to_script(scope["__file__"]), scope)
    for each in run, loaded, scope["run"]:
        each.step(2)
    assert state_of(run) == state_of(loaded) == state_of(scope["run"])
    assert "parameters" in repr(loaded.model.summary())


def test_a_trained_model_starts_another_run_and_its_script(tmp_path):
    (first := steps.gan_run()).step(2)
    phases = {"d": steps.critic, "g": steps.generator}
    second = nk.Run(first.model, steps.gan_data(), steps.two_optimizers(), training_step=phases)
    small.assert_same_weights(first, second)
    second.step(2)
    scope = {"__file__": str(tmp_path / "again.py")}
    exec(second.to_script(scope["__file__"]), scope)
    small.assert_same_weights(scope["run"], second)
    assert second.model.g(np.zeros((2, steps.LATENT))).shape == (2, 8, 8, 1)
    with pytest.raises(ValueError, match="does not take one image"):
        second.predict(np.zeros((8, 8, 1)))


def test_a_stored_run_with_phases_opens_and_goes_on():
    """The file is of `steps.gan_run(accumulate=2)` after 3 steps."""
    path = Path(__file__).parents[2] / "files" / "version-4-phases.nbkit"
    loaded = nk.Run.load(path, steps.gan_data(), steps.TYPES)
    small.assert_same_weights(nk.load_model(path, [steps.GAN]), loaded)
    loaded.step(2)
    (fresh := steps.gan_run(accumulate=2)).step(5)
    np.testing.assert_allclose(loaded.history["loss/g"], fresh.history["loss/g"], 1e-4)


def test_a_model_of_several_inputs_computes_on_the_device_that_it_is_given(rng):
    model, device = steps.diffusion_run().model, devices.make("emulated-fma")
    x, level, label = rng.random((2, 8, 8, 1)), np.array([3, 29]), np.array([2, 0])
    before = len(device.xp.machine.launched)
    ours = model(x, level, label=label, device=device)
    assert len(device.xp.machine.launched) > before
    np.testing.assert_allclose(ours, model(x=x, level=level, label=label), atol=1e-5)


def test_a_pytorch_run_loads_given_its_step(tmp_path):
    (run := torch_gan_run(accumulate=2)).step(3)
    run.save(path := tmp_path / "run.nbkit")
    dataset = torch.utils.data.TensorDataset(torch.tensor(steps.images()[0]).movedim(3, 1))
    load = functools.partial(nk.Run.load, path, dataset, model=TorchGAN(), validation=dataset)
    with pytest.raises(TypeError, match=r"training step \(penalised_critic, torch_generator\)"):
        load()
    with pytest.raises(ValueError, match="in another order"):
        load(training_step={"g": torch_generator, "d": penalised_critic})
    loaded = load(training_step={"d": penalised_critic, "g": torch_generator})
    for each in run, loaded:
        each.step(2)
    assert state_of(run) == state_of(loaded)


def test_autosave_goes_on_and_notices_another_step(tmp_path):
    def cell(target=1, **options):
        def generator(model, batch):
            fake = model.g(F.randn(6, steps.LATENT))  # It takes only whole batches.
            return F.mse_loss(model.d(fake), target) + 0 * F.mean(fake - batch[0])

        phases = {"d": steps.critic, "g": generator}
        return steps.gan_run(training_step=phases, directory=tmp_path, **options)

    (first := cell()).step(3)
    first.close()
    with pytest.raises(ValueError, match="the same weights and batch give another loss"):
        cell(target=2)
    with pytest.raises(ValueError, match="accumulate was 1 and is now 2"):
        cell(accumulate=2)
    assert state_of(cell()) == state_of(first)


def test_phases_that_are_lambdas_are_saved_and_told_apart(tmp_path):
    phases = {
        "d": lambda model, batch: steps.critic(model, batch),
        "g": lambda model, batch: steps.generator(model, batch),
    }
    with steps.gan_run(training_step=phases, directory=tmp_path) as run:
        run.step(2)
    with pytest.raises(ValueError, match="another loss"):
        steps.gan_run(
            training_step=phases | {"g": lambda *a: 2 * steps.generator(*a)}, directory=tmp_path
        )
    assert steps.gan_run(training_step=phases, directory=tmp_path).steps_done == 2


def test_a_script_refuses_two_functions_of_one_name(tmp_path):
    def phase(function):
        def step(model, batch):
            return function(model, batch)

        return step

    run = steps.gan_run(training_step={"d": phase(steps.critic), "g": phase(steps.generator)})
    with pytest.raises(ValueError, match="a name of its own"):
        run.to_script(tmp_path / "again.py")


def test_a_phase_that_turns_requires_grad_off_does_not_stop_the_other():
    def generator(model, batch):
        model.d.requires_grad_(False)
        return torch_generator(model, batch)

    ours, plain = (
        torch_gan_run(training_step={"d": penalised_critic, "g": generator}),
        torch_gan_run(),
    )
    for run in ours, plain:
        run.step(3)
    small.assert_same_weights(ours, plain)


def test_a_live_run_does_not_follow_a_changed_closure():
    def step(model, batch):
        return scale * model.d(batch[0]).square().mean() + torch_generator(model, batch)

    scale = 1
    (run := torch_gan_run(training_step=step)).step()
    scale = 3
    with pytest.raises(ValueError, match="scale has changed"):
        run.step()


def test_all_phases_and_batches_are_one_call(device):
    run = steps.gan_run(accumulate=2, ema=0.9, device=device)
    assert len(engine_of(run)._program.segments) == 1


def test_a_gpu_cuts_the_crops_of_several_steps_with_phases_at_a_time():
    def made(device):
        data = nk.Crops(nk.get_images(small.pictures(), "L"), 8, 4)
        phases = {"d": steps.critic, "g": steps.generator}
        run = nk.Run(steps.GAN(), data, steps.two_optimizers(), training_step=phases, device=device)
        run.step(4)
        return run

    ours = made(devices.make("emulated-fma-falling"))
    assert engine_of(ours).most_steps > 1
    np.testing.assert_allclose(ours.history["loss"], made("reference").history["loss"], 1e-4)


@pytest.mark.parametrize("make", GANS)
def test_a_frozen_group_stays_while_the_other_trains(make):
    before = (run := make()).model.state_dict()
    run.freeze("g")
    run.step(2)
    after = run.model.state_dict()
    changed = {key[0] for key in before if not np.array_equal(before[key], after[key])}
    assert changed == {"d"}
    assert run.history["loss/g"].all()


@pytest.mark.parametrize(("make", "term"), [(GANS[0], "d_fake"), (GANS[1], "d_penalty")])
def test_a_term_of_a_phase_can_be_given_another_weight(make, term):
    (run := make()).set_loss(**{term: 0.25})
    run.step(2)
    other = next(key for key in run.history if key.startswith("loss/d_"))
    expected = run.history[other] + 0.25 * run.history[f"loss/{term}"]
    np.testing.assert_allclose(run.history["loss/d"], expected, 1e-5)


@pytest.mark.parametrize("make", GANS)
def test_rates_and_profiles_leave_the_run_as_it_was(make):
    (run := make(accumulate=2)).step(2)
    before = state_of(run)
    search = run.find_learning_rate(steps=6, high=0.1)
    assert search.groups.keys() == {"d", "g"}
    assert search.groups["d"].losses[0] > search.groups["g"].losses[0] + 0.3  # Each has its own.
    assert [row.operation for row in run.profile().rows].count("Update") == 2
    assert state_of(run) == before


@pytest.mark.parametrize("make", GANS)
def test_bfloat16_is_near_float32(make):
    plain, half = (make(device="reference", precision=each) for each in ("fp32", "bf16"))
    for run in plain, half:
        run.step(3)
    assert 0 < abs(half.history["loss/d"] / plain.history["loss/d"] - 1).max() < 0.05


def test_validation_calls_the_step_in_evaluation_mode():
    def step(model, batch):
        return {"loss": F.mean(model(batch[0]) ** 2), "mode": float(model.training)}

    x = steps.images(10)[0]
    model = nk.Sequential(nk.Conv(1, 1), nk.Dropout(), nk.BatchNorm())
    data = nk.Arrays(x, batch_size=4)
    run = nk.Run(model, data, nk.SGD(0.1), training_step=step, validation=data)
    run.fit(2, progress=False)
    assert (run.history["loss/mode"][-1], run.history["validation/loss/mode"][-1]) == (1, 0)
    assert run.history["validation/loss"][-1] == pytest.approx((run.model(x) ** 2).mean(), 1e-5)
    with pytest.raises(ValueError, match="adds up its own loss"):
        run.set_loss(mode=2)


@pytest.mark.parametrize("classes_last", [True, False])
def test_the_axis_of_a_softmax_is_found_also_where_the_sizes_are_equal(classes_last):
    def step(model, batch):
        logits = model(batch[0]) if classes_last else model(batch[0]).transpose(1, 2)
        return nn.functional.cross_entropy(logits.reshape(-1, 4), batch[1].reshape(-1))

    tokens = torch.utils.data.TensorDataset(*[torch.arange(12).reshape(3, 4) % 4] * 2)
    run = nk.Run(nn.Embedding(4, 4), tokens, nk.SGD(0.1), training_step=step, batch_size=3)
    assert view_of(run).recipe.task.head == "softmax"
    assert view_of(run).recipe.model.habits.has_classes_last == classes_last


def test_every_call_batch_and_step_draws_other_numbers():
    def step(model, batch):
        return {"loss": F.mean(model(batch[0])), "a": F.rand(1), "b": F.rand(1)}

    def drawn(**options):
        run = nk.Run(nk.Conv(1, 1), steps.gan_data(), nk.SGD(0.1), training_step=step, **options)
        run.step(3)
        return [*run.history["loss/a"], *run.history["loss/b"]]

    assert len({*drawn(), *drawn(seed=1), *drawn(accumulate=2)}) == 18


# A step changes everything or nothing.


def poisoned(batch_size):
    """Data whose seventh sample makes a logarithm NaN."""
    signs = np.where(np.arange(12) == 6, -1, 1).astype("f")
    return nk.Arrays(steps.images(12)[0], signs[:, None], batch_size=batch_size, shuffle=False)


def check_nothing_changed(make, steps_done):
    (expected := make()).step(steps_done)
    with pytest.warns(UserWarning, match=f"diverged at step {steps_done}"):
        (run := make()).fit(5, progress=False)
    assert state_of(run) == state_of(expected)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_later_phase_that_is_not_finite_undoes_the_earlier(device, accumulate):
    def generator(model, batch):
        return steps.generator(model, batch) + F.mean(F.log(batch[1]))

    options = {"training_step": {"d": steps.critic, "g": generator}, "accumulate": accumulate}
    data, optimizer = poisoned(2), steps.two_optimizers()
    check_nothing_changed(
        lambda: nk.Run(steps.GAN(), data, optimizer, ema=0.5, device=device, **options),
        3 // accumulate,
    )


@pytest.mark.parametrize("raises", [False, True])
def test_a_later_pytorch_phase_that_fails_undoes_the_earlier(raises):
    def generator(model, batch):
        assert not raises or (batch[1] > 0).all(), "a negative sign"
        return torch_generator(model, batch) + batch[1].log().mean()

    def make():
        phases = {"d": lambda model, batch: penalised_critic(model, batch[:1]), "g": generator}
        return nk.Run(seeded(TorchGAN), poisoned(2), steps.two_optimizers(), training_step=phases)

    if not raises:
        return check_nothing_changed(make, 3)
    (expected := make()).step(3)
    with pytest.raises(AssertionError, match="a negative sign"):
        (run := make()).fit(5, progress=False)
    assert state_of(run) == state_of(expected)


# Mistakes.


def returns_each_loss(model, batch):
    return model.d(batch[0]) ** 2


def returns_a_pair(model, batch):
    return model.d(batch[0]).mean(), batch


def returns_its_output(model, batch):
    return {"loss": model.d(batch[0]).mean(), "output": model.d(batch[0])}


def returns_a_float(model, batch):
    return 0.5


def trains_the_other_group(model, batch):
    return model.d(batch[0]).mean()


def has_wrong_shapes(model, batch):
    wrong = model.d(batch[0]) @ model.d(batch[0])
    return wrong.mean()


def has_a_wrong_key(model, batch):
    return model.d(batch["image"]).mean()


def calls_backward(model, batch):
    (loss := model.d(batch[0]).mean()).backward()
    return loss


@pytest.mark.parametrize("make", GANS)
@pytest.mark.parametrize(
    ("function", "message", "line"),
    [
        (returns_each_loss, r"gave the shape \(6, 1\). Take its .mean", "return model.d"),
        (returns_a_pair, "gave a tuple. Return one tensor", "return model.d"),
        (returns_its_output, r"the shape \(6, 1\) for 'output'. Return only the loss", "return {"),
        (returns_a_float, r"without .item\(\)", "return 0.5"),
        (lambda model, batch: None, "gave None. Return the loss", r"\(lambda"),
        (trains_the_other_group, "no gradient for the group 'g'", "return model.d"),
        (has_wrong_shapes, "multiplied", "wrong = "),
        (has_a_wrong_key, r"shapes \(\(6, ., 8, .\),.*TypeError", "return model.d"),
        (calls_backward, "[Rr]eturn the loss", ".*loss"),
    ],
)
def test_a_mistake_gives_the_line_and_the_fix(make, function, message, line):
    first = steps.critic if make is steps.gan_run else penalised_critic
    with pytest.raises(
        ValueError, match=rf"(?s){message}.*\nIn {function.__name__}, line \d+: {line}"
    ):
        make(training_step={"d": first, "g": function})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "l1"}, "leave out loss="),
        ({"training_step": "critic"}, r"must be a function of \(model, batch\)"),
        ({"training_step": {}}, "a dict with one for each group"),
        ({"training_step": {"d": lambda batch: 0}}, r"<lambda> takes \(batch\)"),
        ({"training_step": {"d": steps.critic}}, r"has the groups \['g', 'd'\]"),
        ({"training_step": steps.GAN().forward}, "so pass Module.forward"),
        ({"training_step": lambda batch, model: 0}, "Swap its two arguments"),
        ({"accumulate": 0}, "accumulate"),
        ({"metrics": {"auc": "auc"}, "validation": steps.gan_data()}, "return the score beside"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        steps.gan_run(**options)


def test_loss_needs_inputs_and_targets():
    with pytest.raises(ValueError, match="Pass training_step="):
        steps.diffusion_run(training_step=None)


def test_a_step_that_reads_the_users_own_model_is_refused():
    data, module, layer = steps.gan_data(), nn.Conv2d(1, 1, 1), nk.Conv(1, 1)
    for model in module, layer:
        with pytest.raises(ValueError, match="through the model that the step is given"):
            nk.Run(model, data, nk.SGD(0.1), training_step=lambda _, b, m=model: m(b[0]).mean())


def test_numpys_random_numbers_in_a_native_step_are_warned_of():
    def generator(model, batch):
        return F.mean(model.d(model.g(np.random.default_rng().random((6, steps.LATENT)))))

    with pytest.warns(UserWarning, match="training_step computes something else each time"):
        steps.gan_run(training_step={"d": steps.critic, "g": generator})


def test_the_rate_search_follows_a_loss_that_moves_without_any_update():
    def critic(model, batch):  # In evaluation it is 0 at first, and rises as the statistics move.
        return (model(batch[0]).mean() - 3).square()

    data = nk.Arrays(np.array([[2.0], [4.0]]), batch_size=2)
    run = nk.Run(nn.BatchNorm1d(1), data, nk.SGD(0.1), training_step=critic)
    (curve,) = run.find_learning_rate(high=100, steps=17).groups.values()
    assert curve.rates[-1] >= 1  # Above that, gradient descent on this loss diverges.
    assert 0.01 < curve.suggestion < 1


def test_a_sweep_does_not_rank_gans_by_the_sum_of_their_losses():
    def best(**options):
        return nk.sweep(
            lambda seed: steps.gan_run(seed=seed), {"seed": [0, 1]}, steps=2, **options
        ).best

    with pytest.raises(ValueError, match=r"phases that may be opposed.*metric="):
        best()
    assert best(metric="loss/g").run.steps_done == 2


def test_a_module_that_only_holds_parts_says_how_to_call_them():
    run = torch_gan_run()
    for use in run.to_torch, lambda: run.predict(np.zeros((8, 8, 1), "f")):
        with pytest.raises(Exception, match="call one of its parts"):
            use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": steps.critic}, "takes a batch. Pass it as training_step="),
        ({"training_step": [steps.critic, steps.generator]}, "Give several as a dict"),
        ({"training_step": {("d", "g"): steps.critic, "g": steps.critic}}, "as a pattern"),
    ],
)
def test_steps_in_the_wrong_place_are_told_the_right_one(options, message):
    with pytest.raises(TypeError, match=message):
        nk.Run(steps.GAN(), steps.gan_data(), steps.two_optimizers(), **options)

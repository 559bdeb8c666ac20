"""Training steps, each beside the plain PyTorch loop that it stands for."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import get_device
from nbkit.base import random
from tests.support import small, steps
from tests.support.harness import Bench
from tests.support.torch_modules import seeded
from tests.support.twins import to_torch, twin

STEPS = 20


def assert_like(run, module):
    tolerance = 1e-3 if "tf32" in run._view.status.arithmetic else 2e-5
    ours, theirs = run.model.state_dict(), module.state_dict()
    assert ours.keys() == theirs.keys()
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], 1e-4, tolerance, err_msg=key)


def drawn(draw, step):
    """What a native step draws, in double precision. It depends only on the order of the calls."""
    bench = Bench(get_device("reference"), random.step_key(0, step))
    return torch.tensor(bench.function(draw, [])[0]).double()


def seed_as_run(step, number=0):
    torch.manual_seed(int(random.bits(0, random.Purpose.MODEL, step, number + 1)[number]))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def bce(logits, target):
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))


def test_a_gan_with_two_optimizers(device):
    run = steps.gan_run(device=device)
    gan = nn.ModuleDict({"g": twin(run.model.g), "d": twin(run.model.d)})
    of_g, of_d = (
        torch.optim.SGD(gan.g.parameters(), 0.05, 0.5),
        torch.optim.Adam(gan.d.parameters(), 2e-3),
    )
    losses, count = [], 2 if device.name.startswith("cuda") else STEPS
    for step in range(count):
        real = to_torch(steps.gan_data().batch(step)[0])
        first, second = drawn(lambda: F.cat([F.randn(6, 5), F.randn(6, 5)], 0), step).chunk(2)
        on_real, on_fake = bce(gan.d(real), 1), bce(gan.d(gan.g(first).detach()), 0)
        d = update(of_d, on_real + on_fake)
        g = update(of_g, bce(gan.d(gan.g(second)), 1))
        losses.append([d + g, d, on_real.item(), on_fake.item(), g])
    run.step(count)
    assert_like(run, gan)
    assert run.model.state_dict()["d.1.num_batches_tracked"] == 3 * count
    logged = [
        run.history[key] for key in ("loss", "loss/d", "loss/d_real", "loss/d_fake", "loss/g")
    ]
    np.testing.assert_allclose(
        np.transpose(logged), losses, 4e-3 if "tf32" in device.arithmetic else 1e-4
    )


class TorchGAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.g = nn.Sequential(
            nn.Linear(5, 16, False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 64)
        )
        self.d = nn.Sequential(
            nn.Conv2d(1, 4, 4, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(64, 1, False)
        )

    def fake(self, like):
        return self.g(torch.randn(len(like), 5)).view_as(like)


def penalised_critic(model, batch):
    (real,) = batch
    fake = model.fake(real)
    mixed = (real + (fake - real) * torch.rand(len(real), 1, 1, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(model.d(mixed).sum(), mixed, create_graph=True)
    return {
        "distance": model.d(fake).mean() - model.d(real).mean(),
        "penalty": 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean(),
    }


def torch_generator(model, batch):
    return -model.d(model.fake(batch[0])).mean()


def torch_gan_run(**options):
    dataset = TensorDataset(to_torch(steps.images()[0], torch.float32))
    phases = {"d": penalised_critic, "g": torch_generator}
    options = {"batch_size": 6, "training_step": phases, "validation": dataset} | options
    return nk.Run(seeded(TorchGAN), dataset, steps.two_optimizers(), **options)


def torch_batch(run, number):
    return to_torch(run._view.recipe.data.batch_arrays(number, 0)[0], torch.float32)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_pytorch_gan_with_a_gradient_penalty(accumulate):
    run, gan = torch_gan_run(accumulate=accumulate), seeded(TorchGAN)
    optimizers = (
        torch.optim.Adam(gan.d.parameters(), 2e-3),
        torch.optim.SGD(gan.g.parameters(), 0.05, 0.5),
    )
    functions = lambda *given: sum(penalised_critic(*given).values()), torch_generator
    for step in range(STEPS):
        for phase, (optimizer, function) in enumerate(zip(optimizers, functions, strict=True)):
            optimizer.zero_grad()
            for index in range(accumulate):
                seed_as_run(step, phase * accumulate + index)
                batch = [torch_batch(run, step * accumulate + index)]
                (function(gan, batch) / accumulate).backward()
            optimizer.step()
    run.fit(STEPS, progress=False)
    assert_like(run, gan)
    assert np.isfinite(run.history["validation/loss/d_penalty"]).all()


class TorchDiffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.level, self.label = nn.Embedding(len(steps.KEPT), 4), nn.Embedding(steps.CLASSES, 4)
        self.first, self.last = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 1, 3, padding=1)
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x, level, label):
        shift = self.level(level) + self.label(label)
        return self.last(functional.silu(self.norm(self.first(x) + shift[..., None, None])))


def loaded(module, run):
    module.load_state_dict({k: torch.tensor(v) for k, v in run.model.state_dict().items()})
    return module.double()


def test_a_class_conditional_diffusion_model():
    run = steps.diffusion_run()
    module, data = loaded(TorchDiffusion(), run), steps.diffusion_data()
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)

    def draw():
        return F.cat([F.randint(0, 30, (6, 1)), F.randn(6, 64)])

    for step in range(STEPS):
        batch, numbers = data.batch(step), drawn(draw, step)
        level, noise = numbers[:, 0].long(), numbers[:, 1:].reshape(6, 1, 8, 8)
        kept = torch.tensor(steps.KEPT)[level].view(-1, 1, 1, 1)
        noisy = kept.sqrt() * to_torch(batch["image"]) + (1 - kept).sqrt() * noise
        predicted = module(noisy, level, torch.tensor(batch["label"]).long())
        update(optimizer, functional.mse_loss(predicted, noise))
    run.step(STEPS)
    assert_like(run, module)
    sampled = run.model(batch["image"], level.numpy(), label=batch["label"])
    expected = module(to_torch(batch["image"]), level, torch.tensor(batch["label"]).long())
    np.testing.assert_allclose(sampled[..., 0], expected.detach()[:, 0], atol=1e-4)


def contrastive(model, batch):
    z = F.normalize(F.cat([model(view) for view in batch], dim=0))
    count = len(z)
    similarity = F.where(np.eye(count), -np.inf, z @ z.T / 0.5)
    return F.cross_entropy(similarity, np.roll(np.arange(count), count // 2))


def torch_contrastive(model, batch):
    z = functional.normalize(torch.cat([model(view) for view in batch]))
    similarity = (z @ z.T / 0.5).masked_fill(torch.eye(len(z), dtype=bool), -torch.inf)
    return functional.cross_entropy(similarity, torch.arange(len(z)).roll(len(z) // 2))


@pytest.mark.parametrize("is_native", [True, False])
def test_simclr_with_two_views(is_native):
    pictures = steps.images()[0]
    data = nk.Arrays((pictures, pictures[:, :, ::-1] ** 2), batch_size=6)
    layers = nk.Conv(4, 3, bias=False), nk.BatchNorm(), nk.Tanh(), nk.Flatten(), nk.Dense(7)
    model = nk.Sequential(*layers).build((8, 8, 1))
    module = twin(model)
    given = (model, contrastive) if is_native else (twin(model, torch.float32), torch_contrastive)
    run = nk.Run(given[0], data, nk.SGD(0.05, 0.9), training_step=given[1])
    optimizer = torch.optim.SGD(module.parameters(), 0.05, 0.9)
    for step in range(STEPS):
        update(optimizer, torch_contrastive(module, list(map(to_torch, data.batch(step)))))
    run.step(STEPS)
    assert_like(run, module)
    assert run.history["loss"][-4:].mean() < 0.8 * run.history["loss"][:4].mean()


def classifier(*more):
    return nk.Sequential(
        nk.Conv(4, 3, bias=False), *more, nk.Tanh(), nk.Flatten(), nk.Dense(3)
    ).build((8, 8, 1))


@pytest.mark.parametrize("is_native", [True, False])
def test_accumulating_four_batches_is_like_four_times_the_batch(is_native):
    def made(size, accumulate):
        model = classifier() if is_native else twin(classifier(), torch.float32)
        optimizer = nk.Adam(3e-3, schedule=nk.ExpSchedule(0.1))
        data = nk.Arrays(*steps.images(48), batch_size=size)
        run = nk.Run(model, data, optimizer, loss="cross_entropy", accumulate=accumulate)
        run.step(12)
        run.set_data(batch_size=2 * size)
        run.fit(epochs=2, progress=False)
        return run

    parts, whole = made(3, 4), made(12, 1)
    assert parts.steps_done == whole.steps_done == STEPS
    assert_like(parts, whole.model)
    for key in whole.history:
        np.testing.assert_allclose(parts.history[key], whole.history[key], 1e-4, err_msg=key)


def test_each_accumulated_batch_has_its_own_statistics(device):
    model, data = classifier(nk.BatchNorm()), nk.Arrays(*steps.images(), batch_size=4)
    run = nk.Run(model, data, nk.SGD(0.1), loss="cross_entropy", accumulate=3, device=device)
    module = twin(model)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for step in range(3):
        batches = [data.batch(3 * step + index) for index in range(3)]
        losses = (
            functional.cross_entropy(module(to_torch(x)), torch.tensor(y[:, 0]).long())
            for x, y in batches
        )
        update(optimizer, sum(losses) / 3)
    run.step(3)
    assert_like(run, module)


class Scaled(nk.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dense = nk.Embedding(3, 2), nk.Dense(2)

    def forward(self, x, label):
        return self.dense(x) * self.table(label)


class TorchScaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dense = nn.Embedding(3, 2), nn.Linear(4, 2)

    def forward(self, x, label):
        return self.dense(x) * self.table(label)


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("by_keyword", [True, False])
def test_a_tuple_gives_forward_its_arguments_and_a_dict_its_keywords(rng, is_native, by_keyword):
    x, label, y = rng.random((12, 4), "f"), rng.integers(0, 3, 12), rng.random((12, 2), "f")
    inputs = {"label": label, "x": x} if by_keyword else (x, label)
    data = nk.Arrays(inputs, y, batch_size=4, shuffle=False)
    model = Scaled() if is_native else seeded(TorchScaled)
    run = nk.Run(model, data, nk.SGD(0.1), validation=data, validate_every=STEPS)
    module = loaded(TorchScaled(), run) if is_native else copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)

    def loss(rows):
        output = module(torch.tensor(x[rows]).double(), torch.tensor(label[rows]))
        return functional.mse_loss(output, torch.tensor(y[rows]).double())

    for step in range(STEPS):
        update(optimizer, loss(slice(step % 3 * 4, step % 3 * 4 + 4)))
    run.fit(STEPS, progress=False)
    assert_like(run, module)
    assert run.history["validation/loss"][-1] == pytest.approx(loss(slice(None)).item(), 1e-4)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_step_that_spells_out_the_loss_gives_the_same_bits_and_scores(is_native):
    def made(**options):
        model = classifier(nk.BatchNorm())
        model = model if is_native else twin(model, torch.float32)
        data, held_out = (nk.Arrays(*steps.images(seed=seed), batch_size=5) for seed in (0, 1))
        options |= {"validation": held_out, "metrics": {"auc": "auc"}, "validate_every": 3}
        (run := nk.Run(model, data, nk.Adam(), **options)).fit(6, progress=False)
        return run

    entropy = F.cross_entropy if is_native else functional.cross_entropy
    ours = made(training_step=lambda model, batch: entropy(model(batch[0]), batch[1]))
    plain = made(loss=lambda output, target: entropy(output, target))
    small.assert_same_weights(ours, plain)
    assert {"validation/accuracy", "validation/auc"} < set(ours.history) == set(plain.history)
    for key in plain.history:
        np.testing.assert_allclose(ours.history[key], plain.history[key], 1e-6, err_msg=key)
    assert ours.predict(steps.images()[0][0]).sum() == pytest.approx(1)


def test_a_generator_that_is_updated_in_every_third_step():
    def critic(model, batch):
        return model.d(model.g(batch[0])).mean() - model.d(batch[0]).tanh().mean()

    def generator(model, batch):
        model.turn += 1
        loss = -model.d(model.g(batch[0])).tanh().mean()
        return loss if model.turn % 3 == 1 else loss.detach()

    gan = seeded(lambda: nn.ModuleDict({"g": nn.Linear(3, 3), "d": nn.Linear(3, 1)}))
    gan.turn, x = 0, torch.linspace(-1, 1, 12).reshape(4, 3)
    optimizers, phases = {"d": nk.Adam(0.01), "g": nk.Adam(0.01)}, {"d": critic, "g": generator}
    run = nk.Run(gan, TensorDataset(x), optimizers, training_step=phases, batch_size=4)
    run.step(STEPS)
    run.rewind(8)
    run.step(STEPS - 8)
    of_d, of_g = (torch.optim.Adam(part.parameters(), 0.01) for part in (gan.d, gan.g))
    for _ in range(STEPS):
        update(of_d, critic(gan, [x]))
        if (loss := generator(gan, [x])).requires_grad:
            update(of_g, loss)
    assert_like(run, gan)


@pytest.mark.parametrize("is_torch", [False, True])
def test_a_step_that_prepares_its_inputs_gets_no_score_of_the_unprepared(is_torch):
    x, entropy = np.linspace(0, 1, 24).reshape(8, 3), (functional if is_torch else F).cross_entropy
    data = nk.Arrays(x, np.arange(8) % 2, batch_size=4)

    def run_with(prepared):
        def step(model, batch):
            return entropy(model(prepared(model, batch[0])), batch[1])

        model = nn.Linear(3, 2) if is_torch else nk.Sequential(nk.Dense(2))
        return nk.Run(model, data, nk.Adam(), training_step=step, validation=data)

    with pytest.warns(UserWarning, match="no accuracy and no predictions"):
        run = run_with(lambda model, x: 2 * x - 1)
    run.fit(2, progress=False)
    assert {key for key in run.history if key.startswith("validation/")} == {"validation/loss"}
    assert run.evaluate(data)["loss"] == pytest.approx(run.history["validation/loss"][-1])
    with warnings.catch_warnings(action="error"):
        run_with(lambda model, x: x.reshape(-1, 3))
        run_with(lambda model, x: x + 0.1 if model.training else x)


@pytest.mark.parametrize("base", [object, nn.Module])
def test_phases_that_are_methods_of_one_object_share_its_state(base, tmp_path):
    class Steps(base):
        def __init__(self):
            super().__init__()
            self.level = 0.0

        def critic(self, model, batch):
            loss = (model.d(model.g(batch[0])) - 1).square().mean()
            self.level = 0.5 * self.level + loss.item()
            return loss

        def generator(self, model, batch):
            return self.level * model.d(model.g(batch[0])).square().mean()

    def phases(steps):
        return {"d": steps.critic, "g": steps.generator}

    gan = seeded(lambda: nn.ModuleDict({"g": nn.Linear(3, 3), "d": nn.Linear(3, 1)}))
    data, own = TensorDataset(torch.linspace(-1, 1, 12).reshape(4, 3)), Steps()
    optimizers = {"d": nk.SGD(0.05), "g": nk.SGD(0.05)}
    first = nk.Run(gan, data, optimizers, training_step=phases(own), batch_size=4)
    first.step(8)
    first.rewind(5)
    first.save(tmp_path / "run.nbkit")
    run = nk.Run.load(tmp_path / "run.nbkit", data, model=gan, training_step=phases(Steps()))
    run.step(STEPS - 5)
    assert own.level == 0
    of_d, of_g = (torch.optim.SGD(part.parameters(), 0.05) for part in (gan.d, gan.g))
    for _ in range(STEPS):
        update(of_d, own.critic(gan, data.tensors))
        update(of_g, own.generator(gan, data.tensors))
    assert_like(run, gan)

"""A GAN and a diffusion model beside eager PyTorch: python -m benchmarks.training_steps

nbkit is timed through `Run.fit`, with its batches made as it goes. PyTorch gets them ready-made,
channels-last tensors and fused optimizers, and computes no gradient that it does not use. The first
steps, whose losses must agree, get nbkit's random numbers.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import nbkit as nk
import nbkit.functional as F
from benchmarks.steps import trainer_of
from benchmarks.timing import race
from nbkit.backend import get_device
from nbkit.backend.cpu.threads import get_threads
from nbkit.base import random
from tests.support.harness import Bench
from tests.support.twins import twin

BATCH, SIDE, LATENT, CLASSES, CHECKED_STEPS = 32, 32, 64, 10, 5
ADAM = {"eps": 1e-5}
KEPT = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
"""The share of an image's variance that is left at each level of noise."""

Trainer = Callable[[int], list[float]]


def data() -> nk.Arrays:
    images = nk.Crops(nk.sample_images(), SIDE, 8 * BATCH).batch(0)[0] * 2 - 1
    return nk.Arrays({"image": images, "label": np.arange(len(images)) % CLASSES}, batch_size=BATCH)


def torch_batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return itertools.cycle(
        (torch.from_numpy(batch["image"]).movedim(3, 1), torch.from_numpy(batch["label"]).long())
        for batch in map(data().batch, range(CHECKED_STEPS))
    )


def drawn(draw: Callable[[], Any]) -> list[torch.Tensor]:
    """Return the random numbers that a run with seed 0 draws in each of the checked steps."""
    benches = (Bench(get_device("reference"), random.step_key(0, n)) for n in range(CHECKED_STEPS))
    return [torch.tensor(bench.function(draw, [])[0]) for bench in benches]


def update(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
    return loss.item()


class DCGAN(nk.Module):
    def __init__(self) -> None:
        super().__init__()

        def up(width: int) -> list[nk.Layer]:
            return [nk.ConvTranspose(width, 4, 2, 1), nk.BatchNorm(), nk.ReLU()]

        def down(width: int) -> list[nk.Layer]:
            return [nk.Conv(width, 4, 2, 1, bias=False), nk.BatchNorm(), nk.LeakyReLU(0.2)]

        first = nk.ConvTranspose(128, 4, 1, 0), nk.BatchNorm(), nk.ReLU()
        self.g = nk.Sequential(*first, *up(64), *up(32), nk.ConvTranspose(3, 4, 2, 1), nk.Tanh())
        self.d = nk.Sequential(
            nk.Conv(32, 4, 2, 1), nk.LeakyReLU(0.2), *down(64), *down(128), nk.Conv(1, 4, 1, 0)
        )


def critic(model: Any, batch: Any) -> Any:
    with F.no_grad():
        fake = model.g(F.randn(BATCH, 1, 1, LATENT))
    return F.mean(F.softplus(-model.d(batch["image"]))) + F.mean(F.softplus(model.d(fake)))


def generator(model: Any, batch: Any) -> Any:
    return F.mean(F.softplus(-model.d(model.g(F.randn(BATCH, 1, 1, LATENT)))))


def gan() -> tuple[nk.Run, Trainer]:
    optimizers = {group: nk.Adam(2e-4, 0.5, **ADAM) for group in "dg"}
    phases = {"d": critic, "g": generator}
    run = nk.Run(DCGAN(), data(), optimizers, training_step=phases, device="cpu")
    d, g = (
        twin(part, torch.float32).to(memory_format=torch.channels_last)
        for part in (run.model.d, run.model.g)
    )
    of_d, of_g = (
        torch.optim.Adam(part.parameters(), 2e-4, (0.5, 0.999), fused=True, **ADAM)
        for part in (d, g)
    )
    checked = drawn(lambda: F.cat([F.randn(BATCH, LATENT), F.randn(BATCH, LATENT)], 0))
    batches = torch_batches()

    def step(real: torch.Tensor) -> float:
        noise = checked.pop(0) if checked else torch.randn(2 * BATCH, LATENT)
        first, second = noise[..., None, None].chunk(2)
        with torch.no_grad():
            fake = g(first)
        loss = update(
            of_d, functional.softplus(-d(real)).mean() + functional.softplus(d(fake)).mean()
        )
        return loss + update(of_g, functional.softplus(-d(g(second))).mean())

    return run, lambda steps: [step(x) for x, _ in itertools.islice(batches, steps)]


class Block(nk.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = [nk.GroupNorm(8), nk.GroupNorm(8)]
        self.convs, self.shift = [nk.Conv(width, 3), nk.Conv(width, 3)], nk.Dense(width)

    def forward(self, x: Any, condition: Any) -> Any:  # type: ignore[override]
        y = self.convs[0](F.silu(self.norms[0](x))) + self.shift(condition)[:, None, None]
        return x + self.convs[1](F.silu(self.norms[1](y)))


class Denoiser(nk.Module):
    """A U-Net of two levels, whose blocks are told the level of noise and the class."""

    def __init__(self) -> None:
        super().__init__()
        self.level, self.label = nk.Embedding(len(KEPT), 64), nk.Embedding(CLASSES, 64)
        self.blocks = [Block(width) for width in (32, 64, 64, 32)]
        self.first, self.down = nk.Conv(32, 3), nk.Conv(64, 4, 2, 1)
        self.up, self.last = nk.ConvTranspose(32, 4, 2, 1), nk.Conv(3, 3)

    def forward(self, x: Any, level: Any, label: Any) -> Any:  # type: ignore[override]
        return through(self, x, F.silu(self.level(level) + self.label(label)))


class TorchBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(8, width) for _ in range(2))
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.shift = nn.Linear(64, width)

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        y = self.convs[0](functional.silu(self.norms[0](x)))
        y = y + self.shift(condition)[..., None, None]
        return x + self.convs[1](functional.silu(self.norms[1](y)))


class TorchDenoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.level, self.label = nn.Embedding(len(KEPT), 64), nn.Embedding(CLASSES, 64)
        self.blocks = nn.ModuleList(TorchBlock(width) for width in (32, 64, 64, 32))
        self.first, self.down = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 64, 4, 2, 1)
        self.up, self.last = nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.Conv2d(32, 3, 3, padding=1)

    def forward(self, x: torch.Tensor, level: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return through(self, x, functional.silu(self.level(level) + self.label(label)))


def through(net: Any, x: Any, condition: Any) -> Any:
    fine = net.blocks[0](net.first(x), condition)
    coarse = net.blocks[2](net.blocks[1](net.down(fine), condition), condition)
    return net.last(net.blocks[3](net.up(coarse) + fine, condition))


def denoising(model: Any, batch: Any) -> Any:
    level, noise = F.randint(0, len(KEPT), (BATCH,)), F.randn_like(batch["image"])
    kept = F.as_tensor(KEPT)[level].reshape((-1, 1, 1, 1))
    noisy = F.sqrt(kept) * batch["image"] + F.sqrt(1 - kept) * noise
    return F.mse_loss(model(noisy, level, batch["label"]), noise)


def diffusion() -> tuple[nk.Run, Trainer]:
    run = nk.Run(Denoiser(), data(), nk.Adam(1e-3, **ADAM), training_step=denoising, device="cpu")
    module = TorchDenoiser()
    module.load_state_dict({key: torch.tensor(a) for key, a in run.model.state_dict().items()})
    module.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(module.parameters(), 1e-3, fused=True, **ADAM)
    checked = drawn(
        lambda: F.cat([F.randint(0, len(KEPT), (BATCH, 1)), F.randn(BATCH, 3 * SIDE * SIDE)])
    )
    batches, shares = torch_batches(), torch.tensor(KEPT, dtype=torch.float32)

    def step(clean: torch.Tensor, label: torch.Tensor) -> float:
        level, noise = torch.randint(len(KEPT), (BATCH,)), torch.randn_like(clean)
        if checked:
            numbers = checked.pop(0)
            level, noise = (
                numbers[:, 0].long(),
                numbers[:, 1:].view(-1, SIDE, SIDE, 3).movedim(3, 1),
            )
        kept = shares[level].view(-1, 1, 1, 1)
        noisy = kept.sqrt() * clean + (1 - kept).sqrt() * noise
        return update(optimizer, functional.mse_loss(module(noisy, level, label), noise))

    return run, lambda steps: [step(*batch) for batch in itertools.islice(batches, steps)]


WORKLOADS = {"gan": gan, "diffusion": diffusion}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    torch.set_num_threads(get_threads())
    print(f"{get_threads()} threads, PyTorch {torch.__version__}; milliseconds a step")
    for name in parser.parse_args().workloads:
        run, eager = WORKLOADS[name]()
        ours = trainer_of(run)
        np.testing.assert_allclose(eager(CHECKED_STEPS), ours(CHECKED_STEPS), rtol=2e-3)
        times = race({"nbkit": ours, "eager": eager})
        ratio = times["eager"] / times["nbkit"]
        print(f"{name:10} nbkit {times['nbkit']:.1f}, eager {times['eager']:.1f}: {ratio:.2f}x")


if __name__ == "__main__":
    main()

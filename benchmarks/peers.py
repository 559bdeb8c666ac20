"""The workloads that are modules, written again in PyTorch."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

import nbkit as nk
import nbkit.functional as F
from benchmarks import workloads
from nbkit.backend import get_device
from nbkit.base import random
from tests.support.harness import Bench
from tests.support.twins import to_torch, twin


class VAE(nn.Module):
    def __init__(self, model: workloads.VAE) -> None:
        super().__init__()
        self.encoder, self.decoder = (
            twin(m, torch.float32) for m in (model.encoder, model.decoder)
        )

    def forward(
        self, x: torch.Tensor, noise: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        mean, log_var = self.encoder(x).chunk(2, 1)
        kl = (mean**2 + log_var.exp() - log_var - 1).mean() / 2
        noise = torch.randn_like(mean) if noise is None else noise
        return self.decoder(mean + (log_var / 2).exp() * noise), 1e-3 * kl


class GatedBlock(nn.Module):
    def __init__(self, block: workloads.GatedBlock) -> None:
        super().__init__()
        for name in "norm", "widen", "depthwise", "mix":
            setattr(self, name, twin(getattr(block, name), torch.float32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        a, b = self.depthwise(self.widen(self.norm(x))).chunk(2, 1)
        return x + self.mix(a * b)


def peer_of(model: nk.Layer) -> nn.Module:
    if isinstance(model, workloads.VAE):
        return VAE(model)
    if isinstance(model, workloads.Gated):
        return nn.Sequential(*map(peer_of, model))
    return (
        GatedBlock(model) if isinstance(model, workloads.GatedBlock) else twin(model, torch.float32)
    )


def optimizer_of(
    workload: workloads.Workload, module: nn.Module, capturable: bool = False
) -> torch.optim.Optimizer:
    if workload.optimizer == "SGD":
        return torch.optim.SGD(module.parameters(), workloads.RATE, workloads.MOMENTUM, fused=True)
    kind = getattr(torch.optim, workload.optimizer)
    return kind(module.parameters(), **workloads.ADAM, fused=True, capturable=capturable)


def loss_of(
    module: nn.Module, x: torch.Tensor, y: torch.Tensor, *noise: torch.Tensor
) -> torch.Tensor:
    if isinstance(module, VAE):
        output, kl = module(x, *noise)
        return nn.functional.mse_loss(output, y) + kl
    return nn.functional.mse_loss(module(x), y)


def noises(model: nk.Layer, batch: int) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield the random numbers that a run with seed 0 draws in each step, if it draws any."""
    for step in itertools.count():
        if isinstance(model, workloads.VAE):
            like = np.zeros((batch, *model.decoder.input_shape))
            bench = Bench(get_device("reference"), random.step_key(0, step))
            yield (to_torch(bench.function(F.randn_like, [like])[0], torch.float32),)
        else:
            yield ()

"""The workloads, their optimizers and their losses, written again in PyTorch."""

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


def _loaded(module: nn.Module, *layers: nk.Layer) -> nn.Module:
    """Return a module with the weights of some layers, joined along their outputs."""
    states = [layer.state_dict() for layer in layers]
    joined = {key: np.concatenate([state[key] for state in states]) for key in states[0]}
    module.load_state_dict({key: torch.from_numpy(value) for key, value in joined.items()})
    return module


def _linear(*layers: nk.Dense) -> nn.Module:
    return _loaded(nn.Linear(layers[0].input_shape[-1], sum(d.units for d in layers)), *layers)


def _norm(layer: nk.LayerNorm) -> nn.Module:
    return _loaded(nn.LayerNorm(layer.input_shape[-1]), layer)


class TransformerBlock(nn.Module):
    """Takes tokens. One product gives the queries, keys and values, as is usual in PyTorch."""

    def __init__(self, block: nk.Sequential) -> None:
        super().__init__()
        (first, attention), (second, widen, _, narrow) = block
        self.heads, self.norm = attention.heads, _norm(first)
        self.qkv = _linear(attention.query, attention.key, attention.value)
        self.output = _linear(attention.output)
        self.mlp = nn.Sequential(_norm(second), _linear(widen), nn.GELU(), _linear(narrow))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.output(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ViT(nn.Module):
    def __init__(self, model: workloads.ViT) -> None:
        super().__init__()
        self.embed, self.shuffle = (twin(m, torch.float32) for m in (model.embed, model.shuffle))
        self.places = nn.Parameter(torch.tensor(model.places.value).flatten(0, 1))
        blocks = map(TransformerBlock, model.blocks)
        self.body = nn.Sequential(*blocks, _norm(model.norm), _linear(model.head))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        patches = self.embed(x)
        tokens = self.body(patches.flatten(2).transpose(1, 2) + self.places)
        return self.shuffle(tokens.transpose(1, 2).unflatten(2, patches.shape[2:]))


def peer_of(model: nk.Layer) -> nn.Module:
    if isinstance(model, workloads.ViT):
        return ViT(model)
    if isinstance(model, workloads.VAE):
        return VAE(model)
    if isinstance(model, workloads.Gated):
        return nn.Sequential(*map(peer_of, model))
    return (
        GatedBlock(model) if isinstance(model, workloads.GatedBlock) else twin(model, torch.float32)
    )


def channels_last(workload: workloads.Workload) -> torch.memory_format:
    return torch.channels_last_3d if workload.depth else torch.channels_last


def optimizer_of(
    workload: workloads.Workload, module: nn.Module, capturable: bool = False
) -> torch.optim.Optimizer:
    if workload.optimizer == "SGD":
        return torch.optim.SGD(module.parameters(), workloads.RATE, workloads.MOMENTUM, fused=True)
    kind = getattr(torch.optim, workload.optimizer)
    options = {"eps": workloads.EPS, "fused": True, "capturable": capturable}
    return kind(module.parameters(), workload.adam_rate, **options)


def loss_of(
    module: nn.Module, x: torch.Tensor, y: torch.Tensor, *noise: torch.Tensor
) -> torch.Tensor:
    if isinstance(module, VAE):
        output, kl = module(x, *noise)
        return nn.functional.mse_loss(output, y) + kl
    if (output := module(x)).shape != y.shape:  # The targets are class numbers.
        return nn.functional.cross_entropy(output, y[:, 0].long())
    return nn.functional.mse_loss(output, y)


def noises(model: nk.Layer, batch: int) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield the random numbers that a run with seed 0 draws in each step, if it draws any."""
    for step in itertools.count():
        if isinstance(model, workloads.VAE):
            like = np.zeros((batch, *model.decoder.input_shape))
            bench = Bench(get_device("reference"), random.step_key(0, step))
            yield (to_torch(bench.function(F.randn_like, [like])[0], torch.float32),)
        else:
            yield ()

"""A PyTorch module under `training_step`: python -m benchmarks.pytorch_steps [workload ...]

nbkit is timed through `Run.fit`. The bare loop calls the same functions, cuts the same batches, and
has PyTorch's fused optimizers. Its first steps, whose losses must agree, get nbkit's seeds.
"""

import argparse
import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import nbkit as nk
from benchmarks import training_steps
from benchmarks.peers import optimizer_of, peer_of
from benchmarks.steps import trainer_of
from benchmarks.timing import race
from benchmarks.training_steps import ADAM, BATCH, CHECKED_STEPS, KEPT, LATENT, Trainer, update
from benchmarks.workloads import WORKLOADS
from nbkit.backend.cpu.threads import get_threads
from nbkit.base import random
from tests.support.twins import twin


class Phase(NamedTuple):
    function: Callable[[Any, Any], torch.Tensor]
    ours: nk.Optimizer
    theirs: torch.optim.Optimizer


Setup = tuple[nn.Module, Any, dict[str, Phase]]
"""A module, its data, and its phases by group."""


def squared_error(model: nn.Module, batch: Any) -> torch.Tensor:
    return functional.mse_loss(model(batch[0]), batch[1])


def supervised(name: str) -> Setup:
    run = (workload := WORKLOADS[name]).run()
    module = peer_of(run.model).to(memory_format=torch.channels_last)
    ours = copy.deepcopy(run.optimizers["default"])
    phase = Phase(squared_error, ours, optimizer_of(workload, module))
    return module, workload.data(), {"default": phase}


def with_adam(function: Any, part: nn.Module, rate: float, beta1: float) -> Phase:
    theirs = torch.optim.Adam(part.parameters(), rate, (beta1, 0.999), fused=True, **ADAM)
    return Phase(function, nk.Adam(rate, beta1, **ADAM), theirs)


def critic(model: Any, batch: Any) -> torch.Tensor:
    with torch.no_grad():
        fake = model.g(torch.randn(BATCH, LATENT, 1, 1))
    real = model.d(batch["image"])
    return functional.softplus(-real).mean() + functional.softplus(model.d(fake)).mean()


def generator(model: Any, batch: Any) -> torch.Tensor:
    return functional.softplus(-model.d(model.g(torch.randn(BATCH, LATENT, 1, 1)))).mean()


def gan() -> Setup:
    model = training_steps.gan()[0].model
    module = nn.ModuleDict({name: twin(getattr(model, name), torch.float32) for name in "dg"})
    module.to(memory_format=torch.channels_last)
    functions = {"d": critic, "g": generator}
    phases = {name: with_adam(f, module[name], 2e-4, 0.5) for name, f in functions.items()}
    return module, training_steps.data(), phases


SHARES = torch.tensor(KEPT, dtype=torch.float32)


def denoising(model: Any, batch: Any) -> torch.Tensor:
    level, noise = torch.randint(len(KEPT), (BATCH,)), torch.randn_like(batch["image"])
    kept = SHARES[level].view(-1, 1, 1, 1)
    noisy = kept.sqrt() * batch["image"] + (1 - kept).sqrt() * noise
    return functional.mse_loss(model(noisy, level, batch["label"]), noise)


def diffusion() -> Setup:
    module = training_steps.TorchDenoiser().to(memory_format=torch.channels_last)
    return module, training_steps.data(), {"default": with_adam(denoising, module, 1e-3, 0.9)}


def bare_loop(module: nn.Module, data: Any, phases: dict[str, Phase]) -> Trainer:
    def as_tensor(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.movedim(3, 1) if array.ndim == 4 else tensor.long()

    def step(number: int) -> float:
        arrays, loss = data.batch(number), 0.0
        is_dict = isinstance(arrays, dict)
        batch = (
            {k: as_tensor(a) for k, a in arrays.items()} if is_dict else [*map(as_tensor, arrays)]
        )
        for index, phase in enumerate(phases.values()):
            if number < CHECKED_STEPS:
                torch.manual_seed(int(random.bits(0, random.Purpose.MODEL, number, 1, index)[0]))
            loss += update(phase.theirs, phase.function(module, batch))
        return loss

    numbers = itertools.count()
    return lambda steps: [*map(step, itertools.islice(numbers, steps))]


SETUPS: dict[str, Callable[[], Setup]] = {
    "large": lambda: supervised("large"),
    "unet": lambda: supervised("unet"),
    "gan": gan,
    "diffusion": diffusion,
}


def sides(name: str) -> dict[str, Trainer]:
    module, data, phases = SETUPS[name]()
    functions = {group: phase.function for group, phase in phases.items()}
    optimizers = {group: phase.ours for group, phase in phases.items()}
    step = functions.get("default", functions)
    ours = trainer_of(nk.Run(module, data, optimizers, training_step=step, device="cpu"))
    bare = bare_loop(module, data, phases)
    np.testing.assert_allclose(bare(CHECKED_STEPS), ours(CHECKED_STEPS), rtol=2e-3)
    return {"nbkit": ours, "bare": bare}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SETUPS)
    torch.set_num_threads(get_threads())
    print(f"{get_threads()} threads, PyTorch {torch.__version__}; milliseconds a step")
    for name in parser.parse_args().workloads:
        ours, bare = race(sides(name), rounds=9, seconds=1.5).values()
        print(f"{name:10} nbkit {ours:.2f}, bare {bare:.2f}: {ours / bare - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()

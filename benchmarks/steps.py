"""Whole training steps beside PyTorch's: python -m benchmarks.steps [workload ...]

nbkit is timed through `Run.fit`, cropping included. PyTorch gets its batches ready-made,
channels-last tensors and the fused optimizer. The two take turns, and medians are compared.
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
import torch

import nbkit as nk
from benchmarks.timing import Train, race
from benchmarks.workloads import WORKLOADS, Workload
from nbkit.backend.cpu.threads import get_threads
from tests.support.twins import to_torch, twin

RATE, MOMENTUM, CHECKED_STEPS = 0.01, 0.9, 10


def torch_trainer(model: nk.Layer, data: nk.Crops, compiled: bool) -> Callable[[int], list[float]]:
    module = twin(model, torch.float32).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(module.parameters(), RATE, MOMENTUM, fused=True)
    ready = [[to_torch(a, torch.float32) for a in data.batch(n)] for n in range(CHECKED_STEPS)]
    batches = itertools.cycle(ready)

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(module(x), y)

    forward = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def train(steps: int) -> list[float]:
        losses = []
        for x, y in itertools.islice(batches, steps):
            optimizer.zero_grad()
            loss = forward(x, y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return train


def compare(workload: Workload, compiled: bool) -> dict[str, float]:
    data = workload.data()
    model = workload.model().build(data.x_shape)
    run = nk.Run(model, data, nk.SGD(RATE, MOMENTUM), device="cpu")
    run.step(CHECKED_STEPS)
    trainers: dict[str, Train] = {"nbkit": lambda steps: run.fit(steps, progress=False)}
    for name in ["eager", "compiled"][: 1 + compiled]:
        trainers[name] = train = torch_trainer(model, data, name == "compiled")
        np.testing.assert_allclose(run.history["loss"], train(CHECKED_STEPS), rtol=1e-3)
    return race(trainers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    torch.set_num_threads(get_threads())
    print(f"{get_threads()} threads, PyTorch {torch.__version__}; milliseconds a step")
    for name in arguments.workloads:
        times = compare(WORKLOADS[name], not arguments.eager_only)
        ours = times.pop("nbkit")
        peers = ", ".join(f"{peer} {value:.2f}" for peer, value in times.items())
        print(f"{name:6} nbkit {ours:.2f}, {peers}: {min(times.values()) / ours:.2f}x")


if __name__ == "__main__":
    main()

"""Whole training steps on a GPU, beside PyTorch eager and in a CUDA graph: python -m benchmarks.gpu

nbkit is timed through `Run.fit` with `Crops`, so cutting each batch counts. PyTorch gets batches
that are on the GPU already, channels-last tensors, cuDNN's autotuning, TF32 and the fused
optimizer, and reads no loss back. "plan" is nbkit's graph alone, the like of "graphed".
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch

import nbkit as nk
from benchmarks.peers import loss_of, noises, optimizer_of, peer_of
from benchmarks.timing import Train, race
from benchmarks.workloads import WORKLOADS, Workload
from nbkit.backend import Device
from tests.support import devices, small
from tests.support.twins import to_torch

CHECKED_STEPS = 10


def torch_step(workload: Workload, model: nk.Layer, place: str) -> Callable[..., torch.Tensor]:
    module = peer_of(model).to(place, memory_format=torch.channels_last)
    optimizer = optimizer_of(workload, module, capturable=place == "cuda")

    def step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(module, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def graphed(step: Callable[[], object]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def repeated(step: Callable[[], object], finish: Callable[[], object]) -> Train:
    def train(steps: int) -> None:
        for _ in range(steps):
            step()
        finish()

    return train


def compare(workload: Workload, device: Device, place: str) -> dict[str, float]:
    run, data = workload.run(device), workload.data()
    model = run.model
    run.step(CHECKED_STEPS)
    eager = torch_step(workload, model, place)
    tensors = [
        [to_torch(array, torch.float32).to(place) for array in data.batch(n)]
        for n in range(CHECKED_STEPS)
    ]
    losses = [
        eager(*batch, *(tensor.to(place) for tensor in noise)).item()
        for batch, noise in zip(tensors, noises(model, workload.batch), strict=False)
    ]
    np.testing.assert_allclose(run.history["loss"], losses, rtol=2e-2)

    engine = run._view.driver._loop.engine
    finish = torch.cuda.synchronize if place == "cuda" else lambda: None
    trainers: dict[str, Train] = {
        "nbkit": lambda steps: run.fit(steps, progress=False),
        "plan": repeated(engine._program.run, lambda: device.download(engine._report)),
        "eager": repeated(lambda: eager(*tensors[0]), finish),
    }
    if place == "cuda":
        second = torch_step(workload, model, place)
        trainers["graphed"] = repeated(graphed(lambda: second(*tensors[0])), finish)
    with device.active():
        return race(trainers, rounds=5, seconds=0.3 if place == "cuda" else 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny load on the emulated GPU")
    rehearse = parser.parse_args().rehearse
    torch.backends.cudnn.benchmark = True
    device = devices.make("emulated" if rehearse else "cuda")
    print(f"{device.description}, PyTorch {torch.__version__}; milliseconds a step")
    workloads = {"tiny": Workload(small.model, 2, 8)} if rehearse else WORKLOADS
    for name, workload in workloads.items():
        times = compare(workload, device, "cpu" if rehearse else "cuda")
        listed = ", ".join(f"{side} {value:.3f}" for side, value in times.items())
        peers = (peer for peer in ("eager", "graphed") if peer in times)
        ratios = ", ".join(f"{times[peer] / times['nbkit']:.2f}x {peer}" for peer in peers)
        print(f"{name:8} {listed}: {ratios}", flush=True)


if __name__ == "__main__":
    main()

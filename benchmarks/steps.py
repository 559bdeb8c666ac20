"""The CPU table of docs/performance.md: python -m benchmarks.steps [workload ...]

nbkit is timed through `Run.fit`, cropping included. PyTorch gets its batches ready-made,
channels-last tensors and the fused optimizer. The sides take turns, and medians are compared.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

import nbkit as nk
from benchmarks.peers import loss_of, noises, optimizer_of, peer_of
from benchmarks.timing import Train, race
from benchmarks.workloads import WORKLOADS, Workload, autoencoder
from nbkit.backend.cpu.threads import get_threads
from nbkit.nn.inference.predictor import TILE
from nbkit.run.engine.timing import flop
from tests.support.twins import to_torch, twin

CHECKED_STEPS = 10
SGEMM_SIDE = 1536


def torch_trainer(workload: Workload, model: nk.Layer, peer: str) -> Callable[[int], list[float]]:
    layout = torch.contiguous_format if peer == "contiguous" else torch.channels_last
    module, data = peer_of(model).to(memory_format=layout), workload.data()
    optimizer = optimizer_of(workload, module)
    batches: Iterator[list[torch.Tensor]] = (
        [torch.from_numpy(a).movedim(3, 1).contiguous(memory_format=layout) for a in data.batch(n)]
        for n in itertools.count()
    )
    if peer != "cropping":
        batches = itertools.cycle(itertools.islice(batches, CHECKED_STEPS))

    # The steps that are compared get nbkit's random numbers. The timed ones draw their own.
    checked = list(itertools.islice(noises(model, workload.batch), CHECKED_STEPS))
    forward = functools.partial(loss_of, module)
    forward = torch.compile(forward, dynamic=False) if peer == "compiled" else forward

    def train(steps: int) -> list[float]:
        losses = []
        for x, y in itertools.islice(batches, steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=peer == "autocast"):
                loss = forward(x, y, *(checked.pop(0) if checked else ()))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return train


def sgemm(steps: int) -> None:
    square = np.ones((SGEMM_SIDE, SGEMM_SIDE), np.float32)
    for _ in range(steps):
        square @ square


def compare(workload: Workload, peers: list[str], **options: float) -> dict[str, float]:
    run = workload.run()
    model = run.model
    run.step(CHECKED_STEPS)
    trainers: dict[str, Train] = {"nbkit": lambda steps: run.fit(steps, progress=False)}
    for peer in peers:
        trainers[peer] = sgemm if peer == "sgemm" else torch_trainer(workload, model, peer)
        if peer != "sgemm":
            losses, tolerance = trainers[peer](CHECKED_STEPS), 0.1 if peer == "autocast" else 2e-3
            np.testing.assert_allclose(run.history["loss"], losses, rtol=tolerance)
            trainers[peer](1)  # What is compiled for the timed steps is compiled now.
    return race(trainers, **options)


def compare_predict(peers: list[str]) -> tuple[dict[str, float], float]:
    """A 12-megapixel photo. PyTorch gets tiles of our size, with the same overlap."""
    model, halo = autoencoder().build((32, 32, 3)), 40
    photo = np.tile(nk.sample_images()._stored(0), (6, 8, 1))[:3000, :4000].copy()
    module = twin(model, torch.float32).to(memory_format=torch.channels_last).eval()

    def tiled(forward: Callable[[torch.Tensor], torch.Tensor]) -> np.ndarray:
        out, side = np.empty(photo.shape, np.float32), TILE + 2 * halo
        for y, x in itertools.product(range(0, 3000, TILE), range(0, 4000, TILE)):
            top, left = min(max(y - halo, 0), 3000 - side), min(max(x - halo, 0), 4000 - side)
            tile = to_torch(photo[None, top : top + side, left : left + side], torch.float32) / 255
            with torch.no_grad():
                result = forward(tile)[0].permute(1, 2, 0).numpy()
            out[y : y + TILE, x : x + TILE] = result[y - top :, x - left :][:TILE, :TILE]
        return out

    trainers: dict[str, Train] = {"sgemm": sgemm}
    trainers["nbkit"] = lambda steps: [model.predict(photo, device="cpu") for _ in range(steps)]
    for peer in peers:
        forward = torch.compile(module, dynamic=False) if peer == "compiled" else module
        np.testing.assert_allclose(tiled(forward), model.predict(photo, device="cpu"), atol=1e-4)
        trainers[peer] = lambda steps, forward=forward: [tiled(forward) for _ in range(steps)]
    operations = WORKLOADS["small"].run()._view.driver._loop.engine._program.operations
    per_pixel = sum(flop(op) for op in operations if getattr(op, "bias", None)) / (16 * 32 * 32)
    return race(trainers, rounds=3, fewest=1), per_pixel * 3000 * 4000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "predict"])
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--autocast",
        action=argparse.BooleanOptionalAction,
        default=torch.cpu._is_avx512_bf16_supported(),
        help="add eager PyTorch in bfloat16, as is the default where the processor has that",
    )
    arguments = parser.parse_args()
    peers = ["eager"] if arguments.eager_only else ["eager", "compiled"]
    torch.set_num_threads(get_threads())
    print(f"{get_threads()} threads, PyTorch {torch.__version__}; milliseconds a step")
    for name in arguments.workloads:
        if name == "predict":
            times, work = compare_predict(peers)
        else:
            others = [*peers, *["autocast"] * arguments.autocast, "sgemm"]
            times = compare(WORKLOADS[name], others, rounds=9, seconds=0.6)
            work = sum(
                map(flop, WORKLOADS[name].run()._view.driver._loop.engine._program.operations)
            )
        ours, peak = times.pop("nbkit"), 2 * SGEMM_SIDE**3 / times.pop("sgemm")
        listed = ", ".join(f"{peer} {value:.2f}" for peer, value in times.items())
        share = f"{work / ours / peak:.0%} of SGEMM's {peak / 1e6:.0f} GFLOP/s"
        ratio = f"{min(times[peer] for peer in peers) / ours:.2f}x"
        if "autocast" in times:
            ratio += f", {times['autocast'] / ours:.2f}x autocast"
        print(f"{name:8} nbkit {ours:.2f}, {listed}: {ratio}; {share}", flush=True)


if __name__ == "__main__":
    main()

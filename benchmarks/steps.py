"""The CPU table of docs/performance.md: python -m benchmarks.steps [workload ...]

nbkit is timed through `Run.fit`, cropping included. PyTorch gets its batches ready-made,
channels-last tensors and the fused optimizer; on volumes it is also tried with contiguous tensors.
The sides take turns, and medians are compared. Where the processor has bfloat16, nbkit's
precision="bf16" is also timed, beside autocast.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

import nbkit as nk
from benchmarks.peers import channels_last, loss_of, noises, optimizer_of, peer_of
from benchmarks.timing import Train, race
from benchmarks.workloads import LARGE, ON_CPU, Workload, autoencoder
from nbkit.backend import get_device
from nbkit.backend.cpu.threads import get_threads
from nbkit.backend.flop import flop
from nbkit.inference.tiles.tiled_model import TILE
from tests.support.harness import Bench
from tests.support.twins import from_torch, to_torch, twin

CHECKED_STEPS = 10
SGEMM_SIDE = 1536
BF16 = "nbkit bf16"
LONG_STEPS = {"checked_steps": 3, "fewest": 2, "seconds": 6.0, "rounds": 3}
"""A turn has several steps, as each call of `fit` ends by checking all the weights."""


def torch_trainer(
    workload: Workload, model: nk.Layer, peer: str, checked_steps: int = CHECKED_STEPS
) -> Callable[[int], list[float]]:
    """Return a function that takes steps. A `peer` may combine the words looked for here."""
    layout = torch.contiguous_format if "contiguous" in peer else channels_last(workload)
    module, data = peer_of(model).to(memory_format=layout), workload.data()
    optimizer = optimizer_of(workload, module)
    batches: Iterator[list[torch.Tensor]] = (
        [to_torch(a, torch.float32).contiguous(memory_format=layout) for a in data.batch(n)]
        for n in itertools.count()
    )
    if peer != "cropping":
        batches = itertools.cycle(itertools.islice(batches, checked_steps))

    # The steps that are compared get nbkit's random numbers. The timed ones draw their own.
    checked = list(itertools.islice(noises(model, workload.batch), checked_steps))
    forward = functools.partial(loss_of, module)
    forward = torch.compile(forward, dynamic=False) if "compiled" in peer else forward

    def train(steps: int) -> list[float]:
        losses = []
        for x, y in itertools.islice(batches, steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in peer):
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


def trainer_of(run: nk.Run) -> Callable[[int], list[float]]:
    def train(steps: int) -> list[float]:
        run.fit(steps, progress=False)
        return list(run.history["loss"][-steps:])

    return train


def compare(
    workload: Workload, peers: list[str], checked_steps: int = CHECKED_STEPS, **options: float
) -> dict[str, float]:
    """Return each side's milliseconds a step, once its first losses have agreed with nbkit's."""
    torch.compiler.reset()  # One function is compiled for every workload, and there is a limit.
    run = workload.run()
    model, trainers = run.model, {"nbkit": trainer_of(run)}
    expected = trainers["nbkit"](checked_steps)
    for peer in peers:
        if peer == "sgemm":
            trainers[peer] = sgemm
            continue
        trainers[peer] = train = (
            trainer_of(workload.run(precision="bf16"))
            if peer == BF16
            else torch_trainer(workload, model, peer, checked_steps)
        )
        # After three steps of "dncnn", PyTorch is 0.4% from its own result in float64.
        tolerance = 0.1 if peer == BF16 or "autocast" in peer else 6e-3
        np.testing.assert_allclose(train(checked_steps), expected, rtol=tolerance, err_msg=peer)
        train(1)  # What is compiled for the timed steps is compiled now.
    return race(trainers, **options)


def gradient_error(workload: Workload) -> float:
    """Return the largest relative distance of a parameter's first gradient from PyTorch's."""
    data = workload.data()
    model, (x, y) = workload.model().build(data.x_shape), data.batch(0)
    module = peer_of(model)
    output = module(to_torch(x, torch.float32))
    output.retain_grad()
    loss_of(torch.nn.Identity(), output, to_torch(y, torch.float32)).backward()
    found = Bench(get_device("cpu")).both_ways(model, x, from_torch(output.grad))[2]
    error = max(
        float(torch.dist(torch.tensor(found[key]), parameter.grad) / parameter.grad.norm())
        for key, parameter in module.named_parameters()
    )
    np.testing.assert_array_less(error, 1e-2)  # Near ties in a ReLU or a pool may go either way.
    return error


def compare_predict(peers: list[str]) -> tuple[dict[str, float], float]:
    """A 12-megapixel photo. PyTorch gets tiles of our size, with the same overlap."""
    model, halo = autoencoder().build((32, 32, 3)), 40
    photo = np.tile(nk.sample_images().stored_pixels(0), (6, 8, 1))[:3000, :4000].copy()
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
    operations = ON_CPU["small"].run()._view.driver._loop.engine._program.operations
    per_pixel = sum(flop(op) for op in operations if getattr(op, "bias", None)) / (16 * 32 * 32)
    return race(trainers, rounds=3, fewest=1), per_pixel * 3000 * 4000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*ON_CPU, "predict"])
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--autocast",
        action=argparse.BooleanOptionalAction,
        default=get_device("cpu").has_bfloat16,
        help="add both sides in bfloat16, as is the default where the processor has that",
    )
    arguments = parser.parse_args()
    peers = ["eager"] if arguments.eager_only else ["eager", "compiled"]
    autocast = [f"{peer} autocast" for peer in peers] * arguments.autocast
    ours_in_bf16 = [BF16] * (arguments.autocast and get_device("cpu").has_bfloat16)
    torch.set_num_threads(get_threads())
    print(f"{get_threads()} threads, PyTorch {torch.__version__}; milliseconds a step")
    for name in arguments.workloads:
        plain = peers
        if name == "predict":
            times, work = compare_predict(peers)
        else:
            if ON_CPU[name].depth:
                print(f"{name:10} gradients within {gradient_error(ON_CPU[name]):.0e} of PyTorch's")
                plain = [*peers, *(f"{peer} contiguous" for peer in peers)]
            others = [*plain, *ours_in_bf16, *autocast, "sgemm"]
            times = compare(ON_CPU[name], others, **(LONG_STEPS if name in LARGE else {}))
            work = sum(map(flop, ON_CPU[name].run()._view.driver._loop.engine._program.operations))
        ours, peak = times.pop("nbkit"), 2 * SGEMM_SIDE**3 / times.pop("sgemm")
        listed = ", ".join(f"{peer} {value:.2f}" for peer, value in times.items())
        share = f"{work / ours / peak:.0%} of SGEMM's {peak / 1e6:.0f} GFLOP/s"
        ratio = f"{min(times[peer] for peer in plain) / ours:.2f}x"
        if autocast and name != "predict":
            best = min(times[peer] for peer in autocast)
            ratio += f", {best / times.get(BF16, ours):.2f}x autocast"
        print(f"{name:10} nbkit {ours:.2f}, {listed}: {ratio}; {share}", flush=True)


if __name__ == "__main__":
    main()

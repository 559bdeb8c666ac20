"""Training steps on a GPU, beside PyTorch at its best: python -m benchmarks.gpu [workload ...]

nbkit is timed through `Run.fit` with `Crops`, so cutting each batch counts; "plan" is its graph
alone. PyTorch gets a batch that is on the GPU already, channels-last tensors, cuDNN's autotuning,
TF32, the fused optimizer and, beside precision="bf16", autocast. It reads no loss back, and runs
eagerly, in a CUDA graph, compiled, and compiled in a graph. Each side's first losses must agree
with nbkit's. Memory is the peak of what each library's allocator has handed out.
"""

import argparse
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import nbkit as nk
from benchmarks.peers import channels_last, loss_of, noises, optimizer_of, peer_of
from benchmarks.timing import Train, race
from benchmarks.workloads import LARGE, SMALL, VAE, WORKLOADS, ViT, Workload
from nbkit.backend import get_device
from scripts.gpu_checks import UNFINISHED, is_out_of_time
from tests.support import devices

CHECKED_STEPS, WARM_UP_STEPS = 8, 3
TOLERANCES = {"fp32": 2e-2, "bf16": 0.1}
PEERS = "eager", "graphed", "compiled", "compiled and graphed"
REHEARSED = {
    "vae": Workload(VAE, 2, 8, optimizer="Adam"),
    "vit": Workload(lambda: ViT(8, 4, 16, 2), 2, 8, noise=0.1, optimizer="Adam"),
}

Step = Callable[[], torch.Tensor]


class Results(NamedTuple):
    milliseconds: dict[str, float]
    megabytes: dict[str, float]
    kernels: dict[str, int]
    """How many operations went to cuDNN, or stayed with nbkit after their trial."""


class Torch:
    """PyTorch on the GPU."""

    place, compiler = "cuda", "inductor"

    def finish(self) -> None:
        torch.cuda.synchronize()

    def allocated(self) -> int:
        return torch.cuda.memory_allocated()

    def peak(self) -> int:
        """Return the most bytes since the last call."""
        most = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return most

    def aside(self, step: Step) -> torch.Tensor:
        """Take a step on another stream, as those before a capture must be."""
        stream = torch.cuda.Stream()
        self.finish()
        with torch.cuda.stream(stream):
            loss = step()
        self.finish()
        return loss

    def capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # nbkit has threads too.
            loss = step()
        return lambda: (graph.replay(), loss)[1]


class TorchOnCpu(Torch):
    """For a rehearsal: it has no graphs or count of memory, and compiles to no new code."""

    place, compiler = "cpu", "eager"

    def finish(self) -> None:
        pass

    def allocated(self) -> int:
        return 0

    def peak(self) -> int:
        return 0

    def aside(self, step: Step) -> torch.Tensor:
        return step()

    def capture(self, step: Step) -> Step:
        return step


def torch_side(
    workload: Workload, model: nk.Layer, precision: str, peer: str, on: Torch
) -> tuple[Step, list[float], int]:
    """Return a step, its first losses, and the most bytes that those after the warm-up took."""
    before, data = on.allocated(), workload.data()
    module = peer_of(model).to(on.place, memory_format=channels_last(workload))
    optimizer = optimizer_of(workload, module, capturable=on.place == "cuda")
    forward = functools.partial(loss_of, module)
    if "compiled" in peer:
        forward = torch.compile(forward, dynamic=False, backend=on.compiler)
    batches = [
        [*(torch.from_numpy(array).movedim(-1, 1) for array in data.batch(number)), *noise]
        for number, noise in zip(range(CHECKED_STEPS), noises(model, workload.batch), strict=False)
    ]
    inputs = [torch.empty_like(tensor, device=on.place) for tensor in batches[0]]

    def plain_step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(on.place, torch.bfloat16, enabled=precision == "bf16"):
            loss = forward(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step, losses, is_graphed = plain_step, [], "graphed" in peer
    for number, batch in enumerate(batches):
        for tensor, values in zip(inputs, batch, strict=True):
            tensor.copy_(values)
        if number == WARM_UP_STEPS:
            on.peak()  # What autotuning took does not count.
            step = on.capture(step) if is_graphed else step
        losses.append((on.aside(step) if is_graphed and number < WARM_UP_STEPS else step()).item())
    # A graph has only addresses, so its step must keep the module and the optimizer alive.
    return lambda kept=plain_step: step(), losses, on.peak() - before


@contextmanager
def peak_bytes(device: Any) -> Iterator[list[int]]:
    """Yield a list whose one number is the most that nbkit has held, cuDNN's trials included."""
    pool, zeros, most = device.xp.get_default_memory_pool(), device.gpu.zeros, [0]
    before = pool.used_bytes()

    def counted(*arguments: Any) -> Any:
        array = zeros(*arguments)
        most[0] = max(most[0], pool.used_bytes() - before)
        return array

    with mock.patch.object(device.gpu, "zeros", counted):
        yield most


def repeated(step: Callable[[], object], finish: Callable[[], object]) -> Train:
    def train(steps: int) -> None:
        for _ in range(steps):
            step()
        finish()

    return train


def compare(
    workload: Workload, precision: str, peers: list[str], device: Any, on: Torch, **timing: Any
) -> Results:
    torch.compiler.reset()  # One function is compiled for every workload, and there is a limit.
    with peak_bytes(device) as most:
        run = workload.run(device, precision)
        model = run.model
        run.step(CHECKED_STEPS)
    with run:
        engine, peaks = run._view.driver._loop.engine, {"nbkit": most[0]}
        trainers: dict[str, Train] = {
            "nbkit": lambda steps: run.fit(steps, progress=False),
            "plan": repeated(engine._program.run, lambda: device.download(engine._report)),
        }
        for peer in peers:
            try:
                step, losses, peaks[peer] = torch_side(workload, model, precision, peer, on)
            except Exception as error:  # As when torch.compile finds no C compiler.
                if peer == "eager":
                    raise
                print(f"  PyTorch fails {peer}: {type(error).__name__}: {str(error)[:200]}")
                continue
            np.testing.assert_allclose(
                run.history["loss"], losses, TOLERANCES[precision], 0, err_msg=peer
            )
            trainers[peer] = repeated(step, on.finish)
        chosen = sorted(filter(None, map(device.kernels_of, engine._program.operations)))
        with device.active():
            times = race(trainers, **timing)
    kernels = {name: len(list(same)) for name, same in itertools.groupby(chosen)}
    return Results(times, {side: peak / 1e6 for side, peak in peaks.items()}, kernels)


def summary(results: Results) -> str:
    times, memory, kernels = results
    best = min(times.keys() & PEERS, key=times.__getitem__)
    ratios = (f"{times[peer] / times['nbkit']:.2f}x" for peer in ("eager", best))
    lines = [
        "{} eager, {} PyTorch's best".format(*ratios) + f" ({best})",
        "ms a step: " + ", ".join(f"{side} {value:.3f}" for side, value in times.items()),
        "peak MB: " + ", ".join(f"{side} {value:,.0f}" for side, value in memory.items()),
        "large operations: " + "; ".join(f"{count} by {name}" for name, count in kernels.items()),
    ]
    return "\n  ".join(lines if kernels else lines[:-1])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--quick", action="store_true", help="one precision, and no torch.compile")
    parser.add_argument("--rehearse", action="store_true", help="tiny loads on the emulated GPU")
    options = parser.parse_args(arguments)
    known = REHEARSED if options.rehearse else WORKLOADS
    if unknown := set(options.workloads) - known.keys():
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    if not options.rehearse:
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    device = devices.make("emulated-cudnn") if options.rehearse else get_device("cuda")
    on, peers = TorchOnCpu() if options.rehearse else Torch(), PEERS[: 2 if options.quick else 4]
    timing = {"rounds": 3, "seconds": 0.15} if options.quick else {"rounds": 7, "seconds": 0.5}
    timing = {"rounds": 1, "seconds": 0, "fewest": 1} if options.rehearse else timing
    print(f"{device.description}; PyTorch {torch.__version__}")
    # Large and small ones take turns, so that both are there if the time runs out.
    mixed = filter(known.__contains__, itertools.chain(*itertools.zip_longest(LARGE, SMALL)))
    precisions, failed = ["fp32", "bf16"] if device.has_bfloat16 else ["fp32"], False
    for name in options.workloads or mixed:
        usual = precisions[-1:] if name in LARGE else precisions[:1]
        for precision in usual if options.quick else precisions:
            if is_out_of_time():
                print(UNFINISHED)
                return int(failed)
            try:
                said = summary(compare(known[name], precision, list(peers), device, on, **timing))
            except (MemoryError, torch.cuda.OutOfMemoryError):
                said = "does not fit on this card"
            except Exception:
                said, failed = f"FAILED\n{traceback.format_exc()}", True
            print(f"{name} in {precision}: {said}", flush=True)
            device.release()
            torch.cuda.empty_cache()
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())

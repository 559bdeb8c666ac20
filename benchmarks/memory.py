"""Peak memory beside PyTorch's, and at other sizes: python -m benchmarks.memory [workload ...]

Each figure comes from a new process. It is what making and training the model adds to the resident
memory, once the libraries and the images are loaded. It needs Linux.

A run also keeps earlier states to rewind to, within a budget, of which a plain loop has nothing. So
nbkit is measured twice: as it is, and with that budget set to zero.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.workloads import LARGE, ON_CPU
from nbkit.run.state import journal, snapshots

NO_SNAPSHOTS = "nbkit without snapshots"


def resident(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1000


def measure(library: str, name: str, **changes: int) -> None:
    """Print the time of a step, and last the growth of this process's peak memory."""
    workload, steps = ON_CPU[name]._replace(**changes), 2 if name in LARGE else 10
    data = workload.data()
    data.images.preload()
    model = workload.model().build(data.x_shape)
    if library == "PyTorch":
        import torch._dynamo  # noqa: F401  Its optimizers would import this later.

        from benchmarks.steps import torch_trainer
    if library == NO_SNAPSHOTS:
        snapshots.BUDGET = journal.KEYFRAME_BYTES = 0
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS:")
    if library == "PyTorch":
        train = torch_trainer(workload, model, "eager", checked_steps=1)
    else:
        train = workload._replace(model=lambda: model).run().step
    train(steps)
    start = time.perf_counter()
    train(steps)
    milliseconds, peak = 1000 * (time.perf_counter() - start) / steps, resident("VmHWM:")
    size = "×".join(map(str, workload.size))
    print(
        f"{library}, {name}, {workload.batch} × {size}: {milliseconds:.0f} ms, "
        f"peak {peak:.0f} MB, training added {peak - before:.0f}"
    )


def in_new_process(library: str, name: str, **changes: int) -> float:
    """Print what `measure` does, and return the megabytes that training added."""
    code = f"from benchmarks.memory import measure; measure({library!r}, {name!r}, **{changes})"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    print(printed, end="", flush=True)
    return float(printed.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["large", "vae", "gated", *LARGE])
    names = parser.parse_args().workloads
    for name in names:
        peer, ours, bare = (in_new_process(s, name) for s in ("PyTorch", "nbkit", NO_SNAPSHOTS))
        print(f"{name}: {ours / peer:.2f} of eager PyTorch's, or {bare / peer:.2f}", flush=True)
    for changes in ({"batch": 320}, {"side": 200}) if "large" in names else ():
        in_new_process("nbkit", "large", **changes)


if __name__ == "__main__":
    main()

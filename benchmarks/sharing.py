"""Speed beside other work, memory beside PyTorch's, growth with size, and the time to import."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import nbkit as nk
from benchmarks.workloads import WORKLOADS


def speed(run: nk.Run, busy: bool = False) -> float:
    start, done = time.perf_counter(), run.steps_done
    while busy and time.perf_counter() - start < 1:
        pass
    time.sleep(0 if busy else 1)
    return (run.steps_done - done) / (time.perf_counter() - start)


def beside_other_work() -> None:
    with WORKLOADS["small"].run() as run:
        run.start()
        cell, process = [], []
        for _ in range(3):
            alone = speed(run)
            cell.append(speed(run, busy=True) / alone)
            with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as hog:
                process.append(speed(run) / alone)
                hog.kill()
    print(f"small keeps {statistics.median(cell):.0%} of its speed beside a busy cell, ", end="")
    print(f"{statistics.median(process):.0%} beside a busy process")


def resident(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1000


def measure(library: str, name: str, **changes: int) -> None:
    """Prints the growth of this process's peak memory, and the time of a step."""
    workload = WORKLOADS[name]._replace(**changes)
    batch, size = workload.batch, workload.side
    if library == "PyTorch":
        from benchmarks.steps import torch_trainer

        train = torch_trainer(workload, workload.model().build((size, size, 3)), "eager")
    nk.sample_images().preload()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS:")
    if library == "nbkit":
        train = workload.run().step
    train(10)
    start = time.perf_counter()
    train(10)
    print(
        f"{library}, {name}, {batch} × {size}²: {100 * (time.perf_counter() - start):.0f} ms, ",
        end="",
    )
    print(f"peak {resident('VmHWM:'):.0f} MB, training added {resident('VmHWM:') - before:.0f}")


def main() -> None:
    beside_other_work()
    cases = [
        (side, name, {}) for name in ("large", "vae", "gated") for side in ("PyTorch", "nbkit")
    ]
    cases += [("nbkit", "large", {"batch": 320}), ("nbkit", "large", {"side": 200})]
    for side, name, changes in cases:
        code = f"from benchmarks.sharing import measure; measure({side!r}, {name!r}, **{changes})"
        subprocess.run([sys.executable, "-c", code], check=True)
    code = (
        "import time; start = time.perf_counter(); import nbkit; print(time.perf_counter() - start)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    print(f"import nbkit: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    main()

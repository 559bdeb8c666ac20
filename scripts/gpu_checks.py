"""Says in five minutes whether nbkit works on this GPU, and writes a report to send.

From a bare checkout, with nbkit's dependencies and CuPy: python -m scripts.gpu_checks
The tests also need pytest and PyTorch, and the benchmark a PyTorch that can use the GPU.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

CUDNN_TESTS = ["tests/cuda/test_cudnn.py", "tests/cuda/test_cudnn_rewriting.py"]
TESTS = ["tests/cuda/test_main_job.py", "tests/cuda/test_pytorch.py"]
TESTS += ["tests/backend/test_operations.py", "tests/backend/test_plan.py"]
TESTS += ["tests/cuda/test_cropping.py", "tests/batches/test_loader.py"]
TESTS += ["tests/run/engine/test_training.py", "tests/run/control/test_steering.py"]
TESTS += ["tests/nn/test_layers.py", "tests/nn/test_own_code.py", "tests/nn/test_ignoring.py"]
TESTS += ["tests/functional/test_functions.py", "tests/graph/test_random_graphs.py"]
TESTS += ["tests/run/engine/test_training_step.py", "tests/optim/test_clipping.py"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PYTEST += ["-p", "scripts.gpu_checks"]
CUDA_VARIANTS = "cuda,cuda-fma,cuda-reference"
REPORT = "gpu-report.txt"
UNFINISHED = "The time is up, and the rest is left out."
ENDS = 90, 160, 260
"""The seconds after which the kernels, the tests and the benchmark start nothing new."""
HUNG_SECONDS, GRACE_SECONDS = 30.0, 5.0
"""How much longer a stage may take, and then how long it gets to say where it was."""
_TROUBLE = "FAILED|WRONG|========= (Error|Invalid|Program hit)"
"""What the benchmark, the kernels' checks and compute-sanitizer print when they find some."""
_DEADLINE = "NBKIT_CHECKS_DEADLINE"


def is_out_of_time() -> bool:
    """Return whether a stage should end. On a slow machine that is no failure, but a hang is."""
    return time.time() > float(os.environ.get(_DEADLINE, "inf"))


def pytest_runtest_logreport(report: Any) -> None:
    """Print a failure at once, as a later test that hangs would keep pytest from reporting it."""
    if report.failed:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_runtest_protocol(item: Any) -> bool | None:
    if not is_out_of_time():
        return None
    if item is item.session.items[-1]:
        print(f"\n{UNFINISHED}")
    return True


class Stage(NamedTuple):
    title: str
    command: list[str]
    devices: str = ""
    may_overrun: bool = False
    """Whether one of its parts can take so long on a slow card that it has to be stopped."""


class Report:
    """Prints each stage's verdict, and keeps its whole output in a file."""

    def __init__(self, path: Path) -> None:
        self.path, self.verdicts = path, list[tuple[str, str]]()
        path.write_text("")

    def write(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")

    def add(self, title: str, verdict: str, output: str = "") -> None:
        self.verdicts.append((title, verdict))
        self.write(f"\n== {title}\n{output}== {title}: {verdict}")
        is_short = title in ("doctor", "benchmark") or verdict.startswith(("FAILED", "HUNG"))
        print(f"{output[-4000:] * is_short}{title}: {verdict}", flush=True)

    def run(self, stages: list[Stage], deadline: float) -> None:
        """Run stages side by side. One that hangs does not hide the others."""
        with ThreadPoolExecutor(len(stages)) as pool:
            list(pool.map(lambda each: self.add(each.title, *run_stage(each, deadline)), stages))

    def close(self) -> bool:
        """Give the verdict on all the stages. Return whether none failed."""
        failed = [title for title, said in self.verdicts if said.startswith(("FAILED", "HUNG"))]
        partial = [title for title, said in self.verdicts if said.startswith(("not", "partly"))]
        lines = [f"FAILED: {'; '.join(failed)}." if failed else "PASSED: all that ran works."]
        lines += [f"Not run, or not to the end: {'; '.join(partial)}."] * bool(partial)
        self.write("\n" + "\n".join(lines))
        print("", *lines, f"Please send us {self.path.resolve()}, whatever it says.", sep="\n")
        return not failed


def run_stage(stage: Stage, deadline: float) -> tuple[str, str]:
    """Return a stage's verdict and its output."""
    environment = os.environ | {
        _DEADLINE: str(deadline),
        "NBKIT_TEST_DEVICES": stage.devices,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        process = subprocess.Popen(stage.command, env=environment, stdout=file, stderr=file)
        try:
            verdict = "FAILED" if process.wait(deadline - time.time() + HUNG_SECONDS) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "HUNG"
            for number in signal.SIGABRT, signal.SIGKILL:  # The first has Python say where it was.
                process.send_signal(number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
        file.seek(0)
        output = file.read()
    if verdict == "HUNG" and stage.may_overrun and not re.search(_TROUBLE, output):
        verdict = "partly run, and stopped"
    verdict = "partly run, and ok" if verdict == "ok" and UNFINISHED in output else verdict
    return f"{verdict} after {time.monotonic() - start:.0f} s", output


def output_of(*command: str) -> str | None:
    """Return what a short command prints, or None if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


def machine() -> str:
    pattern = re.compile(r"cuda|cupy|nvidia|nccl|torch|triton|numpy")
    packages = {f"{d.name} {d.version}" for d in importlib.metadata.distributions()}
    cards = "--query-gpu=name,compute_cap,memory.total,memory.used,driver_version,compute_mode"
    lines = [
        f"nbkit at {output_of('git', 'describe', '--always', '--dirty') or 'no known commit'}",
        f"Python {sys.version}, {os.cpu_count()} processors",
        output_of("nvidia-smi", cards, "--format=csv") or "nvidia-smi does not run.",
        ", ".join(sorted(filter(pattern.match, packages))),
    ]
    return "\n".join(map(str.strip, lines))


def sanitizer() -> str | None:
    """Return compute-sanitizer, if it is installed and may attach to a process on this card."""
    path = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    trial = "--error-exitcode", "1", sys.executable, "-c", "import cupy; cupy.zeros(1).get()"
    return path if path and output_of(path, *trial) is not None else None


def module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", name, *arguments]


def second_stages(report: Report, rehearse: bool) -> list[Stage]:
    stages = []
    if all(map(importlib.util.find_spec, ("pytest", "torch"))):
        processes = min(os.cpu_count() or 1, 8)  # Each has its own context on the card.
        has_cudnn = rehearse or "No cuDNN" not in report.path.read_text(encoding="utf-8")
        if not has_cudnn:
            report.add("tests of cuDNN", "not run, as the doctor found none")
        chosen = CUDNN_TESTS * has_cudnn + TESTS
        for files in (chosen[index::processes] for index in range(processes)):
            title = f"tests of {', '.join(Path(file).stem.removeprefix('test_') for file in files)}"
            stages.append(Stage(title, PYTEST + files, "emulated" if rehearse else CUDA_VARIANTS))
    else:
        report.add("tests", "not run, as they need pytest and PyTorch")
    if not rehearse and (path := sanitizer()):
        for tool in "memcheck", "racecheck":
            command = [path, "--tool", tool, "--error-exitcode", "1"]
            stages.append(
                Stage(tool, command + module("scripts.gpu_kernels", "--no-pool"), "", True)
            )
    else:
        report.add("compute-sanitizer", "not run, as it is missing or cannot attach")
    return stages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="leave nothing out for lack of time")
    parser.add_argument("--rehearse", action="store_true", help="use the emulated GPU")
    options, start = parser.parse_args(), time.time()
    rehearse, is_full = options.rehearse, options.full or options.rehearse
    kernels_end, tests_end, benchmark_end = (start + end * (30 if is_full else 1) for end in ENDS)
    report = Report(Path(REPORT))
    report.write(machine())
    kernels = module("scripts.gpu_kernels", "emulated" if rehearse else "cuda")
    doctor = Stage("doctor", module("nbkit", "doctor"))
    from nbkit.backend.cuda import probe  # Not on import, as each pytest loads this file.

    if not rehearse and not probe.probe().gpus:
        report.add(
            "finding a GPU", "FAILED, as there is none to use", run_stage(doctor, kernels_end)[1]
        )
        return int(not report.close())
    print("Running every kernel once, and cuDNN beside them...", flush=True)
    report.run([doctor, Stage("kernels", kernels)], kernels_end)
    if stages := second_stages(report, rehearse):
        print("Running the tests...", flush=True)
        report.run(stages, tests_end)
    has_peer = "import torch; assert torch.cuda.is_available()"
    if rehearse or output_of(sys.executable, "-c", has_peer) is not None:
        print("Timing the workloads beside PyTorch...", flush=True)
        flags = ["--rehearse"] if rehearse else [] if is_full else ["--quick"]
        report.run([Stage("benchmark", module("benchmarks.gpu", *flags), "", True)], benchmark_end)
    else:
        report.add("benchmark", "not run, as it needs a PyTorch that can use the GPU")
    return int(not report.close())


if __name__ == "__main__":
    raise SystemExit(main())

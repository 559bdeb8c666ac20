"""All that needs a real GPU: the tests, compute-sanitizer, and the benchmarks beside PyTorch.

From a bare checkout, with NumPy, Pillow, CuPy, pytest and PyTorch: python -m scripts.gpu_checks
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

OPERATIONS = "tests/backend/test_operations.py"
TESTS = [OPERATIONS, "tests/backend/test_plan.py", "tests/nn/test_layers.py"]
TESTS += ["tests/data/test_loader.py", "tests/run/test_training.py", "tests/nn/test_own_code.py"]
TESTS += ["tests/graph/test_functions.py", "tests/graph/test_random_graphs.py"]
TESTS += ["tests/cuda/test_cropping.py", "tests/cuda/test_pytorch.py"]
TESTS += ["tests/run/test_steering.py", "tests/nn/test_ignoring.py"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PYTEST += ["-p", "scripts.gpu_checks"]
CUDA_VARIANTS = "cuda,cuda-fma,cuda-reference"
GRACE_SECONDS = 5.0


def pytest_runtest_logreport(report: Any) -> None:
    """Print a failure at once, as a later test that hangs would keep pytest from reporting it."""
    if report.failed:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a stage, and have Python say where it was."""
    for number in signal.SIGABRT, signal.SIGKILL:
        process.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)


def sanitizer() -> str | None:
    """Return compute-sanitizer, if it is installed and may attach to a process on this card."""
    path = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    trial = [sys.executable, "-c", "import cupy; cupy.zeros(1).get()"]
    works = path and stage("compute-sanitizer's trial", [path, "--error-exitcode", "1", *trial], 20)
    return path if works else None


def stage(title: str, command: list[str], seconds: int, devices: str = "") -> bool:
    """Run a command, and then print its output. One that hangs does not hide the others."""
    environment = os.environ | {
        "NBKIT_TEST_DEVICES": devices,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            verdict = "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "STOPPED"
            stop(process)
        output.seek(0)
        ending = f"== {title}: {verdict} after {time.monotonic() - start:.0f} s"
        print(f"\n== {title}\n{output.read()}{ending}", flush=True)
    return verdict == "ok"


def run_tests(processes: int, seconds: int, devices: str) -> bool:
    """Run the tests side by side, as compiling their hundreds of kernels takes most of the time."""

    def run_share(index: int) -> bool:
        files = TESTS[index::processes]
        return stage(" ".join(files), [*PYTEST, *files], seconds, devices)

    with ThreadPoolExecutor(processes) as pool:
        return all(list(pool.map(run_share, range(processes))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="use the emulated GPU, without compute-sanitizer"
    )
    rehearse = parser.parse_args().rehearse
    gpu = "emulated" if rehearse else "cuda"
    results = [
        stage("doctor", [sys.executable, "-m", "nbkit", "doctor"], 40),
        run_tests(2, 600, gpu) if rehearse else run_tests(len(TESTS), 200, CUDA_VARIANTS),
    ]
    load = [sys.executable, "-m", "scripts.gpu_sanitize", gpu]
    if not rehearse and (path := sanitizer()):
        for tool in "memcheck", "racecheck":
            command = [path, "--tool", tool, "--error-exitcode", "1", *load]
            results.append(stage(f"compute-sanitizer {tool}", command, 70))
    else:
        print("\n== compute-sanitizer cannot run here, so memory errors and races go unchecked.")
        results.append(stage("sanitizer's load", load, 600 if rehearse else 70))
    benchmark = [sys.executable, "-m", "benchmarks.gpu", *["--rehearse"] * rehearse]
    results.append(stage("benchmarks", benchmark, 140))
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())

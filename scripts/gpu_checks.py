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
import time

OPERATIONS = "tests/backend/test_operations.py"
TESTS = [OPERATIONS, "tests/backend/test_plan.py", "tests/nn/test_layers.py"]
TESTS += ["tests/data/test_loader.py", "tests/run/test_training.py", "tests/nn/test_own_code.py"]
TESTS += ["tests/graph/test_functions.py", "tests/graph/test_random_graphs.py"]
TESTS += ["tests/cuda/test_cropping.py", "tests/cuda/test_pytorch.py"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
GRACE_SECONDS = 5.0


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupt, so that pytest reports its failures. If it is stuck, have Python say where."""
    for number in signal.SIGINT, signal.SIGABRT, signal.SIGKILL:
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
    """The limits add up to 9 minutes, so one stage that hangs does not hide the others."""
    print(f"\n== {title}", flush=True)
    environment = os.environ | {
        "NBKIT_TEST_DEVICES": devices,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONFAULTHANDLER": "1",
    }
    start = time.monotonic()
    with subprocess.Popen(command, env=environment | {"PYTHONUNBUFFERED": "1"}) as process:
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            print(f"\n== {title}: stopped after {seconds} s", flush=True)
            stop(process)
    passed = process.returncode == 0
    print(
        f"== {title}: {'ok' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s",
        flush=True,
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="use the emulated GPU, without compute-sanitizer"
    )
    rehearse = parser.parse_args().rehearse
    gpu = "emulated" if rehearse else "cuda"
    variants = gpu if rehearse else "cuda,cuda-fma,cuda-reference"
    results = [
        stage("doctor", [sys.executable, "-m", "nbkit", "doctor"], 40),
        stage("tests", [*PYTEST, *TESTS], 600 if rehearse else 200, variants),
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

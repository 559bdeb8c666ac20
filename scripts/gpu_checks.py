"""All that needs a real GPU: the tests, compute-sanitizer, and the benchmarks beside PyTorch.

From a bare checkout, with NumPy, Pillow, CuPy, pytest and PyTorch: python -m scripts.gpu_checks
"""

import argparse
import os
import shutil
import subprocess
import sys
import time

OPERATIONS = "tests/backend/test_operations.py"
TESTS = [OPERATIONS, "tests/backend/test_plan.py", "tests/nn/test_layers.py"]
TESTS += ["tests/data/test_loader.py", "tests/run/test_training.py", "tests/nn/test_own_code.py"]
TESTS += ["tests/graph/test_functions.py", "tests/graph/test_random_graphs.py"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def stage(title: str, command: list[str], seconds: int, devices: str = "") -> bool:
    """The limits add up to under 8 minutes, so one stage that hangs does not hide the others."""
    print(f"\n== {title}", flush=True)
    environment = os.environ | {
        "NBKIT_TEST_DEVICES": devices,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    start = time.monotonic()
    try:
        passed = subprocess.run(command, env=environment, timeout=seconds).returncode == 0
    except (subprocess.TimeoutExpired, FileNotFoundError) as error:
        print(error)
        passed = False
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
    if not rehearse:
        sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        for tool in "memcheck", "racecheck":
            command = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable]
            command += ["-m", "scripts.gpu_sanitize"]
            results.append(stage(f"compute-sanitizer {tool}", command, 70))
    else:
        results.append(
            stage("sanitizer's load", [sys.executable, "-m", "scripts.gpu_sanitize", gpu], 600)
        )
    benchmark = [sys.executable, "-m", "benchmarks.gpu", *["--rehearse"] * rehearse]
    results.append(stage("benchmarks", benchmark, 90))
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())

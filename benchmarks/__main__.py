"""Measures all that docs/performance.md reports: python -m benchmarks [DATA]

DATA is a folder that holds the public sets Train400, Set12, T91, Set5 and FMD, and ISBI 2012's
membranes. Without it, the benchmarks that need them are left out.
Each benchmark runs in a process of its own.
"""

import argparse
import subprocess
import sys
import time

from nbkit.backend import get_device

ANYWHERE = [
    "steps",
    "training_steps",
    "memory",
    "sweep",
    "prediction",
    "large_data",
    "large_training",
    "pytorch_models",
    "pytorch_steps",
    "sharing",
    "loading",
    "stores",
    "long_run",
    "scaling",
    "self_denoising spots",
    "self_denoising series",
    "workers",
    "first_frame",
    "panels",
    "brush",
    "segmentation",
    "instances",
    "volumes",
]
WITH_DATA = [
    "denoising preset Train400 Set12",
    "denoising blind Train400 Set12 --no-peers",
    "denoising self Train400 Set12",
    "self_denoising microscopes FMD",
    "self_denoising correlated Set12",
    "super_resolution T91 Set5 --preset",
    "painting membranes",
]
SETS = "Train400", "Set12", "T91", "Set5", "FMD", "membranes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?")
    data = parser.parse_args().data
    print(get_device("cpu"))
    for command in ANYWHERE + (WITH_DATA if data else []):
        print(f"\n== python -m benchmarks.{command}", flush=True)
        name, *arguments = (f"{data}/{word}" if word in SETS else word for word in command.split())
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
        print(f"({time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()

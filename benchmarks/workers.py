"""Local workers with one thread each: how soon a command is answered, and what a second gains."""

import os
import statistics
import time

import numpy as np

import nbkit as nk
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS

CHECKED_STEPS, COMMANDS = 20, 60


def make_run(name: str, on: object) -> nk.Run:
    workload = WORKLOADS[name]
    return nk.Run(workload.model(), workload.data(), nk.SGD(0.01, 0.9), device="cpu", on=on)


def check_agreement(runs: dict[str, nk.Run]) -> None:
    for run in runs.values():
        run.step(CHECKED_STEPS)
    first, *others = (run.model.state_dict() for run in runs.values())
    for other in others:
        for key in first:
            np.testing.assert_allclose(other[key], first[key], rtol=0, atol=1e-5)


def acknowledgements(run: nk.Run) -> list[float]:
    """Milliseconds for `set` on a run that trains, at random moments."""
    rng, times = np.random.default_rng(0), []
    run.start()
    for _ in range(COMMANDS):
        time.sleep(rng.uniform(0.1, 0.2))
        start = time.perf_counter()
        run.set(rate_scale=rng.uniform(0.5, 1))
        times.append(1e3 * (time.perf_counter() - start))
    run.stop()
    return times


def main() -> None:
    os.environ["NBKIT_THREADS"] = "1"
    with nk.connect(workers=2) as cluster:
        sessions = [cluster.session(name) for name in "ab"]
        for name in "large", "small":
            places = {"here": None, "one worker": sessions[0], "two workers": sessions}
            runs = {label: make_run(name, on) for label, on in places.items()}
            check_agreement(runs)
            step = race({label: run.step for label, run in runs.items()}, 9, 2.0, 10)
            times = ", ".join(f"{label} {ms:.1f} ms" for label, ms in step.items())
            print(f"{name}: {times}: {step['one worker'] / step['two workers']:.2f}x")
            for label in "one worker", "two workers":
                took = acknowledgements(runs[label])
                print(
                    f"  set on {label}: median {statistics.median(took):.0f} ms, longest "
                    f"{max(took):.0f} ms, against a step plus 50 ms of {step[label] + 50:.0f}"
                )


if __name__ == "__main__":
    main()

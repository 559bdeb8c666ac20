"""Times several sides in turns, so that a drifting machine affects them alike."""

import statistics
import time
from collections.abc import Callable

Train = Callable[[int], object]


def race(
    trainers: dict[str, Train], rounds: int = 7, seconds: float = 0.6, fewest: int = 3
) -> dict[str, float]:
    """Median milliseconds a step."""

    def timed(train: Train, steps: int) -> float:
        time.sleep(0.15)  # The other side's threads stop spinning.
        start = time.perf_counter()
        train(steps)
        return (time.perf_counter() - start) / steps

    def round_length(train: Train) -> int:
        """A short call is mostly its start, so calls grow until one takes long enough to judge."""
        steps = fewest
        while (each := timed(train, steps)) * steps < seconds / 4:
            steps *= 4
        return max(int(seconds / each), fewest)

    steps = {name: round_length(train) for name, train in trainers.items()}
    times = [[timed(train, steps[name]) for name, train in trainers.items()] for _ in range(rounds)]
    return {name: 1e3 * statistics.median(t[i] for t in times) for i, name in enumerate(trainers)}

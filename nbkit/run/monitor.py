"""The validation score that decides which step or run is best, and which way is better."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from nbkit.base import checks
from nbkit.run import class_scores

_BUILT_IN = {"loss": "min", "relative_error": "min"} | dict.fromkeys(
    ["psnr", "accuracy", "iou", "f1", "precision", "recall", "mean_iou"], "max"
)


def known_mode(key: str, metrics: Mapping[str, Any]) -> str | None:
    """Return "min" or "max" for a built-in score, or an object with `higher_is_better`."""
    name = key.removeprefix("validation/")
    if name not in metrics and name.partition("/")[0] in metrics:
        name = name.partition("/")[0]
    if name not in metrics:
        return _BUILT_IN.get(name)
    if isinstance(metrics[name], str):
        return "max"
    is_rising = getattr(metrics[name], "higher_is_better", None)
    return None if is_rising is None else "max" if is_rising else "min"


class Monitor(NamedTuple):
    key: str = "validation/loss"
    mode: str = "min"

    @classmethod
    def checked(cls, given: Any, keys: Collection[str], metrics: Mapping[str, Any]) -> Monitor:
        """Return a user's `monitor`, or raise unless it is among the `keys` that a run logs."""
        if given is None:
            return cls()
        key, mode = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
        if not isinstance(key, str):
            raise TypeError(
                "monitor must be a key such as 'validation/auc', or (key, 'max') or (key, 'min'), "
                f"but got {given!r}."
            )
        if not keys:
            raise ValueError(f"monitor={key!r} needs held-out data: give the run validation=.")
        if key not in keys:
            name, fix = key.removeprefix("validation/"), f"Choose from {', '.join(map(repr, keys))}"
            if f"validation/{name}" in keys:
                fix = f"Write 'validation/{name}'"
            elif name in class_scores.BY_NAME:
                fix = f"Add metrics={{{name!r}: {name!r}}}"
            raise ValueError(f"monitor is {key!r}, which this run's validation never logs. {fix}.")
        if mode is None and (mode := known_mode(key, metrics)) is None:
            raise ValueError(
                f"It is not known whether a higher {key} is better. Pass monitor=({key!r}, 'max') "
                f"or ({key!r}, 'min')."
            )
        return cls(key, checks.choice("monitor's direction", mode, ["min", "max"]))

    def rank_of(self, value: float, loss: float) -> tuple[float, float] | None:
        """Return what is least for the best validation, or None if it cannot be judged.

        The loss decides between equal values, such as an AUC that has reached 1.
        """
        if math.isnan(value) or not math.isfinite(loss):
            return None
        return -value if self.mode == "max" else value, loss

    def is_better(self, scores: Mapping[str, float], best: Mapping[str, float] | None) -> bool:
        """Return whether one validation's scores beat the best so far, if there are any."""
        name = self.key.removeprefix("validation/")
        new, old = (
            self.rank_of(each.get(name, math.nan), each["loss"]) if each else None
            for each in (scores, best)
        )
        return new is not None and (old is None or new < old)

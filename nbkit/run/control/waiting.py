"""What the calling thread does while it waits for a run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from nbkit.base import interrupts
from nbkit.base.progress import bar
from nbkit.run.control.driver import Driver
from nbkit.run.recipe import Recipe
from nbkit.run.scores import caveats, written
from nbkit.run.state.history import History, latest_validation
from nbkit.run.state.status import Status

QUIET_SECONDS = 2.0
"""A long command shows a progress bar only after this time."""

while_waiting: list[Callable[[], None]] = []
"""Called on the main thread while it waits. Panels draw here: Colab ignores other threads."""

Show = Callable[[Status, History], None]


def tick() -> None:
    """Let the main thread do its other work, and raise if it has been interrupted."""
    interrupts.check()
    for hook in while_waiting if interrupts.in_foreground() else ():
        interrupts.when_idle(hook)


@contextmanager
def progress_bar(recipe: Recipe, start: int, end: int, wanted: bool) -> Iterator[Show]:
    if not wanted:
        yield lambda status, history: None
        return
    with bar(end, start) as shown:

        def show(status: Status, history: History) -> None:
            shown.set_postfix_str(headline(history, recipe), refresh=False)
            shown.update(status.steps_done - shown.n)

        yield show


def headline(history: History, recipe: Recipe) -> str:
    parts = [f"loss {history['loss'][-20:].mean():.3g}"] if len(history["loss"]) else []
    if "validation/psnr" in history:
        parts.append(f"held out {history['validation/psnr'][-1]:.1f} dB")
    if "validation/baseline_psnr" in history:
        parts[-1] += f" (doing nothing: {history['validation/baseline_psnr'][-1]:.1f})"
    if "validation/baseline_iou" in history:
        iou, guessed = (history[f"validation/{key}"][-1] for key in ("iou", "baseline_iou"))
        parts.append(f"held out IoU {written(iou, '.3f')}")
        parts[-1] += f" (guessing: {guessed:.3f})" * math.isfinite(guessed)
    elif "validation/mean_iou" in history and recipe.task.finds_objects:
        parts.append(f"held out F1 {written(history['validation/f1'][-1], '.3f')}")
    elif "validation/accuracy" in history:
        parts.append(f"held out {history['validation/accuracy'][-1]:.1%} right")
    name = (key := recipe.monitor.key).removeprefix("validation/")
    if name in recipe.metric_names and key in history:
        parts.append(f"{name} {written(history[key][-1])}")
    on_windows = recipe.validates_on_windows
    limits = caveats(latest_validation(history), brief=True, on_windows=on_windows)
    if limits and len(parts) > 1:  # First, as a narrow terminal cuts off the end.
        parts[1] = f"{', '.join(limits)}: {parts[1]}"
    return ", ".join(parts)


@contextmanager
def late_progress_bar(driver: Driver, label: str) -> Iterator[Callable[[], None]]:
    """Give a function to call while a long command runs. It shows a bar if that takes a while."""
    quiet_until, shown = time.monotonic() + QUIET_SECONDS, None

    def show() -> None:
        nonlocal shown
        tick()
        loud = time.monotonic() > quiet_until and interrupts.in_foreground()
        if loud and (progress := driver.progress):
            shown = stack.enter_context(bar(1, desc=label)) if shown is None else shown
            shown.total = progress[1]
            shown.update(progress[0] - shown.n)

    with ExitStack() as stack:
        yield show

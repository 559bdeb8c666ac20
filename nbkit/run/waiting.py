"""What the calling thread does while it waits for a run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager
from typing import Any

from nbkit.base.progress import bar
from nbkit.run.driver import Driver
from nbkit.run.history import History
from nbkit.run.status import Status

TICK = 0.05
QUIET_TICKS = 40
"""A long command shows a progress bar only after this many."""

while_waiting: list[Callable[[], None]] = []
"""Called at every tick. Panels draw here, as some front ends ignore other threads."""

Show = Callable[[Status, History], None]


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def tick() -> None:
    for hook in while_waiting if _in_main_thread() else ():
        hook()


def refuse_on_own_thread(driver: Driver) -> None:
    if driver.on_own_thread:
        raise RuntimeError(
            "A callback cannot wait for, step, rewind or search its own run, as training stands "
            "still until it returns. Use the moment that it is given."
        )


@contextmanager
def progress_bar(start: int, end: int, wanted: bool) -> Iterator[Show]:
    if not wanted:
        yield lambda status, history: None
        return
    with bar(end, start) as shown:

        def show(status: Status, history: History) -> None:
            shown.set_postfix_str(headline(history), refresh=False)
            shown.update(status.steps_done - shown.n)

        yield show


def headline(history: History) -> str:
    parts = [f"loss {history['loss'][-20:].mean():.3g}"] if len(history["loss"]) else []
    if "validation/psnr" in history:
        parts.append(f"held out {history['validation/psnr'][-1]:.1f} dB")
    if "validation/baseline_psnr" in history:
        parts[-1] += f" (doing nothing: {history['validation/baseline_psnr'][-1]:.1f})"
    if "validation/accuracy" in history:
        parts.append(f"held out {history['validation/accuracy'][-1]:.1%} right")
    return ", ".join(parts)


def long_call(driver: Driver, label: str, command: str, *arguments: Any) -> Any:
    """A command that may take many steps. Interrupting it leaves the run as it was."""
    refuse_on_own_thread(driver)
    future, ticks, shown = driver.submit(command, *arguments), 0, None
    try:
        with ExitStack() as stack:
            while not futures.wait([future], TICK).done:
                ticks += 1
                tick()
                if ticks > QUIET_TICKS and _in_main_thread() and (progress := driver.progress):
                    shown = stack.enter_context(bar(1, desc=label)) if shown is None else shown
                    shown.total = progress[1]
                    shown.update(progress[0] - shown.n)
    except KeyboardInterrupt:
        driver.cancel(future)
        raise
    return future.result()

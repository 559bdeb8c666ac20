"""What the calling thread does while it waits for a run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nbkit.run.history import History
from nbkit.run.status import Status

TICK = 0.05

while_waiting: list[Callable[[], None]] = []
"""Called at every tick. Panels draw here, as some front ends ignore other threads."""

Show = Callable[[Status, History], None]


@contextmanager
def progress_bar(start: Status, wanted: bool) -> Iterator[Show]:
    """A text bar, which unlike a widget is still there in a saved notebook."""
    if not wanted or start.end is None:
        yield lambda status, history: None
        return
    from tqdm import tqdm

    quiet: Any = type("Bar", (tqdm,), {"monitor_interval": 0})  # No watchdog thread.
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    with quiet(
        total=start.end, initial=start.steps_done, unit="step", file=stream, mininterval=0.25
    ) as bar:

        def show(status: Status, history: History) -> None:
            bar.set_postfix_str(headline(history), refresh=False)
            bar.update(status.steps_done - bar.n)

        yield show


def headline(history: History) -> str:
    parts = [f"loss {history['loss'][-20:].mean():.3g}"] if len(history["loss"]) else []
    if "validation/psnr" in history:
        parts.append(f"held out {history['validation/psnr'][-1]:.1f} dB")
    return ", ".join(parts)

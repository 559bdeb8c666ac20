"""The loss against the learning rate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from nbkit.plots.rendering.curves import Curve, limits
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import Box, Sheet, number, shorten_middle


class RateSearchData(Protocol):
    @property
    def groups(self) -> Mapping[str, Any]:
        """Each group's `rates`, the `losses` at them and a `suggestion` or None."""

    @property
    def step(self) -> int: ...


class RateSearchDrawing(Drawing[RateSearchData]):
    @staticmethod
    def layout(data: RateSearchData) -> int:
        return id(data)

    def __init__(self, sheet: Sheet, data: RateSearchData) -> None:
        super().__init__(sheet, data)
        theme, sweeps = sheet.theme, list(data.groups.values())
        log = all((sweep.losses > 0).all() for sweep in sweeps)
        axes = sheet.axes(Box(52, 26, sheet.width - 66, sheet.height - 46), log)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=8))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        span = limits([Curve(sweep.rates, sweep.losses) for sweep in sweeps], log)
        axes.set(xlim=(sweeps[0].rates[0], max(sweep.rates[-1] for sweep in sweeps)), ylim=span)
        if log and span[1] / span[0] < 50:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=8))
        entries = []
        for index, (group, sweep) in enumerate(data.groups.items()):
            axes.plot(sweep.rates, sweep.losses, color=theme.colour(index), lw=1.6)
            advice = "no response"
            if sweep.suggestion is not None:
                axes.axvline(sweep.suggestion, color=theme.colour(index), lw=1, dashes=(3, 2))
                advice = f"try {number(sweep.suggestion)}"
            whose = f"{group}: " if len(sweeps) > 1 else ""
            entries.append((whose + advice, theme.colour(index)))
        end = sheet.title(f"Loss by rate, at step {data.step:,}", sheet.width - 110)
        sheet.legend(end, entries, sheet.width - 4, cut=shorten_middle)
        sheet.note(4, sheet.height - 10, "rate")

    def update(self, data: RateSearchData) -> None:
        pass

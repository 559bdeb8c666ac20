"""Gives results their pictures. matplotlib loads only when one is asked for."""

from __future__ import annotations

from typing import Any

from nbkit.run import Run
from nbkit.run.rate_search import RateSearch


def _draw_rate_search(search: RateSearch) -> Any:
    from nbkit.plots.drawing import still
    from nbkit.plots.rate_search import RateSearchDrawing
    from nbkit.plots.sheet import Box

    return still([(RateSearchDrawing, search, Box(0, 0, 640, 260))])


def _report_page(run: Run) -> str:
    from nbkit.panels.report import page

    return page(run)


def install() -> None:
    Run._page = _report_page
    RateSearch.draw = _draw_rate_search

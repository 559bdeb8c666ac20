"""Colours. Those of the series are Okabe and Ito's, which colour-blind readers can tell apart."""

from __future__ import annotations

from typing import NamedTuple


class Theme(NamedTuple):
    paper: str
    ink: str
    faint: str
    grid: str
    series: tuple[str, ...]

    def colour(self, index: int) -> str:
        return self.series[index % len(self.series)]


LIGHT = Theme(
    "#ffffff",
    "#212121",
    "#6b6b6b",
    "#e6e6e6",
    ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
)
DARK = Theme(
    "#111111",
    "#eeeeee",
    "#a3a3a3",
    "#303030",
    ("#56b4e9", "#e69f00", "#2fc79c", "#cc79a7", "#f0e442", "#ff8040"),
)

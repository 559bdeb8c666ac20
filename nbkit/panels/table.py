"""HTML tables in which every cell is text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    body = body or f'<tr><td colspan="{len(headings)}">{escape(empty)}</td></tr>'
    return f"<table><thead>{row(headings, 'th')}</thead><tbody>{body}</tbody></table>"

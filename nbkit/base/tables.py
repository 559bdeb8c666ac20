"""Tables in which every cell is text, for a browser and for a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape


def html_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    body = body or f'<tr><td colspan="{len(headings)}">{escape(empty)}</td></tr>'
    return f"<table><thead>{row(headings, 'th')}</thead><tbody>{body}</tbody></table>"


def as_text_cell(text: str) -> str:
    """Return text for a CSV file, with an apostrophe before what would be taken for a formula."""
    is_formula = text.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{text}" if is_formula and not re.fullmatch(r"-[0-9]+", text) else text


def one_line(text: str) -> str:
    """Return text with its line breaks and control characters written as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def text_table(headings: Sequence[str], rows: Iterable[Sequence[object]], width: int) -> str:
    """Return aligned columns. Those beyond `width` go in further blocks, after the first again."""
    columns = []
    for cells in zip(headings, *rows, strict=True):
        texts = [one_line(str(cell)) for cell in cells]
        size = max(map(len, texts))
        columns.append([text.ljust(size) for text in texts])
    blocks = [columns[:2]]
    for column in columns[2:]:
        if sum(len(each[0]) + 2 for each in blocks[-1]) + len(column[0]) > width:
            blocks.append(columns[:1])
        blocks[-1].append(column)
    return "\n\n".join(
        "\n".join("  ".join(line).rstrip() for line in zip(*block, strict=True)) for block in blocks
    )

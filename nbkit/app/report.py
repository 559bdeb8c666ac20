"""The report in a folder of results, in the words of the page."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from pathlib import Path

from nbkit.app.storage import Json
from nbkit.app.verdict import OF_MASKS
from nbkit.base import files

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em }
td { padding: .2em .8em .2em 0; vertical-align: top; overflow-wrap: anywhere }
img { width: 240px; image-rendering: pixelated }
"""
EXAMPLE = "result"
"""The row of pictures that shows an input and its result. The model's own rows have numbers."""


def picture(row: int | str, column: int) -> str:
    return f"report/{row}-{column}.png"


def write_pictures(directory: Path, row: int | str, pictures: Iterable[bytes]) -> None:
    for column, png in enumerate(pictures):
        with files.replacing(directory / picture(row, column)) as file:
            file.write(png)


def _row(cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in cells) + "</tr>"


def _table(rows: Iterable[Iterable[object]]) -> str:
    return f"<table>{''.join(map(_row, rows))}</table>"


def _pictures(name: str, row: int | str, headings: list[str]) -> str:
    cells = "".join(
        f'<td><img src="{picture(row, column)}" alt="{escape(heading)}"></td>'
        for column, heading in enumerate(headings)
    )
    return f"<h3>{escape(name)}</h3><table>{_row(headings)}<tr>{cells}</tr></table>"


def write(directory: Path, description: Json) -> None:
    facts = {
        "Images from": description["folder"] or "the sample photos",
        "Model": description["model"],
        "Training steps": f"{description['step']:,}",
        "Files written": f"{description['written']:,}",
    }
    parts = [_table(facts.items()), *(f"<p>{escape(note)}</p>" for note in description["notes"])]
    if example := description["example"]:
        parts.append(_pictures(example, EXAMPLE, ["Before", "After"]))
    if verdict := description["verdict"]:
        parts.append("<h2>The model, on its own training folder</h2>")
        parts.append(f"<p><b>{escape(verdict['headline'])}</b> {escape(verdict['text'])}</p>")
        classes = [(each["name"], *each["scores"]) for each in verdict["table"]]
        columns = verdict.get("columns", OF_MASKS)
        parts.append(_table([("Class", *columns), *classes]) if classes else "")
    for row, name in enumerate(description["names"]):
        parts.append(_pictures(name, row, description["headings"]))
    if description["failed"]:
        parts.append(f"<h2>Files that failed</h2>{_table(description['failed'].items())}")
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Results from nbkit</title>'
        f"<style>{_STYLE}</style><h1>Results from nbkit</h1>{''.join(parts)}</html>\n"
    )
    with files.replacing(directory / "report.html") as file:
        file.write(page.encode(errors="replace"))

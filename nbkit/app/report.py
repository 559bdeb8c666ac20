"""The report in a folder of results, in the words of the page."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from pathlib import Path

from nbkit.app.storage import Json
from nbkit.app.verdict import OF_MASKS
from nbkit.app.words import about_previews, counted
from nbkit.base import files
from nbkit.images.formats.pictures import preview_files
from nbkit.plots.rendering.pictures import Scale, channels_caption

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em }
td { padding: .2em .8em .2em 0; vertical-align: top; overflow-wrap: anywhere }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em; border: 1px solid #888 }
img { width: 240px; max-width: 100%; image-rendering: pixelated }
"""
OF_TRAINING = "training.html"
EXAMPLE = "result"
"""The row of pictures that shows an input and its result. The model's own rows have numbers."""


def picture(row: int | str, column: int) -> str:
    return f"report/{row}-{column}.png"


def write_pictures(directory: Path, row: int | str, pictures: Iterable[bytes]) -> None:
    for column, png in enumerate(pictures):
        with files.replacing(directory / picture(row, column)) as file:
            file.write(png)


def example_headings(description: Json) -> list[str]:
    """Return the heading of each picture in the row `EXAMPLE`."""
    headings = ["Before", "After"] * bool(description.get("example"))
    for side, count in enumerate(description.get("channels", ())):
        headings[side] += f", {channels_caption(Scale(depth=count))}" * (count > 3)
    if description.get("only_middle"):
        headings = [f"{heading}, the middle only" for heading in headings]
    if view := description.get("side_view"):
        headings += [f"{heading}, {view} view" for heading in headings]
    return headings


def about_files(description: Json) -> str:
    """Return what the files hold, if that is more than an image for each input."""
    sentences = [description.get("resized", "")]
    if "tables" in description:
        objects, tables = counted(description["objects"], "object"), description["tables"]
        listed = "Its table lists" if tables == 1 else "Their tables list"
        where = counted(tables, "file")
        sentences.append(
            f"It found {objects} in {where}. {listed} each one's size, place and brightness."
        )
    if description.get("probabilities") and "classified" not in description:
        sentences.append("They hold probabilities, from 0 to 1.")
    if description.get("has_previews"):
        sentences.append(about_previews(f"the folder {preview_files.FOLDER}"))
    return " ".join(filter(None, sentences))


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    keys = (f'<i style="background: {escape(c)}"></i>{escape(text)}' for c, text in entries)
    return f"<p>In these examples: {' '.join(keys)}</p>"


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
    notes = filter(None, [about_files(description), *description["notes"]])
    parts = [_table(facts.items()), *(f"<p>{escape(note)}</p>" for note in notes)]
    if example := description["example"]:
        parts.append(_pictures(example, EXAMPLE, example_headings(description)))
    if verdict := description["verdict"]:
        parts.append("<h2>The model, on its own training folder</h2>")
        parts.append(f"<p><b>{escape(verdict['headline'])}</b> {escape(verdict['text'])}</p>")
        classes = [(each["name"], *each["scores"]) for each in verdict["table"]]
        columns = verdict.get("columns", OF_MASKS)
        parts.append(_table([("Class", *columns), *classes]) if classes else "")
    if (directory / OF_TRAINING).exists():
        link = f'<a href="{OF_TRAINING}">{OF_TRAINING}</a>'
        parts.append(f"<p>{link} shows how it was trained. Any scores there are the same.</p>")
    for row, name in enumerate(description["names"]):
        parts.append(_pictures(name, row, description["headings"]))
    if legend := description.get("legend"):
        parts.append(_legend(legend))
    if description["failed"]:
        parts.append(f"<h2>Files that failed</h2>{_table(description['failed'].items())}")
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Results from nbkit</title>'
        f"<style>{_STYLE}</style><h1>Results from nbkit</h1>{''.join(parts)}</html>\n"
    )
    with files.replacing(directory / "report.html") as file:
        file.write(page.encode(errors="replace"))

"""A run as one HTML page that needs nothing else."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable
from typing import Any

from nbkit.panels.loss import LossPanel
from nbkit.panels.reconstruction import ReconstructionPanel
from nbkit.panels.schedule import SchedulePanel
from nbkit.run import Run
from nbkit.run.script import as_code

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 46em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin-bottom: 1em }
td, th { padding: .2em .8em .2em 0; text-align: left; vertical-align: top; overflow-wrap: anywhere }
td:first-child { color: #666; white-space: nowrap }
img { width: 100%; max-width: 640px }
"""


def _table(rows: Iterable[tuple[object, object]]) -> str:
    cells = ("".join(f"<td>{html.escape(str(cell))}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"


def _picture(kind: Any, run: Run) -> str:
    panel = kind(run)
    try:
        png = base64.b64encode(panel.figure()._repr_png_()[0]).decode()
    finally:
        panel.close()
    return f'<img alt="{html.escape(kind._alt_text)}" src="data:image/png;base64,{png}">'


def page(run: Run) -> str:
    (status, history), recipe = run._driver.snapshot(), run._recipe
    title = html.escape(run.name or "An nbkit run")
    results = [("steps", f"{status.steps_done:,} ({status.epoch:.1f} epochs), {status.state}")]
    results += [
        (key, f"{values[-1]:.4g}")
        for key, values in history.items()
        if len(values) and key.startswith(("loss", "validation"))
    ]
    settings = {name: value for name, value in recipe.data._settings().items() if value is not None}
    ingredients = [
        ("model", repr(recipe.model)),
        ("data", f"{recipe.data!r}".strip("<>")),
        *((name, getattr(value, "__name__", value)) for name, value in settings.items()),
        *((f"optimizer {group}", as_code(o)) for group, o in recipe.optimizer.mapping.items()),
        ("loss", repr(recipe.loss)),
        ("seed", recipe.seed),
        ("device", status.device),
    ]
    edits = [(f"step {edit.step:,}", edit) for edit in status.edits]
    pictures = "".join(
        _picture(kind, run) for kind in (ReconstructionPanel, LossPanel, SchedulePanel)
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style><h1>{title}</h1>{_table(results)}{pictures}"
        f"<h2>Edits</h2>{_table(edits) if edits else '<p>None.</p>'}"
        f"<h2>Recipe</h2>{_table(ingredients)}{recipe.model._repr_html_()}</html>\n"
    )

"""A run as one HTML page that needs nothing else."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import files
from nbkit.plots.confusion import ConfusionData, ConfusionDrawing
from nbkit.plots.logged import LoggedData, LoggedDrawing, as_batch
from nbkit.plots.loss import LossDrawing
from nbkit.plots.reconstruction import ReconstructionDrawing
from nbkit.plots.rendering.curves import NOTHING
from nbkit.plots.rendering.drawing import Drawing, still
from nbkit.plots.rendering.section import MIDDLE, Section
from nbkit.plots.rendering.sheet import Box
from nbkit.plots.schedule import ScheduleData, ScheduleDrawing
from nbkit.run.control import commands
from nbkit.run.control.view import RunView
from nbkit.run.io.expressions import as_code
from nbkit.run.recipe import Recipe
from nbkit.run.reporting import figures
from nbkit.run.reporting.series import BinnedSeries
from nbkit.run.scores import QUALIFIERS, Scores, caveats, of_exclusions, written
from nbkit.run.scoring import confusion
from nbkit.run.state.edits import in_brief, overrides_after
from nbkit.run.state.history import History, images_in, latest_validation
from nbkit.run.state.status import Status

Results = tuple[type[Drawing[Any]], Any, str]
"""A kind of drawing, its data, and a few words on what it shows."""
MOST_LOGGED = 8
"""The latest image of so many names is shown."""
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


def _picture(kind: type[Drawing[Any]], data: Any, height: int, alt: str) -> str:
    png = still([(kind, data, Box(0, 0, 640, height))])._repr_png_()[0]  # type: ignore[attr-defined]
    return f'<img alt="{alt}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _pictures(recipe: Recipe, status: Status, history: History, shown: list[Results]) -> str:
    loss, groups = figures.LossCurves(recipe).data(status, history), status.optimizers
    applied = {g: BinnedSeries(f"learning_rate/{g}").curve(history, status) for g in groups}
    ahead = np.linspace(status.epoch, loss.horizon, figures.PLANNED_POINTS)
    schedule = ScheduleData(
        figures.rates(groups, status, applied, ahead),
        next(iter(groups)),
        status.epoch,
        loss.horizon,
        figures.needs_log_axis(groups),
        loss.edits,
        loss.training,
        NOTHING,
        None,
        None,
    )
    latest = list({image.name: image for image in images_in(history)}.values())[-MOST_LOGGED:]
    logged = (
        _picture(LoggedDrawing, LoggedData(*each, section), 320, "A logged image")
        for each in latest
        for section in Section.of_data(recipe.data).views(as_batch(each.pixels).shape[1:])
    )
    height = 360 if recipe.is_classifier else 475
    return (
        "".join(_picture(kind, data, height, alt) for kind, data, alt in shown)
        + "".join(logged)
        + _picture(LossDrawing, loss, 240, "The loss over the epochs")
        + _picture(ScheduleDrawing, schedule, 240, "The learning rate over the epochs")
    )


def results(run: RunView, count: int) -> list[Results]:
    """Return pictures of the present model's work: a classifier's mistakes, or some examples.

    Volumes get two, of their middle XY and XZ planes.
    """
    if run.recipe.is_classifier:
        found = confusion.measure(run.scored, run.model(), run.device, run.status.steps_done)
        alt = "The confusion matrix and the worst mistakes"
        views = MIDDLE.views(found.sample_shape)
        return [(ConfusionDrawing, ConfusionData(found, 0, view), alt) for view in views]
    if not run.recipe.predicts:
        return []
    preview = run.call(commands.GetPreview(count))
    shown = figures.reconstructions(preview, run.recipe, run.snapshot()[1])
    views = MIDDLE.views(shown.inputs.shape[1:])
    return [(ReconstructionDrawing, shown.at(view), "Reconstructions") for view in views]


def write(run: RunView, path: Path, scores: Scores | None = None) -> None:
    """Write the page. The present model's `scores` on whole images replace the validation's."""
    text = _page(run.spec.name, run.recipe, *run.snapshot(), results(run, 3), scores)
    with files.replacing(path) as file:
        file.write(text.encode())


def _of_validation(recipe: Recipe, history: History) -> list[tuple[str, str]]:
    if not (scores := latest_validation(history)):
        return []
    on_windows = recipe.validates_on_windows
    notes = caveats(scores, on_windows=on_windows)
    notes += ["run.evaluate() scores every pixel."] * on_windows
    notes += ["Validation includes samples that are trained on."] * (not recipe.is_held_out)
    if scores.get("excluded_checksum") != of_exclusions(recipe.unscored).get("excluded_checksum"):
        notes += ["Held-out samples have been excluded or put back since. See run.evaluate()."]
    return [
        ("validated at step", f"{history.steps('validation/loss')[-1]:,}"),
        *((f"validation/{k}", written(v)) for k, v in scores.items() if k not in QUALIFIERS),
        *(("note", note) for note in notes),
    ]


def _of_whole_images(recipe: Recipe, scores: Scores) -> list[tuple[str, str]]:
    which = "held-out images" if recipe.is_held_out else "images that it was trained on"
    pictured = "A number beside a picture is of that picture alone, and the loss is that on crops."
    return [
        ("scored", f"at this step, on whole {which}"),
        *((key, written(value)) for key, value in scores.items() if key not in QUALIFIERS),
        *(("note", note) for note in [*caveats(scores), pictured]),
    ]


def _page(
    name: str | None,
    recipe: Recipe,
    status: Status,
    history: History,
    shown: list[Results],
    scores: Scores | None,
) -> str:
    title = html.escape(name or "An nbkit run")
    results = [("steps", f"{status.steps_done:,} ({status.epoch:.1f} epochs), {status.state}")]
    results += [
        (key, f"{values[-1]:.4g}")
        for key, values in history.items()
        if len(values) and key.startswith("loss")
    ]
    results += (
        _of_whole_images(recipe, scores)
        if scores
        else _of_validation(overrides_after(status.edits, recipe).scored(recipe), history)
    )
    settings = {
        name: value
        for name, value in recipe.data.constructor_arguments().items()
        if value is not None
    }
    ingredients = [
        ("model", repr(recipe.model)),
        ("data", f"{recipe.data!r}".strip("<>")),
        *((name, getattr(value, "__name__", value)) for name, value in settings.items()),
        *((f"optimizer {group}", as_code(o)) for group, o in recipe.optimizer.mapping.items()),
        ("training_step" if recipe.has_training_step else "loss", repr(recipe.loss)),
        *[("accumulate", recipe.accumulate)] * (recipe.accumulate > 1),
        *[("ema", f"{recipe.ema} (scores and pictures use the average)")] * bool(recipe.ema),
        *[("gradient_clip_norm", recipe.gradient_clip_norm)] * bool(recipe.gradient_clip_norm),
        ("precision", recipe.precision),
        ("seed", recipe.seed),
        ("device", status.device),
        ("arithmetic", "; ".join(status.arithmetics) or status.arithmetic),
    ]
    edits = [(f"step {step:,}", words) for step, words in in_brief(status.edits)]
    pictures = _pictures(recipe, status, history, shown)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style><h1>{title}</h1>{_table(results)}{pictures}"
        f"<h2>Edits</h2>{_table(edits) if edits else '<p>None.</p>'}"
        f"<h2>Recipe</h2>{_table(ingredients)}{recipe.model._repr_html_()}</html>\n"
    )

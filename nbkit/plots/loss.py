"""Training and validation loss over time."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nbkit.plots.rendering.curves import NOTHING, Curve, EditMarks, limits, time_axes
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import SMALL, Sheet, number


class PhaseLoss(NamedTuple):
    group: str
    training: Curve
    validation: Curve


class LossData(NamedTuple):
    training: Curve
    """Means over neighbouring steps."""
    validation: Curve
    horizon: float
    edits: tuple[float, ...]
    terms: tuple[tuple[str, Curve], ...] = ()
    """The parts of the training loss by name, without their weights."""
    label: str = "held out"
    """Of the validation's curve."""
    phases: tuple[PhaseLoss, ...] = ()
    """Those of a step with several. They are drawn in place of their sum, which says little."""


def _losses(data: LossData) -> tuple[PhaseLoss, ...]:
    return data.phases or (PhaseLoss("training", data.training, data.validation),)


def _is_log(data: LossData) -> bool:
    return all((loss.training.values > 0).all() for loss in _losses(data))


def _limits(data: LossData) -> tuple[float, float]:
    """Return limits that show the terms too, as far as that leaves the loss itself legible."""
    log, main = _is_log(data), [curve for loss in _losses(data) for curve in loss[1:]]
    curves = [*main, *(curve for _, curve in data.terms)]
    (low, high), (least, most) = limits(main, log, 1e5), limits(curves, log)
    if log:
        return max(least, low / 1e3), min(most, high * 1e4)
    values = np.concatenate([curve.values for curve in curves])
    bottom = -limits([NOTHING._replace(values=-values)], log)[1] if (values < 0).any() else 0.0
    return bottom, most if (values > 0).any() or not bottom else 0.0


class LossDrawing(Drawing[LossData]):
    @staticmethod
    def layout(data: LossData) -> Hashable:
        names = *(phase.group for phase in data.phases), *(name for name, _ in data.terms)
        label = data.label * (len(data.validation.values) > 0)
        return data.horizon, _limits(data), _is_log(data), label, names

    def __init__(self, sheet: Sheet, data: LossData) -> None:
        super().__init__(sheet, data)
        theme, losses = sheet.theme, _losses(data)
        entries = [(loss.group, theme.colour(index)) for index, loss in enumerate(losses)]
        held_out = (f"{data.label}, dashed", theme.faint) if data.phases else None
        shown = [held_out or (data.label, theme.colour(1))] * (len(data.validation.values) > 0)
        first = max(len(losses), 2)
        terms = [(name, theme.colour(first + index)) for index, (name, _) in enumerate(data.terms)]
        end = sheet.legend(left := sheet.title("Loss"), entries + shown, sheet.width - 100).end
        self._room = sheet.width - 22 - end
        sheet.legend(left, terms, sheet.width, y=25)
        axes = time_axes(sheet, data.horizon, _limits(data), _is_log(data), top=38 if terms else 26)
        self._terms = [sheet.curve(axes, color=c, lw=0.8, alpha=0.8) for _, c in terms]
        self._training = [sheet.curve(axes, color=colour, lw=1) for _, colour in entries]
        self._validation = [
            sheet.curve(axes, color=c, lw=1.6, dashes=(3, 2))
            if data.phases
            else sheet.curve(axes, color=theme.colour(1), lw=1.6)
            for _, c in entries
        ]
        self._edits = EditMarks(sheet, axes)
        self._now = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))

    def update(self, data: LossData) -> None:
        for loss, training, validation in zip(
            _losses(data), self._training, self._validation, strict=True
        ):
            training.set_data(*loss.training)
            validation.set_data(*loss.validation)
            gaps = np.pad(np.isnan(loss.validation.values), 1, constant_values=True)
            validation.set(marker="o", markevery=(gaps[:-2] & gaps[2:]) | (len(gaps) < 5))
        for line, (_, curve) in zip(self._terms, data.terms, strict=True):
            line.set_data(*curve)
        self._edits.update(data.edits)
        curves = [phase.training for phase in data.phases] or data[:2]
        latest = " / ".join(number(c.values[-1]) for c in curves if len(c.values))
        self._now.set_text(self.sheet.fit(latest, self._room))

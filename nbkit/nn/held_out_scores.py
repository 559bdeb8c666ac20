"""The validation scores that a model carries, which hold only for as long as it is unchanged."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class HeldOutScores:
    """What a validation measured for one model, on data that it was not trained on."""

    step: int
    values: dict[str, float]
    caveats: list[str]
    """A sentence for each thing that the scores leave out."""
    checksum: int
    """Of the model that was scored."""


def checksum(model: Any) -> int:
    """Return a number that changes with a model's weights, its units and its layers' settings."""
    settings = [
        (path, name, value)
        for path, layer, _ in model.walk_layers()
        for name, value in sorted(vars(layer).items())
        if isinstance(value, int | float | str | tuple)
    ]
    total = zlib.crc32(ascii((settings, model.image_encoding)).encode())
    for values in model.state_views().values():
        total = zlib.crc32(np.ascontiguousarray(values).data, total)
    return total


def scores_of(model: Any) -> HeldOutScores | None:
    """Return a model's scores, unless it has none or has changed since they were measured."""
    scores = model.scores_when_validated
    return scores if scores and scores.checksum == checksum(model) else None

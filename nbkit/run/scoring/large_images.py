"""A model's output for a large image or volume, box by box, as if it had been given the whole."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.graph.receptive_field import EVERYWHERE
from nbkit.images.formats.series import within
from nbkit.images.units.statistics import ValueSample, spread
from nbkit.inference import noise_level
from nbkit.inference.predictor import Predictor
from nbkit.inference.tiles.tiling import Box
from nbkit.run.scoring import metrics
from nbkit.run.task import Task

MOST_UNTILED = 2**26
"""A model that must see all of an image at once is given up to so many pixels."""
SAMPLED_BOXES = 64


class LargeImage:
    """One image or volume of some `WholePairs`, with a model. Boxes count the input's pixels."""

    def __init__(self, whole: WholePairs, number: int, predictor: Predictor) -> None:
        self._whole, self._number, self._predictor = whole, number, predictor
        self._shape = shape = whole.shapes[number]
        self._scales = *[1] * (len(shape) - 2), whole.pairs.scale, whole.pairs.scale
        multiples = [field.multiple for field in predictor.field or ()]
        padded = (side + -side % n for side, n in zip(shape, multiples, strict=False))
        fields = predictor.local_fields((*padded, predictor.channels)) if multiples else None
        self._steps = [(side, 1) for side in shape]
        """How far an output pixel looks along each axis, and where a model's input may start."""
        self.boxes = [tuple(slice(0, side) for side in shape)]
        if fields and all(field.halo < EVERYWHERE for field in fields):
            self._steps = [(max(math.ceil(field.halo), 2), field.multiple) for field in fields]
            self.boxes = whole.boxes(number)
        elif math.prod(shape) > MOST_UNTILED:
            raise ValueError(
                f"An image of {'×'.join(map(str, shape))} pixels cannot be scored, as the model's "
                "result depends on all of it at once. Score a part: evaluate(images.region(...))."
            )

    def outcome(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's own output in a box, and its target."""
        x, y, around = self._read(box)
        core = self._scaled(within(box, around))
        return self._output(x)[core], y[core]

    def parts(self, task: Task, least_noise: float) -> Iterator[metrics.Outcome]:
        """Yield each box for scoring. Those that have no labelled pixel are not predicted."""
        limits = self._limits() if task.metric == "psnr" else None
        effect = self._effect(least_noise) if least_noise and self._scales == (1, 1) else None
        margins = [metrics.SSIM_REACH * (task.metric == "psnr")] * len(self._shape)
        for box in self.boxes:
            x, y, around = self._read(box, metrics.SSIM_REACH)
            core = self._scaled(within(box, around))
            if np.isnan(y[core]).all():
                yield metrics.Outcome(x, y[core], y[core])
                continue
            output = self._output(x)
            if effect is not None:
                output = noise_level.moved_back(x, output, effect)
            if x.shape[:-1] != y.shape[:-1]:
                x = metrics.enlarged(x, y)
            ends = zip(core, margins, y.shape, strict=False)
            kept = tuple(slice(max(s.start - m, 0), min(s.stop + m, n)) for s, m, n in ends)
            yield metrics.Outcome(x[kept], output[kept], y[kept], within(core, kept), limits)

    def _read(self, box: Box, margin: int = 0) -> tuple[np.ndarray, np.ndarray, Box]:
        """Return the input and the target of all that a box and a margin depend on, and its box."""
        around = tuple(
            slice(
                max(part.start - margin - halo, 0) // unit * unit,
                min(-(-(part.stop + margin + halo) // unit) * unit, side),
            )
            for part, (halo, unit), side in zip(box, self._steps, self._shape, strict=True)
        )
        return *self._pair(around), around

    def _pair(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        pair = self._whole.part(self._number, box)
        assert pair is not None  # A damaged part of a large image raises.
        return pair

    def _scaled(self, box: Box) -> Box:
        return tuple(slice(s.start * n, s.stop * n) for s, n in zip(box, self._scales, strict=True))

    def _output(self, x: np.ndarray) -> np.ndarray:
        output = self._predictor.image(x)
        if output.shape[:-1] != (sides := tuple(np.multiply(x.shape[:-1], self._scales).tolist())):
            raise ValueError(f"The model's output has shape {output.shape}, its target {sides}.")
        return output

    def _limits(self) -> metrics.Limits:
        low, high, samples = 0.0, 1.0, []
        sampled = spread(len(self.boxes), SAMPLED_BOXES)
        for number, box in enumerate(self.boxes):
            y = self._pair(box)[1]
            low, high = float(np.nanmin(y, initial=low)), float(np.nanmax(y, initial=high))
            samples += [metrics.sample_of(y)] if number in sampled else []
        return metrics.Limits.of(low, high, lambda: ValueSample.joined(samples))

    def _effect(self, least_noise: float) -> np.ndarray:
        shape = 1, *self._shape
        return noise_level.effects(lambda at: [self._pair(at)[0]], shape, least_noise)[0]

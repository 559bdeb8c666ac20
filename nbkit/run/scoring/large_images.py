"""A model's output for a large image or volume, box by box, as if it had been given the whole."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from nbkit.base import heap, interrupts, progress
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.graph.receptive_field import EVERYWHERE
from nbkit.images import chunks
from nbkit.images.boxes import Box, widened, within
from nbkit.images.units.statistics import ValueSample, spread
from nbkit.inference import noise_level
from nbkit.inference.predictor import Predictor
from nbkit.inference.tiles import tiled_model
from nbkit.inference.tiles.tiling import Tile
from nbkit.run.scoring import metrics
from nbkit.run.task import Task

MOST_UNTILED = 2**26
"""A model that must see all of an image at once is given up to so many pixels."""
SAMPLED_BOXES = 64
TILE_BYTES = 2**28
"""Less than for `restore`, as the run is in memory too."""


def _with_progress(tiles: list[Tile]) -> Iterator[Tile]:
    is_hidden = not interrupts.in_foreground()
    with progress.bar(
        len(tiles), desc="Scoring", unit="tile", leave=False, delay=2, disable=is_hidden
    ) as bar:
        for tile in tiles:
            interrupts.check()
            yield tile
            bar.update()


class LargeImage:
    """One image or volume of some `WholePairs`, with a model. Boxes count the input's pixels."""

    def __init__(self, whole: WholePairs, number: int, predictor: Predictor) -> None:
        self._whole, self._number, self._predictor = whole, number, predictor
        self._shape = shape = whole.shapes[number]
        self._scales = *[1] * (len(shape) - 2), whole.pairs.scale, whole.pairs.scale
        if predictor.tile_bytes == tiled_model.TILE_BYTES:
            predictor.tile_bytes = TILE_BYTES
        output = predictor.output_shape((*shape, predictor.channels))
        if output[:-1] != (sides := tuple(map(operator.mul, shape, self._scales))):
            raise ValueError(f"The model's output has shape {output}, but its target {sides}.")
        multiples = [field.multiple for field in predictor.field or ()]
        padded = (side + -side % n for side, n in zip(shape, multiples, strict=False))
        fields = predictor.local_fields((*padded, predictor.channels)) if multiples else None
        self._steps = [(side, n) for side, n in zip(shape, multiples or shape, strict=True)]
        """How far an output pixel looks along each axis, and where a model's input may start."""
        if fields and all(field.halo < EVERYWHERE for field in fields):
            self._steps = [(math.ceil(field.halo), field.multiple) for field in fields]
        elif math.prod(shape) > MOST_UNTILED:
            raise ValueError(
                f"An image of {'×'.join(map(str, shape))} pixels cannot be scored, as the model's "
                "result depends on all of it at once. Score a part: evaluate(images.region(...))."
            )

    def outcome(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's own output in a box, and its target."""
        around = self._widened(box, [halo for halo, _ in self._steps])
        (x, y), core = self._pair(around), self._scaled(within(box, around))
        return self._predictor.image(x)[core], y[core]

    def parts(self, task: Task, least_noise: float) -> Iterator[metrics.Outcome]:
        """Yield each of the model's tiles for scoring. Those without a label are not predicted."""
        has_ssim = task.metric == "psnr"
        limits, margin = self._limits() if has_ssim else None, metrics.SSIM_REACH * has_ssim
        effect = self._effect(least_noise) if least_noise and self._scales == (1, 1) else None
        tiles = self._predictor.tiles((*self._shape, self._predictor.channels))
        for tile in _with_progress(tiles):
            around = self._widened(tile.read, [margin] * len(self._shape)) if margin else tile.read
            (x, y), core = self._pair(around), within(tile.put, self._scaled(around))
            if np.isnan(y[core]).all():
                yield metrics.Outcome(x, y[core], y[core])
                continue
            kept = widened(core, margin, y.shape[:-1])
            if margin:
                mirrored = (-n % unit for n, (_, unit) in zip(x.shape, self._steps, strict=False))
                tile = Tile(around, tuple(mirrored), kept, tile.put)
            output = self._predictor.tile_output(x, tile)
            x = (x if x.shape[:-1] == y.shape[:-1] else metrics.enlarged(x, y))[kept]
            if effect is not None:
                output = noise_level.moved_back(x, output, effect)
            yield metrics.Outcome(x, output, y[kept], within(core, kept), limits)

    def _widened(self, box: Box, margins: Sequence[int]) -> Box:
        """Return a box with margins, at places where the model treats it as it does the whole."""
        return tuple(
            slice(
                max(part.start - margin, 0) // unit * unit,
                min(-(-(part.stop + margin) // unit) * unit, side),
            )
            for part, margin, (_, unit), side in zip(
                box, margins, self._steps, self._shape, strict=True
            )
        )

    def _pair(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        pair = self._whole.part(self._number, box)
        if len(self._shape) == 3:  # A volume's tile takes much memory, and long beside its reading.
            chunks.decoded.clear()
            heap.release_freed()
        assert pair is not None  # A damaged part of a large image raises.
        return pair

    def _scaled(self, box: Box) -> Box:
        return tuple(slice(s.start * n, s.stop * n) for s, n in zip(box, self._scales, strict=True))

    def _limits(self) -> metrics.Limits:
        low, high, samples = 0.0, 1.0, []
        sampled = spread(len(boxes := self._whole.boxes(self._number)), SAMPLED_BOXES)
        for number, box in enumerate(boxes):
            y = self._pair(box)[1]
            low, high = float(np.nanmin(y, initial=low)), float(np.nanmax(y, initial=high))
            samples += [metrics.sample_of(y)] if number in sampled else []
        return metrics.Limits.of(low, high, lambda: ValueSample.joined(samples))

    def _effect(self, least_noise: float) -> np.ndarray:
        shape = 1, *self._shape
        return noise_level.effects(lambda at: [self._pair(at)[0]], shape, least_noise)[0]

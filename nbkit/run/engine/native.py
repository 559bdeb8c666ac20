"""The engine for nbkit's own layers: one compiled plan computes a whole step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.backend import Buffer, Device, Plan, Shape
from nbkit.base import random
from nbkit.inference.predictor import GraphPredictor, Scored, Scorer
from nbkit.nn import Parameter
from nbkit.nn.objective import OwnRows, PhaseBuffers, objective_of
from nbkit.run.engine.engine import Engine
from nbkit.run.engine.overrides import Overrides
from nbkit.run.recipe import Recipe


class NativeEngine(Engine):
    def __init__(self, recipe: Recipe, device: Device) -> None:
        super().__init__(recipe, device)
        self.predictor = GraphPredictor(self._model, device)
        self._scorers: dict[tuple[tuple[Shape, ...], bool], Scorer] = {}
        self._trace()
        self._has_statistics = any(phase.statistics for phase in self._objective.phases.values())

    def _trace(self) -> None:
        """Compile a step that reads the changed loss weights, so that new values cost nothing."""
        self.before_tracing(True)
        self._loss_weights = {
            name: Buffer.of(self._device.zeros(1)) for name in self.overrides.loss_weights
        }
        held = self.overrides.held_layers(self._recipe)
        self._objective = objective_of(
            self._model, self._recipe.loss, self.data, weights=self._loss_weights, held=held
        )
        self._needs_key = self._objective.trace.is_random
        self._program = self._record()

    def _follow_overrides(self, earlier: Overrides, is_resized: bool) -> None:
        weights = self.overrides.loss_weights
        holds_others = self._has_statistics and self.overrides.held != earlier.held
        if is_resized or holds_others or weights.keys() != earlier.loss_weights.keys():
            self._trace()
        for name, buffer in self._loss_weights.items():
            self._device.upload(buffer.array, np.array([weights[name]], np.float32))

    def score(self, arrays: Sequence[np.ndarray], seed: int) -> Scored:
        if (kind := Scorer.kind_of(arrays)) not in self._scorers:
            self.before_tracing(False)
            loss, layout = self._recipe.loss, self.data.layout
            self._scorers[kind] = Scorer(self._model, loss, layout, *kind, (), self._device)
        return self._scorers[kind](arrays, random.step_key(seed, 0))

    def _record_gradients(
        self, plan: Plan, phase: PhaseBuffers, trained: list[Parameter], part: OwnRows | None = None
    ) -> dict[Parameter, Buffer]:
        batches = [list(map(Buffer.of, batch.arrays)) for batch in self.batches]
        return self._objective.record(plan, phase, batches, trained, part)

"""The engine for nbkit's own layers: one compiled plan computes a whole step."""

from __future__ import annotations

from nbkit.backend import Buffer, Device, Plan
from nbkit.nn import Parameter
from nbkit.nn.inference.predictor import GraphPredictor
from nbkit.nn.objective import Step, objective_of
from nbkit.run.engine.planned import PlannedEngine
from nbkit.run.recipe import Recipe


class NativeEngine(PlannedEngine):
    def __init__(self, recipe: Recipe, device: Device, rows: range | None = None) -> None:
        super().__init__(recipe, device, rows)
        self._objective = objective_of(self._model, recipe.loss, recipe.data)
        self._needs_key = self._objective.graph.trace.is_random
        self.predictor = GraphPredictor(self._model, device)
        self._program = self._record()

    def _record_gradients(
        self, plan: Plan, step: Step, trained: list[Parameter]
    ) -> dict[Parameter, Buffer]:
        return self._objective.record(plan, step, trained)

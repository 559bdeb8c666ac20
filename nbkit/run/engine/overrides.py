"""What a run's edits have changed about its loss, its data and its running statistics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nbkit.batches import Batches
from nbkit.images.strokes import Labelling
from nbkit.optim.multi import parameters_by_group
from nbkit.run.exclusions import without_held_out
from nbkit.run.recipe import Recipe


@dataclass(frozen=True)
class Overrides:
    """The differences from the recipe. Validation uses only `unscored`, and training the rest."""

    loss_weights: Mapping[str, float] = field(default_factory=dict)
    data_settings: Mapping[str, Any] = field(default_factory=dict)
    excluded: frozenset[str] = frozenset()
    unscored: frozenset[str] = frozenset()
    """The excluded held-out images, by their full names."""
    offset: int = 0
    """Batch n starts at sample `offset + n * batch_size`, so a new size repeats no sample."""
    held: frozenset[str] = frozenset()
    """The groups that are frozen with their running statistics."""
    labels: tuple[Labelling, ...] = ()
    """Those in force, oldest first."""
    undone: tuple[Labelling, ...] = ()
    """Those that can be redone. The last was undone last."""
    labelled_at: int | None = None
    """The step at which the `labels` that are trained on last changed."""

    @property
    def all_excluded(self) -> frozenset[str]:
        return self.excluded | self.unscored

    def scored(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the held-out data that is scored."""
        return without_held_out(recipe, self.unscored)

    def has_data_of(self, other: Overrides) -> bool:
        rest = {name: getattr(other, name) for name in ("loss_weights", "held", "unscored")}
        return replace(self, **rest) == other

    def held_layers(self, recipe: Recipe) -> frozenset[str]:
        """Return the paths of the layers whose running statistics must not move.

        A layer with no trained parameter goes with the innermost container that has some.
        """
        if not self.held:
            return frozenset()
        groups = parameters_by_group(recipe.optimizer, recipe.model)
        held = {parameter for group in self.held for parameter in groups[group]}
        paths: dict[str, bool] = {}
        for path, layer, _ in recipe.model.walk_layers():
            if inside := set(layer.all_trained_params()):
                paths[path] = inside <= held
            else:
                parents = (path.rsplit(".", n)[0] for n in range(1, path.count(".") + 1))
                paths[path] = paths[next((p for p in parents if p in paths), "")]
        return frozenset(path for path, is_held in paths.items() if is_held)

    def data(self, recipe: Recipe) -> Batches:
        """Return the data that the run trains on."""
        if self.has_data_of(Overrides()):
            return recipe.data
        data = recipe.data.with_overrides(self.data_settings, self.excluded, self.offset)
        by_batch = [each._replace(step=each.step * recipe.accumulate) for each in self.labels]
        return data.with_labels(by_batch) if by_batch else data

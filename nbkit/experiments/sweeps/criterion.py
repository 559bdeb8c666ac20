"""What ranks a sweep's trials, so that their scores measure the same thing."""

from __future__ import annotations

from nbkit.base import code
from nbkit.base.arguments import types_in
from nbkit.base.outside_values import OutsideValues
from nbkit.batches.held_out import HeldOut
from nbkit.run import Run, view_of
from nbkit.run.control.callbacks import higher_is_better
from nbkit.run.monitor import Monitor
from nbkit.run.own_code import probe
from nbkit.run.recipe import Recipe
from nbkit.run.scores import Scores
from nbkit.run.scoring.validator import validation_scores

_OF_THE_TASK = "noise", "noise_power", "scale", "normalize"
"""The settings of the training data that held-out images get too, and that change their scores."""


def _loss_of(recipe: Recipe) -> object:
    """Return all that is known to define a run's loss: its terms, their code and its constants."""
    own = [kind for kind in types_in(recipe.loss) if not code.is_ours(kind)]
    read, variables = OutsideValues(own).used()[1], probe.constants_of(recipe).variables
    constants = {name: variables[name] for name in read.keys() & variables}
    compiled = [getattr(kind, "__code__", None) for kind in own]
    return repr(recipe.loss.config()), recipe.task.weights, compiled, constants


class Criterion:
    """The history's key that ranks the trials. Unless the user gave one, their recipes decide."""

    def __init__(self, metric: str | None, mode: str | None) -> None:
        self.key = metric
        self.higher_is_better = higher_is_better("loss" if metric is None else metric, mode)
        self._metric, self._mode = metric, mode
        self._is_chosen = metric is not None or mode is not None
        self._monitors: set[Monitor] = set()
        self._first: dict[str, object] = {}
        self._differing: set[str] = set()
        """Which of "loss", "crop size" and the task's settings are not the first trial's in all."""
        self._shared_keys: set[str] | None = None
        self._batch_size, self._has_phases = 1, False

    def add(self, recipe: Recipe) -> None:
        """Take one more trial into account. Losses that differ give way to the task's own score."""
        has_images = (recipe.validation or recipe.data).image_set is not None
        given = recipe.data.constructor_arguments() if has_images else {}
        parts = {"loss": _loss_of(recipe), "crop size": given.get("size")}
        parts |= {name: given.get(name) for name in _OF_THE_TASK}
        is_first, self._first = not self._first, self._first or parts
        self._differing = self._differing.union(n for n in parts if parts[n] != self._first[n])
        self._batch_size = max(self._batch_size, recipe.data.batch_size)

        keys = set(recipe.validation_keys())
        self._shared_keys = keys if self._shared_keys is None else keys & self._shared_keys
        self._monitors.add(recipe.monitor)
        self._has_phases |= recipe.task.has_phases
        if is_first:
            self.key = self._metric or ("loss" if recipe.validation is None else recipe.monitor.key)
            self.higher_is_better = higher_is_better(self.key, self._mode, recipe)
            self._is_chosen |= recipe.monitor != Monitor()
        own = f"validation/{recipe.task.metric}"
        if not self._is_chosen and "loss" in self._differing and own in self._shared_keys:
            self.key, self.higher_is_better = own, higher_is_better(own, None)

    def _unlike(self) -> list[str]:
        """Return what differs between the trials that the score itself depends on."""
        names = ["loss"] * (self.key in ("loss", "validation/loss")) + list(_OF_THE_TASK)
        return [name for name in names if name in self._differing]

    @property
    def caveats(self) -> list[str]:
        """A few words on each way in which the trials' scores measure different things."""
        names = [*self._unlike(), *self._differing & {"crop size"}]
        return [f"with its own {name}" for name in names]

    def check_comparable(self) -> None:
        """Raise if the default ranking would only tell which trial had the easiest task."""
        if self._metric is None and len(self._monitors) > 1:
            raise ValueError(
                "The trials have different values of monitor=, so none can be called best. Say "
                "what ranks them with metric=."
            )
        if self._has_phases and not self._is_chosen and self.key in ("loss", "validation/loss"):
            raise ValueError(
                f"The trials' {self.key} is the sum over phases that may be opposed, as in a GAN, "
                "so none can be called best. Say what ranks them with metric=, such as a score "
                f"that a callback logs, or metric={self.key!r} if the sum does."
            )
        if not self._is_chosen and (unlike := self._unlike()):
            raise ValueError(
                f"Each trial's {self.key} is measured with its own {' and '.join(unlike)}, so none "
                "can be called best. Say what ranks them with metric=, such as 'validation/<name>' "
                "for one of the runs' own metrics=."
            )

    def on_common_windows(self, run: Run) -> Scores:
        """Validate a run on the windows that the largest batch size gets, if its own are others."""
        view, most = view_of(run), self._batch_size
        recipe, samples = view.scored, view.recipe.validation_samples
        if recipe.validation is None or not (self.key or "").startswith("validation/"):
            return Scores()
        own, common = (
            HeldOut(recipe.validation, n, samples) for n in (recipe.data.batch_size, most)
        )
        if own.row_count == common.row_count:
            return Scores()
        return validation_scores(recipe, view.model(), common, view.device)

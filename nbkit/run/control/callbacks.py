"""Functions that the loop calls between steps. What they change becomes edits, like a person's."""

from __future__ import annotations

import copy
import hashlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbkit.base import checks, files
from nbkit.optim import Optimizer
from nbkit.optim.assignment import read_only_copies
from nbkit.run.engine.engine import Engine
from nbkit.run.monitor import known_mode
from nbkit.run.recipe import Recipe
from nbkit.run.scoring.objects import tuned_model
from nbkit.run.state.edits import EarlyStop, Edit, SetArguments, SetData, SetLoss
from nbkit.run.state.extension import Extend
from nbkit.run.state.history import comparable
from nbkit.run.state.journal import Journal
from nbkit.run.state.logged_images import LoggedImage, checked_pixels, with_image

if TYPE_CHECKING:
    from nbkit.run.io.event_files import EventFiles

MONITORED = "monitor"
"""Stands for the key that a run monitors."""
_RISING = re.compile(
    r"(psnr|ssim|accuracy|(?<![a-z])(m?iou|acc|dice|f1|auc|precision|recall|r2))([_ ]?score)?$",
    re.IGNORECASE,
)
"""The ends of the names of scores for which higher is better."""


class _Parts(NamedTuple):
    journal: Journal
    engine: Engine
    edit: Callable[[Edit], None]


class Moment:
    """What a callback is given: the run at `step`, and the means to change it from there.

    Example:
        >>> report = nk.every(5, lambda moment: print(moment.step))
        >>> nk.Run(model, data, nk.Adam(), callbacks=[report]).fit(steps=5)
        5
    """

    def __init__(self, journal: Journal, engine: Engine, edit: Callable[[Edit], None]) -> None:
        self.step = journal.step
        self.epoch = self.step / journal.recipe.steps_per_epoch
        self.history = journal.log.until(self.step)
        self.edits = journal.edits
        self.validate_every = journal.recipe.validate_every
        self._parts: _Parts | None = _Parts(journal, engine, edit)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_parts" and "_parts" in vars(self):
            raise AttributeError(
                f"Assigning to moment.{name} would have no effect. Use moment.set, set_loss, "
                "set_data, log, log_image or stop."
            )
        super().__setattr__(name, value)

    @property
    def _live(self) -> _Parts:
        if self._parts is None:
            raise RuntimeError("This moment has passed. Use it inside the callback only.")
        return self._parts

    @property
    def model(self) -> Any:
        """A copy of the model at this step, as `Run.model`. Nothing done to it affects training."""
        recipe, engine = self._live.journal.recipe, self._live.engine
        return self._model_with(engine.get_weights(recipe.ema is None))

    @property
    def ema_model(self) -> Any:
        """As `model`, with the moving average of the weights. It is None without `ema`."""
        recipe, engine = self._live.journal.recipe, self._live.engine
        if recipe.ema is None:
            return None
        return self._model_with(engine.get_weights(averaged=True))

    def _model_with(self, weights: dict[str, np.ndarray]) -> Any:
        recipe, engine = self._live.journal.recipe, self._live.engine
        return tuned_model(engine.overrides.scored(recipe), weights, engine.device).for_user()

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Read-only copies of each group's optimizer."""
        return read_only_copies(self._live.engine.optimizers)

    def log(self, key: str, value: float) -> None:
        """Add a value to the run's history, at this step.

        Args:
            key: A name of your own.
            value: A number.

        Example:
            >>> callback = nk.every(5, lambda moment: moment.log("epoch", moment.epoch))
        """
        taken = ("loss", "step", "validation", "rescored", "learning_rate", "gradient_norm")
        if not isinstance(key, str) or not key or key.partition("/")[0] in taken:
            raise ValueError(f"log cannot use the key {key!r}. Give it a name of your own.")
        self._live.journal.log.add(key, self.step, float(value))

    def log_image(self, name: str, image: Any) -> None:
        """Keep an image or a batch of them, with this step, for `Run.images` and the dashboard.

        A run keeps up to 500 of these, in 64 MiB. Beyond that, each name's are thinned out evenly.

        Args:
            name: The series to add to, once in a step.
            image: A NumPy array with the channels last, or a PyTorch tensor with the channels
                first. It has 1 to 3 channels or, as (height, width), no axis for them. Volumes come
                as a batch, of five axes.

        Example:
            >>> x = np.zeros((4, 16, 16, 3), np.float32)
            >>> show = nk.every(5, lambda moment: moment.log_image("output", moment.model(x)))
            >>> run = nk.Run(model, data, nk.Adam(), callbacks=[show])
            >>> run.fit(steps=10)
            >>> [(step, array.shape) for step, array in run.images["output"]]
            [(5, (4, 16, 16, 3)), (10, (4, 16, 16, 3))]
        """
        if not isinstance(name, str) or not name:
            raise TypeError("log_image takes a name first, as in log_image('samples', image).")
        log = self._live.journal.log
        log.images = with_image(log.images, LoggedImage(name, self.step, checked_pixels(image)))

    def set(self, group: str | None = None, **arguments: Any) -> None:
        """Change optimizer arguments from the next step on, as `Run.set` does.

        Args:
            group: One of the optimizer's groups. It may be left out if there is only one.
            **arguments: The optimizer's new arguments.

        Example:
            >>> callback = nk.every(100, lambda moment: moment.set(rate_scale=100 / moment.step))
        """
        self._live.edit(SetArguments(arguments, group=group))

    def set_loss(self, /, **weights: float) -> None:
        """Change the weights of the loss's terms from the next step on, as `Run.set_loss` does.

        Args:
            **weights: New weights, by the terms' names.

        Example:
            >>> warm_up = nk.every(10, lambda moment: moment.set_loss(kl=min(moment.epoch, 1)))
        """
        self._live.edit(SetLoss(weights))

    def set_data(self, **settings: Any) -> None:
        """Change how batches are made from the next step on, as `Run.set_data` does.

        Args:
            **settings: Any of `noise`, `augment` and `batch_size`.

        Example:
            >>> callback = nk.every(100, lambda moment: moment.set_data(noise=0.2 / moment.epoch))
        """
        self._live.edit(SetData(settings))

    def stop(self) -> None:
        """End training here, as if this step were the target.

        Example:
            >>> run = nk.Run(model, data, nk.Adam(), callbacks=[nk.every(5, lambda m: m.stop())])
            >>> run.fit(steps=100)
            >>> run.steps_done
            5
        """
        self._live.edit(EarlyStop())


@dataclass(frozen=True)
class Callback:
    function: Callable[[Moment], object]
    every: int | None
    """Steps, or None for after each regular validation."""
    needs: str | None = None
    """The key of the history that the callback reads."""

    def call(self, moment: Moment) -> None:
        try:
            self.function(moment)
        finally:
            moment._parts = None

    def for_run(self, label: str, directory: Path | None) -> Callback:
        """Return the callback as one run has it. Its forks call this again."""
        return self


class TensorBoard(Callback):
    """A callback that writes a run's history, images and edits for TensorBoard.

    A rewind takes back the steps that it undoes, and is listed among the edits. The first run to
    use a folder writes into it. Any other, such as a fork, gets a subfolder with its name.

    Args:
        folder: What you give TensorBoard as `--logdir`. A run on a worker writes to that machine.

    Example:
        >>> run = nk.Run(model, data, nk.Adam(), callbacks=[nk.TensorBoard("logs")])
        >>> run.fit(steps=10)
        >>> len(list(Path("logs").glob("events.out.tfevents.*")))
        1
    """

    def __init__(self, folder: files.PathLike) -> None:
        checks.installed("tensorboard", "TensorBoard")
        super().__init__(_nothing, None)  # The loop itself writes, also when it is halted.
        self._folder = files.as_path("TensorBoard: folder", folder).resolve()
        if self._folder.is_file():
            raise NotADirectoryError(f"TensorBoard takes a folder, but {self._folder} is a file.")
        self._label = self._key = ""

    def for_run(self, label: str, directory: Path | None) -> Callback:
        own = copy.copy(self)
        # A run that goes on from its directory is the same run.
        identity = secrets.token_bytes() if directory is None else bytes(directory)
        own._label, own._key = label, hashlib.sha256(identity).hexdigest()[:16]
        return own

    def _event_files(self) -> EventFiles:
        from nbkit.run.io.event_files import EventFiles  # It loads TensorBoard and matplotlib.

        return EventFiles(self._folder, self._label, self._key)

    def __repr__(self) -> str:
        return f"TensorBoard({str(self._folder)!r})"


def _nothing(moment: Moment) -> None:
    pass


def every(n: int, function: Callable[[Moment], object]) -> Callback:
    """Return a callback that calls a function at regular steps, on the training thread.

    The call comes after any validation at that step.

    Args:
        n: The number of steps between calls.
        function: Takes a moment, which has `step`, `epoch`, `history`, `edits`, `model`,
            `ema_model` and `optimizers` to read, and the methods `log`, `log_image`, `set`,
            `set_loss`, `set_data` and `stop`.

    Example:
        >>> log_epoch = nk.every(5, lambda moment: moment.log("epoch", moment.epoch))
        >>> run = nk.Run(model, data, nk.Adam(1e-3), callbacks=[log_epoch])
        >>> run.fit(10)
        >>> run.history.steps("epoch").tolist()
        [5, 10]
    """
    if not callable(function):
        raise TypeError(f"every takes a number of steps and then a function, not {function!r}.")
    return Callback(function, checks.integer("every: n", n, at_least=1))


def higher_is_better(metric: str, mode: str | None, recipe: Recipe | None = None) -> bool:
    """Go by `mode`, or else by what the recipe knows of the metric, or else by its name."""
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a key such as 'validation/loss', but got {metric!r}.")
    if mode is None and recipe is not None:
        is_monitored = metric == recipe.monitor.key
        mode = recipe.monitor.mode if is_monitored else known_mode(metric, recipe.metrics)
    if mode is None and metric.startswith("validation/loss/") and _RISING.search(metric):
        raise ValueError(f"{metric} may be a loss or a score. Pass mode='min' or mode='max'.")
    if mode is None:
        return _RISING.search(metric) is not None and "loss" not in metric.lower()
    return checks.choice("mode", mode, ["min", "max"]) == "max"


@dataclass(frozen=True)
class _Plateau:
    """Detects a plateau from the history alone, so that rewinding and loading cannot confuse it."""

    metric: str | None
    """None for the one that the run monitors."""
    patience: int
    threshold: float
    mode: str | None

    @classmethod
    def checked(cls, metric: Any, patience: int, threshold: float, mode: str | None) -> _Plateau:
        higher_is_better("loss" if metric is None else metric, mode)
        return cls(
            metric,
            checks.integer("patience", patience, at_least=1),
            checks.number("threshold", threshold, at_least=0, below=1),
            mode,
        )

    def reached(self, moment: Moment, since: int) -> bool:
        """Return whether the last `patience` validations, all after `since`, brought no gain."""
        recipe = moment._live.journal.recipe
        metric = self.metric or recipe.monitor.key
        steps, values = comparable(moment.history, metric)
        regular = steps % moment.validate_every == 0
        values = values[regular] * (-1 if higher_is_better(metric, self.mode, recipe) else 1)
        if len(values) <= self.patience or steps[regular][-self.patience] <= since:
            return False
        if np.isnan(values[: -self.patience]).all():  # The score cannot be given.
            return False
        best = np.nanmin(values[: -self.patience])
        return not (values[-self.patience :] < best - self.threshold * abs(best)).any()


def reduce_on_plateau(
    metric: str | None = None,
    *,
    factor: float = 0.5,
    patience: int = 5,
    threshold: float = 1e-3,
    mode: str | None = None,
) -> Callback:
    """Return a callback that lowers the learning rate when a metric stops improving.

    Args:
        metric: A key that validation adds to the history. By default the run's `monitor`.
        factor: What every group's `rate_scale` is multiplied by.
        patience: How many validations in a row must bring no gain.
        threshold: A gain beats the best value so far by this share of it.
        mode: "min" or "max". By default "max" for such names as PSNR, SSIM, accuracy and Dice.

    Example:
        >>> halve = nk.reduce_on_plateau("validation/psnr", patience=3)
        >>> run = nk.Run(model, data, nk.Adam(1e-3), validation=images, callbacks=[halve])
    """
    plateau = _Plateau.checked(metric, patience, threshold, mode)
    factor = checks.number("factor", factor, above=0, below=1)

    def reduce(moment: Moment) -> None:
        changes = (edit.step for edit in moment.edits if "rate_scale" in edit.arguments)
        if plateau.reached(moment, max(changes, default=-1)):
            for group, optimizer in moment.optimizers.items():
                moment.set(group, rate_scale=optimizer.rate_scale * factor)

    return Callback(reduce, None, metric or MONITORED)


def early_stopping(
    metric: str | None = None,
    *,
    patience: int = 10,
    threshold: float = 1e-3,
    mode: str | None = None,
) -> Callback:
    """Return a callback that ends training when a metric stops improving.

    Args:
        metric: A key that validation adds to the history. By default the run's `monitor`.
        patience: How many validations in a row must bring no gain.
        threshold: A gain beats the best value so far by this share of it.
        mode: "min" or "max". By default "max" for such names as PSNR, SSIM, accuracy and Dice.

    Example:
        >>> stop = nk.early_stopping(patience=2)
        >>> run = nk.Run(model, data, nk.SGD(1e-9), validation=images, callbacks=[stop])
        >>> run.fit(10_000)
        >>> run.steps_done
        200
    """
    plateau = _Plateau.checked(metric, patience, threshold, mode)

    def stop(moment: Moment) -> None:
        stops = (edit.step for edit in moment.edits if isinstance(edit, EarlyStop | Extend))
        if plateau.reached(moment, max(stops, default=-1)):
            moment.stop()

    return Callback(stop, None, metric or MONITORED)


def checked_callbacks(given: Any, recipe: Recipe) -> tuple[Callback, ...]:
    validation_keys = recipe.validation_keys()
    listed = [given] if isinstance(given, Callback) or callable(given) else given
    callbacks = checks.sequence("callbacks", listed, "[nk.every(100, function)]")
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks holds {callback!r}. Wrap a function as nk.every(n, function)."
            )
        if (key := recipe.monitor.key if callback.needs == MONITORED else callback.needs) is None:
            continue
        if not validation_keys:
            raise ValueError(f"A callback watches {key!r}: give the run validation=.")
        if key not in validation_keys:
            raise ValueError(
                f"A callback watches {key!r}, which this run never logs. Choose from "
                f"{', '.join(map(repr, validation_keys))}, or add it with metrics=."
            )
    return callbacks

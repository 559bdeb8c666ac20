"""A user's handle on training."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from nbkit.backend import Device
from nbkit.base import checks, files
from nbkit.base.interrupts import uninterrupted
from nbkit.batches import GPULoader
from nbkit.batches.as_batches import as_batches
from nbkit.inference.restore import Restored
from nbkit.nn import Loss
from nbkit.nn.losses.training_step import DEFAULT_LOSS, loss_or_step
from nbkit.optim import MultiOptimizer, Optimizer
from nbkit.optim.assignment import read_only_copies
from nbkit.run.control import commands, label_keeper, registry, replay
from nbkit.run.control.callbacks import Callback
from nbkit.run.control.placement import RunSpec, place
from nbkit.run.control.rate_search import RateSearch
from nbkit.run.control.startup import Startup
from nbkit.run.control.view import RunView
from nbkit.run.engine.profile import Profile
from nbkit.run.io import branch_files, checkpoint, loading, script, weights_file
from nbkit.run.io.autosave import Autosave
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe
from nbkit.run.scoring import hardest
from nbkit.run.scoring.evaluation import evaluate_held_out
from nbkit.run.state import edits, label_edits
from nbkit.run.state.edits import Edit
from nbkit.run.state.history import History, images_in
from nbkit.run.state.logged_images import by_name
from nbkit.run.state.record import Best


class Run:
    """Trains a model in the background, and logs every change so that training can be repeated.

    The run works on copies of its arguments. Every method may be called from any thread, and
    returns once it has taken effect. An interrupt is safe at any instant; a second one returns at
    once, and the call ends in the background. Warnings from the background show in the dashboard,
    and come out of `wait` and `fit`.

    Args:
        model: nbkit's layers, or a `torch.nn.Module`. Layers that have weights keep them, and the
            others get them from `seed`.
        data: `Crops`, `Arrays`, or a map-style PyTorch `Dataset` or a `DataLoader` of one. A
            sample is `x`, `(x, y)`, or tuples and dicts of arrays.
        optimizer: An optimizer, or a dict of optimizers by layer name or class.
        loss: A name such as "mse" or "l1", a function of (output, target), a `Loss`, or a dict of
            those with their weights.
        training_step: In place of `loss`, a function of (model, batch) that returns the loss, or a
            dict of its terms. A dict of such functions, one for each of the optimizer's groups,
            runs in its order in every step, each followed by the update of its group alone.
        accumulate: The number of batches whose mean gradient makes one step.
        gradient_clip_norm: The largest norm of all the gradients that one update uses, whichever
            groups they belong to. An optimizer's own `gradient_clip_norm` is for its group alone.
        batch_size: The number of samples in a batch, for a `Dataset`.
        validation: Held-out images, which get the training task, `Arrays`, a `Dataset` or a
            `DataLoader`.
        validate_every: The number of steps between validations. By default 100, or for a large set
            enough that validating is at most a tenth of the work.
        validation_samples: Score a fixed random subset of so many held-out samples or images, and
            not all of them.
        metrics: What validation also measures, by name: "auc", "f1", an object with `update`,
            `compute` and `reset` as in torchmetrics, or a function of one (output, target).
        monitor: The key that `best`, the callbacks and sweeps go by, such as "validation/auc". By
            default the validation loss. For a metric of your own, `(key, "max")` or `(key, "min")`.
        callbacks: Results of `every`, `reduce_on_plateau`, `early_stopping` and `TensorBoard`.
        ema: The decay, such as 0.999, of a moving average of the weights. Validation and
            predictions then use that average, which is `ema_model`.
        precision: "fp32", or "bf16" for training steps whose activations and products are bfloat16.
            Weights, validation and predictions stay float32. For a PyTorch module it is autocast.
        device: "auto", "cuda", "cuda:1", "cpu" or "reference".
        seed: Decides the starting weights, the batches and dropout.
        name: A label. A new run stops an earlier one of the same name.
        directory: A folder in which the run saves itself, and from which it goes on.
        on: A worker session to train in, or a list of sessions that share each batch.

    Example:
        >>> images = nk.sample_images()
        >>> model = nk.Sequential(nk.Conv(8, 3), nk.ReLU(), nk.Conv(3, 3))
        >>> run = nk.Run(model, nk.Crops(images, 16, 4, noise=0.1), nk.Adam(1e-3))
        >>> run.fit(steps=50)
        >>> run
        <Run: idle at step 50>
    """

    name: str | None
    directory: Path | None

    def __init__(
        self,
        model: Any,
        data: Any,
        optimizer: Optimizer | MultiOptimizer | Mapping[str, Any],
        *,
        loss: str | Loss | Callable[..., Any] | Mapping[Any, float] = DEFAULT_LOSS,
        training_step: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        accumulate: int = 1,
        gradient_clip_norm: float | None = None,
        batch_size: int | None = None,
        validation: Any = None,
        validate_every: int | None = None,
        validation_samples: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        monitor: str | tuple[str, str] | None = None,
        callbacks: Iterable[Callback] = (),
        ema: float | None = None,
        precision: str = "fp32",
        device: str | Device = "auto",
        seed: int = 0,
        name: str | None = None,
        directory: files.PathLike | None = None,
        on: Any = None,
        **unknown: Any,
    ) -> None:
        checks.no_other_arguments(Run.__init__, unknown)
        placement, data = place(device, on), as_batches(data, batch_size)
        chosen = loss_or_step(loss, training_step)
        recipe = Recipe.checked(model, data, optimizer, chosen, validation, seed)
        recipe = recipe.with_options(validate_every, validation_samples, metrics, ema, precision)
        recipe = recipe.with_accumulate(accumulate).with_updates(gradient_clip_norm)
        spec = RunSpec(recipe.with_monitor(monitor), placement).changed(
            callbacks=callbacks, name=name, directory=directory
        )
        self._start_up(Startup.new(spec))

    @uninterrupted
    def _start_up(self, startup: Startup) -> None:
        vars(self).update(name=startup.spec.name, directory=startup.spec.directory)
        self._branches: dict[int, Run] = {}
        self._steering = startup.carry_out(self)
        self._view = self._steering.view
        self._view.show_notes()

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse what would change nothing. A subclass may keep attributes of its own."""
        if name == "name" and "_view" in vars(self):
            self._view.rename(value)
        elif type(self) is Run and not name.startswith("_"):
            arguments = inspect.signature(Run).parameters
            raise AttributeError(self._steering.instead_of_assigning(name, arguments))
        super().__setattr__(name, value)

    # Reading.

    @property
    def state(self) -> str:
        """One of "idle", "running", "paused", "diverged" and "failed".

        A run that is painted on may also be "waiting" for its first label, or "resting" once it
        has learnt them all.
        """
        return self._view.status.state

    @property
    def steps_done(self) -> int:
        """The number of steps taken so far."""
        return self._view.status.steps_done

    @property
    def epoch(self) -> float:
        """The steps taken so far, in epochs."""
        return self._view.status.epoch

    @property
    def device(self) -> str:
        """The name of the device that the run trains on, which with `on` is a worker's."""
        return self._view.status.device_name

    @property
    def history(self) -> History:
        """The losses, rates and metrics so far, as arrays by key."""
        return self._view.snapshot()[1]

    @property
    def images(self) -> dict[str, list[tuple[int, np.ndarray]]]:
        """What callbacks gave `log_image`: by name, a list of (step, array), the channels last."""
        return by_name(images_in(self.history))

    @property
    def edits(self) -> list[Edit]:
        """Every change so far, with the step from which it holds."""
        return copy.deepcopy(list(self._view.status.edits))

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Read-only copies of each group's optimizer, as it is now. Change the run's with `set`."""
        return read_only_copies(self._view.status.optimizers)

    @property
    def loader(self) -> GPULoader:
        """The ring of buffers that feeds the run."""
        return self._view.driver.loader

    @property
    def model(self) -> Any:
        """A copy of the model at the present step, safe to use while training goes on.

        A `torch.nn.Module` is on the CPU, and in evaluation mode. With `ema` these are the trained
        weights, while `predict` and the run's exports use `ema_model`. A `TorchOptimizer` with an
        evaluation mode gives the weights of that mode.
        """
        return self._view.users_model(averaged=self._view.recipe.ema is None)

    @property
    def ema_model(self) -> Any:
        """As `model`, with the moving average of the weights. It is None without `ema`.

        After n steps the decay is `min(ema, (1 + n) / (10 + n))`, so that a short run is not held
        back by its random start. Running statistics are the trained model's, and training never
        reads the average.
        """
        return None if self._view.recipe.ema is None else self._view.users_model(averaged=True)

    @property
    def excluded(self) -> list[str]:
        """The names of the images that `exclude` has taken out of training or of the scores."""
        return sorted(self._view.overrides.all_excluded)

    @property
    def classes(self) -> list[str]:
        """The classes' names, in the order of the model's outputs, if the data has named any."""
        return list(self._view.recipe.task.class_names)

    @property
    def best(self) -> Best | None:
        """The `step`, `metrics` and `model` of the best validation so far, going by `monitor`."""
        code_check.warn_about_copy(self._view.recipe)
        return self._view.call(commands.GetBest())

    @property
    def branches(self) -> list[Run]:
        """The runs that rewinds have left behind, oldest first. A `directory` keeps ten."""
        indices = range(len(self._view.status.abandoned))
        for index in indices:
            if index not in self._branches:
                self._branches.setdefault(index, made_from(Startup.branch(self._view, index)))
        return [self._branches[index] for index in indices]

    # Starting and halting.

    def start(
        self,
        steps: int | None = None,
        epochs: float | None = None,
        *,
        until_epoch: float | None = None,
        **unknown: Any,
    ) -> None:
        """Start training in the background, and return at once.

        With no amount, the run goes on to the target that it has, or else until its schedules end
        or it is stopped. The first call on a run restored by autosave finishes the saved target.

        Args:
            steps: The number of steps to add.
            epochs: The number of epochs to add.
            until_epoch: The epoch to stop at, counted from the run's start.

        Example:
            >>> run.start(steps=30)
            >>> run.wait()
            >>> run.steps_done
            50
        """
        checks.no_other_arguments(Run.start, unknown)
        self._steering.start(self._steering.amount(steps, epochs, until_epoch))

    def fit(
        self,
        steps: int | None = None,
        epochs: float | None = None,
        *,
        until_epoch: float | None = None,
        progress: bool = True,
        **unknown: Any,
    ) -> None:
        """Train, and wait until training halts. An interrupt pauses the run between two steps.

        Args:
            steps: The number of steps to add.
            epochs: The number of epochs to add.
            until_epoch: The epoch to stop at. With no amount, the run goes on to its target.
            progress: Show a progress bar.

        Example:
            >>> run.fit(steps=30)
            >>> run.steps_done
            50
        """
        checks.no_other_arguments(Run.fit, unknown)
        self._steering.fit(self._steering.amount(steps, epochs, until_epoch), progress)

    def extend(self, steps: int | None = None, epochs: float | None = None) -> None:
        """Make the run longer than planned, with schedules that fit. Then call `fit` or `start`.

        A schedule that would end too soon is stretched to end at the new target, and its momentum
        schedule with it. Others stay as they are. Early stopping starts its patience again. This is
        an edit, so a rewind to before it brings back the earlier schedules and target.

        Args:
            steps: The number of steps to add to the target or, without one, to the present step.
            epochs: The number of epochs to add.

        Example:
            >>> run = nk.Run(model, data, nk.Adam(schedule=nk.CosineSchedule(2)))
            >>> run.fit(epochs=2)
            >>> run.extend(epochs=1)
            >>> run.fit()
            >>> run.epoch, run.optimizers["default"].schedule
            (3.0, CosineSchedule(3.0))
        """
        self._steering.extend(steps, epochs)

    def step(self, n: int = 1) -> None:
        """Take `n` steps and then halt, keeping the target.

        Args:
            n: The number of steps.

        Example:
            >>> run.step(3)
            >>> run.steps_done
            23
        """
        self._steering.step(checks.integer("step: n", n, at_least=0, below=2**53))

    def pause(self) -> None:
        """Halt training, and keep the target for `resume`.

        Example:
            >>> run.start(steps=10**6)
            >>> run.pause()
            >>> run.state
            'paused'
        """
        self._steering.pause()

    def resume(self) -> None:
        """Go on to the target in the background, after a pause or a failure.

        After a failure it takes the same step again, with the same batch.

        Example:
            >>> run.start(steps=100)
            >>> run.pause()
            >>> run.resume()
            >>> run.wait()
            >>> run.steps_done
            120
        """
        self._steering.resume()

    def stop(self) -> None:
        """Halt training, validate that step, and drop the target.

        Example:
            >>> run.start()
            >>> run.stop()
            >>> run.state
            'idle'
        """
        self._steering.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the run is no longer training, and raise any error that ended it.

        Args:
            timeout: Seconds after which to raise TimeoutError. The run goes on.

        Example:
            >>> run.start(steps=10)
            >>> run.wait(timeout=60)
        """
        limit = math.inf if timeout is None else checks.number("timeout", timeout, at_least=0)
        self._view.wait(limit)

    def close(self) -> None:
        """End training for good, and free the directory. The run can still be read and forked.

        If the last save fails, this raises OSError. The run can then still be saved elsewhere.

        Example:
            >>> run.close()
            >>> run in nk.runs()
            False
        """
        self._steering.close()

    # Edits.

    def set(self, group: str | None = None, **arguments: Any) -> None:
        """Change optimizer arguments from the next step on.

        Args:
            group: Whose optimizer to change. With several, only `rate_scale` can be set for all.
            **arguments: New values for any of the optimizer's arguments.

        Example:
            >>> run.set(learning_rate=1e-4)
            >>> print(run.edits[-1].step, run.edits[-1])
            20 set(learning_rate=0.0001)
        """
        self._steering.edit(edits.SetArguments(arguments, group=group))

    def freeze(self, group: str | None = None, *, statistics: bool = True) -> None:
        """Hold the weights and optimizer state of `group`, or of all groups, as they are.

        Gradients that only a frozen group needs are not computed, and its norm is logged as 0.

        Args:
            group: One of the optimizer's groups, or None for all.
            statistics: Hold the running statistics of its `BatchNorm` layers too, and normalise by
                those. With False they go on following the batches.

        Example:
            >>> run.freeze()
            >>> run.step()
            >>> float(run.history["learning_rate/default"][-1])
            0.0
        """
        self._steering.edit(edits.Freeze(statistics, group=group))

    def unfreeze(self, group: str | None = None) -> None:
        """Let a frozen `group`, or all groups, train again.

        Args:
            group: One of the optimizer's groups, or None for all.

        Example:
            >>> run.freeze()
            >>> run.unfreeze()
        """
        self._steering.edit(edits.Unfreeze(group=group))

    def reset(self, group: str | None = None) -> None:
        """Set the optimizer state of `group` or of all groups, such as the velocity, to zero.

        Args:
            group: One of the optimizer's groups, or None for all.

        Example:
            >>> run.reset()
        """
        self._steering.edit(edits.ResetOptimizer(group=group))

    def swap(self, optimizer: Optimizer, group: str | None = None) -> None:
        """Give `group` a copy of another `optimizer`, which starts from zero state.

        Args:
            optimizer: The new optimizer.
            group: One of the optimizer's groups. It may be left out if there is only one.

        Example:
            >>> run.swap(nk.SGD(0.01))
            >>> run.optimizers["default"]
            SGD(0.01)
        """
        self._steering.edit(edits.SwapOptimizer(optimizer, group=group))

    def set_loss(self, /, **weights: float) -> None:
        """Change the weights of the loss's terms from the next step on.

        Validation keeps the starting weights of the terms, so that its losses stay comparable.

        Args:
            **weights: New weights for terms of `loss={...}`, `add_loss` or a training step, named
                as in the history's "loss/<name>". Start a term at 0 to bring it in later.

        Example:
            >>> run = nk.Run(model, data, nk.Adam(), loss={"mse": 1, "l1": 0})
            >>> run.set_loss(l1=0.5)
        """
        self._steering.edit(edits.SetLoss(weights))

    def set_data(self, **settings: Any) -> None:
        """Change how training batches are made, from the next step on.

        Validation keeps the starting settings, and an epoch keeps its number of steps.

        Args:
            **settings: `batch_size` and, for `Crops`, `noise` and `augment`.

        Example:
            >>> run.set_data(noise=0.2, batch_size=8)
        """
        self._steering.edit(edits.SetData(settings))

    def exclude(self, names: Any) -> None:
        """Leave some images out of training, or held-out ones out of the scores, from now on.

        The normalisation stays as it was fitted. `evaluate` leaves a held-out image out at once.
        The next step's validation does too, and scores the `best` model again.

        Args:
            names: One name or several, as in `images.names` and `hardest`, or positions in the
                training data. A stack's file name stands for all its slices. If both sets have an
                "a.png", that is the training image, and "held out: a.png" is the other.

        Example:
            >>> run.exclude(images.names[0])
            >>> run.excluded == images.names[:1]
            True
        """
        self._steering.edit(edits.Exclude(names))

    def include(self, names: Any) -> None:
        """Train on excluded images again, or score them, from the next step on.

        Args:
            names: As for `exclude`.

        Example:
            >>> run.exclude(images.names[0])
            >>> run.include(run.excluded)
        """
        self._steering.edit(edits.Include(names))

    def label(self, name: Any, strokes: Any) -> None:
        """Paint on one image or slice of a run that segments. It is learnt from the next step on.

        A run that waits or rests goes on by itself. With `directory`, the strokes are on the disk
        when this returns.

        Args:
            name: The image's name, as in `images.names`, or its position in the order of names.
            strokes: A list of `(value, radius, [(y, x), ...])`. Each paints the pixels within
                `radius` of its line. The value is a position in `classes`, and None erases.

        Example:
            >>> run = nk.preset("segment", images, classes=["background", "cell"])
            >>> run.label(0, [(1, 3, [(10, 10), (10, 25)])])
        """
        self._steering.edit(label_edits.Label(name, strokes))

    def undo_label(self) -> None:
        """Take back the latest call of `label` that is still in force. This is an edit too.

        Example:
            >>> run = nk.preset("segment", images, classes=["background", "cell"])
            >>> run.label(0, [(1, 3, [(10, 10), (10, 25)])])
            >>> run.undo_label()
        """
        self._steering.edit(label_edits.UndoLabel())

    def redo_label(self) -> None:
        """Paint again what `undo_label` took back last, unless `label` was called since.

        Example:
            >>> run = nk.preset("segment", images, classes=["background", "cell"])
            >>> run.label(0, [(1, 3, [(10, 10), (10, 25)])])
            >>> run.undo_label()
            >>> run.redo_label()
        """
        self._steering.edit(label_edits.RedoLabel())

    def set_loader(self, *, buffers: int | None = None, workers: int | None = None) -> None:
        """Change how batches are loaded. No result depends on these settings.

        Args:
            buffers: The number of batches that are made ahead.
            workers: The number of threads that decode images, or processes that read a `Dataset`.

        Example:
            >>> run.set_loader(buffers=4)
            >>> run.loader.n_buffers
            4
        """
        for label, value in ("buffers", buffers), ("workers", workers):
            if value is not None:
                checks.integer(label, value, at_least=1, at_most=256)
        self._view.call(commands.SetLoader(buffers, workers))

    # Using and measuring the model.

    def predict(self, image: Any, *, axes: str | None = None) -> np.ndarray:
        """Return the present model's output for one image or volume, as `Layer.predict` does.

        Args:
            image: An array, a PIL image or a file.
            axes: What the image's axes are, such as "CYX", where that is ambiguous.

        Example:
            >>> run.predict(np.zeros((30, 40, 3), np.uint8)).shape
            (30, 40, 3)
        """
        with self._view.predicting():
            return self._view.model().predict(image, axes=axes, device=self._view.device)

    def restore(
        self,
        source: Any,
        out: files.PathLike,
        *,
        axes: str | None = None,
        probabilities: bool = False,
        on: Any = None,
    ) -> Restored:
        """Write the present model's output for each image to a folder, as `Layer.restore` does.

        Args:
            source: Whatever `get_images` takes.
            out: The folder for the results.
            axes: What the files' axes are, such as "ZYX", where that is ambiguous.
            probabilities: Write each class's probability as a float32 channel, not the masks.
            on: A cluster, or sessions on some of its workers, to share the work among.

        Example:
            >>> len(run.restore(images, "restored").written)
            2
        """
        device = self._view.device if on is None else "auto"
        with self._view.predicting():
            return self._view.model().restore(
                source, out, axes=axes, probabilities=probabilities, device=device, on=on
            )

    def evaluate(self, images: Any = None) -> dict[str, float]:
        """Return the scores of the training task on whole images, such as the mean PSNR and SSIM.

        "baseline_psnr" and "baseline_ssim" score the input itself, enlarged if need be. Classes
        get "accuracy", masks also "iou" and "dice", and folders of classes each one's recall and
        precision. Single objects get "f1", "precision", "recall" and "mean_iou", matched at an IoU
        of 0.5. A self-supervised run gets "removed", "brightness_shift" and "relative_error". A
        score that cannot be given is NaN, and the result is shown with a note of anything that it
        leaves out, such as unlabelled pixels.

        Args:
            images: What to score. By default, the validation images.

        Example:
            >>> sorted(run.evaluate())
            ['baseline_psnr', 'baseline_ssim', 'psnr', 'ssim']
        """
        view = self._view
        return evaluate_held_out(view.scored, view.model(), images, view.device)

    def hardest(self, n: int = 10, *, held_out: bool = False) -> list[tuple[str, float]]:
        """Return the training images with the highest loss now, each as `(name, loss)`.

        A wrong or misaligned target is usually among them. Every image that is not excluded is
        measured, on up to 4 × 4 crops from edge to edge. Training goes on meanwhile.

        Args:
            n: How many to return, hardest first.
            held_out: Measure the held-out images instead. Their names start with "held out: ".

        Example:
            >>> name, loss = run.hardest(1)[0]
        """
        n = checks.integer("hardest: n", n, at_least=1)
        view, held_out = self._view, checks.flag("hardest: held_out", held_out)
        given = view.recipe, view.overrides, view.model(), view.device
        return hardest.HardestImages(*given, held_out).losses()[:n]

    def find_learning_rate(
        self, group: str | None = None, *, low: float = 1e-6, high: float = 10.0, steps: int = 100
    ) -> RateSearch:
        """Try ever higher learning rates from the present state, and leave the run as it was.

        If the loss does not respond to a group's rate, its suggestion is None.

        Args:
            group: The group to try. By default each in turn.
            low: The first rate.
            high: The last rate.
            steps: How many rates to try.

        Example:
            >>> search = run.find_learning_rate(steps=20)  # A notebook shows it as a plot.
            >>> run.set(learning_rate=search.suggestion)
        """
        low = checks.number("low", low, above=0)
        high = checks.number("high", high, above=low)
        rates = np.geomspace(low, high, checks.integer("steps", steps, at_least=5))
        return self._view.long_call("trying rates", commands.FindLearningRate(group, rates))

    def profile(self) -> Profile:
        """Return the time and GFLOP/s of each operation of a step, and leave the run as it was.

        Example:
            >>> slowest = max(run.profile().rows, key=lambda row: row.milliseconds)
        """
        return self._view.long_call("profiling", commands.TimeOperations())

    # Going back.

    def rewind(self, step: int, *, keep_labels: bool = True) -> None:
        """Go back to an earlier step, as the run was before any edit made there, and halt.

        The run keeps its target, and what came after stays available in `branches`. Interrupting a
        rewind changes nothing.

        Args:
            step: Any step from 0 to the present one.
            keep_labels: Keep what has been painted since, as edits at that step. With False the
                labels go back too, and the later ones are left in the branch.

        Example:
            >>> run.rewind(5)
            >>> run.steps_done, run.branches[0].steps_done
            (5, 20)
        """
        self._steering.rewind(step, checks.flag("rewind: keep_labels", keep_labels))

    def fork(
        self,
        step: int | None = None,
        *,
        name: str | None = None,
        directory: files.PathLike | None = None,
        device: str | Device | None = None,
        on: Any = None,
        keep_labels: bool = False,
    ) -> Run:
        """Return a new, halted run that is this one as it is now, or as it was at an earlier step.

        Args:
            step: The step to fork at, as for `rewind`.
            name: The new run's label.
            directory: A new folder for the fork to save itself in.
            device: As for `Run`. Without `device` and `on`, the fork trains where this run does.
            on: As for `Run`.
            keep_labels: Give the fork what has been painted since `step` too.

        Example:
            >>> slower = run.fork(10, name="slower")
            >>> slower.set(rate_scale=0.1)
            >>> slower.fit(steps=10)
        """
        place = step, checks.flag("fork: keep_labels", keep_labels), device, on
        return made_from(Startup.fork(self._view, *place, name=name, directory=directory))

    def replay(self, *, name: str | None = None, progress: bool = True) -> Run:
        """Train a new run from step 0 with this run's edits, and warn if any loss differs.

        The new run has no callbacks, since what those changed is among the edits.

        Args:
            name: The new run's label.
            progress: Show a progress bar.

        Example:
            >>> np.array_equal(run.replay().history["loss"], run.history["loss"])
            True
        """
        startup = Startup.related_to(self._view, "replay", name=name, callbacks=())
        new = made_from(startup.named_anew())
        replay.repeat(self._view, new._view, progress)
        return new

    # Files.

    def to_script(self, path: files.PathLike | None = None) -> str:
        """Return a Python program that repeats the run and its edits.

        This takes the run's first steps again, and warns if their losses differ. The program
        itself checks some of the later losses.

        Args:
            path: A file to write the program to. It is needed if the data or the starting weights
                are not in files, as they are saved beside it, as <name>.inputs.safetensors. A
                PyTorch module and a `Dataset` always are, as <name>.inputs.pickle.

        Example:
            >>> "run.fit(steps=20)" in run.to_script("repeat.py")
            True
        """
        target = None if path is None else files.as_path("path", path)
        text = script.to_script(self._view.call(commands.GetRecord()), self.device, target)
        replay.check_first_steps(self._view)
        return text

    def report(self, path: files.PathLike) -> None:
        """Write the recipe, the edits, the curves and some pictures to `path`, as one HTML page.

        Args:
            path: The file to write.

        Example:
            >>> run.report("report.html")
        """
        from nbkit.run.reporting import report  # It loads matplotlib.

        report.write(self._view, files.as_path("path", path))

    def save(self, path: files.PathLike) -> None:
        """Write a checkpoint to `path`: all of it or, if that fails, nothing.

        Args:
            path: The file to write, by convention with the extension ".nbkit".

        Example:
            >>> run.save("denoiser.nbkit")
        """
        self._view.save(files.as_path("path", path))

    def save_labels(self, folder: files.PathLike, *, overwrite: bool = False) -> None:
        """Write the labels as masks that `targets=` takes, also once the run is closed.

        Each file of images gets a TIFF of its name, with the strokes over any mask that was loaded.
        It says which value is which class, and which means unlabelled.

        Args:
            folder: Where to write. It cannot be one that the run reads from.
            overwrite: Replace files that this run did not write. By default they are an error.

        Example:
            >>> run = nk.preset("segment", images, classes=["background", "cell"])
            >>> for name in images.names:
            ...     run.label(name, [(0, 3, [(10, 10), (10, 25)]), (1, 3, [(40, 40)])])
            >>> run.save_labels("labels")
            >>> nk.preset("segment", images, targets="labels").classes
            ['background', 'cell']
        """
        flag = checks.flag("save_labels: overwrite", overwrite)
        self._view.save_labels(files.as_path("folder", folder), flag)

    @uninterrupted
    def save_weights(self, path: files.PathLike) -> None:
        """Write the weights to `path`, as a safetensors file that the same `torch.nn` model loads.

        Its metadata holds the normalisation of the inputs and the targets, and their units. With
        `ema`, the weights are the averaged ones.

        Args:
            path: The file to write.

        Example:
            >>> run.save_weights("denoiser.safetensors")
        """
        weights_file.save_weights(files.as_path("path", path), self._view.model(checked=False))

    def to_torch(self) -> Any:
        """Return a `torch.nn.Module` that computes what `predict` does, as `Layer.to_torch` does.

        With `ema` it has the averaged weights.

        Example:
            >>> import torch
            >>> run.to_torch()(torch.zeros(1, 3, 50, 70)).shape
            torch.Size([1, 3, 50, 70])
        """
        return self._view.native_model().to_torch()

    def to_onnx(self, path: files.PathLike) -> None:
        """Write an ONNX file that computes what `predict` does, as `Layer.to_onnx` does.

        With `ema` it has the averaged weights.

        Args:
            path: The file to write.

        Example:
            >>> run.to_onnx("denoiser.onnx")
        """
        self._view.native_model().to_onnx(path)

    def to_bioimageio(
        self,
        path: files.PathLike,
        *,
        authors: Any = None,
        license: str | None = None,
        name: str | None = None,
        example: Any = None,
    ) -> None:
        """Write a BioImage.IO package of what `predict` uses, as `Layer.to_bioimageio` does.

        With `ema` it has the averaged weights. A PyTorch module is converted first.

        Args:
            path: The file to write, which ends in ".zip".
            authors: A name or a list of names. An author may also be a dict with a "name" and any
                of "affiliation", "email", "orcid" and "github_user". By default none is named.
            license: An SPDX identifier, such as "CC-BY-4.0". By default no licence is granted.
            name: The name that tools show. By default the file's.
            example: An image to publish, as `predict` takes it. Its middle becomes the cover, the
                sample image and the test tensor. By default those show a simulated image.

        Example:
            >>> run.to_bioimageio("denoiser.zip", example=images[0])
        """
        model = self._view.native_model()
        model.to_bioimageio(path, authors=authors, license=license, name=name, example=example)

    @classmethod
    def load(
        cls,
        path: files.PathLike,
        data: Any = None,
        types: Iterable[Any] = (),
        *,
        model: Any = None,
        loss: Any = None,
        training_step: Any = None,
        validation: Any = None,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] = (),
        device: str | Device = "auto",
        on: Any = None,
    ) -> Self:
        """Return the run in a checkpoint, halted. No code in the file is executed.

        Args:
            path: A file from `save`, an autosave directory, or the web page's zip of results.
            data: The training data, if it did not come from files or they have moved.
            types: Your own classes, and any function that is the loss or the data's transform.
            model: For a run of a PyTorch module, one that is made in the same way. It is copied.
            loss: The loss, if it is PyTorch's or your own and not among `types`.
            training_step: The run's own, unless its functions are among `types`.
            validation: The held-out data, in the same cases as `data`.
            metrics: As for `Run`. Functions and objects are not stored, so pass them again.
            callbacks: As for `Run`.
            device: As for `Run`.
            on: As for `Run`.

        Example:
            >>> run.save("denoiser.nbkit")
            >>> nk.Run.load("denoiser.nbkit", data, validation=images)
            <Run: idle at step 20>
        """
        registry.flush_autosave(files.as_path("path", path).resolve())
        stored = checkpoint.Checkpoint.read(path)
        loss = loss_or_step(loss, training_step)
        record = loading.load_record(
            stored, data, types, model=model, loss=loss, validation=validation, metrics=metrics
        )
        spec = RunSpec(record.recipe, place(device, on)).changed(callbacks=callbacks)
        abandoned = branch_files.abandoned_by(stored, record.recipe)
        run = cast(Self, made_from(Startup(spec, record, abandoned=abandoned), cls))
        run.name = stored.document["name"]
        if stored.path.name == checkpoint.AUTOSAVE:
            run._view.take_labels(stored.path.parent)
        return run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = self._view.status
        name = f" {self.name!r}" if self.name else ""
        return f"<Run{name}: {status.state} at step {status.steps_done:,}>"


def made_from(startup: Startup, cls: type[Run] = Run) -> Run:
    """Return a run whose recipe has been checked already."""
    run = object.__new__(cls)  # A subclass's constructor may take other arguments, or train.
    run._start_up(startup)
    return run


def save_to(run: Run, directory: Path) -> None:
    """Have a run that was made with no directory go on saving itself in one."""
    run._view.keep_saving(Autosave(directory, run.name))
    vars(run)["directory"] = directory


def view_of(run: Run) -> RunView:
    """Return the interface that nbkit's other packages use."""
    return run._view


def runs(*, unsaved: bool = False) -> list[Run]:
    """Return the runs of this process that have been neither closed nor replaced, oldest first.

    Args:
        unsaved: Return instead those with painted labels that no file has, closed ones too.

    Example:
        >>> run in nk.runs()
        True
    """
    if checks.flag("runs: unsaved", unsaved):
        return list(label_keeper.unsaved.values())
    return registry.owners()

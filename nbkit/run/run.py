"""A user's handle on training: how a run is made, read, kept and taken back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from nbkit.backend import Device
from nbkit.base import checks, files
from nbkit.data import Batches, GPULoader
from nbkit.nn import Layer, Loss
from nbkit.nn.encoding import probabilities
from nbkit.nn.inference import Predictor
from nbkit.nn.restoring import Restored
from nbkit.optim import MultiOptimizer, Optimizer
from nbkit.run import checkpoint, metrics, registry, script, waiting
from nbkit.run.autosave import Autosave, as_saved_in, saved_in
from nbkit.run.callbacks import Callback, checked_callbacks
from nbkit.run.edits import Edit
from nbkit.run.history import History
from nbkit.run.placement import Placement, is_trial, place
from nbkit.run.profile import Profile
from nbkit.run.rate_search import RateSearch
from nbkit.run.recipe import Recipe
from nbkit.run.record import Best, Record
from nbkit.run.resumption import Resumption
from nbkit.run.steering import Steering

Metrics = Mapping[str, Callable[[np.ndarray, np.ndarray], float]]


class Run(Steering):
    """Trains a copy of `model` on `data`, with a copy of `optimizer`.

    `validation` holds images, which get the training task, or `Arrays`. It is measured every
    `validate_every` steps, also with each `metrics[name](output, target)`. `device` is "auto",
    "cuda", "cuda:1", "cpu" or "reference". With a `directory` the run saves itself there, and
    goes on from what it finds there. `on` is a worker session to train in, or a list of them that
    share each batch. Every method may be called from any thread, and returns once it has taken
    effect.
    """

    _page: ClassVar[Callable[[Run], str]]
    """Set by nbkit.displays, as the panels come later in the order of imports."""

    def __init__(
        self,
        model: Layer,
        data: Batches,
        optimizer: Optimizer | MultiOptimizer | Mapping[str, Any],
        *,
        loss: str | Loss | Mapping[Any, float] = "mse",
        validation: Any = None,
        validate_every: int = 100,
        metrics: Metrics | None = None,
        callbacks: Iterable[Callback] = (),
        device: str | Device = "auto",
        seed: int = 0,
        name: str | None = None,
        directory: files.PathLike | None = None,
        on: Any = None,
        **unknown: Any,
    ) -> None:
        checks.no_other_arguments(Run.__init__, unknown)
        placement = place(device, on)
        recipe = Recipe.checked(model, data, optimizer, loss, validation, seed)
        recipe = recipe.measured(validate_every, metrics)
        if directory is not None:
            recipe = as_saved_in(files.as_path("directory", directory), recipe)
        self._begin(recipe, placement, callbacks, name, directory)

    def _begin(
        self,
        recipe: Recipe,
        placement: Placement,
        callbacks: Iterable[Callback],
        name: str | None,
        directory: files.PathLike | None,
        record: Record | None = None,
        parent: Run | None = None,
        listed: bool = True,
    ) -> Self:
        self._describe(recipe, placement, callbacks, name, directory, parent)
        listed &= not is_trial()
        if self.directory is not None:  # A run that will be refused must not stop another.
            if record is not None and (self.directory / checkpoint.AUTOSAVE).exists():
                raise FileExistsError(f"{self.directory} holds a run already. Use a new directory.")
            saved_in(self.directory, recipe)
        if listed:
            placement.recall(name, self.directory)
            registry.make_way(name, self.directory, spare=parent)
        Steering.__init__(self, placement.new_driver(self))
        autosave = None if self.directory is None else Autosave(self.directory, name)
        try:
            saved = saved_in(self.directory, recipe) if self.directory else None
            if (start := record or saved) is not None:
                waiting.long_call(self._driver, "recomputing", "restore", start)
        except BaseException:
            if autosave:
                autosave.release()
            raise
        self._driver.set_autosave(autosave)
        if saved is not None:
            self._resumption = Resumption(saved)
            print(f"nbkit: going on from step {saved.step:,}, as saved in {directory}.")
        if listed:
            registry.add(self)
        return self

    def _describe(
        self,
        recipe: Recipe,
        placement: Placement,
        callbacks: Iterable[Callback],
        name: str | None,
        directory: files.PathLike | None,
        parent: Run | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be text, but got {name!r}.")
        self.name = name
        self.directory = (
            None if directory is None else files.as_path("directory", directory).resolve()
        )
        self._recipe, self._placement, self._device = recipe, placement, placement.device
        self._callbacks = checked_callbacks(callbacks, recipe.validation_keys())
        self._family: object = object() if parent is None else parent._family
        self._label = "main" if parent is None else "replay"
        self._branches: dict[int, Run] = {}

    def _activated(self) -> None:
        if not self._status.closed:
            registry.add(self)

    # Reading.

    @property
    def device(self) -> str:
        """The name of the device that it trains on, which with `on` is a worker's."""
        return self._status.device_name

    @property
    def history(self) -> History:
        return self._driver.snapshot()[1]

    @property
    def edits(self) -> list[Edit]:
        """Every change so far, with the step from which it holds."""
        return copy.deepcopy(list(self._status.edits))

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Copies of each group's optimizer, as it is set now. Change the run's with `set`."""
        return copy.deepcopy(dict(self._status.optimizers))

    @property
    def loader(self) -> GPULoader:
        return self._driver.loader

    @property
    def model(self) -> Layer:
        """A copy at the present step, safe to use while training goes on."""
        return self._recipe.model_with(self._driver.call("weights"))

    @property
    def best(self) -> Best | None:
        """The `step`, `metrics` and `model` with the lowest validation loss so far."""
        return self._driver.call("best")

    def predict(self, image: Any, *, axes: str | None = None) -> np.ndarray:
        """Return the present model's output for an array, a PIL image or a file, of any size."""
        return self.model.predict(image, axes=axes, device=self._device)

    def restore(self, source: Any, out: files.PathLike, *, axes: str | None = None) -> Restored:
        """Predict every image in `source` with the present model, into the folder `out`."""
        return self.model.restore(source, out, axes=axes, device=self._device)

    def evaluate(self, images: Any = None) -> dict[str, float]:
        """The PSNR and SSIM of the training task on whole images, as means over the images.

        By default these are the validation images. "baseline_psnr" and "baseline_ssim" score the
        input itself, enlarged if need be. With a cross-entropy the score is "accuracy".
        """
        source = self._recipe.validation
        if images is not None:
            source = self._recipe.data._applied_to(images, "evaluate: images")
        if source is None:
            raise ValueError("This run has no validation images: call evaluate(images).")
        model, head = self.model, self._recipe.loss._head()
        with self._device.active():
            predictor = Predictor.for_copy(model, self._device)
            triples = ((x, probabilities(predictor.image(x), head), y) for x, y in source._whole())
            scores = metrics.score(triples, head, self._recipe.metrics)
        for message in source._take_warnings():
            checks.warn(message)
        return scores

    def find_learning_rate(
        self, group: str | None = None, *, low: float = 1e-6, high: float = 10.0, steps: int = 100
    ) -> RateSearch:
        """Tries rates from `low` to `high` from the present state, for each group or the one named.

        The result shows as a plot and has a `suggestion`. The run is left exactly as it was.
        """
        low = checks.number("low", low, above=0)
        high = checks.number("high", high, above=low)
        rates = np.geomspace(low, high, checks.integer("steps", steps, at_least=5))
        return waiting.long_call(self._driver, "trying rates", "find_learning_rate", group, rates)

    def profile(self) -> Profile:
        """The time and GFLOP/s of each operation of a step. The run is left exactly as it was."""
        return waiting.long_call(self._driver, "profiling", "profile")

    # Going back.

    def _record(self, step: int | None = None) -> Record:
        return self._driver.call("record", step)

    def _check_arithmetic(self) -> None:
        status = self._status
        if others := set(status.arithmetics) - {status.arithmetic}:
            checks.warn(
                f"Part of this run was computed with {', '.join(sorted(others))}. Computed again "
                f"with {status.arithmetic}, it will differ by rounding."
            )

    def rewind(self, step: int) -> None:
        """Goes back to any earlier step, as it was before any edit made there, and halts.

        What came after stays available in `branches`.
        """
        self._check_arithmetic()
        self._resumption = None
        waiting.long_call(self._driver, "recomputing", "rewind", step)

    @property
    def branches(self) -> list[Run]:
        """The runs that rewinds have left behind, oldest first."""
        return [self._branch(index) for index in range(self._status.abandoned)]

    def _branch(self, index: int) -> Run:
        if index not in self._branches:
            record = self._driver.call("branch", index)
            branch = self._relative(record, self._callbacks, None, None, listed=False)
            branch._label = f"abandoned at {record.step:,}"
            self._branches.setdefault(index, branch)
        return self._branches[index]

    def _relative(
        self,
        record: Record | None,
        callbacks: Any,
        name: Any,
        directory: Any,
        listed: bool = True,
        placement: Placement | None = None,
    ) -> Run:
        run = object.__new__(Run)
        return run._begin(
            self._recipe,
            placement or self._placement,
            callbacks,
            name,
            directory,
            record,
            self,
            listed,
        )

    def fork(
        self,
        step: int | None = None,
        *,
        name: str | None = None,
        directory: files.PathLike | None = None,
        device: str | Device | None = None,
        on: Any = None,
    ) -> Run:
        """A new, halted run that is this one as it is now, or as `rewind(step)` would leave it.

        It trains where this one does, unless `device` or `on` is given: those work as for `Run`.
        """
        stays = device is None and on is None
        placement = None if stays else place("auto" if device is None else device, on)
        if step is not None:
            self._check_arithmetic()
        record = self._record(step)
        fork = self._relative(record, self._callbacks, name, directory, placement=placement)
        fork._label = f"fork at {record.step:,}"
        return fork

    def replay(self, *, name: str | None = None, progress: bool = True) -> Run:
        """Trains a new run from the start to this one's step, with its edits and no callbacks."""
        self._check_arithmetic()
        record = self._record()
        replay = self._relative(None, (), name, None)
        with waiting.progress_bar(0, record.step, progress) as show:
            for edit in record.edits:
                replay._halting("step", edit.step - replay.steps_done, show=show)
                replay._driver.call("edit", edit.action, edit.group, edit.arguments)
            replay._halting("start", None, record.step, show=show)
        return replay

    # Keeping.

    def to_script(self, path: files.PathLike | None = None) -> str:
        """A Python program that repeats the run and its edits. With `path`, it is written there.

        Data and starting weights that are not in files need a `path`, and are saved beside it.
        """
        target = None if path is None else files.as_path("path", path)
        return script.to_script(self._record(), self.device, target)

    def report(self, path: files.PathLike) -> None:
        """Writes one self-contained HTML page: the recipe, the edits, the curves and pictures."""
        target, page = files.as_path("path", path), Run._page(self)
        with files.replacing(target) as file:
            file.write(page.encode())

    def save(self, path: files.PathLike) -> None:
        """Writes a checkpoint: all of it or, if that fails, nothing."""
        target = files.as_path("path", path)
        if target.name == checkpoint.AUTOSAVE and target.parent.resolve() != self.directory:
            Autosave.check_free(target.parent)
        checkpoint.save(target, self._record(), self.name)

    def save_weights(self, path: files.PathLike) -> None:
        """Write a safetensors file that the same `torch.nn` model loads.

        Its metadata holds the normalisation of the inputs and the targets, and their units.
        """
        checkpoint.save_weights(files.as_path("path", path), self.model)

    @classmethod
    def load(
        cls,
        path: files.PathLike,
        data: Batches | None = None,
        types: Iterable[type] = (),
        *,
        validation: Any = None,
        metrics: Metrics | None = None,
        callbacks: Iterable[Callback] = (),
        device: str | Device = "auto",
        on: Any = None,
    ) -> Self:
        """The run in a checkpoint or an autosave directory, halted. No code in the file is run.

        `data` and `validation` are needed where they did not come from files, or have moved.
        `types` lists your own classes. Functions are not stored, so pass any again.
        """
        stored = checkpoint.Checkpoint(path)
        own = stored.types(types)
        recipe = stored.recipe(own, data, validation)
        recipe = recipe.measured(recipe.validate_every, metrics)
        record = stored.record(recipe, own)
        run = object.__new__(cls)._begin(recipe, place(device, on), callbacks, None, None, record)
        run.name = stored.document["name"]
        return run

    def close(self) -> None:
        """Ends training for good and frees the directory. The run can still be read and forked."""
        self._driver.call("close")
        registry.remove(self)
        self._tell_notes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = self._status
        name = f" {self.name!r}" if self.name else ""
        return f"<Run{name}: {status.state} at step {status.steps_done:,}>"

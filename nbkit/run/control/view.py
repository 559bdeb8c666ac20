"""A run as nbkit itself sees it: `Run`, the panels, sweeps and the cluster."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbkit.backend import Device
from nbkit.base import checks, files
from nbkit.base.interrupts import TICK, uninterrupted
from nbkit.batches.loading.loader import Loader
from nbkit.images.strokes import Labelling
from nbkit.interop.torch.user_model import from_torch
from nbkit.nn import Layer
from nbkit.run.control import commands, waiting
from nbkit.run.control.commands import Command, R
from nbkit.run.control.family import Family
from nbkit.run.control.label_keeper import LabelKeeper
from nbkit.run.control.placement import RunSpec
from nbkit.run.engine.overrides import Overrides
from nbkit.run.io import branch_files, checkpoint, mask_files
from nbkit.run.io.autosave import Autosave
from nbkit.run.io.label_file import LabelFile
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe
from nbkit.run.scoring.objects import tuned_model
from nbkit.run.state.branches import Branch
from nbkit.run.state.edits import Edit, overrides_after
from nbkit.run.state.history import History, validation_at
from nbkit.run.state.label_edits import Label, label_set_of, relabelling
from nbkit.run.state.record import with_scores
from nbkit.run.state.status import Status


def _place(status: Status) -> tuple[object, ...]:
    return status.branch, status.steps_done, status.state


class RunView:
    """Reads a run and sends it commands, from any thread, wherever the run trains."""

    def __init__(self, spec: RunSpec, owner: object, label: str, parent: RunView | None) -> None:
        self.spec, self.recipe = spec, spec.recipe
        self.label = label
        """What the run is called if it has no name. No relative has the same."""
        self.family: Family = Family() if parent is None else parent.family
        code_check.problem(self.recipe)  # So that it knows the present values.
        self.driver = spec.placement.new_driver(spec, owner)
        self._autosave: Autosave | None = None
        self._notes_shown = 0
        self._overrides = -1, 0, Overrides()
        """Those after so many edits of a branch."""
        self.label_keeper = LabelKeeper(self.driver.owner, self.recipe)
        self._scored: tuple[frozenset[str], Recipe] = frozenset(), self.recipe
        self._tuned: tuple[object, Mapping[str, float]] = None, {}

    @property
    def device(self) -> Device:
        """The device in this process for side work, such as predictions."""
        return self.spec.placement.device

    @property
    def status(self) -> Status:
        return self.driver.status

    @property
    def loader(self) -> Loader:
        return self.driver.loader

    def snapshot(self) -> tuple[Status, History]:
        """Return the status and the history, taken at the same step."""
        return self.driver.snapshot()

    def model(self, averaged: bool = True, checked: bool = True, tuned: bool = True) -> Layer:
        """Return a copy of the model at the present step. A PyTorch module is wrapped as one.

        If the run keeps a moving average of the weights, the copy has that, unless not `averaged`.
        If `checked`, raise where the model's code no longer predicts what it was trained to.
        If `tuned`, a model that finds objects has its thresholds: this step's validation's, or else
        those that one would give.
        """
        if checked:
            code_check.check_predictions(self.recipe)
        before, weights = self.status, self.call(commands.GetWeights(averaged))
        if not (tuned and self.recipe.task.finds_objects):
            return self.recipe.model_with(weights)
        status, history = self.snapshot()
        here, there = _place(before), _place(status)
        if here != there or status.state == "running":  # The weights' step is not known.
            return tuned_model(self.scored, weights, self.device)
        scores: Mapping[str, float] = validation_at(history, status.steps_done)
        key = here, averaged, self.overrides.unscored
        if self._tuned[0] == key:
            scores = self._tuned[1]
        elif not scores or not (averaged or self.recipe.ema is None):
            found = tuned_model(self.scored, weights, self.device).image_encoding.thresholds
            self._tuned = key, (scores := found.as_scores() if found else {})
        return self.recipe.model_with(weights, scores)

    def users_model(self, averaged: bool) -> Any:
        """Return the `model` as the kind that the user gave. Only warn if its code has changed."""
        code_check.warn_about_copy(self.recipe)
        before, model = self.status, self.model(averaged, checked=False)
        if averaged or self.recipe.ema is None:
            with_scores(model, self.recipe, *self._validation_since(before))
        return model.for_user()

    def native_model(self) -> Layer:
        """Return the `model` that predicts, converted if it is a PyTorch module."""
        before, model = self.status, self.model()
        validation = self._validation_since(before)
        if not self.recipe.has_graph:
            module, shape = model.for_user(), model.built_input_shape()
            with self.predicting():
                model = from_torch(module.float() if model.bfloat16_keys() else module, shape)
        return with_scores(model, self.recipe, *validation)

    def _validation_since(self, before: Status) -> tuple[int, Mapping[str, float]]:
        """Return the present step and its scores, or none unless the run has stood still since."""
        status, history = self.snapshot()
        is_still = _place(before) == _place(status) and status.state != "running"
        return status.steps_done, validation_at(history, status.steps_done) if is_still else {}

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Explain an error from giving one array to a module that was not trained on such."""
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as error:
            if not (self.recipe.predicts or self.recipe.has_graph):
                error.add_note(
                    "predict, restore and the exports need a module that takes one array, and this "
                    "run trains it in another way. Call run.model with all of its arguments, or "
                    "call one of its parts, as in run.model.generator(noise)."
                )
            raise

    @property
    def overrides(self) -> Overrides:
        """What the edits so far have changed about the loss and the data."""
        (branch, count, overrides), status = self._overrides, self.status
        if branch != status.branch or count > len(status.edits):
            count, overrides = 0, Overrides()
        overrides = overrides_after(status.edits[count:], self.recipe, overrides)
        self._overrides = status.branch, len(status.edits), overrides
        return overrides

    @property
    def scored(self) -> Recipe:
        """The recipe without the held-out images that are excluded."""
        overrides, (names, recipe) = self.overrides, self._scored
        if names != overrides.unscored:
            self._scored = _, recipe = overrides.unscored, overrides.scored(self.recipe)
        return recipe

    def call(self, command: Command[R]) -> R:
        """Have the loop carry out a command between two steps. Return its result, or raise."""
        result = self.driver.call(command)
        self._keep_labels_after(command)
        return result

    @uninterrupted
    def long_call(self, label: str, command: Command[R]) -> R:
        """Carry out a command that may take many steps. An interrupt leaves the run as it was."""
        self._refuse_own_callback()
        with waiting.late_progress_bar(self.driver, label) as show:
            try:
                return self.driver.result(self.driver.submit(command), show)
            finally:  # An interrupt may come too late to cancel it.
                self._keep_labels_after(command)

    def _keep_labels_after(self, command: Command[Any]) -> None:
        if command.read_only or self.overrides.labels is self.label_keeper.followed:
            return
        try:
            self.keep_labels()
        except OSError as error:
            if isinstance(command, commands.MakeEdit | commands.EditLabels):
                raise files.WriteError.caused_by(
                    error,
                    f"The run has the change, but its labels could not be saved to "
                    f"{self.spec.directory}: {files.reason(error)}. The next label tries again, "
                    "and run.save_labels(folder) writes them elsewhere.",
                ) from error

    def keep_labels(self, saved: Sequence[Labelling] | None = None) -> None:
        """Write the labels to any directory that the run has, and note any `saved` elsewhere."""
        if self._autosave is not None and not self._autosave.is_locked:
            self.label_keeper.file = None
        self.label_keeper.follow(lambda: self.overrides.labels, saved)

    def edit(self, edit: Edit) -> None:
        """Make and log an edit between two steps, or raise and change nothing."""
        self.call(commands.MakeEdit(edit))

    @uninterrupted
    def train(self, command: Command[None], show: waiting.Show | None = None) -> None:
        """Send a command that starts training, and wait until that halts. An interrupt pauses."""
        self._refuse_own_callback()
        try:
            self.call(command)
            self.wait(math.inf, show)
        except KeyboardInterrupt:
            self.call(commands.Pause())
            raise

    @uninterrupted
    def wait(self, timeout: float, show: waiting.Show | None = None) -> None:
        """Wait until training halts, and raise what the loop raised, or its last save."""
        self._refuse_own_callback()
        deadline, done = time.monotonic() + timeout, False
        while not done:
            left = deadline - time.monotonic()
            done = self.driver.wait(max(min(TICK, left), 0))
            if not done and left <= 0:
                raise TimeoutError(f"The run is still training after {timeout:g} s. It goes on.")
            if show is not None:
                show(*self.snapshot())
            waiting.tick()
            self.show_notes()
        if (error := self.status.error) is not None:
            raise error
        self.driver.check_saved()

    def _refuse_own_callback(self) -> None:
        if self.driver.on_own_thread:
            raise RuntimeError(
                "A callback cannot wait for, step, rewind or search its own run, as training "
                "stands still until it returns. Use the moment that it is given."
            )

    def keep_saving(self, autosave: Autosave) -> None:
        """Have the run save itself from now on, and give it the labels in that directory."""
        self._autosave, self.spec.directory = autosave, autosave.path.parent
        self.family.add_directory(autosave.path.parent, self.label)
        autosave.start_from(self.status)
        self.label_keeper.file = self.take_labels(autosave.path.parent)
        self.driver.set_autosave(autosave)
        self.keep_labels()

    def take_labels(self, directory: Path) -> LabelFile | None:
        """Give the run the labels in a directory, which may be later than its checkpoint."""
        if not self.recipe.data.preprocessing.targets.classes:
            return None
        file = LabelFile(directory, self.recipe)
        if edits := relabelling(labels := self.overrides.labels, file.merged(labels)):
            self.call(commands.EditLabels(tuple(edits)))
            self.keep_labels(saved=self.overrides.labels)
        return file

    def rename(self, name: Any) -> None:
        self.spec.name = self.spec.changed(name=name).name
        if self._autosave is not None and name != self._autosave.name:
            self._autosave.name = name
            self.autosave_now()

    def autosave_now(self) -> None:
        """Save to the run's directory, if it has one, whether or not it has been trained since."""
        if self._autosave is not None and self._autosave.is_locked:
            self._autosave.mark_unsaved()
            self.driver.flush_autosave()

    def branch(self, index: int) -> Branch:
        """Return an abandoned branch. A last state that is no longer in memory is read again."""
        name, record = self.call(commands.GetBranch(index))
        if record.present is None and (directory := self.spec.directory) is not None:
            with suppress(KeyError, OSError, ValueError):  # It can also be computed again.
                stored = checkpoint.Checkpoint.read(branch_files.abandoned_files(directory)[name])
                record = replace(branch_files.record_in(stored, self.recipe), goal=None)
        return Branch(name, record)

    @uninterrupted
    def save(self, path: Path) -> None:
        """Write a checkpoint, but not over the one that another run keeps saving itself to."""
        if path.name == checkpoint.AUTOSAVE and path.parent.resolve() != self.spec.directory:
            Autosave.check_free(path.parent)
        record = self.call(commands.GetRecord())
        checkpoint.save(path, record, self.spec.name)
        self.driver.note_saved(record, path)
        with suppress(OSError):  # The run's own directory may be what is full.
            self.keep_labels(saved=record.snapshots[-1].state.overrides.labels)

    @uninterrupted
    def save_labels(self, folder: Path, overwrite: bool) -> None:
        label_set, labels = label_set_of(self.recipe, "save_labels"), self.overrides.labels
        made = (Labelling(0, e.name, e.strokes) for e in self.status.edits if isinstance(e, Label))
        mask_files.save(label_set, labels, made, folder, overwrite)
        with suppress(OSError):  # The run's own directory may be what is full.
            self.keep_labels(saved=labels)

    def show_notes(self) -> None:
        """Warn of what the loop has noted since the last call."""
        notes = self.status.notes
        new, self._notes_shown = notes[self._notes_shown :], len(notes)
        for note in new:
            checks.warn(note)

"""How a run comes to be: its loop, the runs that it replaces, and the state it starts from."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, cast

from nbkit.backend import Device
from nbkit.run.control import commands, registry
from nbkit.run.control.family import MAIN, label_in
from nbkit.run.control.placement import RunSpec, is_trial, place
from nbkit.run.control.steering import Steering
from nbkit.run.control.view import RunView
from nbkit.run.io import branch_files, checkpoint, label_file, succession
from nbkit.run.io.autosave import Autosave, as_saved_in, latest_in
from nbkit.run.io.resumption import Resumption
from nbkit.run.own_code import code_check, probe
from nbkit.run.state.branches import Branch
from nbkit.run.state.record import Record


class Startup(NamedTuple):
    """What a run is made from: a new one, a fork, a replay, or one that is loaded or attached."""

    spec: RunSpec
    record: Record | None = None
    """The state to start from, if not step 0."""
    parent: RunView | None = None
    label: str = MAIN
    listed: bool = True
    """Whether the run is registered, and replaces earlier runs."""
    abandoned: tuple[Branch, ...] = ()
    """The branches that go with `record`."""

    @classmethod
    def new(cls, spec: RunSpec) -> Startup:
        if spec.directory is None:
            return cls(spec)
        return cls(replace(spec, recipe=as_saved_in(spec.directory, spec.recipe)))

    @classmethod
    def related_to(
        cls,
        parent: RunView,
        label: str,
        record: Record | None = None,
        listed: bool = True,
        **changes: Any,
    ) -> Startup:
        """Describe a run with the spec of another, but no name or directory, and some `changes`."""
        spec = parent.spec.changed(**{"name": None, "directory": None} | changes)
        if listed:
            code_check.check(spec.recipe, always=True)
        return cls(spec, record, parent, label, listed)

    @classmethod
    def fork(
        cls,
        parent: RunView,
        step: int | None,
        keep_labels: bool,
        device: str | Device | None,
        on: Any,
        **changes: Any,
    ) -> Startup:
        if device is not None or on is not None:
            changes["placement"] = place("auto" if device is None else device, on)
        if step is not None:
            parent.status.warn_of_other_arithmetic()
        record = parent.call(commands.GetRecord(step, keep_labels))
        return cls.related_to(parent, f"fork at {record.step:,}", record, **changes).named_anew()

    def named_anew(self) -> Startup:
        """Return the description of a new relative, with a label that none has had."""
        if self.parent is None or self.spec.name is not None:
            return self
        return self._replace(label=self.parent.family.new_name(self.label))

    @classmethod
    def branch(cls, parent: RunView, index: int) -> Startup:
        return cls.related_to(parent, *parent.branch(index), listed=False)

    def carry_out(self, owner: object) -> Steering:
        """Make the run's loop. If its directory holds the run already, go on from there."""
        spec, directory, listed = self.spec, self.spec.directory, self.listed and not is_trial()
        probe.take(spec.recipe)  # Now, before a later cell can change what its code reads.
        if directory is not None:  # A run that will be refused must not stop another.
            held = directory / checkpoint.AUTOSAVE, directory / label_file.NAME
            if self.record is not None and any(path.exists() for path in held):
                raise FileExistsError(f"{directory} holds a run already. Use a new directory.")
            succession.check(directory, spec.recipe)
        if listed:
            spec.placement.attach_replaced(spec.name, directory)
            registry.stop_replaced(spec, spare=self.parent)
        label, abandoned = (directory and label_in(directory)) or self.label, self.abandoned
        callbacks = tuple(c.for_run(spec.name or label, directory) for c in spec.callbacks)
        spec = replace(spec, callbacks=callbacks)
        view, autosave, saved = RunView(spec, owner, label, self.parent), None, None
        with ExitStack() as on_failure:
            if directory is not None:
                autosave = Autosave(directory, spec.name)
                on_failure.callback(autosave.release)
                saved = succession.to_go_on_from(directory, spec.recipe)
                if saved is not None and branch_files.abandoned_files(directory):
                    stored = cast(checkpoint.Checkpoint, latest_in(directory))
                    abandoned = branch_files.abandoned_by(stored, spec.recipe)
            if (start := self.record or saved) is not None:
                view.long_call("recomputing", commands.Restore(start, abandoned))
                view.family.add_names(view.status.abandoned)
                view.keep_labels(saved=view.overrides.labels)
            if autosave is not None:
                view.keep_saving(autosave)
            on_failure.pop_all()
        if saved is not None:
            print(f"nbkit: going on from step {saved.step:,}, as saved in {directory}.")
        elif self.record is None and (count := len(view.overrides.labels)):
            print(f"nbkit: starting with the labels saved in {directory} ({count:,}).")
        if self.record is not None:
            view.autosave_now()
        if listed:
            registry.add(view)
        return Steering(view, None if saved is None else Resumption(saved), self.record is None)

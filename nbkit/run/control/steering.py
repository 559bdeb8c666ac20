"""What a user's calls to start, halt and edit a run do, beyond the commands that they send."""

from __future__ import annotations

import math
from collections.abc import Container

from nbkit.base import checks, openmp
from nbkit.base.arguments import ALIASES, declared_arguments
from nbkit.base.interrupts import on_calling_thread, uninterrupted
from nbkit.optim.momentum import warn_of_idle_nesterov
from nbkit.run.control import commands, registry, waiting
from nbkit.run.control.view import RunView
from nbkit.run.io.resumption import RepeatedLabels, Resumption
from nbkit.run.state.edits import Edit, SetArguments
from nbkit.run.state.label_edits import Label, label_set_of
from nbkit.run.state.record import Amount
from nbkit.run.state.status import ENDLESS, NO_LABELS


class Steering:
    """Checks a user's calls, warns of likely mistakes, and raises if a halted run is not saved.

    If the run was restored from its directory, the calls that it has had already are skipped, until
    one asks for something new. Sweeps and most controls of panels use the view instead.
    """

    def __init__(self, view: RunView, resumption: Resumption | None, is_resumed: bool) -> None:
        self.view, self._resumption = view, resumption
        self._repeated_labels = RepeatedLabels(view.status.edits if is_resumed else ())

    def amount(self, steps: int | None, epochs: float | None, until_epoch: float | None) -> Amount:
        """Return how long to train, in steps, given the arguments of `start` or `fit`."""

        def in_steps(label: str, epochs: float) -> int:
            epochs = checks.number(label, epochs, at_least=0, below=2**40)
            return math.ceil(round(epochs * self.view.status.steps_per_epoch, 6))

        if sum(given is not None for given in (steps, epochs, until_epoch)) > 1:
            raise ValueError("Give only one of steps, epochs and until_epoch.")
        if steps is not None:
            return checks.integer("steps", steps, at_least=0, below=2**53), None
        if epochs is not None:
            return in_steps("epochs", epochs), None
        return None, None if until_epoch is None else in_steps("until_epoch", until_epoch)

    @uninterrupted
    def start(self, amount: Amount) -> None:
        self.view.call(self._start_command(amount))

    @uninterrupted
    def fit(self, amount: Amount, progress: bool) -> None:
        status = self.view.status
        if not status.has_labels:
            raise ValueError(NO_LABELS)
        rests = amount == (None, None) and status.is_painted and status.target != ENDLESS
        if amount == (None, None) and status.end is None and not rests:
            if self._resumption is not None and status.is_finished:
                return print("nbkit: the saved run has reached its target.")
            raise ValueError(
                "Say how long to train, as in fit(epochs=10) or fit(steps=1000)."
                + " This run is finished: to fit its schedule to more, first call extend(epochs=5)."
                * status.is_finished
            )
        start, done = self._start_command(amount), status.steps_done
        end = status.rest_at if rests else start.end(done, status.end) or 0
        with waiting.progress_bar(self.view.recipe, done, max(end, done), progress) as show:
            self.view.train(start, show)

    def _start_command(self, amount: Amount) -> commands.Start:
        self._prepare_training()
        status = self.view.status
        if instead := self._resumption and self._resumption.amount(amount):
            start = commands.Start(*instead, repeated=True)
            if (start.until or 0) <= status.steps_done:
                print("nbkit: the saved run has reached this target. For more, call it again.")
        else:
            start = commands.Start(*amount)
            if amount != (None, None):
                self._resumption = None
        if amount == (None, None) and status.is_painted:
            return start
        end = start.end(status.steps_done, status.end)
        if end is None and (last := status.schedules_end) <= status.steps_done:
            checks.warn(
                f"The schedule ended at step {last:,}, so there is nothing to train. To train "
                "longer, call run.extend(epochs=...) first."
            )
        else:
            status.warn_of_zero_rates(end)
        return start

    @uninterrupted
    def extend(self, steps: int | None, epochs: float | None) -> None:
        if (steps is None) == (epochs is None) or not (
            steps := self.amount(steps, epochs, None)[0]
        ):
            raise ValueError("Say how much longer, as in extend(epochs=5) or extend(steps=1000).")
        if self._resumption is not None and self._resumption.has_extension(steps):
            return print("nbkit: the saved run has had this extension. For more, call it again.")
        self._resumption = None
        self.view.call(commands.MoveTarget(steps))

    def _prepare_training(self) -> None:
        checks.no_autocast()
        if not self.view.recipe.has_graph:
            on_calling_thread(openmp.release_threads)
        if not self.view.status.closed:
            registry.add(self.view)

    def step(self, count: int) -> None:
        self._prepare_training()
        self.view.train(commands.TakeSteps(count))

    def resume(self) -> None:
        self._prepare_training()
        self._resumption = None
        self.view.call(commands.Resume())

    def pause(self) -> None:
        self.view.call(commands.Pause())
        self.view.driver.check_saved()

    def stop(self) -> None:
        self._resumption = None
        self.view.call(commands.Stop())
        self.view.driver.check_saved()

    def rewind(self, step: int, keep_labels: bool) -> None:
        self.view.status.warn_of_other_arithmetic()
        self._resumption = None
        family = self.view.family
        self.view.long_call("recomputing", commands.Rewind(step, keep_labels, family.names()))
        family.add_names(self.view.status.abandoned)
        self._repeated_labels.rewind(self.view.status.edits)
        self.view.show_notes()
        self.view.driver.check_saved()

    @uninterrupted
    def close(self) -> None:
        try:
            self.view.call(commands.Close())
        finally:
            registry.remove(self.view)
            self.view.label_keeper.end("this run")
        self.view.show_notes()

    @uninterrupted
    def edit(self, edit: Edit) -> None:
        edit = edit.checked(self.view.recipe, self.view.status.optimizers)
        if self._repeated_labels.has(edit):
            return None
        if self._resumption is not None and self._resumption.has(edit):
            return print(f"nbkit: the saved run has had {edit} already.")
        self.view.edit(edit)
        if isinstance(edit, SetArguments):
            self._warn_of_idle_arguments(edit)
        elif isinstance(edit, Label):
            known = label_set_of(self.view.recipe, edit.action)
            if reason := known.why_unused(known.index(edit.name)):
                checks.warn(f"{edit.name} {reason}, so its strokes are kept but not learnt from.")

    def _warn_of_idle_arguments(self, edit: SetArguments) -> None:
        status = self.view.status
        if {"nesterov", "momentum_coef"} & edit.values.keys():
            warn_of_idle_nesterov(status.optimizers[edit.group or next(iter(status.optimizers))])
        if status.state == "running":
            status.warn_of_zero_rates(status.end)

    def instead_of_assigning(self, name: str, run_arguments: Container[str]) -> str:
        """Return what to tell a user who assigns to an attribute of the run."""
        argument, optimizers = ALIASES.get(name, name), self.view.status.optimizers.values()
        settable = dict.fromkeys(key for each in optimizers for key in declared_arguments(each))
        if argument in settable:
            return f"Use run.set({argument}=...), which logs the change."
        if name in self.view.recipe.data.changeable_settings:
            return f"Use run.set_data({name}=...), which logs the change."
        if name in ("steps", "epochs"):
            return f"Use run.start({name}=...) or run.fit({name}=...)."
        if name in run_arguments:
            fix = "Use run.swap(optimizer)." if name == "optimizer" else "Make a new nk.Run."
            return f"A run's {name} cannot be assigned. {fix}"
        return (
            f"Assigning to run.{name} would have no effect. Change a run with set, set_data or "
            f"set_loss. For set: {checks.suggest(argument, settable)}"
        )

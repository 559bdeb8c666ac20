"""What computes steps: the weights, the optimizers' state, and a plan that updates both."""

from __future__ import annotations

import copy
import functools
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from nbkit.backend import Array, Buffer, Device, Plan, Program, elementwise, ops
from nbkit.base import random
from nbkit.batches.loading.device_batch import DeviceBatch
from nbkit.batches.loading.device_crops import cropping_of
from nbkit.inference.predictor import Predictor, Scored
from nbkit.nn import Parameter
from nbkit.nn.objective import PhaseBuffers, record_updates
from nbkit.nn.parameter import Weights
from nbkit.optim import Optimizer
from nbkit.optim.clipping import record_joint_clipping
from nbkit.optim.multi import parameters_by_group
from nbkit.run.engine.averaging import MovingAverage
from nbkit.run.engine.backup import Backup
from nbkit.run.engine.label_rate import rate_at
from nbkit.run.engine.overrides import Overrides
from nbkit.run.engine.profile import Timing, time_each
from nbkit.run.engine.state import Group, State, StepResult
from nbkit.run.recipe import Recipe

_SETTINGS = len(ops.Settings._fields)
_INACTIVE = ops.Settings(active=0.0)
_HALTED, _LOSS, _NORMS = 0, 1, 2
"""Places in the report that each step sends back. Groups' squared norms, then the loss's terms."""


class Engine:
    """A model and its optimizers on a device. Only one thread at a time uses an engine.

    A step has one or more phases. Each computes a loss and its mean gradient over the `batches`,
    and updates its group, or all groups. A subclass adds the gradients to the plan, and ends its
    constructor with `_record`. Without `keeps_statistics` only trained parameters are in the
    weights, and the rest is its job.
    """

    predictor: Predictor
    """Runs the model with its present weights."""
    _program: Program
    _needs_key = False
    """Whether a step reads the random key in the settings."""

    def __init__(self, recipe: Recipe, device: Device, keeps_statistics: bool = True) -> None:
        self._dtype = recipe.dtype_on(device)
        self._recipe, self._device = recipe, device
        self.arithmetic = recipe.arithmetic_on(device)
        """A name that engines share if they give the same bits."""
        self.before_tracing: Callable[[bool], None] = lambda is_step: None
        """May raise, to keep the user's code from being traced again."""
        self._model = copy.deepcopy(recipe.model)
        self._members = parameters_by_group(recipe.optimizer, self._model)
        # Group by group, so that each optimizer updates one stretch of memory.
        trained = [p for ps in self._members.values() for p in ps]
        kept = set(self._model.parameters().values() if keeps_statistics else trained)
        self._parameters = {key: p for key, p in self._model.parameters().items() if p in kept}
        self._keys = {parameter: key for key, parameter in reversed(self._parameters.items())}
        """A shared parameter has several keys, and its optimizer's state goes under the first."""
        self._weights = Weights(list(dict.fromkeys([*trained, *self._parameters.values()])), device)
        self._spans = {name: self._weights.span(ps) for name, ps in self._members.items()}
        self.optimizers = dict(recipe.optimizer.mapping)
        """By group. A change replaces the dict, so that other threads may keep it."""
        self._frozen: frozenset[str] = frozenset()
        self._counts = dict.fromkeys(self._members, 0)
        self._moments = {name: self._new_moments(name) for name in self._members}

        self._average: MovingAverage | None = None
        if recipe.ema is not None:
            values = self._weights.values[self._weights.span(trained)]
            self._average = MovingAverage(recipe.ema, values, device)

        # After the optimizers' settings come the moving average's share and the random keys.
        self._first_key = _SETTINGS * len(self._members) + bool(self._average)
        self._settings = device.zeros(self._first_key + 2 * recipe.accumulate)
        self._terms = _NORMS + len(self._members)
        self._report = device.zeros(self._terms + len(recipe.task.terms))
        self._sent: list[ops.Settings] = []
        self._launched: deque[tuple[list[float], set[str]]] = deque()
        """For each step whose result has not been taken, its rates and the groups it updates."""
        self.overrides, self.data = Overrides(), recipe.data
        """`data` is what the overrides make of the recipe's."""
        self._allocate_batch()

    def _rows_of(self, batch_size: int) -> range:
        return range(batch_size)

    def _allocate_batch(self) -> None:
        data = self.data
        self.rows = rows = self._rows_of(data.batch_size)
        """The rows of each batch that this engine computes."""
        count = self._recipe.accumulate
        self.batches = [DeviceBatch(data.layout, len(rows), self._device) for _ in range(count)]
        """Where the loader puts the batches of the next step."""
        arrays = self.batches[0].arrays
        cropping = cropping_of(data, arrays[0], arrays[-1], rows.start) if count == 1 else None
        self._channel = self._device.channel(self._settings, self._report, cropping)
        self.most_cropped = self._channel.most_cropped
        """Above 0 if the engine can cut its batches, from the windows of that many at a time."""

    def _new_moments(self, group: str) -> Array:
        span, rows = self._spans[group], len(self.optimizers[group].state_names)
        size = span.stop - span.start
        return self._device.zeros(rows * size).reshape(rows, size)

    def _reported(self, index: int) -> Buffer:
        return Buffer.of(self._report[index : index + 1])

    @property
    def device(self) -> Device:
        return self._device

    @property
    def frozen(self) -> frozenset[str]:
        """The groups that are not trained."""
        return self._frozen

    @frozen.setter
    def frozen(self, groups: frozenset[str]) -> None:
        if groups != self._frozen:
            self.rest()
            self._frozen = groups
            self._program = self._record()

    def override(self, overrides: Overrides) -> None:
        """Train with another loss or other data, or raise and change nothing."""
        if overrides == self.overrides:
            return
        self.rest()
        earlier, attributes = self.overrides, dict(vars(self))
        try:
            self.overrides, size = overrides, self.data.batch_size
            if not overrides.has_data_of(earlier):
                self.data = overrides.data(self._recipe)
            if self.data.batch_size != size:
                self._allocate_batch()
            self._follow_overrides(earlier, self.data.batch_size != size)
        except BaseException:
            vars(self).update(attributes)
            raise

    def _follow_overrides(self, earlier: Overrides, is_resized: bool) -> None:
        """Make steps use `overrides` in place of the `earlier` ones."""
        raise NotImplementedError

    def _record_gradients(
        self, plan: Plan, phase: PhaseBuffers, trained: list[Parameter]
    ) -> dict[Parameter, Buffer]:
        """Add what fills `phase.values` and each `grad`. Return the statistics' new values."""
        raise NotImplementedError

    def _record_ending(self, plan: Plan) -> None:
        """Add what follows a phase's updates."""

    def _groups_of(self, phase: str | None) -> list[str]:
        return list(self._members) if phase is None else [phase]

    def _has_halted(self) -> bool:
        return bool(self._device.download(self._report)[_HALTED])

    def _state_of(self, parameter: Parameter) -> list[Array]:
        """Return a parameter's weights and its optimizer's state, as views of the device's."""
        group = next(name for name, members in self._members.items() if parameter in members)
        origin = self._spans[group].start
        moments = (self._weights.part(row, parameter, origin) for row in self._moments[group])
        return [parameter.value, *moments]

    def _record(self) -> Program:
        """Compile a step. It leaves out the gradients that only frozen groups would need."""
        plan, task, halted = Plan(), self._recipe.task, self._reported(_HALTED)
        self._device.upload(self._weights.grads, np.zeros(1, np.float32))
        backup = Backup(self._changed_early(), self._device)
        backup.record_copying(plan)
        keys = list(map(Buffer.of, self._settings[self._first_key :].reshape(-1, 2)))
        loss = self._reported(_LOSS)
        terms = {name: self._reported(self._terms + i) for i, name in enumerate(task.terms)}
        for index, (group, names) in enumerate(task.phases.items()):
            values = [loss if group is None else terms[group], *(terms[name] for name in names)]
            phase = PhaseBuffers(group, keys, values, halted, self._dtype)
            active = [name for name in self._groups_of(group) if name not in self._frozen]
            trained = [parameter for name in active for parameter in self._members[name]]
            statistics = self._record_gradients(plan, phase, trained)
            if group is not None:
                plan.add((elementwise.accumulate if index else elementwise.copy)(values[0], loss))
            self._record_updates(plan, self._groups_of(group))
            record_updates(plan, statistics, halted)
            self._record_ending(plan)
        backup.record_restoring(plan, halted)
        if self._average is not None:
            share = self._settings[self._first_key - 1 : self._first_key]
            self._average.record(plan, Buffer.of(share), halted)
        program = plan.compile(self._device)
        if not hasattr(self, "_program"):  # The first follows from the recipe alone.
            choices = [*filter(None, map(self._device.kernels_of, program.operations))]
            if choices:
                self.arithmetic += f", choice of kernels {zlib.crc32(repr(choices).encode()):08x}"
        self._backup = backup
        return program

    def _changed_early(self) -> list[Array]:
        """Return the arrays that a step changes before it has computed its last loss."""
        *earlier, _ = self._recipe.task.phases
        groups = [name for name in earlier if name is not None and name not in self._frozen]
        arrays = [self._weights.values[self._spans[name]] for name in groups]
        arrays += [self._moments[name] for name in groups]
        if earlier or self._recipe.accumulate > 1:  # The running statistics.
            arrays.append(self._weights.values[max(span.stop for span in self._spans.values()) :])
        return arrays

    def _record_updates(self, plan: Plan, groups: list[str]) -> None:
        """Add some groups' updates, which do nothing unless all that is reported is finite."""
        places = {name: index for index, name in enumerate(self._members)}
        grads = {name: Buffer.of(self._weights.grads[self._spans[name]]) for name in groups}
        norms = {name: self._reported(_NORMS + places[name]) for name in groups}
        active = [name for name in groups if name not in self._frozen]
        for name, norm in norms.items():
            plan.add(
                elementwise.squared_norm(grads[name], norm)
                if name in active
                else elementwise.fill(norm, 0)
            )
        halted = self._reported(_HALTED)
        plan.add(ops.Guard(Buffer.of(self._report[_LOSS:]), halted))
        rows = self._settings[: _SETTINGS * len(places)].reshape(-1, _SETTINGS)
        settings = {name: Buffer.of(rows[places[name]]) for name in active}
        if (limit := self._recipe.gradient_clip_norm) is not None and active:
            settings = record_joint_clipping(plan, limit, settings, norms)
        if own := [name for name in active if self.optimizers[name].kernel_rule is None]:
            update = functools.partial(self._own_updates, own)
            plan.add(ops.Call(update, tuple(settings[name] for name in own)))
        for name in active:
            if (kernel := self.optimizers[name].kernel_rule) is not None:
                plan.add(
                    ops.Update(
                        Buffer.of(self._weights.values[self._spans[name]]),
                        grads[name],
                        Buffer.of(self._moments[name]),
                        settings[name],
                        norms[name],
                        halted,
                        kernel,
                    )
                )

    def _own_updates(self, groups: list[str], *arrays: Array) -> None:
        """Apply the optimizers that have no kernel, given each one's settings on the device."""
        if (report := self._device.download(self._report).tolist())[_HALTED]:
            return
        changed = []
        for name, array in zip(groups, arrays, strict=True):
            index = list(self._members).index(name)
            settings = self._sent[index]
            if self._recipe.gradient_clip_norm is not None:
                clipped = ops.Settings(*self._device.download(array).tolist())
                settings = settings._replace(clip_norm=clipped.clip_norm)
            changed += self._own_update(name, settings, report[_NORMS + index])
        for array, new in changed:
            array[...] = new

    def _own_update(
        self, group: str, settings: ops.Settings, squared_norm: float
    ) -> list[tuple[Array, Array]]:
        """Return a group's arrays, each with an updated copy, so that an error changes nothing."""
        span, optimizer = self._spans[group], self.optimizers[group]
        values, moments = self._weights.values[span].copy(), self._moments[group].copy()
        for p in self._members[group]:
            value, *state = (self._weights.part(a, p, span.start) for a in (values, *moments))
            optimizer.update_with_arrays(value, p.grad, state, settings, squared_norm)
        return [(self._weights.values[span], values), (self._moments[group], moments)]

    @property
    def pending(self) -> int:
        """The number of steps that were started, and whose results have not been taken."""
        return len(self._launched)

    @property
    def most_steps(self) -> int:
        """The number of steps with windows that one call of `step` may start."""
        return self.most_cropped if len(self._program.segments) == 1 else 1

    def step(self, step: int, windows: np.ndarray | None = None) -> None:
        """Start step number `step` on `batches`, or from there one for each batch of `windows`."""
        settings, rates = list[list[float]](), list[list[float]]()
        try:
            for ahead in range(1 if windows is None else len(windows)):
                settings.append(self._settings_of(step + ahead, ahead))
                rates.append([group.rate for group in self._sent])
        finally:  # If a schedule raises, the steps before that one are taken all the same.
            if settings:
                windows = None if windows is None else windows[: len(settings)]
                self._launch(settings, windows)
                updated = self._updated_groups()
                self._count(updated, len(settings))
                self._launched += [(each, updated) for each in rates]

    def _launch(self, settings: list[list[float]], windows: np.ndarray | None) -> None:
        try:
            self._channel.start(self._program.segments, settings, windows)
        except BaseException:  # The user's code has raised, perhaps after an earlier phase.
            self._backup.restore()
            self._device.upload(self._report, np.zeros(1, np.float32))
            raise

    def _settings_of(self, step: int, ahead: int) -> list[float]:
        """Return the settings array for a step that comes `ahead` steps after the next."""
        recipe = self._recipe
        epoch, keys = step / recipe.steps_per_epoch, [0, 0] * recipe.accumulate
        if self._needs_key:
            keys = random.step_key(recipe.seed, step, recipe.accumulate)
        self._sent = [
            _INACTIVE
            if name in self._frozen
            else optimizer.settings_of_update(epoch, self._counts[name] + ahead + 1)
            for name, optimizer in self.optimizers.items()
        ]
        if labelled_at := self.overrides.labelled_at:
            place = step, recipe.steps_per_epoch, labelled_at
            self._sent = [
                sent if sent is _INACTIVE else sent._replace(rate=rate_at(optimizer, *place))
                for sent, optimizer in zip(self._sent, self.optimizers.values(), strict=True)
            ]
        share = [self._average.share(step)] if self._average else []
        return [*itertools.chain(*self._sent, share, keys)]

    def rest(self) -> None:
        """Note that no step will follow for now."""

    def score(self, arrays: Sequence[np.ndarray], seed: int) -> Scored:
        """Return a held-out batch's outputs and the recipe's loss. `seed` decides any draws."""
        raise NotImplementedError

    def _updated_groups(self) -> set[str]:
        """Return the groups that the steps which were started last update."""
        return self._counts.keys() - self.frozen

    def _count(self, groups: set[str], steps: int) -> None:
        for name in groups:
            self._counts[name] += steps

    def results(self, wait: bool) -> list[StepResult]:
        """Return the finished steps. One that is not finite comes last: later ones are dropped."""
        results = []
        for report in self._channel.collect(wait):
            rates, updated = self._launched.popleft()
            norms, terms = report[_NORMS : self._terms], report[self._terms :]
            results.append(StepResult(not report[_HALTED], report[_LOSS], rates, norms, terms))
            if report[_HALTED]:
                self._channel.collect(wait=True)
                for groups in updated, *(later for _, later in self._launched):
                    self._count(groups, -1)
                self._launched.clear()
                self._device.upload(self._report, np.zeros(self._report.shape, np.float32))
                break
        return results

    def use(self, group: str, optimizer: Optimizer) -> None:
        """Change a group's optimizer. One of another class starts from zero state."""
        earlier = self.optimizers[group]
        self.optimizers = self.optimizers | {group: optimizer}
        if optimizer.class_in_use is not earlier.class_in_use:
            self._moments[group], self._counts[group] = self._new_moments(group), 0
            self._program = self._record()

    def reset(self, group: str) -> None:
        """Set a group's optimizer state to zero."""
        self._device.upload(self._moments[group], np.zeros(1, np.float32))
        self._counts[group] = 0

    def _moment_views(self, group: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return views, in PyTorch's layouts, of a host array shaped like a group's state."""
        origin, part = self._spans[group].start, self._weights.part
        return {
            f"{self._keys[p]}/{name}": part(row, p, origin).transpose(p.axes)
            for name, row in zip(self.optimizers[group].state_names, rows, strict=True)
            for p in self._members[group]
        }

    def _weight_views(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return views of a host array that is laid out like the weights, or like their start."""
        part, starts = self._weights.part, self._weights.starts
        inside = {key: p for key, p in self._parameters.items() if starts[p] < values.size}
        return {key: part(values, p).transpose(p.axes) for key, p in inside.items()}

    def _upload(self, array: Array, weights: dict[str, np.ndarray]) -> None:
        values = np.zeros(array.shape, np.float32)
        for key, view in self._weight_views(values).items():
            view[...] = weights[key]
        self._device.upload(array, values)

    def _averages(self) -> dict[str, np.ndarray]:
        average = self._average
        return self._weight_views(self._device.download(average.values)) if average else {}

    def averaged_weights(self) -> AbstractContextManager[None]:
        """Have `predictor` use averaged weights meanwhile, if the run or an optimizer has any."""
        return self._average.in_place_of_weights() if self._average else nullcontext()

    def get_state(self) -> State:
        moments: dict[str, np.ndarray] = {}
        groups = {}
        for name, optimizer in self.optimizers.items():
            moments |= self._moment_views(name, self._device.download(self._moments[name]))
            groups[name] = Group(optimizer, self._counts[name], name in self.frozen)
        return State(self.get_weights(), moments, groups, self.overrides, self._averages())

    def set_state(self, state: State) -> None:
        """Load a state. If it has no moments they are zero, and no averages, the weights."""
        self.override(state.overrides)
        self._upload(self._weights.values, state.weights)
        if self._average is not None:
            self._upload(self._average.values, state.get_weights(averaged=True))
        for name, group in state.groups.items():
            self.use(name, group.optimizer)
            rows = np.zeros(self._moments[name].shape, np.float32)
            for key, view in self._moment_views(name, rows).items():
                view[...] = state.moments[key] if state.moments else 0
            self._device.upload(self._moments[name], rows)
            self._counts[name] = group.count
        self.frozen = frozenset(name for name, group in state.groups.items() if group.frozen)

    def time_operations(self) -> list[Timing]:
        """Time each operation of a step. The caller must restore the state afterwards."""
        try:
            return time_each(
                self._program, self._device, lambda: self._device.download(self._report)
            )
        finally:
            self._device.upload(self._report, np.zeros(1, np.float32))

    def get_gradients(self) -> dict[str, np.ndarray]:
        """Return the gradients of the last step."""
        return self._weight_views(self._device.download(self._weights.grads))

    def get_weights(self, averaged: bool = False) -> dict[str, np.ndarray]:
        weights = self._weight_views(self._device.download(self._weights.values))
        return weights | self._averages() if averaged else weights

"""The engine for a PyTorch module: PyTorch computes the gradients, and nbkit's kernels update.

The module's trained parameters are views of the engine's weights, so nothing is copied back. A
group with a `TorchOptimizer` is updated by an instance of its class, in those same weights.
"""

from __future__ import annotations

import functools
import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nbkit.backend import BFLOAT16, Array, Buffer, Device, Plan, ops
from nbkit.backend.cpu.threads import chosen_threads
from nbkit.base import random
from nbkit.inference.predictor import Scored
from nbkit.interop.torch import tree
from nbkit.interop.torch.copying import bypass_compiler
from nbkit.interop.torch.losses import LossValue
from nbkit.interop.torch.model import TorchModel
from nbkit.interop.torch.predictor import TorchPredictor
from nbkit.interop.torch.randomness import Seeded
from nbkit.interop.torch.runner import Runner, has_statistics
from nbkit.interop.torch.state import ModuleState
from nbkit.interop.torch.step import Fields, TorchStep
from nbkit.interop.torch.undo import Undo
from nbkit.interop.torch.values import as_array, copy_from_array
from nbkit.nn import Parameter
from nbkit.nn.objective import PhaseBuffers
from nbkit.optim import Optimizer, TorchOptimizer
from nbkit.optim.torch_instance import STORED, TorchInstance
from nbkit.run.engine.engine import Engine
from nbkit.run.engine.overrides import Overrides
from nbkit.run.engine.profile import REPEATS, Timing
from nbkit.run.engine.state import State
from nbkit.run.recipe import Recipe

_PASSES, _FINISH = "Passes", "Finish"


class _DrewInBackwardError(Exception):
    """The module has begun to draw numbers again in its backward pass, and got other ones."""


class TorchEngine(Engine):
    _model: TorchModel
    predictor: TorchPredictor

    def __init__(self, recipe: Recipe, device: Device) -> None:
        super().__init__(recipe, device, keeps_statistics=False)
        model = self._model
        self._runner = runner = Runner(model.module, model.forms, device, model.habits)
        runner.is_training_here = True
        if not model.may_compile:
            bypass_compiler(runner.module)
        data, is_half = recipe.data, self._dtype == BFLOAT16
        self._loss = TorchStep(
            recipe.loss, data.layout, runner, recipe.task.head, data.may_ignore, is_half
        )
        for loss in runner.losses.values():
            loss.requires_grad_(False)
        self._step = 0
        self._held: list[torch.nn.Module] = []
        """The submodules of frozen groups that have running statistics."""
        self._threads = chosen_threads() or torch.get_num_threads()
        threads = f" on {self._threads} threads" * (runner.device.type == "cpu")
        self.arithmetic += f", PyTorch {torch.__version__}{threads}"
        tensors = tree.tensors(runner.module)
        self._tensors = {p: tensors[key] for p, key in self._keys.items()}
        self._others = [key for key in tensors if key not in self._parameters]
        """The keys of the buffers, and of the parameters that no optimizer trains."""
        with runner.active():
            self._values = {p: torch.from_dlpack(p.value).permute(p.axes) for p in self._keys}
            self._grads = {p: torch.from_dlpack(p.grad).permute(p.axes) for p in self._keys}
            self._addresses = [self._values[parameter].data_ptr() for parameter in self._tensors]
            self._attach()
            self._state = ModuleState(runner.module, runner.losses)
            self._start = self._before = runner.undo(with_parameters=False)
            self._start.restore()  # Its copies can be resized, unlike buffers that NumPy has seen.
        self._untrained = {
            k: tensors[k] for k in self._others if type(tensors[k]) is not torch.Tensor
        }
        self._reached: set[Parameter] = set()
        """The parameters that have a gradient in the present phase."""
        self._unused: list[tuple[Any, Any]] = []
        self._idle: dict[str, bool] = {}
        """For each group, whether none of its parameters has a gradient in the present step."""
        self._instances: dict[str, TorchInstance] = {}
        self._before_updates: dict[str, Undo] = {}
        """What takes back the present step's update, for each of the `_instances` that made one."""
        for group in self._members:
            self._new_instance(group)
        self._inputs: dict[int, tuple[list[Any], Fields]] = {}
        """The arrays of each of the `batches` when it was last used, and their tensors."""
        self.predictor = self._model.predictor_for(runner)
        self._program = self._record()

    def _new_instance(self, group: str) -> None:
        self._instances.pop(group, None)
        if isinstance(optimizer := self.optimizers[group], TorchOptimizer):
            with self._runner.active():
                weights = [self._values[parameter] for parameter in self._members[group]]
                self._instances[group] = TorchInstance(optimizer, weights)

    def use(self, group: str, optimizer: Optimizer) -> None:
        is_another = optimizer.class_in_use is not self.optimizers[group].class_in_use
        super().use(group, optimizer)
        if is_another:
            self._new_instance(group)

    def reset(self, group: str) -> None:
        super().reset(group)
        self._new_instance(group)

    def _own_update(
        self, group: str, settings: ops.Settings, squared_norm: float
    ) -> list[tuple[Array, Array]]:
        if not isinstance(optimizer := self.optimizers[group], TorchOptimizer):
            return super()._own_update(group, settings, squared_norm)
        instance, members = self._instances[group], self._members[group]
        self._before_updates[group] = instance.undo()
        gradients = [self._grads[p] if p in self._reached else None for p in members]
        seed = self._seed(random.Purpose.UPDATE, list(self._members).index(group))
        instance.step(optimizer, gradients, settings, squared_norm, seed)
        return []

    def _seed(self, purpose: random.Purpose, number: int) -> int:
        return int(random.bits(self._recipe.seed, purpose, self._step, 1, number)[0])

    def _take_step_back(self) -> None:
        while self._before_updates:
            self._before_updates.popitem()[1].restore()
        self._before.restore()

    def _follow_overrides(self, earlier: Overrides, is_resized: bool) -> None:
        modules = tree.submodules(self._runner.module)
        held = (modules[path] for path in self.overrides.held_layers(self._recipe))
        self._held = list(filter(has_statistics, held))
        if is_resized:
            self._program = self._record()

    def _attach(self) -> None:
        """Make each parameter a view of the weights, also if a `forward` has assigned its data."""
        for parameter in self._detached():
            self._tensors[parameter].data = self._values[parameter]

    def _detached(self) -> list[Parameter]:
        """Return the parameters whose tensors are no longer views of the weights."""
        addresses = list(map(torch.Tensor.data_ptr, self._tensors.values()))
        if addresses == self._addresses:
            return []
        return list(itertools.compress(self._tensors, map(operator.ne, addresses, self._addresses)))

    def _ask_for_gradients(self) -> None:
        """With several phases, one may differentiate through what a frozen group computes."""
        is_phased = None not in self._recipe.task.phases
        for group, members in self._members.items():
            for parameter in members:
                self._tensors[parameter].requires_grad_(is_phased or group not in self._frozen)
        for tensor in self._untrained.values():
            tensor.requires_grad, tensor.grad = False, None

    def _record_gradients(
        self, plan: Plan, phase: PhaseBuffers, trained: list[Parameter]
    ) -> dict[Parameter, Buffer]:
        self._ask_for_gradients()
        with self._runner.active():
            reported = [torch.from_dlpack(value.array) for value in phase.values]
        differentiate = functools.partial(self._differentiate, phase.group, trained, reported)
        plan.add(ops.Call(differentiate, (), label=_PASSES))
        return {}

    def _record_ending(self, plan: Plan) -> None:
        plan.add(ops.Call(self._finish, (), label=_FINISH))

    def step(self, step: int, windows: np.ndarray | None = None) -> None:
        self._step = step
        if torch.get_num_threads() != self._threads:  # PyTorch's sums depend on it.
            torch.set_num_threads(self._threads)
        with self._runner.active():
            self._before = self._runner.undo(self._runner.habits.changes_parameters)
            try:
                try:
                    super().step(step, windows)
                except _DrewInBackwardError:
                    self._take_step_back()
                    super().step(step, windows)
            except BaseException:
                self._take_step_back()
                raise
            self._before_updates.clear()

    def score(self, arrays: Sequence[np.ndarray], seed: int) -> Scored:
        return self.predictor.scored(self._recipe.loss, self.data.layout, arrays, seed=seed)

    @contextmanager
    def _statistics_held(self) -> Iterator[None]:
        training = [module for module in self._held if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def _tensors_of(self, index: int) -> Fields:
        arrays = self.batches[index].arrays
        if index not in self._inputs or self._inputs[index][0] is not arrays:
            self._inputs[index] = arrays, list(map(torch.from_dlpack, arrays))
        return self._inputs[index][1]

    def _loss_of(self, group: str | None, index: int) -> LossValue:
        return self._loss(group, self._tensors_of(index), self.overrides.loss_weights)

    def _forward_and_backward(
        self, group: str | None, index: int, seeded: Seeded | None = None
    ) -> LossValue:
        for tensor in self._tensors.values():
            tensor.grad = None
        if self._recipe.has_training_step:  # One for a GAN often turns `requires_grad` off.
            self._ask_for_gradients()
        own = None if group is None else [self._tensors[p] for p in self._members[group]]
        with torch.enable_grad(), self._statistics_held():
            value = self._loss_of(group, index)
            drawn = seeded and seeded.draws
            if value.total.requires_grad and group not in self._frozen:
                value.total.backward(inputs=own)
        if seeded and seeded.draws != drawn:
            self._runner.habits.draws = "backward"
            raise _DrewInBackwardError
        return value

    def _pass_number(self, group: str | None, index: int) -> int:
        return list(self._recipe.task.phases).index(group) * self._recipe.accumulate + index

    def _with_seeded_numbers(self, group: str | None, index: int) -> LossValue:
        runner = self._runner
        seed = self._seed(random.Purpose.MODEL, self._pass_number(group, index))
        if runner.habits.draws == "backward":
            # Activation checkpointing draws again, from a saved state of the default generator.
            with runner.python_numbers(seed), Seeded(seed).as_default(runner.device):
                return self._forward_and_backward(group, index)
        with runner.python_numbers(seed), Seeded(seed) as seeded:
            return self._forward_and_backward(group, index, seeded)

    def _differentiate(
        self, group: str | None, trained: list[Parameter], reported: list[torch.Tensor]
    ) -> None:
        """Write a phase's values and gradients, as means over the batches."""
        names, count, reached = self._recipe.task.phases[group], len(self.batches), set[Parameter]()
        if count > 1:
            torch._foreach_zero_([*reported, *(self._grads[parameter] for parameter in trained)])
        for index in range(count):
            self._attach()
            total, terms, _ = self._with_seeded_numbers(group, index)
            self._check_pass(names, terms)
            with torch.no_grad():
                for place, value in zip(reported, [total, *(terms[n] for n in names)], strict=True):
                    place.copy_(value) if count == 1 else place.add_(value, alpha=1 / count)
                for parameter in self._detached():
                    self._values[parameter].copy_(self._tensors[parameter])
                found = {p: grad for p in trained if (grad := self._tensors[p].grad) is not None}
                reached.update(found)
                places = [self._grads[parameter] for parameter in found]
                gradients = [
                    g if g.layout is torch.strided else g.to_dense() for g in found.values()
                ]
                if found and count == 1:
                    torch._foreach_copy_(places, gradients)
                elif found:
                    torch._foreach_add_(places, gradients, alpha=1 / count)
        for parameter in (p for p in trained if p not in reached):
            self._grads[parameter].zero_()
        self._reached, self._unused = self._pooled(trained, reached, reported), []
        for parameter in (p for p in trained if p not in self._reached):
            self._unused += [(part, part.copy()) for part in self._state_of(parameter)]
        for name in self._groups_of(group):
            self._idle[name] = self._reached.isdisjoint(self._members[name])

    def _updated_groups(self) -> set[str]:
        """A step without gradients must not advance Adam's bias correction."""
        return {name for name in super()._updated_groups() if not self._idle.get(name)}

    def _pooled(
        self, trained: list[Parameter], reached: set[Parameter], reported: list[torch.Tensor]
    ) -> set[Parameter]:
        """Add in what other ranks computed, if any did. Return the parameters that any reached."""
        return reached

    def _check_pass(self, names: Sequence[str], terms: Mapping[str, Any]) -> None:
        if terms.keys() != set(names):
            raise ValueError(
                f"The loss must give the same terms in every step. It gave {list(names)} at first, "
                f"and now gives {list(terms)}. Give 0 for a term that does not apply."
            )
        for key, tensor in self._untrained.items():
            if tensor.grad is not None:
                raise ValueError(
                    f"The module has turned on requires_grad for {key}, but a run trains only "
                    "parameters that have it from the start. Give it a group in a MultiOptimizer, "
                    "and use run.freeze and run.unfreeze."
                )

    def _finish(self) -> None:
        """Undo what must not change: a parameter with no gradient, and a failed step's state."""
        self._attach()
        for part, before in self._unused:
            part[...] = before
        if self._has_halted():
            self._take_step_back()

    def _other_tensors(self) -> dict[str, Any]:
        module = self._runner.module
        return {key: functools.reduce(getattr, key.split("."), module) for key in self._others}

    def get_weights(self, averaged: bool = False) -> dict[str, np.ndarray]:
        with self._runner.active():
            others = self._state.arrays()
            for key, tensor in self._other_tensors().items():
                if self._state.is_fixed(key, tensor):
                    others[key] = as_array(tensor.detach().to("cpu", copy=True))
                else:  # The arrays have its value. The keys and the shapes stay those of step 0.
                    first = self._recipe.model.parameters()[key]
                    others[key] = first.value.transpose(first.axes)
        return super().get_weights(averaged) | others

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        with self._runner.active(), super().averaged_weights(), ExitStack() as stack:
            for instance in self._instances.values():
                stack.enter_context(instance.evaluation_weights())
            yield

    def _averages(self) -> dict[str, np.ndarray]:
        if not any(optimizer.averages_weights for optimizer in self.optimizers.values()):
            return super()._averages()
        with self.averaged_weights():
            return super().get_weights()

    def get_state(self) -> State:
        state, own = super().get_state(), dict[str, np.ndarray]()
        with self._runner.active():
            for group, instance in self._instances.items():
                own |= {f"{group}/{key}": array for key, array in instance.arrays().items()}
        return replace(state, moments=state.moments | own)

    def set_state(self, state: State) -> None:
        with self._runner.active(), torch.no_grad():
            self._start.restore()
            loaded = self._state.load(state.weights, self._runner.device)
            for key, tensor in self._other_tensors().items():
                if key not in loaded:
                    copy_from_array(tensor, state.weights[key])
            self._attach()
        super().set_state(state)
        for group in list(self._instances):
            self._new_instance(group)
            if state.moments:
                with self._runner.active():
                    self._instances[group].load(*(state.moments[f"{group}/{k}"] for k in STORED))
        self._ask_for_gradients()

    def time_operations(self) -> list[Timing]:
        """Time each innermost submodule's forward pass, and then all the rest of a step."""
        seconds, hooks = defaultdict[str, float](float), []

        def mark(path: str, sign: int, *_: Any) -> None:
            self._device.download(self._report)  # This waits for a GPU.
            seconds[path] += sign * time.perf_counter()

        modules = dict(self._runner.module.named_modules())
        for path, module in modules.items():
            if not list(module.children()):
                hooks.append(module.register_forward_pre_hook(functools.partial(mark, path, -1)))
                hooks.append(module.register_forward_hook(functools.partial(mark, path, 1)))
        try:
            with self._runner.active():
                timings = super().time_operations()
        finally:
            self._before_updates.clear()
            for hook in hooks:
                hook.remove()
        rows = [
            Timing(path or "model", type(modules[path]).__name__, 1e3 * each / REPEATS, None)
            for path, each in seconds.items()
        ]
        passes = sum(row.milliseconds for row in timings if row.operation == _PASSES)
        rest = max(passes - sum(row.milliseconds for row in rows), 0)
        updates = [row for row in timings if row.operation not in (_PASSES, _FINISH)]
        return [*rows, Timing("", "Loss and backward", rest, None), *updates]

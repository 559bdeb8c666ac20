"""A PyTorch module in the place of a model, for the runs that PyTorch computes."""

from __future__ import annotations

import copy
import html
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbkit.backend import Device, Shape, get_device
from nbkit.base import code, random
from nbkit.batches import Batches
from nbkit.batches.layout import Form
from nbkit.graph.receptive_field import Fields
from nbkit.inference.inspection import dead_shares
from nbkit.inference.predictor import new_predictor
from nbkit.interop.torch import copying, diagnosis, tree, undo
from nbkit.interop.torch.predictor import TorchPredictor
from nbkit.interop.torch.randomness import Seeded
from nbkit.interop.torch.runner import Habits, Runner
from nbkit.interop.torch.state import ModuleState
from nbkit.interop.torch.tree import _Tree
from nbkit.interop.torch.trial import TRIAL_SAMPLES, tried
from nbkit.interop.torch.values import as_array, in_memory_order
from nbkit.nn.layer_base import OTHER_STATE
from nbkit.nn.losses import Loss
from nbkit.nn.objective import OutputSpec, output_spec
from nbkit.nn.parameter import Parameter, view_of_array
from nbkit.nn.tracing import receptive_field


def _parameter(key: str, tensor: torch.Tensor) -> Parameter:
    """Return a parameter that shares a tensor's memory, and has its type and its layout."""
    if tensor.is_floating_point() and tensor.dtype != torch.float32 and tensor.requires_grad:
        raise TypeError(
            f"{key} is {tensor.dtype}, but nbkit trains float32. Use module.float(), or freeze "
            "that part with .requires_grad_(False)."
        )
    if tensor.is_complex() or tensor.is_sparse:
        raise TypeError(f"{key} is a {tensor.layout} {tensor.dtype}, which nbkit cannot store.")
    order = in_memory_order(tensor)
    return view_of_array(as_array(tensor.permute(order)), np.argsort(order).tolist())


def _check_type(key: str, tensor: torch.Tensor, stored: np.ndarray) -> None:
    """Raise if a stored weight has another type, so that it would be rounded or misread."""
    saved = "bfloat16" if stored.dtype == np.uint16 else stored.dtype.name
    if (own := str(tensor.dtype).removeprefix("torch.")) != saved and "float" in saved:
        raise ValueError(f"{key} was {saved}, but is {own}. Use .to(torch.{saved}) on that part.")


class _Findings(dict[Any, Any]):
    """What has been found out about a module by running it, which its copies share."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _Findings:
        return self


class TorchModel(_Tree):
    """Holds a module on the CPU, in its training mode. The parameters are views of its tensors."""

    has_native_graph = False
    may_compile = True
    """Whether a module from `torch.compile` is to take its steps compiled."""

    def __init__(self, module: torch.nn.Module, shape: Shape, form: Form) -> None:
        super().__init__()
        self.module, self.input_shape, self.forms = module, shape, (form, Form())
        self.target_rank, self.habits, self._findings = len(shape) + 1, Habits(), _Findings()
        vars(self)["_given"] = None
        self._mirror()
        self._description = self._described()
        """Of the module as it was given. Training may add buffers, or resize them."""

    def _mirror(self) -> None:
        self._inner, self.params, self.untrained_params = {}, {}, {}
        tensors, made = tree.tensors(self.module), dict[int, Parameter]()
        held = {key: made.setdefault(id(t), _parameter(key, t)) for key, t in tensors.items()}
        trained = {
            key: held.pop(key)
            for key, tensor in tensors.items()
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and tensor.numel()
        }
        kinds = {path: type(inner).__name__ for path, inner in tree.submodules(self.module).items()}
        self._grow(kinds, trained, held)

    def __getstate__(self) -> dict[str, Any]:
        views = "_inner", "params", "untrained_params"
        state = {name: value for name, value in vars(self).items() if name not in views}
        return state | {"hooks": copying.gradient_hooks(self.module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        hooks = state.pop("hooks")
        vars(self).update(state)
        if not copying.gradient_hooks(self.module):  # Pickling drops them.
            copying.add_gradient_hooks(self.module, hooks)
        self._mirror()

    def __deepcopy__(self, memo: dict[int, Any]) -> TorchModel:
        memo[id(self.module)], twin = copying.copied(self.module), type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__() | {"hooks": []}, memo))
        return twin

    def state_views(self) -> dict[str, np.ndarray]:
        return super().state_views() | ModuleState(self.module).arrays()

    def fixed_parameter_types(self) -> dict[str, str]:
        parameters = self.module.named_parameters(remove_duplicate=False)
        fixed = ((key, p) for key, p in parameters if not p.requires_grad)
        return {key: str(p.dtype).removeprefix("torch.") for key, p in fixed}

    def bfloat16_keys(self) -> set[str]:
        return {key for key, t in tree.tensors(self.module).items() if t.dtype == torch.bfloat16}

    def stop_compiling(self) -> None:
        self.may_compile = False

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the weights, and the rest of the module's state if that is among them."""
        weights = {key: value for key, value in state.items() if key not in OTHER_STATE}
        loaded = ModuleState(self.module).load(state, torch.device("cpu"))
        self._mirror()
        for key, tensor in tree.tensors(self.module).items():
            if key in weights and key not in loaded and tensor.is_floating_point():
                _check_type(key, tensor, weights[key])
        present = {k: v for k, v in self.state_dict().items() if k in loaded} if loaded else {}
        super().load_state_dict({k: v for k, v in weights.items() if k not in loaded} | present)
        self._findings.pop("originals", None)

    @classmethod
    def of(cls, given: torch.nn.Module, shape: Shape, form: Form, seed: int) -> TorchModel:
        """Return a model with a copy of a user's module. Lazy layers get weights from `seed`."""
        diagnosis.check_copyable(given)
        diagnosis.warn_of_computed_parameters(given)
        module = copying.copied(given)
        vars(module).pop(tree.TRAINED_ON, None)
        # If the whole is in training mode, any parts that are in evaluation mode stay so.
        kept = [training or not module.training for training in undo.modes_of(module)]
        module.train()
        modes = [own and wanted for own, wanted in zip(undo.modes_of(module), kept, strict=True)]
        if any(map(torch.nn.parameter.is_lazy, tree.tensors(module).values())):
            key = int(random.bits(seed, random.Purpose.WEIGHTS, 0, 1)[0])
            with torch.no_grad(), Seeded(key), copying.bypass_compiler(module):
                module.eval()
                with diagnosis.lazy_layers_filled(module):
                    Runner(module, (form, form))(torch.zeros(TRIAL_SAMPLES, *shape))
        undo.set_modes(module, modes)
        model = cls(module, shape, form)
        model._findings["originals"] = set(map(id, given.parameters()))
        return model

    def runner(self, device: Device | None = None) -> Runner:
        """Return a runner with a copy of the module."""
        return Runner(copying.copied(self.module), self.forms, device, self.habits)

    def predictor_for(self, runner: Runner) -> TorchPredictor:
        return TorchPredictor(self, runner, self.target_rank, self._findings)

    def new_predictor(self, device: Device) -> TorchPredictor:
        return self.predictor_for(self.runner(device))

    def receptive_field(self) -> Fields | None:
        findings = self._findings
        return findings["field"] if "field" in findings else self._on_cpu().field

    def _on_cpu(self) -> TorchPredictor:
        return self.new_predictor(get_device("reference"))

    def dead_shares(self, batch: np.ndarray, device: Device) -> dict[str, float]:
        with device.active():
            return self.new_predictor(device).dead_shares(batch)

    def output_shape(self, shape: Shape) -> Shape:
        return self._on_cpu().output_shape(tuple(shape))

    def output_spec(self, loss: Loss, data: Batches, training: bool) -> OutputSpec:
        originals = self._findings.pop("originals", None) if training else None
        return tried(self, loss, data, training, originals)

    def for_user(self) -> torch.nn.Module:
        tree.note_training(self.module, self.built_input_shape(), self.image_encoding)
        return self.module.eval()

    def held_user_types(self) -> list[Any]:
        kinds = dict.fromkeys(type(inner) for inner in self.module.modules())
        return [kind for kind in kinds if not code.is_installed(kind)]

    def _arguments(self) -> dict[str, Any]:
        return {}

    def config(self) -> dict[str, Any]:
        """Return a description, from which the module can be recognised but not made."""
        return {"type": "TorchModel", **self._description, "input": self.forms[0]}

    def _described(self) -> dict[str, Any]:
        layers = {
            path or "class": re.sub(r" at 0x\w+", "", f"{type(m).__name__}({m.extra_repr()})")
            for path, m in tree.submodules(self.module).items()
        }
        trained = set(self.all_trained_params())
        tensors = {
            key: f"{list(p.shape)}{', trained' * (p in trained)}"
            for key, p in self.parameters().items()
        }
        return {"modules": layers, "tensors": tensors}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Any:
        raise TypeError("A PyTorch module cannot be made from its description.")

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self.module))}</pre>"


# What these functions learn from a model's graph, a PyTorch module has to be run for.
new_predictor.register(TorchModel, TorchModel.new_predictor)
receptive_field.register(TorchModel, TorchModel.receptive_field)
dead_shares.register(TorchModel, TorchModel.dead_shares)
output_spec.register(TorchModel, TorchModel.output_spec)

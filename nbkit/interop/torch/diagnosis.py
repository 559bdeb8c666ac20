"""Finds what a PyTorch module or its loss does that a run of a copy would silently miss."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from nbkit.base import checks
from nbkit.interop.torch.state import check_extra_state
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep

_LISTS = torch.nn.ParameterList, torch.nn.ParameterDict
_RETURN_IT = "have forward return it after the output, as the loss gets the whole tuple"


def check_copyable(module: torch.nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript. Pass the module from before torch.jit compiled it.")
    check_extra_state(module)


@contextmanager
def lazy_layers_filled(module: torch.nn.Module) -> Iterator[None]:
    """Raise if what is done in this context leaves a lazy layer without its weights."""
    fix = "Call each lazy layer once before you give the module to the run, or give it its size."
    try:
        yield
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"The module's forward cannot take one batch: {error}. {fix}") from error
    for key, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter):
            raise ValueError(f"The module's forward leaves {key} without a size. {fix}")


def warn_of_computed_parameters(module: torch.nn.Module) -> None:
    own = set(map(id, module.parameters()))
    for path, inner in module.named_modules():
        for name, value in vars(inner).items():
            if not torch.is_tensor(value) or value.is_leaf:
                continue
            sources = _parameters_of(value)
            if all(isinstance(p, torch.nn.Parameter) and id(p) not in own for p in sources):
                checks.warn(
                    f"{f'{path}.{name}'.lstrip('.')} was computed from a Parameter, so it is no "
                    "parameter itself and is never trained. Put the arithmetic inside, as in "
                    "nn.Parameter(0.1 * torch.ones(4)). For a constant, add .detach()."
                )


def backward_functions(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Yield each node of the autograd graph behind some tensors."""
    pending, seen = list[Any](tensor.grad_fn for tensor in tensors), set[Any]([None])
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            yield function
            pending += [earlier for earlier, _ in function.next_functions]


def _parameters_of(total: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors that get a gradient from a loss."""
    return [each.variable for each in backward_functions([total]) if hasattr(each, "variable")]


def check_same_parameters(module: torch.nn.Module, before: Mapping[str, torch.Tensor]) -> None:
    for key, parameter in module.named_parameters():
        if parameter.requires_grad and before.get(key) is not parameter:
            raise ValueError(
                f"forward makes the parameter {key}, which would not be trained. Make it in "
                "__init__, or call the module once before you give it to the run."
            )


def check_all_are_trained(
    total: torch.Tensor,
    module: torch.nn.Module,
    originals: set[int],
    losses: Mapping[str, Any],
    kind: Loss,
) -> None:
    """Raise, or warn, if a loss depends on parameters that are not the module's.

    `originals` are the ids of those that the module's were copied from. `losses` are the run's
    losses that are modules. A whole layer is more often meant to stay fixed than a bare parameter.
    """
    own, names = set(map(id, module.parameters())), dict[int, str]()
    in_layers, fixed = set[int](), set[int]()
    for name, loss in losses.items():
        names |= {id(p): f"{name}.{key}" for key, p in loss.named_parameters()}
        for inner in loss.modules():
            if not inner.training:
                fixed.update(map(id, inner.parameters(recurse=False)))
            elif inner is not loss and not isinstance(inner, _LISTS):
                in_layers.update(map(id, inner.parameters(recurse=False)))
    others = [p for p in _parameters_of(total) if id(p) not in own | fixed]
    if originals & set(map(id, others)) and isinstance(kind, TrainingStep):
        raise ValueError(
            "The training step reads your module itself, but a run trains a copy. Reach all of its "
            "parts through the model that the step is given."
        )
    if originals & set(map(id, others)):
        raise ValueError(
            "The loss reads your module's own parameters, but a run trains a copy, on which that "
            f"term would not act. Use the optimizer's wdecay=, or {_RETURN_IT}."
        )
    if bare := sorted(names[id(p)] for p in others if id(p) in names.keys() - in_layers):
        raise ValueError(
            f"A run trains the module's parameters, and not the loss's {bare[0]}. To train it, "
            f"move it into the module and {_RETURN_IT}. To keep it fixed, call "
            "requires_grad_(False) on the loss."
        )
    if others := [p for p in others if isinstance(p, torch.nn.Parameter)]:
        known = sorted(names[id(p)] for p in others if id(p) in names)
        which = known[0] if known else f"a parameter of shape {tuple(others[0].shape)}"
        checks.warn(
            f"The loss depends on {which}, which is not among the module's parameters() and so "
            "stays fixed. If that is meant, call requires_grad_(False) on it. To train it, make it "
            "part of the module, with nn.ModuleList in place of any plain list."
        )

"""What an engine may use of the internal members of optimizers."""

from __future__ import annotations

from nbkit.backend import Array
from nbkit.backend.ops import Rule, Settings
from nbkit.backend.reference import rules
from nbkit.nn import Layer, Parameter
from nbkit.optim.multi import MultiOptimizer
from nbkit.optim.optimizer import Optimizer


def parameters_by_group(optimizer: MultiOptimizer, model: Layer) -> dict[str, list[Parameter]]:
    """Return the parameters that each group trains. Empty groups are left out."""
    return optimizer._assign(model)


def kernel_of(optimizer: Optimizer) -> Rule | None:
    """Return the back ends' rule for an optimizer, or None if a user wrote its `update`."""
    return None if optimizer._has_own_update else optimizer._rule


def settings_at(optimizer: Optimizer, epoch: float, count: int) -> Settings:
    """Return the numbers for an optimizer's `count`-th update, counted from 1."""
    return optimizer._settings(epoch, count)


def update(
    optimizer: Optimizer, value: Array, grad: Array, state: Array, settings: Settings, norm2: float
) -> None:
    """Update one parameter with array code. `norm2` is the squared norm of its group's gradient."""
    rules.apply(optimizer._step, value, grad, state, settings, norm2)

"""Pickles the two kinds of PyTorch object that pickle itself gets wrong."""

from __future__ import annotations

import sys
from typing import Any


def reduced_for_torch(value: Any) -> tuple[Any, ...] | None:
    """Return how to pickle a view or a parametrized module, and None for all else.

    A tensor that is a view would take its whole storage along, again for each view of it. A module
    under `spectral_norm` or `weight_norm` refuses, as its class was made for it alone.
    """
    if (torch := sys.modules.get("torch")) is None:
        return None
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad:
        is_view = value.nbytes < value.untyped_storage().nbytes()
        return value.clone().__reduce_ex__(5) if is_view else None
    if isinstance(value, torch.nn.Module) and "parametrizations" in vars(value).get("_modules", ()):
        plain = torch.nn.utils.parametrize.type_before_parametrizations(value)
        return _new, (plain,), dict(vars(value)), None, None, _set_parametrized_state
    return None


def _new(kind: type[Any]) -> Any:
    return object.__new__(kind)


def _set_parametrized_state(module: Any, state: dict[str, Any]) -> None:
    from torch.nn.utils.parametrize import _inject_new_class, _inject_property

    vars(module).update(state)
    _inject_new_class(module)
    for name in module.parametrizations:
        _inject_property(module, name)

"""Any of PyTorch's optimizer classes as an optimizer of a run. This does not import PyTorch."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any, Self

from nbkit.backend import Array, Shape
from nbkit.backend.ops import Settings
from nbkit.base import checks, code
from nbkit.base.arguments import (
    REQUIRED,
    Argument,
    declared_arguments,
    given_types,
    to_json,
    to_stored,
)
from nbkit.nn.layer_base import LayerBase
from nbkit.optim.optimizer import Optimizer, OptimizerBase
from nbkit.optim.schedules import Schedule

_BUILT_IN = "torch.optim."
_SHARED = {
    name: declared
    for name, declared in declared_arguments(Optimizer).items()
    if name not in ("wdecay", "l1")  # The class has its own weight decay.
}
_IMPLEMENTATION = "foreach", "fused", "capturable", "differentiable"
"""Arguments that choose PyTorch's code and not the rule, and so get no control unless given."""


class TorchOptimizer(Optimizer):
    """Trains a PyTorch module, or one group of its parameters, with a `torch.optim.Optimizer`.

    `run.set` and the schedule panel change the class's arguments under their own names, such as
    `weight_decay`. Its state is rewound and saved. If it has `train` and `eval` methods, as a
    schedule-free optimizer does, then validation, predictions and `run.model` have the weights that
    `eval` gives.

    Args:
        cls: The class, or for one of PyTorch's own its full name, such as "torch.optim.Muon".
        learning_rate: The base rate. The class gets the scheduled one as `lr`.
        schedule: Gives the rate at each epoch from the base rate. By default the rate is constant.
        **arguments: The class's other arguments, which may be numbers, text and tuples of them.
            Also `rate_scale`, `gradient_clip_norm`, `gradient_clip_value` and `param_clip_value`,
            as for `Optimizer`.

    Example:
        >>> import torch
        >>> net = torch.nn.Conv2d(3, 3, 3, padding=1)
        >>> run = nk.Run(net, data, nk.TorchOptimizer(torch.optim.NAdam, 1e-3))
        >>> run.fit(steps=5)
        >>> run.set(betas=(0.8, 0.99))
        >>> run.optimizers["default"]
        TorchOptimizer('torch.optim.NAdam', 0.001, betas=(0.8, 0.99))
    """

    def __init__(
        self,
        cls: type | str,
        learning_rate: float,
        *,
        schedule: Schedule | None = None,
        **arguments: Any,
    ) -> None:
        self._class = _checked_class(cls)
        vars(self)["_declared"] = _SHARED | _declarations(self._class, arguments)
        self._check_names(arguments)
        defaults = {
            name: own.default for name, own in self._declared.items() if name not in _SHARED
        }
        given = {"learning_rate": learning_rate, "schedule": schedule, **arguments}
        for name, value in (defaults | given).items():
            if value is REQUIRED:
                raise TypeError(f"TorchOptimizer: {self._class.__name__} also needs {name}=.")
            setattr(self, name, value)

    @property
    def class_in_use(self) -> type:
        return self._class

    @property
    def arguments(self) -> dict[str, Any]:
        """The class's own arguments by name, apart from the parameters and `lr`."""
        return {name: getattr(self, name) for name in self._declared if name not in _SHARED}

    def _arguments(self) -> dict[str, Any]:
        """Leave out those at their defaults, and name a class that any PyTorch has."""
        name = self._class.__name__
        is_built_in = getattr(sys.modules["torch.optim"], name, None) is self._class
        given = {
            key: getattr(self, key)
            for key, declared in self._declared.items()
            if getattr(self, key) != declared.default
        }
        return {"cls": _BUILT_IN + name if is_built_in else self._class, **given}

    def config(self) -> dict[str, Any]:
        arguments = self._arguments()
        return {"type": "TorchOptimizer", **to_json(arguments), "cls": to_stored(arguments["cls"])}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        if isinstance(stored := arguments.get("cls"), Mapping):
            if (found := given_types().get(name := stored["name"])) is None:
                raise TypeError(
                    f"The optimizer's class {name} is not one of PyTorch's own. Import or define "
                    f"it, and when loading pass types=[{', '.join(given_types()) or name}]."
                )
            arguments = {**arguments, "cls": found}
        return cls(**arguments)

    def __repr__(self) -> str:
        return super().__repr__().replace(repr(self._class), self._class.__name__)

    def settings_of_update(self, epoch: float, count: int) -> Settings:
        """Of these, the class gets only the rate. The momentum is for the schedule panel."""
        betas = getattr(self, "betas", None) or (0.0,)
        momentum = getattr(self, "momentum", None) or betas[0]
        shared = super().settings_of_update(epoch, count)
        return shared._replace(momentum=momentum if isinstance(momentum, float) else 0.0)

    def update(self, value: Array, grad: Array, state: dict[str, Array], rate: float) -> None:
        raise TypeError("A TorchOptimizer takes steps only in the Run of a PyTorch module.")

    def check_model(
        self,
        model: LayerBase,
        shapes: Mapping[str, Shape],
        earlier: OptimizerBase | None = None,
    ) -> None:
        if model.has_native_graph:
            raise TypeError(
                f"{self!r} trains only a torch.nn.Module, but the model is nbkit's "
                f"{type(model).__name__}. Use one of nbkit's optimizers, such as nk.AdamW, or "
                "write the rule as an nk.Optimizer."
            )
        from nbkit.optim.torch_instance import check_steps

        if not isinstance(earlier, TorchOptimizer):
            check_steps([self], shapes)
        elif earlier.arguments != self.arguments:
            check_steps([self], shapes)
            check_steps([earlier, self], shapes)

    def trial_updates(self, start: Array, gradients: list[Array], rate: float) -> Array:
        from nbkit.optim.torch_instance import trial_updates

        return trial_updates(self, start, gradients, rate)

    @property
    def averages_weights(self) -> bool:
        return all(callable(getattr(self._class, name, None)) for name in ("train", "eval"))


def imported_classes() -> dict[str, type]:
    """Return the subclasses of `torch.optim.Optimizer` that this process has, by name."""
    classes = [sys.modules["torch.optim"].Optimizer] if "torch.optim" in sys.modules else []
    for cls in classes:
        classes += cls.__subclasses__()
    return {cls.__name__: cls for cls in classes}


def refuse_unwrapped(given: Any, label: str) -> None:
    """Raise if a user has given one of PyTorch's optimizers, or its class, as it is."""
    cls = given if isinstance(given, type) else type(given)
    if "torch.optim" in sys.modules and issubclass(cls, sys.modules["torch.optim"].Optimizer):
        raise TypeError(
            f"{label} is PyTorch's {cls.__name__}, but a run steers its own. Use nk.SGD, nk.Adam, "
            "nk.AdamW, nk.RMSProp or nk.Adagrad, as in nk.Adam(1e-3), which take no parameters, or "
            f"wrap the class, as in nk.TorchOptimizer({cls.__name__}, 1e-3)."
        )


def _checked_class(cls: Any) -> type:
    checks.installed("torch", "TorchOptimizer")
    import torch

    if isinstance(cls, str):
        known = {_BUILT_IN + n: c for n, c in vars(torch.optim).items() if isinstance(c, type)}
        cls = known[checks.choice("TorchOptimizer: cls", cls, known)]
    if isinstance(cls, torch.optim.Optimizer):
        raise TypeError(
            "TorchOptimizer takes the class, as a run makes the optimizer for its own copy of the "
            f"module: nk.TorchOptimizer({type(cls).__name__}, {cls.defaults.get('lr')})."
        )
    if not isinstance(cls, type) or not issubclass(cls, torch.optim.Optimizer):
        raise TypeError(
            "TorchOptimizer: cls must be a subclass of torch.optim.Optimizer, such as "
            f"torch.optim.AdamW, but got {cls!r}."
        )
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is REQUIRED:
        raise TypeError(
            f"{cls.__name__} computes the loss again within its step, through a closure, and a run "
            "takes one gradient for each update. Use an optimizer whose step() needs no closure."
        )
    return cls


def _declarations(cls: type, given: Mapping[str, Any]) -> dict[str, Argument]:
    """Declare the arguments of a class's constructor, from their defaults."""
    defaults: dict[str, Any] = {}
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        if base is sys.modules["torch.optim"].Optimizer:  # The rest may be anything.
            defaults = dict.fromkeys(given, REQUIRED) | defaults
            break
        parameters = list(inspect.signature(base).parameters.values())
        named = (p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        defaults |= {
            p.name: p.default
            for p in named
            if p.name not in defaults and (base is cls or p.default is not REQUIRED)
        }
        if parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            break
    declared = {}
    for name, default in defaults.items():
        is_wanted = name not in _IMPLEMENTATION and (default is REQUIRED or _is_plain(default))
        is_free = name != "lr" and name not in _SHARED and name not in dir(TorchOptimizer)
        if is_free and (name in given or is_wanted):
            default = default if _is_plain(default) else REQUIRED
            kind = type(default).__name__ if isinstance(default, bool | float) else ""
            check = functools.partial(_checked_value, default)
            declared[name] = Argument(default, check=check, kind=kind, optional=default is None)
    return declared


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _checked_value(default: Any, label: str, value: Any) -> Any:
    """Return a value as a checkpoint gives it back, or raise if it is unlike its default."""
    if not _is_plain(value := to_json(value)):
        raise TypeError(
            f"{label} is {code.name_of(value)}, which a checkpoint cannot hold. Give numbers, text "
            "or tuples of them, and fix any other argument in a subclass's __init__."
        )
    if isinstance(default, bool):
        return checks.flag(label, value)
    if isinstance(default, int | float) and value is not None and value != default:
        checks.number(label, value)
    if isinstance(default, tuple) and not (isinstance(value, list) and len(value) == len(default)):
        raise TypeError(f"{label} takes {len(default)} values, such as {default}, not {value!r}.")
    if isinstance(value, list):
        defaults = default if isinstance(default, tuple) else [None] * len(value)
        return tuple(_checked_value(d, label, v) for d, v in zip(defaults, value, strict=True))
    return value

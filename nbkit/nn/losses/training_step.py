"""A user's `training_step=`: functions of the model and the batch, which give the loss."""

from __future__ import annotations

import dis
import functools
import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from nbkit.base import code
from nbkit.base.arguments import argument, find_callable
from nbkit.graph.node import ShapeError
from nbkit.nn.losses.function import FunctionLoss
from nbkit.nn.losses.loss import Loss
from nbkit.nn.tracing import users_line

T = TypeVar("T")

TOTALS = "loss", "total"
"""In a dict of terms, either key holds the whole loss. The others are then only logged."""


class _Default(str):
    """A default that can be told from the same text as an argument."""


DEFAULT_LOSS: str = _Default("mse")


def _checked(label: str, given: Any) -> dict[str | None, Callable[..., Any]]:
    functions = dict(given) if isinstance(given, Mapping) else {None: given}
    if not functions or not all(
        isinstance(group, str) or len(functions) == 1 for group in functions
    ):
        raise TypeError(
            "training_step must be a function of (model, batch), or a dict with one for each group "
            f"of the optimizer, but got {given!r}. One group takes several parts of the model as "
            "'default', or as a pattern such as 'critic_*'."
        )
    for group, function in functions.items():
        name = "training_step" if group is None else f"training_step[{group!r}]"
        if isinstance(function, type) or not callable(function):
            fix = " Give several as a dict, by the optimizer's group that each one trains."
            raise TypeError(
                f"{name} must be a function of (model, batch), but got {function!r}."
                + fix * isinstance(function, list | tuple)
            )
        signature = inspect.signature(getattr(function, "forward", function))
        try:
            signature.bind(None, None)
        except TypeError:
            fix = "Give it those two arguments."
            if inspect.ismethod(function) and len(signature.parameters) == 1:
                fix = f"The run trains a copy of the model, so pass {function.__qualname__}."
            raise TypeError(
                f"{name} is called with (model, batch), but {code.name_of(function)} takes "
                f"{signature}. {fix}"
            ) from None
        if list(signature.parameters)[:2] == ["batch", "model"]:
            raise TypeError(f"{name} is called with (model, batch). Swap its two arguments.")
    return functions


class TrainingStep(Loss):
    """Takes the place of a run's loss. A step has a *phase* for each of the `functions`.

    They are keyed by the optimizer's group that each one trains, or by None for all groups.
    """

    functions: Mapping[str | None, Callable[[Any, Any], Any]] = argument(check=_checked)

    def phase_groups(self) -> Sequence[str | None]:
        return list(self.functions)

    def terms_in(
        self, group: str | None, result: Any, number: Callable[[Any], T | None]
    ) -> tuple[T | None, dict[str, T]]:
        """Return the total, if a phase's `result` has its own, and the terms by their logged names.

        `number` makes a value a tensor without axes, or gives None if it is no single number.
        """

        def checked(value: Any, key: Any = None) -> T:
            is_plain = key is None and isinstance(value, int | float)
            if is_plain or (converted := number(value)) is None:
                raise self.mistake(group, _wrong_result(value, key))
            return converted

        if not (isinstance(result, Mapping) and result):
            return checked(result), {}
        totals = [checked(result[key], key) for key in TOTALS if key in result]
        terms = {
            term_name(group, str(key)): checked(value, key)
            for key, value in result.items()
            if key not in TOTALS
        }
        return totals[0] if totals else None, terms

    def mistake(self, group: str | None, problem: str) -> ValueError:
        """Return an error about what a phase's function returns, with the line where it does."""
        function = self.functions[group]
        text = f"The training step {code.name_of(function)} {problem}"
        inner = function.func if isinstance(function, functools.partial) else function
        if (compiled := getattr(inspect.unwrap(inner), "__code__", None)) is not None:
            ends = (i for i in dis.get_instructions(compiled) if i.opname.startswith("RETURN_"))
            lines = {end.positions and end.positions.lineno for end in ends}
            line = (len(lines) == 1 and lines.pop()) or compiled.co_firstlineno
            source = linecache.getline(compiled.co_filename, line).strip()
            text += f"\nIn {compiled.co_qualname}, line {line}: {source}"
        return ValueError(text)

    def failure(self, group: str | None, error: Exception, shapes: Any) -> ValueError:
        """Return what a phase's function raised for a batch of some shapes, with its line."""
        return (ShapeError if isinstance(error, ShapeError) else ValueError)(
            f"The training step {code.name_of(self.functions[group])} fails on a batch of the "
            f"shapes {shapes}. {type(error).__name__}: {error}{users_line(error)}"
        )

    def config(self) -> dict[str, Any]:
        phases = [
            FunctionLoss(function).config() | {"type": "Phase", "group": group}
            for group, function in self.functions.items()
        ]
        return {"type": "TrainingStep", "phases": phases}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        try:
            return cls({p["group"]: _stored_function(p) for p in arguments["phases"]})
        except TypeError:
            names = ", ".join(phase["function"] for phase in arguments["phases"])
            raise TypeError(
                f"The file needs your training step ({names}). Define it as it was, and pass it "
                "as training_step=."
            ) from None

    def __repr__(self) -> str:
        names = {group: code.name_of(function) for group, function in self.functions.items()}
        return names.get(None) or ", ".join(f"{group}: {name}" for group, name in names.items())


def _stored_function(phase: Mapping[str, Any]) -> Any:
    return None if "settings" in phase else find_callable(phase["function"])


def term_name(group: str | None, name: str) -> str:
    """Return the name under which a term of a phase is logged and weighted."""
    return name if group is None else f"{group}_{name}"


def _wrong_result(value: Any, key: Any) -> str:
    got, fix = f"a {type(value).__name__}", "Return one tensor, or a dict of named terms."
    if value is None:
        got, fix = "None", "Return the loss. To skip a PyTorch update, return loss.detach()."
    elif isinstance(value, int | float):
        fix = "Return the tensor itself, without .item() or float()."
    elif hasattr(value, "mean") and hasattr(value, "shape"):
        got, fix = f"the shape {tuple(value.shape)}", "Take its .mean()."
    if key is None:
        return f"must return a tensor with one element, but gave {got}. {fix}"
    return (
        f"must return a dict of tensors with one element, but gave {got} for {key!r}. Return only "
        "the loss and its terms, and take the .mean() of each."
    )


def loss_or_step(loss: Any, training_step: Any) -> Any:
    """Return whichever of a run's two arguments was given, or None."""
    loss = None if loss is DEFAULT_LOSS else loss
    if loss is not None and training_step is not None:
        raise ValueError("training_step returns the loss itself: leave out loss=.")
    if inspect.isfunction(loss) and list(inspect.signature(loss).parameters)[1:] == ["batch"]:
        raise TypeError(
            f"loss= is called with (output, target), but {code.name_of(loss)} takes a batch. Pass "
            "it as training_step=."
        )
    return loss if training_step is None else TrainingStep(training_step)

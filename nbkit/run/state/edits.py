"""The changes that can be made to a run while it trains: one class for each kind.

A new kind is a subclass of `Edit`, and a method of `Run` with the name of its `action`. It is then
logged, rewound, replayed, saved, shown on the timeline and written into scripts.
"""

from __future__ import annotations

import copy
import itertools
import keyword
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, dataclass_transform

from nbkit.base import checks
from nbkit.base.arguments import Argument, changed, from_config
from nbkit.optim import Optimizer
from nbkit.optim.multi import check_not_fixed
from nbkit.optim.torch_optimizer import refuse_unwrapped
from nbkit.run import exclusions
from nbkit.run.engine.engine import Engine
from nbkit.run.engine.overrides import Overrides
from nbkit.run.recipe import Recipe

Optimizers = Mapping[str, Optimizer]
"""By group."""
Write = Callable[[Any], str]
"""Gives a value as text."""

LOSS_WEIGHT = Argument(bounds={"at_least": 0, "below": 1e38}, kind="float")

_kinds: dict[str, type[Edit]] = {}


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True, repr=False)
class Edit:
    """A change that was made when `step` steps were done. A `group` of None means all.

    `action` names the method of `Run` that makes the change, and `arguments` are that method's.
    """

    action: ClassVar[str]
    step: int = field(default=0, kw_only=True)
    group: str | None = field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, repr=False)(cls)
        if "action" in vars(cls):
            _kinds[cls.action] = cls

    # What it does.

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        """Return the edit as it is logged, or raise. The other methods need a checked edit."""
        self._groups(optimizers)
        return self

    def new_optimizers(self, optimizers: Optimizers) -> Optimizers:
        """Return the optimizers that the edit replaces, as they are afterwards."""
        return {}

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        """Return how training differs from the recipe afterwards, given how it did before."""
        return overrides

    def apply(self, engine: Engine, recipe: Recipe) -> None:
        """Make the change, or raise and change nothing."""
        try:
            engine.override(self.new_overrides(engine.overrides, recipe))
        except MemoryError:
            raise MemoryError(f"There is not enough memory for {self}. Nothing changed.") from None
        for group, optimizer in self.new_optimizers(engine.optimizers).items():
            engine.use(group, optimizer)

    def _groups(self, optimizers: Optimizers, may_be_several: bool = True) -> list[str]:
        names = list(optimizers)
        if self.group is not None:
            return [checks.choice("group", self.group, names)]
        if len(names) > 1 and not may_be_several:
            raise ValueError(
                f"This run has several groups: say which, with group={names[0]!r}. Choose from "
                f"{', '.join(map(repr, names))}. Only rate_scale can be set for all at once."
            )
        return names

    # How it is stored.

    @property
    def arguments(self) -> Mapping[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("step", "group")}

    def stored(self) -> dict[str, Any]:
        """Return the edit as a checkpoint has it, once its arguments are JSON."""
        return {name: getattr(self, name) for name in ("step", "action", "group", "arguments")}

    @staticmethod
    def from_stored(
        step: int, action: str, group: str | None, arguments: Mapping[str, Any]
    ) -> Edit:
        """Return the edit that has these `stored` fields. It is not yet checked."""
        kind = _kinds[checks.choice("An edit's action", action, _kinds)]
        return replace(kind._from_arguments(arguments), step=int(step), group=group)

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**arguments)

    # How it is written.

    def call(self, write: Write) -> str:
        """Return the edit as a call of the run's method."""
        group = [] if self.group is None else [repr(self.group)]
        return f"{self.action}({', '.join(self._written_arguments(group, write))})"

    def _written_arguments(self, group: list[str], write: Write) -> list[str]:
        if all(map(_is_plain, self.arguments)):
            return [*group, *(f"{name}={write(value)}" for name, value in self.arguments.items())]
        return [*group, f"**{write(dict(self.arguments))}"]

    def script_line(self, recipe: Recipe, write: Write) -> str | None:
        """Return the statement with which a script repeats the edit, if it needs one."""
        return f"run.{self.call(write)}"

    def __str__(self) -> str:
        return self.call(repr)

    def __repr__(self) -> str:
        return f"Edit({', '.join(f'{name}={value!r}' for name, value in self.stored().items())})"


def _is_plain(name: str) -> bool:
    """Return whether a name can be written as a keyword argument."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


class _NamedValues(Edit):
    """An edit whose method takes any keywords."""

    values: Mapping[str, Any]

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self.values

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(arguments)


# Edits of the optimizers.


class SetArguments(_NamedValues):
    action = "set"

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        if not self.values:
            raise TypeError("set needs something to change, as in set(learning_rate=1e-3).")
        for group, optimizer in self.new_optimizers(optimizers).items():
            recipe.check_optimizer(group, optimizer, earlier=optimizers[group])
        return replace(self, values={name: getattr(optimizer, name) for name in self.values})

    def new_optimizers(self, optimizers: Optimizers) -> Optimizers:
        groups = self._groups(optimizers, may_be_several=self.values.keys() == {"rate_scale"})
        return {group: changed(optimizers[group], self.values) for group in groups}


class ResetOptimizer(Edit):
    action = "reset"

    def apply(self, engine: Engine, recipe: Recipe) -> None:
        for group in self._groups(engine.optimizers):
            engine.reset(group)


class SwapOptimizer(Edit):
    action = "swap"
    optimizer: Optimizer

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        if isinstance(self.group, Optimizer):
            raise TypeError("swap takes the optimizer first: swap(optimizer, group).")
        (group,) = self._groups(optimizers, may_be_several=False)
        refuse_unwrapped(self.optimizer, "swap: optimizer")
        given = from_config(Optimizer, self.optimizer, "swap: optimizer")
        recipe.check_optimizer(group, given)
        return replace(self, optimizer=copy.deepcopy(given))

    def new_optimizers(self, optimizers: Optimizers) -> Optimizers:
        return dict.fromkeys(self._groups(optimizers), self.optimizer)

    def apply(self, engine: Engine, recipe: Recipe) -> None:
        super().apply(engine, recipe)
        engine.reset(*self._groups(engine.optimizers))

    def _written_arguments(self, group: list[str], write: Write) -> list[str]:
        return [write(self.optimizer), *group]


class Freeze(Edit):
    action = "freeze"
    statistics: bool = True
    """Whether the running statistics are held too."""

    @property
    def arguments(self) -> Mapping[str, Any]:
        return {} if self.statistics else {"statistics": False}

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        self._groups(optimizers)
        return replace(self, statistics=checks.flag("freeze: statistics", self.statistics))

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        held, groups = overrides.held, set(self._groups(recipe.optimizer.mapping))
        return replace(overrides, held=held | groups if self.statistics else held - groups)

    def apply(self, engine: Engine, recipe: Recipe) -> None:
        super().apply(engine, recipe)
        engine.frozen = engine.frozen.union(self._groups(engine.optimizers))


class Unfreeze(Edit):
    action = "unfreeze"

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        if isinstance(self.group, str) and self.group not in optimizers:
            check_not_fixed(recipe.model, self.group)
        return super().checked(recipe, optimizers)

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        groups = self._groups(recipe.optimizer.mapping)
        return replace(overrides, held=overrides.held.difference(groups))

    def apply(self, engine: Engine, recipe: Recipe) -> None:
        super().apply(engine, recipe)
        engine.frozen = engine.frozen.difference(self._groups(engine.optimizers))


# Edits of the loss and the data.


class SetLoss(_NamedValues):
    action = "set_loss"

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        if not (known := dict(recipe.task.weights)) and recipe.has_training_step:
            raise ValueError(
                "set_loss changes the weights of a loss's terms, but the training step adds up "
                "its own loss. Have it return a dict of the terms, without 'loss' or 'total'."
            )
        if not known:
            raise ValueError(
                "set_loss changes the weights of a loss's terms, but this loss is not a sum of "
                "terms. Make the run with one, such as loss={'mse': 1, 'l1': 0}."
            )
        if not self.values:
            raise TypeError(f"set_loss needs a weight to change. The terms are {list(known)}.")
        for name in self.values.keys() - known.keys():
            if name in recipe.task.terms:
                raise ValueError(
                    f"set_loss: {name!r} is only logged, as the loss gives its own total. Leave "
                    "the total out of the dict, and the terms are added with weights."
                )
            raise TypeError(
                f"set_loss: the loss has no term {name!r}. {checks.suggest(name, known)}"
            )
        weights = {n: LOSS_WEIGHT.validate(f"set_loss: {n}", w) for n, w in self.values.items()}
        return replace(self, values=weights)

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        return replace(overrides, loss_weights={**overrides.loss_weights, **self.values})


class SetData(_NamedValues):
    action = "set_data"

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        known = recipe.data.changeable_settings
        if not self.values:
            raise TypeError(f"set_data needs something to change: {', '.join(known)}.")
        for name in self.values.keys() - known.keys():
            raise TypeError(
                f"set_data cannot change {name!r} for this data. {checks.suggest(name, known)}"
            )
        settings = {n: known[n].validate(f"set_data: {n}", v) for n, v in self.values.items()}
        return replace(self, values=settings)

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        size = overrides.data_settings.get("batch_size", recipe.data.batch_size)
        batches = self.step * recipe.accumulate
        offset = overrides.offset + batches * (size - self.values.get("batch_size", size))
        settings = {**overrides.data_settings, **self.values}
        return replace(overrides, data_settings=settings, offset=offset)


class _OfImages(Edit):
    names: Any
    """One or several names or positions. Once checked, a list of names."""

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        is_one = isinstance(self.names, str) or not isinstance(self.names, Iterable)
        given = []
        for item in [self.names] if is_one else self.names:
            # A pair is a row of `hardest`.
            name = item[0] if isinstance(item, tuple) and len(item) == 2 else item
            given.append(os.fspath(name) if isinstance(name, os.PathLike) else name)
        try:
            return replace(self, names=exclusions.full_names(recipe, given))
        except ValueError as error:
            raise ValueError(f"{self.action}: {error}") from None

    def _with_excluded(self, overrides: Overrides, names: frozenset[str]) -> Overrides:
        unscored = frozenset(filter(exclusions.is_held_out, names))
        return replace(overrides, excluded=names - unscored, unscored=unscored)

    def _written_arguments(self, group: list[str], write: Write) -> list[str]:
        return [write(self.names)]

    def script_line(self, recipe: Recipe, write: Write) -> str | None:
        return f"run.{replace(self, names=exclusions.in_script(recipe, self.names)).call(write)}"


class Exclude(_OfImages):
    action = "exclude"

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        return self._with_excluded(overrides, overrides.all_excluded.union(self.names))

    def apply(self, engine: Engine, recipe: Recipe) -> None:
        if any(map(exclusions.is_held_out, self.names)):  # Raise if the rest cannot be scored.
            self.new_overrides(engine.overrides, recipe).scored(recipe)
        super().apply(engine, recipe)


class Include(_OfImages):
    action = "include"

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        return self._with_excluded(overrides, overrides.all_excluded.difference(self.names))


class LabelEdit(Edit):
    """A change to the painted labels, and to nothing else. The kinds are in `label_edits`."""


class EarlyStop(Edit):
    """Notes that a callback ended training. The loop halts, and nothing else changes."""

    action = "stop"

    def script_line(self, recipe: Recipe, write: Write) -> None:
        return None


# What a series of edits comes to.


def overrides_after(
    edits: Iterable[Edit], recipe: Recipe, before: Overrides | None = None
) -> Overrides:
    overrides = before or Overrides()
    for edit in edits:
        overrides = edit.new_overrides(overrides, recipe)
    return overrides


def _by_kind(edits: Iterable[Edit]) -> Iterator[tuple[bool, Iterator[Edit]]]:
    """Yield each series of edits of the labels, after True, and of other edits, after False."""
    return itertools.groupby(edits, lambda edit: isinstance(edit, LabelEdit))


def apply_all(edits: Iterable[Edit], engine: Engine, recipe: Recipe) -> None:
    """Make some edits of one step. A series of labels changes the data only once."""
    for are_labels, series in _by_kind(edits):
        if are_labels:
            engine.override(overrides_after(series, recipe, engine.overrides))
        else:
            for edit in series:
                edit.apply(engine, recipe)


def in_brief(edits: Iterable[Edit]) -> Iterator[tuple[int, str]]:
    """Yield each edit's step and words, with one entry for a whole series of labels."""
    for are_labels, series in _by_kind(edits):
        if len(own := list(series)) > 1 and are_labels:
            until = f", until step {own[-1].step:,}" * (own[-1].step > own[0].step)
            yield own[0].step, f"{len(own):,} changes to the labels{until}"
        else:
            yield from ((edit.step, str(edit)) for edit in own)

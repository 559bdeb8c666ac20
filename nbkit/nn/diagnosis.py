"""Warns of mistakes in a user's `forward` that would not stop training, but spoil it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nbkit.base import checks
from nbkit.base.arguments import types_in
from nbkit.base.code import is_ours
from nbkit.batches import Batches
from nbkit.functional.tensor import FromParameter
from nbkit.nn import attributes
from nbkit.nn.layer import Layer
from nbkit.nn.layer_base import LayerBase, makes_weights
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.nn.module import Module, members
from nbkit.nn.objective import Objective, OutputSpec, objective_of
from nbkit.nn.parameter import Parameter
from nbkit.nn.tracing import signature

_COMPUTED = (
    "{} was computed from a Parameter outside forward, so it is a plain array that is never "
    "trained. Put the arithmetic inside, as in nk.Parameter(0.1 * np.ones(4)), or do it in "
    "forward. For a constant, wrap it in np.array()."
)
_IN_A_LAYER = (
    "{} is never trained, as an nk.Layer has only the parameters that make_params returns. Return "
    "it there, or subclass nk.Module."
)
_IN_A_LOSS = (
    "{} is never trained, as a run trains only the model's parameters. Keep it in an nk.Module, "
    "and return it after the output for a loss function. For a constant, use a NumPy array."
)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _left_out(model: Layer, loss: Loss) -> Iterator[tuple[LayerBase, str]]:
    """Yield what is wrong with each attribute that looks trained and is not, after its layer."""
    for place in model.walk_layers():
        if isinstance(layer := place.layer, Module):
            for key, _ in members(layer._attributes(), lambda a: isinstance(a, FromParameter)):
                yield layer, _COMPUTED.format(place.key(key))
        else:
            held = [*layer.params.values(), *layer.untrained_params.values()]
            for key, item in members(vars(layer)):
                if isinstance(item, Parameter) and not any(item is p for p in held):
                    yield layer, _IN_A_LAYER.format(place.key(key))
    for part, _ in loss.weighted_parts():
        assigned = {name: value for name, value in vars(part).items() if name != "_given"}
        for key, _ in members(assigned, lambda item: isinstance(item, Parameter)):
            yield model, _IN_A_LOSS.format(f"{type(part).__name__}.{key}")


def check_phases(loss: Loss, spec: OutputSpec, groups: Mapping[str, list[Parameter]]) -> None:
    """Raise unless each phase of a training step can train its own group of the optimizer."""
    if not isinstance(loss, TrainingStep):
        return
    if None not in spec.phases and spec.phases.keys() != groups.keys():
        raise ValueError(
            f"training_step has functions for {list(spec.phases)}, but the optimizer has the "
            f"groups {list(groups)}. Give both the same keys, each the name of a part of the "
            "model, as in nk.MultiOptimizer({'critic': nk.Adam(), 'generator': nk.Adam()}). "
            "One group takes several parts as 'default', or as a pattern such as 'critic_*'."
        )
    for group, reached in spec.reached.items():
        if not (reached if group is None else set(reached).intersection(groups[group])):
            what = "the model" if group is None else f"the group {group!r}"
            raise loss.mistake(
                group,
                f"returns a loss that has no gradient for {what}. Compute it through the model "
                "that the step is given, and outside detach and no_grad. If it updates only in "
                "some steps, the first must be one of them.",
            )


def warn_of_mistakes(
    model: Layer, loss: Loss, data: Batches, spec: OutputSpec, groups: Mapping[str, list[Parameter]]
) -> None:
    """Check a model's training objective, if any of the model or the loss is the user's code."""
    if (objective := spec.objective) is None:
        return
    if not attributes.own_types(model) and all(map(is_ours, types_in(loss))):
        return
    for layer, problem in _left_out(model, loss):
        if not (layer.build_record and layer.build_record.is_stored):
            raise ValueError(problem)
        checks.warn(problem)  # A model from a file must still open.
    name, places = type(model).__name__, list(model.walk_layers())
    caller = "training_step" if isinstance(loss, TrainingStep) else f"{name}.forward"
    if idle := [p.path for p in places if p.layer._is_unused and makes_weights(p.layer)]:
        checks.warn(
            f"{caller} never calls {_listed(idle)}, which gets no weights and no gradient. "
            "Call it there, or remove it."
        )
    keys = {p: place.key(key) for place in places[::-1] for key, p in place.layer.params.items()}
    traced = {
        p
        for place in places
        if isinstance(place.layer, Module)
        for p in place.layer.params.values()
    }
    if read := sorted(keys[p] for p in objective.trace.values_read & traced):
        raise ValueError(
            f"{caller} reads the .value of {_listed(read)}. It is traced once, so training "
            "would keep the starting value. Use the parameter itself, through F.detach if it is "
            "to pass on no gradient."
        )
    reached = {
        parameter
        for group, found in spec.reached.items()
        for parameter in (found if group is None else set(found).intersection(groups[group]))
    }
    if missed := [key for parameter, key in keys.items() if parameter not in reached][::-1]:
        checks.warn(
            f"{_listed(missed)} of {name} gets no gradient, and so will not be trained. The loss "
            "does not depend on it, or only through F.detach, a comparison or argmin. "
            "Use it in the first output, in a loss function, or in a term of self.add_loss. To "
            "keep values fixed, hold them in a NumPy array."
        )
    if _signature(objective) != _signature(objective_of(model, loss, data)):
        checks.warn(
            f"{caller} computes something else each time that it is called. It is traced "
            "once, so random numbers from NumPy or Python, and counters, stay the same in every "
            "step. Use F.randn_like or F.rand_like, or F.randn, F.rand or F.randint."
        )


def _signature(objective: Objective) -> list[object]:
    return signature([phase.total for phase in objective.phases.values()], with_places=True)

"""Different optimizers for different layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from nbkit.base import checks
from nbkit.base.arguments import Configurable, argument, from_config
from nbkit.nn import Layer, Parameter
from nbkit.nn.layer_base import Place
from nbkit.optim.assignment import check_assignment
from nbkit.optim.optimizer import Optimizer
from nbkit.optim.torch_optimizer import refuse_unwrapped

DEFAULT = "default"


def _mapping(label: str, value: Any) -> dict[str, Optimizer]:
    if not isinstance(value, Mapping) or not value or not all(isinstance(k, str) for k in value):
        raise TypeError(
            f"{label} must map names to optimizers, as in {{'encoder': nk.SGD(0.1), "
            f"'default': nk.Adam(1e-3)}}, but got {value!r}."
        )
    for key, item in value.items():
        refuse_unwrapped(item, f"{label}[{key!r}]")
    return {key: from_config(Optimizer, item, f"{label}[{key!r}]") for key, item in value.items()}


class MultiOptimizer(Configurable):
    """Gives each parameter the optimizer under the first key that matches it.

    A key with `*` is a pattern over the keys of `state_dict`, as in `fnmatch`. Patterns are tried
    first, in their order.

    Then, in order, a parameter answers to: its key in `state_dict`, or its name as an attribute;
    its layer's name or path (such as "encoder.0"); the names, attribute names and paths of the
    layer's containers, from the nearest outwards; the layer's class name; and "default".

    Args:
        mapping: Optimizers by key. Each key is a group, which can be steered by itself.

    Example:
        >>> optimizer = nk.MultiOptimizer({"encoder": nk.SGD(0.01), "default": nk.Adam()})
        >>> list(nk.Run(model, data, optimizer).optimizers)
        ['encoder', 'default']
        >>> groups = {"*.bias": nk.AdamW(wdecay=0), "default": nk.AdamW(wdecay=0.05)}
        >>> nk.Run(model, data, nk.MultiOptimizer(groups)).fit(steps=5)
    """

    mapping: Mapping[str, Optimizer] = argument(check=_mapping)

    clip_gradient_norm = staticmethod(Optimizer.clip_gradient_norm)

    def __setattr__(self, name: str, value: Any) -> None:
        check_assignment(self, name)
        super().__setattr__(name, value)

    def optimize(self, layers: Layer | Iterable[Layer], epoch: float) -> None:
        """Take one step outside a run, each layer with its own optimizer.

        Args:
            layers: A built model, or a list of layers.
            epoch: The time in epochs, for the schedules.

        Example:
            >>> nk.MultiOptimizer({"default": nk.SGD(0.1)}).optimize(model.build((8, 8, 3)), 0)
        """
        for key, members in parameters_by_group(self, layers).items():
            self.mapping[key].optimize(members, epoch)

    def reset(self, layers: Layer | Iterable[Layer]) -> None:
        """Set every optimizer's state, such as the velocity, back to zero.

        Args:
            layers: The built model, or the list of layers, whose state is reset.

        Example:
            >>> nk.MultiOptimizer({"default": nk.Adam()}).reset(model.build((8, 8, 3)))
        """
        roots = [layers] if isinstance(layers, Layer) else list(layers)
        for optimizer in self.mapping.values():
            optimizer.reset(roots)


def parameters_by_group(
    optimizer: MultiOptimizer, layers: Layer | Iterable[Layer]
) -> dict[str, list[Parameter]]:
    """Return the parameters that each group trains. A "default" that has none is left out."""
    roots = [layers] if isinstance(layers, Layer) else list(layers)
    candidates: dict[Parameter, list[str]] = {}
    places: dict[Parameter, Place] = {}
    names: dict[Parameter, list[str]] = {}
    for root in roots:
        root.built_input_shape()
        for place in root.walk_layers():
            for name, parameter in place.layer.params.items():
                candidates.setdefault(parameter, []).extend(_keys(place, name))
                places.setdefault(parameter, place)
                names.setdefault(parameter, []).append(place.key(name))
    for parameter, keys in candidates.items():
        keys[:0] = _matching(patterns_among(optimizer.mapping), names[parameter])
    known = dict.fromkeys(key for keys in candidates.values() for key in keys)
    for key in optimizer.mapping:
        if key not in known and key != DEFAULT:
            for root in roots:
                check_not_fixed(root, key)
            if "*" in key:
                some = ", ".join(repr(each[0]) for each in list(names.values())[:4])
                raise ValueError(
                    f"MultiOptimizer: the pattern {key!r} matches the whole name of no trained "
                    f"parameter. They have names such as {some}."
                )
            raise ValueError(
                f"MultiOptimizer: the key {key!r} matches no layer with parameters. "
                + checks.suggest(key, known)
            )
    groups: dict[str, list[Parameter]] = {key: [] for key in optimizer.mapping}
    for parameter, keys in candidates.items():
        match = next((key for key in [*keys, DEFAULT] if key in groups), None)
        if match is None:
            path, layer, _ = places[parameter]
            raise ValueError(
                f"MultiOptimizer: no key covers {layer!r} at {path or 'the top'}. Add one of "
                f"{', '.join(map(repr, dict.fromkeys([*keys, DEFAULT])))}."
            )
        groups[match].append(parameter)
    for key, members in groups.items():
        if not members and key != DEFAULT:
            raise ValueError(
                f"MultiOptimizer: every layer that {key!r} matches has a nearer key, or a pattern "
                "that is tried before it. Remove it."
            )
    return {key: members for key, members in groups.items() if members}


def patterns_among(keys: Iterable[str]) -> list[str]:
    """Return the keys that are patterns, in the order in which they are tried."""
    return [key for key in keys if "*" in key]


def _matching(patterns: list[str], names: list[str]) -> list[str]:
    return [each for each in patterns if any(fnmatchcase(name, each) for name in names)]


def check_not_fixed(model: Layer, key: str) -> None:
    """Raise if a key names parameters of a PyTorch module that have no `requires_grad`."""
    types = model.fixed_parameter_types()
    for place in model.walk_layers() if types else ():
        for name in place.layer.untrained_params:
            kind, patterns = types.get(path := place.key(name)), patterns_among([key])
            if kind and key in _keys(place, name) + _matching(patterns, [path]):
                is_half = kind != "float32"
                raise ValueError(
                    f"{key!r} cannot be trained or unfrozen, as {path} "
                    f"{f'is {kind} and ' * is_half}has no requires_grad. To train it, call "
                    f"{'.float()' * is_half}.requires_grad_() on that part and make a new run, in "
                    "which run.freeze can hold it at first."
                )


def _keys(place: Place, parameter: str) -> list[str]:
    """Return the keys that a layer's parameter answers to, nearest first."""
    attribute = parameter.partition(".")[0] * (parameter in place.layer.attribute_parameters())
    own = [place.key(parameter), attribute and place.key(attribute), attribute]
    keys = [*own, place.layer.name, place.path, *place.names, place.kind]
    return [key for key in keys if key]


def to_optimizer(config: Any) -> Optimizer | MultiOptimizer:
    """Make an optimizer from its description.

    Args:
        config: A result of `.config()`.

    Example:
        >>> nk.to_optimizer({"type": "SGD", "learning_rate": 0.1})
        SGD(0.1)
    """
    if isinstance(config, MultiOptimizer):
        return config
    if isinstance(config, Mapping) and config.get("type") == MultiOptimizer.__name__:
        return MultiOptimizer(**{key: value for key, value in config.items() if key != "type"})
    return from_config(Optimizer, config, "optimizer")


def as_multi(optimizer: Any) -> MultiOptimizer:
    """A lone optimizer is the one group "default"."""
    for part in optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]:
        refuse_unwrapped(part, "optimizer")
    if isinstance(optimizer, Mapping) and any(isinstance(o, Optimizer) for o in optimizer.values()):
        return MultiOptimizer(optimizer)
    chosen = to_optimizer(optimizer)
    return chosen if isinstance(chosen, MultiOptimizer) else MultiOptimizer({DEFAULT: chosen})

"""Classes that declare their arguments once.

The declaration gives a class its constructor, its validation, its JSON form, its repr and its
controls in a panel.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np

from nbkit.base import checks, limits
from nbkit.base.code import is_ours

T = TypeVar("T", bound="Configurable")
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Argument:
    """One declared argument. `kind` is its annotation as text, without `| None`."""

    default: Any = REQUIRED
    bounds: Mapping[str, float] = field(default_factory=dict)
    check: Callable[[str, Any], Any] | None = None
    kw_only: bool = False
    example: Any = None
    kind: str = ""
    optional: bool = False

    def validate(self, label: str, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if self.check is not None:
            return self.check(label, value)
        if self.kind == "float":
            return checks.number(label, value, **self.bounds)
        if self.kind == "int":
            return checks.integer(label, value, **self.bounds)
        if self.kind == "bool":
            return checks.flag(label, value)
        if self.kind == "str" and not isinstance(value, str):
            raise TypeError(f"{label} must be text, but got {value!r}.")
        return value


def argument(
    *,
    default: Any = REQUIRED,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    check: Callable[[str, Any], Any] | None = None,
    kw_only: bool = False,
    example: Any = None,
) -> Any:
    """Declare an argument of a schedule, optimizer or layer, with its checks.

    The annotation gives the type: `float`, `int`, `bool` or `str`, each with or without `| None`.

    Args:
        default: The value if none is given. Without it, the argument is required.
        at_least, above, at_most, below: The bounds of a number.
        check: For any other type, a function of `(label, value)` that returns the value or raises.
        kw_only: Take the argument by name only.
        example: What a panel starts a required argument with: a value, or a function of the number
            of epochs planned.

    Example:
        >>> class Constant(nk.Schedule):
        ...     factor: float = nk.argument(default=1.0, above=0)
        >>> Constant(2).factor
        2.0
    """
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    given = {word: bound for word, bound in bounds.items() if bound is not None}
    return Argument(default, given, check, kw_only, example)


@dataclass_transform(field_specifiers=(argument,), eq_default=False)
class Configurable:
    """Base of everything that is described by a class name and arguments."""

    _declared: ClassVar[dict[str, Argument]] = {}
    __signature__: ClassVar[inspect.Signature]
    _is_initialized = False
    _stored_if_given: ClassVar[tuple[str, ...]] = ()
    """Arguments that `config` leaves out at their defaults, so that adding one changes none."""

    def __init_subclass__(cls, init: bool = True) -> None:
        """`init=False` only tells type checkers that the class inherits its constructor."""
        declared = dict(cls._declared)
        for name, annotation in inspect.get_annotations(cls).items():
            text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
            if name.startswith("_") or "ClassVar" in text:
                continue
            given = cls.__dict__.get(name, REQUIRED)
            if not isinstance(given, Argument):  # A bare default keeps an inherited range.
                given = replace(declared.get(name, Argument()), default=given)
            kind = text.removesuffix(" | None")
            declared[name] = replace(given, kind=kind, optional=kind != text)
        cls._declared = dict(sorted(declared.items(), key=lambda item: item[1].kw_only))
        cls.__signature__ = _signature(cls)

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        limits.spend(objects=1)
        self = super().__new__(cls)
        for name, declared in cls._declared.items():
            if declared.default is not REQUIRED:
                setattr(self, name, declared.default)
        # A class with a constructor of its own is described by what that was given.
        self.__dict__["_given"] = (args, kwargs) if _has_own_constructor(cls) else None
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        owner = type(self).__name__
        self._check_call(args, kwargs)
        self._check_names(kwargs)
        signature = _declared_signature(type(self))
        self._is_initialized = True
        try:  # A constructor of the class's own may assign the declared arguments itself.
            is_bare = _has_own_constructor(type(self)) and not args
            bound = (signature.bind_partial if is_bare else signature.bind)(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{owner}: {error}. It takes {owner}{signature}.") from None
        for name, value in bound.arguments.items():
            setattr(self, name, value)
        self._check_together()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._declared:
            value = self._declared[name].validate(f"{type(self).__name__}: {name}", value)
        elif ALIASES.get(name) in self._declared and type(self).__module__.startswith("nbkit."):
            raise AttributeError(f"Assigning to {name} would have no effect. Use {ALIASES[name]}.")
        super().__setattr__(name, value)

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._declared:
                hint = checks.suggest(ALIASES.get(name, name), self._declared)
                raise TypeError(f"{type(self).__name__} has no argument {name!r}. {hint}")

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Warn of, or refuse, a call of the constructor that was meant for another library."""

    def _check_together(self) -> None:
        """Raise if arguments that are each valid do not fit one another."""

    def _arguments(self) -> dict[str, Any]:
        """What to give the constructor, by keyword, to make this object again."""
        values = {name: getattr(self, name) for name in self._declared}
        if self.__dict__["_given"] is None:
            unset = [n for n in self._stored_if_given if values[n] == self._declared[n].default]
            return {name: value for name, value in values.items() if name not in unset}
        args, kwargs = self.__dict__["_given"]
        given: dict[str, Any] = {}
        for name, value in self.__signature__.bind(*args, **kwargs).arguments.items():
            gathered = self.__signature__.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            given.update(value if gathered else {name: value})
        return {name: values.get(name, value) for name, value in given.items()}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """The inverse of `arguments`."""
        return cls(**arguments)

    def config(self) -> dict[str, Any]:
        """Return this object as JSON: `{"type": class name, **arguments}`.

        Example:
            >>> nk.ExpSchedule(0.5).config()
            {'type': 'ExpSchedule', 'decay': 0.5}
        """
        return {"type": type(self).__name__, **to_json(self._arguments())}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(written_arguments(self, repr))})"


# What people who come from PyTorch or Keras are likely to type.
ALIASES = {
    "lr": "learning_rate",
    "weight_decay": "wdecay",
    "kernel_size": "kernel",
    "momentum": "momentum_coef",
}


def _has_own_constructor(cls: type[Configurable]) -> bool:
    return cls.__init__ is not Configurable.__init__


def _signature(cls: type[Configurable]) -> inspect.Signature:
    if _has_own_constructor(cls):
        return inspect.Signature(list(inspect.signature(cls.__init__).parameters.values())[1:])
    return _declared_signature(cls)


def _declared_signature(cls: type[Configurable]) -> inspect.Signature:
    parameters = []
    after_default = False
    for name, declared in cls._declared.items():
        required = declared.default is REQUIRED
        keyword = declared.kw_only or (required and after_default)
        after_default |= not required
        kinds = inspect.Parameter
        kind = kinds.KEYWORD_ONLY if keyword else kinds.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(name, kind, default=declared.default))
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def declared_arguments(thing: Configurable | type[Configurable]) -> Mapping[str, Argument]:
    """Return the declaration of each of a class's arguments, by name."""
    return thing._declared


def written_arguments(thing: Configurable, write: Callable[[Any], str]) -> list[str]:
    """Return an object's arguments as a person would type them, with `write` for each value."""
    parts: list[str] = []
    arguments = thing._arguments()
    by_position = True
    for name, value in arguments.items():
        parameter = thing.__signature__.parameters.get(name)
        default = parameter.default if parameter else REQUIRED
        if default is None and name in thing._declared:
            default = thing._declared[name].validate(name, None)
        if parameter and parameter.kind is parameter.VAR_POSITIONAL:
            parts += map(write, value)
        elif default is not REQUIRED and to_json(value) == to_json(default):
            by_position = False
        else:
            positional = parameter is not None and parameter.kind is not parameter.KEYWORD_ONLY
            by_position &= positional and (default is REQUIRED or not parts)
            parts.append(write(value) if by_position else f"{name}={write(value)}")
    return parts


def changed(thing: T, arguments: Mapping[str, Any]) -> T:
    """Return a copy of an object with other values, which are checked, for some arguments."""
    thing._check_names(arguments)
    result = copy.deepcopy(thing)
    for name, value in arguments.items():
        setattr(result, name, copy.deepcopy(value))
    result._check_together()
    return result


def rebuilt(thing: T, arguments: Mapping[str, Any]) -> T:
    """Return what an object's constructor makes of its arguments, with some of them replaced."""
    return thing._from_arguments({**thing._arguments(), **arguments})


def to_json(value: Any) -> Any:
    if isinstance(value, Configurable):
        return value.config()
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value


def to_stored(value: Any) -> Any:
    """As `to_json`, in a form from which `from_stored` also restores arrays, tuples, functions."""
    if isinstance(value, np.ndarray):
        return {"type": "ndarray", "dtype": value.dtype.name, "values": value.tolist()}
    if isinstance(value, type | FunctionType):
        return {"type": "callable", "name": value.__name__}
    if isinstance(value, Mapping):
        return {key: to_stored(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return {"type": "tuple", "items": to_stored(list(value))}
    return list(map(to_stored, value)) if isinstance(value, list) else to_json(value)


def from_stored(base: type[Configurable], stored: Any, label: str) -> Any:
    """Return the value that `to_stored` described. Its objects are of the class `base`."""
    if isinstance(stored, list):
        return [from_stored(base, item, label) for item in stored]
    if not isinstance(stored, Mapping):
        return stored
    if (kind := stored.get("type")) == "ndarray":
        return np.array(stored["values"], stored["dtype"])
    if kind == "tuple":
        return tuple(from_stored(base, stored["items"], label))
    if kind == "callable":
        return find_callable(stored["name"])
    if isinstance(kind, str) and (kind in (_allowed.get() or ()) or kind in subclasses(base)):
        return from_config(base, stored, label)
    return {key: from_stored(base, item, label) for key, item in stored.items()}


def find_callable(name: str) -> Any:
    """Return a function or class that a file names: the user's own, or a public one of nbkit's."""
    own = given_types()
    if name in own and own[name] is None:
        raise TypeError(
            f"The file needs your own function {name}. Define it as it was, and when loading pass "
            f"types=[{', '.join(own)}]."
        )
    functional = sys.modules["nbkit.functional"]
    known = {key: getattr(functional, key) for key in functional.__all__}
    known |= {**subclasses(Configurable, ours_only=True), **own}
    return known[checks.choice("The function", name, known)]


def subclasses(base: type[T], ours_only: bool = False) -> dict[str, type[T]]:
    """The public classes under `base` by name. Of two with one name, the newer is taken."""
    found: dict[str, type[T]] = {}
    for cls in base.__subclasses__():
        if not cls.__name__.startswith("_") and (is_ours(cls) or not ours_only):
            found[cls.__name__] = cls
        found.update(subclasses(cls, ours_only))
    return found


def types_in(value: Any) -> Iterator[Any]:
    """Every function, and the class of every object, in a nesting of objects, lists and dicts."""
    if callable(value) and not isinstance(value, Configurable):
        yield value
    if isinstance(value, Configurable):
        yield type(value)
        value = value._arguments()
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from types_in(item)


_allowed: ContextVar[Mapping[str, Any] | None] = ContextVar("allowed", default=None)


@contextmanager
def only_types(own: Mapping[str, Any]) -> Iterator[None]:
    """While a file is read, it may name nbkit's classes and these. None is a missing one."""
    token = _allowed.set(own)
    try:
        yield
    finally:
        _allowed.reset(token)


def given_types() -> Mapping[str, Any]:
    """Return the user's own classes and functions, while a file is read."""
    return _allowed.get() or {}


def _find(base: type[T], name: Any, label: str) -> type[T]:
    own = _allowed.get()
    known = subclasses(base, ours_only=own is not None)
    if own is not None and name in own:
        if not (isinstance(own[name], type) and issubclass(own[name], base)):
            raise TypeError(
                f"The file needs your own class {name}. Define it as it was, and when loading "
                f"pass types=[{', '.join(own)}]."
            )
        return own[name]
    return known[checks.choice(f"{label}: the type", name, known)]


def from_config(base: type[T], config: Any, label: str) -> T:
    """`config` itself if it is a `base`, or else the one that it describes."""
    if isinstance(config, base):
        return config
    what = base.__name__.lower()
    if isinstance(config, type) and issubclass(config, base):
        raise TypeError(f"{label} is the class {config.__name__}: call it to make the {what}.")
    if isinstance(config, str):
        config = {"type": config}
    if not isinstance(config, Mapping) or "type" not in config:
        raise TypeError(
            f"{label} must be an nbkit {what}, or a dict with its 'type' and arguments, "
            f"but got {config!r}."
        )
    cls = _find(base, config["type"], label)
    return cls._from_arguments({name: value for name, value in config.items() if name != "type"})

"""Released names still work as they did, and every public name explains itself."""

import inspect
import re
from pathlib import Path

import ipywidgets
import pytest

import nbkit as nk
import nbkit.functional as F
from nbkit.cluster.handles import RemoteModel, RemoteResult
from nbkit.experiments.saved_runs import Experiment, Experiments
from nbkit.experiments.sweeps import Sweep, Trial
from nbkit.run import History
from nbkit.run.control.callbacks import Moment

RELEASES = sorted((Path(__file__).parent / "files").glob("public-names-*.txt"))
"""What each release offered. A file is never changed."""
RELEASED = {line for release in RELEASES for line in release.read_text().splitlines()}
NEW_DEFAULTS = {
    "early_stopping(metric='validation/loss') at 0": "early_stopping(metric=None) at 0",
    "reduce_on_plateau(metric='validation/loss') at 0": "reduce_on_plateau(metric=None) at 0",
    "Run(validate_every=100) by name": "Run(validate_every=None) by name",
    "preset(learning_rate=0.002) by name": "preset(learning_rate=None) by name",
}
"""Defaults that were changed on purpose. The changelog gives each."""
GIVEN = [Experiment, Experiments, History, Moment, RemoteModel, RemoteResult, Sweep, Trial]
"""Users get these, but never make one."""
NOT_MADE = [*GIVEN, nk.Cluster, nk.ImageSet, nk.WorkerSession, F.Tensor]


def described(name, function):
    """A line for each parameter, so that adding one changes no line."""
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name not in ("self", "unknown"):
            where = "by name" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"at {place}"
            yield f"{name}({p.name}{'' if p.default is p.empty else f'={p.default!r}'}) {where}"


def is_panel(thing):
    return inspect.isclass(thing) and issubclass(thing, ipywidgets.Widget)


def is_internal(name, owner, key):
    """Whether a base that is not exported declares a member that no release has offered users."""
    bases = [base for base in owner.__mro__[1:] if base.__module__.startswith("nbkit")]
    is_declared = any(key in vars(base) for base in bases if base.__name__ not in nk.__all__)
    return is_declared and f"{name}.{key}" not in RELEASED


def public():
    """Each public name, its object, and the function that a call of it runs, if users call it."""
    things = [(name, getattr(nk, name)) for name in nk.__all__]
    things += [(f"functional.{name}", getattr(F, name)) for name in F.__all__]
    for name, thing in [*things, *((thing.__name__, thing) for thing in GIVEN)]:
        yield (
            name,
            thing,
            None if thing in NOT_MADE else thing.__init__ if is_panel(thing) else thing,
        )
        for base in thing.__mro__ if inspect.isclass(thing) else ():
            inherited = base is not thing and base.__name__ in nk.__all__
            if inherited or not base.__module__.startswith("nbkit"):
                break
            for key, member in vars(base).items():
                if key.startswith("_") or is_internal(name, thing, key):
                    continue
                if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                    yield f"{name}.{key}", getattr(thing, key), getattr(thing, key)
                elif isinstance(member, property):
                    yield f"{name}.{key}", member, None


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_call_is_still_understood(release):
    now = set()
    for name, _, call in public():
        now.update(described(name, call) if call else [name])
        if inspect.isclass(call):  # What it inherits, or keeps as an attribute, still serves.
            now.update(f"{name}.{key}" for key in dir(call))
            for key, method in inspect.getmembers(call, inspect.isfunction):
                now.update(described(f"{name}.{key}", method))
    released = {NEW_DEFAULTS.get(line, line) for line in release.read_text().splitlines()}
    assert sorted(released - now) == []


def is_override(name):
    owner, _, key = name.partition(".")
    bases = getattr(getattr(nk, owner, None), "__mro__", ())[1:]
    return any(base.__name__ in nk.__all__ and hasattr(base, key) for base in bases)


def test_every_public_name_has_its_arguments_and_an_example():
    faults = []
    for name, thing, call in public():
        text = thing.__doc__ or ""
        if is_override(name):
            continue
        if not text:
            faults.append(f"{name} has no docstring")
        if not isinstance(thing, property) and ">>>" not in text:
            faults.append(f"{name} has no example")
        for argument in inspect.signature(call).parameters if call else ():
            if argument not in ("self", "unknown") and not re.search(rf"\b{argument}[:,]", text):
                faults.append(f"{name} does not describe {argument}")
    assert faults == []

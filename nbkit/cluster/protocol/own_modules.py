"""A user's own modules, which a worker imports for itself and so may have in another version."""

from __future__ import annotations

import functools
import hashlib
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from nbkit.base import code

_seen: dict[str, tuple[object, str | None]] = {}


def _hash_source(module: ModuleType) -> str | None:
    path = Path(getattr(module, "__file__", None) or "")
    if path.suffix != ".py" or code.is_installed(module) or not path.is_file():
        return None
    return hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()


def digest(module: ModuleType) -> str | None:
    """Return a hash of a module's source as it was loaded, or None if it is not the user's own."""
    name, spec = module.__name__, getattr(module, "__spec__", None)
    if name not in _seen or _seen[name][0] is not spec:  # Reloading makes a new spec.
        _seen[name] = spec, None if name == "__main__" else _hash_source(module)
    return _seen[name][1]


def travels_whole(module: ModuleType) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return any(f"{module.__name__}.".startswith(f"{name}.") for name in registered)


def find(name: str, wanted: str, qualified_name: str) -> Any:
    """On the worker, return the module or a name in it. Raise if its source is not `wanted`."""
    fix = f"To send it along, call cloudpickle.register_pickle_by_value({name}) in the notebook."
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"The worker cannot import your module {name}: {error}. {fix}") from error
    if digest(module) not in (wanted, None):
        raise ImportError(
            f"The worker has loaded another version of your module {name}, from "
            f"{module.__file__}. {fix}"
        )
    return functools.reduce(getattr, filter(None, qualified_name.split(".")), module)

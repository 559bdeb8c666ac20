"""Says in words how two descriptions of a recipe differ."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("type") != new.get("type"):
            yield f"{path} was {old.get('type')} and is now {new.get('type')}"
            return
        # The expansion of an encoder would only repeat a change to its arguments.
        keys = list(dict.fromkeys([*old, *new]))
        same_arguments = all(old.get(key) == new.get(key) for key in keys if key != "layers")
        for key in keys:
            if key != "layers" or same_arguments:
                yield from changes(
                    f"{path}.{key}".replace(".mapping", ""), old.get(key), new.get(key)
                )
    elif isinstance(old, list) and isinstance(new, list) and any(isinstance(i, dict) for i in old):
        if len(old) != len(new):
            yield f"{path} had {len(old)} items and now has {len(new)}"
        else:
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from changes(f"{path}.{index}", *pair)
    elif old != new:
        old, new = (value.get("type") if isinstance(value, dict) else value for value in (old, new))
        yield f"{path} was {old!r:.200} and is now {new!r:.200}"

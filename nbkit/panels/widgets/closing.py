"""Closing widgets so that no open one refers to a closed one.

A page that is reloaded asks the kernel for the state of all widgets at once. One reference to a
closed widget makes that request fail, and then no widget in the notebook is shown.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ipywidgets as widgets
from ipywidgets.widgets.widget import _instances  # `Widget.widgets` is this, with a warning.
from ipywidgets.widgets.widget_link import Link


def close_all(widget: Any) -> None:
    """Close a widget with its children, layouts and styles, which ipywidgets leaves open.

    In any other box an empty one takes each place, so that tabs keep their titles and numbers.
    """
    family = dict.fromkeys(descendants(widget))
    parts = {part for member in family for part in _parts(member)}
    for other in list(_instances.values()):
        if isinstance(other, Link):
            if other.source[0] in family or other.target[0] in family:
                other.close()
        elif isinstance(other, widgets.DOMWidget) and other not in family:
            parts.difference_update(_parts(other))
            if isinstance(other, widgets.Box) and not family.keys().isdisjoint(other.children):
                other.children = [
                    widgets.Box() if child in family or child.comm is None else child
                    for child in other.children
                ]
    for each in *family, *parts:
        each.close()


def descendants(widget: Any) -> Iterator[Any]:
    """Yield a widget and all that is inside it, each before its children."""
    yield widget
    for child in widget.children if isinstance(widget, widgets.Box) else ():
        yield from descendants(child)


def _parts(widget: Any) -> list[Any]:
    return [getattr(widget, name) for name in ("layout", "style") if widget.trait_has_value(name)]

"""What a layer is given when it adds itself to a plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nbkit.backend import Buffer, Plan

Backward = Callable[[Buffer, bool], Buffer | None]
"""Takes the output's gradient, and whether the input's is wanted. Gives that, if so.

It records the gradients of the layer's parameters either way.
"""


@dataclass(frozen=True)
class Recording:
    plan: Plan
    training: bool = False

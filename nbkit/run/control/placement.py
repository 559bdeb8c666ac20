"""Where a run's loop lives: in this process, or wherever a worker session puts it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nbkit.backend import Device, get_device
from nbkit.base import files
from nbkit.run.control.callbacks import Callback, checked_callbacks
from nbkit.run.control.driver import Driver
from nbkit.run.control.local import LocalDriver
from nbkit.run.control.loop import new_loop
from nbkit.run.recipe import Recipe


@dataclass
class RunSpec:
    """A run's arguments: its recipe, and those that affect no result."""

    recipe: Recipe
    placement: Placement
    callbacks: tuple[Callback, ...] = ()
    name: str | None = None
    directory: Path | None = None

    def changed(self, **given: Any) -> RunSpec:
        """Return the spec with some of a user's arguments, or raise if one is wrong."""
        spec = replace(self, **given)
        if spec.name is not None and not isinstance(spec.name, str):
            raise TypeError(f"name must be text, but got {spec.name!r}.")
        if spec.directory is not None:
            spec.directory = files.as_path("directory", spec.directory).resolve()
        spec.callbacks = checked_callbacks(spec.callbacks, spec.recipe)
        return spec


class DeviceKind(NamedTuple):
    """What a preset needs to know of a device, which may be a worker's."""

    is_gpu: bool
    """False also for a GPU that has fallen back to the slow reference definitions."""
    has_bfloat16: bool

    @classmethod
    def of(cls, device: Device) -> DeviceKind:
        with device.active():
            return cls(device.memory() is not None and device.fault is None, device.has_bfloat16)


class Placement:
    """Puts loops in this process. `device` also does a run's side work, such as `predict`."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def device_kind(self) -> DeviceKind:
        """Describe the device that a new loop would train on."""
        return DeviceKind.of(self.device)

    def attach_replaced(self, name: str | None, directory: Path | None) -> None:
        """Register the runs of that name or directory which an earlier process left here."""

    def new_driver(self, spec: RunSpec, owner: object) -> Driver:
        """Return the driver of a new loop at step 0."""
        loop = new_loop(spec.recipe, self.device, spec.callbacks)
        return LocalDriver(loop, self.device, spec.callbacks, owner)


class Host(ABC):
    """What a run's `on` argument takes."""

    @staticmethod
    @abstractmethod
    def _placement(hosts: Sequence[Any], device: str | Device) -> Placement: ...


class _Trial(NamedTuple):
    host: Host | None
    kinds: dict[str, DeviceKind]


_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)


@contextmanager
def making_trial(host: Host | None, kinds: dict[str, DeviceKind]) -> Iterator[None]:
    """Send the runs that are made meanwhile to `host`. They replace none, and are not listed.

    A sweep gives all its trials the same `kinds`, in which `training_device` keeps its answers.
    """
    token = _trial.set(_Trial(host, kinds))
    try:
        yield
    finally:
        _trial.reset(token)


def is_trial() -> bool:
    return _trial.get() is not None


def place(device: str | Device, on: Any) -> Placement:
    if on is None and (trial := _trial.get()):
        on = trial.host
    if on is None:
        return Placement(get_device(device))
    hosts = list(on) if isinstance(on, list | tuple) else [on]
    if not hosts or not all(isinstance(host, Host) for host in hosts):
        raise TypeError(
            f"on must be a worker session or a list of them, but got {on!r}. Open one with "
            "nk.connect().session(name)."
        )
    return hosts[0]._placement(hosts, device)


def training_device(device: str | Device, on: Any) -> DeviceKind:
    """Describe the device that a run with these arguments would train on.

    In a sweep that is the first trial's, so that unlike workers are given the same model.
    """
    kinds = trial.kinds if (trial := _trial.get()) else {}
    if (name := str(device)) not in kinds:
        kinds[name] = place(device, on).device_kind()
    return kinds[name]

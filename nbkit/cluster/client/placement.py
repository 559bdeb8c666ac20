"""Puts a run on worker sessions, or attaches one that is there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from nbkit.backend import Device, get_device
from nbkit.backend.cuda import get_tf32
from nbkit.base import checks
from nbkit.base.interrupts import uninterrupted
from nbkit.cluster.client.deployment import Deployment, Target
from nbkit.cluster.client.driver import RemoteDriver
from nbkit.cluster.client.sessions import Session
from nbkit.cluster.protocol.messages import RunInfo
from nbkit.run import Run, RunView, view_of
from nbkit.run.control import registry
from nbkit.run.control.driver import Driver
from nbkit.run.control.placement import DeviceKind, Placement, RunSpec
from nbkit.run.control.startup import Startup
from nbkit.run.io.autosave import LOCK
from nbkit.run.run import made_from, save_to


def device_name(device: str | Device) -> str:
    """Return a device's name, which only the worker can check further."""
    if not isinstance(device, str | Device):
        raise TypeError(f"device must be a name such as 'cuda', but got {device!r}.")
    return device if isinstance(device, str) else device.name


class OnWorkers(Placement):
    """Puts loops on workers. Side work uses this machine's CPU: its GPU may be a worker's.

    The first run takes the `existing` deployment, if one is given.
    """

    def __init__(self, target: Target, existing: Deployment | None = None) -> None:
        super().__init__(get_device("reference" if target.device == "reference" else "cpu"))
        self._target, self._existing = target, existing

    @classmethod
    def checked(cls, sessions: Sequence[Session], device: str | Device) -> OnWorkers:
        if len(set(sessions)) < len(sessions):
            raise ValueError("on lists a session twice. Open one with its own name for each rank.")
        if len({session.pool for session in sessions}) > 1:
            raise ValueError("on lists sessions of different clusters. Use those of one.")
        for session in sessions:
            session.client()
        return cls(Target(tuple(sessions), device_name(device), get_tf32()))

    @uninterrupted
    def device_kind(self) -> DeviceKind:
        (session, *_), device, tf32 = self._target
        return session.retrying(lambda client: client.state().device_kind(device, tf32))

    def attach_replaced(self, name: str | None, directory: Path | None) -> None:
        def is_replaced(run: RunInfo) -> bool:
            same_name = name is not None and run.name == name
            return same_name or (directory is not None and run.directory == directory)

        for session in self._target.sessions if self._target.is_open else ():
            attach_runs(session, is_replaced)

    def new_driver(self, spec: RunSpec, owner: object) -> Driver:
        target, existing, self._existing = self._target, self._existing, None
        if not target.is_open:  # The fork of a run whose session has ended stays on this machine.
            return super().new_driver(spec, owner)
        if len(target.sessions) > 1 and not spec.recipe.has_graph:
            from nbkit.run.own_code.sharing_check import check_shareable

            check_shareable(spec.recipe)
        return RemoteDriver(spec, owner, target, existing or target.deploy(spec))


def move(run: RunView, session: Session) -> None:
    """Have a suspended remote run, and its later forks, go on in another session."""
    if isinstance(run.driver, RemoteDriver):
        run.driver.move_to(session)
        run.spec.placement = OnWorkers(run.driver.target)


def attach_runs(session: Session, wanted: Callable[[RunInfo], bool]) -> None:
    """Make a `Run` for each wanted run that an earlier notebook left in a session."""
    with session.attaching:
        for info in list(filter(wanted, session.unattached)):
            session.kept.append(_attach(session, info.key))
            session.unattached = [other for other in session.unattached if other is not info]


def _attach(session: Session, key: str) -> Run:
    spec, recipe, callbacks = session.client().fetch(key)
    others = (session.pool.get(rank.session, None, session.options) for rank in spec.ranks[1:])
    target = Target((session, *others), spec.device, spec.tf32)
    clients = [each.client() for each in target.sessions]
    deployment = Deployment(key, clients, recipe)
    try:
        if not all(any(run.key == key for run in each.opened.info.runs) for each in clients):
            deployment.server.close_group()
        attached = RunSpec(recipe, OnWorkers(target, deployment), callbacks, spec.name)
        run = made_from(Startup(attached, listed=False))
    except BaseException:
        deployment.leave()
        raise
    if spec.directory is not None and (spec.directory / LOCK).exists():
        try:
            save_to(run, spec.directory)
        except (OSError, RuntimeError):
            checks.warn(f"Another run is saving to {spec.directory}, so this one does not.")
    registry.add(view_of(run), in_cell=False)
    return run

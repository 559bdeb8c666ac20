"""What a cluster tells its user of its workers, devices and sessions."""

from __future__ import annotations

from dataclasses import dataclass

from nbkit.cluster.roster import Member


@dataclass(frozen=True)
class DeviceInfo:
    """`name` is what `device=` takes there. `worker` is None for one in the notebook's process."""

    worker: str | None
    name: str
    description: str


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    address: str
    host: str
    pid: int
    threads: int
    devices: tuple[DeviceInfo, ...]


def devices_of(member: Member) -> list[DeviceInfo]:
    devices = member.introduction.devices if member.introduction else {}
    return [DeviceInfo(member.name, *device) for device in devices.items()]


def worker_of(member: Member) -> WorkerInfo:
    assert member.introduction is not None
    host, pid, threads, _ = member.introduction
    return WorkerInfo(member.name, member.address, host, pid, threads, tuple(devices_of(member)))

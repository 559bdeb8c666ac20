"""The entry point on a Dask worker. A cluster's configuration may name it, so it never moves."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed import WorkerPlugin

from nbkit.cluster.protocol.messages import versions
from nbkit.cluster.transport.channel import DaskWorker
from nbkit.cluster.worker.service import Service


async def greeted(wanted: tuple[str, str], dask_worker: Any) -> tuple[str, str]:
    """Start nbkit's service on a worker, if the versions match. Return the worker's versions."""
    if tuple(wanted) == versions() and "nbkit" not in dask_worker.plugins:
        await dask_worker.plugin_add(plugin=Plugin(), catch_errors=False)
    return versions()


class Plugin(WorkerPlugin):
    """Adds nbkit's handlers to a Dask worker."""

    name = "nbkit"

    def setup(self, worker: Any) -> None:
        self.service = service = Service(DaskWorker(worker))
        worker.handlers["nbkit-ask"] = service.answer
        worker.handlers["nbkit-count"] = lambda: len(service.held())
        worker.handlers["nbkit-post"] = service.mailbox.deliver

    async def teardown(self, worker: Any) -> None:
        await asyncio.to_thread(self.service.shut_down)

"""The process that holds a scheduler and local workers. Its one argument is their folder.

It ends when it is told to, or when no notebook owns it and no worker has a session.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
import filelock
from distributed import Nanny, Scheduler, Security, WorkerPlugin

from nbkit.backend.cpu.threads import get_threads
from nbkit.backend.cuda import probe
from nbkit.cluster import wire
from nbkit.cluster.local import workers as local
from nbkit.cluster.transport import comm

HOST = "127.0.0.1"
WITHOUT_GPUS = 2
TICK = 0.25
TICKS_BETWEEN_CHECKS = 4
SETTINGS = {
    # The nanny's MALLOC_TRIM_THRESHOLD_ makes NumPy code that allocates ten times slower.
    "distributed.nanny.pre-spawn-environ": {},
    # Dask's own sampling costs time at every step, and nothing here shows it.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.interval": "1s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.reuse-broadcast-comm": True,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.daemon": False,  # So that a user's function may start processes.
}


class _WithoutHttp(WorkerPlugin):
    """Closes the HTTP port that Dask always opens, which asks for no credentials."""

    def setup(self, worker: Any) -> None:
        worker.http_server.stop()


def _environment(index: int, gpus: int, threads: int) -> dict[str, str]:
    environment = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
    environment |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",") if visible else list(map(str, range(gpus)))
        environment["CUDA_VISIBLE_DEVICES"] = cards[index % gpus]
    return environment


class Supervisor:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._gpus = probe.probe().gpus
        self._nannies: list[Any] = []
        made = Security.temporary()
        local.write(folder / local.KEY, made.tls_client_key)
        local.write(folder / local.CERTIFICATE, made.tls_client_cert)
        self._options = {"host": HOST, "protocol": "tls", "security": local.security_in(folder)}

    def _wanted(self) -> int:
        return int((self._folder / local.WANTED).read_text()) or self._gpus or WITHOUT_GPUS

    async def _grow(self, address: str) -> None:
        count = self._wanted()
        threads = max(get_threads() // count, 1)
        new = [
            Nanny(
                address,
                name=f"local-{index}",
                nthreads=threads,
                memory_limit=0,
                env=_environment(index, self._gpus, threads),
                local_directory=str(self._folder),
                dashboard=False,
                dashboard_address=f"{HOST}:0",
                plugins=[_WithoutHttp(), wire.Plugin()],
                silence_logs=logging.WARNING,
                **self._options,
            )
            for index in range(len(self._nannies), count)
        ]
        self._nannies += new
        await asyncio.gather(*new)

    async def _is_abandoned(self, scheduler: Any) -> bool:
        """Return whether to end. If so, keep the owner's lock, so that no notebook adopts this."""
        if local.is_held(self._folder, local.OWNER):
            return False
        with suppress(OSError, filelock.Timeout):
            if not await asyncio.wait_for(comm.count_sessions(scheduler), 10):
                self._owner = local.lock(self._folder, local.OWNER)
                self._owner.acquire(timeout=0)
                return True
        return False

    async def serve(self) -> None:
        scheduler = await Scheduler(
            port=0, dashboard=False, dashboard_address=f"{HOST}:0", **self._options
        )
        scheduler.http_server.stop()
        details = {"version": local.VERSION, "address": scheduler.address}
        details |= {"workers": self._wanted(), "notebook": os.environ.get("JPY_SESSION_NAME")}
        local.write(self._folder / local.DETAILS, json.dumps(details))
        try:
            ticks = 0
            while (self._folder / local.WANTED).exists() and not (
                self._folder / local.STOP
            ).exists():
                await self._grow(scheduler.address)
                await asyncio.sleep(TICK)
                ticks += 1
                if ticks % TICKS_BETWEEN_CHECKS == 0 and await self._is_abandoned(scheduler):
                    break
        finally:
            await asyncio.gather(*(nanny.close(timeout=2) for nanny in self._nannies))
            await scheduler.close()


def main(folder: Path) -> None:
    dask.config.set(SETTINGS)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    with local.lock(folder, local.ALIVE):
        asyncio.run(Supervisor(folder).serve())
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

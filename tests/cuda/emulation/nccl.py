"""A stand-in for `cupy.cuda.nccl`. Ranks are processes, and messages are files in one folder."""

import ctypes
import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

FLOAT32 = 7


class NcclError(RuntimeError):
    pass


def make_nccl(machine):
    group = threading.local()

    def get_unique_id():
        return tempfile.mkdtemp(prefix="nccl-", dir=os.environ["XDG_STATE_HOME"]).encode()

    def groupStart():
        group.calls = []

    def groupEnd():
        calls, group.calls = group.calls, None
        for _, start in sorted(calls, key=lambda call: call[0]):  # They do not wait for each other.
            start()

    class NcclCommunicator:
        def __init__(self, ndev, commId, rank):
            self._folder, self._rank, self._ranks = Path(commId.decode()), rank, ndev
            self._device, self._counts, self._aborted = machine.device(), Counter(), False
            (self._folder / f"card {machine.bus_id}").touch(
                exist_ok=False
            )  # One GPU for each rank.
            self._until(lambda: len(list(self._folder.glob("card *"))) == ndev)

        def _until(self, condition):
            while not (condition() or self._aborted):
                time.sleep(0.0005)

        def _move(self, sends, address, count, datatype, peer, stream):
            """Work on the stream, as the real thing is."""
            if self._aborted or datatype != FLOAT32 or machine.device() != self._device:
                raise NcclError("NCCL_ERROR_INVALID_USAGE")
            allocation = machine.find(address, 4 * count)
            if allocation is None or allocation.device is None:
                raise NcclError("NCCL_ERROR_INVALID_ARGUMENT")
            pair = (self._rank, peer) if sends else (peer, self._rank)
            self._counts[sends, peer] += 1
            path = self._folder / f"{pair} {self._counts[sends, peer]}"

            def send():
                path.with_suffix(".part").write_bytes(ctypes.string_at(address, 4 * count))
                path.with_suffix(".part").rename(path)

            def receive():
                self._until(path.exists)
                content = bytes(4 * count) if self._aborted else path.read_bytes()
                assert len(content) == 4 * count
                ctypes.memmove(address, content, 4 * count)
                path.unlink(missing_ok=True)

            machine.count("nccl")
            machine.submit(machine.queues[stream], send if sends else receive, [allocation])

        def _grouped(self, sends, *arguments):
            if getattr(group, "calls", None) is None:
                raise NcclError("Outside a group, ranks that all send first would wait for ever.")
            group.calls.append((not sends, lambda: self._move(sends, *arguments)))

        def send(self, sendbuf, count, datatype, peer, stream):
            self._grouped(True, sendbuf, count, datatype, peer, stream)

        def recv(self, recvbuf, count, datatype, peer, stream):
            self._grouped(False, recvbuf, count, datatype, peer, stream)

        def allGather(self, sendbuf, recvbuf, count, datatype, stream):
            for peer in range(self._ranks):
                self._move(True, sendbuf, count, datatype, peer, stream)
            for peer in range(self._ranks):
                self._move(False, recvbuf + 4 * count * peer, count, datatype, peer, stream)

        def abort(self):
            self._aborted = True

    return SimpleNamespace(
        available=True,
        NCCL_FLOAT32=FLOAT32,
        NcclCommunicator=NcclCommunicator,
        get_unique_id=get_unique_id,
        groupStart=groupStart,
        groupEnd=groupEnd,
    )

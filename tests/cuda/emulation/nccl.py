"""A stand-in for nccl4py's `nccl.bindings.nccl`. Messages between ranks are files in one folder.

Its communicators are non-blocking: joining and each group stay in progress until they are polled.
"""

import ctypes
import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

SUCCESS, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 0, 4, 5, 6, 7
FLOAT32 = 7


class NCCLError(Exception):
    pass


class Config:
    blocking = 1
    ptr = property(lambda self: self)


class Communicator:
    def __init__(self, machine, ranks, folder, rank):
        self.machine, self.folder, self.rank, self.ranks = machine, folder, rank, ranks
        self.device, self.counts, self.aborted = machine.device(), Counter(), False
        self.state, self.unposted = IN_PROGRESS, []
        (folder / f"card {machine.bus_id}").touch(exist_ok=False)  # One GPU for each rank.

    def poll(self):
        if self.aborted:
            raise AssertionError("The communicator was used after it had been freed.")
        if self.state == IN_PROGRESS and len(list(self.folder.glob("card *"))) == self.ranks:
            # Sends and receives of one group do not wait for each other.
            for arguments in sorted(self.unposted, key=lambda call: not call[0]):
                self._post(*arguments)
            self.state, self.unposted = SUCCESS, []
        return self.state

    def _post(self, sends, address, count, peer, stream):
        pair = (self.rank, peer) if sends else (peer, self.rank)
        self.counts[sends, peer] += 1
        path = self.folder / f"{pair} {self.counts[sends, peer]}"

        def send():
            path.with_suffix(".part").write_bytes(ctypes.string_at(address, 4 * count))
            path.with_suffix(".part").rename(path)

        def receive():
            while not (path.exists() or self.aborted):
                time.sleep(0.0005)
            content = bytes(4 * count) if self.aborted else path.read_bytes()
            assert len(content) == 4 * count
            ctypes.memmove(address, content, 4 * count)
            path.unlink(missing_ok=True)

        machine = self.machine
        machine.count("nccl")
        machine.submit(machine.queues[stream], send if sends else receive, [machine.find(address)])


def make_nccl(machine):
    group = threading.local()

    def check_status(status):
        if status not in (SUCCESS, IN_PROGRESS):
            raise NCCLError(f"status {status}")

    def get_unique_id():
        return tempfile.mkdtemp(prefix="nccl-", dir=os.environ["XDG_STATE_HOME"]).encode()

    def comm_init_rank_config(nranks, comm_id, rank, config):
        assert not config.blocking, "A blocking communicator cannot be aborted safely."
        return Communicator(machine, nranks, Path(comm_id.decode()), rank)

    def comm_get_async_error(comm):
        return comm.poll()

    def comm_abort(comm):
        assert not comm.aborted, "The communicator was freed twice."
        comm.aborted = True

    def group_start():
        assert getattr(group, "calls", None) is None, "An earlier group was never ended."
        group.calls = []

    def group_end():
        calls, group.calls = group.calls, None
        for comm, *arguments in calls:
            comm.state = IN_PROGRESS
            comm.unposted.append(arguments)

    def add(sends, address, count, datatype, peer, comm, stream):
        assert not comm.aborted, "The communicator was used after it had been freed."
        assert group.calls is not None, "Ranks that all send first would wait for ever."
        allocation = machine.find(address, 4 * count)
        if allocation is None or allocation.device is None or datatype != FLOAT32:
            check_status(INVALID_ARGUMENT)
        if comm.state != SUCCESS or machine.device() != comm.device:
            check_status(INVALID_USAGE)
        group.calls.append((comm, sends, address, count, peer, stream))

    def send(sendbuff, count, datatype, peer, comm, stream):
        add(True, sendbuff, count, datatype, peer, comm, stream)

    def recv(recvbuff, count, datatype, peer, comm, stream):
        add(False, recvbuff, count, datatype, peer, comm, stream)

    def all_gather(sendbuff, recvbuff, sendcount, datatype, comm, stream):
        for peer in range(comm.ranks):
            send(sendbuff, sendcount, datatype, peer, comm, stream)
            recv(recvbuff + 4 * sendcount * peer, sendcount, datatype, peer, comm, stream)

    functions = [check_status, get_unique_id, comm_init_rank_config, comm_get_async_error]
    functions += [comm_abort, group_start, group_end, send, recv, all_gather]
    return SimpleNamespace(
        Config=Config,
        DataType=SimpleNamespace(Float32=FLOAT32),
        NCCLError=NCCLError,
        Result=SimpleNamespace(InProgress=IN_PROGRESS, RemoteError=REMOTE_ERROR),
        get_version=lambda: 23000,
        **{function.__name__: function for function in functions},
    )

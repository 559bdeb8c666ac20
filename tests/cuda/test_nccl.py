"""A communicator's failures. Sums between ranks are tested with workers."""

import threading

import pytest

from nbkit.backend.cuda import nccl
from nbkit.backend.device import CommunicatorError
from tests.cuda.emulation.nccl import make_nccl
from tests.support import devices, small


@pytest.fixture
def device():
    with devices.use("emulated") as device:
        device.gpu.nccl = make_nccl(device.xp.machine)
        yield device
    small.eventually(lambda: "nbkit-nccl" not in small.our_threads())


def test_joining_gives_up_on_a_rank_that_never_comes(device, monkeypatch):
    monkeypatch.setattr(nccl, "JOIN_SECONDS", 0.05)
    communicator = device.join(device.new_unique_id(), 0, 2)
    with pytest.raises(CommunicatorError, match="could not connect the GPUs"):
        communicator.wait_until_joined()
    small.eventually(lambda: communicator._communicator.aborted)


def test_another_thread_can_end_the_joining(device):
    communicator = device.join(device.new_unique_id(), 0, 2)
    threading.Timer(0.02, communicator.abort).start()
    with pytest.raises(CommunicatorError, match="stopped"):
        communicator.wait_until_joined()


def test_an_error_while_the_gpu_waits_for_a_lost_rank_ends_the_wait(device):
    communicator = device.join(device.new_unique_id(), 0, 2)
    (communicator._communicator.folder / "card of a rank that goes no further").touch()
    communicator.wait_until_joined()
    communicator.all_reduce(array := device.zeros(32))()
    communicator._communicator.state = device.gpu.nccl.Result.RemoteError
    device.download(array)
    with pytest.raises(CommunicatorError, match="NCCL failed: status 6"):
        communicator.check()


def test_a_call_that_fails_leaves_no_group_open(device):
    communicator = device.join(device.new_unique_id(), 0, 1)
    communicator.wait_until_joined()
    start = communicator.all_reduce(device.zeros(16))
    device.gpu.nccl.recv = lambda *arguments: device.gpu.nccl.check_status(4)
    with pytest.raises(CommunicatorError, match="status 4"):
        start()
    device.gpu.nccl.group_start()

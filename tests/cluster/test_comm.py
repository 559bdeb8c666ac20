import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from distributed import Security

from nbkit.cluster.transport.comm import Comm


@pytest.fixture
def comm():
    """It connects only when something is asked of the scheduler."""
    return Comm("inproc://unused", Security())


@pytest.mark.timeout(30)
def test_closing_ends_work_that_swallows_a_cancellation(comm):
    began = threading.Event()

    async def stubborn():
        began.set()
        for _ in range(3):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        return "ended"

    work = comm.start(stubborn())
    began.wait()
    comm.close()
    assert work.result(0) == "ended"


@pytest.mark.timeout(30)
def test_a_request_that_meets_the_closing_is_told_so(comm):
    began = threading.Event()

    async def endless():
        began.set()
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(comm.run, endless())
        began.wait()
        comm.close()
        with pytest.raises(ConnectionError, match="cluster is closed"):
            under_way.result()
    with pytest.raises(ConnectionError, match="cluster is closed"):
        comm.run(endless())

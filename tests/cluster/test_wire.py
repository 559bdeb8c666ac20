import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from distributed import Security

from nbkit.cluster.wire import Wire


@pytest.fixture
def wire():
    """It connects only when something is asked of the scheduler."""
    return Wire("inproc://unused", Security())


@pytest.mark.timeout(30)
def test_closing_ends_work_that_swallows_a_cancellation(wire):
    began = threading.Event()

    async def stubborn():
        began.set()
        for _ in range(3):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        return "ended"

    work = wire.start(stubborn())
    began.wait()
    wire.close()
    assert work.result(0) == "ended"


@pytest.mark.timeout(30)
def test_a_request_that_meets_the_closing_is_told_so(wire):
    began = threading.Event()

    async def endless():
        began.set()
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(wire.run, endless())
        began.wait()
        wire.close()
        with pytest.raises(ConnectionError, match="cluster is closed"):
            under_way.result()
    with pytest.raises(ConnectionError, match="cluster is closed"):
        wire.run(endless())

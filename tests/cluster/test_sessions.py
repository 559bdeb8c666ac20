import gc
import os
import socket
import ssl
import subprocess
import sys
import threading
import traceback
import weakref

import distributed
import numpy as np
import psutil
import pytest

import nbkit as nk
from nbkit.cluster.protocol.messages import LostError
from tests.support import small
from tests.support.processes.farm import python


def on_worker(session, look):
    """`look(state)`, of the worker's own record of the session."""

    def run(name):
        (worker,) = distributed.Worker._instances
        return look(worker.plugins["nbkit"].service.sessions[name])

    return session.call(run, session.name)


def held(session):
    return on_worker(session, lambda state: len(state.objects) - 2)


def test_a_session_has_a_name_a_worker_and_devices(cluster, sessions):
    assert [worker.name for worker in cluster.workers] == ["local-0", "local-1", "local-2"]
    assert [(d.worker, d.name) for d in cluster.devices()] == [
        (worker, "cpu") for worker in (None, "local-0", "local-1", "local-2")
    ]
    opened = sessions(3)
    assert sorted(session.worker for session in opened) == ["local-0", "local-1", "local-2"]
    for session in opened:
        (worker,) = (worker for worker in cluster.workers if worker.name == session.worker)
        assert session.call(os.getpid) == worker.pid != os.getpid()
        assert session.devices == list(worker.devices)
        assert cluster.session(session.name) is session
    assert sessions(1, worker="local-1")[0].worker == "local-1"
    with pytest.raises(ValueError, match="Did you mean 'local-2'"):
        cluster.session("new", worker="local2")
    with pytest.raises(ValueError, match="name must be text"):
        cluster.session("")
    with pytest.warns(UserWarning, match="already"):
        cluster.session(opened[0].name, worker=opened[1].worker)


def test_a_large_result_stays_until_it_is_fetched(sessions):
    session, other = sessions(2)
    assert session.call(lambda a, b=0: a + b, 1, b=2) == 3
    large = session.call(np.arange, 3_000_000)
    assert (large.nbytes, held(session)) == (24_000_000, 1)
    assert session.call(lambda both: sum(a.sum() for a in both), [large, large]) == 2 * sum(
        range(3_000_000)
    )
    np.testing.assert_array_equal(large.fetch(), np.arange(3_000_000))
    assert np.asarray(large).shape == (3_000_000,)
    with pytest.raises(AttributeError, match=r"no 'shape'\. fetch\(\)"):
        large.shape  # noqa: B018
    with pytest.raises(LostError, match="belongs to another"):
        other.call(len, large)
    lock = session.call(threading.Lock)
    assert session.call(lambda lock: lock.acquire(), lock)
    with pytest.raises(TypeError, match="pickle"):
        lock.fetch()
    del large, lock
    small.eventually(lambda: gc.collect() is not None and held(session) == 0)


def test_a_function_that_raises_brings_its_traceback(session):
    class Awkward(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.lock = threading.Lock()

    def fail(error):
        raise error()

    with pytest.raises(KeyError) as raised:
        session.call(fail, KeyError)
    assert "raise error()" in "".join(traceback.format_exception(raised.value))
    with pytest.raises(RuntimeError, match="Awkward: code 7"):
        session.call(fail, lambda: Awkward(code=7))
    with pytest.raises(TypeError, match="takes a function"):
        session.call("os.getpid")


def test_a_model_is_sent_once_and_run_by_its_handle(session, rng):
    run = small.run(data=small.crops(normalize=(0, 2)))
    run.step(5)
    handle = session.register(run.model)
    image, batch = small.pictures(1, 37, 41)[0], rng.random((3, 8, 8, 3))
    for _ in range(3):
        np.testing.assert_array_equal(handle.predict(image), run.predict(image))
        np.testing.assert_array_equal(handle(batch), run.model(batch))
    holed = image / np.float32(255)
    holed[:9, :9] = np.nan
    np.testing.assert_array_equal(handle.predict(holed), run.predict(holed))
    assert held(session) == 1
    with pytest.raises(ValueError, match="takes a sample like"):
        handle(np.zeros(3))
    with pytest.raises(RuntimeError, match="no weights yet"):
        session.register(small.model())
    with pytest.raises(TypeError, match="pass the model itself"):
        session.call(print, handle)


def test_closing_frees_what_a_session_owns(sessions):
    session, witness = sessions(2, worker="local-0")
    run = small.run(on=session)
    run.step(2)
    folder = on_worker(session, lambda state: state.store._folder.name)
    assert len(os.listdir(folder)) == 4

    def watch(state):
        (server,) = state.servers()
        owned = state, state.store, server.driver, server.recipe.data
        sys.watched = [weakref.ref(each) for each in owned]

    def still_held():
        gc.collect()
        return sum(ref() is not None for ref in sys.watched)

    on_worker(session, watch)
    assert witness.call(still_held) == 4
    session.close()
    small.eventually(lambda: witness.call(still_held) == 0)
    assert not os.path.exists(folder)
    with pytest.raises(RuntimeError, match="is closed"):
        session.call(os.getpid)


def test_connecting_again_gives_the_same_cluster(cluster):
    assert nk.connect() is nk.connect(workers=2) is nk.connect(cluster.address) is cluster
    assert len(cluster.workers) == 3


def listening(cluster):
    keeper = psutil.Process(cluster.workers[0].pid).parent()
    processes = [keeper, *keeper.children(recursive=True), psutil.Process()]
    found = (c for c in psutil.net_connections() if c.pid in {process.pid for process in processes})
    return {c.laddr for c in found if c.status == psutil.CONN_LISTEN or c.type == socket.SOCK_DGRAM}


def test_every_port_is_on_loopback_and_wants_credentials(cluster, sessions):
    small.run(on=sessions(3)).step(2)
    ports = listening(cluster)
    assert len(ports) == 7  # The scheduler, and a worker and a nanny three times.
    assert {address.ip for address in ports} == {"127.0.0.1"}
    stranger = distributed.Security.temporary().get_connection_args("client")["ssl_context"]
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in stranger, anonymous:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    ours = nk.cluster.local.workers.credentials_for(cluster.address).get_connection_args("client")

    def greets(address, context):
        """Dask speaks first, as soon as it has accepted a peer."""
        with socket.create_connection(address, timeout=10) as line:
            try:
                if context is None:
                    line.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                    return len(line.recv(100)) > 7  # More than a TLS alert.
                with context.wrap_socket(line) as secured:
                    return bool(secured.recv(100))
            except (ssl.SSLError, ConnectionError):
                return False

    for address in ports:
        answers = [greets(address, c) for c in (ours["ssl_context"], stranger, anonymous, None)]
        assert answers == [True, False, False, False]
    folder = nk.cluster.local.workers._folders()[0]
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_environment_stays(tmp_path):
    code = """
import os, sys, dask, distributed, nbkit as nk
before = dict(os.environ), repr(dask.config.config)
cluster = nk.connect(workers=1)
assert cluster.session("a").call(lambda: os.environ.get("MALLOC_TRIM_THRESHOLD_")) is None
assert len(nk.connect(workers=2).workers) == 2
assert (dict(os.environ), repr(dask.config.config)) == before
assert distributed.client._get_global_client() is None
print(*(worker.pid for worker in cluster.workers))
"""
    process = python(code, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    printed, complaints = process.communicate()
    assert (process.returncode, complaints) == (0, "")
    assert not any(psutil.pid_exists(int(pid)) for pid in printed.split())


@pytest.mark.parametrize(
    "address",
    ["tcp://192.0.2.1:8786", "192.0.2.1:8786", "ws://example.invalid:1", "tcp://0.0.0.0:1"],
)
def test_off_loopback_it_requires_tls(address, monkeypatch):
    joined = []
    monkeypatch.setattr(
        sys.modules["nbkit.cluster.connect"], "_join", lambda *given: joined.append(given[0])
    )
    with pytest.raises(ValueError, match=r"not encrypted.*allow_unencrypted=True"):
        nk.connect(address)
    assert joined == []
    nk.connect(address, allow_unencrypted=True)
    nk.connect("192.0.2.1:8786", security=distributed.Security.temporary())
    assert [each.partition("://")[2] for each in joined] == [
        address.split("/")[-1],
        "192.0.2.1:8786",
    ]
    assert joined[1].startswith("tls://")


def test_wrong_arguments_are_named():
    for arguments, message in [
        ({"workers": 0}, "workers must be at least 1"),
        ({"keep_alive": 0}, "keep_alive must be at least 1"),
        ({"client_or_address": 4}, r"connect\(workers=2\)"),
        ({"client_or_address": "tcp://127.0.0.1:1", "workers": 2}, "Leave it out"),
        ({"client_or_address": "tls://127.0.0.1:1"}, "needs credentials"),
        ({"security": True}, "goes with an address"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nk.connect(**arguments)


@pytest.mark.slow
def test_it_takes_a_client_and_follows_workers_that_join_and_leave(farm):
    with distributed.Client(farm.address) as client:
        with nk.connect(client) as cluster:
            with pytest.raises(ConnectionError, match="No worker is answering"):
                cluster.session("a")
            farm.add("one", "two")
            small.eventually(lambda: [w.name for w in cluster.workers] == ["one", "two"])
            farm.kill("one")
            small.eventually(lambda: [d.worker for d in cluster.devices()] == [None, "two"], 10)
            assert cluster.session("a").call(os.getpid) == farm.processes["two"].pid
        assert client.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (
            "import nbkit; nbkit.__version__ = '0.0.7'",
            "odd has nbkit 0.0.7 on Python .*, but this is",
        ),
        ("sys.modules['nbkit'] = None", "odd cannot load nbkit.*Install nbkit"),
    ],
)
def test_another_version_on_a_worker_is_a_clear_error(farm, first, message):
    with nk.connect(farm.address) as cluster:
        farm.add("odd", first=first)
        with pytest.raises(ConnectionError, match=message):
            cluster.session("a")
        assert cluster.workers == []
    with pytest.raises(RuntimeError, match=message):
        nk.connect(farm.address)


@pytest.mark.slow
def test_a_function_may_hold_the_gil_for_longer_than_a_worker_may_be_silent(session, monkeypatch):
    def stand_still():
        import ctypes

        ctypes.PyDLL(None).sleep(3)
        return "done"

    monkeypatch.setattr("nbkit.cluster.client.membership.SILENCE", 1)
    assert session.call(stand_still) == "done"
    small.eventually(lambda: session._session.is_reachable)

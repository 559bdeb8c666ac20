"""From Python 3.13, one broken TLS connection can make the others of its thread seem broken."""

import inspect
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from distributed import Security
from tornado.iostream import SSLIOStream

import nbkit.cluster.transport.tls  # noqa: F401
from tests.support import small


def stream(end):
    return SimpleNamespace(socket=end, _ssl_accepting=False)


def connected(security):
    listening = security.get_listen_args("worker")["ssl_context"]
    connecting = security.get_connection_args("worker")["ssl_context"]
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        far = pool.submit(lambda: listening.wrap_socket(server.accept()[0], server_side=True))
        return connecting.wrap_socket(socket.create_connection(server.getsockname())), far.result()


def is_refused(end):
    try:
        SSLIOStream.write_to_fd(stream(end), b"x")
    except (ConnectionError, ssl.SSLError):
        return True
    return False


def test_a_dead_peer_is_reported_and_leaves_other_connections_alone():
    security = Security.temporary()
    (dead, orphan), (sender, receiver) = connected(security), connected(security)
    with orphan, sender, receiver:
        dead.close()
        small.eventually(lambda: is_refused(orphan))
        receiver.setblocking(False)
        assert SSLIOStream.read_from_fd(stream(receiver), bytearray(4)) is None
        sender.send(b"abc")
        small.eventually(lambda: SSLIOStream.read_from_fd(stream(receiver), bytearray(4)) == 3)


def test_tornado_is_left_alone_where_python_has_no_such_fault():
    is_patched = inspect.unwrap(SSLIOStream.read_from_fd) is not SSLIOStream.read_from_fd
    assert is_patched == (sys.version_info >= (3, 13))

"""Keeps one broken TLS connection from breaking all the others. Importing this has that effect.

From Python 3.13, a write to a dead peer leaves its error in OpenSSL's queue for the thread. Any
connection that must then wait raises that error as its own, so a killed worker would cut the
scheduler off from the rest: https://github.com/python/cpython/issues/148594
"""

from __future__ import annotations

import functools
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tornado.iostream import SSLIOStream


def _clear_errors() -> None:
    """Python has no call for this, but does it when it refuses a cipher."""
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")


def _checked(transfer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transfer)
    def twice_if_need_be(stream: SSLIOStream, buffer: Any) -> Any:
        try:
            return transfer(stream, buffer)
        except ConnectionError:
            _clear_errors()
        try:
            return transfer(stream, buffer)
        except ConnectionError:
            _clear_errors()
            raise

    return twice_if_need_be


for _name in "read_from_fd", "write_to_fd":
    setattr(SSLIOStream, _name, _checked(getattr(SSLIOStream, _name)))

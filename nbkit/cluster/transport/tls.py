"""Patches Tornado on import, so that one broken TLS connection does not break all the others.

From Python 3.13, a write to a dead peer leaves its error in OpenSSL's queue for the thread. Any
connection that must then wait raises that error as its own, so a killed worker would cut the
scheduler off from the rest: https://github.com/python/cpython/issues/148594
"""

from __future__ import annotations

import functools
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tornado.iostream import SSLIOStream


def _clear_errors() -> None:
    """Empty OpenSSL's error queue. Python has no call for that, but does it on a bad cipher."""
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")


def _checked(transfer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transfer)
    def with_one_retry(stream: SSLIOStream, buffer: Any) -> Any:
        try:
            return transfer(stream, buffer)
        except ConnectionError:
            _clear_errors()
        try:
            return transfer(stream, buffer)
        except ConnectionError:
            _clear_errors()
            raise

    return with_one_retry


if sys.version_info >= (3, 13):
    for _name in "read_from_fd", "write_to_fd":
        setattr(SSLIOStream, _name, _checked(getattr(SSLIOStream, _name)))

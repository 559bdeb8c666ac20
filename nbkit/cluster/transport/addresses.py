"""Whether others on the network could use an address, to read from it or to run code."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

_SAFE_SCHEMES = ("tls", "wss", "gateway", "inproc")


def is_protected(address: str) -> bool:
    """Return whether an address is encrypted or on loopback. No name is looked up."""
    parts = urlsplit(address)
    if parts.scheme in _SAFE_SCHEMES or parts.hostname == "localhost":
        return True
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False

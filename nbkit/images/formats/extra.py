"""Imports the libraries of the extra `formats`, when a file needs one."""

from __future__ import annotations

import importlib
from typing import Any

from nbkit.images.formats.series import FormatError


def library(module: str, format_name: str) -> Any:
    """Return a module such as "h5py", or raise a `FormatError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise FormatError(
            f"{format_name} needs an extra: pip install '.[formats]' in nbkit's folder"
        ) from None

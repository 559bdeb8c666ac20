"""A checkpoint's container: one safetensors file, with JSON and a checksum in its metadata."""

from __future__ import annotations

import json
import zlib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from nbkit.base import files

FORMAT = "nbkit-run"
VERSION = 4
MOST_HEADER_BYTES = 100_000_000
"""safetensors opens no file with a longer header."""
MOST_INLINE_BYTES = 2**20
"""A longer document is stored as the array `_DOCUMENT`, and not in the header."""
_DOCUMENT = "run"
_OPENING = b'{"__metadata__":{'
_KINDS = {"f": "F", "i": "I", "u": "U"}

Tensors = Mapping[str, np.ndarray]


class CheckpointError(ValueError):
    pass


def damaged(path: Path, why: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {why}. Use another copy.")


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view("u1").data


def _checksum(text: str, tensors: Tensors, version: int) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(tensors):
        if version >= 3:
            label = json.dumps([name, tensors[name].dtype.name, tensors[name].shape])
            checksum = zlib.crc32(label.encode(), checksum)
        checksum = zlib.crc32(_bytes(tensors[name]), checksum)
    return f"{checksum:08x}"


def write_tensors(
    path: Path,
    tensors: Tensors,
    metadata: dict[str, str] | None = None,
    bfloat16: Container[str] = (),
) -> None:
    """Write a safetensors file, one array at a time. The library would first copy them all.

    `bfloat16` names the arrays of uint16 that hold the bits of that type.
    """
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end, names = 0, sorted(tensors, key=lambda name: -tensors[name].itemsize)  # To align them.
    for name in names:
        array = tensors[name]
        if name == "__metadata__" or array.dtype.kind not in "bfiu" or array.itemsize > 8:
            raise TypeError(f"A safetensors file cannot hold {name!r}, of the type {array.dtype}.")
        kind = "BOOL" if array.dtype == bool else f"{_KINDS[array.dtype.kind]}{8 * array.itemsize}"
        span = end, (end := end + array.nbytes)
        header[name] = {
            "dtype": "BF16" if name in bfloat16 else kind,
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MOST_HEADER_BYTES:
        raise ValueError(
            f"{path.name} was not written, as it could not be opened: listing its "
            f"{len(tensors):,} arrays takes {len(text) / 1e6:.0f} MB, and safetensors allows "
            f"{MOST_HEADER_BYTES / 1e6:.0f}. Join small arrays into fewer large ones."
        )
    files.remove_partial(path.parent)
    with files.replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_bytes(tensors[name]))


def write(path: Path, document: dict[str, Any], tensors: Tensors) -> None:
    text = json.dumps(document, separators=(",", ":"))
    if len(text) > MOST_INLINE_BYTES:
        text, tensors = "", {**tensors, _DOCUMENT: np.frombuffer(text.encode(), np.uint8)}
    checksum = _checksum(text, tensors, VERSION)
    metadata = {"format": FORMAT, "version": str(VERSION), "checksum": checksum, "run": text}
    write_tensors(path, tensors, metadata)


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray], int]:
    """Return a checkpoint's document, its arrays and the version of its format."""
    version = _version_of(path)
    corrupt = damaged(path, "it fails its checksum")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    except (OSError, MemoryError):
        raise
    except Exception as error:  # safetensors raises its own errors, and NumPy's.
        raise corrupt from error
    if _checksum(metadata.get("run", ""), tensors, version) != metadata.get("checksum"):
        raise corrupt
    try:
        text = metadata.get("run") or tensors.pop(_DOCUMENT).tobytes()
        return json.loads(text), tensors, version
    except (KeyError, ValueError, RecursionError) as error:
        raise damaged(path, "it does not describe a run") from error


def _version_of(path: Path) -> int:
    """Return a checkpoint's format. Unlike safetensors', the errors say how a file is wrong."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {path}. Check the path.")
    size = path.stat().st_size
    foreign = CheckpointError(f"{path} is not an nbkit checkpoint. Give a run's .nbkit file.")
    truncated = CheckpointError(
        f"{path} is truncated: it is cut short at {size:,} bytes. Copy or download it again."
    )
    with path.open("rb") as file:
        start = file.read(8 + len(_OPENING))
        length = int.from_bytes(start[:8], "little")
        if length > MOST_HEADER_BYTES or not _OPENING.startswith(start[8:]):
            raise foreign
        if size < 8 + max(length, len(_OPENING)):
            raise truncated
        file.seek(8)
        text = file.read(length)
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__")
        end = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        version = int(metadata["version"]) if metadata.get("format") == FORMAT else None
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise damaged(path, "its header is garbled") from error
    if version is None:
        raise foreign
    if version > VERSION:
        raise CheckpointError(
            f"{path} is from a newer nbkit: its format is version {version}, and this one reads "
            f"up to {VERSION}. Update nbkit."
        )
    if size < 8 + length + end:
        raise truncated
    return version

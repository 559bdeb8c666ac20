"""A checkpoint's container: one safetensors file, with JSON and a checksum in its metadata."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from nbkit.base import files

FORMAT = "nbkit-run"
VERSION = 2
_OPENING = b'{"__metadata__":{'

Tensors = Mapping[str, np.ndarray]


class CheckpointError(ValueError):
    pass


def _checksum(text: str, tensors: Tensors) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return f"{checksum:08x}"


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    data = safetensors.numpy.save(_contiguous(tensors), metadata)
    with files.replacing(path) as file:
        file.write(data)


def _contiguous(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: np.asarray(array, order="C") for name, array in tensors.items()}


def write(path: Path, document: dict[str, Any], tensors: Tensors) -> None:
    text, tensors = json.dumps(document, separators=(",", ":")), _contiguous(tensors)
    metadata = {"format": FORMAT, "version": str(VERSION), "checksum": _checksum(text, tensors)}
    write_tensors(path, tensors, metadata | {"run": text})


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray], int]:
    """Return a checkpoint's document, its arrays and the version of its format."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {path}. Check the path.")
    metadata = _read_metadata(path)
    damaged = CheckpointError(f"{path} is damaged: it fails its checksum. Use another copy.")
    try:
        tensors = safetensors.numpy.load(path.read_bytes())
    except Exception as error:  # safetensors raises its own errors, and NumPy's.
        raise damaged from error
    if _checksum(metadata.get("run", ""), tensors) != metadata.get("checksum"):
        raise damaged
    return json.loads(metadata["run"]), tensors, int(metadata["version"])


def _read_metadata(path: Path) -> dict[str, str]:
    """Tells the ways of being the wrong file apart, which safetensors' own errors do not."""
    size = path.stat().st_size
    foreign = CheckpointError(f"{path} is not an nbkit checkpoint. Give a file from run.save().")
    truncated = CheckpointError(
        f"{path} is truncated: it ends after {size:,} bytes. Copy or download it again."
    )
    with path.open("rb") as file:
        start = file.read(8 + len(_OPENING))
        length = int.from_bytes(start[:8], "little")
        if length > 100_000_000 or not _OPENING.startswith(start[8:]):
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
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise CheckpointError(
            f"{path} is damaged: its header is garbled. Use another copy."
        ) from error
    if version is None:
        raise foreign
    if version > VERSION:
        raise CheckpointError(
            f"{path} is from a newer nbkit: its format is version {version}, and this one reads "
            f"up to {VERSION}. Update nbkit."
        )
    if size < 8 + length + end:
        raise truncated
    return metadata

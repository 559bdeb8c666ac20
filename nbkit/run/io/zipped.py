"""Finds the checkpoint in the web page's download: the zip, or what became of it when unpacked."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nbkit.run.io.storage import CheckpointError

AUTOSAVE = "run.nbkit"
MOST_BYTES, ANY_BYTES, MOST_RATIO = 2**32, 2**26, 50
"""A member may unpack to `ANY_BYTES` or to so many times the zip's size, and never to more."""
_CLUTTER = re.compile(r"\.|__MACOSX")


@contextmanager
def found(path: Path, *beside: str) -> Iterator[Path]:
    """Yield the checkpoint's file for a file, a folder or a zip.

    From a zip it is unpacked for the while, with any files of the names `beside` it.
    """
    if path.is_dir():
        inner = [each for each in path.iterdir() if not _CLUTTER.match(each.name)]
        is_wrapped = len(inner) == 1 and (inner[0] / AUTOSAVE).is_file()
        yield (inner[0] if is_wrapped else path) / AUTOSAVE
    elif _is_zip(path):
        with tempfile.TemporaryDirectory(prefix="nbkit-") as folder:
            _unpack(path, Path(folder), beside)
            file = Path(folder, AUTOSAVE)
            try:
                yield file
            except CheckpointError as error:
                message = str(error).replace(str(file), f"The {AUTOSAVE} in {path}")
                raise CheckpointError(message) from None
    else:
        yield path


def _is_zip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"PK\3\4", b"PK\5\6")


def _unpack(path: Path, folder: Path, beside: tuple[str, ...]) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
            prefix = _folder_of_model(path, list(members))
            for name in AUTOSAVE, *beside:
                if member := members.get(prefix + name):
                    _check(path, member)
                    with archive.open(member) as source, (folder / name).open("xb") as copy:
                        shutil.copyfileobj(source, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError):
        raise CheckpointError(f"{path} is not a whole zip file. Download it again.") from None


def _folder_of_model(path: Path, names: list[str]) -> str:
    """Return the start of the one checkpoint's name. Packing a folder again puts it deeper."""
    models = [name for name in names if f"/{name}".endswith(f"/{AUTOSAVE}")]
    if not models:
        raise CheckpointError(
            f"{path} is not an nbkit checkpoint, and holds no {AUTOSAVE}. Give a .nbkit file, or a "
            "zip of results from nbkit's web page."
        )
    if len(models) > 1:
        raise CheckpointError(
            f"{path} holds {len(models):,} models, such as {models[0]} and {models[1]}. Unpack "
            "it, and give one of them."
        )
    return models[0].removesuffix(AUTOSAVE)


def _check(path: Path, member: zipfile.ZipInfo) -> None:
    """Raise unless a member can be unpacked in bounded memory and space.

    zipfile reads no more than the stated size, but only deflate a piece at a time.
    """
    most = min(max(ANY_BYTES, MOST_RATIO * path.stat().st_size), MOST_BYTES)
    if member.file_size > most:
        why = (
            f"would unpack to {member.file_size / 1e6:,.0f} MB, over the {most / 1e6:,.0f} allowed"
        )
    elif member.flag_bits & 1:
        why = "needs a password"
    elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        why = "is packed in an unusual way"
    else:
        return
    raise CheckpointError(
        f"{member.filename} in {path} {why}. If you trust that zip, unpack it and give its folder."
    )

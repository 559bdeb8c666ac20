"""Serve a web page that trains and applies models, for somebody who writes no code."""

from __future__ import annotations

import argparse
import asyncio
import hashlib
import importlib.util
import os
import secrets
from pathlib import Path

from nbkit.base import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", metavar="FOLDER", help="images (default: sample photos)")
    add(
        "--directory",
        metavar="DIR",
        type=Path,
        help="for runs and results (default: in ~/nbkit-work)",
    )
    add("--port", type=int, default=8866, help="or the next free one (default: %(default)s)")
    add("--no-browser", action="store_true", help="only print the address")


def default_directory(folder: str) -> Path:
    """Return a place that is the same for the same images, wherever the command is run."""
    name = f"{Path(folder).name}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]}"
    return Path.home() / "nbkit-work" / (name if folder else "samples")


def main(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("voila") is None:
        raise RuntimeError("This needs Voilà: run pip install '.[dashboard]' in nbkit's folder.")
    import filelock

    from nbkit.app import folders, server

    port = checks.integer("--port", options.port, at_least=0, at_most=65535)
    folder = folders.resolved(options.folder or "")
    folders.check_exists(folder)
    directory = Path(folders.resolved(str(options.directory or default_directory(folder))))
    if Path(folder) == directory:
        raise ValueError("--directory is the folder of the images. Give it one of its own.")
    directory.mkdir(parents=True, exist_ok=True)
    token = os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(24)
    try:
        with filelock.FileLock(directory / ".lock", timeout=0):
            asyncio.run(server.serve(directory, folder, port, token, not options.no_browser))
    except filelock.Timeout:
        raise RuntimeError(
            f"Another nbkit dashboard is working in {directory}. Open the address that it printed, "
            "stop it, or give another --directory."
        ) from None
    return 0

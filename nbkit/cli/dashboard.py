"""Serve the dashboard as a web page, for somebody who writes no code."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import nbkit as nk
from nbkit.cli.lab import jupyter_environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", metavar="FOLDER", help="images (default: sample photos)"
    )
    parser.add_argument("--port", type=int, default=8866, help="default: %(default)s")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def main(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("voila") is None:
        raise RuntimeError("This needs Voilà: run pip install '.[dashboard]' in nbkit's folder.")
    folder = options.folder and str(Path(options.folder).expanduser().absolute())
    if folder:
        nk.get_images(folder)  # A mistake shows here, and not on a web page.
    source = f"from nbkit.panels.app import App\n\nApp({folder!r})"
    cell: dict[str, object] = {
        "cell_type": "code",
        "id": "app",
        "metadata": {},
        "outputs": [],
        "execution_count": None,
    }
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"cells": [cell | {"source": source}], "metadata": {"kernelspec": kernel}}
    # In the environment, since other users of the machine can read a command line.
    environment = jupyter_environment()
    environment["JUPYTER_TOKEN"] = os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(24)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as home:
        path = Path(home, "nbkit.ipynb")
        path.write_text(json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 5}))
        command = [sys.executable, "-m", "voila", str(path), "--Voila.ip=127.0.0.1", "--token"]
        command += [f"--port={options.port}", *["--no-browser"] * options.no_browser]
        with subprocess.Popen(command, env=environment) as server:
            try:
                return server.wait()
            finally:
                server.terminate()

"""Copy the example notebooks to a folder and open them in JupyterLab."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from urllib.parse import quote

import nbkit

FIRST = "01-quick-start.ipynb"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("nbkit-notebooks"),
        metavar="FOLDER",
        help="where the notebooks go (default: ./nbkit-notebooks); files there are never replaced",
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.epilog = "Arguments after -- go to JupyterLab, as in: nbkit lab -- --no-browser"


def packaged_notebooks() -> list[Path]:
    """Return the notebooks inside an installed wheel, or beside the package in a checkout."""
    package = Path(nbkit.__file__).parent
    folder = (
        package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    )
    return sorted(folder.glob("*.ipynb"))


def copy_notebooks(folder: Path) -> list[Path]:
    """Return those that were new."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder for the notebooks.")
    folder.mkdir(parents=True, exist_ok=True)
    copied = []
    for notebook in packaged_notebooks():
        try:
            with (folder / notebook.name).open("xb") as file:
                file.write(notebook.read_bytes())
        except FileExistsError:
            continue
        copied.append(folder / notebook.name)
    return copied


def main(options: argparse.Namespace) -> int:
    copied = copy_notebooks(options.folder)
    kept = len(packaged_notebooks()) - len(copied)
    print(f"Notebooks in {options.folder}: {len(copied)} copied, {kept} of yours kept.", flush=True)
    if options.copy_only:
        return 0
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={options.folder}"]
    command.append(f"--LabApp.default_url=/lab/tree/{quote(FIRST)}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # As in most containers.
        command.append("--allow-root")
    os.execve(sys.executable, [*command, *options.passed_on], jupyter_environment())


def jupyter_environment() -> dict[str, str]:
    """The kernel must be this Python, which has nbkit, whatever other kernels the user has."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return {"JUPYTER_PREFER_ENV_PATH": "1", **os.environ, "PATH": path}

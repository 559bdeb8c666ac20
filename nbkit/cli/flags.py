"""The flags that several commands have, and messages with flags in place of Python's arguments."""

from __future__ import annotations

import argparse
import re
import shlex

from nbkit.presets.sizes import TASKS


def add_model(parser: argparse.ArgumentParser) -> None:
    text = "a .nbkit file, the folder that a run saved itself in, or the web page's zip"
    parser.add_argument("model", metavar="MODEL", help=text)


def add_axes_and_device(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--axes", help="the files' axes, such as ZYX, if their tags do not give them")
    add("--device", default="auto", help="auto, cuda, cpu or reference (default: %(default)s)")


def with_flags(message: object) -> str:
    text = re.sub(r" `\.\w+` lists them all\.", "", str(message))
    text = re.sub(r"^(preset|Crops|LabelledImages|get_images|restore): ", "", text)
    text = text.replace("ignore=None", "--ignore none")
    text = text.replace("probabilities=True", "--probabilities")
    text = re.sub(
        r"\bsize=[([](\d+(, \d+)+)[])]", lambda m: f"--size {m[1].replace(', ', 'x')}", text
    )
    text = re.sub(rf"(?:the task |^|(?<=for ))'({'|'.join(TASKS)})'", r"--task \1", text)
    text = re.sub(r"\bclasses=\[([^]]*)\]", lambda m: f"--classes {m[1].replace(',', '')}", text)
    return re.sub(
        r"""\b(axes|mode|ignore|size|classes|blank|normalize|dims|targets)=(?:['"]([\w#-]+)['"]|(\d+))?""",
        _flag,
        text,
    )


def _flag(match: re.Match[str]) -> str:
    value = match[2] or match[3]
    return f"--{match[1]} {shlex.quote(value)}" if value else f"--{match[1]}"

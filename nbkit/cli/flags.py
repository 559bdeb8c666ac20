"""The flags that several commands have, and messages with flags in place of Python's arguments."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Collection
from typing import Any

from nbkit.app.rewording import Phrase, reworded
from nbkit.base import typed_numbers

PHRASES: list[Phrase] = [
    (r"([Uu]se another) directory", r"\1 directory="),
    (r"Rewind, and lower the learning rate\..*", "Train again, with a lower learning_rate=."),
    (r"Close it or shut its kernel down", "Stop it"),
    (r"run\.resume\(\) goes on", "the same command goes on"),
    (r"smaller batch_size or smaller crops", "smaller batch_size= or size="),
    (r"smaller batch_size\.", "smaller batch_size=."),
    (r"\(height, width\), but got", "two, as in 64x48, but got"),
]


def number(text: str) -> float:
    """Read a flag's value as a panel's field does, with a decimal point or a decimal comma."""
    return float(_typed(text, "float", (int, float), "a number, such as 0.1"))


def whole_number(text: str) -> int:
    return int(_typed(text, "int", (int,), "a whole number"))


def _typed(text: str, kind: str, types: tuple[type, ...], wanted: str) -> Any:
    try:
        value = typed_numbers.read(text, kind)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if text.isdecimal():  # Such as 007, which is no Python literal.
        return int(text)
    if type(value) not in types:
        raise argparse.ArgumentTypeError(f"give {wanted}, not {text!r}")
    return value


def add_model(parser: argparse.ArgumentParser) -> None:
    text = "a .nbkit file, the folder that a run saved itself in, or the web page's zip"
    parser.add_argument("model", metavar="MODEL", help=text)


def add_axes_and_device(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--axes", help="the files' axes, such as ZYX, if their tags do not give them")
    add("--device", default="auto", help="auto, cuda, cpu or reference (default: %(default)s)")


def flags_of(parser: argparse.ArgumentParser) -> set[str]:
    return set(re.findall(r"--[\w-]+", parser.format_usage()))


def with_flags(message: object, flags: Collection[str]) -> str:
    """Return an error or a warning for a command that has these flags."""

    def term(argument: str, value: str) -> str | None:
        if argument == "out" and "--out" not in flags:
            return "OUTPUT"
        if (flag := f"--{argument.replace('_', '-')}") not in flags or value.startswith("{"):
            return None
        if value in ("", "True"):
            return flag if not value or argument == "probabilities" else None
        parts = re.findall(r"[^][(), ']+", "none" if value == "None" else value)
        return f"{flag} {'x'.join(parts) if flag == '--size' else shlex.join(parts)}"

    return reworded(message, term, PHRASES)

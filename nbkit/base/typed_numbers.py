"""Numbers as people type them, with a decimal point or a decimal comma."""

from __future__ import annotations

import ast
import re
from typing import Any

from nbkit.base.arguments import to_json

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_COMMAS_OF_BOTH_KINDS = re.compile(r"[\d,]*,0[\d,]*")


def read(entry: str, kind: str = "") -> Any:
    """Return the Python literal in a field, or raise if a comma could mean two things.

    A `kind` of "float" or "int" says that the field takes one number, and never a list. What is no
    literal comes back as it is, for the argument's own check to say what it wants instead.
    """
    text = entry.strip()
    if text.lower() in ("", "none"):
        return None
    if kind in ("float", "int"):
        text = _without_commas(text, kind == "int")
    else:
        _check_list(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return entry


def _without_commas(text: str, is_whole: bool) -> str:
    fraction, whole = text.replace(",", "."), text.replace(",", "")
    if not _THOUSANDS.fullmatch(text):
        return fraction if _DECIMAL_COMMA.fullmatch(text) else text
    if _DECIMAL_COMMA.fullmatch(text) and not is_whole:
        raise ValueError(f"{text} could be {float(fraction):g} or {whole}. Type one of those.")
    return whole


def _check_list(text: str) -> None:
    for word in re.split(r"[,;]?\s+|;", text):
        if _DECIMAL_COMMA.fullmatch(word):
            raise ValueError(
                f"{word} could be one number or two. Type {word.replace(',', '.')} for one, or put "
                "a space after the comma for two."
            )
        if _COMMAS_OF_BOTH_KINDS.fullmatch(word):
            raise ValueError(
                f"The commas in {word} are unclear. Type decimals with a point, and put a space "
                "after each comma between two numbers."
            )


def written(value: Any) -> str:
    """Return a value as a field shows it, and as `read` takes it."""
    return "" if value is None else _literal(to_json(value), outermost=True)


def _literal(value: Any, outermost: bool = False) -> str:
    if isinstance(value, list):
        items = ", ".join(map(_literal, value))
        return items if outermost and len(value) > 1 else f"[{items}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)

"""Puts errors and warnings that were written for Python's users in the terms of an interface.

An argument, as in `dims=3`, becomes the flag or the field that sets it. Advice that cannot be
followed there is left out, a clause at a time. The first clause has the facts, and always stays.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from nbkit.base import files
from nbkit.presets.sizes import TASKS

Term = Callable[[str, str], str | None]
"""Given an argument and its value's code, which may be empty, says how to set it, if one can."""
Phrase = tuple[str, str]
"""A pattern and its replacement, for a message that the general rules would spoil."""

ARGUMENTS = (
    "along|axes|batch_size|blank|classes|data|device|dims|directory|ignore|key|learning_rate|mode|"
    "model|model_size|noise|normalize|out|precision|probabilities|scale|seed|size|steps|strict|"
    "target_mode|targets|task|types|validation|authors|license|name|example|overwrite"
)
_VALUE = r"""'[^']*'|\[[^]]*\]|\{[^}]*\}|\([^)]*\)|\w+(?:\.\d+)?|-\d+|"""
# The look-arounds pass over a file's name, such as "a/size=3.tif".
_ARGUMENT = re.compile(rf"(?<![^ (])({ARGUMENTS})=({_VALUE})(?=[ ,;:)]|\.?$|\. )")
_PYTHON = re.compile(
    rf"{_ARGUMENT.pattern}|(?<![^ (])(?:(?:nk|[rR]un|images|mask)\.\w+\(|nk\.get_|`\.\w+`)"
    r"|(?<= )(?:Crops|get_images|get_pairs|predict)(?=[ (),]|$)"
)
_CALLER = r"^(?:preset|Crops|LabelledImages|get_images|get_pairs|restore|validation|AdamW?): "
_SUBJECT = rf"^({ARGUMENTS})(?= (?:must|cannot be|does not suit|has '))"
_TASK = rf"(?:the task |^|(?<=[Ff]or )|(?<= or )|(?<=, use ))'({'|'.join(TASKS)})'(?![/\w])"
_BETWEEN = re.compile(r"([.:;] |, (?:or|as|and otherwise|and(?= pass)) )")
PHRASES: list[Phrase] = [
    (r"at scale=\w+ (?=its)| and the scale(?=\.)", ""),
    (r", or to a preset ('ZCYX')", r", or \1"),
    (r"Resample it with nibabel.*? affine", "Resample it to its input's grid"),
    (r"Give the training folder as the images, .*? validation=", "Keep only one of them there"),
    (r"the model's Dataset gave", "the model was trained on"),
    (r"as the Dataset does, and pass it as|and pass it as(?= uint8)", "and save it as"),
    (r"is for Crops whose targets are", "is for targets that are"),
    (r" (To look at it: Run\.load\(path\)|Score a part: evaluate\S+)\.", ""),
    (r"take a part, as with images\.region\(.*?\)\)", "cut it into smaller files"),
    (r"read them from their new place and pass Run\.load\(.*?\)", "put them back"),
    (r"(?<=left out) of run\.branches", ""),
    (r" If it is a class, give each name its value, as in classes=\{.*?\}\.", ""),
    (r"^save_labels(?= needs| cannot)", "Saving labels"),
    (r" It comes from .*(?= To train longer)", ""),
    (r"`(nbkit doctor)`", r"\1"),
]


def reworded(message: object, term: Term, phrases: Iterable[Phrase] = ()) -> str:
    """Return a message in an interface's own `phrases`, with a `term` for each argument."""
    text = getattr(message, "facts", "") or str(message) or type(message).__name__
    if isinstance(message, OSError) and text.startswith("[Errno"):
        text = f"{message.filename or 'A file'} cannot be used: {files.reason(message)}."
    text = re.sub(_CALLER, "", text)
    for pattern, replacement in *phrases, *PHRASES:
        text = re.sub(pattern, replacement, text)
    text = re.sub(_TASK, lambda found: term("task", found[1]) or found[0], text)
    text = re.sub(_SUBJECT, lambda found: term(found[1], "") or found[0], text)
    text = _ARGUMENT.sub(lambda found: term(found[1], found[2]) or found[0], text)
    text = re.sub(r"'([A-Z]{2,})'(?= for| if|[,.)]|$)", r"\1", _without_python(text))
    return re.sub(r"(?<![^ (])([Pp])ass(?=(?: it| that)?(?: as)? (?:--|the axes|“))", _verb, text)


def _verb(found: re.Match[str]) -> str:
    verb = "choose" if re.match("[a-z ]*“", found.string[found.end() :]) else "give"
    return verb.capitalize() if found[1] == "P" else verb


def _without_python(text: str) -> str:
    end = "." * text.endswith(".")
    kept, *rest = _BETWEEN.split(text.removesuffix("."))
    opening = ""  # What led up to the clause that was left out last.
    for between, clause in zip(rest[::2], rest[1::2], strict=True):
        is_alternative = between.startswith(",")
        if _PYTHON.search(clause) or (opening and between == ", as "):
            if not (opening and is_alternative):
                condition = re.match("[Ii]f [^,]+, |", clause)
                opening = between + (condition[0] if condition else "")
            kept += ")" * (clause.count(")") - clause.count("("))  # That of a list of files.
            continue
        if opening not in ("", ", as ") and (is_alternative or between == ": "):
            clause = clause[0].upper() + clause[1:] if opening == ". " else clause
            between = opening
        kept, opening = kept + between + clause, ""
    return kept + end

"""The tasks, errors and amounts in the words of the page."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from nbkit.backend import Shape
from nbkit.base import files


class Wording(NamedTuple):
    title: str
    text: str
    targets: str = ""
    """What the second folder holds, if the task needs one."""


TASKS = {
    "self-denoise": Wording(
        "Remove noise", "These images are noisy. It learns from them alone, with no clean ones."
    ),
    "segment": Wording(
        "Mark regions",
        "It learns from your masks to label every pixel. Scribbles on a few images will do.",
        "Folder of masks",
    ),
    "instances": Wording(
        "Count objects",
        "It learns from your label images to count and measure objects, even where they touch.",
        "Folder of label images",
    ),
    "classify": Wording(
        "Sort into classes",
        "Each class has a folder inside this one. It learns to name the class of a whole image.",
    ),
    "pairs": Wording(
        "Match partner images",
        "Each image has a better or different partner, such as a longer exposure.",
        "Folder of partners",
    ),
    "denoise": Wording(
        "Learn from clean images",
        "These images are clean. It learns to remove noise from others like them.",
    ),
    "upscale": Wording(
        "Enlarge twice", "It doubles the width and the height, and keeps edges sharp."
    ),
    "autoencode": Wording(
        "Compress and redraw", "It shows what is left of an image after a third of its numbers."
    ),
}
STACKS = {2: "Slice by slice", 3: "As volumes"}
"""The choices for a preset's `dims`."""
LENGTHS = {"Quick": 0.25, "Normal": 1.0, "Thorough": 4.0}
"""Multiples of a preset's own number of steps."""

_ARGUMENTS = (
    "axes|mode|target_mode|key|size|classes|ignore|blank|normalize|strict|scale|types|model|data|"
    "device|overwrite|validation|dims|along|probabilities|targets"
)
_PYTHON = re.compile(rf"\b({_ARGUMENTS})=|\bnk\.\w|\b[rR]un\.\w+\(|`|\bget_(images|pairs)\b")


def plain(message: object) -> str:
    """Return one of nbkit's errors or warnings without its advice on Python's arguments."""
    text = getattr(message, "facts", "") or str(message) or type(message).__name__
    if isinstance(message, OSError) and text.startswith("[Errno"):
        text = f"{message.filename or 'A file'} cannot be used: {files.reason(message)}"
    text = re.sub(r"^(preset|Crops|LabelledImages|get_images|restore|validation): ", "", text)
    text = re.sub(r"at scale=\d+ | and the scale", "", text)
    text = re.sub(r"axes='(\w*)'", r"the axes \1", text).replace("pass the axes", "give the axes")
    named = rf"(?:(?<=the task )|^)'({'|'.join(TASKS)})'"
    text = re.sub(named, lambda task: f"“{TASKS[task[1]].title}”", text)
    text = re.sub(r"\bpass (?=dims=)", "choose ", text).replace(" as targets=", "")
    text = re.sub(r"\bdims=([23])", lambda dims: f"“{STACKS[int(dims[1])]}”", text)
    text = re.sub(r"\bprobabilities=True", "“Write probabilities”", text)
    text = re.sub(r"'([A-Z]{3,})' for", r"\1 for", text)
    clauses = re.split(r"(?<=[.:;]) |(?<=,) (?=or )", text)
    kept = " ".join(clause for clause in clauses if not _PYTHON.search(clause))
    return (kept or "It cannot be used for this").rstrip(".:;, ") + "."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def about_previews(place: str) -> str:
    return f"Label images look black in most viewers, so {place} shows them in colour."


def resized(sizes: Mapping[str, tuple[Shape, Shape]]) -> str:
    """Return a sentence on results of another size than their inputs, given `Restored.resized`."""
    if not sizes:
        return ""
    name, shapes = next(iter(sizes.items()))
    before, after = (f"{width:,} × {height:,}" for height, width in shapes)
    if len(set(sizes.values())) == 1 < len(sizes):
        return f"Each is {after} pixels, from {before}."
    others = " The others are resized in the same way." * (len(sizes) > 1)
    return f"{name} is {after} pixels, from {before}.{others}"


def duration(seconds: float) -> str:
    if seconds < 55:
        return counted(max(5 * round(seconds / 5), 5), "second")
    minutes = round(seconds / 60)
    return counted(minutes, "minute") if minutes < 90 else f"{minutes / 60:.1f} hours"

"""The tasks, errors and amounts in the words of the page."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from nbkit.app.rewording import Phrase, reworded
from nbkit.backend import Shape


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
        "Paint a few strokes here, or bring masks. It learns to label every pixel.",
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

PHRASES: list[Phrase] = [
    (r"run\.resume\(\) goes on", "“Continue” goes on"),
    (r"^Training with batch_size=\w+", "Training"),
    (r"(Use|Try) a smaller batch_size( or smaller crops)?", "Choose the small “Network”"),
    (r"has precision='bf16'", "was made for bfloat16"),
    (r"^probabilities=True needs", "“Write probabilities” needs"),
    (r"(?<=the label images) as targets=|, or write elsewhere", ""),
    (r", and otherwise dims=2", ""),
    (r"restore wrote it: to use such results, give", "nbkit wrote it: to use such results, open"),
    (r"\b(data|validation)'s (?=images|targets)", "the "),
    (r"rewind the run to go on", "start again in step 2 to go on"),
    (r"(?<=have a mask are trained on)\.", ", until you paint on the others."),
    (r"^restore needs", "“Apply” needs"),
]
_CONFIRMING = r"\bpass classes=\[.*?\]", "tick “Each value is a kind of region”"
BLANKS = {"'unlabelled'": "Were not drawn on", "'background'": "Show only background"}


def _field(argument: str, value: str) -> str | None:
    """Return the label of the field that sets an argument of `preset`, with any choice in it."""
    shown = value.strip("'")
    match argument:
        case "task":
            return f"“{TASKS[value].title}”"
        case "axes":
            return f"the axes {shown}".rstrip()
        case "dims" if value in ("2", "3"):
            return f"“{STACKS[int(value)]}”"
        case "ignore":
            return f"“{shown}” under " * bool(shown) + "“Unlabelled pixels”"
        case "blank" if value in BLANKS:
            return f"“{BLANKS[value]}” under “Blank masks”"
    return None


def plain(message: object, of_masks: Collection[str] = ()) -> str:
    """Return one of nbkit's errors or warnings in the terms of the page.

    `of_masks` has those of "ignore", "blank" and "classes" whose fields are beside the message.
    """
    fields = {"task", "axes", "dims", *of_masks}
    phrases = PHRASES + [_CONFIRMING] * ("classes" in fields)
    text = reworded(message, lambda a, value: _field(a, value) if a in fields else None, phrases)
    return text if text.endswith("?") else text.rstrip(".:;, ") + "."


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

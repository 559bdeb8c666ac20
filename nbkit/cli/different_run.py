"""Says which flags differ from those of the run that a directory holds already."""

from __future__ import annotations

import re
from pathlib import Path

from nbkit.run.io.checkpoint import Checkpoint

_REFUSAL = re.compile(r"holds a different run: (.*)\. Nothing was changed\.", re.S)
_NEXT = r"; (?![^()]*\))"
_SHOWN = "size|batch_size|noise|scale|ignore|classes|seed|precision|learning_rate"
"""The settings whose stored value is the flag's."""
_CAUSES = {
    r"(model|loss|data's (self_supervised|instances)) was": "--task",
    r"data's normalize ": "--normalize",
    r"data's images were read as": "--mode",
    r"data's images had axes": "--axes",
}


def in_flags(error: ValueError, directory: Path) -> ValueError:
    """Return the error with which a directory refused a run, without the names of its settings."""
    if not (refusal := _REFUSAL.search(str(error))):
        return error
    found = dict.fromkeys(filter(None, (_cause(e, directory) for e in re.split(_NEXT, refusal[1]))))
    if (task := "--task was another") in found:  # All else follows from it.
        found = {task: None}
    causes = "; ".join(found) or "its network or its data is another"
    return ValueError(
        f"{directory} holds a different run: {causes}. Nothing was changed. To go on with that "
        "run, give its flags and images again. For a new one, give another --directory."
    )


def _cause(difference: str, directory: Path) -> str | None:
    """Return what the user changed, or None for a difference that only follows from another."""
    if re.match(r"optimizer\S*\.schedule", difference):
        steps = Checkpoint.read(directory).document["goal"]
        return f"--steps was {steps or 'another'}"
    if setting := re.match(rf"(?:data's |optimizer\S*\.|)({_SHOWN}) was (.*) and is", difference):
        flag, value = f"--{setting[1].replace('_', '-')}", setting[2].strip("'").removesuffix(".0")
        if value == "None" or (flag == "--noise" and value.startswith("[")):
            return f"{flag} was not given"
        sides = re.findall(r"[^][(), ']+", value)
        return f"{flag} was {('x' if flag == '--size' else ' ').join(sides)}"
    if changed := re.match(r"(data|validation)'s (\w+ differ \(.*)", difference):
        return f"the {'training' if changed[1] == 'data' else 'held-out'} {changed[2]}"
    flags = (flag for pattern, flag in _CAUSES.items() if re.match(pattern, difference))
    return next((f"{flag} was another" for flag in flags), None)

"""What a set of scores covers, and the words that say so wherever the scores are shown.

A few entries beside the scores record it, so that it is kept in histories, checkpoints and JSON.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

from nbkit.images.objects.watershed import Thresholds
from nbkit.nn import Layer
from nbkit.nn.held_out_scores import HeldOutScores, checksum

COVERAGE = "subset", "excluded_checksum"
"""The entries that tell which held-out samples were scored. Scores compare if these are equal."""
QUALIFIERS = (
    *COVERAGE,
    "excluded_samples",
    "labelled",
    "absent_classes",
    "noise_correlation",
    "simulated",
    *Thresholds().as_scores(),
)
"""The entries that are no scores. Each is there only if it limits the scores:

- "subset": the share of the held-out samples that was scored, or `UNKNOWN_SHARE`.
- "excluded_samples", "excluded_checksum": how many held-out samples were excluded, and which.
- "labelled": the share of the scored masks' pixels that have a label.
- "absent_classes": the number of classes that the scored targets lack.
- "noise_correlation": how far neighbouring pixels share their noise, for a self-supervised run
  without `simulate_noise`.
- "simulated": the share of the images whose relative error is that on simulated noise.
- "threshold/…": the thresholds that were tuned, and with which objects were then counted.
"""
UNKNOWN_SHARE = 0.0


def coverage(scores: Mapping[str, float]) -> tuple[float | None, ...]:
    return tuple(map(scores.get, COVERAGE))


def of_exclusions(positions: tuple[int, ...]) -> dict[str, float]:
    """Return the entries for scores that leave out the held-out samples at some positions."""
    digest = zlib.crc32(repr(positions).encode())
    return {"excluded_samples": len(positions), "excluded_checksum": digest} if positions else {}


def _percent(share: float) -> str:
    return f"{math.floor(1000 * share + 1e-6) / 10:g}%" if share >= 0.001 else "under 0.1%"


def caveats(
    scores: Mapping[str, float], brief: bool = False, on_windows: bool = False
) -> list[str]:
    """Return a sentence, or if `brief` a few words, for each thing that the scores leave out.

    No entry records that they are `on_windows` of large images, as that follows from the recipe.
    """
    found = [("on windows", "Of large images, only some windows were scored.")] * on_windows
    if (subset := scores.get("subset")) == UNKNOWN_SHARE:
        sentence = "An earlier release of nbkit scored only a sample of the held-out data."
        found.append(("on an earlier release's sample", sentence))
    elif subset is not None:
        sentence = f"Only a random subset was scored, {_percent(subset)} of the samples."
        found.append((f"on a {_percent(subset)} subset", sentence))
    if excluded := int(scores.get("excluded_samples", 0)):
        samples = f"{excluded:,} held-out sample{'s were' if excluded > 1 else ' was'}"
        found.append((f"{excluded:,} excluded", f"{samples} excluded, and not scored."))
    if (labelled := scores.get("labelled")) is not None:
        sentence = f"Only labelled pixels were scored, {_percent(labelled)} of those looked at."
        sentence += " Scribbles can score far higher than whole images would." * (labelled < 0.5)
        found.append(("labelled pixels only", sentence))
    if absent := int(scores.get("absent_classes", 0)):
        classes = f"{absent} class{'es' * (absent > 1)}"
        mean = "the mean" if math.isnan(scores.get("iou", 0)) else "their own"
        sentence = f"The scored masks lack {classes}, so {mean} IoU and Dice cannot be given."
        if "iou" not in scores:
            sentence = f"The scored samples lack {classes}, which these scores do not test."
        found.append((f"{classes} absent", sentence))
    if (correlation := scores.get("noise_correlation")) is not None:
        sentence = (
            f"Neighbouring pixels share their noise (correlation {correlation:.2f}), or have "
            "hardly any. It stays in the results, and the relative error cannot be given."
        )
        found.append(("neighbours share their noise", sentence))
    if (simulated := scores.get("simulated")) is not None:
        sentence = (
            f"In {_percent(simulated)} of the images that were measured, neighbouring pixels share "
            "their noise. There the error is that on simulated noise of the same kind, which is "
            "easier to remove."
        )
        found.append(("on simulated noise", sentence))
    return [words if brief else sentence for words, sentence in found]


def attach(model: Layer, step: int, scores: Mapping[str, float], on_windows: bool) -> None:
    """Give a model the scores of its weights on held-out data, for an export to state."""
    if values := {key: float(scores[key]) for key in sorted(scores) if key not in QUALIFIERS}:
        notes = caveats(scores, on_windows=on_windows)
        model.scores_when_validated = HeldOutScores(step, values, notes, checksum(model))


def written(value: float, spec: str = ".4g") -> str:
    """Return a score as text."""
    return "cannot be given" if math.isnan(value) else format(value, spec)


class Scores(dict[str, float]):
    """Scores by name. They are shown with their `caveats`."""

    def __repr__(self) -> str:
        return "\n# ".join([super().__repr__(), *caveats(self)])

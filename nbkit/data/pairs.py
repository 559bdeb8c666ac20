"""Images with targets."""

from __future__ import annotations

import re
from typing import Any

from nbkit.data.find import as_images
from nbkit.data.images import ImageSet
from nbkit.data.making import derived


def get_pairs(
    inputs: Any, targets: Any, mode: str = "RGB", *, target_mode: str | None = None
) -> ImageSet:
    """Matches inputs with targets by name, whatever their extensions.

    Each side is an `ImageSet`, or anything that `get_images` takes. The result holds the inputs,
    and its `.targets` the targets, in the same order. `target_mode` is `mode` unless it is given:
    "L" suits black-and-white masks, and "labels" masks of class numbers.
    """
    left, right = as_images(inputs, mode), as_images(targets, target_mode or mode)
    ins, outs = _by_stem(left), _by_stem(right)
    for images, own, other, side in (left, ins, outs, "target"), (right, outs, ins, "input"):
        if lonely := [images._entries[i].name for stem, i in own.items() if stem not in other]:
            more = f" and {len(lonely) - 5} more" if len(lonely) > 5 else ""
            raise ValueError(
                f"There is no {side} for {', '.join(lonely[:5])}{more}. Partners need the same "
                "name apart from the extension: add, rename or remove files."
            )
    pairs = left.with_targets(right._subset(outs[stem] for stem in ins))
    pairs._making = derived("pairs", [left._making, right._making])
    check_sizes(pairs, scale_of(pairs))
    return pairs


def scale_of(pairs: ImageSet) -> int:
    """How many times larger than its input the first target is."""
    assert pairs.targets is not None
    return max(pairs.targets._entries[0].height // pairs._entries[0].height, 1)


def check_sizes(pairs: ImageSet, scale: int) -> None:
    """Each target must be `scale` times its input, give or take a remainder under `scale`."""
    assert pairs.targets is not None
    for x, y in zip(pairs._entries, pairs.targets._entries, strict=True):
        if abs(y.height - x.height * scale) >= scale or abs(y.width - x.width * scale) >= scale:
            raise ValueError(
                f"The input {x.name} is {x.height}×{x.width}, so at scale={scale} its target "
                f"should be {x.height * scale}×{x.width * scale}, but {y.name} is "
                f"{y.height}×{y.width}. Check the files and the scale."
            )


def _by_stem(images: ImageSet) -> dict[str, int]:
    stems: dict[str, int] = {}
    for index, name in enumerate(images.names):
        stem = re.sub(r"\.\w+(\[\d+\])?$", lambda match: match[1] or "", name)
        if stem in stems:
            raise ValueError(
                f"{images._entries[stems[stem]].name} and {name} differ only in their extension, "
                "so they cannot be paired. Remove or rename one."
            )
        stems[stem] = index
    return stems

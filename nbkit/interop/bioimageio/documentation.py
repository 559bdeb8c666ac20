"""A package's words: what its model takes and gives, what it leaves to the tool, and its scores."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from nbkit.images.objects.watershed import PLATEAU, Thresholds
from nbkit.interop.bioimageio.credits import Credits
from nbkit.interop.bioimageio.tensors import Tensors
from nbkit.nn.held_out_scores import HeldOutScores

WATERSHED = '''\
```python
import numpy as np
from skimage import measure, morphology, segmentation


def objects(output):
    """Return a label image, given the model's output without its batch axis."""
    foreground, split, least_confidence, least_size = {values}
    inside = output[0] > foreground
    depth = np.where(inside, np.minimum(output[1], {plateau}), -1)
    # Two peaks are one object, unless the depth between them falls below `split` of the lower.
    cross = morphology.ball(1) if depth.ndim == 3 else morphology.disk(1)
    levelled = morphology.reconstruction(np.minimum(split * depth, depth), depth, footprint=cross)
    peaks = morphology.local_maxima(levelled, connectivity=1) | (levelled == levelled.max())
    markers = measure.label(peaks & inside, connectivity=1)
    labels = segmentation.watershed(-depth, markers, mask=inside)
    # A small part goes to its neighbour, and a doubtful object is dropped.
    labels[np.bincount(labels.ravel())[labels] < least_size] = 0
    labels = segmentation.watershed(-depth, labels, mask=inside)
    means = np.bincount(labels.ravel(), output[0].ravel()) / np.bincount(labels.ravel()).clip(1)
    labels[means[labels] < foreground + least_confidence * (1 - foreground)] = 0
    return segmentation.relabel_sequential(labels)[0]
```'''


def thresholds(tensors: Tensors) -> dict[str, Any]:
    return (tensors.encoding.thresholds or Thresholds())._asdict()


def summary(tensors: Tensors) -> str:
    """Return what a tool shows beside the package's name."""
    encoding, inputs = tensors.encoding, "volumes" if len(tensors.axes) == 3 else "images"
    if encoding.targets.are_objects:
        does = f"Maps single objects in {inputs}. The watershed that parts them is left to the tool"
    elif not tensors.gives_images:
        does = f"Classifies {inputs}" if encoding.head else f"Turns {inputs} into numbers"
    elif tensors.gives_probabilities:
        does = f"Segments {inputs}. Turning its probabilities into masks is left to the tool"
    elif (scale := tensors.axes[-1].scale) > 1:
        does = f"Enlarges {inputs} {scale} times"
    elif encoding.paired:
        does = f"Turns {inputs} into the like of its training targets"
    else:
        does = f"Denoises {inputs}" if encoding.noise else f"Restores {inputs}"
    return f"{does}. Made with nbkit."


def takes(tensors: Tensors) -> str:
    units, full = tensors.encoding.inputs, tensors.input_full
    text = "Values as in training"
    if units.dtype and units.full_count is None:
        text = f"Raw values, not normalised, as in the {units.dtype} training files"
    elif full > 1:
        text = "Raw counts, not normalised, as in the training files"
    return f"{text}: about {_span(units.seen, full)}." if units.seen else f"{text}."


def gives(tensors: Tensors) -> str:
    if tensors.encoding.targets.are_objects:
        return "The probability of foreground, and the depth within an object from 0 to 1."
    if tensors.gives_probabilities:
        return "The probability of each class."
    like = "training targets" if tensors.encoding.paired else "input"
    return f"Values in the units of the {like}, neither rounded nor clipped."


def _span(ends: tuple[float, float], full: int) -> str:
    return " to ".join(f"{end * full:.0f}" if full > 1 else f"{end:.4g}" for end in ends)


def readme(
    tensors: Tensors, credits: Credits, scores: HeldOutScores | None, is_simulated: bool
) -> bytes:
    """Return the package's documentation, in Markdown."""
    names = ", ".join(_text(author["name"]) for author in credits.authors)
    shown = "a simulated image, and no real data" if is_simulated else "a piece of one real image"
    parts = [
        f"# {_text(credits.name)}",
        summary(tensors),
        f"By {names}." if names else "No author is named.",
        f"Its licence is {credits.license}." if credits.license else "No licence is granted.",
        "## Input and output",
        _table(tensors),
        "The normalisation is part of the ONNX graph, so apply none of your own.",
        "## What is left to the tool",
        *_left_to_the_tool(tensors),
        "## Tiles",
        *_tiles(tensors),
        "## Validation",
        *_validation(tensors, scores),
        "## The images in this package",
        f"The cover, the sample images and the test tensors show {shown}. Their outputs were "
        "computed by nbkit.",
    ]
    return ("\n\n".join(parts) + "\n").encode()


def _table(tensors: Tensors) -> str:
    ids = "".join(f", {axis.id}" for axis in tensors.axes)
    sizes = (f"{a.least} + {a.step} n" if a.step else str(a.least) for a in tensors.axes)
    scales = (
        f"{a.scale} × " * (a.scale != 1) + a.id + f" {a.offset:+}" * bool(a.offset)
        for a in tensors.axes
    )
    outputs = scales if tensors.axes[0].step else map(str, tensors.output_shape[:-1])
    rows = [
        ("", "Input", "Output"),
        ("---", "---", "---"),
        ("Values", takes(tensors), gives(tensors)),
        ("Axes", f"batch, channel{ids}", f"batch, channel{ids * tensors.gives_images}"),
        ("Channels", *(_listed(each) for each in (tensors.input_names, tensors.output_names))),
        ("Sides", ", ".join(sizes), ", ".join(outputs)),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _left_to_the_tool(tensors: Tensors) -> Iterator[str]:
    encoding = tensors.encoding
    yield (
        "**The input's units and channels.** Bring images of another bit depth to the values "
        "above, put their channels in that order, and fill in any missing data."
    )
    if encoding.voxel_size:
        yield f"**Resampling.** The training voxels measured {_text(encoding.voxel_size)}."
    if encoding.targets.labels:
        yield (
            "**Resizing.** Resize the whole image to the sides above, with a bilinear filter that "
            "smooths as it shrinks, such as Pillow's."
        )
    if encoding.targets.are_objects:
        tuned = "that were tuned for these weights" if encoding.thresholds else "that are usual"
        yield f"**The watershed.** This parts the objects, with the thresholds {tuned}:"
        values = ", ".join(map(str, thresholds(tensors).values()))
        yield WATERSHED.format(values=values, plateau=PLATEAU)
    elif encoding.head == "softmax":
        yield "**The class.** It is the channel with the greatest probability: the argmax."
    elif tensors.gives_probabilities:
        yield "**The threshold.** A class is present where its probability is above 0.5."
    elif tensors.output_full > 1:
        yield f"**Rounding.** For counts, round the output and clip it to 0..{tensors.output_full}."


def _tiles(tensors: Tensors) -> Iterator[str]:
    axes, encoding = tensors.axes, tensors.encoding
    if axes[0].reach is None:
        yield "Give this model whole images, and not tiles."
        return
    halos, reaches = (", ".join(str(getattr(a, key)) for a in axes) for key in ("halo", "reach"))
    yield (
        f"The halo is {halos} input pixels along {', '.join(axis.id for axis in axes)}. Where a "
        "tool fills it by mirroring the image's border, the graph leaves that out again, and gives "
        "zeros in the halo that the tool then cuts off."
    )
    if any(axis.halo < (axis.reach or 0) for axis in axes):
        yield (
            f"The model can see up to {reaches} pixels far, which would make tiles too large. So "
            "tiles can differ a little from the whole image near their edges."
        )
    if encoding.inputs.exposure:
        yield (
            "**Each tile is scaled by its own percentiles**, as a whole image is. Tiles that show "
            "less or more than the rest can so get another result. Use tiles as large as fit."
        )
    if encoding.least_noise:
        yield "Each tile's noise is measured by itself, and one with hardly any is left as it is."


def _validation(tensors: Tensors, scores: HeldOutScores | None) -> Iterator[str]:
    if scores is None:
        yield "These weights have no scores on held-out data."
    else:
        yield f"These weights, of step {scores.step:,}, scored as follows on held-out data:"
        rows = (
            f"| {_text(name)} | {'cannot be given' if math.isnan(value) else f'{value:.4g}'} |"
            for name, value in scores.values.items()
        )
        yield "\n".join(["| Score | Value |", "| --- | --- |", *rows])
        yield from scores.caveats
        if tensors.encoding.targets.are_objects:
            yield "Objects were matched at an IoU of 0.5. The thresholds were tuned on this data."
    yield "Before you rely on the model, compare its results with the truth on images of your own."


def _listed(names: list[str]) -> str:
    return ", ".join(map(_text, names))


def _text(value: Any) -> str:
    """Return a user's words as Markdown that shows just those, on one line."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())
    line = re.sub(r"[<>&|~$]", lambda match: f"&#{ord(match[0])};", line)
    return re.sub(r"[\\`*_\[\]]", r"\\\g<0>", line)

"""All that nbkit knows of the checkpoints of earlier formats.

`upgrade` makes such a file one of the present format as it is read. A run also goes on with the
batches that it had, for which `as_read_then` undoes later changes to how files are read.
"""

from __future__ import annotations

import json
import zlib
from collections import Counter

import numpy as np

from nbkit.batches import Batches, manifest
from nbkit.batches.preprocessing import Preprocessing
from nbkit.images.units.units import UNIT, Range, Units
from nbkit.nn.encoding import Encoding
from nbkit.run.io import description
from nbkit.run.io.description import Json
from nbkit.run.scores import UNKNOWN_SHARE

Tensors = dict[str, np.ndarray]
_PLAIN_ENTRY = 6
"""The length of an image's entry in a manifest, without the flags that format 4 added."""


def upgrade(document: Json, tensors: Tensors, version: int) -> None:
    """Change a checkpoint's document and arrays to what the present format has."""
    for step in (_from_format_1, _from_format_2, _from_format_3)[max(version, 1) - 1 :]:
        step(document, tensors)
    # Whatever the format, a file may be from before these were stored.
    absent = dict.fromkeys(["ema", "validation_samples", "monitor", "layer_shapes"])
    absent["gradient_clip_norm"] = None
    document["recipe"] = absent | {"attributes": [], "accumulate": 1} | document["recipe"]
    document.setdefault("probe", None)
    document.setdefault("images", [])
    document.setdefault("metrics", {})


def _from_format_1(document: Json, tensors: Tensors) -> None:
    """Its encoding is the two ranges and the head. With no type, values are never converted."""
    recipe = document["recipe"]
    (inputs, targets, head), data = recipe["encoding"], recipe["data"]["content"]
    inputs, targets = Range(*inputs), Range(*targets)
    paired = "targets" in data or data.get("x") != data.get("y")
    is_one_count = targets.low == 0 and bool(np.isclose(1 / targets.high, [255, 65535]).any())
    recipe["encoding"] = Encoding(
        Units(inputs, seen=None if inputs == UNIT else tuple(inputs)),
        Units(targets, mask=paired and is_one_count),  # 8-bit or 16-bit masks of 0 and 1.
        head,
        paired,
        adds_colour=paired or data.get("transform") is not None,
        converts=data.get("transform") is None,
        noise=data.get("noise", 0.0),
        as_planes=False,
    ).to_json()
    # A fourth plane was transparency in every mode.
    for described in filter(None, (recipe["data"], recipe.get("validation"))):
        for images in filter(None, map(described["content"].get, ("images", "targets"))):
            images["as_planes"] = False


def _from_format_2(document: Json, tensors: Tensors) -> None:
    """It has the manifests inside the JSON."""
    for role in "data", "validation":
        if (described := document["recipe"].pop(role, None)) is not None:
            packed = zlib.compress(json.dumps(described).encode(), 1)
            tensors[f"manifest/{role}"] = np.frombuffer(packed, np.uint8)


def _from_format_3(document: Json, tensors: Tensors) -> None:
    recipe = document["recipe"]
    recipe["precision"] = "fp32"
    if recipe["validate_every"] == 100:  # The default, which now follows the size of the set.
        recipe["validate_every"] = None

    if any(name.endswith("running_mean") for name in tensors):  # Freezing did not hold these.
        for edit in document["edits"]:
            edit["arguments"] |= {"statistics": False} if edit["action"] == "freeze" else {}

    # Validation scored a sample of unknown size.
    if (steps := tensors.get("history_steps/validation/loss")) is not None:
        document["history"].append("validation/subset")
        tensors["history/validation/subset"] = np.full(len(steps), UNKNOWN_SHARE)
        tensors["history_steps/validation/subset"] = steps
    if document["best"] is not None:
        document["best"]["metrics"]["subset"] = UNKNOWN_SHARE


def began_alike(initial: Tensors) -> Tensors:
    """Return the random starting weights that repeat, for which the same code now draws others.

    Up to format 3, layers that were built one by one all drew the same numbers.
    """
    drawn = {key: array for key, array in initial.items() if (array != array.flat[:1]).any()}
    checksums = {key: zlib.crc32(array.tobytes()) for key, array in drawn.items()}
    counts = Counter(checksums.values())
    return {key: array for key, array in drawn.items() if counts[checksums[key]] > 1}


def as_read_then(data: Batches, stored: Json | None, encoding: Encoding) -> Batches:
    """Return data that makes the batches of an earlier run, given its manifest and its encoding."""
    units = Preprocessing(encoding.inputs, encoding.targets)
    if _keeps_stored_units(data, encoding):
        data = data.in_units(units.inputs, units.targets)
    # Up to format 3, a deep AVIF was read at 8 bits, and no mask was turned to fit its MRC image.
    now = description.of_data(data) or {}
    entries = [entry for role in now["place"] or () for entry in now["content"][role]["entries"]]
    if all(len(entry) == _PLAIN_ENTRY for entry in entries):
        return data
    for entry in entries:
        del entry[_PLAIN_ENTRY:]
    if manifest.differences(stored, now, "data"):
        return data
    transform = {now["content"].get("transform"): data.preprocessing.transform}
    return manifest.rebuild(now, "data", transform, units)


def _keeps_stored_units(data: Batches, stored: Encoding) -> bool:
    """Return whether an earlier run, given `data` again, goes on with the ranges it stored.

    The same arguments may now give other ranges: format 1 took no range in counts, and let masks,
    files of another type and no-data values set the scale. Up to format 3, ranges were fitted on
    doubles that had been rounded to float32. Those of large images were fitted on whole planes.
    """
    sides = (data.preprocessing.inputs, stored.inputs), (data.preprocessing.targets, stored.targets)
    if stored.inputs.dtype is not None:
        is_rounded = any(now.needs_doubles and now.version > old.version for now, old in sides)
        is_large = data.image_set is not None and data.image_set.is_large
        has_changed = data.preprocessing.inputs.allows_pieces and not stored.inputs.allows_pieces
        is_sampled = is_large and has_changed
        return (is_rounded or is_sampled) and all(
            np.allclose(*ends, 2**-22, is_sampled * np.max(old.range.width) / 4)
            for now, old in sides
            for ends in zip(now.range, old.range, strict=True)
        )
    return all(now.mask or (now.range == UNIT) == (old.range == UNIT) for now, old in sides)

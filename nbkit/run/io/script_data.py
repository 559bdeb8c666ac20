"""Writes a run's data as code. Arrays that are in no file are added to `arrays`, by a key."""

from __future__ import annotations

import inspect
import io
from typing import Any

import numpy as np

from nbkit.batches import Arrays, Batches, Crops, LabelledImages
from nbkit.batches.datasets.dataset import DatasetBatches
from nbkit.images import ImageSet
from nbkit.images.sets import lineage
from nbkit.run.io.definitions import Definitions
from nbkit.run.io.expressions import (
    as_code,
    call,
    class_name,
)


def images_code(
    images: ImageSet, role: str, arrays: dict[str, np.ndarray], along: str | None = None
) -> str:
    """Return the code for a set, whose planes make volumes `along` an axis if that is given."""
    if (made := images.lineage) is not None:
        return lineage.as_code(made)
    volumes, options = images.volumes(along), repr(images.mode)
    for number, planes in enumerate(volumes):
        pixels = _as_tiff(images, planes, along) if along else images.stored_pixels(number)
        arrays[f"{role}/{number}"] = pixels
    each = f'stored[f"{role}/{{i}}"]' + ".tobytes()" * bool(along)
    options += ", axes='YXC'" * (images.mode == "auto" and not along)
    text = f"nk.get_images([{each} for i in range({len(volumes)})], {options})"
    if (order := np.argsort(np.concatenate(volumes)).tolist()) != sorted(order):
        text += f"[{order}]"
    if images.targets is not None:
        text += f".with_targets({images_code(images.targets, f'{role}_targets', arrays)})"
        if marked := [i for i, entry in enumerate(images.targets.entries) if entry.unlabelled]:
            text += f".with_unlabelled({marked})"
    return text


def images_of(data: Batches, images: ImageSet, role: str, arrays: dict[str, np.ndarray]) -> str:
    """As `images_code`. Arrays that can be painted on keep their names and their whole pages."""
    if images.lineage is not None or not (isinstance(data, Crops) and data.classes):
        return images_code(images, role, arrays, data.along)
    windows = {tuple((span.start, span.stop) for span in e.window) for e in images.entries}
    is_region = images.entries[0].top is not None and len(windows) == 1
    text = images_code(images.uncropped() if is_region else images, role, arrays, data.along)
    if data.along or images.names != [f"image {index}" for index in range(len(images))]:
        text += f".with_names({images.names!r})"
    return f"{text}.region{windows.pop()}" if is_region else text


def _as_tiff(images: ImageSet, planes: list[int], along: str) -> np.ndarray:
    """Return the bytes of a file with a volume and its voxel size, which decides how it turns."""
    import tifffile

    fields: dict[str, Any] = {"axes": f"{along}CYX"}
    if size := images.voxel_size(planes[0]):
        for axis, side in zip("ZYX", size, strict=False):
            fields |= {f"PhysicalSize{axis}": side, f"PhysicalSize{axis}Unit": size.unit}
    volume = np.moveaxis(np.stack([images.stored_pixels(index) for index in planes]), -1, 1)
    tifffile.imwrite(file := io.BytesIO(), volume, photometric="minisblack", metadata=fields)
    return np.frombuffer(file.getvalue(), np.uint8)


def needs_batch_size(data: Batches) -> bool:
    """Return whether the data's code is a bare `Dataset`, whose batch size the run is given."""
    return isinstance(data, DatasetBatches) and data.loader_arguments() is None


def _dataset(data: DatasetBatches, role: str, top: Definitions) -> str:
    """Return the code for a `Dataset`, in a `DataLoader` if it came in one that matters."""
    dataset = top.pickled(role, data.dataset)
    if (given := data.loader_arguments()) is None:
        return dataset
    if (collate := given.pop("collate_fn", None)) is not None:
        given["collate_fn"] = top.function(f"{role} collate_fn", collate)
    if (sampler := given.pop("sampler", None)) is not None:
        given["sampler"] = top.pickled(f"{role} sampler", sampler)
    options = [f"{name}={value}" for name, value in given.items()]
    return call("torch.utils.data.DataLoader", [dataset, *options], 13)


def _nested(x: Any, key: str, arrays: dict[str, np.ndarray]) -> str:
    """Return the code for an array, or for plain tuples and dicts of arrays."""
    if isinstance(x, np.ndarray):
        arrays[key] = x
        return f"stored[{key!r}]"
    items = x.values() if isinstance(x, dict) else x
    parts = [_nested(item, f"{key}/{index}", arrays) for index, item in enumerate(items)]
    if isinstance(x, dict):
        return as_code(dict(zip(x, parts, strict=True)), str)
    return f"({', '.join(parts)}{',' * (len(x) == 1)})"


def _has_plain_containers(x: Any) -> bool:
    if type(x) in (tuple, dict):
        return all(map(_has_plain_containers, x.values() if isinstance(x, dict) else x))
    return isinstance(x, np.ndarray)


def data_code(data: Batches, role: str, arrays: dict[str, np.ndarray], top: Definitions) -> str:
    if isinstance(data, DatasetBatches):
        return _dataset(data, role, top)
    is_labelled = isinstance(data, LabelledImages)
    if isinstance(data, Crops) or (isinstance(data, LabelledImages) and data.images.lineage):
        given = [images_of(data, data.images, role, arrays)]
    elif isinstance(data, Arrays):
        sides = {f"{role}/x": data.x} | ({f"{role}/y": data.y} if data.has_targets else {})
        given = [
            _nested(side, key, arrays) if _has_plain_containers(side) else top.pickled(key, side)
            for key, side in sides.items()
        ]
    else:
        raise TypeError(
            f"{type(data).__name__} cannot be written as code. Use nk.Crops or nk.Arrays."
        )
    kind = LabelledImages if is_labelled else Crops if isinstance(data, Crops) else Arrays
    defaults = inspect.signature(kind).parameters
    settings = [
        f"{k}={top.function(k, v) if callable(v) else as_code(v)}"
        for k, v in data.constructor_arguments().items()
        if v != defaults[k].default
    ]
    if isinstance(data, Crops) and data.unlabelled:
        others = images_of(data, data.unlabelled, f"{role}_unlabelled", arrays)
        settings.append(f"unlabelled={others}")
    return call(class_name(type(data)), given + settings, 13)

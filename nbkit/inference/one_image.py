"""Takes one image or volume, as an array, a PIL image or a file, through a model, for `predict`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Device, Shape, get_device
from nbkit.base import checks
from nbkit.images import nodata, origins
from nbkit.images.axes import checked_axes
from nbkit.images.objects.watershed import labels_of
from nbkit.images.origins import Decoded
from nbkit.images.pixels import own_copy, stored, stored_exactly
from nbkit.images.sets import find
from nbkit.images.sets.by_file import entries_by_file
from nbkit.images.sets.skipping import describe
from nbkit.images.units.conversion import Conversion, StackPixels
from nbkit.images.volumes import group_planes
from nbkit.inference import convert, convert_back, predict, read
from nbkit.inference.predictor import new_predictor
from nbkit.inference.tiles import memory
from nbkit.inference.tiles.tiled_model import Outline, Scale
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer import Layer

LARGE = 2**24
"""Up to so many values in an input, nobody asks whether its result has room."""


class _Input(NamedTuple):
    name: str
    pixels: StackPixels
    size: Shape
    """The height, the width and the channels of each plane."""
    conversion: Conversion
    """As much of it as needs no pixels."""
    warning: str | None = None
    is_stack: bool = False
    """Whether it has an axis along its planes, which the output then has too."""


def on_device(model: Layer, image: Any, device: str | Device, axes: str | None) -> np.ndarray:
    """Return a model's output for one image, in the units of its training targets."""
    shape, encoding = model.sample_shape(), model.image_encoding
    with (chosen := get_device(device)).active():
        predictor = new_predictor(model, chosen)
        forward = predict.forward_of(predictor)
        return through(forward, predictor.outline, image, shape, encoding, predictor.scale, axes)


def through(
    forward: predict.Forward,
    outline: Callable[[Shape], Outline],
    image: Any,
    shape: Shape,
    encoding: Encoding,
    scale: Scale | None,
    axes: Any,
) -> np.ndarray:
    """Return the output for an image, of a model that was built for `shape`."""
    axes = checked_axes("predict: axes", axes)
    is_volume = len(shape) == 4 and scale is not None
    if len(shape) != 3 and not is_volume:
        return forward(_in_units(_one_sample(image, shape, axes), encoding))
    if not isinstance(image, np.ndarray) or axes is not None:
        given = _from_file(image, axes, shape, encoding)
    elif is_volume:
        given = _from_volume(image, shape[-1], encoding)
    else:
        source, fitting = _from_array(image, shape[-1], encoding)
        if fitting is None:
            try:
                return forward(source.read(0))
            except (ValueError, RuntimeError) as error:  # The channels are not the model's own.
                if image.ndim == 3:
                    error.add_note("If this is a stack, predict each slice, or use restore.")
                raise
        given = _Input("The image", source, (*image.shape, 1)[:3], fitting)
    name, source, size, conversion, warning, is_stack = given
    sample = *[source.count] * is_volume, *size[:2], shape[-1]
    if scale is not None and source.count * math.prod(size) > LARGE:
        _check_memory(given, outline(sample).output_shape)

    @functools.cache
    def reach() -> int | None:
        return nodata.FILL_REACH if scale is not None and outline(sample).is_tiled else None

    with _predicting(name):
        conversion, doubt = convert.fitted(encoding, conversion, source)
        pixels, missing = _converted(source, conversion, reach)
    if warning := convert.joined(warning, doubt):
        checks.warn(f"{name} {warning}")
    plane = ... if is_volume else 0
    output = predict.output(forward, pixels[plane], conversion, encoding)
    output = convert_back.in_file_order(output, conversion, encoding)
    if missing is not None and output.ndim == len(shape):
        if encoding.head and conversion.channels is not None:
            missing = np.max(missing, axis=-1, keepdims=True)
        output[convert_back.missing_in_output(missing[plane], output.shape, scale)] = np.nan
    if encoding.targets.are_objects:
        output = labels_of(np.nan_to_num(output, copy=False), encoding.thresholds)
    return output[0] if is_volume and len(output) == 1 and not is_stack else output


def _check_memory(given: _Input, output: Shape) -> None:
    """Raise unless the memory has room for an input as floats, and for its output."""
    passes = given.size[-1] if given.conversion.channels is None else 1
    values = 2 * given.pixels.count * math.prod(given.size) + passes * math.prod(output)
    if 4 * values > (free := memory.free_bytes(None)):
        raise MemoryError(
            f"{given.name} and its result need about {4 * values / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free. Use restore, which goes block by block from a file to "
            "a file."
        )


def _converted(
    source: StackPixels, conversion: Conversion, reach: Callable[[], int | None]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return all planes in the model's units as one array, and where they hold no data."""
    planes, missing = [], None
    for index in range(source.count):
        pixels = source.read(index)
        if (gaps := nodata.find(pixels, source.nodata)) is not None:
            missing = np.zeros((source.count, *gaps.shape), bool) if missing is None else missing
            missing[index] = gaps
            pixels = conversion.filled(pixels, gaps, reach())
        planes.append(conversion.apply(pixels, None))
    return np.stack(planes) if len(planes) > 1 else planes[0][None], missing


def _from_array(
    image: np.ndarray, channels: int, encoding: Encoding
) -> tuple[StackPixels, Conversion | None]:
    """Return an array's pixels, and the conversion of its channels if there is one."""
    array = own_copy(image, "image") if np.ma.is_masked(image) else image
    pixels = stored_exactly(array, "image")
    source = StackPixels.of_image(pixels, array.dtype, None)
    is_picture = bool(encoding.targets.labels) and encoding.inputs.kind != "measured"
    is_for_photos = encoding.inputs.kind == "colour" and encoding.inputs.dtype is not None
    converted = [(1, 3)] * (is_picture or is_for_photos) + [(3, 1)] * is_picture
    if pixels.shape[2] == channels or (pixels.shape[2], channels) in converted:
        return source, convert.for_model(encoding, channels)
    if pixels.shape[0] == channels:
        raise ValueError(
            f"The model takes {channels} channels, but the image has the shape {image.shape}. "
            "Channels come last, unless you pass axes='CYX'."
        )
    if encoding.targets.labels:
        raise ValueError(
            f"The model takes {channels} channels, but the image has the shape {image.shape}. For "
            "a picture with transparency, give its file or a PIL image."
        )
    one_by_one = (pixels.shape[2], channels) == (3, 1) and encoding.suits_each_colour
    return source, convert.for_model(encoding, None) if one_by_one else None


def _from_volume(image: np.ndarray, channels: int, encoding: Encoding) -> _Input:
    """Return an array that holds a volume or one plane, for a model of volumes."""
    with _predicting("The array"):
        if not 2 <= image.ndim <= 4 or not image.size:
            raise ValueError(
                f"its shape {image.shape} is not that of one volume or plane, with channels last"
            )
        is_stack = read.volume_axes(image.shape, channels, encoding.volume_axis)[0] != "Y"
    array = own_copy(image, "image", "ZYX") if np.ma.is_masked(image) else image
    planes = array if is_stack else array[None]
    source, size = StackPixels.of_planes(planes, array.dtype), (*planes.shape[1:], 1)[:3]
    conversion = convert.for_model(encoding, channels)
    return _Input("The volume", source, size, conversion, None, is_stack)


def _from_file(image: Any, axes: str | None, sample: Shape, encoding: Encoding) -> _Input:
    """Return a source's only image or, for a model of volumes, its only volume."""
    images = find.index(image, "native", axes, cache_bytes=0)
    origin, channels, is_volume = images.entries[0].origin, sample[-1], len(sample) > 3
    name = "The image" if isinstance(origin, Decoded) else next(iter(entries_by_file(images)))
    with _predicting(name):
        reading = read.volume_pages if is_volume else read.pages_for
        pages, warning = reading(origin, axes, channels, encoding)
        stack = pages[0].stack
        count = len(group_planes(pages, read.axis_of(stack, encoding) if is_volume else None))
        count += len(images.skipped) + sum(entry.origin is not origin for entry in images.entries)
        if count != 1:
            what = f"volume along {encoding.volume_axis}" if is_volume else "image"
            hint = f" (axes {stack.axes})" * (stack.count > 1)
            other = ". If its axes are others, pass axes=" * (is_volume and stack.count > 1)
            raise ValueError(
                f"predict takes one {what}, but got {count}{hint}: call it for each, or use "
                f"restore{other}"
            )
        conversion = convert.from_header(encoding, channels, stack, axes is not None)
        if stack.height * stack.width > origins.MOST_PIXELS and not isinstance(origin, Decoded):
            raise ValueError(
                f"at {stack.height}×{stack.width} it is too large to read whole: use restore, "
                "which goes block by block"
            )
    source = StackPixels.of_pages(origin, pages)
    source.read = functools.lru_cache(1)(source.read)
    warning = convert.joined(warning, convert.voxel_warning(encoding, stack))
    size = stack.height, stack.width, stack.channels
    return _Input(name, source, size, conversion, warning, bool(stack.other_axes))


def _one_sample(given: Any, shape: Shape, axes: str | None) -> np.ndarray:
    """Return a vector, a signal or a volume with its channels last, as samples of `shape` are."""
    values = np.asarray(given)
    if values.dtype.kind not in "buif":
        raise TypeError(
            f"The model's samples are not 2-D images, so predict takes an array like {shape}, not "
            f"{given!r:.80}. Read a file first, as with tifffile.imread."
        )
    if axes is not None and "C" in axes and len(axes) == values.ndim:
        values = np.moveaxis(values, axes.index("C"), -1)
    elif values.ndim == len(shape) - 1 and shape[-1] == 1:
        values = values[..., None]
    if len(shape) == 1 and values.size == shape[0]:
        return values.reshape(shape)
    if values.ndim != len(shape) or (len(shape) > 1 and values.shape[-1] != shape[-1]):
        raise ValueError(
            f"predict takes one sample like {shape}, with its channels last, but got the shape "
            f"{np.shape(given)}."
        )
    return values


def _in_units(values: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return a sample that is no image, with its counts divided as those of training were."""
    if encoding.inputs.full_count is None or values.dtype.kind not in "iu":
        return values
    channels = values.shape[-1]
    rows = stored(values.reshape(-1, 1, channels), "image")
    with _predicting("The sample"):
        source = StackPixels.of_image(rows, values.dtype, None)
        conversion, _ = convert.fitted(encoding, convert.for_model(encoding, channels), source)
    return conversion.apply(rows, None).reshape(values.shape)


@contextmanager
def _predicting(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        raise ValueError(f"{name} cannot be predicted, since {describe(error)}.") from error

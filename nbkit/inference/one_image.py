"""Takes one array, PIL image or file through a model, for `predict`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbkit.backend import Device, Shape, get_device
from nbkit.base import checks
from nbkit.images import nodata
from nbkit.images.axes import checked_axes
from nbkit.images.formats.series import Decoding
from nbkit.images.origins import Decoded
from nbkit.images.pixels import own_copy, stored, stored_exactly
from nbkit.images.sets import find
from nbkit.images.sets.image_set import describe
from nbkit.images.units.conversion import Conversion, StackPixels
from nbkit.inference import convert, convert_back, predict, read
from nbkit.inference.predictor import new_predictor
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer import Layer


def on_device(model: Layer, image: Any, device: str | Device, axes: str | None) -> np.ndarray:
    """Return a model's output for one image, in the units of its training targets."""
    shape, encoding = model.sample_shape(), model.image_encoding
    with (chosen := get_device(device)).active():
        predictor = new_predictor(model, chosen)
        forward = predict.forward_of(predictor)
        return through(forward, image, shape, encoding, predictor.scale, axes)


def through(
    forward: predict.Forward,
    image: Any,
    shape: Shape,
    encoding: Encoding,
    scale: float | None,
    axes: Any,
) -> np.ndarray:
    """Return the output for an image, of a model that was built for `shape`."""
    axes = checked_axes("predict: axes", axes)
    if len(shape) != 3:
        return forward(_in_units(_one_sample(image, shape, axes), encoding))
    if isinstance(image, np.ndarray) and axes is None:
        name, (source, conversion) = "The image", _from_array(image, shape[2], encoding)
        if conversion is None:
            return forward(source.read(0))  # The model says that the channels are not its own.
    else:
        name, source, conversion = _from_file(image, axes, shape[2], encoding)
    with _predicting(name):
        conversion, warning = convert.fitted(encoding, conversion, source)
    if warning:
        checks.warn(f"{name} {warning}")
    pixels = source.read(0)
    missing = nodata.find(pixels, source.nodata)
    output = predict.output(forward, conversion.apply(pixels, missing), conversion, encoding)
    output = convert_back.in_file_order(output, conversion, encoding)
    if missing is not None and output.ndim == 3:
        if encoding.head and conversion.channels is not None:
            missing = np.max(missing, axis=2, keepdims=True)
        output[convert_back.missing_in_output(missing, output.shape, scale)] = np.nan
    return output


def _from_array(
    image: np.ndarray, channels: int, encoding: Encoding
) -> tuple[StackPixels, Conversion | None]:
    """Return an array's pixels, and the conversion of its channels if there is one."""
    array = own_copy(image, "image") if np.ma.is_masked(image) else image
    pixels = stored_exactly(array, "image")
    source = StackPixels.of_image(pixels, array.dtype, None)
    is_picture = encoding.targets.labels and encoding.inputs.kind != "measured"
    if pixels.shape[2] == channels or (is_picture and {pixels.shape[2], channels} == {1, 3}):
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


def _from_file(
    image: Any, axes: str | None, channels: int, encoding: Encoding
) -> tuple[str, StackPixels, Conversion]:
    """Return the name and the pixels of a source's only image, and its channels' conversion."""
    images = find.index(image, "native", axes, cache_bytes=0)
    origin = images.entries[0].origin
    name = "The image" if isinstance(origin, Decoded) else images.names[0]
    with _predicting(name):
        pages, warning = read.pages_for(origin, axes, channels, encoding)
        stack, count = pages[0].stack, len(pages) + len(images.skipped)
        count += sum(entry.origin is not origin for entry in images.entries)
        if count != 1:
            raise ValueError(f"predict takes one image, but got {count}: call it for each")
        conversion = convert.from_header(encoding, channels, stack, axes is not None)
        pixels = origin.pixels(pages[0], Decoding.ON_WHITE)
    if warning:
        checks.warn(f"{name} {warning}")
    return name, StackPixels.of_image(pixels, stack.dtype, stack.series.nodata), conversion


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

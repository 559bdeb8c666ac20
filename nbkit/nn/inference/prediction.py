"""Applies a model to a user's image: its channels, its units and its missing data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.data import find, nodata
from nbkit.data.access import entries_of
from nbkit.data.axes import Stack, checked_axes
from nbkit.data.formats.series import Decoding
from nbkit.data.origins import Decoded, Origin, Page
from nbkit.data.pixels import own_copy, stored, with_channels
from nbkit.data.statistics import Sample
from nbkit.data.units import converted
from nbkit.nn.encoding import Encoding

Forward = Callable[[np.ndarray], np.ndarray]
"""Takes stored pixels with the model's channels, and returns the decoded output."""


class Conversion(NamedTuple):
    """How the values of one file are brought into the units of a model's inputs."""

    divisor: int | None = None
    background: float = 0.0
    """The value as read that fills an image with no data at all."""
    warning: str | None = None

    @staticmethod
    def needs_sample(dtype: np.dtype, encoding: Encoding) -> bool:
        """Return False for an 8-bit image and a model of 8-bit images, where any value suits."""
        units = encoding.inputs
        return not (dtype == np.uint8 and units.dtype == "uint8" and units.seen == (0, 1))

    @classmethod
    def of(cls, sample: Sample, encoding: Encoding) -> Conversion:
        units = encoding.inputs
        if not encoding.converts or units.seen is None:
            return cls()
        width = float(np.max(np.subtract(units.range.high, units.range.low)))
        divisor = units.divisor(sample)
        warning = units.warning(sample, divisor, 4 * encoding.noise * width)
        return cls(divisor, units.seen[0], warning or units.shift_warning(sample, divisor))

    def apply(self, pixels: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
        return converted(pixels, self.divisor, missing, self.background)


def pages_for(
    origin: Origin, axes: str | None, channels: int, encoding: Encoding
) -> tuple[list[Page], str | None]:
    """Return a file's images as a model of so many input channels takes them, and any warning."""
    axes = axes or encoding.axes.get(origin.series[0].axes)
    pages = origin.pages(axes, as_planes=True)
    if channels == 1 and (ambiguity := pages[0].stack.ambiguity_if_blended):
        return pages, f"is read as a picture, but {ambiguity}."
    stack = next((page.stack for page in pages if page.stack.ambiguity), None)
    if stack is None or (stack.samples == channels and (channels > 1 or encoding.as_planes)):
        return pages, None
    if stack.series.colour is None:
        raise ValueError(str(stack.ambiguity))
    one_by_one = channels == 1 and stack.samples > 1 and not stack.is_probably_rgba
    if one_by_one or (stack.samples == 1 and encoding.as_planes):
        return pages, None
    is_rgba_file = stack.is_probably_rgba and stack.series.metadata is not None
    warning = None if is_rgba_file else f"is read as a picture, but {stack.ambiguity}."
    return origin.pages(axes, as_planes=False), warning


def is_by_plane(stack: Stack, channels: int, encoding: Encoding) -> bool:
    """Return whether the model takes the stack's channels one by one. Raise if it cannot at all."""
    as_colour = (stack.channels, channels) == (1, 3) and encoding.inputs.kind != "measured"
    if stack.channels == channels or as_colour:
        return False
    if channels != 1:
        raise ValueError(
            f"it has {stack.channels} channel{'s' * (stack.channels > 1)} (axes {stack.axes}), but "
            f"the model takes {channels}: if its axes are others, pass axes="
        )
    return stack.colour is None


def run(forward: Forward, pixels: np.ndarray, channels: int, by_plane: bool) -> np.ndarray:
    """Return the output for stored pixels that may have other channels than the model takes."""
    if not by_plane:
        return forward(with_channels(pixels, channels))
    planes = np.split(pixels, pixels.shape[2], axis=2)
    return np.concatenate([forward(np.ascontiguousarray(plane)) for plane in planes], axis=-1)


def on_grid(values: np.ndarray, shape: Shape, scale: float | None) -> np.ndarray:
    """Return an input's nearest values at each pixel of an output with `scale` pixels for each."""
    indices = []
    for old, new in zip(values.shape[:2], shape, strict=False):
        factor = scale or new / old
        places = (np.arange(new) + 0.5) / factor + max(old - new / factor, 0) / 2
        indices.append(np.minimum(places.astype(np.intp), old - 1))
    return values[np.ix_(*indices)]


def missing_in_output(missing: np.ndarray, shape: Shape, scale: float | None) -> np.ndarray:
    """Return where an output of `shape` holds no data, given where its input holds none."""
    if missing.shape[2] != shape[2]:
        missing = missing.max(axis=2, keepdims=True)
    return np.broadcast_to(on_grid(missing, shape, scale), shape)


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


def predict(
    forward: Forward, image: Any, shape: Shape, encoding: Encoding, scale: float | None, axes: Any
) -> np.ndarray:
    """Return the output for one array, PIL image or file, of a model that was built for `shape`."""
    axes = checked_axes("predict: axes", axes)
    if len(shape) != 3:
        return forward(_one_sample(image, shape, axes))
    name, declared, channels, by_plane = "The image", None, shape[2], False
    if isinstance(image, np.ndarray) and axes is None:
        array = own_copy(image, "image") if np.ma.is_masked(image) else image
        pixels, dtype = stored(array, "image"), array.dtype
        if pixels.shape[2] != channels and pixels.shape[0] == channels:
            raise ValueError(
                f"The model takes {channels} channels, but the image has the shape {image.shape}. "
                "Channels come last, unless you pass axes='CYX'."
            )
        channels = pixels.shape[2]  # The model says so if they are not its own.
    else:
        images = find.index(image, "native", axes, cache_bytes=0)
        origin = entries_of(images)[0].origin
        name = name if isinstance(origin, Decoded) else images.names[0]
        try:
            pages, warning = pages_for(origin, axes, channels, encoding)
            stack, count = pages[0].stack, len(pages) + len(images.skipped)
            count += sum(entry.origin is not origin for entry in entries_of(images))
            if count != 1:
                raise ValueError(f"predict takes one image, but got {count}: call it for each")
            by_plane = is_by_plane(stack, channels, encoding)
            pixels = origin.pixels(pages[0], Decoding.ON_WHITE)
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise all kinds of errors on damaged files.
            raise ValueError(f"{name} cannot be predicted, since {error}.") from error
        dtype, declared = stack.dtype, stack.series.nodata
        if warning:
            checks.warn(f"{name} {warning}")
    conversion = Conversion()
    if Conversion.needs_sample(dtype, encoding):
        conversion = Conversion.of(Sample.of(pixels, dtype, declared), encoding)
    if conversion.warning:
        checks.warn(f"{name} {conversion.warning}")
    missing = nodata.find(pixels, declared)
    output = run(forward, conversion.apply(pixels, missing), channels, by_plane)
    if missing is not None and output.ndim == 3:
        output[missing_in_output(missing, output.shape, scale)] = np.nan
    return output

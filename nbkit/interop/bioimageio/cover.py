"""A package's cover picture: its sample image beside the result."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from skimage.color import label2rgb

from nbkit.images.objects.watershed import labels_of
from nbkit.interop.bioimageio.examples import Example
from nbkit.interop.bioimageio.tensors import Tensors

SIDE, TEXT = 384, 18
"""In pixels, of each half and of the captions. The model zoo asks for 2:1, in under 500 kB."""
MOST_LISTED = 8


def cover(sample: Example, tensors: Tensors, is_simulated: bool) -> bytes:
    """Return the picture as JPEG. Of a volume it shows the middle slice."""
    encoding, x, y = tensors.encoding, _plane(sample.input), sample.output
    limits = np.percentile(x, (0.2, 99.8), axis=(0, 1))
    left = _picture(x, limits, encoding.inputs.kind != "measured")
    caption = "Output"
    if not tensors.gives_images:
        right, names = np.zeros_like(left), tensors.output_names
        caption += "".join(f"\n{y[n]:.2f}  {names[n]:.30}" for n in np.argsort(-y)[:MOST_LISTED])
    elif encoding.targets.are_objects:
        right, caption = _over(left, labels_of(y, encoding.thresholds)), "After the watershed"
    elif encoding.head == "softmax":
        right, caption = _over(left, y.argmax(axis=-1)), "Likeliest class"
    elif tensors.gives_probabilities:
        right = _picture(_plane(y), np.array([0, 1]), is_picture=False)
    else:
        limits = np.percentile(_plane(y), (0.2, 99.8), axis=(0, 1)) if encoding.paired else limits
        right = _picture(_plane(y), limits, encoding.targets.kind != "measured")
    sheet, font = Image.new("RGB", (2 * SIDE, SIDE)), ImageFont.load_default(TEXT)
    if caption == "Output":
        caption += _left_out(y)
    first = ("Simulated input" if is_simulated else "Input") + _left_out(x)
    halves = (left, first), (right, caption)
    for number, (picture, text) in enumerate(halves):
        half = ImageOps.pad(Image.fromarray(picture), (SIDE, SIDE))
        ImageDraw.Draw(half).text((8, 6), text, "white", font, stroke_width=2, stroke_fill="black")
        sheet.paste(half, (number * SIDE, 0))
    sheet.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _left_out(values: np.ndarray) -> str:
    return f", channels 0-2 of {values.shape[-1]}" * (values.shape[-1] > 3)


def _plane(values: np.ndarray) -> np.ndarray:
    return values[len(values) // 2] if values.ndim > 3 else values


def _picture(plane: np.ndarray, limits: np.ndarray, is_picture: bool) -> np.ndarray:
    """Return one channel in grey, two in green and magenta, or the first three in RGB."""
    low, high = (limits.min(), limits.max()) if is_picture else limits
    shares = np.clip((plane - low) / np.where(high > low, high - low, 1), 0, 1)
    order = {1: [0, 0, 0], 2: [1, 0, 1]}.get(plane.shape[-1], [0, 1, 2])
    return np.rint(255 * shares[..., order]).astype(np.uint8)


def _over(picture: np.ndarray, labels: np.ndarray) -> np.ndarray:
    labels = _plane(labels[..., None])[..., 0]
    below = Image.fromarray(picture).resize(labels.shape[::-1], Image.Resampling.NEAREST)
    return np.rint(255 * label2rgb(labels, np.array(below), alpha=0.45)).astype(np.uint8)

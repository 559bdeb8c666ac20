"""Image files with known values, and models whose output is known."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import nbkit as nk


def counts(*shape, low=100, high=4000, seed=0, dtype=np.uint16):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def write(path, array, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, array, **options)
    elif path.suffix == ".npy":
        np.save(path, array)
    else:
        Image.fromarray(array).save(path, **options)
    return path


def linear(matrix, bias=0.0):
    """A model that multiplies each pixel's channels by `matrix`."""
    matrix = np.atleast_2d(np.asarray(matrix, np.float32))
    model = nk.Conv(len(matrix), 1).build((4, 4, matrix.shape[1]))
    model.load_state_dict({"weight": matrix[..., None, None], "bias": np.full(len(matrix), bias)})
    return model


def identity(channels=1, gain=1.0):
    return linear(gain * np.eye(channels))


def enlarging(channels=1, factor=2):
    """A model that repeats each pixel."""
    model = nk.Sequential(nk.Conv(channels, 1), nk.Upsample(factor)).build((4, 4, channels))
    model.load_state_dict({f"0.{k}": v for k, v in identity(channels).state_dict().items()})
    return model


def untrained(images, model=None, loss="mse", **options):
    """A run at step 0, whose model knows the units of `images`."""
    return nk.Run(model or identity(), nk.Crops(images, 16, 4, **options), nk.Adam(), loss=loss)

"""Small images, models and runs."""

import io
import threading
import time

import numpy as np
import tifffile
from scipy import ndimage

import nbkit as nk


def pictures(count=4, height=24, width=28, seed=0):
    """Smooth colour gradients with a little noise, as uint8."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = [
        np.sin(x[..., None] * rng.random(3) / 3 + y[..., None] * rng.random(3) / 3 + rng.random(3))
        for _ in range(count)
    ]
    return [(127 + 110 * w + rng.integers(0, 9, w.shape)).astype(np.uint8) for w in waves]


def crops(**changes):
    arguments = {"size": 8, "batch_size": 4, "noise": 0.05, "steps_per_epoch": 5} | changes
    return nk.Crops(nk.get_images(pictures()), **arguments)


def model():
    return nk.Autoencoder(nk.Encoder([6], 4), nk.Decoder([6], 3))


def two_groups():
    return nk.MultiOptimizer(
        {
            "encoder": nk.GradientDescentMomentum(0.05, 0.9, schedule=nk.PowerSchedule(2, 0.5)),
            "default": nk.Adam(2e-3, schedule=nk.ExpSchedule(0.1)),
        }
    )


def run(optimizer=None, data=None, **arguments):
    return nk.Run(model(), data or crops(), optimizer or nk.Adam(2e-3), **arguments)


def held_out():
    return nk.get_images(pictures(2, seed=1))


def assert_same_weights(a, b):
    first, second = (getattr(item, "model", item).state_dict() for item in (a, b))
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never became true"
        time.sleep(0.005)


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("nbkit")]


def assert_same_run(a, b):
    assert_same_weights(a, b)
    assert [(e.step, str(e)) for e in a.edits] == [(e.step, str(e)) for e in b.edits]
    assert list(a.history) == list(b.history)
    for key in a.history:
        np.testing.assert_array_equal(a.history.steps(key), b.history.steps(key), err_msg=key)
        np.testing.assert_array_equal(a.history[key], b.history[key], err_msg=key)


def slowly(seconds=0.004):
    """A callback that keeps a run going for long enough to do something to it."""
    return nk.every(1, lambda moment: time.sleep(seconds))


def assert_same_images(a, b):
    assert {name: [step for step, _ in a[name]] for name in a} == {
        name: [step for step, _ in b[name]] for name in b
    }
    for name in a:
        for (_, first), (_, second) in zip(a[name], b[name], strict=True):
            np.testing.assert_array_equal(first, second, err_msg=name, strict=True)


def stack(shape=(12, 16, 16), spacing=1.0, seed=0):
    """The bytes of a calibrated TIFF of smooth blobs with a little noise, as ZYX or TZYX."""
    rng, file = np.random.default_rng(seed), io.BytesIO()
    field = ndimage.gaussian_filter(rng.normal(size=shape), 2, mode="wrap")
    counts = (127 + 40 * field / field.std() + rng.normal(0, 3, shape)).clip(0, 255)
    metadata = {"axes": "TZYX"[-len(shape) :], "unit": "um", "spacing": spacing}
    tifffile.imwrite(file, counts.astype(np.uint8), imagej=True, metadata=metadata)
    return file.getvalue()


def volume_run(images=None, **arguments):
    """A run on volumes of unequal depths and voxels, with one held out."""
    images = images or nk.get_images([stack(), stack((3, 12, 12), 2.0, seed=1)], "auto")
    data = nk.Crops(images, (6, 6, 6), 4, noise=0.05, steps_per_epoch=5)
    layers = nk.UNet([4, 6], 1, batch_norm=True, strides=[(1, 2, 2)])
    arguments = {"validation": nk.get_images(stack(seed=2), "auto"), **arguments}
    return nk.Run(layers, data, nk.Adam(2e-3), **arguments)

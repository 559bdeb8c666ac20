"""The runs in tests/files, as they were made by the release that wrote each format."""

from pathlib import Path

import numpy as np

import nbkit as nk
from tests.support import modules

COUNTS = np.random.RandomState(0).randint(100, 4000, (3, 12, 12)).astype(np.uint16)
"""RandomState's numbers are the same in every version of NumPy."""


def masks_data():
    """Format 1 read these masks as 0 and 1/255."""
    masks = nk.get_images(list((COUNTS > 2000).astype(np.uint8)), "L")
    return nk.Crops(nk.get_images(list(COUNTS), "L"), 8, 4, targets=masks, normalize=True)


def masks_run(**options):
    return nk.Run(nk.Conv(1, 1), masks_data(), nk.Adam(0.2), loss="bce", **options)


def no_data():
    """Format 1 trained on the -9999 here, and let it set the scale."""
    heights = np.where(COUNTS > 3900, -9999, COUNTS.astype(np.int16))
    return nk.Crops(nk.get_images(list(heights), "L"), 8, 4, normalize=True)


def no_data_run(**options):
    return nk.Run(nk.Conv(1, 3), no_data(), nk.Adam(0.01), **options)


def stains_data():
    images = nk.get_images([COUNTS], "auto", axes="CYX")
    options = {"noise": (0, 0.2), "noise_power": 2, "sampling": "uniform"}
    return nk.Crops(images, 8, 4, normalize="percentile", **options)


def stains_run():
    model = nk.Autoencoder(nk.Encoder([2], 2, blocks=1), nk.Decoder([2], 3), residual=True)
    return nk.Run(model, stains_data(), nk.Adam(0.01))


def module_run():
    model = modules.Tied()
    model.down = nk.Conv(5, 2, stride=2, padding=0, bias=False)
    loss = {"ssim": 1, quartic: 2}
    return nk.Run(nk.Sequential(modules.VAE(1), model), stains_data(), nk.Adam(0.01), loss=loss)


def steered_run():
    data = nk.Crops(nk.get_images(list(COUNTS), "L"), 8, 4, noise=0.1)
    run = nk.Run(nk.Conv(1, 3), data, nk.Adam(0.01), loss={"mse": 1, "l1": 0}, ema=0.5)
    run.step(3)
    run.set_loss(l1=0.5)
    run.exclude([0, 1])
    run.step(3)
    run.set_data(noise=(0, 0.2), augment=False, batch_size=3)
    run.include(0)
    run.step(4)
    return run


def scribbles_data():
    masks = nk.get_images(list(np.uint8([0, 0, 0, 5, 9])[COUNTS // 900]), "labels")
    options = {"ignore": 0, "classes": [5, 9], "sampling": "labels", "normalize": True}
    return nk.Crops(nk.get_images(list(COUNTS), "L"), 4, 4, targets=masks, **options)


def scribbles_run():
    return nk.Run(nk.Conv(2, 1), scribbles_data(), nk.Adam(0.1), loss="cross_entropy")


def volumes_data():
    """The stack has cubic voxels, so that any axes are swapped. The thin one is mirrored."""
    stack = (Path(__file__).parents[1] / "files/cubic-voxels.tif").read_bytes()
    images = nk.get_images([stack, COUNTS[:2]], "auto", axes="ZYX")
    masks = nk.get_images([np.uint8(image > 2000 / 65535) for image in images], "labels")
    pairs = images.with_targets(masks).with_unlabelled([0, 5])
    return nk.Crops(pairs, (4, 4, 4), 4, classes=[0, 1], sampling="labels", normalize="per-image")


def volumes_run():
    model = nk.UNet([2, 2], 2, strides=[(1, 2, 2)], kernels=[(1, 3, 3), 3])
    return nk.Run(model, volumes_data(), nk.Adam(0.05), loss="cross_entropy")


def self_supervised_data():
    return nk.Crops(nk.get_images(list(COUNTS), "L"), 4, 4, self_supervised=True, normalize=True)


def self_supervised_run():
    model = nk.CycleSpinning(nk.Conv(1, 3), keep_brightness=True)
    return nk.Run(model, self_supervised_data(), nk.Adam(0.01), loss="huber")


def bfloat16_run():
    model = nk.Residual(nk.Conv(4, 1), nk.Attention(2), nk.Conv(3, 1))
    return nk.Run(model, stains_data(), nk.Adam(0.01), precision="bf16", device="reference")


def logging_run():
    def log(moment):
        moment.log_image("counts", COUNTS[moment.step - 1])
        moment.log_image("masks/all", np.uint8(COUNTS > 2000)[..., None])

    return nk.Run(nk.Conv(1, 1), no_data(), nk.Adam(0.01), callbacks=[nk.every(1, log)])


def quartic(output, target):
    return ((output - target) ** 4).mean()

"""The networks and batches that the benchmarks time."""

from collections.abc import Callable
from typing import NamedTuple

import nbkit as nk


class Workload(NamedTuple):
    model: Callable[[], nk.Layer]
    batch: int
    side: int
    mode: str = "RGB"
    scale: int = 1
    noise: float = 0.0
    adam: bool = False

    def data(self) -> nk.Crops:
        return nk.Crops(
            nk.sample_images(self.mode), self.side, self.batch, scale=self.scale, noise=self.noise
        )


def autoencoder() -> nk.Layer:
    return nk.Autoencoder(nk.Encoder([32, 64, 128], 16), nk.Decoder([128, 64, 32], 3))


def espcn() -> nk.Layer:
    return nk.Sequential(
        nk.Conv(64, 5), nk.ReLU(), nk.Conv(32, 3), nk.ReLU(), nk.Conv(9, 3), nk.PixelShuffle(3)
    )


def u_net() -> nk.Layer:
    halves = nk.Encoder([32, 64], 64, batch_norm=True), nk.Decoder([64, 32], 3, batch_norm=True)
    return nk.Autoencoder(*halves, skips=True)


WORKLOADS = {
    "small": Workload(autoencoder, 16, 32),
    "large": Workload(autoencoder, 32, 64),
    "espcn": Workload(espcn, 16, 24, "L", 3),
    "unet": Workload(u_net, 16, 64, noise=0.1, adam=True),
}

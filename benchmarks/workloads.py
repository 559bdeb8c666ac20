"""The networks and batches that the benchmarks time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import nbkit as nk
import nbkit.functional as F

RATE, MOMENTUM = 0.01, 0.9
ADAM = {"lr": 1e-3, "eps": 1e-5}


class Workload(NamedTuple):
    model: Callable[[], nk.Layer]
    batch: int
    side: int
    mode: str = "RGB"
    scale: int = 1
    noise: float = 0.0
    optimizer: str = "SGD"

    def data(self) -> nk.Crops:
        return nk.Crops(
            nk.sample_images(self.mode), self.side, self.batch, scale=self.scale, noise=self.noise
        )

    def run(self, device: Any = "cpu") -> nk.Run:
        optimizer = nk.SGD(RATE, MOMENTUM)
        if self.optimizer != "SGD":
            optimizer = getattr(nk, self.optimizer)(ADAM["lr"], eps=ADAM["eps"])
        return nk.Run(self.model(), self.data(), optimizer, device=device)


def autoencoder() -> nk.Layer:
    return nk.Autoencoder(nk.Encoder([32, 64, 128], 16), nk.Decoder([128, 64, 32], 3))


def espcn() -> nk.Layer:
    return nk.Sequential(
        nk.Conv(64, 5), nk.ReLU(), nk.Conv(32, 3), nk.ReLU(), nk.Conv(9, 3), nk.PixelShuffle(3)
    )


def u_net() -> nk.Layer:
    halves = nk.Encoder([32, 64], 64, batch_norm=True), nk.Decoder([64, 32], 3, batch_norm=True)
    return nk.Autoencoder(*halves, skips=True)


def denoiser(width: int = 64, channels: int = 1) -> nk.Layer:
    blocks = (nk.Residual(nk.Conv(width, 3), nk.ReLU(), nk.Conv(width, 3)) for _ in range(4))
    first, last = nk.Conv(width, 4, 2, 1), nk.Conv(4 * channels, 3)
    return nk.Residual(first, nk.ReLU(), *blocks, last, nk.PixelShuffle(2))


class VAE(nk.Module):
    def __init__(self, latent: int = 8) -> None:
        super().__init__()
        self.encoder = nk.Encoder([32, 64], 2 * latent)
        self.decoder = nk.Decoder([64, 32], 3)

    def forward(self, x: F.Tensor) -> F.Tensor:
        mean, log_var = F.chunk(self.encoder(x), 2)
        self.add_loss("kl", F.mean(mean**2 + F.exp(log_var) - log_var - 1) / 2, weight=1e-3)
        noise = F.exp(log_var / 2) * F.randn_like(mean) if self.training else 0
        return self.decoder(mean + noise)


class GatedBlock(nk.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.widen = nk.LayerNorm(), nk.Conv(2 * width, 1)
        self.depthwise, self.mix = nk.Conv(2 * width, 3, groups=2 * width), nk.Conv(width, 1)

    def forward(self, x: F.Tensor) -> F.Tensor:
        a, b = F.chunk(self.depthwise(self.widen(self.norm(x))), 2)
        return x + self.mix(a * b)


class Gated(nk.Sequential):
    def __init__(self) -> None:
        super().__init__(nk.Conv(32, 3), *(GatedBlock(32) for _ in range(4)), nk.Conv(3, 3))


WORKLOADS = {
    "small": Workload(autoencoder, 16, 32),
    "large": Workload(autoencoder, 32, 64),
    "espcn": Workload(espcn, 16, 24, "L", 3),
    "unet": Workload(u_net, 16, 64, noise=0.1, optimizer="Adam"),
    "denoiser": Workload(denoiser, 16, 64, "L", noise=0.1, optimizer="Adam"),
    "vae": Workload(VAE, 16, 32, optimizer="Adam"),
    "gated": Workload(Gated, 8, 64, noise=0.1, optimizer="AdamW"),
}

"""The networks and batches that the benchmarks time."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import nbkit as nk
import nbkit.functional as F

RATE, MOMENTUM = 0.01, 0.9
EPS = 1e-5


class Workload(NamedTuple):
    model: Callable[[], nk.Layer]
    batch: int
    side: int
    mode: str = "RGB"
    scale: int = 1
    noise: float = 0.0
    optimizer: str = "SGD"
    adam_rate: float = 1e-3
    loss: str = "mse"
    """Or "cross_entropy", which learns whether each pixel is bright."""
    depth: int | None = None
    """The slices in a crop, if it is a volume."""

    @property
    def size(self) -> tuple[int, ...]:
        return (*filter(None, [self.depth]), self.side, self.side)

    def data(self) -> nk.Crops:
        images, masks = nk.sample_images(self.mode), None
        arrays, axes = iter(images), None
        if self.depth:  # A stack in which a photo moves by a pixel from slice to slice.
            corner = images[0][: 2 * self.side, : 2 * self.side, 0]
            stacks = [np.stack([np.roll(corner, z, (0, 1)) for z in range(2 * self.depth)])]
            arrays, axes = iter(stacks), "ZYX"
            images = nk.get_images(stacks, self.mode, axes=axes)
        if self.loss == "cross_entropy":
            masks = nk.get_images([np.uint8(array > 0.5) for array in arrays], "labels", axes=axes)
        options = {"targets": masks, "scale": self.scale, "noise": self.noise}
        return nk.Crops(images, self.size, self.batch, **options)

    def run(self, device: Any = "cpu", precision: str = "fp32") -> nk.Run:
        optimizer = nk.SGD(RATE, MOMENTUM)
        if self.optimizer != "SGD":
            optimizer = getattr(nk, self.optimizer)(self.adam_rate, eps=EPS)
        options = {"loss": self.loss, "device": device, "precision": precision}
        return nk.Run(self.model(), self.data(), optimizer, **options)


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


def dncnn() -> nk.Layer:
    middle = [(nk.Conv(64, 3, bias=False), nk.BatchNorm(), nk.ReLU()) for _ in range(15)]
    return nk.Residual(nk.Conv(64, 3), nk.ReLU(), *itertools.chain(*middle), nk.Conv(1, 3))


def edsr(width: int = 256) -> nk.Layer:
    blocks = (nk.Residual(nk.Conv(width, 3), nk.ReLU(), nk.Conv(width, 3)) for _ in range(8))
    enlarging = nk.Conv(4 * width, 3), nk.PixelShuffle(2), nk.Conv(3, 3)
    return nk.Sequential(nk.Conv(width, 3), nk.Residual(*blocks, nk.Conv(width, 3)), *enlarging)


def large_u_net() -> nk.Layer:
    return nk.UNet([64, 128, 256, 512], 2)


def volume_u_net() -> nk.Layer:
    return nk.UNet([32, 64, 128], 2)


class ViT(nk.Module):
    """A vision transformer that redraws each patch."""

    def __init__(self, side: int = 128, patch: int = 8, width: int = 384, heads: int = 6) -> None:
        super().__init__()
        self.embed = nk.Conv(width, patch, patch, 0)
        places = np.random.default_rng(0).normal(0, 0.02, (side // patch, side // patch, width))
        self.places = nk.Parameter(places)
        self.blocks = nk.Sequential([self.block(width, heads) for _ in range(6)])
        self.norm, self.head = nk.LayerNorm(), nk.Dense(3 * patch**2)
        self.shuffle = nk.PixelShuffle(patch)

    @staticmethod
    def block(width: int, heads: int) -> nk.Layer:
        return nk.Sequential(
            nk.Residual(nk.LayerNorm(), nk.Attention(heads)),
            nk.Residual(nk.LayerNorm(), nk.Dense(4 * width), nk.GELU(), nk.Dense(width)),
        )

    def forward(self, x: F.Tensor) -> F.Tensor:
        return self.shuffle(self.head(self.norm(self.blocks(self.embed(x) + self.places))))


SMALL = {
    "small": Workload(autoencoder, 16, 32),
    "large": Workload(autoencoder, 32, 64),
    "espcn": Workload(espcn, 16, 24, "L", 3),
    "unet": Workload(u_net, 16, 64, noise=0.1, optimizer="Adam"),
    "denoiser": Workload(denoiser, 16, 64, "L", noise=0.1, optimizer="Adam"),
    "vae": Workload(VAE, 16, 32, optimizer="Adam"),
    "gated": Workload(Gated, 8, 64, noise=0.1, optimizer="AdamW"),
}
_ADAM: dict[str, Any] = {"optimizer": "Adam", "adam_rate": 1e-4}
LARGE = {
    "dncnn": Workload(dncnn, 128, 40, "L", noise=0.1, **_ADAM),
    "edsr": Workload(edsr, 16, 48, scale=2, **_ADAM),
    "unet-large": Workload(large_u_net, 16, 256, "L", loss="cross_entropy", **_ADAM),
    "vit": Workload(ViT, 64, 128, noise=0.1, **_ADAM),
    "unet-3d": Workload(volume_u_net, 8, 64, "L", loss="cross_entropy", depth=32, **_ADAM),
}
WORKLOADS = SMALL | LARGE
"""With the batches for a GPU."""
ON_CPU = SMALL | {name: each._replace(batch=each.batch // 8) for name, each in LARGE.items()}

"""Models with training steps of their own. Workers import this, so it needs no PyTorch."""

import numpy as np

import nbkit as nk
import nbkit.functional as F

LATENT, CLASSES = 5, 3
KEPT = np.cumprod(1 - np.linspace(1e-3, 0.2, 30))
"""The share of an image's variance that is left at each level of noise."""


def images(count=24, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((count, 8, 8, 1), np.float32), rng.integers(0, CLASSES, count)


class GAN(nk.Module):
    def __init__(self):
        super().__init__()
        self.g = nk.Sequential(
            *(nk.Dense(64), nk.Reshape((4, 4, 4)), nk.BatchNorm(), nk.Tanh()),
            *(nk.ConvTranspose(1, 4, 2, 1), nk.Sigmoid()),
        )
        self.d = nk.Sequential(
            nk.Conv(4, 4, 2, 1, bias=False), nk.BatchNorm(), nk.Tanh(), nk.Flatten(), nk.Dense(1)
        )


def critic(model, batch):
    real = batch[0]
    with F.no_grad():
        fake = model.g(F.randn(len(real), LATENT))
    return {
        "real": F.binary_cross_entropy_with_logits(model.d(real), 1),
        "fake": F.binary_cross_entropy_with_logits(model.d(fake), 0),
    }


def generator(model, batch):
    fake = model.g(F.randn(len(batch[0]), LATENT))
    return F.binary_cross_entropy_with_logits(model.d(fake), 1)


def two_optimizers():
    return nk.MultiOptimizer({"g": nk.SGD(0.05, 0.5), "d": nk.Adam(2e-3)})


def gan_data(batch_size=6):
    return nk.Arrays(images()[0], batch_size=batch_size)


def gan_run(batch_size=6, **options):
    options = {"training_step": {"d": critic, "g": generator}} | options
    return nk.Run(GAN(), gan_data(batch_size), two_optimizers(), **options)


class Diffusion(nk.Module):
    def __init__(self):
        super().__init__()
        self.level, self.label = nk.Embedding(len(KEPT), 4), nk.Embedding(CLASSES, 4)
        self.first, self.norm, self.last = nk.Conv(4, 3), nk.GroupNorm(2), nk.Conv(1, 3)

    def forward(self, x, level, label):
        shift = self.level(level) + self.label(label)
        return self.last(F.silu(self.norm(self.first(x) + shift[:, None, None])))


def denoising(model, batch):
    clean = batch["image"]
    level, noise = F.randint(0, len(KEPT), (len(clean),)), F.randn_like(clean)
    kept = F.as_tensor(KEPT)[level].reshape((-1, 1, 1, 1))
    noisy = F.sqrt(kept) * clean + F.sqrt(1 - kept) * noise
    return F.mse_loss(model(noisy, level, label=batch["label"]), noise)


def diffusion_data(batch_size=6, seed=0):
    pictures, labels = images(seed=seed)
    return nk.Arrays({"image": pictures, "label": labels}, batch_size=batch_size)


def diffusion_run(batch_size=6, **options):
    options = {"training_step": denoising} | options
    return nk.Run(Diffusion(), diffusion_data(batch_size), nk.Adam(3e-3), **options)


RUNS = {"gan": gan_run, "diffusion": diffusion_run}
TYPES = GAN, critic, generator, Diffusion, denoising

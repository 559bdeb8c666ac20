"""Models as a researcher writes them, each with only a forward pass."""

import numpy as np

import nbkit as nk
import nbkit.functional as F


class VAE(nk.Module):
    def __init__(self, latent=3):
        super().__init__()
        self.encoder, self.decoder = nk.Encoder([6], 2 * latent), nk.Decoder([6], 3)

    def encode(self, x):
        return F.chunk(self.encoder(x), 2)

    def decode(self, code):
        return self.decoder(code)

    def forward(self, x):
        mean, log_var = self.encode(x)
        self.add_loss("kl", F.mean(mean**2 + F.exp(log_var) - log_var - 1) / 2, weight=0.01)
        noise = F.exp(log_var / 2) * F.randn_like(mean) if self.training else 0
        return self.decode(mean + noise)


class Quantized(nk.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nk.Encoder([6], 4), nk.Decoder([6], 3)
        self.codes = nk.Parameter(np.random.default_rng(0).normal(0, 0.1, (9, 4)))

    def forward(self, x):
        z = self.encoder(x)
        nearest = F.embedding(F.argmin(F.sum((z[..., None, :] - self.codes) ** 2, -1)), self.codes)
        self.add_loss("codebook", F.mean((nearest - F.detach(z)) ** 2))
        self.add_loss("commitment", F.mean((z - F.detach(nearest)) ** 2), 0.25)
        return self.decoder(z + F.detach(nearest - z))


class Tied(nk.Module):
    """One weight for both directions, a layer that is called twice, and one held twice."""

    def __init__(self):
        super().__init__()
        self.down, self.mix = nk.Conv(5, 2, stride=2, padding=0), nk.Conv(5, 3)
        self.again = {"mix": self.mix}
        self.gains = [nk.Parameter(np.ones(3)), nk.Parameter(0.5)]

    def forward(self, x):
        code = self.again["mix"](F.tanh(self.mix(self.down(x))))
        return F.conv_transpose2d(code, self.down.weight, stride=2) * self.gains[0] + self.gains[1]


class TwoDecoders(nk.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nk.Encoder([6], 4, batch_norm=True)
        self.colour, self.grey = nk.Decoder([6], 3), nk.Decoder([5], 1)

    def forward(self, x):
        code = self.encoder(x)
        return self.colour(code), self.grey(code)


def both_outputs(output, target):
    colour, grey = output
    return F.mean((colour - target) ** 2) + F.mean(F.abs(grey - F.mean(target, -1, True)))


class AcrossSamples(nk.Module):
    """Lets each sample depend on the others, in every way that there is."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nk.Conv(4, 3), nk.GroupNorm(2), nk.Conv(3, 1)

    def forward(self, x):
        h = self.norm(self.first(x))
        flat = F.mean(h, (1, 2))
        self.add_loss("contrast", -F.mean(F.log_softmax(flat @ flat.T)[0]), 0.1)
        mixed = F.cat([h[1:], h[:1]], 0) * F.rand_like(h[:, :1, :1]) + F.amax(h, 0) / 4
        return self.last(mixed - F.mean(mixed**2) ** 0.5 + F.rand_like(h[0]) / 9)


def u_net():
    return nk.UNet([4, 6], 3, batch_norm=True)


RECIPES = {
    "vae": (VAE, {"l1": 1, "ssim": 0.1}),
    "quantized": (Quantized, "mse"),
    "tied": (Tied, "mse"),
    "two decoders": (TwoDecoders, both_outputs),
    "across samples": (AcrossSamples, "mse"),
    "u-net": (u_net, "mse"),
}
TYPES = [VAE, Quantized, Tied, TwoDecoders, AcrossSamples, both_outputs]


def run(name, data, optimizer=None, **options):
    model, loss = RECIPES[name]
    return nk.Run(model(), data, optimizer or nk.Adam(3e-3), loss=loss, **options)

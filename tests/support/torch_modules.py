"""PyTorch modules, losses and datasets, as their users write them."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as TF
from torch.utils.data import Dataset

from tests.support import small


def seeded(make, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return make()


class Denoiser(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 6, 4, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
        )
        self.dropout = nn.Dropout(dropout)
        self.decoder = nn.ConvTranspose2d(6, 3, 4, 2, 1)

    def encode(self, x):
        return self.encoder(x)

    def decode(self, code):
        return self.decoder(code)

    def forward(self, x):
        return self.decode(self.dropout(self.encode(x)))


class Awkward(nn.Module):
    """Has fixed, unused and shared parameters, buffers of several types, and two outputs."""

    def __init__(self):
        super().__init__()
        self.fixed = nn.Conv2d(3, 4, 3, padding=1).requires_grad_(False)
        self.mix, self.unused = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(2, 2)
        self.again, self.last = self.mix, nn.Conv2d(4, 3, 1)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("large", torch.tensor([2**40 + 1]))
        self.register_buffer("flags", torch.tensor([True, False]))

    def forward(self, x):
        code = self.again(torch.tanh(self.mix(self.fixed(x))))
        if self.training:
            self.level = 0.9 * self.level + 0.1 * code.detach().mean()
        return self.last(code - self.level) * self.gain, code.view(len(x), -1)


def with_sparsity(output, target):
    return {"error": TF.l1_loss(output[0], target), "sparsity": 0.1 * output[1].abs().mean()}


class Pictures(Dataset):
    """Noisy and clean pictures, with numbers from every generator that a transform might use."""

    def __init__(self, count=10, broken=None):
        self.images = torch.tensor(np.array(small.pictures(count, 8, 8))).movedim(-1, 1) / 255
        self.rng, self.broken = np.random.default_rng(), broken

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("the file is truncated")
        y = self.images[index].flip(2) if random.random() < 0.5 else self.images[index]
        shift = 0.02 * np.random.randn() + 0.02 * self.rng.standard_normal()
        return y + 0.05 * torch.randn_like(y) + shift, y


def stored_dataset():
    """That of the runs in tests/files. It draws its noise from NumPy's frozen legacy generator."""

    class Noisy(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            clean = np.random.RandomState(index).rand(3, 8, 8)
            return clean + 0.1 * np.random.randn(3, 8, 8), clean

    return Noisy()

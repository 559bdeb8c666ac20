"""The same model in PyTorch, the oracle of the tests and the peer of the benchmarks."""

import math
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

import nbkit as nk


class ChannelsLastLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Trimmed(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[..., *map(slice, x.shape[2:])]


class Added(nn.Sequential):
    def forward(self, x):
        y = x
        for name, module in self.named_children():
            y = y if name == "shortcut" else module(y)
        return y + getattr(self, "shortcut", nn.Identity())(x)


class WithInput:
    def forward(self, x):
        return x + super().forward(x)


class Joined(nn.Sequential):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Reshaped(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape[-1], *shape[:-1]

    def forward(self, x):
        return x.reshape(-1, *self.shape)


class UNet(nn.Sequential):
    def forward(self, x):
        y, skips = x, []
        for index, module in enumerate(self.encoder):
            skips += [y] if index and isinstance(module, nn.Conv2d | nn.Conv3d | Joined) else []
            y = module(y)
        for module in self.decoder:
            if isinstance(module, nn.ConvTranspose2d | nn.ConvTranspose3d):
                skip = skips.pop()
                y = torch.cat([y[..., *map(slice, skip.shape[2:])], skip], 1)
            y = module(y)
        return y[..., *map(slice, x.shape[2:])]


class PooledUNet(nn.Module):
    def forward(self, x):
        sides, strides = x.shape[2:], [enlarge.stride for enlarge in self.enlarge[::-1]]
        extra = [-side % math.prod(each) for side, *each in zip(sides, *strides, strict=True)]
        x = nn.functional.pad(x, [n for more in extra[::-1] for n in (0, more)], "replicate")
        pool, skips = getattr(nn.functional, f"max_pool{len(sides)}d"), []
        for index, block in enumerate(self.down):
            skips.append(x := block(pool(x, strides[index - 1]) if index else x))
        for enlarge, block, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([enlarge(x), skip], 1))
        return self.head(x)[..., *map(slice, sides)]


class Shuffled(nn.Module):
    """A pixel shuffle with a factor for each axis, one offset within a cell at a time."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def forward(self, x):
        cell, sides = math.prod(self.factors), np.multiply(x.shape[2:], self.factors)
        y = x.new_empty(len(x), x.shape[1] // cell, *sides)
        for index, offsets in enumerate(np.ndindex(self.factors)):
            y[..., *map(slice, offsets, sides, self.factors)] = x[:, index::cell]
        return y


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Attending(nn.Module):
    """Runs the four layers' weights through PyTorch's own multi-head attention."""

    def forward(self, x):
        tokens, parts = x.flatten(2).permute(2, 0, 1), (self.query, self.key, self.value)
        weight, bias = (torch.cat([getattr(p, name) for p in parts]) for name in ("weight", "bias"))
        y, _ = nn.functional.multi_head_attention_forward(
            *(tokens, tokens, tokens, x.shape[1], self.heads, weight, bias, None, None, False, 0.0),
            *(self.output.weight, self.output.bias),
        )
        return y.permute(1, 2, 0).reshape(x.shape)


def _module(layer):
    channels, rank = layer.input_shape[-1], len(layer.input_shape) - 1

    def of_rank(name):
        return getattr(nn, f"{name}{max(rank, 1)}d")

    match layer:
        case nk.Attention():
            module = Attending()
            module.heads = layer.heads
            for name in "query", "key", "value", "output":
                setattr(module, name, _module(getattr(layer, name)))
            return module
        case nk.UNet():
            module = PooledUNet()
            for name in "down", "enlarge", "up":
                setattr(module, name, nn.ModuleList(map(_module, getattr(layer, name))))
            module.head = _module(layer.head)
            return module
        case nk.MaxPool() | nk.AvgPool():
            return of_rank(type(layer).__name__)(layer.kernel, layer.stride, layer.padding)
        case nk.GroupNorm():
            return nn.GroupNorm(layer.groups, channels, layer.eps)
        case nk.LayerNorm():
            return ChannelNorm(channels, layer.eps)
        case nk.Autoencoder():
            parts = OrderedDict(encoder=_module(layer.encoder), decoder=_module(layer.decoder))
            kind = UNet if layer.skips else Trimmed
            return (type("Corrected", (WithInput, kind), {}) if layer.residual else kind)(parts)
        case nk.Residual():
            module = Added(*map(_module, layer))
            if layer.shortcut is not None:
                module.shortcut = _module(layer.shortcut)
            return module
        case nk.Parallel():
            return Joined(*map(_module, layer))
        case nk.Reshape():
            return Reshaped(layer.shape)
        case nk.Upsample():
            mode = "trilinear" if rank == 3 and layer.mode != "nearest" else layer.mode
            return nn.Upsample(scale_factor=layer.factor, mode=mode)
        case nk.BatchNorm():
            return of_rank("BatchNorm")(channels, layer.eps, layer.momentum)
        case nk.Sequential():
            return nn.Sequential(*map(_module, layer))
        case nk.Conv():
            same = (np.multiply(layer.dilation, np.subtract(layer.kernel, 1)) // 2).tolist()
            padding = same if layer.padding == "same" else layer.padding
            sliding = layer.kernel, layer.stride, padding, layer.dilation
            options = layer.groups, layer.bias, layer.padding_mode
            return of_rank("Conv")(channels, layer.out_channels, *sliding, *options)
        case nk.ConvTranspose():
            return of_rank("ConvTranspose")(
                channels, layer.out_channels, layer.kernel, layer.stride, layer.padding
            )
        case nk.Dense():
            return ChannelsLastLinear(channels, layer.units)
        case nk.LeakyReLU():
            return nn.LeakyReLU(layer.slope)
        case nk.PixelShuffle() if rank == 2 and isinstance(layer.factor, int):
            return nn.PixelShuffle(layer.factor)
        case nk.PixelShuffle():
            return Shuffled(tuple(np.broadcast_to(layer.factor, rank).tolist()))
        case nk.GlobalAvgPool():
            return nn.Sequential(of_rank("AdaptiveAvgPool")(1), nn.Flatten())
    return getattr(nn, type(layer).__name__)()


def twin(model, dtype=torch.float64):
    """Loading is strict, so this also checks the keys and layouts of `state_dict`."""
    module = _module(model)
    module.load_state_dict({k: torch.from_numpy(v) for k, v in model.state_dict().items()})
    return module.to(dtype)


def to_torch(batch, dtype=torch.float64):
    return torch.from_numpy(np.array(batch)).movedim(-1, 1).to(dtype)


def from_torch(batch):
    return batch.detach().movedim(1, -1).cpu().numpy()

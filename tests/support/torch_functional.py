"""`nbkit.functional`, made of PyTorch's functions, so that one expression runs on both."""

import functools

import numpy as np
import torch
from torch.nn import functional

import nbkit.functional as F


def _on_images(function):
    return lambda x, *args, **named: function(x.movedim(-1, 1), *args, **named).movedim(1, -1)


def _on_channels(function):
    return lambda *args, dim=-1, **named: function(*args, dim=dim, **named)


def _reduction(function):
    return lambda x, dim=None, keepdim=False: function(
        x, tuple(range(x.ndim)) if dim is None else dim, keepdim
    )


class TorchFunctional:
    cat, chunk, softmax, log_softmax = (
        staticmethod(_on_channels(getattr(torch, name)))
        for name in ("cat", "chunk", "softmax", "log_softmax")
    )
    sum, mean, amax, amin = (
        staticmethod(_reduction(getattr(torch, name))) for name in ("sum", "mean", "amax", "amin")
    )

    def argmin(self, x, dim=-1, keepdim=False):
        return torch.argmin(x, dim, keepdim)

    def argmax(self, x, dim=-1, keepdim=False):
        return torch.argmax(x, dim, keepdim)

    def pad(self, x, pad, *args, **named):
        is_image = (x.ndim, len(pad)) in ((4, 4), (5, 6))
        return (_on_images(functional.pad) if is_image else functional.pad)(x, pad, *args, **named)

    def __getattr__(self, name):
        if name.endswith(("2d", "3d", "interpolate")):
            return _on_images(getattr(functional, name))
        return getattr(functional, name, None) or getattr(torch, name)


def evaluate(function, arrays, dy=None):
    """As `Bench.function`, in float64. `function` takes the namespace and then the tensors."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    y = function(TorchFunctional(), *leaves).double()
    if dy is None:
        return [y.detach().numpy()]
    if y.requires_grad:
        y.backward(torch.tensor(dy))
    gradients = [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in leaves]
    return [y.detach().numpy(), *gradients]


def compare(bench, function, arrays, rng, least=1e-6):
    """Check an expression's output and gradients on a device."""
    dy = rng.standard_normal(evaluate(function, arrays)[0].shape)
    ours = bench.function(functools.partial(function, F), arrays, dy)
    for actual, expected in zip(ours, evaluate(function, arrays, dy), strict=True):
        bench.close(actual, expected, least)

"""Optimizers that scale each weight's step by the size of its past gradients."""

from __future__ import annotations

import math

from nbkit.backend.ops import Rule, Settings
from nbkit.base.arguments import argument
from nbkit.optim.optimizer import Optimizer, _WithMomentum

_SMALLEST_EPS = 1e-30
"""Below this, eps is zero in float32, and a gradient of zero would give 0 / 0."""


class Adam(_WithMomentum):
    """As `torch.optim.Adam`. `momentum_schedule` acts on `beta1`."""

    learning_rate: float = 1e-3
    beta1: float = argument(default=0.9, at_least=0, below=1)
    beta2: float = argument(default=0.999, at_least=0, below=1)
    eps: float = argument(default=1e-8, at_least=_SMALLEST_EPS)

    _rule = Rule.ADAM
    state_names = ("mean", "square")

    def _settings(self, epoch: float, count: int) -> Settings:
        beta1 = self._scheduled(self.beta1, epoch)
        shared = super()._settings(epoch, count)
        return shared._replace(
            momentum=beta1,
            square_share=1 - self.beta2,
            eps=self.eps,
            mean_correction=1 / (1 - beta1**count),
            root_correction=1 / math.sqrt(1 - self.beta2**count),
        )


class AdamW(Adam):
    """As `torch.optim.AdamW`: each step first multiplies the weights by `1 - rate * wdecay`."""

    wdecay: float = 0.01

    def _settings(self, epoch: float, count: int) -> Settings:
        adam = super()._settings(epoch, count)
        return adam._replace(wdecay=0.0, shrink=1 - adam.rate * self.wdecay)


class RMSProp(_WithMomentum):
    """As `torch.optim.RMSprop`, not centred."""

    learning_rate: float = 1e-2
    alpha: float = argument(default=0.99, at_least=0, below=1)
    eps: float = argument(default=1e-8, at_least=_SMALLEST_EPS)
    momentum_coef: float = argument(default=0.0, at_least=0, below=1)

    _rule = Rule.RMSPROP
    state_names = ("velocity", "square")

    def _settings(self, epoch: float, count: int) -> Settings:
        momentum = self._scheduled(self.momentum_coef, epoch)
        shared = super()._settings(epoch, count)
        return shared._replace(momentum=momentum, square_share=1 - self.alpha, eps=self.eps)


class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    learning_rate: float = 1e-2
    eps: float = argument(default=1e-10, at_least=_SMALLEST_EPS)

    _rule = Rule.ADAGRAD
    state_names = ("total",)

    def _settings(self, epoch: float, count: int) -> Settings:
        return super()._settings(epoch, count)._replace(eps=self.eps)

"""Schedules and optimizers."""

from nbkit.optim.adaptive import Adagrad, Adam, AdamW, RMSProp
from nbkit.optim.momentum import SGD, GradientDescentMomentum
from nbkit.optim.multi import MultiOptimizer, to_optimizer
from nbkit.optim.optimizer import Optimizer
from nbkit.optim.schedules import (
    CosineSchedule,
    DefaultSchedule,
    ExpSchedule,
    OneCycleSchedule,
    PiecewiseSchedule,
    PolySchedule,
    PowerSchedule,
    Schedule,
    StepSchedule,
    WarmupSchedule,
    to_schedule,
)
from nbkit.optim.torch_optimizer import TorchOptimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineSchedule",
    "DefaultSchedule",
    "ExpSchedule",
    "GradientDescentMomentum",
    "MultiOptimizer",
    "OneCycleSchedule",
    "Optimizer",
    "PiecewiseSchedule",
    "PolySchedule",
    "PowerSchedule",
    "RMSProp",
    "Schedule",
    "StepSchedule",
    "TorchOptimizer",
    "WarmupSchedule",
    "to_optimizer",
    "to_schedule",
]

"""Losses as functions, for a training step."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.functional.elementwise import softplus, where
from nbkit.functional.reductions import log_softmax
from nbkit.functional.tensor import Tensor, node, traced
from nbkit.graph.node import Node, ShapeError, composite


def _pair(name: str, output: Any, target: Any) -> tuple[Tensor, Tensor]:
    output, target = Tensor(node(output)), Tensor(node(target))
    if target.shape not in (output.shape, ()):
        raise ShapeError(
            f"{name} got an output of shape {output.shape} and targets of shape {target.shape}. "
            "Give them one shape, as with reshape."
        )
    return output, target


def _reduced(name: str, losses: Tensor, reduction: str, count: Any = None) -> Node:
    if checks.choice(f"{name}: reduction", reduction, ("mean", "sum", "none")) == "mean":
        return node(losses.mean() if count is None else losses.sum() / count)
    return node(losses.sum() if reduction == "sum" else losses)


@traced
def mse_loss(output: Any, target: Any, reduction: str = "mean") -> Any:
    """Return the mean squared error.

    Args:
        output, target: Tensors of one shape. The target may also be one number.
        reduction: "mean", "sum", or "none" for the error of each element.

    Example:
        >>> F.mse_loss([1.0, 3.0], [1.0, 1.0]).tolist()
        2.0
    """
    output, target = _pair("mse_loss", output, target)
    return _reduced("mse_loss", (output - target) ** 2, reduction)


@traced
def l1_loss(output: Any, target: Any, reduction: str = "mean") -> Any:
    """Return the mean absolute error.

    Args:
        output, target: Tensors of one shape. The target may also be one number.
        reduction: "mean", "sum", or "none" for the error of each element.

    Example:
        >>> F.l1_loss([1.0, 3.0], [1.0, 1.0]).tolist()
        1.0
    """
    output, target = _pair("l1_loss", output, target)
    return _reduced("l1_loss", abs(output - target), reduction)


@traced
def binary_cross_entropy_with_logits(logits: Any, target: Any, reduction: str = "mean") -> Any:
    """Return the cross-entropy between the sigmoid of logits and targets from 0 to 1.

    Args:
        logits, target: Tensors of one shape. The target may also be one number.
        reduction: "mean", "sum", or "none" for the loss of each element.

    Example:
        >>> round(float(F.binary_cross_entropy_with_logits([0.0], 1)), 3)
        0.693
    """
    name = "binary_cross_entropy_with_logits"
    logits, target = _pair(name, logits, target)
    loss = _reduced(name, softplus(logits) - logits * target, reduction)
    return composite("cross_entropy", loss, node(logits), node(target), head="sigmoid")


@traced
def cross_entropy(
    logits: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    """Return the cross-entropy between the softmax of logits and the true classes.

    Args:
        logits: A tensor with the classes along its last axis.
        target: Class numbers, without that axis, or probabilities of the logits' shape. A number
            that is no class gives NaN.
        ignore_index: A class number that does not count.
        reduction: "mean", "sum", or "none" for the loss of each sample or pixel.

    Example:
        >>> round(float(F.cross_entropy([[0.0, 0.0]], [1])), 3)
        0.693
    """
    logits, target = Tensor(node(logits)), Tensor(node(target))
    if target.shape == logits.shape:
        losses, count = -where(target, target * log_softmax(logits), 0).sum(-1), None
    elif target.shape in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        numbers = target.reshape(logits.shape[:-1])
        counted = numbers != ignore_index
        chosen = one_hot(numbers, logits.shape[-1]) * counted[..., None]
        losses = -where(chosen, log_softmax(logits), 0).sum(-1) / (chosen.sum(-1) + ~counted)
        count = counted.sum()
    else:
        raise ShapeError(
            f"cross_entropy got logits of shape {logits.shape}, with the classes last, so the "
            f"targets must have the shape {logits.shape[:-1]}, and not {target.shape}."
        )
    loss = _reduced("cross_entropy", losses, reduction, count)
    return composite("cross_entropy", loss, node(logits), node(target), head="softmax")


@traced
def one_hot(classes: Any, num_classes: int) -> Any:
    """Return class numbers as rows of zeros with a one, along a new last axis.

    Args:
        classes: A tensor of whole numbers. One that is no class gives a row of zeros.
        num_classes: The length of a row.

    Example:
        >>> F.one_hot([2, 0], 3).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    count = checks.integer("one_hot: num_classes", num_classes, at_least=1)
    return Tensor(node(classes))[..., None] == np.arange(count)

"""The losses that `loss=` takes by name."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.backend import Shape
from nbkit.functional.blur import gaussian_blur
from nbkit.functional.tensor import Tensor
from nbkit.graph.spatial import is_image
from nbkit.nn.losses import ignoring
from nbkit.nn.losses.loss import Loss, first


class _BuiltIn(Loss):
    """A loss on outputs and targets of one shape."""

    def _name(self) -> str:
        return next(name for name, cls in NAMES.items() if isinstance(self, cls))

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        """Return the loss over the targets that are `counted`. The others are zero."""
        raise NotImplementedError

    def traced_value(self, output: Any, target: Tensor, head: str | None) -> Any:
        return self._of(first(output), target, None, head)

    def traced_value_ignoring(self, output: Any, target: Tensor, head: str | None) -> Any:
        counted = target == target
        return self._of(first(output), F.where(counted, target, 0), counted, head)

    def check_sample_shapes(self, output: Shape, target: Shape) -> None:
        if output == target:
            return
        fix = "The model must enlarge its input by the data's scale: check strides and padding."
        if output[:-1] == target[:-1]:
            fix = f"Give the last layer out_channels={target[-1]}, or change the images' mode."
        raise ValueError(
            f"The model's output has shape {output}, but the targets have {target}. {fix}"
        )


class MSE(_BuiltIn):
    """The mean squared error."""

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        return ignoring.mean((output - target) ** 2, counted)


class L1(_BuiltIn):
    """The mean absolute error."""

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        return ignoring.mean(F.abs(output - target), counted)


class Charbonnier(_BuiltIn):
    """The mean of sqrt(error² + 0.001²): L1 with a smooth bottom."""

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        return ignoring.mean(F.sqrt((output - target) ** 2 + 1e-6), counted)


class Huber(_BuiltIn):
    """Half the squared error up to 1, and a line beyond, as `torch.nn.HuberLoss`.

    For images in 0..1 that is the squared error, which a hot pixel cannot dominate.
    """

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        error = F.abs(output - target)
        return ignoring.mean(F.where(error < 1, error**2 / 2, error - 0.5), counted)


class BinaryCrossEntropy(_BuiltIn):
    """The binary cross-entropy of logits, as `torch.nn.BCEWithLogitsLoss`."""

    def logit_head(self, outputs: int) -> str:
        return "sigmoid"

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        return ignoring.mean(F.softplus(output) - output * target, counted)

    def check_target_values(self, targets: np.ndarray, outputs: int) -> None:
        if (targets < 0).any() or (targets > 1).any():
            raise ValueError(
                f"A loss on masks needs targets from 0 to 1, but they reach from "
                f"{np.nanmin(targets):g} to {np.nanmax(targets):g}. Read black-and-white masks "
                "with mode='L'."
            )


class CrossEntropy(_BuiltIn):
    """The cross-entropy of logits along the channels, as `torch.nn.CrossEntropyLoss`.

    A target is a class number, or a probability for each class.
    """

    def logit_head(self, outputs: int) -> str:
        return "softmax"

    def check_sample_shapes(self, output: Shape, target: Shape) -> None:
        if output[-1] < 2:
            raise ValueError(
                "loss='cross_entropy' needs an output for each class. For one, use 'bce'."
            )
        if len(target) == 1 and output[:-1] == target != (1,):
            raise ValueError(
                f"The model's output has shape {output}, but the targets are vectors of {target}. "
                "For a class at each place of a sequence, pass the token ids in a tuple and both "
                "as int64: nk.Arrays((ids,), y)."
            )
        super().check_sample_shapes(
            output, (*target[:-1], output[-1]) if target[-1] == 1 else target
        )

    def check_target_values(self, targets: np.ndarray, outputs: int) -> None:
        wrong = targets[(targets % 1 > 0) | (targets < 0) | (targets >= outputs)]
        if targets.shape[-1] == 1 and wrong.size:
            raise ValueError(
                f"With {outputs} outputs targets must be class numbers from 0 to {outputs - 1}, "
                f"but one is {wrong[0]:g}. Read masks with mode='labels', and give arrays as int. "
                "If it means unlabelled, pass it to Crops as ignore=, or make it NaN."
            )

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        counted = None if counted is None else ignoring.whole_pixels(counted)
        shares = _by_class(target, output)  # A class that is ruled out has a logit of -inf.
        likelihoods = shares * F.where(shares, F.log_softmax(output), 0)
        return ignoring.mean(likelihoods, counted) * -output.shape[-1]


def _by_class(target: Tensor, logits: Tensor) -> Tensor:
    """Return targets with a channel for each class, also if they are class numbers."""
    return target if target.shape == logits.shape else target == np.arange(logits.shape[-1])


class Dice(_BuiltIn):
    """One less the soft Dice coefficient of logits: over the whole batch, as a mean over classes.

    One output, or any number beside "bce", goes through a sigmoid, and several through a softmax.
    """

    def logit_head(self, outputs: int) -> str:
        return "softmax" if outputs > 1 else "sigmoid"

    def check_sample_shapes(self, output: Shape, target: Shape) -> None:
        super().check_sample_shapes(
            output, (*target[:-1], output[-1]) if target[-1] == 1 else target
        )

    def check_target_values(self, targets: np.ndarray, outputs: int) -> None:
        like = BinaryCrossEntropy if targets.shape[-1] == outputs else CrossEntropy
        like().check_target_values(targets, outputs)

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        found = F.softmax(output) if head == "softmax" else F.sigmoid(output)
        true, pixels = _by_class(target, output), range(len(output.shape) - 1)
        if counted is not None:
            counted = ignoring.whole_pixels(counted) if head == "softmax" else counted
            found, true = found * counted, true * counted
        overlap, both = F.sum(found * true, pixels), F.sum(found + true, pixels)
        return 1 - F.mean((2 * overlap + 1e-5) / (both + 1e-5))


class SSIM(_BuiltIn):
    """One less Wang et al.'s structural similarity, for images in 0..1.

    Its Gaussian window of 11 pixels, with a deviation of 1.5, is cut to fit smaller images. In a
    volume it spans as many slices too, if there are enough. It leaves out ignored pixels, and
    counts only where its centre does.
    """

    def check_sample_shapes(self, output: Shape, target: Shape) -> None:
        super().check_sample_shapes(output, target)
        if not is_image(output) or min(output[-3:-1]) < 3:
            raise ValueError(f"loss='ssim' needs images of at least 3×3 pixels, not {output}.")

    def _of(self, output: Tensor, target: Tensor, counted: Tensor | None, head: str | None) -> Any:
        *depth, height, width = sides = output.shape[1:-1]
        reach = [min(5, (side - 1) // 2) for side in (*depth, *[min(height, width)] * 2)]
        blur = functools.partial(gaussian_blur, deviation=1.5, reach=reach)
        x = output if counted is None else output * counted
        means = list(map(blur, (x, target, x**2 + target**2, x * target)))
        if counted is not None:
            weights = F.maximum(blur(counted), 1e-3)
            means = [mean / weights for mean in means]
            counted = counted[:, *map(slice, reach, np.subtract(sides, reach).tolist())]
        a, b, squares, products = means
        brightness = (2 * a * b + 0.01**2) / (a**2 + b**2 + 0.01**2)
        structure = (2 * (products - a * b) + 0.03**2) / (squares - (a**2 + b**2) + 0.03**2)
        if counted is None:
            return 1 - F.mean(brightness * structure)
        return ignoring.mean(1 - brightness * structure, counted)


NAMES: dict[str, type[Loss]] = {
    "mse": MSE,
    "l1": L1,
    "charbonnier": Charbonnier,
    "huber": Huber,
    "bce": BinaryCrossEntropy,
    "cross_entropy": CrossEntropy,
    "dice": Dice,
    "ssim": SSIM,
}

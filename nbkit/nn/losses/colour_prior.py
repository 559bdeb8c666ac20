"""A loss on the unlabelled pixels, for training from a few strokes."""

from __future__ import annotations

from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.backend import Shape
from nbkit.functional.blur import gaussian_blur
from nbkit.functional.tensor import Tensor
from nbkit.graph.spatial import is_image
from nbkit.nn.losses import ignoring
from nbkit.nn.losses.loss import Loss, first

COLOURS, SPREAD = 32, 0.2
"""So many pixels of a batch stand for its colours, each within this share of their variance."""
BY_COLOUR = 0.6
"""The rest of a pixel's prior is the mean prediction for the whole batch."""
SMOOTHING = 0.04
"""The share that all classes get alike. Without it, the logits grow without bound while only one
class is painted, and a second is learnt late or never."""


class ColourPrior(Loss):
    """Draws each unlabelled pixel towards the classes that pixels of its colour have.

    Strokes avoid the edges of things, so a network that learns only from them puts its boundaries
    anywhere in between. This term moves them to where the brightness or the colour changes, and
    keeps the network unsure of what it has not been shown. A colour's classes come half from the
    batch's labels and half from its predictions. The term is the cross-entropy with those, summed
    over the pixels whose target is NaN and divided by the number of all. So it is zero for complete
    masks. Use it beside "cross_entropy", with a model of nbkit's own layers.

    Example:
        >>> data = nk.Crops(images, 16, 4, classes=[0, 1])
        >>> loss = {"cross_entropy": 1, nk.ColourPrior(): 2}
        >>> run = nk.Run(nk.UNet([8, 16], 2), data, nk.Adam(), loss=loss)
    """

    def _name(self) -> str:
        return "colour_prior"

    def logit_head(self, outputs: int) -> str:
        return "softmax"

    def check_sample_shapes(self, output: Shape, target: Shape) -> None:
        if not is_image(output) or (*output[:-1], 1) != target:
            raise ValueError(
                "ColourPrior needs a class for each pixel of an image, but the output has the "
                f"shape {output} and the targets {target}."
            )

    def traced_value(self, output: Any, target: Tensor, head: str | None) -> Any:
        raise TypeError(
            "ColourPrior compares the pixels of a run's inputs, so it works only as the loss= of a "
            "model of nbkit's own layers with one input. For a PyTorch module, use nk.from_torch."
        )

    def traced_term(
        self, inputs: Tensor | None, output: Any, target: Tensor, head: str | None, may_ignore: bool
    ) -> Any:
        logits = first(output)
        if inputs is None or inputs.shape[:-1] != logits.shape[:-1]:
            return self.traced_value(output, target, head)
        found = F.detach(F.softmax(logits)).reshape(-1, logits.shape[-1])
        kinds = _kinds(inputs)
        true = (target == np.arange(logits.shape[-1])).reshape(found.shape)
        # By the predictions alone, a class with few labels would shrink to just those.
        votes = found + true * (found.shape[0] / F.maximum(F.sum(true), 1))
        sums = F.matmul(F.permute(kinds, (1, 0)), votes) + 1e-3
        by_colour = F.matmul(kinds, sums / F.sum(sums, 1, keepdim=True))
        prior = BY_COLOUR * by_colour + (1 - BY_COLOUR) * F.mean(found, 0, keepdim=True)
        prior = (1 - SMOOTHING) * prior + SMOOTHING / logits.shape[-1]
        likelihoods = prior.reshape(logits.shape) * F.log_softmax(logits)
        is_labelled = ignoring.whole_pixels(target == target)
        return F.mean(F.where(is_labelled, 0, likelihoods)) * -logits.shape[-1]


def _kinds(images: Tensor) -> Tensor:
    """Return how much each pixel of a batch is of each of its `COLOURS`, as (pixels, colours)."""
    reach, channels = (0, 2, 2)[5 - len(images.shape) :], images.shape[-1]
    centred = images - F.mean(images, range(len(images.shape) - 1), keepdim=True)
    pixels = gaussian_blur(centred, 1, reach, reach).reshape(-1, channels)
    pixels = pixels / F.sqrt(F.mean(pixels**2, 0, keepdim=True) * channels * SPREAD + 1e-12)
    stride = pixels.shape[0] // COLOURS | 1  # Odd, so that they do not lie in one column.
    colours = F.permute(pixels[stride // 2 :: stride], (1, 0))
    return F.softmax(2 * F.matmul(pixels, colours) - F.sum(colours**2, 0, keepdim=True))

"""What training makes small."""

from nbkit.nn.losses.colour_prior import ColourPrior
from nbkit.nn.losses.function import FunctionLoss
from nbkit.nn.losses.loss import Loss, term_names
from nbkit.nn.losses.named import NAMES, SSIM
from nbkit.nn.losses.weighted_sum import WeightedSum, to_loss

__all__ = [
    "NAMES",
    "SSIM",
    "ColourPrior",
    "FunctionLoss",
    "Loss",
    "WeightedSum",
    "term_names",
    "to_loss",
]

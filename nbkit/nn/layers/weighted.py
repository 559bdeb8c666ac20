"""What layers with a weight have in common."""

from __future__ import annotations

from typing import Any

from nbkit.graph.node import ShapeError
from nbkit.graph.spatial import is_image, to_channels_last
from nbkit.nn.module import Module
from nbkit.nn.parameter import Parameter


class Weighted(Module):
    """A layer whose weight fits one number of input channels."""

    @property
    def weight(self) -> Parameter:
        """The weight. As a tensor it has PyTorch's layout, so functions can share it."""
        return self._parameter("weight")

    def _parameter(self, name: str) -> Parameter:
        if name not in self.params:
            raise RuntimeError(
                f"{self!r} has no {name} yet: it gets one when forward first calls it. Use the "
                f"{name} after that call, or make an nk.Parameter for both uses. To set starting "
                "values, build the layer first, as in nk.Conv(3, 1).build((8, 8, 32))."
            )
        return self.params[name]

    def _check_channels(self, x: Any) -> None:
        shape = x.shape[1:]
        if self.input_shape is not None and shape[-1:] != self.input_shape[-1:]:
            is_first = is_image(shape) and shape[0] == self.input_shape[-1]
            fix = (
                f": move them there with batch.transpose{to_channels_last(len(x.shape))}" * is_first
            )
            raise ShapeError(
                f"{self!r} was built for {self.input_shape[-1]} input channels, but gets "
                f"{x.shape[-1]} (shape {shape}). Channels come last{fix}."
            )

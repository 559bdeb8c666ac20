"""Sums of tensors over the ranks, at places that only PyTorch code knows.

A rank that skips a step cannot tell which sums are left in it. So each sum starts with an exchange
of one fixed size, in which a rank may say that it stops. All others then leave the step at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbkit.backend import Device
from nbkit.backend.buffer import aligned
from nbkit.run.engine.parallel.process_group import ProcessGroup

_STOPS, _FAILURES, _SIZES = 0, 1, 2
"""Places in the first exchange. Each rank's size is followed by the values of a small sum."""
_SMALL = 2048


class StepSkipped(BaseException):
    """Another rank has left the step. It is no `Exception`, which a user's code might catch."""


class TensorSums:
    """Every rank must ask for sums of the same sizes, in the same order."""

    def __init__(self, ranks: ProcessGroup, device: Device) -> None:
        self.ranks, self._device = ranks, device
        self._staged: dict[int, tuple[torch.Tensor, Callable[[], None]]] = {}
        self._head = _SIZES + ranks.size
        self.is_alone = False
        """While this is set, the other ranks count as zero."""
        self.failures = 0
        """How many ranks had raised, as of the last exchange."""

    def _stage(self, size: int) -> tuple[torch.Tensor, Callable[[], None]]:
        """Return memory for at least so many values, and the function that sums all of it."""
        unit = 1 << max(size.bit_length() - 4, 0)  # So that varying sizes share a few arrays.
        each = aligned(-(-size // unit) * unit // self.ranks.size + 1)
        if each not in self._staged:
            array = self._device.zeros(each * self.ranks.size)
            self._staged[each] = torch.from_dlpack(array), self.ranks.all_reduce(array)
        return self._staged[each]

    def _exchange(self, says: dict[int, float], small: torch.Tensor | None = None) -> torch.Tensor:
        first, add_up = self._stage(self._head + _SMALL)
        first.zero_()
        for place, value in says.items():
            first[place] = value
        if small is not None:
            first[self._head : self._head + len(small)] = small
        add_up()
        self.failures = int(first[_FAILURES])
        return first

    def stop(self, failed: bool) -> None:
        """Take part in the others' next sum, and make them leave their step."""
        self._exchange({_STOPS: 1, _FAILURES: failed})

    def add_up(self, values: torch.Tensor) -> None:
        """Replace a flat float32 tensor with its sum over the ranks."""
        if self.is_alone:
            return
        size = len(values)
        is_small = size <= _SMALL
        staged, add_up = self._stage(self._head + _SMALL if is_small else size)
        first = self._exchange(
            {_SIZES + self.ranks.rank: size % 2**24}, values if is_small else None
        )
        stops, _, *sizes = first[: self._head].tolist()
        if stops:
            raise StepSkipped
        if len(set(sizes)) > 1:
            raise RuntimeError(
                "The sessions that share this batch have computed different things: their rows "
                "reached other BatchNorm layers, or gave outputs of other sizes. Make the module "
                "take the same path for all samples, or give on= one session."
            )
        if is_small:
            values.copy_(first[self._head : self._head + size])
        else:
            staged[:size], staged[size:] = values, 0
            add_up()
            values.copy_(staged[:size])

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Return the sum over the ranks, in float32. Its gradient goes back to all of them."""
        return _Total.apply(values.float(), self)

    def joined(self, own: torch.Tensor, rows: range, count: int) -> torch.Tensor:
        """Return a tensor of `count` rows, of which this rank has `rows`."""
        if not own.is_floating_point():  # float32 holds every byte, but not every integer.
            as_bytes = own.contiguous()[..., None].view(torch.uint8).float()
            return self.joined(as_bytes, rows, count).to(torch.uint8).view(own.dtype)[..., 0]
        before, after = (own.new_zeros(n, *own.shape[1:]) for n in (rows.start, count - rows.stop))
        return self.total(torch.cat([before, own, after])).to(own.dtype)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, sums: TensorSums) -> torch.Tensor:
        context.sums, result = sums, values.clone(memory_format=torch.contiguous_format)
        sums.add_up(result.view(-1))
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.sums.total(gradients[0]), None

"""Finds what a PyTorch module or its loss does that a run of a copy would silently miss."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from nbkit.base import checks
from nbkit.nn.pytorch import tree
from nbkit.nn.pytorch.randomness import Seeded


def check_copyable(module: torch.nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript. Pass the module from before torch.jit compiled it.")
    for key, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            checks.warn(
                f"{key} has a gradient hook, which nbkit's copy of the module lacks. To clip "
                "gradients, use the optimizer's settings; to mask them, do so in forward."
            )
            return


def check_loss_uses_the_copy(total: torch.Tensor, originals: Collection[int]) -> None:
    """Raise if a loss depends on a tensor whose `id` is among the `originals`."""
    nodes: list[Any] = [total.grad_fn]
    seen = set(nodes)
    while nodes:
        if (node := nodes.pop()) is None:
            continue
        if id(getattr(node, "variable", None)) in originals:
            raise ValueError(
                "The loss reads your module's own parameters, but a run trains a copy, on which "
                "that term would not act. Use the optimizer's wdecay=, or have forward return the "
                "term after the output, as the loss gets the whole tuple."
            )
        earlier = {each for each, _ in node.next_functions} - seen
        seen |= earlier
        nodes += earlier


def warn_of_unsaved_state(module: torch.nn.Module, forward: Callable[[], Any]) -> None:
    """Warn if a module that has been called once changes, outside its `state_dict`, in another."""

    def unsaved() -> dict[str, Any]:
        saved = tree.tensors(module)
        return {key: b.clone() for key, b in module.named_buffers() if key not in saved} | {
            f"{path}.{name}".lstrip("."): torch.tensor(value)
            for path, inner in module.named_modules()
            for name, value in vars(inner).items()
            if isinstance(value, int | float) and abs(value) < 2**63
        }

    before = unsaved()
    with torch.enable_grad(), Seeded(0):
        forward()
    for key, value in unsaved().items():
        if not torch.equal(value.nan_to_num(), before.get(key, value).nan_to_num()):
            checks.warn(
                f"The module changes {key} in each call, but that is not in its state_dict, so "
                "run.model, rewinds and checkpoints lose it. Keep it with register_buffer."
            )
            return

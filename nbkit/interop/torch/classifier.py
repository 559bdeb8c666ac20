"""What an image classifier from a model library expects, and a head for other classes."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from nbkit.backend import Shape
from nbkit.interop.torch import copying, diagnosis
from nbkit.interop.torch.randomness import Seeded
from nbkit.interop.torch.runner import prediction_of

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The mean and the standard deviation that torchvision's pretrained weights expect."""


def input_channels(module: nn.Module) -> int | None:
    """Return those of the module's first convolution, if it has one that knows them."""
    convolutions = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    return next((layer.in_channels for layer in convolutions), None) or None


def input_size(module: nn.Module) -> Any:
    """Return the side or the sides that a module of timm, torchvision or Transformers declares."""
    for path in "patch_embed.img_size", "image_size", "config.image_size":
        with suppress(AttributeError):
            return operator.attrgetter(path)(module)
    return tuple(getattr(module, "pretrained_cfg", {}).get("input_size", ())[1:]) or None


def mean_and_std(module: nn.Module) -> tuple[Any, Any]:
    """Return those that a timm model declares, or else ImageNet's."""
    declared = getattr(module, "pretrained_cfg", {})
    return declared.get("mean", IMAGENET[0]), declared.get("std", IMAGENET[1])


def with_head(given: nn.Module, classes: int, shape: Shape) -> tuple[nn.Module, str | None]:
    """Return a copy of a module with an output for each class, and its last layer's path, if known.

    A new head is zero, so that its first gradients leave the pretrained features alone.
    """
    diagnosis.check_copyable(given)
    module = copying.copied(given)
    outputs, path = _tried(module, shape)
    if outputs == classes:
        return module, path
    with Seeded(0):
        if path:
            old: Any = module.get_submodule(path)
            module.set_submodule(path, nn.Linear(old.in_features, classes, old.bias is not None))
            if "num_classes" in vars(module):
                vars(module)["num_classes"] = classes
        elif hasattr(module, "reset_classifier"):  # One of timm's, with no head or with two.
            module.reset_classifier(classes)  # type: ignore[operator]
            _, path = _tried(module, shape)
        else:
            raise ValueError(
                f"model gives {outputs} outputs for {classes} classes, and they do not come "
                f"straight from a Linear layer that could be replaced. Give it a last layer with "
                f"{classes} outputs, and no softmax."
            )
    for parameter in module.get_submodule(path).parameters() if path else ():
        nn.init.zeros_(parameter)
    return module, path


def _tried(module: nn.Module, shape: Shape) -> tuple[int, str | None]:
    """Return a module's number of outputs, and the path of any layer that gives just those."""
    trial, results = copying.copied(module).cpu().eval(), dict[str, torch.Tensor]()
    for path, layer in trial.named_modules():
        if path and isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, __, out, path=path: results.update({path: out}))
    batch = (2, shape[-1], *shape[:-1])
    with torch.no_grad(), copying.bypass_compiler(trial), Seeded(0):
        try:
            output = prediction_of(trial(torch.randn(batch)))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ValueError(
                f"model cannot take a batch of shape {batch}: {error} If it needs images of "
                "another size, pass that as size=."
            ) from error
    if output.ndim != 2:
        raise ValueError(
            f"model must give one row of logits for each image, but gives {tuple(output.shape)} "
            f"for a batch of shape {batch}. End it with pooling, Flatten and a Linear layer."
        )
    heads = (path for path, out in reversed(results.items()) if torch.equal(out, output))
    return output.shape[1], next(heads, None)

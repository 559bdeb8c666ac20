"""Takes in whichever kind of model a user gives, without importing PyTorch for nbkit's own."""

from __future__ import annotations

import copy
import sys
from typing import Any

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.batches import Batches
from nbkit.batches.layout import Form
from nbkit.interop.torch.tree import trained_on
from nbkit.nn import building
from nbkit.nn.layer import Layer
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.nn.objective import objective_of
from nbkit.nn.tracing import Build


def is_torch_module(model: Any) -> bool:
    return "torch.nn" in sys.modules and isinstance(model, sys.modules["torch.nn"].Module)


def own_model(model: Any, shape: Shape, form: Form, seed: int) -> Layer:
    """Return a copy of a user's model, with weights, for samples of a shape."""
    if is_torch_module(model):
        from nbkit.interop.torch.model import TorchModel

        return TorchModel.of(model, tuple(shape), form, seed)
    if not isinstance(model, Layer):
        raise TypeError(
            "model must be an nbkit layer, such as nk.Sequential(...) or an nk.Module, or a "
            f"torch.nn.Module, but got {model!r}."
        )
    model = copy.deepcopy(model)
    if not model.built:
        if model.all_trained_params():
            model.output_shape(shape)  # A part that was built for other inputs is a mistake.
        model.build(shape, seed)
    return model


def model_to_train(model: Any, loss: Loss, data: Batches, seed: int) -> Layer:
    """As `own_model`. nbkit's layers get their weights when the loss, or the step, calls them."""
    is_plain = data.layout.is_plain and not isinstance(loss, TrainingStep)
    if is_plain or not (isinstance(model, Layer) and model.has_native_graph):
        form = data.tensor_forms[0] if data.tensor_forms else Form()
        return own_model(model, data.x_shape, form, seed)

    def calls(each: Layer, training: bool, build: Build) -> None:
        objective_of(each, loss, data, training, build=build)

    building.build_by_calls(model := copy.deepcopy(model), calls, data.x_shape, seed)
    return model


def as_trained(model: Any) -> Any:
    """Return a module from a run as a model with its units, and anything else as it is."""
    shape, encoding = trained_on(model) if is_torch_module(model) else (None, None)
    if shape is not None and encoding is not None:
        model = own_model(model, shape, Form(), 0)
        model.image_encoding = encoding
    return model


def from_torch(module: Any, shape: Shape) -> Layer:
    """Return an nbkit model that computes what a PyTorch module does, on nbkit's own kernels.

    It has the module's weights and `state_dict` keys, and is checked against the module's outputs
    and gradients. What cannot be converted raises NotImplementedError, which names the operation.
    Given a run's `model`, it keeps the run's normalisation.

    Args:
        module: A `torch.nn.Module` that takes one batch of floats. It is left untouched.
        shape: That of one sample, with the channels last: (height, width, channels), or for a
            volume (depth, height, width, channels).

    Example:
        >>> from torch import nn
        >>> module = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 3, 1))
        >>> nk.Run(nk.from_torch(module, (16, 16, 3)), data, nk.Adam()).fit(steps=5)
    """
    checks.installed("torch", "from_torch")
    if not is_torch_module(module):
        raise TypeError(f"from_torch takes a torch.nn.Module, but got {type(module).__name__}.")
    from nbkit.interop.torch.conversion.convert import convert

    sides = checks.sequence("from_torch: shape", shape, "(32, 32, 3)")
    return convert(
        module, tuple(checks.integer("from_torch: each side", n, at_least=1) for n in sides)
    )

"""Looks inside a model."""

from __future__ import annotations

import copy

import numpy as np

from nbkit.backend import Buffer, Device, Plan, ops
from nbkit.nn.layer import Layer
from nbkit.nn.parameter import Weights
from nbkit.nn.recording import Recording


def dead_shares(model: Layer, batch: np.ndarray, device: Device) -> dict[str, float]:
    """Return, for each layer that feeds a ReLU, the share of its channels that stay below zero."""
    model, plan = copy.deepcopy(model), Plan()
    with device.active():
        Weights(list(model.parameters().values()), device)
        x = Buffer.of(device.zeros(batch.size).reshape(batch.shape))
        device.upload(x.array, batch)
        model._record(Recording(plan), x)
        # Convolutions are recorded in the order in which their layers are walked.
        paths = (place.path for place in model._walk() if hasattr(place.layer, "_transposed"))
        feeding, watched = list[str](), dict[str, Buffer]()
        source = None
        for op in plan.operations:
            if isinstance(op, ops.Convolve):
                feeding = [*(feeding if op.x.storage is source else []), next(paths)]
                source = op.x.storage
            elif isinstance(op, ops.Activate):
                if op.activation.curve is ops.Curve.LEAKY:
                    watched |= dict.fromkeys(feeding, op.out)
                feeding = []
        program = plan.compile(device, keep=tuple(watched.values()))
        program.run()
        outputs = {path: device.download(buffer.array) for path, buffer in watched.items()}
    return {
        path: float((values.reshape(-1, values.shape[-1]).max(axis=0) <= 0).mean())
        for path, values in outputs.items()
    }

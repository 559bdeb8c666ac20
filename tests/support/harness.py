"""Runs operations and layers on a device, with outputs that start as NaN."""

import copy

import numpy as np

from nbkit.backend import Buffer, Plan
from nbkit.nn.parameter import Weights
from nbkit.nn.recording import Recording


class Bench:
    def __init__(self, device):
        self.device = device

    def put(self, values):
        values = np.asarray(values, np.float32)
        array = self.device.zeros(values.size).reshape(values.shape)
        self.device.upload(array, values)
        return Buffer.of(array)

    def blank(self, *shape):
        return self.put(np.full(shape, np.nan))

    def get(self, buffer):
        return self.device.download(buffer.array)

    def run(self, *operations):
        plan = Plan()
        for op in operations:
            plan.add(op)
        self.program = plan.compile(self.device)  # Alive until the device has finished.
        self.program.run()

    def close(self, actual, expected):
        """To float32's precision, or TF32's, relative to the largest expected value."""
        actual = self.get(actual) if isinstance(actual, Buffer) else actual
        expected = np.asarray(expected)
        assert actual.shape == expected.shape
        precision = 4e-3 if "tf32" in self.device.arithmetic else 2e-5
        scale = max(float(np.abs(expected).max()), 1e-6)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=precision * scale)

    def both_ways(self, model, x, dy):
        """A model's output, its input's gradient, and its parameters' in PyTorch's layout."""
        model, plan = copy.deepcopy(model), Plan()
        weights = Weights(list(model.parameters().values()), self.device)
        self.device.upload(weights.grads, np.full(weights.grads.shape, np.nan, np.float32))
        y, backward = model._record(Recording(plan, True, self.put([12345, 678])), self.put(x))
        dx = backward(self.put(dy), True)
        program = plan.compile(self.device, keep=(y, dx))
        for _ in range(2):  # Whatever the first run leaves behind must not affect the second.
            program.run()
        grads = {
            key: self.device.download(p.grad).transpose(p.axes)
            for key, p in model.parameters().items()
        }
        return self.get(y), self.get(dx), grads

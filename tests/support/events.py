"""Reads event files as TensorBoard does."""

import numpy as np
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray


def read(folder):
    return plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()


def texts(events):
    """The last text at each step, which is the one that TensorBoard shows."""
    return {
        event.step: [line.strip() for line in event.tensor_proto.string_val[0].decode().split("\n")]
        for event in events.Tensors("edits")
    }


def assert_has_history(folder, run):
    events = read(folder)
    for key, values in run.history.items():
        scalars = events.Tensors(key)
        assert [event.step for event in scalars] == run.history.steps(key).tolist(), key
        found = [make_ndarray(event.tensor_proto) for event in scalars]
        np.testing.assert_array_equal(found, values.astype("f"), key)
    for name, images in run.images.items():
        assert [event.step for event in events.Tensors(name)] == [step for step, _ in images]

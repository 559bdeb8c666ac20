"""Looks inside a model."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import numpy as np

from nbkit.backend import Device, get_device
from nbkit.backend.elementwise import Function
from nbkit.graph import primitives
from nbkit.graph.node import Node, in_order
from nbkit.graph.receptive_field import sources
from nbkit.inference.predictor import new_predictor
from nbkit.nn.layer import Layer
from nbkit.nn.tracing import Compiled, Graph


def activations(model: Layer, batch: Any, device: str | Device) -> dict[str, np.ndarray]:
    model.sample_shape()
    with (chosen := get_device(device)).active():
        predictor = new_predictor(model, chosen)
        values, is_sample = predictor.as_batch(batch)
        graph, calls, nodes = Graph(predictor.model, values.shape), Counter[str](), {}
        for path, output in graph.trace.outputs:
            calls[path] += 1
            nodes[f"{path or 'output'}{f' ({calls[path]})' * (calls[path] > 1)}"] = output
        results = Compiled(graph.trace, [graph.x], list(nodes.values()), chosen)(values)
    return {
        key: array[0] if is_sample and array.shape[:1] == (1,) else array
        for key, array in zip(nodes, results, strict=True)
    }


@functools.singledispatch
def dead_shares(model: Layer, batch: np.ndarray, device: Device) -> dict[str, float]:
    """Return, for each layer that feeds a ReLU, the share of its channels that stay below zero.

    A `BatchNorm` uses the batch's statistics, as in training: its running ones settle slowly.
    """
    with device.active():
        model = new_predictor(model, device).model
        graph = Graph(
            model, batch.shape, any(p.layer.untrained_params for p in model.walk_layers())
        )
        paths = {output: path for path, output in reversed(graph.trace.outputs)}
        peaks: dict[str, Node] = {}
        for node in in_order(graph.outputs, sources):
            if node.op is Function.LEAKY and (feeding := _convolutions_before(node)):
                peak = primitives.largest(node, range(len(node.shape) - 1))
                peaks |= {paths[output]: peak for output in feeding if output in paths}
        results = Compiled(graph.trace, [graph.x], list(peaks.values()), device)(batch)
    return {path: float((peak <= 0).mean()) for path, peak in zip(peaks, results, strict=True)}


def _convolutions_before(activation: Node) -> list[Node]:
    """Return the convolutions from which an activation's input comes, with none in between."""

    def before(node: Node) -> list[Node]:
        passes = node.op != "convolve" and node.op not in (
            Function.LEAKY,
            Function.TANH,
            Function.SIGMOID,
        )
        return list(sources(node)) if passes else []

    return [node for node in in_order(activation.inputs[:1], before) if node.op == "convolve"]

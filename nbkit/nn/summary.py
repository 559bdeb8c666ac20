"""A model as a table."""

from __future__ import annotations

import html
from dataclasses import dataclass
from typing import NamedTuple

from nbkit.backend import Shape
from nbkit.graph.spatial import written
from nbkit.nn.building import SAMPLES
from nbkit.nn.layer_base import LayerBase
from nbkit.nn.tracing import Graph


class Row(NamedTuple):
    depth: int
    path: str
    layer: str
    output: str
    parameters: str


@dataclass(frozen=True, repr=False)
class Summary:
    title: str
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        table = [("", "Layer", "Output", "Parameters")]
        table += [(r.path, "  " * r.depth + r.layer, r.output, r.parameters) for r in self.rows]
        a, b, c, d = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [f"{p:<{a}}  {name:<{b}}  {out:>{c}}  {n:>{d}}" for p, name, out, n in table]
        return "\n".join([self.title, *(line.rstrip() for line in lines)])

    def _repr_html_(self) -> str:
        left = "text-align:left"
        body = "".join(
            f'<tr><td style="{left};opacity:.65">{html.escape(row.path)}</td>'
            f'<td style="{left};padding-left:{0.5 + 1.2 * row.depth}em">{html.escape(row.layer)}'
            f"</td><td>{row.output}</td><td>{row.parameters}</td></tr>"
            for row in self.rows
        )
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption style="{left};caption-side:top'
            f';color:inherit">{html.escape(self.title)}</caption><thead><tr><th></th>'
            f'<th style="{left}">Layer</th><th>Output</th><th>Parameters</th></tr></thead>'
            f"<tbody>{body}</tbody></table>"
        )


def _count(layer: LayerBase) -> int:
    return sum(parameter.value.size for parameter in layer.all_trained_params())


def summarise(model: LayerBase) -> Summary:
    outputs: dict[str, Shape] = {}
    title = f"{type(model).__name__}, not built yet. For sizes, call .summary((h, w, c))."
    if model.input_shape == () and model.built:
        title = f"{model.shown_class_name()}: {_count(model):,} parameters"
    elif model.input_shape is not None and model.built:
        graph = Graph(model, (SAMPLES, *model.input_shape), training=True)
        outputs = {path: output.shape[1:] for path, output in reversed(graph.trace.outputs)}
        result = graph.outputs[0].shape[1:]
        title = (
            f"{model.shown_class_name()}: {written(model.input_shape)} → {written(result)}, "
            f"{_count(model):,} parameters"
        )
    rows = []
    for path, layer, _ in model.walk_layers():
        if path or not layer.layers_by_key():
            label = repr(layer)
            if layer.layers_by_key():
                label = layer.shown_class_name() + (f" {layer.name!r}" if layer.name else "")
            output = written(outputs.get(path, ()))
            count = f"{_count(layer):,}" if _count(layer) else ""
            rows.append(Row(path.count("."), path, label, output, count))
        for name, parameter in layer.attribute_parameters().items():
            key, size = f"{path}.{name}".lstrip("."), f"{parameter.value.size:,}"
            rows.append(Row(key.count("."), key, f"Parameter {written(parameter.shape)}", "", size))
    return Summary(title, tuple(rows))

"""A model that was converted from PyTorch. It needs PyTorch neither to train nor to load."""

from __future__ import annotations

import base64
import functools
import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from nbkit.functional.tensor import Tensor, node
from nbkit.graph.node import Scope, ShapeError, constant, reshape, scope
from nbkit.graph.sizes import Formula
from nbkit.graph.spatial import is_image
from nbkit.graph.trace import current
from nbkit.interop.torch.conversion.operations import OPERATIONS, channels_first, channels_last
from nbkit.interop.torch.tree import _Tree
from nbkit.nn.parameter import Parameter

VERSION = 2
"""Of the graph's text, which checkpoints and scripts hold: see docs/reference/files.md."""

_parsed = functools.lru_cache(8)(json.loads)


def _values(values: str | None = None, **packed: Any) -> Any:
    if values is not None:
        return json.loads(values)
    return np.frombuffer(base64.b64decode(packed["base64"]), "<f4").reshape(packed["shape"])


class Converted(_Tree):
    """Repeats the operations that a PyTorch module was seen to do. `graph` lists them, as JSON."""

    def __init__(self, graph: str, name: str | None = None) -> None:
        super().__init__()
        self._graph, self.name, described = graph, name, _parsed(graph)
        if described["version"] > VERSION:
            raise ValueError("This model was converted by a newer nbkit. Update nbkit.")
        trained, kept = dict[str, Parameter](), dict[str, Parameter]()
        for keys, shape, axes, dtype, is_trained in described["tensors"]:
            parameter = Parameter(np.zeros([shape[axis] for axis in np.argsort(axes)]))
            parameter.axes, parameter.dtype = tuple(axes), np.dtype(dtype)
            (trained if is_trained else kept).update(dict.fromkeys(keys, parameter))
        self._grow(described["classes"], trained, kept)
        self.input_shape = None

    def unbuild(self) -> None:
        super().unbuild()
        self.input_shape = None

    def _arguments(self) -> dict[str, Any]:
        return {"graph": self._graph, "name": self.name}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**arguments)

    def _check_size(self, given: tuple[int, ...]) -> None:
        own, step = tuple(_parsed(self._graph)["shape"]), _parsed(self._graph)["step"]
        is_free = step and len(given) == len(own) and given[-1] == own[-1]
        if given != own and not (is_free and not (np.subtract(given, own)[:-1] % step).any()):
            others = f", or sides that differ from those by multiples of {step}" * bool(step)
            raise ShapeError(
                f"This {self!r} takes samples of shape {own}{others}, but gets {given}. Convert "
                "the module again for that shape."
            )

    def _check_limits(self, shape: tuple[int, ...], limits: list[list[int | None]]) -> None:
        names = "batch size", *["depth"] * (len(shape) == 5), "height", "width"
        for name, size, (least, most) in zip(names, shape, limits, strict=False):
            if not (least or 0) <= size <= (most or size):
                bound = f"below {least}" if size < (least or 0) else f"above {most}"
                raise ShapeError(
                    f"{self!r} does something else for a {name} {bound} than from_torch recorded, "
                    f"and gets {size}. Give the module to nk.Run as it is, and PyTorch will "
                    "compute it."
                )

    def forward(self, x: Any) -> Any:
        self._check_size(x.shape[1:])
        trace, parameters = current(), self.parameters()
        assert trace is not None
        program = _parsed(self._graph)["training" if trace.training else "evaluation"]
        self._check_limits(x.shape, program.get("limits", []))
        values, held, path = dict[int, Any](), set[str](), trace.paths.get(id(self))

        def full_path(layer: str) -> str:
            return ".".join(filter(None, [path, layer]))

        def value_of(item: Any) -> Any:
            if isinstance(item, list):
                return list(map(value_of, item))
            if isinstance(item, dict) and "size" in item:
                return Formula(*item["size"]).evaluate(lambda n, axis: values[n].shape[axis])
            return values[item["tensor"]] if isinstance(item, dict) else item

        for number, op, first, named, layer in program["steps"]:
            with scope(Scope(full_path(layer) or "model")):
                if op == "input":
                    result = channels_first(x)
                elif op == "state":
                    result = Tensor(node(parameters[first]))
                elif op == "constant":
                    result = Tensor(constant(_values(**named)))
                else:
                    arguments = {name: value_of(item) for name, item in named.items()}
                    if op == "batch_norm" and full_path(layer) in trace.held:
                        arguments["is_held"] = True
                        held.add(full_path(layer))
                    try:
                        result = OPERATIONS[op](value_of(first), **arguments)
                    except ValueError as error:
                        error.add_note(f"aten.{op} in {full_path(layer) or 'forward'}")
                        raise
            values.update(enumerate(result if isinstance(result, list) else [result], number))
        for key, item in program["updates"].items() if trace.training else ():
            if full_path(key.rpartition(".")[0]) not in held:
                new = reshape(node(value_of(item)), parameters[key].shape)
                trace.updates[parameters[key]] = new
        for layer, item in program["layers"] if path is not None else ():
            output = value_of(item)
            if is_image(output.shape[1:]) and node(output).op == "permute":
                output = channels_last(output)
            trace.outputs.append((full_path(layer), node(output)))
        outputs = tuple(map(channels_last, value_of(program["outputs"])))
        return outputs if program["is_tuple"] else outputs[0]

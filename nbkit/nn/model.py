"""What the code behind `Layer`'s methods, such as `predict` and `summary`, needs of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol, Self

from nbkit.backend import Buffer, Shape
from nbkit.nn.encoding import Encoding
from nbkit.nn.parameter import Parameter
from nbkit.nn.receptive_field import ReceptiveField
from nbkit.nn.recording import Backward, Recording


class Model(Protocol):
    """What inference needs of a model. `Layer` implements and documents these members."""

    halo: ClassVar[int | None]
    input_shape: Shape | None
    params: dict[str, Parameter]
    _encoding: Encoding

    def build(self, shape: Shape) -> Self: ...
    def output_shape(self, shape: Shape) -> Shape: ...
    def parameters(self) -> dict[str, Parameter]: ...
    def _check_built(self) -> Shape: ...
    def _children(self) -> Mapping[str, Model]: ...
    def _receptive_field(self) -> ReceptiveField | None: ...
    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]: ...
    def _trace(self, shape: Shape, visit: Callable[[Any, Shape, Shape], None]) -> Shape: ...
    def _walk(self) -> Iterator[Any]: ...

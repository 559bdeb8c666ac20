"""Every call that nbkit makes to nvidia-cudnn-frontend. Nothing else imports it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from nbkit.backend.buffer import BFLOAT16, DType
from nbkit.backend.cuda.cudnn.calls import CudnnCall
from nbkit.backend.cuda.runtime import Gpu

MOST_WORKSPACE = 2**28
"""In bytes. It also keeps out the attention plans whose memory grows with the length's square."""


def load() -> Any:
    """Return the package `cudnn`, or raise if it or a library that it needs is missing."""
    cudnn = importlib.import_module("cudnn")
    if cudnn.backend_version() < 90100:  # It prefers one on LD_LIBRARY_PATH to pip's.
        raise ImportError(f"cuDNN {cudnn.backend_version_string()} is older than 9.1")
    # It opens these by name, which misses those from pip, and without cuBLAS it ends the process.
    pathfinder = importlib.import_module("cuda.pathfinder")
    for library in "cudart", "nvrtc", "cublasLt":
        pathfinder.load_nvidia_dynamic_lib(library)
    return cudnn


def describe(cudnn: Any, call: CudnnCall, **place: Any) -> Any:
    """Return a call as a checked graph, whose tensors are numbered from 1. It needs no GPU."""

    def type_of(dtype: DType) -> Any:
        return cudnn.data_type.BFLOAT16 if dtype == BFLOAT16 else cudnn.data_type.FLOAT

    graph = cudnn.pygraph(
        io_data_type=type_of(call.outputs[0].dtype),
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        **place,
    )
    inputs = {
        name: graph.tensor(list(dims), list(strides), type_of(dtype), name=name, uid=uid)
        for uid, (name, (dims, strides, dtype)) in enumerate(call.inputs, 1)
    }
    added = {name: [inputs.pop(name)] for name in call.epilogue if name in inputs}
    results = getattr(graph, call.method)(**inputs, **dict(call.options))
    for method in call.epilogue:
        dims, strides, _ = call.outputs[0]
        results.set_dim(list(dims)).set_stride(list(strides))
        results = getattr(graph, method)(results, *added.get(method, ()))
    pairs = zip(results if len(call.outputs) > 1 else [results], call.outputs, strict=True)
    for uid, (result, (dims, strides, dtype)) in enumerate(pairs, len(call.inputs) + 1):
        result.set_output(True).set_dim(list(dims)).set_stride(list(strides))
        result.set_data_type(type_of(dtype))
        result.set_uid(uid)
    graph.validate()
    graph.build_operation_graph()
    return graph


def select(cudnn: Any, graph: Any, tensor_cores: bool) -> None:
    """Leave a graph the deterministic plans, in the order of cuDNN's heuristics, or raise."""
    notes = cudnn.numerical_note
    barred = [notes.NONDETERMINISTIC, notes.DOWN_CONVERT_INPUTS, notes.REDUCED_PRECISION_REDUCTION]
    graph.create_execution_plans([cudnn.heur_mode.A])
    graph.deselect_numeric_notes(barred if tensor_cores else [*barred, notes.TENSOR_CORE])
    graph.deselect_workspace_greater_than(MOST_WORKSPACE)
    graph.check_support()


class Handle:
    """cuDNN on one GPU. Use it with that GPU selected, and its `recording` lock held."""

    def __init__(self, cudnn: Any, gpu: Gpu) -> None:
        self._cudnn, self._gpu = cudnn, gpu
        self.version: int = cudnn.backend_version()
        self.name = f"cuDNN {cudnn.backend_version_string()}"
        with gpu.selected():
            self._handle = cudnn.create_handle()

    def plan(self, call: CudnnCall, tensor_cores: bool) -> tuple[Any, int]:
        """Return a graph that is ready to run, and the bytes of workspace that it needs."""
        self._use_current_stream()  # The last one may have been a capture's, which is gone.
        graph = describe(self._cudnn, call, handle=self._handle, sm_version=self._gpu.capability)
        select(self._cudnn, graph, tensor_cores)
        graph.build_plans()
        return graph, graph.get_workspace_size()

    def execute(self, graph: Any, addresses: Sequence[int], workspace: int) -> None:
        self._use_current_stream()
        graph.execute(dict(enumerate(addresses, 1)), workspace, handle=self._handle)

    def _use_current_stream(self) -> None:
        self._cudnn.set_stream(handle=self._handle, stream=self._gpu.current_stream().ptr)

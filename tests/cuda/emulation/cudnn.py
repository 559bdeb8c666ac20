"""A strict stand-in for the part of nvidia-cudnn-frontend that nbkit uses. PyTorch computes.

It reads memory only through the dims, strides and addresses that it is given. Like the real
heuristics, it offers plans that nbkit must turn down before one that is right.
libraries/test_cudnn.py holds its signatures and its refusals to those of the real package.
"""

import ctypes
import enum
import functools
import math
from collections import Counter
from types import ModuleType

import numpy as np

data_type = enum.Enum("data_type", "NOT_SET FLOAT BFLOAT16")
heur_mode = enum.Enum("heur_mode", "A B FALLBACK")
numerical_note = enum.Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC"
)
STAGES = "new", "validated", "described", "offered", "supported", "built"
EPILOGUES = [(), ("bias",), ("bias", "relu"), ("add", "bias"), ("add", "bias", "relu")]
"""Those that precompiled kernels have for a forward convolution."""


class cudnnGraphNotSupportedError(Exception):
    pass


def require(condition, text, error=RuntimeError):
    if not condition:
        raise error(text)


class tensor:
    def __init__(self, dim=(), stride=(), kind=data_type.NOT_SET, uid=-1, is_virtual=True):
        self._dim, self._stride, self._type = list(dim), list(stride), kind
        self._uid, self._is_virtual = uid, is_virtual

    def _set(self, **values):
        vars(self).update(values)
        return self

    def set_output(self, value):
        return self._set(_is_virtual=not value)

    def set_dim(self, value):
        return self._set(_dim=list(value))

    def set_stride(self, value):
        return self._set(_stride=list(value))

    def set_data_type(self, value):
        return self._set(_type=data_type(value))

    def set_uid(self, value):
        return self._set(_uid=value)

    def _nbytes(self):
        last = sum((size - 1) * step for size, step in zip(self._dim, self._stride, strict=True))
        return (last + 1) * (2 if self._type is data_type.BFLOAT16 else 4)

    def _at(self, address):
        import torch

        memory = (ctypes.c_uint8 * self._nbytes()).from_address(address)
        dtype = torch.bfloat16 if self._type is data_type.BFLOAT16 else torch.float32
        return torch.frombuffer(memory, dtype=dtype).as_strided(self._dim, self._stride)


def _convolution(method, image, weight, features, sliding):
    """Check the shapes, and return the function of the two inputs."""
    padding, stride, dilation = sliding
    for each in image, weight, features:
        (_, c, *sides), text = each._dim, "the quick engines take only packed channels-last tensors"
        n, *pixels = (c * math.prod(sides[axis:]) for axis in range(len(sides) + 1))
        require(each._stride == [n, 1, *pixels], text, cudnnGraphNotSupportedError)
        require(len(sides) in (2, 3), "CUDNN_STATUS_BAD_PARAM: rank")
    groups, rest = divmod(image._dim[1], weight._dim[1])
    axes = zip(image._dim[2:], weight._dim[2:], padding, stride, dilation, strict=True)
    sides = [(size + 2 * p - d * (kernel - 1) - 1) // s + 1 for size, kernel, p, s, d in axes]
    require(not rest and weight._dim[0] % groups == 0, "CUDNN_STATUS_BAD_PARAM: channels")
    require(features._dim == [image._dim[0], weight._dim[0], *sides], "CUDNN_STATUS_BAD_PARAM")

    def compute(a, b):
        import torch

        options, name = (stride, padding, dilation, groups), f"conv{len(sides)}d"
        if method == "conv_fprop":
            return [getattr(torch, name)(a, b, None, *options)]
        if method == "conv_dgrad":
            return [getattr(torch.nn.grad, f"{name}_input")(image._dim, b, a, *options)]
        return [getattr(torch.nn.grad, f"{name}_weight")(a, weight._dim, b, *options)]

    return compute


def _with_epilogue(product, epilogue, a, b, *addends):
    result = sum(addends, *product(a, b))
    return [result.relu() if "relu" in epilogue else result]


def _attention(scale, causal, q, k, v, o=None, d_o=None, stats=None):
    import torch

    scores = scale * q @ k.mT
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(1) > 0, -math.inf)
    if o is None:
        return [scores.softmax(3) @ v, scores.logsumexp(3, keepdim=True)]
    shares = (scores - stats).exp()
    d_scores = scale * shares * (d_o @ v.mT - (d_o * o).sum(3, keepdim=True))
    return [d_scores @ k, d_scores.mT @ q, shares.mT @ d_o]


def make_cudnn(machine, version=92900):
    """`faults` maps a method to "refused", "wrong", "unrepeatable" or "uncapturable".

    It may also map "epilogue" to "refused".
    """
    cudnn, streams, rng = ModuleType("cudnn"), {}, np.random.default_rng(0)
    cudnn.faults, cudnn.executed = {}, Counter()

    def queue_of(handle):
        require(handle in streams, "CUDNN_STATUS_BAD_PARAM: no such handle")
        device, stream = streams[handle]
        require(device == machine.device(), "the handle belongs to another device")
        require(stream in machine.streams, "the handle has the default stream, or a destroyed one")
        return machine.queues[stream]

    def create_handle():
        streams[handle := len(streams) + 1] = machine.device(), None
        return handle

    def set_stream(handle, stream):
        streams[handle] = streams[handle][0], stream

    class pygraph:
        def __init__(
            self,
            *,
            io_data_type=data_type.NOT_SET,
            intermediate_data_type=data_type.NOT_SET,
            compute_data_type=data_type.NOT_SET,
            handle=None,
            sm_version=None,
        ):
            require(sm_version in (None, machine.capability), "another card's version")
            require(intermediate_data_type is compute_data_type is data_type.FLOAT, "not float")
            self._io, self._handle, self._stage, self._method = io_data_type, handle, "new", None
            self._has_run, self._barred, self._most = False, set(), math.inf
            self._epilogue = {}

        def _advance(self, stage):
            require(STAGES.index(stage) == STAGES.index(self._stage) + 1, f"{stage} out of turn")
            require(queue_of(self._handle).captured is None, "planning during a capture")
            self._stage = stage

        def _add(self, method, inputs, outputs, options=None):
            require(self._method is None, "only one operation is modelled")
            self._method, self._inputs, self._options = method, inputs, options
            self._outputs = [tensor() for _ in range(outputs)]
            return self._outputs if outputs > 1 else self._outputs[0]

        def tensor(self, dim, stride, data_type=data_type.NOT_SET, *, name="", uid=-1):
            return tensor(dim, stride, data_type, uid, is_virtual=False)

        def conv_fprop(self, image, weight, padding=(), stride=(), dilation=()):
            return self._add("conv_fprop", [image, weight], 1, (padding, stride, dilation))

        def conv_dgrad(self, loss, filter, padding=(), stride=(), dilation=()):
            return self._add("conv_dgrad", [loss, filter], 1, (padding, stride, dilation))

        def conv_wgrad(self, image, loss, padding=(), stride=(), dilation=()):
            return self._add("conv_wgrad", [image, loss], 1, (padding, stride, dilation))

        def _then(self, name, result, *operand):
            require([result] == self._outputs and result._is_virtual, "only a chain is modelled")
            require(result._dim and name not in self._epilogue, "dims unset, or a step repeated")
            self._epilogue[name], self._outputs = len(operand), [tensor()]
            self._inputs += operand
            return self._outputs[0]

        def add(self, a, b):
            return self._then("add", a, b)

        def bias(self, input, bias):
            return self._then("bias", input, bias)

        def relu(self, input):
            return self._then("relu", input)

        def matmul(self, A, B):
            return self._add("matmul", [A, B], 1)

        def sdpa(self, q, k, v, *, attn_scale=None, use_causal_mask=False, generate_stats=None):
            require(generate_stats, "only training is modelled")
            return self._add("sdpa", [q, k, v], 2, (attn_scale, use_causal_mask, True))

        def sdpa_backward(
            self,
            q,
            k,
            v,
            o,
            dO,
            stats,
            *,
            attn_scale=None,
            use_causal_mask=False,
            use_deterministic_algorithm=False,
        ):
            options = attn_scale, use_causal_mask, use_deterministic_algorithm
            return self._add("sdpa_backward", [q, k, v, o, dO, stats], 3, options)

        def validate(self):
            self._advance("validated")
            self._tensors = self._inputs + self._outputs
            for each in self._tensors:
                require(each._dim and len(each._dim) == len(each._stride), "dims or strides unset")
                require(not each._is_virtual, "a result is not marked as an output")
                each._type = self._io if each._type is data_type.NOT_SET else each._type
            uids = {each._uid for each in self._tensors} - {-1}
            require(len(uids) == len(self._tensors), "uids are missing or repeated")

        def build_operation_graph(self):
            self._advance("described")
            self._workspace, method, tensors = 4096, self._method, self._tensors
            if self._epilogue:
                tensors = [*tensors[:2], tensors[-1]]
            if method.startswith("conv"):
                roles = {"conv_fprop": (0, 1, 2), "conv_dgrad": (2, 1, 0), "conv_wgrad": (0, 2, 1)}
                ordered = (tensors[index] for index in roles[method])
                self._compute = _convolution(method, *ordered, self._options)
            elif method == "matmul":
                (count, m, k), b, out = (each._dim for each in tensors)
                require(b[:2] == [count, k] and out == [count, m, b[2]], "CUDNN_STATUS_BAD_PARAM")
                self._compute = lambda a, b: [a @ b]
            else:
                self._describe_attention()
            if self._epilogue:
                self._compute = functools.partial(_with_epilogue, self._compute, self._epilogue)

        def _describe_attention(self):
            q, k, v, *others = (each._dim for each in self._tensors)
            y, stats = [*q[:3], v[3]], [*q[:3], 1]
            expected = [y, stats] if self._method == "sdpa" else [y, y, stats, q, k, v]
            require(others == expected and k == [*q[:2], v[2], q[3]], "CUDNN_STATUS_BAD_PARAM")
            require(isinstance(self._options[0], float), "attn_scale must be a float or a tensor")
            for each in self._tensors:
                is_stats = each._dim[3] == 1
                fits = each._stride[3] == 1 and (is_stats or each._dim[3] % 8 == 0)
                fits &= each._type is (data_type.FLOAT if is_stats else data_type.BFLOAT16)
                require(fits, "not an operand of attention", cudnnGraphNotSupportedError)
            self._compute = functools.partial(_attention, *self._options[:2])
            if self._method == "sdpa_backward":  # Being deterministic, it stores all the scores.
                self._workspace += 2 * math.prod(q[:3]) * k[2]

        def create_execution_plans(self, modes):
            self._advance("offered")
            types = {each._type for each in self._tensors}
            require(modes and set(modes) <= set(heur_mode), "no such mode")
            require(
                cudnn.faults.get(self._method) != "refused"
                and tuple(self._epilogue) in (EPILOGUES if self._method == "conv_fprop" else [()])
                and not (self._epilogue and cudnn.faults.get("epilogue"))
                and (len(types) == 1 or "sdpa" in self._method),
                "No valid engine configs",
                cudnnGraphNotSupportedError,
            )
            notes, size = numerical_note, self._workspace
            self._plans = [({notes.NONDETERMINISTIC}, size), (set(), 2**40)]
            if "sdpa" not in self._method or self._options[2]:
                self._plans.append(({notes.TENSOR_CORE}, size))
                self._plans += [(set(), size)] * (types == {data_type.FLOAT})

        def deselect_numeric_notes(self, notes):
            if self._stage == "offered":  # Earlier there is nothing to mark, and later no choice.
                self._barred |= set(notes)

        def deselect_workspace_greater_than(self, nbytes):
            self._most = nbytes

        def check_support(self):
            self._advance("supported")
            left = [p for p in self._plans if not p[0] & self._barred and p[1] <= self._most]
            require(left, "No execution plans support the graph.", cudnnGraphNotSupportedError)
            self._notes, self._workspace = left[0]

        def build_plans(self):
            self._advance("built")

        def get_workspace_size(self):
            require(self._stage == "built", "no plan has been built")
            return self._workspace

        def execute(self, tensor_to_device_buffer, workspace, handle=None):
            given, queue = dict(tensor_to_device_buffer), queue_of(handle)
            require(given.keys() == {each._uid for each in self._tensors}, "wrong uids")
            spans = [(given[each._uid], each._nbytes()) for each in self._tensors]
            spans.append((workspace, self.get_workspace_size()))
            require(all(type(at) is int and at % 16 == 0 for at, _ in spans), "misaligned")
            allocations = [machine.find(*span) for span in spans]
            require(all(a and a.device is not None for a in allocations), "not device memory")
            for index, (start, size) in enumerate(spans[len(self._inputs) :], len(self._inputs)):
                overlaps = (-size < start - at < more for at, more in spans[:index])
                require(not any(overlaps), "what it writes overlaps another operand")
            if queue.captured is not None:
                can = self._has_run and cudnn.faults.get(self._method) != "uncapturable"
                require(can, "CUDNN_STATUS_EXECUTION_FAILED: loading a kernel during a capture")
            self._has_run = True
            cudnn.executed[self._method] += 1
            machine.launched.append((self._method, ()))
            machine.submit(queue, lambda: machine.idle or self._run(spans), allocations)

        def _run(self, spans):
            import torch

            arrays = [each._at(at) for each, (at, _) in zip(self._tensors, spans, strict=False)]
            inputs = [array.double().contiguous() for array in arrays[: len(self._inputs)]]
            fault, error = cudnn.faults.get(self._method), 0.0
            if numerical_note.TENSOR_CORE in self._notes:  # TF32 has 10 bits of fraction.
                bits = [each.float().view(torch.int32) for each in inputs[:2]]
                inputs[:2] = [((b + 0x1000) & -0x2000).view(torch.float32).double() for b in bits]
            if numerical_note.NONDETERMINISTIC in self._notes or fault == "unrepeatable":
                error = rng.uniform(0, 1e-3)
            for out, result in zip(arrays[len(inputs) :], self._compute(*inputs), strict=True):
                out.copy_(result * (1.1 if fault == "wrong" else 1 + error))
            ctypes.memset(spans[-1][0], 0xFF, spans[-1][1])

    cudnn.pygraph, cudnn.tensor = pygraph, tensor
    cudnn.create_handle, cudnn.set_stream = create_handle, set_stream
    cudnn.data_type, cudnn.heur_mode, cudnn.numerical_note = data_type, heur_mode, numerical_note
    cudnn.cudnnGraphNotSupportedError = cudnnGraphNotSupportedError
    cudnn.backend_version = lambda: version
    cudnn.backend_version_string = lambda: (
        f"{version // 10000}.{version // 100 % 100}.{version % 100}"
    )
    return cudnn

"""nbkit's calls on the real cuDNN, which can check them, and even plan them, without a GPU.

`make test-full` runs this in an environment that has the extra `cuda13`.
"""

import enum
import inspect
import json
import re

import pytest

from benchmarks.workloads import LARGE
from nbkit.backend import BFLOAT16, FLOAT32
from nbkit.backend.cuda.cudnn import calls, frontend
from nbkit.backend.cuda.cudnn.samples import samples
from tests.cuda.emulation.cudnn import make_cudnn
from tests.support import devices

H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "totalGlobalMem": 85 * 10**9,
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
    "memoryBusWidth": 5120,
    "l2CacheSize": 50 * 2**20,
    "supportCoopLaunch": 1,
    "isTccDriver": 0,
    "pciDeviceId": 0,
    "cudaDeviceId": 0,
}


@pytest.fixture(scope="module")
def cudnn():
    return frontend.load()


def described(cudnn, call):
    card = cudnn.create_device_properties(json.dumps(H100))
    return frontend.describe(cudnn, call, device_property=card, sm_version=90)


def check(cudnn, operations, tensor_cores=True):
    """cuDNN compiles its products of matrices and its attention on use, which takes a driver."""
    offers = (
        offer
        for op in operations
        if calls.suits(op, 0, cudnn.backend_version())
        for offer in calls.offers(op)
    )
    for call in dict.fromkeys(calls.translate(offer)[0].call for offer in offers):
        graph = described(cudnn, call)
        if call.method.startswith("conv"):
            frontend.select(cudnn, graph, tensor_cores)
            graph.build_plans()
            assert graph.get_workspace_size() <= frontend.MOST_WORKSPACE


@pytest.mark.parametrize(
    ("dtype", "tensor_cores"), [(FLOAT32, False), (FLOAT32, True), (BFLOAT16, True)]
)
def test_each_kind_of_call_is_accepted(cudnn, dtype, tensor_cores):
    check(cudnn, samples(dtype).values(), tensor_cores)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", LARGE)
def test_an_h100_has_a_deterministic_plan_for_each_large_convolution(cudnn, name, precision):
    device, operations = devices.make("emulated", idle=True, memory=2**36), []

    def keep(planned):
        operations.extend(planned)
        raise InterruptedError  # Before the memory is taken.

    device.prepare = keep
    with pytest.raises(InterruptedError):
        LARGE[name].run(device, precision)
    chosen = [
        op for op in operations if calls.suits(op, calls.FEWEST_FLOP, cudnn.backend_version())
    ]
    assert sum(map(calls.flop, chosen)) > 0.85 * sum(map(calls.flop, operations))
    check(cudnn, chosen)


@pytest.mark.parametrize("name", ["convolution", "convolution's input gradient", "matrix product"])
def test_it_refuses_wrong_shapes_as_the_stand_in_does(cudnn, name):
    call = calls.translate(samples(BFLOAT16)[name])[0].call
    (label, first), second = call.inputs
    dims = (*first.dims[:2], first.dims[2] - 8, *first.dims[3:])
    if name != "matrix product":
        dims, (_, _, height, width) = (2, 24, *first.dims[2:]), first.dims
        first = first._replace(strides=(24 * height * width, 1, 24 * width, 24))
    wrong = call._replace(inputs=((label, first._replace(dims=dims)), second))
    with pytest.raises(RuntimeError, match="BAD_PARAM"):
        described(cudnn, wrong)
    with devices.use("emulated-cudnn") as device, pytest.raises(RuntimeError, match="BAD_PARAM"):
        device.cudnn.handle.plan(wrong, True)


def real_parameters(function):
    """Compiled functions state theirs in the docstring, the first overload first."""
    if inspect.isfunction(function):
        return list(inspect.signature(function).parameters)
    line = next(line for line in function.__doc__.splitlines() if " -> " in line)
    return re.findall(r"(?:\(|, )(\w+): ", line)


def test_the_stand_in_has_the_real_names_and_signatures(cudnn):
    ours, checked = make_cudnn(None), 0
    for name, member in vars(ours).items():
        if name.startswith("_") or name in ("faults", "executed"):
            continue
        real = getattr(cudnn, name)
        if isinstance(member, enum.EnumMeta):
            assert member.__members__.keys() <= real.__members__.keys()
            continue
        pairs = [(member, real)] if inspect.isfunction(member) else []
        for key, method in vars(member).items():
            if not key.startswith("_") or (name, key) == ("pygraph", "__init__"):
                pairs.append((method, getattr(real, key)))
        for mine, theirs in pairs:
            parameters, names = inspect.signature(mine).parameters, real_parameters(theirs)
            if name == "tensor" or "arg0" in names:  # These take no keywords.
                assert len(parameters) == len(names), mine
                continue
            positional = [key for key, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
            assert names[: len(positional)] == positional, mine
            assert set(parameters) <= set(names), mine
            checked += 1
    assert checked > 15

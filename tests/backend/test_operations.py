"""Every operation, on every set of kernels, against PyTorch or NumPy in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nbkit.backend import BFLOAT16, FLOAT32, elementwise, ops
from nbkit.backend.elementwise import (
    Apply,
    Constant,
    Elementwise,
    Function,
    Layout,
    Read,
    Reduce,
    Write,
)
from tests.support.devices import VARIANTS
from tests.support.harness import Bench
from tests.support.twins import from_torch, to_torch

CURVES = {
    ops.IDENTITY: lambda x: x,
    ops.Activation(ops.ActivationKind.LEAKY, 0.0): torch.relu,
    ops.Activation(ops.ActivationKind.LEAKY, 0.25): lambda x: F.leaky_relu(x, 0.25),
    ops.Activation(ops.ActivationKind.TANH): torch.tanh,
    ops.Activation(ops.ActivationKind.SIGMOID): torch.sigmoid,
}

# Batch, height, width, image channels, feature channels, kernel, stride, padding, dilation.
CHOSEN = [
    (1, 1, 1, 1, 1, 1, 1, 0, 1),
    (5, 1, 1, 130, 70, 1, 1, 0, 1),
    (2, 8, 8, 32, 64, 3, 2, 1, 1),
    (2, 16, 16, 3, 32, 4, 2, 1, 1),
    (2, 4, 4, 48, 128, 3, 1, 1, 1),
    (3, 17, 21, 32, 80, 3, 1, 1, 1),  # Winograd on a CPU: odd sides, and then other paddings.
    (1, 7, 6, 64, 32, 3, 1, 0, 1),
    (1, 12, 11, 32, 267, 3, 1, 1, 1),  # Its weight gradient takes the features in three lots.
    (2, 4, 5, 32, 32, 3, 1, 3, 1),
    (9, 16, 16, 20, 44, 4, 2, 1, 1),  # Kernels in parts, and channels that fill no register.
    (7, 21, 19, 33, 50, 3, 2, 1, 1),
    (2, 19, 22, 24, 24, 5, 1, 2, 1),
    (2, 20, 20, 18, 36, 7, 1, 3, 1),
    (3, 25, 31, 40, 35, 6, 3, 2, 1),
    (45, 20, 20, 16, 12, 3, 1, 1, 1),  # Each slice of its weight gradient has several blocks.
    (1, 13, 11, 32, 9, 3, 1, 1, 1),
    (1, 12, 12, 1, 64, 5, 1, 2, 1),
    (1, 9, 9, 16, 1, 3, 1, 1, 1),
    (3, 7, 5, 4, 5, 1, 3, 0, 1),  # The stride skips pixels.
    (1, 2, 3, 2, 3, 2, 2, 4, 1),  # Some outputs see only padding.
    (1, 3, 300, 3, 4, 3, 1, 1, 1),
    (1, 64, 65, 68, 4, 1, 1, 0, 1),
    (1, 80, 80, 43, 43, 1, 1, 0, 1),
    (1, 47, 51, 16, 32, 1, 1, 0, 1),  # Matrix products on a CPU: an odd number of rows,
    (1, 3, 33, 2100, 17, 1, 1, 0, 1),  # a depth in two chunks,
    (2, 5, 11, 70, 1100, 1, 1, 0, 1),  # and several blocks of columns.
    (6, 30, 26, 2, 3, 3, 1, 1, 1),  # Its weight gradient is summed in several parts.
]


def drawn(count):
    rng = np.random.default_rng(1)
    while count:
        channels = rng.choice([1, 2, 3, 5, 8, 9, 16, 17, 24, 40], 2)
        kernel, stride, dilation = rng.integers(1, 6), rng.integers(1, 4), rng.integers(1, 4)
        padding, sides = rng.integers(0, 4), rng.integers(1, 13, 2)
        if min(sides) + 2 * padding > dilation * (kernel - 1):
            count -= 1
            case = rng.integers(1, 4), *sides, *channels, kernel, stride, padding, dilation
            yield tuple(map(int, case))


@pytest.fixture
def bench(variant):
    return Bench(variant)


def random(rng, *shape, dtype=FLOAT32):
    values = torch.tensor(rng.standard_normal(shape))
    return values.to(getattr(torch, dtype)).float().numpy()


def torch_weight(weight):
    return torch.as_tensor(weight).double().movedim((-1, -2), (0, 1)).contiguous()


def in_both_types(cases, every):
    """All cases in float32, and one in `every` in bfloat16 too."""
    cases = list(cases)
    typed = [(case, FLOAT32) for case in cases] + [(case, BFLOAT16) for case in cases[::every]]
    return pytest.mark.parametrize(
        ("case", "dtype"), typed, ids=lambda x: str(x).replace(", ", "x")
    )


@in_both_types([*CHOSEN, *drawn(40)], 2)
def test_convolution_and_both_gradients(bench, rng, case, dtype):
    n, height, width, inputs, outputs, kernel, *sliding = case
    window = (ops.Window(*sliding),) * 2
    x = random(rng, n, height, width, inputs, dtype=dtype)
    w = random(rng, kernel, kernel, inputs, outputs, dtype=dtype)
    tx = to_torch(x).contiguous().requires_grad_()
    tw = torch.tensor(w.transpose(3, 2, 0, 1).copy(), dtype=torch.float64, requires_grad=True)
    ty = F.conv2d(tx, tw, None, *sliding)
    dy = random(rng, *from_torch(ty).shape, dtype=dtype)
    ty.backward(to_torch(dy))

    y, dx, dw = bench.blank(*dy.shape, dtype=dtype), bench.blank(*x.shape), bench.blank(*w.shape)
    x, w, dy = (bench.put(array, dtype) for array in (x, w, dy))
    summed = x if height % 2 else dy
    sums = bench.blank(summed.shape[3])
    bench.run(
        ops.Convolve(x, w, y, window),
        ops.Convolve(dy, w, dx, window, transposed=True),
        ops.WeightGradient(x, dy, dw, window, sums, sums_image=summed is x),
    )
    bench.close(sums, bench.get(summed).sum((0, 1, 2), float), least=1)
    bench.close(y, from_torch(ty))
    bench.close(dx, from_torch(tx.grad))
    bench.close(dw, tw.grad.permute(2, 3, 1, 0))


def grouped(count):
    """Channels for each group on both sides, the groups, and for each axis a size and a window."""
    rng = np.random.default_rng(2)
    yield 1, 1, 64, (20, 3, 1, 1, 1), (70, 3, 1, 1, 1)
    yield 1, 1, 3, (40, 11, 1, 0, 1), (150, 1, 1, 0, 1)
    yield 32, 32, 2, (6, 3, 1, 1, 1), (9, 3, 1, 1, 1)  # Winograd on a CPU.
    for _ in range(count):
        each = rng.choice([1, 1, 1, 2, 3, 8, 17], 2) if rng.random() < 0.6 else (1, 1)
        axes = []
        for kernel, stride, padding, dilation in rng.integers((1, 1, 0, 1), (5, 4, 3, 3), (2, 4)):
            side = max(dilation * (kernel - 1) + 1 - 2 * padding, 1) + rng.integers(0, 12)
            axes.append(tuple(map(int, (side, kernel, stride, padding, dilation))))
        yield *map(int, (*each, rng.choice([1, 2, 3, 5, 16, 19]))), *axes


SAME = 3, 1, 1, 1
CHOSEN_VOLUMES = [  # As `grouped` gives them. On a CPU, the wide ones take Winograd's method.
    (16, 16, 1, (27, *SAME), (7, *SAME), (9, *SAME)),  # Blocks of cubes start inside a stack,
    (20, 35, 1, (3, *SAME), (12, *SAME), (15, *SAME)),  # or hold many stacks.
    (16, 70, 1, (16, *SAME), (8, *SAME), (7, *SAME)),  # Two stacks of cubes, one behind the other,
    (72, 72, 1, (18, *SAME), (4, *SAME), (7, *SAME)),  # and of squares.
    (8, 8, 1, (8, *SAME), (12, *SAME), (12, *SAME)),
    (32, 17, 1, (9, 3, 1, 0, 1), (10, 3, 1, 0, 1), (10, 3, 1, 0, 1)),
    (16, 24, 1, (7, 3, 1, 2, 2), (8, *SAME), (12, *SAME)),
    (16, 24, 1, (6, 5, 1, 2, 1), (8, 5, 1, 2, 1), (8, 5, 1, 2, 1)),
    (20, 32, 1, (10, 4, 2, 1, 1), (16, 4, 2, 1, 1), (16, 4, 2, 1, 1)),
    (16, 32, 1, (8, *SAME), (16, 4, 2, 1, 1), (16, 4, 2, 1, 1)),
    (24, 24, 1, (11, 2, 3, 0, 1), (8, *SAME), (12, *SAME)),  # The stride skips planes.
    (16, 16, 2, (5, *SAME), (8, *SAME), (8, *SAME)),
    (24, 24, 1, (1, *SAME), (12, *SAME), (12, *SAME)),  # Parts of the kernel meet only padding.
    (3, 5, 2, (2, 5, 1, 6, 3), (4, *SAME), (5, *SAME)),
    (24, 24, 1, (4, 1, 1, 0, 1), (8, *SAME), (12, *SAME)),  # Each plane by itself.
    (17, 20, 1, (3, 1, 1, 0, 1), (4, 1, 1, 0, 1), (5, 1, 1, 0, 1)),
    (17, 20, 1, (6, *SAME), (4, 1, 1, 0, 1), (5, 1, 1, 0, 1)),
    (16, 32, 1, (6, 2, 2, 0, 1), (24, 2, 2, 0, 1), (30, 2, 2, 0, 1)),
    (4, 4, 1, (7, 2, 2, 0, 1), (6, 2, 2, 0, 1), (6, 2, 2, 0, 1)),  # A plane is left over.
    (2, 16, 1, (5, 3, 1, 0, 1), (40, 1, 1, 0, 1), (33, 1, 1, 0, 1)),  # Bands are parts of planes.
    (1, 32, 1, (5, *SAME), (20, *SAME), (21, *SAME)),
    (16, 1, 1, (5, *SAME), (20, *SAME), (21, *SAME)),
    (1, 1, 48, (7, *SAME), (14, *SAME), (18, *SAME)),
]


def volumes(count):
    """Cases like those of `grouped`, with three axes or, one time in ten, with one."""
    rng = np.random.default_rng(4)
    for index in range(count):
        groups = rng.choice([1, 1, 1, 1, 2, 5])
        each = rng.choice([1, 2, 3, 8, 16, 19] if groups == 1 else [1, 1, 1, 3], 2)
        axes = []
        for _ in range(3 if index % 10 else 1):
            kernel, stride, padding, dilation = rng.integers((1, 1, 0, 1), (5, 4, 4, 3))
            if rng.random() < 0.4:
                kernel, stride, padding, dilation = SAME
            side = max(dilation * (kernel - 1) + 1 - 2 * padding, 1) + rng.integers(0, 9)
            axes.append(tuple(map(int, (side, kernel, stride, padding, dilation))))
        yield *map(int, (*each, groups)), *axes


@in_both_types([*grouped(24), *volumes(30)], 2)
def test_grouped_and_oblong_convolutions_of_any_rank(bench, rng, case, dtype):
    check_convolution(bench, rng, case, dtype)


@pytest.mark.parametrize("variant", [v for v in VARIANTS if "emulated" not in v], indirect=True)
@in_both_types(CHOSEN_VOLUMES, 3)
def test_volumes_that_take_each_way_of_the_cpu_kernels(bench, rng, case, dtype):
    check_convolution(bench, rng, case, dtype)


@pytest.mark.parametrize("case", CHOSEN_VOLUMES, ids=lambda x: str(x).replace(", ", "x"))
@pytest.mark.parametrize("variant", [v for v in VARIANTS if "cpu" in v][:1], indirect=True)
def test_no_bit_of_a_volume_depends_on_the_number_of_threads(threads, variant, case):
    results = []
    for count in 1, 2, 7:
        threads(count)
        bench, rng = Bench(variant), np.random.default_rng(0)
        results.append(check_convolution(bench, rng, case, FLOAT32))
    assert results[0] == results[1] == results[2]


def check_convolution(bench, rng, case, dtype):
    """Compare a convolution and its gradients with PyTorch's, and return their bytes."""
    inputs, outputs, groups, *axes = case
    sides, kernel, *sliding = zip(*axes, strict=True)
    windows = tuple(ops.Window(*axis[2:]) for axis in axes)
    x = random(rng, 2, *sides, inputs * groups, dtype=dtype)
    w = random(rng, *kernel, inputs, outputs * groups, dtype=dtype)
    tx = to_torch(x).contiguous().requires_grad_()
    tw = torch.tensor(w, dtype=torch.float64, requires_grad=True)
    ty = getattr(F, f"conv{len(axes)}d")(tx, torch_weight(tw), None, *sliding, groups)
    dy = random(rng, *from_torch(ty).shape, dtype=dtype)
    ty.backward(to_torch(dy))

    y, dx, dw = bench.blank(*dy.shape, dtype=dtype), bench.blank(*x.shape), bench.blank(*w.shape)
    x, w, dy = (bench.put(array, dtype) for array in (x, w, dy))
    summed = x if sides[0] % 2 else dy
    sums = bench.blank(summed.shape[-1]) if groups == 1 else None
    bench.run(
        ops.Convolve(x, w, y, windows),
        ops.Convolve(dy, w, dx, windows, transposed=True),
        ops.WeightGradient(x, dy, dw, windows, sums, sums_image=summed is x),
    )
    bench.close(y, from_torch(ty))
    bench.close(dx, from_torch(tx.grad))
    bench.close(dw, tw.grad)
    if sums:
        bench.close(sums, bench.get(summed).reshape(-1, sums.size).sum(0, float), least=1)
    return [bench.get(out).tobytes() for out in filter(None, (y, dx, dw, sums))]


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("channels", [1, 16, 70])
@pytest.mark.parametrize(
    "sliding",
    [
        ((2, 2), (2, 2), (0, 0)),
        ((3, 2), (2, 1), (1, 1)),
        ((2, 2, 2), (2, 2, 2), (0, 0, 0)),
        ((1, 2, 2), (1, 2, 2), (0, 0, 0)),
        ((4, 1, 3), (4, 2, 3), (0, 0, 1)),
        ((3, 2, 2), (2, 2, 2), (1, 0, 0)),
    ],
    ids=str,
)
def test_max_pool_gives_ties_to_the_first(bench, rng, channels, sliding, dtype):
    rank = len(sliding[0])
    x = rng.integers(-3, 0, (2, *(6, 7, 9)[-rank:], channels)).astype(np.float32)
    tx = to_torch(x).contiguous().requires_grad_()
    ty = getattr(F, f"max_pool{rank}d")(tx, *sliding)
    dy = random(rng, *from_torch(ty).shape, dtype=dtype)
    ty.backward(to_torch(dy))
    y, dx = (bench.blank(*like.shape, dtype=dtype) for like in (dy, x))
    x, dy, windows = bench.put(x, dtype), bench.put(dy, dtype), tuple(map(ops.Window, *sliding[1:]))
    bench.run(
        ops.MaxPool(x, y, sliding[0], windows),
        ops.MaxPoolGradient(x, y, dy, dx, sliding[0], windows),
    )
    bench.close(y, from_torch(ty))
    bench.close(dx, from_torch(tx.grad))


@in_both_types([(1, 1, 1, 1), (3, 5, 7, 2), (2, 101, 34, 70), (1, 9, 2101, 40), (2, 400, 6, 3)], 1)
def test_matmul(bench, rng, case, dtype):
    count, m, k, n = case
    a, b = random(rng, count, m, k, dtype=dtype), random(rng, count, k, n, dtype=dtype)
    outs = [bench.blank(count, m, n, dtype=result) for result in {dtype, FLOAT32}]
    bench.run(*(ops.Matmul(bench.put(a, dtype), bench.put(b, dtype), out) for out in outs))
    for out in outs:
        bench.close(out, a.astype(float) @ b)


# Batch, heads, queries, keys, width, the values' width, the mask's first sides, and causality.
ATTENTION = [
    (1, 1, 1, 1, 1, 1, None, False),
    (2, 3, 5, 7, 4, 6, (2, 1, 1), False),
    (1, 2, 70, 70, 64, 64, None, False),
    (1, 1, 140, 270, 19, 9, (1, 1, 140), False),  # Several blocks of both.
    (1, 2, 270, 135, 8, 8, None, True),
    (2, 2, 33, 150, 16, 130, (1, 2, 33), True),
    (9, 2, 12, 140, 5, 5, (9, 2, 12), False),
]


@in_both_types(ATTENTION, 2)
def test_attention_and_its_gradient(bench, rng, case, dtype):
    batch, heads, queries, keys, width, value_width, masked, causal = case
    sides = (queries, width), (keys, width), (keys, value_width), (queries, value_width)
    *operands, dy = (random(rng, batch, length, heads, w, dtype=dtype) for length, w in sides)
    added, mask = np.zeros((1, 1, queries, keys)), None
    if masked:
        added = np.where(rng.random((*masked, keys)) < 0.3, -np.inf, random(rng, *masked, keys))
        added[0, 0, 0] = -np.inf  # A query that sees nothing,
        added[-1, -1, -1, : keys - 3] = -np.inf  # and one that sees nothing for a whole block.
        mask = bench.put(added)
    if causal:
        added = np.where(np.tri(queries, keys), added, -np.inf)
    leaves = [torch.tensor(x).double().transpose(1, 2).requires_grad_() for x in operands]
    expected = F.scaled_dot_product_attention(*leaves, torch.tensor(added).double(), scale=0.3)
    expected.backward(torch.tensor(dy).double().transpose(1, 2))

    y, *found = (bench.blank(*like.shape, dtype=dtype) for like in (dy, *operands))
    log_sums = bench.blank(batch, heads, queries)
    shared = *(bench.put(x, dtype) for x in operands), mask, y, log_sums, 0.3, causal
    bench.run(ops.Attention(*shared), ops.AttentionGradient(*shared, bench.put(dy, dtype), *found))
    bench.close(y, expected.detach().transpose(1, 2), coarse=dtype == BFLOAT16)
    for actual, leaf in zip(found, leaves, strict=True):  # These use the rounded `y`.
        bench.close(actual, leaf.grad.transpose(1, 2), least=1, coarse=dtype == BFLOAT16)
    sums = torch.logsumexp(0.3 * leaves[0] @ leaves[1].mT + torch.tensor(added), 3).detach().numpy()
    np.testing.assert_allclose(
        bench.get(log_sums),
        np.where(sums == -np.inf, np.inf, sums),
        atol=2e-2 if "tf32" in bench.device.arithmetic else 2e-5,
    )


@pytest.mark.parametrize("shape", [(1, 40, 19), (30, 5, 3), (9, 70, 128)])
def test_gather_and_its_transpose_skip_no_repeat_and_mark_a_wrong_index(bench, rng, shape):
    x, weights = random(rng, *shape), random(rng, 23, 2)
    indices, dy = rng.integers(0, shape[1], (23, 2)), random(rng, shape[0], 23, shape[2])
    matrix = (weights[..., None] * (indices[..., None] == np.arange(shape[1]))).sum(1, float)
    y, dx, tables = (
        bench.blank(*dy.shape),
        bench.blank(*shape),
        (bench.put(indices), bench.put(weights)),
    )
    wrong, marked = (
        bench.put([[-1], [shape[1]], [0.5], [np.nan], [0]]),
        bench.blank(shape[0], 5, shape[2]),
    )
    bench.run(
        ops.Gather(bench.put(x), *tables, y),
        ops.Gather(bench.put(dy), *tables, dx, transposed=True),
        ops.Gather(bench.put(x), wrong, None, marked),
    )
    bench.close(y, matrix @ x)
    bench.close(dx, matrix.T @ dy)
    assert np.isnan(bench.get(marked)[:, :4]).all()
    np.testing.assert_array_equal(bench.get(marked)[:, 4], x[:, 0])


def derivative(activation, at):
    """The curve's output at `at`, and its slope there."""
    x = torch.tensor(at, dtype=torch.float64, requires_grad=True)
    y = CURVES[activation](x)
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("inputs", "channels", "stride", "groups"),
    [
        (7, 3, 2, 1),
        (7, 19, 2, 1),
        (32, 48, 1, 1),
        (40, 35, 2, 1),
        (20, 20, 1, 20),
        (30, 12, 2, 6),
        (18, 35, 0, 1),
    ],
)
@in_both_types([(0, 2), (1, None), (3, None), (4, 2), (0, 3), (2, 1), (0, 1, 5), (2, None, 2)], 3)
def test_fused_bias_addend_activation_and_gate(
    bench, rng, transposed, inputs, channels, stride, groups, case, dtype
):
    first, second, *depth = case
    kernel, padding = (3, 1) if stride else (1, 0)  # 0 stands for 1×1.
    x, bias = random(rng, 2, *depth, 7, 8, inputs, dtype=dtype), random(rng, channels)
    stride, rank = stride or 1, x.ndim - 2
    sides = (channels // groups, inputs) if transposed else (inputs // groups, channels)
    w = random(rng, *[kernel] * rank, *sides, dtype=dtype) / 8
    convolve = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    tw, tb = torch_weight(w), torch.tensor(bias).double()
    activation = list(CURVES)[first]
    sums = convolve(to_torch(x), tw, tb, stride, padding, groups=groups)
    gated = {}
    if groups == 1 and first != 1:
        addend = random(rng, *from_torch(sums).shape, dtype=dtype)
        gated["addend"], sums = bench.put(addend, dtype), sums + to_torch(addend)
    expected = from_torch(CURVES[activation](sums))
    if second is not None:
        gate, slope = derivative(list(CURVES)[second], random(rng, *expected.shape, dtype=dtype))
        gated |= {"gate": bench.put(gate, dtype), "gate_activation": list(CURVES)[second]}
        expected = expected * slope
    out, window = bench.blank(*expected.shape, dtype=dtype), (ops.Window(stride, padding),) * rank
    arguments = bench.put(x, dtype), bench.put(w, dtype), out, window, transposed, bench.put(bias)
    bench.run(ops.Convolve(*arguments, activation, **gated))
    bench.close(out, expected)


FUNCTIONS = {  # Each one's oracle, and its error beyond 2e-6 of the result.
    Function.ABS: (torch.abs, 0),
    Function.ROUND: (torch.round, 0),
    Function.EXP: (torch.exp, 2e-38),
    Function.LOG: (torch.log, 0),
    Function.SQRT: (torch.sqrt, 0),
    Function.TANH: (torch.tanh, 0),
    Function.SIGMOID: (torch.sigmoid, 2e-38),
    Function.SOFTPLUS: (lambda x: F.softplus(x, threshold=40), 2e-38),
    Function.NORMAL_CDF: (torch.special.ndtr, 3e-7),
    Function.SIN: (torch.sin, 1e-6),
    Function.COS: (torch.cos, 1e-6),
}


def test_functions_from_tiny_to_huge_and_of_nan(bench):
    sizes = np.concatenate([np.geomspace(1e-6, 1e4, 4500), [0.5, 1.5, 88.7, 89, 1e30, np.inf]])
    x = np.concatenate([sizes, -sizes, [0, np.nan]]).astype(np.float32)
    flat, outs = Layout((1,)), [bench.blank(x.size) for _ in FUNCTIONS]
    values = Read(bench.put(x), flat), *(Apply(function, (0,)) for function in FUNCTIONS)
    writes = tuple(Write(1 + index, out, flat) for index, out in enumerate(outs))
    bench.run(Elementwise(x.shape, values, writes))
    for (function, (oracle, error)), out in zip(FUNCTIONS.items(), outs, strict=True):
        valid = ~(abs(x) > 1e4) if function in (Function.SIN, Function.COS) else ...
        expected = oracle(torch.tensor(x).double()).float().numpy()
        np.testing.assert_allclose(
            bench.get(out)[valid], expected[valid], 2e-6, error, err_msg=function.name
        )


def reductions(count):
    rng = np.random.default_rng(3)
    yield from [((9001, 3), (0,)), ((70_001,), (0,)), ((3, 3000), (0,)), ((3, 3000), (1,))]
    yield from [((2100, 32), (1,)), ((2, 900, 40), (1,)), ((40, 3, 1100), (0, 2))]
    for _ in range(count):
        shape = tuple(rng.choice([2, 3, 5, 16, 37], rng.integers(1, 4)).tolist())
        yield shape, tuple(np.nonzero(rng.random(len(shape)) < 0.5)[0].tolist()) or (0,)


@pytest.mark.parametrize(("shape", "axes"), list(reductions(8)), ids=str)
def test_sums_and_maxima_over_any_axes_beside_a_write(bench, rng, shape, axes):
    x, dense = random(rng, *shape) + 0.5, Layout.dense(shape)
    expected = np.square(x, dtype=float)
    squares, sums, most = bench.blank(*shape), *(bench.blank(*x.sum(axes).shape) for _ in "ab")
    values = Read(bench.put(x), dense), Apply(Function.MULTIPLY, (0, 0))
    totals = Reduce(1, sums, 0.5), Reduce(0, most, maximum=True)
    bench.run(Elementwise(shape, values, (Write(1, squares, dense),), totals, axes))
    np.testing.assert_allclose(bench.get(squares), expected, rtol=1e-6)
    np.testing.assert_allclose(bench.get(sums), 0.5 * expected.sum(axes), rtol=2e-6)
    np.testing.assert_array_equal(bench.get(most), x.max(axes))


def test_a_maximum_keeps_nan(bench):
    x, most = np.zeros((3, 5000)), bench.blank(3)
    x[0, 0] = x[1, 4321] = np.nan
    values = (Read(bench.put(x), Layout.dense(x.shape)),)
    bench.run(Elementwise(x.shape, values, (), (Reduce(0, most, maximum=True),), (1,)))
    np.testing.assert_array_equal(bench.get(most), [np.nan, np.nan, 0])


@pytest.mark.parametrize("rank", range(1, 7))
def test_copy_of_a_permuted_block_into_a_zeroed_buffer(bench, rng, rank):
    x = random(rng, *rng.integers(2, 2 + 3000 ** (1 / rank), rank).tolist())
    order = rng.permutation(rank).tolist()
    block = x[1:].transpose(order)
    expected = np.pad(block, [(0, 0)] * (rank - 1) + [(2, 1)])
    strides = Layout.dense(x.shape).strides
    source = Read(bench.put(x), Layout(tuple(strides[axis] for axis in order), strides[0]))
    out = bench.blank(*expected.shape)
    target = Write(0, out, Layout.dense(expected.shape)._replace(offset=2))
    bench.run(elementwise.fill(out, 0), Elementwise(block.shape, (source,), (target,)))
    np.testing.assert_array_equal(bench.get(out), expected)


@pytest.mark.parametrize(
    ("values", "before", "after"),
    [([1, -3e38], 0, 0), ([1, np.nan], 0, 1), ([-np.inf, 1], 0, 1), ([1, 2], 1, 1)],
)
def test_guard_halts_and_stays_halted(bench, values, before, after):
    halted = bench.put([before])
    bench.run(ops.Guard(bench.put(values), halted))
    assert bench.get(halted)[0] == after


@pytest.mark.parametrize("rule", ops.Rule)
@pytest.mark.parametrize(("halted", "active"), [(0, 1), (1, 1), (0, 0)])
def test_update_matches_its_definition_unless_halted_or_frozen(bench, rng, rule, halted, active):
    from nbkit.backend.reference import rules

    rows = 2 if rule in (ops.Rule.ADAM, ops.Rule.RMSPROP) else 1
    w, g, state = random(rng, 9001), random(rng, 9001), abs(random(rng, rows, 9001))
    s = ops.Settings(active, 0.1, 0.8, 1, 0.01, 0.02, 50, 1.5, 2, 0.1, 1e-3, 1.2, 1.3, 0.99)
    buffers = [bench.put(a) for a in (w, g, state, s, [np.square(g).sum()], [halted])]
    bench.run(ops.Update(*buffers, rule))
    w, state = w.astype(np.float64), state.astype(np.float64)
    if active and not halted:
        rules.apply(rules.RULES[rule], w, g.astype(np.float64), state, s, np.square(g).sum())
    np.testing.assert_allclose(bench.get(buffers[0]), w, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(bench.get(buffers[2]), state, rtol=1e-5, atol=1e-6)


def test_a_program_may_replace_what_it_reads(bench, rng):
    x, flat = random(rng, 8201), Layout((1,))
    out = bench.put(x)
    values = Read(out, flat), Constant(3), Apply(Function.ADD, (0, 1))
    bench.run(Elementwise(x.shape, values, (Write(2, out, flat),)))
    np.testing.assert_array_equal(bench.get(out), x + 3)


def test_rounding_to_bfloat16_is_pytorchs(bench, rng):
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-30, 0, np.inf, np.nan])
    x = np.concatenate([ties, -ties, random(rng, 1001) * 10.0 ** rng.integers(-9, 9, 1001)])
    x, flat = x.astype(np.float32), Layout((1,))
    stored, rounded = bench.blank(x.size, dtype=BFLOAT16), bench.blank(x.size)
    values = Read(bench.put(x), flat), Apply(Function.BFLOAT16, (0,))
    bench.run(Elementwise(x.shape, values, (Write(0, stored, flat), Write(1, rounded, flat))))
    for out in stored, rounded:
        np.testing.assert_array_equal(bench.get(out), torch.tensor(x).bfloat16().float())


@pytest.mark.parametrize(("shape", "axes"), list(reductions(3)), ids=str)
def test_a_program_mixes_types_and_layouts(bench, rng, shape, axes):
    x, y = random(rng, *shape, dtype=BFLOAT16), random(rng, *shape[::-1], dtype=BFLOAT16)
    bias, dense = random(rng, shape[-1]), Layout.dense(shape)
    turned = Layout(Layout.dense(y.shape).strides[::-1])
    values = (
        Read(bench.put(x, BFLOAT16), dense),
        Read(bench.put(y, BFLOAT16), turned),
        Read(bench.put(bias), Layout((0,) * (len(shape) - 1) + (1,))),
        Apply(Function.MULTIPLY, (0, 1)),
        Apply(Function.ADD, (3, 2)),
    )
    outs = bench.blank(*shape, dtype=BFLOAT16), bench.blank(*y.shape, dtype=BFLOAT16)
    writes, sums = (
        (Write(4, outs[0], dense), Write(3, outs[1], turned)),
        bench.blank(*x.sum(axes).shape),
    )
    bench.run(Elementwise(shape, values, writes, (Reduce(3, sums),), axes))
    bench.close(outs[0], x * y.T + bias)
    bench.close(outs[1], x.T * y)
    bench.close(sums, (x * y.T).sum(axes, float), least=10)


@pytest.mark.parametrize("channels", [1, 19])
def test_a_relu_and_its_gradient_give_zero_for_infinities(bench, channels):
    relu, flat, plain = (
        ops.Activation(ops.ActivationKind.LEAKY, 0.0),
        Layout((1,)),
        (ops.Window(),) * 2,
    )
    x = np.repeat([-np.inf, np.inf, np.nan, 0, -1], channels).reshape(1, 1, 5, channels)
    tx = torch.tensor(x, requires_grad=True)
    (ty := torch.relu(tx)).backward(torch.full_like(tx, np.inf))
    outs, zeros = [bench.blank(*x.shape) for _ in range(4)], bench.put(np.zeros(x.shape))
    x, dy = bench.put(x), bench.put(np.full(x.shape, np.inf))
    weight = bench.put(np.zeros((1, 1, channels, channels)))
    values = Read(x, flat), Read(dy, flat), Constant(0), Apply(Function.LEAKY, (0, 2))
    values += (Apply(Function.LEAKY_GRADIENT, (1, 3, 2)),)
    bench.run(
        Elementwise((x.size,), values, (Write(3, outs[0], flat), Write(4, outs[1], flat))),
        ops.Convolve(zeros, weight, outs[2], plain, activation=relu, addend=x),
        ops.Convolve(zeros, weight, outs[3], plain, gate=outs[2], gate_activation=relu, addend=dy),
    )
    for out, expected in zip(outs, [ty.detach(), tx.grad] * 2, strict=True):
        np.testing.assert_array_equal(bench.get(out), expected)

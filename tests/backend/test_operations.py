"""Every operation, on every set of kernels, against PyTorch or NumPy in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nbkit.backend import ops
from tests.support.harness import Bench
from tests.support.twins import from_torch, to_torch

CURVES = {
    ops.IDENTITY: lambda x: x,
    ops.Activation(ops.Curve.LEAKY, 0.0): torch.relu,
    ops.Activation(ops.Curve.LEAKY, 0.25): lambda x: F.leaky_relu(x, 0.25),
    ops.Activation(ops.Curve.TANH): torch.tanh,
    ops.Activation(ops.Curve.SIGMOID): torch.sigmoid,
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
    (2, 4, 5, 32, 32, 3, 1, 3, 1),
    (1, 13, 11, 32, 9, 3, 1, 1, 1),
    (1, 12, 12, 1, 64, 5, 1, 2, 1),
    (1, 9, 9, 16, 1, 3, 1, 1, 1),
    (3, 7, 5, 4, 5, 1, 3, 0, 1),  # The stride skips pixels.
    (1, 2, 3, 2, 3, 2, 2, 4, 1),  # Some outputs see only padding.
    (1, 3, 300, 3, 4, 3, 1, 1, 1),
    (1, 64, 65, 4, 68, 1, 1, 0, 1),  # Enough pixels for a GPU's widest tiles, each way.
    (1, 64, 65, 68, 4, 1, 1, 0, 1),
    (1, 80, 80, 43, 43, 1, 1, 0, 1),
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


def random(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("case", [*CHOSEN, *drawn(40)], ids=lambda case: "x".join(map(str, case)))
def test_convolution_and_both_gradients(bench, rng, case):
    n, height, width, inputs, outputs, kernel, *sliding = case
    window = ops.Window(*sliding)
    x, w = random(rng, n, height, width, inputs), random(rng, kernel, kernel, inputs, outputs)
    tx = to_torch(x).contiguous().requires_grad_()
    tw = torch.tensor(w.transpose(3, 2, 0, 1).copy(), dtype=torch.float64, requires_grad=True)
    ty = F.conv2d(tx, tw, None, *sliding)
    dy = random(rng, *from_torch(ty).shape)
    ty.backward(to_torch(dy))

    y, dx, dw = bench.blank(*dy.shape), bench.blank(*x.shape), bench.blank(*w.shape)
    x, w, dy = bench.put(x), bench.put(w), bench.put(dy)
    bench.run(
        ops.Convolve(x, w, y, window),
        ops.Convolve(dy, w, dx, window, transposed=True),
        ops.WeightGradient(x, dy, dw, window),
    )
    bench.close(y, from_torch(ty))
    bench.close(dx, from_torch(tx.grad))
    bench.close(dw, tw.grad.permute(2, 3, 1, 0))


def derivative(activation, at):
    """The curve's output at `at`, and its slope there."""
    x = torch.tensor(at, dtype=torch.float64, requires_grad=True)
    y = CURVES[activation](x)
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("inputs", "channels", "stride"), [(7, 3, 2), (7, 19, 2), (32, 48, 1)])
@pytest.mark.parametrize(
    ("first", "second"), [(1, None), (3, None), (4, 2), (0, 2), (0, 3), (2, 1)]
)
def test_fused_bias_activation_and_gate(
    bench, rng, transposed, inputs, channels, stride, first, second
):
    x, bias = random(rng, 2, 5, 6, inputs), random(rng, channels)
    w = (
        0.5
        / inputs**0.5
        * random(rng, 3, 3, *((channels, inputs) if transposed else (inputs, channels)))
    )
    convolve = F.conv_transpose2d if transposed else F.conv2d
    tw, tb = torch.tensor(w.transpose(3, 2, 0, 1)).double(), torch.tensor(bias).double()
    activation = list(CURVES)[first]
    expected = from_torch(CURVES[activation](convolve(to_torch(x), tw, tb, stride, 1)))
    gated = {}
    if second is not None:
        gate, slope = derivative(list(CURVES)[second], random(rng, *expected.shape))
        gated = {"gate": bench.put(gate), "gate_activation": list(CURVES)[second]}
        expected = expected * slope
    out, window = bench.blank(*expected.shape), ops.Window(stride, 1)
    arguments = bench.put(x), bench.put(w), out, window, transposed, bench.put(bias), activation
    bench.run(ops.Convolve(*arguments, **gated))
    bench.close(out, expected)


@pytest.mark.parametrize("activation", CURVES)
def test_activations_from_tiny_to_huge(bench, rng, activation):
    sizes = np.concatenate([np.geomspace(1e-6, 200, 4500), [1e30]])
    x = np.concatenate([sizes, -sizes, [0]]).astype(np.float32)
    expected, slope = derivative(activation, x)
    dy, y, dx = random(rng, x.size), bench.blank(x.size), bench.blank(x.size)
    bench.run(ops.Activate(bench.put(x), y, activation), ops.Gate(bench.put(dy), y, dx, activation))
    np.testing.assert_allclose(bench.get(y), expected, rtol=2e-6, atol=1e-30)
    np.testing.assert_allclose(bench.get(dx), dy * slope, atol=2e-6)


@pytest.mark.parametrize("activation", CURVES)
def test_activations_pass_nan_on(bench, activation):
    y = bench.put(np.zeros(40))
    bench.run(ops.Activate(bench.blank(40), y, activation))
    assert np.isnan(bench.get(y)).all()


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (9001, 3), (700, 40), (3, 300), (2100, 16)])
def test_sums(bench, rng, shape):
    x = random(rng, *shape) + 0.5
    by_channel, norm = bench.blank(shape[1]), bench.blank(1)
    bench.run(ops.ChannelSum(bench.put(x), by_channel), ops.SquaredNorm(bench.put(x), norm))
    np.testing.assert_allclose(bench.get(by_channel), x.sum(0, np.float64), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(bench.get(norm), np.square(x, dtype=np.float64).sum(), rtol=1e-5)


@pytest.mark.parametrize("size", [1, 77, 20_001])
@pytest.mark.parametrize(
    ("distance", "oracle"),
    [
        (ops.Distance.SQUARED, F.mse_loss),
        (ops.Distance.ABSOLUTE, F.l1_loss),
        (ops.Distance.CHARBONNIER, lambda x, y: torch.hypot(x - y, torch.tensor(1e-3)).mean()),
        (ops.Distance.BINARY, F.binary_cross_entropy_with_logits),
    ],
)
def test_losses(bench, rng, size, distance, oracle):
    x, target = random(rng, size), random(rng, size)
    target[1::5] = x[1::5]
    x[2::50] *= 100
    tx = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = oracle(tx, torch.tensor(target).double())
    expected.backward()
    value, gradient = bench.blank(1), bench.blank(size)
    bench.run(ops.Loss(bench.put(x), bench.put(target), value, gradient, distance))
    np.testing.assert_allclose(bench.get(value), expected.item(), rtol=1e-5)
    np.testing.assert_allclose(bench.get(gradient), tx.grad, rtol=1e-5, atol=1e-6 / size)


@pytest.mark.parametrize("rank", range(1, 7))
def test_copy_of_a_permuted_block_into_a_zeroed_buffer(bench, rng, rank):
    x = random(rng, *rng.integers(2, 6, rank).tolist())
    order = rng.permutation(rank).tolist()
    block = x[1:].transpose(order)
    expected = np.pad(block, [(0, 0)] * (rank - 1) + [(2, 1)])
    strides = ops.Layout.dense(x.shape).strides
    source = ops.Layout(tuple(strides[axis] for axis in order), strides[0])
    target = ops.Layout.dense(expected.shape)._replace(offset=2)
    out = bench.blank(*expected.shape)
    bench.run(ops.Zero(out), ops.Copy(bench.put(x), out, block.shape, source, target))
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


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("shape", [(1, 2), (7, 41), (3, 30, 20, 5)])
def test_softmax_loss(bench, rng, shape, numbered):
    x, pixels = 30 * random(rng, *shape), np.prod(shape[:-1])
    target = rng.integers(0, shape[-1], (*shape[:-1], 1)) if numbered else rng.random(shape)
    tx = torch.tensor(x.reshape(pixels, -1), dtype=torch.float64, requires_grad=True)
    expected = F.cross_entropy(
        tx, torch.tensor(target.reshape(-1) if numbered else target.reshape(pixels, -1))
    )
    expected.backward()
    value, gradient = bench.blank(1), bench.blank(*shape)
    bench.run(ops.SoftmaxLoss(bench.put(x), bench.put(target), value, gradient))
    np.testing.assert_allclose(bench.get(value), expected.item(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(bench.get(gradient), tx.grad.reshape(shape), atol=1e-5 / pixels)


@pytest.mark.parametrize("halted", [0, 1])
def test_mix_in_place_unless_halted(bench, rng, halted):
    x, y = random(rng, 8201), random(rng, 8201)
    out = bench.put(x)
    bench.run(ops.Mix(out, bench.put(y), out, 0.5, -2.0, 3.0, bench.put([halted])))
    np.testing.assert_allclose(bench.get(out), x if halted else 0.5 * x - 2 * y + 3, atol=1e-5)

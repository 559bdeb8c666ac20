"""Results with cuDNN: on its stand-in or, where the tests are given a GPU, on that."""

import os

import numpy as np
import pytest

import nbkit as nk
from nbkit.backend import BFLOAT16, FLOAT32
from nbkit.backend.cuda import cudnn
from tests.backend import test_operations
from tests.support import devices, small
from tests.support.harness import Bench

KIND = "cuda" if "cuda" in os.environ.get("NBKIT_TEST_DEVICES", "") else "emulated"
both_types = pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])


class CudnnBench(Bench):
    """cuDNN's products are rounded to bfloat16 before our kernels finish them."""

    is_coarse = False

    def close(self, actual, expected, least=1e-6, coarse=False):
        super().close(actual, expected, least, coarse or self.is_coarse)


@pytest.fixture
def bench(request):
    """Afterwards it checks that cuDNN ran all that it was asked, or on a card refused it."""
    with devices.use(f"{KIND}-cudnn") as device:
        bench = CudnnBench(device)
        bench.is_coarse = request.node.callspec.params.get("dtype") == BFLOAT16
        yield bench
    verdicts = {verdict[:2] for verdict in device.cudnn.verdicts.values()}
    assert verdicts
    allowed = {cudnn.USED, cudnn.REFUSED} if KIND == "cuda" else {cudnn.USED}
    assert {kernels for kernels, _ in verdicts} <= allowed, verdicts


@both_types
@pytest.mark.parametrize(
    "case",
    [(2, 9, 8, 16, 24, 3, 2, 1, 1), (1, 8, 11, 8, 16, 2, 3, 2, 2), (5, 1, 1, 40, 8, 1, 1, 0, 1)],
)
def test_convolutions_and_both_gradients(bench, rng, case, dtype):
    test_operations.test_convolution_and_both_gradients(bench, rng, case, dtype)


@both_types
@pytest.mark.parametrize("sizes", [(1, 1, 16), (4, 6, 4), (8, 16, 1, (5, 3, 2, 1, 1))], ids=str)
def test_grouped_and_oblong_convolutions(bench, rng, sizes, dtype):
    case = *sizes, (7, 3, 1, 1, 2), (9, 2, 2, 0, 1)
    test_operations.check_convolution(bench, rng, case, dtype)


@both_types
@pytest.mark.parametrize(
    ("transposed", "case"), [(False, (1, None)), (True, (4, 2)), (True, (2, 3))]
)
def test_our_kernels_finish_a_convolution(bench, rng, transposed, case, dtype):
    test_operations.test_fused_bias_addend_activation_and_gate(
        bench, rng, transposed, 16, 24, 2, 1, case, dtype
    )


@both_types
def test_matmul(bench, rng, dtype):
    test_operations.test_matmul(bench, rng, (3, 21, 16, 24), dtype)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(bench, rng, causal):
    case = 2, 3, 40, 72, 16, 24, None, causal
    test_operations.test_attention_and_its_gradient(bench, rng, case, BFLOAT16)


def network(device, precision="bf16"):
    middle = nk.Residual(nk.Conv(16, 3), nk.ReLU(), nk.Conv(16, 3, groups=2))
    model = nk.Sequential(nk.Conv(16, 3), middle, nk.Attention(2), nk.Conv(16, 1), nk.Conv(3, 3))
    return nk.Run(model, small.crops(), nk.SGD(0.05), device=device, precision=precision)


def volume_network(device, precision):
    stack = np.random.default_rng(0).random((6, 12, 12), np.float32)
    data = nk.Crops(nk.get_images([stack], "L", axes="ZYX"), (4, 8, 8), 2, noise=0.1)
    model = nk.UNet([8, 8, 16], 1, strides=[(1, 2, 2), 2])
    return nk.Run(model, data, nk.SGD(0.05), device=device, precision=precision)


@pytest.mark.parametrize(
    ("network", "precision", "tolerance"),
    [(network, "fp32", 5e-3), (network, "bf16", 3e-2), (volume_network, "bf16", 3e-2)],
)
def test_a_network_trains_as_on_the_reference_and_replays(network, precision, tolerance):
    if precision == "bf16" and not devices.make(KIND).has_bfloat16:
        pytest.skip("needs a GPU with bfloat16")
    run, expected = (network(devices.make(n), precision) for n in (f"{KIND}-cudnn", "reference"))
    for each in run, expected:
        each.step(6)
    np.testing.assert_allclose(run.history["loss"], expected.history["loss"], rtol=tolerance)
    small.assert_same_run(run.replay(), run)
    assert cudnn.USED in {row.kernels for row in run.profile().rows}

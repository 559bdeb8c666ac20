"""The element-wise work around cuDNN's calls: on its stand-in or on a GPU."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.backend import Buffer, Plan, elementwise, ops
from nbkit.backend.cuda.cudnn.calls import CudnnOp
from tests.cuda.test_cudnn import KIND
from tests.support import devices, small
from tests.support.harness import Bench
from tests.support.marks import first_quick

WINDOWS = (ops.Window(1, 1),) * 2


def random_network(rng):
    def convolution():
        side, groups = [(1, 1), (3, 1), (3, 2)][rng.integers(3)]
        return nk.Conv(8, side, groups=groups, bias=bool(rng.integers(3)))

    def block():
        after = [nk.ReLU, nk.Tanh, nk.GELU, nk.BatchNorm, nk.LayerNorm, nk.LeakyReLU]
        layers = [convolution(), *(kind() for kind in rng.choice(after, rng.integers(3)))]
        return nk.Residual(*layers, convolution()) if rng.integers(2) else nk.Sequential(*layers)

    return nk.Sequential(nk.Conv(8, 3), block(), block(), block(), nk.Conv(3, 3))


@pytest.mark.parametrize("seed", first_quick(range(16), 2))
def test_random_networks_train_as_on_the_reference(seed):
    names = f"{KIND}-fma{'-falling' * (seed % 2)}-cudnn", "reference"
    runs = [
        nk.Run(random_network(np.random.default_rng(seed)), small.crops(), nk.SGD(0.05), device=d)
        for d in map(devices.make, names)
    ]
    for run in runs:
        run.step(2)
    ours, expected = (run.model.state_dict() for run in runs)
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-3, atol=2e-5, err_msg=name)


def test_a_weight_that_changes_within_a_plan_is_laid_out_again(rng):
    with devices.use(f"{KIND}-fma-cudnn") as device:
        bench = Bench(device)
        x, weight = (bench.put(rng.random(shape)) for shape in [(2, 6, 6, 8), (3, 3, 8, 8)])
        first, second = bench.blank(*x.shape), bench.blank(*x.shape)
        same_memory = Buffer.of(weight.array)
        bench.run(
            ops.Convolve(x, weight, first, WINDOWS),
            elementwise.accumulate(weight, same_memory),
            ops.Convolve(x, weight, second, WINDOWS),
        )
        np.testing.assert_allclose(bench.get(second), 2 * bench.get(first), rtol=1e-5)


def test_a_relu_keeps_nan(rng):
    values = rng.standard_normal((2, 6, 6, 8))
    values[1, 3, 3, 0] = np.nan
    with devices.use(f"{KIND}-cudnn") as device:
        bench = Bench(device)
        weight, bias = bench.put(rng.random((3, 3, 8, 8))), bench.put(np.ones(8))
        out, relu = bench.blank(*values.shape), ops.Activation(slope=0.0)
        bench.run(ops.Convolve(bench.put(values), weight, out, WINDOWS, False, bias, relu))
        assert np.isnan(bench.get(out)[1, 2:5, 2:5]).all()
        assert np.isfinite(bench.get(out)[0]).all()


@pytest.mark.parametrize(("fault", "passes"), [(None, 3), ("refused", 6)])
def test_each_layer_needs_one_copy_of_its_weight_and_few_passes(monkeypatch, fault, passes):
    device, planned = devices.make("emulated-cudnn"), []
    device.xp.cudnn.faults["epilogue"] = fault
    compile = Plan.compile
    monkeypatch.setattr(Plan, "compile", lambda *a: planned.append(compile(*a)) or planned[-1])
    middle = [layer for _ in range(3) for layer in (nk.Conv(16, 3), nk.ReLU())]
    model = nk.Sequential(nk.Conv(16, 3), nk.ReLU(), *middle, nk.Conv(3, 3))
    nk.Run(model, small.crops(), nk.SGD(0.1), device=device, precision="bf16").close()
    operations = max((program.operations for program in planned), key=len)
    programs = [op for op in operations if isinstance(op, elementwise.Elementwise)]
    assert sum(isinstance(op, CudnnOp) for op in operations) == 9
    assert sum(np.prod(op.shape) == 3 * 3 * 16 * 16 for op in programs) == 2 * 3  # And back.
    assert (
        sum(len(op.shape) == 4 and op.shape[3] == 16 and bool(op.writes) for op in programs)
        == passes
    )

"""The emulator finds planted faults, reaches every variant, and is clean under AddressSanitizer."""

import os
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

from nbkit.backend import BFLOAT16, FLOAT32, Buffer, elementwise, ops
from nbkit.backend.cuda import generate, sources, tables
from scripts import gpu_kernels
from tests.backend import test_operations
from tests.support import devices
from tests.support.harness import Bench
from tests.support.marks import first_quick


@pytest.mark.parametrize(
    ("dtype", "capability"),
    first_quick([(FLOAT32, 90), (BFLOAT16, 90), (FLOAT32, 75), (BFLOAT16, 75)], 2),
)
def test_every_variant_of_the_product_is_right(monkeypatch, rng, dtype, capability):
    with (device := devices.make("emulated", capability=capability)).active():
        for width, (inputs, outputs, slices) in product(sources.COLUMNS, [(80, 72, 2), (5, 7, 18)]):
            monkeypatch.setattr(tables, "tiling", lambda *_, chosen=(width, slices): chosen)
            case = 1, 9, 10, inputs, outputs, 2, 1, 0, 1
            test_operations.test_convolution_and_both_gradients(Bench(device), rng, case, dtype)
    kind = ("BF16", dtype == BFLOAT16), ("TENSOR_CORES", capability >= 80)
    assert {m for m in sources.every_module(capability) if m.macros[3:] == kind} == set(
        device.gpu._modules
    )


@pytest.mark.parametrize("name", ["emulated", "emulated-falling"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((700, 24), (0,)),
        ((3, 8), (0,)),
        ((5, 9, 520), (1,)),
        ((5, 2, 4000), (0, 2)),
        ((70, 12), (1,)),
    ],
    ids=str,
)
def test_threads_that_take_vectors_give_the_same_results(monkeypatch, rng, name, shape, axes):
    monkeypatch.setattr(generate, "FEWEST_FOR_VECTORS", 0)
    with devices.use(name) as device:
        test_operations.test_a_program_mixes_types_and_layouts(Bench(device), rng, shape, axes)
        test_operations.test_sums_and_maxima_over_any_axes_beside_a_write(
            Bench(device), rng, shape, axes
        )
    assert all("load_vector" in module.generated for module in device.gpu._modules)


def test_vectors_cope_with_odd_addresses_and_keep_the_random_numbers(monkeypatch):
    def results(device):
        bench, flat = Bench(device), elementwise.Layout((1,))
        x, out = Buffer.of(bench.put(np.arange(66)).array[1:]), bench.blank(66, dtype=BFLOAT16)
        values = elementwise.Read(x, flat), elementwise.Uniform(bench.put([3, 4]), 5, 6)
        noise = bench.blank(64)
        writes = (
            elementwise.Write(0, out, flat._replace(offset=2)),
            elementwise.Write(1, noise, flat),
        )
        bench.run(elementwise.Elementwise((64,), values, writes))
        return np.concatenate([bench.get(out), bench.get(noise)])

    monkeypatch.setattr(generate, "FEWEST_FOR_VECTORS", 0)
    with devices.use("emulated") as device:
        np.testing.assert_array_equal(results(device), results(devices.make("reference")))


def test_a_stack_may_have_more_matrices_than_a_grid_has_rows():
    with (device := devices.make("emulated", idle=True)).active():
        bench = Bench(device)
        bench.run(ops.Matmul(*(bench.blank(70_000, 2, 2) for _ in range(3))))
    assert device.xp.machine.launched == [("product", (70_000, 1, 1))]


def plant(monkeypatch, right, wrong):
    source = sources.KernelModule.source
    assert right in source(sources.product(sources.Mode.FORWARD, 16, True, FLOAT32, True))
    monkeypatch.setattr(
        sources.KernelModule, "source", lambda self: source(self).replace(right, wrong)
    )


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("__syncthreads();  // This tile", "// This tile"),
        ("await_copies<STAGES - 2>();", "await_copies<STAGES - 1>();"),
        ("16 * i + e % 2 * 8, k + e / 2 * 4", "16 * i + e / 2 * 8, k + e % 2 * 4"),
        ("== children - 1;", "== 0;"),
    ],
    ids=["no barrier", "too short a wait", "a wrong lane layout", "the first block adds"],
)
@pytest.mark.parametrize("name", first_quick(["emulated", "emulated-falling"]))
def test_a_planted_fault_is_found(monkeypatch, rng, name, right, wrong):
    plant(monkeypatch, right, wrong)
    monkeypatch.setattr(tables, "tiling", lambda *_: (32, 2))
    with devices.use(name) as device, pytest.raises(AssertionError):
        test_operations.test_convolution_and_both_gradients(
            Bench(device), rng, (2, 8, 8, 32, 64, 3, 2, 1, 1), FLOAT32
        )


def under_asan(*arguments):
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "NBKIT_EMULATION_ASAN": "1",
        "NBKIT_TEST_DEVICES": "emulated,emulated-fma-falling",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def overrun():
    with devices.use("emulated") as device:
        bench = Bench(device)
        x, out = bench.blank(400), bench.blank(300)
        bench.run(elementwise.copy(x, out))
        bench.get(out)


@pytest.mark.slow
def test_address_sanitizer_sees_no_fault_in_any_variant_or_with_vectors():
    done = under_asan("-m", "scripts.gpu_kernels", "emulated")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]


@pytest.mark.slow
def test_address_sanitizer_sees_an_overrun():
    planted = under_asan("-c", "from tests.cuda.test_emulation import overrun; overrun()")
    assert "heap-buffer-overflow" in planted.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "tests", ["backend/test_operations", "nn/test_layers", "functional/test_functions"]
)
def test_address_sanitizer_sees_no_fault(tests):
    done = under_asan("-m", "pytest", "-qsx", "-p", "no:cacheprovider", f"tests/{tests}.py")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 8, 15])
@pytest.mark.parametrize("window", [ops.Window(1, 4), ops.Window(2, 9, 4), ops.Window(3, 2, 2)])
def test_rows_beyond_a_plane_are_not_taken_from_the_next(rows, window):
    """A plane and a row share one number of the tables."""
    windows = ops.Window(1, 1), window, ops.Window()
    reached = (rows + 2 * window.padding - 2 * window.dilation - 1) // window.stride + 1

    def results(device):
        make = gpu_kernels.Operands(device, FLOAT32)
        x, dy = make.random(2, 3, rows, 2, 4), make.random(2, 3, reached, 2, 5)
        w = make.random(3, 3, 1, 4, 5)
        y, dx, dw = (make.blank(*each.shape) for each in (dy, x, w))
        make.run(
            ops.Convolve(x, w, y, windows),
            ops.Convolve(dy, w, dx, windows, transposed=True),
            ops.WeightGradient(x, dy, dw, windows),
        )
        return np.concatenate([make.get(each).ravel() for each in (y, dx, dw)])

    with devices.use("emulated-fma") as device:
        np.testing.assert_allclose(results(device), results(devices.make("reference")), atol=1e-4)

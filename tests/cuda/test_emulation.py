"""The emulator finds planted faults, reaches every variant, and is clean under AddressSanitizer."""

import os
import subprocess
import sys
from itertools import product

import pytest

from nbkit.backend import elementwise
from nbkit.backend.cuda import sources, tables
from tests.backend import test_operations
from tests.support import devices
from tests.support.harness import Bench


@pytest.mark.parametrize("name", ["emulated", "emulated-fma"])
def test_every_variant_of_the_product_is_right(monkeypatch, rng, name):
    with devices.use(name) as device:
        for width, (inputs, outputs, slices) in product(sources.COLUMNS, [(68, 72, 2), (5, 7, 18)]):
            monkeypatch.setattr(tables, "tiling", lambda *_, chosen=(width, slices): chosen)
            case = 1, 9, 10, inputs, outputs, 2, 1, 0, 1
            test_operations.test_convolution_and_both_gradients(Bench(device), rng, case)
    tf32 = ("TF32", "fma" not in name)
    assert {m for m in sources.every_module(True) if tf32 in m.macros} == set(device.gpu._modules)


def plant(monkeypatch, right, wrong):
    source = sources.Module.source
    assert right in source(sources.product(sources.Mode.FORWARD, 16, 4, True))
    monkeypatch.setattr(sources.Module, "source", lambda self: source(self).replace(right, wrong))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("__syncthreads();  // This tile", "// This tile"),
        ("await_copies<STAGES - 2>();", "await_copies<STAGES - 1>();"),
        ("m + 16 * i + e % 2 * 8, k + e / 2 * 4", "m + 16 * i + e / 2 * 8, k + e % 2 * 4"),
        ("== children - 1;", "== 0;"),
    ],
    ids=["no barrier", "too short a wait", "a wrong lane layout", "the first block adds"],
)
@pytest.mark.parametrize("name", ["emulated", "emulated-falling"])
def test_a_planted_fault_is_found(monkeypatch, rng, name, right, wrong):
    plant(monkeypatch, right, wrong)
    monkeypatch.setattr(tables, "tiling", lambda *_: (32, 2))
    with devices.use(name) as device, pytest.raises(AssertionError):
        test_operations.test_convolution_and_both_gradients(
            Bench(device), rng, (2, 8, 8, 32, 64, 3, 2, 1, 1)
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
def test_address_sanitizer_sees_an_overrun():
    planted = under_asan("-c", "from tests.cuda.test_emulation import overrun; overrun()")
    assert "heap-buffer-overflow" in planted.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "tests", ["backend/test_operations", "nn/test_layers", "graph/test_functions"]
)
def test_address_sanitizer_sees_no_fault(tests):
    done = under_asan("-m", "pytest", "-qsx", "-p", "no:cacheprovider", f"tests/{tests}.py")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]

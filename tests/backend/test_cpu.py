import functools
import multiprocessing
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import get_device, windows
from nbkit.backend.cpu import CpuDevice
from nbkit.backend.cpu.library import instruction_sets
from nbkit.backend.cpu.threads import container_limit, get_threads
from nbkit.run.engine.native import NativeEngine
from tests.graph.random_graphs import RandomGraph
from tests.support import small
from tests.support.harness import Bench


def wide_run(device):
    model = nk.Autoencoder(nk.Encoder([24, 80], 32), nk.Decoder([72, 24], 3))
    data = nk.Crops(small.pictures(3, 50, 50), 30, 23, noise=0.1)
    return nk.Run(model, data, nk.Adam(gradient_clip_norm=0.1), device=device)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_weights_do_not_depend_on_the_thread_count(threads, instruction_set):
    runs = []
    for count in 1, 2, 3, 7:
        threads(count)
        runs.append(wide_run(CpuDevice(instruction_set)))
    for run in runs:  # Side by side, so that they also share the pool.
        run.start(steps=4)
    for run in runs:
        run.wait()
    for run in runs[1:]:
        small.assert_same_weights(runs[0], run)


def test_a_step_is_one_call_that_allocates_no_arrays():
    engine = NativeEngine(wide_run("cpu")._view.recipe, CpuDevice())
    assert len(engine._program.segments) == 1
    tracemalloc.start()
    engine.step(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


def train_briefly():
    small.run().step(3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_train():
    train_briefly()
    child = multiprocessing.get_context("fork").Process(target=train_briefly)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_without_kernels_training_works_and_says_so_once(tmp_path):
    code = "from tests.support.small import run; a, b = run(), run(); b.step(2); print(b.device)"
    environment = os.environ | {"NBKIT_KERNELS": str(tmp_path / "absent.so")}
    command = [sys.executable, "-W", "always", "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "reference"
    assert done.stderr.count("Install a C++ compiler") == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_container_limit(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert container_limit(tmp_path) == expected


def test_threads_can_be_set(monkeypatch, threads):
    monkeypatch.setenv("NBKIT_THREADS", "5")
    assert get_threads() == 5
    monkeypatch.setenv("NBKIT_THREADS", "many")
    with pytest.raises(TypeError, match="NBKIT_THREADS must be a whole number"):
        get_threads()
    threads(3)
    assert get_threads() == 3


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("channels", [1, 3, 5, 40])
@pytest.mark.parametrize("side", [1, 7, 70])
def test_native_windows_equal_the_plain_ones_bit_for_bit(rng, dtype, channels, side):
    image = rng.integers(0, 65536, (side + 6, side + 10, channels)).astype(dtype)
    chosen = [(image, turn % 7, 10 - turn, turn) for turn in range(8)]
    native, plain = np.full((2, 8, side, side, channels), np.nan, np.float32)
    windows.cut_windows(native, chosen)
    windows.cut_windows_plainly(plain, chosen)
    np.testing.assert_array_equal(native, plain)
    with pytest.raises(ValueError, match="does not fit"):
        windows.cut_windows(native[:1], [(image, 7, 0, 0)])


def test_every_byte_becomes_exactly_its_quotient():
    image, out = (
        np.arange(256, dtype=np.uint8).reshape(16, 16, 1),
        np.empty((1, 16, 16, 1), np.float32),
    )
    windows.cut_windows(out, [(image, 0, 0, 0)])
    np.testing.assert_array_equal(out[0], image.astype(np.float32) / np.float32(255))


def test_no_bit_of_a_random_graph_depends_on_the_number_of_threads(threads, rng):
    for seed in range(15):
        graph, results = RandomGraph(seed, batch=90), []
        dy = rng.standard_normal(graph.arrays[0].shape)
        for count in 1, 2, 5:
            threads(count)
            found = Bench(get_device("cpu")).function(functools.partial(graph, F), graph.arrays, dy)
            results.append([array.tobytes() for array in found])
        assert results[0] == results[1] == results[2], seed

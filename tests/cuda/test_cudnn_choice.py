"""What goes to cuDNN, its trial, and what a user is told."""

import numpy as np
import pytest

import nbkit as nk
from nbkit.backend import BFLOAT16, FLOAT32, Plan, get_device, ops
from nbkit.backend.cuda import cudnn
from nbkit.backend.cuda.cudnn import calls, frontend
from nbkit.backend.cuda.cudnn.samples import samples
from nbkit.cli import main
from tests.backend import test_operations
from tests.cuda.test_cudnn import network
from tests.support import devices, small
from tests.support.harness import Bench
from tests.support.marks import first_quick


@pytest.mark.parametrize("fault", [None, "tensor cores all the same"])
def test_without_tf32_results_are_float32s(monkeypatch, rng, fault):
    if fault:
        select = frontend.select
        monkeypatch.setattr(
            frontend, "select", lambda package, graph, _: select(package, graph, True)
        )
    with devices.use("emulated-fma-cudnn") as device:
        test_operations.test_matmul(Bench(device), rng, (1, 20, 32, 24), FLOAT32)
    (verdict,) = device.cudnn.verdicts.values()
    assert verdict.kernels == (cudnn.DIFFERED if fault else cudnn.USED)


def test_the_choice_follows_from_shapes_and_types():
    buffer, windows = Plan().buffer, (ops.Window(1, 1),) * 2

    def convolution(batch=16, inputs=64, groups=1, result=BFLOAT16):
        x, out = buffer((batch, 64, 64, inputs), BFLOAT16), buffer((batch, 64, 64, 64), result)
        return ops.Convolve(x, buffer((3, 3, inputs // groups, 64), BFLOAT16), out, windows)

    def gradient(length=1024, dtype=BFLOAT16, mask=None):
        x = buffer((8, length, 4, 64), dtype)
        return ops.AttentionGradient(x, x, x, mask, x, buffer((8, 4, length)), 1.0, False, *[x] * 4)

    def suit(*operations, version=92900):
        return [calls.suits(op, calls.FEWEST_FLOP, version) for op in operations]

    assert all(suit(convolution(), convolution(2, groups=4), gradient(), gradient(1000)))
    assert not any(suit(convolution(2), convolution(inputs=60), convolution(result=FLOAT32)))
    assert not any(suit(gradient(dtype=FLOAT32), gradient(mask=buffer((1, 1, 1, 1024)))))
    assert suit(convolution(), gradient(), version=92000) == [True, False]


def test_a_long_sequences_gradient_stays_with_our_kernel_and_its_linear_memory(monkeypatch):
    monkeypatch.setattr(frontend, "MOST_WORKSPACE", 2**15)
    device, operations = devices.make("emulated-cudnn"), samples(BFLOAT16)
    found = [device.kernels_of(operations[name]) for name in ("attention", "attention's gradient")]
    assert found == [cudnn.USED, cudnn.REFUSED]


def test_the_two_branches_may_run_in_any_order():
    runs = [network(devices.make(name)) for name in ("emulated-cudnn", "emulated-falling-cudnn")]
    for run in runs:
        run.step(2)
    small.assert_same_run(*runs)


@pytest.mark.parametrize(
    ("fault", "said"),
    first_quick(
        [
            ("refused", "nbkit, as cuDNN refused"),
            ("uncapturable", "nbkit, as cuDNN refused"),
            ("wrong", "nbkit, as cuDNN differed"),
            ("unrepeatable", "nbkit, as cuDNN differed"),
        ]
    ),
)
def test_a_call_that_fails_its_trial_falls_back_to_our_kernel(fault, said):
    sound, faulty = (devices.make("emulated-cudnn") for _ in range(2))
    faulty.xp.cudnn.faults["conv_wgrad"] = fault
    runs = [network(device, "fp32") for device in (sound, faulty)]
    tried = faulty.xp.cudnn.executed["conv_wgrad"]
    for run in runs:
        run.step(3)
    np.testing.assert_allclose(*(run.history["loss"] for run in runs), rtol=1e-3)
    assert faulty.xp.cudnn.executed["conv_wgrad"] == tried
    profile = runs[1].profile()
    chosen = {(row.operation, row.kernels) for row in profile.rows if row.kernels}
    assert chosen == {("Convolve", "cuDNN"), ("InputGradient", "cuDNN"), ("WeightGradient", said)}
    assert said in repr(profile)
    assert runs[0]._view.status.arithmetic != runs[1]._view.status.arithmetic


def test_a_trial_happens_once_and_before_the_plan_takes_its_memory(monkeypatch):
    device, events = devices.make("emulated-cudnn"), []
    plan, (*_, op) = Plan(), samples(FLOAT32).values()
    plan.add(op)
    handle_plan, zeros = device.cudnn.handle.plan, device.zeros
    monkeypatch.setattr(device, "zeros", lambda size: events.append("arena") or zeros(size))
    monkeypatch.setattr(
        device.cudnn.handle, "plan", lambda *given: events.append("trial") or handle_plan(*given)
    )
    with device.active():
        plan.compile(device)
        plan.compile(device)
    assert events == ["trial", "arena", "arena"]


def test_a_full_card_is_an_error_and_decides_nothing():
    device = devices.make("emulated-cudnn", memory=50_000)
    with pytest.raises(MemoryError):
        device.kernels_of(samples(FLOAT32)["convolution"])
    assert not device.cudnn.verdicts


def test_cudnn_and_its_version_are_part_of_the_arithmetic(computer, monkeypatch):
    found = set()
    for version, setting in (92900, "1"), (91200, "1"), (92900, "0"):
        computer(cudnn=version)
        monkeypatch.setenv("NBKIT_CUDNN", setting)
        found.add((device := get_device("auto")).arithmetic)
    assert len(found) == 3
    assert device.description == "Emulated GPU, TF32"


@pytest.mark.slow
def test_the_doctor_says_what_cudnn_runs(computer, capsys):
    computer()
    assert main(["doctor"]) == 0
    assert "No cuDNN, so large networks are slower" in capsys.readouterr().out
    computer(cudnn=90000)
    assert main(["doctor"]) == 0
    assert "cuDNN 9.0.0 is older than 9.1. On Linux, run pip install" in capsys.readouterr().out
    computer(cudnn=92900).cudnn.faults["sdpa"] = "refused"
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "Emulated GPU, TF32, cuDNN 9.29.0" in printed
    assert "cuDNN runs 25 of 26 kinds" in printed
    assert "attention in bfloat16: nbkit, as cuDNN refused (No valid engine configs)" in printed
    computer(cudnn=92900, capability=75).cudnn.faults["matmul"] = "wrong"
    assert main(["doctor"]) == 1
    assert (
        "float32: nbkit, as cuDNN differed (its results are off by 0.1" in capsys.readouterr().out
    )


def test_predictions_try_a_convolution_at_one_size_only(rng):
    model = nk.Conv(8, 3).build((9, 9, 8))
    with devices.use("emulated-cudnn") as device:
        for side in 9, 10, 13:
            image = rng.random((side, 11, 8), np.float32)
            expected = model.predict(image, device="reference")
            np.testing.assert_allclose(model.predict(image, device=device), expected, atol=1e-2)
    assert [verdict.kernels for verdict in device.cudnn.verdicts.values()] == ["cuDNN"] * 3
    assert device.cudnn.trials == 1

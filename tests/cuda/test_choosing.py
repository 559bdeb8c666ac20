"""Which device a user gets, and what they are told."""

import ctypes
import subprocess

import pytest

import nbkit as nk
from nbkit.backend import get_device
from nbkit.backend.cuda import probe, sources
from nbkit.cli import main
from tests.support import small
from tests.support.marks import first_quick


def test_auto_takes_a_working_gpu_and_tf32_can_be_turned_off(computer):
    computer()
    assert get_device("auto").description == "Emulated GPU, TF32"
    nk.set_tf32(False)
    try:
        assert get_device("cuda").description == "Emulated GPU, float32"
    finally:
        nk.set_tf32(True)


def test_a_second_gpu_is_selected_on_every_thread(computer):
    computer(gpus=2)
    first, second = small.run(device="cuda"), small.run(device="cuda:1")
    for run in first, second:
        run.start(steps=10)
    for run in first, second:
        run.wait()
    assert second.device == "cuda:1"
    small.assert_same_weights(first, second)
    assert second.predict(small.pictures()[0]).shape == (24, 28, 3)
    with pytest.raises(RuntimeError, match="no GPU 2: the last is 'cuda:1'"):
        get_device("cuda:2")


def test_a_run_on_the_second_gpu_makes_no_context_on_the_first(computer):
    cupy = computer(gpus=2)
    run = small.run(device="cuda:1")
    run.step(2)
    run.predict(small.pictures()[0])
    nk.LoaderPanel(run).close()
    assert cupy.machine.contexts == {1}
    cupy.cuda.runtime.setDevice(0)
    run.predict(small.pictures()[0])
    assert cupy.cuda.runtime.getDevice() == 0


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    first_quick(
        [
            ("value + offset", "value", "wrong values for the"),
            ("s.rate * g;\n    w +=", "g;\n    w +=", "wrong values for the"),
            ("constexpr int THREADS", "nonsense THREADS", "does not compile"),
        ]
    ),
)
def test_wrong_kernels_fall_back_to_the_reference_with_a_warning(
    computer, monkeypatch, capsys, right, wrong, fault
):
    computer()
    source = sources.KernelModule.source
    monkeypatch.setattr(
        sources.KernelModule, "source", lambda self: source(self).replace(right, wrong)
    )
    with pytest.warns(UserWarning, match=f"failed their self-check.*{fault}"):
        run = small.run()
    run.step(3)
    expected = small.run(device="reference")
    expected.step(3)
    assert run._view.status.device == "Emulated GPU, CuPy reference"
    assert run.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-5)
    assert main(["doctor"]) == 1
    assert "self-check FAILED" in capsys.readouterr().out


def test_a_gpu_on_which_nothing_works_leaves_the_cpu(computer):
    computer().cuda.runtime.memcpyAsync = lambda *arguments: None
    with pytest.warns(UserWarning, match="Using the CPU. Emulated GPU failed its self-check"):
        assert get_device("auto").name == "cpu"
    assert main(["doctor"]) == 1


@pytest.mark.parametrize(
    ("machine", "said", "extra"),
    [
        ({"driver": None}, "No NVIDIA driver was found", ""),
        ({"driver": 11080}, "CUDA 11.8, and nbkit needs 12. Update", ""),
        ({"driver": 12040, "packages": []}, "not installed. Run pip install '.[cuda12]'", "cuda12"),
        ({"driver": 12040}, "is for CUDA 13.0. Run pip uninstall cupy-cuda13x, then", "cuda12"),
        ({"packages": ["cupy", "cupy-cuda13x"]}, "Several builds of CuPy", "cuda13"),
        ({"capability": 70}, "V100, P100 and GTX 10 series. Run pip uninstall cupy-", "cuda12"),
        ({"capability": 61, "packages": []}, "Run pip install '.[cuda12]'", "cuda12"),
        ({"gpus": 0}, "shows no GPU", "cuda13"),
    ],
)
def test_the_doctor_and_the_error_name_the_cause_and_the_fix(
    computer, capsys, machine, said, extra
):
    computer(**machine)
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert said in printed
    assert "--device auto will use 'cpu'" in printed
    with pytest.raises(RuntimeError, match="device='cuda' needs a working GPU") as caught:
        small.run(device="cuda")
    assert said in str(caught.value)
    main(["doctor", "--extra"])
    assert capsys.readouterr().out.strip() == extra


def test_the_doctor_on_a_healthy_machine(computer, capsys):
    computer()
    assert main(["doctor"]) == 0
    assert "will use 'cuda:0' (Emulated GPU, TF32)" in capsys.readouterr().out


def test_the_cards_are_read_from_the_driver(monkeypatch, tmp_path):
    source = """extern "C" {
    int cuInit(unsigned) { return 0; }
    int cuDeviceGetCount(int* count) { return *count = 2, 0; }
    int cuDeviceGet(int* card, int index) { return *card = 10 + index, 0; }
    int cuDeviceGetAttribute(int* value, int what, int card) {
      const int capability = card == 10 ? 86 : 61;
      return *value = what == 75 ? capability / 10 : capability % 10, what != 75 && what != 76;
    }}"""
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setattr(probe, "_driver", lambda: ctypes.CDLL(tmp_path / "driver.so"))
    assert (probe.capabilities(), probe.extra_for(13000)) == ([86, 61], "cuda12")


def test_the_extra_keeps_to_pytorchs_cudnn(monkeypatch):
    monkeypatch.setattr(probe, "capabilities", lambda: [90])
    for installed, extra in ("nvidia-cudnn-cu12", "cuda12"), ("nvidia-cudnn-cu13", "cuda13"):
        monkeypatch.setattr(probe, "_installed", lambda name=installed: {name})
        assert probe.extra_for(13000) == extra

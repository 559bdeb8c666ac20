"""The hardware checks, as on a GPU server: a bare checkout, no Jupyter, no native build."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import gpu as benchmark
from nbkit.backend.cuda import launcher, sources
from nbkit.cli import main
from scripts import gpu_checks, gpu_kernels
from tests.support import devices
from tests.support.marks import first_quick

ROOT = Path(__file__).parents[2]
ABSENT = ["ipywidgets", "anywidget", "IPython", "ipykernel", "jupyterlab", "nbformat", "playwright"]


@pytest.mark.slow
def test_the_gpu_command_runs_from_a_bare_checkout(tmp_path):
    clutter = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=clutter)
    (ROOT / "build/emulated").mkdir(parents=True, exist_ok=True)
    (checkout / "build").symlink_to(ROOT / "build")
    # A Python that has our libraries, but neither the editable install nor those named above.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    blocker = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (site / "bare.pth").write_text("\n".join([*libraries, blocker, ""]))
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "NBKIT"))}
    # The main run has these on the same emulated device, and they take most of the time.
    repeated = "test_convolution_and_both_gradients or gradients_match or to_the_bit or fused_bias"
    environment["PYTEST_ADDOPTS"] = f"-k 'not ({repeated})'"

    command = [tmp_path / "env/bin/python", "-m", "scripts.gpu_checks", "--rehearse"]
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    assert "PASSED: all that ran works." in done.stdout
    report = (checkout / gpu_checks.REPORT).read_text()
    for part in "native CPU kernels were not built", "== kernels: ok", " passed", "vit in bf16: ":
        assert part in report
    assert "PyTorch fails" not in report


@pytest.mark.parametrize("capability", first_quick([90, 75]))
def test_the_first_stage_runs_every_kernel_and_notices_those_that_do_nothing(
    monkeypatch, capsys, capability
):
    ran, make, call = set(), launcher.Launch.__init__, launcher.Launch.__call__

    def remember(self, gpu, module, *rest):
        make(self, gpu, module, *rest)
        self.module = module

    monkeypatch.setattr(launcher.Launch, "__init__", remember)
    monkeypatch.setattr(
        launcher.Launch, "__call__", lambda self: (ran.add((self.module, self.name)), call(self))
    )
    pair = (
        devices.make(name, capability=capability, idle=True)
        for name in ("emulated", "emulated-fma")
    )
    assert not gpu_kernels.run(*pair)
    assert ": ok" not in capsys.readouterr().out
    shipped = {(m, name) for m in sources.every_module(capability) for name in sources.kernels(m)}
    assert {(module, name) for module, name in ran if not module.generated} == shipped
    assert {module.file for module, _ in shipped} == {p.name for p in sources.FOLDER.glob("*.cu")}
    generated = "".join(module.generated for module, _ in ran)
    for part in (
        "load_vector",
        "store_vector",
        "combine_threads",
        "combine_vectors",
        "combine_blocks",
    ):
        assert part in generated


@pytest.mark.slow
def test_the_doctor_beside_it_makes_every_kind_of_call_to_cudnn(computer):
    cudnn = computer(cudnn=92900).cudnn
    assert main(["doctor"]) == 0
    methods = "conv_fprop", "conv_dgrad", "conv_wgrad", "matmul", "sdpa", "sdpa_backward"
    assert cudnn.executed.keys() == set(methods)


def test_without_a_gpu_the_command_fails_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_checks"])
    monkeypatch.setattr(gpu_checks, "REPORT", tmp_path / "report.txt")
    assert gpu_checks.main() == 1
    assert "FAILED: finding a GPU." in capsys.readouterr().out
    assert "--device auto will use 'cpu'" in gpu_checks.REPORT.read_text()


@pytest.mark.parametrize(
    ("second", "verdict", "said"),
    [
        ("os.environ[gpu_checks._DEADLINE] = '0'", "partly run, and ok", "2 passed"),
        ("assert 1 == 2", "FAILED", "assert 1 == 2"),
        pytest.param(
            "gpu_checks.time.sleep(60)", "HUNG", "line 3 in test_b", marks=pytest.mark.slow
        ),
    ],
)
def test_a_stage_that_runs_out_of_time_is_no_failure_but_one_that_hangs_is(
    tmp_path, monkeypatch, second, verdict, said
):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(gpu_checks, "HUNG_SECONDS", 1)
    lines = (
        "import os; from scripts import gpu_checks",
        "def test_a(): pass",
        f"def test_b(): {second}",
    )
    (tmp_path / "test_it.py").write_text("\n".join([*lines, "def test_c(): pass", ""]))
    report = gpu_checks.Report(tmp_path / "report.txt")
    report.run([gpu_checks.Stage("it", [*gpu_checks.PYTEST, str(tmp_path)])], time.time() + 15)
    assert report.close() == verdict.startswith("partly")
    assert f"== it: {verdict} after" in report.path.read_text()
    assert said in report.path.read_text()


@pytest.mark.slow
def test_the_benchmark_fails_when_the_losses_disagree(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "loss_of", lambda module, x, *_: module(x)[0].mean())
    monkeypatch.setattr(benchmark, "CHECKED_STEPS", 1)
    assert benchmark.main(["vae", "--rehearse", "--quick"]) == 1
    assert "Not equal to tolerance" in capsys.readouterr().out

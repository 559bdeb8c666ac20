"""The hardware checks, as on a GPU server: a bare checkout, no Jupyter, no native build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import gpu_checks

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
    assert "native CPU kernels were not built" in done.stdout
    assert " passed" in done.stdout
    assert "tiny " in done.stdout


def test_a_stage_that_runs_out_of_time_keeps_its_tracebacks(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    tests = "import time\ndef test_a(): assert 1 == 2\ndef test_b(): time.sleep(60)\n"
    (tmp_path / "test_it.py").write_text(tests)
    assert not gpu_checks.stage("slow", [*gpu_checks.PYTEST, str(tmp_path)], 10)
    printed = capfd.readouterr().out
    assert "assert 1 == 2" in printed
    assert "line 3 in test_b" in printed

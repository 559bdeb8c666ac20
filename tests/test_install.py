"""nbkit as a user gets it: built from its source archive, and used away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.support import small

ROOT = Path(__file__).parents[1]


def build(tmp_path, **environment):
    """Builds the source archive and a wheel from that, and gives the folder it is unpacked in."""
    clutter = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=clutter)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.parametrize("compiler", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_wheel_trains_and_carries_the_notebooks(tmp_path, compiler):
    site = build(tmp_path, **({} if compiler else {"CC": "false", "CXX": "false"}))
    (tmp_path / "photos").mkdir()
    for i, pixels in enumerate(small.pictures(3, 40, 40)):
        Image.fromarray(pixels).save(tmp_path / f"photos/{i}.png")
    # -S leaves out the editable install, whose hook would find the checkout's kernels.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}

    def nbkit(*arguments):
        command = [sys.executable, "-S", "-m", "nbkit", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    printed = nbkit("train", "photos", "--steps=5", "--device=cpu")
    assert ("NumPy reference" in printed) == ("were not built" in printed) == (not compiler)
    assert (tmp_path / "reconstructions.png").exists()
    nbkit("lab", "--copy-only")
    assert sorted(os.listdir(tmp_path / "nbkit-notebooks")) == sorted(
        path.name for path in ROOT.glob("notebooks/*.ipynb")
    )
    wanted = {
        p.relative_to(ROOT)
        for kind in ("js", "css", "h", "cu", "cuh")
        for p in ROOT.glob(f"nbkit/**/*.{kind}")
    }
    assert [path for path in wanted if not (site / path).exists()] == []


@pytest.mark.slow
def test_the_panels_also_work_on_ipykernel_6(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path]
    subprocess.run([*install, "ipykernel<7", "nest-asyncio"], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    version = [sys.executable, "-c", "import ipykernel; print(ipykernel.__version__)"]
    assert subprocess.check_output(version, env=environment, text=True).startswith("6.")
    tests = ["tests/panels", "tests/run/test_cells.py", "tests/browser/test_lab.py"]
    command = [sys.executable, "-m", "pytest", "-q", *tests]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]

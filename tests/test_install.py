"""nbkit as a user gets it: built from its source archive, and used away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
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

    printed = nbkit("train", "photos", "--task=autoencode", "--steps=5", "--device=cpu")
    assert ("NumPy reference" in printed) == ("were not built" in printed) == (not compiler)
    assert list(tmp_path.glob("nbkit-runs/*/reconstructions.png"))
    nbkit("lab", "--copy-only")
    assert sorted(os.listdir(tmp_path / "nbkit-notebooks")) == sorted(
        path.name for path in ROOT.glob("notebooks/*.ipynb")
    )
    wanted = {
        p.relative_to(ROOT)
        for kind in ("html", "js", "css", "h", "cu", "cuh")
        for p in ROOT.glob(f"nbkit/**/*.{kind}")
    }
    assert [path for path in wanted if not (site / path).exists()] == []


def named(requirements):
    return {canonicalize_name(each.name): each for each in map(Requirement, requirements)}


def test_every_imported_library_is_declared_and_conda_has_the_same_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for_users = [line for name in extras if not name.startswith("test") for line in extras[name]]
    declared = named(project["dependencies"] + for_users)
    text = "\n".join(path.read_text() for path in ROOT.glob("nbkit/**/*.py"))
    imported = set(re.findall(r"^ *(?:import|from) (\w+)[\w.]*(?: import | as |$)", text, re.M))
    renamed = {"PIL": "pillow", "skimage": "scikit-image", "cupy": "cupy-cuda13x"}
    renamed["bioimageio"] = "bioimageio.spec"
    libraries = imported - sys.stdlib_module_names - {"nbkit"}
    assert {canonicalize_name(renamed.get(name, name)) for name in libraries} <= declared.keys()

    lines = re.findall(r"^  - (\S+>=\S+)", (ROOT / "environment.yml").read_text(), re.M)
    conda = named(re.sub("-(base|core)>", ">", line) for line in lines)
    for name, wanted in named(
        project["dependencies"] + extras["cluster"] + extras["dashboard"]
    ).items():
        assert conda[name].specifier == wanted.specifier


def test_nothing_at_import_or_in_saving_needs_posix(tmp_path):
    """Other libraries are loaded first, as they would take the pretence further."""
    code = f"""
import os, subprocess, sys, nbkit, nbkit.cluster.local.workers
for name in [name for name in sys.modules if name.startswith("nbkit")]:
    del sys.modules[name]
sys.platform, sys.modules["fcntl"] = "win32", None
del os.fork, os.register_at_fork
subprocess.CREATE_NEW_PROCESS_GROUP, subprocess.CREATE_NO_WINDOW = 0x200, 0x8000000
import numpy as np, nbkit as nk, nbkit.cluster.local.workers as workers
data = nk.Arrays(np.ones((2, 3), np.float32), batch_size=2)
nk.Run(nk.Dense(3), data, nk.Adam(), device="reference").save({str(tmp_path / "run")!r})
print(workers._detached())
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == f"{{'creationflags': {0x8000200}}}\n"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]

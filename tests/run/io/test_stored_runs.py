"""What was stored goes on in its directory, wherever nbkit's classes have moved since."""

import json
import shutil
import zlib
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile
import torch

import nbkit as nk
from nbkit import Dense
from nbkit.experiments.relatives import Relatives
from nbkit.functional import relu
from nbkit.run.io import storage
from nbkit.run.io.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("in_tmp_path")

FILES = Path(__file__).parents[2] / "files"
X = np.random.RandomState(0).randn(16, 4).astype(np.float32)


class Gated(nk.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate = Dense(4).build((4,)), Dense(4).build((4,))

    def forward(self, x):
        return self.value(x) * relu(self.gate(x))


def cell(directory):
    """What made the files of `Gated`. In format 3, its two layers began with the same weights."""
    data = nk.Arrays(X, 3 * X, batch_size=4)
    options = {"loss": {"mse": 1, "l1": 0}, "validation": data, "device": "reference"}
    run = nk.Run(Gated(), data, nk.Adam(0.01), ema=0.5, directory=directory, **options)
    run.fit(steps=3, progress=False)
    run.swap(nk.RMSProp(0.01, schedule=nk.ExpSchedule(0.5)))
    run.set_loss(l1=0.5)
    run.set_data(batch_size=2)
    run.fit(steps=4, progress=False)
    return run


@pytest.mark.filterwarnings("ignore:Part of this run was computed", "ignore:Computed again")
@pytest.mark.parametrize("version", [3, 4])
def test_the_cell_that_made_a_stored_run_goes_on_with_it(version, tmp_path):
    shutil.copy(path := FILES / f"version-{version}-gated.nbkit", "run.nbkit")
    stored = Checkpoint.read(path).history()["loss"]
    for _ in "as stored", "as saved again":
        with cell(tmp_path) as run:
            assert (run.steps_done, len(run.edits)) == (7, 3)
            np.testing.assert_array_equal(run.history["loss"], stored)
            np.testing.assert_allclose(run.replay(progress=False).history["loss"], stored, 1e-5)


def test_a_mask_that_was_not_turned_to_its_mrc_image_stays_so():
    def start(directory):
        pairs = nk.get_images("a.mrc", "auto").with_targets(nk.get_images("a.tif", "labels"))
        data = nk.Crops(pairs, 16, 1, augment=False, normalize=True)
        return nk.Run(nk.Conv(1, 1), data, nk.SGD(1e-20), loss="bce", directory=directory)

    image = np.random.RandomState(0).rand(16, 16).astype(np.float32)
    mrcfile.write("a.mrc", image)
    tifffile.imwrite("a.tif", mask := (image[::-1] > 0.5).astype(np.uint8))
    start("saves").close()
    document, tensors, _ = storage.read(path := Path("saves/run.nbkit"))
    manifest = Checkpoint.read(path).data("data")
    (entry,) = manifest["content"]["targets"]["entries"]
    assert entry[6:] == [False, True]
    del entry[6:]
    packed = np.frombuffer(zlib.compress(json.dumps(manifest).encode()), np.uint8)
    storage.write(path, document, tensors | {"manifest/data": packed})
    with start("saves") as run:
        run.step()
    found = run.predict(image)[..., 0]
    entropy = -np.log(np.where(mask, found, 1 - found)).mean()
    assert run.history["loss"][0] == pytest.approx(entropy, rel=1e-4)


@pytest.mark.parametrize(
    "model",
    [Gated, lambda: torch.nn.Linear(4, 4), lambda: nk.from_torch(torch.nn.Linear(4, 4), (4,))],
)
def test_a_checkpoint_names_no_module(model):
    run = nk.Run(model(), nk.Arrays(X, batch_size=4), nk.Adam(), loss={"mse": 1, "l1": 1})
    run.set(schedule=nk.CosineSchedule(2))
    run.save("a")
    stored = Checkpoint.read("a")
    assert "nbkit." not in json.dumps([stored.document, stored.data("data")])


def test_a_script_imports_only_public_names():
    lines = cell(None).to_script("a.py").splitlines()
    assert {line for line in lines if "import " in line and "nbkit" in line} == {
        "import nbkit as nk",
        "from nbkit import Dense",
        "from nbkit.functional import relu",
    }


def extended_cell(directory):
    """With a rewind from step 6 and a fork at step 2, this made the files of a family."""
    data, optimizer = nk.Arrays(X, 3 * X, batch_size=4), nk.SGD(0.1, schedule=nk.CosineSchedule(1))
    run = nk.Run(Dense(4), data, optimizer, device="reference", directory=directory)
    run.fit(steps=4, progress=False)
    run.extend(steps=4)
    return run


@pytest.mark.filterwarnings("ignore:Part of this run was computed", "ignore:Computed again")
def test_a_stored_family_has_its_extension_and_its_branches(tmp_path):
    run = extended_cell(shutil.copytree(FILES / "version-4-family", tmp_path / "run"))
    assert (run.steps_done, run.optimizers["default"].schedule) == (8, nk.CosineSchedule(2))
    assert list(Relatives(run).compared()) == ["main", "fork at 2", "abandoned at 6"]
    np.testing.assert_allclose(run.branches[0].history["loss"], run.history["loss"][:6], 1e-5)
    run.rewind(2)
    run.fit(progress=False)
    assert run.steps_done == 4

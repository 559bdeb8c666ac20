"""What is copied of a `Dataset`, what it leaves behind, and how it is recognised again."""

import os
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import nbkit as nk
from nbkit.batches import manifest
from nbkit.batches.datasets import reader
from nbkit.batches.datasets.contents import contents_of
from tests.support import small
from tests.support.processes.farm import python

pytestmark = pytest.mark.usefixtures("in_tmp_path")
VALUES = np.arange(2**18, dtype=np.float32).reshape(256, 32, 32)


class Holding:
    def __init__(self, **held):
        vars(self).update(held)

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return np.zeros(2)


def sent(dataset):
    """Return the size of a dataset's temporary file, and the dataset as a reader gets it."""
    stored = reader._StoredDataset(dataset)
    stored._file.seek(0)
    whole = bytearray(stored._file.read())
    spans, text = pickle.loads(whole[int.from_bytes(whole[-8:], "little") : -8])
    return len(whole), pickle.loads(text, buffers=[whole[span] for span in spans])


@pytest.mark.parametrize(
    ("mode", "view"),
    [
        ("r", lambda rows: rows),
        ("r", lambda rows: np.asarray(rows)[200:3:-2, 1:].swapaxes(1, 2)),
        ("r+", lambda rows: rows[100:]),
        ("c", lambda rows: torch.from_numpy(rows)[7:].movedim(0, 2)),
    ],
)
def test_a_memory_map_is_not_copied(mode, view):
    np.save("my rows.npy", VALUES)
    size, read = sent(Holding(rows=view(np.load("my rows.npy", mmap_mode=mode))))
    assert size < 4096
    np.testing.assert_array_equal(read.rows, view(VALUES))


def test_a_map_that_no_longer_shows_its_file_is_copied():
    for name in "abc":
        np.save(f"{name}.npy", VALUES * (name != "c"))
    changed, replaced = np.load("a.npy", mmap_mode="c"), np.load("b.npy", mmap_mode="r")
    changed[5] = -1
    Path("c.npy").replace("b.npy")
    read = sent(Holding(changed=changed, replaced=replaced))[1]
    np.testing.assert_array_equal(read.changed, changed)
    np.testing.assert_array_equal(read.replaced, VALUES)


GROWS_AND_IS_KILLED = """
import os, sys, time
import numpy as np
from nbkit.batches.datasets.dataset import DatasetBatches
class Caching:
    def __init__(self):
        self.mapped, self.held = np.load("rows.npy", mmap_mode="r"), np.ones(2**18)
    def __len__(self):
        return 9
    def __getitem__(self, index):
        if index == 7 and not hasattr(self, "cache"):
            self.cache = np.ones(350_000_000, np.uint8)
            time.sleep(1.1)  # loky looks at the memory once a second.
        return np.array([os.getpid(), self.mapped[index, 0, 0] * self.held[-1]])
reader = DatasetBatches(Caching(), 1, workers=1)._reader
print(*(int(n) for index in (1, 7, 2) for n in reader.read([(index, 0)], 1)[0]))
sys.stdin.readline()
"""


@pytest.mark.slow
def test_a_reader_may_grow_but_ends_with_a_killed_run_and_leaves_no_file(monkeypatch):
    np.save("rows.npy", VALUES)
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", os.path.abspath("temporary"))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with python(GROWS_AND_IS_KILLED, **pipes) as process:
        numbers = list(map(int, process.stdout.readline().split()))
        assert numbers[1::2] == [1024, 7168, 2048]
        (pid,) = set(numbers[::2])
        reader = psutil.Process(pid)
        process.kill()
        small.eventually(lambda: not reader.is_running() or reader.status() == "zombie")
    assert not [path for path in Path("temporary").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "make",
    [
        TensorDataset,
        lambda x, y: list(zip(x, y, strict=True)),
        lambda x, y: ConcatDataset(
            [Subset(TensorDataset(x, y), range(500)), TensorDataset(x, x[:, :1])]
        ),
    ],
)
def test_autosave_notices_one_corrected_target(make):
    def train():
        with nk.Run(nk.Dense(1), make(x, y), nk.Adam(), batch_size=8, directory="saves") as run:
            run.step()
        return run.steps_done

    x, y = torch.rand(500, 2), torch.zeros(500, 1)
    assert (train(), train()) == (1, 2)
    y[333] = 5
    with pytest.raises(ValueError, match=r"holds a different run: data's dataset\S* changed"):
        train()


LABELS = [0] * 256


class ReadsAGlobal(Holding):
    def __getitem__(self, index):
        return np.zeros(2), LABELS[index]


def differences(before, dataset):
    old, new = ({"content": {"held": held}} for held in (before, contents_of(dataset)))
    return manifest.differences(old, new, "data")


def test_labels_and_files_count_wherever_the_dataset_keeps_them():
    Path("a").mkdir()
    for index in range(3):
        np.save(f"a/{index}.npy", np.zeros(2))

    def datasets(root):
        paths = sorted(Path(root).glob("*.npy"))
        return Holding(samples=[(path, 0) for path in paths]), Holding(root=root), ReadsAGlobal()

    before = list(map(contents_of, datasets("a")))
    shutil.copytree("a", "moved")
    Path("moved/notes.txt").write_text("No sample.")
    assert list(map(differences, before, datasets("moved"))) == [[], [], []]
    np.save("moved/1.npy", np.ones(2))
    LABELS[77] += 1
    assert list(map(differences, before, datasets("moved"))) == [
        [f"data's dataset.{name} changed"] for name in ("samples", "root", "LABELS")
    ]


def test_what_reading_changes_does_not_count():
    dataset = Holding(cache={}, slots=[None] * 3, calls=0, rng=np.random.default_rng(), log="a.txt")
    Path("a.txt").write_text("one")
    before = contents_of(dataset)
    dataset.cache[0] = dataset.slots[0] = dataset.rng.random(2)
    dataset.calls += 1
    Path("a.txt").write_text("two")
    assert differences(before, dataset) == []

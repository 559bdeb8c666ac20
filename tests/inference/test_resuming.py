"""An interrupted `restore` leaves nothing that looks like a result, and goes on where it was."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

import nbkit as nk
from nbkit.cluster.worker.models import ResidentModel
from nbkit.images import writing
from nbkit.inference import restore
from nbkit.inference.blocks import layout, store, task
from nbkit.inference.tiles import tiled_model
from nbkit.inference.write import identify
from tests.support import devices
from tests.support.files import counts, identity, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FILES, BLOCKS = Path(__file__).parents[1] / "files", 12
VALUES = counts(30, 40)


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    """Gives `VALUES` twelve blocks, and lists those that are computed."""
    numbers, compute = [], task.compute
    monkeypatch.setattr(tiled_model, "TILE", 10)
    monkeypatch.setattr(layout, "BLOCK", 100)
    monkeypatch.setattr(task, "compute", lambda own, t: numbers.append(t.number) or compute(own, t))
    return numbers


def interrupt(model, source="in", share=0.4, then=None):
    def advance(done, total):
        if done / total >= share:
            if then is None:
                raise KeyboardInterrupt
            then()

    if then is not None:
        return restore.restore(model, source, "out", "cpu", None, advance)
    with pytest.raises(KeyboardInterrupt):
        restore.restore(model, source, "out", "cpu", None, advance)


def left():
    return sorted(path.suffix for path in Path("out").iterdir())


def finishes_as_if_alone(model, computed, name="a.tif"):
    """Return the blocks that going on computes."""
    computed.clear()
    assert model.restore("in", "out").written == [name]
    numbers = list(computed)
    model.restore("in", "alone")
    assert Path("out", name).read_bytes() == Path("alone", name).read_bytes()
    assert left() == [".jsonl", Path(name).suffix]
    return numbers


@pytest.mark.parametrize("kind", ["plane", "stack", "series"])
def test_after_ctrl_c_only_the_missing_blocks_are_computed(computed, kind):
    if kind == "series":
        for well in range(BLOCKS):
            write("in/a.tif", counts(5, 6 + well % 2, seed=well), append=True)
    else:
        write("in/a.tif", VALUES if kind == "plane" else counts(BLOCKS, 8, 8))
    interrupt(identity())
    assert (computed, left()) == (list(range(5)), [".blocks"])
    with pytest.raises((ValueError, FileNotFoundError), match=r"[Nn]o image"):
        nk.get_images("out")
    assert finishes_as_if_alone(identity(), computed) == list(range(5, BLOCKS))


def test_ctrl_c_while_the_blocks_are_checked_keeps_them(computed, monkeypatch):
    def impatient(*arguments):
        raise KeyboardInterrupt

    write("in/a.tif", VALUES)
    interrupt(identity())
    with monkeypatch.context() as patch:
        patch.setattr(store.FileStore, "_head_at", impatient)
        interrupt(identity())
    assert finishes_as_if_alone(identity(), computed) == list(range(5, BLOCKS))


def test_progress_moves_within_a_plane_and_starts_where_it_was():
    write("in/a.tif", VALUES)
    interrupt(identity())
    told = []
    restore.restore(identity(), "in", "out", "cpu", None, lambda done, _: told.append(done))
    assert told[:9] == pytest.approx([0, *np.arange(5, 13) / BLOCKS], abs=1e-5)


@pytest.mark.parametrize("change", ["model", "input", "blocks", "version"])
def test_other_work_is_never_mixed_in(computed, monkeypatch, change):
    write("in/a.tif", VALUES)
    interrupt(identity())
    if change == "input":
        write("in/a.tif", VALUES[::-1])
    elif change == "blocks":
        monkeypatch.setattr(layout, "BLOCK", 200)
    elif change == "version":
        monkeypatch.setattr(store, "VERSION", 2)
    assert finishes_as_if_alone(identity(gain=1 + (change == "model")), computed)[0] == 0


def test_an_input_that_changes_meanwhile_gives_no_result():
    write("in/a.tif", VALUES)
    with pytest.warns(UserWarning, match="it was changed while it was being read"):
        assert interrupt(identity(), then=lambda: write("in/a.tif", VALUES[::-1])).failed
    assert left() == []


@pytest.mark.parametrize("seed", range(8))
def test_a_block_that_is_cut_or_damaged_is_computed_again(computed, seed):
    write("in/a.tif", VALUES)
    interrupt(identity(), share=0.8)
    (path,) = Path("out").iterdir()
    data, rng = bytearray(path.read_bytes()), np.random.default_rng(seed)
    place = rng.integers(data.index(b"\n") if seed else 0, len(data))
    data[place] ^= 0x10
    path.write_bytes(data[:place] if seed % 2 else data)
    assert len(finishes_as_if_alone(identity(), computed)) > 2


@pytest.mark.parametrize("where", ["blocks", "result"])
def test_after_a_full_disk_it_goes_on(computed, monkeypatch, where):
    append = store.FileStore._append

    def full(*arguments):
        if where == "blocks" and len(computed) < 6:
            return append(*arguments)
        append(arguments[0], arguments[1][:70]) if where == "blocks" else arguments[0].touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    write("in/a.tif", VALUES)
    with monkeypatch.context() as patch:
        patch.setattr(
            *(store.FileStore, "_append") if where == "blocks" else (writing, "write"), full
        )
        with pytest.warns(UserWarning, match="the disk is full"):
            identity().restore("in", "out")
    assert left() == [".blocks"]
    expected = range(5 if where == "blocks" else BLOCKS, BLOCKS)
    assert finishes_as_if_alone(identity(), computed) == list(expected)


def test_a_result_that_has_no_room_on_the_disk_is_refused_at_once(computed, monkeypatch):
    write("in/a.tif", VALUES)
    usage = shutil.disk_usage(".")._replace(free=3 * VALUES.nbytes // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.warns(UserWarning, match="free some space, or write elsewhere"):
        identity().restore("in", "out")
    assert (computed, left()) == ([], [])


def test_a_second_restore_leaves_the_first_one_s_blocks_alone():
    write("in/a.tif", VALUES)
    with pytest.warns(UserWarning, match="another restore is writing a.tif"):
        assert interrupt(identity(), then=lambda: identity(gain=2).restore("in", "out")).written
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), VALUES)


@pytest.mark.parametrize("why", ["done", "gone", "small"])
def test_blocks_that_are_of_no_more_use_are_removed(why):
    write("in/a.tif", VALUES), write("in/b.tif", VALUES[:5, :5])
    interrupt(identity())
    (path,) = Path("out").iterdir()
    if why == "done":  # As if it was killed just after the result got its name.
        data = path.read_bytes()
        identity().restore("in", "out")
        path.write_bytes(data)
    else:
        identity().restore("in/b.tif", "out")
        assert path.exists()
        os.remove("in/a.tif") if why == "gone" else write("in/a.tif", VALUES[:5, :5])
    identity().restore("in", "out")
    assert not path.exists()


def test_the_blocks_of_several_arrays_in_a_store_outlast_another_restore():
    for name in "ab":
        zarr.create_array("a.zarr", name=name, data=VALUES)
    interrupt(identity(), "a.zarr/*")
    (path,) = Path("out").iterdir()
    write("b.tif", VALUES)
    identity().restore("b.tif", "out")
    assert path.exists()


def test_a_gpu_s_rounding_does_not_make_it_another_model():
    model = nk.Sequential([nk.Conv(16, 3), nk.Conv(16, 3), nk.Conv(1, 3)]).build((8, 8, 1))
    write("in/a.tif", VALUES[:8, :8])
    with devices.use("emulated") as gpu:
        assert model.restore("in", "out", device=gpu).written == ["a.tif"]
        assert ResidentModel(model, gpu).behaviour().probe == identify(model)[1]
    assert model.restore("in", "out", device="cpu").skipped == ["a.tif"]


def test_the_blocks_of_version_1_are_used(computed):
    shutil.copytree(FILES / "blocks-1", ".", dirs_exist_ok=True)
    assert identity().restore("in", "out").written == ["a.npy"]
    assert computed == list(range(5, BLOCKS))
    np.testing.assert_array_equal(np.load("out/a.npy"), np.load("in/a.npy"))


KILLED = """
import os, signal, sys
from nbkit.inference.blocks import layout
from nbkit.inference.tiles import tiled_model
from tests.support.files import identity

tiled_model.TILE, layout.BLOCK = 10, 100
name, calls = sys.argv[1], iter(range(int(sys.argv[2]), -1, -1))

def trace(frame, event, _):
    if event == "return" and frame.f_code.co_qualname == name and not next(calls):
        os.kill(os.getpid(), signal.SIGKILL)

model = identity()
sys.setprofile(trace)
model.restore("in", "out")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
@pytest.mark.parametrize(
    ("after", "calls", "missing"),
    [
        ("FileStore.add", 4, 7),
        ("FileStore.read", 6, 0),
        ("ResultRecords.locked.<locals>.add", 0, 0),
    ],
)
def test_after_a_kill_it_goes_on(computed, name, after, calls, missing):
    if name == "a.zarr":
        import zarr

        zarr.create_array("in/a.zarr", data=VALUES, chunks=(10, 10))
    else:
        write("in/a.tif", VALUES)
    environment = os.environ | {"PYTHONPATH": str(FILES.parents[1])}
    killed = subprocess.run([sys.executable, "-c", KILLED, after, str(calls)], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert all(path.name.startswith(".") for path in Path("out").iterdir())
    with pytest.raises((ValueError, FileNotFoundError), match=r"[Nn]o image"):
        nk.get_images("out")
    computed.clear()
    assert identity().restore("in", "out").written == [name]
    assert (len(computed), left()) == (missing, [".jsonl", Path(name).suffix])
    np.testing.assert_array_equal(nk.get_images("out")[0], nk.get_images("in")[0])

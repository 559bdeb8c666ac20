"""`restore` on workers, which are real processes, against the same call alone."""

import os
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import nbkit as nk
from nbkit.cluster import executor
from nbkit.images.sets import result_records
from nbkit.inference import restore
from nbkit.inference.blocks import layout, task
from nbkit.inference.tiles import tiled_model
from tests.inference.test_objects import drawing, finder
from tests.support import classes, small, stores
from tests.support.files import counts, identity, write
from tests.support.objects import balls

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tiled_model, "TILE", 32)
    monkeypatch.setattr(layout, "BLOCK", 2**11)


def results(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    del found[result_records.NAME]
    return found


def assert_as_alone(model, on, source="in"):
    alone, shared = model.restore(source, "alone"), model.restore(source, "shared", on=on)
    assert shared == alone
    assert shared.written
    assert results("shared") == results("alone")


def network():
    return nk.UNet([4, 8], 1).build((8, 8, 1))


@pytest.fixture
def before_each_block(monkeypatch):
    """Call it with a function of a task, which the workers then call before they compute one."""

    def install(function):
        def compute(predictor, given):
            function(given)
            return task.compute(predictor, given)

        monkeypatch.setattr(task, "compute", compute)

    return install


def test_files_and_blocks_give_the_same_bytes(cluster):
    for number in range(12):
        write(f"in/{number}.png", counts(20, 24 + number))
    write("in/large.tif", counts(100, 150), tile=(32, 32))
    stores.plate("in/plate.ome.zarr", {"A/1/0": counts(70, 90), "B/2/0": counts(70, 90) + 1}, "yx")
    with h5py.File("in/stack.h5", "w") as file:
        file.create_dataset("raw", data=counts(80, 90), chunks=(16, 16))
    assert_as_alone(network(), cluster)
    assert len(network().restore("in", "alone", on=cluster).skipped) == 15
    small.eventually(lambda: not cluster._pool.listed())


def test_objects_in_a_volume(cluster):
    stores.image("in/a.ome.zarr", drawing(balls((12, 50, 70), 9, 5)), "zyx")
    assert_as_alone(finder(3), cluster)


def test_a_run_and_its_table_of_classes(cluster):
    run = nk.preset("classify", classes.write("in"), steps=1)
    assert_as_alone(run, cluster)


@pytest.mark.slow
def test_a_pytorch_module(cluster):
    import torch

    write("in/a.tif", counts(60, 70))
    data = nk.Crops(nk.get_images("in", "L"), 16, 4)
    assert_as_alone(nk.Run(torch.nn.Conv2d(1, 1, 3, padding=1), data, nk.Adam()), cluster)


def test_all_workers_take_part_or_those_of_the_sessions(
    cluster, sessions, tmp_path, before_each_block
):
    for number in range(30):
        write(f"in/{number}.tif", counts(20, 24))
    chosen = sessions(2)
    everyone = {worker.name: worker.pid for worker in cluster.workers}
    for on, wanted in (cluster, everyone), (chosen, [session.worker for session in chosen]):
        log = tmp_path / f"{len(wanted)}.log"

        def wait_for_the_others(_, log=log, wanted=wanted):
            with log.open("a") as file:
                file.write(f"{os.getpid()}\n")
            small.eventually(lambda: len(set(log.read_text().split())) >= len(wanted))

        before_each_block(wait_for_the_others)
        assert len(identity().restore("in", log.stem, on=on).written) == 30
        assert set(map(int, log.read_text().split())) == {everyone[name] for name in wanted}


@pytest.mark.parametrize("error", [MemoryError, BrokenPipeError])
def test_a_file_that_fails_stops_no_other(cluster, before_each_block, error):
    for name in "abcd":
        write(f"in/{name}.tif", counts(20, 24 + 16 * (name == "c")))
    Path("in/b.tif").write_bytes(Path("in/b.tif").read_bytes()[:600])

    def picky(given):
        if given.filled.shape[2] > 24:
            raise error("no room")

    before_each_block(picky)
    with pytest.warns(UserWarning, match="Could not restore"):
        report = identity().restore("in", "out", on=cluster)
    assert (report.written, sorted(report.failed)) == (["a.tif", "d.tif"], ["b.tif", "c.tif"])


def test_mistakes(cluster):
    write("in/a.tif", counts(20, 24))
    with pytest.raises(TypeError, match=r"on must be a cluster.*nk\.connect"):
        identity().restore("in", "out", on="tls://host")
    with pytest.raises(ValueError, match="device"):
        identity().restore("in", "out", on=cluster, device="abacus")
    assert not Path("out/a.tif").exists()
    small.eventually(lambda: not cluster._pool.listed())


def restoring(model, cluster, advance, out="shared"):
    def workers():
        return executor.WorkerExecutor(cluster, model, "cpu")

    return restore.restore(model, "in", out, "cpu", None, advance, workers=workers)


def test_an_interrupted_restore_goes_on_alone(cluster):
    write("in/a.tif", counts(200, 200))

    def stop(done, total):
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        restoring(model := network(), cluster, stop)
    assert not Path("shared/a.tif").exists()
    small.eventually(lambda: not cluster._pool.listed())
    told = []
    restore.restore(model, "in", "shared", "cpu", None, lambda done, _: told.append(done))
    assert min(filter(None, told)) > 0.5
    model.restore("in", "alone")
    assert results("shared") == results("alone")


@pytest.mark.slow
def test_workers_may_come_and_go(farm, monkeypatch):
    write("in/a.tif", counts(300, 300))
    farm.add("one")
    events = [(0.2, lambda: farm.add("two")), (0.4, lambda: farm.kill("one"))]
    events += [(0.7, lambda: (farm.kill("two"), monkeypatch.setattr(executor, "PATIENCE", 1)))]

    def meanwhile(done, total):
        if events and done > events[0][0]:
            events.pop(0)[1]()

    with nk.connect(farm.address) as cluster:
        with pytest.raises(ConnectionError, match=r"No worker is answering\. Call restore again"):
            restoring(model := network(), cluster, meanwhile)
        assert not events
        monkeypatch.setattr(executor, "PATIENCE", 60)
        farm.add("three")
        assert_as_alone(model, cluster)


@pytest.mark.slow
def test_a_worker_that_rounds_otherwise_is_left_out(farm):
    write("in/a.tif", counts(200, 200))
    farm.add("a")
    farm.add("b", first="import nbkit.backend as b; b.get_device('cpu').arithmetic = 'abacus'")
    with nk.connect(farm.address) as cluster:
        small.eventually(lambda: len(cluster.workers) == 2)
        with pytest.warns(UserWarning, match="left out worker b. It would round.*with abacus"):
            restoring(network(), cluster, lambda *_: time.sleep(0.03))


@pytest.mark.slow
def test_a_block_that_ends_its_workers_fails_its_file_alone(farm, before_each_block):
    write("in/a.tif", counts(20, 24))
    write("in/b.tif", np.zeros((20, 24), np.uint16))
    farm.add(*"abcd")
    before_each_block(lambda given: given.filled.any() and os._exit(1))
    with nk.connect(farm.address) as cluster, pytest.warns(UserWarning, match="3 workers were"):
        assert identity().restore("in", "out", on=cluster).written == ["b.tif"]

"""A run on a worker does what the same run does here."""

import gc
import importlib
import os
import random
import sys
import threading
import time
import traceback
import zipfile

import cloudpickle
import numpy as np
import pytest
from PIL import Image

import nbkit as nk
import nbkit.functional as F
from nbkit.experiments.relatives import Relatives
from nbkit.run import view_of
from nbkit.run.control import commands
from tests.support import small
from tests.support.marks import first_quick


def both(session, **options):
    options = {"validation": small.held_out(), "validate_every": 10} | options
    return [small.run(small.two_groups(), on=on, **options) for on in (None, session)]


def test_a_module_and_a_loss_from_a_cell_give_the_same_bits(session):
    class Noisy(nk.Module):
        def __init__(self):
            super().__init__()
            self.convs, self.gain = [nk.Conv(3, 3), nk.Conv(3, 1)], nk.Parameter(0.1)

        def forward(self, x):
            self.add_loss("gain", self.gain**2)
            return self.convs[1](self.convs[0](x) + self.gain * F.randn_like(x))

    def quartic(output, target):
        return F.mean((output - target) ** 4)

    runs = [
        nk.Run(Noisy(), small.crops(), nk.Adam(), loss=quartic, on=at) for at in (None, session)
    ]
    for run in runs:
        run.step(5)
    small.assert_same_run(*runs)
    assert type(runs[1].model) is Noisy


def test_edits_give_the_same_bits(session):
    here, there = runs = both(session, callbacks=[nk.every(7, lambda m: m.log("mine", m.step))])
    for run in runs:
        run.fit(12, progress=False)
        run.set("encoder", learning_rate=0.02, schedule=nk.CosineSchedule(30))
        run.step(5)
        run.freeze("default")
        run.swap(nk.RMSProp(1e-3), "encoder")
        run.fit(epochs=3, progress=False)
        run.unfreeze("default")
        run.reset("default")
        run.fit(9, progress=False)
    small.assert_same_run(here, there)
    assert (there.state, there.device, there.best.step) == ("idle", "cpu", here.best.step)
    small.assert_same_weights(here.best, there.best)
    assert there.evaluate() == here.evaluate()
    assert there.find_learning_rate(steps=8).suggestions == (
        here.find_learning_rate(steps=8).suggestions
    )
    assert [row[:2] for row in there.profile().rows] == [row[:2] for row in here.profile().rows]
    assert session.runs == [there]


def test_edits_made_while_it_trains_replay_here(session, tmp_path):
    run = small.run(on=session, callbacks=[small.slowly(0.001)])
    run.start()
    for rate in 1e-3, 5e-3, 2e-4:
        before = run.steps_done
        small.eventually(lambda before=before: run.steps_done > before)
        run.set(learning_rate=rate)
        assert run.optimizers["default"].learning_rate == rate
    run.pause()
    assert (run.state, len({edit.step for edit in run.edits})) == ("paused", 3)
    run.save(tmp_path / "run.nbkit")
    small.assert_same_run(
        run, nk.Run.load(tmp_path / "run.nbkit", small.crops()).replay(progress=False)
    )


@pytest.mark.parametrize("seed", first_quick(range(4)))
def test_any_series_of_commands_leaves_both_alike(session, seed):
    runs, choose = both(session), random.Random(seed)
    for _ in range(25):
        n, at = choose.randrange(1, 15), choose.randrange(runs[0].steps_done + 1)
        action = choose.choice(["fit", "fit", "step", "set", "rewind", "fork", "park", "stop"])
        for index, run in enumerate(runs):
            if action == "fit":
                run.fit(n, progress=False)
            elif action == "step":
                run.step(n)
            elif action == "set":
                run.set("default", schedule=nk.ExpSchedule(n / 100))
            elif action == "rewind":
                run.rewind(at)
            elif action == "fork":
                runs[index] = run.fork(at)
            elif action == "park":
                run._view.driver.suspend()
            else:
                run.stop()
        assert len({(run.state, run.steps_done, run._view.status.target) for run in runs}) == 1
    small.assert_same_run(*runs)
    for pair in zip(*(run.branches for run in runs), strict=True):
        small.assert_same_run(*pair)


def test_a_suspended_run_is_read_here_and_changed_on_its_worker(session):
    here, there = runs = both(session)
    changes = [
        lambda run: run.step(12),
        lambda run: run.set(learning_rate=3e-3, group="encoder"),
        lambda run: run.freeze("default"),
        lambda run: run.rewind(7),
        lambda run: run.swap(nk.SGD(0.01), group="default"),
        lambda run: run.fit(5, progress=False),
    ]
    for change in changes:
        for run in runs:
            change(run)
        assert there._view.driver.is_deployed
        there._view.driver.suspend()
        small.assert_same_run(here, there)
        assert (here.best and here.best.step) == (there.best and there.best.step)
        assert not there._view.driver.is_deployed


def test_autosave_is_on_this_machine_and_resumes_on_a_worker(session, tmp_path, capsys):
    run = small.run(on=session, directory=tmp_path)
    run.fit(10, progress=False)
    run.set(learning_rate=1e-3)
    small.assert_same_run(run, nk.Run.load(tmp_path, small.crops()))
    again = small.run(on=session, directory=tmp_path)
    assert "going on from step 10" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="closed"):
        run.step()
    again.step(4)
    again.close()
    straight = small.run()
    straight.step(10)
    straight.set(learning_rate=1e-3)
    straight.step(4)
    small.assert_same_run(straight, nk.Run.load(tmp_path, small.crops(), on=session))


def test_a_local_run_is_forked_onto_a_worker(session):
    here = small.run()
    here.step(6)
    there = here.fork(on=session)
    for run in here, there:
        run.step(6)
    small.assert_same_run(here, there)
    assert session.runs == [there]


def test_closing_the_session_brings_its_runs_home(session):
    run, twin = small.run(on=session, callbacks=[small.slowly()]), small.run()
    run.start(10_000)
    small.eventually(lambda: run.steps_done > 5)
    session.close()
    assert (run.state, session.runs) == ("paused", [])
    twin.step(run.steps_done + 3)
    with pytest.warns(UserWarning, match="trains on this machine"):
        run.step(3)
    small.assert_same_run(twin, run)
    small.assert_same_run(twin, run.fork())
    with pytest.raises(RuntimeError, match="is closed"):
        small.run(on=session)


def test_a_run_that_is_closed_replaced_or_dropped_frees_the_worker(cluster, session):
    def lodged():
        return [run.name for _, info in cluster._pool.listed() for run in info.runs]

    closed, replaced, dropped = (small.run(on=session, name=name) for name in "abc")
    for run in closed, replaced, dropped:
        run.step(2)
    closed.close()
    new = small.run(on=session, name="b")
    del dropped, run
    small.eventually(lambda: gc.collect() is not None and lodged() == ["b"])
    assert session.runs == [new]
    small.assert_same_weights(closed, replaced)
    replaced.step(1)  # As one on this machine, it can still go on.
    assert replaced.steps_done == 3


CELL = """
import numpy as np
import nbkit as nk

class Trouble(Exception):
    pass

class Scale(nk.Layer):
    def make_params(self, shape, uniform):
        return {"gain": np.ones(shape[-1])}

    def forward(self, x):
        if self.params["gain"].value.max() < LIMIT:
            raise Trouble("the gain has sunk")
        return x * self.params["gain"].value

    def backward(self, x, dy):
        self.params["gain"].grad = (x * dy).sum(axis=(0, 1, 2))
        return dy * self.params["gain"].value

class Wave(nk.Schedule):
    def get_learning_rate(self, learning_rate, epoch):
        return learning_rate * (1.5 + np.sin(epoch))
"""


def cell(limit):
    import linecache

    name, scope = f"<cell {limit}>", {"__name__": "__main__", "LIMIT": limit}
    linecache.cache[name] = len(CELL), None, CELL.splitlines(True), name
    exec(compile(CELL, name, "exec"), scope)
    return scope


def test_classes_from_a_cell_work_and_are_left_as_they_were(session, tmp_path):
    scope = cell(limit=-9)
    forward = scope["Scale"].forward
    model = nk.Sequential(nk.Conv(3, 3), scope["Scale"]())
    runs = [nk.Run(model, small.crops(), nk.Adam(1e-2), on=on) for on in (None, session)]
    for run in runs:
        run.step(5)
        run.set(schedule=scope["Wave"]())
        run.step(5)
    small.assert_same_run(*runs)
    assert type(runs[1].optimizers["default"].schedule) is scope["Wave"]
    assert scope["Scale"].forward is forward
    assert scope["Wave"].get_learning_rate.__globals__ is scope
    runs[1].save(tmp_path / "run.nbkit")
    types = [scope["Scale"], scope["Wave"]]
    small.assert_same_run(runs[0], nk.Run.load(tmp_path / "run.nbkit", small.crops(), types))


def test_sending_a_class_again_changes_no_run_that_has_it(session):
    scope = cell(limit=-9)
    model = nk.Sequential(nk.Conv(3, 3), scope["Scale"]())
    run = nk.Run(model, small.crops(), nk.Adam(), on=session)
    handle = session.register(run.model)
    scope["LIMIT"] = 9
    later = nk.Run(model, small.crops(), nk.Adam(), on=session)
    session.call(len, [model])
    run.step(2)
    assert (run.steps_done, handle(small.crops().batch(0)[0]).ndim) == (2, 4)
    with pytest.raises(scope["Trouble"]):
        later.step(1)


MODULE = """
import nbkit as nk
class Times(nk.Layer):
    def forward(self, x):
        return x * {0}
    def backward(self, x, dy):
        return dy * {0}
"""


def test_a_module_of_ones_own_is_the_same_there_or_is_sent(session, tmp_path, monkeypatch):
    def trained(on):
        run = nk.Run(nk.Sequential(nk.Conv(3, 3), mine.Times()), small.crops(), nk.Adam(), on=on)
        run.step(3)
        return run

    (tmp_path / "my_layers.py").write_text(MODULE.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    mine = importlib.import_module("my_layers")
    fix = r"\. To send it along, call cloudpickle\.register_pickle_by_value\(my_layers\)"
    with pytest.raises(ImportError, match=f"worker cannot import your module my_layers.*{fix}"):
        trained(session)
    session.call(lambda: sys.path.append(str(tmp_path)))
    small.assert_same_run(trained(None), trained(session))
    (tmp_path / "my_layers.py").write_text(MODULE.format(3.0))
    importlib.reload(mine)
    for stale in lambda: trained(session), lambda: session.call(lambda: mine.Times and None):
        with pytest.raises(ImportError, match=f"another version of your module my_layers.*{fix}"):
            stale()
    cloudpickle.register_pickle_by_value(mine)
    try:
        small.assert_same_run(trained(None), trained(session))
        assert session.call(lambda cls: cls, mine.Times).forward.__globals__ is vars(mine)
    finally:
        cloudpickle.unregister_pickle_by_value(mine)


def test_a_remote_run_is_forked_onto_this_machine(session):
    run = small.run(on=session)
    run.step(5)
    fork = run.fork(device="cpu")
    assert session.runs == [run]
    for each in run, fork:
        each.step(5)
    small.assert_same_run(run, fork)


def test_a_remote_error_keeps_its_class_and_brings_its_traceback(session):
    scope = cell(limit=0.9)
    model = nk.Sequential(scope["Scale"]())
    data = nk.Arrays(np.ones((4, 2, 2, 1)), np.zeros((4, 2, 2, 1)), batch_size=2)
    run = nk.Run(model, data, nk.Adam(0.02), on=session)
    with pytest.raises(scope["Trouble"], match="sunk") as raised:
        run.fit(100, progress=False)
    shown = "".join(traceback.format_exception(raised.value))
    assert f"on worker {session.worker}" in shown
    assert 'raise Trouble("the gain has sunk")' in shown
    assert (run.state, run.steps_done) == ("failed", 6)
    with pytest.raises(ValueError, match="learning_rate must be at least 0"):
        run.set(learning_rate=-1)
    assert run.edits == []


def test_what_cannot_be_sent_or_placed_is_a_clear_error(cluster, session):
    lock, run = threading.Lock(), small.run()
    with pytest.raises(TypeError, match=r"cannot be sent to a worker.*lock"):
        small.run(on=session, callbacks=[nk.every(1, lambda moment: lock)])
    with pytest.raises(TypeError, match="a Run stays in its notebook"):
        small.run(on=session, callbacks=[nk.every(1, lambda moment: run.pause())])
    with pytest.raises(RuntimeError, match="needs a working GPU"):
        small.run(on=session, device="cuda")
    for wrong in cluster, [], "worker", [session, None]:
        with pytest.raises(TypeError, match=r"on must be a worker session.*\.session\(name\)"):
            small.run(on=wrong)
    with pytest.raises(ValueError, match="twice"):
        small.run(on=[session, session])
    assert session.runs == []


def test_a_long_command_shows_progress_and_can_be_given_up(session):
    def slow(x, y, rng):
        time.sleep(0.002)
        return x, y

    run = small.run(data=small.crops(transform=slow), on=session)
    run.step(3)
    weights = run.model
    future = run._view.driver.submit(commands.FindLearningRate(None, np.full(10_000, 1e-6)))
    small.eventually(lambda: (run._view.driver.progress or (0,))[0] > 2)
    run._view.driver.cancel(future)
    assert type(future.exception(20)).__name__ == "CancelledError"
    assert not run._view.driver.busy
    small.assert_same_weights(weights, run)


def received(cluster, session):
    cluster._pool.refresh()
    (info,) = (i for _, i in cluster._pool.listed() if i.token.session == session.name)
    return info.received, info.decoded


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A folder with a zip in it. Under /proc/self/cwd only this process sees them."""
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        for index, pixels in enumerate(small.pictures(6)):
            Image.fromarray(pixels).save(path := tmp_path / f"{index}.png")
            if index >= 4:
                archive.write(path, path.name)
                path.unlink()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(folder):
    return nk.get_images([*(f"{folder}/{index}.png" for index in range(4)), f"{folder}/more.zip"])


def train_both(session, data):
    runs = [small.run(data=data, on=on) for on in (None, session)]
    for run in runs:
        run.step(20)
    small.assert_same_run(*runs)


def test_files_that_the_worker_sees_are_not_sent(cluster, session, photos):
    train_both(session, nk.Crops(read(photos), 8, 4))
    assert received(cluster, session) == (0, 6 * 24 * 28 * 3)


def test_files_that_it_cannot_see_are_sent_once(cluster, session, photos):
    with zipfile.ZipFile("more.zip") as archive:
        size = sum(m.file_size for m in archive.infolist())
    size += sum(path.stat().st_size for path in photos.glob("*.png"))
    for _ in range(2):
        train_both(session, nk.Crops(read("/proc/self/cwd"), 8, 4))
        assert received(cluster, session) == (size, 6 * 24 * 28 * 3)
    Image.fromarray(small.pictures(1, seed=9)[0]).save("0.png")
    train_both(session, nk.Crops(read("/proc/self/cwd"), 8, 4))
    assert received(cluster, session)[0] == size + os.path.getsize("0.png")


def test_arrays_and_images_in_memory_are_sent_once(cluster, session, rng):
    x = rng.random((12_000, 8, 3, 8), np.float32).transpose(0, 1, 3, 2)  # Two pieces, in no order.
    for _ in range(2):
        train_both(session, nk.Arrays(x, batch_size=4))
        train_both(session, small.crops())
        assert received(cluster, session)[0] == x.nbytes + 4 * 24 * 28 * 3


def test_only_a_shared_state_serves_the_next_session(cluster, sessions):
    def misses(images):
        return images.stored_pixels(0) is not None and images.cache.misses

    images, worker = nk.get_images(small.pictures(1, seed=5)), cluster.workers[0]
    for shared, expected in (True, 24 * 28 * 3), (False, 0):
        (first,) = sessions(1, worker=worker, shared=shared)
        assert first.call(misses, images) == 1
        first.close()
        (second,) = sessions(1, worker=worker, shared=shared)
        assert received(cluster, second) == (expected, expected)
        assert second.call(misses, images) == 1


def test_an_argument_that_cannot_be_sent_is_named(session):
    lock = threading.Lock()

    def locked(*given):
        with lock:
            return given[:2] if len(given) == 3 else 0.0

    attempts = {
        "data": lambda: small.run(data=small.crops(transform=locked), on=session),
        r"callbacks\[1\]": lambda: small.run(
            callbacks=[small.slowly(), nk.every(1, locked)], on=session
        ),
        r"metrics\['mine'\]": lambda: small.run(
            validation=small.held_out(), metrics={"mine": locked}, on=session
        ),
        "The function": lambda: session.call(locked),
        "Argument 2": lambda: session.call(print, 1, lock),
        "file": lambda: session.call(print, file=lock),
    }
    for name, attempt in attempts.items():
        with pytest.raises(TypeError, match=f"^{name} cannot be sent to a worker: .*lock"):
            attempt()


def test_a_run_on_a_worker_is_extended_and_its_branches_are_saved_and_shown(session, tmp_path):
    def made(**options):
        return small.run(nk.Adam(schedule=nk.CosineSchedule(1)), **options)

    remote, local = made(on=session, directory=tmp_path), made()
    for run in remote, local:
        run.start()
        run.wait(60)
        with pytest.warns(UserWarning, match="schedule ended at step 5"):
            run.start()
        run.extend(steps=5)
        run.fit(progress=False)
        run.rewind(3)
    assert view_of(remote).status.target == 5
    again = made(on=session, directory=tmp_path)
    shown = Relatives(again).compared()
    assert (list(shown), shown["abandoned at 10"].preview().step) == (
        ["main", "abandoned at 10"],
        10,
    )
    assert view_of(again).driver.is_deployed
    small.assert_same_run(again.branches[0], local.branches[0])

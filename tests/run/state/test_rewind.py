"""Rewinding, forking and replaying, against runs that were never interrupted."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import nbkit as nk
from nbkit.run.state import snapshots
from tests.support import small
from tests.support.marks import first_quick


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "SHORTEST_GAP", 0.001)
    monkeypatch.setattr(snapshots, "SHARE", 0.2)
    monkeypatch.setattr(snapshots, "MOST", 4)


def random_edit(rng):
    group, rate = rng.choice(["encoder", "default"]), rng.choice([1e-3, 3e-3, 1e-2])
    schedule = rng.choice([nk.PowerSchedule(1, 0.9), nk.StepSchedule([2, 4.4], [2e-3, 1e-3]), None])
    optimizer = rng.choice([nk.SGD(rate, 0.5), nk.AdamW(rate), nk.Adagrad(rate), nk.RMSProp(1e-3)])
    return rng.choice(
        [
            lambda run: run.set(group, learning_rate=rate, wdecay=rate),
            lambda run: run.set(group, schedule=schedule, gradient_clip_norm=rate * 10),
            lambda run: run.set(rate_scale=rate * 100),
            lambda run: run.freeze(group),
            lambda run: run.unfreeze(),
            lambda run: run.reset(group),
            lambda run: run.swap(optimizer, group),
        ]
    )


def wander(seed, device, path, actions):
    """Keeps its own list of what should count, and checks the run against that."""
    rng, made = random.Random(seed), []

    def new():
        arguments = {"validation": small.held_out(), "validate_every": 4}
        return small.run(small.two_groups(), device=device, seed=seed, **arguments)

    run = new()
    for _ in range(actions):
        action = rng.choice(["step", "step", "edit", "edit", "pause", "rewind", "fork", "load"])
        back = rng.choice([rng.randint(0, run.steps_done), *(step for step, _ in made[-1:])])
        if action == "step":
            run.step(rng.randint(1, 7))
        elif action == "edit":
            made.append((run.steps_done, random_edit(rng)))
            made[-1][1](run)
        elif action == "pause":
            run.start(steps=9)
            edit = random_edit(rng)
            edit(run)
            made.append((run.edits[-1].step, edit))
            run.pause()
        elif action == "load":
            run.save(path)
            run = nk.Run.load(path, small.crops(), validation=small.held_out(), device=device)
        elif action == "fork" and rng.random() < 0.5:
            run = run.fork()
        else:
            run = run.fork(back) if action == "fork" else run.rewind(back) or run
            assert run.steps_done == back
            made = [(step, edit) for step, edit in made if step < back]
    run.step(3)

    straight = new()
    for step, edit in made:
        straight.step(step - straight.steps_done)
        edit(straight)
    straight.step(run.steps_done - straight.steps_done)
    for other in straight, run.replay(progress=False):
        small.assert_same_weights(run, other)
        assert list(map(str, run.edits)) == list(map(str, other.edits))
        for key in "loss", "learning_rate/encoder", "gradient_norm/default":
            np.testing.assert_array_equal(run.history[key], other.history[key])
    assert run.best.metrics["loss"] == run.history["validation/loss"].min()
    small.assert_same_weights(run.best, run.fork(run.best.step))


@pytest.mark.parametrize("seed", first_quick(range(25), 6))
def test_any_sequence_of_actions_gives_the_weights_of_a_straight_run(
    frequent_snapshots, tmp_path, seed
):
    wander(seed, "cpu", tmp_path / "run.nbkit", 30)


def test_so_does_every_back_end(frequent_snapshots, tmp_path, device):
    wander(3, device, tmp_path / "run.nbkit", 16)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 300))
def test_many_more_sequences(frequent_snapshots, tmp_path, seed):
    wander(seed, "cpu", tmp_path / "run.nbkit", 50)


def test_a_rewind_keeps_the_target_and_every_abandoned_branch(monkeypatch):
    monkeypatch.setattr("nbkit.run.state.branches.BUDGET", 0)  # So that some are computed again.
    run, models = small.run(validation=small.held_out(), validate_every=3), []
    for rate in range(1, 7):
        run.set(learning_rate=rate * 1e-3)
        run.fit(until_epoch=2, progress=False)
        models.append(run.model)
        run.rewind(4)
    assert (run.state, run.steps_done, len(run.history["loss"])) == ("paused", 4, 4)
    for branch, model in zip(run.branches, models, strict=True):
        assert len(branch.history["loss"]) == 10
        small.assert_same_weights(branch, model)
    run.resume()
    run.wait()
    small.assert_same_weights(run, models[0])
    with pytest.raises(ValueError, match="at most 10, where the run is, but got 11"):
        run.rewind(11)


def test_forks_train_side_by_side_without_disturbing_each_other():
    run = small.run()
    run.step(7)
    forks = [run.fork() for _ in range(3)]
    for index, fork in enumerate(forks):
        fork.set(rate_scale=index + 1)
    for each in run, *forks:
        each.start(steps=60)
    for each in run, *forks:
        each.wait()
        small.assert_same_weights(each, each.replay(progress=False))
    small.assert_same_weights(run, forks[0])
    assert (run.edits, len({fork.history["loss"][-1] for fork in forks})) == ([], 3)


def test_freezing_resetting_and_swapping_do_what_they_say():
    run = small.run(small.two_groups())
    run.step(3)
    before = run.model
    run.freeze("encoder")
    run.step(2)
    small.assert_same_weights(run.model.encoder, before.encoder)
    assert (
        run.model.decoder[0].params["bias"].value != before.decoder[0].params["bias"].value
    ).all()
    assert run.history["learning_rate/encoder"][-1] == 0

    for change in (
        lambda: run.reset("default"),
        lambda: run.swap(nk.Adam(2e-3, eps=1e-12), "default"),
    ):
        change()
        earlier = run.model.decoder[2].params["bias"].value
        run.step(1)  # Adam's first step has the size of the rate, whatever the gradient.
        moved = abs(run.model.decoder[2].params["bias"].value - earlier)
        np.testing.assert_allclose(moved, run.history["learning_rate/default"][-1], rtol=1e-3)
    with pytest.raises(ValueError, match="several groups"):
        run.swap(nk.Adam())


def test_snapshots_keep_to_their_budget_and_thin_out_with_age():
    kept, state = snapshots.Snapshots(), SimpleNamespace(nbytes=snapshots.BUDGET // 20)
    for step in range(1, 5001):
        kept.add(snapshots.Snapshot(step, (), state))
    ages = 5000 - np.array([0, *(shot.step for shot in kept.kept)])
    assert len(kept.kept) == 20
    assert ages[-2:].tolist() == [1, 0]
    assert (
        ages[:-2] / ages[1:-1]
    ).max() < 3.1  # Going back costs at most about twice the distance.
    kept.add(snapshots.Snapshot(5001, (), SimpleNamespace(nbytes=2 * snapshots.BUDGET)))
    assert kept.kept == ()


class Slow(nk.Crops):
    delay = 0

    def fill(self, n, seed, x, y):
        time.sleep(self.delay)
        super().fill(n, seed, x, y)


def test_interrupting_a_long_rewind_leaves_the_run_as_it_was(monkeypatch):
    monkeypatch.setattr(snapshots, "SHORTEST_GAP", 1e9)
    data = Slow(small.pictures(), 8, 4, noise=0.05, steps_per_epoch=5)
    run, straight = small.run(data=data), small.run()
    run.step(300)
    monkeypatch.setattr(Slow, "delay", 0.05)

    def interrupt():
        small.eventually(lambda: (run._view.driver.progress or (0,))[0] > 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        run.rewind(299)
    signal.signal(signal.SIGINT, earlier)
    monkeypatch.setattr(Slow, "delay", 0)
    run.step(5)
    straight.step(305)
    small.assert_same_weights(run, straight)
    assert run.branches == []


def test_commands_from_many_threads_never_deadlock_and_are_never_lost(tmp_path):
    run = small.run(callbacks=[nk.every(3, lambda moment: moment.log("seen", moment.step))])
    run.start()

    def pester(who):
        rng = random.Random(who)
        for count in range(40):
            run.set(eps=1e-8 * (1 + who * 40 + count))
            others = [run.pause, run.resume, run.start, run.fork, run.reset, lambda: run.model]
            rng.choice([*others, lambda: run.save(tmp_path / "a"), lambda: run.history["loss"]])()

    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(pester, who) for who in range(8)]:
            future.result(120)
    run.stop()
    logged = [round(edit.arguments["eps"] / 1e-8) - 1 for edit in run.edits if edit.action == "set"]
    for who in range(8):
        assert [n for n in logged if n // 40 == who] == list(range(who * 40, who * 40 + 40))
    small.assert_same_weights(run, run.replay(progress=False))


@pytest.mark.parametrize("rate", [1e4, 3e38])
def test_a_diverged_run_keeps_finite_weights_and_recovers_by_rewinding(rate):
    run, straight = small.run(nk.SGD(0.05)), small.run(nk.SGD(0.05))
    run.step(10)
    run.set(learning_rate=rate, wdecay=rate)
    with pytest.warns(UserWarning, match="diverged at step"):
        run.fit(until_epoch=20, progress=False)
    assert run.state == "diverged"
    assert all(np.isfinite(value).all() for value in run.model.state_dict().values())
    assert np.isfinite(run.history["loss"]).all()
    run.rewind(10)
    run.fit(progress=False)
    straight.step(100)
    small.assert_same_weights(run, straight)


def test_finding_a_rate_leaves_the_run_exactly_as_it_was(device):
    run, straight = (small.run(small.two_groups(), device=device) for _ in range(2))
    run.step(7)
    found = run.find_learning_rate(steps=12)
    assert list(found.suggestions) == ["encoder", "default"]
    alone = run.find_learning_rate("default", steps=12)
    np.testing.assert_array_equal(alone.groups["default"].losses, found.groups["default"].losses)
    run.step(7)
    straight.step(14)
    small.assert_same_weights(run, straight)
    assert (run.edits, len(run.history["loss"])) == ([], 14)


@pytest.mark.filterwarnings("ignore:Training diverged")
@pytest.mark.parametrize("optimizer", [nk.Adam(), nk.GradientDescentMomentum(1, 0.9)], ids=repr)
def test_the_suggested_rate_beats_a_much_lower_and_a_much_higher_one(optimizer):
    model = nk.Autoencoder(nk.Encoder([16, 32], 8), nk.Decoder([32, 16], 3))
    run = nk.Run(model, nk.Crops(nk.sample_images(), 16, 16), optimizer)
    found, losses = run.find_learning_rate(), {}
    for factor in 1 / 30, 1, 30:
        trial = run.fork()
        trial.set(learning_rate=factor * found.suggestion)
        trial.step(300)
        losses[factor] = trial.history["loss"][-50:].mean() if trial.state == "idle" else np.inf
    assert min(losses, key=losses.get) == 1, (found, losses)
    assert found._repr_png_()[0].startswith(b"\x89PNG")


def test_an_overflow_in_the_last_step_is_noticed():
    run = small.run(nk.SGD(0.05))
    run.step(10)
    run.set(learning_rate=1e38, wdecay=1e5)
    with pytest.warns(UserWarning, match="diverged"):
        run.step(1)
    run.set(learning_rate=0.05, wdecay=0)
    run.step(5)
    assert (run.state, run.steps_done) == ("idle", 15)


def test_no_state_is_copied_until_there_is_room_for_it():
    kept, state = snapshots.Snapshots(), SimpleNamespace(nbytes=snapshots.BUDGET // 2)
    held = []

    def make(step):
        held.append(len(kept.kept))
        return snapshots.Snapshot(step, (), state)

    for step in 1, 2, 3, 4:
        kept.take(step, state.nbytes, lambda step=step: make(step))
    kept.take(5, snapshots.BUDGET + 1, lambda: make(5))
    assert held == [0, 1, 1, 1]

    run = small.run(ema=0.9)
    loop = run._view.driver._loop
    assert snapshots.least_bytes(loop.recipe, loop.engine) == loop.engine.get_state().nbytes

import time
import traceback

import distributed
import numpy as np
import pytest

import nbkit as nk
from nbkit.run.control import commands
from tests.support import modules, small
from tests.support.marks import first_quick
from tests.support.steering import plain, steer


def assert_close(a, b, tolerance=1e-5):
    first, second = a.model.state_dict(), b.model.state_dict()
    for key in first:
        np.testing.assert_allclose(second[key], first[key], rtol=0, atol=tolerance, err_msg=key)
    for key in a.history:
        np.testing.assert_allclose(b.history[key], a.history[key], rtol=1e-4, err_msg=key)


def failing_on(session, where, flag):
    """Gives a function that raises for `where` on one worker, while `flag` exists."""
    guilty = session.worker

    def trip(here):
        (worker,) = distributed.Worker._instances or [None]
        if here == where and worker and worker.name == guilty and flag.exists():
            raise OSError(f"no {where}")

    return trip


def assert_ranks_identical(run, sessions):
    def state(name):
        (worker,) = distributed.Worker._instances
        (rank,) = worker.plugins["nbkit"].service.sessions[name].ranks()
        engine = rank.follower.engine if hasattr(rank, "follower") else rank.driver._loop.engine
        found = engine.get_state()
        return {key: a.tobytes() for key, a in (found.weights | found.moments).items()}

    run._view.driver.call(commands.GetBest())  # Answered only when the followers have come to rest.
    first, *others = (session.call(state, session.name) for session in sessions)
    assert all(other == first for other in others)


def model():
    """Large enough to be summed in pieces."""
    return nk.Sequential(
        *(nk.Conv(48, 3), nk.BatchNorm(), nk.Tanh(), nk.Dropout(0.25)),
        *(nk.Conv(48, 3), nk.LeakyReLU(0.1), nk.Conv(3, 1)),
    )


def jitter(x, y, rng):
    return x * rng.uniform(0.9, 1.1), y


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("make_model", first_quick([small.model, model]))
def test_an_uneven_batch_matches_one_worker(sessions, ranks, make_model):
    on = sessions(ranks)
    assert len({session.worker for session in on}) == ranks
    optimizer = nk.GradientDescentMomentum(0.02, 0.9, gradient_clip_norm=0.5)
    data, loss = small.crops(batch_size=7, transform=jitter), {"mse": 1, "charbonnier": 0.1}
    one, many = (nk.Run(make_model(), data, optimizer, loss=loss, on=at) for at in (None, on))
    for run in one, many:
        run.fit(20, progress=False)
    assert_close(one, many)
    assert_ranks_identical(many, on)
    assert abs(one.history["loss"][-1] / one.history["loss"][0] - 1) > 0.3


def test_volumes_on_one_worker_and_shared_among_two_match_a_local_run(sessions):
    on = sessions(2)
    local, one, many = (small.volume_run(on=at, validate_every=3) for at in (None, on[0], on))
    for run in local, one, many:
        run.step(3)
        run.exclude([2])
        run.step(3)
    small.assert_same_run(one, local)
    assert_close(local, many, 1e-4)
    assert one.evaluate() == local.evaluate()


def test_attention_in_bfloat16_matches_one_worker_and_replays(sessions):
    layers = nk.Residual(nk.Conv(8, 3), nk.BatchNorm(), nk.Attention(2), nk.Conv(3, 1))
    options, on = {"precision": "bf16", "device": "reference"}, sessions(2)
    one, many = (
        nk.Run(layers, small.crops(batch_size=5), nk.SGD(0.1), on=at, **options)
        for at in (None, on)
    )
    for run in one, many:
        run.fit(8, progress=False)
    assert "in bfloat16" in many._view.status.arithmetic
    np.testing.assert_allclose(many.history["loss"], one.history["loss"], rtol=5e-3)
    assert_ranks_identical(many, on)
    small.assert_same_weights(many.replay(progress=False), many)


@pytest.mark.parametrize("loss", [{"cross_entropy": 1, "dice": 1}, "mse"])
def test_ignored_pixels_count_over_the_whole_batch(sessions, rng, loss):
    """Ranks have very different numbers of labelled pixels, and often none."""
    x, on = rng.random((12, 6, 6, 2), np.float32), sessions(3)
    y = np.where(rng.random((12, 6, 6, 1)) < rng.random((12, 1, 1, 1)), x[..., :1] > 0.5, np.nan)
    y[:7] = np.nan
    layers = nk.Sequential(nk.Conv(4, 3), nk.Tanh(), nk.Conv(1 if loss == "mse" else 2, 1))
    data = nk.Arrays(x, y, batch_size=4, shuffle=False)
    one, many = (nk.Run(layers, data, nk.SGD(0.2), loss=loss, on=at) for at in (None, on))
    for run in one, many:
        run.step(9)
    assert_close(one, many)
    assert many.history["loss"][0] == 0 < many.history["loss"][1]


@pytest.mark.parametrize("name", first_quick(modules.RECIPES, 2))
def test_a_module_on_shared_batches_matches_one_worker(sessions, name):
    on, data = sessions(3), small.crops(batch_size=5)
    one, many = (modules.run(name, data, nk.SGD(0.03, 0.5), on=at) for at in (None, on))
    for run in one, many:
        run.step(8)
    assert_close(one, many)
    assert_ranks_identical(many, on)


def test_edits_hold_from_one_step_on_every_rank(sessions):
    on = sessions(3)
    run = small.run(
        small.two_groups(), small.crops(batch_size=5), on=on, callbacks=[small.slowly()]
    )
    run.start()
    for edit in (
        lambda: run.set("encoder", learning_rate=0.01),
        lambda: run.freeze("default"),
        lambda: run.swap(nk.SGD(0.05), "encoder"),
        lambda: run.unfreeze("default"),
        lambda: run.reset("default"),
        lambda: run.profile(),
        lambda: run.find_learning_rate(steps=5, high=0.01),
    ):
        time.sleep(0.02)
        edit()
    run.stop()
    run.step(3)
    assert_ranks_identical(run, on)
    alone = small.run(small.two_groups(), small.crops(batch_size=5))
    for edit in run.edits:
        alone.step(edit.step - alone.steps_done)
        alone._view.edit(edit)
    alone.step(run.steps_done - alone.steps_done)
    assert_close(alone, run, 1e-4)
    replay = run.replay(progress=False)
    small.assert_same_run(run, replay)
    step = run.edits[2].step
    for each in run, replay:
        each.rewind(step)
        each.step(4)
    small.assert_same_run(run, replay)


def test_the_result_does_not_depend_on_where_the_ranks_are(sessions):
    runs = [
        nk.Run(model(), small.crops(batch_size=5), nk.Adam(1e-3), on=on)
        for on in (sessions(3), sessions(3, worker="local-1"))
    ]
    for run in runs:
        run.step(10)
    small.assert_same_run(*runs)


@pytest.mark.parametrize("culprit", first_quick([2, 0]))
@pytest.mark.parametrize("where", first_quick(["layer", "data", "optimizer"], 2))
def test_an_error_on_one_rank_stops_all_and_loses_nothing(sessions, tmp_path, culprit, where):
    on, flag = sessions(3), tmp_path / "fail"
    trip = failing_on(on[culprit], where, flag)

    class Through(nk.Layer):
        def forward(self, x):
            trip("layer")
            return x

        def backward(self, x, dy):
            return dy

    class Plain(nk.Optimizer):
        def update(self, value, grad, state, rate):
            trip("optimizer")
            value -= rate * grad

    def transform(x, y, rng):
        trip("data")
        return x, y

    net = nk.Sequential(nk.Conv(4, 3), nk.BatchNorm(), Through(), nk.BatchNorm(), nk.Conv(3, 1))
    run = nk.Run(net, small.crops(transform=transform), Plain(0.01), on=on)
    run.step(3)
    flag.touch()
    with pytest.raises(OSError, match=f"no {where}") as raised:
        run.fit(until_epoch=6, progress=False)
    assert 'raise OSError(f"no {where}")' in "".join(traceback.format_exception(raised.value))
    flag.unlink()
    run.resume()
    run.wait()
    assert run.steps_done == 30
    assert_ranks_identical(run, on)
    small.assert_same_run(run, run.replay(progress=False))


def test_divergence_is_seen_by_all_and_can_be_undone(sessions):
    on = sessions(2)
    run = small.run(nk.SGD(0.01), on=on)
    run.step(5)
    run.set(learning_rate=1e9)
    with pytest.warns(UserWarning, match="diverged"):
        run.fit(50, progress=False)
    run.rewind(5)
    run.step(5)
    straight = small.run(nk.SGD(0.01))
    straight.step(10)
    assert_close(straight, run)
    assert_ranks_identical(run, on)


def test_a_checkpoint_records_the_number_of_ranks(sessions, tmp_path):
    run = small.run(on=sessions(2))
    run.step(4)
    run.save(tmp_path / "run.nbkit")
    with pytest.warns(UserWarning, match="computed with cpu .* on 2 ranks"):
        nk.Run.load(tmp_path / "run.nbkit", small.crops()).rewind(2)


def test_more_ranks_than_samples_is_an_error(sessions):
    with pytest.raises(ValueError, match="3 sessions cannot share a batch of 2"):
        small.run(data=small.crops(batch_size=2), on=sessions(3))


@pytest.mark.parametrize("ranks", first_quick([3, 1]))
def test_edits_of_the_loss_and_the_data_reach_every_worker(sessions, ranks):
    on, options = sessions(ranks), {"loss": {"mse": 1, "l1": 0}, "ema": 0.9}
    one, many = (
        steer(nk.Run(plain(), small.crops(), nk.SGD(0.05), on=at, **options)) for at in (None, on)
    )
    assert_close(one, many)
    assert dict(many.hardest()) == pytest.approx(dict(one.hardest()), rel=1e-3)
    if ranks > 1:
        assert_ranks_identical(many, on)
        with pytest.raises(ValueError, match="3 sessions cannot share a batch of 2"):
            many.set_data(batch_size=2)
    losses = many.history["loss"]
    many.rewind(7)
    many.step()
    np.testing.assert_array_equal(many.history["loss"], losses[:8])

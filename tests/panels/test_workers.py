"""Panels on a run that is on a worker, and those of the cluster and of a sweep."""

import numpy as np
import pytest

import nbkit as nk
from tests.support import small

NASTY = "<b>$x$</b>"


@pytest.fixture(scope="module")
def cluster():
    with nk.connect(workers=2) as connected:
        yield connected


def pixels(panel):
    figure = panel.figure()
    figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())


def test_every_panel_draws_what_it_would_for_a_local_run(cluster, opened):
    with cluster.session("panels") as session:
        boards = []
        for on in None, session:
            run = small.run(validation=small.held_out(), validate_every=5, on=on)
            boards.append(board := opened(nk.Dashboard(run)))
            run.step(12)
            board.schedule.controls["learning_rate"].value = 1e-3
            assert board.layers.shown.rows
            run.step(8)
            run.rewind(15)
            board.layers.frozen["default"].value = True
            board.reconstructions.scrub.value = 0
            board.loader.controls["buffers"].value = 3
            small.eventually(lambda run=run: run.loader.inspect()[-1].state == "ready")
            board.loader.slot.value = 1
        here, there = boards
        small.assert_same_run(here.run, there.run)
        assert len(there.run.edits) == 2
        drawn = "reconstructions", "loss", "schedule", "timeline", "latent", "layers", "branches"
        for name in drawn:
            pair = (pixels(getattr(board, name)) for board in boards)
            np.testing.assert_array_equal(*pair, err_msg=name)
        here.refresh()
        there.refresh()  # The loader's picture has timings, which differ.
        slots = [board.loader.shown.slots for board in boards]
        assert [[s.batch for s in ring] for ring in slots] == [[15, 16, 17]] * 2
        assert f"on {session.worker}" in there.toolbar.status.value
    there.loader.slot.value = "all"
    there.refresh()  # The run has come home.
    assert there.reconstructions.shown.step == 0


def test_the_controls_steer_a_run_on_a_worker_as_they_do_a_local_one(cluster, opened):
    with cluster.session("controls") as session:
        results = []
        for on in None, session:
            board = opened(nk.Dashboard(run := small.run(validation=small.held_out(), on=on)))
            run.step(6)
            board.schedule._training.data["noise"].field.value = "0.2"
            board.tabs.value, board.samples.which.value = "Samples", "training"
            board.samples.refresh()
            board.samples.exclude[0].click()
            board.toolbar.play.click()
            small.eventually(lambda run=run: run.steps_done > 10)
            board.toolbar.pause.click()
            board.timeline.step.value = "8"
            board.timeline.rewind.click()
            board.timeline.fork.click()
            board.toolbar.step.click()
            small.eventually(
                lambda board=board: board.run.steps_done == 9 and board.tabs.value == "Branches"
            )
            board.reconstructions.whole.value = True
            board.refresh()
            assert (board.run is not run, run.steps_done, len(board.run.edits)) == (True, 8, 2)
            assert [view._problem.value for view in board._views if view._problem.value] == []
            results.append((board.run, board.reconstructions.shown.scene.result))
        (here, picture), (there, same) = results
        small.assert_same_run(here, there)
        np.testing.assert_array_equal(picture, same)


def test_the_cluster_panel_shows_workers_sessions_and_leases(cluster, opened):
    panel = opened(nk.ClusterPanel(cluster))
    assert all(f"<td>{worker.name}</td>" in panel.workers.value for worker in cluster.workers)
    with cluster.session(NASTY, shared=True) as session:
        run = small.run(on=session, name=NASTY)
        run.step(3)
        panel.refresh()
        shown = panel.sessions.value
        assert "<b>" not in shown
        assert "&lt;b&gt;$x$&lt;/b&gt;: idle at step 3" in shown
        assert "10:00 left" in shown
        assert "shared: 8.06 kB decoded, 8.06 kB sent" in shown
    panel.refresh()
    assert "None is open" in panel.sessions.value
    with pytest.raises(TypeError, match=r"nk\.connect"):
        nk.ClusterPanel(session)


def test_the_sweep_panel_has_every_curve_and_the_ranking(opened):
    def make_run(rate, note):
        if rate is None:
            raise ValueError(note)
        return small.run(nk.Adam(rate))

    rates = [None, *np.geomspace(1e-4, 1e-2, 7)]
    sweep = nk.sweep(make_run, {"rate": rates, "note": [NASTY]}, steps=30)
    panel = opened(nk.SweepPanel(sweep))
    with pytest.warns(UserWarning, match="1 of 8 trials failed"):
        sweep.wait()
    panel.refresh()
    assert [entrant.number for entrant in panel.shown.ranking] == [7, 6, 5, 4, 3, 2, 1, 0]
    for entrant in panel.shown.ranking[:-1]:
        history = sweep.trials[entrant.number].run.history
        np.testing.assert_allclose(entrant.curve, [np.arange(30), history["loss"]])
    assert "failed: ValueError: &lt;b&gt;" in panel.ranking.value
    assert "<b>" not in panel.ranking.value
    assert "7 done · 1 failed" in panel.status.value
    (axes,) = panel.figure().axes
    assert (len(axes.lines), len(axes.collections[0].get_segments())) == (5, 3)


def click_row(panel, number):
    panel.ranking._handle_custom_msg({"kind": "row", "key": str(number)}, [])
    assert panel._problem.value == ""


def test_a_row_opens_its_trial_after_the_workers_have_let_it_go(cluster, opened):
    sweep = nk.sweep(lambda r: small.run(nk.Adam(r)), {"r": [0.01, -1]}, steps=10, on=cluster)
    with pytest.warns(UserWarning, match="1 of 2 trials failed"):
        sweep.wait()
    panel = opened(nk.SweepPanel(sweep))
    click_row(panel, 0)
    board = panel.dashboard
    board.refresh()
    assert (board.run, board.reconstructions.shown.step) == (sweep.trials[0].run, 10)
    assert np.isfinite(board.layers.shown.rows[0].series[-1, 0])
    click_row(panel, 1)
    assert (board.run, panel.dashboard) == (None, None)
    assert "failed: ValueError" in panel._heading.value


def test_a_trial_that_is_paused_in_its_dashboard_says_that_the_sweep_waits(opened):
    sweep = nk.sweep(lambda r: small.run(nk.Adam(r)), {"r": [1e-4]}, steps=10**8)
    panel = opened(nk.SweepPanel(sweep))
    small.eventually(lambda: (run := sweep.trials[0].run) and run.steps_done)
    click_row(panel, 0)
    panel.dashboard.toolbar.pause.click()
    panel.refresh()
    assert "paused: the sweep waits for it" in panel.ranking.value
    sweep.stop()


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_loader_panel_follows_a_new_batch_size(cluster, opened, is_remote):
    with cluster.session("sizes") as session:
        run = small.run(on=session if is_remote else None)
        run.step(3)
        panel = opened(nk.LoaderPanel(run))
        small.eventually(lambda: panel.refresh() or panel.shown.slots[0].state == "ready")
        before = panel.shown.slots[0].nbytes
        run.set_data(batch_size=6)
        small.eventually(lambda: panel.refresh() or panel.shown.slots[0].state == "ready")
        assert panel.shown.slots[0].nbytes == before * 6 // 4
        panel.slot.value = 0
        panel._look_at_crop(5)
        panel.refresh()
        assert len(panel.shown.slot.samples[0]) == 6
        source = panel.shown.source
        run.set_data(batch_size=2)
        panel._look_at_crop(5)
        panel.refresh()
        assert source.name.startswith("image")
        np.testing.assert_equal(panel.shown.source, source)


def test_volumes_on_a_worker_are_cut_there_and_drawn_as_here(cluster, opened):
    with cluster.session("volumes") as session:
        boards = [opened(nk.Dashboard(small.volume_run(on=on))) for on in (None, session)]
        for board in boards:
            board.run.step(3)
            small.eventually(lambda run=board.run: run.loader.inspect()[-1].state == "ready")
            for panel in board.reconstructions, board.loader, board.reconstructions.viewer:
                panel.slices.xz.value = True
        for whole in False, True:
            for board in boards:
                board.reconstructions.whole.value = whole
            np.testing.assert_array_equal(*(pixels(board.reconstructions) for board in boards))
        here, there = (board.loader.refresh() or board.loader.shown.slots[-1] for board in boards)
        assert there.samples[0].shape == (4, 6, 6, 1)
        np.testing.assert_array_equal(here.samples[0], there.samples[0])


def test_a_held_out_image_is_excluded_on_a_worker_as_here(cluster):
    with cluster.session("held out") as session:
        runs = [small.run(validation=small.held_out(), on=on) for on in (None, session)]
        for run in runs:
            run.fit(3, progress=False)
            run.exclude("held out: 1")
            run.fit(3, progress=False)
        small.assert_same_run(*runs)
        assert runs[1].best.metrics == runs[0].best.metrics
        assert runs[1].evaluate()["excluded_samples"] == 1

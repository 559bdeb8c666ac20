"""A run's family in the dashboard: its forks and the branches that rewinds leave."""

import shutil

import numpy as np
import pytest

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.state import branches
from tests.support import small, viewer


def made(directory=None, **arguments):
    return small.run(
        validation=small.held_out(), validate_every=2, directory=directory, **arguments
    )


def press(dashboard, button, step):
    timeline = dashboard.timeline
    timeline.step.value = str(step)
    getattr(timeline, button).click()
    timeline._worker.join()
    assert timeline._problem.value == ""
    return dashboard.run


def scores(dashboard):
    """Return what Branches shows under each name: the last held-out loss, and the PSNR."""
    dashboard.refresh()
    dashboard.branches.refresh()
    return {run.label: (run.curve.values[-1], run.psnr) for run in dashboard.branches.shown.runs}


def own_scores(run):
    panel = nk.compare([run])
    panel.close()
    return pytest.approx((run.history["validation/loss"][-1], panel.shown.runs[0].psnr))


def grow_family(dashboard):
    """Ruin the run, rewind it, fork it twice at one step, and rewind one of the forks."""
    main = dashboard.run
    main.step(4)
    main.set(learning_rate=0.3)
    main.step(4)
    press(dashboard, "rewind", 4)
    first = press(dashboard, "fork", 4)
    second = press(dashboard, "fork", 4)
    for fork, rate in (first, 0.01), (second, 0.03):
        fork.set(learning_rate=rate)
        fork.step(4)
    second.rewind(6)
    return {
        "main": main,
        "fork at 4": first,
        "fork at 4 (2)": second,
        "abandoned at 8": main.branches[0],
        "abandoned at 8 (2)": second.branches[0],
    }


def test_every_member_shows_the_whole_family_under_the_same_names(opened):
    dashboard = opened(nk.Dashboard(made()))
    family = grow_family(dashboard)
    expected = {name: own_scores(run) for name, run in family.items()}
    for name in "fork at 4 (2)", "fork at 4", "main":
        dashboard.steering.value = name
        assert dashboard.run is family[name]
        assert list(scores(dashboard).items()) == list(expected.items())
        assert f"<b>{name}: " in dashboard.toolbar.status.value
    for member in family["fork at 4"], family["abandoned at 8"]:
        assert scores(opened(nk.Dashboard(member))) == expected
    backwards = opened(nk.compare(list(family.values())[::-1]))
    assert [run.label for run in backwards.shown.runs] == list(family)[::-1]


def test_a_name_is_not_given_again():
    run = small.run()
    run.fork(0).close()
    relatives = [run.fork(0, name="mine"), run.fork(0), *(run.replay(progress=False) for _ in "12")]
    labels = [each.name or view_of(each).label for each in relatives]
    assert labels == ["mine", "fork at 0 (2)", "replay", "replay (2)"]


def test_the_family_is_found_again_from_any_directory(opened, tmp_path):
    dashboard = opened(nk.Dashboard(made(tmp_path / "run")))
    family = grow_family(dashboard)
    family["fork at 4"].name = "gentle"
    expected = {name: pytest.approx(pair) for name, pair in scores(dashboard).items()}
    assert list(expected)[:3] == ["main", "gentle", "fork at 4 (2)"]
    copy = shutil.copytree(tmp_path / "run", tmp_path / "after a kill")
    for directory in copy / "forks" / "fork at 4 (2)", copy:
        with made(directory) as run:
            again = opened(nk.Dashboard(run))
            assert scores(again) == expected
            assert again.steering.options == tuple(expected)[:3]
    small.assert_same_run(run.branches[0], family["abandoned at 8"])

    again.steering.value = "gentle"
    again._worker.join()
    assert scores(again) == expected
    assert press(again, "fork", 4).directory == copy / "forks" / "fork at 4 (3)"
    again.run.step(4)
    again.run.rewind(0)
    assert list(scores(again))[-1] == "abandoned at 8 (3)"


def test_a_fork_is_saved_before_it_is_trained(opened, tmp_path):
    dashboard = opened(nk.Dashboard(made(tmp_path)))
    for _ in range(2):
        press(dashboard, "fork", 0)
    assert nk.experiments(tmp_path / "forks").to_dict()["name"] == ["fork at 0", "fork at 0 (2)"]


def test_ten_abandoned_branches_have_pictures_and_the_rest_their_curves(opened):
    run = made()
    for steps in range(1, 13):
        run.step(steps)
        run.rewind(0)
    dashboard = opened(nk.Dashboard(run))
    shown = scores(dashboard)
    pictured = [name for name, (_, psnr) in shown.items() if psnr is not None]
    assert pictured == ["main", *(f"abandoned at {steps}" for steps in range(3, 13))]
    assert set(shown) <= set(viewer.texts(dashboard.branches.figure()))
    assert (len(shown), run._branches) == (13, {})  # None of them took an engine.


def test_a_branch_whose_state_was_dropped_is_read_from_its_file(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(branches, "MOST_WITH_STATE", 1)
    run = made(tmp_path)
    run.step(4)
    expected = own_scores(run)
    for step in 2, 0:
        run.rewind(step)
    assert scores(opened(nk.Dashboard(run)))["abandoned at 4"] == expected


def test_a_damaged_fork_is_listed_and_hides_no_other(opened, tmp_path):
    with made(tmp_path) as run:
        run.step(2)
        press(opened(nk.Dashboard(run)), "fork", 2).close()
    (tmp_path / "forks" / "fork at 2" / "run.nbkit").write_bytes(b"")
    dashboard = opened(nk.Dashboard(made(tmp_path)))
    dashboard.branches.refresh()
    main, fork = dashboard.branches.shown.runs
    np.testing.assert_array_equal(main.curve.values, run.history["validation/loss"])
    assert fork.label == "fork at 2: cannot be opened"
    dashboard.steering.value = "fork at 2"
    dashboard._worker.join()
    assert "truncated" in dashboard._problem.value

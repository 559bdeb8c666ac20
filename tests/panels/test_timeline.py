import numpy as np
import pytest

import nbkit as nk
from nbkit.plots.timeline import MARGIN
from tests.support import small, viewer


def click_step(timeline, step):
    timeline.refresh()
    x = MARGIN + step / timeline.shown.end * (timeline.surface.viewport.width - 2 * MARGIN)
    viewer.point(timeline.surface, "down", x, 20)


def test_a_click_near_an_edit_rewinds_to_just_before_it(opened):
    run = small.run(validation=small.held_out())
    run.step(400)
    run.set(learning_rate=0.3)
    run.fit(steps=600, progress=False)
    dashboard = opened(nk.Dashboard(run))
    click_step(dashboard.timeline, 403)
    dashboard.refresh()
    assert "step 400, just before set(learning_rate=0.3)" in viewer.texts(
        dashboard.timeline.figure()
    )
    dashboard.timeline.rewind.click()
    small.eventually(lambda: run.steps_done == 400)
    dashboard.tabs.value = "Branches"
    dashboard.refresh()
    assert dashboard.schedule.controls["learning_rate"].value == 2e-3
    assert dashboard.loss.shown.training.epochs[-1] < 80
    main, abandoned = dashboard.branches.shown.runs
    assert (main.label, abandoned.label) == ("main", "abandoned at 1,000")
    assert main.psnr > abandoned.psnr


def test_forking_steers_the_fork_and_the_menu_goes_back(opened):
    run = small.run()
    run.fit(steps=100, progress=False)
    dashboard = opened(nk.Dashboard(run))
    dashboard.timeline.step.value = "nonsense"
    dashboard.timeline.fork.click()
    small.eventually(lambda: "must be a whole number" in dashboard.timeline._problem.value)
    small.eventually(lambda: "nbkit-action" not in small.our_threads())
    click_step(dashboard.timeline, 40)
    dashboard.timeline.fork.click()
    small.eventually(lambda: "nbkit-action" not in small.our_threads())  # Or Play waits its turn.
    assert dashboard.tabs.value == "Branches"
    fork = dashboard.run
    dashboard.schedule.controls["learning_rate"].value = 0.01
    dashboard.toolbar.play.click()
    fork.wait()
    assert (fork.steps_done, [edit.step for edit in fork.edits], run.edits) == (100, [40], [])
    dashboard.steering.value = "main"
    assert dashboard.run is run


def test_a_diverged_run_is_offered_a_way_back(opened):
    run = small.run(nk.SGD(0.05, 0.9))
    toolbar = opened(nk.Dashboard(run)).toolbar
    assert toolbar.recover.layout.display == "none"
    run.step(50)
    run.set(learning_rate=30)
    with pytest.warns(UserWarning, match="diverged"):
        run.fit(steps=100, progress=False)
    toolbar.refresh()
    assert toolbar.recover.layout.display is None
    assert toolbar.recover.description.startswith("Go back to step 3")
    toolbar.recover.click()
    small.eventually(lambda: run.steps_done == 150)
    assert run.history["loss"][-10:].mean() < run.history["loss"][:10].mean()


def test_compare_takes_any_runs(opened):
    first, second = small.run(name="$a$"), nk.Run(nk.Conv(3, 1), small.crops(size=5), nk.SGD(0.1))
    first.step(5)
    second.step(9)
    panel = opened(nk.compare([first, second]))
    np.testing.assert_array_equal(panel.shown.runs[1].curve.values, second.history["loss"])
    assert {"$a$", "Training loss"} <= set(viewer.texts(panel.figure()))
    assert opened(nk.compare({"x": first})).shown.runs[0].label == "x"
    with pytest.raises(TypeError, match="list or a dict of runs"):
        nk.compare(first)


def test_a_fork_is_saved_beside_its_run_and_found_again(opened, tmp_path):
    run = small.run(directory=tmp_path)
    run.step(20)
    dashboard = opened(nk.Dashboard(run))
    for label in "fork at 20", "fork at 20 (2)":
        dashboard.timeline.fork.click()
        small.eventually(lambda label=label: dashboard.steering.value == label)
        small.eventually(lambda: "nbkit-action" not in small.our_threads())
    fork = dashboard.run
    fork.set(learning_rate=0.01)
    fork.step(5)
    dashboard.refresh()
    assert "fork at 20 (2): idle" in dashboard.toolbar.status.value
    for each in dashboard._relatives.live():
        each.close()

    again = opened(nk.Dashboard(small.run(directory=tmp_path)))
    assert again.steering.options == ("main", "fork at 20", "fork at 20 (2)")
    again.steering.value = "fork at 20 (2)"
    small.eventually(lambda: again.run.directory == fork.directory)
    small.assert_same_run(again.run, fork)

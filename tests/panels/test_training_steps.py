"""The panels and the report, for runs whose model is not called on one array."""

import numpy as np
import pytest

import nbkit as nk
import nbkit.functional as F
from nbkit.plots import loss
from nbkit.plots.rendering.curves import NOTHING, Curve
from nbkit.run.reporting.recovery import plan_recovery
from nbkit.run.state.history import History
from tests.run.engine.test_steps_beside_pytorch import torch_gan_run
from tests.support import steps, viewer


def log(moment):
    moment.log_image("<samples>", steps.images(4)[0])


@pytest.mark.parametrize("make", [steps.gan_run, steps.diffusion_run, torch_gan_run])
def test_every_tab_that_is_there_works_and_changes_no_bit(make, opened, tmp_path):
    run, alone = make(callbacks=[nk.every(3, log)], accumulate=2), make(accumulate=2)
    dashboard = opened(nk.Dashboard(run))
    assert dashboard.tabs.options == ("Loader", "Layers", "Branches")
    assert dashboard.reconstructions is None
    run.step(6)
    run.rewind(4)
    dashboard.toolbar.step.click()
    run.wait()
    dashboard.refresh()
    for tab in dashboard.tabs.options:
        dashboard.tabs.value = tab
        dashboard.refresh()
        assert "Learning rate" in viewer.texts(dashboard.figure())
    assert not any(view._problem.value for view in dashboard._views)
    assert all(np.isfinite(row.series[-1, :2]).all() for row in dashboard.layers.shown.rows)
    assert [each.output.shape for each in dashboard.branches.shown.runs] == [(19, 19, 3)] * 2
    run.step(1)
    alone.step(6)
    np.testing.assert_array_equal(run.history["loss"], alone.history["loss"])

    run.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 3
    assert "<td>training_step</td>" in page
    assert "<td>accumulate</td><td>2</td>" in page


def test_panels_that_need_a_prediction_say_what_to_do_instead():
    run = steps.diffusion_run()
    for panel in nk.ReconstructionPanel, nk.LatentPanel:
        with pytest.raises(ValueError, match=r"moment\.log_image"):
            panel(run)


def test_a_code_is_shown_for_a_model_without_forward(opened):
    class Coder(nk.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nk.Conv(2, 1), nk.Conv(1, 1)

        def encode(self, x):
            return self.down(x)

        def decode(self, code):
            return self.up(code)

    def step(model, batch):
        return F.mse_loss(model.decode(model.encode(batch[0])), batch[0])

    dashboard = opened(
        nk.Dashboard(nk.Run(Coder(), steps.gan_data(), nk.Adam(), training_step=step))
    )
    dashboard.tabs.value, dashboard.latent.view.value = "Latent", "blend"
    dashboard.refresh()
    assert len(dashboard.latent.shown.pictures) == 3


def test_the_loss_panel_draws_each_phase_and_not_their_sum(opened):
    run = steps.gan_run(validation=steps.gan_data(), validate_every=2)
    run.step(6)
    figure = (panel := opened(nk.LossPanel(run))).figure()
    drawn = [line.get_ydata().tolist() for line in figure.axes[0].lines if len(line.get_ydata())]
    keys = [f"loss/{name}" for name in ("d_real", "d_fake", "g", "d")]
    keys += ["validation/loss/g", "validation/loss/d"]
    assert drawn == [run.history[key].tolist() for key in keys]
    assert {"d", "g", "d_real"} <= set(viewer.texts(panel.figure()))


@pytest.mark.parametrize("values", [[-3, 2], [-30, -1], [0, 0], [-1e-3, 5]])
def test_a_negative_loss_is_inside_the_axes(values):
    low, high = loss._limits(loss.LossData(Curve(np.arange(2), np.array(values)), NOTHING, 1, ()))
    assert low <= min(values) <= max(values) <= high <= low + 2 * np.abs(values).sum() + 1


def test_opposed_losses_that_drift_are_no_explosion_but_a_divergence_is_mended():
    view = steps.gan_run()._view
    losses = np.r_[np.linspace(0.5, -0.1, 100), np.linspace(-0.1, 2, 100), 1e3, 1e6]
    rates = {f"learning_rate/{group}": np.full(len(losses), 0.1) for group in "dg"}
    history, task = History({"loss": losses, **rates}, {}), view.recipe.task
    assert plan_recovery(task._replace(phases={None: ()}), view.status, history) is not None
    assert plan_recovery(task, view.status, history) is None
    assert plan_recovery(task, view.status._replace(state="diverged"), history).step == 179

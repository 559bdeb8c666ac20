"""The dashboard of a GAN, in Chromium."""

import pytest

GAN = """
import numpy as np
import nbkit as nk
from tests.support import steps

codes = np.random.default_rng(0).standard_normal((16, steps.LATENT))
def draw(moment):
    moment.log_image("samples", moment.model.g(codes))
    moment.log_image("real", steps.images(1)[0][0])

run = steps.gan_run(callbacks=[nk.every(10, draw)], validation=steps.gan_data(), validate_every=10)
dashboard = nk.Dashboard(run)
dashboard
"""


@pytest.mark.slow
def test_scrub_back_through_the_samples_and_rewind_there(lab, pytestconfig):
    with lab.open(
        lab.write(f"import sys; sys.path.append({str(pytestconfig.rootpath)!r}){GAN}")
    ) as notebook:
        page = notebook.page
        notebook.command("notebook:run-all-cells")
        page.get_by_role("button", name="Layers").wait_for()
        for absent in "Images", "Samples", "Latent":
            assert page.get_by_role("button", name=absent).count() == 0
        notebook.value("run.fit(steps=100, progress=False)")
        notebook.surface("a callback has logged").wait_for()
        notebook.until("dashboard.images.shown.step == 100")
        panel = page.locator(".nbkit-view", has=notebook.surface("a callback has logged")).last
        for step in 90, 80:
            panel.get_by_role("slider").press("ArrowLeft")
            notebook.until(f"dashboard.images.shown.step == {step}")
        notebook.value("run.fit(steps=30, progress=False)")
        notebook.until("dashboard.images.scrub.max == 12")
        assert notebook.value("dashboard.images.shown.step") == 80
        page.get_by_role("button", name="Rewind here").click()
        notebook.until("run.steps_done == 80")
        assert notebook.errors() == []

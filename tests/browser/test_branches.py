"""The dashboard's buttons and its Branches tab, in a real Chromium."""

from playwright.sync_api import expect

CELL = """
import nbkit as nk
train, held_out = nk.sample_images().split(0.2)
model = nk.Autoencoder(nk.Encoder([8], 8), nk.Decoder([8], 3))
data = nk.Crops(train, 16, 4, steps_per_epoch=20)
optimizer = nk.Adam(5e-3, schedule=nk.CosineSchedule(2))
run = nk.Run(model, data, optimizer, validation=held_out, validate_every=10, directory="family")
dashboard = nk.Dashboard(run)
display(dashboard)
"""
NAMES = "[run.label for run in dashboard.branches.shown.runs]"


def test_quick_clicks_count_and_the_family_outlasts_the_kernel(lab):
    with lab.open(lab.write(CELL)) as notebook:
        page = notebook.page

        def click(*names):
            """All in one task of the browser, so that no answer comes between two."""
            buttons = [page.get_by_role("button", name=name).element_handle() for name in names]
            page.evaluate("buttons => buttons.forEach(button => button.click())", buttons)

        notebook.run("nk.Dashboard")
        click(*["Step"] * 10)
        notebook.until("run.steps_done == 10 and run.state == 'idle'")
        click("Play")
        expect(page.get_by_label("more steps")).to_have_value("20", timeout=60_000)
        page.get_by_label("more steps").fill("30")
        page.get_by_role("button", name="Train longer").click()
        notebook.until("run.steps_done == 70 and run.state == 'idle'")
        page.get_by_label("step", exact=True).fill("20")
        page.get_by_label("step", exact=True).press("Enter")
        click("Rewind", "Fork", "Train longer")
        notebook.until("dashboard.run is not run and dashboard.run.steps_done == 40")

        page.evaluate(f"{notebook.PANEL}.sessionContext.restartKernel()")
        notebook.wait_for_kernel()
        notebook.run("nk.Dashboard")
        page.get_by_text("main: paused").wait_for()
        page.get_by_role("button", name="Branches").click()
        notebook.surface("several runs").wait_for()
        notebook.show_dashboard()
        assert notebook.value(NAMES) == ["main", "fork at 20", "abandoned at 70"]
        assert notebook.errors() == []

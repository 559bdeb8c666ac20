"""No text in a drawing touches another or leaves the frame, whatever the counts and widths."""

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.batches.loading.loader import Slot, Usage
from nbkit.plots.loader import LoaderData, LoaderDrawing
from nbkit.plots.rendering.drawing import FrameRenderer, Viewport
from tests.support import overlaps, small, viewer
from tests.support.balls import write_balls

LONG = "a_very_long_name_with_WIDE_LETTERS_MMM_"


def ring(count, read, write, on_gpu):
    side = "holding" if on_gpu else None
    slots = [Slot(i, "filling", 10**6 + i, 123_000_000, device_state=side) for i in range(count)]
    seconds = dict.fromkeys(["decoding", "cropping", "copying", "waiting"], 0.1)
    memory = (123 * 10**8, 799 * 10**8) if on_gpu else None
    usage = Usage(count, 9, (count,), memory, (read, write), 0.5, seconds)
    return LoaderData(tuple(slots), usage, 0.5, (LONG,) * 3)


@pytest.mark.parametrize("count", [1, 2, 4, 10, 12, 13, 40, 256])
def test_the_loaders_labels_with_any_number_of_buffers(count, rng):
    for view in Viewport(280, 208), Viewport(465, 208, 1.5), Viewport(640, 290):
        renderer, on_gpu = FrameRenderer(), rng.random() < 0.5
        for read in [0, count // 2, *rng.integers(count, size=2)]:
            write = (read + rng.choice([-1, 1, 2])) % count
            renderer.frame(LoaderDrawing, ring(count, read, write, on_gpu), view)
            assert overlaps.faults(renderer.drawing.sheet.figure) == [], (view, read, write)


def grouped(names, **options):
    model = nk.Sequential(*(nk.Conv(3, 3, name=name) for name in names), nk.Conv(3, 1))
    optimizer = nk.MultiOptimizer({name: nk.Adam() for name in [*names, "default"]})
    data = options.pop("data", None) or small.crops()
    return nk.Run(model, data, optimizer, loss={"mse": 1, "l1": 0.123}, **options)


@pytest.mark.parametrize("names", [["encoder"], [f"{LONG}{n}" for n in range(7)]], ids=len)
def test_the_schedules_titles_legends_and_readouts(opened, names):
    (run := grouped(names)).step(3)
    panel = opened(nk.SchedulePanel(run))
    panel.more.value = True
    for width in 280, 465, 900:
        for panel._hover in None, 0.123:
            assert overlaps.in_panel(panel, width) == [], width
    figure = panel.figure((4, 3.5))
    assert overlaps.faults(figure) == []
    assert "Momentum" in viewer.texts(figure)


def test_a_legend_keeps_names_apart_and_counts_those_that_it_has_no_room_for(opened):
    panel = opened(nk.SchedulePanel(grouped([f"{LONG}{n}" for n in range(7)]), loss=False))
    texts = viewer.texts(panel.figure((4.5, 2.5)))
    shown = [text for text in texts if "…" in text]
    assert [text[-1] for text in shown] == list(map(str, np.arange(len(shown))))
    assert 0 < len(shown) < 8
    assert f"+{8 - len(shown)}" in texts


def files(folder, make, count=3):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        tifffile.imwrite(folder / f"{LONG}{number}.tif", make(), photometric="minisblack")
    return folder


def photos(folder, rng):
    """Five channels, of which a caption says that three are drawn, in 16-bit counts."""
    images = nk.get_images(
        files(folder, lambda: rng.integers(900, 60_000, (5, 20, 20), "u2")),
        axes="CYX",
        mode="native",
    )
    names = [f"{LONG}{number}" for number in range(3)]
    model = nk.Sequential(*(nk.Conv(3, 3, name=name) for name in names), nk.Conv(5, 1))
    optimizer = nk.MultiOptimizer({name: nk.Adam() for name in [*names, "default"]})
    logs = nk.every(1, lambda moment: moment.log_image(LONG, 12_345 * rng.random((2, 4, 8, 8, 1))))
    data = nk.Crops(images[:2], 8, 4, noise=0.1, normalize="percentile")
    options = {"validation": images[2:], "loss": {"mse": 1, "l1": 0.1}, "callbacks": [logs]}
    return nk.Run(model, data, optimizer, name=LONG, **options)


def autoencoder(folder, rng):
    return small.run()


def volumes(folder, rng):
    return small.volume_run()


def objects(folder, rng):
    write_balls(folder, (32, 32))
    return nk.preset(
        "instances", folder / "nuclei", targets=folder / "labels", size=16, batch_size=2
    )


def classes(folder, rng):
    for name in range(14):
        files(folder / f"{LONG}{name}", lambda: rng.integers(0, 255, (8, 8), "u1"), 2)
    model = nk.Sequential(nk.Flatten(), nk.Dense(14))
    return nk.Run(model, nk.LabelledImages(folder, 8, 4), nk.Adam(), loss="cross_entropy")


def fields(folder, rng):
    x = {f"{LONG}{n}": rng.random((8, *shape), "f") for n, shape in enumerate([(8, 8, 5), (30,)])}

    def loss(model, batch):
        return model(batch[0][f"{LONG}1"]).mean()

    data = nk.Arrays(x, np.arange(8) * 10**6, batch_size=4)
    return nk.Run(nk.Dense(1), data, nk.Adam(), training_step=loss)


def views(dashboard):
    """Yields each panel, in each of its modes."""
    yield from filter(None, [dashboard.reconstructions, dashboard.loss, dashboard.timeline])
    for tab in dashboard.tabs.options:
        dashboard.tabs.value = tab
        yield dashboard._made[tab]
    small.eventually(lambda: dashboard.run.loader.inspect()[0].state == "ready")
    dashboard.loader.slot.value = 0
    yield dashboard.loader
    if "Latent" in dashboard.tabs.options:
        for dashboard.latent.view.value in "blend", "directions", "map":
            yield dashboard.latent
    if isinstance(panel := dashboard.reconstructions, nk.ReconstructionPanel):
        for switch in panel.wipe, panel.whole:
            switch.value = True
            yield panel
    dashboard.schedule._find()
    yield dashboard.schedule


@pytest.mark.slow
@pytest.mark.parametrize("make", [photos, autoencoder, volumes, objects, classes, fields])
def test_every_panel_of_a_dashboard(opened, tmp_path, rng, make):
    (run := make(tmp_path, rng)).step(4)
    run.rewind(2)
    found = []
    for panel in views(opened(nk.Dashboard(run))):
        faults = {width: overlaps.in_panel(panel, width) for width in (280, 465)}
        faults["still"] = overlaps.faults(
            panel.figure((3.5, max(panel.surface.viewport.height / 96, 2)))
        )
        found += [(type(panel).__name__, *each) for each in faults.items() if each[1]]
    assert found == []


def test_a_sweeps_leaders(opened):
    grid = {"rate": [1e-3, 1e-2], "note": [LONG]}
    (sweep := nk.sweep(lambda rate, note: small.run(nk.Adam(rate)), grid, steps=3)).wait()
    panel = opened(nk.SweepPanel(sweep))
    for width in 280, 465:
        assert overlaps.in_panel(panel, width) == []
    assert overlaps.faults(panel.figure((4.8, 2.5))) == []

"""Batches that are cut on the GPU, several steps for each call."""

import io
import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.batches.loading import device_crops
from nbkit.batches.loading.device_crops import DeviceCrops, cropping_of
from nbkit.plots.loader import LoaderData
from nbkit.run.control import loop
from nbkit.run.engine import meters
from tests.support import devices, small

GPUS = [n for n in devices.BACK_ENDS if n.startswith(("cuda", "emul")) and "reference" not in n]


@pytest.fixture(params=GPUS[-1:])
def gpu(request):
    return devices.make(request.param)


@pytest.fixture
def long_calls(monkeypatch):
    """Steps go in calls as long as on a GPU that is quick."""
    monkeypatch.setattr(loop.Speedometer, "speed", property(lambda _: 1e5, lambda *_: None))


def on_host(monkeypatch):
    monkeypatch.setattr(device_crops, "MEMORY_SHARE", 0)


def images_on_device(run):
    return run._view.loader.usage().images_on_device


def drawn_crops(rng):
    def images(scale, channels, dtype):
        arrays = [rng.random((scale * h, scale * w, channels)) for h, w in sides]
        top = {"uint8": 255, "uint16": 40000}.get(dtype, 1)
        return nk.get_images([(top * a).astype(dtype) for a in arrays], "auto", axes="YXC")

    sides, types = rng.integers(7, 15, (5, 2)), ["uint8", "uint16", "float32"]
    channels, scale = int(rng.choice([1, 3, 5])), int(rng.integers(1, 4))
    options = {
        "size": [5, (4, 7), 1][rng.integers(3)],
        "noise": [0, 0.1, (0, 0.3)][rng.integers(3)],
        "noise_power": [1, 2.5][rng.integers(2)],
        "normalize": [None, True, "percentile"][rng.integers(3)],
        "augment": rng.random() < 0.8,
        "shuffle_channels": rng.random() < 0.4,
    }
    if rng.random() < 0.3:
        options |= {"ignore": 7, "sampling": "labels"}
    if rng.random() < 0.25:
        options["size"] = [4, (2, 3)][rng.integers(2)]
        noisy = images(1, channels, rng.choice(types))
        lattice = "diagonal" if options["size"] == 4 and rng.random() < 0.6 else True
        return nk.Crops(noisy, batch_size=5, self_supervised=lattice, **options)
    if rng.random() < 0.5:
        return nk.Crops(
            images(scale, channels, rng.choice(types)), batch_size=5, scale=scale, **options
        )
    others = channels if options["shuffle_channels"] else 2
    x, y = images(1, channels, rng.choice(types)), images(scale, others, rng.choice(types))
    return nk.Crops(x, batch_size=5, targets=y, scale=scale, **options)


def exposed_crops(rng):
    """Crops whose gain and offset vary."""
    images = nk.get_images(list(rng.integers(100, 4000, (3, 9, 12, 2), "u2")), "auto", axes="YXC")
    masks = list(rng.integers(0, 3, (3, 9, 12), "u1"))
    options = {"classes": [0, 1, 2], "normalize": "per-image", "noise": rng.choice([0, 0.1])}
    return nk.Crops(images, 5, 5, targets=nk.get_images(masks, "labels"), **options)


def volume_crops(rng):
    """Crops of stacks with several time points, voxel sizes and depths, one of them thin."""

    def images(scale, channels, dtype):
        files = []
        for (*planes, rows, columns), spacing in zip(shapes, [1, 1, 3], strict=True):
            array = rng.random((*planes, channels, scale * rows, scale * columns))
            metadata = {"axes": "TZCYX", "unit": "um", "spacing": spacing}
            files.append(io.BytesIO())
            array = (200 * array).astype(dtype)
            tifffile.imwrite(files[-1], array, imagej=True, metadata=metadata)
        return nk.get_images(files, "auto")

    shapes, scale = [(2, 6, 9, 8), (1, 3, 8, 11), (1, 5, 9, 9)], int(rng.choice([1, 1, 2]))
    options = {"size": [(4, 4, 4), (4, 3, 4)][rng.integers(2)], "noise": 0.1, "normalize": True}
    x = images(1, 2, rng.choice(["uint8", "uint16", "float32"]))
    if rng.random() < 0.25:
        return nk.Crops(x, batch_size=5, self_supervised=True, **options)
    pairs = x.with_targets(images(scale, 1, "uint8")).with_unlabelled([1, 2, 13])
    data = nk.Crops(pairs, batch_size=5, scale=scale, sampling="labels", **options)
    return data.with_overrides({}, [data.images.names[4]], 0)


@pytest.mark.parametrize("number", range(47))
def test_the_device_cuts_the_hosts_batches_to_the_bit(gpu, number):
    rng = np.random.default_rng(number)
    kind = drawn_crops if number < 36 else exposed_crops if number < 39 else volume_crops
    data, rows = kind(rng), range(number % 3, 5)
    seed, step = int(rng.integers(2**62)), int(rng.choice([0, 203, 2**33]))
    with gpu.active():
        shapes = [(len(rows), *shape) for shape in (data.x_shape, data.y_shape)]
        x, y = (gpu.zeros(int(np.prod(shape))).reshape(shape) for shape in shapes)
        channel = gpu.channel(gpu.zeros(1), gpu.zeros(1), cropping_of(data, x, y, rows.start))
        crops, end = DeviceCrops(data, seed, rows, gpu, lambda targets: None), step + 9
        while step < end:
            windows = crops.windows(step, 4)
            channel.start([], [[0.0]] * len(windows), windows)
            channel.collect(wait=True)
            step += len(windows)
            for ours, expected in zip((x, y), data.batch(step - 1, seed), strict=True):
                np.testing.assert_array_equal(gpu.download(ours), expected[rows.start :])


def steered(device):
    model = nk.Sequential(nk.Conv(3, 1), nk.Dropout(0.1))
    optimizer = nk.Adam(0.01, schedule=nk.CosineSchedule(30))
    halve = nk.every(37, lambda moment: moment.set(rate_scale=37 / moment.step))
    options = {"validation": small.held_out(), "validate_every": 50, "callbacks": [halve]}
    run = nk.Run(model, small.crops(size=4), optimizer, device=device, **options)
    run.step(61)
    run.set(learning_rate=0.02)
    run.step(60)
    run.rewind(100)
    run.step(20)
    return run


def test_long_calls_give_the_run_that_the_ring_gives(gpu, long_calls, monkeypatch):
    run = steered(gpu)
    assert images_on_device(run) == sum(picture.nbytes for picture in small.pictures())
    assert [edit.step for edit in run.edits] == [37, 61, 74, 111]
    on_host(monkeypatch)
    expected = steered(gpu)
    assert images_on_device(expected) is None
    small.assert_same_run(run, expected)


def test_hundreds_of_steps_take_few_calls(long_calls):
    device = devices.make("emulated", idle=True)
    run = small.run(device=device, validate_every=1000)
    run.step(1000)
    device.xp.machine.calls.clear()
    run.step(640)
    calls = device.xp.machine.calls
    assert calls["graph", "nbkit-run"] < 640 / 5
    assert not {what for what, _ in calls} & {"allocate", "capture", "kernel"}


class Ending(nk.Schedule):
    rate: float

    def get_learning_rate(self, learning_rate, epoch):
        return self.rate if 7 <= epoch < 8 else learning_rate


@pytest.mark.filterwarnings("ignore:Training diverged")
@pytest.mark.parametrize(("rate", "state"), [(-1, "failed"), (1e38, "diverged")])
def test_a_step_that_goes_wrong_within_a_call_halts_there(gpu, long_calls, rate, state):
    def make(device):
        optimizer = nk.SGD(0.1, schedule=Ending(rate))
        run = nk.Run(nk.Conv(3, 1), small.crops(size=4), optimizer, device=device)
        run.start(100)
        small.eventually(lambda: run.state == state)
        return run

    run, expected = make(gpu), make("reference")
    assert run.steps_done == expected.steps_done >= 35
    np.testing.assert_allclose(run.history["loss"], expected.history["loss"], rtol=0.02)


def test_a_run_of_short_calls_to_fit_learns_its_speed(monkeypatch):
    clock = itertools.count(step=0.001)
    monkeypatch.setattr(meters, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    meter = meters.Speedometer()
    for step in range(0, 200, 4):
        meter.mark(step)
    assert meter.speed == pytest.approx(4000)


def test_images_that_stop_fitting_go_through_the_ring():
    def make(device):
        data = nk.Crops(nk.get_images(small.pictures(40, 60, 60)), 4, 2)
        (run := nk.Run(nk.Conv(3, 1), data, nk.Adam(), device=device)).step(2)
        return run

    expected, run = make(devices.make("emulated")), make(device := devices.make("emulated"))
    assert images_on_device(run) > 0
    small.eventually(lambda: run.loader._full)
    device.xp.machine.memory = device.xp.machine.used()
    for each in expected, run:
        each.step(30)
    assert images_on_device(run) is None
    small.assert_same_run(run, expected)


def test_uploads_are_blamed_only_while_they_take_the_time(monkeypatch):
    def slowly(function):
        return lambda *arguments: (time.sleep(0.05), function(*arguments))[1]

    def verdict(run):
        return LoaderData((), run._view.loader.usage()).verdict

    monkeypatch.setattr(DeviceCrops, "_upload", slowly(DeviceCrops._upload))
    data = nk.Crops(nk.get_images(small.pictures(40)), 4, 2)
    (run := small.run(data=data, device=devices.make("emulated", idle=True))).step(10)
    assert "uploading is the cause" in verdict(run)
    monkeypatch.undo()
    monkeypatch.setattr(device_crops, "walk", slowly(device_crops.walk))
    run.step(1000)
    assert "cropping is the cause" in verdict(run)


def test_a_users_code_keeps_the_ring(gpu):
    class Inverted(nk.Crops):
        def fill(self, n, seed, x, y):
            super().fill(n, seed, x, y)
            x[...] = 1 - x

    transformed = small.crops(transform=lambda x, y, rng: (1 - x, y))
    for data in transformed, Inverted(nk.get_images(small.pictures()), 8, 4):
        assert images_on_device(small.run(data=data, device=gpu)) is None


def test_a_damaged_file_and_wrong_targets_are_dealt_with_as_on_the_host(gpu, tmp_path):
    for index, picture in enumerate(small.pictures(4, 40, 40)):
        Image.fromarray(picture).save(tmp_path / f"{index}.png")
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:900])
    losses = []
    for device in gpu, "reference":
        with pytest.warns(UserWarning, match="2.png"):  # noqa: PT031
            run = nk.Run(nk.Conv(3, 1), nk.Crops(tmp_path, 4, 4), nk.Adam(), device=device)
            run.fit(10, progress=False)
        losses.append(run.history["loss"])
    np.testing.assert_allclose(*losses, rtol=0.01)

    labels = [np.full((8, 8), 7 * (index == 199), np.uint8) for index in range(200)]
    data = nk.Crops(small.pictures(200, 8, 8), 2, 4, targets=nk.get_images(labels, "labels"))
    run = nk.Run(nk.Conv(2, 1), data, nk.Adam(), loss="cross_entropy", device=gpu)
    with pytest.raises(ValueError, match="but one is 7"):
        run.fit(500, progress=False)

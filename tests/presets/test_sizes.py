"""Presets take the size that suits the device, or the one that they are told."""

from pathlib import Path

import numpy as np
import pytest

import nbkit as nk
from nbkit.backend.reference import ReferenceDevice
from nbkit.presets.sizes import TASKS
from nbkit.run import view_of
from tests.support import small
from tests.support.files import write
from tests.support.marks import first_quick

pytestmark = pytest.mark.usefixtures("in_tmp_path")
TINY = {"size": 8, "batch_size": 2, "steps": 4}


def gpu(has_bfloat16=True):
    """A device with memory of its own. tests/cluster/test_gpus.py has the stand-in for CuPy."""
    device = ReferenceDevice()
    device.has_bfloat16, device.memory = has_bfloat16, lambda: (0, 2**34)
    return device


def chosen(run):
    recipe = view_of(run).recipe
    return recipe.model.name, recipe.precision


def folder(side=24):
    for number, picture in enumerate(small.pictures(3, side, side)):
        write(f"in/{number}.png", picture)
    return "in"


def test_a_gpu_gets_the_large_model_crop_and_batch_and_a_cpu_the_small():
    images = folder(100)
    on_gpu, on_cpu = (nk.preset("denoise", images, device=each) for each in (gpu(), "cpu"))
    assert (chosen(on_gpu), chosen(on_cpu)) == (("large", "bf16"), (None, "fp32"))
    large, usual = (view_of(run).recipe.data for run in (on_gpu, on_cpu))
    assert (large.x_shape, large.batch_size) == ((96, 96, 3), 32)
    assert (usual.x_shape, usual.batch_size) == ((32, 32, 3), 8)
    assert view_of(on_gpu).status.end == 500  # Three small images are soon learnt by heart.


def test_the_size_and_the_precision_can_be_chosen_on_either_device():
    broken = gpu()
    broken.fault = "a kernel"
    for options, expected in [
        ({"device": "reference", "model_size": "large"}, ("large", "fp32")),
        ({"device": gpu(), "model_size": "small"}, (None, "fp32")),
        ({"device": gpu(), "precision": "fp32"}, ("large", "fp32")),
        ({"device": gpu(has_bfloat16=False)}, ("large", "fp32")),
        ({"device": broken}, (None, "fp32")),
    ]:
        assert chosen(nk.preset("self-denoise", small.pictures(), **TINY, **options)) == expected


@pytest.mark.parametrize("task", first_quick([t for t in TASKS if t != "classify"], 2))
def test_each_large_preset_learns_from_small_images_of_odd_sizes_and_opens_again(task, rng):
    images = small.pictures(3, 13, 18)
    if task == "self-denoise":
        images = [np.float32(image / 255 + rng.normal(0, 0.1, image.shape)) for image in images]
    targets = {
        "pairs": [255 - image for image in images],
        "segment": [np.uint8(image[..., 0] > 128) for image in images],
        "instances": [
            np.uint8((image[..., 0] > 128) * (1 + np.arange(18) // 9)) for image in images
        ],
    }.get(task)
    options = {"noise": 0.1} if task == "denoise" else {}
    run = nk.preset(
        task, images, targets=targets, model_size="large", steps=12, batch_size=2, **options
    )
    run.fit(progress=False)
    first, *_, last = run.history["validation/loss"]
    assert last < first
    run.save("run.nbkit")
    model = nk.load_model("run.nbkit")
    assert model.name == "large"
    np.testing.assert_array_equal(model.predict(images[0]), run.predict(images[0]))


@pytest.mark.slow
def test_the_large_classifier_learns_and_opens_again(rng):
    def stripes(name):
        values = np.tile(np.sin(np.arange(34) + rng.uniform(0, 7)), (34, 1))
        noisy = 128 + 60 * (values if name == "down" else values.T) + rng.normal(0, 9, (34, 34))
        return np.uint8(noisy[:33])

    names = "across", "down"
    for name in names:
        for number in range(20):
            write(Path(f"classes/{name}/{number}.png"), stripes(name))
    run = nk.preset("classify", "classes", model_size="large", steps=40, batch_size=8)
    run.fit(progress=False)
    run.save("run.nbkit")
    model = nk.load_model("run.nbkit")
    assert model.name == "large"
    assert [model.predict(stripes(name)).argmax() for name in names] == [0, 1]


@pytest.mark.filterwarnings("ignore:This run has precision='bf16', but trains in float32")
def test_a_directory_keeps_its_size_and_precision_on_another_device():
    images = folder()
    nk.preset("self-denoise", images, device=gpu(), directory="large", **TINY).close()
    with nk.preset("self-denoise", images, device="cpu", directory="large", **TINY) as run:
        run.fit(progress=False)
        assert (chosen(run), run.steps_done) == (("large", "bf16"), 4)
    with pytest.raises(ValueError, match="different run, which does not have model_size='small'"):
        nk.preset("self-denoise", images, model_size="small", directory="large", **TINY)

    with nk.preset("self-denoise", images, device="cpu", directory="small", **TINY) as run:
        run.step()
    with nk.preset("self-denoise", images, device=gpu(), directory="small", **TINY) as run:
        assert (chosen(run), run.steps_done) == ((None, "fp32"), 1)

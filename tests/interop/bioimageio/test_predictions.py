"""`bioimageio.core` accepts each package, and predicts with it what nbkit does."""

import copy
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile

import nbkit as nk
from nbkit.base import checks
from nbkit.images.objects.watershed import Thresholds, labels_of
from nbkit.interop.bioimageio import tensors
from tests.support import classes, objects, packages

slow = pytest.mark.slow
TASKS = "denoise", "self-denoise", "upscale", "pairs", "autoencode", "segment", "instances"


def scene(shape, seed=0):
    """Return 12-bit counts in 16 bits, and their objects."""
    labels = objects.balls(shape, 4 + np.prod(shape[-2:]) // 600, 5, seed)
    return objects.picture(labels, seed), labels.astype(np.uint16)


def trained(task, dims, model_size="small", **options):
    calibration = {"resolution": (2, 2), "metadata": {"axes": "ZYX", "spacing": 2, "unit": "um"}}
    for seed in range(3):
        image, labels = scene((8, 48, 48)[-dims:], seed)
        target = {"pairs": (image // 16).astype(np.uint8), "instances": labels}
        for folder, values in ("x", image), ("y", target.get(task, np.uint8(labels > 0))):
            Path(folder).mkdir(exist_ok=True)
            tags = calibration if dims == 3 else {}
            tifffile.imwrite(f"{folder}/{seed}.tif", values, imagej=True, **tags)
    options |= {"targets": "y"} if task in ("pairs", "segment", "instances") else {}
    size = (4, 16, 16) if dims == 3 else 16
    options = {"steps": 8, "size": size, "batch_size": 2, "model_size": model_size} | options
    run = nk.preset(task, "x", dims=dims, precision="fp32", **options)
    run.fit(progress=False)
    return run


def with_maps(model):
    """Return a model whose `predict` stops before any watershed."""
    model, encoding = copy.copy(model), model.image_encoding
    targets = replace(encoding.targets, kind="measured")
    vars(model)["image_encoding"] = replace(encoding, targets=targets)
    return model


def assert_close(found, wanted):
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-4 * np.ptp(wanted) + 1e-5)


def sides(path):
    """Return the least size and the step of each of the input's spatial axes."""
    return [tuple(axis["size"].values()) for axis in packages.rdf(path)["inputs"][0]["axes"][2:]]


def two_blocks(path):
    """Return the sides of a small block, and those of an image that takes several."""
    block = [least + step * (least // step // 2 + 1) for least, step in sides(path)]
    return block, [n + step for n, (_, step) in zip(block, sides(path), strict=True)]


def presets():
    for task in TASKS:
        for dims in 2, 3:
            for size in "small", "large":
                is_quick = (task, dims, size) == ("segment", 2, "small")
                yield pytest.param(task, dims, size, marks=[] if is_quick else [slow])


@pytest.mark.filterwarnings("ignore:The (image|volume) ")
@pytest.mark.parametrize(("task", "dims", "size"), list(presets()))
def test_a_presets_package_passes_and_predicts_as_nbkit_does(task, dims, size, monkeypatch):
    if dims == 3:  # At their own size, the tiles of all these would take an hour.
        monkeypatch.setattr(tensors, "MOST_PIXELS", 2**12 if size == "large" else 2**15)
    model = trained(task, dims, size).model
    model.to_bioimageio("model.zip")
    packages.assert_passes("model.zip")
    if dims == 3:
        fields = packages.rdf("model.zip")
        assert fields["inputs"][0]["axes"][2]["description"] == "Trained at 2 µm a pixel"
        assert fields["config"]["nbkit"]["voxel_size"]["x"] == (1 if task == "upscale" else 0.5)

    full = {"pairs": 255, "segment": 1, "instances": 1}.get(task, 65535)
    image = scene((5, 37, 51)[-dims:], seed=7)[0][..., None]
    assert_close(packages.predict("model.zip", image), full * with_maps(model).predict(image))
    sample, output = (
        tifffile.imread(io.BytesIO(packages.read("model.zip", f"sample_{role}.tif")))
        for role in ("input", "output")
    )
    assert sample.dtype == np.uint16
    wanted = np.moveaxis(full * with_maps(model).predict(sample[..., None]), -1, -3)
    assert_close(output, wanted.squeeze())


@slow
@pytest.mark.parametrize(
    ("task", "dims", "size"),
    [(task, *kind) for task in TASKS for kind in [(2, "small"), (2, "large"), (3, "small")]],
)
def test_a_presets_blocks_join_as_the_whole_image(task, dims, size):
    options = {"segment": {"normalize": "percentile"}, "instances": {"normalize": "percentile"}}
    model = trained(task, dims, size, **options.get(task, {})).model
    model.to_bioimageio("model.zip")
    assert "would make tiles too large" not in packages.readme("model.zip")
    block = [2 * least for least, _ in sides("model.zip")]  # It keeps half, so there are two.
    image = np.resize(scene((8, 48, 48)[-dims:])[0], block)
    image = np.random.default_rng(0).normal(image, 150).clip(0).astype(np.uint16)[..., None]
    full = {"pairs": 255, "segment": 1, "instances": 1}.get(task, 65535)
    with checks.collected_warnings():
        wanted = full * with_maps(model).predict(image)
    assert_close(packages.predict("model.zip", image, block), wanted)


def small_unet(rank=2):
    return nk.UNet([4, 4], 2).build((*[8] * rank, 1))


MODELS = {
    "strides": small_unet,
    "enlarging": lambda: nk.Sequential(nk.Conv(9, 3), nk.PixelShuffle(3)).build((8, 8, 1)),
    "shrinking": lambda: nk.Sequential(nk.Conv(2, 5, stride=(3, 2))).build((12, 8, 1)),
    "volumes": lambda: nk.Sequential(nk.Conv(2, (3, 1, 5)), nk.Conv(1, 1)).build((4, 8, 8, 1)),
    "no halo": lambda: nk.Conv(2, 1).build((8, 8, 1)),
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[slow] * (k != "volumes")) for k in MODELS])
def test_blocks_match_up_to_the_border_also_where_it_is_blank(kind, rng):
    (model := MODELS[kind]()).to_bioimageio("model.zip")
    packages.assert_passes("model.zip")
    block, shape = two_blocks("model.zip")
    image = rng.random((*shape, 1), np.float32)
    assert_close(packages.predict("model.zip", image, block), model.predict(image))

    framed = np.pad(image[..., 0], max(block))[..., None]
    assert_close(packages.predict("model.zip", framed), wanted := model.predict(framed))
    if kind == "strides":  # A blank block within the image is not taken for a mirrored one.
        inner = (slice(sides("model.zip")[0][0] // 2, -sides("model.zip")[0][0] // 2),) * 2
        assert_close(packages.predict("model.zip", framed, block)[inner], wanted[inner])


@slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nk.Sequential(nk.Conv(4, 3, padding=0), nk.Conv(1, 3, padding=0)),
        lambda: nk.Sequential(nk.Conv(4, 3), nk.Attention(1), nk.Conv(1, 1)),
        lambda: nk.Sequential(nk.Flatten(), nk.Dense(64), nk.Reshape((8, 8, 1))),
    ],
)
def test_a_model_that_cannot_work_in_tiles_has_no_halo_and_says_so(make, rng):
    (model := make().build((8, 8, 1))).to_bioimageio("model.zip")
    packages.assert_passes("model.zip")
    assert "halo" not in packages.read("model.zip", "rdf.yaml").decode()
    assert "whole images" in packages.readme("model.zip")
    image = rng.random((8, 8, 1), np.float32)
    assert_close(packages.predict("model.zip", image), model.predict(image))


def test_the_graph_takes_an_image_that_is_smaller_than_its_halo(rng):
    import onnxruntime

    (model := small_unet()).to_bioimageio("model.zip")
    graph = packages.read("model.zip", "weights.onnx")
    onnx.checker.check_model(proto := onnx.load_from_string(graph), full_check=True)
    assert (proto.ir_version, proto.opset_import[0].version) == (8, 17)
    for shape in (1, 1), (3, 5), (2, 41):
        image = rng.random((*shape, 1), np.float32)
        batch = {"input": np.moveaxis(image, -1, 0)[None]}
        (output,) = onnxruntime.InferenceSession(graph).run(None, batch)
        assert_close(np.moveaxis(output[0], 0, -1), model.predict(image))


def test_a_halo_is_cut_where_the_smallest_tile_would_be_too_large():
    strides = [2] * 4
    deep = nk.UNet([1] * 5, 1, strides=strides).build((16, 16, 16, 1))
    axes = tensors.Tensors.of(deep, takes_any_size=True).axes
    assert np.prod([axis.least for axis in axes]) <= tensors.MOST_PIXELS
    assert all(48 <= axis.halo < axis.reach and axis.halo % 16 == 0 for axis in axes)


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (("uint16", 4000), ("uint8", 255)),
        pytest.param(("uint8", 255), None, marks=slow),
        pytest.param(("float32", 0.02), ("uint16", 900), marks=slow),
        pytest.param(("int16", -3000), ("float32", 5e4), marks=slow),
    ],
)
def test_a_files_counts_become_the_counts_that_restore_writes(inputs, targets, rng):
    shares = rng.uniform(0.1, 0.9, (3, 24, 24, 2))
    for folder, kind in ("x", inputs), ("y", targets or inputs):
        Path(folder).mkdir()
        for number, each in enumerate((shares * [1, 0.5] * kind[1]).astype(kind[0])):
            metadata = {"axes": "CYX"}
            tifffile.imwrite(
                f"{folder}/{number}.ome.tif", each.transpose(2, 0, 1), metadata=metadata
            )
    images = nk.get_pairs("x", "y", "auto") if targets else nk.get_images("x", "auto")
    data = nk.Crops(images, 8, 4, normalize="percentile")
    run = nk.Run(nk.Residual(nk.Conv(2, 3), zero_init=True), data, nk.Adam(1e-3))
    run.fit(steps=5, progress=False)
    run.model.to_bioimageio("model.zip")
    packages.assert_passes("model.zip")
    run.restore("x", "restored")
    image, written = (
        tifffile.imread(f"{folder}/0.ome.tif").transpose(1, 2, 0) for folder in ("x", "restored")
    )
    tolerance = 0.51 if written.dtype.kind != "f" else 1e-4 * np.ptp(written)
    np.testing.assert_allclose(packages.predict("model.zip", image), written, 0, tolerance)


@slow
def test_a_denoiser_for_all_levels_leaves_a_clean_image_alone(rng):
    photos = nk.sample_images("L")
    run = nk.preset("denoise", photos[:3], steps=30, size=16)
    run.fit(progress=False)
    run.to_bioimageio("model.zip")
    clean = np.rint(255 * photos[3][:96, :128]).astype(np.uint8)
    noisy = rng.normal(clean, 15).clip(0, 255).astype(np.uint8)
    assert_close(packages.predict("model.zip", clean), clean.astype(np.float32))
    assert_close(found := packages.predict("model.zip", noisy), 255 * run.predict(noisy))
    assert np.abs(found - noisy).mean() > 1


@slow
def test_blocks_that_are_each_scaled_by_themselves_find_the_same_objects():
    model = trained("instances", 2, steps=300, size=32, batch_size=8).model
    model.to_bioimageio("model.zip")
    assert "Each tile is scaled by its own percentiles" in packages.readme("model.zip")
    image, _ = scene((192, 256), seed=5)
    empty = np.random.default_rng(0).normal(300, 40, image.shape).astype(np.uint16)
    image = 2 * np.hstack([image, empty])[..., None]
    watershed, wanted = packages.watershed("model.zip"), model.predict(image)
    assert wanted.max() > 50
    for blocks, least in (None, 1), ((176, 176), 0.97):
        found = watershed(packages.predict("model.zip", image, blocks))
        assert objects.assigned_scores([(found, wanted)])["f1"] >= least


@pytest.mark.parametrize("shape", [(96, 96), pytest.param((12, 40, 40), marks=slow)])
def test_the_watershed_in_the_readme_finds_nbkits_objects(shape):
    from scipy import ndimage

    model = nk.Conv(2, 1).build((*[4] * len(shape), 1))
    for seed, thresholds in enumerate(
        [Thresholds(0.45, 0.7, 0.4, 6), Thresholds(0.6, 0.3, 0.7, 0)]
    ):
        encoding, rng = model.image_encoding, np.random.default_rng(seed)
        targets = replace(encoding.targets, kind="objects")
        vars(model)["image_encoding"] = replace(
            encoding, head="sigmoid", targets=targets, thresholds=thresholds
        )
        model.to_bioimageio("model.zip")
        assert packages.rdf("model.zip")["config"]["nbkit"]["thresholds"] == thresholds._asdict()
        maps = objects.true_maps(objects.balls(shape, 30, 6, seed)) + rng.normal(
            0, 0.5, (*shape, 2)
        )
        maps = ndimage.gaussian_filter(maps, [*[0.8] * len(shape), 0]).clip(0, 1).astype("f")
        found, wanted = packages.watershed("model.zip")(maps), labels_of(maps, thresholds)
        assert wanted.max() > 8
        scores = objects.assigned_scores([(found, wanted)])
        assert scores["f1"] == 1
        assert scores["mean_iou"] > 0.99


@slow
@pytest.mark.parametrize("size", ["small", "large"])
def test_a_classifier_takes_images_of_its_own_size(size):
    from PIL import Image

    classes.write(Path("classes"))
    run = nk.preset("classify", "classes", steps=5, size=32, model_size=size, precision="fp32")
    run.fit(progress=False)
    file = next(Path("classes").glob("*/*"))
    run.to_bioimageio("model.zip", example=file)
    packages.assert_passes("model.zip")
    assert packages.rdf("model.zip")["outputs"][0]["axes"][1]["channel_names"] == run.classes
    assert "Resize the whole image" in packages.readme("model.zip")
    resized = np.atleast_3d(Image.open(file).resize((32, 32), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(packages.predict("model.zip", resized), run.predict(file), atol=1e-3)


@slow
@pytest.mark.parametrize("dims", [2, 3])
def test_a_pytorch_module_is_packaged_with_its_scores(dims):
    from torch import nn

    conv, up = (getattr(nn, f"{kind}{dims}d") for kind in ("Conv", "ConvTranspose"))
    norm = getattr(nn, f"BatchNorm{dims}d")
    module = nn.Sequential(conv(1, 4, 3, 2, 1), norm(4), nn.GELU(), up(4, 1, 2, 2))
    for seed in range(2):
        image = scene((8, 32, 32)[-dims:], seed)[0]
        tifffile.imwrite(f"{seed}.tif", image, imagej=True, metadata={"axes": "ZYX"[-dims:]})
    train, held_out = (nk.get_images(f"{seed}.tif", "auto") for seed in range(2))
    data = nk.Crops(train, (4, 16, 16)[-dims:], 2, noise=0.1, normalize=True)
    run = nk.Run(module, data, nk.Adam(), validation=held_out)
    run.fit(steps=5, progress=False)
    run.to_bioimageio("model.zip")
    packages.assert_passes("model.zip")
    scores = packages.rdf("model.zip")["config"]["nbkit"]["validation"]["scores"]
    assert scores["psnr"] == run.history["validation/psnr"][-1]
    block, shape = two_blocks("model.zip")
    image = np.resize(image, shape)[..., None]
    for blocks in None, block:
        assert_close(packages.predict("model.zip", image, blocks), 65535 * run.predict(image))


@slow
def test_a_model_of_frames_has_a_time_axis(rng):
    frames = rng.integers(0, 4000, (8, 24, 24), np.uint16)
    tifffile.imwrite("frames.tif", frames, imagej=True, metadata={"axes": "TYX"})
    data = nk.Crops(nk.get_images("frames.tif", "auto"), (4, 8, 8), 2, along="T", normalize=True)
    run = nk.Run(nk.Conv(1, 3), data, nk.Adam())
    run.to_bioimageio("model.zip")
    packages.assert_passes("model.zip")
    assert packages.rdf("model.zip")["inputs"][0]["axes"][2]["type"] == "time"
    found = packages.predict("model.zip", frames[..., None], (6, 12, 12))
    assert_close(found, 65535 * run.predict(frames))

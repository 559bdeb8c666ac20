""" "self-denoise" where neighbouring pixels share their noise, and on stacks."""

import cloudpickle
import numpy as np
import pytest
import tifffile
from scipy import ndimage

import nbkit as nk
from nbkit.app import verdict
from nbkit.images.units.noise_correlation import measure, sharpness
from nbkit.presets import sizes
from tests.support.cells import cells
from tests.support.marks import first_quick

pytestmark = pytest.mark.usefixtures("in_tmp_path")

KINDS = {
    "both": lambda white: ndimage.gaussian_filter(white, 0.7, axes=(1, 2)),
    "rows": lambda white: ndimage.uniform_filter1d(white, 4, axis=2),
    "columns": lambda white: ndimage.uniform_filter1d(white, 3, axis=1),
    "stripes": lambda white: white + white[..., :1],
    "enlarged": lambda white: white.repeat(2, 1).repeat(2, 2)[tuple(map(slice, white.shape))],
    "sharpened": lambda white: white - 0.3 * np.roll(white, 1, axis=2),
    "white": lambda white: white,
}


def noise_of(kind, shape, seed=0):
    noise = KINDS[kind](np.random.default_rng(seed).normal(size=shape))
    return np.float32(noise / noise.std())


def correlations(noise):
    """Down and across, for (count, height, width)."""
    pairs = (noise[:, 1:], noise[:, :-1]), (noise[..., 1:], noise[..., :-1])
    return [np.mean(a * b) / np.mean(noise**2) for a, b in pairs]


def simulating(images, size=16, lattice="diagonal", batch_size=300, **options):
    options |= {"self_supervised": lattice, "simulate_noise": True, "augment": False}
    images = images if isinstance(images, nk.ImageSet) else nk.get_images(images, "auto")
    return nk.Crops(images, size, batch_size, **options)


def scene(count, side=96):
    return np.repeat(cells(1, side)[0], count, axis=0)


def series(frames, name="series.tif"):
    tifffile.imwrite(name, np.float32(frames), imagej=True, metadata={"axes": "TYX"})
    return name


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "white"])
def test_the_correlation_along_each_axis_and_the_strength_are_measured(kind):
    clean, noise = scene(1, 160), noise_of(kind, (1, 160, 160))
    found = measure([(clean + 0.2 * np.sqrt(clean) * noise)[0, ..., None]]).channels[0]
    np.testing.assert_allclose([found.down, found.across], correlations(noise), atol=0.1)
    assert found.variance(0.15) == pytest.approx(0.04 * 0.15, rel=0.3)
    assert found.variance(0.75) > 3 * found.variance(0.15)
    assert (found.stripes > 0.1) == (kind == "stripes")


@pytest.mark.parametrize("kind", ["texture", "few photons", "clipped", "coarse", "gaps", "blank"])
def test_independent_noise_is_never_taken_for_shared_noise(rng, kind):
    clean, white = scene(1, 128)[0], rng.normal(size=(128, 128))
    texture = ndimage.gaussian_filter(rng.normal(size=(128, 128)), 1.2)
    image = {
        "texture": 2 * texture / texture.std() + white,
        "few photons": rng.poisson(0.3 * clean**2),
        "clipped": (clean - 0.2 + 0.1 * white).clip(0, 0.55),
        "coarse": np.round(4 * clean + 0.4 * white),
        "gaps": np.where(clean > 0.5, np.nan, white),
        "blank": 0 * clean,
    }[kind]
    assert measure([np.float32(image)[..., None]]) is None


@pytest.mark.parametrize(("gain", "offset"), [(1e-9, 0), (1e9, 0), (30, 1e4), (1, -5)])
def test_the_pairs_do_not_depend_on_the_scale_of_the_counts(gain, offset):
    noisy = (scene(1) + 0.1 * noise_of("both", (1, 96, 96)))[0]
    _, y = simulating([noisy], normalize=True).batch(0)
    x, scaled = simulating([np.float32(gain * noisy + offset)], normalize=True).batch(0)
    assert np.isfinite(x).all()
    assert np.abs(scaled - y).mean() < 1e-3


@pytest.mark.parametrize("lattice", [True, "diagonal"])
@pytest.mark.parametrize("kind", ["both", "rows", "columns"])
def test_a_crop_has_new_noise_like_the_images_own(kind, lattice):
    noise = noise_of(kind, (2, 96, 96))
    x, y = simulating(list(0.5 + 0.05 * noise), lattice=lattice).batch(0)
    new = (x - y)[..., 0]
    assert new.std() == pytest.approx(0.05, rel=0.12)
    np.testing.assert_allclose(correlations(new), correlations(noise), atol=0.08)
    assert y.std() < 0.3 * 0.05
    assert abs(np.corrcoef(new.ravel(), y.ravel())[0, 1]) < 0.1


def test_each_image_and_channel_is_treated_by_its_own_noise():
    shared, white = (0.5 + 0.05 * noise_of(kind, (1, 96, 96))[0] for kind in ("both", "white"))

    def batches(image):
        plain = nk.Crops(
            nk.get_images([image], "auto"), 16, 300, self_supervised="diagonal", augment=False
        )
        return np.array(simulating([image]).batch(0)), np.array(plain.batch(0))

    np.testing.assert_array_equal(*batches(white))
    found, plain = batches(np.stack([shared, white, shared], axis=-1))
    np.testing.assert_array_equal(found[..., 1], plain[..., 1])
    assert found[1, ..., 0].std() < plain[1, ..., 0].std() / 2
    np.testing.assert_allclose(found[..., 0], found[..., 2], atol=1e-4)  # As in the image.


def test_pairs_are_the_same_in_any_order_and_process_and_previews_are_the_real_images():
    noisy = list(scene(2) + 0.1 * noise_of("both", (2, 96, 96)))
    noisy[1][:20, :30] = np.nan
    images = nk.get_images(noisy, "L")
    expected = simulating(nk.get_images(noisy[1:], "L")).batch(3)
    (data := simulating(images)).batch(0)
    for twin in (
        simulating(images[1:]),
        cloudpickle.loads(cloudpickle.dumps(simulating(images[1:]))),
    ):
        np.testing.assert_array_equal(twin.batch(3), expected)
    assert np.isfinite(expected[0]).all()
    assert 0 < np.isnan(expected[1]).mean() < 0.1
    np.testing.assert_array_equal(next(data.whole_pairs())[0][..., 0], noisy[0])
    np.testing.assert_array_equal(data.preview_examples(1, 96).x[0, ..., 0], noisy[0])


@pytest.mark.parametrize("share", [0, 0.6])
def test_new_noise_is_shared_between_frames_as_far_as_a_fixed_pattern_is(share):
    noise = noise_of("both", (11, 64, 64))
    frames = 0.5 + 0.05 * (share**0.5 * noise[0] + (1 - share) ** 0.5 * noise[1:])
    x, y = simulating(series(frames), (6, 16, 16), batch_size=50, along="T").batch(0)
    new = x - y
    assert np.mean(new[:, 1:] * new[:, :-1]) / new.var() == pytest.approx(share, abs=0.08)
    assert y.std() < 0.3 * 0.05


def test_a_target_keeps_a_flash_in_its_own_frame():
    flashes = np.zeros((8, 96, 96))
    flashes[2::4, 16::32, 16::32] = 12
    flashes = ndimage.gaussian_filter(flashes, 1.8, axes=(1, 2))
    frames = 0.2 + flashes + 0.09 * noise_of("both", flashes.shape)
    pairs = simulating(series(frames), (4, 16, 16), along="T").window_cutter.pairs
    found = np.array([pairs.pair(index)[1][..., 0] - 0.2 for index in range(8)])
    shares = [(np.roll(found, by, 0) * flashes).sum() / np.square(flashes).sum() for by in (0, 1)]
    assert shares[0] > 0.65
    assert abs(shares[1]) < 0.05


def test_a_damaged_image_is_reported_and_replaced():
    for index, image in enumerate(scene(2) + 0.1 * noise_of("both", (2, 96, 96))):
        tifffile.imwrite(f"{index}.tif", image, compression="zlib")
    images = nk.get_images(".", "L")
    with open("1.tif", "r+b") as file:
        file.seek(2000)
        file.write(bytes(5000))
    with pytest.warns(UserWarning, match="1.tif cannot be read"):
        x, y = simulating(images).batch(0)
    assert (x - y).std() == pytest.approx(0.1, rel=0.2)


def test_sharp_scenes_get_square_crops_and_smooth_ones_diagonal_crops(rng):
    lines = np.full((3, 128, 128), 0.3)
    lines[:, 5::37], lines[:, :, 9::41] = 0.7, 0.7
    smooth = ndimage.gaussian_filter(lines, 1.5, axes=(1, 2))
    for clean, lattice in (lines, "True"), (smooth, "'diagonal'"):
        noisy = np.float32(clean + rng.normal(0, 0.05, clean.shape))
        assert (sharpness(noisy[0, ..., None]) > 0.1) == (lattice == "True")
        for index, image in enumerate(noisy):
            tifffile.imwrite(f"{index}.tif", image)
        script = nk.preset("self-denoise", ".").to_script().replace('"', "'")
        assert f"self_supervised={lattice}" in script
        assert "simulate_noise=True" in script


def test_a_self_supervised_run_can_be_validated_on_arrays(rng):
    x = rng.random((2, 40, 40, 1), np.float32)
    data = nk.Crops(nk.get_images(list(x), "auto"), 8, 2, self_supervised=True)
    held_out = nk.Arrays(x[:, :8, :8], x[:, 1:9, :8], batch_size=2)
    with nk.Run(nk.Conv(1, 3), data, nk.Adam(), validation=held_out) as run:
        run.fit(steps=1, progress=False)
        assert run.evaluate()["relative_error"] > 0


def test_mistaken_arguments_are_named():
    images = list(scene(1))
    with pytest.raises(ValueError, match="must be True, False or 'diagonal'"):
        nk.Crops(images, 8, 2, self_supervised="auto")
    with pytest.raises(ValueError, match=r"needs square crops, not \(8, 4\)"):
        nk.Crops(images, (8, 4), 2, self_supervised="diagonal")
    with pytest.raises(ValueError, match="simulate_noise needs self_supervised"):
        nk.Crops(images, 8, 2, simulate_noise=True)


def test_long_stripes_get_a_warning():
    noisy = scene(2) + 0.1 * noise_of("stripes", (2, 96, 96))
    with pytest.warns(UserWarning, match="In 2 of the 2 images.*long stripes"):
        nk.preset("self-denoise", list(noisy), validation=None)


@pytest.mark.parametrize("kinds", first_quick(["both", "rows columns", "both white rows"]))
def test_the_preset_beats_the_best_blur_and_says_how_it_was_scored(kinds):
    clean = cells(3, 96)[0]
    noisy = {k: clean + 0.12 * noise_of(k, clean.shape, i) for i, k in enumerate(kinds.split())}
    train = [image for images in noisy.values() for image in images[1:]]
    run = nk.preset("self-denoise", train, steps=500 * len(noisy), size=16, validation=None)
    run.fit(progress=False)
    for image, *_ in noisy.values():
        blurs = (ndimage.gaussian_filter(image, width) for width in (0.7, 1, 1.4, 2))
        error = run.predict(image)[..., 0] - clean[0]
        assert error.std() < 0.92 * min((blur - clean[0]).std() for blur in blurs)
    scores = run.evaluate([images[0] for images in noisy.values()])
    assert scores["simulated"] == pytest.approx(1 - ("white" in noisy) / len(noisy))
    assert scores["removed"] == pytest.approx(0.11, rel=0.2)
    said = verdict.of("self-denoise", scores, True)
    assert said["good"] is None
    assert "simulated noise" in said["text"]


def test_a_run_that_was_stored_without_simulated_noise_goes_on_so(monkeypatch):
    noisy = list(scene(2) + 0.1 * noise_of("both", (2, 96, 96)))
    with monkeypatch.context() as patch:
        patch.setattr(
            "nbkit.presets.self_denoise.supervision", lambda *_: {"self_supervised": True}
        )
        patch.setitem(sizes.TASKS["self-denoise"], "small", sizes.Defaults(10_000, 32, 8))
        with nk.preset("self-denoise", noisy, directory="run") as run:
            run.fit(steps=3, progress=False)
            config = run.model.config()
    with nk.preset("self-denoise", noisy, directory="run") as run:
        assert run.steps_done == 3
        assert run.model.config() == config
        assert "keep_spots" not in config
        assert "noise_correlation" in run.evaluate(noisy)


def test_a_faint_spot_gets_its_light_back_and_the_background_no_noise(rng):
    class Halving(nk.Module):
        """Stands for a denoiser that finds the spots, which channel 1 tells it, at 60%."""

        def forward(self, x):
            return nk.functional.cat([0.3 + 0.6 * x[..., 1:], x[..., 1:]], -1)

    spots = np.zeros((160, 160))
    spots[16::32, 16::32] = 1
    spots = 0.1 * (spots := ndimage.gaussian_filter(spots, 1.3)) / spots.max()
    image = np.float32(np.stack([0.3 + spots + rng.normal(0, 0.05, spots.shape), spots], -1))
    found = nk.CycleSpinning(Halving(), keep_spots=True).build(image.shape)(image)[..., 0] - 0.3
    near = spots > 1e-3
    assert 0.8 < found[near].sum() / spots[near].sum() < 1.1
    assert found[spots < 1e-6].std() < 1e-4


def test_the_model_tiles_without_seams_and_exports_to_onnx(rng):
    import onnxruntime

    inner = nk.Sequential(nk.Conv(4, 3, stride=2), nk.PixelShuffle(2))
    model = nk.CycleSpinning(inner, keep_brightness=True, keep_spots=True).build((8, 8, 1))
    image = np.float32(rng.random((700, 60, 1)) ** 100)
    model.to_onnx("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (whole,) = session.run(None, {"input": image[None].transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(model.predict(image)[..., 0], whole[0, 0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["white", "both"])
def test_a_time_series_gains_from_its_other_frames_and_keeps_what_blinks(kind):
    clean, noise = scene(32), noise_of(kind, (33, 96, 96))
    flashes = np.zeros_like(clean)
    flashes[tuple(np.random.default_rng(0).integers(3, [29, 93, 93], (80, 3)).T)] = 12
    flashes = ndimage.gaussian_filter(flashes, 1.8, axes=(1, 2))
    clean = clean + flashes
    name, errors = series(clean + 0.08 * noise[1:] + 0.04 * noise[0]), {}
    for dims in 2, None:
        run = nk.preset("self-denoise", name, dims=dims, steps=800, validation=None)
        run.fit(progress=False)
        run.restore(name, f"{dims}")
        errors[dims] = tifffile.imread(f"{dims}/{name}") - clean
    assert errors[None].std() < 0.9 * errors[2].std()
    weight = np.square(flashes).sum()
    assert abs((errors[None] * flashes).sum()) < 0.25 * weight
    assert abs((errors[None][1:] * flashes[:-1]).sum()) < 0.08 * weight

import numpy as np
import pytest
from PIL import Image

import nbkit as nk
from nbkit.batches.cutting import sampler
from tests.support import small


def addressed(height, width, image=0):
    """Each pixel holds its own row, column and image number."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([y, x, np.full_like(x, image)]).astype(np.uint8)


def addresses(batch):
    return np.rint(batch * 255).astype(int)


def test_a_batch_depends_only_on_the_seed_and_its_number():
    forwards, backwards = small.crops(), small.crops()
    numbers = [0, 1, 255, 256, 10**9]
    expected = {n: forwards.batch(n, 3) for n in numbers}
    for n in reversed(numbers):
        backwards.batch(n, 4)
        np.testing.assert_array_equal(backwards.batch(n, 3), expected[n])
    assert not np.array_equal(forwards.batch(0, 4), expected[0])


def test_crops_reach_every_position_and_follow_the_areas():
    data = nk.Crops([addressed(8, 8), addressed(12, 16, 1)], 4, 4000, augment=False)
    x, y = data.batch(0)
    np.testing.assert_array_equal(x, y)
    corners = addresses(x[:, 0, 0])
    np.testing.assert_array_equal(addresses(x), corners[:, None, None] + addressed(4, 4))
    assert len({tuple(corner) for corner in corners}) == 5 * 5 + 9 * 13
    assert corners[:, 2].mean() == pytest.approx(0.75, abs=0.03)
    assert nk.Crops(data.images, 4, 3).steps_per_epoch == 6


@pytest.mark.parametrize(("size", "turns"), [(4, 8), ((3, 4), 4)])
def test_augmenting_gives_every_flip_and_rotation_that_fits(size, turns):
    x = addresses(nk.Crops([addressed(9, 9)], size, 200).batch(0)[0])
    assert len({(crop - crop.min((0, 1))).tobytes() for crop in x}) == turns


def test_noise_is_on_the_input_only_and_new_at_each_step():
    data = nk.Crops([np.full((40, 40, 3), 0.5)], 32, 8, noise=0.1)
    (x, y), (later, _) = data.batch(0), data.batch(1)
    assert (y == 0.5).all()
    assert (x - y).std() == pytest.approx(0.1, rel=0.02)
    assert abs(np.corrcoef(x.ravel(), later.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("scale", [1, 2, 3])
def test_targets_stay_aligned_also_when_sides_are_not_a_multiple(scale):
    low = addressed(9, 11)
    high = np.pad(low.repeat(scale, 0).repeat(scale, 1), [(0, scale - 1), (0, scale - 1), (0, 0)])
    x, y = nk.Crops([low], 5, 64, targets=[high], scale=scale).batch(0)
    np.testing.assert_array_equal(x.repeat(scale, 1).repeat(scale, 2), y)


def test_an_input_that_is_not_given_is_the_bicubic_shrinking_of_the_target():
    image = small.pictures(1, 13, 14)[0][..., 0].astype(np.float32) / 255
    x, y = nk.Crops(nk.get_images(image, "L"), 4, 1, scale=3, augment=False).batch(0)
    expected = Image.fromarray(image[:12, :12]).resize((4, 4), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(y[0, ..., 0], image[:12, :12])
    np.testing.assert_allclose(x[0, ..., 0], np.asarray(expected).clip(0, 1), atol=1e-6)


def test_a_set_larger_than_the_window_is_visited_evenly_and_a_few_images_at_a_time():
    draws = sampler.Sampler([12_000_000] * 200, (64, 64)).draws(0, 0, 2 * 200 * 1024)
    images = np.array([draw[0] for draw in draws])
    counts = np.bincount(images)
    assert len(counts) == 200
    assert np.median(counts) == pytest.approx(2048, rel=0.03)
    assert all(14 < len(set(stretch)) <= 19 for stretch in images.reshape(-1, 1024)[:150])


def test_small_images_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match=r"image 1 \(at 3×9 it is smaller than the crop\)"):
        data = nk.Crops([addressed(8, 8), addressed(3, 9, 1)], 4, 50)
    assert list(data.skipped) == ["image 1"]
    assert data.batch(0)[0][..., 2].max() == 0


def test_a_file_that_fails_later_is_replaced_by_the_next(tmp_path):
    for i in range(3):
        Image.fromarray(addressed(8, 8, i)).save(tmp_path / f"{i}.png")
    before = addresses(nk.Crops(tmp_path, 4, 30).batch(0)[0])
    data, strict = nk.Crops(tmp_path, 4, 30), nk.Crops(nk.get_images(tmp_path, strict=True), 4, 30)
    (tmp_path / "1.png").write_bytes((tmp_path / "1.png").read_bytes()[:50])
    with pytest.warns(UserWarning, match=r"1\.png cannot be read.*next image"):
        after = addresses(data.batch(0)[0])
    before[..., 2][before[..., 2] == 1] = 2
    np.testing.assert_array_equal(after, before)
    assert list(data.skipped) == ["1.png"]
    with pytest.raises(ValueError, match=r"1\.png cannot be read"):
        strict.batch(0)


@pytest.mark.parametrize("batch_size", [3, 7, 10])
def test_arrays_use_each_row_once_a_pass_and_keep_pairs(batch_size):
    data = nk.Arrays(np.arange(7.0), -np.arange(7.0), batch_size=batch_size)
    x, y = np.concatenate([data.batch(n) for n in range(7)], axis=1)
    passes = x.reshape(-1, 7)
    np.testing.assert_array_equal(np.sort(passes), np.tile(np.arange(7), (batch_size, 1)))
    np.testing.assert_array_equal(x, -y)
    assert not np.array_equal(passes[0], passes[1])


def test_arrays_take_uint8_without_a_channel_axis_from_a_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(24, dtype=np.uint8).reshape(4, 2, 3))
    data = nk.Arrays(np.load(tmp_path / "x.npy", mmap_mode="r"), batch_size=2, shuffle=False)
    x, y = data.batch(1)
    np.testing.assert_array_equal(addresses(x), np.arange(12, 24).reshape(2, 2, 3, 1))
    np.testing.assert_array_equal(x, y)


def test_create_rand_crop_batch_cuts_the_same_window_and_leaves_its_arguments():
    inputs = [addressed(9, 12), addressed(20, 7, 1)]
    targets = [Image.fromarray(255 - image) for image in inputs]
    x, y = nk.create_rand_crop_batch(inputs, targets, (4, 6), (8, 12), seed=1)
    assert x.shape == (2, 4, 6, 3)
    np.testing.assert_array_equal(addresses(y), 255 - addresses(x).repeat(2, 1).repeat(2, 2))
    np.testing.assert_array_equal(x, nk.create_rand_crop_batch(inputs, targets, (4, 6), seed=1)[0])
    np.testing.assert_array_equal(inputs[0], addressed(9, 12))
    assert [target.size for target in targets] == [(12, 9), (7, 20)]
    unseeded = {nk.create_rand_crop_batch(inputs, inputs, 2)[0].tobytes() for _ in range(5)}
    assert len(unseeded) > 1


ONE = [addressed(8, 9)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.Crops(ONE, 32, 4), "larger than every image.*8×9: use size=8 or less"),
        (lambda: nk.Crops(ONE, 5, 4, scale=2), "at scale=2 is larger.*use size=4"),
        (lambda: nk.Crops(ONE, 4, 0), "batch_size must be at least 1"),
        (lambda: nk.Crops(ONE, 4, 2, noise=-1), "noise must be at least 0"),
        (lambda: nk.Crops(ONE, 4, 2, nois=1), "Did you mean 'noise'"),
        (lambda: nk.Crops(ONE, 4, 2, targets=ONE * 2), "1 images but 2 targets"),
        (lambda: nk.Crops(ONE, 4, 2, targets=[addressed(16, 18)]), "scale=1 .* should be 8×9"),
        (
            lambda: nk.Arrays(np.zeros((3, 2)), np.zeros((4, 2)), batch_size=1),
            "3 samples but y has 4",
        ),
        (lambda: nk.Arrays([[1.0], [np.nan]], batch_size=1), "first in sample 1"),
        (lambda: nk.Arrays([[1], [1, 2]], batch_size=1), "different shapes"),
        (lambda: nk.create_rand_crop_batch(ONE, ONE, 9), "larger than image 0"),
        (lambda: nk.create_rand_crop_batch(ONE, [addressed(9, 9)], 2), "same size"),
        (lambda: nk.create_rand_crop_batch(ONE, ONE, 2, resample="cubic"), "mean 'bicubic'"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


class Doubled(nk.Crops):
    def fill(self, n, seed, x, y):
        super().fill(n, seed, x, y)
        x *= 2


def shaken(x, y, rng):
    return x + rng.random(), y


@pytest.mark.parametrize("transform", [None, shaken])
@pytest.mark.parametrize("kind", [nk.Crops, Doubled, nk.Arrays])
def test_some_rows_of_a_batch_are_those_of_the_whole(kind, transform):
    options = {} if kind is nk.Arrays else {"size": (3, 5), "noise": 0.1}
    data = kind(small.pictures(), batch_size=7, transform=transform, **options)
    x, y = data.batch(3, seed=2)
    for first, end in (0, 2), (1, 2), (3, 7), (0, 7):
        part = np.empty_like(x[first:end]), np.empty_like(y[first:end])
        data.fill_some_rows(3, 2, first, *part)
        np.testing.assert_array_equal(part[0], x[first:end])
        np.testing.assert_array_equal(part[1], y[first:end])


@pytest.mark.parametrize("power", [1, 3])
def test_a_range_of_noise_gives_each_crop_its_own_level(power):
    data = nk.Crops(small.pictures(), 20, 400, noise=(0.1, 0.3), noise_power=power)
    x, y = data.batch(5)
    levels = (x - y).std(axis=(1, 2, 3))
    shares = np.array([0.01, 0.25, 0.5, 0.75, 0.99])
    np.testing.assert_allclose(np.quantile(levels, shares), 0.1 + 0.2 * shares**power, atol=0.015)
    part = np.empty_like(x[7:9]), np.empty_like(y[7:9])
    data.fill_some_rows(5, 0, 7, *part)
    np.testing.assert_array_equal(part[0], x[7:9])
    for wrong in (0.3, 0.1), (-1, 1), (0, 1, 2):
        with pytest.raises(ValueError, match="Crops: noise"):
            nk.Crops(small.pictures(), 8, 4, noise=wrong)


@pytest.mark.parametrize(("sampling", "share"), [("area", 0.9), ("uniform", 0.5)])
def test_sampling_by_area_or_by_image(sampling, share):
    images = nk.get_images([np.zeros((16, 16)), np.ones((48, 48))], "L")
    x, _ = nk.Crops(images, 4, 2000, sampling=sampling).batch(0)
    assert x.mean() == pytest.approx(share, abs=0.03)


def test_shuffling_channels_treats_input_and_target_alike_and_spares_validation():
    image = np.full((8, 8, 3), [0.125, 0.25, 0.375], np.float32)
    data = nk.Crops([image], 4, 120, targets=[2 * image], shuffle_channels=True)
    x, y = data.batch(2)
    np.testing.assert_array_equal(y, 2 * x)
    np.testing.assert_array_equal(np.sort(x), np.broadcast_to(image[0, 0], x.shape))
    assert len(np.unique(x, axis=0)) == 6
    part = np.empty_like(x[7:19]), np.empty_like(y[7:19])
    data.fill_some_rows(2, 0, 7, *part)
    np.testing.assert_array_equal(part[0], x[7:19])
    assert (data.applied_to(data.images, "validation").fixed_examples().x == image[0, 0]).all()
    with pytest.raises(ValueError, match="shuffle_channels needs as many channels"):
        nk.Crops([image], 4, 2, targets=nk.get_images([image], "L"), shuffle_channels=True)


def test_a_misspelt_setting_is_refused():
    data = nk.Arrays(np.zeros((4, 3)), batch_size=2)
    with pytest.raises(AttributeError, match=r"no setting 'shufle'.*Did you mean 'shuffle'"):
        data.shufle = False


@pytest.mark.parametrize("setting", [{"noise": 0.3}, {"scale": 2}])
def test_held_out_crops_may_not_set_a_task_of_their_own(setting):
    run = nk.Run(nk.Conv(3, 1), nk.Crops(small.pictures(2), 8, 2, noise=0.1), nk.Adam())
    held_out = small.pictures(1, seed=1)
    assert run.evaluate(nk.Crops(held_out, 4, 1, noise=0.1)) == run.evaluate(held_out)
    with pytest.raises(ValueError, match=f"takes {next(iter(setting))}= from the training data"):
        run.evaluate(nk.Crops(held_out, 4, 1, **setting))

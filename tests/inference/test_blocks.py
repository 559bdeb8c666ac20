"""`restore` in many small blocks gives what `predict` gives for the whole image."""

import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import nbkit as nk
from nbkit.images import chunks, nodata, origins
from nbkit.images.writing import pieces
from nbkit.inference import noise_level, one_image
from nbkit.inference.blocks import layout, source, spool, task
from nbkit.inference.tiles import memory, tiled_model
from tests.inference.test_tiling import random_model
from tests.support.files import counts, enlarging, identity, untrained, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(tiled_model, "TILE", 12)
    monkeypatch.setattr(layout, "BLOCK", 900)
    monkeypatch.setattr(source, "READ_PIXELS", 500)
    monkeypatch.setattr(nodata, "FILL_REACH", 9)


def blurring(channels=1, rank=2, side=5):
    model = nk.Conv(channels, side, bias=False).build((*[8] * rank, channels))
    shape = model.state_dict()["weight"].shape
    weights = np.random.default_rng(0).dirichlet(np.ones(np.prod(shape[1:])), channels)
    model.load_state_dict({"weight": weights.reshape(shape)})
    return model


def restored(model, path, **options):
    (name,) = model.restore(path, "out", **options).written
    return (np.load if name.endswith(".npy") else tifffile.imread)(f"out/{name}")


@pytest.mark.parametrize("seed", range(8))
def test_any_model_gives_the_bits_of_predict(small_blocks, seed):
    rng, rank = np.random.default_rng(seed), 2 + (seed % 4 == 0)
    model = random_model(rng, rank).build((*[24] * rank, 1))
    sides = rng.permutation([*rng.integers(24, 40, rank - 1), 97])
    image = rng.normal(size=(*sides, 1)).astype("f")
    image[rng.random(image.shape) < 0.01 * (seed % 2)] = np.nan
    result = restored(model, write("a.npy", image), axes="ZYXC"[-rank - 1 :])
    np.testing.assert_array_equal(result, model.predict(image))


@pytest.mark.parametrize("seed", range(6))
def test_gaps_of_any_size_and_in_any_channel_are_filled_as_in_the_whole(small_blocks, seed):
    rng, rank = np.random.default_rng(seed), 2 + seed % 2
    values = rng.random((4, 70, 60, 2)[-rank - 1 :], np.float32)
    waves = ndimage.gaussian_filter(rng.normal(size=values.shape), (0, 8, 8, 0)[-rank - 1 :])
    values[waves > np.quantile(waves, rng.uniform(0.2, 0.8))] = np.nan
    model = blurring(2, rank, 3)
    result = restored(model, write("a.npy", values), axes="ZYXC"[-rank - 1 :])
    np.testing.assert_array_equal(result, model.predict(values))
    np.testing.assert_array_equal(np.isnan(result), np.isnan(values))


def test_a_gap_that_is_wider_than_a_block_leaves_the_data_as_in_one_pass(small_blocks):
    values, model = counts(80, 80, dtype="f"), blurring()
    values[10:70, 20:] = np.nan
    nearest = ndimage.distance_transform_edt(np.isnan(values), return_indices=True)[1]
    expected = np.where(np.isnan(values), np.nan, model(values[*nearest, None])[..., 0])
    np.testing.assert_allclose(restored(model, write("a.tif", values)), expected, rtol=1e-5)


@pytest.mark.parametrize("elsewhere", [5, -900, -5000])
def test_the_whole_plane_says_whether_a_usual_value_stands_for_no_data(small_blocks, elsewhere):
    values, model = counts(70, 70, dtype="f"), blurring()
    values[:3, :3], values[-1, -1] = -999, elsewhere
    result, expected = restored(model, write("a.tif", values)), model.predict(values)[..., 0]
    assert np.isnan(expected).any() == (elsewhere == 5)
    np.testing.assert_array_equal(result, np.nan_to_num(expected, nan=-999))


@pytest.mark.parametrize("seed", range(40))
def test_a_part_lacks_data_where_the_whole_does(seed):
    rng, declared = np.random.default_rng(seed), [None, -999, 7][seed % 3]
    odd = rng.choice([np.nan, np.inf, -999, -9999, -600, 7, 3e38, -3e38, 1e36], 3)
    values = rng.choice([*odd, 1, 2, 3], (4, 3, 1)).astype("f")
    of_parts = np.concatenate([nodata.extremes(row, declared) for row in values])
    whole = nodata.find(values, declared)
    for row in range(4):
        found = nodata.find(
            values[row], declared, None, lambda: nodata.extremes(of_parts, declared)
        )
        np.testing.assert_array_equal(
            False if found is None else found, False if whole is None else whole[row]
        )


def test_one_gap_in_the_last_block_makes_a_mask_of_floats(small_blocks):
    values, masks = counts(60, 60, dtype="f"), nk.get_images([counts(60, 60, dtype="u1") > 99], "L")
    run = untrained(nk.get_images([values], "L"), identity(), "bce", targets=masks)
    assert restored(run, write("a.tif", values)).dtype == np.uint8
    values[-1, -1] = np.nan
    np.testing.assert_array_equal(np.isnan(restored(run, write("b.tif", values))), np.isnan(values))


@pytest.mark.parametrize("kept", [0, 2**26])
def test_the_noise_level_is_that_of_each_whole_plane(small_blocks, monkeypatch, kept):
    rng = np.random.default_rng(0)
    values = np.float32(0.5 + rng.normal(size=(3, 96, 80)) * [[[1]], [[5.1]], [[9]]] / 255)
    values[2, :30] = 0.5 + (values[2, :30] - 0.5) / 9  # By itself, this part would be left alone.
    run = untrained(nk.get_images([values[0]], "L"), blurring(), noise=(0, 0.2), noise_power=3)
    expected = np.stack([run.predict(plane)[..., 0] for plane in values])
    assert (expected[0] == values[0]).all()
    assert np.abs(expected[1] - run.model(values[1, ..., None])[..., 0]).max() > 1e-3
    monkeypatch.setattr(noise_level, "WINDOW", (16, 24))
    monkeypatch.setattr(noise_level, "KEPT_PIXELS", kept)
    path = write("a.tif", values, photometric="minisblack", metadata={"axes": "ZYX"})
    np.testing.assert_allclose(restored(run, path), expected, atol=1e-7)


def test_cycle_spinning_channel_by_channel_has_no_seams(small_blocks):
    halving = nk.Sequential(nk.Conv(4, 3, stride=2), nk.PixelShuffle(2))
    model = nk.CycleSpinning(halving).build((8, 8, 1))
    values = counts(2, 61, 70, dtype="f") / 4000
    result = restored(model, write("a.tif", values, metadata={"axes": "CYX"}))
    padded = np.pad(values, [(0, 0), (0, 1), (0, 0)], "symmetric")
    np.testing.assert_allclose(result, model(padded[..., None])[:, :-1, :, 0], atol=1e-5)


@pytest.mark.parametrize("kind", ["same", "larger", "smaller", "unpadded"])
def test_opacity_follows_the_result_s_size_without_seams(small_blocks, kind):
    picture = counts(53, 70, 4, low=0, high=256, dtype="u1")
    model = {
        "same": identity(3),
        "larger": enlarging(3, 3),
        "smaller": nk.Conv(3, 3, stride=2).build((8, 8, 3)),
        "unpadded": nk.Conv(3, 5, padding=0).build((8, 8, 3)),
    }[kind]
    model.restore(write("a.png", picture), "out")
    result, opacity = np.asarray(Image.open("out/a.png")), picture[..., 3].astype("f")
    resized = Image.fromarray(opacity).resize(result.shape[1::-1], Image.Resampling.BILINEAR)
    expected = opacity[2:-2, 2:-2] if kind == "unpadded" else np.asarray(resized)
    np.testing.assert_allclose(result[..., 3], expected, atol=0.51)


@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_a_turned_image_is_stored_as_it_was(small_blocks, orientation):
    values = counts(45, 70)
    write("a.tif", values, tile=(16, 16), extratags=[(274, "H", 1, orientation, False)])
    np.testing.assert_array_equal(restored(identity(), "a.tif"), values)


def test_a_mask_in_colours_is_numbered_as_a_whole(small_blocks):
    paint = np.zeros((50, 50, 4), np.uint8)
    paint[:30, :30], paint[45:, 45:] = (0, 0, 0, 255), (255, 0, 0, 255)
    masks = nk.get_images(write("a.tif", paint, extrasamples=[2]), "labels")
    identity(gain=1e-5).restore(masks, "out")
    expected = np.rint(masks[0][..., 0] * 1e-5 * 255).clip(0, 255)
    np.testing.assert_array_equal(np.atleast_3d(tifffile.imread("out/a.tif"))[..., 0], expected)


def test_a_task_gives_the_same_after_pickling(small_blocks, monkeypatch):
    values, compute = counts(40, 50, dtype="f"), task.compute
    values[3:9] = np.nan
    monkeypatch.setattr(task, "compute", lambda own, t: compute(own, pickle.loads(pickle.dumps(t))))
    run = untrained(nk.get_images([values], "L"), blurring())
    expected = run.predict(values)[..., 0]
    np.testing.assert_array_equal(restored(run, write("a.tif", values)), expected)


@pytest.fixture
def decoded(monkeypatch):
    """Counts the pixels that readers decode, with little room in the cache of chunks."""
    found, read = Counter(), chunks._read

    def counting(series, file, box):
        found["pixels"] += (array := read(series, file, box)).size
        return array

    monkeypatch.setattr(chunks, "_read", counting)
    monkeypatch.setattr(chunks.decoded, "budget", 2**16)
    monkeypatch.setattr(spool, "READ_PIXELS", 2**13)
    monkeypatch.setattr(source, "CELL", 2**10)
    return found


@pytest.mark.parametrize("options", [{"rowsperstrip": 96}, {"rowsperstrip": 4}, {"tile": (48, 48)}])
def test_a_volume_s_chunks_are_not_decoded_for_every_tile(small_blocks, decoded, options):
    values, model = counts(24, 96, 96, dtype="f"), blurring(rank=3, side=3)
    write("a.tif", values, compression="zlib", metadata={"axes": "ZYX"}, **options)
    result = restored(model, "a.tif")
    assert decoded["pixels"] <= 2 * values.size
    np.testing.assert_array_equal(result, model.predict(values)[..., 0])


def test_planes_that_are_compressed_together_are_not_decoded_for_each(small_blocks, decoded):
    import h5py

    with h5py.File("a.h5", "w") as file:
        file.create_dataset("raw", data=(values := counts(8, 96, 96)), chunks=(8, 16, 16))
    identity().restore("a.h5", "out", axes="ZYX")
    assert decoded["pixels"] <= 2 * values.size
    with h5py.File("out/a.h5") as file:
        np.testing.assert_array_equal(file["raw"], values)


@pytest.mark.parametrize(
    "shape", [(1500, 1500), pytest.param((60, 200, 200), marks=pytest.mark.slow)]
)
def test_neither_a_plane_nor_a_volume_is_ever_in_memory_as_a_whole(monkeypatch, shape):
    monkeypatch.setattr(tiled_model, "TILE", 100 if len(shape) == 2 else 40)
    monkeypatch.setattr(layout, "BLOCK", 2**16)
    monkeypatch.setattr(source, "READ_PIXELS", 2**16)
    monkeypatch.setattr(pieces, "MOST_VALUES", 2**16)
    monkeypatch.setattr(origins, "MOST_PIXELS", 10**6)
    monkeypatch.setattr("nbkit.images.digests._BLOCK", 2**18)
    monkeypatch.setattr("nbkit.inference.blocks.store.CACHED_BYTES", 2**19)
    values, axes = counts(*shape, dtype="f"), "ZYX"[-len(shape) :]
    model = nk.Sequential(nk.Conv(1, 1), nk.Conv(1, 3)).build((*[4] * len(shape), 1))
    model.restore(write("small.npy", values[..., :300, :150]), "out", axes=axes)  # Loads modules.
    write("a.npy", values)
    tracemalloc.start()
    try:
        assert model.restore("a.npy", "out", axes=axes).written
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 3
    np.testing.assert_array_equal(np.load("out/a.npy"), model.predict(values)[..., 0])


def test_a_model_that_cannot_be_tiled_is_refused_before_any_pixel_is_read(monkeypatch, decoded):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**9)
    tifffile.imwrite("a.tif", shape=(3000, 3000), dtype="u1")
    model = nk.Sequential(nk.Conv(64, 1), nk.GroupNorm(1), nk.Conv(1, 1)).build((8, 8, 1))
    with pytest.warns(UserWarning, match="cannot work in tiles .* Cut it into pieces of up to"):
        assert model.restore("a.tif", "out").failed
    assert not decoded


def test_predict_refers_to_restore_for_what_has_no_room(monkeypatch, decoded):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**8)
    monkeypatch.setattr(one_image, "LARGE", 10**6)
    tifffile.imwrite("a.tif", shape=(1500, 1500), dtype="u1")
    with pytest.raises(MemoryError, match=r"need about 162 MB, and 100 MB are free. Use restore"):
        enlarging(1, 4).predict("a.tif")
    monkeypatch.setattr(origins, "MOST_PIXELS", 10**6)
    with pytest.raises(ValueError, match="too large to read whole: use restore"):
        identity().predict("a.tif")
    assert not decoded


def test_a_picture_that_is_enlarged_past_the_limit_becomes_a_tiff(monkeypatch):
    monkeypatch.setattr(origins, "MOST_PIXELS", 10**6)
    picture = counts(300, 300, high=256, dtype="u1")
    result = restored(enlarging(1, 4), write("a.png", picture))
    np.testing.assert_array_equal(result, picture.repeat(4, 0).repeat(4, 1))

"""Layers take their rank from their input, and their fields have an entry for each axis."""

import numpy as np
import pytest

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import get_device
from nbkit.nn.models.levels import for_voxels
from nbkit.nn.tracing import receptive_field
from tests.support.harness import Bench
from tests.support.torch_functional import compare


def random_function(rng, rank):
    """A sliding or resizing function with its own settings for each axis, and its weight."""

    def each(*choices):
        return rng.choice(choices, rank).tolist()

    kernel, stride, dilation = each(1, 2, 3), each(1, 2, 3), each(1, 2)
    padding, extra = (
        [int(rng.integers(n)) for n in top] for top in (np.add(kernel, 2) // 2, stride)
    )
    groups, factors = int(rng.choice([1, 2])), each(0.5, 1.0, 1.5, 2.0, 3.0)
    mode = rng.choice(["nearest", "bilinear" if rank == 2 else "trilinear"]).item()
    amounts, border = each(0, 1, 2) + each(0, 1, 2), rng.choice(["reflect", "circular"]).item()
    name, weight, *settings = [
        (f"conv{rank}d", (6, 4 // groups, *kernel), None, stride, padding, dilation, groups),
        (f"conv_transpose{rank}d", (4, 3, *kernel), None, stride, padding, extra, groups, dilation),
        (f"max_pool{rank}d", None, kernel, stride, padding),
        (f"avg_pool{rank}d", None, kernel, stride, padding),
        ("interpolate", None, None, factors, mode),
        ("pad", None, amounts, border),
    ][rng.integers(6)]
    weights = [rng.standard_normal(weight)] if weight else []
    return lambda F, *tensors: getattr(F, name)(*tensors, *settings), weights


@pytest.mark.parametrize("rank", [2, 3])
def test_random_settings_for_each_axis_match_pytorch(rank):
    bench, rng = Bench(get_device("cpu")), np.random.default_rng(rank)
    for _ in range(60):
        function, weights = random_function(rng, rank)
        x = rng.standard_normal((2, *rng.integers(5, 9, rank), 4))
        compare(bench, function, [x, *weights], rng)


class Chain(nk.Module):
    def __init__(self, rng, rank):
        super().__init__()
        self.steps = [random_function(rng, rank) for _ in range(2)]

    def forward(self, x):
        for function, weights in self.steps:
            x = F.mean(function(F, F.cat([x] * 4), *weights), -1, True)
        return x


@pytest.mark.parametrize("rank", [2, 3])
def test_a_slice_changes_only_the_outputs_within_its_axis_halo(rank):
    rng, checked = np.random.default_rng(rank), 0
    for _ in range(25):
        model = Chain(rng, rank).build(shape := (*[24] * rank, 1))
        for axis, field in enumerate(receptive_field(model) or ()):
            x = rng.random(shape, np.float32)
            changed, at = x.copy(), int(rng.integers(24))
            changed.swapaxes(0, axis)[at] += 100
            before, after = model(np.stack([x, changed]))
            (places,) = np.nonzero(
                (abs(after - before) > 1e-3).swapaxes(0, axis).any((*range(1, rank + 1),))
            )
            distances = abs(np.minimum(places / float(field.scale), 23) - at)
            assert (distances < field.halo + 1).all()
            checked += len(places) > 0
    assert checked > 20


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: nk.UNet([2, 4, 4], 3),
        lambda rank: nk.Autoencoder(nk.Encoder([2, 4], 2), nk.Decoder([4, 2], 3), skips=True),
        lambda rank: nk.CycleSpinning(
            nk.Sequential(nk.Conv(3 * 4**rank, 5, 4), nk.PixelShuffle(4))
        ),
    ],
)
def test_models_of_volumes_have_the_field_that_they_have_in_the_plane(make):
    model = make(3).build(shape := (8, 12, 16, 3))
    assert model.output_shape(shape) == shape
    field, _ = receptive_field(make(2).build((8, 12, 3)))
    assert field.multiple == 4
    assert receptive_field(model) == (field,) * 3


def test_a_model_that_is_flat_along_the_depth_is_its_twin_in_the_plane_on_each_slice(rng):
    def spinning(net):
        return nk.CycleSpinning(net, keep_brightness=True)

    flat = nk.UNet([2, 3], 1, strides=[(1, 2, 2)], kernels=[(1, 3, 3)] * 2)
    deep, plane = spinning(flat).build((3, 8, 8, 1)), spinning(nk.UNet([2, 3], 1)).build((8, 8, 1))
    state = plane.state_dict()
    deep.load_state_dict({k: v[:, :, None] if v.ndim == 4 else v for k, v in state.items()})
    x = rng.random((3, 9, 12, 1), np.float32)
    np.testing.assert_allclose(deep(x), plane(x), atol=1e-5)
    depth, *others = receptive_field(deep)
    assert (depth.multiple, depth.halo) == (1, 0)
    assert tuple(others) == receptive_field(plane)


@pytest.mark.parametrize(
    ("voxel", "sides", "depths", "kernels"),
    [
        ((1, 1, 1), None, [2, 2, 2], [3, 3, 3, 3]),
        ((0.5, 0.26, 0.26), None, [1, 2, 2], [3, 3, 3, 3]),
        ((2, 0.2, 0.2), None, [1, 1, 1], [1, 1, 3, 3]),
        ((9, 0.1, 0.1), None, [1, 1, 1], [1, 1, 1, 3]),
        ((1, 1, 1), (6, 64, 64), [2, 1, 1], [3, 3, 3, 3]),
    ],
)
def test_a_coarse_or_short_axis_is_halved_less_often(voxel, sides, depths, kernels):
    assert for_voxels(voxel, 3, sides) == (
        [(n, 2, 2) for n in depths],
        [(n, 3, 3) for n in kernels],
    )


def test_halving_leaves_voxels_no_less_like_cubes(rng):
    for depth in np.exp(rng.uniform(-3, 3, 200)):
        voxel = np.array([depth, 1, 1])
        for stride in for_voxels(voxel, 5)[0]:
            before, voxel = voxel.max() / voxel.min(), voxel * stride
            assert 2 in stride
            assert voxel.max() / voxel.min() <= before + 1e-9


SLIDING = [nk.Conv(2, 3), nk.ConvTranspose(2, 2), nk.UNet([2], 1)]


@pytest.mark.parametrize("shape", [(8, 3), (4, 8, 8, 8, 3)])
def test_sequences_and_higher_ranks_are_refused(shape):
    for layer in *SLIDING, nk.MaxPool(2), nk.AvgPool(2), nk.Upsample(2), nk.PixelShuffle(1):
        with pytest.raises(ValueError, match=r"takes images.*or volumes"):
            layer.output_shape(shape)


@pytest.mark.parametrize("layer", SLIDING, ids=repr)
def test_weights_for_one_rank_refuse_the_other(layer):
    image, volume = (8, 8, 1), (4, 8, 8, 1)
    for own, other, word in (image, volume, "images"), (volume, image, "volumes"):
        data = nk.Arrays(np.zeros((2, *other)), np.zeros((2, *other)), batch_size=2)
        with pytest.raises(ValueError, match=f"built for {word}.*need a new model"):
            nk.Run(layer.build(own), data, nk.Adam())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.Conv(2, (3, 3)).build((4, 8, 8, 1)), "kernel must be one number or 3"),
        (lambda: nk.MaxPool((1, 2, 2)).build((8, 8, 1)), "must be one number or 2.*images"),
        (lambda: nk.Conv(2, (3, 3, 3, 3)), r"kernel must be one number, or \(height, width\)"),
        (lambda: nk.Upsample((0, 2, 2)), "factor must be at least 1"),
        (lambda: nk.UNet([2, 4], 1, strides=(1, 2, 2)), "one entry for each step down, which is 1"),
        (lambda: nk.UNet([2, 4], 1, kernels=[3, (2, 3, 3)]), "kernels must be odd"),
        (lambda: nk.UNet([2, 4], 1, strides=[(1, 2, 2)]).build((8, 8, 1)), "UNet: strides"),
        (lambda: nk.UNet([2] * 4, 1, strides=(1, 2, 2)), "could mean levels or axes"),
        (lambda: nk.Encoder([2], 1, strides=[4]), "made of 1 and 2"),
        (lambda: F.max_pool2d(np.ones((1, 4, 4, 4, 1)), 2), "takes images.*Use max_pool3d"),
        (lambda: F.conv3d(np.ones((1, 4, 4, 1)), np.ones((1,) * 5)), "takes volumes.*Use conv2d"),
        (lambda: F.conv3d(np.ones((1, 4, 4, 4, 1)), np.ones((1,) * 4)), "depth, height, width"),
        (
            lambda: nk.Conv(2, 1).build((4, 8, 8, 3))(np.ones((1, 3, 4, 8, 8))),
            r"transpose\(0, 2, 3, 4, 1\)",
        ),
    ],
)
def test_a_mistake_about_axes_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_pytorchs_order_of_arguments_is_noticed_with_a_kernel_for_each_axis():
    with pytest.warns(UserWarning, match=r"stride of \(1, 3, 3\).*inferred"):
        nk.Conv(1, 16, (1, 3, 3))


def test_settings_for_each_axis_survive_a_checkpoint(rng, tmp_path):
    halves = nk.Encoder([2], 2, strides=[(1, 2, 2)]), nk.Decoder([2], 2, strides=[(1, 2, 2)])
    unet = nk.UNet([2, 2], 1, strides=[(1, 2, 2)], kernels=[(1, 3, 3), 3])
    model = nk.Sequential(nk.Conv(2, (1, 3, 3)), nk.Autoencoder(*halves), unet)
    x = rng.random((4, 3, 6, 8, 1), np.float32)
    run = nk.Run(model, nk.Arrays(x, x, batch_size=2), nk.Adam())
    run.fit(steps=2)
    run.save(tmp_path / "run.nbkit")
    loaded = nk.load_model(tmp_path / "run.nbkit")
    np.testing.assert_array_equal(loaded(x), run.model(x))
    assert eval(repr(loaded), vars(nk)).config() == model.config()
    assert loaded[1].decode(loaded[1].encode(x.repeat(2, -1)), (3, 5, 7)).shape == (4, 3, 5, 7, 2)
    assert "3×3×4×2" in repr(loaded.summary())

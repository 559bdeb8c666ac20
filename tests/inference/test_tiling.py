"""Tiles of images and volumes: no seams, little overlap, and a bound on their memory."""

import math

import numpy as np
import pytest
import torch

import nbkit as nk
from nbkit.backend import get_device
from nbkit.graph import trimming
from nbkit.graph.node import in_order
from nbkit.graph.receptive_field import sources
from nbkit.inference import predictor
from nbkit.inference.tiles import memory, tiled_model
from nbkit.interop.torch import predictor as torch_predictor
from nbkit.presets import models


def predictor_of(model):
    return predictor.new_predictor(model, get_device("cpu"))


def repeats(tiles, sides):
    return sum(math.prod(tile.sides) for tile in tiles) / math.prod(sides)


def random_model(rng, rank):
    """Layers of all kinds that move pixels, with other sizes along each axis."""

    def each(*choices):
        return tuple(rng.choice(choices, rank).tolist())

    makers = [
        lambda: nk.Conv(2, each(1, 2, 3, 4), stride=each(1, 1, 2), padding=each(0, 1, 2)),
        lambda: nk.Conv(2, 3, dilation=each(1, 2)),
        lambda: nk.ConvTranspose(2, each(2, 3, 4), stride=each(1, 2), padding=each(0, 0, 1)),
        lambda: nk.Sequential(nk.Conv(2, 1), nk.Residual(nk.Conv(2, 3), nk.BatchNorm(), nk.Tanh())),
        lambda: nk.MaxPool(each(1, 2)),
        lambda: nk.Upsample(each(1, 2)),
        lambda: nk.Sequential(nk.Conv(8, 3), nk.PixelShuffle(each(1, 2))),
        lambda: nk.UNet([2, 2], 2, strides=[each(1, 2, 3)], kernels=[each(1, 3), each(1, 3)]),
    ]
    return nk.Sequential(*(makers[kind]() for kind in rng.integers(0, len(makers), 3)))


@pytest.mark.parametrize("seed", range(16))
def test_any_tiles_give_what_one_gives(monkeypatch, seed):
    rng, rank = np.random.default_rng(seed), 2 + (seed % 4 > 0)
    model = random_model(rng, rank).build((*[24] * rank, 1))
    sides = rng.permutation([*rng.integers(24, 30, rank - 1), rng.integers(150, 170)])
    image = rng.normal(size=(*sides, 1)).astype("f")
    monkeypatch.setattr(tiled_model, "SMALL_TILE", 2**30)
    assert len(predictor_of(model).tiles(image.shape)) == 1
    whole = model.predict(image)
    monkeypatch.setattr(tiled_model, "TILE", 4)
    assert len(predictor_of(model).tiles(image.shape)) > 1
    np.testing.assert_allclose(model.predict(image), whole, atol=1e-5 * np.abs(whole).max())


@pytest.mark.parametrize("seed", range(24))
def test_a_graph_that_is_trimmed_to_a_box_gives_that_box(monkeypatch, seed):
    monkeypatch.setattr(trimming, "MOST_REPEATS", 4)
    rng, rank = np.random.default_rng(seed), 2 + (seed % 4 == 0)
    model = random_model(rng, rank).build((*[24] * rank, 1))
    image = rng.normal(size=(*rng.integers(24, 40 if rank > 2 else 90, rank), 1)).astype("f")
    whole, own = model(image), predictor_of(model)
    for slab in math.inf, image.size // 2, image.size // 8:
        ends = [
            sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in whole.shape[:-1]
        ]
        box = range(1), *(range(*pair) for pair in ends), range(whole.shape[-1])
        (part,) = own._compiled((1, *image.shape), 1, box, slab)(image[None])
        np.testing.assert_allclose(part, whole[None][np.ix_(*box)], atol=1e-5 * np.abs(whole).max())


def test_the_last_layers_of_a_large_tile_leave_out_its_halo(monkeypatch, rng):
    model = nk.UNet([2, 3], 2, batch_norm=True).build((8, 8, 8, 1))
    volume, lasts = rng.random((44, 48, 52, 1), np.float32), []
    expected, trimmed = model(volume), predictor.trimmed

    def watched(y, box, slab):
        part = trimmed(y, box)  # In one slab.
        convolutions = [node for node in in_order([part], sources) if node.op == "convolve"]
        lasts.append(math.prod(convolutions[-2].shape[:-1]) / math.prod(y.shape[:-1]))
        return part

    monkeypatch.setattr(predictor, "trimmed", watched)
    monkeypatch.setattr(tiled_model, "SMALL_TILE", 2**10)
    monkeypatch.setattr(tiled_model, "TILE_BYTES", 2**21)
    monkeypatch.setattr(tiled_model, "GAINS", ())
    np.testing.assert_allclose(model.predict(volume), expected, atol=1e-5)
    assert np.median(lasts) < 0.5


def test_a_volume_in_tiles_along_all_axes_is_what_the_model_gives(monkeypatch, rng):
    model = nk.UNet([2, 3], 2, kernels=[3, (1, 3, 3)]).build((8, 8, 8, 1))
    volume = rng.random((40, 70, 64, 1), np.float32)
    monkeypatch.setattr(tiled_model, "TILE_BYTES", 2**20)
    tiles = predictor_of(model).tiles(volume.shape)
    assert all(map(np.less, tiles[0].sides, volume.shape))
    np.testing.assert_allclose(model.predict(volume), model(volume), atol=1e-5)


def test_the_halo_of_a_u_net_is_as_far_as_a_pixel_looks():
    model = nk.UNet([1, 1, 1], 1).build((8, 8, 1))
    model.load_state_dict(
        {k: np.ones_like(v) * (v.ndim > 1) for k, v in model.state_dict().items()}
    )
    reaches = []
    for row in range(40, 44):
        (image := np.zeros((88, 4, 1), "f"))[row] = 1
        reaches += [np.abs(np.nonzero(model(image))[0] - row).max()]
    assert predictor_of(model).field[0].halo == max(reaches) == 23


@pytest.mark.parametrize(
    ("sides", "most"), [((40, 2048, 2048), 1.8), ((500, 500, 500), 4.2), ((3000, 60, 60), 1.3)]
)
def test_tiles_of_a_large_volume_fit_their_memory_and_overlap_little(sides, most):
    own = predictor_of(nk.UNet([16, 32, 64], 1).build((16, 16, 16, 1)))
    tiles = own.tiles((*sides, 1))
    assert len({tile.sides for tile in tiles}) == 1
    assert own._part_bytes((*tiles[0].sides, 1), tiles[0].keep) <= tiled_model.TILE_BYTES
    assert repeats(tiles, sides) < most


def test_a_tile_shrinks_when_memory_is_short_unless_it_must_always_be_alike(monkeypatch):
    own, shape = predictor_of(nk.UNet([64] * 2, 1).build((16, 16, 16, 1))), (900, 900, 900, 1)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**36)
    usual = own.spans(shape)
    assert repeats(own.tiles(shape), shape[:-1]) <= 8
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**27)
    first = own.tiles(shape)[0]
    assert own._part_bytes((*first.sides, 1), first.keep) < 2**27
    assert own.spans(shape, always_alike=True) == usual
    with pytest.raises(MemoryError, match=r"A tile of .* 134 MB are free. Free some memory"):
        own.outline(shape, always_alike=True)


def test_a_u_net_in_slabs_gives_the_same_in_a_fraction_of_the_memory(monkeypatch, rng):
    stem = nk.Conv(4, 3, stride=(1, 2, 2)), nk.BatchNorm(), nk.ReLU()
    model = nk.Sequential(*stem, nk.UNet([8, 8], 4), nk.PixelShuffle((1, 2, 2)))
    own, volume = predictor_of(model.build((8, 8, 8, 1))), rng.random((160, 24, 24, 1), "f")
    keep, plain = tuple(slice(0, side) for side in volume.shape[:-1]), own._plan_bytes(volume.shape)
    monkeypatch.setattr(tiled_model, "SMALL_TILE", 2**10)
    monkeypatch.setattr(tiled_model, "TILE_BYTES", 2**20)
    assert own._plan_bytes(volume.shape, own._box(volume.shape, keep), own._slab) < 0.6 * plain
    np.testing.assert_allclose(own._part(volume, keep), model(volume), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strides", [[2, 2, 2], [(1, 2, 2), 2, 2]])
def test_the_tiles_of_the_presets_volume_models_fit_their_memory(strides):
    segmenter = models.segmenter(1, 2, False, strides)
    halvings = [np.broadcast_to(each, 3).tolist() for each in strides[:2]]
    others = models.translator(1, 1, True, halvings), models.self_denoiser(1, False, halvings)
    for model in segmenter, *others:
        own = predictor_of(model.build((32, 32, 32, 1)))
        first = own.tiles((1000, 1000, 1000, 1))[0]
        assert own._part_bytes((*first.sides, 1), first.keep) <= 1.05 * tiled_model.TILE_BYTES


def test_plans_for_large_volumes_of_many_sizes_are_not_all_kept(monkeypatch):
    own = predictor_of(nk.Conv(1, 1).build((4, 4, 4, 1)))
    monkeypatch.setattr(tiled_model, "TILE_BYTES", 3 * own._bytes_for((20, 64, 64, 1)))
    for depth in range(20, 26):
        own.image(np.zeros((depth, 64, 64, 1), "f"))
        assert own._compiled.cache_info().currsize <= 2


class PadsItself(torch.nn.Module):
    """It takes any size, so only trying can show that its tiles must begin at even places."""

    def __init__(self, norm):
        super().__init__()
        self.first, self.second = (
            torch.nn.Conv3d(1, 2, 3, padding=1),
            torch.nn.Conv3d(2, 1, 3, 1, 1),
        )
        self.norm = norm

    def forward(self, x):
        coarse = torch.nn.functional.max_pool3d(self.norm(self.first(x)), (1, 2, 2), ceil_mode=True)
        fine = torch.nn.functional.interpolate(self.second(coarse), scale_factor=(1, 2, 2))
        return x + fine[..., : x.shape[3], : x.shape[4]]


@pytest.mark.parametrize("is_local", [True, False])
def test_a_pytorch_module_takes_a_volume_in_tiles_if_they_do_not_show(monkeypatch, rng, is_local):
    module = PadsItself(torch.nn.ReLU() if is_local else torch.nn.InstanceNorm3d(2))
    stack = nk.get_images(rng.random((4, 8, 8), np.float32), "L", axes="ZYX")
    run = nk.Run(module, nk.Crops(stack, (4, 8, 8), 2, normalize=False), nk.Adam())
    volume, sizes = rng.random((41, 63, 59, 1), np.float32), []
    forward = torch_predictor.TorchPredictor.forward
    monkeypatch.setattr(tiled_model, "TILE_BYTES", 2**20)
    monkeypatch.setattr(torch_predictor, "CORE", 128)
    monkeypatch.setattr(
        torch_predictor.TorchPredictor,
        "forward",
        lambda own, x: sizes.append(x.size) or forward(own, x),
    )
    expected = module(torch.tensor(volume).movedim(-1, 0)[None])[0].movedim(0, -1).detach()
    np.testing.assert_allclose(run.predict(volume), expected, atol=1e-5)
    assert (sizes[-1] < volume.size / 2) == is_local

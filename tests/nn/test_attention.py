"""Attention as a function, as a layer, converted and exported, against PyTorch."""

import re
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
from torch import nn
from torch.nn import functional as TF

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import get_device, ops
from nbkit.run import view_of
from tests.graph.test_partition import over_ranks
from tests.interop.test_export import Function, assert_like_predict, random_images
from tests.interop.test_from_torch import After, Tokens, output_of
from tests.support import small
from tests.support.harness import Bench, check_by_differences
from tests.support.marks import first_quick
from tests.support.torch_functional import compare
from tests.support.torch_modules import seeded

attend = F.scaled_dot_product_attention
SEEN = np.random.default_rng(0).random((5, 7)) < 0.6
SEEN[2] = False
Q, K, V = (2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)


def with_options(**options):
    def case(F, q, k, v):
        given = {n: torch.tensor(o) if torch.is_tensor(q) else o for n, o in options.items()}
        given |= {name: value for name, value in options.items() if name != "attn_mask"}
        return F.scaled_dot_product_attention(q, k, v, **given)

    return case


def trained_mask(F, q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, 2 * mask)


def causal_with_mask(F, q, k, v, mask):
    """PyTorch takes only one of the two."""
    if not torch.is_tensor(q):
        return attend(q, k, v, 2 * mask, is_causal=True)
    return trained_mask(F, q, k, v, mask + torch.full((5, 7), -np.inf).triu(1))


CASES = {
    "cross": (with_options(), Q, K, V),
    "a scale": (with_options(scale=-0.7), Q, K, V),
    "causal": (with_options(is_causal=True), Q, K, V),
    "causal with few keys": (with_options(is_causal=True), K, Q, Q),
    "no leading axis": (with_options(), (5, 4), (7, 4), (7, 1)),
    "one leading axis": (with_options(), (3, 5, 4), (3, 7, 4), (3, 7, 2)),
    "broadcast operands": (with_options(), (2, 1, 3, 5, 4), (4, 1, 7, 4), (7, 2)),
    "a boolean array": (with_options(attn_mask=SEEN), Q, K, V),
    "an additive array": (with_options(attn_mask=np.where(SEEN, 0.5, -np.inf)), Q, K, V),
    "an array of zeros": (with_options(attn_mask=np.zeros((5, 7))), Q, K, V),
    "a comparison": (
        lambda F, q, k, v, m: F.scaled_dot_product_attention(q, k, v, (m > -1) & ~(m > 0.7)),
        *(Q, K, V, (2, 1, 1, 7)),
    ),
    **{f"a mask of {shape}": (trained_mask, Q, K, V, shape) for shape in [(3, 5, 7), (2, 1, 1, 7)]},
    "a mask for each sample": (trained_mask, (3, 5, 4), (3, 7, 4), (3, 7, 2), (3, 1, 7)),
    "a mask for each window": (trained_mask, (2, *Q), (2, *K), (2, *V), (2, 1, 5, 7)),
    "causal with a mask": (causal_with_mask, Q, K, V, (5, 7)),
}


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_match_pytorch(device, rng, name):
    function, *shapes = CASES[name]
    compare(Bench(device), function, [rng.standard_normal(shape) for shape in shapes], rng)


def test_gradients_match_finite_differences(rng):
    arrays = [rng.standard_normal(shape) for shape in (Q, K, V, (3, 5, 7))]
    check_by_differences(lambda *tensors: causal_with_mask(F, *tensors), arrays, rng)


def test_a_mask_that_is_one_number_for_each_query_hides_whole_queries(rng):
    q, k, v = (rng.standard_normal(shape) for shape in (Q, K, V))
    sees = np.arange(5)[:, None] > 1
    np.testing.assert_allclose(attend(q, k, v, sees), attend(q, k, v) * sees, atol=1e-6)


class Masked(nk.Module):
    def __init__(self, make_mask):
        super().__init__()
        self.make_mask, self.inner = make_mask, nk.Identity()
        self.bias = nk.Parameter(np.eye(3))

    def forward(self, x):
        return attend(x, x, x, self.make_mask(self, x))


EYE = np.eye(3, dtype=bool)


@pytest.mark.parametrize(
    ("make_mask", "expected"),
    [
        (lambda self, x: self.inner(EYE), EYE),
        (lambda self, x: EYE.tolist(), EYE),
        (lambda self, x: (x > -99) & ~self.inner(EYE), ~EYE),
        (lambda self, x: self.bias, np.eye(3)),
        (lambda self, x: np.eye(3) - 1, np.eye(3)),
        (lambda self, x: (self.bias == 0) * -1e9, EYE),
    ],
)
def test_a_mask_keeps_its_kind_on_its_way_through_a_model(rng, make_mask, expected):
    x = torch.tensor(rng.standard_normal((2, 3, 3)))
    theirs = TF.scaled_dot_product_attention(x, x, x, torch.tensor(expected))
    np.testing.assert_allclose(Masked(make_mask).build((3, 3))(x.numpy()), theirs, atol=1e-5)


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda self, x: np.eye(3),
        lambda self, x: np.eye(3, dtype=int),
        lambda self, x: x[:, :1],
        lambda self, x: 1 - x,
        lambda self, x: F.where(x > 0, 1, 0),
        lambda self, x: F.amax(x > 0, 1, True),
        lambda self, x: F.pad((x > 0)[..., 1:], (1, 0), value=1),
        lambda self, x: (x > 0) * np.eye(3),
    ],
)
def test_a_mask_that_could_be_of_either_kind_is_refused(make_mask):
    with pytest.raises(ValueError, match=r"cannot tell what attn_mask means.*mask > 0"):
        Masked(make_mask).build((3, 3))


def test_mistakes_are_explained():
    q, k, v = map(np.zeros, (Q, K, V))
    cases = [
        (lambda: attend(q, v, v), r"k of \(..., keys, width\).*but got \(2, 3, 5, 4\)"),
        (lambda: attend(q, k, q), "v of"),
        (lambda: attend(q[0, 0, 0], k, v), "takes q of"),
        (lambda: attend(q, k[:, :2], v), "numbers of heads differ"),
        (lambda: attend(q, k, v, SEEN.T), r"attn_mask has the shape \(7, 5\).*\(2, 3, 5, 7\)"),
        (lambda: attend(q, k, v, None, 0.1), "is_causal must be True or False"),
        (lambda: attend(q, k, v, scale=np.inf), "scale must be a finite number"),
        (lambda: nk.Attention(0), "heads must be at least 1"),
        (lambda: nk.Attention(3).build((4, 4, 8)), "multiple of 3 channels, but gets 8"),
        (lambda: nk.Attention(2).build((9, 4, 1)), r"as \(samples, length, 1, channels\)"),
        (lambda: nk.Attention(2).build((8,)), "takes sequences"),
        (lambda: nk.MultiheadAttention, r"Use nk.Attention\(heads\)"),
    ]
    for call, message in cases:
        with pytest.raises((ValueError, TypeError, AttributeError), match=message):
            call()


def plan_of(model, data):
    with nk.Run(model, data, nk.Adam()) as run:
        return view_of(run).driver._loop.engine._program.operations


def copies_in(plan, least):
    """The operations that only move tensors of `least` elements or more."""
    return [
        op
        for op in plan
        if type(op).__name__ == "Elementwise"
        and np.prod(op.shape) >= least
        and not op.reductions
        and not any(type(value).__name__ == "Apply" for value in op.values)
    ]


def test_the_layer_moves_nothing():
    plan = plan_of(nk.Sequential(nk.Conv(8, 1), nk.Attention(2), nk.Conv(3, 1)), small.crops())
    assert sum(isinstance(op, ops.Attention | ops.AttentionGradient) for op in plan) == 2
    assert copies_in(plan, 4 * 8 * 8 * 8) == []
    shuffled = nk.Sequential(nk.Conv(32, 2, 2, 0), nk.PixelShuffle(2), nk.Conv(3, 1))
    assert copies_in(plan_of(shuffled, small.crops()), 4 * 8 * 8 * 8)


def test_a_model_with_the_layer_starts_as_the_identity_and_is_stored(tmp_path):
    block = nk.Residual(nk.LayerNorm(), nk.Attention(2), zero_init=True)
    model = nk.Sequential(nk.Conv(4, 1), block, nk.Conv(3, 1))
    run = nk.Run(model, small.crops(), {"Dense": nk.Adam(0.01), "default": nk.SGD(0.01)})
    x = np.random.default_rng(0).random((2, 3, 4), np.float32)
    np.testing.assert_array_equal(run.model[1](x), x)
    run.step(3)
    assert np.abs(run.model[1](x) - x).max() > 1e-3
    run.save(tmp_path / "run.nbkit")
    small.assert_same_run(nk.Run.load(tmp_path / "run.nbkit", small.crops()), run)
    assert re.search(r"1\.1\.query +Dense\(4\)", repr(run.model.summary()))
    assert "nk.Attention(2)" in run.to_script(tmp_path / "again.py")


def test_prediction_pads_an_image_and_does_not_tile_it(monkeypatch, rng):
    model = nk.Sequential(nk.Conv(4, 2, 2, 0), nk.Attention(2), nk.ConvTranspose(1, 2, 2))
    image = np.linspace(0, 9, 40 * 6, dtype=np.float32).reshape(40, 6, 1)
    model.build((8, 8, 1))
    monkeypatch.setattr("nbkit.inference.tiles.tiled_model.TILE", 8)
    np.testing.assert_array_equal(model.predict(image), model(image))
    assert model.predict(image[:9, :5]).shape == (9, 5, 1)


def test_restore_gives_what_the_whole_image_gives(monkeypatch, tmp_path, rng):
    block = nk.Residual(nk.LayerNorm(), nk.Attention(2))
    model = nk.Sequential(nk.Conv(4, 2, 2, 0), block, nk.ConvTranspose(1, 2, 2)).build((8, 8, 1))
    tifffile.imwrite(tmp_path / "in.tif", image := rng.random((40, 6), np.float32).cumsum(0) / 20)
    monkeypatch.setattr("nbkit.inference.tiles.tiled_model.TILE", 8)
    model.restore(tmp_path / "in.tif", tmp_path / "out")
    restored = tifffile.imread(tmp_path / "out/in.tif")
    np.testing.assert_array_equal(restored, model(image[..., None])[..., 0])


def test_ranks_attend_to_their_own_samples_without_an_exchange(rng):
    def loss(x, weight, bias):
        q = F.linear(x, weight).reshape(x.shape[0], 5, 2, 3).transpose(1, 2)
        y = attend(q, q, q, 2 * bias, is_causal=True) + attend(q, q, q, x[:, None, None, :, 0] > 0)
        return F.mean(y**2)

    arrays = [rng.standard_normal(shape) for shape in [(3, 5, 4), (6, 4), (2, 5, 5)]]
    alone, _ = over_ranks(loss, arrays, [range(3)])
    shared, exchanges = over_ranks(loss, arrays, [range(2), range(2, 3)])
    assert exchanges == 0
    for actual, expected in zip(shared, alone, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


def over_pixels(x, causal, masked):
    q = F.reshape(x, x.shape[0], -1, 2, 2).transpose(1, 2)
    y = attend(q, q, q, q[:, :, None, :, 0] > 0.05 if masked else None, causal, 3)
    return y.transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_it_is_exported_for_any_size(causal, masked, tmp_path):
    model = Function(lambda x: over_pixels(x, causal, masked)).build((4, 4, 3))
    assert_like_predict(model, tmp_path, random_images((4, 4, 3), (7, 3, 3)))
    assert "scaled_dot_product_attention" in model.to_torch().code


class MultiHead(nn.Module):
    def __init__(self, call, **options):
        super().__init__()
        self.call, self.attention = call, nn.MultiheadAttention(4, 2, batch_first=True, **options)

    def forward(self, x):
        return self.call(self.attention, x)


def padded(x):
    return (x[..., 0] > 0) & (torch.arange(x.shape[1]) > 0)


def later(x):
    return torch.arange(x.shape[1]) > torch.arange(x.shape[1])[:, None]


def by_head(function):
    return Tokens(
        lambda x: function(x.unflatten(2, (2, 2)).transpose(1, 2)).transpose(1, 2).flatten(2)
    )


def multi_head(call, **options):
    return Tokens(MultiHead(call, **options))


sdpa = TF.scaled_dot_product_attention
CONVERTED = {
    "the function": lambda: by_head(lambda q: sdpa(q, q, q, is_causal=True, scale=2.0)),
    "a boolean mask": lambda: by_head(lambda q: sdpa(q, q, q, q[..., :1].mT > 0)),
    "shared heads": lambda: by_head(
        lambda q: sdpa(q.repeat(1, 2, 1, 1), q, -q, enable_gqa=True)[:, 1:3]
    ),
    "unused weights": lambda: multi_head(lambda layer, x: layer(x, x, x)[0]),
    "other keys": lambda: multi_head(
        lambda layer, x: layer(x, x[:, :5, :3], x[:, :5, :2])[0], kdim=3, vdim=2, bias=False
    ),
    "both masks": lambda: multi_head(
        lambda layer, x: layer(x, x, x, padded(x), attn_mask=later(x))[0]
    ),
    "a mask for each head": lambda: multi_head(
        lambda layer, x: layer(x, x, x, attn_mask=(x @ x.mT).repeat_interleave(2, 0))[0]
    ),
    "causal": lambda: multi_head(
        lambda layer, x: layer(x, x, x, None, False, later(x), is_causal=True)[0]
    ),
    "an encoder layer": lambda: Tokens(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)),
}


@pytest.mark.parametrize("name", first_quick(CONVERTED, 3))
def test_from_torch_keeps_attention_whole(name):
    module = seeded(lambda: After(CONVERTED[name]()))
    model = nk.from_torch(module, (4, 5, 3))  # This compares the gradients too.
    (batch,) = random_images((3, 7, 6, 3))
    np.testing.assert_allclose(model(batch), output_of(module.eval(), batch), atol=2e-5)
    plan = plan_of(model, nk.Arrays(batch, np.zeros((3, 7, 6, 4)), batch_size=3))
    assert sum(isinstance(op, ops.Attention) for op in plan) == 1
    if name != "a mask for each head":
        assert not any(isinstance(op, ops.Matmul) for op in plan)
    if name in ("unused weights", "an encoder layer"):
        assert copies_in(plan, 3 * 7 * 6 * 4) == []


def test_each_layer_of_a_transformer_encoder_is_one_operation_also_under_autocast():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    module = seeded(lambda: After(Tokens(nn.TransformerEncoder(layer, 3))))
    with torch.autocast("cpu"):
        model = nk.from_torch(module, (4, 5, 3))
    (batch,) = random_images((3, 4, 5, 3))
    plan = plan_of(model, nk.Arrays(batch, np.zeros((3, 4, 5, 4)), batch_size=3))
    kinds = [type(op) for op in plan]
    assert (kinds.count(ops.Attention), kinds.count(ops.Matmul)) == (3, 0)


def test_from_torch_stores_the_matrix_where_the_module_needs_it():
    def weighted(layer, x):
        y, weights = layer(x, x, x)
        return y + weights @ x

    module, (batch,) = seeded(lambda: After(multi_head(weighted))), random_images((2, 4, 5, 3))
    model = nk.from_torch(module, (4, 5, 3))
    np.testing.assert_allclose(model(batch), output_of(module.eval(), batch), atol=2e-5)


def test_converted_dropout_keeps_the_mean_and_leaves_blind_queries_at_zero(rng):
    module = After(by_head(lambda q: sdpa(q, q, q * 0 + 1, q[..., :1] > 0, dropout_p=0.5)))
    model = nk.from_torch(seeded(lambda: module), (8, 8, 3))
    x = rng.standard_normal((8, 8, 8, 3)).astype(np.float32)
    y, dx, _ = Bench(get_device("reference")).both_ways(model, x, np.ones((8, 8, 8, 4)))
    sees = output_of(module.conv, x)[..., [0, 0, 2, 2]] > 0
    assert (y[~sees] == 0).all()
    assert y[sees].mean() == pytest.approx(1, abs=0.03)
    assert y[sees].std() > 0.05
    assert np.isfinite(dx).all()


LONG = """
import numpy as np
import nbkit as nk

x = np.random.default_rng(0).standard_normal((1, 16_384, 1, 16), np.float32)
run = nk.Run(nk.Attention(2), nk.Arrays(x, x * 0 + 1, batch_size=1), nk.Adam(0.01), device="cpu")
run.step(2)
assert run.history["loss"][1] < run.history["loss"][0]
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_a_long_sequence_trains_in_less_memory_than_one_matrix_of_scores():
    assert int(subprocess.check_output([sys.executable, "-c", LONG])) * 1024 < 10**9

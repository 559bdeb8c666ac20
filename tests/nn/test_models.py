import json

import numpy as np
import pytest
import torch
from PIL import Image

import nbkit as nk
from nbkit.base.arguments import from_config
from nbkit.inference.tiles import tiled_model
from tests.support import small
from tests.support.twins import twin


def test_the_documented_expansion():
    assert list(map(repr, nk.Encoder([32, 64], 16))) == [
        "Conv(32, 3, stride=2)",
        "LeakyReLU(0.1)",
        "Conv(64, 3, stride=2)",
        "LeakyReLU(0.1)",
        "Conv(16, 3)",
    ]
    assert list(map(repr, nk.Decoder([64, 32], 3))) == [
        "Conv(64, 3)",
        "LeakyReLU(0.1)",
        "ConvTranspose(32, 4, stride=2, padding=1)",
        "LeakyReLU(0.1)",
        "ConvTranspose(3, 4, stride=2, padding=1)",
    ]


def test_blocks_take_the_place_of_activations():
    block = "Residual(Conv(8, 3), LeakyReLU(0.1), Conv(8, 3), zero_init=True)"
    encoder, decoder = nk.Encoder([8], 4, blocks=2), nk.Decoder([8], 3, blocks=1)
    assert list(map(repr, encoder)) == ["Conv(8, 3, stride=2)", block, block, "Conv(4, 1)"]
    assert list(map(repr, decoder))[:2] == ["Conv(8, 1)", block]


def test_residual_models_start_as_their_shortcut_and_keep_their_options(rng):
    x = rng.random((7, 9, 3), np.float32)
    halves = nk.Encoder([8], 4, blocks=1), nk.Decoder([8], 3)
    chain = nk.Conv(12, 3), nk.PixelShuffle(2)
    for model, expected in [
        (nk.Autoencoder(*halves, residual=True), x),
        (nk.Residual(*chain, shortcut=nk.Upsample(2), zero_init=True), x.repeat(2, 0).repeat(2, 1)),
    ]:
        stored = from_config(nk.Layer, json.loads(json.dumps(model.config())), "model")
        for made in model, stored, eval(repr(model), vars(nk)):
            np.testing.assert_array_equal(made.build(x.shape).predict(x), expected)
    with pytest.raises(ValueError, match=r"residual=True adds .* out_channels=1"):
        nk.Autoencoder(*halves, residual=True).build((8, 8, 1))


@pytest.mark.parametrize("size", [(1, 1), (7, 16), (30, 33)])
def test_the_decoder_gives_back_the_input_size(rng, size):
    model = nk.Autoencoder(nk.Encoder([4, 4, 4], 2), nk.Decoder([4, 4, 4], 3)).build((8, 8, 3))
    x = rng.random((*size, 3), np.float32)
    assert model(x).shape == model.predict(x).shape == x.shape
    np.testing.assert_array_equal(model.decode(model.encode(x), size), model(x))


def test_weights_start_as_pytorch_draws_them_and_follow_the_seed():
    def weights(layer, seed):
        return layer.build((8, 8, 40), seed).state_dict()["weight"]

    pairs = [(nk.Conv(30, 3), torch.nn.Conv2d), (nk.ConvTranspose(30, 3), torch.nn.ConvTranspose2d)]
    for layer, peer in pairs:
        assert weights(layer, 0).std() == pytest.approx(
            peer(40, 30, 3).weight.std().item(), rel=0.03
        )
        np.testing.assert_array_equal(weights(layer, 1), weights(layer, 1))
        assert (weights(layer, 1) != weights(layer, 2)).mean() > 0.99


def test_state_dict_copies_and_takes_tensors_back():
    model, other = small.model().build((8, 8, 3), 1), small.model().build((8, 8, 3), 2)
    model.state_dict()["encoder.0.weight"][...] = 7
    other.load_state_dict(twin(model, torch.float32).state_dict())
    small.assert_same_weights(model, other)
    assert other.state_dict()["encoder.0.weight"].max() < 1


def test_a_state_that_does_not_fit_changes_nothing():
    model = small.model().build((8, 8, 3))
    zeros = {key: 0 * value for key, value in model.state_dict().items()}
    with pytest.raises(
        ValueError, match=r"decoder.2.bias should have shape \(3,\), but has \(4,\)"
    ):
        model.load_state_dict(zeros | {"decoder.2.bias": np.zeros(4)})
    with pytest.raises(KeyError, match=r"Did you mean 'encoder.0.bias'"):
        model.load_state_dict(zeros | {"encoder.0.bais": 0})
    small.assert_same_weights(model, small.model().build((8, 8, 3)))


def test_config_rebuilds_the_model_through_json():
    model = nk.Sequential(small.model(), nk.Conv(4, 3, dilation=2, name="last"), name="all")
    again = from_config(nk.Layer, json.loads(json.dumps(model.config())), "model")
    assert again.config() == model.config()
    assert eval(repr(model), vars(nk)).config() == model.config()


def test_summary_gives_shapes_and_counts_and_keeps_names_as_text():
    model = nk.Sequential(nk.Conv(4, 3, stride=2, name="<b>$x$"), nk.ReLU())
    assert "not built yet" in model._repr_html_()
    assert "8×8×3 → 4×4×4, 112 parameters" in repr(model.summary((8, 8, 3)))
    assert not model.built
    page = model.build((8, 8, 3))._repr_html_()
    assert "&lt;b&gt;$x$" in page
    assert "<b>" not in page


TILED = [
    small.model(),
    nk.Autoencoder(nk.Encoder([4, 4], 2), nk.Decoder([4, 4], 3)),
    nk.Sequential(nk.Conv(4, 5, padding=0), nk.Tanh(), nk.Conv(3, 2, dilation=3, padding=4)),
    nk.Sequential(nk.Conv(12, 3), nk.PixelShuffle(2), nk.ConvTranspose(1, 5, stride=3)),
    nk.Autoencoder(nk.Encoder([(2, 2), 3], 2, batch_norm=True), nk.Decoder([3, 3], 3), skips=True),
    nk.Residual(nk.Conv(3, 3, stride=2), nk.Dropout(), nk.Upsample(2), nk.Conv(3, 3)),
    nk.Residual(
        nk.Conv(8, 1), nk.PixelShuffle(2), shortcut=nk.ConvTranspose(2, 8, stride=2, padding=3)
    ),
    nk.Sequential(nk.Conv(2, 3, stride=3), nk.Conv(2, 4, stride=2)),
]


@pytest.mark.parametrize("model", TILED, ids=repr)
def test_tiles_leave_no_seam(monkeypatch, rng, model):
    model.build((12, 12, 3))
    image = rng.random((192, 156, 3), np.float32)
    monkeypatch.setattr(tiled_model, "TILE", 8)
    np.testing.assert_allclose(model.predict(image), model(image), atol=1e-6)


def test_predict_takes_arrays_pil_images_and_files(tmp_path):
    model, pixels = small.model().build((8, 8, 3)), small.pictures(1, 9, 11)[0]
    Image.fromarray(pixels).save(tmp_path / "a.png")
    expected = model.predict(pixels.astype(np.float32) / 255)
    for image in pixels, Image.fromarray(pixels), tmp_path / "a.png":
        np.testing.assert_array_equal(model.predict(image), expected)


def shared_layer():
    layer = nk.Conv(3, 3)
    nk.Sequential(layer, layer).build((8, 8, 3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.Conv(0, 3), "Conv: out_channels must be at least 1, but got 0"),
        (lambda: nk.Conv(8, 3.0), "kernel must be a whole number"),
        (lambda: nk.Conv(8), "missing a required argument: 'kernel'"),
        (lambda: nk.Conv(8, 3, strides=2), "no argument 'strides'. Did you mean 'stride'"),
        (lambda: nk.Conv(8, 3, padding="full"), "'same' or a number"),
        (lambda: nk.Encoder(32, 8), r"hidden must be a list such as \[32, 64\]"),
        (lambda: nk.Sequential(nk.ReLU), "class ReLU: call it"),
        (lambda: nk.Sequential(), "at least one layer"),
        (lambda: nk.Conv(8, 7, padding=0).build((4, 4, 3)), "at least 7×7 pixels, but gets 4×4"),
        (lambda: nk.Conv(8, 3).build((4, 4)), "takes images shaped"),
        (lambda: nk.PixelShuffle(2).build((4, 4, 3)), "multiple of 4 channels"),
        (lambda: nk.Conv(8, 3).build((4, 4, 3))(np.zeros((4, 4, 1))), "built for 3 input channels"),
        (lambda: small.model().predict(np.zeros((8, 8, 3))), r"use run\.model"),
        (lambda: small.model().state_dict(), r"use run\.model"),
        (shared_layer, "in the model twice"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()


@pytest.mark.parametrize("shape", [(30, 44, 2), (7, 9, 2), (620, 41, 2)])
def test_cycle_spinning_is_the_mean_over_shifts_with_the_inputs_local_mean(rng, shape):
    from scipy.ndimage import gaussian_filter

    inner = nk.Sequential(nk.Conv(8, 3, stride=2), nk.Tanh(), nk.PixelShuffle(2))
    model = nk.CycleSpinning(inner, keep_brightness=True).build((8, 8, 2))
    image = rng.random(shape, np.float32)
    x = np.pad(image, [(0, side % 2) for side in shape], "symmetric")
    mean = sum(
        model.model(np.pad(x, [(i, i), (j, j), (0, 0)], "reflect"))[
            i : i + len(x), j : j + x.shape[1]
        ]
        / 4
        for i in (0, 1)
        for j in (0, 1)
    )
    sums = (
        gaussian_filter(values, 8, mode="constant", radius=20, axes=(0, 1))
        for values in ((x - mean).clip(-1, 1), np.ones_like(x))
    )
    expected = (mean + np.divide(*sums))[: shape[0], : shape[1]]
    np.testing.assert_allclose(model.predict(image), expected, atol=2e-5)

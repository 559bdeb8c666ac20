"""Layers take their rank from their input, and their fields have an entry for each axis."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import nbkit as nk
from nbkit.nn.tracing import receptive_field


def chain():
    return nk.Sequential(
        nk.Conv(4, 3, stride=2, padding_mode="reflect"),
        nk.MaxPool(2),
        nk.ConvTranspose(2, 4, 2, 1),
        nk.Upsample(2),
        nk.AvgPool(2),
        nk.Upsample(2, "bilinear"),
    )


def torch_chain(rank):
    def of_rank(name):
        return getattr(nn, f"{name}{rank}d")

    return nn.Sequential(
        of_rank("Conv")(3, 4, 3, 2, 1, padding_mode="reflect"),
        of_rank("MaxPool")(2),
        of_rank("ConvTranspose")(4, 2, 4, 2, 1),
        nn.Upsample(scale_factor=2),
        of_rank("AvgPool")(2),
        nn.Upsample(scale_factor=2, mode={1: "linear", 3: "trilinear"}[rank]),
    )


def test_layers_of_volumes_are_exported_as_pytorchs(tmp_path):
    rank = 3
    model, twin = chain().build((*[8] * rank, 3)), torch_chain(rank)
    twin.load_state_dict({key: torch.tensor(value) for key, value in model.state_dict().items()})
    x = np.random.default_rng(0).random((2, 3, *(12, 8, 16)[:rank]), np.float32)
    model.to_onnx(path := tmp_path / "model.onnx")
    (from_onnx,) = onnxruntime.InferenceSession(path).run(None, {"input": x})
    with torch.no_grad():
        for exported in from_onnx, model.to_torch()(torch.tensor(x)):
            np.testing.assert_allclose(exported, twin(torch.tensor(x)), atol=1e-5)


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


@pytest.mark.parametrize("shape", [(8, 3), (4, 8, 8, 8, 3)])
@pytest.mark.parametrize("layer", [*chain(), nk.PixelShuffle(1), nk.UNet([2], 1)], ids=repr)
def test_other_ranks_are_refused(layer, shape):
    with pytest.raises(ValueError, match="takes images"):
        layer.build(shape)

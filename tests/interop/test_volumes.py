"""Modules and models of volumes: converted, exported, and trained as they are."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as TF

import nbkit as nk
from tests.interop.test_export import assert_like_predict, random_images
from tests.interop.test_from_torch import After, output_of
from tests.support.torch_modules import seeded

slow = pytest.mark.slow


def after_a_convolution(then):
    module = After(then)
    module.conv = nn.Conv3d(1, 4, 3, padding=1)
    return module


def attending(x):
    tokens = x.flatten(2).transpose(1, 2)
    return TF.scaled_dot_product_attention(tokens, tokens, tokens).transpose(1, 2).reshape(x.shape)


LAYERS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv3d(4, 6, (3, 1, 2), (1, 2, 1), (1, 0, 1), groups=2, padding_mode="replicate"),
        nn.BatchNorm3d(6),
        nn.ConvTranspose3d(6, 2, 3, (2, 1, 2), 1, (1, 0, 0)),
    ),
    "norms": lambda: nn.Sequential(nn.InstanceNorm3d(4), nn.PReLU(), nn.GroupNorm(2, 4)),
    "MaxPool": lambda: nn.MaxPool3d(3, (1, 2, 2), 1, ceil_mode=True),
    "AvgPool": lambda: nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "AdaptiveAvgPool": lambda: nn.AdaptiveAvgPool3d((2, 3, 5)),
    "classifier": lambda: nn.Sequential(nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(4, 5)),
    "nearest": lambda: nn.Upsample(scale_factor=(1, 2, 3)),
    "trilinear": lambda: nn.Upsample(scale_factor=(1.5, 2, 2), mode="trilinear"),
    "to a size": lambda: (
        lambda x: TF.interpolate(TF.max_pool3d(x, 2), x.shape[2:], None, "trilinear", True)
    ),
    "a constant": lambda: lambda x: x * torch.tensor([1.0, 2, 3, 4]).view(4, 1, 1, 1),
    "rows of voxels": lambda: lambda x: x.movedim(1, -1).reshape(-1, 4).softmax(1).view(x.shape),
    "attention": lambda: attending,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (i > 0)) for i, name in enumerate(LAYERS)]
)
def test_an_operation_is_converted_for_any_size(name):
    module = seeded(lambda: after_a_convolution(LAYERS[name]()))
    model = nk.from_torch(module, (4, 6, 8, 1))  # This compares the gradients too.
    for batch in random_images((1, 4, 6, 8, 1), (3, 7, 11, 5, 1)):
        expected = output_of(module.eval(), batch)
        np.testing.assert_allclose(model(batch), expected, rtol=1e-4, atol=2e-5)


class FlatUNet(nn.Module):
    """Takes any depth, but only even heights and widths."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv3d(1, 3, 3, padding=1), nn.Conv3d(6, 1, 1)
        self.up = nn.ConvTranspose3d(3, 3, (1, 2, 2), (1, 2, 2))

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(torch.cat([x, self.up(TF.max_pool3d(x, (1, 2, 2)))], 1))


def test_a_module_trains_predicts_and_exports_alike_converted_or_not(tmp_path):
    module, (x,) = seeded(FlatUNet), random_images((4, 3, 8, 8, 1))
    model = nk.from_torch(module, (3, 8, 8, 1))
    with pytest.raises(ValueError, match=r"multiples of \[1, 2, 2\]"):
        model(np.zeros((3, 7, 8, 1)))
    data = nk.Arrays(x, 1 * (x[..., 0] > 0.5), batch_size=2)
    runs = [nk.Run(each, data, nk.SGD(0.1), loss="bce") for each in (model, module)]
    for run in runs:
        run.fit(steps=5)
    np.testing.assert_allclose(*(run.history["loss"] for run in runs), rtol=1e-4)
    volumes = random_images((4, 9, 13, 1), (1, 6, 5, 1))
    for volume in volumes:
        np.testing.assert_allclose(*(run.predict(volume) for run in runs), atol=1e-5)
    assert_like_predict(runs[0].model, tmp_path, volumes)
    sides = onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [side.dim_param for side in sides] == ["batch", "", "depth", "height", "width"]
    with pytest.raises(AssertionError, match=r"batches of \(any, 1, any, any, any\)"):
        runs[0].to_torch()(torch.zeros(1, 1, 8, 8))


@slow
def test_a_branch_on_the_depth_limits_it():
    module = after_a_convolution(lambda x: x.sin() if x.shape[2] > 40 else x)
    with pytest.raises(ValueError, match="depth above 40"):
        nk.from_torch(module, (4, 4, 4, 1))(np.zeros((41, 4, 4, 1)))


def test_large_volumes_are_recorded_without_their_values():
    largest = []

    def noting(x):
        largest.append(0 if x.is_meta else x[:, 0].numel())
        return TF.max_pool3d(x, 4)

    nk.from_torch(after_a_convolution(noting), (8, 8, 8, 1))
    assert max(largest) <= 4 * 16**3


def test_a_volume_is_scaled_as_a_whole_without_its_blank_slices(tmp_path):
    (stack,) = random_images((6, 16, 16, 1))
    stack = stack * np.linspace(0.2, 1, 6, dtype="f")[:, None, None, None]
    np.save(tmp_path / "stack.npy", stack[..., 0])
    np.save(tmp_path / "mask.npy", np.uint8(255) * (stack[..., 0] > 0.3))
    images, masks = (
        nk.get_images(tmp_path / f"{n}.npy", mode="L", axes="ZYX") for n in ("stack", "mask")
    )
    crops = nk.Crops(images, (4, 8, 8), 2, targets=masks, normalize="per-image")
    model = nk.Run(nk.UNet([2, 2], 1), crops, nk.Adam(), loss="bce").model
    padded = np.pad(3 * stack[:, :13], [(2, 1), (0, 0), (0, 0), (0, 0)])
    assert_like_predict(model, tmp_path, [stack, padded, stack[:1], stack.repeat(7, 0)[5:]])
    batch = torch.tensor(np.stack([padded, np.roll(stack[:, :13], 1).repeat(2, 0)[:9]]))
    second = model.to_torch()(batch.movedim(-1, 1))[1].detach().movedim(0, -1)
    np.testing.assert_allclose(second, model.predict(batch[1].numpy()), atol=1e-5)

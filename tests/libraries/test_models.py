"""Models, losses and transforms that other people wrote. `make test-full` installs them."""

import copy

import monai
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms

import nbkit as nk
from nbkit.run import view_of
from tests.interop.test_export import assert_like_predict, random_images
from tests.support import small, viewer
from tests.support.torch_modules import seeded


def masks(*shape):
    x = seeded(lambda: torch.rand(4, *shape))
    return x, (x[:, :1] > 0.5).float()


def labels(side):
    return seeded(lambda: torch.rand(4, 3, side, side)), torch.arange(4)


def monai_unet(dimensions):
    return monai.networks.nets.UNet(dimensions, 1, 1, (8, 16, 32), (2, 2), num_res_units=2)


def classifier(name, **options):
    return lambda: (
        timm.create_model(name, num_classes=4, **options),
        labels(64),
        nn.CrossEntropyLoss(),
    )


CASES = {
    "MONAI U-Net": lambda: (monai_unet(2), masks(1, 32, 32), monai.losses.DiceLoss(sigmoid=True)),
    "MONAI U-Net in 3-D": lambda: (
        monai_unet(3),
        masks(1, 8, 16, 16),
        monai.losses.DiceCELoss(sigmoid=True),
    ),
    "MONAI U-Net for unequal voxels": lambda: (
        monai.networks.nets.UNet(3, 1, 1, (8, 16, 32), ((1, 2, 2), 2), norm="batch"),
        masks(1, 6, 16, 16),
        nn.BCEWithLogitsLoss(),
    ),
    "MONAI BasicUNet in 3-D": lambda: (
        monai.networks.nets.BasicUNet(3, 1, 1, (4, 4, 4, 4, 8, 4)),
        masks(1, 16, 32, 32),
        nn.BCEWithLogitsLoss(),
    ),
    "MONAI SegResNet": lambda: (
        monai.networks.nets.SegResNet(3, 8, 1, 1, blocks_down=(1, 1, 1), blocks_up=(1, 1)),
        masks(1, 8, 16, 16),
        nn.BCEWithLogitsLoss(),
    ),
    "MONAI BasicUNet": lambda: (
        monai.networks.nets.BasicUNet(2, 1, 1, (8, 8, 8, 8, 16, 8)),
        masks(1, 32, 32),
        nn.BCEWithLogitsLoss(),
    ),
    "smp U-Net": lambda: (
        smp.Unet("resnet18", encoder_weights=None),
        masks(3, 64, 64),
        smp.losses.DiceLoss("binary"),
    ),
    "smp DeepLabV3+": lambda: (
        smp.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, decoder_aspp_dropout=0.0),
        masks(3, 64, 64),
        nn.BCEWithLogitsLoss(),
    ),
    "timm ResNet": classifier("resnet18"),
    "timm EfficientNet": classifier("efficientnet_b0"),
    "timm ConvNeXt": classifier("convnext_atto"),
    "timm ViT": classifier("vit_tiny_patch16_224", img_size=64, depth=2),
}


@pytest.mark.parametrize("name", CASES)
def test_twenty_steps_match_a_plain_loop(name, tmp_path):
    module, samples, loss = seeded(CASES[name])
    run = nk.Run(module, TensorDataset(*samples), nk.SGD(1e-3, 0.9), loss=loss, batch_size=4)
    run.fit(steps=20)
    plain, data = copy.deepcopy(module), view_of(run).recipe.data
    optimizer, losses = torch.optim.SGD(plain.parameters(), 1e-3, 0.9), []
    for step in range(20):
        x, y = (
            torch.tensor(side).movedim(-1, 1).contiguous() for side in data.batch_arrays(step, 0)
        )
        optimizer.zero_grad()
        (value := loss(plain(x), y[:, 0].long() if y.ndim == 2 else y)).backward()
        optimizer.step()
        losses.append(value.item())
    np.testing.assert_allclose(run.history["loss"][:3], losses[:3], rtol=1e-3)
    np.testing.assert_allclose(run.history["loss"], losses, atol=0.05 * losses[0])
    run.save(tmp_path / "run.nbkit")
    fresh = CASES[name]()[0]
    loaded = nk.Run.load(tmp_path / "run.nbkit", TensorDataset(*samples), model=fresh, loss=loss)
    small.assert_same_run(loaded.replay(), run)
    dashboard = nk.Dashboard(run)
    for panel in dashboard.reconstructions, dashboard.layers, dashboard.loader:
        assert viewer.pixels(panel).std() > 0
    dashboard.close()


@pytest.mark.parametrize("name", CASES)
def test_they_are_converted_trained_and_exported(name, tmp_path):
    module, (x, y), _ = seeded(CASES[name])
    shape = x[0].movedim(0, -1).shape
    model = nk.from_torch(module, shape)
    assert model.state_dict().keys() == module.state_dict().keys()
    loss = "bce" if y.ndim > 1 else "cross_entropy"
    runs = [
        nk.Run(m, TensorDataset(x, y), nk.SGD(1e-3), loss=loss, batch_size=4)
        for m in (model, module)
    ]
    for run in runs:
        run.fit(steps=3)
    np.testing.assert_allclose(*(run.history["loss"] for run in runs), rtol=2e-2)
    if "ViT" in name:
        assert [row.operation for row in runs[0].profile().rows].count("Attention") == 2
    other = (96, 160, shape[-1]) if len(shape) == 3 else (32, 48, 16, 1)
    images = random_images(shape, *[other] * ("ViT" not in name))
    for image in images:
        np.testing.assert_allclose(*(run.predict(image) for run in runs), atol=5e-3)
    assert_like_predict(runs[0].model, tmp_path, images)


class Transformed(Dataset):
    def __init__(self, transform):
        self.transform, self.image = transform, seeded(lambda: torch.rand(3, 20, 20))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(self.image)


@pytest.mark.parametrize(
    "transform",
    [
        transforms.Compose([transforms.RandomResizedCrop(8), transforms.ColorJitter(0.5, 0.5)]),
        monai.transforms.Compose(
            [monai.transforms.RandSpatialCrop((8, 8)), monai.transforms.RandGaussianNoise(1)]
        ),
        monai.transforms.RandSpatialCrop((8, 8)),
    ],
    ids=["torchvision", "MONAI", "MONAI alone"],
)
def test_their_random_transforms_vary_and_replay(transform):
    run = nk.Run(small.model(), Transformed(transform), nk.SGD(1e-9), batch_size=4)
    run.fit(steps=8)
    assert len(set(run.history["loss"].round(5))) == 8
    small.assert_same_run(run.replay(), run)

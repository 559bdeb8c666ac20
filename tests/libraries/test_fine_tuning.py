"""The preset "classify" with the classifiers of model libraries. One is fetched from its hub."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision import transforms

import nbkit as nk
from nbkit.run import view_of
from tests.support import classes
from tests.support.torch_modules import seeded


def test_a_pretrained_resnet_frozen_and_then_unfrozen_is_a_plain_loop(tmp_path):
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    folder = classes.write(tmp_path, shape=(50, 70))
    run = nk.preset("classify", folder, model=resnet, size=64, batch_size=8, steps=20)
    run.freeze("default")
    run.step(10)
    run.unfreeze("default")
    run.fit()

    plain, data = copy.deepcopy(resnet), view_of(run).recipe.data
    backbone = [p for name, p in plain.named_parameters() if not name.startswith("fc.")]
    plain.reset_classifier(3)
    for parameter in plain.fc.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam([{"params": backbone}, {"params": plain.fc.parameters()}])
    losses = []
    for step in range(20):
        plain.train(step >= 10).requires_grad_(step >= 10).fc.requires_grad_()
        share = step and (21 - step) / 20  # One step of warm-up, and then a falling line.
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = (
            1e-4 * share,
            1e-3 * share,
        )
        x, y = map(torch.tensor, data.batch(step))
        optimizer.zero_grad()
        logits = plain(x.permute(0, 3, 1, 2).contiguous())
        (loss := torch.nn.functional.cross_entropy(logits, y[:, 0].long())).backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(run.history["loss"], losses, rtol=1e-4)
    trained, start = run.model.state_dict(), resnet.state_dict()
    for key, expected in plain.state_dict().items():
        moved = (expected - (0 if key.startswith("fc.") else start[key])).float().norm()
        apart = (trained[key] - expected).float().norm()
        assert apart <= 0.01 * moved, key

    prepare = [transforms.Resize((64, 64)), transforms.ToTensor()]
    prepare += [transforms.Normalize(*map(resnet.pretrained_cfg.get, ("mean", "std")))]
    x = transforms.Compose(prepare)(Image.open(folder / "down/0.png"))[None]
    expected = plain.eval()(x).softmax(1)[0].detach()
    np.testing.assert_allclose(run.predict(folder / "down/0.png"), expected, atol=1e-4)


def hugging_face():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=48, intermediate_size=8, **sizes)
    return transformers.ViTForImageClassification(config)


def timms(name, **options):
    return lambda: timm.create_model(name, **options)


MODELS = {
    "timm, with no head": (timms("resnet10t", num_classes=0), 176, "fc"),
    "timm, of one size": (timms("vit_tiny_patch16_224", img_size=32, depth=1), 32, "head"),
    "timm, with two heads": (timms("deit_tiny_distilled_patch16_224", depth=1), 224, None),
    "timm, for grey": (timms("convnext_atto", in_chans=1), 224, "head.fc"),
    "torchvision": (torchvision.models.mobilenet_v3_small, 40, "classifier.3"),
    "Transformers": (hugging_face, 48, "classifier"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_size_and_the_head_are_found(name, tmp_path):
    make, side, head = MODELS[name]
    folder = classes.write(tmp_path / "set", dict.fromkeys("abc", 3), shape=(40, 40))
    run = nk.preset("classify", folder, model=seeded(make), batch_size=2, steps=2)
    assert view_of(run).recipe.data.size == (side, side)
    assert list(run.optimizers) == ["default", *[head] * bool(head)]
    run.fit()
    run.save(tmp_path / "run.nbkit")
    loaded = nk.Run.load(tmp_path / "run.nbkit", model=make())
    found = [each.predict(folder / "a/0.png") for each in (run, loaded)]
    assert found[0].shape == (3,)
    np.testing.assert_array_equal(*found)

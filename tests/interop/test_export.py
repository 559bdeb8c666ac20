"""Exported models against `predict`, in PyTorch and in ONNX Runtime."""

import copy
import io
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import nbkit as nk
import nbkit.functional as F
from tests.functional import cases
from tests.nn.test_layers import CASES
from tests.support import modules, small


def exports(model, folder):
    """Both exports, as functions of one sample with its channels last."""
    model.to_onnx(path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    session, module = onnxruntime.InferenceSession(path), model.to_torch()
    calls = [
        lambda x: session.run(None, {"input": x})[0],
        lambda x: module(torch.tensor(x)).detach(),
    ]

    def one(call):
        def predict(*samples):
            batch = np.ascontiguousarray(np.moveaxis(np.array(samples, np.float32), -1, 1))
            output = np.asarray(call(batch))
            return (np.moveaxis(output, 1, -1) if output.ndim > 1 else output)[0]

        return predict

    return list(map(one, calls))


def assert_like_predict(model, folder, images):
    for exported in exports(model, folder):
        for image in images:
            expected = model.predict(image)
            tolerance = 1e-4 * max(np.ptp(expected), 1e-2)
            for batch in [image], [image, image * 0]:
                assert exported(*batch).shape == expected.shape
                np.testing.assert_allclose(exported(*batch), expected, atol=tolerance)


def random_images(*shapes):
    rng = np.random.default_rng(0)
    return [rng.random(shape, np.float32) for shape in shapes]


def takes(model, image):
    try:
        return model.predict(image) is not None
    except ValueError:
        return False


@pytest.mark.parametrize(("layer", "shape"), CASES, ids=lambda value: repr(value)[:40])
def test_every_layer_is_exported_for_every_size_that_it_takes(layer, shape, tmp_path):
    model, rng = copy.deepcopy(layer).build(shape), np.random.default_rng(1)
    state = model.state_dict()
    model.load_state_dict({k: v + rng.random(v.shape) / 4 for k, v in state.items()})
    larger, other = np.add(shape, (3, 21, 6, 0)[-len(shape) :]), (1, 32, 17)[1 - len(shape) :]
    others = [larger, (*other, shape[-1])] if shape[2:] else []
    images = [image for image in random_images(shape, *others) if takes(model, image)]
    assert_like_predict(model, tmp_path, images)
    assert model.to_torch().state_dict().keys() == state.keys()


class Expression(nk.Module):
    """One of the functions' cases. Its first argument is a sample, and the others are weights."""

    def __init__(self, name):
        super().__init__()
        self.case, (_, self.shape, *others) = name, cases.CASES[name]
        self.others = list(map(nk.Parameter, cases.arguments(others, np.random.default_rng(0))))

    def forward(self, x):
        result = cases.CASES[self.case][0](F, F.reshape(F.mean(x, 0), self.shape), *self.others)
        return F.reshape(result, 1, -1) + 0 * x[:, :1]


@pytest.mark.parametrize("name", cases.CASES)
def test_every_function_is_exported(name, tmp_path):
    model = Expression(name)
    x = np.random.default_rng(1).standard_normal(np.prod(model.shape)).astype(np.float32)
    expected = model.build(x.shape)(x)
    for exported in exports(model, tmp_path):
        np.testing.assert_allclose(exported(x), expected, rtol=1e-4, atol=1e-4)


class Function(nk.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, nk.Conv(4, 3)

    def forward(self, x):
        return self.function(self.conv(x))


def attention(x):
    flat = F.reshape(x, x.shape[0], -1, 4)
    return F.reshape(F.softmax(flat @ flat.transpose(1, 2)) @ flat, x.shape)


def pyramid(x):
    coarse = F.max_pool2d(x, 3, 2, 1)
    return sum(F.interpolate(coarse, x.shape[1:3], mode=mode) for mode in ("nearest", "bilinear"))


SIZED = {
    "attention": attention,
    "a classifier": lambda x: F.mean(F.max_pool2d(x, 3, 2), (1, 2)),
    "a gate": lambda x: x * F.sigmoid(F.mean(x, (1, 2), True)),
    "the size as a number": lambda x: F.sum(x, 1, True) / x.shape[1] + x * x.shape[2],
    "a flip": lambda x: x[:, ::-1] - x[:, :, ::-1],
    "differences": lambda x: x[:, 1:, :-2] - x[:, :-1, 2:],
    "every other pixel": lambda x: x[:, ::2, 1::2],
    "to another's size": pyramid,
    "by a fraction": lambda x: F.interpolate(x, scale_factor=1.5),
    "to one size": lambda x: F.interpolate(x, (5, 7), mode="bilinear", align_corners=True),
    "the brightest row": lambda x: F.argmax(x, 1, True) + x,
    **{
        mode: lambda x, mode=mode: F.pad(x, (3, 1, 0, 2), mode, 0.5 * (mode == "constant"))
        for mode in ("constant", "reflect", "replicate", "circular")
    },
}


@pytest.mark.parametrize("name", SIZED)
def test_a_forward_that_uses_the_size_stays_free(name, tmp_path):
    model = Function(SIZED[name]).build((8, 8, 3))
    assert_like_predict(model, tmp_path, random_images((8, 8, 3), (13, 22, 3), (31, 9, 3)))


@pytest.mark.parametrize(
    "function",
    [lambda x: x / x.shape[1] ** 0.5, lambda x: F.tanh(x) if x.shape[1] > 500 else x],
    ids=["a root", "a branch"],
)
def test_one_that_no_formula_describes_is_exported_for_its_own_size(function, tmp_path):
    model = Function(function).build((8, 8, 3))
    with pytest.warns(UserWarning, match="takes only images of 8×8 pixels"):
        both = exports(model, tmp_path)
    own, other = random_images((8, 8, 3), (9, 8, 3))
    for exported in both:
        np.testing.assert_allclose(exported(own), model.predict(own), atol=1e-5)
        with pytest.raises(Exception, match=r"invalid dimensions|takes batches of"):
            exported(other)


@pytest.mark.parametrize("name", sorted(modules.RECIPES.keys() - {"across samples"}))
def test_trained_modules_are_exported(name, tmp_path):
    run = modules.run(name, small.crops())
    run.fit(steps=5)
    assert_like_predict(run.model, tmp_path, random_images((8, 8, 3), (21, 30, 3), (1, 3, 3)))


@pytest.mark.parametrize("normalize", ["percentile", (100, 4000)])
def test_a_normalisation_of_16_bits_is_included(normalize, tmp_path):
    counts = [(p * [4.0, 9, 15] + 100).astype(np.uint16) for p in small.pictures(3, 37, 41)]
    images = nk.get_images(counts)
    run = nk.Run(small.model(), nk.Crops(images, 8, 4, normalize=normalize), nk.Adam())
    run.fit(steps=20)
    for exported in exports(run.model, tmp_path):
        expected = run.predict(counts[0])
        np.testing.assert_allclose(exported(images[0]), expected, atol=1e-4 * np.ptp(expected))
    (entry,) = onnx.load(tmp_path / "model.onnx").metadata_props
    assert entry.value == '{"version": 1, "inputs": 65535, "targets": 65535}'
    with pytest.raises(AssertionError, match="takes floats"):
        run.model.to_torch()(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))


@pytest.mark.parametrize(("loss", "outputs"), [("bce", 1), ("cross_entropy", 3)])
def test_logits_become_probabilities(loss, outputs, tmp_path):
    x = np.array(small.pictures(4, 8, 8))
    run = nk.Run(
        nk.UNet([4, 4], outputs),
        nk.Arrays(x, 1 * (x[..., 0] > 99), batch_size=2),
        nk.Adam(),
        loss=loss,
    )
    assert_like_predict(run.model, tmp_path, random_images((11, 14, 3)))


@pytest.mark.filterwarnings("ignore:The TorchScript type system", "ignore:.torch.jit")
def test_the_module_needs_no_nbkit_and_can_be_scripted_and_trained(tmp_path):
    model = nk.UNet([4, 6], 2, batch_norm=True).build((8, 8, 3))
    module, x = model.to_torch(), torch.rand(2, 3, 11, 14)
    torch.save((module, x, module(x)), tmp_path / "saved.pt")
    program = (
        "import sys, torch; module, x, y = torch.load('saved.pt', weights_only=False)\n"
        "assert torch.equal(module(x), y) and 'nbkit' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), module(x))
    module(x).square().mean().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
    model.load_state_dict(module.state_dict())


def test_a_chain_of_convolutions_moves_no_activations(tmp_path):
    nk.UNet([4, 6], 2, batch_norm=True).build((8, 8, 3)).to_onnx(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    moving = {"input"}
    for node in graph.node:
        if node.op_type != "Shape" and moving & set(node.input):
            assert node.op_type != "Transpose"
            moving |= set(node.output)


def test_array_code_is_named(tmp_path):
    class Double(nk.Layer):
        def forward(self, x):
            return 2 * x

    model = nk.Sequential(nk.Conv(2, 1), Double()).build((4, 4, 1))
    with pytest.raises(TypeError, match="layer at 1 is array code"):
        model.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install '.\[onnx\]'"):
        nk.Dense(1).build((2,)).to_onnx("model.onnx")


def test_sizes_stay_free_where_a_model_takes_only_multiples_and_cannot_be_tiled(tmp_path):
    class Aligned(nk.Module):
        def __init__(self):
            super().__init__()
            self.down = nk.Conv(3, 4, stride=4, padding=0)

        def forward(self, x):
            up = F.interpolate(self.down(x), scale_factor=4, mode="bilinear", align_corners=True)
            return F.reshape(up, x.shape)

    model = Aligned().build((8, 8, 3))
    assert_like_predict(model, tmp_path, random_images((8, 8, 3), (12, 20, 3)))

"""What a module is made of, what it gives, and what its mistakes are told."""

import math

import numpy as np
import pytest
import torch

import nbkit as nk
import nbkit.functional as F
from nbkit.backend import get_device
from nbkit.inference import predictor
from nbkit.inference.tiles import tiled_model
from tests.nn.test_own_code import Gain, Squares
from tests.support import modules, small
from tests.support.harness import Bench


class Lambda(nk.Module):
    """A convolution, and then a function of the module and its result."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nk.Conv(3, 3), function

    def forward(self, x):
        return self.function(self, self.conv(x))


def test_children_have_pytorchs_names():
    class Theirs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(3))
            self.blocks = torch.nn.ModuleList([torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)])
            self.heads = torch.nn.ModuleDict({"a": torch.nn.Sequential(torch.nn.Linear(3, 2))})

    class Ours(nk.Module):
        def __init__(self):
            super().__init__()
            self.gain = nk.Parameter(torch.ones(3))
            self.blocks = [nk.Dense(3), nk.BatchNorm()]
            self.heads = {"a": nk.Sequential(nk.Dense(2))}

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.heads["a"](x * self.gain)

    shapes = {key: value.shape for key, value in Ours().build((3,)).state_dict().items()}
    assert shapes == {key: tuple(value.shape) for key, value in Theirs().state_dict().items()}


def test_a_module_goes_wherever_a_layer_goes(rng):
    model = nk.Autoencoder(nk.Residual(modules.Tied()), nk.Parallel(modules.VAE(), nk.Identity()))
    x = rng.random((2, 8, 8, 3), np.float32)
    code = x + model.build((8, 8, 3)).encoder[0](x)
    np.testing.assert_allclose(model(x), np.concatenate([model.decoder[0](code), code], -1), 1e-5)


def test_array_code_works_inside_one_and_may_be_called_twice(device, rng):
    class Twice(nk.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            y = self.inner(x - self.inner(x))
            return y * Squares()(y, 0 * x)

    class Traced(nk.Module):
        def __init__(self):
            super().__init__()
            self.gain = nk.Parameter(np.full(3, 0.7))

        def forward(self, x):
            return F.tanh(self.gain * x)

    bench, (x, dy) = Bench(device), rng.standard_normal((2, 2, 4, 5, 3))
    ours, expected = (
        bench.both_ways(Twice(inner).build((4, 5, 3)), x, dy) for inner in (Gain(0.7), Traced())
    )
    for a, b in zip(
        [*ours[:2], *ours[2].values()], [*expected[:2], *expected[2].values()], strict=True
    ):
        bench.close(a, b)


def test_activations_show_each_call_and_what_is_watched(rng):
    def function(self, x):
        self.watch("peak", F.amax(x, (1, 2)))
        return self.conv(x)

    model, x = Lambda(function).build((5, 5, 3)), rng.random((2, 5, 5, 3))
    found = model.activations(x)
    np.testing.assert_array_equal(found["peak"], found["conv"].max((1, 2)))
    np.testing.assert_array_equal(found["conv (2)"], model(x))


def test_several_outputs_come_as_a_tuple_and_the_first_is_predicted(rng):
    model, x = modules.TwoDecoders().build((8, 8, 3)), rng.random((8, 8, 3), np.float32)
    colour, grey = model(x)
    assert grey.shape == (8, 8, 1)
    np.testing.assert_array_equal(model.predict(x), colour)


TILED = {
    "a VAE": modules.VAE,
    "a code book": modules.Quantized,
    "tied weights": modules.Tied,
    "a U-Net": lambda: nk.UNet([2, 3, 4], 1),
    "shifts": lambda: Lambda(lambda _, x: F.pad(x, (5, 0, 0, 3), "reflect")[:, 3:, :-5] * x),
    "resampling": lambda: Lambda(
        lambda _, x: x + F.interpolate(F.avg_pool2d(x, 4), scale_factor=4, mode="bilinear")
    ),
    "channels": lambda: nk.Sequential(Lambda(lambda _, x: F.softmax(x)), nk.LayerNorm()),
}
WHOLE = {
    "a mean over pixels": lambda: Lambda(lambda _, x: x - F.mean(x, (1, 2), True)),
    "GroupNorm": lambda: nk.GroupNorm(1),
    "the size as a number": lambda: Lambda(lambda _, x: x * math.log(x.shape[1])),
    "coordinates": lambda: Lambda(lambda _, x: x + np.arange(x.shape[2])[:, None] / 99),
    "wrapping": lambda: nk.Conv(3, 3, padding_mode="circular"),
    "a mirror image": lambda: Lambda(lambda _, x: x + x[:, ::-1]),
    "a roll": lambda: Lambda(lambda _, x: F.cat([x[:, 1:], x[:, :1]], 1)),
    "one pixel for all": lambda: Lambda(lambda _, x: x - x[:, :1, :1]),
    "a branch on the size": lambda: Lambda(lambda _, x: F.tanh(x) if x.shape[1] > 150 else x),
}


@pytest.mark.parametrize("name", TILED | WHOLE)
def test_predict_tiles_just_where_that_changes_nothing(monkeypatch, rng, name):
    model = (TILED | WHOLE)[name]().build((16, 16, 3))
    image, shapes = rng.random((256, 240, 3), np.float32), []
    expected, forward = model(image), predictor.GraphPredictor.forward
    monkeypatch.setattr(tiled_model, "TILE", 32)
    monkeypatch.setattr(
        predictor.GraphPredictor,
        "forward",
        lambda self, x: shapes.append(x.shape) or forward(self, x),
    )
    Bench(get_device("cpu")).close(model.predict(image), expected)
    assert (len(shapes) > 1) == (name in TILED)


MISTAKES = [
    (lambda _, x: x + x[:, 1:], r"\(2, 8, 8, 3\) and \(2, 7, 8, 3\) do not broadcast"),
    (lambda _, x: F.cat([x, x[:, 1:]]), r"\(2, 8, 8, 3\), \(2, 7, 8, 3\)"),
    (lambda _, x: x @ np.ones((4, 2)), r"\(2, 8, 8, 3\) and \(4, 2\)"),
    (lambda _, x: x.reshape(4, 192), r"batch's size varies"),
    (lambda self, x: self.conv(x[..., :2]), r"3 channels.*2"),
    (lambda _, x: x if x.mean() > 0 else -x, r"cannot decide an if.*F\.where"),
    (lambda _, x: x[(x > 0) & (x < 1)], r"mask cannot index"),
    (lambda _, x: x[~(x > 0)[:, 0, 0, 0]], r"mask cannot index"),
    (lambda _, x: np.ones(3)[x], r"F\.as_tensor"),
    (lambda _, x: F.square(x), r"x\*\*2"),
    (lambda _, x: np.exp(x), r"NumPy's exp.*F\.exp"),
    (lambda _, x: np.concatenate([x, x]), r"NumPy's concatenate.*F\.cat"),
    (lambda _, x: torch.sigmoid(x), r"PyTorch's sigmoid.*F\.sigmoid"),
    (lambda _, x: x * torch.ones(3), r"NumPy array"),
    (lambda _, x: x * math.exp(x.mean()), r"no Python number"),
    (lambda _, x: x.mean().item(), r"self\.watch"),
    (lambda _, x: x.view(2, -1), r"Use reshape"),
    (lambda _, x: x[x > 0], r"mask.*F\.where"),
    (lambda _, x: F.rellu(x), r"no 'rellu'.*'relu'"),
    (lambda _, x: nk.Conv(3, 1)(x), r"Make it in __init__"),
    (lambda _, x: x * nk.Parameter(1.0), r"Make it in __init__"),
    (lambda self, x: self.add_loss("size", x), r"\(2, 8, 8, 3\).*F\.mean"),
]


@pytest.mark.parametrize(("function", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_an_error_names_the_users_line_and_the_fix(function, message):
    with pytest.raises(Exception, match=f"(?s){message}") as raised:
        Lambda(function).build((8, 8, 3))
    assert f"line {function.__code__.co_firstlineno}: (lambda " in str(raised.value)


def test_a_missing_super_call_is_explained():
    class Forgetful(nk.Module):
        def __init__(self):
            self.conv = nk.Conv(3, 3)

        def forward(self, x):
            return self.conv(x)

    with pytest.raises(TypeError, match=r"Forgetful.__init__ must call super\(\).__init__\(\)"):
        Forgetful()


def test_pytorchs_layers_are_refused():
    model = modules.Tied()
    model.extra = [torch.nn.Conv2d(3, 3, 1)]
    with pytest.raises(TypeError, match=r"Tied\.extra\.0 is PyTorch's Conv2d"):
        model.build((8, 8, 3))


class Careless(nk.Module):
    def __init__(self, fault):
        super().__init__()
        self.conv, self.other, self.gain = nk.Conv(3, 3), nk.Conv(3, 1), nk.Parameter(1.0)
        self.fault = fault

    def forward(self, x):
        x = self.conv(x if self.fault == "idle" else self.other(x))
        x = x + np.random.default_rng().random() * (self.fault == "impure")
        return x * (F.detach(self.gain) if self.fault == "detached" else self.gain)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("idle", "never calls other"),
        ("detached", "gain of Careless gets no gradient.*F.detach"),
        ("impure", "something else each time.*F.randn_like"),
    ],
)
def test_what_would_spoil_training_in_silence_is_a_warning(fault, message):
    nk.Run(Careless(None), small.crops(), nk.Adam()).step()
    with pytest.warns(UserWarning, match=message):
        nk.Run(Careless(fault), small.crops(), nk.Adam()).step()


@pytest.mark.parametrize("name", ["config", "params", "predict"])
def test_a_name_that_a_module_needs_cannot_be_assigned(name):
    with pytest.raises(AttributeError, match=f"uses the name '{name}' itself"):
        setattr(nk.Module(), name, {"width": 3})


def test_a_parameter_compares_with_numbers_and_is_not_frozen_by_an_attribute():
    parameter = nk.Parameter([1, 2])
    assert [(parameter == 1).tolist(), (parameter != 1).tolist()] == [[1, 0], [0, 1]]
    assert parameter not in [nk.Parameter([1, 2])]
    with pytest.raises(AttributeError, match=r"run\.freeze"):
        parameter.requires_grad = False


def test_reading_a_parameters_value_in_forward_is_refused():
    class Normalized(nk.Module):
        def __init__(self):
            super().__init__()
            self.gain = nk.Parameter(np.ones(3))

        def forward(self, x):
            return x * self.gain / np.linalg.norm(self.gain.value)

    with pytest.raises(ValueError, match=r"reads the \.value of gain"):
        nk.Run(Normalized(), small.crops(), nk.Adam())


def test_pooling_over_the_whole_image_is_not_taken_for_a_stride(rng):
    class Context(nk.Module):
        def forward(self, x):
            return x + F.interpolate(F.avg_pool2d(x, x.shape[1:3]), size=x.shape[1:3])

    image = rng.random((11, 13, 3), np.float32)
    predicted = Context().build((8, 8, 3)).predict(image)
    np.testing.assert_allclose(predicted, image + image.mean((0, 1)), atol=1e-6)


def test_a_parameter_without_a_gradient_keeps_its_value_under_weight_decay(device):
    with pytest.warns(UserWarning, match="gain of Careless gets no gradient"):
        run = nk.Run(Careless("detached"), small.crops(), nk.AdamW(0.1, wdecay=1), device=device)
    before = run.model.state_dict()
    run.fit(steps=3)
    after = run.model.state_dict()
    assert [key for key in before if np.array_equal(before[key], after[key])] == ["gain"]

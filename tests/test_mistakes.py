"""Habits from other libraries, and settings that would be ignored, are caught where they occur."""

import numpy as np
import pytest

import nbkit as nk
from tests.support import small


@pytest.mark.parametrize(
    "arguments", [(3, 32, 3), (32, 64, 3, 1, 1), (1, 8, 3), (3, 6, 5), (64, 32, 2, 2)]
)
@pytest.mark.parametrize("kind", [nk.Conv, nk.ConvTranspose])
def test_pytorchs_order_of_arguments_warns(kind, arguments):
    with pytest.warns(UserWarning, match=r"inferred.*\(out_channels, kernel\)"):
        kind(*arguments[:4])


@pytest.mark.parametrize(
    "arguments", [(96, 11, 4), (32, 8, 4), (64, 16, 16), (64, 9, 1), (8, 3, 2)]
)
def test_large_kernels_of_known_models_do_not(arguments):
    assert nk.Conv(*arguments).kernel == arguments[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nk.Dense(784, 10),
        lambda: nk.Dense(in_features=784, out_features=10),
        lambda: nk.Conv(3, 16, kernel=3),
        lambda: nk.Conv(3, 16, kernel_size=3),
        lambda: nk.Conv(3, 16, 3, stride=2),
        lambda: nk.ConvTranspose(16, 3, 4, 2, 1),
    ],
)
def test_a_number_of_inputs_is_refused(make):
    with pytest.raises(TypeError, match="number of inputs is inferred, so leave it out"):
        make()


@pytest.mark.parametrize(("name", "ours"), [("Linear", "Dense"), ("Conv2d", "Conv")])
def test_pytorchs_names_lead_to_ours(name, ours):
    with pytest.raises(AttributeError, match=rf"Use nk\.{ours}\("):
        getattr(nk, name)


def test_channels_first_arrays_are_noticed():
    x = np.zeros((4, 3, 16, 16), np.float32)
    with pytest.warns(UserWarning, match=r"NCHW.*x\.transpose\(0, 2, 3, 1\)"):
        nk.Arrays(x, batch_size=2)
    with pytest.warns(UserWarning, match=r"y\.transpose"):
        nk.Arrays(x.transpose(0, 2, 3, 1), x, batch_size=2)
    with pytest.raises(ValueError, match=r"batch\.transpose\(0, 2, 3, 1\)"):
        small.run().model(x)


def test_nesterov_needs_momentum():
    with pytest.warns(UserWarning, match="nesterov has no effect.*momentum_coef=0.9"):
        nk.SGD(0.1, nesterov=True)
    with pytest.warns(UserWarning, match="nesterov has no effect"):
        small.run(nk.SGD(0.1)).set(nesterov=True)
    assert nk.SGD(0.1, 0.9, nesterov=True).nesterov


@pytest.mark.parametrize("watcher", [nk.early_stopping, nk.reduce_on_plateau])
def test_a_callback_on_a_metric_that_this_run_never_logs_is_refused(watcher):
    def classifier(metric):
        data = nk.Arrays(np.zeros((8, 5), np.float32), np.arange(8) % 2, batch_size=4)
        options = {"loss": "cross_entropy", "validation": data}
        return nk.Run(nk.Dense(2), data, nk.Adam(), callbacks=[watcher(metric=metric)], **options)

    classifier("validation/accuracy")
    with pytest.raises(ValueError, match=r"validation/psnr.*validation/accuracy"):
        classifier("validation/psnr")
    with pytest.raises(ValueError, match=r"validation/accuracy.*validation/psnr"):
        small.run(validation=small.held_out(), callbacks=[watcher(metric="validation/accuracy")])


@pytest.mark.parametrize(
    ("make", "name", "fix"),
    [
        *((small.crops, n, f"new Crops.*{n}=") for n in ("noise", "size", "scale", "normalize")),
        (lambda: nk.Arrays(np.ones((4, 2)), batch_size=2), "transform", "new Arrays"),
        (small.held_out, "mode", "get_images"),
        (nk.Adam, "lr", "Use learning_rate"),
        (lambda: nk.SGD(0.1), "momentum", "Use momentum_coef"),
        (small.run, "learning_rate", r"run\.set\(learning_rate="),
        (small.run, "optimizer", r"run\.swap"),
        (small.run, "epochs", r"run\.start"),
        (lambda: small.run(nk.SGD(0.1)), "momentum", r"run\.set\(momentum_coef="),
        (lambda: small.run().loader, "n_buffers", "set_loader"),
        (small.run, "seed", "new nk.Run"),
    ],
)
def test_an_assignment_with_no_effect_says_what_to_do(make, name, fix):
    with pytest.raises(AttributeError, match=fix):
        setattr(make(), name, 2)


@pytest.mark.parametrize(("name", "value"), [("augment", False), ("batch_size", 2)])
def test_other_assignments_have_their_effect(name, value):
    data = small.crops()
    setattr(data, name, value)
    np.testing.assert_array_equal(data.batch(3), small.crops(**{name: value}).batch(3))

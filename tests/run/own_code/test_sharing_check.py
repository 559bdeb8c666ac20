"""Which PyTorch runs may share their batches between workers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as TF
from torch.utils.checkpoint import checkpoint

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.engine.parallel import batch_norm
from nbkit.run.own_code.sharing_check import check_shareable
from tests.support.torch_modules import seeded

X, Y = np.random.default_rng(0).normal(size=(2, 20, 4)).astype(np.float32)


class Net(nn.Sequential):
    def __init__(self, then=None):
        super().__init__(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4))
        nn.init.zeros_(self[-1].weight)  # This must hide nothing.
        self.register_buffer("level", torch.zeros(()))
        self.then, self.last = then, 0.0

    def forward(self, x):
        y = super().forward(x)
        return self.then(self, y) if self.then else y


def check(then=None, module=None, **options):
    module, data = module or seeded(lambda: Net(then)), nk.Arrays(X, Y, batch_size=8)
    check_shareable(view_of(nk.Run(module, data, nk.Adam(), **options)).recipe)


def step(loss):
    return {"training_step": lambda model, batch: loss(model(batch[0]), batch[1])}


def contrast(output, target):
    return TF.cross_entropy(output @ target.T, torch.arange(len(target)))


def mixup(model, batch):
    other = torch.randperm(len(batch[0]))
    return TF.mse_loss(model(batch[0] + batch[0][other]), batch[1] + batch[1][other])


def following(module, y):
    module.level.lerp_(y.detach().mean(), 0.1)
    return y


def remembering(module, y):
    last, module.last = module.last, y.detach().std()
    return y + last


def stashing(module, y):
    module.last = y.square().mean()
    return y


def first(output, target):
    return TF.mse_loss(output[0], target)


def hooked():
    (module := Net())[0].weight.register_hook(lambda gradient: gradient.clamp(-9, 9))
    return module


def test_means_over_samples_pass_and_random_numbers_are_named():
    check(loss=contrast)
    check(stashing, training_step=lambda m, b: TF.l1_loss(m(b[0]), b[1]) + m.last)
    check(lambda m, y: (y, y.mean(), m[0].bias, None), loss=first)
    with pytest.warns(UserWarning, match="each session draws its own"):
        check(lambda m, y: TF.dropout(y) + torch.randn_like(y), **step(TF.mse_loss))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: check(**step(contrast)), "the loss comes out differently.*A loss= gets the whole"),
        (lambda: check(**step(nn.MSELoss(reduction="sum"))), "the loss comes out"),
        (lambda: check(**step(lambda o, t: (o - t)[t > 0].square().mean())), "the loss comes out"),
        (lambda: check(**step(lambda o, t: {"loss": o.mean(), "top": t.max()})), "the term 'top'"),
        (lambda: check(training_step=mixup), "the loss comes out"),
        (lambda: check(**step(lambda o, t: o.view(8, 4).mean())), "it fails on 5 samples"),
        (lambda: check(lambda m, y: y - y.mean(0)), "output comes out.*Only nn.BatchNorm"),
        (lambda: check(lambda m, y: (y, y.sum()), loss=first), r"output\[1\] comes out"),
        (lambda: check(lambda m, y: (y, y.T), loss=first), r"output\[1\] is neither"),
        (lambda: check(following), "level follows the samples"),
        (lambda: check(remembering), "output comes out"),
        (lambda: check(module=hooked()), "the hook on 0.weight"),
        (lambda: check(lambda m, y: y * np.random.rand()), "from NumPy or random"),
        (
            lambda: check(lambda m, y: checkpoint(TF.dropout, y, use_reentrant=False)),
            "under activation checkpointing",
        ),
    ],
)
def test_what_would_differ_is_refused(mistake, message):
    with pytest.raises(ValueError, match=f"Several sessions cannot share.*{message}"):
        mistake()


@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}])
def test_statistics_pooled_from_uneven_parts_are_batch_norms(options):
    x = (100 + seeded(lambda: torch.randn(7, 3, 5))).requires_grad_()
    plain, shared = nn.BatchNorm1d(3, **options), nn.BatchNorm1d(3, **options)

    def with_the_rest(mean, variance, count):
        rest = torch.var_mean(x[2:], (0, 2), correction=0)[::-1]
        rows = (mean, variance, torch.tensor([count])), (*rest, torch.tensor([25]))
        return batch_norm.pooled(torch.stack(list(map(torch.cat, rows))))

    with batch_norm.normalizing_by(with_the_rest, [shared]):
        found = shared(x[:2])
    expected = plain(x)[:2]
    gradients = (torch.autograd.grad(y.sin().sum(), x) for y in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)
    torch.testing.assert_close(shared.state_dict(), plain.state_dict())
    assert "forward" not in vars(shared)

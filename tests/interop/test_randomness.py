"""PyTorch's random operations under `Seeded`, beside those of a seeded default generator."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as TF

from nbkit.interop.torch.randomness import Seeded
from tests.support.torch_modules import seeded

X = torch.ones(2, 3, 8)
LSTM = seeded(lambda: nn.LSTM(8, 8, 2, dropout=0.5))


@torch.library.custom_op("nbkit_tests::shaken", mutates_args=())
def shaken(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def draws():
    results = (
        *(TF.dropout(X), TF.alpha_dropout(X, training=True), TF.rrelu(-X, training=True)),
        *(TF.scaled_dot_product_attention(X, X, X, dropout_p=0.5), LSTM(X)[0]),
        *(
            torch.randn(5),
            torch.randint(9, (4,)),
            torch.randperm(9),
            torch.rand(3, out=X[0, 0, :3] + 0),
        ),
        *(torch.multinomial(X[0], 3), torch.poisson(X), torch.normal(X, 1), TF.gumbel_softmax(X)),
        torch.distributions.Beta(1.0, 2.0).sample((3,)),
        torch.vmap(TF.dropout, randomness="different")(X),
        shaken(X),
    )
    return torch.cat([result.detach().flatten() for result in results])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_numbers_are_those_of_the_seed_and_the_default_generator_is_untouched(mode):
    before = torch.get_rng_state()
    with mode():
        with Seeded(7):
            found = draws()
        assert torch.equal(torch.get_rng_state(), before)
        assert torch.equal(found, seeded(draws, 7))


def test_it_holds_for_one_thread_and_may_be_nested():
    with ThreadPoolExecutor(1) as other, Seeded(1):
        first = torch.rand(4)
        with Seeded(2):
            inner = torch.rand(4)
        elsewhere = other.submit(seeded, lambda: torch.rand(4), 3).result()
        both = torch.cat([first, torch.rand(4)])
    for found, seed in (both, 1), (inner, 2), (elsewhere, 3):
        assert torch.equal(
            found, torch.rand(len(found), generator=torch.Generator().manual_seed(seed))
        )

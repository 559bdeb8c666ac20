"""A Hugging Face model that computes its own loss from a dict."""

import numpy as np
import pytest
import torch
import transformers

import nbkit as nk
from nbkit.base import random
from tests.support import small
from tests.support.torch_modules import seeded


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, num_labels=3, **sizes)
    return seeded(lambda: transformers.BertForSequenceClassification(config))


def sentences(count):
    rng = np.random.default_rng(count)
    return [
        {
            "input_ids": torch.tensor(rng.integers(1, 50, 9)),
            "attention_mask": (torch.arange(9) < rng.integers(3, 10)).long(),
            "labels": int(rng.integers(3)),
        }
        for _ in range(count)
    ]


def own_loss(model, batch):
    return model(**batch).loss


def test_a_model_that_returns_its_own_loss_trains_as_in_a_plain_loop(tmp_path):
    training, held_out = sentences(32), sentences(10)
    optimizer, options = nk.AdamW(1e-3, wdecay=0.01, eps=1e-6), {"validation": held_out}
    run = nk.Run(bert(), training, optimizer, training_step=own_loss, batch_size=8, **options)
    module, data = bert().train(), run._view.recipe.data
    plain = torch.optim.AdamW(module.parameters(), 1e-3, weight_decay=0.01, eps=1e-6)
    for step in range(20):
        torch.manual_seed(int(random.bits(0, random.Purpose.MODEL, step, 1)[0]))  # For dropout.
        plain.zero_grad()
        own_loss(module, {k: torch.tensor(v) for k, v in data.batch(step).items()}).backward()
        plain.step()
    run.fit(20, progress=False)
    torch.testing.assert_close(run.model.state_dict(), module.state_dict(), rtol=1e-4, atol=2e-5)
    expected = own_loss(module.eval(), torch.utils.data.default_collate(held_out)).item()
    assert run.history["validation/loss"][-1] == pytest.approx(expected, 1e-4)

    run.save(path := tmp_path / "bert.nbkit")
    loaded = nk.Run.load(path, training, [own_loss], model=bert(), **options)
    small.assert_same_weights(loaded.fork(7), run.fork(7))


def test_returning_the_whole_output_says_what_to_return():
    def step(model, batch):
        return model(**batch)

    with pytest.raises(ValueError, match=r"\(8, 3\) for 'logits'. Return only the loss"):
        nk.Run(bert(), sentences(8), nk.Adam(), training_step=step, batch_size=8)

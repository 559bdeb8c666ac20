"""A PyTorch `DataLoader` as a run's data."""

import random
import threading
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as D

import nbkit as nk
from nbkit.batches.as_batches import as_batches
from tests.support import small

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot go to other processes")
NUMBERS = D.TensorDataset(torch.arange(10.0)[:, None])


def rows_of(loader, batches):
    data = as_batches(loader, None)
    return np.concatenate([data.batch(n)[0][:, 0] for n in range(batches)]).astype(int)


def test_a_shuffling_loader_gives_its_datasets_batches_and_a_plain_one_keeps_the_order():
    np.testing.assert_array_equal(
        as_batches(D.DataLoader(NUMBERS, 4, shuffle=True), None).batch(3),
        as_batches(NUMBERS, 4).batch(3),
    )
    assert rows_of(D.DataLoader(NUMBERS, 4), 3).tolist() == [*range(10), 0, 1]
    assert rows_of(D.DataLoader(NUMBERS, 4, drop_last=True), 4).tolist() == [*range(8)] * 2
    dropping = D.DataLoader(NUMBERS, 4, shuffle=True, drop_last=True)
    passes = rows_of(dropping, 20).reshape(10, 8)
    assert {len(set(each)) for each in passes} == {8}
    assert set(passes.ravel()) == set(range(10))
    subset = D.DataLoader(NUMBERS, 2, sampler=D.SubsetRandomSampler([7, 2, 5, 3]))
    assert sorted(rows_of(subset, 2)) == [2, 3, 5, 7]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "sampler",
    [
        D.WeightedRandomSampler([0, 1, 1, 1, 2, 2, 4, 8, 8, 0], 25),
        D.WeightedRandomSampler([0, 1, 1, 1, 2, 2, 4, 8, 8, 0], 5, replacement=False),
        D.RandomSampler(NUMBERS, replacement=True, num_samples=13),
        D.RandomSampler(NUMBERS, num_samples=6),
    ],
)
def test_samples_come_as_often_as_with_pytorchs_own_sampler(sampler, drop_last):
    loader = D.DataLoader(NUMBERS, 2, sampler=sampler, drop_last=drop_last)
    data = as_batches(loader, None)
    assert data.steps_per_epoch == len(loader)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        theirs = [row for _ in range(1500) for batch in loader.batch_sampler for row in batch]
    ours = data._shuffler.rows(0, 0, len(theirs))
    shares = [np.bincount(rows, minlength=10) / len(rows) for rows in (ours, theirs)]
    np.testing.assert_allclose(*shares, atol=0.015)
    np.testing.assert_array_equal(shares[0] == 0, shares[1] == 0)
    assert 8 not in data.with_overrides({}, ["sample 8"], 0)._shuffler.rows(0, 0, 200)


class Sentences(D.Dataset):
    """Texts of growing lengths. With a lock, it is read without the wait for a process."""

    def __init__(self, count=24, is_locked=True):
        self.count, self.lock = count, is_locked and threading.Lock()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return "abcdefg"[index % 5 :] * (1 + 40 * (index == 22) + index // 4), index % 2


class Encoding(UserDict):
    """As Hugging Face's `BatchEncoding` is."""

    def to(self, device):
        return Encoding({name: values.to(device) for name, values in self.items()})


def tokens(samples):
    return [torch.tensor([ord(letter) - 96 for letter in text]) for text, _ in samples]


def padded(samples):
    ids = pad_sequence(tokens(samples), batch_first=True)
    return Encoding(ids=ids, mask=ids > 0, labels=torch.tensor([label for _, label in samples]))


def time_major(samples):
    return pad_sequence(tokens(samples)), torch.tensor([label for _, label in samples])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 2)

    def forward(self, ids, mask=None, labels=None):
        if mask is None:
            return self.table(ids).mean(0)
        logits = (self.table(ids) * mask[..., None]).sum(1) / mask.shape[1]
        return nn.functional.cross_entropy(logits, labels)


def own_loss(model, batch):
    return model(**batch.to("cpu"))


@pytest.mark.parametrize("collate", [padded, time_major])
def test_batches_padded_to_their_own_lengths_train_as_in_a_plain_loop(collate):
    loader, held_out = (
        D.DataLoader(Sentences(*n), size, collate_fn=collate) for *n, size in ((24, 4), (7, 3))
    )
    options = {"training_step": own_loss} if collate is padded else {"loss": nn.CrossEntropyLoss()}
    run = nk.Run(model := Reader(), loader, nk.SGD(0.5, 0), validation=held_out, **options)
    run.fit(epochs=2)

    def loss_of(batch):
        if collate is padded:
            return model(**batch)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in [*loader] * 2:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())
    expected = np.average([loss_of(batch).item() for batch in held_out], weights=[3, 3, 1])
    assert run.history["validation/loss"][-1] == pytest.approx(expected, rel=1e-5)
    losses = run.history["loss"].copy()
    run.rewind(3)
    run.step(9)
    np.testing.assert_array_equal(run.history["loss"], losses)


def test_the_ring_grows_for_a_longer_batch_and_accumulation_keeps_each_batchs_length():
    loader, model = D.DataLoader(Sentences(), 4, collate_fn=padded), Reader()
    run = nk.Run(model, loader, nk.SGD(0.5, 0), training_step=own_loss, accumulate=6)
    before = run.loader.bytes_per_buffer
    run.step()
    assert run.loader.bytes_per_buffer > 3 * before
    expected = np.mean([model(**batch).item() for batch in loader])
    assert run.history["loss"][0] == pytest.approx(expected, rel=1e-5)


def test_padded_token_targets_are_classes_and_the_padding_counts_in_no_score():
    def next_letters(samples):
        ids = tokens(samples)
        return pad_sequence(ids, True), pad_sequence([each % 3 for each in ids], True, -100)

    class Tagger(Reader):
        def forward(self, ids):
            return self.table(ids).repeat(1, 1, 2).transpose(1, 2)

    loader, model = D.DataLoader(Sentences(12), 5, collate_fn=next_letters), Tagger()
    run = nk.Run(model, loader, nk.Adam(), loss=nn.CrossEntropyLoss(), validation=loader)
    run.step()
    ids = torch.cat(tokens(map(loader.dataset.__getitem__, range(12))))[None]
    assert run.history["validation/accuracy"][0] == pytest.approx(
        (model(ids).argmax(1) == ids % 3).double().mean().item()
    )


def test_held_out_images_of_many_sizes_are_scored_one_by_one():
    images = [(torch.rand(1, side, 8), torch.rand(1, side, 8)) for side in (8, 9, 20)]
    held_out = D.ConcatDataset([images])
    held_out.lock, model = threading.Lock(), nn.Conv2d(1, 1, 1)
    run = nk.Run(model, images[:1], nk.Adam(), batch_size=2, validation=D.DataLoader(held_out))
    run.step()
    errors = [((model(x) - y) ** 2).mean().item() for x, y in images]
    assert run.history["validation/loss"][0] == pytest.approx(np.mean(errors), rel=1e-5)


def mixup(samples):
    x, y = D.default_collate(samples)
    share, order = np.random.beta(1, 1) * random.uniform(0.9, 1), torch.randperm(len(x))
    return share * x + (1 - share) * x[order], y, y[order], share


def mixed_loss(model, batch):
    x, first, second, share = batch
    losses = (nn.functional.cross_entropy(model(x), y) for y in (first, second))
    return {"loss": share * next(losses) + (1 - share) * next(losses), "share": share}


@pytest.mark.slow
def test_a_collate_fn_that_draws_replays_with_any_number_of_processes(tmp_path):
    x = torch.rand(2000, 4)
    samples, model = list(zip(x, torch.arange(2000) % 3, strict=True)), nn.Linear(4, 3)

    def loader(workers, collate=mixup):
        return D.DataLoader(samples, 8, shuffle=True, collate_fn=collate, num_workers=workers)

    run = nk.Run(model, loader(2), nk.Adam(), training_step=mixed_loss)
    run.step(5)
    run.save(path := tmp_path / "run.nbkit")
    loaded = nk.Run.load(path, loader(1), model=model, training_step=mixed_loss)
    for each in run, loaded:
        each.step(5)
    small.assert_same_weights(loaded, run)
    small.assert_same_weights(run.replay(), run)
    assert len(set(run.history["loss/share"])) == 10
    with pytest.raises(ValueError, match="collate_fn was 'mixup'"):
        nk.Run.load(path, loader(0, None), model=model, training_step=mixed_loss)


def test_a_loader_with_other_settings_is_not_taken_for_the_saved_one(tmp_path):
    def loader(weights=(1,) * 10, **options):
        return D.DataLoader(NUMBERS, 4, sampler=D.WeightedRandomSampler(weights, 10), **options)

    nk.Run(nk.Dense(1), loader(), nk.Adam()).save(path := tmp_path / "run.nbkit")
    assert nk.Run.load(path, loader()).steps_done == 0
    for other, name in [
        (loader(range(10)), "weights"),
        (loader(drop_last=True), "drop_last"),
        (NUMBERS, "weights"),
        (D.DataLoader(NUMBERS, 5, shuffle=True), "batch_size"),
    ]:
        with pytest.raises(ValueError, match=name):
            nk.Run.load(path, other)


class Shifted(D.DataLoader):
    def __iter__(self):
        return (x + 1 for (x,) in super().__iter__())


class Stream(D.IterableDataset):
    def __iter__(self):
        return iter(NUMBERS)


def sentences(collate):
    return D.DataLoader(Sentences(), 4, collate_fn=collate)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (D.DataLoader(Stream(), 2), "data's dataset is an IterableDataset"),
        (D.DataLoader(NUMBERS, None), "batch_size=None"),
        (D.DataLoader(NUMBERS, batch_sampler=[[0, 1]]), "the batch_sampler list"),
        (
            D.DataLoader(NUMBERS, 2, sampler=D.DistributedSampler(NUMBERS, 2, 0)),
            "DistributedSampler",
        ),
        (D.DataLoader(NUMBERS, 2, sampler=D.RandomSampler(range(4))), "use a Subset"),
        (D.DataLoader(NUMBERS, 2, worker_init_fn=print), "the worker_init_fn print"),
        (D.DataLoader(NUMBERS, 11, drop_last=True), "has no batch"),
        (D.DataLoader(NUMBERS, 2, sampler=D.WeightedRandomSampler([1, 2], 10)), "2 weights for 10"),
        (D.DataLoader(NUMBERS, 2, sampler=D.WeightedRandomSampler([-1] * 10, 5)), "at least 0"),
        (Shifted(NUMBERS, 2), "an __iter__ of its own, in Shifted"),
        (sentences(list), r"list\(samples\)\[0\]\[0\] is a str"),
        (sentences(sum), "The collate_fn sum raised TypeError for the samples"),
        (sentences(tokens), "gives a list with an item for each sample"),
        (sentences(time_major), "need every batch padded to one shape"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_by_name(loader, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        nk.Run(nk.Dense(1), loader, nk.Adam())


def test_no_setting_is_passed_over_in_silence():
    def run(data=NUMBERS, **options):
        return nk.Run(nk.Dense(1), data, nk.Adam(), batch_size=4, **options)

    with pytest.warns(UserWarning, match="generator is not used"):
        run(D.DataLoader(NUMBERS, 4, shuffle=True, generator=torch.Generator()))
    with pytest.warns(UserWarning, match="last samples are scored too"):
        run(validation=D.DataLoader(NUMBERS, 4, drop_last=True))
    with pytest.raises(TypeError, match="counts each held-out sample once"):
        run(validation=D.DataLoader(NUMBERS, 4, sampler=D.WeightedRandomSampler([1] * 10, 10)))


def test_a_stored_run_would_go_on_with_the_same_weighted_draws():
    def rows(replacement):
        sampler = D.WeightedRandomSampler(range(10), 4, replacement)
        return rows_of(D.DataLoader(NUMBERS, 4, sampler=sampler), 2).tolist()

    assert (rows(True), rows(False)) == ([7, 7, 7, 7, 8, 9, 9, 5], [6, 7, 5, 8, 9, 7, 5, 4])

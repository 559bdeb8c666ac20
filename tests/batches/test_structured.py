"""Batches that are tuples and dicts of arrays."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import nbkit as nk
import nbkit.functional as F
from nbkit.batches import layout
from nbkit.run import view_of
from tests.support import small

COUNT = 12
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (COUNT, 6, 5, 3), np.uint8)
VECTORS = RNG.random((COUNT, 4), np.float32)
LABELS = np.arange(COUNT) % 3
IDS = 2**62 + np.arange(COUNT * 2).reshape(COUNT, 2)
"""Not even doubles tell these apart."""
Pair = namedtuple("Pair", "left right")


def batches_seen(data, steps=2, **options):
    """Returns what a PyTorch step is given, in training."""

    def step(model, batch):
        if model.training:
            step.seen.append(layout.mapped(torch.clone, batch))
        return model.weight.sum()

    step.seen = []
    run = nk.Run(nn.Linear(1, 1), data, nk.SGD(0.1), training_step=step, **options)
    run.step(steps)
    return step.seen[-steps:]


def random_tree(rng, depth=0):
    if depth and rng.random() < 0.3 * depth + 0.2:
        shape = COUNT, *rng.integers(5, 8, rng.choice([0, 1, 2, 5]))
        dtype = rng.choice(["float32", "int64", "int32", "int16", "int8", "bool"])
        whole = rng.integers(-(2**63), 2**63, shape)
        return (
            rng.random(shape) if dtype == "float32" else whole % 2 if dtype == "bool" else whole
        ).astype(dtype)
    items = [random_tree(rng, depth + 1) for _ in range(rng.integers(3, 5) - 2 * bool(depth))]
    return tuple(items) if rng.random() < 0.5 else {f"k{i}": v for i, v in enumerate(items)}


@pytest.mark.parametrize("seed", range(4))
def test_any_nesting_reaches_pytorch_as_its_own_collation_gives_it(seed):
    tree = random_tree(np.random.default_rng(seed))
    samples = [layout.mapped(lambda a, row=row: a[row], tree) for row in range(COUNT)]
    loader = torch.utils.data.DataLoader(samples, 5)
    expected = torch.utils._pytree.tree_leaves(list(loader)[1])
    for data in nk.Arrays(tree, batch_size=5, shuffle=False), loader:
        found = layout.leaves(batches_seen(data)[1])
        assert list(found) == list(layout.leaves(tree))
        for ours, theirs in zip(found.values(), expected, strict=True):
            assert ours.dtype == theirs.dtype
            assert torch.equal(ours, theirs)


def test_only_images_are_scaled_and_each_model_gets_its_own_order_of_axes():
    tree = {"image": IMAGES, "grey": IMAGES[..., 0], "tokens": IMAGES[:, 0, :, 0], "label": LABELS}
    data = nk.Arrays(
        tree | {"mask": (IMAGES[..., 0] > 99).astype("u1")}, batch_size=4, shuffle=False
    )
    batch, given = data.batch(0), batches_seen(data, 1)[0]
    np.testing.assert_allclose(batch["image"], IMAGES[:4] / 255, 1e-6)
    np.testing.assert_array_equal(given["image"], batch["image"].transpose(0, 3, 1, 2))
    assert (batch["grey"].shape, given["grey"].shape) == ((4, 6, 5, 1), (4, 1, 6, 5))
    np.testing.assert_array_equal(batch["mask"][..., 0], IMAGES[:4, ..., 0] > 99)
    for name in "tokens", "label":
        np.testing.assert_array_equal(batch[name], tree[name][:4])
        np.testing.assert_array_equal(given[name].numpy(), tree[name][:4], strict=True)
    with pytest.warns(UserWarning, match=r"x\['mask'\] is uint8.*astype\(np.int64\)"):
        nk.Arrays({"mask": IMAGES[..., 0] % 4}, batch_size=4)


def test_a_step_gets_plain_integers_exactly_and_a_named_tuple_as_one():
    x, y = batches_seen(nk.Arrays(IDS, IDS[:, 0], batch_size=3, shuffle=False))[1]
    assert (x.tolist(), y.tolist()) == (IDS[3:6].tolist(), IDS[3:6, 0].tolist())
    (pair,) = batches_seen([Pair(ids, {"v": ids.tolist()}) for ids in IDS], 1, batch_size=3)
    assert torch.equal(pair.left, pair.right["v"])
    assert set(pair.left.ravel().tolist()) < set(IDS.ravel().tolist())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.vector, self.table = nn.Linear(4, 3), nn.Embedding(7, 3)

    def forward(self, vector, ids):
        return self.vector(vector) + self.table(ids % 7).sum(1)


@pytest.mark.parametrize("keywords", [False, True])
def test_a_tuple_or_a_dict_gives_forward_its_arguments_as_in_a_plain_loop(keywords):
    x = {"ids": IDS, "vector": VECTORS} if keywords else (VECTORS, IDS)
    data, model = nk.Arrays(x, LABELS, batch_size=4, shuffle=False), TwoInputs()
    run = nk.Run(model, data, nk.SGD(0.1, 0), loss="cross_entropy", validation=data)
    run.fit(steps=6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    vectors, ids, labels = map(torch.tensor, (VECTORS, IDS, LABELS))
    for rows in [*torch.arange(COUNT).split(4)] * 2:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(vectors[rows], ids[rows]), labels[rows]).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())
    whole = nn.functional.cross_entropy(model(vectors, ids), labels).item()
    assert run.history["validation/loss"][-1] == pytest.approx(whole, rel=1e-5)


def regression(model, batch):
    return F.mse_loss(model(batch["v"])[:, 0], batch["label"])


def native_run(data=None, **options):
    data = data or nk.Arrays({"v": VECTORS, "label": LABELS}, batch_size=4)
    return nk.Run(nk.Dense(1), data, nk.Adam(), training_step=regression, **options)


def test_arrays_and_a_dataset_train_a_native_model_alike_through_edits():
    samples = [{"v": v, "label": label} for v, label in zip(VECTORS, LABELS, strict=True)]
    runs = native_run(), native_run(samples, batch_size=4)
    for run in runs:
        run.step(3)
        run.set_data(batch_size=5)
        run.exclude([2])
        run.step(3)
    small.assert_same_weights(*runs)
    small.assert_same_weights(runs[1].replay(), runs[0])


def test_it_resumes_and_a_changed_field_is_named(tmp_path):
    held_out = {"v": VECTORS[:5] / 2, "label": LABELS[:5]}
    (whole := native_run(validation=held_out)).fit(steps=8)
    (first := native_run(validation=held_out, directory=tmp_path / "run")).fit(steps=4)
    first.close()
    (second := native_run(validation=held_out, directory=tmp_path / "run")).step(4)
    small.assert_same_weights(second, whole)
    (first := native_run()).save(path := tmp_path / "saved.nbkit")
    for other, message in [
        ({"v": VECTORS, "label": LABELS[::-1]}, r"x\['label'\] changed"),
        ({"v": VECTORS, "label": LABELS, "more": LABELS}, r"x\['more'\] is new"),
        ({"label": LABELS, "v": VECTORS}, None),
    ]:
        data = nk.Arrays(other, batch_size=4)
        if message is None:
            assert nk.Run.load(path, data, [regression]).steps_done == 0
            continue
        with pytest.raises(ValueError, match=message):
            nk.Run.load(path, data, [regression])


def test_a_transform_gets_each_sample_and_its_own_random_numbers():
    def jitter(x, y, rng):
        return {"id": x["id"] + 1, "v": x["v"][:2] + rng.random()}, y

    data = nk.Arrays({"v": VECTORS, "id": IDS}, batch_size=4, shuffle=False, transform=jitter)
    batch = data.batch(1)
    np.testing.assert_array_equal(batch["id"], IDS[4:8] + 1)
    shifts = batch["v"] - VECTORS[4:8, :2]
    np.testing.assert_allclose(shifts[:, 0], shifts[:, 1], atol=1e-6)
    assert len(set(shifts[:, 0].round(4))) == 4
    part = data.layout.empty(2)
    data.fill_some_rows(1, 0, 2, *part)
    np.testing.assert_array_equal(part[0][..., 0], batch["v"][2:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.Arrays({"a": IDS, "b": IDS[1:]}, batch_size=2), r"x\['b'\] has 11"),
        (lambda: nk.Arrays({"a": ["text"] * 3}, batch_size=2), r"x\['a'\] must be numbers"),
        (lambda: nk.Arrays((IDS, 3), batch_size=2), r"x\[1\] must be numbers with a row"),
        (lambda: nk.Arrays({}, batch_size=2), "holds no array"),
        (lambda: nk.Arrays(IDS, {"a": IDS}, batch_size=2), "y must be one array"),
        (lambda: nk.Arrays(IDS[:2], (IDS[:2], LABELS[:2]), batch_size=2), "y must be one array"),
        (lambda: nk.Arrays((IDS,), batch_size=2, normalize=True), "normalize is for"),
        (lambda: nk.Arrays((IDS,), batch_size=2, transform=lambda x, y, r: x), "return x, y"),
        (
            lambda: native_run(nk.Arrays({"v": VECTORS, "label": IDS[:, 0]}, batch_size=2)),
            r"above 16,777,216 in batch\['label'\]",
        ),
        (
            lambda: native_run([{"v": VECTORS[0], "label": 2**24 + 1}], batch_size=1),
            r"list\[0\] has whole numbers above 16,777,216 in batch\['label'\]",
        ),
        (
            lambda: native_run([{"v": VECTORS[0], "label": 1}, {"v": VECTORS[1]}], batch_size=1),
            r"list\[1\].*Give every sample the same parts",
        ),
        (lambda: native_run(validation={"v": VECTORS}), "must have the training data's fields"),
        (lambda: native_run(validation=nk.Arrays(VECTORS, batch_size=2)), "training data's fields"),
        (
            lambda: nk.Run(
                nn.Linear(4, 4), TensorDataset(*[torch.ones(2, 4)] * 3), nk.Adam(), batch_size=2
            ),
            "Pass training_step=",
        ),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_large_id_that_no_survey_met_stops_a_native_run_and_names_its_sample():
    samples = [{"v": VECTORS[0], "label": 2**30 if row == 17 else 1} for row in range(40)]
    run = native_run(samples, batch_size=4)
    with pytest.raises(ValueError, match=r"list\[17\] has whole numbers above"):
        run.fit(steps=10)
    assert view_of(run).recipe.data.layout.fields[1].dtype == "float32"

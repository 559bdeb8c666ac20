from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import nbkit as nk
from nbkit.run.state import logged_images
from tests.support import small, stored

X = np.random.default_rng(0).random((3, 8, 8, 3), np.float32)


def sample(moment):
    moment.log_image("trained", moment.model(X))
    moment.log_image("averaged", moment.ema_model(X)[0])


def sampling_run(**options):
    return small.run(ema=0.9, callbacks=[nk.every(4, sample)], **options)


def steps_of(run, name="trained"):
    return [step for step, _ in run.images[name]]


def test_images_are_those_of_their_steps_and_sampling_changes_no_bit():
    run, alone = sampling_run(), small.run(ema=0.9)
    assert run.images == {}
    run.step(12)
    for (step, trained), (_, averaged) in zip(*run.images.values(), strict=True):
        alone.step(step - alone.steps_done)
        np.testing.assert_array_equal(trained, alone.model(X))
        np.testing.assert_array_equal(averaged, alone.ema_model(X)[0])
        assert not np.array_equal(trained[0], averaged)
    assert steps_of(run) == [4, 8, 12]
    small.assert_same_run(run, alone)


def test_sampling_from_a_pytorch_module_changes_no_bit():
    def draw(moment):
        model = moment.ema_model.train()  # Its statistics move, and its dropout draws.
        moment.log_image("part", model[:2](torch.randn(2, 3, 8, 8)).bfloat16())

    layers = torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Dropout()
    run, alone = (
        nk.Run(torch.nn.Sequential(*layers), small.crops(), nk.Adam(), ema=0.9, callbacks=callbacks)
        for callbacks in ([nk.every(2, draw)], [])
    )
    for each in run, alone:
        each.step(6)
    small.assert_same_run(run, alone)
    small.assert_same_weights(run.ema_model, alone.ema_model)
    assert [array.shape for _, array in run.images["part"]] == [(2, 8, 8, 3)] * 3


def test_images_rewind_fork_save_and_autosave(tmp_path):
    run = sampling_run(directory=tmp_path / "run")
    run.step(12)
    before = run.images
    assert steps_of(run.fork()) == [4, 8, 12]
    assert steps_of(run.fork(9)) == [4, 8]
    run.rewind(8)
    assert (steps_of(run), steps_of(run.branches[0])) == ([4], [4, 8, 12])
    run.step(4)
    small.assert_same_images(run.images, before)
    run.save(tmp_path / "run.nbkit")
    loaded = nk.Run.load(tmp_path / "run.nbkit", small.crops())
    small.assert_same_images(loaded.images, before)
    assert not loaded.images["trained"][0][1].flags.writeable
    run.close()
    again = sampling_run(directory=tmp_path / "run")
    small.assert_same_images(again.images, before)
    again.step(4)
    assert steps_of(again) == [4, 8, 12, 16]


def test_the_images_of_a_stored_run_open():
    loaded = nk.Run.load(
        Path(__file__).parents[2] / "files/version-4-images.nbkit", stored.no_data()
    )
    (run := stored.logging_run()).step(2)
    small.assert_same_images(loaded.images, run.images)


def test_only_the_latest_branches_keep_their_images(monkeypatch):
    monkeypatch.setattr("nbkit.run.state.branches.BUDGET", 0)
    run = sampling_run()
    for _ in range(5):
        run.step(4)
        run.rewind(0)
    assert [len(branch.images) for branch in run.branches] == [0, 2, 2, 2, 2]


@pytest.mark.parametrize("count", [30, 101, 1000])
def test_the_budget_thins_the_largest_series_evenly(count, monkeypatch):
    monkeypatch.setattr(logged_images, "BUDGET", 2100)
    kept = ()
    for step in range(count):
        for name, size in [("large", 100)] + [("rare", 1)] * (step % 10 == 0):
            new = logged_images.LoggedImage(name, step, np.zeros((1, size), np.uint8))
            kept = logged_images.with_image(kept, new)
        assert sum(image.pixels.nbytes for image in kept) <= 2100
    large, rare = ([step for step, _ in each] for each in logged_images.by_name(kept).values())
    assert rare == list(range(0, count, 10))
    assert (large[0], large[-1], len(large)) == (0, count - 1, 20)
    assert np.diff(large).max() <= 2.1 * count / 20


def test_a_new_name_at_every_step_is_bounded_too(monkeypatch):
    monkeypatch.setattr(logged_images, "MOST", 3)
    run = small.run(callbacks=[nk.every(1, lambda m: m.log_image(f"at {m.step}", X))])
    run.step(5)
    assert list(run.images) == ["at 3", "at 4", "at 5"]


def test_what_is_kept_is_a_copy_with_the_channels_last():
    array, counts = X.copy(), np.arange(6, dtype=np.uint16).reshape(2, 3) * 9000
    given = {
        "array": (array, X),
        "tensor": (torch.tensor(X, requires_grad=True).permute(0, 3, 1, 2), X),
        "one tensor": (torch.tensor(X[0]).permute(2, 0, 1), X[0]),
        "counts": (counts, counts),
        "mask": (torch.eye(2, dtype=torch.bool), np.eye(2)),
    }
    log = nk.every(1, lambda m: [m.log_image(name, pair[0]) for name, pair in given.items()])
    run = small.run(callbacks=[log])
    run.step()
    array[...] = 0
    for name, (_, expected) in given.items():
        np.testing.assert_array_equal(run.images[name][0][1], expected, err_msg=name)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.log_image(X, "name"), "takes a name first"),
        (lambda m: m.log_image("a", [X, X]), "not list. Stack a list"),
        (lambda m: m.log_image("a", Image.new("P", (4, 4))), "give a PIL image as"),
        (lambda m: m.log_image("a", X * 1j), "not an array of complex64"),
        (lambda m: m.log_image("a", X.transpose(0, 3, 1, 2)), r"\(3, 3, 8, 8\).*channels last"),
        (lambda m: m.log_image("a", torch.tensor(X)), r"a tensor of shape \(3, 8, 8, 3\)"),
        (lambda m: m.log_image("a", X[:0]), r"shape \(0, 8, 8, 3\)"),
        (lambda m: m.log_image("a", np.zeros((9000, 9000), "u1")), "77 MiB, but a run keeps 64"),
        (lambda m: [m.log_image("a", x) for x in X], "at step 1 already. Log several as one"),
    ],
)
def test_mistakes_are_explained(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small.run(callbacks=[nk.every(1, misuse)]).step()

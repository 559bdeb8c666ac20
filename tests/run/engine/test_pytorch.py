"""Runs of PyTorch modules, against plain PyTorch loops and against their own replays."""

import copy
import functools
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as TF
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import nbkit as nk
from nbkit.interop.torch import predictor
from tests.support import small
from tests.support.marks import first_quick
from tests.support.torch_modules import Awkward, Denoiser, seeded, stored_dataset, with_sparsity


def batches(data, steps):
    for step in range(steps):
        yield [torch.tensor(side).movedim(-1, 1).contiguous() for side in data.batch(step)]


def assert_like_a_loop(run, module, make_optimizer, given, loss=TF.mse_loss):
    module, losses = copy.deepcopy(module), []
    optimizer = make_optimizer(module)
    for x, y in given:
        optimizer.zero_grad()
        (value := loss(module(x), y)).backward()
        optimizer.step()
        losses.append(value.item())
    run.fit(steps=len(losses))
    np.testing.assert_allclose(run.history["loss"], losses, rtol=2e-4)
    torch.testing.assert_close(run.model.state_dict(), module.state_dict(), rtol=1e-3, atol=2e-5)


OPTIMIZERS = {
    "SGD": (nk.SGD(0.05, 0.9, wdecay=0.01), {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "Adam": (nk.Adam(1e-2), {"lr": 1e-2}),
    "AdamW": (nk.AdamW(1e-2, wdecay=0.1), {"lr": 1e-2, "weight_decay": 0.1}),
    "RMSprop": (nk.RMSProp(1e-3), {"lr": 1e-3}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_twenty_steps_match_a_plain_loop(name, layout):
    module, (ours, settings) = seeded(Denoiser).to(memory_format=layout), OPTIMIZERS[name]
    before, data = copy.deepcopy(module.state_dict()), small.crops()
    run = nk.Run(module, data, ours)
    kind = getattr(torch.optim, name)
    assert_like_a_loop(run, module, lambda m: kind(m.parameters(), **settings), batches(data, 20))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    assert all(parameter.grad is None for parameter in module.parameters())
    assert type(run.model) is Denoiser
    assert not run.model.training


def test_fixed_unused_and_shared_parameters_buffers_and_a_dict_of_terms():
    module, data = seeded(Awkward), small.crops()
    run = nk.Run(module, data, nk.AdamW(1e-2, wdecay=0.5), loss=with_sparsity)
    assert_like_a_loop(
        run,
        module,
        lambda m: torch.optim.AdamW(m.parameters(), 1e-2, weight_decay=0.5),
        batches(data, 20),
        lambda *pair: sum(with_sparsity(*pair).values()),
    )
    history = run.history
    np.testing.assert_allclose(
        history["loss/error"] + history["loss/sparsity"], history["loss"], 1e-6
    )
    assert run.model.large.item() == 2**40 + 1
    assert (trained := run.model).again is trained.mix
    small.assert_same_run(run.replay(), run)


def test_groups_go_by_submodule_and_class_and_neons_momentum_is_the_native_one():
    module, groups = seeded(Denoiser), small.two_groups().mapping | {"BatchNorm2d": nk.SGD(0.1)}
    groups["encoder.0"] = groups.pop("encoder")
    runs = [nk.Run(m, small.crops(), groups) for m in (module, nk.from_torch(module, (8, 8, 3)))]
    for run in runs:
        run.fit(steps=10)
        run.freeze("encoder.0")
        run.set("default", learning_rate=0.01)
        run.fit(steps=10)
    for key in runs[1].history:
        np.testing.assert_allclose(*(run.history[key] for run in runs), rtol=1e-3, err_msg=key)


@pytest.mark.parametrize("loss", ["l1", "charbonnier", "ssim", "bce", {"dice": 1, "bce": 0.5}])
def test_a_named_loss_is_the_native_one(loss):
    module = seeded(Denoiser)
    models = module, nk.from_torch(module, (8, 8, 3))
    runs = [
        nk.Run(m, small.crops(), nk.SGD(0.1), loss=loss, validation=small.held_out())
        for m in models
    ]
    for run in runs:
        run.fit(steps=5)
    assert list(runs[0].history) == list(runs[1].history)
    for key in runs[1].history:
        np.testing.assert_allclose(*(run.history[key] for run in runs), rtol=1e-3, err_msg=key)


def test_a_sum_may_mix_names_and_callables_and_a_total_is_not_counted_twice():
    def both(output, target):
        return {"loss": 3 * TF.mse_loss(output, target), "peak": output.max(), "none": 0}

    run = nk.Run(Denoiser(), small.crops(), nk.Adam(), loss={"mse": 1, nn.L1Loss(): 0.5, both: 2})
    run.fit(steps=3)
    history = run.history
    np.testing.assert_allclose(
        history["loss"], 7 * history["loss/mse"] + history["loss/L1Loss"] / 2, 1e-5
    )
    assert "loss/peak" in history


@pytest.mark.parametrize(
    "loss", ["cross_entropy", nn.CrossEntropyLoss(), lambda o, t: TF.cross_entropy(o, t)]
)
@pytest.mark.parametrize("kind", ["arrays", "dataset"])
@pytest.mark.parametrize("sides", first_quick([[], [8, 8], [9], [4, 5, 6]], 2), ids=str)
def test_classes_in_any_number_of_dimensions(loss, kind, sides):
    x = seeded(lambda: torch.rand(6, 3, *sides))
    y, layers = x.argmax(1), [lambda a, b, _: nn.Linear(a, b), nn.Conv1d, nn.Conv2d, nn.Conv3d]
    module = seeded(lambda: layers[len(sides)](3, 3, 1))
    data = TensorDataset(x, y)
    if kind == "arrays" and len(sides) in (0, 2):
        data = nk.Arrays(x.movedim(1, -1).numpy(), y.numpy(), batch_size=6)
    run = nk.Run(module, data, nk.SGD(5), loss=loss, batch_size=6, validation=data)
    assert_like_a_loop(
        run, module, lambda m: torch.optim.SGD(m.parameters(), 5), [(x, y)] * 20, TF.cross_entropy
    )
    expected = run.model(x).softmax(1).detach()
    accuracy = (expected.argmax(1) == y).float().mean()
    assert run.history["validation/accuracy"][-1] == pytest.approx(accuracy)
    assert run.evaluate()["accuracy"] == pytest.approx(accuracy)
    np.testing.assert_allclose(
        run.predict(x[0].movedim(0, -1).numpy()), expected[0].movedim(0, -1), atol=1e-6
    )


def dice(output, target):
    return -(output * TF.one_hot(target, 3).movedim(-1, 1)).mean()


def one_against_rest(output, target):
    return TF.binary_cross_entropy_with_logits(output, TF.one_hot(target, 3).movedim(-1, 1).float())


def flattened(output, target):
    return TF.cross_entropy(output.movedim(1, -1).reshape(-1, 3), target.flatten())


@pytest.mark.parametrize(
    ("last", "loss", "head"),
    [
        (nn.Softmax(1), dice, lambda o: o),
        (nn.Softmax(1), nn.CrossEntropyLoss(), lambda o: o),
        (nn.LogSoftmax(1), nn.NLLLoss(), torch.exp),
        (nn.Identity(), lambda o, t: dice(o.softmax(1), t), lambda o: o.softmax(1)),
        (nn.Identity(), flattened, lambda o: o.softmax(1)),
        (nn.Identity(), one_against_rest, torch.sigmoid),
        (nn.Identity(), lambda o, t: ((o[:, 0] - t) ** 2 * o[:, 1].sigmoid()).mean(), lambda o: o),
        (nn.Identity(), lambda o, t: o.flatten(2).softmax(-1).square().sum(), lambda o: o),
    ],
)
def test_outputs_are_logits_only_if_the_loss_takes_them_so(last, loss, head):
    x, module = torch.rand(4, 3, 8, 8), nn.Sequential(nn.Conv2d(3, 3, 1), last)
    run = nk.Run(module, TensorDataset(x, x.argmax(1)), nk.SGD(0.1), loss=loss, batch_size=4)
    expected = head(module(x)).detach().movedim(1, -1)
    np.testing.assert_allclose(run.predict(x[0].movedim(0, -1).numpy()), expected[0], atol=1e-6)


@pytest.mark.parametrize("ignored", [-100, 255])
def test_ignored_targets_count_in_no_accuracy(ignored):
    y, module = torch.randint(3, (4, 8, 8)), nn.Conv2d(3, 3, 1, bias=False)
    x, module.weight.data = 9.0 * TF.one_hot(y, 3).movedim(-1, 1), torch.eye(3)[..., None, None]
    y[:, :4] = y[1] = ignored
    data, loss = TensorDataset(x, y), nn.CrossEntropyLoss(ignore_index=ignored)
    (run := nk.Run(module, data, nk.SGD(1e-9), loss=loss, batch_size=4, validation=data)).fit(1)
    assert run.history["validation/accuracy"][-1] == run.evaluate()["accuracy"] == 1


@pytest.mark.parametrize("as_crops", [False, True])
def test_targets_that_are_blank_at_first_are_not_taken_for_classes(as_crops, rng):
    x, y, seen = rng.random((4, 32, 32, 1), "f"), np.zeros((4, 32, 32, 1), "f"), set()
    y[1::2, :3, :3] = rng.random((3, 3, 1))

    def loss(output, target):
        seen.add((target.dtype, target.ndim))
        return TF.gaussian_nll_loss(output[:, :1], target, output[:, 1:].exp())

    data = nk.Arrays(x, y, batch_size=4)
    if as_crops:
        data = nk.Crops(nk.get_images(list(x), "L"), 8, 4, targets=nk.get_images(list(y), "L"))
    nk.Run(nn.Conv2d(1, 2, 1), data, nk.SGD(0.01), loss=loss).step(2)
    assert seen == {(torch.float32, 4)}


def test_a_volume_may_lack_its_channel_axis_and_other_shapes_are_refused(tmp_path):
    x, module = torch.rand(4, 1, 4, 6, 8), nn.Conv3d(1, 1, 3, padding=1)
    run = nk.Run(module, TensorDataset(x, x), nk.SGD(0.1), batch_size=4)
    volume, expected = x[0, 0].numpy(), module(x)[0, 0, ..., None].detach()
    for given, axes in (volume, None), (volume, "ZYX"), (volume[None], "CZYX"):
        np.testing.assert_allclose(run.predict(given, axes=axes), expected, atol=1e-6)
    for given in volume[None], x.movedim(1, -1).numpy():
        with pytest.raises(ValueError, match="channels last"):
            run.predict(given)
    assert run.predict(volume[0]).shape == (6, 8, 1)
    np.save(tmp_path / "a.npy", volume)
    np.testing.assert_allclose(run.predict(tmp_path / "a.npy"), expected, atol=1e-6)
    run.restore(tmp_path / "a.npy", tmp_path / "out")
    np.testing.assert_allclose(np.load(tmp_path / "out/a.npy"), expected[..., 0], atol=1e-6)


def test_a_loss_that_reads_the_original_module_is_refused():
    def penalised(output, target):
        return TF.mse_loss(output, target) + plain.weight.square().sum()

    with pytest.raises(ValueError, match="trains a copy"):
        nk.Run(plain := nn.Conv2d(3, 3, 1), small.crops(), nk.Adam(), loss=penalised)
    assert plain.weight.grad is None


@pytest.mark.parametrize(
    "make",
    [
        lambda n: nn.BCEWithLogitsLoss(pos_weight=torch.tensor([n])),
        lambda n: functools.partial(TF.huber_loss, delta=n),
    ],
)
def test_autosave_notices_other_settings_of_a_loss(tmp_path, make):
    def start(n):
        return nk.Run(Denoiser(), small.crops(), nk.Adam(), loss=make(n), directory=tmp_path)

    with start(1.0) as run:
        run.fit(steps=2)
    with pytest.raises(ValueError, match=r"was \[?1.0\]? and is now \[?5.0"):
        start(5.0)
    with start(1.0) as run:
        assert run.steps_done == 2


def test_tokens_and_one_number_for_each_sample():
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.last = nn.Embedding(9, 4), nn.LazyLinear(1)

        def forward(self, tokens):
            return self.last(self.words(tokens).flatten(1)).squeeze(1)

    x = torch.randint(9, (4, 5))
    run = nk.Run(
        Scorer(), TensorDataset(x, x.sum(1) / 40), nk.SGD(0.01), loss=nn.MSELoss(), batch_size=4
    )
    start = run.model
    assert_like_a_loop(
        run, start, lambda m: torch.optim.SGD(m.parameters(), 0.01), [(x, x.sum(1) / 40)] * 9
    )


def test_parts_that_were_put_in_evaluation_mode_stay_so():
    frozen, pretrained = Denoiser(), Denoiser().eval()
    frozen.encoder.eval()
    for module, count in (frozen, 0), (pretrained, 5):
        run = nk.Run(
            module, small.crops(), nk.Adam(), validation=small.held_out(), validate_every=2
        )
        run.fit(steps=5)
        assert run.model.encoder[1].num_batches_tracked == count


def test_a_forward_may_assign_its_weights():
    class Constrained(nn.Conv2d):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
            return super().forward(x)

    module, data = seeded(lambda: Constrained(3, 3, 1)), small.crops()
    run = nk.Run(module, data, nk.SGD(0.5), validation=small.held_out(), validate_every=3)
    assert_like_a_loop(
        run, module, lambda m: torch.optim.SGD(m.parameters(), 0.5), batches(data, 10)
    )


class Noisy(Denoiser):
    def forward(self, x):
        noise = torch.randn_like(x) + torch.rand(x.shape) + torch.normal(x, 1.0)
        return super().forward(TF.rrelu(x + noise / 50, training=True)[:, torch.randperm(3)])


def test_random_numbers_replay_while_another_thread_draws_its_own_undisturbed():
    run = nk.Run(
        Noisy(0.3), small.crops(), nk.Adam(), validation=small.held_out(), validate_every=7
    )
    expected = torch.rand(200_000, generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    run.start(steps=60)
    drawn = []
    while run.state == "running" and len(drawn) < len(expected):
        drawn.append(torch.rand(1).item())
        threading.Event().wait(0.0002)
    run.wait()
    assert drawn == expected[: len(drawn)].tolist()
    small.assert_same_run(run.replay(), run)
    other = nk.Run(run.fork(0).model, small.crops(), nk.Adam(), seed=1)
    other.step()
    assert other.history["loss"][0] != run.history["loss"][0]


def test_dropout_is_new_in_each_step_and_the_same_under_activation_checkpointing():
    class Saving(Denoiser):
        def forward(self, x):
            return self.decode(checkpoint(self.dropout, self.encode(x), use_reentrant=True))

    data, state = nk.Arrays(np.ones((2, 8, 8, 3)), batch_size=2), torch.get_rng_state()
    runs = [nk.Run(seeded(lambda k=kind: k(0.5)), data, nk.SGD(0.1)) for kind in (Denoiser, Saving)]
    for run in runs:
        run.fit(steps=5)
    small.assert_same_run(*runs)
    assert torch.equal(torch.get_rng_state(), state)
    runs[0].freeze()
    runs[0].fit(steps=4)
    assert len(set(runs[0].history["loss"][-4:])) == 4


def steered(**options):
    options = {"validation": small.held_out(), "validate_every": 10} | options
    run = nk.Run(
        options.pop("module", None) or Denoiser(0.2), small.crops(), small.two_groups(), **options
    )
    run.fit(steps=10)
    run.set("encoder", learning_rate=0.01)
    run.swap(nk.RMSProp(1e-3), "default")
    run.fit(steps=10)
    return run


def test_rewind_fork_the_rate_finder_and_the_profile():
    run = steered()
    whole = run.fork()
    assert set(run.find_learning_rate(steps=10).suggestions) == {"encoder", "default"}
    assert {"encoder.0", "decoder"} <= {row.layer for row in run.profile().rows}
    small.assert_same_run(run, whole)
    run.rewind(15)
    run.fit(steps=5)
    small.assert_same_weights(run, whole)
    assert isinstance(run.best.model, Denoiser)


def test_a_diverged_run_keeps_its_last_finite_weights_and_buffers():
    run = nk.Run(seeded(Denoiser), small.crops(), nk.SGD(1e6))
    with pytest.warns(UserWarning, match="diverged"):
        run.fit(steps=50)
    assert run.state == "diverged"
    assert all(tensor.isfinite().all() for tensor in run.model.state_dict().values())
    assert run.model.encoder[1].num_batches_tracked == run.steps_done


def test_an_error_in_forward_loses_nothing():
    def failing(output, target):
        assert not broken, "on purpose"
        return TF.mse_loss(output, target)

    broken = False
    run, other = (
        nk.Run(seeded(Denoiser), small.crops(), nk.Adam(), loss=failing) for _ in range(2)
    )
    run.fit(steps=3)
    broken = True
    with pytest.raises(AssertionError, match="on purpose"):
        run.fit(steps=3)
    broken = False
    run.fit()
    other.fit(steps=6)
    small.assert_same_run(run, other)


def test_a_checkpoint_takes_a_fresh_module_and_goes_on(tmp_path):
    run, path = steered(loss=nn.HuberLoss(delta=0.1)), tmp_path / "run.nbkit"
    run.save(path)
    given = {"data": small.crops(), "validation": small.held_out()}
    with pytest.raises(TypeError, match="Make a Denoiser as before, and pass it as model="):
        nk.Run.load(path, **given)
    with pytest.raises(TypeError, match=r"needs your HuberLoss.*loss="):
        nk.Run.load(path, model=Denoiser(0.2), **given)
    with pytest.raises(ValueError, match=r"delta was 0.1 and is now 1.0"):
        nk.Run.load(path, model=Denoiser(0.2), loss=nn.HuberLoss(), **given)
    with pytest.raises(ValueError, match="model does not fit"):
        nk.load_model(path, model=Awkward())
    with pytest.warns(UserWarning, match=r"p=0.2.*is now.*p=0.5"):
        small.assert_same_weights(nk.load_model(path, model=Denoiser(0.5)), run)
    loaded = nk.Run.load(path, model=Denoiser(0.2), loss=nn.HuberLoss(delta=0.1), **given)
    for each in run, loaded:
        each.fit(steps=10)
    small.assert_same_run(loaded, run)
    small.assert_same_run(loaded.replay(), run)
    run.save_weights(tmp_path / "weights")
    Denoiser().load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    run.report(tmp_path / "report.html")
    assert "ConvTranspose2d" in (tmp_path / "report.html").read_text()
    with pytest.raises(ValueError, match=r"Call to_script\(path\)"):
        run.to_script()


def test_autosave_goes_on_though_the_constructor_draws_other_weights(tmp_path):
    first = steered(directory=tmp_path)
    second = nk.Run(
        Denoiser(0.2),
        small.crops(),
        small.two_groups(),
        directory=tmp_path,
        validation=small.held_out(),
        validate_every=10,
    )
    small.assert_same_run(second, first)
    small.assert_same_run(second.replay(), first)
    with pytest.raises(ValueError, match=r"different run.*dropout"):
        steered(directory=tmp_path, module=Denoiser(0.4))


def test_restore_keeps_the_units_and_so_does_a_conversion(tmp_path):
    counts = [picture.astype(np.uint16) * 9 + 100 for picture in small.pictures(2, 21, 27)]
    data = nk.Crops(nk.get_images(counts), 8, 4, normalize="percentile")
    run = nk.Run(seeded(Denoiser), data, nk.Adam(0.01))
    run.fit(steps=20)
    converted = nk.from_torch(run.model, (8, 8, 3))
    np.testing.assert_allclose(run.predict(counts[0]), converted.predict(counts[0]), atol=1e-6)
    run.restore(counts, tmp_path)
    written = nk.get_images(tmp_path)[0]
    np.testing.assert_allclose(written, run.predict(counts[0]).clip(0), atol=1e-5)
    assert json.loads(run.model.nbkit_trained_on)["shape"] == [8, 8, 3]


@pytest.mark.parametrize("is_local", [True, False])
def test_a_large_image_goes_in_tiles_only_if_they_do_not_show(is_local, monkeypatch):
    monkeypatch.setattr(predictor, "CORE", 384)
    layers = [nn.Conv2d(1, 2, 7, 2, 9, 3), nn.ReLU() if is_local else nn.InstanceNorm2d(2)]
    module = seeded(lambda: nn.Sequential(*layers, nn.ConvTranspose2d(2, 1, 4, 2, 1)))
    run = nk.Run(module, nk.Arrays(np.random.rand(2, 8, 8, 1), batch_size=2), nk.Adam())
    image, sizes, forward = (
        np.random.rand(700, 1000, 1).astype("f"),
        [],
        predictor.TorchPredictor.forward,
    )
    monkeypatch.setattr(
        predictor.TorchPredictor,
        "forward",
        lambda self, x: sizes.append(x.size) or forward(self, x),
    )
    expected = module(torch.tensor(image).movedim(-1, 0)[None])[0].movedim(0, -1).detach()
    np.testing.assert_allclose(run.predict(image), expected, atol=1e-5)
    assert (max(sizes) < image.size) == is_local


def test_a_sweep():
    def make(rate):
        return nk.Run(seeded(Denoiser), small.crops(), nk.Adam(rate), validation=small.held_out())

    sweep = nk.sweep(make, {"rate": [1e-6, 1e-2]}, steps=20)
    sweep.wait()
    alone = make(1e-2)
    alone.fit(steps=20)
    small.assert_same_weights(sweep.best.run, alone)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda: Denoiser().double()}, r"module.float\(\)"),
        ({"model": lambda: Denoiser().requires_grad_(False)}, "no parameters to train"),
        ({"model": lambda: nn.Conv2d(1, 3, 1)}, r"cannot take a batch of shape \(2, 3, 8, 8\)"),
        ({"model": lambda: nn.Conv2d(3, 1, 1)}, "the targets have"),
        ({"loss": lambda o, t: (o - t) ** 2}, r"Take its .mean\(\)"),
        ({"loss": lambda o, t: (o - t).mean().detach()}, "does not depend on any parameter"),
        ({"loss": nn.L1Loss}, r"loss=L1Loss\(\)"),
        ({"model": lambda: nk.Conv(3, 1), "loss": nn.L1Loss()}, "Use one of loss='mse', 'l1'"),
        ({"data": [{"image": torch.ones(3, 8, 8)}], "batch_size": 1}, "Pass training_step="),
        ({"optimizer": torch.optim.Adam(Denoiser().parameters())}, r"nk.Adam\(1e-3\)"),
        ({"optimizer": {"encodr": nk.Adam()}}, "Did you mean 'encoder'"),
    ],
)
def test_mistakes_are_explained(changes, message):
    given = {"model": Denoiser, "data": small.crops(), "optimizer": nk.Adam()} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        nk.Run(**given | {"model": given["model"]()})


@pytest.mark.filterwarnings("ignore:Part of this run was computed", "ignore:The source of")
@pytest.mark.filterwarnings("ignore:Computed again")  # PyTorch rounds otherwise on other CPUs.
def test_stored_runs_go_on_with_the_same_batches():
    files, data = Path(__file__).parents[2] / "files", stored_dataset()
    module = nk.Run.load(files / "version-3-pytorch.nbkit", data, model=Denoiser())
    np.testing.assert_allclose(module.replay().history["loss"], module.history["loss"], rtol=1e-4)
    converted = nk.load_model(files / "version-3-converted.nbkit")
    image = np.random.default_rng(0).random((12, 20, 3), np.float32)
    np.testing.assert_allclose(converted.predict(image), module.predict(image), atol=1e-5)

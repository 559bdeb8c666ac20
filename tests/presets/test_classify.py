"""The preset "classify": its classes, its held-out images, its models and its table."""

import copy
import csv
import runpy
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn import metrics as sk
from torch import nn

import nbkit as nk
from nbkit import cli
from nbkit.run import view_of
from nbkit.run.reporting.figures import display_of
from tests.support import classes, small
from tests.support.torch_modules import seeded

pytestmark = pytest.mark.usefixtures("in_tmp_path")
NAMES = ["across", "down", "spots"]
QUICK = {"size": 12, "batch_size": 8, "steps": 6}


def sides(run):
    recipe = view_of(run).recipe
    return recipe.data, recipe.validation


def counts(data):
    return dict(Counter(data.classes[label] for label in data.labels))


def table(path="out/predictions.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def backbone(outputs=10, channels=3):
    layers = nn.Conv2d(channels, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, outputs))


def test_it_learns_unbalanced_classes_of_mixed_sizes_and_every_result_agrees():
    folder = classes.write("set", {"across": 60, "down": 10, "spots": 15})
    run = nk.preset("classify", folder, size=16, batch_size=16, steps=100)
    run.fit()
    train, held_out = sides(run)
    assert run.classes == NAMES
    assert counts(held_out) == {"across": 12, "down": 2, "spots": 3}
    assert not {*train.images.names} & {*held_out.images.names}
    drawn = np.bincount(np.concatenate([train.batch(n)[1][:, 0] for n in range(60)]).astype(int))
    assert drawn.min() > 0.8 * drawn.max()

    classes.write("test", seed=1)
    scores, report = run.evaluate("test"), run.restore("test", "out")
    heading, *rows = table()
    assert (report.written, len(rows)) == (["predictions.csv"], 30)
    assert heading == ["file", "class", "probability", "p(across)", "p(down)", "p(spots)"]
    true, found = [row[0].split("/")[0] for row in rows], [row[1] for row in rows]
    shares = np.array([row[3:] for row in rows], float)
    assert scores["accuracy"] == pytest.approx(sk.accuracy_score(true, found))
    assert scores["accuracy"] > 0.85
    assert scores["auc"] == pytest.approx(sk.roc_auc_score(true, shares, multi_class="ovr"), 1e-2)
    for key, score in ("recall", sk.recall_score), ("precision", sk.precision_score):
        assert [scores[f"{key}/{n}"] for n in NAMES] == pytest.approx(
            score(true, found, average=None)
        )
    for row, own in zip(rows[::7], shares[::7], strict=True):
        for given in f"test/{row[0]}", np.array(Image.open(f"test/{row[0]}")):
            np.testing.assert_allclose(run.predict(given), own, atol=1e-6)
    assert run.evaluate()["auc"] == pytest.approx(run.history["validation/auc"][-1])


def test_a_run_rewinds_loads_resumes_and_is_written_as_a_script():
    run = nk.preset("classify", classes.write("set"), directory="run", **QUICK)
    run.step(2)
    run.set_data(flip=True, batch_size=5)
    run.exclude(run.hardest(1))
    run.fit()
    run.report("report.html")
    run.to_script("again.py")
    small.assert_same_weights(runpy.run_path("again.py")["run"], run)
    small.assert_same_weights(run.replay(), run)
    run.close()
    for again in nk.Run.load("run"), nk.preset("classify", "set", directory="run", **QUICK):
        again.rewind(4)
        again.fit()
        small.assert_same_weights(again, run)
        assert (again.classes, again.best.metrics) == (NAMES, run.best.metrics)
    np.testing.assert_array_equal(
        *(m.predict("set/down/1.png") for m in (nk.load_model("run"), run))
    )
    Path("set/spots/0.png").rename("set/down/z.png")
    with pytest.raises(ValueError, match="holds a different run"):
        nk.preset("classify", "set", directory="run", **QUICK)


def test_rows_of_a_batch_can_be_made_apart_and_only_training_moves_them():
    data = nk.LabelledImages(classes.write("set"), (10, 16), 6, flip=True, balance=False)
    x, y = data.batch(3, seed=2)
    part = np.empty((2, 10, 16, 3), "f"), np.empty((2, 1), "f")
    data.fill_some_rows(3, 2, 4, *part)
    np.testing.assert_array_equal(part[0], x[4:])
    np.testing.assert_array_equal(part[1], y[4:])
    still = nk.LabelledImages("set", (10, 16), 30, augment=False, balance=False)
    whole = {
        (np.float32(Image.open(f"set/{name}").resize((16, 10), Image.BILINEAR)).tobytes(), label)
        for name, label in zip(still.images.names, still.labels, strict=True)
    }
    assert {
        ((255 * a).round().tobytes(), b[0]) for a, b in zip(*still.batch(0), strict=True)
    } == whole
    assert not {(255 * a).round().tobytes() for a in x} <= {pixels for pixels, _ in whole}


def test_folders_named_train_and_val_are_kept_and_test_is_left_alone():
    for seed, part in enumerate(["Train", "val", "test"]):
        classes.write(f"set/{part}", dict.fromkeys(NAMES, 5 - seed), seed)
    with pytest.warns(UserWarning, match="Left out 9 images, such as test/across"):
        run = nk.preset("classify", "set", **QUICK)
    assert list(map(counts, sides(run))) == [dict.fromkeys(NAMES, n) for n in (5, 4)]
    assert run.evaluate("set/test")["count/down"] == 3
    shutil.rmtree("set/test")
    shutil.rmtree("set/val/down")
    assert "lack 1 class" in repr(nk.preset("classify", "set", **QUICK).evaluate())
    Path("set/val/spots").rename("set/val/Spots")
    with pytest.raises(ValueError, match=r"none of the classes. Did you mean 'spots'"):
        nk.preset("classify", "set", **QUICK)
    with pytest.raises(ValueError, match="train and val, which are no classes"):
        nk.LabelledImages("set", 8, 4)


def test_classes_are_chosen_and_found_in_a_zip_and_in_deeper_folders():
    classes.write("down/set")
    Path("down/set/down/more").mkdir()
    Path("down/set/down/0.png").rename("down/set/down/more/0.png")
    shutil.copy("down/set/down/1.png", "down/set/loose.png")
    shutil.make_archive("set", "zip", ".", "down")
    with pytest.warns(UserWarning, match="loose.png: they are in no class's folder"):
        run = nk.preset("classify", "set.zip", classes=["spots", "down"], **QUICK)
    assert run.classes == ["spots", "down"]
    assert list(map(counts, sides(run))) == [{"down": 8, "spots": 8}, {"down": 2, "spots": 2}]


def test_copies_and_the_slices_of_a_stack_stay_on_one_side():
    folder, rng = classes.write("set", {"across": 6, "down": 6}), np.random.default_rng(0)
    for path in [*folder.glob("across/*.png")]:
        shutil.copy(path, path.with_stem(f"again{path.stem}x"))
    for name in "spots", "stacks":
        (folder / name).mkdir()
        for number in range(1 if name == "spots" else 4):
            stack = rng.integers(0, 255, (5, 20, 20), np.uint8)
            tifffile.imwrite(folder / name / f"{number}.tif", stack, metadata={"axes": "ZYX"})
    with pytest.warns(UserWarning, match="'spots' are frames of one scene"):
        _, held_out = sides(nk.preset("classify", folder, **QUICK))
    assert counts(held_out) == {"across": 2, "down": 1, "spots": 1, "stacks": 5}
    assert f"across/again{Path(held_out.images.names[0]).stem}x.png" == held_out.images.names[1]


def test_a_damaged_image_is_named_and_neither_trained_on_nor_scored():
    for seed, part in enumerate(["train", "val"]):
        path = classes.write(f"set/{part}", dict.fromkeys(NAMES, 3), seed) / "down/1.png"
        path.write_bytes(path.read_bytes()[:-300])
    run = nk.preset("classify", "set", **QUICK)
    with pytest.warns(UserWarning, match="down/1.png cannot be read") as warned:
        run.fit()
    assert len(warned) == 2
    assert run.evaluate()["count/down"] == 2
    assert run.evaluate()["accuracy"] == run.history["validation/accuracy"][-1]
    for _ in range(2):
        with pytest.warns(UserWarning, match="Could not restore down/1.png"):
            assert list(run.restore("set/val", "out").failed) == ["down/1.png"]
    assert len(table()) == 9


def test_the_table_keeps_text_as_text_and_replaces_only_its_own():
    names = ["-1", "=SUM(1)", 'ä, "b"']
    run = nk.preset("classify", classes.write("set", dict.fromkeys(names, 3)), **QUICK)
    assert run.restore("set", "out").written == run.restore("set", "out").skipped
    assert table()[0][3:] == [f"p({name})" for name in names]
    assert [row[0] for row in table()[1::3]] == ["'-1/0.png", "'=SUM(1)/0.png", 'ä, "b"/0.png']
    assert {row[1] for row in table()[1:]} <= {"-1", "'=SUM(1)", 'ä, "b"'}
    before = table()
    run.fit()
    assert run.restore("set", "out").written
    assert table() != before
    Path("set/-1/0.png").unlink()
    assert run.restore("set", "out").written
    assert len(table()) == 9
    with pytest.raises(FileExistsError, match=r"is the result for ../set"):
        run.restore("set/-1", "out")
    assert run.restore("set/-1", "out/one.csv").written == ["one.csv"]
    Path("out/predictions.csv").write_text("notes")
    with pytest.raises(FileExistsError, match="has been changed"):
        run.restore("set", "out")
    assert Path("out/predictions.csv").read_text() == "notes"


def test_fine_tuning_is_a_plain_loop_on_images_normalised_as_the_module_asks():
    module = seeded(backbone).eval()
    module.pretrained_cfg = {"input_size": (3, 14, 18), "mean": (0.5, 0.4, 0.3), "std": (0.5,) * 3}
    run = nk.preset("classify", classes.write("set"), model=module, batch_size=8, steps=20)
    assert (list(run.optimizers), module[5].out_features) == (["default", "5"], 10)
    run.freeze("default")
    run.step(10)
    run.unfreeze("default")
    run.fit()

    plain, data = copy.deepcopy(module), sides(run)[0]
    plain[5] = nn.Linear(6, 3)
    nn.init.zeros_(plain[5].weight), nn.init.zeros_(plain[5].bias)
    groups = [{"params": part.parameters()} for part in (plain[:5], plain[5])]
    optimizer = torch.optim.Adam(groups)
    for step in range(20):
        plain.train(step >= 10)[:5].requires_grad_(step >= 10)
        for group, name in zip(optimizer.param_groups, run.optimizers, strict=True):
            group["lr"] = float(run.history[f"learning_rate/{name}"][step])
        x, y = map(torch.tensor, data.batch(step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(x.permute(0, 3, 1, 2)), y[:, 0].long()).backward()
        optimizer.step()
    for key, value in run.model.state_dict().items():
        if key != "0.bias":  # Before a BatchNorm its gradient is rounding, which Adam magnifies.
            torch.testing.assert_close(value, plain.state_dict()[key], atol=2e-4, rtol=1e-3)

    picture = np.array(Image.open("set/down/0.png").resize((18, 14), Image.BILINEAR)) / 255
    x = torch.tensor((picture - (0.5, 0.4, 0.3)) / 0.5).float().permute(2, 0, 1)[None]
    expected = run.model(x).softmax(1)[0].detach()
    np.testing.assert_allclose(run.predict("set/down/0.png"), expected, atol=1e-6)
    run.save("run.nbkit")
    small.assert_same_weights(nk.Run.load("run.nbkit", model=module), run)
    assert nk.load_model("run.nbkit", model=module)[5].out_features == 3


@pytest.mark.parametrize("channels", [None, 1, 3])
def test_dim_grey_images_of_16_bits_fill_the_range_of_any_model(channels):
    rng = np.random.default_rng(0)
    for number in range(12):
        path = Path(f"set/{number % 2}/{number}x.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        counts = 100 + 500 * classes.pattern(number % 2, rng, (20, 24))[..., 0]
        tifffile.imwrite(path, counts.astype(np.uint16))
    run = nk.preset("classify", "set", model=channels and backbone(2, channels), **QUICK)
    run.fit()
    held_out = sides(run)[1]
    x, _ = next(held_out.whole_pairs())
    assert x.shape == (12, 12, channels or 1)
    assert 0.1 < x.std() < 2
    path = f"set/{held_out.images.names[0]}"
    logits = view_of(run).model()(x)
    run.restore(path, "out")
    for found in run.predict(path), run.predict(tifffile.imread(path)), table()[1][3:]:
        np.testing.assert_allclose(np.float32(found), torch.tensor(logits).softmax(0), atol=1e-5)


def test_an_image_whose_output_is_not_finite_gets_no_row():
    model = nk.preset("classify", classes.write("set"), **QUICK).model
    model.load_state_dict(
        {k: v * np.nan if "weight" in k else v for k, v in model.state_dict().items()}
    )
    with pytest.warns(UserWarning, match="output is not finite"):
        report = model.restore("set", "out")
    assert (report.written, len(report.failed)) == ([], 30)


def test_the_heads_group_has_no_inner_layer_of_the_same_name():
    module = nn.Sequential(backbone(4), nn.Linear(4, 9))
    run = nk.preset("classify", classes.write("set"), model=module, **QUICK)
    run.freeze("default")
    run.fit()
    assert list(run.optimizers) == ["default", "1.*"]
    assert torch.equal(run.model[0][1].weight, module[0][1].weight)


def test_the_schedule_ends_with_the_run_also_with_accumulate_and_a_training_step():
    def step(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)

    options = {"model": backbone(), **QUICK}
    plain = nk.preset("classify", classes.write("set"), **options)
    own = nk.preset("classify", "set", accumulate=2, training_step=step, **options)
    for run in plain, own:
        run.fit()
    np.testing.assert_allclose(*(run.history["learning_rate/5"] for run in (plain, own)), 1e-6)
    assert own.restore("set", "out").written


def test_panels_draw_a_photo_in_its_own_colours():
    run = nk.preset("classify", classes.write("set"), model=backbone(), **QUICK)
    display, held_out = display_of(view_of(run).recipe), sides(run)[1]
    x, _ = next(held_out.whole_pairs())
    photo = Image.open(f"set/{held_out.images.names[0]}").resize((12, 12), Image.BILINEAR)
    np.testing.assert_array_equal(display.fitted(display.inputs, x).rgb(x), photo)
    with pytest.raises(ValueError, match="takes 3 channels"):
        run.predict(np.zeros((9, 9, 4), np.uint8))


def test_a_mean_and_a_deviation_can_be_given():
    moments = {"mean": 0.5, "std": [0.5, 0.25, 0.5]}
    runs = [
        nk.preset("classify", classes.write("set"), model=backbone(3), normalize=given, **QUICK)
        for given in (moments, None)
    ]
    scaled, plain = (sides(run)[0].batch(0)[0] for run in runs)
    np.testing.assert_allclose(scaled, (plain - 0.5) / moments["std"], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "set/down"}, "at least two classes. Put each class's images in a folder"),
        ({"classes": ["down", "up"]}, "no images of the class 'up'"),
        ({"classes": [0, 1]}, "must name two or more folders"),
        ({"classes": None}, "'spots' has only one image"),
        ({"model": "resnet18"}, "model must be a torch.nn.Module"),
        ({"model": backbone().append(nn.Softmax(1))}, "last layer with 2 outputs, and no softmax"),
        ({"model": backbone()[:3]}, "one row of logits for each image"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(9, 2))}, "pass that as size="),
        ({"model": nk.Sequential(nk.Flatten(), nk.Dense(5))}, "Give it 2 outputs"),
        ({"model": backbone(), "model_size": "large"}, "With model=, leave it out"),
        ({"normalize": {"mean": 128, "std": 64}}, "values in 0..1"),
        ({"targets": "set"}, "targets= is for the task 'pairs'"),
        ({"task": "denoise", "classes": None, "model": backbone()}, "for the task 'classify'"),
    ],
)
def test_mistakes_name_their_fix(options, message):
    classes.write("set", {"across": 3, "down": 3, "spots": 1})
    given = {"task": "classify", "source": "set", "classes": NAMES[:2]}
    with pytest.raises((TypeError, ValueError), match=message):
        nk.preset(**given | QUICK | options)


def test_the_command_line_trains_and_writes_the_table(capsys):
    classes.write("set", dict.fromkeys(["1", "2", "3"], 15))
    train = "train set --task classify --size 16 --batch-size 8 --steps 80 --directory run"
    assert cli.main([*train.split(), "--classes", "2", "1"]) == 0
    said = capsys.readouterr().out
    assert "100.0% right (guessing: 50.0%), AUC 1.000." in said
    assert "2: 3 images, recall 100%, precision 100%" in said
    assert "The model is better than guessing." in said
    assert cli.main(["restore", "run", "set/1", "out"]) == 0
    assert {row[1] for row in table()[1:]} == {"1"}


def test_a_stored_run_will_get_the_batches_that_it_had():
    """What is drawn may change only with the sampler's version."""
    for number in range(6):
        Path(f"set/{number % 2}").mkdir(parents=True, exist_ok=True)
        np.save(f"set/{number % 2}/{number}.npy", np.arange(64, dtype="u1").reshape(8, 8) + number)
    x, y = nk.LabelledImages("set", 8, 6, flip=True).batch(5, seed=1)
    assert (y[:, 0].tolist(), (255 * x[:, 3, 2, 0]).round().tolist()) == (
        [0, 0, 1, 0, 1, 0],
        [19, 28, 39, 35, 22, 22],
    )


@pytest.mark.parametrize(
    ("training", "held_out", "test"),
    [
        ("training_set/{}", "Validation Set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_val/seg_val/{}", "seg_pred/seg_pred"),
        ("trainset/{}", "valData/{}", "unlabelled"),
        ("{}/train", "{}/val", "{}/test"),
    ],
)
def test_a_division_is_kept_however_its_folders_are_named(training, held_out, test):
    for pattern, count in (training, 3), (held_out, 2), (test, 1):
        for name in "cat", "dog":
            (folder := Path("set", pattern.format(name))).mkdir(parents=True, exist_ok=True)
            for n in range(count):
                noise = np.random.default_rng([count, n, ord(name[0])]).bytes(144)
                Image.frombytes("L", (12, 12), noise).save(folder / f"{name}{n}.png")
    with pytest.warns(UserWarning, match="Left out 2 images.*not for training"):
        run = nk.preset("classify", "set", **QUICK)
    assert list(map(counts, sides(run))) == [{"cat": 3, "dog": 3}, {"cat": 2, "dog": 2}]


def test_trains_and_test_tubes_are_classes_and_two_training_folders_are_refused():
    classes.write("set")
    Path("set/across").rename("set/train")
    Path("set/down").rename("set/test_tube")
    assert nk.preset("classify", "set", **QUICK).classes == ["spots", "test_tube", "train"]
    for seed, name in enumerate(["train", "train_extra", "val"]):
        classes.write(f"divided/{name}", seed=seed)
    with pytest.raises(ValueError, match=r"Both train and train_extra .* validation="):
        nk.preset("classify", "divided", **QUICK)


def test_a_model_that_goes_on_at_another_size_predicts_at_that_size():
    first = nk.preset("classify", classes.write("set"), **QUICK)
    assert sides(nk.preset("classify", "set", model=first.model))[0].size == (12, 12)
    run = nk.preset("classify", "set", model=first.model, **QUICK | {"size": 20})
    run.fit()
    run.save("larger.nbkit")
    held_out = sides(run)[1]
    expected = torch.tensor(run.model(held_out.fixed_batch_of(0)[0])).softmax(1)[0]
    for model in run, nk.load_model("larger.nbkit"), nk.Run.load("larger.nbkit"):
        found = model.predict(Path("set", held_out.images.names[0]))
        np.testing.assert_allclose(found, expected, atol=1e-6)

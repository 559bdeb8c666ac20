"""Excluding held-out images, against runs that never had them."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.reporting.figures import LossCurves
from nbkit.run.state.history import best_step
from tests.support import classes, objects, small

WRONG = "held out: image 1"


def pairs_run(kept=(0, 1, 2), **options):
    """Its second held-out target is the negative, on which a worse model scores better."""
    inputs = small.pictures(3, 8, 8, seed=1)
    targets = [inputs[0], 255 - inputs[1], inputs[2]]
    held_out = nk.get_images(inputs).with_targets(nk.get_images(targets))[list(kept)]
    data = nk.Crops(small.pictures(4, 8, 8), 8, 4, targets=small.pictures(4, 8, 8))
    options = {"validation": held_out, "validate_every": 5} | options
    return nk.Run(nk.Conv(3, 1), data, nk.Adam(0.03), **options)


def without_notes(scores):
    return {key: value for key, value in scores.items() if "excluded" not in key}


def test_a_wrong_held_out_pair_is_found_and_leaves_the_scores():
    run, clean = pairs_run(), pairs_run((0, 2))
    run.fit(60, progress=False)
    assert run.hardest(1, held_out=True)[0][0] == WRONG
    run.exclude(run.hardest(1, held_out=True))
    assert run.excluded == [WRONG]
    assert WRONG not in dict(run.hardest(held_out=True))
    run.fit(10, progress=False)
    clean.fit(70, progress=False)
    small.assert_same_weights(run, clean)
    assert without_notes(run.evaluate()) == clean.evaluate()
    assert "1 held-out sample was excluded" in repr(run.evaluate())
    for key in "validation/loss", "validation/psnr":
        np.testing.assert_array_equal(run.history[key][-2:], clean.history[key][-2:])
    run.include(run.excluded)
    (whole := pairs_run()).fit(70, progress=False)
    assert run.evaluate() == whole.evaluate()


def test_a_report_says_if_its_scores_are_from_before_an_exclusion(tmp_path):
    (run := pairs_run()).fit(5, progress=False)
    run.exclude(WRONG)
    for words in "excluded or put back since", "1 held-out sample was excluded":
        run.report(tmp_path / "report.html")
        assert words in (tmp_path / "report.html").read_text()
        run.step(5)


def test_the_best_model_is_scored_again_and_every_way_back_finds_it(tmp_path):
    run, clean = pairs_run(), pairs_run((0, 2))
    run.fit(30, progress=False)
    clean.fit(30, progress=False)
    first = run.best
    run.exclude(WRONG)
    run.set(learning_rate=5.0)
    run.fit(10, progress=False)
    assert run.best.step == first.step == best_step(run.history, view_of(run).recipe.monitor)
    assert run.best.metrics["loss"] == clean.history["validation/loss"][first.step // 5]
    rescored = run.best.metrics
    run.set(learning_rate=0.05)
    run.reset()
    run.fit(400, progress=False)
    assert run.best.step > 40
    run.save(tmp_path / "run.nbkit")
    small.assert_same_run(run, run.replay(progress=False))
    recipe = view_of(run).recipe
    loaded = nk.Run.load(tmp_path / "run.nbkit", recipe.data, validation=recipe.validation)
    assert loaded.evaluate() == run.evaluate()
    loaded.rewind(40)
    assert (loaded.best.step, loaded.best.metrics) == (first.step, rescored)
    loaded.rewind(30)
    assert (loaded.excluded, loaded.best.metrics) == ([], first.metrics)
    with pytest.warns(UserWarning, match="not validated"):
        assert nk.Run.load(tmp_path / "run.nbkit", recipe.data).excluded == [WRONG]


@pytest.mark.parametrize("seed", range(4))
def test_the_best_model_follows_from_the_edits_whatever_was_rewound(seed):
    rng, run = np.random.default_rng(seed), pairs_run()
    for _ in range(10):
        run.step(int(rng.integers(1, 12)))
        run.set(learning_rate=float(rng.choice([0.01, 1])))
        (run.include if rng.random() < 0.4 else run.exclude)(f"held out: {rng.integers(2)}")
        if rng.random() < 0.4:
            run.rewind(max(run.steps_done - int(rng.integers(12)), 0))
    run.fit(1, progress=False)
    again = run.replay(progress=False)
    small.assert_same_run(run, again)
    assert (run.best.step, run.best.metrics) == (again.best.step, again.best.metrics)
    small.assert_same_weights(run.best, again.best)


def test_early_stopping_and_the_plots_keep_scores_of_other_images_apart():
    run = pairs_run(callbacks=[nk.early_stopping(patience=3)])
    run.set(learning_rate=0.003)
    run.exclude(WRONG)
    run.fit(40, progress=False)
    run.include(WRONG)
    run.exclude("held out: 0")  # As many as before, and the loss leaps up.
    run.fit(15, progress=False)
    assert "stop()" not in map(str, run.edits)
    assert run.history["validation/loss"][-3:].min() > run.history["validation/loss"][-4]
    shown = LossCurves(view_of(run).recipe).data(*view_of(run).snapshot())
    gaps = shown.validation.epochs[np.isnan(shown.validation.values)]
    assert (gaps * view_of(run).status.steps_per_epoch).tolist() == [5, 45]
    assert shown.label == "held out, 1 excluded"
    (other := pairs_run()).fit(55, progress=False)
    texts = nk.compare([run, other]).figure().findobj(lambda artist: hasattr(artist, "get_text"))
    assert any("held-out examples differ" in text.get_text() for text in texts)


def test_names_are_looked_for_in_both_sets(tmp_path):
    for number, picture in enumerate(small.pictures(5)):
        Image.fromarray(picture[: 4 if number == 2 else None]).save(tmp_path / f"cell_{number}.png")
    images = nk.get_images(tmp_path)
    with pytest.warns(UserWarning, match="cell_2"):
        run = small.run(data=nk.Crops(images[:3], 8, 2), validation=images[3:])
    run.exclude("cell_4.png")
    assert run.excluded == ["held out: cell_4.png"]
    for name, words in [
        ("cell_3.pgn", "Did you mean 'cell_3.png'"),
        ("cell_2.png", "'cell_2.png' is skipped"),
        (2, "'cell_2.png' is skipped"),
        ("held out: cell_0.png", "'cell_0.png' is not held out"),
        ("cell_3.png", "nothing to score"),
    ]:
        with pytest.raises(ValueError, match=words):
            run.exclude(name)
    assert len(run.edits) == 1
    (both := pairs_run()).exclude("image 1")
    assert both.excluded == ["image 1"]


def arrays(kept, tmp_path):
    x = np.random.default_rng(0).random((12, 3), np.float32)
    held_out = nk.Arrays(x[8:][kept], x[8:][kept], batch_size=4)
    return nk.Run(
        nk.Dense(3), nk.Arrays(x[:8], x[:8], batch_size=4), nk.Adam(), validation=held_out
    )


def datasets(kept, tmp_path):
    x = torch.rand(12, 3, generator=torch.Generator().manual_seed(0))
    data, held_out = (torch.utils.data.TensorDataset(part, part) for part in (x[:8], x[8:][kept]))
    return nk.Run(nk.Dense(3), data, nk.Adam(), batch_size=4, validation=held_out)


def folders(kept, tmp_path):
    data = nk.LabelledImages(classes.write(tmp_path / "a", {"across": 2, "down": 2}), 8, 2)
    held_out = nk.get_images(classes.write(tmp_path / "b", {"across": 2, "down": 2}, 1))[kept]
    model = nk.Sequential(nk.Flatten(), nk.Dense(2))
    return nk.Run(model, data, nk.Adam(), loss="cross_entropy", validation=held_out)


def volumes(kept, tmp_path):
    return small.volume_run(validation=nk.get_images(small.stack((4, 8, 8), seed=2), "auto")[kept])


def instances(kept, tmp_path):
    labels = [objects.balls((16, 16), 3, 3, seed).astype(np.uint16) for seed in range(6)]
    images = nk.get_images(list(map(objects.picture, labels)), "auto")
    pairs = images.with_targets(nk.get_images(labels, "labels"))
    data = nk.Crops(pairs[:2], 16, 2, instances=True, normalize=True)
    return nk.Run(nk.Conv(2, 3), data, nk.Adam(0.1), loss="bce", validation=pairs[2:][kept])


@pytest.mark.parametrize("make", [arrays, datasets, folders, volumes, instances])
def test_every_kind_of_data_scores_as_if_it_never_had_the_sample(make, tmp_path):
    run, clean = make([0, 1, 2, 3], tmp_path), make([0, 2, 3], tmp_path)
    run.exclude("held out: 1")
    for each in run, clean:
        each.fit(2, progress=False)
    np.testing.assert_equal(without_notes(run.evaluate()), dict(clean.evaluate()))
    assert run.history["validation/loss"][-1] == clean.history["validation/loss"][-1]
    assert len(run.hardest(held_out=True)) == 3


def test_a_script_excludes_the_same_held_out_array(tmp_path):
    run = pairs_run((2, 0, 1))
    run.step(3)
    run.exclude(WRONG)
    run.fit(7, progress=False)
    run.to_script(tmp_path / "again.py")
    again = runpy.run_path(str(tmp_path / "again.py"), run_name="__main__")["run"]
    assert again.evaluate() == run.evaluate()

"""The table of the runs that are saved under a folder."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nbkit as nk
from nbkit.experiments.comparison import RunAtStep, by_seed, described
from nbkit.experiments.relatives import Relatives
from tests.support import modules, small

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FILES = Path(__file__).parent.parent / "files"


def test_runs_and_forks_are_listed_with_their_scores_and_can_be_loaded():
    options = {"validation": small.held_out(), "validate_every": 5}
    runs = [small.run(nk.Adam(r), directory=f"runs/{r}", **options) for r in (0.01, 0.002)]
    for run in runs:
        run.fit(10, progress=False)
    fork = Relatives(runs[0]).fork(runs[0], 5, keep_labels=False)
    fork.set(rate_scale=0.5)
    fork.step(2)
    fork.set_data(noise=0.2)  # Saving this edit is put off.
    table = nk.experiments("runs")
    frame = pd.DataFrame(table.to_dict()).set_index("name")
    assert list(frame.index) == ["0.002", "0.01", "0.01/forks/fork at 5"]
    assert list(frame["steps"]) == [10, 10, 7]
    assert list(frame["optimizer.learning_rate"]) == [0.002, 0.01, 0.01]
    assert frame.loc["0.01", "validation/psnr"] == runs[0].history["validation/psnr"][-1]
    assert frame["parent"].iloc[2] == "0.01"
    assert frame["edits"].iloc[2] == "5: set(rate_scale=0.5); 7: set_data(noise=0.2)"
    assert table[["0.01", 2]].differences == []
    small.assert_same_run(table[2].load(small.crops(), validation=small.held_out()), fork)
    small.assert_same_weights(nk.load_model(table["0.002"]), runs[1])
    with pytest.raises(KeyError, match=r"No saved run is called '0.02'"):
        table["0.02"]


def wider():
    return nk.Autoencoder(nk.Encoder([8], 4), nk.Decoder([6], 3))


def trained():
    (run := small.run()).step(1)
    return run.model


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (dict, []),
        (lambda: {"seed": 1}, ["seed"]),
        (lambda: {"ema": 0.9}, ["ema"]),
        (lambda: {"loss": "l1"}, ["loss"]),
        (lambda: {"optimizer": nk.SGD(2e-3)}, ["optimizer"]),
        (lambda: {"model": wider()}, ["model.encoder.hidden"]),
        (lambda: {"model": trained()}, ["starting weights"]),
        (lambda: {"data": small.crops(noise=0.1)}, ["data.noise"]),
        (lambda: {"data": small.crops(augment=False)}, ["data.augment"]),
        (lambda: {"validation": small.pictures(2, seed=5)}, ["validation.images"]),
    ],
)
def test_the_differences_are_what_was_changed_and_nothing_that_follows(change, expected):
    for name, changes in ("a", {}), ("b", change()):
        parts = {"model": small.model(), "data": small.crops(), "optimizer": nk.Adam(2e-3)}
        nk.Run(**parts | {"validation": small.held_out()} | changes).save(f"{name}.nbkit")
    table = nk.experiments()
    assert table.differences == expected
    assert pd.DataFrame(table.to_dict()).shape[1] == 7 + len(expected)


def test_runs_whose_code_reads_other_values_differ_and_are_not_averaged_as_seeds():
    def make(weight, seed):
        return small.run(loss=lambda output, y: weight * abs(output - y).mean(), seed=seed)

    for number, (weight, seed) in enumerate([(1, 0), (1, 1), (9, 2)]):
        make(weight, seed).save(f"{number}.nbkit")
    table = nk.experiments()
    assert table.differences == ["seed", "value of weight"]
    members = [RunAtStep("", row, described(row), 0, row.history, []) for row in table]
    assert list(map(len, by_seed(members))) == [2, 1]


def test_neither_classes_nor_images_are_needed_and_every_format_is_read():
    shutil.copytree(FILES, "old")
    nk.Run(modules.VAE(1), small.crops(), nk.Adam()).save("old/own.nbkit")
    table = nk.experiments("old")
    assert {row.name for row in table} >= {"own", "version-1", "version-3-pytorch"}
    assert len(table) == len([*FILES.glob("*.nbkit"), *FILES.glob("*/**/run.nbkit")]) + 1
    assert "Differences not shown" in repr(table)
    assert len(pd.DataFrame(table.to_dict())) == len(table)


def test_names_are_distinct_and_stay_text():
    for path in "runs/a", "runs/b":
        small.run(name="same").save(f"{path}.nbkit")
    small.run(name="<b>$x$\n").save("runs/c.nbkit")
    table = nk.experiments("runs")
    assert [row.name for row in table] == ["a", "b", "<b>$x$\n"]
    assert "<td>&lt;b&gt;$x$" in table._repr_html_()
    assert len(repr(table).splitlines()) == 4
    small.run(directory="alone").step(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("alone")
        assert nk.experiments()[0].name == "alone"


def test_damaged_files_are_named_and_skipped():
    small.run().save("runs/good.nbkit")
    Path("runs/cut.nbkit").write_bytes(Path("runs/good.nbkit").read_bytes()[:-9])
    with pytest.warns(UserWarning, match="cut.nbkit is truncated"):
        table = nk.experiments("runs")
    assert ([row.name for row in table], list(table.skipped)) == (["good"], ["cut.nbkit"])
    assert np.isnan(table.to_dict()["loss"][0])
    assert "Skipped: cut.nbkit" in repr(table)
    with pytest.raises(FileNotFoundError, match=r"no folder .*rnus"):
        nk.experiments("rnus")
    with pytest.raises(NotADirectoryError, match="is a file"):
        nk.experiments("runs/good.nbkit")
    Path("empty").mkdir()
    assert repr(nk.experiments("empty")).startswith("No run is saved under")

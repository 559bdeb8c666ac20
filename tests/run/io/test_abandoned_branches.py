"""A run's directory keeps what its rewinds leave behind."""

import errno

import pytest

import nbkit as nk
from nbkit.run.io import branch_files
from tests.support import painting, small


def rewound(directory, **arguments):
    """Return a run that has left two branches of one length."""
    run = small.run(directory=directory, **arguments)
    for rate in 0.1, 0.2:
        run.set(learning_rate=rate)
        run.step(3)
        run.rewind(0)
    return run


def test_a_run_that_is_made_again_or_loaded_has_its_branches(tmp_path):
    first = rewound(tmp_path)
    for again in small.run(directory=tmp_path), nk.Run.load(tmp_path, small.crops()):
        for branch, expected in zip(again.branches, first.branches, strict=True):
            small.assert_same_run(branch, expected)
    assert len(nk.experiments(tmp_path)) == 1
    names = nk.experiments(tmp_path / "abandoned").to_dict()["name"]
    assert names == ["abandoned at 3", "abandoned at 3 (2)"]


def test_replacing_a_run_without_a_directory_says_what_goes_with_it(capsys):
    run = rewound(None, name="trial")
    small.run(name="trial")
    assert "abandoned at 3; abandoned at 3 (2). To keep" in capsys.readouterr().out
    assert len(run.branches) == 2


def test_the_run_is_not_saved_over_steps_that_no_other_file_has(tmp_path, monkeypatch):
    def full(directory, branch):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = small.run(directory=tmp_path)
    run.step(3)
    with monkeypatch.context() as patch:
        patch.setattr(branch_files, "write", full)
        with pytest.raises(OSError, match="at step 3"):
            run.rewind(1)
    assert nk.experiments(tmp_path)[0].steps_done == 3
    run.wait()
    steps = [nk.experiments(path)[0].steps_done for path in (tmp_path, tmp_path / "abandoned")]
    assert steps == [1, 3]


def test_a_damaged_or_foreign_branch_is_left_out_and_not_written_over(tmp_path):
    rewound(tmp_path).close()
    first, second = sorted((tmp_path / "abandoned").iterdir())
    first.write_bytes(first.read_bytes()[:-1])
    small.run(seed=1).save(second)
    with pytest.warns(UserWarning, match="is left out") as caught:
        run = small.run(directory=tmp_path)
    assert ["truncated" in str(caught[0].message), "another" in str(caught[1].message)] == [
        True
    ] * 2
    run.step(3)
    run.rewind(0)
    assert len(run.branches) == 1
    assert (tmp_path / "abandoned" / "3 - abandoned at 3 (3).nbkit").exists()


def test_the_latest_ten_are_kept_and_any_with_labels_that_the_run_lacks(tmp_path):
    run = painting.run(directory=tmp_path)
    run.label(0, painting.FIRST)
    run.step(1)
    run.label(1, painting.SECOND)
    run.rewind(1, keep_labels=False)
    for count in range(1, 14):
        run.step(count)
        run.rewind(1)
    assert [branch.steps_done for branch in run.branches] == [*range(1, 15)]
    again = painting.run(directory=tmp_path)
    assert [branch.steps_done for branch in again.branches] == [1, *range(5, 15)]
    assert len(painting.labels(again.branches[0])) == 2

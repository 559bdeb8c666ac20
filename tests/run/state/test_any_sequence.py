"""Whatever is done to a painted run, its labels follow a plain list and it can be replayed."""

import copy
import warnings

import numpy as np
import pytest

import nbkit as nk
from tests.support import painting, small

SHAPE = small.pictures()[0].shape[:2]


def held_out():
    images = small.pictures(3, seed=1)
    masks = [(image[..., 0] > 127).astype(np.uint8) for image in images]
    return nk.get_images(images).with_targets(nk.get_images(masks, "labels")).with_names([*"xyz"])


def opened(directory):
    optimizer = nk.Adam(1e-2, schedule=nk.CosineSchedule(2))
    return painting.run(
        painting.crops(), optimizer, validation=held_out(), validate_every=2, directory=directory
    )


class Expected:
    """A list of (step, what was done), and what follows from it."""

    def __init__(self):
        self.step, self.log = 0, []

    def add(self, *what):
        self.log.append((self.step, *what))

    def go_back(self, step, keep_labels):
        kept = (row for row in self.log if row[0] < step or (keep_labels and row[1] != "exclude"))
        self.step, self.log = step, [(min(at, step), *what) for at, *what in kept]

    def state(self):
        """Return the labels, those that can be redone, and the excluded names."""
        labels, undone, excluded = [], [], set()
        for _, action, *arguments in self.log:
            if action == "label":
                labels, undone = [*labels, tuple(arguments)], []
            elif action == "exclude":
                excluded ^= {*arguments}
            else:
                source, target = (labels, undone) if action == "undo" else (undone, labels)
                target.append(source.pop())
        return labels, undone, sorted(excluded)


def assert_is(run, expected):
    labels, _, excluded = expected.state()
    assert (run.steps_done, painting.labels(run), run.excluded) == (expected.step, labels, excluded)


ACTIONS = {"label": 4, "undo": 2, "redo": 2, "step": 5, "rewind": 2, "fork": 1, "extend": 1}
ACTIONS |= {"exclude": 2, "load": 1, "reopen": 2}


@pytest.mark.parametrize("seed", range(3))
def test_labels_follow_a_plain_list_and_replay_gives_the_same_run(tmp_path, seed):
    rng, expected, left = np.random.default_rng(seed), Expected(), []
    run = opened(tmp_path / "0")
    actions = rng.permutation([name for name, count in ACTIONS.items() for _ in range(2 * count)])
    for number, action in enumerate(["label", *actions], 1):
        labels, undone, excluded = expected.state()
        step, keep_labels = int(rng.integers(expected.step + 1)), bool(rng.integers(2))
        if action == "label":
            strokes = [*painting.random_strokes(rng, SHAPE, count=1), painting.FIRST[number % 2]]
            run.label(name := f"image {rng.integers(3)}", strokes)
            expected.add(action, name, strokes)
        elif (action == "undo" and labels) or (action == "redo" and undone):
            getattr(run, f"{action}_label")()
            expected.add(action)
        elif action == "step" and {name for name, _ in labels}.difference(excluded):
            with warnings.catch_warnings(action="ignore"):  # Of a rate or a loss that is zero.
                run.step(count := int(rng.integers(1, 4)))
            expected.step += count
        elif action == "extend":
            run.extend(steps=number)
        elif action == "exclude":
            name = ["image 0", "held out: x", "held out: y"][rng.integers(3)]
            (run.include if name in excluded else run.exclude)(name)
            expected.add(action, name)
        elif action == "rewind":
            count, before = len(run.branches), copy.deepcopy(expected)
            run.rewind(step, keep_labels=keep_labels)
            expected.go_back(step, keep_labels)
            left += [before] * (len(run.branches) - count)
        elif action == "fork":
            with run as parent:
                run = parent.fork(step, keep_labels=keep_labels, directory=tmp_path / str(number))
            expected.go_back(step, keep_labels)
            left = []
        elif action == "load":
            run.save(path := tmp_path / "saved.nbkit")
            with nk.Run.load(path, painting.crops(), validation=held_out()) as loaded:
                small.assert_same_run(loaded, run)
                assert_is(loaded, expected)
        elif action == "reopen":
            earlier, run = run, opened(run.directory)
            small.assert_same_run(run, earlier)
        assert_is(run, expected)
    for branch, its in zip([run, *run.branches], [expected, *left], strict=True):
        assert_is(branch, its)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loss has been exactly zero")
            again = branch.replay(progress=False)
        small.assert_same_weights(again, branch)
        for key, values in branch.history.items():  # A replay validates its last step too.
            np.testing.assert_array_equal(again.history[key][: len(values)], values, err_msg=key)
        again.close()
    run.close()

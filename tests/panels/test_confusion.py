"""The confusion matrix and the worst mistakes."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import confusion_matrix

import nbkit as nk
from tests.support import classes, small, viewer


def classifier(outputs, count=60):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, count, 4, 4, 1), np.float32), rng.integers(0, max(outputs, 2), count)
    y = y.astype(np.float32)
    y[3] = np.nan
    data, held_out = (nk.Arrays(part, y, batch_size=8) for part in x)
    model, loss = nk.Sequential(nk.Flatten(), nk.Dense(outputs)), "cross_entropy"
    run = nk.Run(
        model, data, nk.Adam(0.1), loss=loss if outputs > 1 else "bce", validation=held_out
    )
    run.fit(steps=10)
    return run, x[1], y


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_matrix_is_scikit_learns_and_the_worst_mistakes_come_first(outputs, opened):
    run, x, y = classifier(outputs)
    logits, known = run.model(x), np.flatnonzero(~np.isnan(y))
    p = softmax(logits, axis=1) if outputs > 1 else expit(np.hstack([-logits, logits]))
    true, found = y[known].astype(int), p[known].argmax(1)
    panel = opened(nk.Dashboard(run)).reconstructions
    assert viewer.pixels(panel).std() > 0
    shown = panel.shown.confusion
    np.testing.assert_array_equal(shown.matrix()[1], confusion_matrix(true, found))
    order = [known[i] for i in np.argsort(p[known, true]) if true[i] != found[i]]
    assert [mistake.name for mistake in shown.mistakes] == [f"sample {i}" for i in order]
    assert shown.mistakes[0].probability == pytest.approx(p[order[0]].max(), abs=1e-5)
    score = f"{(true == found).sum()} of 59 right, held out, step 10"
    assert score in viewer.texts(panel.figure())

    panel.next.click()
    panel.refresh()
    assert panel.shown.first > 0
    assert not panel.back.disabled
    viewer.point(panel.surface, "move", 300, 60)
    assert panel.surface.readout.startswith(f"sample {order[panel.shown.first]}: ")


def test_of_many_classes_the_most_confused_are_shown_and_every_sample_counts(opened):
    panel = opened(nk.ConfusionPanel(classifier(300)[0]))
    panel.refresh()
    names, counts = panel.shown.confusion.matrix()
    assert (len(names), names[-1], counts.sum()) == (12, "289 others", 59)


def test_it_follows_a_run_by_itself_and_shows_names_as_text(tmp_path, opened):
    names = ["$a_{", "<b>", "a very long name of a class that goes on"]
    folder = classes.write(tmp_path, dict.fromkeys(names, 5))
    run = nk.preset("classify", folder, size=8, batch_size=4, validation=None, steps=10**6)
    panel = opened(nk.ConfusionPanel(run))
    viewer.watch(panel)
    for move, step in (lambda: run.step(5), 5), (lambda: run.rewind(2), 2):
        move()
        small.eventually(lambda step=step: getattr(panel.shown.confusion, "step", None) == step)
    run.resume()
    small.eventually(lambda: panel.shown.confusion.step > 5)
    run.stop()
    texts = viewer.texts(panel.figure())
    assert {"$a_{", "<b>"} < {*texts}
    assert any("of 15 right, trained on" in text for text in texts)


def test_it_refuses_a_run_that_classifies_nothing():
    with pytest.raises(ValueError, match="gives one class to each"):
        nk.ConfusionPanel(small.run())

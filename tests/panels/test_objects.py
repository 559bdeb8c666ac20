"""Objects in the panels: their outlines, the marks on wrong ones, and the legend."""

import itertools
import re

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from skimage.color import deltaE_ciede2000, rgb2lab
from skimage.segmentation import find_boundaries

import nbkit as nk
from nbkit.images.objects.matching import Kind
from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.pictures import Scale, label_colours
from nbkit.plots.rendering.section import Section
from nbkit.run.reporting import figures
from tests.panels.test_pictures import drawn
from tests.panels.test_viewer import pointing, tiff
from tests.panels.test_volumes import counting
from tests.support import viewer
from tests.support.balls import balls, write_balls
from tests.support.marks import first_quick

DICHROMATS = [  # Machado, Oliveira and Fernandes (2009), for linear RGB: no L, M or S cones.
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
]
RGB = {kind: np.rint(255 * np.array(to_rgb(name))) for kind, name in outlines.COLOURS.items()}


def strips(text):
    """A label image in which each digit is five pixels wide, with a margin all round."""
    return np.pad(np.tile(np.repeat([int(c) for c in text], 5), (5, 1)), 1)


def legend(figure):
    found = (re.fullmatch(r"(\d+) ([a-z]+)", text) for text in viewer.texts(figure))
    return {match[2]: int(match[1]) for match in found if match}


def test_each_kind_of_mistake_is_marked_where_it_is_and_counted():
    found, true = outlines.marked(strips("1000203330456"), strips("1020003450666"))
    assert outlines.in_words(outlines.tally(found, true)) == [
        *("1 matched", "1 missed", "1 false", "3 merged", "3 split")
    ]
    assert outlines.f1(found, true) == pytest.approx(100 * 2 / 12)
    picture = Scale(objects=True).error(found, true)
    for kind, place in zip(outlines.COLOURS, (0, 2, 4, 7, 11), strict=True):
        np.testing.assert_array_equal(picture[3, 1 + 5 * place], RGB[kind])
        inside = outlines.TINT * RGB[kind] * (kind != Kind.MATCHED)
        np.testing.assert_allclose(picture[3, 3 + 5 * place], inside, atol=0.5)
    assert not picture[:, 6:11].any()
    assert [outlines.described(side[3, 13]) for side in (found, true)] == [
        *("background", "object 2 (missed)")
    ]


@pytest.mark.parametrize("matrix", [np.eye(3), *DICHROMATS])
def test_the_marks_differ_for_colour_blind_eyes(matrix):
    linear = (np.array(list(RGB.values())) / 255) ** 2.2
    seen = rgb2lab((linear @ np.transpose(matrix)).clip(0, 1) ** (1 / 2.2))
    assert min(itertools.starmap(deltaE_ciede2000, itertools.combinations(seen, 2))) > 20


def test_outlines_are_those_of_scikit_image_in_any_plane():
    labels = balls((9, 30, 30), apart=1.5)[1]
    for section in Section(spacing=(2, 1, 1)).views((*labels.shape, 1)):
        plane, scale = section.of(labels[..., None])[..., 0], Scale(objects=True, section=section)
        picture = scale.over(
            np.zeros((*plane.shape, 3), np.uint8), outlines.marked(labels, None)[0]
        )
        np.testing.assert_array_equal(picture.any(axis=2), find_boundaries(plane, mode="inner"))


def test_each_number_has_a_colour_and_only_the_background_is_black():
    colours = label_colours(np.arange(3000)[None])[0]
    assert not colours[0].any()
    assert colours[1:].max(axis=1).min() > 100
    assert len(np.unique(colours[:200], axis=0)) == 200


@pytest.mark.parametrize("shape", first_quick([[16, 24, 24], [32, 32]]))
def test_the_panels_count_what_evaluate_scores(opened, tmp_path, monkeypatch, shape):
    write_balls(tmp_path, shape, apart=1.7)
    size = (8, 16, 16)[-len(shape) :]
    run = nk.preset(
        "instances",
        tmp_path / "nuclei",
        targets=tmp_path / "labels",
        steps=30,
        size=size,
        batch_size=2,
    )
    run.fit(progress=False)
    board, scores = opened(nk.Dashboard(run)), run.evaluate()
    panel = board.reconstructions
    assert legend(panel.figure()) == dict(
        zip(outlines.NAMES, np.sum(panel.shown.tallies, 0), strict=True)
    )
    found = counting(monkeypatch, figures, "labels_of")
    panel.slices.xz.value = panel.wipe.value = True
    assert (drawn(panel)[0] == outlines.PLAIN).all(axis=2).any()
    assert not found

    panel.whole.value = True
    panel.refresh()
    counts = legend(panel.figure())
    assert panel.shown.scene.beside == "error"
    assert counts["matched"] == round(scores["recall"] * scores["true_objects"]) > 0
    assert panel.shown.scene.score == f"{100 * scores['f1']:.1f}% F1"
    viewer.upload(
        panel, "new.tif", tiff(balls(shape, seed=9)[0], metadata={"axes": "ZYX"[-len(shape) :]})
    )
    assert legend(panel.figure()) == {}
    readouts = {pointing(panel, x, 150).split("result ")[-1][:6] for x in range(140, 320, 4)}
    assert readouts >= {"object", "backgr"}

    board.tabs.value = "Samples"
    assert list(legend(board.samples.figure())) == list(outlines.NAMES)
    compared = opened(nk.compare([run, run.fork(0)]))
    assert set(outlines.NAMES) <= set(viewer.texts(compared.figure()))
    assert compared.shown.target is not None
    assert compared.shown.runs[0].tally[0] > compared.shown.runs[1].tally[0]
